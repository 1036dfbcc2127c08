"""`dump` and `expose`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tracediff.cli.console import say, showing_progress, warn
from tracediff.cli.flags import InputFlags, RunFlags
from tracediff.errors import WarningRecord, pluralize
from tracediff.traces.writer import select_names

Include = Annotated[list[str] | None, Option(metavar="GLOB", help="Only these tensors. Repeats.")]
Exclude = Annotated[list[str] | None, Option(metavar="GLOB", help="Not these tensors. Repeats.")]


def dump(
    model: Annotated[Path, Argument(help="An ONNX model, or an OpenVINO .xml.")],
    output: Annotated[Path, Option("--output", "-o", metavar="TRACE", help="The folder to write.")],
    inputs: InputFlags,
    run: RunFlags,
    format: Annotated[str, Option(metavar="NAME", help="npy, bin or tidl-inspector.")] = "npy",
    include: Include = None,
    exclude: Exclude = None,
    force: Annotated[bool, Option("--force", help="Replace an earlier trace.")] = False,
) -> None:
    """Run a model and save every tensor."""
    from tracediff import api

    with showing_progress():
        trace = api.dump(
            model,
            inputs.required(),
            output,
            format=format.lower(),
            include=include or (),
            exclude=exclude or (),
            force=force,
            options=run.options(),
        )
    warn(trace.info.warnings)
    say(
        f"Wrote {pluralize(len(trace.names), 'tensor')} for {pluralize(len(trace.samples), 'sample')} to {output}."
    )
    if trace.info.untraced:
        say(f"Not traced: {len(trace.info.untraced)}; manifest.json gives each one's reason.")


def expose(
    model: Annotated[Path, Argument(help="An ONNX model.")],
    output: Annotated[Path, Option("--output", "-o", metavar="OUT.onnx", help="The model to write.")],
    include: Include = None,
    exclude: Exclude = None,
) -> None:
    """Write a copy of a model with its tensors as outputs, to run on a board."""
    from tracediff.graph.expose import save_exposed
    from tracediff.graph.model import load_model
    from tracediff.graph.quantized import is_quantized, quantizations
    from tracediff.graph.rewrite import list_traceable, list_unfused_tensors

    loaded = load_model(model)
    topology = loaded.topology
    names = list_unfused_tensors(topology) if is_quantized(topology) else list_traceable(loaded)
    names = select_names(
        [name for name in names if name not in topology.inputs], include or (), exclude or ()
    )
    notices = save_exposed(loaded, names, output)
    if any(found.dtype == "int8" for found in quantizations(loaded).values()):
        message = (
            "Exposing int8 tensors can change which kernels run. Check the outputs against the original's."
        )
        notices.append(WarningRecord("observer-effect", message))
    warn(notices)
    say(f"Wrote {output} with {pluralize(len({*names, *topology.outputs}), 'output')}.")
