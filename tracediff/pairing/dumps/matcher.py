"""Pair a candidate's entries with the reference's tensors, one tensor at a time in graph order.

Each entry is compared with what the float model computes from the entries that were paired before it, because
far downstream of a fault the reference's own values are no guide. docs/pairing.md states the rules.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tracediff.base import thresholds
from tracediff.base.levels import radix
from tracediff.data.traces.trace import Doubt
from tracediff.pairing.dumps.alignment import Alignment, Targets
from tracediff.pairing.dumps.decoder import Decoder, Pairing
from tracediff.pairing.dumps.doubts import find_doubts
from tracediff.pairing.dumps.entries import Dump, Entry
from tracediff.pairing.dumps.pair_by_name import match_by_name
from tracediff.pairing.dumps.pair_by_value import find_best_follower, is_fused_into, pair_by_value
from tracediff.pairing.dumps.reference import DumpReference
from tracediff.pairing.dumps.revision import Reviser
from tracediff.pairing.dumps.scales import fit_scale
from tracediff.pairing.dumps.value_sample import ValueSample

_ALTERNATIVES_KEPT = 3  # for each tensor, while later entries are still free
_LEFT_OVERS_TRIED = 16  # for each tensor, at the end


@dataclass(frozen=True)
class DumpMatch:
    """What each file of a dump was found to hold."""

    pairings: Mapping[str, Pairing]  # by the reference's tensor, in graph order
    refused: Mapping[Entry, str]  # with the reason
    wrong_size: Sequence[Entry]  # those of them that have a tensor's name, but not its size
    unmatched: Sequence[Entry]  # by name and by value
    doubts: Mapping[str, Doubt]
    copies: frozenset[Entry] = frozenset()  # those unmatched that repeat a paired one


def match_dump(dump: Dump, reference: DumpReference) -> DumpMatch:
    decoder = Decoder(reference)
    clues = match_by_name(dump, reference, decoder)
    return Matcher(Alignment(list(dump.entries.values()), reference, decoder, clues)).run()


class Matcher:
    def __init__(self, alignment: Alignment) -> None:
        self._alignment, self._reviser = alignment, Reviser(alignment)
        self._reference, self._decoder, self._clues = alignment.reference, alignment.decoder, alignment.clues
        self._moved: set[Entry] = set()  # away from the tensor that their name means
        self._powers_of_two = 0  # how many more of the fitted scales are powers of two than are not

    def run(self) -> DumpMatch:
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
        pairings = {
            name: alignment.paired[name] for name in self._reference.shapes if name in alignment.paired
        }
        wrong_size = list(dict.fromkeys(clues.wrong_size))
        left_over = alignment.left_over
        copies = frozenset(filter(alignment.is_copy, left_over))
        alignment.taken |= copies  # they can fill no gap
        return DumpMatch(pairings, clues.refused, wrong_size, left_over, find_doubts(self._reviser), copies)

    def _visit(self, tensor: str) -> None:
        targets, is_named = self._choose_targets(tensor), tensor in self._clues.named
        found = (
            self._pair_named(tensor, targets) if is_named else pair_by_value(self._alignment, tensor, targets)
        )
        target = targets.get(tensor)
        if isinstance(found, Pairing):
            self._decoder.learn(found, target)
            self._adopt(found, target)
        elif found:
            self._keep_alternatives(tensor, list(map(_as_confirmed, found[:_ALTERNATIVES_KEPT])), target)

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
        for _ in (
            self._reference.topology.producers[tensor].inputs if self._reference.topology.op(tensor) else ()
        ):
            if not self._reviser.revise(tensors, targets):
                break
            targets = alignment.predict(tensors)
        if likeness(known) > likeness(targets.get(tensor)) + thresholds.CLEAR_DB:
            # An entry before this one is not what the layer read.
            return {
                name: self._reference.sampled[name] for name in tensors if name in self._reference.sampled
            }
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
        """A fused layer may go by the name of its first node, and hold its last node's result."""
        tensor, target = pairing.tensor, targets.get(pairing.tensor)
        follower, score = find_best_follower(self._alignment, pairing.entry, tensor, targets)
        is_fused = score >= max(pairing.agreement_db(target) + thresholds.CLEAR_DB, thresholds.GOOD_PAIR_DB)
        is_open = follower not in self._clues.named and tensor not in self._reference.topology.inputs
        return follower if is_fused and is_open else None

    def _pair_output(self, tensor: str) -> None:
        """Nothing reads an output, so a broken one is known only as the one entry left that has its size."""
        alignment, reference = self._alignment, self._reference
        if tensor in alignment.paired or tensor not in reference.shapes or not alignment.list_sources(tensor):
            return
        target = alignment.predict([tensor]).get(tensor)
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
        nodes = self._reference.topology.upstream([tensor], alignment.paired)[0]
        inner = [name for node in nodes for name in node.outputs if name in self._reference.shapes]
        inner = [
            n for n in inner[-_LEFT_OVERS_TRIED:] if n not in alignment.paired and n not in self._clues.named
        ]
        # The next layer also follows, roughly, from a broken addend that was taken for the sum.
        held = alignment.paired[tensor]
        for name in inner if held.matched_by == "next-layer" else ():
            target = alignment.predict([name]).get(name)
            earlier = self._decoder.choose(held.entry, name, target)
            if earlier and self._reviser.move(tensor, self._fit_scale(_as_confirmed(earlier), target)):
                return
        for name in filter(alignment.has_entries, inner):
            target = alignment.predict([name]).get(name)
            entries = alignment.list_entries(name, target, _LEFT_OVERS_TRIED)
            found = filter(None, (self._decoder.choose(entry, name, target) for entry in entries))
            self._keep_alternatives(
                name, [_as_confirmed(p) for p in found if self._decoder.has_usual_type(p)], target
            )
        if inner:
            self._reviser.revise([tensor], alignment.predict([tensor]))

    def _move_to_fused_end(self, tensor: str) -> None:
        """Values that the next Relu or Clip leaves as they are have been through it."""
        alignment, pairing, shapes = self._alignment, self._alignment.paired[tensor], self._reference.shapes
        for follower in self._reference.list_followers(tensor):
            is_open = follower not in alignment.paired and shapes[follower] == shapes[tensor]
            is_open = is_open and is_fused_into(alignment, tensor, follower)
            target = alignment.predict([follower]).get(follower) if is_open else None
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
        return replace(pairing, decoding=decoding, sampled=ValueSample(decoding.dequantize(codes)))


def _as_confirmed(pairing: Pairing) -> Pairing:
    return replace(pairing, matched_by="next-layer") if pairing.matched_by == "value" else pairing
