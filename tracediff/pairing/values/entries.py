"""A stored tensor: its file (.npy, .npz, text or bare bytes), hints on how to read it, and what its name means."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from string import ascii_letters, digits

import numpy as np

from tracediff.base.arrays import Array, Shape, load_npy, load_npz, open_npz, shape_text
from tracediff.base.errors import TracediffError, WarningRecord
from tracediff.base.resources import check_fits_memory
from tracediff.base.wrong_files import refuse_lfs_pointer

Key = tuple[str, str]

CODES = ("int8", "uint8", "int16", "uint16")
ANY_TYPE = ("float32", "float16", *CODES, "float64", "int32", "int64")

_SHAPE_LINE = re.compile(r"\s*shape:([\d \t]+).*", re.IGNORECASE)
_FIRST_NUMBER = re.compile(
    r"\s*[-+]?(\d[\d.]*(e[-+]?\d+)?|\.\d+|nan|inf)[\s,;]+([-+.\d]|nan|inf|$)", re.IGNORECASE
)
# What printing a list, an array or a torch tensor puts around the numbers.
_WRAPPING = re.compile(
    r"\b(dtype|device|grad_fn|requires_grad|shape)=(\(.*?\)|[^,)]*)|\b[a-z][\w.]*\(|[][(){}]"
)
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
_MOST_HEADER_LINES = 10
_PEEKED = 4096  # characters
# What quantizers append, and the stage of each: the next layer reads the dequantized value.
_CONVERSIONS = {"_DequantizeLinear_Output": 1, "_QuantizeLinear_Output": -1, "_QuantizeLinear_Input": -2}
_INPUT = re.compile(r"(input|data|image)s?([_.]?\d)?", re.IGNORECASE)
_PARAMETER = re.compile(r"[_./](weights?|bias(es)?|wquant)(_(Dequantize|Quantize)Linear_Output)?$")


@dataclass(frozen=True)
class TensorFile:
    path: Path
    member: str | None = None  # of a file that holds several tensors
    values: Array | None = field(default=None, compare=False)  # where the reader had to decode them anyway
    frame: tuple[int, int] | None = None  # of a file that holds a batch: which one, and of how many

    @property
    def is_text(self) -> bool:
        return self.path.suffix.lower() == ".txt"

    @property
    def is_raw(self) -> bool:
        return self.values is None and self.path.suffix.lower() not in (".npy", ".npz", ".txt")

    def read(self, dtypes: Sequence[str]) -> list[Array]:
        """Read the file as each of `dtypes` that divides it. A file that knows its own type gives one array."""
        arrays = self._read_whole(dtypes)
        if self.frame is None:
            return arrays
        index, count = self.frame
        batches = (array.ravel() if len(array) % count else array for array in map(np.atleast_1d, arrays))
        return [np.split(batch, count)[index].copy() for batch in batches if len(batch) % count == 0]

    def _read_whole(self, dtypes: Sequence[str]) -> list[Array]:
        if self.values is not None:
            return [self.values]
        refuse_lfs_pointer(self.path)
        if self.is_raw:
            check_fits_memory(self.path.stat().st_size, self.path)
            data = np.fromfile(self.path, np.uint8)
            types = [np.dtype(name).newbyteorder("<") for name in dtypes]
            return [data.view(dtype) for dtype in types if data.size % dtype.itemsize == 0]
        if self.is_text:
            return [_load_text(self.path, may_be_codes=any("int" in name for name in dtypes))]
        return [load_npy(self.path) if self.member is None else load_npz(self.path, self.member)[self.member]]


@dataclass(frozen=True)
class Entry:
    """One tensor of one sample, as the toolchain saved it."""

    name: str  # the toolchain's own
    file: TensorFile
    sample: str = ""
    part: str = ""  # tells apart entries of one name, such as those of two subgraphs

    dtypes: tuple[str, ...] = ("float32",)  # what a file with no header may hold, the likeliest first
    shape: Shape | None = None  # as stored
    layout: str | None = None
    scale: float | None = None  # real = (code - zero_point) * scale
    zero_point: float | None = None
    codes: TensorFile | None = None  # the integers behind a file of real values

    stems: tuple[str, ...] = ()  # other names that surely mean the same value
    guesses: tuple[str, ...] = ()  # names that hold only if the values bear them out
    stage: int = 0  # of several copies of a value, the next layer reads the one with the highest
    is_input: bool = False  # of the model, if nothing else is
    refusal: str | None = None  # why it must be paired with nothing
    if_unpaired: WarningRecord | None = None

    tensor: str | None = None  # by the user's map
    mapped: frozenset[str] = frozenset()  # the columns that the map filled in: the user's word, not a guess
    guessed: frozenset[str] = frozenset()  # those that --write-map guessed, and the user has not confirmed

    def __hash__(self) -> int:
        return hash(self.name)  # matching looks entries up all the time, and hashing every field is slow

    @property
    def key(self) -> Key:
        return self.part, self.name

    def find_shape(self, array: Array) -> Shape | None:
        """Find the shape in which the file's `array` was stored, if the dump or the file states it."""
        if self.shape is not None and math.prod(self.shape) == array.size:
            return self.shape
        return array.shape if array.ndim > 1 else None

    def describe_mismatch(self, arrays: list[Array], tensor: str, shape: Shape) -> str:
        """Say, for a message, how the size of the file's `arrays` differs from that of `tensor`."""
        held = f"{arrays[0].size:,} values" if arrays else "no numbers"
        if self.file.is_raw:
            held = f"{self.file.path.stat().st_size:,} bytes"
        return f"size mismatch: it holds {held}, but {tensor} is {shape_text(shape)}, {math.prod(shape):,} values"


def read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace")


def _read_start(path: Path) -> str:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(_PEEKED)


def has_shape_line(path: Path) -> bool:
    return bool(_SHAPE_LINE.match(_read_start(path)))


def holds_numbers(path: Path) -> bool:
    """Whether a text file is a tensor, rather than a log or a list of names."""
    start = _read_start(path)
    if _SHAPE_LINE.match(start) or _FIRST_NUMBER.match(start + "\n"):
        return True
    whole_words = start if len(start) < _PEEKED else start.rstrip("+-._" + ascii_letters + digits)
    return _is_numbers(_strip_to_numbers(whole_words))


def looks_numeric(path: Path) -> bool:
    """Whether this is a text file with so many digits that it was probably meant as a tensor."""
    start = _read_start(path) if path.suffix.lower() == ".txt" else ""
    return sum(map(str.isdigit, start)) > len(start) / 5


def _strip_to_numbers(text: str) -> str:
    """Remove header lines, comments, and the brackets of a printed list or array."""
    uncommented = re.sub(r"(?<!\S)#.*", "", text) if "#" in text else text
    lines = uncommented.lstrip().split("\n", _MOST_HEADER_LINES)
    # A line of numbers may be the whole file, so only its start is looked at.
    starts = (_FIRST_NUMBER.match(_unwrap(line[:_PEEKED]) + "\n") for line in lines)
    first = next((number for number, match in enumerate(starts) if match), 0)
    return _unwrap("\n".join(lines[first:]))


def _unwrap(text: str) -> str:
    return _WRAPPING.sub(" ", text).replace(",", " ") if "[" in text or "(" in text or "{" in text else text


def _is_numbers(text: str) -> bool:
    words = re.findall(r"[^\s,;]+", text)
    return bool(words) and all(map(_NUMBER.fullmatch, words))


def npz_members(path: Path) -> list[str]:
    with open_npz(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def _load_text(path: Path, may_be_codes: bool) -> Array:
    text = read_text(path)
    header = _SHAPE_LINE.match(text)
    body = _strip_to_numbers(text[header.end() :] if header else text)
    # Without a decimal point anywhere, a comma could be one.
    words = (body.replace(",", " ").replace(";", " ") if "." in body else body).split()
    try:
        values = np.array(words, np.float64)
    except ValueError as error:
        raise TracediffError(
            f"{path} should hold only numbers, with white space between them and '.' as the decimal mark: "
            f"{str(error)[:120]}. Save it again as plain UTF-8 text."
        ) from error
    shape = tuple(map(int, header[1].split())) if header else ()
    if 0 < len(shape) <= 8 and math.prod(shape) == values.size > 0:
        values = values.reshape(shape)
    with np.errstate(all="ignore"):
        codes = values.astype(np.int32)
        are_codes = may_be_codes and "." not in body and (codes == values).all()
        return codes if are_codes else values.astype(np.float32)


def simplify_name(name: str) -> str:
    """Replace each run of punctuation with one underscore, since every toolchain mangles it differently."""
    return re.sub(r"[\W_]+", "_", name).strip("_") or name


def strip_suffixes(name: str, suffix: str) -> tuple[str, ...]:
    """List `name` with one match of the pattern `suffix` removed, then with two, and so on."""
    stems = []
    while (shorter := re.sub(f"(?:{suffix})$", "", name)) and shorter != name:
        stems.append(name := shorter)
    return tuple(stems)


def strip_quantizer_suffix(name: str) -> str:
    return re.sub(f"({'|'.join(_CONVERSIONS)})$", "", name)


def is_parameter(name: str) -> bool:
    return bool(_PARAMETER.search(name))


def add_usual_hints(entry: Entry) -> Entry:
    """Add the hints that hold in any toolchain: an ONNX quantizer's suffixes, and names that mean the input."""
    for suffix, stage in _CONVERSIONS.items():
        if entry.name.endswith(suffix):
            entry = replace(entry, stems=(entry.name.removesuffix(suffix), *entry.stems), stage=stage)
    is_input = any(_INPUT.fullmatch(name) for name in (entry.name, *entry.stems))
    return replace(entry, is_input=entry.is_input or is_input)


class NameIndex:
    def __init__(self, tensors: Iterable[str], nodes: Mapping[str, str] | None = None) -> None:
        """`nodes` gives each node's output. Some toolchains name a file after the node."""
        self._tables: list[dict[str, list[tuple[str, str]]]] = []
        for spellings in ({name: name for name in tensors}, nodes or {}):
            table = defaultdict(list)
            for spelling, tensor in spellings.items():
                table[simplify_name(spelling)].append((spelling, tensor))
            self._tables.append(table)

    def meant_by(self, entry: Entry) -> dict[str, int]:
        """Find the tensors that the entry's name means, each with how far it was mangled. Several are a collision."""
        return {entry.tensor: 0} if entry.tensor else self.look_up([entry.name, *entry.stems])

    def look_up(self, names: Iterable[str]) -> dict[str, int]:
        for name in names:
            for table in self._tables:
                if entries := table.get(simplify_name(name)):
                    return {tensor: _rate_mangling(spelling, name) for spelling, tensor in entries}
        return {}


def _rate_mangling(spelling: str, name: str) -> int:
    if name in (spelling, spelling.replace("/", "_")):
        return int(name != spelling)
    return 2 + (len(name) != len(spelling))
