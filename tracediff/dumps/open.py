"""Turn dumps into traces, with the help of a float model or another trace where there is one."""

from collections.abc import Iterable
from functools import partial

from tracediff.dumps.decoder import Decoder
from tracediff.dumps.dumped_inputs import list_dumped_inputs, make_blank_inputs
from tracediff.dumps.entries import Dump
from tracediff.dumps.map_csv import write_map
from tracediff.dumps.matcher import match_dump
from tracediff.dumps.pair_by_name import match_by_name
from tracediff.dumps.reference import DumpReference
from tracediff.dumps.traces import MatchedDump, RawDump
from tracediff.errors import TracediffError, first_few, pluralize
from tracediff.graph.model import Model
from tracediff.inputs.samples import Inputs
from tracediff.runners.options import RunOptions, plain_options
from tracediff.runners.ort import OrtTrace


def find_dumped_inputs(model: Model, dumps: Iterable[Dump], options: RunOptions) -> Inputs | None:
    """Read the inputs that a dump holds. Of several ways to read them, take the one that the rest bears out."""

    def confirmation_db(dump: Dump, inputs: Inputs) -> float:
        reference = run_reference(model, inputs, options)
        return match_by_name(dump, reference, Decoder(reference)).confirmation_db

    for dump in dumps:
        if ways := list_dumped_inputs(dump, model):
            return max(ways, key=partial(confirmation_db, dump)) if len(ways) > 1 else ways[0]
    return None


def run_reference(model: Model, inputs: Inputs | None, options: RunOptions) -> DumpReference:
    """Run the float model on `inputs`, or with none only for its shapes."""
    trace = OrtTrace(model, inputs or make_blank_inputs(model), plain_options(options))
    return DumpReference(trace, model, options, has_values=inputs is not None)


def open_matched(dump: Dump, reference: DumpReference, with_graph: bool = False) -> MatchedDump:
    given, path = reference.trace.samples, dump.folder.path
    if reference.has_values and len(given) != len(dump.samples):
        raise TracediffError(
            f"The dump {path} holds {pluralize(len(dump.samples), 'sample')} ({first_few(dump.samples, 3)}), "
            f"but it is compared on {pluralize(len(given), 'sample')} ({first_few(given, 3)}). "
            "Give just the inputs that the dump was made from, in the same order."
        )
    trace = MatchedDump(dump, reference, match_dump(dump, reference), with_graph)
    write_requested_map(trace)
    if not trace.names:
        raise TracediffError(
            f"No tensors could be paired. The reference has {first_few(reference.shapes, 3)}; {path} has "
            f"{first_few((f'{name} ({reason})' for name, reason in trace.info.unpaired.items()), 2)}. "
            + " ".join([*(record.message for record in dump.warnings), ""])
            + "Check that the dump comes from this model and these inputs, or pair them with --map."
        )
    return trace


def write_requested_map(trace: RawDump | MatchedDump) -> None:
    if path := trace.dump.folder.options.write_map:
        write_map(path, trace.map_rows())
