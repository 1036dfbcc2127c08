"""The values that each quantizer has to hold, and the ranges that suit them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tracediff.graph.quantized import QuantParams
from tracediff.repair.choose_params import Conventions, fit_range
from tracediff.support.arrays import Array

_BULK, _TAIL = 512, 64  # values kept from each sample: evenly by rank, and at each extreme
_SHRINKS = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3)
_MASK = -1e3  # attention masks lie below this, and far below every other value
_MASK_GAP = 30
_MASKED_DEPTH = 16.0  # this far below the other values, Softmax still gives nothing


@dataclass
class QuantileSketch:
    """A small stand-in for a tensor's values on many samples. Each kept value stands for `counts` others."""

    values: list[Array] = field(default_factory=list)
    counts: list[Array] = field(default_factory=list)

    def add(self, values: Array) -> None:
        flat = np.sort(values, axis=None).astype(np.float32, copy=False)
        flat = _without_mask(flat[: np.searchsorted(flat, np.inf)])
        places = np.arange(flat.size)
        if flat.size > _BULK + 2 * _TAIL:
            bulk = np.linspace(_TAIL, flat.size - _TAIL - 1, _BULK).astype(int)
            places = np.concatenate([places[:_TAIL], bulk, places[-_TAIL:]])
        if flat.size:
            self.values.append(flat[places])
            self.counts.append(np.gradient(places) if flat.size > 1 else np.ones(1))


def _without_mask(ordered: Array) -> Array:
    """A mask only has to stay far below the other values. Its own size would take up the whole range."""
    rest = ordered[np.searchsorted(ordered, _MASK) :]
    if 0 < rest.size < ordered.size and -ordered[-rest.size - 1] > _MASK_GAP * np.abs(rest[[0, -1]]).max():
        return np.maximum(ordered, rest[0] - _MASKED_DEPTH)
    return ordered[np.isfinite(ordered)]


@dataclass(frozen=True, eq=False)
class CalibrationData:
    """What a group of quantizers has to hold."""

    values: Array
    counts: Array
    low: float  # with room for samples that were not seen
    high: float

    @classmethod
    def of(cls, sketches: Iterable[tuple[QuantileSketch, tuple[float, float]]]) -> "CalibrationData | None":
        """Each sketch comes with the bounds beyond which its values make no difference."""
        values, counts, lows, highs = [], [], [], []
        for sketch, bounds in sketches:
            if sketch.values:
                kept = [sample.clip(*bounds) for sample in sketch.values]
                values += kept
                counts += sketch.counts
                lows.append(max(bounds[0], -_reach([-sample[0] for sample in kept])))
                highs.append(min(bounds[1], _reach([sample[-1] for sample in kept])))
        return cls(np.concatenate(values), np.concatenate(counts), min(lows), max(highs)) if values else None

    def error(self, written: QuantParams, read: QuantParams | None = None) -> float:
        errors = (read or written).dequantize(written.quantize(self.values)) - self.values
        return float(np.einsum("i,i,i", errors, errors, self.counts))

    def wide(self, dtype: str, rules: Conventions, room: float = 1.0) -> QuantParams:
        """Clips nothing."""
        return fit_range(self.low * room, self.high * room, dtype, rules)

    def tight(self, dtype: str, rules: Conventions) -> QuantParams:
        """Gives up the rarest values for a finer step, where that lowers the squared error."""

        def grid(low: float, high: float) -> QuantParams:
            return fit_range(self.low * low, self.high * high, dtype, rules)

        both = min(_SHRINKS, key=lambda share: self.error(grid(share, share)))
        high = min(_SHRINKS, key=lambda share: self.error(grid(both, share)))
        return min((grid(share, high) for share in _SHRINKS), key=self.error)


def _reach(peaks: Sequence[float]) -> float:
    """The largest of the samples' peaks, and more as they are few and differ. Below zero it stays there."""
    largest = float(max(peaks))
    return largest + min(max(largest, 0) / 2, 2 * float(np.std(peaks)) / np.sqrt(len(peaks)))
