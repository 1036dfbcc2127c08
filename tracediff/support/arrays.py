"""Array types, and reading array files that may come from strangers."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tracediff.errors import TracediffError
from tracediff.support.memory import check_fits_memory

Array = NDArray[Any]
Tensors = dict[str, Array]
Shape = tuple[int, ...]


def is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def shape_text(shape: tuple[object, ...]) -> str:
    return "x".join("?" if size is None else str(size) for size in shape) or "scalar"


def read_npy(stream: IO[bytes], size: int, label: object) -> Array:
    """The array in a stream of `size` bytes. It never unpickles, and never allocates on a header's word."""
    formats = np.lib.format
    try:
        is_first_version = formats.read_magic(stream) == (1, 0)
        read_header = formats.read_array_header_1_0 if is_first_version else formats.read_array_header_2_0
        shape, fortran_order, dtype = read_header(stream)
        if dtype.hasobject:
            raise ValueError("it holds pickled objects, which tracediff never loads")
        claimed, held = math.prod(shape) * dtype.itemsize, size - stream.tell()
        if claimed != held:
            raise ValueError(f"its header claims {claimed:,} bytes ({shape_text(shape)}) but {held:,} follow")
        check_fits_memory(held, label)
        data = np.empty(held, np.uint8)
        if stream.readinto(data) != held:  # type: ignore[attr-defined]
            raise ValueError("it ends early")
        values = np.frombuffer(data, dtype).reshape(shape, order="F" if fortran_order else "C")
    except (ValueError, EOFError, SyntaxError, TypeError, OverflowError, TokenError) as error:
        raise TracediffError(
            f"{label} is not a whole .npy array: {error}. Save or copy the file again."
        ) from error
    return values.astype(dtype.newbyteorder("="), copy=False)


def load_npy(path: Path) -> Array:
    with path.open("rb") as stream:
        return read_npy(stream, path.stat().st_size, path)


@contextmanager
def open_npz(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, KeyError, NotImplementedError, RuntimeError) as error:
        raise TracediffError(f"{path} is not a whole .npz file: {error}. Save or copy it again.") from error


def load_npz(path: Path, only: str | None = None) -> Tensors:
    """Load every array in the file, or `only` the one of this name."""
    with open_npz(path) as archive:
        return {
            member.filename.removesuffix(".npy"): read_npy(
                archive.open(member), member.file_size, f"{member.filename} in {path}"
            )
            for member in (archive.infolist() if only is None else [archive.getinfo(f"{only}.npy")])
        }


def resolve_inside(folder: Path, relative: str) -> Path:
    """A file named by a manifest or a map, refused if it lies outside `folder`."""
    path = folder / relative
    try:
        is_inside = path.resolve().is_relative_to(folder.resolve())
    except (ValueError, OSError, RuntimeError):  # no possible file name, or a loop of symlinks
        is_inside = False
    if not is_inside:
        raise TracediffError(
            f"{relative!r} points outside {folder}. Only files inside that folder are read; "
            "move the file there, or ask for the folder again."
        )
    return path


def subsample(values: Array, count: int) -> Array:
    """Take about `count` evenly spaced elements. The stride is odd, so that it visits every channel."""
    return values.ravel()[:: values.size // count | 1]
