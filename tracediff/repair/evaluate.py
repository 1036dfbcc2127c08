"""Score a plan's model as `compare` would, sample by sample, and say how far such a figure can be trusted."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tracediff.graph.model import Model
from tracediff.judging.score import Score, pool
from tracediff.numerics.metrics import channel_rows, noise, snr_db
from tracediff.repair.analysis import Analysis
from tracediff.repair.build import build_model
from tracediff.repair.plan import Plan
from tracediff.runners.session import Session
from tracediff.support.arrays import Array

SLIP_DB = 0.5

_AMPLE_DB = 40.0  # above this, one metric may give way to a worse one
_SURE_GAIN_DB = 3.0
_LEAST_T = 1.0  # a smaller gain must be this many standard errors
_TIMED_RUNS = 9
_MOST_FOLDS = 32
_Z = 1.96  # ranges are meant to hold in 19 cases of 20
_COUNTED = ("label", "token", "detection")

Range = tuple[float, float]


@dataclass(frozen=True, eq=False)
class Evaluation:
    samples: Sequence[int]
    scores: list[Score]
    mean_errors: dict[str, Array]  # of each judged tensor, by sample and channel

    @cached_property
    def score(self) -> Score:
        return pool(self.scores)

    @property
    def snr_db(self) -> float:
        return self.score.snr_db

    @property
    def merit_db(self) -> float:
        """All metrics' noise together, so that progress on one is not hidden by another as bad.

        From one ruined output to another is no progress.
        """
        return snr_db(1, sum(min(1.0, noise(snr)) for snr in self.score.snrs.values()))

    @cached_property
    def _noises(self) -> Array:
        """Each sample's part in the noise."""
        totals = self.score.energies
        parts = [[sums[1] / totals[m][0] for m, sums in score.energies.items()] for score in self.scores]
        return np.array([np.nan_to_num(own, nan=1, posinf=1).sum() for own in parts])

    @property
    def worst_samples(self) -> list[int]:
        """All samples, the worst first."""
        return [self.samples[at] for at in np.argsort(-self._noises, kind="stable")]

    def is_worse_than(self, other: "Evaluation") -> bool:
        old, new = other.score.snrs, self.score.snrs
        return any(max(new[m], 0) < min(old[m] - SLIP_DB, _AMPLE_DB) for m in old.keys() & new.keys())

    def beats(self, other: "Evaluation", least_db: float) -> bool:
        """Any change rounds every later value anew, so a small gain must show across the samples."""
        gain = self.merit_db - other.merit_db
        if gain < least_db:
            return False
        if gain >= _SURE_GAIN_DB or len(self.scores) < 2:
            return True
        saved = other._noises - self._noises
        return bool(saved.mean() > _LEAST_T * saved.std(ddof=1) / np.sqrt(saved.size))

    @cached_property
    def snr_range_db(self) -> Range | None:
        return self._find_range(lambda score: score.snr_db)

    @property
    def agreement_range(self) -> Range | None:
        found = self.score.agreement
        if found is None or found.value is None:
            return None
        ends = list(self._find_range(lambda score: score.agreement_value or 0) or ())
        if found.unit in _COUNTED:  # that none of a few changed does not show that none will
            ends += _find_wilson_range(found.value, found.count)
        return (max(min(ends), min(found.value, 0)), min(max(ends), 1)) if ends else None

    def _find_range(self, read: Callable[[Score], float]) -> Range | None:
        """Find where the figure for all such inputs lies, by leaving out one sample at a time."""
        count = min(len(self.scores), _MOST_FOLDS)
        if count < 2:
            return None
        folds = [pool(self.scores[start::count]) for start in range(count)]
        figures = [read(pool(folds[:at] + folds[at + 1 :])) for at in range(count)]
        student = _Z + 2.4 / (count - 1) + 3 / (count - 1) ** 2  # Student's t, for want of samples
        margin = student * math.sqrt((count - 1) * statistics.pvariance(figures))
        return read(self.score) - margin, read(self.score) + margin


def _find_wilson_range(share: float, count: int) -> Range:
    spread = _Z * math.sqrt(share * (1 - share) * count + _Z**2 / 4)
    return (share * count + _Z**2 / 2 - spread) / (count + _Z**2), (share * count + _Z**2 / 2 + spread) / (
        count + _Z**2
    )


def evaluate(analysis: Analysis, plan: Plan, samples: Sequence[int]) -> Evaluation:
    runs, scores, means = analysis.runs, [], defaultdict(list)
    for expected, found, score in runs.run_samples(*build_model(analysis, plan, runs.judged), samples):
        scores.append(score)
        for name, values in expected.items():
            if values.dtype.kind == "f" and values.size and values.shape == found[name].shape:
                errors = channel_rows(found[name] - values, analysis.setup.topology.channel_axis(name))
                means[name].append(errors.mean(axis=1, dtype=float))
    even = {name: np.array(rows) for name, rows in means.items() if len({row.size for row in rows}) == 1}
    return Evaluation(samples, scores, even)


def measure_latency_ms(analysis: Analysis, model: Model) -> float:
    session, feed = Session(model, analysis.options, is_plain=True), analysis.inputs.feed(0, model.inputs)
    times = []
    for _ in range(_TIMED_RUNS):
        start = time.perf_counter()
        session.run(feed)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)
