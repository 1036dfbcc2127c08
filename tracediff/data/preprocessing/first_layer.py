"""Work out the input that a candidate really saw, from its first layer alone."""

from collections.abc import Callable

import numpy as np

from tracediff.base.arrays import Array, subsample
from tracediff.base.metrics import channel_rows, energy, snr_db
from tracediff.data.inputs.images import image_channel_axis
from tracediff.data.preprocessing.affine_fit import (
    AffineFit,
    LayoutChange,
    choose_simplest,
    preset_statistics,
)
from tracediff.data.preprocessing.mistakes import Statistics, list_mistakes

_SAMPLED = 20_000
_STEPS = 8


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
