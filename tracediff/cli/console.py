"""Results go to stdout; progress, warnings and errors to stderr."""

import errno
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO, cast

from rich.console import Console, RenderableType
from rich.text import Text

from tracediff.base import progress
from tracediff.base.errors import WarningRecord, collect_warnings
from tracediff.cli.interrupts import raise_on_interrupt
from tracediff.report.text import printable

_CLOSED_PIPE = (errno.EPIPE, errno.EINVAL)  # Windows gives the second
_LOGGED_EVERY_S = 10
_PIPED_WIDTH = 100_000  # a table in a file or a pipe has room for every name


class _GuardedStream:
    """Drops its text once a reader such as `| head` has left. The command still has files to write."""

    def __init__(self, stream: TextIO, hides_all_errors: bool) -> None:
        self._stream, self._hides_all_errors = stream, hides_all_errors

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            if not (self._hides_all_errors or error.errno in _CLOSED_PIPE):
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
        return len(text)


@contextmanager
def guard_streams() -> Iterator[None]:
    """Keep a closed stream, or a name that its encoding lacks, from ending the command."""
    with Path(os.devnull).open("w") as nowhere:
        stdout, stderr = sys.stdout or nowhere, sys.stderr or nowhere
        for stream in (stdout, stderr):
            if hasattr(stream, "reconfigure"):
                stream.reconfigure(errors="backslashreplace")
        with (
            redirect_stdout(cast(TextIO, _GuardedStream(stdout, hides_all_errors=False))),
            redirect_stderr(cast(TextIO, _GuardedStream(stderr, hides_all_errors=True))),
        ):
            yield


def table_width() -> int:
    console = Console()
    return console.width if console.is_terminal or "COLUMNS" in os.environ else _PIPED_WIDTH


def print_result(renderable: RenderableType) -> None:
    """Print prose at the terminal's width, or at 80 columns in a pipe; tables keep the width they need."""
    console = Console(highlight=False, markup=False, emoji=False)
    for part in getattr(renderable, "renderables", [renderable]):
        is_table = hasattr(part, "columns")
        lines = console.render_lines(
            part, console.options.update_width(table_width() if is_table else console.width), pad=False
        )
        for line in lines:
            text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
            text.rstrip()
            console.print(text, soft_wrap=True)


def say(message: str) -> None:
    Console(soft_wrap=True).print(Text(printable(message)))


def complain(label: str, colour: str, message: str) -> None:
    Console(stderr=True, soft_wrap=True).print(Text.assemble((f"{label}: ", colour), printable(message)))


def print_warnings(warnings: Iterable[WarningRecord]) -> None:
    for warning in warnings:
        complain(f"warning ({warning.code})", "yellow", warning.message)


@contextmanager
def showing_work() -> Iterator[None]:
    """Show progress during the block, and its warnings after it."""
    raise_on_interrupt()
    with collect_warnings() as warnings, ExitStack() as stack:
        show = stack.enter_context(_drawing_bar()) if sys.stderr.isatty() else _make_logger()
        stack.callback(progress.listener.reset, progress.listener.set(show))
        stack.callback(progress.reader.reset, progress.reader.set(_print_progress))
        yield
    print_warnings(warnings)


def _print_progress(line: str) -> None:
    complain("progress", "dim", line)


def _make_logger() -> Callable[[str, int, int | None], None]:
    """Log a line now and then, for a file or a pipe. Short work prints none."""
    start = last = time.monotonic()

    def log(task: str, done: int, total: int | None) -> None:
        nonlocal last
        if (now := time.monotonic()) - last >= _LOGGED_EVERY_S:
            last = now
            count = f"{done} of {total}" if total else done
            _print_progress(f"{task}, {count} ({now - start:.0f} s)")

    return log


@contextmanager
def _drawing_bar() -> Iterator[Callable[[str, int, int | None], None]]:
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        line = bar.add_task("Loading", total=None)
        yield lambda task, done, total: bar.update(
            line, description=task, completed=done, total=total or done + 1
        )
