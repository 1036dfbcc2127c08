"""Revise earlier pairs by what a later layer read.

A broken layer's values match nothing. But if its entry is put in its place, the next entry follows from it.
"""

from dataclasses import dataclass, field, replace

from tracediff.base import thresholds
from tracediff.pairing.dumps.alignment import Alignment, Changes, Targets
from tracediff.pairing.dumps.decoder import Pairing
from tracediff.pairing.dumps.value_sample import ValueSample

_NODES_RECONSIDERED = 12  # before a tensor that matches badly
# Of a zero point as a share of the codes' range, and of a scale as a third of its logarithm.
_STEPS = (0.16, 0.08, 0.04, 0.02, 0.01, 0.005)
_LEAST_GAIN_DB = 0.2
_SAME_GAIN, _MOST_GAIN = 1.5, 6.0


@dataclass(frozen=True)
class _Trial:
    changes: Changes
    pairing: Pairing  # the later entry that fits best under these changes
    fit_db: float


@dataclass
class Reviser:
    alignment: Alignment
    alternatives: dict[str, list[Pairing]] = field(default_factory=dict)  # to adopt if a later layer confirms
    weak: set[str] = field(default_factory=set)  # paired tensors whose own values are a poor match
    refitted: set[str] = field(default_factory=set)  # those with the scale that a later layer read them by
    unsettled: set[str] = field(default_factory=set)  # those that another scale of an input partly explains

    def revise(self, tensors: list[str], targets: Targets) -> bool:
        """Make the change before `tensors` that lets some entry fit one of them clearly better, if there is one."""
        before = self._fit_entries(targets, {})
        if not before or before.get(tensors[0], _best(before)).fit_db >= thresholds.SURE_PAIR_DB:
            return False

        def margin_db(trial: _Trial) -> float:
            name = trial.pairing.tensor
            least = thresholds.GOOD_PAIR_DB + 2 * targets[name].chance_db
            return trial.fit_db - max(
                least, before[name].fit_db + thresholds.CLEAR_DB if name in before else 0
            )

        trials = [
            trial
            for changes in self._list_changes(tensors[0])
            for trial in self._fit_entries(self.alignment.predict(tensors, changes), changes).values()
        ]
        # A broken layer's codes give only a rough scale, so the most promising trial may need a better one.
        most = max(map(margin_db, trials), default=0.0)
        best = next((trial for trial in trials if margin_db(trial) > most - thresholds.TIED_PAIR_DB), None)
        if best and best.fit_db > max(thresholds.BETTER_PAIR_DB, _best(before).fit_db):
            best = self._refit(best, list(best.changes))
        if not (best and margin_db(best) >= 0):
            return _best(before).fit_db < thresholds.SURE_PAIR_DB and self._refit_sources(_best(before))
        self.alignment.change(best.changes)
        self.weak.update(best.changes)
        return True

    def move(self, tensor: str, pairing: Pairing) -> bool:
        """Give the tensor's entry to an earlier one, as `pairing` says, if its reader then fits clearly better."""
        alignment = self.alignment
        readers = (name for name in alignment.paired if tensor in alignment.list_sources(name))
        if (reader := next(readers, None)) is None:
            return False
        changes, held = {pairing.tensor: pairing, tensor: None}, alignment.paired[reader]
        trial = _Trial(changes, held, held.fit_db(alignment.predict([reader], changes).get(reader)))
        trial = self._refit(trial, [pairing.tensor])
        if trial.fit_db < alignment.measure_fit_db(reader) + thresholds.BETTER_PAIR_DB:
            return False
        alignment.change({tensor: None} | dict(trial.changes))
        self.weak.add(pairing.tensor)
        return True

    def _list_changes(self, tensor: str) -> list[Changes]:
        """List other pairs for the tensors in this one's layer and at its inputs, the nearest first."""
        alignment, paired = self.alignment, self.alignment.paired
        nodes, sources = alignment.reference.topology.upstream([tensor], paired)
        computing = list(filter(alignment.reference.topology.operands, nodes))[-_NODES_RECONSIDERED:]
        inner = [name for node in computing for name in node.outputs if name != tensor]
        changes: list[Changes] = []
        for name in reversed([*sources, *inner]):
            others = self.alternatives.get(name, ())
            changes += [{name: p} for p in others if p.entry not in alignment.taken or self._is_own(p)]
            if name in self.weak and name in paired and self._can_unpair(paired[name]):
                changes.append({name: None})
        return changes

    def _is_own(self, pairing: Pairing) -> bool:
        return pairing.entry in self.alignment.clues.named.get(pairing.tensor, ())

    def _can_unpair(self, pairing: Pairing) -> bool:
        topology = self.alignment.reference.topology
        is_named = self._is_own(pairing) and pairing.matched_by not in ("structure", "weights")
        return not is_named and pairing.tensor not in topology.inputs + topology.outputs

    def _fit_entries(self, targets: Targets, changes: Changes) -> dict[str, _Trial]:
        """Find the entry that best fits each target."""
        found, changed = {}, [pairing for pairing in changes.values() if pairing]
        for name, target in targets.items():
            entries = (
                e for e in self.alignment.list_entries(name, target) if all(e != p.entry for p in changed)
            )
            pairings = [p for entry in entries for p in self.alignment.decoder.list_pairings(entry, name)]
            if pairings:
                best = max(pairings, key=lambda pairing: pairing.fit_db(target))
                trial = _Trial(changes, best, best.fit_db(target))
                if not any(self._is_vacuous(trial, pairing) for pairing in changed):
                    found[name] = trial
        return found

    def _is_vacuous(self, trial: _Trial, changed: Pairing) -> bool:
        """That one entry follows from another proves nothing if they are alike anyway, as two copies are."""
        if self._is_own(changed):
            return False
        same = self.alignment.decoder.list_pairings(changed.entry, trial.pairing.tensor)
        return any(p.likeness_db(trial.pairing.sampled) > trial.fit_db - thresholds.CLEAR_DB for p in same)

    def _refit_sources(self, before: _Trial) -> bool:
        """Codes mean what the next layer takes them to mean. A wrong zero point shows only so."""
        tensor = before.pairing.tensor
        trials = (self._refit(before, [name]) for name in self.alignment.list_sources(tensor))
        best = max(trials, key=lambda trial: trial.fit_db, default=before)
        gain = best.fit_db - before.fit_db
        needed = thresholds.TIED_PAIR_DB if self.weak.issuperset(best.changes) else thresholds.CLEAR_DB
        least = (
            thresholds.SURE_PAIR_DB
            if any(map(self._overrules, best.changes.values()))
            else thresholds.GOOD_PAIR_DB
        )
        if best.changes and gain >= needed and best.fit_db >= least:
            self.alignment.change(best.changes)
            self.refitted.update(best.changes.keys() - self.weak)
            return True
        if gain >= thresholds.BETTER_PAIR_DB:
            self.unsettled.add(tensor)
        return False

    def _overrules(self, refitted: Pairing | None) -> bool:
        """Whether a scale is far from the one that the tensor's own values gave clearly."""
        if refitted is None or refitted.tensor in self.weak:
            return False
        ratio = (refitted.decoding.scale or 1.0) / (
            self.alignment.paired[refitted.tensor].decoding.scale or 1.0
        )
        return max(ratio, 1 / ratio) > _SAME_GAIN

    def _refit(self, trial: _Trial, sources: list[str]) -> _Trial:
        """Search for the scale and zero point of a source's codes under which the later entry fits best."""
        source = trial.changes.get(sources[0]) or self.alignment.paired.get(sources[0])
        is_dropped = trial.changes.get(sources[0], source) is None
        if source is None or is_dropped or not (source.decoding.needs_scale and source.decoding.scale):
            return trial
        codes = source.decoding.quantize(source.sampled.values)
        span, tensor = float(codes.max() - codes.min()), trial.pairing.tensor

        def move(start: _Trial, shift: float, gain: float) -> _Trial:
            old = (start.changes.get(source.tensor) or source).decoding
            zero_point, scale = old.zero_point + round(shift * span), (old.scale or 1.0) * 2 ** (3 * gain)
            decoding = old.with_params(scale, zero_point)
            changes = {
                **start.changes,
                source.tensor: replace(
                    source, decoding=decoding, sampled=ValueSample(decoding.dequantize(codes))
                ),
            }
            target = self.alignment.predict([tensor], changes).get(tensor)
            return _Trial(changes, trial.pairing, trial.pairing.fit_db(target))

        best = trial
        for step in _STEPS[3 if trial.fit_db >= thresholds.POOR_DB else 0 :]:
            for _ in _STEPS:
                moves = ((step, 0.0), (-step, 0.0), (0.0, step), (0.0, -step))
                better = max((move(best, *way) for way in moves), key=lambda moved: moved.fit_db)
                if better.fit_db < best.fit_db + _LEAST_GAIN_DB:
                    break
                best = better
        # Ever larger inputs drown a bias, and so would explain one that was lost.
        scale = (best.changes.get(source.tensor) or source).decoding.scale or 1.0
        return best if scale < _MOST_GAIN * source.decoding.scale else trial


def _best(trials: dict[str, _Trial]) -> _Trial:
    return max(trials.values(), key=lambda trial: trial.fit_db)
