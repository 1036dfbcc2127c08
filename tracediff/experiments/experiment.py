"""Run a candidate with a Plan, score it sample by sample, and say whether one trial beats another."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array, Tensors, is_numeric
from tracediff.base.errors import TracediffError
from tracediff.base.metrics import Z, energies, noise, snr_db
from tracediff.base.progress import track
from tracediff.experiments.plan import Plan
from tracediff.judging.judge import Judge
from tracediff.judging.padding import Padding
from tracediff.judging.score import Score, pool

SLIP_DB = 0.5  # what a metric may lose by chance

_AMPLE_DB = 40.0  # above this, one metric may give way to a worse one
_SURE_GAIN_DB = 3.0  # a smaller gain must exceed its standard error
_LUCK_DB = 12.0  # the spread of a gain that is measured on one value, if half of the values are independent
_LEAST_SAMPLES = 3  # to stop a trial on


class Built(NamedTuple):
    """A changed candidate. Its runs give the tensors that are judged, under the float model's names."""

    run: Callable[[int], Tensors]  # on a sample
    file_bytes: int | None = None
    run_feed: Callable[[Tensors], Tensors] | None = None  # on any feed of the reference's, where that can be


class Candidate(Protocol):
    """Whatever can be run with a change: a graph, TFLite's layers, or a dump's errors."""

    is_prediction: bool

    def apply(self, plan: Plan) -> Built:
        """Raise TracediffError, with the reason, for a plan that cannot be run. So may the run itself."""


class Expected(NamedTuple):
    """The reference's side of one sample."""

    tensors: Tensors
    padding: Padding
    label: str


@dataclass(frozen=True, eq=False)
class Record:
    """What one sample gave."""

    score: Score
    # Each watched tensor's signal and error.
    features: Array = field(default_factory=lambda: np.zeros((0, 2)))
    value_count: int = 0  # in the judged tensors

    @cached_property
    def alone(self) -> "Trial":
        """A trial of this sample only. It is kept, since its figures are asked for after every later sample."""
        return Trial(Plan(), {0: self})


@dataclass(frozen=True, eq=False)
class Trial:
    """A plan with its results, or with the reason that it has none."""

    plan: Plan
    records: Mapping[int, Record] = field(default_factory=dict)
    file_bytes: int | None = None
    is_stopped: bool = False  # before the last sample, since it could not win
    not_run: str | None = None

    @cached_property
    def score(self) -> Score:
        return pool(record.score for record in self.records.values())

    @property
    def snr_db(self) -> float:
        return self.score.snr_db

    @cached_property
    def merit_db(self) -> float:
        """The SNR of all metrics' noise together, so that progress on one is not hidden by another as bad.

        Each counts from 0 dB at the lowest, since one ruined output is no better than another.
        """
        noises = (min(1.0, noise(snr)) for snr in self.score.snrs.values())
        return snr_db(1, sum(noises) + (self.score.task.noise if self.score.task else 0))

    @property
    def feature_db(self) -> float | None:
        """The SNR of the watched tensors, if there are any."""
        return snr_db(1, min(1.0, float(self._feature_noises.sum()))) if self._feature_noises.any() else None

    @property
    def value_count(self) -> int:
        return sum(record.value_count for record in self.records.values())

    @property
    def is_rough(self) -> bool:
        """Whether so few values were judged that another rounding could give quite another figure."""
        return 0 < self.value_count < thresholds.LEAST_TRIED_VALUES

    @property
    def worst_samples(self) -> list[int]:
        """All samples, the worst first."""
        return [list(self.records)[at] for at in np.argsort(-self._noises, kind="stable")]

    def on(self, samples: Iterable[int]) -> "Trial":
        """Keep those of these samples that were run, in this order."""
        return replace(
            self, records={sample: self.records[sample] for sample in samples if sample in self.records}
        )

    def gain_db(self, other: "Trial") -> float:
        """The gain in merit. Where outputs are few, the features decide, as far as chance explains the difference."""
        gain, chance = self.merit_db - other.merit_db, self._find_chance_db(other)
        return float(np.clip((self.feature_db or 0) - (other.feature_db or 0), gain - chance, gain + chance))

    def is_worse_than(self, other: "Trial") -> bool:
        """Whether any one metric lost more than chance explains."""
        if self._loses_task(other):
            return True
        old, new = other.score.snrs, self.score.snrs
        slip = SLIP_DB + self._find_chance_db(other)
        return any(max(new[m], 0) < min(old[m] - slip, _AMPLE_DB) for m in old.keys() & new.keys())

    def beats(self, other: "Trial", least_db: float) -> bool:
        """Whether it gains `least_db`. Any change rounds every later value anew, so a small gain must be steady."""
        if self.not_run or self.is_stopped:
            return False
        other = other.on(self.records)
        if (gain := self.gain_db(other)) < least_db or self._loses_task(other):
            return False
        if gain >= _SURE_GAIN_DB or len(self.records) < 2:
            return True
        by_features = self._find_chance_db(other) > 0
        saved = other._feature_noises - self._feature_noises if by_features else other._noises - self._noises
        return bool(saved.mean() > saved.std(ddof=1) / np.sqrt(saved.size))

    def could_gain(self, other: "Trial", least_db: float) -> bool:
        """Whether it may yet gain `least_db`, once it has run on all of the other's samples."""
        count, same = len(self.records), other.on(self.records)
        if count < _LEAST_SAMPLES:
            return True
        gains = [record.alone.gain_db(other.records[sample].alone) for sample, record in self.records.items()]
        doubt = 2 * statistics.stdev(gains) * math.sqrt(1 / count - 1 / len(other.records))
        return max(self.gain_db(same), self.snr_db - max(same.snr_db, 0)) + doubt >= least_db

    def _loses_task(self, other: "Trial") -> bool:
        """Whether the user's metric is worse, sample by sample, than chance explains."""
        pairs = (
            (record.score.task, other.records[n].score.task)
            for n, record in self.on(other.records).records.items()
        )
        losses = [
            ours.drop - theirs.drop
            for ours, theirs in pairs
            if ours and theirs and ours.count and theirs.count
        ]
        return len(losses) > 1 and statistics.mean(losses) > Z * statistics.stdev(losses) / math.sqrt(
            len(losses)
        )

    def _find_chance_db(self, other: "Trial") -> float:
        """Find how far luck moves the outputs' SNR when all before them is rounded anew. 0 without changed features."""
        if None in (self.feature_db, other.feature_db) or self.feature_db == other.feature_db:
            return 0.0
        return Z * _LUCK_DB / math.sqrt(self.value_count)

    @cached_property
    def _noises(self) -> Array:
        """Each sample's part in the noise."""
        totals = self.score.energies
        parts = (
            [sums[1] / totals[m][0] for m, sums in r.score.energies.items()] for r in self.records.values()
        )
        return np.array([np.nan_to_num(own, nan=1, posinf=1).sum() for own in parts])

    @cached_property
    def _feature_noises(self) -> Array:
        signals, errors = np.array([record.features for record in self.records.values()]).T
        return np.nan_to_num(errors / signals.sum(axis=1, keepdims=True), nan=1, posinf=1).sum(axis=0)


class Experiment:
    """A candidate, the reference's results and a judge. It reads no trace, and runs no plan twice on a sample."""

    def __init__(
        self,
        candidate: Candidate,
        expect: Callable[[int], Expected],
        judge: Judge,
        samples: Sequence[int],
        watched: Sequence[str] = (),
    ) -> None:
        """The `watched` tensors steady the figures of a model with few outputs."""
        self.candidate, self.expect, self.samples = candidate, expect, samples
        self._judge, self._watched, self._trials = judge, watched, dict[Plan, Trial]()

    def measure(self, plan: Plan) -> Trial:
        """Run a plan that has to run."""
        if reason := (trial := self.run(plan, task="Measuring")).not_run:
            raise TracediffError(reason)
        return trial

    def run(
        self,
        plan: Plan,
        rival: Trial | None = None,
        least_db: float = 0,
        task: str = "Trying changes",
    ) -> Trial:
        """With a `rival`, take its worst samples first, and stop once they show that `least_db` cannot be gained."""
        samples, least = self._order(rival) if rival else (self.samples, 0)
        known = self._trials.get(plan, Trial(plan))
        if known.not_run:
            return known
        records, run, size = dict[int, Record](), None, known.file_bytes
        try:
            for sample in track(samples, task):
                if (
                    rival
                    and len(records) >= least
                    and not Trial(plan, dict(records)).could_gain(rival, least_db)
                ):
                    break
                if sample in known.records:
                    records[sample] = known.records[sample]
                    continue
                if run is None:
                    run, size = self._build(plan)
                records[sample] = run(sample)
        except TracediffError as error:
            self._trials[plan] = Trial(plan, not_run=str(error))
            return self._trials[plan]
        self._trials[plan] = Trial(plan, {**known.records, **records}, size)
        return Trial(plan, dict(sorted(records.items())), size, is_stopped=len(records) < len(samples))

    def _order(self, rival: Trial) -> tuple[list[int], int]:
        """Give the samples in the order to run, and how many of them come before any stop."""
        return rival.worst_samples, 0

    def _build(self, plan: Plan) -> tuple[Callable[[int], Record], int | None]:
        self.expect(self.samples[0])  # so that the reference's session is gone before the candidate's is made
        built = self.candidate.apply(plan)
        return lambda sample: self._record(self.expect(sample), built.run(sample)), built.file_bytes

    def _record(self, expected: Expected, found: Tensors) -> Record:
        features = [energies(expected.tensors[name], found[name]) for name in self._watched]
        judged = (expected.tensors[name] for name in self._judge.tensors if name in expected.tensors)
        return Record(
            self._judge.score_sample(expected.tensors, found, expected.padding, expected.label),
            np.reshape(features, (-1, 2)),
            sum(values.size for values in judged if is_numeric(values)),
        )
