"""The `tracediff` program."""

import sys
from typing import Annotated

import typer

from tracediff.cli.commands import check, compare, dump, expose, fix, inspect, show
from tracediff.cli.console import complain, say
from tracediff.cli.flags import with_flag_groups
from tracediff.errors import TracediffError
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


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # a name may not fit the terminal's encoding
    try:
        app(prog_name="tracediff")
    except TracediffError as error:
        complain("error", "red", str(error))
        sys.exit(2)
    except OSError as error:
        complain("error", "red", f"Cannot use {error.filename or 'a file'}: {error.strerror or error}.")
        sys.exit(2)
    except MemoryError:
        complain("error", "red", "Out of memory. Lower --max-memory, so that the work is done in pieces.")
        sys.exit(2)
