"""Results go to stdout; progress, warnings and errors to stderr."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.text import Text

from tracediff.errors import WarningRecord, collect_warnings
from tracediff.render.text import printable
from tracediff.support import progress

_PIPED_WIDTH = 100_000  # a table in a file or a pipe has room for every name


class _Results(Console):
    def on_broken_pipe(self) -> None:
        """After `| head` has left, the command still has its files to write and its status to give."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def table_width() -> int:
    console = Console()
    return console.width if console.is_terminal or "COLUMNS" in os.environ else _PIPED_WIDTH


def print_result(renderable: RenderableType) -> None:
    """Prose wraps at the terminal's width, or at 80 columns in a pipe; tables keep the width they need."""
    console = _Results(highlight=False, markup=False, emoji=False)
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
    _Results(soft_wrap=True).print(Text(printable(message)))


def complain(label: str, colour: str, message: str) -> None:
    Console(stderr=True, soft_wrap=True).print(Text.assemble((f"{label}: ", colour), printable(message)))


def print_warnings(notices: Iterable[WarningRecord]) -> None:
    for notice in notices:
        complain(f"warning ({notice.code})", "yellow", notice.message)


@contextmanager
def showing_work() -> Iterator[None]:
    """Show progress during the block, and its warnings after it."""
    with collect_warnings() as warnings, _showing_progress():
        yield
    print_warnings(warnings)


@contextmanager
def _showing_progress() -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        line = bar.add_task("Loading", total=None)
        token = progress.listener.set(
            lambda task, done, total: bar.update(line, description=task, completed=done, total=total)
        )
        try:
            yield
        finally:
            progress.listener.reset(token)
