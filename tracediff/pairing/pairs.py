"""Pair the tensors of two traces, by whatever both have: names, weights, structure, and then values.

Tensors that carry one value through Q/DQ form a group. Groups are paired, and each is read where the next layer
reads it.
"""

import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tracediff.backends.options import RunOptions
from tracediff.base.arrays import is_numeric
from tracediff.base.layout import Order
from tracediff.data.traces.trace import Doubt, Trace
from tracediff.graph.model import Model
from tracediff.graph.topology import Topology, ValueGroups
from tracediff.pairing.by_graph import GraphMatch, StructureMatcher, TracedGroups, match_names, match_weights
from tracediff.pairing.unmatched import HELPER, Unmatched
from tracediff.pairing.values.alignment import Alignment, Clues
from tracediff.pairing.values.decoder import Decoder
from tracediff.pairing.values.entries import Entry, TensorFile
from tracediff.pairing.values.matcher import Matcher
from tracediff.pairing.values.reference import SampledReference


@dataclass(frozen=True)
class Pair:
    tensor: str  # the reference model's own name
    reference_tensor: str  # what is read on each side
    candidate_tensor: str
    matched_by: str
    candidate_label: str  # for an output, the name under which the untouched candidate returns it
    order: Order | None = None  # where the candidate holds it in another shape
    doubt: Doubt = Doubt.NONE


class _Partner(NamedTuple):
    group: str  # the candidate's
    matched_by: str
    order: Order | None = None
    doubt: Doubt = Doubt.NONE


def pair_tensors(
    reference: Trace,
    candidate: Trace,
    model: Model | None = None,
    options: RunOptions | None = None,
    uses_values: bool = True,
) -> tuple[list[Pair], list[Unmatched]]:
    """Find the pairs, in the reference's graph order, and what is left on each side. `model` is the float one."""
    ours, theirs = TracedGroups(reference), TracedGroups(candidate)
    model, options = model or reference.onnx_model, options or RunOptions()
    partners = _find_partners(ours, theirs, model, options, uses_values)
    pairs = []
    for group, own in ours.traced.items():
        if (partner := partners.get(group)) and (other := theirs.traced.get(partner.group)):
            how, doubt = partner.matched_by, partner.doubt
            if alias := candidate.info.aliases.get(other) or reference.info.aliases.get(own):
                how, doubt = alias.matched_by, alias.doubt
            elif how == "name" and other != own:
                how = "structure"
            label = theirs.label(partner.group)
            pairs.append(Pair(ours.label(group), own, other, how, label, partner.order, doubt))
    return pairs, list(_list_unmatched(ours, theirs, partners))


def _find_partners(
    reference: TracedGroups,
    candidate: TracedGroups,
    model: Model | None,
    options: RunOptions,
    uses_values: bool,
) -> dict[str, _Partner]:
    named = match_names(reference, candidate)
    twins = match_weights(reference.trace, candidate, named)
    match = StructureMatcher(reference, candidate, named, twins).run()
    partners = {group: _Partner(members[0], how) for group, (members, how) in match.sure.items()}
    if not (uses_values and _needs_values(reference, candidate, match)):
        return partners
    sampled = SampledReference(reference.trace, model, options)
    by_value = _match_values(sampled, reference, candidate, match, options.max_memory)

    def stands(group: str) -> bool:
        """Whether the graphs' pair holds whatever the values say: it is by name, or they could not test it."""
        partner = partners[group].group
        is_tested = group in reference.traced and partner in candidate.traced
        is_end = group in reference.topology.inputs or reference.is_output(group)
        return partner in named or not is_tested or (is_end and group not in by_value)

    return by_value | {group: partners[group] for group in filter(stands, partners)}


def _needs_values(reference: TracedGroups, candidate: TracedGroups, match: GraphMatch) -> bool:
    """Whether the graphs differ by more than names, quantizers, and what one side fused."""
    if not (reference.topology.nodes and candidate.topology.nodes):
        return False
    held = {members[0] for members, _ in match.sure.values()}
    if any(group in candidate.real and partner in reference.real for group, partner in match.hints):
        return True
    for partner, (members, _) in match.sure.items():
        is_gap = reference.has_unpaired_inside(partner, match.sure)
        if len(members) > 1 or (is_gap and candidate.has_unpaired_inside(members[0], held)):
            return True
    if any(reference.of[name] not in match.sure for name in reference.topology.outputs):
        return not candidate.real <= held
    feeds = (side.trace.feed(0) for side in (reference, candidate))
    shapes = [[values.shape for values in feed.values() if is_numeric(values)] for feed in feeds]
    return sorted(shapes[0]) != sorted(shapes[1])


def _is_helper(topology: Topology, tensor: str) -> bool:
    """Whether it holds dynamic quantization's codes, scales or integer sums, and no value of the model's."""
    passed = {"Mul"} if topology.op(tensor) == "Mul" else {"MatMulInteger", "ConvInteger", "Cast"}
    return topology.op(topology.origin(tensor, passed)) == "DynamicQuantizeLinear"


def _list_unmatched(
    ours: TracedGroups, theirs: TracedGroups, partners: dict[str, _Partner]
) -> Iterator[Unmatched]:
    reference, candidate = ours.trace.info, theirs.trace.info
    for group in ours.members:
        partner, tensor = partners.get(group), ours.label(group)
        if group not in ours.traced:
            yield Unmatched(tensor, "reference", reference.untraced.get(group, "not traced"))
        elif partner is None and reference.topology and tensor in reference.topology.inputs:
            yield Unmatched(tensor, "reference", "an input, which the candidate does not hold")
        elif partner is None:
            yield Unmatched(
                tensor, "reference", "not in the candidate (fused into the next layer, or renamed)"
            )
        elif partner.group not in theirs.traced:
            reason = candidate.untraced.get(partner.group, "not traced")
            yield Unmatched(tensor, "reference", f"the candidate's is {reason}")
    taken = {partner.group for partner in partners.values()}
    extra = (name for group, name in theirs.traced.items() if group not in taken)
    for name in extra:
        reason = HELPER if _is_helper(theirs.topology, name) else "no counterpart in the reference"
        yield Unmatched(name, "candidate", reason)
    for side, info in (("reference", reference), ("candidate", candidate)):
        yield from (Unmatched(name, side, reason) for name, reason in info.unpaired.items())


def _match_values(
    reference: SampledReference,
    groups: ValueGroups,
    candidate: TracedGroups,
    match: GraphMatch,
    max_memory: int | None,
) -> dict[str, _Partner]:
    """Find a partner for each of the reference's `groups` by value, matching the first sample as a dump is."""
    with tempfile.TemporaryDirectory() as scratch:
        entries = _save_entries(candidate, match, Path(scratch), max_memory)
        clues, decoder = _gather_clues(entries, groups, candidate, match), Decoder(reference)
        by_value = Matcher(Alignment(list(entries.values()), reference, decoder, clues)).run()
        partners = {}
        for tensor, pairing in by_value.pairings.items():
            is_plain = decoder.has_own_shape(pairing.entry, tensor) and pairing.decoding.layout == "NCHW"
            order = None if is_plain else pairing.decoding.order
            partner = _Partner(pairing.entry.name, pairing.matched_by, order, by_value.doubts[tensor])
            partners[groups.of[tensor]] = partner
        return partners


def _save_entries(
    candidate: TracedGroups, match: GraphMatch, folder: Path, max_memory: int | None
) -> dict[str, Entry]:
    """Write the real values of the groups that are paired or could be, so that few are in memory at a time."""
    held = {group for members, _ in match.sure.values() for group in members}
    groups = held | candidate.real
    wanted = {name: group for group, name in candidate.traced.items() if group in groups}
    entries: dict[str, Entry] = {}
    for _, chunk, values in candidate.trace.stream(list(wanted), max_memory, "Pairing", [0]):
        for name in (name for name in chunk if is_numeric(values[name])):
            real = candidate.trace.real(name, values[name])
            if real.dtype.kind == "f" or wanted[name] in held:
                np.save(path := folder / f"{len(entries)}.npy", real)
                entries[wanted[name]] = Entry(wanted[name], TensorFile(path))
    return entries


def _gather_clues(
    entries: Mapping[str, Entry], groups: ValueGroups, candidate: TracedGroups, match: GraphMatch
) -> Clues:
    clues = Clues(follows=lambda later, earlier: candidate.follows(later.name, earlier.name))
    for partner, (members, how) in match.sure.items():
        if held := [entries[group] for group in members if group in entries]:
            clues.named[groups.label(partner)] = held
            clues.reasons |= {(entry, groups.label(partner)): how for entry in held}
    sure = {entry for held in clues.named.values() for entry in held}
    clues.free = {entry: set() for entry in entries.values() if entry not in sure}
    for (group, partner), how in match.hints.items():
        if group in entries:
            clues.free[entries[group]].add(groups.label(partner))
            clues.reasons[entries[group], groups.label(partner)] = how
    return clues
