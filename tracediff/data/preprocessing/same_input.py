"""Decide whether two sides saw the same input: exactly, up to quantization, or as the same scene."""

from functools import partial
from itertools import product
from typing import Any

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array
from tracediff.base.levels import find_levels
from tracediff.base.metrics import energy, snr_between

_THUMBNAIL = 24
_ZOOMS = (1.0, 0.94, 0.875, 0.81, 0.75, 0.66, 0.56)


def is_same_scene(first: Array, second: Array) -> bool:
    """Whether two pictures agree once blurred, under some central crop of either."""
    pairs = ((first, _make_thumbnail(second, 1, 1)), (second, _make_thumbnail(first, 1, 1)))
    crops = product(pairs, product(_ZOOMS, _ZOOMS))
    return any(_make_thumbnail(one, *zoom) @ other > thresholds.SAME_SCENE for (one, other), zoom in crops)


def _make_thumbnail(picture: Array, height_share: float, width_share: float) -> Array:
    """Make a small grey copy, centred and of length 1, so that a dot product is a correlation."""
    grey = picture.mean(axis=0, dtype=np.float64)
    for axis, share in enumerate((height_share, width_share)):
        size = grey.shape[axis]
        edges = np.linspace(size * (1 - share) / 2, size * (1 + share) / 2, _THUMBNAIL + 1)
        sums = np.insert(grey.cumsum(axis), 0, 0, axis)
        at_edges = np.apply_along_axis(partial(np.interp, edges, np.arange(size + 1)), axis, sums)
        grey = np.diff(at_edges, axis=axis)
    centred = (grey - grey.mean()).ravel()
    return centred / (np.linalg.norm(centred) or 1)


def is_same_feed(first: Any, second: Any) -> bool:
    """Whether two models were fed the same values, each in its own type."""
    if not isinstance(first, np.ndarray) or first.dtype.kind != "f" or first.shape != np.shape(second):
        return not isinstance(first, np.ndarray) or np.array_equal(first, second)
    with np.errstate(all="ignore"):  # a float16 model is fed rounded values
        both_ways = ((first, second), (second, first))
        return any(np.array_equal(a.astype(b.dtype), b, equal_nan=True) for a, b in both_ways)


def is_only_quantized(reference: Array, candidate: Array) -> bool:
    """Whether rounding and clipping the reference's input gives the candidate's."""
    if reference.dtype.kind != "f" or np.ptp(candidate) == 0:
        return False
    unexplained = candidate - find_levels(candidate).snap(reference)
    return energy(unexplained) <= 0.01 * energy(candidate - candidate.mean())


def differs_beyond_rounding(given: Array, held: Array) -> bool:
    """Whether a dump's copy of the input differs from the one given by more than quantizing it explains."""
    levels = np.unique(held[np.isfinite(held)]).astype(np.float64)
    if levels.size < 2:
        return snr_between(given, held) < thresholds.SAME_DUMPED_INPUT_DB
    step = np.diff(levels).min()
    within = given.clip(levels[0], levels[-1]).astype(np.float64)
    exceeds_rounding = energy(within - held) > held.size * step**2 / 2
    return exceeds_rounding and snr_between(within, held) < thresholds.SAME_DUMPED_INPUT_DB
