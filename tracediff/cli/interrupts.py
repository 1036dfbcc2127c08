"""What Ctrl-C does: exit at once during start-up, and raise KeyboardInterrupt once there is work to undo."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass


@dataclass(frozen=True)
class _Exit:
    status: int

    def __call__(self, *_: object) -> None:
        os._exit(self.status)


@contextmanager
def exit_on_interrupt(status: int) -> Iterator[None]:
    """Exit without an exception, which the import machinery might print and swallow."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job ignores it
        with suppress(ValueError):  # only the main thread has signals
            signal.signal(signal.SIGINT, _Exit(status))
    try:
        yield
    finally:
        raise_on_interrupt()


def raise_on_interrupt() -> None:
    """From here on, Ctrl-C raises KeyboardInterrupt, so that unfinished files are removed."""
    if isinstance(signal.getsignal(signal.SIGINT), _Exit):
        signal.signal(signal.SIGINT, signal.default_int_handler)
