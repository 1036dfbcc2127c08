"""Try changes for a diagnosis: by a run where the candidate can be run, or else by a prediction."""

import textwrap
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tracediff.backends.float_model import FloatModel
from tracediff.backends.live import LiveTrace
from tracediff.backends.toolchain.trace import BuiltTrace
from tracediff.base import thresholds
from tracediff.base.errors import TracediffError, pluralize, warn
from tracediff.diagnosis.blame.shares import find_own_part
from tracediff.experiments.building import finish_model
from tracediff.experiments.built import BuiltCandidate
from tracediff.experiments.candidates import open_candidate, open_experiment
from tracediff.experiments.experiment import Experiment, Record, Trial
from tracediff.experiments.injection import Injection, PredictedCandidate
from tracediff.experiments.onnx_layers import OnnxLayers
from tracediff.experiments.plan import Plan
from tracediff.experiments.settings import QuantizerSettings, settings_from_plan
from tracediff.graph.expose import save_model
from tracediff.judging.score import Score, pool
from tracediff.measure.paired_traces import PairedTraces
from tracediff.measure.stats import ComparisonStats


@dataclass(frozen=True)
class Outcome:
    """A trial as the user is told of it."""

    action: str
    tensors: list[str]  # the layers that it changes
    settings: QuantizerSettings
    trial: Trial
    observed: Trial  # the candidate as it is, on the same samples
    is_verified: bool  # by a real run
    not_run: str | None = None  # why there was none, though the candidate's model is at hand
    evaluated: tuple[float | None, float | None] | None = None  # by the user's command, before and after

    @property
    def before(self) -> Score:
        return self.observed.score

    @property
    def after(self) -> Score:
        """A change can make two lengths agree, and so add a figure that the first run has nothing to set against."""
        score = self.trial.score if self.trial.records else self.before
        shared = {metric: sums for metric, sums in score.energies.items() if metric in self.before.energies}
        return replace(score, energies=shared or score.energies)

    @property
    def gain_db(self) -> float:
        """The gain, counted from 0 dB at the lowest, since one ruined output is no better than another."""
        return self.after.snr_db - max(self.before.snr_db, 0.0)

    @property
    def tasks(self) -> tuple[float | None, float | None]:
        """The user's metric, before and after."""
        before, after = self.before.task, self.after.task
        return self.evaluated or ((before.value, after.value) if before and after else (None, None))

    @property
    def task_gain(self) -> float:
        before, after = self.before.task, self.after.task
        return before.drop - after.drop if before and after and before.count and after.count else 0.0

    @property
    def helps(self) -> bool:
        is_cure = self.before.fails_task and not self.after.fails_task and self.task_gain > 0
        return (self.gain_db >= thresholds.LEAST_GAIN_DB or is_cure) and self.trial.beats(self.observed, 0)

    def against(self, other: "Outcome") -> "Outcome":
        """Set this trial against another in place of the candidate as it is, on the samples that both ran."""
        return replace(
            self, trial=self.trial.on(other.trial.records), observed=other.trial.on(self.trial.records)
        )


class Trials:
    def __init__(
        self,
        paired: PairedTraces,
        model: FloatModel,
        stats: ComparisonStats,
        injection: Injection,
        samples: Sequence[int],
    ) -> None:
        self.is_built = isinstance(paired.sides.candidate, BuiltTrace)
        samples = sorted(stats.by_sample) if self.is_built else samples  # a build runs them all anyway
        self._paired, self.setup, self.stats, self._samples = paired, paired.setup, stats, samples
        self._observed = Trial(Plan(), {sample: Record(score) for sample, score in stats.by_sample.items()})
        parts = {name: find_own_part(self.setup, stats, name) for name in injection.layers}
        self._prediction = Experiment(
            PredictedCandidate(injection, parts), injection.expect, self.setup.judge, injection.samples
        )
        self.layers, self.candidate = open_candidate(paired, model, samples)
        self.experiment, self._obstacle = self._open(), None
        self._before = self._observed  # what runs are held against
        if self.experiment and paired.sides.stream:
            self._before = self.experiment.run(Plan())
        if self.experiment and not isinstance(paired.sides.candidate, LiveTrace) and not self._reproduces():
            self.experiment = None
            self._obstacle = "It was run elsewhere, and this CPU computes it differently."

    @property
    def can_run(self) -> bool:
        return self.experiment is not None

    def try_in_float(
        self, layers: Collection[str], rival: Outcome | None = None, least_db: float = 0
    ) -> Outcome:
        """Run with these layers in float, or predict that. Stop once `least_db` over a `rival` is out of reach."""
        plan = Plan.in_float(layers)
        outcome = self.try_plan(plan, "", rival if rival and rival.is_verified else None, least_db)
        # A toolchain often belies a prediction, so none is set beside the lists that it really built.
        has_built = (
            isinstance(self.candidate, BuiltCandidate) and self.candidate.trace.takes_lists is not None
        )
        if not (outcome.is_verified or has_built):
            predicted = self._describe(self._prediction.run(plan), "", is_verified=False)
            outcome = replace(predicted, not_run=outcome.not_run or predicted.not_run)
        nodes = outcome.settings.float_nodes
        what = pluralize(len(nodes), "node") if nodes else f"the input {min(layers, default='')}"
        what = f"the node {nodes[0].name or nodes[0].outputs[0]}" if len(nodes) == 1 else what
        return replace(outcome, action=f"Keep {what} in float")

    def try_plan(self, plan: Plan, action: str, rival: Outcome | None = None, least_db: float = 0) -> Outcome:
        if self.experiment is None:
            return self._describe(Trial(plan, not_run=self._obstacle), action, is_verified=False)
        trial = self.experiment.run(plan, rival=rival.trial if rival else None, least_db=least_db)
        if trial.records and trial.snr_db >= thresholds.FLOAT_NOISE_DB and self._paired.expected:
            self._paired.expected.clear()  # all that is left is that the reference was traced, and this run is not
            self.forget()
            return self.try_plan(plan, action, rival, least_db)
        return self._describe(trial, action, is_verified=not trial.not_run)

    def forget(self) -> None:
        """Run every plan anew from here on."""
        self.experiment = self._open()

    def evaluate(self, outcome: Outcome) -> Outcome:
        """Have the user's command score the changed model, where there are both."""
        metric = self.setup.judge.user_metric
        if not (metric and metric.command and metric.evaluated and outcome.is_verified):
            return outcome
        if not isinstance(self.layers, OnnxLayers):
            return outcome
        try:
            result = metric.evaluate(partial(save_model, finish_model(self.layers, outcome.trial.plan)))
        except TracediffError as error:  # the diagnosis is worth having without it
            warn("not-run", f"{outcome.action}: this could not be evaluated. {error}")
            return outcome
        return replace(outcome, evaluated=(metric.evaluated.candidate, result.candidate))

    @property
    def unchanged(self) -> Outcome:
        """The candidate as it is, as a rival for other trials."""
        return self._describe(self._before.on(self._samples), "", is_verified=True)

    def _count_steps(self) -> int:
        assert self.stats.stream
        return self.stats.stream.stream.spans[max(self._samples)].stop

    def _open(self) -> Experiment | None:
        return open_experiment(self._paired, self.candidate, self._samples) if self.candidate else None

    def _describe(self, trial: Trial, action: str, is_verified: bool) -> Outcome:
        return Outcome(
            action,
            self.layers.list_changed(trial.plan),
            settings_from_plan(self.layers, trial.plan),
            trial,
            (self._before if is_verified else self._observed).on(trial.records or self._samples),
            is_verified,
            trial.not_run and textwrap.shorten(trial.not_run, 200, placeholder=" ..."),
        )

    def _reproduces(self) -> bool:
        """Whether onnxruntime, here, gives the loss of a trace that was made elsewhere."""
        if (split := self.stats.split) and not split.added.is_sound:
            return False  # a larger fault of the model's may hide the device's, until it is mended
        again = self.try_plan(Plan(), "")
        if self.stats.stream:
            seen = (own for span, own in self.stats.stream.scores.items() if span.start < self._count_steps())
            return (
                again.is_verified and abs(again.after.snr_db - pool(seen).snr_db) < thresholds.LEAST_GAIN_DB
            )
        return again.is_verified and abs(again.after.snr_db - again.before.snr_db) < thresholds.LEAST_GAIN_DB
