"""Place a dump's entries, tensor by tensor in graph order.

Each is judged against what the float model makes of the entries placed before it. Far downstream of a fault
the reference is no guide, but that is. docs/toolchains.md states the rules.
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

_DOUBTS_KEPT = 3
_NODES_DOUBTED = 8


@dataclass(frozen=True)
class DumpMatch:
    """What each file of a dump was found to hold."""

    pairings: Mapping[str, Pairing]  # by the reference's tensor, in graph order
    refused: Mapping[Entry, str]  # with the reason
    wrong_size: Sequence[Entry]  # those of them that have a tensor's name, but not its size
    unmatched: Sequence[Entry]  # by name and by value


def match_dump(dump: Dump, reference: DumpReference) -> DumpMatch:
    decoder = Decoder(reference)
    claims = match_by_name(dump, reference, decoder)
    matcher = DumpMatcher(reference, decoder, claims)
    for tensor in reference.shapes:
        matcher.visit(tensor)
    pairings = {name: matcher.placed[name] for name in reference.shapes if name in matcher.placed}
    return DumpMatch(pairings, claims.refused, list(dict.fromkeys(claims.wrong_size)), list(claims.free))


class DumpMatcher:
    def __init__(self, reference: DumpReference, decoder: Decoder, claims: NameMatches) -> None:
        self._reference, self._decoder, self._claims = reference, decoder, claims
        self._topology = reference.topology
        self.placed: dict[str, Pairing] = {}
        self._by_value = ValuePairer(reference, decoder, claims, self.placed)
        self._doubts: dict[
            str, list[Pairing]
        ] = {}  # other pairings, to adopt if the next layer bears them out
        self._moved: set[Entry] = set()  # away from the tensor that their name means
        self._powers_of_two = 0  # the lead of fitted scales that are, over those that are not

    def visit(self, tensor: str) -> None:
        named = self._claims.named.get(tensor, [])
        entries = named or [entry for entry in self._claims.free if self._decoder.has_size(entry, tensor)]
        if not entries:
            return
        targets = self._targets(tensor, entries, is_named=bool(named))
        if named:
            fit = self._by_name(tensor, named, targets)
        else:
            fit, doubts = self._by_value.pair(tensor, entries, targets)
            self._doubts[tensor] = [
                self._scaled(doubt, targets.get(tensor)) for doubt in doubts[:_DOUBTS_KEPT]
            ]
        if fit:
            self._decoder.note(fit, targets.get(tensor))
            self._adopt(self._scaled(fit, targets.get(tensor), learns=True))

    def _adopt(self, fit: Pairing) -> None:
        self.placed[fit.tensor] = fit
        self._claims.free.pop(fit.entry, None)

    def _targets(self, tensor: str, entries: list[Entry], is_named: bool) -> Targets:
        """What to expect of the tensor and of its followers, once earlier doubts are settled."""

        def likeness(target: ValueSample | None, taken: Entry | None = None) -> float:
            fits = (fit for entry in entries if entry != taken for fit in self._decoder.fits(entry, tensor))
            return max((fit.likeness_db(target) for fit in fits), default=0.0) if target else 0.0

        known = self._reference.probes.get(tensor)
        is_scaled = not any(fit.reading.needs_scale for fit in self._decoder.fits(entries[0], tensor))
        if is_named and is_scaled and known and likeness(known) >= thresholds.SURE_PAIR_DB:
            return {tensor: known}
        tensors = [tensor, *self._reference.followers(tensor)]
        targets = self._expected(tensors, self.placed)
        score = likeness(targets.get(tensor))
        if score >= thresholds.SURE_PAIR_DB:
            return targets
        needed = max(
            score + thresholds.CLEAR_DB, thresholds.GOOD_PAIR_DB + 2 * self._chance(targets.get(tensor))
        )
        chosen = None
        for doubt in self._doubts_before(tensor):
            trial = self._expected(tensors, ChainMap({doubt.tensor: doubt}, self.placed))
            if (better := likeness(trial.get(tensor), doubt.entry)) >= needed:
                chosen, targets, needed = doubt, trial, better + thresholds.TIED_PAIR_DB
        if chosen:
            self._adopt(chosen)
        elif (
            likeness(known) > score + thresholds.CLEAR_DB
        ):  # a file before this one is not what the layer read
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
        return self._reference.expected(tensors, real, lambda name: self._decoder.values(placed[name]))

    def _by_name(self, tensor: str, entries: list[Entry], targets: Targets) -> Pairing | None:
        """A name that fits in size holds, however bad the values: a broken layer is a finding."""
        target, fits = targets.get(tensor), []
        for entry in entries:
            fit = self._decoder.best(entry, tensor, target)
            if fit and (self._decoder.is_credible(fit) or self._decoder.note(fit, target)):
                fits.append(fit)
            else:
                arrays, shape = self._decoder.arrays(entry), self._reference.shapes[tensor]
                self._claims.refuse_size(entry, arrays, tensor, shape)
        if not fits:
            return None
        fit = fits[0]
        if fit.entry.tensor:
            return replace(fit, matched_by="map")
        fit = next((o for o in fits if o.entry.name == tensor and o.probe.is_same(fit.probe)), fit)
        # A fused layer may go by the name of its first node, and hold its last node's result.
        follower, score = self._by_value.best_follower(fit.entry, tensor, targets)
        is_fused = score >= max(
            fit.agreement_db(target) + thresholds.CLEAR_DB, thresholds.GOOD_PAIR_DB + self._chance(target)
        )
        if is_fused and follower not in self._claims.named and tensor not in self._topology.inputs:
            self._claims.named[follower].append(fit.entry)
            self._moved.add(fit.entry)
            return None
        how = "value" if fit.entry in self._moved else "name" if fit.entry.name == tensor else "mangled-name"
        self._doubt_reading(replace(fit, matched_by=how), target)
        return replace(fit, matched_by=how)

    def _doubt_reading(self, fit: Pairing, target: ValueSample | None) -> None:
        """An unusual reading may hide a real fault, and a usual one may be wrong if nothing confirms it."""
        fits = self._decoder.fits(fit.entry, fit.tensor)
        is_confirmed = fit.likeness_db(target) >= thresholds.HINTED_PAIR_DB
        others = [other for other in (fits[:1] if is_confirmed else fits) if other.reading != fit.reading]
        self._doubts[fit.tensor] = [
            replace(self._scaled(other, target), matched_by=fit.matched_by) for other in others[:_DOUBTS_KEPT]
        ]

    def _scaled(self, fit: Pairing, target: ValueSample | None, learns: bool = False) -> Pairing:
        if not (fit.reading.needs_scale and target):
            return fit
        reading = fit_scale(fit.reading, fit.probe.values, target.values)
        scale = reading.scale or 1.0
        if learns and fit.likeness_db(target) >= thresholds.GOOD_PAIR_DB + thresholds.CLEAR_DB:
            self._powers_of_two += -1 if radix(scale, tolerance=0.02) is None else 1
        if self._powers_of_two >= 3:  # then any other gain is a fault, not a scale
            reading = replace(reading, scale=2.0 ** round(math.log2(scale)))
        return replace(fit, reading=reading, probe=ValueSample(reading.real(fit.probe.values)))
