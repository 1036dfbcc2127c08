"""Pair a candidate's entries with the reference's tensors, one tensor at a time in graph order.

Each entry is compared with what the float model computes from the entries that were paired before it, because
far downstream of a fault the reference's own values are no guide.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tracediff.base import thresholds
from tracediff.base.levels import radix
from tracediff.data.traces.trace import Doubt
from tracediff.graph.ops import MOVES
from tracediff.pairing.values.alignment import Alignment, Targets
from tracediff.pairing.values.decoder import Pairing, fit_scale
from tracediff.pairing.values.entries import Entry
from tracediff.pairing.values.revision import Reviser, find_doubts
from tracediff.pairing.values.sample import ValueSample

_ALTERNATIVES_KEPT = 3  # for each tensor, while later entries are still free
_LEFT_OVERS_TRIED = 16  # for each tensor, at the end


@dataclass(frozen=True)
class ValueMatch:
    """What each entry was found to hold."""

    pairings: Mapping[str, Pairing]  # by the reference's tensor, in graph order
    refused: Mapping[Entry, str]  # with the reason
    wrong_size: Sequence[Entry]  # those of them that have a tensor's name, but not its size
    unmatched: Sequence[Entry]  # by name and by value
    doubts: Mapping[str, Doubt]
    copies: frozenset[Entry] = frozenset()  # those unmatched that repeat a paired one


class Matcher:
    def __init__(self, alignment: Alignment) -> None:
        self._alignment, self._reviser = alignment, Reviser(alignment)
        self._reference, self._decoder, self._clues = alignment.reference, alignment.decoder, alignment.clues
        self._moved: set[Entry] = set()  # away from the tensor that their name means
        self._powers_of_two = 0  # how many more of the fitted scales are powers of two than are not

    def run(self) -> ValueMatch:
        alignment, clues = self._alignment, self._clues
        for tensor in filter(alignment.has_entries, self._reference.shapes):
            self._visit(tensor)
        if clues.free and self._reference.has_values:
            for tensor in self._reference.topology.outputs:
                self._pair_output(tensor)
            for tensor in reversed(self._reference.shapes):
                self._fill_gap(tensor)
        for tensor in sorted(self._reviser.weak & alignment.paired.keys() - clues.named.keys()):
            self._move_to_fused_end(tensor)
        paired = alignment.paired
        pairings = {name: paired[name] for name in self._reference.shapes if name in paired}
        wrong_size = list(dict.fromkeys(clues.wrong_size))
        left_over = alignment.left_over
        copies = frozenset(filter(alignment.is_copy, left_over))
        alignment.taken |= copies  # they can fill no gap
        return ValueMatch(pairings, clues.refused, wrong_size, left_over, find_doubts(self._reviser), copies)

    def _visit(self, tensor: str) -> None:
        targets = self._choose_targets(tensor)
        target, is_named = targets.get(tensor), tensor in self._clues.named
        chosen = (
            self._pair_named(tensor, targets)
            if is_named
            else _pair_by_value(self._alignment, tensor, targets)
        )
        if isinstance(chosen, Pairing):
            self._decoder.learn(chosen, target)
            self._adopt(chosen, target)
        elif chosen:
            self._keep_alternatives(tensor, list(map(_as_confirmed, chosen[:_ALTERNATIVES_KEPT])), target)

    def _adopt(self, pairing: Pairing, target: ValueSample | None) -> None:
        if pairing.fit_db(target) < thresholds.POOR_DB:
            self._reviser.weak.add(pairing.tensor)
        self._alignment.change({pairing.tensor: self._fit_scale(pairing, target, learns=True)})

    def _keep_alternatives(self, tensor: str, pairings: list[Pairing], target: ValueSample | None) -> None:
        self._reviser.alternatives[tensor] = [self._fit_scale(pairing, target) for pairing in pairings]

    def _choose_targets(self, tensor: str) -> Targets:
        """Predict the tensor and its followers, after any revision that makes an entry fit them clearly better."""
        alignment, known = self._alignment, self._reference.sampled.get(tensor)

        def list_pairings(target: ValueSample | None) -> list[Pairing]:
            entries = alignment.list_entries(tensor, target)
            return [pairing for entry in entries for pairing in self._decoder.list_pairings(entry, tensor)]

        def likeness(target: ValueSample | None) -> float:
            return max((pairing.likeness_db(target) for pairing in list_pairings(target)), default=0.0)

        is_sole = len(self._clues.named.get(tensor, ())) == 1 and all(p.is_real for p in list_pairings(known))
        if is_sole and known and likeness(known) >= thresholds.SURE_PAIR_DB:
            return {tensor: known}
        tensors = [tensor, *self._reference.list_followers(tensor)]
        targets = alignment.predict(tensors)
        producer = self._reference.topology.producers.get(tensor)
        for _ in producer.inputs if producer else ():
            if not self._reviser.revise(tensors, targets):
                break
            targets = alignment.predict(tensors)
        if likeness(known) > likeness(targets.get(tensor)) + thresholds.CLEAR_DB:
            # An entry before this one is not what the layer read.
            return self._reference.get_sampled(tensors)
        return targets

    def _pair_named(self, tensor: str, targets: Targets) -> Pairing | None:
        """Pair an entry that surely means the tensor, however bad its values: the layer may be broken."""
        target, pairings, decoder, clues = targets.get(tensor), [], self._decoder, self._clues
        for entry in clues.named[tensor]:
            pairing = decoder.choose(entry, tensor, target)
            if pairing and (decoder.has_credible_type(pairing) or decoder.learn(pairing, target)):
                pairings.append(replace(pairing, matched_by=self._name_reason(entry, tensor)))
            else:
                clues.refuse_size(entry, decoder.arrays(entry), tensor, self._reference.shapes[tensor])
        if not pairings:
            return None
        best = pairings[0]
        if best.entry.tensor:
            return best
        copies = (p for p in pairings if p.sampled.is_same(best.sampled))
        best = min(copies, key=lambda p: (p.entry.name != tensor, not decoder.has_own_shape(p.entry, tensor)))
        if not clues.follows and (follower := self._find_fused_end(best, targets)):
            clues.named[follower] = [best.entry]
            self._moved.add(best.entry)
            return None
        # An unusual decoding may hide a real fault, and a usual one may be wrong if nothing confirms it.
        is_confirmed = best.likeness_db(target) >= thresholds.HINTED_PAIR_DB
        rivals = decoder.list_pairings(best.entry, tensor)[: 1 if is_confirmed else _ALTERNATIVES_KEPT + 1]
        others = [replace(p, matched_by=best.matched_by) for p in rivals if p.decoding != best.decoding]
        others += [p for p in pairings if p is not best and (p.entry, tensor) in clues.reasons]
        self._keep_alternatives(tensor, others, target)
        return best

    def _name_reason(self, entry: Entry, tensor: str) -> str:
        how = "value" if entry in self._moved else "name" if entry.name == tensor else "mangled-name"
        return "map" if entry.tensor else self._clues.reasons.get((entry, tensor), how)

    def _find_fused_end(self, pairing: Pairing, targets: Targets) -> str | None:
        """Find the later tensor that the entry holds, if it is a fused layer's that goes by its first node's name."""
        tensor, target = pairing.tensor, targets.get(pairing.tensor)
        follower, score = _find_best_follower(self._alignment, pairing.entry, tensor, targets)
        is_fused = score >= max(pairing.agreement_db(target) + thresholds.CLEAR_DB, thresholds.GOOD_PAIR_DB)
        is_open = follower not in self._clues.named and tensor not in self._reference.topology.inputs
        return follower if is_fused and is_open else None

    def _pair_output(self, tensor: str) -> None:
        """Give an output the one entry left that has its size. Nothing reads it, so a broken one shows no other way."""
        alignment, reference = self._alignment, self._reference
        if tensor in alignment.paired or tensor not in reference.shapes or not alignment.list_sources(tensor):
            return
        target = alignment.expect(tensor)
        entries = alignment.list_entries(tensor, target)
        rivals = (name for name in reference.shapes if reference.size(name) == reference.size(tensor))
        rivals = (name for name in rivals if name not in alignment.paired and name != tensor)
        is_sole = all(tensor in reference.list_followers(name) for name in rivals)
        pairing = self._decoder.choose(entries[0], tensor, target) if len(entries) == 1 and is_sole else None
        if pairing and self._decoder.has_credible_type(pairing):
            self._adopt(replace(pairing, matched_by="position"), target)

    def _fill_gap(self, tensor: str) -> None:
        """Try the entries that are left over inside a layer that fits badly: one may be where it breaks."""
        alignment = self._alignment
        if tensor not in alignment.paired or tensor not in self._reviser.weak:
            return
        nearest = alignment.list_computed(tensor)[-_LEFT_OVERS_TRIED:]
        inner = [name for name in nearest if name not in alignment.paired and name not in self._clues.named]
        # The next layer also follows, roughly, from a broken addend that was taken for the sum.
        held = alignment.paired[tensor]
        for name in inner if held.matched_by == "next-layer" else ():
            target = alignment.expect(name)
            earlier = self._decoder.choose(held.entry, name, target)
            if earlier and self._reviser.move(tensor, self._fit_scale(_as_confirmed(earlier), target)):
                return
        for name in filter(alignment.has_entries, inner):
            target = alignment.expect(name)
            entries = alignment.list_entries(name, target, _LEFT_OVERS_TRIED)
            usual = filter(self._decoder.has_usual_type, self._decoder.choose_each(entries, name, target))
            self._keep_alternatives(name, list(map(_as_confirmed, usual)), target)
        if inner:
            self._reviser.revise([tensor], alignment.predict([tensor]))

    def _move_to_fused_end(self, tensor: str) -> None:
        """Move the entry past the next Relu or Clip, if that leaves its values as they are."""
        alignment, pairing, shapes = self._alignment, self._alignment.paired[tensor], self._reference.shapes
        for follower in self._reference.list_followers(tensor):
            is_open = follower not in alignment.paired and shapes[follower] == shapes[tensor]
            is_open = is_open and _is_fused_into(alignment, tensor, follower)
            target = alignment.expect(follower) if is_open else None
            if target and target.closeness_db(pairing.sampled) >= thresholds.NEGLIGIBLE_DB:
                alignment.change({tensor: None, follower: replace(pairing, tensor=follower)})
                self._reviser.weak.add(follower)
                return

    def _fit_scale(self, pairing: Pairing, target: ValueSample | None, learns: bool = False) -> Pairing:
        if not (pairing.decoding.needs_scale and target):
            return pairing
        codes = pairing.sampled.values
        decoding = fit_scale(pairing.decoding, codes, target.values)
        scale = decoding.scale or 1.0
        if learns and pairing.likeness_db(target) >= thresholds.GOOD_PAIR_DB + thresholds.CLEAR_DB:
            self._powers_of_two += -1 if radix(scale, tolerance=0.02) is None else 1
        if self._powers_of_two >= 3:  # then any other gain is a fault, not a scale
            decoding = replace(decoding, scale=2.0 ** round(math.log2(scale)))
        return pairing.with_scale(decoding, codes)


def _as_confirmed(pairing: Pairing) -> Pairing:
    return replace(pairing, matched_by="next-layer") if pairing.matched_by == "value" else pairing


def _pair_by_value(alignment: Alignment, tensor: str, targets: Targets) -> Pairing | list[Pairing]:
    """Choose the entry that clearly holds `tensor`. If none does, list those that might."""
    target, decoder, clues = targets.get(tensor), alignment.decoder, alignment.clues
    topology = alignment.reference.topology
    chosen = decoder.choose_each(alignment.list_entries(tensor, target), tensor, target)
    pairings = sorted(chosen, key=lambda pairing: -pairing.agreement_db(target))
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
        inputs = decoder.choose_each(
            (entry for entry in alignment.left_over if entry.is_input), tensor, target
        )
        if len(credible := list(filter(decoder.has_credible_type, inputs))) == 1:
            return replace(credible[0], matched_by="structure")
    return list(filter(decoder.has_usual_type, dict.fromkeys([*hinted, *available])))


def _find_best_follower(
    alignment: Alignment, entry: Entry, tensor: str, targets: Targets
) -> tuple[str, float]:
    """Find the later tensor that the entry fits best, and its score. In a tie: an output, or the nearest."""
    scores = {name: alignment.decoder.score(entry, name, targets[name]) for name in targets if name != tensor}
    best = [name for name, score in scores.items() if score > max(scores.values()) - 0.01]
    outputs = [name for name in best if name in alignment.reference.topology.outputs]
    name = (outputs or best or [tensor])[0]
    return name, scores.get(name, 0.0)


def _rank_copy(alignment: Alignment, pairing: Pairing) -> tuple[int, bool, int]:
    """Rank copies: first the one that the next layer reads, then one in the tensor's own shape, then the earliest."""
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
        is_better = rival > score + thresholds.TIED_PAIR_DB
        if is_better or (is_close and tensor not in reference.list_followers(other)):
            return True
    return False


def _wins_tie(alignment: Alignment, pairing: Pairing, follower: str, targets: Targets) -> bool:
    """Whether an entry that fits a tensor and its follower alike is rather the follower's."""
    entry, decoder, follows = pairing.entry, alignment.decoder, alignment.clues.follows
    tensor, target = pairing.tensor, targets[follower]
    if alignment.reference.topology.op(tensor) in MOVES and not decoder.has_own_shape(entry, tensor):
        return decoder.has_own_shape(entry, follower) or _is_fused_into(alignment, tensor, follower)
    if follows:
        # Nothing was fused if the candidate goes on to compute the follower.
        later = (other for other in alignment.list_entries(follower, target) if follows(other, entry))
        least = decoder.score(entry, follower, target) - thresholds.TIED_PAIR_DB
        for rival in decoder.choose_each(later, follower, target):
            if rival.agreement_db(target) > least and not rival.sampled.is_same(pairing.sampled):
                return False
    return _is_fused_into(alignment, tensor, follower)


def _is_fused_into(alignment: Alignment, tensor: str, follower: str) -> bool:
    """Whether a toolchain could fuse the tensor into its follower, as it cannot if something else reads it."""
    topology = alignment.reference.topology
    if follower == tensor or follower in alignment.clues.named:
        return False
    is_end = topology.op(follower) not in MOVES or follower in topology.outputs
    between = topology.upstream([follower], {tensor, *alignment.paired})[0]
    return is_end and all(node in between for node in topology.consumers(tensor))
