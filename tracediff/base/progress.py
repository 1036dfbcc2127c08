"""Announce long work to any front end that listens, and hide what native libraries print meanwhile."""

import ctypes
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

# Called with the task, the steps done and the steps in all, if that is known.
listener: ContextVar[Callable[[str, int, int | None], None]] = ContextVar("listener", default=lambda *_: None)
# Called with a line that is worth keeping, also in a log.
reader: ContextVar[Callable[[str], None]] = ContextVar("reader", default=lambda _: None)

STDOUT, STDERR = 1, 2


def tell(line: str) -> None:
    reader.get()(line)


def announce(task: str, done: int, total: int | None = None) -> None:
    listener.get()(task, done, total)


def track(steps: Sequence[T], task: str) -> Iterator[T]:
    for done, step in enumerate(steps):
        announce(task, done, len(steps))
        yield step
    announce(task, len(steps), len(steps))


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
