"""The public functions."""

from collections.abc import Sequence
from pathlib import Path

from tracediff.comparison import run_comparison
from tracediff.diff.result import Report
from tracediff.diff.run import CompareOptions
from tracediff.errors import TracediffError
from tracediff.graph.expose import select_names
from tracediff.inputs.images import Preprocessing
from tracediff.inputs.samples import Given, Inputs, PathLike, find_inputs
from tracediff.runners.options import RunOptions
from tracediff.runners.table import run_model
from tracediff.sources import OpenOptions, Source, is_model, open_source
from tracediff.traces.target import check_target
from tracediff.traces.trace import Trace
from tracediff.traces.writer import save_trace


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
    samples = _find_inputs(inputs, preprocessing)
    check_target(folder, force, samples.paths)
    trace = run_model(Path(model), samples, options)
    ends = [spec.name for spec in trace.specs] + trace.outputs
    names = select_names(trace.names, _list_patterns(include), _list_patterns(exclude), kept=ends)
    return save_trace(trace, names, folder, format, options.max_memory, force)


def open_trace(path: PathLike, model: PathLike | None = None) -> Trace:
    """A saved trace, or a vendor's dump with the float `model` that gives its names and shapes."""
    if is_model(path):
        raise TracediffError(
            f"Expected a trace folder or a vendor's dump, but {path} is a file. Dump it first."
        )
    return open_source(path, OpenOptions(model=None if model is None else Path(model)))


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
    samples = None if inputs is None else _find_inputs(inputs, preprocessing)
    opening = OpenOptions(samples, None if model is None else Path(model), options or RunOptions())
    return run_comparison(reference, candidate, baseline, opening, CompareOptions(fast))


def _find_inputs(inputs: Given | Inputs, preprocessing: Preprocessing | None) -> Inputs:
    return inputs if isinstance(inputs, Inputs) else find_inputs(inputs, preprocessing)


def _list_patterns(given: Sequence[str]) -> Sequence[str]:
    return [given] if isinstance(given, str) else given
