"""What Ctrl-C, SIGTERM and a closed terminal do: exit at once during start-up, and clean up once work has begun."""

import math
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

TYPE_CHECKING = False
if TYPE_CHECKING:
    from subprocess import Popen

_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")]
_ECHO_S = 0.5  # `timeout` sends its signal twice, and the second must not interrupt the cleaning up


@dataclass
class _Handler:
    has_work: bool = False
    status: int | None = None
    last_time: float = -math.inf

    def __call__(self, number: int, _: object) -> None:
        self.status = 128 + number
        if not self.has_work:
            os._exit(self.status)  # the import machinery might print an exception, and swallow it
        if (now := time.monotonic()) - self.last_time > _ECHO_S:
            self.last_time = now
            raise KeyboardInterrupt


@contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """End the program on a signal to stop, with the status that a shell would give it."""
    handler, earlier = _Handler(), {}
    for number in _SIGNALS:
        # A background job ignores Ctrl-C, and nohup a closed terminal.
        if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
            with suppress(ValueError):  # only the main thread has signals
                earlier[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, action in earlier.items():
            signal.signal(number, action)
        if handler.status:
            raise SystemExit(handler.status)


def raise_on_interrupt() -> None:
    """From here on, these signals raise KeyboardInterrupt, so that unfinished files are removed."""
    for handler in map(signal.getsignal, _SIGNALS):
        if isinstance(handler, _Handler):
            handler.has_work = True


def wait_for_program(program: "Popen[bytes]") -> int:
    """Leave it to a program what these signals do, and give its status as a shell would."""

    def pass_on(number: int, _: object) -> None:
        if signal.Signals(number).name in ("SIGTERM", "SIGHUP"):  # a terminal sends Ctrl-C to the program too
            program.send_signal(number)

    handled = [number for number in _SIGNALS if isinstance(signal.getsignal(number), _Handler)]
    earlier = {number: signal.signal(number, pass_on) for number in handled}
    status = program.wait()
    for number, action in earlier.items():
        signal.signal(number, action)
    return status if status >= 0 else 128 - status
