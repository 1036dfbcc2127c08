"""The public functions."""

from collections.abc import Sequence
from pathlib import Path

from tracediff.comparison import Request, run_comparison
from tracediff.diff.result import Report
from tracediff.inputs.images import Preprocessing
from tracediff.inputs.samples import Given, Inputs, PathLike, find_inputs
from tracediff.runners.options import RunOptions
from tracediff.sources import Source, open_stored, run_model
from tracediff.traces.trace import Trace
from tracediff.traces.writer import check_target, save, select_names


def dump(
    model: PathLike,
    inputs: Given | Inputs,
    output: PathLike,
    *,
    format: str = "npy",
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    force: bool = False,
    preprocessing: Preprocessing | None = None,
    options: RunOptions | None = None,
) -> Trace:
    """Run `model` on `inputs` (paths, or feed dicts), and save its tensors in the folder `output`."""
    folder, options = Path(output), options or RunOptions()
    check_target(folder, force)
    trace = run_model(Path(model), _found(inputs, preprocessing), options)
    ends = [spec.name for spec in trace.specs] + trace.outputs
    names = select_names(trace.names, _patterns(include), _patterns(exclude), kept=ends)
    trace.info.untraced |= dict.fromkeys(set(trace.names) - set(names), "left out by --include or --exclude")
    save(trace, names, folder, format, options.max_memory)
    return open_stored(folder)


def open_trace(path: PathLike, model: PathLike | None = None) -> Trace:
    """A saved trace, or a vendor's dump with the float `model` that gives its names and shapes."""
    return open_stored(path, None if model is None else Path(model))


def compare(
    reference: Source,
    candidate: Source,
    inputs: Given | None = None,
    model: PathLike | None = None,
    *,
    baseline: Source | None = None,
    fast: bool = False,
    preprocessing: Preprocessing | None = None,
    options: RunOptions | None = None,
) -> Report:
    """Rank the layers of `candidate` by blame. Each side is a model, a trace or a vendor's dump.

    With a `baseline`, an earlier candidate, they are ranked by how much worse they got.
    """
    request = Request(
        reference,
        candidate,
        inputs=None if inputs is None else _found(inputs, preprocessing),
        model=None if model is None else Path(model),
        options=options or RunOptions(),
        fast=fast,
        baseline=baseline,
    )
    return run_comparison(request)


def _found(inputs: Given | Inputs, preprocessing: Preprocessing | None) -> Inputs:
    return inputs if isinstance(inputs, Inputs) else find_inputs(inputs, preprocessing)


def _patterns(given: Sequence[str]) -> Sequence[str]:
    return [given] if isinstance(given, str) else given
