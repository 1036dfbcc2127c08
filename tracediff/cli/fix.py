"""`fix`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from tracediff.cli.console import complain, show, showing_progress, table_width, warn
from tracediff.cli.exports import ExportFlags
from tracediff.cli.flags import InputFlags, RunFlags
from tracediff.cli.outputs import check_outputs


def fix(
    float_model: Annotated[Path, Argument(metavar="FLOAT.onnx", help="The float model.")],
    quantized: Annotated[Path, Argument(metavar="QUANT.onnx", help="Its QDQ model, from any quantizer.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FIXED.onnx", help="The model to write.")],
    inputs: InputFlags,
    run: RunFlags,
    exports: ExportFlags,
    target_snr: Annotated[
        float | None, Option(metavar="DB", help="Stop at this SNR; exit with status 1 if it is missed.")
    ] = None,
    max_float: Annotated[
        float, Option(metavar="PERCENT", help="The share of layers that may move to 16 bits or float.")
    ] = 10,
    json: Annotated[
        Path | None, Option(metavar="FILE", help="The steps and figures.", rich_help_panel="Report files")
    ] = None,
) -> None:
    """Repair a quantized model, and prove the repair on held-out samples."""
    from tracediff.graph.expose import save_model
    from tracediff.graph.model import load_model
    from tracediff.render.csv_json import to_json, write_text
    from tracediff.render.repair import render, shortfall
    from tracediff.repair.run import RepairOptions, repair

    goal, samples = RepairOptions(target_snr, max_float, run.options()), inputs.required()
    check_outputs([output, json, *exports.paths()], [float_model, quantized], samples)
    with showing_progress():
        outcome = repair(load_model(float_model), load_model(quantized), samples, goal)
    warn([*outcome.warnings, *save_model(outcome.model, output)])
    show(render(outcome, output, table_width()))
    if json:
        write_text(json, to_json(outcome.to_dict()))
    exports.write(outcome.decision)
    if outcome.missed_target:
        complain("failed", "red", shortfall(outcome))
        raise Exit(1)
