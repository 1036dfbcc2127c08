"""Pair a tensor with an entry by their values, where no sure clue says what the entry holds."""

from dataclasses import replace

from tracediff.base import thresholds
from tracediff.graph.ops import MOVES
from tracediff.pairing.dumps.alignment import Alignment, Targets
from tracediff.pairing.dumps.decoder import Pairing
from tracediff.pairing.dumps.entries import Entry


def pair_by_value(alignment: Alignment, tensor: str, targets: Targets) -> Pairing | list[Pairing]:
    """Choose the entry that clearly holds `tensor`. If none does, list those that might."""
    target, decoder, clues = targets.get(tensor), alignment.decoder, alignment.clues
    topology = alignment.reference.topology
    found = (decoder.choose(entry, tensor, target) for entry in alignment.list_entries(tensor, target))
    pairings = sorted(filter(None, found), key=lambda pairing: -pairing.agreement_db(target))
    pairings = [
        replace(p, matched_by=clues.reasons.get((p.entry, tensor), "mangled-name"))
        if tensor in clues.free[p.entry]
        else p
        for p in pairings
    ]
    hinted = [pairing for pairing in pairings if pairing.matched_by != "value"]
    available = [p for p in pairings if target and not _fits_elsewhere(alignment, p, targets)]
    if alike := [p for p in available if target and p.agreement_db(target) >= target.chance_db]:
        score = alike[0].agreement_db(target)
        close = [p for p in alike if p.agreement_db(target) > score - thresholds.BETTER_PAIR_DB]
        best = min(close, key=lambda pairing: (pairing not in hinted, *_rank_copy(alignment, pairing)))
        are_copies = all(best.likeness_db(other.sampled) >= thresholds.SURE_PAIR_DB for other in close)
        is_expected = best in hinted or tensor in topology.outputs
        needed = thresholds.HINTED_PAIR_DB if is_expected else thresholds.GOOD_PAIR_DB
        if (best in hinted or are_copies) and score >= needed:
            return best
    if tensor in topology.inputs:
        inputs = (decoder.choose(entry, tensor, target) for entry in alignment.left_over if entry.is_input)
        if len(credible := [p for p in inputs if p and decoder.has_credible_type(p)]) == 1:
            return replace(credible[0], matched_by="structure")
    return list(filter(decoder.has_usual_type, dict.fromkeys([*hinted, *available])))


def find_best_follower(
    alignment: Alignment, entry: Entry, tensor: str, targets: Targets
) -> tuple[str, float]:
    """Find the later tensor that the entry fits best, and its score. In a tie: an output, or the nearest."""
    scores = {name: alignment.decoder.score(entry, name, targets[name]) for name in targets if name != tensor}
    best = [name for name, score in scores.items() if score > max(scores.values()) - 0.01]
    outputs = [name for name in best if name in alignment.reference.topology.outputs]
    name = (outputs or best or [tensor])[0]
    return name, scores.get(name, 0.0)


def _rank_copy(alignment: Alignment, pairing: Pairing) -> tuple[int, bool, int]:
    """Of copies, take the one that the next layer reads, then one in the tensor's own shape, then the first."""
    entry = pairing.entry
    return -entry.stage, not alignment.decoder.has_own_shape(entry, pairing.tensor), alignment.places[entry]


def _fits_elsewhere(alignment: Alignment, pairing: Pairing, targets: Targets) -> bool:
    """Whether the entry may as well hold another tensor of the same size."""
    entry, tensor, reference = pairing.entry, pairing.tensor, alignment.reference
    score = max(thresholds.HINTED_PAIR_DB, pairing.agreement_db(targets[tensor]))
    for follower in targets.keys() - {tensor}:
        lead = alignment.decoder.score(entry, follower, targets[follower]) - score
        is_tied = lead > -thresholds.BETTER_PAIR_DB and (entry, tensor) not in alignment.clues.reasons
        if lead > thresholds.TIED_PAIR_DB or (is_tied and _wins_tie(alignment, pairing, follower, targets)):
            return True
    for other in alignment.decoder.list_alike(entry):
        if other in targets:
            continue
        held = alignment.paired.get(other)
        rival = alignment.decoder.score(entry, other, held.sampled if held else reference.sampled[other])
        is_open = not held and other not in alignment.clues.named and pairing.matched_by == "value"
        is_close = is_open and rival > score - thresholds.BETTER_PAIR_DB
        if rival > score + thresholds.TIED_PAIR_DB or (
            is_close and tensor not in reference.list_followers(other)
        ):
            return True
    return False


def _wins_tie(alignment: Alignment, pairing: Pairing, follower: str, targets: Targets) -> bool:
    """Whether an entry that fits a tensor and its follower alike is rather the follower's."""
    entry, decoder, follows = pairing.entry, alignment.decoder, alignment.clues.follows
    if alignment.reference.topology.op(pairing.tensor) in MOVES and not decoder.has_own_shape(
        entry, pairing.tensor
    ):
        return decoder.has_own_shape(entry, follower) or is_fused_into(alignment, pairing.tensor, follower)
    if follows:
        # Nothing was fused if the candidate goes on to compute the follower.
        later = (
            other for other in alignment.list_entries(follower, targets[follower]) if follows(other, entry)
        )
        least = decoder.score(entry, follower, targets[follower]) - thresholds.TIED_PAIR_DB
        for found in filter(None, (decoder.choose(other, follower, targets[follower]) for other in later)):
            if found.agreement_db(targets[follower]) > least and not found.sampled.is_same(pairing.sampled):
                return False
    return is_fused_into(alignment, pairing.tensor, follower)


def is_fused_into(alignment: Alignment, tensor: str, follower: str) -> bool:
    """A toolchain dumps the end of a fused group. It cannot fuse away what something else reads."""
    topology = alignment.reference.topology
    if follower == tensor or follower in alignment.clues.named:
        return False
    is_end = topology.op(follower) not in MOVES or follower in topology.outputs
    between = topology.upstream([follower], {tensor, *alignment.paired})[0]
    return is_end and all(node in between for node in topology.consumers(tensor))
