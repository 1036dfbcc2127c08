"""Pair hooked values with the tensors of a float export.

The two compute the same to float32's precision, so equal values are a sure pair. After a fault nothing is equal:
there the dumps' matcher takes over, and each pair that it guesses must be borne out by a replay.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from tracediff.base import thresholds
from tracediff.base.errors import first_few, warn
from tracediff.base.metrics import snr_between
from tracediff.graph.ops import MOVES
from tracediff.graph.topology import Node
from tracediff.pairing.dumps.alignment import Alignment, Changes, Clues
from tracediff.pairing.dumps.decoder import Decoder, Decoding, Pairing
from tracediff.pairing.dumps.entries import Dump, Entry
from tracediff.pairing.dumps.matcher import DumpMatch, Matcher
from tracediff.pairing.dumps.reference import DumpReference
from tracediff.pairing.dumps.value_sample import ValueSample
from tracediff.pairing.eager.recording import Recording
from tracediff.pairing.eager.scopes import read_scopes

_NO_TWIN = "no tensor of the export holds it: fused, folded or left out"


@dataclass(frozen=True)
class HookedMatch:
    match: DumpMatch
    owners: Mapping[str, str]  # by tensor: the module that computed its hooked value
    modules: Collection[str]
    scopes: Mapping[Node, str]
    skipped: Mapping[str, str]  # by tensor: a module whose result its layer should read, and does not
    resized: Mapping[str, Entry]  # by tensor: the result of its module, where that has another shape


def match_hooked(dump: Dump, reference: DumpReference) -> HookedMatch:
    recording = dump if isinstance(dump, Recording) else None
    owners = {e: recording.owners[e.name] if recording else e.name for e in dump.entries.values()}
    modules = recording.modules if recording else list(owners.values())
    scopes = read_scopes(reference.model, modules) if reference.model else {}
    decoder, clues = Decoder(reference), Clues()
    outputs = {t: dump.entries["", name] for t, name in (recording.outputs if recording else {}).items()}
    outputs = _reorder(
        {t: entry for t, entry in outputs.items() if t in reference.shapes}, reference, decoder
    )
    hints = _list_hints(reference, owners, scopes)
    for entry in owners:
        if entry.refusal:
            clues.refused[entry] = entry.refusal
        elif entry.tensor in reference.shapes:
            clues.named[entry.tensor] = [entry]
        elif entry not in outputs.values():
            clues.free[entry] = hints[entry]
    clues.named |= {t: [entry] for t, entry in outputs.items() if decoder.has_size(entry, t)}
    _name_equals(clues, reference, decoder)
    resized = _find_resized(clues, owners, reference, decoder)
    alignment = Alignment(list(owners), reference, decoder, clues)
    Matcher(alignment).run()
    skipped = _settle(alignment) if reference.model else {}
    # A result in another shape is a finding.
    paired = alignment.paired | {t: _pair_as_it_is(entry, t, decoder) for t, entry in outputs.items()}
    for tensor in (
        name for name in reference.topology.outputs if name in reference.shapes.keys() - paired.keys()
    ):
        # No hook sees a last flatten or squeeze.
        if found := paired.get(reference.topology.origin(tensor, MOVES - {"Transpose"}, paired)):
            for pairing in decoder.list_pairings(found.entry, tensor)[:1]:
                paired[tensor] = pairing
    pairings = {tensor: paired[tensor] for tensor in reference.shapes if tensor in paired}
    held = {pairing.entry for pairing in pairings.values()}
    refused = {entry: _NO_TWIN for entry in owners if entry not in held} | clues.refused
    return HookedMatch(
        DumpMatch(pairings, refused, [], [], {}),
        {tensor: owners[pairing.entry] for tensor, pairing in pairings.items()},
        modules,
        scopes,
        {tensor: owners[entry] for tensor, entry in skipped.items()},
        resized,
    )


def _reorder(outputs: dict[str, Entry], reference: DumpReference, decoder: Decoder) -> dict[str, Entry]:
    """Give each output the result that equals it, if that is not the one in its place."""
    found = dict(outputs)
    for tensor in outputs:
        target = reference.sampled.get(tensor)
        equal = [
            t for t, e in found.items() if any(_is_equal(p, target) for p in decoder.list_pairings(e, tensor))
        ]
        if len(equal) == 1:
            found[tensor], found[equal[0]] = found[equal[0]], found[tensor]
    if moved := [tensor for tensor in outputs if found[tensor] != outputs[tensor]]:
        warn(
            "output-order",
            f"The export has the module's results in another order, at {first_few(moved)}. They were paired by "
            "value. Check that output_names calls each what it is.",
        )
    return found


def _find_resized(
    clues: Clues, owners: Mapping[Entry, str], reference: DumpReference, decoder: Decoder
) -> dict[str, Entry]:
    resized = dict[str, Entry]()
    for entry in (entry for entry in clues.free if entry.name == owners[entry]):
        for shape in filter(None, decoder.list_shapes(entry).values()):
            alike = {
                t: reference.shapes[t] for t in clues.free[entry] if len(reference.shapes[t]) == len(shape)
            }
            resized |= {} if shape in alike.values() else dict.fromkeys(alike, entry)
    return resized


def _list_hints(
    reference: DumpReference, owners: Mapping[Entry, str], scopes: Mapping[Node, str]
) -> dict[Entry, set[str]]:
    """An entry may hold what leaves its module's nodes. A module's name may equal a tensor's by chance."""
    topology, leaving = reference.topology, defaultdict(set)
    for node, scope in scopes.items():
        for name in filter(reference.shapes.__contains__, node.outputs):
            readers = [scopes.get(reader) for reader in topology.consumers(name)]
            if name in topology.outputs or any(reader != scope for reader in readers):
                leaving[scope].add(name)
    return {entry: leaving[owner] | set(reference.names.meant_by(entry)) for entry, owner in owners.items()}


def _name_equals(clues: Clues, reference: DumpReference, decoder: Decoder) -> None:
    """Pair each tensor with a free entry that equals it. Of several, take the hinted one, then the first."""
    equals = defaultdict(list)
    for entry, hints in clues.free.items():
        for tensor in dict.fromkeys([*hints, *decoder.list_alike(entry)]):
            for pairing in decoder.list_pairings(entry, tensor)[:1]:
                is_telling = tensor in hints or pairing.sampled.values.any()
                if is_telling and _is_equal(pairing, reference.sampled.get(tensor)):
                    equals[entry].append(
                        (not decoder.has_own_shape(entry, tensor), tensor not in hints, tensor)
                    )
    places = reference.topology.activations
    ranked = ((*found[:2], places[found[2]], found[2], entry) for entry in equals for found in equals[entry])
    for *_, tensor, entry in sorted(ranked, key=lambda item: item[:3]):
        if tensor not in clues.named and entry in clues.free:
            clues.named[tensor] = [entry]
            clues.reasons[entry, tensor] = "value"
            del clues.free[entry]
    for entry in equals:  # copies, which could only be paired wrongly
        clues.free.pop(entry, None)


def _is_equal(
    pairing: Pairing, target: ValueSample | None, least_db: float = thresholds.FLOAT_NOISE_DB
) -> bool:
    return target is not None and snr_between(pairing.sampled.values, target.values) >= least_db


def _pair_as_it_is(entry: Entry, tensor: str, decoder: Decoder) -> Pairing:
    (values,) = decoder.arrays(entry)
    decoding = Decoding(values.dtype.name, tuple(range(values.ndim)))
    return Pairing(entry, tensor, decoding, ValueSample(values), "position")


def _settle(alignment: Alignment) -> dict[str, Entry]:
    """Drop the guesses that nothing bears out, and find the entries that a wrong layer should have read."""
    topology, clues = alignment.reference.topology, alignment.clues

    def is_exact(tensor: str, changes: Changes | None = None) -> bool:
        target = alignment.predict([tensor], changes).get(tensor)
        return _is_equal(alignment.paired[tensor], target, thresholds.NEGLIGIBLE_DB)

    skipped, wrong_guesses = dict[str, Entry](), set[str]()
    for tensor in [name for name in alignment.reference.shapes if name in alignment.paired]:
        pairing = alignment.paired[tensor]
        is_equal = _is_equal(pairing, alignment.reference.sampled.get(tensor))
        if is_equal or tensor in topology.inputs or is_exact(tensor):
            continue
        if tensor not in clues.named and tensor not in topology.outputs:
            readers = [name for name in alignment.paired if tensor in alignment.list_sources(name)]
            is_needless = readers and all(is_exact(name, {tensor: None}) for name in readers)
            if is_needless or not (tensor in clues.free[pairing.entry] or any(map(is_exact, readers))):
                alignment.change({tensor: None})
                continue
        other = next(
            (p for p in _list_other_sources(alignment, tensor) if is_exact(tensor, {p.tensor: p})), None
        )
        if (
            other and other.tensor in wrong_guesses
        ):  # as a Conv's own result is, once its BatchNorm is folded in
            alignment.change({other.tensor: other})
        elif other:
            skipped[tensor] = other.entry
        elif tensor not in clues.named:
            wrong_guesses.add(tensor)
    return skipped


def _list_other_sources(alignment: Alignment, tensor: str) -> Iterator[Pairing]:
    """List the entries that were left over, the nearest first, as each tensor that the layer reads."""
    place = alignment.places[alignment.paired[tensor].entry]
    nearest = sorted(alignment.left_over, key=lambda entry: abs(alignment.places[entry] - place))
    for source in alignment.reference.topology.upstream([tensor], alignment.paired)[1]:
        fitting = [entry for entry in nearest if alignment.decoder.has_own_shape(entry, source)]
        for entry in fitting[: thresholds.LEADING_LAYERS]:
            yield from alignment.decoder.list_pairings(entry, source)[:1]
