"""Place a dump's entries, tensor by tensor in graph order.

Each is judged against what the float model makes of the entries placed before it. Far downstream of a fault
the reference is no guide, but that is. docs/toolchains.md states the rules.
"""

import math
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice

from tracediff.dumps.decoder import Decoder, Pairing
from tracediff.dumps.decodings import size_mismatch
from tracediff.dumps.entries import Entry
from tracediff.dumps.pair_by_name import CLEAR_DB, NameMatches
from tracediff.dumps.reference import DumpReference
from tracediff.dumps.scales import fit_scale
from tracediff.dumps.value_sample import ValueSample
from tracediff.graph.quantized import radix
from tracediff.graph.topology import MOVES

_SURE_DB = 30.0  # needs no second look
_GOOD_DB = 12.0  # enough to pair by value alone
_HINTED_DB = 6.0  # enough with a hint from the name, or for an output
_MUCH_DB = 6.0
_TIE_DB = 1.0
_ENTRIES_TRIED = 16
_DOUBTS_KEPT = 3
_NODES_DOUBTED = 8

Targets = dict[str, ValueSample]


class DumpMatcher:
    def __init__(self, reference: DumpReference, decoder: Decoder, claims: NameMatches) -> None:
        self._reference, self._fitter, self._claims = reference, decoder, claims
        self._topology = reference.topology
        self.placed: dict[str, Pairing] = {}
        self._doubts: dict[str, list[Pairing]] = {}  # other fits, to adopt if the next layer bears them out
        self._moved: set[Entry] = set()  # away from the tensor that their name means
        self._powers_of_two = 0  # the lead of fitted scales that are, over those that are not
        for tensor in reference.shapes:
            self._visit(tensor)

    def _visit(self, tensor: str) -> None:
        named = self._claims.named.get(tensor, [])
        entries = named or [entry for entry in self._claims.free if self._fitter.has_size(entry, tensor)]
        if not entries:
            return
        targets = self._targets(tensor, entries, is_named=bool(named))
        fit = self._by_name(tensor, named, targets) if named else self._by_value(tensor, entries, targets)
        if fit:
            self._fitter.note(fit, targets.get(tensor))
            self._adopt(self._scaled(fit, targets.get(tensor), learns=True))

    def _adopt(self, fit: Pairing) -> None:
        self.placed[fit.tensor] = fit
        self._claims.free.pop(fit.entry, None)

    def _targets(self, tensor: str, entries: list[Entry], is_named: bool) -> Targets:
        """What to expect of the tensor and of its followers, once earlier doubts are settled."""

        def likeness(target: ValueSample | None, taken: Entry | None = None) -> float:
            fits = (fit for entry in entries if entry != taken for fit in self._fitter.fits(entry, tensor))
            return max((fit.likeness_db(target) for fit in fits), default=0.0) if target else 0.0

        known = self._reference.probes.get(tensor)
        is_scaled = not any(fit.reading.needs_scale for fit in self._fitter.fits(entries[0], tensor))
        if is_named and is_scaled and known and likeness(known) >= _SURE_DB:
            return {tensor: known}
        tensors = [tensor, *self._reference.followers(tensor)]
        targets = self._expected(tensors, self.placed)
        score = likeness(targets.get(tensor))
        if score >= _SURE_DB:
            return targets
        needed = max(score + _MUCH_DB, _GOOD_DB + 2 * self._chance(targets.get(tensor)))
        chosen = None
        for doubt in self._doubts_before(tensor):
            trial = self._expected(tensors, ChainMap({doubt.tensor: doubt}, self.placed))
            if (better := likeness(trial.get(tensor), doubt.entry)) >= needed:
                chosen, targets, needed = doubt, trial, better + _TIE_DB
        if chosen:
            self._adopt(chosen)
        elif likeness(known) > score + _MUCH_DB:  # a file before this one is not what the layer read
            return self._expected(tensors, {})
        return targets

    def _doubts_before(self, tensor: str) -> list[Pairing]:
        """In the tensor's layer and its inputs, the nearest first."""
        nodes, sources = self._topology.upstream([tensor], self.placed)
        inner = [name for node in nodes[-_NODES_DOUBTED:] for name in node.outputs if name != tensor]
        doubts = (doubt for name in reversed([*sources, *inner]) for doubt in self._doubts.get(name, ()))
        return [doubt for doubt in doubts if doubt.entry in self._claims.free or doubt.tensor in self.placed]

    @staticmethod
    def _chance(target: ValueSample | None) -> float:
        return target.chance_db if target else 0.0

    def _expected(self, tensors: list[str], placed: Mapping[str, Pairing]) -> Targets:
        real = {name for name, fit in placed.items() if fit.reading.scale or not fit.reading.needs_scale}
        return self._reference.expected(tensors, real, lambda name: self._fitter.values(placed[name]))

    def _by_name(self, tensor: str, entries: list[Entry], targets: Targets) -> Pairing | None:
        """A name that fits in size holds, however bad the values: a broken layer is a finding."""
        target, fits = targets.get(tensor), []
        for entry in entries:
            fit = self._fitter.best(entry, tensor, target)
            if fit and (self._fitter.is_credible(fit) or self._fitter.note(fit, target)):
                fits.append(fit)
            else:
                arrays, shape = self._fitter.arrays(entry), self._reference.shapes[tensor]
                self._claims.refused[entry] = size_mismatch(entry, arrays, tensor, shape)
        if not fits:
            return None
        fit = fits[0]
        if fit.entry.tensor:
            return replace(fit, matched_by="map")
        fit = next((o for o in fits if o.entry.name == tensor and o.probe.is_same(fit.probe)), fit)
        # A fused layer may go by the name of its first node, and hold its last node's result.
        follower, score = self._best_follower(fit.entry, tensor, targets)
        is_fused = score >= max(fit.agreement_db(target) + _MUCH_DB, _GOOD_DB + self._chance(target))
        if is_fused and follower not in self._claims.named and tensor not in self._topology.inputs:
            self._claims.named[follower].append(fit.entry)
            self._moved.add(fit.entry)
            return None
        how = "value" if fit.entry in self._moved else "name" if fit.entry.name == tensor else "mangled-name"
        self._doubt_reading(replace(fit, matched_by=how), target)
        return replace(fit, matched_by=how)

    def _doubt_reading(self, fit: Pairing, target: ValueSample | None) -> None:
        """An unusual reading may hide a real fault, and a usual one may be wrong if nothing confirms it."""
        fits = self._fitter.fits(fit.entry, fit.tensor)
        is_confirmed = fit.likeness_db(target) >= _HINTED_DB
        others = [other for other in (fits[:1] if is_confirmed else fits) if other.reading != fit.reading]
        self._doubts[fit.tensor] = [
            replace(self._scaled(other, target), matched_by=fit.matched_by) for other in others[:_DOUBTS_KEPT]
        ]

    def _by_value(self, tensor: str, entries: list[Entry], targets: Targets) -> Pairing | None:
        target = targets.get(tensor)
        found = (self._fitter.best(entry, tensor, target) for entry in entries if entry in self._claims.free)
        fits = sorted(filter(None, found), key=lambda fit: -fit.agreement_db(target))
        fits = [
            replace(f, matched_by="mangled-name") if tensor in self._claims.free[f.entry] else f for f in fits
        ]
        hinted = [fit for fit in fits if fit.matched_by != "value"]
        homeless = [fit for fit in fits[:_ENTRIES_TRIED] if target and not self._fits_elsewhere(fit, targets)]
        alike = [fit for fit in homeless if fit.agreement_db(target) >= self._chance(target)]
        if alike:
            score = alike[0].agreement_db(target)
            close = [fit for fit in alike if fit.agreement_db(target) > score - CLEAR_DB]
            best = min(close, key=lambda fit: (fit not in hinted, -fit.entry.stage))
            is_clear = best in hinted or all(best.likeness_db(fit.probe) >= _SURE_DB for fit in close)
            is_expected = best in hinted or tensor in self._topology.outputs
            if is_clear and score >= (_HINTED_DB if is_expected else _GOOD_DB):
                return best
        inputs = [fit for fit in fits if fit.entry.is_input and self._fitter.is_credible(fit)]
        if tensor in self._topology.inputs and len(inputs) == 1:
            return replace(inputs[0], matched_by="structure")
        doubts = filter(self._fitter.has_usual_type, [*hinted, *homeless])
        self._doubts[tensor] = [self._scaled(fit, target) for fit in islice(doubts, _DOUBTS_KEPT)]
        return None

    def _best_follower(self, entry: Entry, tensor: str, targets: Targets) -> tuple[str, float]:
        """Of equals the nearest, unless a later one is an output."""
        scores = {
            name: self._agreement(entry, name, target) for name, target in targets.items() if name != tensor
        }
        best = [name for name, score in scores.items() if score > max(scores.values()) - 0.01]
        name = next((name for name in best if name in self._topology.outputs), best[0] if best else tensor)
        return name, scores.get(name, 0.0)

    def _agreement(self, entry: Entry, tensor: str, target: ValueSample) -> float:
        return max((fit.agreement_db(target) for fit in self._fitter.fits(entry, tensor)), default=0.0)

    def _fits_elsewhere(self, fit: Pairing, targets: Targets) -> bool:
        tensor, score = fit.tensor, max(_HINTED_DB, fit.agreement_db(targets[fit.tensor]))
        follower, later = self._best_follower(fit.entry, tensor, targets)
        # A toolchain dumps the end of a fused group, so a tie goes to the later tensor.
        is_open = follower not in self._claims.named and follower != tensor
        is_end = self._topology.op(follower) not in MOVES or follower in self._topology.outputs
        if later > score + (-CLEAR_DB if is_open and is_end else _TIE_DB):
            return True
        for other, probe in self._reference.probes.items():
            if other in targets or self._reference.size(other) != self._reference.size(tensor):
                continue
            rival = self._agreement(
                fit.entry, other, self.placed[other].probe if other in self.placed else probe
            )
            if rival > score + _TIE_DB or (rival > score - CLEAR_DB and self._is_rival(other, tensor)):
                return True
        return False

    def _is_rival(self, other: str, tensor: str) -> bool:
        """A tensor that this one merely follows from is no rival, nor is one that has its entry."""
        is_taken = other in self.placed or other in self._claims.named
        return not is_taken and tensor not in self._reference.followers(other)

    def _scaled(self, fit: Pairing, target: ValueSample | None, learns: bool = False) -> Pairing:
        if not (fit.reading.needs_scale and target):
            return fit
        reading = fit_scale(fit.reading, fit.probe.values, target.values)
        scale = reading.scale or 1.0
        if learns and fit.likeness_db(target) >= _GOOD_DB + _MUCH_DB:
            self._powers_of_two += -1 if radix(scale, tolerance=0.02) is None else 1
        if self._powers_of_two >= 3:  # then any other gain is a fault, not a scale
            reading = replace(reading, scale=2.0 ** round(math.log2(scale)))
        return replace(fit, reading=reading, probe=ValueSample(reading.real(fit.probe.values)))
