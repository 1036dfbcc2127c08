"""Progress on long work. The library only announces it; a front end may listen."""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

# Called with the task, the steps done and the steps in all, if that is known.
listener: ContextVar[Callable[[str, int, int | None], None]] = ContextVar("listener", default=lambda *_: None)
# Called with a line that is worth keeping, also in a log.
reader: ContextVar[Callable[[str], None]] = ContextVar("reader", default=lambda _: None)


def tell(line: str) -> None:
    reader.get()(line)


def announce(task: str, done: int, total: int | None = None) -> None:
    listener.get()(task, done, total)


def track(steps: Sequence[T], task: str) -> Iterator[T]:
    for done, step in enumerate(steps):
        announce(task, done, len(steps))
        yield step
    announce(task, len(steps), len(steps))
