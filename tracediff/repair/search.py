"""Improve a model step by step, and keep only what a real run on the search samples confirms."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array
from tracediff.base.metrics import channel_rows
from tracediff.diagnosis.blame.groups import SuspectGroup
from tracediff.experiments.experiment import Experiment, Trial
from tracediff.experiments.onnx_layers import OnnxLayers
from tracediff.experiments.plan import InFloat, Plan
from tracediff.experiments.remedies.table import (
    FUSE_CHAINS,
    FUSE_INTO_CONV,
    REMEDIES,
    WORTH_A_RUN_DB,
    Change,
    Remedy,
    join_changes,
    propose,
)
from tracediff.experiments.remedies.weights import DAMAGE_DB, centre_outputs, find_last_bias
from tracediff.repair.cost import SAME_LATENCY, Budget, Meter
from tracediff.repair.goal import RepairOptions
from tracediff.repair.moves import (
    RepairHints,
    diagnose,
    propose_batches,
    propose_moves,
    restore_operators,
    to_float,
)

CENTRE_OUTPUTS = Remedy("correct last bias")

_LEAST_GAIN_DB = 0.3
_SUSPECTS = 3
_MOST_ROUNDS = 10
_STALE_DB = 1.5  # after such a gain, other layers may lead, and what failed before may have been masked
_UNMASKING_DB = 10.0  # a move that gains this much mended a fault, which may have hidden another
_PREFERENCE_DB = 0.5  # how much better a later, more invasive option has to be, at least
_PREFERENCE_SHARE = 0.1  # of the gain
_MILD_SHARE = 0.5  # of a move's gain: a remedy that keeps the types is taken instead
_AMPLE_DB = 45.0  # no more invasive option is worth what it gains beyond this
_DOUBLING_DB = 3.0  # a step that doubles the cost has to halve the error
_LARGE_VALUES = 20_000_000  # weights and one sample's tensors; beyond this a diagnosis keeps the user waiting
_SPENT_SHARE = 0.8  # of what --max-latency allows; of many steps near the bound, one is timed too kindly
_BOUNDING_TURNS = 16  # of timing, for a figure that decides


@dataclass(frozen=True, eq=False)
class State:
    """A model that was run, and the change that led to it."""

    trial: Trial
    change: Change | None = None

    @property
    def plan(self) -> Plan:
        return self.trial.plan


class Search:
    def __init__(self, layers: OnnxLayers, experiment: Experiment, goal: RepairOptions) -> None:
        self._layers, self._experiment, self._goal = layers, experiment, goal
        self.budget, self.meter = Budget(layers, goal.moved_percent), Meter(layers)
        self.state = State(experiment.measure(Plan()))
        self.not_run: dict[str, str] = {}  # why some changes could not be tried, by their names
        self.beyond_budget: State | None = None  # the best model that --max-float forbade
        self.gainers = [self.state]  # the models that gained, whether or not that was worth their cost
        self._start = self.state.trial
        self._failed: dict[tuple[object, ...], Trial] = {}  # with the model that each was tried on
        self._staged: dict[int, State] = {}  # the model that each stage was last tried on

    def run(self) -> Iterator[State]:
        """Yield each better model."""
        if change := self._goal.remedy:
            yield State(self._experiment.measure(change.plan), change)
            return
        if self._goal.is_met(self.state.trial):
            return
        for state in self._list_steps():
            self.state = state
            yield state
            if self._goal.is_met(self.state.trial):
                return

    def _list_steps(self) -> Iterator[State]:
        """Each step builds on `self.state`. A diagnosis is slow, so all that needs none is done between two."""
        if is_timed := bool(self._goal.time_limit_s):  # so what `compare` would advise comes first
            hints = diagnose(self._layers, Plan(), self._start.worst_samples)
            yield from self._mend_culprits(hints, may_move=True)
        is_hurried = is_timed or self._is_large()
        if is_settled := is_hurried or not self._looks_faulty():
            yield from self._change_everywhere()
        for _ in range(_MOST_ROUNDS):
            if (start := self.state).plan and self._is_good():
                break
            expects_moves, is_settled = is_settled and self._may_move(), True
            movable = self.budget.movable if expects_moves else 0
            hints = diagnose(self._layers, start.plan, start.trial.worst_samples, movable)
            yield from self._mend_culprits(hints, may_move=False)
            for group in hints.suspects[:_SUSPECTS]:
                if group.stands_out or group.cause.code != "rounding":
                    yield from self._choose(self._propose_remedies(self.state.plan, group, group.layers))
            yield from self._change_everywhere()
            is_current = expects_moves and is_hurried  # enough, where another would take long
            if _gain_db(self.state, start) < (thresholds.CLEAR_DB if is_current else _STALE_DB):
                yield from self._move(hints)
                if _gain_db(self.state, start) < _UNMASKING_DB:
                    yield from self._change_everywhere()
                    break
        if self._goal.target_snr_db is not None or self.state.trial.snr_db < _AMPLE_DB:
            plan = centre_outputs(self._layers, self.state.plan, self._measure_offsets())
            yield from self._choose([Change((CENTRE_OUTPUTS,), tuple(edit.tensor for edit in plan), plan)])

    def _measure_offsets(self) -> dict[str, Array]:
        """Measure the mean error of each judged tensor that has a bias, by sample and channel."""
        experiment, setup, means = self._experiment, self._layers.setup, defaultdict(list)
        names = [
            name for name in setup.judge.tensors if name in setup.types and find_last_bias(self._layers, name)
        ]
        built = experiment.candidate.apply(self.state.plan) if names else None
        for sample in experiment.samples:
            expected, results = (experiment.expect(sample).tensors, built.run(sample)) if built else ({}, {})
            for name in (
                name for name in names if expected[name].size and expected[name].shape == results[name].shape
            ):
                errors = channel_rows(results[name] - expected[name], setup.topology.channel_axis(name))
                means[name].append(errors.mean(axis=1, dtype=float))
        return {name: np.array(rows) for name, rows in means.items() if len({row.size for row in rows}) == 1}

    def _change_everywhere(self) -> Iterator[State]:
        """Try each remedy on the whole model, and again once other steps have gained enough to unmask it."""
        start = None
        while start is None or (_gain_db(self.state, start) >= _STALE_DB and not self._is_good()):
            start = self.state
            yield from self._choose(self._propose_for_damage())
            for stage in sorted({remedy.stage for remedy in REMEDIES if remedy.stage is not None}):
                if (
                    stage not in self._staged
                    or _gain_db(self.state, self._staged[stage]) >= thresholds.CLEAR_DB
                ):
                    self._staged[stage], rivals = self.state, (m for m in REMEDIES if m.stage == stage)
                    yield from self._choose([self._propose(self.state.plan, m, m.least_db) for m in rivals])

    def _move(self, hints: RepairHints) -> Iterator[State]:
        """A move leaves the other layers' blame as it was, so one diagnosis serves for many."""
        if not self._may_move():
            return
        first, start, is_sparing = self.state, None, True
        yield from self._mend_culprits(hints, may_move=True)
        while self.state is not start and not self._is_good() and _gain_db(self.state, first) < _UNMASKING_DB:
            start = self.state
            if start is not first and start.change:
                hints = hints.without(start.change.tensors)
            for options in propose_batches(self._layers, start.plan, hints, self.budget, is_sparing):
                yield from self._choose(options)
                if self.state is not start:
                    break
            # After the leaders, each layer gains little. Only a target makes it worth stopping short of the budget.
            is_sparing = self._goal.target_snr_db is not None or self._goal.metric is not None

    def _mend_culprits(self, hints: RepairHints, may_move: bool) -> Iterator[State]:
        """One fault hides the gain on another. So each gets its remedy with the others in float, and then all apply.

        Unless layers `may_move`, those that a quantizer's settings spoil keep their types.
        """
        plan, chosen = self.state.plan, list[Change]()
        cures = [hints.cure & hints.add_readers(hints.add_readers(group.layers)) for group in hints.culprits]
        cures[:1] = [cure | hints.cure.difference(*cures) for cure in cures[:1]]
        for at, (group, cure) in enumerate(zip(hints.culprits, cures, strict=True)):
            others = to_float(self._layers, plan, set[str]().union(*cures[at + 1 :]) - cure)
            base = self._try(self.state, replace(done := join_changes(chosen), plan=done.plan | others))
            if base.trial.not_run:
                return
            mild = self._find_best(base, self._propose_remedies(base.plan, group, cure), others)
            is_mended = self._is_good() or (mild and mild.trial.score.is_surely_sound)
            if self._goal.moved_percent > 0 and (may_move or not _is_from_settings(group)) and not is_mended:
                moved = self._find_best(base, self._propose_cures(base.plan, group, cure), others)
                if moved and (not mild or _gain_db(mild, base) < _MILD_SHARE * _gain_db(moved, base)):
                    mild = moved
            if mild and mild.change:
                chosen.append(replace(mild.change, cause=group.cause.code))
                last = mild
        if len(hints.culprits) == 1 and chosen:
            yield replace(last, change=chosen[0])
        elif chosen:
            yield from self._choose([join_changes(chosen)])

    def _propose_remedies(self, plan: Plan, group: SuspectGroup, layers: Collection[str]) -> list[Change]:
        """Propose the remedies that keep these layers' types, first those that suit the cause."""
        cause = group.cause.code
        options = [
            self._propose(plan, m, m.least_db, None, cause)
            for m in REMEDIES
            if cause in m.causes and not m.is_local
        ]
        # Damage that matters at the outputs can be slight in the tensor, so a diagnosis asks for less.
        least_db = {m: 0 if cause in m.causes else WORTH_A_RUN_DB for m in REMEDIES if m.is_local}
        local = sorted(least_db, key=least_db.__getitem__)
        options += [
            self._propose(plan, m, least_db[m], layers, cause)
            for m in local
            if cause in m.causes or m.mends_damage
        ]
        if group.stands_out and not _is_from_settings(group):
            options.append(replace(restore_operators(self._layers, plan, group.layers), cause=cause))
        return options

    def _propose_cures(self, plan: Plan, group: SuspectGroup, cure: set[str]) -> list[Change]:
        """Propose moves, first with the chains in them fused, which leaves fewer layers to move."""
        layers = self._layers
        fused = join_changes(self._propose(plan, remedy, 0, cure) for remedy in (FUSE_CHAINS, FUSE_INTO_CONV))
        options = propose_moves(layers, plan, group.layers, cure)
        if not fused.plan:
            return options
        plan |= fused.plan
        rounded = {
            name
            for name in group.layers
            if any(scale[0].params(plan) for scale in layers.list_scales([name]))
        }
        fewer = propose_moves(layers, plan, rounded & cure, (rounded | {*layers.weighted}) & cure)
        return [fused, *(join_changes([fused, change]) for change in fewer if change.plan), *options]

    def _propose_for_damage(self) -> list[Change]:
        """Propose repairs of badly damaged tensors, also all at once: one severe fault hides the gain on another."""
        mending = [remedy for remedy in REMEDIES if remedy.mends_damage]
        repairs = [change for m in mending if (change := self._propose(self.state.plan, m, DAMAGE_DB)).plan]
        return [*repairs, join_changes(reversed(repairs))] if len(repairs) > 1 else repairs

    def _propose(
        self,
        plan: Plan,
        remedy: Remedy,
        least_db: float,
        scope: Collection[str] | None = None,
        cause: str | None = None,
    ) -> Change:
        if not self._goal.allows(remedy) or ((remedy.needs_float or remedy.caveat) and self._is_good()):
            return Change((remedy,), (), Plan())
        return replace(propose(self._layers, plan, remedy, scope, least_db), cause=cause)

    def _choose(self, options: Sequence[Change]) -> Iterable[State]:
        best = self._find_best(self.state, options)
        return [best] if best else []

    def _find_best(self, base: State, options: Sequence[Change], aside: Plan | None = None) -> State | None:
        """Run the options, of which the mildest comes first.

        For a culprit, `aside` holds the other culprits in float, which cost nothing. An option beyond the budget is
        then run too, but only noted.
        """
        best: State | None = None
        needed_db = 0.0
        counted = Plan(edit for edit in base.plan if not (aside and aside.get(InFloat, edit.tensor) is edit))
        set_aside = frozenset(base.plan.tensors(InFloat) - self.state.plan.tensors(InFloat))
        for change in (own for own in options if own.plan and all(map(self._goal.allows, own.remedies))):
            key, plan = (change.name, change.tensors, set_aside), counted | change.plan
            is_affordable = len(self.budget.find_moved(plan)) <= self.budget.movable
            has_failed = key in self._failed and base.trial.gain_db(self._failed[key]) < _STALE_DB
            is_needless = best and self._is_good(best) and change.needs_float
            if has_failed or is_needless or not (is_affordable or aside is not None):
                continue
            is_raced = best and not self._is_enough(best)
            tried = self._try(base, change, needed_db if is_raced else _LEAST_GAIN_DB)
            if not tried.trial.beats(base.trial, _LEAST_GAIN_DB) or tried.trial.is_worse_than(self._start):
                self._failed |= {} if is_raced else {key: base.trial}
                continue
            if is_affordable and not aside:
                self.gainers.append(tried)
            if (gain := _gain_db(tried, base) - self._find_price_db(tried, base)) <= 0:
                self._failed[key] = base.trial
            elif not is_affordable:
                self._note_beyond_budget(tried)
            elif self._is_preferred(tried, best, gain >= needed_db) and self._is_within_bounds(plan):
                best, needed_db = tried, gain + max(_PREFERENCE_DB, _PREFERENCE_SHARE * gain)
        return best

    def _find_price_db(self, tried: State, base: State) -> float:
        """Without a target, a step has to pay for what it costs."""
        if self._goal.target_snr_db is not None or not tried.change:
            return 0.0
        growth = max(self.budget.estimate_growth(tried.trial, base.trial), 1)
        return _DOUBLING_DB * math.log2(growth) + max(remedy.price_db for remedy in tried.change.remedies)

    def _is_preferred(self, tried: State, best: State | None, gains_more: bool) -> bool:
        """Of two models that are both enough, the later has to be clearly cheaper."""
        if not (best and self._is_enough(best)):
            return gains_more
        growth = self.budget.estimate_growth
        is_cheaper = growth(best.trial, tried.trial) > SAME_LATENCY * max(growth(tried.trial, best.trial), 1)
        return is_cheaper and self._is_enough(tried)

    def _is_within_bounds(self, plan: Plan) -> bool:
        size, latency = self._goal.max_size, self._goal.max_latency
        if size and self.meter.measure_size(plan) > size:
            return False
        most = latency and 1 + _SPENT_SHARE * (latency - 1)
        return not most or self.meter.measure_latency(plan, _BOUNDING_TURNS) <= most

    def _is_enough(self, state: State) -> bool:
        return state.trial.merit_db >= _AMPLE_DB or self._is_good(state) or self._goal.is_met(state.trial)

    def _note_beyond_budget(self, tried: State) -> None:
        known = self.beyond_budget
        if known is None or tried.trial.merit_db > known.trial.merit_db + thresholds.NOTABLE_LOSS_DB:
            self.beyond_budget = tried

    def _try(self, base: State, change: Change, least_db: float | None = None) -> State:
        """Run a change on top of `base`. With `least_db`, stop once that gain is out of reach."""
        if not change.plan:
            return base
        rival, task = None if least_db is None else base.trial, f"Trying {change.name or 'layers in float'}"
        trial = self._experiment.run(base.plan | change.plan, rival=rival, least_db=least_db or 0, task=task)
        if trial.not_run:
            self.not_run.setdefault(change.name or "move to float", trial.not_run)
        return State(trial, change)

    def _is_large(self) -> bool:
        weights = sum(math.prod(tensor.dims) for tensor in self._layers.float_model.stored.values())
        return weights + sum(self._layers.paired.sides.reference.sizes().values()) > _LARGE_VALUES

    def _looks_faulty(self) -> bool:
        return self._start.snr_db < thresholds.POOR_DB or bool(self._propose_for_damage())

    def _may_move(self) -> bool:
        return self._goal.moved_percent > 0 and not self._is_good()

    def _is_good(self, state: State | None = None) -> bool:
        """Without a target, a good model gives up nothing for more accuracy."""
        state = state or self.state
        if self._goal.evaluated == "loss" and _gain_db(state, State(self._start)) < thresholds.CLEAR_DB:
            return False
        return self._goal.target_snr_db is None and state.trial.score.is_surely_sound


def _gain_db(state: State, base: State) -> float:
    return state.trial.gain_db(base.trial)


def _is_from_settings(group: SuspectGroup) -> bool:
    return group.follows_from_settings or group.cause.code in ("mask", "dead", "kernel")
