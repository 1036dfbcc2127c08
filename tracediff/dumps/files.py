"""The files that vendors keep a tensor in: .npy, .npz, text, or bare bytes."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tracediff.errors import TracediffError
from tracediff.support.arrays import Array, load_npy, load_npz, open_npz

BYTE_CODES = ("int8", "uint8")
CODES = (*BYTE_CODES, "int16", "uint16")
ANY_TYPE = ("float32", "float16", *CODES, "float64", "int32", "int64")

_SHAPE_LINE = re.compile(r"\s*shape:([\d \t]+).*", re.IGNORECASE)
_FIRST_NUMBER = re.compile(
    r"\s*[-+]?(\d[\d.]*(e[-+]?\d+)?|\.\d+|nan|inf)[\s,;]+([-+.\d]|nan|inf|$)", re.IGNORECASE
)


@dataclass(frozen=True)
class TensorFile:
    path: Path
    member: str | None = None  # of a file that holds several tensors
    values: Array | None = field(default=None, compare=False)  # where the reader had to decode them anyway

    @property
    def is_text(self) -> bool:
        return self.path.suffix.lower() == ".txt"

    @property
    def is_raw(self) -> bool:
        return self.values is None and self.path.suffix.lower() not in (".npy", ".npz", ".txt")

    def read(self, dtypes: Sequence[str]) -> list[Array]:
        """The file as each of `dtypes` that divides it. A file that knows its own type gives one array."""
        if self.values is not None:
            return [self.values]
        if self.is_raw:
            data = np.fromfile(self.path, np.uint8)
            types = [np.dtype(name).newbyteorder("<") for name in dtypes]
            return [data.view(dtype) for dtype in types if data.size % dtype.itemsize == 0]
        if self.is_text:
            return [_load_text(self.path, may_be_codes=any("int" in name for name in dtypes))]
        return [load_npy(self.path) if self.member is None else load_npz(self.path, self.member)[self.member]]


def read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace")


def _start(path: Path) -> str:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(200)


def has_shape_line(path: Path) -> bool:
    return bool(_SHAPE_LINE.match(_start(path)))


def holds_numbers(path: Path) -> bool:
    """Whether a text file is a tensor, rather than a log or a list of names."""
    return has_shape_line(path) or bool(_FIRST_NUMBER.match(_start(path) + "\n"))


def npz_members(path: Path) -> list[str]:
    with open_npz(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def _load_text(path: Path, may_be_codes: bool) -> Array:
    text = read_text(path)
    header = _SHAPE_LINE.match(text)
    body = text[header.end() :] if header else text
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
