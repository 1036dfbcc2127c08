"""`check`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from tracediff.cli.console import show, showing_progress, warn
from tracediff.cli.flags import InputFlags, RunFlags, choice
from tracediff.cli.outputs import check_outputs


def check(
    file: Annotated[Path, Argument(help="An ONNX model, deploy.caffemodel, or quantize_info.txt.")],
    inputs: InputFlags,
    run: RunFlags,
    target: Annotated[
        str | None, Option("--for", metavar="TARGET", help="dpu: Xilinx's shift rules. fp16: overflow.")
    ] = None,
    json: Annotated[Path | None, Option(metavar="FILE", help="Write every finding.")] = None,
) -> None:
    """Find hazards in one model. Exits with status 1 if something will surely fail."""
    from tracediff.checks.result import ERROR
    from tracediff.checks.run import check_file
    from tracediff.render.check_result import render_check_result
    from tracediff.render.csv_json import to_json, write_text

    target = None if target is None else choice("--for", target, ("dpu", "fp16"))
    samples = inputs.found()
    check_outputs([json], [file], samples)
    with showing_progress():
        result = check_file(file, target, samples, run.options())
    warn(result.warnings)
    show(render_check_result(result))
    if json:
        write_text(json, to_json(result.to_dict()))
    if result.count(ERROR):
        raise Exit(1)
