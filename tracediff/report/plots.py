"""What is plotted of a tensor: histograms, a scatter and the worst elements."""

import math
from dataclasses import dataclass

import numpy as np

from tracediff.base.arrays import Array
from tracediff.base.levels import Levels
from tracediff.base.masks import find_new_non_finite, find_signal
from tracediff.base.metrics import channel_rows
from tracediff.diagnosis.result import LayerSnapshot


@dataclass(frozen=True)
class Histograms:
    edges: Array
    reference: Array  # counts
    candidate: Array
    undrawn: str  # a sentence on the values that were left out, if any were


def absolute_error(reference: Array, candidate: Array) -> Array:
    """Measure each element's error: 0 where both sides hold the same NaN or infinity, infinite where one does."""
    reference, candidate = reference.astype(np.float64), candidate.astype(np.float64)
    with np.errstate(all="ignore"):
        error = np.abs(candidate - reference)
    agree = (reference == candidate) | (np.isnan(reference) & np.isnan(candidate))
    return np.where(agree, 0.0, np.where(np.isnan(error), np.inf, error))


def histograms(snapshot: LayerSnapshot, bins: int) -> Histograms:
    """Count both sides' values in the same bins."""
    view = snapshot.values
    sides = [side[find_signal(side)].astype(np.float64) for side in (view.reference, view.candidate)]
    ends = [end for side in sides if side.size for end in (side.min(), side.max())] or [0.0]
    low, high = min(ends), max(ends)
    edges = np.linspace(low, high if high > low else low + max(1.0, abs(low)), bins + 1)
    reference, candidate = (np.histogram(side, edges)[0] for side in sides)
    left_out = (view.reference.size - sides[0].size, view.candidate.size - sides[1].size)
    undrawn = "Not drawn: NaN, infinite or mask values, {:,} in the reference and {:,} in the candidate."
    return Histograms(edges, reference, candidate, undrawn.format(*left_out) if any(left_out) else "")


def worst_elements(snapshot: LayerSnapshot, count: int) -> Array:
    """Find the flat indices of the largest errors, the worst first."""
    error = absolute_error(snapshot.values.reference, snapshot.values.candidate).ravel()
    largest = np.argpartition(error, -count)[-count:] if error.size > count else np.arange(error.size)
    largest = largest[error[largest] > 0]
    return largest[np.lexsort((largest, -error[largest]))]


def scatter(snapshot: LayerSnapshot, count: int) -> tuple[Array, Array]:
    """Choose points to plot: a random sample, and the extremes and worst elements, which it would miss."""
    reference, candidate = snapshot.values.reference.ravel(), snapshot.values.candidate.ravel()
    drawn = np.random.default_rng(0).choice(reference.size, min(count, reference.size), replace=False)
    extremes = [*worst_elements(snapshot, count // 30), reference.argmin(), reference.argmax()]
    chosen = np.unique([*drawn, *extremes])
    chosen = chosen[(find_signal(reference) & find_signal(candidate))[chosen]]
    return reference[chosen], candidate[chosen]


def find_broken(snapshot: LayerSnapshot, count: int) -> tuple[Array, Array]:
    """Find some of the reference's values that turn NaN or infinite, and the share that do in each channel."""
    is_broken = find_new_non_finite(snapshot.values.reference, snapshot.values.candidate)
    values = snapshot.values.reference[is_broken & find_signal(snapshot.values.reference)]
    return values[:: 1 + values.size // count], channel_rows(is_broken, snapshot.channel_axis).mean(axis=1)


def shrink_to_worst(values: Array, axis: int, most: int, worst: np.ufunc) -> tuple[Array, int]:
    """Shrink `axis` to at most `most` entries, each the worst of a run. Also return the length of a run."""
    run = max(1, math.ceil(values.shape[axis] / most))
    return worst.reduceat(values, np.arange(0, values.shape[axis], run), axis), run


def describe_levels(levels: Levels) -> str:
    span = f"{levels.low:.4g} to {levels.high:.4g}"
    if levels.step is None:
        return f"The candidate's values run from {span}, with no single step."
    if levels.is_declared:
        return f"The candidate is quantized with step {levels.step:.4g} and range {span} ({levels.levels} levels)."
    return f"The candidate's values have step {levels.step:.4g} and cover the range {span}; both are read from them."
