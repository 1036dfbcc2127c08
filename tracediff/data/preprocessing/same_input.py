"""Decide whether two sides saw the same input, and work out from its first layer what the candidate saw."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array, subsample
from tracediff.base.levels import find_levels
from tracediff.base.metrics import channel_rows, energy, snr_between, snr_db
from tracediff.data.inputs.images import image_channel_axis
from tracediff.data.preprocessing.mistakes import (
    AffineFit,
    LayoutChange,
    Statistics,
    choose_simplest,
    list_mistakes,
    preset_statistics,
)

_THUMBNAIL = 24
_ZOOMS = (1.0, 0.94, 0.875, 0.81, 0.75, 0.66, 0.56)

_SAMPLED = 20_000
_STEPS = 8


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


class FirstLayer:
    """Runs the float model's first layer on altered inputs, against what the candidate produced there."""

    def __init__(self, run: Callable[[Array], Array], given: Array, observed: Array, axis: int) -> None:
        """`run` is the float layer and `given` its input. The candidate gave `observed`, with channels on `axis`."""
        self._run, self._given = run, given
        self._observed = subsample(observed, _SAMPLED).astype(np.float64)
        self._range = (observed.min(), observed.max())
        rows = channel_rows(observed, axis).astype(np.float64)
        self._variation = float(rows.var(axis=1).mean()) * self._observed.size

    def fit_db(self, change: LayoutChange, gain: Array | float = 1.0, offset: Array | float = 0.0) -> float:
        """The SNR to which the float layer, on an input changed like this, matches the candidate's result."""
        return snr_db(self._variation, energy(self._residual(change, gain, offset)))

    def fit_affine(self, channels: int, right: Statistics | None) -> AffineFit:
        """Start from the likeliest known mistake in each layout, and refine its gains and offsets."""
        rights = [right] if right else preset_statistics(channels).values()
        starts = [(known, mistake.apply(*known)) for known in rights for mistake in list_mistakes(channels)]
        fits = []
        for layout_change in LayoutChange.list_all(channels):
            step = -1 if layout_change.swapped else 1
            options = [
                (std[::step] / other_std, (mean[::step] - other_mean) / other_std)
                for (mean, std), (other_mean, other_std) in starts
            ]
            best = max(options, key=lambda option: self.fit_db(layout_change, *option))
            fits.append(self._refine(layout_change, np.concatenate(best)))
            if fits[-1].fit_db > 60:
                break
        return choose_simplest(fits)

    def _refine(self, layout_change: LayoutChange, guess: Array) -> AffineFit:
        """Gauss-Newton, with slopes by finite differences."""

        def residual(parameters: Array) -> Array:
            return self._residual(layout_change, *np.split(parameters, 2))

        current = residual(guess)
        for _ in range(_STEPS):
            nudge = 0.01 * np.abs(np.split(guess, 2)[0]).mean()
            nudged = [residual(guess + nudge * unit) for unit in np.eye(len(guess))]
            slopes = np.stack([(moved - current) / nudge for moved in nudged], 1)
            if not np.isfinite(slopes).all():
                break
            better = guess - np.linalg.lstsq(slopes, current)[0]
            after = residual(better)
            if not energy(after) < 0.98 * energy(current):
                break
            guess, current = better, after
        gain, offset = np.split(guess, 2)
        return AffineFit(layout_change, gain, offset, snr_db(self._variation, energy(current)))

    def _residual(self, layout_change: LayoutChange, gain: Array | float, offset: Array | float) -> Array:
        values = self._given
        axis = image_channel_axis(values.shape) or -3
        pictures = np.moveaxis(values.reshape(-1, *values.shape[-3:]), axis, 1)
        altered = np.stack([layout_change.apply(picture, gain, offset) for picture in pictures])
        given = np.moveaxis(altered, 1, axis).reshape(values.shape).astype(values.dtype, order="C")
        return subsample(self._run(given), _SAMPLED).clip(*self._range) - self._observed
