"""Revise earlier pairs by what a later layer read, and say which stay in doubt.

A broken layer's values match nothing. But if its entry is put in its place, the next entry follows from it.
"""

from dataclasses import dataclass, field
from functools import cache

from tracediff.base import thresholds
from tracediff.data.traces.trace import Doubt
from tracediff.graph.ops import LINEAR_OPS
from tracediff.pairing.values.alignment import Alignment, Changes, Targets
from tracediff.pairing.values.decoder import Pairing

_NODES_RECONSIDERED = 12  # before a tensor that matches badly
# Of a zero point as a share of the codes' range, and of a scale as a third of its logarithm.
_STEPS = (0.16, 0.08, 0.04, 0.02, 0.01, 0.005)
_LEAST_GAIN_DB = 0.2
_SAME_GAIN, _MOST_GAIN = 1.5, 6.0
BY_VALUE = ("value", "next-layer", "position")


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
            better = before[name].fit_db + thresholds.CLEAR_DB if name in before else 0
            return trial.fit_db - max(least, better)

        trials = [
            trial
            for changes in self._list_changes(tensors[0])
            for trial in self._fit_entries(self.alignment.predict(tensors, changes), changes).values()
        ]
        # A broken layer's codes give only a rough scale, so the most promising trial may need a better one.
        most = max(map(margin_db, trials), default=0.0)
        best = next((trial for trial in trials if margin_db(trial) > most - thresholds.TIED_PAIR_DB), None)
        if best and best.fit_db > max(thresholds.BETTER_PAIR_DB, _best(before).fit_db):
            best = self._refit(best, next(iter(best.changes)))
        if not (best and margin_db(best) >= 0):
            return _best(before).fit_db < thresholds.SURE_PAIR_DB and self._refit_sources(_best(before))
        self.alignment.change(best.changes)
        self.weak.update(best.changes)
        return True

    def move(self, tensor: str, pairing: Pairing) -> bool:
        """Give the tensor's entry to an earlier one, as `pairing` says, if its reader then fits clearly better."""
        alignment = self.alignment
        if (reader := next(alignment.find_readers(tensor), None)) is None:
            return False
        changes, held = {pairing.tensor: pairing, tensor: None}, alignment.paired[reader]
        trial = _Trial(changes, held, held.fit_db(alignment.expect(reader, changes)))
        trial = self._refit(trial, pairing.tensor)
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
        trials, changed = {}, [pairing for pairing in changes.values() if pairing]
        used = {pairing.entry for pairing in changed}
        for name, target in targets.items():
            entries = (entry for entry in self.alignment.list_entries(name, target) if entry not in used)
            pairings = [p for entry in entries for p in self.alignment.decoder.list_pairings(entry, name)]
            if pairings:
                best = max(pairings, key=lambda pairing: pairing.fit_db(target))
                trial = _Trial(changes, best, best.fit_db(target))
                if not any(self._is_vacuous(trial, pairing) for pairing in changed):
                    trials[name] = trial
        return trials

    def _is_vacuous(self, trial: _Trial, changed: Pairing) -> bool:
        """Whether the later entry is like the changed one anyway, as a copy is, so that its fit proves nothing."""
        if self._is_own(changed):
            return False
        same = self.alignment.decoder.list_pairings(changed.entry, trial.pairing.tensor)
        return any(p.likeness_db(trial.pairing.sampled) > trial.fit_db - thresholds.CLEAR_DB for p in same)

    def _refit_sources(self, before: _Trial) -> bool:
        """Refit the sources' codes to what this layer takes them to mean. A wrong zero point shows only so."""
        tensor = before.pairing.tensor
        trials = (self._refit(before, name) for name in self.alignment.list_sources(tensor))
        best = max(trials, key=lambda trial: trial.fit_db, default=before)
        gain = best.fit_db - before.fit_db
        needed = thresholds.TIED_PAIR_DB if self.weak.issuperset(best.changes) else thresholds.CLEAR_DB
        overrules = any(map(self._overrules, best.changes.values()))
        least = thresholds.SURE_PAIR_DB if overrules else thresholds.GOOD_PAIR_DB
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
        own = self.alignment.paired[refitted.tensor]
        ratio = (refitted.decoding.scale or 1.0) / (own.decoding.scale or 1.0)
        return max(ratio, 1 / ratio) > _SAME_GAIN

    def _refit(self, trial: _Trial, name: str) -> _Trial:
        """Search for the scale and zero point of a source's codes under which the later entry fits best."""
        source = trial.changes.get(name, self.alignment.paired.get(name))
        if source is None or not (source.decoding.needs_scale and source.decoding.scale):
            return trial
        codes = source.decoding.quantize(source.sampled.values)
        span, tensor = float(codes.max() - codes.min()), trial.pairing.tensor

        def move(start: _Trial, shift: float, gain: float) -> _Trial:
            old = (start.changes.get(source.tensor) or source).decoding
            zero_point, scale = old.zero_point + round(shift * span), (old.scale or 1.0) * 2 ** (3 * gain)
            changes = {
                **start.changes,
                source.tensor: source.with_scale(old.with_params(scale, zero_point), codes),
            }
            target = self.alignment.expect(tensor, changes)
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


def is_guessed(pairing: Pairing) -> bool:
    return pairing.matched_by in BY_VALUE or "tensor" in pairing.entry.guessed


def is_fitted(pairing: Pairing) -> bool:
    return pairing.decoding.needs_scale or "scale" in pairing.entry.guessed


def find_doubts(reviser: Reviser) -> dict[str, Doubt]:
    """Find the layers whose error may be the work of a guessed pair or a fitted scale, and not a fault.

    A layer is beyond doubt if the entries on both sides of it are borne out, and none can lie inside it.
    """
    alignment = reviser.alignment
    paired, topology = alignment.paired, alignment.reference.topology
    if not any(is_guessed(pairing) or is_fitted(pairing) for pairing in paired.values()):
        return dict.fromkeys(paired, Doubt.NONE)
    fits = cache(lambda name: alignment.measure_fit_db(name) >= thresholds.POOR_DB)
    sources = {name: alignment.list_sources(name) for name in paired}
    readers: dict[str, list[str]] = {name: [] for name in paired}
    for name, read in sources.items():
        for source in read:
            readers[source].append(name)
    is_nameless = alignment.clues.follows is None and 2 * sum(map(is_guessed, paired.values())) > len(paired)

    def has_gap(name: str) -> bool:
        return is_nameless and any(
            alignment.has_entries(n) for n in alignment.list_computed(name) if n not in paired
        )

    def is_borne_out(name: str) -> bool:
        pairing = paired[name]
        is_open = is_fitted(pairing) or (is_guessed(pairing) and name in reviser.weak)
        # A scale that was fitted across a gap may stand in for a fault inside it.
        witnesses = (n for n in readers[name] if not (name in reviser.refitted and has_gap(n)))
        return not is_open or any(map(fits, witnesses))

    def find_doubt(name: str) -> Doubt:
        if has_gap(name):
            return Doubt.GAP
        nodes = topology.upstream([name], paired)[0]
        # An offset passes unchanged through a layer without weights, so it may come from further up.
        has_weights = any(node.op in LINEAR_OPS for node in nodes)
        passes_offset = not has_weights and any(is_fitted(paired[n]) for n in sources[name])
        is_confirmed = is_borne_out(name) and all(is_borne_out(n) or fits(n) for n in sources[name])
        # A file that is left over may be what the layer really read: with no scale, x and x / 2 look alike.
        has_other_source = name in reviser.weak and any(map(has_gap, sources[name]))
        if name in reviser.unsettled or passes_offset or has_other_source or not is_confirmed:
            return Doubt.UNCONFIRMED
        return Doubt.FITTED if is_fitted(paired[name]) else Doubt.NONE

    return {name: find_doubt(name) for name in paired}
