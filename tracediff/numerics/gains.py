"""Fit one factor for each channel."""

import numpy as np

from tracediff.numerics.metrics import by_channel
from tracediff.support.arrays import Array


def fit_gains(source: Array, target: Array, axis: int) -> Array:
    """Fit the factor for each channel that best turns `source` into `target`; NaN for a silent channel."""
    first, second = (by_channel(values, axis).astype(np.float64) for values in (source, target))
    with np.errstate(all="ignore"):
        return np.einsum("ijk,ijk->j", first, second) / np.einsum("ijk,ijk->j", first, first)


def remove_gain(expected: Array, found: Array, axis: int) -> Array:
    """Divide each channel of `found` by the factor that relates it to `expected`."""
    gains = fit_gains(expected, found, axis)
    gains = np.where(np.isfinite(gains) & (gains != 0), gains, 1)
    with np.errstate(all="ignore"):
        return (by_channel(found, axis) / gains[:, np.newaxis]).astype(expected.dtype).reshape(expected.shape)
