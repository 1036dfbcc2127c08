"""Open the sources of a comparison, and find the inputs and models that go with them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tracediff.diff.baseline import against_baseline
from tracediff.diff.result import Report
from tracediff.diff.run import Job, compare_traces
from tracediff.dumps.entries import Dump, DumpOptions
from tracediff.dumps.matched_trace import MatchedDump
from tracediff.dumps.raw_trace import RawDump
from tracediff.dumps.reference import DumpReference
from tracediff.errors import TracediffError, WarningRecord, first_few
from tracediff.graph.model import Model, file_sha256, load_model
from tracediff.graph.quantized import is_quantized
from tracediff.inputs.images import Preprocessing
from tracediff.inputs.samples import NO_INPUTS, Inputs
from tracediff.runners.options import RunOptions, is_ir
from tracediff.sources import (
    NO_DUMP,
    Source,
    dumped_inputs,
    inputs_of,
    is_model,
    match_dump,
    model_of,
    model_reference,
    recognised,
    run_model,
)
from tracediff.traces.manifest import is_trace
from tracediff.traces.trace import Trace

Side = Path | Trace | Dump


@dataclass(frozen=True)
class Request:
    reference: Source
    candidate: Source
    inputs: Inputs | None = None
    model: Path | None = None
    options: RunOptions = field(default_factory=RunOptions)
    candidate_preprocessing: Preprocessing | None = None
    fast: bool = False
    snapshot: Sequence[str] = ()
    baseline: Source | None = None
    dump_options: DumpOptions = field(default_factory=DumpOptions)


def run_comparison(request: Request) -> Report:
    if isinstance(request.reference, MatchedDump) and (known := request.reference.reference.model):
        request = replace(request, model=request.model or known.path)
    sides = _recognise(request)
    inputs = _inputs(request, sides)
    (reference, candidate, *baseline), float_model = _open(request, _run(request, sides, inputs), inputs)
    if request.inputs and not any(isinstance(side, Path) for side in sides) and not _used(reference):
        reference.info.warnings.append(
            WarningRecord("unused-inputs", "Both sides are traces, so -i was not used.")
        )

    def run(trace: Trace, snapshot: Sequence[str] = ()) -> Report:
        models = (None, None) if request.fast else (float_model, model_of(trace))
        memory, libraries = request.options.max_memory, request.options.custom_ops
        return compare_traces(Job(reference, trace, *models, request.fast, memory, snapshot, libraries))

    report = run(candidate, request.snapshot)
    return against_baseline(report, run(baseline[0])) if baseline else report


def _used(reference: Trace) -> bool:
    """Whether a stored reference was placed with the help of the inputs."""
    return isinstance(reference, MatchedDump) and reference.reference.model is not None


def _recognise(request: Request) -> list[Side]:
    """The reference, the candidate and any baseline. The dump flags describe the candidate, if it is a dump."""
    sources = [s for s in (request.reference, request.candidate, request.baseline) if s is not None]
    dumps = [
        place
        for place, source in enumerate(sources)
        if not (isinstance(source, Trace) or is_model(source) or is_trace(Path(source)))
    ]
    given = request.dump_options
    if not dumps and given != DumpOptions():
        raise TracediffError(NO_DUMP)
    described = 1 if 1 in dumps else min(dumps, default=None)
    borrowed = DumpOptions(layer_info=given.layer_info, map=given.map, is_borrowed=True)
    return [recognised(source, given if n == described else borrowed) for n, source in enumerate(sources)]


def _inputs(request: Request, sides: list[Side]) -> Inputs | None:
    """Those given, or those that a trace recorded, or those that a dump holds."""
    recorded = (inputs_of(side) for side in sides if isinstance(side, Trace))
    inputs = request.inputs or next(filter(None, recorded), None)
    models, dumps = [s for s in sides if isinstance(s, Path)], [s for s in sides if isinstance(s, Dump)]
    if inputs or not models:
        return inputs
    if not dumps:
        raise TracediffError(NO_INPUTS)
    readable = [path for path in (request.model, *models) if path and not is_ir(path)]
    if readable and (inputs := dumped_inputs(load_model(readable[0]), dumps, request.options)):
        return inputs
    raise TracediffError(
        f"{models[0].name} needs inputs to run, and {dumps[0].folder.path} holds none that can be used. "
        "Give the samples that the dump was made from, with -i."
    )


def _run(request: Request, sides: list[Side], inputs: Inputs | None) -> list[Trace | Dump]:
    has_ir = any(isinstance(side, Path) and is_ir(side) for side in sides)

    def run(path: Path, is_reference: bool) -> Trace:
        assert inputs
        options, preprocessing = request.options, None if is_reference else request.candidate_preprocessing
        if has_ir and options.runtime == "onnxruntime" and not is_ir(path):
            options = replace(options, provider=None, provider_options={})  # those name OpenVINO's device
        return run_model(path, replace(inputs, preprocessing=preprocessing or inputs.preprocessing), options)

    return [run(side, place == 0) if isinstance(side, Path) else side for place, side in enumerate(sides)]


def _open(
    request: Request, sides: list[Trace | Dump], inputs: Inputs | None
) -> tuple[list[Trace], Model | None]:
    """Every side as a Trace, and the float model to replay."""
    first, traces = sides[0], [side for side in sides if isinstance(side, Trace)]
    if isinstance(first, Dump):
        return _open_against_dump(request, sides, inputs)
    has_dumps = len(traces) < len(sides)
    model = _float_model(request, first) if has_dumps or not request.fast else None
    return _placed(sides, DumpReference(first, model, request.options)) if has_dumps else traces, model


def _open_against_dump(
    request: Request, sides: list[Trace | Dump], inputs: Inputs | None
) -> tuple[list[Trace], Model | None]:
    traces, dumps = [s for s in sides if isinstance(s, Trace)], [s for s in sides if isinstance(s, Dump)]
    floats = (model for model in map(model_of, traces) if model and not is_quantized(model.topology))
    model = load_model(request.model) if request.model else next(floats, None)
    if model:
        opened = _placed(sides, model_reference(model, inputs, dumps, request.options))
        reference = opened[0]
        assert isinstance(reference, MatchedDump)
        reference.stand_for_model()
        if set(model.topology.inputs) <= set(reference.names):
            return opened, model
        message = "Neither dump holds the model's inputs, so it could not be replayed. Give them with -i."
        reference.info.warnings.append(WarningRecord("no-replay", message))
        return opened, None
    if traces:
        return _placed(sides, DumpReference(traces[0], None, request.options)), None
    # Scales can be fitted only to real values, so the dump with most of those lends the names.
    anchor = min(map(RawDump, dumps), key=lambda trace: len(trace.unscaled))
    if not anchor.dump.is_ordered:
        message = (
            "These dumps do not record the order of their layers, so the first to differ is unknown. "
            "Name the float model with --model."
        )
        anchor.info.warnings.append(WarningRecord("no-graph-order", message))
    anchored = [anchor if side is anchor.dump else side for side in sides]
    return _placed(anchored, DumpReference(anchor, None, request.options)), None


def _placed(sides: list[Trace | Dump], reference: DumpReference) -> list[Trace]:
    return [match_dump(side, reference) if isinstance(side, Dump) else side for side in sides]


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
                f"--model {request.model} has tensors such as {first_few(known, 3)}, but the reference has "
                f"{first_few(reference.names, 3)}. Name the float model that the reference was made from."
            )
        is_other = reference.info.model_sha256 not in (None, file_sha256(request.model))
        if is_other and reference.info.topology and not is_quantized(reference.info.topology):
            message = (
                f"{request.model.name} is not the file that the reference was made from; its hash differs."
            )
            reference.info.warnings.append(WarningRecord("model-changed", message))
    return model
