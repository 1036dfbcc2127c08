"""Improve a model step by step, and keep only what a real run on the search samples confirms."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tracediff import thresholds
from tracediff.diff.experiments.groups import Group
from tracediff.errors import TracediffError
from tracediff.repair.analysis import Analysis, LayerParts
from tracediff.repair.diagnosis import Diagnosis, diagnose
from tracediff.repair.evaluate import Evaluation, evaluate
from tracediff.repair.moves import propose_batches, propose_moves, restore_operators, to_float
from tracediff.repair.plan import Change, Method, Plan, join_changes
from tracediff.repair.remedies import (
    CENTRE_OUTPUTS,
    FUSE_CHAINS,
    FUSE_INTO_CONV,
    REMEDIES,
    WORTH_A_RUN_DB,
    propose,
)
from tracediff.repair.weights import DAMAGE_DB, centre_outputs

_LEAST_GAIN_DB = 0.3
_SUSPECTS = 3
_MOST_ROUNDS = 10
_STALE_DB = 1.5  # after such a gain, other layers may lead, and what failed before may have been masked
_UNMASKING_DB = 10.0  # a move that gains this much mended a fault, which may have hidden another
_PREFERENCE_DB = 0.5  # how much better a later, more invasive option has to be, at least
_PREFERENCE_SHARE = 0.1  # of the gain
_MILD_SHARE = 0.5  # of a move's gain: a remedy that keeps the types is taken instead
_AMPLE_DB = 45.0  # no more invasive option is worth what it gains beyond this
_DOUBLING_DB = 3.0  # a move that doubles the weights has to halve the error
_TARGET_MARGIN_DB = 1.0  # at most; the search samples flatter the model that was chosen on them


@dataclass(frozen=True)
class Goal:
    target_snr_db: float | None
    movable: int  # layers
    allows_float: bool  # or else the model must run wherever it did
    is_hurried: bool  # a diagnosis would keep the user waiting, so all that needs none comes first


@dataclass(frozen=True, eq=False)
class State:
    """A model that was run, and the change that led to it."""

    plan: Plan
    result: Evaluation
    change: Change | None = None


class Search:
    def __init__(self, analysis: Analysis, goal: Goal) -> None:
        self._analysis, self._goal = analysis, goal
        self.state = State(Plan(), self._evaluate(Plan(), "Measuring"))
        self.beyond_budget: State | None = None  # the best model that --max-float forbade
        self._start = self.state.result
        self._failed: dict[tuple[object, ...], Evaluation] = {}  # with the model that each was tried on

    def run(self) -> Iterator[State]:
        """Yield each better model."""
        if self._has_met_target():
            return
        for state in self._list_steps():
            self.state = state
            yield state
            if self._has_met_target():
                return

    def _list_steps(self) -> Iterator[State]:
        """Each step builds on `self.state`. A diagnosis is slow, so all that needs none is done between two."""
        analysis = self._analysis
        if is_settled := self._goal.is_hurried or not self._looks_faulty():
            yield from self._change_everywhere()
        for _ in range(_MOST_ROUNDS):
            if (start := self.state).plan and self._is_good():
                break
            expects_moves, is_settled = is_settled and self._may_move(), True
            found = diagnose(analysis, start.plan, start.result.worst_samples, expects_moves)
            yield from self._mend_culprits(found, may_move=False)
            for group in found.suspects[:_SUSPECTS]:
                if group.is_faulty or group.cause.code != "rounding":
                    yield from self._choose(self._propose_remedies(self.state.plan, group, group.layers))
            yield from self._change_everywhere()
            is_current = expects_moves and self._goal.is_hurried  # enough, where another would take long
            if _gain_db(self.state, start) < (thresholds.CLEAR_DB if is_current else _STALE_DB):
                yield from self._move(found)
                if _gain_db(self.state, start) < _UNMASKING_DB:
                    yield from self._change_everywhere()
                    break
        if self._goal.target_snr_db is not None or self.state.result.snr_db < _AMPLE_DB:
            plan = centre_outputs(analysis, self.state.plan, self.state.result.mean_errors)
            tensors = tuple(analysis.label(node) for node, _ in plan.operands)
            yield from self._choose([Change((CENTRE_OUTPUTS,), tensors, plan)])

    def _change_everywhere(self) -> Iterator[State]:
        """Try each remedy on the whole model, and again while that makes others worth another try."""
        start = None
        while start is None or (_gain_db(self.state, start) >= _STALE_DB and not self._is_good()):
            start = self.state
            yield from self._choose(self._propose_for_damage())
            for stage in sorted({method.stage for method in REMEDIES if method.stage is not None}):
                rivals = (method for method in REMEDIES if method.stage == stage)
                yield from self._choose([self._propose(self.state.plan, m, m.least_db) for m in rivals])

    def _move(self, found: Diagnosis) -> Iterator[State]:
        """A move leaves the other layers' blame as it was, so one diagnosis serves for many."""
        if not self._may_move():
            return
        first, start = self.state, None
        yield from self._mend_culprits(found, may_move=True)
        while self.state is not start and not self._is_good() and _gain_db(self.state, first) < _UNMASKING_DB:
            start = self.state
            if start is not first and start.change:
                found = found.without(start.change.tensors)
            for options in propose_batches(self._analysis, start.plan, found, self._goal.movable):
                if self.state is start:
                    yield from self._choose(options)

    def _mend_culprits(self, found: Diagnosis, may_move: bool) -> Iterator[State]:
        """One fault hides the gain on another. So each gets its remedy with the others in float, and then all apply.

        Unless layers `may_move`, those that a quantizer's settings spoil keep their types.
        """
        plan, chosen = self.state.plan, list[Change]()
        cures = [found.cure & found.add_readers(found.add_readers(group.layers)) for group in found.culprits]
        cures[:1] = [cure | found.cure.difference(*cures) for cure in cures[:1]]
        for at, (group, cure) in enumerate(zip(found.culprits, cures, strict=True)):
            others = to_float(self._analysis, plan, set[str]().union(*cures[at + 1 :]) - cure)
            base = self._try(
                self.state, replace(done := join_changes(chosen), plan=done.plan | replace(others, moved={}))
            )
            if base is None:
                return
            mild = self._find_best(base, self._propose_remedies(base.plan, group, cure), may_exceed=True)
            is_mended = self._is_good() or (mild and mild.result.score.is_surely_sound)
            if self._goal.allows_float and (may_move or not _is_from_settings(group)) and not is_mended:
                moved = self._find_best(base, self._propose_cures(base.plan, group, cure), may_exceed=True)
                if moved and (not mild or _gain_db(mild, base) < _MILD_SHARE * _gain_db(moved, base)):
                    mild = moved
            if mild and mild.change:
                chosen.append(replace(mild.change, cause=group.cause.code))
                last = mild
        if len(found.culprits) == 1 and chosen:
            yield replace(last, change=chosen[0])
        elif chosen:
            yield from self._choose([join_changes(chosen)])

    def _propose_remedies(self, plan: Plan, group: Group, layers: Collection[str]) -> list[Change]:
        """Propose the remedies that keep these layers' types, first those that suit the cause."""
        cause, parts = group.cause.code, self._analysis.parts_of(layers)
        options = [
            self._propose(plan, m, m.least_db, None, cause)
            for m in REMEDIES
            if cause in m.causes and not m.is_local
        ]
        # Damage that matters at the outputs can be slight in the tensor, so a diagnosis asks for less.
        least_db = {m: 0 if cause in m.causes else WORTH_A_RUN_DB for m in REMEDIES if m.is_local}
        local = sorted(least_db, key=least_db.__getitem__)
        options += [
            self._propose(plan, m, least_db[m], parts, cause)
            for m in local
            if cause in m.causes or m.mends_damage
        ]
        if group.is_faulty and not _is_from_settings(group):
            options.append(replace(restore_operators(self._analysis, plan, group.layers), cause=cause))
        return options

    def _propose_cures(self, plan: Plan, group: Group, cure: set[str]) -> list[Change]:
        """Propose moves, first with the chains in them fused, which leaves fewer layers to move."""
        analysis, parts = self._analysis, self._analysis.parts_of(cure)
        fused = join_changes(
            self._propose(plan, method, 0, parts) for method in (FUSE_CHAINS, FUSE_INTO_CONV)
        )
        options = propose_moves(analysis, plan, group.layers, cure)
        if not fused.plan:
            return options
        plan |= fused.plan
        weighted = set(analysis.runs.quantization.weighted)
        rounded = {
            name for name in cure if any(plan.params_of(g[0]) for g in analysis.parts_of([name]).groups)
        }
        rest = {*(rounded & {*group.layers}), *(weighted & cure)}
        fewer = propose_moves(analysis, plan, rounded & {*group.layers}, rest)
        return [fused, *(join_changes([fused, change]) for change in fewer if change.plan), *options]

    def _propose_for_damage(self) -> list[Change]:
        """Propose repairs of badly damaged tensors, also all at once: one severe fault hides the gain on another."""
        mending = [method for method in REMEDIES if method.mends_damage]
        found = [change for m in mending if (change := self._propose(self.state.plan, m, DAMAGE_DB)).plan]
        return [*found, join_changes(reversed(found))] if found[1:] else found

    def _propose(
        self,
        plan: Plan,
        method: Method,
        least_db: float,
        parts: LayerParts | None = None,
        cause: str | None = None,
    ) -> Change:
        is_barred = method.needs_float and not self._goal.allows_float
        if is_barred or ((method.needs_float or method.caveat) and self._is_good()):
            return Change((method,), (), Plan())
        return propose(self._analysis, plan, method, parts or self._analysis.whole, least_db, cause)

    def _choose(self, options: Sequence[Change]) -> Iterable[State]:
        found = self._find_best(self.state, options)
        return [found] if found else []

    def _find_best(self, base: State, options: Sequence[Change], may_exceed: bool = False) -> State | None:
        """Run the options, of which the mildest comes first. One that `may_exceed` the budget is only noted."""
        best, needed_db = None, _LEAST_GAIN_DB
        for change in (change for change in options if change.plan):
            key = (change.name, change.tensors, base.plan.in_float - self.state.plan.in_float)
            if best and best.result.merit_db >= _AMPLE_DB:
                break
            if best and self._is_good(best) and any(method.needs_float for method in change.methods):
                continue
            if key in self._failed and base.result.gain_db(self._failed[key]) < _STALE_DB:
                continue
            is_affordable = len({*base.plan.moved, *change.plan.moved}) <= self._goal.movable
            found = self._try(base, change) if is_affordable or may_exceed else None
            gain = self._find_net_gain_db(found, base) if found else 0.0
            if not found or gain < _LEAST_GAIN_DB:
                self._failed[key] = base.result
            elif not is_affordable:
                self._note_beyond_budget(found)
            elif gain >= needed_db:
                best, needed_db = found, gain + max(_PREFERENCE_DB, _PREFERENCE_SHARE * gain)
        return best

    def _find_net_gain_db(self, found: State, base: State) -> float:
        """0 unless the gain is sure. Without a target, a step also pays for the speed and size that it costs."""
        if not found.result.beats(base.result, _LEAST_GAIN_DB) or found.result.is_worse_than(self._start):
            return 0.0
        if self._goal.target_snr_db is not None or not found.change:
            return _gain_db(found, base)
        growth = found.result.weight_bytes / base.result.weight_bytes if found.change.plan.moved else 1
        price = _DOUBLING_DB * math.log2(max(growth, 1)) + max(m.price_db for m in found.change.methods)
        return _gain_db(found, base) - price

    def _note_beyond_budget(self, found: State) -> None:
        known = self.beyond_budget
        if known is None or found.result.merit_db > known.result.merit_db + thresholds.NOTABLE_LOSS_DB:
            self.beyond_budget = found

    def _try(self, base: State, change: Change) -> State | None:
        if not change.plan:
            return base
        plan = base.plan | change.plan
        try:
            return State(plan, self._evaluate(plan, f"Trying {change.name or 'layers in float'}"), change)
        except TracediffError:
            return None  # the runtime has no kernel for it, as for some operators in 16 bits

    def _evaluate(self, plan: Plan, task: str) -> Evaluation:
        return evaluate(self._analysis, plan, self._analysis.runs.samples, self._analysis.runs.watched, task)

    def _has_met_target(self) -> bool:
        result, target = self.state.result, self._goal.target_snr_db
        if target is None:
            return result.snr_db >= thresholds.FLOAT_NOISE_DB
        low = result.snr_range_db[0] if result.snr_range_db else result.snr_db
        return max(low, result.snr_db - _TARGET_MARGIN_DB) >= target

    def _looks_faulty(self) -> bool:
        return self._start.snr_db < thresholds.POOR_DB or bool(self._propose_for_damage())

    def _may_move(self) -> bool:
        return self._goal.allows_float and not self._is_good()

    def _is_good(self, state: State | None = None) -> bool:
        """Without a target, a good model gives up nothing for more accuracy."""
        return self._goal.target_snr_db is None and (state or self.state).result.score.is_surely_sound


def _gain_db(state: State, base: State) -> float:
    return state.result.gain_db(base.result)


def _is_from_settings(group: Group) -> bool:
    return group.follows_from_settings or group.cause.code in ("mask", "dead", "kernel")
