"""The `tracediff` program: its commands, and how it ends."""

import atexit
import gc
import sys
import warnings
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import wraps
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from tracediff.base.errors import TracediffError, explain_system_errors
from tracediff.base.paths import to_path
from tracediff.cli.commands import adapter, check, compare, dump, expose, fix, inspect, record, show
from tracediff.cli.console import complain, guard_streams, say
from tracediff.version import __version__


def _with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take a dataclass of flags as one parameter; typer sees the flags themselves."""
    own = signature(command).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in own.items() if is_dataclass(p.annotation)}
    members = {name: signature(group).parameters for name, group in groups.items()}
    flat = [p for name in own for p in (members[name].values() if name in groups else [own[name]])]

    @wraps(command)
    def run(**flags: Any) -> None:
        # A shell leaves the ~ in --json=~/report.json as it is.
        flags |= {name: to_path(name, value) for name, value in flags.items() if isinstance(value, Path)}
        for name, group in groups.items():
            flags[name] = group(**{member: flags.pop(member) for member in members[name]})
        command(**flags)

    run.__signature__ = Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in flat}
    return run


def _hide_types_of_switches(base: Any) -> Any:
    """Keep --help from showing <bool> after a flag that takes no value."""

    class Command(base):  # type: ignore[misc]
        def get_params(self, context: Any) -> Any:
            parameters = super().get_params(context)
            for parameter in parameters:
                if getattr(parameter, "is_flag", False):
                    parameter.metavar = ""
            return parameters

    return Command


app = typer.Typer(
    cls=_hide_types_of_switches(TyperGroup),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (dump, compare, show, inspect, expose, check, fix, adapter):
    app.command(cls=_hide_types_of_switches(TyperCommand))(_with_flag_groups(command))
# The flags after the program's name are its own.
app.command(cls=_hide_types_of_switches(TyperCommand), context_settings={"allow_interspersed_args": False})(
    _with_flag_groups(record)
)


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
            for line in getattr(error, "__notes__", ()):
                complain("log", "dim", line)
            sys.exit(2)
