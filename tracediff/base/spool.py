"""Keep arrays for later: in memory up to an allowance, and beyond it in a temporary file."""

import tempfile
import threading
import weakref
from collections.abc import Callable
from functools import cached_property, partial
from typing import IO

import numpy as np

from tracediff.base.arrays import Array, Shape

Kept = Callable[[], Array]

_SMALLEST_WRITTEN = 1 << 14  # bytes; each array that is read back holds a file descriptor


class Spool:
    def __init__(self, allowance: float) -> None:
        self._room, self._lock = allowance, threading.Lock()

    def keep(self, values: Array) -> Kept:
        """The result gives the array again. One from the file takes memory only while it is in use."""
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
