"""Find the layers whose error may be the work of a guessed pair or a fitted scale, and not a fault."""

from functools import cache

from tracediff.base import thresholds
from tracediff.data.traces.trace import Doubt
from tracediff.graph.ops import LINEAR_OPS
from tracediff.pairing.dumps.decoder import Pairing
from tracediff.pairing.dumps.revision import Reviser

BY_VALUE = ("value", "next-layer", "position")


def is_guessed(pairing: Pairing) -> bool:
    return pairing.matched_by in BY_VALUE or "tensor" in pairing.entry.guessed


def is_fitted(pairing: Pairing) -> bool:
    return pairing.decoding.needs_scale or "scale" in pairing.entry.guessed


def find_doubts(reviser: Reviser) -> dict[str, Doubt]:
    """A layer is beyond doubt if the entries on both sides of it are borne out, and none can lie inside it."""
    alignment = reviser.alignment
    paired, topology = alignment.paired, alignment.reference.topology
    if not any(is_guessed(pairing) or is_fitted(pairing) for pairing in paired.values()):
        return dict.fromkeys(paired, Doubt.NONE)
    fits = cache(lambda name: alignment.measure_fit_db(name) >= thresholds.POOR_DB)
    sources = {name: alignment.list_sources(name) for name in paired}
    readers: dict[str, list[str]] = {name: [] for name in paired}
    for name, read in sources.items():
        for source in read:
            readers[source].append(name)
    is_nameless = alignment.clues.follows is None and 2 * sum(map(is_guessed, paired.values())) > len(paired)

    def has_gap(name: str) -> bool:
        results = (result for node in topology.upstream([name], paired)[0] for result in node.outputs)
        inner = (n for n in results if n in alignment.reference.shapes and n not in paired)
        return is_nameless and any(map(alignment.has_entries, inner))

    def is_borne_out(name: str) -> bool:
        pairing = paired[name]
        is_open = is_fitted(pairing) or (is_guessed(pairing) and name in reviser.weak)
        # A scale that was fitted across a gap may stand in for a fault inside it.
        witnesses = (n for n in readers[name] if not (name in reviser.refitted and has_gap(n)))
        return not is_open or any(map(fits, witnesses))

    def find_doubt(name: str) -> Doubt:
        if has_gap(name):
            return Doubt.GAP
        nodes = topology.upstream([name], paired)[0]
        # An offset passes unchanged through a layer without weights, so it may come from further up.
        passes_offset = any(is_fitted(paired[n]) for n in sources[name]) and LINEAR_OPS.isdisjoint(
            node.op for node in nodes
        )
        is_confirmed = is_borne_out(name) and all(is_borne_out(n) or fits(n) for n in sources[name])
        # A file that is left over may be what the layer really read: with no scale, x and x / 2 look alike.
        has_other_source = name in reviser.weak and any(map(has_gap, sources[name]))
        if name in reviser.unsettled or passes_offset or has_other_source or not is_confirmed:
            return Doubt.UNCONFIRMED
        return Doubt.FITTED if is_fitted(paired[name]) else Doubt.NONE

    return {name: find_doubt(name) for name in paired}
