"""The levels that a quantized tensor can take: declared by its model, or recovered from its values."""

from dataclasses import dataclass

import numpy as np

from tracediff.graph.quantized import QuantParams
from tracediff.support.arrays import Array

_SAMPLED = 100_000
_MOST_LEVELS = 1 << 16
_TOLERANCE = 0.03  # of a step; float32 and six-decimal text are not exact


@dataclass(frozen=True)
class Levels:
    step: float | None  # None where the values lie on no single grid
    low: float
    high: float
    is_declared: bool = False  # otherwise low and high are only the extremes that were seen

    @property
    def levels(self) -> int | None:
        return round((self.high - self.low) / self.step) + 1 if self.step else None

    def snap(self, values: Array) -> Array:
        """`values` as a faultless quantizer would store them."""
        if self.step:
            values = self.low + np.rint((values - self.low) / self.step) * self.step
        return values.clip(self.low, self.high)


def find_levels(values: Array, declared: QuantParams | None = None) -> Levels:
    if declared and declared.step and declared.limits and np.isfinite(declared.limits).all():
        return Levels(declared.step, *declared.limits, is_declared=True)
    finite = values[np.isfinite(values)]
    if not finite.size:
        return Levels(None, 0.0, 0.0)
    return Levels(recover_step(finite), float(finite.min()), float(finite.max()))


def recover_step(values: Array) -> float | None:
    """The largest step of which all distances between the (finite) values are multiples."""
    flat = values.ravel()
    levels = np.unique(flat[:: flat.size // _SAMPLED | 1]).astype(np.float64)
    gaps = np.sort(np.diff(levels))
    # A few distinct values fit some grid by chance, unless they repeat.
    if not gaps.size or (gaps.size < 4 and flat.size < 4 * levels.size):
        return None
    for divisor in range(1, 2 if gaps.size < 8 else 33):
        step = gaps[0] / divisor
        if gaps.sum() / step > _MOST_LEVELS * 1.01:
            break
        for reach in (1.5 * divisor, 8 * divisor, 256, np.inf):  # short gaps sharpen the step for longer ones
            near = gaps[gaps <= reach * step]
            step = near.sum() / np.rint(near / step).sum()
        if np.abs(gaps / step - np.rint(gaps / step)).max() < _TOLERANCE:
            return float(step)
    return None
