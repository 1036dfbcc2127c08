"""Score a plan's model as `compare` would, sample by sample, and say how far such a figure can be trusted."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from tracediff import thresholds
from tracediff.graph.model import Model
from tracediff.judging.score import Score, pool
from tracediff.numerics.metrics import channel_rows, energies, noise, snr_db
from tracediff.repair.analysis import Analysis
from tracediff.repair.build import build_model
from tracediff.repair.plan import Plan
from tracediff.runners.session import Session
from tracediff.support.arrays import Array
from tracediff.support.progress import track

SLIP_DB = 0.5

_AMPLE_DB = 40.0  # above this, one metric may give way to a worse one
_SURE_GAIN_DB = 3.0
_LEAST_T = 1.0  # a smaller gain must be this many standard errors
_LUCK_DB = 12.0  # the spread of a gain that is measured on one value, if half of the values are independent
_TIMED_RUNS = 9
_MOST_FOLDS = 32
_Z = 1.96  # ranges are meant to hold in 19 cases of 20
_COUNTED = ("label", "token", "detection")

Range = tuple[float, float]


@dataclass(frozen=True, eq=False)
class Evaluation:
    samples: Sequence[int]
    scores: list[Score]
    mean_errors: dict[str, Array]  # of each judged tensor, by search sample and channel
    value_count: int  # of the judged tensors, in all samples
    weight_bytes: int
    feature_noises: Array  # each sample's part in the noise of the watched features; empty without them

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
        excused = noise(thresholds.POOR_DB)  # so that such a metric does not come in with a jump
        noises = (min(1.0, noise(snr)) - excused * m.counts_if_poor for m, snr in self.score.snrs.items())
        return snr_db(1, sum(noises))

    @property
    def feature_db(self) -> float:
        return snr_db(1, min(1.0, float(self.feature_noises.sum())))

    def gain_db(self, other: "Evaluation") -> float:
        """Where the outputs are few, the features say what was gained, as far as chance explains the difference."""
        gain, chance = self.merit_db - other.merit_db, self._find_chance_db(other)
        return float(np.clip(self.feature_db - other.feature_db, gain - chance, gain + chance))

    def _find_chance_db(self, other: "Evaluation") -> float:
        """How far luck moves the outputs' SNR when all before them is rounded anew. 0 without changed features."""
        is_same = np.array_equal(self.feature_noises, other.feature_noises)
        return 0.0 if is_same else _Z * _LUCK_DB / math.sqrt(self.value_count)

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
        slip = SLIP_DB + self._find_chance_db(other)
        return any(max(new[m], 0) < min(old[m] - slip, _AMPLE_DB) for m in old.keys() & new.keys())

    def beats(self, other: "Evaluation", least_db: float) -> bool:
        """Any change rounds every later value anew, so a small gain must show across the samples."""
        gain = self.gain_db(other)
        if gain < least_db:
            return False
        if gain >= _SURE_GAIN_DB or len(self.scores) < 2:
            return True
        by_features = self._find_chance_db(other) > 0
        saved = other.feature_noises - self.feature_noises if by_features else other._noises - self._noises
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


def evaluate(
    analysis: Analysis,
    plan: Plan,
    samples: Sequence[int],
    watched: Sequence[str] = (),
    task: str = "Measuring",
) -> Evaluation:
    runs, scores, means, count, features = analysis.runs, [], defaultdict(list), 0, []
    model, outputs = build_model(analysis, plan, [*runs.judged, *watched])
    results = runs.run_samples(model, outputs, samples)
    for sample, (expected, found, score) in zip(track(samples, task), results, strict=True):
        scores.append(score)
        features += [energies(expected[name], found[name]) for name in watched]
        for name in runs.judged:
            values, count = expected[name], count + expected[name].size
            is_comparable = values.dtype.kind == "f" and values.size and values.shape == found[name].shape
            if is_comparable and sample in runs.samples:
                errors = channel_rows(found[name] - values, analysis.setup.topology.channel_axis(name))
                means[name].append(errors.mean(axis=1, dtype=float))
    even = {name: np.array(rows) for name, rows in means.items() if len({row.size for row in rows}) == 1}
    signals, errors = np.reshape(features, (len(samples), len(watched), 2)).T
    noises = np.nan_to_num(errors / signals.sum(axis=1, keepdims=True), nan=1, posinf=1)
    size = 1 + sum(
        math.prod(t.dims) * tensor_dtype_to_np_dtype(t.data_type).itemsize for t in model.stored.values()
    )
    return Evaluation(samples, scores, even, count, size, noises.sum(axis=0) if watched else np.empty(0))


def measure_latency_ms(analysis: Analysis, model: Model) -> float:
    session, feed = Session(model, analysis.options, is_plain=True), analysis.inputs.feed(0, model.inputs)
    times = []
    for _ in range(_TIMED_RUNS):
        start = time.perf_counter()
        session.run(feed)
        times.append(time.perf_counter() - start)
    return 1000 * min(times)  # other programs only ever add time
