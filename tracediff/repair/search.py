"""Find one step at a time: rank the layers, try remedies on the leaders, and keep what a real run confirms."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tracediff.diff.result import Layer, Report
from tracediff.errors import TracediffError
from tracediff.graph.model import Model
from tracediff.graph.topology import Node
from tracediff.numerics.metrics import noise
from tracediff.repair.analysis import Group, LayerParts, QdqAnalysis
from tracediff.repair.evaluate import Evaluator, Score
from tracediff.repair.mixed_precision import measure_rounding_noise, propose_moves
from tracediff.repair.plan import Change, Plan, Remedy, apply_plan, join_plans
from tracediff.repair.remedies import CENTRE_OUTPUTS, DAMAGE_DB, REMEDIES, WORTH_A_RUN_DB, centre_outputs
from tracediff.support.progress import track

_LEAST_GAIN_DB = 0.3
_SUSPECTS = 3
_BREAKTHROUGH_DB = 3.0  # after such a gain, what failed before may have been masked
_PREFERENCE_DB = 0.5  # how much better a later, more invasive option has to be, at least
_PREFERENCE_SHARE = 0.1  # of the gain
_FEW_VALUES = 100


@dataclass(frozen=True)
class State:
    """A model that was run, and the change that led to it."""

    plan: Plan
    score: Score
    change: Change | None = None


class Search:
    def __init__(
        self, analysis: QdqAnalysis, evaluator: Evaluator, diagnose: Callable[[Model, Score], Report]
    ) -> None:
        self._analysis, self._evaluator, self._diagnose = analysis, evaluator, diagnose
        self._whole = LayerParts(list(analysis.counterparts), analysis.groups)
        self._failed: set[tuple[str, tuple[str, ...]]] = set()
        self.state = State(Plan(), evaluator.score(analysis.model))
        self._start = self.state.score
        self._centred: tuple[str, ...] = ()  # layers whose bias now cancels the offset of the results
        self._rounding_noise: dict[str, float] | None = None

    def step(self, movable: int) -> State | None:
        """Find the next better model, or None if nothing helps. Up to `movable` layers in all may leave int8."""
        report = self._diagnose(apply_plan(self._analysis, self.state.plan), self.state.score)
        for options in self._list_options(report, movable):
            if found := self._choose_best([change for change in options if change.plan]):
                if found.score.merit_db > self.state.score.merit_db + _BREAKTHROUGH_DB:
                    self._failed.clear()
                    self._rounding_noise = None
                if found.change and CENTRE_OUTPUTS in found.change.remedies:
                    self._centred = found.change.tensors
                self.state = found
                return found
        return None

    def _list_options(self, report: Report, movable: int) -> Iterator[list[Change]]:
        """Yield sets of rival changes, the least invasive first. The first set with a winner ends the step."""
        ends = {row.tensor for row in report.rows}
        suspects = [r for r in report.rows if r.impact_snr_db is not None and r.tensor not in self._centred]
        for remedy in (remedy for remedy in REMEDIES if not remedy.is_local):
            if causes := [row.cause for row in suspects[:_SUSPECTS] if row.cause in remedy.causes]:
                yield [self._propose(remedy, self._whole, remedy.least_db, causes[0])]
        repairs = self._propose_for_damage()
        for row in suspects[:_SUSPECTS]:
            parts = self._analysis.parts_of(row.tensor, ends)
            # Damage that matters at the outputs can be slight in the tensor, so a diagnosis asks for less.
            least_db = {r: 0 if row.cause in r.causes else WORTH_A_RUN_DB for r in REMEDIES if r.is_local}
            local = sorted(least_db, key=least_db.__getitem__)
            yield [*(self._propose(remedy, parts, least_db[remedy], row.cause) for remedy in local), *repairs]
        yield repairs
        for stage in sorted({remedy.stage for remedy in REMEDIES if remedy.stage is not None}):
            yield [self._propose(r, self._whole, r.least_db) for r in REMEDIES if r.stage == stage]
        yield [centre_outputs(self._analysis, self.state.plan, self.state.score.mean_errors)]
        if movable:
            impacts = self._estimate_impacts(suspects)
            layers = {name: self._analysis.parts_of(name, ends) for name in impacts}
            yield from propose_moves(self._analysis, self.state.plan, layers, impacts, movable)

    def _choose_best(self, options: Sequence[Change]) -> State | None:
        best, needed_db, now = None, _LEAST_GAIN_DB, self.state.score
        for change in track(options, "Trying remedies"):
            key = (change.name, change.tensors)
            found = None if key in self._failed else self._try(change)
            is_better = found and found.score.beats(now, _LEAST_GAIN_DB)
            if not (found and is_better) or found.score.is_worse_than(self._start):
                self._failed.add(key)
            elif (gain := found.score.merit_db - now.merit_db) >= needed_db:
                best, needed_db = found, gain + max(_PREFERENCE_DB, _PREFERENCE_SHARE * gain)
        return best

    def _try(self, change: Change) -> State | None:
        plan = self.state.plan | change.plan
        try:
            score = self._evaluator.score(apply_plan(self._analysis, plan))
            # A change moves the results' offset, and must not be blamed for a correction that is now stale.
            if self._centred and (again := centre_outputs(self._analysis, plan, score.mean_errors).plan):
                plan |= again
                score = self._evaluator.score(apply_plan(self._analysis, plan))
        except TracediffError:
            return None  # the runtime has no kernel for it, as for some operators in 16 bits
        return State(plan, score, change)

    def _propose(
        self, remedy: Remedy, parts: LayerParts, least_db: float, cause: str | None = None
    ) -> Change:
        targets: Iterable[Node | Group] = parts.groups if remedy.is_for_ranges else parts.nodes
        plans = {part: remedy.propose(self._analysis, self.state.plan, part, least_db) for part in targets}
        tensors = tuple(self._analysis.label(part) for part, plan in plans.items() if plan)
        return Change((remedy,), tensors, join_plans(plans.values()), cause)

    def _propose_for_damage(self) -> list[Change]:
        """Propose repairs of badly damaged tensors, also all at once: one severe fault hides the gain on another."""
        mending = [remedy for remedy in reversed(REMEDIES) if remedy.mends_damage]
        found = [change for r in mending if (change := self._propose(r, self._whole, DAMAGE_DB)).plan]
        if len(found) < 2:
            return found
        tensors = tuple(dict.fromkeys(name for change in found for name in change.tensors))
        plan = join_plans(change.plan for change in found)
        return [*found, Change(tuple(change.remedies[0] for change in found), tensors, plan)]

    def _estimate_impacts(self, suspects: list[Layer]) -> dict[str, float]:
        """Estimate the noise that each layer adds to the outputs."""
        impacts = {row.tensor: noise(row.impact_snr_db or 0) for row in suspects}
        if self._evaluator.fewest_values >= _FEW_VALUES:
            return impacts
        if self._rounding_noise is None:
            plan, metrics, samples = self.state.plan, self._evaluator.metrics, self.state.score.worst_samples
            self._rounding_noise = measure_rounding_noise(self._analysis, plan, metrics, samples)
        faults = {row.tensor: impacts[row.tensor] for row in suspects if row.cause not in (None, "rounding")}
        return faults | {name: max(own, faults.get(name, 0)) for name, own in self._rounding_noise.items()}
