"""The `record` command. It speaks only on stderr, and after the program, whose output stays its own."""

import shlex
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from tracediff.base.errors import TracediffError, collect_warnings, pluralize
from tracediff.base.paths import IS_WINDOWS
from tracediff.cli.console import complain, print_warnings
from tracediff.cli.interrupts import raise_on_interrupt, wait_for_program


def record(
    command: Annotated[list[str], Argument(metavar="-- COMMAND", help="As in: -- python app.py a.wav")],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    limit: Annotated[str, Option(metavar="SIZE", help="The most to save for each model.")] = "1GB",
) -> None:
    """Run your Python program, and save what it feeds to each model in onnxruntime."""
    from tracediff.base.resources import parse_size
    from tracediff.data.recording.run import record_command

    raise_on_interrupt()
    with collect_warnings() as warnings:
        status, recorded = record_command(command, output, parse_size(limit), wait_for_program)
    print_warnings(warnings)
    join = subprocess.list2cmdline if IS_WINDOWS else shlex.join
    for own in recorded:
        complain("recorded", "green", f"{pluralize(own.steps, 'step')} of {own.model.name}")
        words = ["tracediff", "compare", *_name_sides(own.model), "-i", str(own.feeds)]
        complain("  next", "dim", join(words))
    raise Exit(status)


def _name_sides(model: Path) -> list[str]:
    from tracediff.graph.mapped_weights import load_mapped

    path = str(model.relative_to(Path.cwd()) if model.is_relative_to(Path.cwd()) else model)
    with suppress(TracediffError, OSError):  # compare will say what is wrong with it
        if load_mapped(model).topology.is_quantized:
            return ["FLOAT.onnx", path]
    return [path, "QUANTIZED.onnx"]
