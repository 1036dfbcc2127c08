"""Array types; read array files that may come from strangers, and keep arrays in a temporary one."""

import math
import tempfile
import threading
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tracediff.base.errors import TracediffError
from tracediff.base.resources import MOST_UNPACKED_BYTES, check_fits_memory, size_text

Array = NDArray[Any]
Tensors = dict[str, Array]
Shape = tuple[int, ...]

# An offset that points before the file's start gives an OSError.
_ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, KeyError, RuntimeError, UnicodeError, OSError)

Kept = Callable[[], Array]

_SMALLEST_WRITTEN = 1 << 14  # bytes; each array that is read back holds a file descriptor


def is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def is_text(value: object) -> bool:
    return (
        isinstance(value, np.ndarray)
        and value.dtype.kind in "OU"
        and all(isinstance(v, str) for v in value.flat)
    )


def shape_text(shape: tuple[object, ...]) -> str:
    return "x".join("?" if size is None else str(size) for size in shape) or "scalar"


def read_npy(stream: IO[bytes], size: int, label: object) -> Array:
    """Read the array in a stream of `size` bytes. It never unpickles, and never allocates on a header's word."""
    with _explain_damage(label):
        _read_checked_header(stream, size)
        check_fits_memory(size, label)
        stream.seek(0)
        values = np.lib.format.read_array(stream, allow_pickle=False)
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def load_npy(path: Path, mapped: bool = False) -> Array:
    """Load a .npy file. If it is `mapped`, only the parts that are used take memory."""
    with path.open("rb") as stream, _explain_damage(path):
        if not mapped:
            return read_npy(stream, path.stat().st_size, path)
        _read_checked_header(stream, path.stat().st_size)
        return np.asarray(np.lib.format.open_memmap(path, "r"))


def read_npy_shape(path: Path) -> Shape:
    with path.open("rb") as stream, _explain_damage(path):
        return _read_checked_header(stream, path.stat().st_size)


@contextmanager
def open_npz(path: Path) -> Iterator[zipfile.ZipFile]:
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                yield archive
        except _ZIP_DAMAGE as error:
            raise TracediffError(
                f"{path} is not a whole .npz file: {error}. Save or copy it again."
            ) from error


def load_npz(path: Path, only: str | None = None) -> Tensors:
    """Load every array in the file, or `only` the one of this name."""
    with open_npz(path) as archive:
        members = archive.infolist() if only is None else [archive.getinfo(f"{only}.npy")]
        return {
            m.filename.removesuffix(".npy"): read_member(archive, m, f"{m.filename} in {path}")
            for m in members
        }


def read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, label: str) -> Array:
    """Read an array from an archive, unless it would unpack to more than the limit."""
    if member.file_size > max(member.compress_size, MOST_UNPACKED_BYTES):
        raise TracediffError(
            f"{label} claims {size_text(member.file_size)} unpacked, over the limit of "
            f"{size_text(MOST_UNPACKED_BYTES)}. Check the file, or save the array uncompressed, as a .npy."
        )
    return read_npy(archive.open(member), member.file_size, label)


def read_npz_shapes(path: Path) -> dict[str, Shape]:
    """Read each array's shape, and unpack nothing."""
    with open_npz(path) as archive, _explain_damage(f"A part of {path}"):
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        return {name.removesuffix(".npy"): _read_header(archive.open(name))[0] for name in names}


def _read_header(stream: IO[bytes]) -> tuple[Shape, bool, np.dtype]:
    formats = np.lib.format
    is_first_version = formats.read_magic(stream) == (1, 0)
    read = formats.read_array_header_1_0 if is_first_version else formats.read_array_header_2_0
    return read(stream)


def _read_checked_header(stream: IO[bytes], size: int) -> Shape:
    shape, _, dtype = _read_header(stream)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which tracediff never loads")
    claimed, held = math.prod(shape) * dtype.itemsize, size - stream.tell()
    if claimed != held:
        raise ValueError(f"its header claims {claimed:,} bytes ({shape_text(shape)}) but {held:,} follow")
    return shape


@contextmanager
def _explain_damage(label: object) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, SyntaxError, TypeError, OverflowError, TokenError) as error:
        raise TracediffError(
            f"{label} is not a whole .npy array: {error}. Save or copy the file again."
        ) from error


def subsample(values: Array, count: int) -> Array:
    """Take about `count` evenly spaced elements. The stride is odd, so that it visits every channel."""
    return values.ravel()[:: values.size // count | 1]


class Spool:
    """Keeps arrays for later: in memory up to an allowance, and beyond it in a temporary file."""

    def __init__(self, allowance: float) -> None:
        self._room, self._lock = allowance, threading.Lock()

    def keep(self, values: Array) -> Kept:
        """Keep an array, and give a function that returns it. One from the file takes memory only while in use."""
        with self._lock:
            if values.nbytes <= max(self._room, _SMALLEST_WRITTEN):
                self._room -= values.nbytes
                return lambda: values
            end = self._file.seek(0, 2)
            start = self._file.seek(end + -end % _SMALLEST_WRITTEN)
            self._file.write(values.ravel().view(np.uint8).data)
            self._file.flush()
            return partial(self._map, start, values.dtype, values.shape)

    def _map(self, start: int, dtype: np.dtype, shape: Shape) -> Array:
        with self._lock:
            return np.asarray(np.memmap(self._file, dtype, "c", start, shape))

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the spool)
        weakref.finalize(self, file.close)
        return file
