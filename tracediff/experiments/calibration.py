"""The values that each quantizer has to hold, and the ranges that suit them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from tracediff.base.arrays import Array
from tracediff.base.levels import QuantParams
from tracediff.base.masks import find_masked, may_hold_mask
from tracediff.experiments.formats import Format


@dataclass
class ChannelData:
    """For each sample, each channel's lowest and highest value, mean and mean square."""

    samples: list[Array] = field(default_factory=list)

    def add(self, cube: Array) -> None:
        """The channels are on the middle one of three axes."""
        cube, others = cube.astype(np.float32, copy=False), (0, 2)
        square = np.einsum("ijk,ijk->j", cube, cube) * cube.shape[1] / cube.size
        self.samples.append(np.array([cube.min(others), cube.max(others), cube.mean(others, float), square]))

    @property
    def is_even(self) -> bool:
        return len({sample.shape for sample in self.samples}) == 1 and bool(np.isfinite(self.samples).all())

    @property
    def mean(self) -> Array:
        return np.mean(self.samples, axis=0)[2]

    @property
    def mean_square(self) -> Array:
        return np.mean(self.samples, axis=0)[3]

    def estimate_reach(self, sign: int) -> Array:
        """How far below (-1) or above (1) zero each channel may go, in samples that were not seen."""
        peaks = np.maximum(sign * np.array(self.samples)[:, int(sign > 0)], 0)
        return np.minimum(
            _CHANNEL_ROOM * peaks.max(axis=0) + peaks.std(axis=0), _extend_peak(peaks.max(axis=1))
        )


_CHANNEL_ROOM = 1.25  # one channel's peak varies more between samples than the whole tensor's
_BULK, _TAIL = 512, 64  # values kept from each sample: evenly by rank, and at each extreme
_SHRINKS = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3)
MASKED_DEPTH = 16.0  # this far below the other values, Softmax still gives nothing


@dataclass
class QuantileSketch:
    """A small stand-in for a tensor's values on many samples. Each kept value stands for `counts` others."""

    values: list[Array] = field(default_factory=list)
    counts: list[Array] = field(default_factory=list)

    def add(self, values: Array) -> None:
        flat = np.sort(values, axis=None).astype(np.float32, copy=False)
        flat = flat[: np.searchsorted(flat, np.float32(np.inf))]
        flat = _soften_mask(flat) if may_hold_mask(flat[:1]) else flat
        ranks = np.arange(min(flat.size, _BULK + 2 * _TAIL))
        if flat.size > ranks.size:
            ranks[-_TAIL:] += flat.size - ranks.size
            ranks[_TAIL:-_TAIL] = np.linspace(_TAIL, flat.size - _TAIL - 1, _BULK)
        if flat.size:
            self.values.append(flat[ranks])
            self.counts.append(np.gradient(ranks) if flat.size > 1 else np.ones(1))


def _soften_mask(ordered: Array) -> Array:
    """Raise a mask to just below the other sorted values. Its own size would take up the whole range."""
    if not may_hold_mask(ordered[:1]):
        return ordered
    rest = ordered[~find_masked(ordered)]
    return np.maximum(ordered, rest[0] - MASKED_DEPTH) if rest.size else rest


@dataclass(frozen=True, eq=False)
class CalibrationData:
    """The values that a group of quantizers has to represent, each with how often it occurs."""

    values: Array
    counts: Array
    low: float  # with room for samples that were not seen
    high: float
    halves: Sequence[tuple["CalibrationData", "CalibrationData"]] = ()  # of the samples, in both orders
    _tight: dict[Format, QuantParams] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, sketches: Iterable[tuple[QuantileSketch, tuple[float, float]]]) -> "CalibrationData | None":
        """Join sketches. Each comes with the bounds beyond which its values make no difference."""
        given = list(sketches)
        whole, even, odd = (cls._join(given, slice(*at)) for at in ((None,), (0, None, 2), (1, None, 2)))
        return replace(whole, halves=[(even, odd), (odd, even)]) if whole and even and odd else whole

    @classmethod
    def _join(
        cls, sketches: list[tuple[QuantileSketch, tuple[float, float]]], samples: slice
    ) -> "CalibrationData | None":
        values, counts, lows, highs = [], [], [], []
        for sketch, bounds in sketches:
            if kept := [sample.clip(*bounds) for sample in sketch.values[samples]]:
                values += kept
                counts += sketch.counts[samples]
                lows.append(max(bounds[0], -_extend_peak([-sample[0] for sample in kept])))
                highs.append(min(bounds[1], _extend_peak([sample[-1] for sample in kept])))
        return cls(np.concatenate(values), np.concatenate(counts), min(lows), max(highs)) if values else None

    def error(self, written: QuantParams, read: QuantParams | None = None) -> float:
        errors = (read or written).dequantize(written.quantize(self.values)) - self.values
        return float(np.einsum("i,i,i", errors, errors, self.counts))

    def fit_wide(self, form: Format) -> QuantParams:
        """Fit a range that clips nothing."""
        return form.fit_range(self.low, self.high)

    def fit_tight(self, form: Format) -> QuantParams:
        """Fit a range that clips the rarest values for a finer step, where that lowers the squared error."""

        def params(low: float, high: float) -> QuantParams:
            return form.fit_range(self.low * low, self.high * high)

        if form not in self._tight:
            error = cache(lambda low, high: self.error(params(low, high)))
            low = high = min(_SHRINKS, key=lambda share: error(share, share))
            if self.low < 0:  # or else there is only one end
                high = min(_SHRINKS, key=lambda share: error(low, share))
                low = min(_SHRINKS, key=lambda share: error(share, high))
            self._tight[form] = params(low, high)
        return self._tight[form]


def _extend_peak(peaks: Sequence[float] | Array) -> float:
    """Add a margin to the largest peak, wider where the peaks are few and differ. A negative peak gets none."""
    largest = float(max(peaks))
    return largest + min(max(largest, 0) / 2, 2 * float(np.std(peaks)) / np.sqrt(len(peaks)))
