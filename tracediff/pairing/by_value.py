"""Let the values settle what two graphs leave open. The candidate's first sample is matched as a dump is."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tracediff.base.arrays import is_numeric
from tracediff.graph.topology import ValueGroups
from tracediff.pairing.by_structure import GraphMatch
from tracediff.pairing.dumps.alignment import Alignment, Clues
from tracediff.pairing.dumps.decoder import Decoder
from tracediff.pairing.dumps.entries import Entry
from tracediff.pairing.dumps.files import TensorFile
from tracediff.pairing.dumps.matcher import Matcher
from tracediff.pairing.dumps.reference import DumpReference
from tracediff.pairing.traced import Partner, TracedGroups


def match_values(
    reference: DumpReference,
    groups: ValueGroups,
    candidate: TracedGroups,
    match: GraphMatch,
    max_memory: int | None,
) -> dict[str, Partner]:
    """Find a partner for each of the reference's `groups` that the values give one."""
    with tempfile.TemporaryDirectory() as scratch:
        entries = _save_entries(candidate, match, Path(scratch), max_memory)
        clues, decoder = _gather_clues(entries, groups, candidate, match), Decoder(reference)
        found = Matcher(Alignment(list(entries.values()), reference, decoder, clues)).run()
        partners = {}
        for tensor, pairing in found.pairings.items():
            is_plain = decoder.has_own_shape(pairing.entry, tensor) and pairing.decoding.layout == "NCHW"
            order = None if is_plain else pairing.decoding.order
            partner = Partner(pairing.entry.name, pairing.matched_by, order, found.doubts[tensor])
            partners[groups.of[tensor]] = partner
        return partners


def _save_entries(
    candidate: TracedGroups, match: GraphMatch, folder: Path, max_memory: int | None
) -> dict[str, Entry]:
    """Write the real values of the groups that are paired or could be, so that few are in memory at a time."""
    held = {group for members, _ in match.sure.values() for group in members}
    wanted = {
        name: group for group, name in candidate.traced.items() if group in held or group in candidate.real
    }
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
