"""Measure the models of a finished search for its result. Only here are the held-out samples run."""

import math
from collections.abc import Sequence
from functools import cache, partial

from tracediff.base import progress
from tracediff.base.errors import pluralize
from tracediff.experiments.candidates import OnnxCandidate, open_experiment
from tracediff.experiments.experiment import SLIP_DB, Trial
from tracediff.experiments.onnx_layers import OnnxLayers
from tracediff.experiments.plan import Plan, Range
from tracediff.graph.expose import save_model
from tracediff.judging.user_metric import MetricResult
from tracediff.repair.cost import SAME_LATENCY, Meter, count_file_bytes
from tracediff.repair.result import Alternative, Figures, MetricFigure
from tracediff.repair.samples import find_agreement_range, find_snr_range
from tracediff.repair.search import Search, State

_MOST_ALTERNATIVES = 5
_SAME_SIZE = 1.02


class HeldOut:
    def __init__(self, layers: OnnxLayers, search: Search, samples: Sequence[int]) -> None:
        self._layers, self._search, self.samples = layers, search, samples
        self._experiment = open_experiment(layers.paired, OnnxCandidate(layers, is_whole=True), samples)
        self.assess_task = cache(self._assess_task)
        if samples:
            progress.tell(f"Measuring on {pluralize(len(samples), 'held-out sample')}.")

    def run(self, state: State) -> Trial:
        return self._experiment.measure(state.plan) if self.samples else state.trial

    def drop_fitted(self, states: list[State]) -> list[State]:
        """Drop the last steps if the model before them is clearly better: they only fit the search's samples."""
        last = len(states) - 1
        for at in range(last - 1, 0, -1):
            last = at if self.run(states[at]).beats(self.run(states[last]), SLIP_DB) else last
        return states[: last + 1]

    def is_worse(self, state: State, start: State) -> bool:
        """A command's figure has no range, so any loss of it counts that leaves the model short of its target."""
        after, before = self.run(state), self.run(start)
        if after.gain_db(before) < 0 or after.is_worse_than(before):
            return True
        old, new = map(self.assess_task, (start, state))
        return bool(
            old and new and new.samples is None and new.status == "loss" and (new.drop or 0) > (old.drop or 0)
        )

    def measure(self, state: State, latency_ms: float) -> Figures:
        trial, budget = self._choose_trial(state), self._search.budget
        score, layers = trial.score, self._layers
        return Figures(
            snr_db=trial.snr_db,
            unjudged=score.only_lengths,
            snr_range_db=find_snr_range(trial),
            is_on_all=len(trial.records) > len(self.samples) > 0,
            agreement=score.agreement if score.agreement_value is not None else None,
            agreement_range=find_agreement_range(trial),
            metrics=[MetricFigure(metric.tensor, metric.label, snr) for metric, snr in score.snrs.items()],
            search_snr_db=state.trial.snr_db,
            layer_count_outside_int8=len(budget.outside_int8.union(budget.find_moved(state.plan))),
            fused_quantizer_count=sum(edit.params is None for edit in state.plan.select(Range)),
            file_bytes=count_file_bytes(self._search.meter.finish(state.plan)),
            latency_ms=latency_ms,
            task=self.assess_task(state),
            stream_snr_db=self._pool(state).snr_db if layers.paired.sides.stream else None,
        )

    def _choose_trial(self, state: State) -> Trial:
        """Where the held-out samples are the kinder ones, all samples count."""
        return (
            self._pool(state)
            if self._pool(state).snr_db < self.run(state).snr_db - SLIP_DB
            else self.run(state)
        )

    def _pool(self, state: State) -> Trial:
        return Trial(state.plan, {**state.trial.records, **self.run(state).records})

    def _assess_task(self, state: State) -> MetricResult | None:
        metric = self._layers.setup.judge.user_metric
        if not (metric and metric.evaluated):
            return self._choose_trial(state).score.task_result
        return (
            metric.evaluate(partial(save_model, self._search.meter.finish(state.plan)))
            if state.plan
            else metric.evaluated
        )


def list_alternatives(states: Sequence[State], meter: Meter) -> list[Alternative]:
    """Measure a few models, and list those that no other beats on loss, latency and size; the most exact first."""
    bests = dict[Plan, State]()
    for state in sorted(states, key=lambda state: -state.trial.snr_db):
        bests.setdefault(meter.find_shape(state.plan), state)
    kept: list[Alternative] = []
    for state in list(bests.values())[:: math.ceil(len(bests) / _MOST_ALTERNATIVES)]:
        latency, size = meter.measure_latency(state.plan), meter.measure_size(state.plan)
        is_cheaper = all(latency * SAME_LATENCY < own.latency or size * _SAME_SIZE < own.size for own in kept)
        if state.plan and is_cheaper:
            kept.append(
                Alternative(_describe(state), state.trial.snr_db, latency, size, state.plan.to_list())
            )
    return kept


def _describe(state: State) -> str:
    assert state.change
    return f"{'... + ' if len(state.plan) > len(state.change.plan) else ''}{state.change.name}"
