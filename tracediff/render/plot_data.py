"""The numbers behind one layer's plots: histograms, a scatter, and the worst channels and elements."""

import math
from dataclasses import dataclass

import numpy as np

from tracediff.diff.result import LayerSnapshot
from tracediff.numerics.levels import Levels
from tracediff.numerics.masks import find_signal
from tracediff.support.arrays import Array


@dataclass(frozen=True)
class Histograms:
    edges: Array
    reference: Array  # counts
    candidate: Array
    undrawn: tuple[int, int]  # NaN, infinite and mask values on each side


def absolute_error(reference: Array, candidate: Array) -> Array:
    """0 where both sides hold the same NaN or infinity, and infinite where only one does."""
    ours, theirs = reference.astype(np.float64), candidate.astype(np.float64)
    with np.errstate(all="ignore"):
        error = np.abs(theirs - ours)
    agree = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    return np.where(agree, 0.0, np.where(np.isnan(error), np.inf, error))


def histograms(snapshot: LayerSnapshot, bins: int) -> Histograms:
    """Both sides in the same bins."""
    view = snapshot.values
    ours, theirs = (side[find_signal(side)].astype(np.float64) for side in (view.reference, view.candidate))
    ends = [end for side in (ours, theirs) if side.size for end in (side.min(), side.max())] or [0.0]
    low, high = min(ends), max(ends)
    edges = np.linspace(low, high if high > low else low + max(1.0, abs(low)), bins + 1)
    undrawn = (view.reference.size - ours.size, view.candidate.size - theirs.size)
    return Histograms(edges, np.histogram(ours, edges)[0], np.histogram(theirs, edges)[0], undrawn)


def worst_elements(snapshot: LayerSnapshot, count: int) -> Array:
    """Flat indices of the largest errors, the worst first."""
    error = absolute_error(snapshot.values.reference, snapshot.values.candidate).ravel()
    largest = np.argpartition(error, -count)[-count:] if error.size > count else np.arange(error.size)
    largest = largest[error[largest] > 0]
    return largest[np.lexsort((largest, -error[largest]))]


def scatter(snapshot: LayerSnapshot, count: int) -> tuple[Array, Array]:
    """A fair sample of both sides, and the extremes and worst elements, which a sample would miss."""
    ours, theirs = snapshot.values.reference.ravel(), snapshot.values.candidate.ravel()
    drawn = np.random.default_rng(0).choice(ours.size, min(count, ours.size), replace=False)
    chosen = np.unique([*drawn, *worst_elements(snapshot, count // 30), ours.argmin(), ours.argmax()])
    chosen = chosen[(find_signal(ours) & find_signal(theirs))[chosen]]
    return ours[chosen], theirs[chosen]


def shrink_to_worst(values: Array, axis: int, most: int, worst: np.ufunc) -> tuple[Array, int]:
    """At most `most` entries along `axis`, each the worst of a run; and the length of a run."""
    run = max(1, math.ceil(values.shape[axis] / most))
    return worst.reduceat(values, np.arange(0, values.shape[axis], run), axis), run


def describe_levels(levels: Levels) -> str:
    span = f"{levels.low:.4g} to {levels.high:.4g}"
    if levels.step is None:
        return f"The candidate's values run from {span}, with no single step."
    if levels.is_declared:
        return f"The candidate is quantized with step {levels.step:.4g} and range {span} ({levels.levels} levels)."
    return f"The candidate's values have step {levels.step:.4g} and cover the range {span}; both are read from them."


def undrawn_text(found: Histograms) -> str:
    ours, theirs = found.undrawn
    if not (ours or theirs):
        return ""
    return (
        f"Not drawn: NaN, infinite or mask values, {ours:,} in the reference and {theirs:,} in the candidate."
    )
