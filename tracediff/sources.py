"""Open what the user named as Traces: models, saved traces and vendors' dumps, for every command."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from tracediff.backends.live import LiveTrace, split_batches
from tracediff.backends.options import RunOptions
from tracediff.backends.table import (
    NO_ENCODINGS,
    Runnable,
    Runner,
    choose_runner,
    find_native_runner,
    load_runnable,
    restore_encodings,
    run_loaded,
    run_model,
)
from tracediff.backends.tflite.flatbuffer import Flatbuffer, is_tflite
from tracediff.backends.tflite.packing import load_float_model
from tracediff.base.arrays import is_numeric
from tracediff.base.errors import TracediffError, collect_warnings, first_few, merge_warnings, warn
from tracediff.base.paths import PathLike
from tracediff.data.inputs.images import Preprocessing
from tracediff.data.inputs.samples import NO_INPUTS, Inputs, ReferenceInput
from tracediff.data.traces.folder import MANIFEST, SavedTrace, has_hashes, is_trace
from tracediff.data.traces.trace import Trace
from tracediff.graph.encodings import load_quantized
from tracediff.graph.expose import join_outputs, list_split_outputs
from tracediff.graph.mapped_weights import load_mapped
from tracediff.graph.model import Model, load_model
from tracediff.pairing.dumps.dump import Dump, DumpOptions
from tracediff.pairing.dumps.open import find_dumped_inputs, open_matched, run_reference, write_requested_map
from tracediff.pairing.dumps.quantized_model import add_model_scales, open_with_model
from tracediff.pairing.dumps.readers.table import is_dump_file, read_dump
from tracediff.pairing.dumps.traces import MatchedDump, RawDump
from tracediff.pairing.eager.recording import Recording
from tracediff.pairing.eager.trace import HookedTrace, is_same_model
from tracediff.pairing.values.reference import SampledReference

Source = PathLike | Model | Trace | Recording
_Loaded = TypeVar("_Loaded")


@dataclass(frozen=True)
class OpenOptions:
    inputs: Inputs | None = None
    model: Path | None = None  # the float model, where the sources do not lead to it
    run: RunOptions = field(default_factory=RunOptions)
    dump: DumpOptions = field(default_factory=DumpOptions)
    candidate_preprocessing: Preprocessing | None = None
    reference_provider: str | None = None
    encodings: Path | None = None  # the candidate's: AIMET's file, or for a dump also a quantized model


def open_source(source: Source, options: OpenOptions) -> Trace:
    """Open one source. Only a dump uses `options.model`, for its names and shapes."""
    traces, dumps, inputs = _open_all_but_dumps([source], options)
    if traces:
        if options.model:
            warn(
                "unused-model",
                f"Only a vendor's dump takes its names from a model, so {options.model.name} was not used.",
            )
        return traces[0]
    if options.model:
        reference = _run_for_dumps(load_model(options.model), dumps, inputs, options)
        return open_matched(dumps[0], reference, with_graph=True)
    write_requested_map(trace := RawDump(dumps[0]))
    return trace


def open_model(model: Runnable, encodings: Path | None, inputs: Inputs, run: RunOptions) -> LiveTrace:
    """Open one model, as a trace that carries all its warnings."""
    with collect_warnings() as warnings:
        options = OpenOptions(run=run, encodings=encodings)
        trace = _run_within_memory({0: model}, inputs, options, is_comparison=False)[0]
    trace.info = replace(trace.info, warnings=merge_warnings(trace.info.warnings, warnings))
    return trace


def open_sides(sources: Sequence[Source], options: OpenOptions) -> tuple[list[Trace], Model | None]:
    """Open a reference and its candidates, and find the float model to replay."""
    if isinstance(first := sources[0], MatchedDump) and first.reference.model:
        options = replace(options, model=options.model or first.reference.model.path)
    traces, dumps, inputs = _open_all_but_dumps(sources, options)
    if 0 in traces:
        model = _find_float_model(traces[0], options.model)
        reference = SampledReference(traces[0], model, options.run) if dumps else None
    elif model := load_model(options.model) if options.model else _first_float_model(traces.values()):
        reference = _run_for_dumps(model, dumps, inputs, options)
        traces[0] = _open_reference_dump(dumps.pop(0), reference, traces.get(1)).with_inputs()
        if not set(model.topology.inputs) <= set(traces[0].names):
            warn(
                "no-replay",
                "Neither dump holds the model's inputs, so it could not be replayed. Give them with -i.",
            )
            model = None
    else:
        traces = traces or _open_best_named(dumps)
        reference = SampledReference(traces[min(traces)], None, options.run)
        if isinstance(dumps.get(0), Recording):
            traces[0] = HookedTrace(dumps.pop(0), reference).with_inputs()
    ran_float_model = reference is not None and reference.trace not in traces.values()
    if options.inputs and not (ran_float_model or any(map(is_model, sources))):
        warn("unused-inputs", "Both sides are traces, so -i was not used.")
    if options.reference_provider and not is_model(sources[0]):
        warn("unused-option", "The reference is not a model to run, so --reference-provider was not used.")
    for side, dump in dumps.items():
        if reference and side not in traces:
            traces[side] = open_with_model(
                dump, reference, find_recorded_inputs(reference.trace), options.run
            )
    for trace in traces.values():
        trace.read_stored = trace.read_stored or _load_tflite(
            trace, lambda path: Flatbuffer(path).stored_operands
        )
    return [traces[side] for side in sorted(traces)], model


def _open_reference_dump(dump: Dump, reference: SampledReference, candidate: Trace | None) -> MatchedDump:
    """Open a dump as the reference. A plain folder that is held against the float model holds a module's values."""
    is_export = candidate and is_same_model(reference, candidate)
    is_hooked = dump.kind == "generic" and not any(entry.file.is_raw for entry in dump.entries.values())
    if isinstance(dump, Recording) or (is_export and is_hooked and reference.has_values):
        return HookedTrace(dump, reference)
    return open_matched(dump, reference, with_graph=True)


def is_model(source: Source) -> bool:
    if isinstance(source, Trace | Recording):
        return False
    return isinstance(source, Model) or (Path(source).is_file() and not is_dump_file(Path(source)))


def load_traced_model(trace: Trace) -> Model | None:
    """Load the ONNX model that made a trace, if it is still in place."""
    path = trace.info.model_path
    if trace.onnx_model or path is None or find_native_runner(path):
        return trace.onnx_model
    return restore_encodings(load_mapped(path), trace.info) if _is_in_place(path, trace) else None


def _load_tflite(trace: Trace, load: Callable[[Path], _Loaded]) -> _Loaded | None:
    """Load something from the model that made a trace, if that is a .tflite file and still in place."""
    path = trace.info.model_path
    if path is None or not is_tflite(path) or not _is_in_place(path, trace):
        return None
    try:
        return load(path)
    except TracediffError as error:  # a saved trace is of use without the runtime that made it
        warn("unread-model", f"{path.name} was not used. {error}")
        return None


def _is_in_place(path: Path, trace: Trace) -> bool:
    if not path.is_file():
        return False
    if has_hashes(path, trace.info.model_sha256, trace.info.weights_sha256):
        return True
    warn(
        "model-changed",
        f"{path.name} has changed since the trace {trace.info.path.name} was made, so it was not used.",
    )
    return False


def _open_all_but_dumps(
    sources: Sequence[Source], options: OpenOptions
) -> tuple[dict[int, Trace], dict[int, Dump], Inputs | None]:
    """Load traces, run models and read dumps, each keyed by its position in `sources`. Also find the inputs."""
    choose_runner(options.run)
    traces, dumps = dict[int, Trace](), dict[int, Dump]()
    models, unread = dict[int, Runnable](), dict[int, Path]()
    for side, source in enumerate(sources):
        if isinstance(source, RawDump | MatchedDump):
            dumps[side] = source.dump  # it is matched afresh, against this reference
        elif isinstance(source, Recording):
            dumps[side] = source
        elif isinstance(source, Trace):
            traces[side] = source
        elif isinstance(source, Model):
            models[side] = source
        elif is_model(path := Path(source)):
            models[side] = load_runnable(path)
        elif is_trace(path) or ((path / MANIFEST).exists() and any(path.glob("sample_0*"))):
            traces[side] = SavedTrace(path)
        else:
            unread[side] = path
    dumps |= _read_dumps(unread, options.dump)
    candidate = min(1, len(sources) - 1)
    if options.encodings and options.encodings != NO_ENCODINGS and candidate not in models:
        if candidate not in dumps:
            raise TracediffError(
                "--encodings describes a model or a dump, but a trace has its scales. Leave it out."
            )
        quantized = load_quantized(options.encodings, options.model or getattr(models.get(0), "path", None))
        dumps[candidate] = add_model_scales(dumps[candidate], quantized)
    inputs = _choose_inputs(options.inputs, traces.values(), dumps.values())
    if models:
        inputs = inputs or _inputs_from_dumps(list(models.values()), list(dumps.values()), options)
        inputs = _with_reference(inputs, traces[0]) if 0 in traces else inputs
        traces |= _run_within_memory(models, inputs, options, is_comparison=len(sources) > 1)
    return dict(sorted(traces.items())), dict(sorted(dumps.items())), inputs


def _read_dumps(paths: dict[int, Path], given: DumpOptions) -> dict[int, Dump]:
    """Read each dump. The flags describe the candidate, if it is one, and any other borrows those that fit it."""
    if not paths and given != DumpOptions():
        raise TracediffError(
            "--source-kind, --layer-info, --map and --write-map describe a vendor's dump, but each source here is a "
            "model or a trace. Leave them out."
        )
    described = 1 if 1 in paths else min(paths, default=None)
    borrowed = DumpOptions(layer_info=given.layer_info, map=given.map, is_borrowed=True)
    return {side: read_dump(path, given if side == described else borrowed) for side, path in paths.items()}


def _choose_inputs(given: Inputs | None, traces: Collection[Trace], dumps: Iterable[Dump]) -> Inputs | None:
    """Take the inputs that were given, or else the first that a trace recorded."""
    if not given:
        return next(filter(None, map(find_recorded_inputs, traces)), None)
    counts = [len(trace.samples) for trace in traces] + [len(dump.samples) for dump in dumps]
    return replace(given, expected=max(counts, default=None))


def find_recorded_inputs(trace: Trace) -> Inputs | None:
    topology = trace.info.topology
    if topology is None or not set(topology.inputs) <= set(trace.names):
        return None
    return Inputs(trace.samples, [{None: partial(trace.feed, index)} for index in range(len(trace.samples))])


def _inputs_from_dumps(models: list[Runnable], dumps: list[Dump], options: OpenOptions) -> Inputs:
    if not dumps:
        raise TracediffError(NO_INPUTS)
    named = [load_runnable(options.model), *models] if options.model else models
    readable = [model for model in named if isinstance(model, Model)]
    if readable and (inputs := find_dumped_inputs(readable[0], dumps, options.run)):
        return inputs
    raise TracediffError(
        f"The model needs inputs to run, and {dumps[0].folder.path} holds none that can be used. "
        "Give the samples that the dump was made from, with -i."
    )


def _run_within_memory(
    models: dict[int, Runnable], inputs: Inputs, options: OpenOptions, is_comparison: bool
) -> dict[int, LiveTrace]:
    """Run the models; and again on smaller samples, if a batch is too large."""
    run = partial(_run_models, options=options, is_comparison=is_comparison)
    traces, first = run(models, inputs), min(models)
    whole = replace(traces[first].inputs, preprocessing=inputs.preprocessing)
    split = split_batches(
        whole,
        [trace.given_specs for trace in traces.values()],
        lambda rows: run({first: models[first]}, rows)[first],
        options.run.max_memory,
    )
    return traces if split is whole else run(models, split)


def _run_models(
    models: dict[int, Runnable], inputs: Inputs, options: OpenOptions, is_comparison: bool
) -> dict[int, LiveTrace]:
    traces: dict[int, LiveTrace] = {}
    runners = {side: choose_runner(options.run, model) for side, model in models.items()}
    for side, model in models.items():
        own = options.candidate_preprocessing if side > 0 else None
        preprocessing = own or inputs.preprocessing
        has_device = runners.get(1, runners[side]) is runners[side]  # --provider is the candidate's runtime's
        run = options.run if has_device else replace(options.run, provider=None, provider_options={})
        encodings = options.encodings if side < 2 or options.encodings == NO_ENCODINGS else None
        if side == 0 and is_comparison:  # as the reference, AIMET's export is the float model that it holds
            run, encodings = _choose_reference_device(runners[side], options), NO_ENCODINGS
        traces[side] = live = run_model(model, encodings, replace(inputs, preprocessing=preprocessing), run)
        traces[side] = live = _join_split_outputs(live, traces[0], run) if side and 0 in traces else live
        if live.inputs.samples is not inputs.samples:  # this model split a stack, or padded text: so must all
            inputs = replace(live.inputs, preprocessing=inputs.preprocessing)
            if len(traces) > 1:
                return _run_models(models, inputs, options, is_comparison)
        if side == 0 and is_comparison:
            inputs = _with_reference(inputs, live)
    return traces


def _join_split_outputs(candidate: LiveTrace, reference: LiveTrace, run: RunOptions) -> LiveTrace:
    ours, theirs = reference.onnx_model, candidate.onnx_model
    if not (ours and theirs and (outputs := list_split_outputs(ours, theirs))):
        return candidate
    warn(
        "joined-outputs",
        f"The candidate gives {first_few(outputs, 3)} in parts, which were joined to compare.",
    )
    return run_loaded(join_outputs(ours, theirs, outputs), candidate.inputs, run)


def _with_reference(inputs: Inputs, reference: Trace) -> Inputs:
    topology = reference.info.topology
    taken = [
        ReferenceInput(name, values.shape, topology.channel_axis(name) == 1)
        for name, values in reference.feed(0).items()
        if topology and is_numeric(values)
    ]
    return replace(inputs, reference=taken)


def _choose_reference_device(runner: Runner, options: OpenOptions) -> RunOptions:
    """Keep the reference off the candidate's device, whose own error would be on both sides and cancel."""
    given, wanted = options.run, options.reference_provider
    if wanted is None:
        return replace(given, provider=None, provider_options=runner.float32_options)
    is_shared = wanted.lower() == (given.provider or "cpu").lower()
    return replace(given, provider=wanted, provider_options=given.provider_options if is_shared else {})


def _run_for_dumps(
    model: Model, dumps: dict[int, Dump], inputs: Inputs | None, options: OpenOptions
) -> SampledReference:
    for warning in inputs.warnings if inputs else ():  # this run is neither side, so no trace carries them
        warn(warning.code, warning.message)
    return run_reference(model, inputs or find_dumped_inputs(model, dumps.values(), options.run), options.run)


def _open_best_named(dumps: dict[int, Dump]) -> dict[int, Trace]:
    """Open the dump with most real values, to lend its names to the others: scales can be fitted only to those."""
    opened = ((side, RawDump(dump)) for side, dump in dumps.items())
    side, trace = min(opened, key=lambda pair: len(pair[1].unscaled))
    if not trace.dump.is_ordered:
        warn(
            "no-graph-order",
            "These dumps do not record the order of their layers, so the first to differ is unknown. "
            "Name the float model with --model.",
        )
    return {side: trace}


def _first_float_model(traces: Iterable[Trace]) -> Model | None:
    return next((m for m in map(load_traced_model, traces) if m and not m.topology.is_quantized), None)


def _find_float_model(reference: Trace, given: Path | None) -> Model | None:
    """Find the model to replay: float, and with the names and inputs that the reference holds."""
    info = reference.info
    if given is None:
        return _load_tflite(reference, load_float_model) or _first_float_model([reference])
    model = (load_float_model(given) if is_tflite(given) else None) or load_model(given)
    known = model.topology.activations
    if not set(model.topology.inputs) <= set(reference.names) or known.keys().isdisjoint(reference.names):
        raise TracediffError(
            f"--model {given} has tensors such as {first_few(known, 3)}, but the reference has "
            f"{first_few(reference.names, 3)}. Name the float model that the reference was made from."
        )
    is_float = info.topology and not info.topology.is_quantized
    if is_float and info.model_sha256 and not has_hashes(given, info.model_sha256, info.weights_sha256):
        warn(
            "model-changed",
            f"{given.name} is not the file that the reference was made from, so causes may be wrong.",
        )
    return model
