"""Hide what a native library prints, where it has no setting against that."""

import ctypes
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

STDOUT, STDERR = 1, 2


@contextmanager
def silence(descriptor: int) -> Iterator[list[str]]:
    """After the block, the list holds the lines that were hidden."""
    lines: list[str] = []
    with tempfile.TemporaryFile() as hidden, os.fdopen(os.dup(descriptor), "wb") as saved:
        _flush_c_streams()
        os.dup2(hidden.fileno(), descriptor)
        try:
            yield lines
        finally:
            _flush_c_streams()
            os.dup2(saved.fileno(), descriptor)
            hidden.seek(0)
            lines += hidden.read().decode(errors="replace").splitlines()


def _flush_c_streams() -> None:
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)
