"""Examine a candidate: each layer's share of the error, the causes of the leading layers, and their groups."""

import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tracediff import thresholds
from tracediff.diff.causes.catalogue import Diagnosis
from tracediff.diff.experiments.candidate_runs import CandidateRuns
from tracediff.diff.experiments.diagnoses import Diagnoses
from tracediff.diff.experiments.groups import Group, find_groups
from tracediff.diff.experiments.injection import Injection
from tracediff.diff.experiments.shares import Impacts, inherited_snr_db, measure_impacts
from tracediff.diff.experiments.trials import Trial, Trials
from tracediff.diff.measure import ComparisonStats, measure_samples
from tracediff.diff.paired_traces import PairedTraces
from tracediff.diff.prepare import prepare
from tracediff.errors import TracediffError, collect_warnings
from tracediff.graph.model import Model
from tracediff.runners.float_model import FloatModel


class Examination:
    def __init__(
        self,
        paired: PairedTraces,
        model: FloatModel,
        stats: ComparisonStats,
        least_share: float = thresholds.NEGLIGIBLE_SHARE,
    ) -> None:
        self._paired, self._model, self._stats = paired, model, stats
        self._work = _estimate_work(model.model, stats)
        self.samples = choose_samples(
            stats, thresholds.INJECTED_WORK // self._work, thresholds.MOST_INJECTED_SAMPLES
        )
        self._injection = Injection(paired, model, stats, self.samples)
        runs = int(
            np.clip(thresholds.SPLITTING_WORK // (self._work * len(self.samples)), *thresholds.SPLITTING_RUNS)
        )
        has_errors = self._injection.layers and stats.score.snrs
        self.impacts = (
            measure_impacts(self._injection, paired.setup, stats, runs, least_share)
            if has_errors
            else Impacts()
        )
        self.diagnoses = Diagnoses(paired, model, stats, self.samples[: thresholds.EXAMINED_SAMPLES])
        self.groups = find_groups(paired.setup, stats, self.impacts, self.diagnoses)
        self._first_culprits: set[str] = set()
        self._later: list[
            tuple[set[str], Impacts, dict[str, Diagnosis], dict[str, Diagnosis]]
        ] = []  # what `look_again` found

    def close(self) -> None:
        self._injection.close()

    def prepare_trials(self) -> Trials:
        runs, candidate = None, self._paired.sides.candidate_model
        samples = choose_samples(
            self._stats, thresholds.TRIED_WORK // self._work, thresholds.MOST_TRIED_SAMPLES
        )
        with suppress(TracediffError):
            runs = CandidateRuns(self._paired, self._model, candidate, samples) if candidate else None
        return Trials(self._paired, self._stats, self._injection, runs)

    def look_again(self, trials: Trials, trial: Trial) -> list[Group]:
        """Compare once more with the trial's layers in float, since wild values hide the faults that follow them."""
        setup, stats = self._paired.setup, self._stats
        is_hidden = any(
            s.inherits_nan or inherited_snr_db(setup, stats, n) < thresholds.WILD_INPUT_DB
            for n, s in stats.layers.items()
        )
        if not (is_hidden and trials.runs and trial.is_verified):
            return []
        self._paired.release()
        try:
            with collect_warnings():  # they would speak of a model that the user never gave
                paired = prepare(trials.runs.trace_in_float(trial.tensors), setup.judge.choices)
                found = Examination(
                    paired, self._model, measure_samples(paired, self.samples), thresholds.NOTABLE_SHARE / 2
                )
        except TracediffError:
            return []
        found.close()
        paired.release()

        groups = [group for group in found.groups if stats.layers.keys() >= set(group.layers)]
        self._first_culprits = self._first_culprits or set(trial.tensors)
        self._later.append(
            (
                {name for group in groups for name in group.layers},
                found.impacts,
                found.diagnoses.found,
                found.diagnoses.as_coarse,
            )
        )
        return groups

    def admit(self, culprits: Collection[str]) -> None:
        """For culprits that only a second look showed, take the figures and causes of that look."""
        snrs, blames, first = dict(self.impacts.snrs), dict(self.impacts.blames), self.diagnoses
        for names, impacts, causes, as_coarse in self._later:
            for name in (name for name in culprits if name in names and name not in self._first_culprits):
                blames[name], first.found[name] = impacts.blames[name], as_coarse.get(name, causes[name])
                snrs |= {name: impacts.snrs[name]} if name in impacts.snrs else {}
                first.as_coarse.pop(name, None)
        self.impacts = replace(self.impacts, snrs=snrs, blames=blames)


def _estimate_work(model: Model, stats: ComparisonStats) -> int:
    """The cost of one run, in values. Experiments are rationed by it and not by time, so that results repeat."""
    weights = sum(math.prod(tensor.dims) for tensor in model.stored.values())
    return max(1, sum(math.prod(layer.shape) for layer in stats.layers.values()) + weights // 4)


def choose_samples(stats: ComparisonStats, count: int = 1, most: int = 1) -> list[int]:
    """Choose the worst sample, then others spread evenly from worst to best."""
    ordered = sorted(stats.by_sample, key=lambda sample: stats.by_sample[sample].snr_db) or [0]
    indices = np.linspace(0, len(ordered), int(np.clip(count, 1, most)), endpoint=False).astype(int)
    return [ordered[index] for index in dict.fromkeys(indices)]
