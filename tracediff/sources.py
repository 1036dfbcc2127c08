"""From what the user named to a Trace."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from tracediff.dumps.decoder import Decoder
from tracediff.dumps.dumped_inputs import list_dumped_inputs, make_blank_inputs
from tracediff.dumps.entries import Dump, DumpOptions
from tracediff.dumps.map_csv import write_map
from tracediff.dumps.matched_trace import MatchedDump
from tracediff.dumps.pair_by_name import match_by_name
from tracediff.dumps.raw_trace import RawDump
from tracediff.dumps.readers.polygraphy import load_iterations
from tracediff.dumps.readers.table import is_dump_file, read_dump
from tracediff.dumps.reference import DumpReference
from tracediff.errors import TracediffError, WarningRecord, first_few, pluralize
from tracediff.graph.mapped_weights import load_mapped
from tracediff.graph.model import Model, file_sha256, load_model
from tracediff.inputs.samples import NO_INPUTS, Inputs, PathLike
from tracediff.runners.live import LiveTrace
from tracediff.runners.options import RunOptions, is_ir
from tracediff.runners.ort import OrtTrace
from tracediff.traces.folder import SavedTrace
from tracediff.traces.manifest import MANIFEST, is_trace
from tracediff.traces.trace import Trace

Source = PathLike | Trace

NO_DUMP = (
    "--source-kind, --layer-info, --map and --write-map describe a vendor's dump, but each source here is a "
    "model or a trace. Leave them out."
)


def open_source(
    source: Source,
    model: Path | None = None,
    inputs: Inputs | None = None,
    options: RunOptions | None = None,
    dump_options: DumpOptions | None = None,
) -> Trace:
    """A model, a saved trace, or a dump, which takes its names and shapes from the float `model` if given."""
    options, dump_options = options or RunOptions(), dump_options or DumpOptions()
    found = recognised(source, dump_options)
    if not isinstance(found, Dump) and dump_options != DumpOptions():
        raise TracediffError(NO_DUMP)
    if isinstance(found, Path):
        if inputs is None:
            raise TracediffError(NO_INPUTS)
        found = run_model(found, inputs, options)
    if isinstance(found, Trace):
        if model:
            message = f"Only a vendor's dump takes its names from a model, so {model.name} was not used."
            found.info.warnings.append(WarningRecord("unused-model", message))
        return found
    if model is None:
        return bare(found)
    trace = match_dump(found, model_reference(load_model(model), inputs, [found], options))
    trace.info.topology = trace.reference.topology
    return trace


def recognised(source: Source, dump_options: DumpOptions) -> Path | Trace | Dump:
    """A model's path, a trace that needs no running, or a dump that is still to be placed."""
    if isinstance(source, Trace):
        return source.dump if isinstance(source, RawDump | MatchedDump) else source
    path = Path(source)
    if is_model(path):
        return path
    is_ours = is_trace(path) or ((path / MANIFEST).exists() and any(path.glob("sample_0*")))
    return SavedTrace(path) if is_ours else read_dump(path, dump_options)


def is_model(source: Source) -> bool:
    return not isinstance(source, Trace) and Path(source).is_file() and not is_dump_file(Path(source))


def run_model(path: Path, inputs: Inputs, options: RunOptions) -> LiveTrace:
    if options.runtime == "openvino" or is_ir(path):
        from tracediff.runners.openvino import OpenVinoTrace

        return OpenVinoTrace(path, _with_saved_feeds(inputs), options)
    return OrtTrace(load_mapped(path), _with_saved_feeds(inputs), options)


def _with_saved_feeds(inputs: Inputs) -> Inputs:
    """A file from Polygraphy's --save-inputs holds any number of samples."""
    paths = [parts.get(None) for parts in inputs.samples]
    files = [path for path in paths if isinstance(path, Path) and path.suffix.lower() == ".json"]
    if len(files) < len(paths):
        return inputs
    feeds = {f"{path.name}#{n}": feed for path in files for n, feed in enumerate(load_iterations(path))}
    if not feeds:
        raise TracediffError(
            f"Found no samples in {first_few(files)}. Save them with Polygraphy's --save-inputs."
        )
    return replace(inputs, labels=list(feeds), samples=[{None: feed.copy} for feed in feeds.values()])


def open_stored(source: Source, model: Path | None = None) -> Trace:
    """A trace that needs no inputs."""
    if is_model(source):
        raise TracediffError(
            f"Expected a trace folder or a vendor's dump, but {source} is a file. Dump it first."
        )
    return open_source(source, model)


def model_reference(
    model: Model, inputs: Inputs | None, dumps: Sequence[Dump], options: RunOptions
) -> DumpReference:
    """The float model, run on `inputs`, or on a dump's own, or else only for its shapes."""
    inputs = _with_saved_feeds(inputs) if inputs else dumped_inputs(model, dumps, options)
    trace = OrtTrace(model, inputs or make_blank_inputs(model), RunOptions(custom_ops=options.custom_ops))
    return DumpReference(trace, model, options, has_values=inputs is not None)


def dumped_inputs(model: Model, dumps: Sequence[Dump], options: RunOptions) -> Inputs | None:
    """The inputs that a dump holds. Of several ways to read them, the one that the rest of it bears out."""

    def confirmation_db(dump: Dump, inputs: Inputs) -> float:
        reference = model_reference(model, inputs, [], options)
        return match_by_name(dump, reference, Decoder(reference)).confirmation_db

    for dump in dumps:
        if ways := list_dumped_inputs(dump, model):
            return max(ways, key=partial(confirmation_db, dump)) if len(ways) > 1 else ways[0]
    return None


def match_dump(dump: Dump, reference: DumpReference) -> MatchedDump:
    given = reference.trace.samples
    if reference.has_values and len(given) != len(dump.samples):
        raise TracediffError(
            f"The dump {dump.folder.path} holds {pluralize(len(dump.samples), 'sample')} "
            f"({first_few(dump.samples, 3)}), "
            f"but it is compared on {pluralize(len(given), 'sample')} ({first_few(given, 3)}). "
            "Give just the inputs that the dump was made from, in the same order."
        )
    trace = MatchedDump(dump, reference)
    if dump.folder.options.write_map:
        write_map(dump.folder.options.write_map, trace.map_rows())
    if not trace.names:
        raise TracediffError(
            f"No tensors could be paired. The reference has {first_few(reference.shapes, 3)}; {dump.folder.path} has "
            f"{first_few((f'{name} ({reason})' for name, reason in trace.info.unplaced.items()), 2)}. "
            + " ".join([*(notice.message for notice in dump.folder.warnings), ""])
            + "Check that the dump comes from this model and these inputs, or pair them with --map."
        )
    return trace


def bare(dump: Dump) -> RawDump:
    trace = RawDump(dump)
    if dump.folder.options.write_map:
        write_map(dump.folder.options.write_map, trace.map_rows())
    return trace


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
    if path is None or is_ir(path) or not path.is_file():
        return None
    if file_sha256(path) != trace.info.model_sha256:
        message = (
            f"{path.name} has changed since the trace {trace.info.path.name} was made, so it was not used."
        )
        trace.info.warnings.append(WarningRecord("model-changed", message))
        return None
    return load_mapped(path)
