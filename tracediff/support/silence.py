"""Hide what a native library prints, where it has no setting against that."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

STDOUT, STDERR = 1, 2


@contextmanager
def silence(descriptor: int) -> Iterator[None]:
    with Path(os.devnull).open("wb") as nowhere, os.fdopen(os.dup(descriptor), "wb") as saved:
        _flush_c_streams()
        os.dup2(nowhere.fileno(), descriptor)
        try:
            yield
        finally:
            _flush_c_streams()
            os.dup2(saved.fileno(), descriptor)


def _flush_c_streams() -> None:
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)
