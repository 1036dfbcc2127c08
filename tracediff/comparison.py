"""Open the sources of a comparison, and find the inputs and models that go with them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tracediff.diff import engine
from tracediff.diff.report import Report
from tracediff.errors import Notice, TracediffError, some
from tracediff.graph.model import Model, file_sha256, load_model
from tracediff.graph.quantization import is_quantized
from tracediff.inputs.preprocess import Preprocessing
from tracediff.inputs.samples import Inputs
from tracediff.runners.options import RunOptions
from tracediff.sources import Source, inputs_of, is_model, model_of, open_stored, run_model
from tracediff.traces.trace import Trace


@dataclass(frozen=True)
class Request:
    reference: Source
    candidate: Source
    inputs: Inputs | None = None
    model: Path | None = None
    options: RunOptions = field(default_factory=RunOptions)
    candidate_preprocessing: Preprocessing | None = None
    fast: bool = False
    exhibit: Sequence[str] = ()


def run_comparison(request: Request) -> Report:
    reference, candidate = _open_sides(request)
    job = engine.Job(reference, candidate, fast=request.fast, max_memory=request.options.max_memory)
    if not request.fast:
        job = replace(job, float_model=_float_model(request, reference), candidate_model=model_of(candidate))
    return engine.run(replace(job, exhibit=request.exhibit))


def _open_sides(request: Request) -> tuple[Trace, Trace]:
    sources = (request.reference, request.candidate)
    stored = [None if is_model(source) else open_stored(source) for source in sources]
    if stored[0] and stored[1]:
        if request.inputs:
            stored[0].info.warnings.append(
                Notice("unused-inputs", "Both sides are traces, so -i was not used.")
            )
        return stored[0], stored[1]
    inputs = request.inputs or next((inputs_of(trace) for trace in stored if trace), None)
    if inputs is None:
        raise TracediffError("A model needs inputs to run. Give samples with -i, or try --random 4.")
    their_inputs = replace(inputs, preprocessing=request.candidate_preprocessing or inputs.preprocessing)
    return (
        stored[0] or run_model(Path(str(request.reference)), inputs, request.options),
        stored[1] or run_model(Path(str(request.candidate)), their_inputs, request.options),
    )


def _float_model(request: Request, reference: Trace) -> Model | None:
    """The model to replay: float, and with the names and inputs that the reference holds."""
    model = load_model(request.model) if request.model else model_of(reference)
    if model is None or (is_quantized(model.topology) and not request.model):
        return None
    if request.model:
        known = model.topology.activations
        if not set(model.topology.inputs) <= set(reference.names) or not any(
            n in known for n in reference.names
        ):
            raise TracediffError(
                f"--model {request.model} has tensors such as {some(known, 3)}, but the reference has "
                f"{some(reference.names, 3)}. Name the float model that the reference was made from."
            )
        is_other = reference.info.model_sha256 not in (None, file_sha256(request.model))
        if is_other and reference.info.topology and not is_quantized(reference.info.topology):
            message = (
                f"{request.model.name} is not the file that the reference was made from; its hash differs."
            )
            reference.info.warnings.append(Notice("model-changed", message))
    return model
