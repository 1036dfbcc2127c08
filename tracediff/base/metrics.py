"""Running sums, the cosine, MAE and SNR that follow from them, and each channel's gain."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from tracediff.base.arrays import Array

K = TypeVar("K")

SNR_LIMIT_DB = 200.0
Z = 1.96  # ranges are meant to hold in 19 cases of 20

_BLOCK = 1 << 17  # elements: a few float32 blocks stay in cache, and their sums stay precise
_SAFE_ENERGY = (1e-22, 1e36)  # mean and total squares within which float32 neither under- nor overflows
_LARGEST = 1e150  # squares of float64 values beyond this would overflow


def snr_db(signal: float, error: float) -> float:
    if error == 0:
        return SNR_LIMIT_DB
    if signal == 0 or not math.isfinite(error):
        return -SNR_LIMIT_DB
    return max(-SNR_LIMIT_DB, min(SNR_LIMIT_DB, 10 * (math.log10(signal) - math.log10(error))))


def noise(snr: float) -> float:
    """Turn an SNR into the error's share of energy. Unlike decibels, independent errors add up in it."""
    return 10 ** (-snr / 10)


def find_student_t(count: int) -> float:
    """Find what takes the place of Z for a mean of so few values, two or more."""
    return Z + 2.4 / (count - 1) + 3 / (count - 1) ** 2


def find_unseen_share(count: int) -> float:
    """Find the upper 95% bound on the share of inputs with a failure that none of `count` samples showed."""
    return 1 - 0.05 ** (1 / count)


def snr_between(reference: Array, candidate: Array) -> float:
    return snr_db(*energies(reference, candidate))


def energy(values: Array) -> float:
    """Sum the squares; in float32 where that holds them, which is several times as fast."""
    flat = values.ravel()
    blocks = [flat[start : start + _BLOCK] for start in range(0, flat.size, _BLOCK)]
    if flat.dtype == np.float32:
        with np.errstate(all="ignore"):
            if _is_safe(total := sum(map(_dot, blocks, blocks)), flat.size):
                return total
    return sum((_dot(wide, wide) for wide in (block.astype(np.float64) for block in blocks)), 0.0)


@dataclass
class ErrorSums:
    """Sums over the elements of a tensor pair. `+` pools samples, so memory is flat in their number."""

    count: int = 0
    non_finite: int = 0
    candidate_energy: float = 0.0
    dot: float = 0.0
    abs_error: float = 0.0
    max_abs_error: float = 0.0
    channel_signal: Array = field(default_factory=lambda: np.zeros(0))
    channel_error: Array = field(default_factory=lambda: np.zeros(0))

    def __add__(self, other: "ErrorSums") -> "ErrorSums":
        return ErrorSums(
            self.count + other.count,
            self.non_finite + other.non_finite,
            self.candidate_energy + other.candidate_energy,
            self.dot + other.dot,
            self.abs_error + other.abs_error,
            max(self.max_abs_error, other.max_abs_error),
            padded_sum(self.channel_signal, other.channel_signal),
            padded_sum(self.channel_error, other.channel_error),
        )

    @property
    def signal(self) -> float:
        return float(self.channel_signal.sum())

    @property
    def error(self) -> float:
        return float(self.channel_error.sum())

    @property
    def snr_db(self) -> float:
        return -SNR_LIMIT_DB if self.non_finite else snr_db(self.signal, self.error)

    @property
    def mae(self) -> float:
        return self.abs_error / self.count if self.count else 0.0

    @property
    def cosine(self) -> float:
        norms = math.sqrt(self.signal) * math.sqrt(self.candidate_energy)
        if self.error == 0 or norms == 0:
            return float(self.error == 0 and not self.non_finite)
        return max(-1.0, min(1.0, self.dot / norms))

    def worst_channel(self) -> tuple[int, float] | None:
        """The channel with the lowest SNR, and that SNR.

        A channel that is silent in the reference has no SNR to speak of, so it counts only when no
        other channel has any error.
        """
        if not self.channel_error.any():
            return (0, SNR_LIMIT_DB) if self.count and not self.non_finite else None
        audible = self.channel_signal > 0
        ratio = np.divide(self.channel_error, self.channel_signal, where=audible, out=np.zeros(len(audible)))
        worst = int(np.argmax(ratio if ratio.any() else self.channel_error))
        return worst, snr_db(self.channel_signal[worst], self.channel_error[worst])


def padded_sum(first: Array, second: Array) -> Array:
    """Add two vectors whose lengths may differ, as the channels of two samples can."""
    if len(first) == len(second):
        return np.add(first, second, dtype=float)
    longer, shorter = (first, second) if len(first) > len(second) else (second, first)
    total = longer.astype(float)
    total[: len(shorter)] += shorter
    return total


def by_channel(values: Array, axis: int) -> Array:
    """View `values` as (before, channels, after)."""
    shape = values.shape or (1,)
    axis = axis % len(shape) if -len(shape) <= axis < len(shape) else len(shape) - 1
    return values.reshape(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))


def channel_rows(values: Array, axis: int) -> Array:
    """Arrange `values` with one row per channel."""
    cube = by_channel(values, axis)
    return cube.transpose(1, 0, 2).reshape(cube.shape[1], cube.shape[0] * cube.shape[2])


def measure(reference: Array, candidate: Array, axis: int = -1) -> ErrorSums:
    """Sum the errors of two arrays of one shape, with channels on `axis`."""
    reference, candidate = by_channel(reference, axis), by_channel(candidate, axis)
    with np.errstate(all="ignore"):
        if reference.dtype == candidate.dtype == np.float32:
            sums = _sum_blocks(reference, candidate, careful=False)
            is_error_safe = sums.max_abs_error == 0 or _is_safe(sums.error, sums.count)
            if is_error_safe and all(_is_safe(e, sums.count) for e in (sums.signal, sums.candidate_energy)):
                return sums
        return _sum_blocks(reference, candidate, careful=True)


def energies(reference: Array, candidate: Array) -> tuple[float, float]:
    """Sum signal and error energy alone, at a third of the cost. One-sided NaN makes the error infinite."""
    signal = error = 0.0
    if reference.dtype == candidate.dtype == np.float32:
        first, second = reference.ravel(), candidate.ravel()
        with np.errstate(all="ignore"):
            for start in range(0, first.size, _BLOCK):
                block = first[start : start + _BLOCK]
                difference = second[start : start + _BLOCK] - block
                signal += float(block @ block)
                error += float(difference @ difference)
        if _is_safe(signal, first.size) and (error == 0 or _is_safe(error, first.size)):
            return signal, error
    sums = measure(reference, candidate)
    return sums.signal, math.inf if sums.non_finite else sums.error


def _is_safe(total: float, count: int) -> bool:
    return _SAFE_ENERGY[0] * count < total < _SAFE_ENERGY[1]


def _blocks(shape: tuple[int, ...]) -> Iterator[tuple[slice, slice, slice]]:
    before, channels, after = shape
    width = max(1, min(after, _BLOCK))
    height = max(1, min(channels, _BLOCK // width))
    depth = max(1, min(512, _BLOCK // (width * height)))  # numpy adds along this axis one by one
    for i in range(0, before, depth):
        for j in range(0, channels, height):
            for k in range(0, after, width):
                yield slice(i, i + depth), slice(j, j + height), slice(k, k + width)


def _sum_blocks(reference: Array, candidate: Array, careful: bool) -> ErrorSums:
    channels = reference.shape[1]
    sums = ErrorSums(reference.size, channel_signal=np.zeros(channels), channel_error=np.zeros(channels))
    for block in _blocks(reference.shape):
        first, second = reference[block], candidate[block]
        if careful:
            first, second, one_sided = _finite_float64(first, second)
            sums.non_finite += one_sided
        difference = second - first
        sums.channel_signal[block[1]] += _channel_energy(first)
        sums.channel_error[block[1]] += _channel_energy(difference)
        sums.candidate_energy += _dot(second, second)
        sums.dot += _dot(first, second)
        np.abs(difference, out=difference)
        sums.abs_error += float(np.einsum("ijk->", difference))
        sums.max_abs_error = max(sums.max_abs_error, float(difference.max()))
    sums.count -= sums.non_finite
    return sums


def _dot(first: Array, second: Array) -> float:
    """For float64, BLAS would wake threads that then spin, and take the cores from the runtime."""
    if first.dtype == np.float32:
        return float(np.vdot(first, second))
    return float(np.einsum("i,i", first.ravel(), second.ravel()))


def _channel_energy(block: Array) -> Array:
    if block.shape[2] < 16:
        return np.einsum("ijk,ijk->j", block, block)
    return np.vecdot(block, block).sum(axis=0)


def _finite_float64(first: Array, second: Array) -> tuple[Array, Array, int]:
    """Both blocks with their non-finite positions zeroed, and how many of those disagree."""
    first, second = first.astype(np.float64), second.astype(np.float64)
    unusable = ~(np.isfinite(first) & np.isfinite(second))
    agreed = (first == second) | (np.isnan(first) & np.isnan(second))
    first[unusable] = second[unusable] = 0
    return first.clip(-_LARGEST, _LARGEST), second.clip(-_LARGEST, _LARGEST), int((unusable & ~agreed).sum())


def argmax_matches(reference: Array, candidate: Array, axis: int | None) -> tuple[int, int]:
    """How many positions pick the same class, and of how many. With no class axis, the values are labels."""
    if reference.dtype.kind != "f" or axis is None:
        return int((reference == candidate).sum()), reference.size
    first, second = by_channel(reference, axis), by_channel(candidate, axis)
    if first.shape[1] < 2:
        return 0, 0
    same = first.argmax(axis=1) == second.argmax(axis=1)
    same &= np.isnan(first).any(axis=1) == np.isnan(second).any(axis=1)
    return int(same.sum()), same.size


def fit_gains(source: Array, target: Array, axis: int) -> Array:
    """Fit the factor for each channel that best turns `source` into `target`; NaN for a silent channel."""
    first, second = by_channel(source, axis), by_channel(target, axis)
    with np.errstate(all="ignore"):
        dots = np.einsum("ijk,ijk->j", first, second, dtype=np.float64)
        return dots / np.einsum("ijk,ijk->j", first, first, dtype=np.float64)


def remove_gain(expected: Array, actual: Array, axis: int) -> Array:
    """Divide each channel of `actual` by the factor that relates it to `expected`."""
    is_capped = expected == expected.max(initial=0)  # as by a ReLU6, which hides the factor
    gains = fit_gains(np.where(is_capped, 0, expected) if is_capped.sum() > 1 else expected, actual, axis)
    gains = np.where(np.isfinite(gains) & (gains != 0), gains, 1)
    with np.errstate(all="ignore"):
        cube = by_channel(actual, axis)
        result = np.divide(
            cube, gains[:, np.newaxis], out=np.empty(cube.shape, expected.dtype), casting="unsafe"
        )
        return result.reshape(expected.shape)


def add_by_key(
    first: Mapping[K, Any], second: Mapping[K, Any], add: Callable[[Any, Any], Any] = operator.add
) -> dict[K, Any]:
    """Join two tables of sums."""
    added = {key: add(first[key], value) if key in first else value for key, value in second.items()}
    return {**first, **added}
