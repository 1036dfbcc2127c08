"""Pair a dump's entries with the reference's tensors, one tensor at a time in graph order.

Each entry is compared with what the float model computes from the entries that were paired before it, because
far downstream of a fault the reference's own values are no guide. docs/toolchains.md states the rules.
"""

import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tracediff import thresholds
from tracediff.dumps.decoder import Decoder, Pairing
from tracediff.dumps.entries import Dump, Entry
from tracediff.dumps.pair_by_name import NameMatches, match_by_name
from tracediff.dumps.pair_by_value import Targets, ValuePairer
from tracediff.dumps.reference import DumpReference
from tracediff.dumps.scales import fit_scale
from tracediff.dumps.value_sample import ValueSample
from tracediff.numerics.levels import radix

_ALTERNATIVES_KEPT = 3  # for each tensor
_NODES_RECONSIDERED = 8  # before a tensor that matches badly


@dataclass(frozen=True)
class DumpMatch:
    """What each file of a dump was found to hold."""

    pairings: Mapping[str, Pairing]  # by the reference's tensor, in graph order
    refused: Mapping[Entry, str]  # with the reason
    wrong_size: Sequence[Entry]  # those of them that have a tensor's name, but not its size
    unmatched: Sequence[Entry]  # by name and by value


def match_dump(dump: Dump, reference: DumpReference) -> DumpMatch:
    decoder = Decoder(reference)
    by_name = match_by_name(dump, reference, decoder)
    matcher = DumpMatcher(reference, decoder, by_name)
    for tensor in reference.shapes:
        matcher.visit(tensor)
    pairings = {name: matcher.paired[name] for name in reference.shapes if name in matcher.paired}
    return DumpMatch(pairings, by_name.refused, list(dict.fromkeys(by_name.wrong_size)), list(by_name.free))


class DumpMatcher:
    def __init__(self, reference: DumpReference, decoder: Decoder, by_name: NameMatches) -> None:
        self._reference, self._decoder, self._by_name = reference, decoder, by_name
        self.paired: dict[str, Pairing] = {}
        self._by_value = ValuePairer(reference, decoder, by_name, self.paired)
        self._alternatives: dict[str, list[Pairing]] = {}  # to adopt if the next layer confirms them
        self._moved: set[Entry] = set()  # away from the tensor that their name means
        self._powers_of_two = 0  # how many more of the fitted scales are powers of two than are not

    def visit(self, tensor: str) -> None:
        named = self._by_name.named.get(tensor, [])
        entries = named or [entry for entry in self._by_name.free if self._decoder.has_size(entry, tensor)]
        if not entries:
            return
        targets = self._choose_targets(tensor, entries, is_named=bool(named))
        target = targets.get(tensor)
        pair = self._pair_named if named else self._by_value.pair
        found = pair(tensor, entries, targets)
        if isinstance(found, Pairing):
            self._decoder.learn(found, target)
            self._adopt(self._fit_scale(found, target, learns=True))
        elif found:
            self._keep_alternatives(tensor, found, target)

    def _adopt(self, pairing: Pairing) -> None:
        self.paired[pairing.tensor] = pairing
        self._by_name.free.pop(pairing.entry, None)

    def _keep_alternatives(self, tensor: str, pairings: list[Pairing], target: ValueSample | None) -> None:
        self._alternatives[tensor] = [self._fit_scale(p, target) for p in pairings[:_ALTERNATIVES_KEPT]]

    def _choose_targets(self, tensor: str, entries: list[Entry], is_named: bool) -> Targets:
        """Predict the tensor and its followers. Adopt an earlier alternative if that predicts clearly better."""
        list_pairings = self._decoder.list_pairings

        def likeness(target: ValueSample | None, taken: Entry | None = None) -> float:
            pairings = (p for entry in entries if entry != taken for p in list_pairings(entry, tensor))
            return max((pairing.likeness_db(target) for pairing in pairings), default=0.0) if target else 0.0

        known = self._reference.sampled.get(tensor)
        is_scaled = not any(pairing.decoding.needs_scale for pairing in list_pairings(entries[0], tensor))
        if is_named and is_scaled and known and likeness(known) >= thresholds.SURE_PAIR_DB:
            return {tensor: known}
        tensors = [tensor, *self._reference.list_followers(tensor)]
        targets = self._predict(tensors, self.paired)
        score = likeness(target := targets.get(tensor))
        if score >= thresholds.SURE_PAIR_DB:
            return targets
        chance = target.chance_db if target else 0.0
        chosen, needed = None, max(score + thresholds.CLEAR_DB, thresholds.GOOD_PAIR_DB + 2 * chance)
        for alternative in self._list_alternatives_before(tensor):
            trial = self._predict(tensors, ChainMap({alternative.tensor: alternative}, self.paired))
            if (better := likeness(trial.get(tensor), alternative.entry)) >= needed:
                chosen, targets, needed = alternative, trial, better + thresholds.TIED_PAIR_DB
        if chosen:
            self._adopt(chosen)
        elif likeness(known) > score + thresholds.CLEAR_DB:
            return self._predict(tensors, {})  # a file before this one is not what the layer read
        return targets

    def _list_alternatives_before(self, tensor: str) -> list[Pairing]:
        """List the alternative pairings within the tensor's layer and at its inputs, the nearest first."""
        nodes, sources = self._reference.topology.upstream([tensor], self.paired)
        inner = [name for node in nodes[-_NODES_RECONSIDERED:] for name in node.outputs if name != tensor]
        found = (p for name in reversed([*sources, *inner]) for p in self._alternatives.get(name, ()))
        return [p for p in found if p.entry in self._by_name.free or p.tensor in self.paired]

    def _predict(self, tensors: list[str], paired: Mapping[str, Pairing]) -> Targets:
        real = {name for name, p in paired.items() if p.decoding.scale or not p.decoding.needs_scale}
        return self._reference.predict(tensors, real, lambda name: self._decoder.decode(paired[name]))

    def _pair_named(self, tensor: str, entries: list[Entry], targets: Targets) -> Pairing | None:
        """Pair an entry that has the tensor's name and size, however bad its values: the layer may be broken."""
        target, pairings, decoder = targets.get(tensor), [], self._decoder
        for entry in entries:
            pairing = decoder.choose(entry, tensor, target)
            if pairing and (decoder.has_credible_type(pairing) or decoder.learn(pairing, target)):
                pairings.append(pairing)
            else:
                shape = self._reference.shapes[tensor]
                self._by_name.refuse_size(entry, decoder.arrays(entry), tensor, shape)
        if not pairings:
            return None
        best = pairings[0]
        if best.entry.tensor:
            return replace(best, matched_by="map")
        best = next((p for p in pairings if p.entry.name == tensor and p.sampled.is_same(best.sampled)), best)
        entry = best.entry
        # A fused layer may go by the name of its first node, and hold its last node's result.
        follower, score = self._by_value.find_best_follower(entry, tensor, targets)
        least = thresholds.GOOD_PAIR_DB + (target.chance_db if target else 0.0)
        is_fused = score >= max(best.agreement_db(target) + thresholds.CLEAR_DB, least)
        if is_fused and follower not in self._by_name.named and tensor not in self._reference.topology.inputs:
            self._by_name.named[follower].append(entry)
            self._moved.add(entry)
            return None
        how = "value" if entry in self._moved else "name" if entry.name == tensor else "mangled-name"
        # An unusual decoding may hide a real fault, and a usual one may be wrong if nothing confirms it.
        is_confirmed = best.likeness_db(target) >= thresholds.HINTED_PAIR_DB
        rivals = decoder.list_pairings(entry, tensor)[: 1 if is_confirmed else None]
        others = [replace(p, matched_by=how) for p in rivals if p.decoding != best.decoding]
        self._keep_alternatives(tensor, others, target)
        return replace(best, matched_by=how)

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
