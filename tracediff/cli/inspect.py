"""`inspect`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tracediff.cli.console import show, showing_progress, table_width, warn
from tracediff.cli.flags import InputFlags, RunFlags
from tracediff.cli.outputs import check_outputs
from tracediff.cli.vendor_flags import VendorFlags


def inspect(
    source: Annotated[Path, Argument(help="A model, a trace or a vendor's dump.")],
    inputs: InputFlags,
    run: RunFlags,
    vendor: VendorFlags,
    model: Annotated[
        Path | None, Option(metavar="FLOAT.onnx", help="Gives a dump its names, shapes, input and outputs.")
    ] = None,
    json: Annotated[Path | None, Option(metavar="FILE", help="Write every figure.")] = None,
) -> None:
    """Show one trace's ranges, steps and zeros, and how its input was normalised.

    A model runs on the inputs. For a trace or a dump, -i names the original image.
    """
    from tracediff.inspection.run import inspect_source
    from tracediff.render.csv_json import to_json, write_text
    from tracediff.render.inspection import render_inspection

    samples = inputs.found()
    check_outputs([json, vendor.write_map], [source, model, *vendor.sources()], samples)
    with showing_progress():
        inspection = inspect_source(source, model, samples, run.options(), vendor.options())
    warn(inspection.warnings)
    show(render_inspection(inspection, table_width()))
    if json:
        write_text(json, to_json(inspection.to_dict()))
