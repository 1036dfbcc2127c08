"""Pair a tensor with a dump's file by their values, where the file's name does not say what it holds."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tracediff import thresholds
from tracediff.dumps.decoder import Decoder, Pairing
from tracediff.dumps.entries import Entry
from tracediff.dumps.pair_by_name import NameMatches
from tracediff.dumps.reference import DumpReference
from tracediff.dumps.value_sample import ValueSample
from tracediff.graph.ops import MOVES

_ENTRIES_TRIED = 16


Targets = dict[str, ValueSample]  # the values expected of a tensor, and of those that may be fused with it


@dataclass(frozen=True)
class ValuePairer:
    reference: DumpReference
    decoder: Decoder
    by_name: NameMatches
    paired: Mapping[str, Pairing]  # so far, by tensor

    def pair(self, tensor: str, entries: list[Entry], targets: Targets) -> Pairing | list[Pairing]:
        """Choose the entry that clearly holds `tensor`. If none does, list those that might."""
        target, free, topology = targets.get(tensor), self.by_name.free, self.reference.topology
        found = (self.decoder.choose(entry, tensor, target) for entry in entries if entry in free)
        pairings = sorted(filter(None, found), key=lambda pairing: -pairing.agreement_db(target))
        pairings = [replace(p, matched_by="mangled-name") if tensor in free[p.entry] else p for p in pairings]
        hinted = [pairing for pairing in pairings if pairing.matched_by != "value"]
        available = [p for p in pairings[:_ENTRIES_TRIED] if target and not self._fits_elsewhere(p, targets)]
        if alike := [p for p in available if target and p.agreement_db(target) >= target.chance_db]:
            score = alike[0].agreement_db(target)
            close = [p for p in alike if p.agreement_db(target) > score - thresholds.BETTER_PAIR_DB]
            best = min(close, key=lambda pairing: (pairing not in hinted, -pairing.entry.stage))
            are_copies = all(best.likeness_db(other.sampled) >= thresholds.SURE_PAIR_DB for other in close)
            is_expected = best in hinted or tensor in topology.outputs
            needed = thresholds.HINTED_PAIR_DB if is_expected else thresholds.GOOD_PAIR_DB
            if (best in hinted or are_copies) and score >= needed:
                return best
        inputs = [p for p in pairings if p.entry.is_input and self.decoder.has_credible_type(p)]
        if tensor in topology.inputs and len(inputs) == 1:
            return replace(inputs[0], matched_by="structure")
        return list(filter(self.decoder.has_usual_type, [*hinted, *available]))

    def find_best_follower(self, entry: Entry, tensor: str, targets: Targets) -> tuple[str, float]:
        """Find the later tensor that the entry fits best, and its score. In a tie: an output, or the nearest."""
        scores = {name: self._score(entry, name, targets[name]) for name in targets if name != tensor}
        best = [name for name, score in scores.items() if score > max(scores.values()) - 0.01]
        outputs = [name for name in best if name in self.reference.topology.outputs]
        name = (outputs or best or [tensor])[0]
        return name, scores.get(name, 0.0)

    def _score(self, entry: Entry, tensor: str, target: ValueSample) -> float:
        return max((p.agreement_db(target) for p in self.decoder.list_pairings(entry, tensor)), default=0.0)

    def _fits_elsewhere(self, pairing: Pairing, targets: Targets) -> bool:
        """Whether the entry may as well hold another tensor of the same size."""
        entry, tensor, topology = pairing.entry, pairing.tensor, self.reference.topology
        score = max(thresholds.HINTED_PAIR_DB, pairing.agreement_db(targets[tensor]))
        follower, later = self.find_best_follower(entry, tensor, targets)
        # A toolchain dumps the end of a fused group, so a tie goes to the later tensor.
        is_open = follower not in self.by_name.named and follower != tensor
        is_end = topology.op(follower) not in MOVES or follower in topology.outputs
        if later > score + (-thresholds.BETTER_PAIR_DB if is_open and is_end else thresholds.TIED_PAIR_DB):
            return True
        for other, sampled in self.reference.sampled.items():
            if other in targets or self.reference.size(other) != self.reference.size(tensor):
                continue
            rival = self._score(entry, other, self.paired[other].sampled if other in self.paired else sampled)
            is_close = rival > score - thresholds.BETTER_PAIR_DB
            if rival > score + thresholds.TIED_PAIR_DB or (is_close and self._is_rival(other, tensor)):
                return True
        return False

    def _is_rival(self, other: str, tensor: str) -> bool:
        """Whether `other` still needs an entry, and `tensor` is not one that could be fused into it."""
        is_taken = other in self.paired or other in self.by_name.named
        return not is_taken and tensor not in self.reference.list_followers(other)
