"""Find the layers whose error may be the work of a guessed pair or a fitted scale, and not a fault."""

from functools import cache

from tracediff import thresholds
from tracediff.dumps.decoder import Pairing
from tracediff.dumps.revision import Reviser
from tracediff.graph.ops import LINEAR_OPS


def is_guessed(pairing: Pairing) -> bool:
    return pairing.matched_by in ("value", "next-layer", "position") or "tensor" in pairing.entry.guessed


def is_fitted(pairing: Pairing) -> bool:
    return pairing.decoding.needs_scale or "scale" in pairing.entry.guessed


def find_doubtful(reviser: Reviser) -> frozenset[str]:
    """A layer is beyond doubt if the entries on both sides of it are borne out, and none can lie inside it."""
    alignment = reviser.alignment
    paired, topology = alignment.paired, alignment.reference.topology
    if not any(is_guessed(pairing) or is_fitted(pairing) for pairing in paired.values()):
        return frozenset()
    fits = cache(lambda name: alignment.measure_fit_db(name) >= thresholds.POOR_DB)
    sources = {name: alignment.list_sources(name) for name in paired}
    readers: dict[str, list[str]] = {name: [] for name in paired}
    for name, read in sources.items():
        for source in read:
            readers[source].append(name)
    is_nameless = alignment.clues.follows is None and 2 * sum(map(is_guessed, paired.values())) > len(paired)

    def is_borne_out(name: str) -> bool:
        pairing = paired[name]
        is_open = is_fitted(pairing) or (is_guessed(pairing) and name in reviser.weak)
        return not is_open or any(map(fits, readers[name]))

    def is_doubtful(name: str) -> bool:
        nodes = topology.upstream([name], paired)[0]
        inner = (
            n for node in nodes for n in node.outputs if n in alignment.reference.shapes and n not in paired
        )
        if is_nameless and any(map(alignment.has_entries, inner)):
            return True
        # An offset passes unchanged through a layer without weights, so it may come from further up.
        passes_offset = any(is_fitted(paired[n]) for n in sources[name]) and LINEAR_OPS.isdisjoint(
            node.op for node in nodes
        )
        if name in reviser.unsettled or passes_offset or not is_borne_out(name):
            return True
        return not all(is_borne_out(source) or fits(source) for source in sources[name])

    return frozenset(filter(is_doubtful, paired))
