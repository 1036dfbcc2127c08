"""Say how far a figure from a few samples can be trusted."""

import math
import statistics
from collections.abc import Callable

from tracediff.base.metrics import Z, find_student_t
from tracediff.experiments.experiment import Trial
from tracediff.judging.agreement import find_wilson_range
from tracediff.judging.score import Score, pool

Interval = tuple[float, float]

_MOST_FOLDS = 32
_COUNTED = ("label", "token", "detection", "peak")


def find_snr_range(trial: Trial) -> Interval | None:
    return _find_range(trial, lambda score: score.snr_db)


def find_agreement_range(trial: Trial) -> Interval | None:
    agreement = trial.score.agreement
    if agreement is None or agreement.value is None:
        return None
    ends = list(_find_range(trial, lambda score: score.agreement_value or 0) or ())
    if agreement.unit in _COUNTED:  # that none of a few changed does not show that none will
        ends += find_wilson_range(agreement.value, agreement.count, Z)
    return (max(min(ends), min(agreement.value, 0)), min(max(ends), 1)) if ends else None


def _find_range(trial: Trial, read: Callable[[Score], float]) -> Interval | None:
    """Find where the figure for all such inputs lies, by leaving out one sample at a time."""
    scores = [record.score for record in trial.records.values()]
    if (count := min(len(scores), _MOST_FOLDS)) < 2:
        return None
    folds = [pool(scores[start::count]) for start in range(count)]
    figures = [read(pool(folds[:at] + folds[at + 1 :])) for at in range(count)]
    margin = find_student_t(count) * math.sqrt((count - 1) * statistics.pvariance(figures))
    return read(trial.score) - margin, read(trial.score) + margin
