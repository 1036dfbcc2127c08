"""`compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from tracediff.cli.console import complain, showing_progress
from tracediff.cli.exports import ExportFlags
from tracediff.cli.flags import InputFlags, RunFlags
from tracediff.cli.outputs import check_outputs
from tracediff.cli.reporting import FileFlags, TableFlags
from tracediff.cli.vendor_flags import VendorFlags


def compare(
    reference: Annotated[Path, Argument(help="The float model, or its trace.")],
    candidate: Annotated[Path, Argument(help="A model, a trace or a vendor's dump.")],
    inputs: InputFlags,
    run: RunFlags,
    vendor: VendorFlags,
    table: TableFlags,
    files: FileFlags,
    exports: ExportFlags,
    model: Annotated[
        Path | None, Option(metavar="FLOAT.onnx", help="The float model, if neither side leads to it.")
    ] = None,
    baseline: Annotated[
        Path | None,
        Option(metavar="SOURCE", help="An earlier candidate: rank layers by how much worse they got."),
    ] = None,
    candidate_preprocess: Annotated[
        str | None,
        Option(
            metavar="NAME", help="The preset for a candidate that preprocesses.", rich_help_panel="Inputs"
        ),
    ] = None,
    layer: Annotated[str | None, Option(metavar="TENSOR", help="Show one layer in detail.")] = None,
    fast: Annotated[bool, Option("--fast", help="Accumulated error only: no blame or causes.")] = False,
    fail_under: Annotated[
        float | None, Option(metavar="DB", help="Exit with status 1 if an output's SNR is lower.")
    ] = None,
) -> None:
    """Rank layers by blame, and say where accuracy breaks and why."""
    from tracediff.comparison import Request, run_comparison

    request = Request(
        reference,
        candidate,
        inputs=inputs.found(),
        model=model,
        options=run.options(),
        candidate_preprocessing=inputs.with_preset(candidate_preprocess) if candidate_preprocess else None,
        fast=fast,
        snapshot=[layer] if layer else [],
        baseline=baseline,
        dump_options=vendor.options(),
    )
    check_outputs(
        [*files.paths(), *exports.paths(), vendor.write_map],
        [reference, candidate, model, baseline, *vendor.sources()],
        request.inputs,
    )
    with showing_progress():
        report = run_comparison(request)
    table.print(report, layer)
    files.write(report)
    exports.write_unverified(report)
    if fail_under is not None:
        scores = {output.tensor: output.snr_db for output in report.outputs} or {"any output": None}
        for name, snr in scores.items():
            if snr is None or snr < fail_under:
                found = "could not be compared" if snr is None else f"reads {snr:.1f} dB"
                complain("failed", "red", f"{name} {found}, and --fail-under asks for {fail_under:g} dB.")
                raise Exit(1)
