"""The `tracediff` program: its commands, and how it ends."""

import atexit
import gc
import sys
import warnings
from typing import Annotated

import typer

from tracediff.base.errors import TracediffError, explain_system_errors
from tracediff.cli.commands import check, compare, dump, expose, fix, inspect, show
from tracediff.cli.console import complain, guard_streams, say
from tracediff.cli.flags import with_flag_groups
from tracediff.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (dump, compare, show, inspect, expose, check, fix):
    app.command()(with_flag_groups(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"tracediff {__version__}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Find the layer where a quantized or compiled ONNX model loses accuracy, and why."""


def run_app() -> None:
    """Run a command. Bad input ends in one message and status 2."""
    atexit.register(gc.freeze)  # or the interpreter searches all its objects for cycles before it ends
    with guard_streams(), warnings.catch_warnings(action="ignore"):  # libraries' warnings are for programmers
        try:
            with explain_system_errors():
                # Left to find the arguments itself, typer would expand a glob of tensors to files on Windows.
                app(sys.argv[1:], prog_name="tracediff")
        except TracediffError as error:
            complain("error", "red", str(error))
            sys.exit(2)
