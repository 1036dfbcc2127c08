"""Scales and zero points, and the levels that they give a tensor: declared, or recovered from its values."""

import math
import re
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tracediff.base.arrays import Array, Shape, subsample

FLOAT16_MAX = 65504.0

_SAMPLED = 100_000
_MOST_LEVELS = 1 << 16
_TOLERANCE = 0.03  # of a step; float32 and six-decimal text are not exact


@dataclass(frozen=True, eq=False)
class QuantParams:
    """real = (code - zero_point) * scale."""

    scale: Array
    zero_point: Array
    dtype: str  # of the codes, such as "uint8" or "int4"
    axis: int = 1
    block_size: int = 0

    def is_same(self, other: "QuantParams") -> bool:
        if self.dtype != other.dtype or self.scale.size != other.scale.size:
            return False
        both = (self.scale, other.scale), (self.zero_point, other.zero_point)
        is_equal = all((first.ravel() == second.ravel()).all() for first, second in both)
        is_aligned = (self.axis, self.block_size) == (other.axis, other.block_size)
        return is_equal and (self.scale.size == 1 or is_aligned)

    def dequantize(self, codes: Array) -> Array:
        real = codes.astype(np.float32)
        if self.zero_point.any():
            real -= self.spread(self.zero_point, codes.shape)
        real *= self.spread(self.scale, codes.shape)
        return real

    def quantize(self, real: Array) -> Array:
        """Round to the codes, which are held as floats."""
        codes = real / self.spread(self.scale, real.shape)
        if self.code_range:
            return np.clip(np.rint(codes) + self.spread(self.zero_point, real.shape), *self.code_range)
        if narrow := getattr(ml_dtypes, self.dtype, None):  # float8 and its like, which saturate
            largest = float(ml_dtypes.finfo(narrow).max)  # type: ignore[no-untyped-call,unused-ignore]
            return np.clip(codes, -largest, largest).astype(narrow).astype(codes.dtype)
        return codes

    def round(self, real: Array) -> Array:
        return self.dequantize(self.quantize(real)).astype(real.dtype, copy=False)

    def spread(self, parameter: Array, shape: Shape) -> Array:
        """Shape a scale or zero point to broadcast against a tensor of `shape`."""
        if parameter.size == 1:
            return parameter.reshape(())
        if self.block_size:
            return parameter.take(np.arange(shape[self.axis]) // self.block_size, self.axis)
        return parameter.reshape([-1 if axis == self.axis % len(shape) else 1 for axis in range(len(shape))])

    @property
    def code_range(self) -> tuple[int, int] | None:
        """The lowest and highest code. Float8 has no evenly spaced codes."""
        return code_range(self.dtype) if re.fullmatch(r"u?int\d+", self.dtype) else None

    @property
    def is_symmetric(self) -> bool:
        """Whether the zero point is always the middle code."""
        ends = self.code_range
        return ends is not None and bool((self.zero_point == (sum(ends) + 1) // 2).all())

    @property
    def step(self) -> float | None:
        """The distance between levels, where the whole tensor has one."""
        return abs(self.scale.item()) if self.scale.size == 1 and self.code_range else None

    @property
    def limits(self) -> tuple[float, float] | None:
        """The lowest and highest real value, where the whole tensor has one scale."""
        if self.step is None or self.zero_point.size != 1:
            return None
        low, high = sorted(self.dequantize(np.array(self.code_range)).tolist())
        return low, high


def code_range(dtype: str) -> tuple[int, int]:
    """The lowest and highest code of an integer type of any width."""
    unsigned, _, bits = dtype.partition("int")
    levels = 2 ** int(bits)
    return (0, levels - 1) if unsigned else (-levels // 2, levels // 2 - 1)


def radix(scale: float, tolerance: float = 1e-3) -> int | None:
    """The number of fractional bits, if `scale` is within `tolerance` bits of a power of two."""
    if not 0 < scale < math.inf:
        return None
    bits = -math.log2(scale)
    return round(bits) if abs(bits - round(bits)) < tolerance else None


@dataclass(frozen=True)
class Levels:
    """The values that a tensor can take: evenly spaced by `step`, from `low` to `high`."""

    step: float | None  # None where the values lie on no single grid
    low: float
    high: float
    is_declared: bool = False  # otherwise low and high are only the extremes that were seen

    @property
    def levels(self) -> int | None:
        return round((self.high - self.low) / self.step) + 1 if self.step else None

    def snap(self, values: Array) -> Array:
        """Round and clip `values` as a faultless quantizer would."""
        if self.step:
            values = self.low + np.rint((values - self.low) / self.step) * self.step
        return values.clip(self.low, self.high)


def find_levels(values: Array, declared: QuantParams | None = None) -> Levels:
    if declared and declared.step and declared.limits and np.isfinite(declared.limits).all():
        return Levels(declared.step, *declared.limits, is_declared=True)
    finite = values[np.isfinite(values)]
    if not finite.size:
        return Levels(None, 0.0, 0.0)
    is_uneven = declared and not declared.code_range  # float8's levels are all multiples of its smallest
    return Levels(None if is_uneven else recover_step(finite), float(finite.min()), float(finite.max()))


def recover_step(values: Array) -> float | None:
    """The largest step of which all distances between the (finite) values are multiples."""
    levels = np.unique(subsample(values, _SAMPLED)).astype(np.float64)
    gaps = np.sort(np.diff(levels))
    # A few distinct values fit some grid by chance, unless they repeat.
    if not gaps.size or (gaps.size < 4 and values.size < 4 * levels.size):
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
