"""Ctrl-C ends the program with status 130 and no traceback, whenever it comes."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_INTERRUPTED = 130


@contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """Exit at once until work begins. An exception during an import may be swallowed, or become another."""
    _replace_handler(signal.default_int_handler, _exit_now)
    try:
        yield
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) or isinstance(error.__context__, KeyboardInterrupt):
            sys.exit(_INTERRUPTED)
        raise
    finally:
        raise_on_interrupt()


def raise_on_interrupt() -> None:
    """From here on, Ctrl-C raises KeyboardInterrupt, so that unfinished files are removed."""
    _replace_handler(_exit_now, signal.default_int_handler)


def _replace_handler(old: object, new: "signal._HANDLER") -> None:
    with suppress(ValueError):  # only the main thread has signals
        if signal.getsignal(signal.SIGINT) is old:  # a background job ignores this one
            signal.signal(signal.SIGINT, new)


def _exit_now(*_: object) -> None:
    os._exit(_INTERRUPTED)
