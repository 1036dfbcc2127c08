"""Pair a tensor with a dump's file by their values, where the file's name does not say what it holds."""

from collections.abc import Mapping
from dataclasses import replace

from tracediff import thresholds
from tracediff.dumps.decoder import Decoder, Pairing
from tracediff.dumps.entries import Entry
from tracediff.dumps.pair_by_name import NameMatches
from tracediff.dumps.reference import DumpReference
from tracediff.dumps.value_sample import ValueSample
from tracediff.graph.ops import MOVES

_ENTRIES_TRIED = 16


Targets = dict[str, ValueSample]  # the values expected of a tensor, and of those that may be fused with it


class ValuePairer:
    def __init__(
        self, reference: DumpReference, decoder: Decoder, claims: NameMatches, placed: Mapping[str, Pairing]
    ) -> None:
        self._reference, self._decoder, self._claims, self.placed = reference, decoder, claims, placed
        self._topology = reference.topology

    def pair(
        self, tensor: str, entries: list[Entry], targets: Targets
    ) -> tuple[Pairing | None, list[Pairing]]:
        """Choose the entry that clearly holds `tensor`. If none does, list those that might."""
        target = targets.get(tensor)
        found = (self._decoder.best(entry, tensor, target) for entry in entries if entry in self._claims.free)
        fits = sorted(filter(None, found), key=lambda fit: -fit.agreement_db(target))
        fits = [
            replace(f, matched_by="mangled-name") if tensor in self._claims.free[f.entry] else f for f in fits
        ]
        hinted = [fit for fit in fits if fit.matched_by != "value"]
        homeless = [fit for fit in fits[:_ENTRIES_TRIED] if target and not self._fits_elsewhere(fit, targets)]
        alike = [fit for fit in homeless if fit.agreement_db(target) >= (target.chance_db if target else 0)]
        if alike:
            score = alike[0].agreement_db(target)
            close = [fit for fit in alike if fit.agreement_db(target) > score - thresholds.BETTER_PAIR_DB]
            best = min(close, key=lambda fit: (fit not in hinted, -fit.entry.stage))
            is_clear = best in hinted or all(
                best.likeness_db(fit.probe) >= thresholds.SURE_PAIR_DB for fit in close
            )
            is_expected = best in hinted or tensor in self._topology.outputs
            if is_clear and score >= (thresholds.HINTED_PAIR_DB if is_expected else thresholds.GOOD_PAIR_DB):
                return best, []
        inputs = [fit for fit in fits if fit.entry.is_input and self._decoder.is_credible(fit)]
        if tensor in self._topology.inputs and len(inputs) == 1:
            return replace(inputs[0], matched_by="structure"), []
        return None, list(filter(self._decoder.has_usual_type, [*hinted, *homeless]))

    def best_follower(self, entry: Entry, tensor: str, targets: Targets) -> tuple[str, float]:
        """Of equals the nearest, unless a later one is an output."""
        scores = {
            name: self._agreement(entry, name, target) for name, target in targets.items() if name != tensor
        }
        best = [name for name, score in scores.items() if score > max(scores.values()) - 0.01]
        name = next((name for name in best if name in self._topology.outputs), best[0] if best else tensor)
        return name, scores.get(name, 0.0)

    def _agreement(self, entry: Entry, tensor: str, target: ValueSample) -> float:
        return max((fit.agreement_db(target) for fit in self._decoder.fits(entry, tensor)), default=0.0)

    def _fits_elsewhere(self, fit: Pairing, targets: Targets) -> bool:
        tensor, score = fit.tensor, max(thresholds.HINTED_PAIR_DB, fit.agreement_db(targets[fit.tensor]))
        follower, later = self.best_follower(fit.entry, tensor, targets)
        # A toolchain dumps the end of a fused group, so a tie goes to the later tensor.
        is_open = follower not in self._claims.named and follower != tensor
        is_end = self._topology.op(follower) not in MOVES or follower in self._topology.outputs
        if later > score + (-thresholds.BETTER_PAIR_DB if is_open and is_end else thresholds.TIED_PAIR_DB):
            return True
        for other, probe in self._reference.probes.items():
            if other in targets or self._reference.size(other) != self._reference.size(tensor):
                continue
            rival = self._agreement(
                fit.entry, other, self.placed[other].probe if other in self.placed else probe
            )
            if rival > score + thresholds.TIED_PAIR_DB or (
                rival > score - thresholds.BETTER_PAIR_DB and self._is_rival(other, tensor)
            ):
                return True
        return False

    def _is_rival(self, other: str, tensor: str) -> bool:
        """A tensor that this one merely follows from is no rival, nor is one that has its entry."""
        is_taken = other in self.placed or other in self._claims.named
        return not is_taken and tensor not in self._reference.followers(other)
