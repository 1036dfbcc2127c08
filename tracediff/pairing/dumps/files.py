"""The files that vendors keep a tensor in: .npy, .npz, text, or bare bytes."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from string import ascii_letters, digits

import numpy as np

from tracediff.base.arrays import Array, load_npy, load_npz, open_npz
from tracediff.base.errors import TracediffError
from tracediff.base.resources import check_fits_memory
from tracediff.base.wrong_files import refuse_lfs_pointer

BYTE_CODES = ("int8", "uint8")
CODES = (*BYTE_CODES, "int16", "uint16")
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
    lines = (
        (re.sub(r"(?<!\S)#.*", "", text) if "#" in text else text).lstrip().split("\n", _MOST_HEADER_LINES)
    )
    # A line of numbers may be the whole file, so only its start is looked at.
    starts = (_FIRST_NUMBER.match(_unwrap(line[:_PEEKED]) + "\n") for line in lines)
    first = next((number for number, found in enumerate(starts) if found), 0)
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
