"""Scales and zero points: read off a pair of files, or fitted to the values that were expected."""

import math

import numpy as np

from tracediff.base.arrays import Array
from tracediff.base.levels import QuantParams
from tracediff.base.metrics import energy
from tracediff.pairing.values.decoder import Decoding
from tracediff.pairing.values.entries import CODES, Entry
from tracediff.pairing.values.sample import ValueSample

_KEPT = 0.7  # of the values, in a fit; the rest may be the layer's fault
_RECTIFIED = 0.1  # so many exact zeros, and nothing below them, come from a Relu
_FEW_LEVELS = 32
_LOOSE = 0.1  # of the energy, left unexplained
OFF_LEVEL = 0.05  # of a step


def fit_scale(decoding: Decoding, codes: Array, expected: Array) -> Decoding:
    """Fit the scale and zero point that turn `codes` into `expected`, robustly, since the layer may be faulty."""
    all_x, all_y = x, y = codes.astype(np.float64), expected.astype(np.float64)
    # Clipped values sit at the extremes, and dead ones at the most common code.
    levels, counts = np.unique(x, return_counts=True)
    commonest = levels[counts.argmax()]
    inner = (x > levels[0]) & (x < levels[-1])
    for chosen in (inner & (x != commonest), inner):
        if chosen.sum() >= 4 and np.ptp(x[chosen]) > 1:
            x, y = x[chosen], y[chosen]
            break
    zero_point = decoding.zero_point
    scale, _, error = _fit_line(x - zero_point, y, has_offset=False)
    free_scale, free_zero_point, free_error = _fit_line(x, y, has_offset=True)
    if (all_y == 0).mean() > _RECTIFIED and all_y.min() == 0 and commonest == levels[0]:
        zero_point = commonest
    elif x.size > 2 and free_scale > 0 and free_error < error / 2:
        zero_point = decoding.with_params(free_scale, round(free_zero_point)).zero_point
    scale, _, error = _fit_line(x - zero_point, y, has_offset=False)
    # A line through loosely related values is too flat, so give those the expected size.
    if not scale > 0 or (levels.size > _FEW_LEVELS and error > _LOOSE * energy(y) / y.size):
        scale = _match_size(all_x - zero_point, all_y)
    if levels.size <= _FEW_LEVELS:
        zero_points = [zero_point, round(free_zero_point), commonest]
        scale, zero_point = _search_rounding(all_x, all_y, zero_points) or (scale, zero_point)
    return decoding.with_params(scale or 1.0, zero_point)


def _match_size(x: Array, y: Array) -> float:
    return math.sqrt(energy(y) / (energy(x) or math.inf))


def _search_rounding(x: Array, y: Array, zero_points: list[float]) -> tuple[float, float] | None:
    """Search for the scale that rounds `y` to the codes `x`. A line through a few wide steps has the wrong slope."""
    best, most = None, _KEPT
    for zero_point in dict.fromkeys(zero_points):
        scales = (_match_size(x - zero_point, y) or 1.0) * np.geomspace(0.4, 1.6, 281)
        hits = (np.rint(y / scales[:, np.newaxis]) == x - zero_point).mean(axis=1)
        if hits.max() > most:
            best, most = (float(np.median(scales[hits == hits.max()])), zero_point), hits.max()
    return best


def _fit_line(x: Array, y: Array, has_offset: bool) -> tuple[float, float, float]:
    """Fit y = (x - zero point) * scale without outliers. Return scale, zero point and mean squared error."""
    kept = np.ones(x.size, bool)
    for _ in range(4):
        mean_x, mean_y = (x[kept].mean(), y[kept].mean()) if has_offset else (0.0, 0.0)
        dx, dy = x - mean_x, y - mean_y
        scale = float(dx[kept] @ dy[kept] / (dx[kept] @ dx[kept] or 1.0))
        errors = np.square(dy - scale * dx)
        # Rounding error is bounded, so this drops none of a healthy layer's values.
        kept = errors <= 4 * np.quantile(errors, _KEPT)
    return scale, float(mean_x - mean_y / scale) if scale else 0.0, float(errors[kept].mean())


def find_stored_params(entry: Entry, decoding: Decoding, stored: Array) -> QuantParams | None:
    """Find an entry's scale and zero point, where the dump states them or holds both codes and real values."""
    if decoding.scale is not None and stored.dtype.kind in "iu":
        return _make_params(decoding.scale, decoding.zero_point, stored, entry.file.is_text)
    if entry.codes is None or stored.dtype.kind != "f":
        return None
    real = ValueSample(stored).values.astype(np.float64)
    # Codes that fit both signs are never negative, which is what unsigned types are for, unless they stop at 127.
    arrays = [a for a in entry.codes.read(CODES) if a.size == stored.size and a.dtype.kind != "f"]
    for codes in sorted(arrays, key=lambda codes: (codes.dtype.kind == "i") != (codes.max() in (127, 32767))):
        x = ValueSample(codes).values.astype(np.float64)
        scale, zero_point, _ = _fit_line(x, real, has_offset=True)
        if scale > 0 and np.abs((x - round(zero_point)) - real / scale).max() < OFF_LEVEL:
            return _make_params(scale, round(zero_point), codes, entry.codes.is_text)
    return None


def _make_params(scale: float, zero_point: float, codes: Array, is_text: bool) -> QuantParams | None:
    """Make parameters for 8- or 16-bit codes. Codes in text are given the narrowest type that holds them."""
    low, high = codes.min(), codes.max()
    types = CODES if is_text else [codes.dtype.name]
    dtype = next((name for name in types if np.iinfo(name).min <= low and high <= np.iinfo(name).max), None)
    if dtype not in CODES:
        return None
    return QuantParams(np.array(scale, np.float32), np.array(zero_point, np.float32), dtype)
