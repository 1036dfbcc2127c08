"""Open a dump against a float model or another trace, with the dump's own inputs where none are given."""

import math
from collections.abc import Iterable
from functools import partial
from itertools import islice, product

import numpy as np

from tracediff.backends.options import RunOptions, plain_options
from tracediff.backends.ort import OrtTrace
from tracediff.base.arrays import Array, Shape, Tensors
from tracediff.base.errors import TracediffError, first_few, pluralize
from tracediff.data.inputs.samples import Inputs
from tracediff.graph.model import InputSpec, Model
from tracediff.pairing.dumps.decoder import Decoder, Decoding, list_decodings, read_arrays
from tracediff.pairing.dumps.entries import Dump, Entry
from tracediff.pairing.dumps.frames import WRITES_BATCHES, fit_frames
from tracediff.pairing.dumps.map_csv import write_map
from tracediff.pairing.dumps.matcher import match_dump
from tracediff.pairing.dumps.names import NameIndex
from tracediff.pairing.dumps.pair_by_name import match_by_name
from tracediff.pairing.dumps.reference import DumpReference
from tracediff.pairing.dumps.traces import MatchedDump, RawDump
from tracediff.pairing.dumps.unread import warn_of_unread_tensors

_MOST_TRIED = 4  # ways to read a dump's copy of the inputs


def find_dumped_inputs(model: Model, dumps: Iterable[Dump], options: RunOptions) -> Inputs | None:
    """Read the inputs that a dump holds, in the way under which its other tensors best match the model's."""

    def confirmation_db(dump: Dump, inputs: Inputs) -> float:
        reference = run_reference(model, inputs, options)
        return match_by_name(dump, reference, Decoder(reference)).confirmation_db

    for dump in dumps:
        if dump.kind in WRITES_BATCHES and not any(map(_has_open_size, model.inputs)):
            dump = fit_frames(dump, run_reference(model, None, options))
        if ways := _list_dumped_inputs(dump, model):
            return max(ways, key=partial(confirmation_db, dump)) if len(ways) > 1 else ways[0]
    return None


def run_reference(model: Model, inputs: Inputs | None, options: RunOptions) -> DumpReference:
    """Run the float model on `inputs`, or with none only for its shapes."""
    trace = OrtTrace(model, inputs or _make_blank_inputs(model), plain_options(options))
    return DumpReference(trace, model, options, has_values=inputs is not None)


def open_matched(dump: Dump, reference: DumpReference, with_graph: bool = False) -> MatchedDump:
    dump, path = fit_frames(dump, reference), dump.folder.path
    check_sample_count(dump, reference)
    trace = MatchedDump(dump, reference, match_dump(dump, reference), with_graph)
    write_requested_map(trace)
    warn_of_unread_tensors(dump, reference.names, trace.names)
    if not trace.names:
        raise TracediffError(
            f"No tensors could be paired. The reference has {first_few(reference.shapes, 3)}; {path} has "
            f"{first_few((f'{name} ({reason})' for name, reason in trace.info.unpaired.items()), 2)}. "
            + " ".join([*(record.message for record in dump.warnings), ""])
            + "Check that the dump comes from this model and these inputs, or pair them with --map."
        )
    return trace


def check_sample_count(dump: Dump, reference: DumpReference) -> None:
    given, path = reference.trace.samples, dump.folder.path
    if reference.has_values and len(given) != len(dump.samples):
        raise TracediffError(
            f"The dump {path} holds {pluralize(len(dump.samples), 'sample')} ({first_few(dump.samples, 3)}), "
            f"but it is compared on {pluralize(len(given), 'sample')} ({first_few(given, 3)}). "
            "Give just the inputs that the dump was made from, in the same order."
        )


def write_requested_map(trace: RawDump | MatchedDump) -> None:
    if path := trace.dump.folder.options.write_map:
        write_map(path, trace.map_rows())


def _list_dumped_inputs(dump: Dump, model: Model) -> list[Inputs]:
    """List the ways to read the dump's copy of the inputs, the likeliest first; none if it has no usable copy."""
    names = NameIndex(model.topology.activations)
    choices = []
    for spec in model.inputs:
        entries = [entry for entry in dump.entries.values() if not entry.refusal]
        named = [entry for entry in entries if spec.name in names.meant_by(entry)]
        likely = [entry for entry in entries if entry.is_input and len(model.inputs) == 1]
        usable = {entry: found for entry in named or likely if (found := _decode_input(entry, spec))}
        if not usable or (len(usable) > 1 and not named):
            return []
        entry = min(usable, key=lambda entry: (entry.tensor is None, abs(entry.stage)))  # before any rounding
        choices.append([(spec, entry, decoding) for decoding, _ in usable[entry]])
    ways, samples = islice(product(*choices), _MOST_TRIED), range(len(dump.samples))
    feeds = ([partial(_read_feed, dump, sample, way) for sample in samples] for way in ways)
    return [Inputs(list(dump.samples), [{None: feed} for feed in by_sample]) for by_sample in feeds]


def _has_open_size(spec: InputSpec) -> bool:
    return spec.dtype is None or spec.shape is None or None in spec.shape[1:]


def _make_blank_inputs(model: Model) -> Inputs:
    """Make one sample of zeros, which serves only to find the tensors' shapes."""
    feed: dict[str | None, Array] = {}
    for spec in model.inputs:
        if _has_open_size(spec):
            raise TracediffError(
                f"The dump does not hold the input {spec}, whose size is open, so the shapes of its tensors are "
                "unknown. Give the samples that it was made from, with -i."
            )
        feed[spec.name] = np.zeros([size or 1 for size in spec.shape or ()], spec.dtype)
    return Inputs(["blank"], [feed])


def _decode_input(entry: Entry, spec: InputSpec) -> list[tuple[Decoding, Array]]:
    found = []
    for array in read_arrays(entry):
        for shape in _list_shapes(spec, entry.find_shape(array), array.size):
            found += list_decodings(entry, [array], shape, spec.dtype or array.dtype)
    found = [(decoding, values) for decoding, values in found if not decoding.needs_scale]
    # Bytes that are codes could pass as narrow floats, so only the likeliest type counts.
    is_likeliest = not entry.file.is_raw or spec.dtype is None or spec.dtype.kind != "f"
    found = [pair for pair in found if is_likeliest or pair[0].dtype in (entry.dtypes[0], spec.dtype)]
    return sorted(found, key=lambda pair: pair[0].layout != (entry.layout or "NCHW"))


def _list_shapes(spec: InputSpec, stated: Shape | None, size: int) -> list[Shape]:
    """List the shapes that the input may have, with its open sizes filled in from the file."""
    if spec.shape is None:
        return [stated or (size,)]
    if None not in spec.shape[1:]:
        known = math.prod(filter(None, spec.shape))
        return [tuple(wanted or size // known for wanted in spec.shape)]
    last = ((1,) * len(spec.shape) + (stated or (size,)))[-len(spec.shape) :]
    orders = [last, (last[0], last[-1], *last[1:-1])][: 1 + (len(last) > 2)]
    fitting = (s for s in orders if all(b in (a, None) for a, b in zip(s, spec.shape, strict=True)))
    return list(dict.fromkeys(fitting))


def _read_feed(dump: Dump, sample: int, choice: tuple[tuple[InputSpec, Entry, Decoding], ...]) -> Tensors:
    feed = {}
    for spec, first, chosen in choice:
        entry = dump.entry(first.key, sample)
        found = [pair for pair in _decode_input(entry, spec) if pair[0].order == chosen.order]
        if not found:
            raise TracediffError(f"{entry.file.path} does not fit the input {spec}. Copy the dump again.")
        decoding, values = found[0]
        feed[spec.name] = decoding.dequantize(values).astype(spec.dtype)
    return feed
