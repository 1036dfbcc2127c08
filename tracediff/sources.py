"""From what the user named to a Trace."""

from functools import partial
from pathlib import Path

from tracediff.errors import Notice, TracediffError, some
from tracediff.graph.model import Model, file_sha256, load_model
from tracediff.inputs.samples import Inputs, PathLike
from tracediff.runners.live import LiveTrace
from tracediff.runners.options import RunOptions
from tracediff.runners.ort import OrtTrace
from tracediff.traces.folder import SavedTrace
from tracediff.traces.manifest import MANIFEST, is_trace
from tracediff.traces.trace import Trace

Source = PathLike | Trace


def is_model(source: Source) -> bool:
    return not isinstance(source, Trace) and Path(source).is_file()


def run_model(path: Path, inputs: Inputs, options: RunOptions) -> LiveTrace:
    if options.runtime == "openvino" or path.suffix.lower() == ".xml":
        from tracediff.runners.openvino import OpenVinoTrace

        return OpenVinoTrace(path, inputs, options)
    return OrtTrace(load_model(path), inputs, options)


def open_stored(source: Source) -> Trace:
    """A trace that needs no running."""
    if isinstance(source, Trace):
        return source
    path = Path(source)
    if not path.exists():
        raise TracediffError(f"{path} does not exist. Give a model, a trace folder or a vendor's dump.")
    if path.is_file():
        raise TracediffError(f"Expected a trace folder, but {path} is a file. Dump it first.")
    if is_trace(path) or (path / MANIFEST).exists():
        return SavedTrace(path)
    raise TracediffError(
        f"{path} has no {MANIFEST}, so it is not a whole trace; it holds {some(p.name for p in path.iterdir())}."
    )


def inputs_of(trace: Trace) -> Inputs | None:
    """The samples that a trace recorded, to feed another model."""
    topology = trace.info.topology
    if topology is None or not set(topology.inputs) <= set(trace.names):
        return None
    return Inputs(trace.samples, [{None: partial(trace.feed, index)} for index in range(len(trace.samples))])


def model_of(trace: Trace) -> Model | None:
    """The ONNX model that made a trace, if it is still in place."""
    if isinstance(trace, OrtTrace):
        return trace.model
    path = trace.info.model_path
    if path is None or path.suffix.lower() == ".xml" or not path.is_file():
        return None
    if file_sha256(path) != trace.info.model_sha256:
        message = (
            f"{path.name} has changed since the trace {trace.info.path.name} was made, so it was not used."
        )
        trace.info.warnings.append(Notice("model-changed", message))
        return None
    return load_model(path)
