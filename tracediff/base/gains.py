"""Fit one factor for each channel."""

import numpy as np

from tracediff.base.arrays import Array
from tracediff.base.metrics import by_channel


def fit_gains(source: Array, target: Array, axis: int) -> Array:
    """Fit the factor for each channel that best turns `source` into `target`; NaN for a silent channel."""
    first, second = by_channel(source, axis), by_channel(target, axis)
    with np.errstate(all="ignore"):
        dots, energies = (
            np.einsum("ijk,ijk->j", first, other, dtype=np.float64) for other in (second, first)
        )
        return dots / energies


def remove_gain(expected: Array, found: Array, axis: int) -> Array:
    """Divide each channel of `found` by the factor that relates it to `expected`."""
    gains = fit_gains(expected, found, axis)
    gains = np.where(np.isfinite(gains) & (gains != 0), gains, 1)
    with np.errstate(all="ignore"):
        cube = by_channel(found, axis)
        result = np.divide(
            cube, gains[:, np.newaxis], out=np.empty(cube.shape, expected.dtype), casting="unsafe"
        )
        return result.reshape(expected.shape)
