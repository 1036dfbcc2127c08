"""How values are to be quantized, and the scales and zero points that follow from that."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tracediff.backends.session import SEVEN_BIT_REACH
from tracediff.base.arrays import Array
from tracediff.base.levels import QuantParams, code_range
from tracediff.base.metrics import channel_rows, energy

FLOAT = "float"  # the type of what is not quantized
INTEGER_TYPES = ("int8", "uint8", "int16", "uint16")  # those whose ranges are fitted again

_SMALLEST_SCALE = 1e-12


@dataclass(frozen=True)
class Format:
    dtype: str = FLOAT
    is_symmetric: bool = False
    axis: int | None = None  # with a scale for each slice or block; otherwise there is one in all
    block_size: int = 0
    is_narrow: bool = False  # 7 bits in int8, whose sums cannot saturate
    is_power_of_two: bool = False  # each scale

    @classmethod
    def of(cls, params: QuantParams | None) -> "Format":
        if params is None:
            return cls()
        axis = params.axis if params.scale.size > 1 or params.block_size else None
        return cls(params.dtype, params.is_symmetric, axis, params.block_size)

    @property
    def bits(self) -> int:
        """The width of an integer type, or else 0."""
        return int(self.dtype.partition("int")[2] or 0)

    @property
    def can_fit(self) -> bool:
        """Whether values can be stored so again. A scale per channel hardly helps float8, which is left alone."""
        return self.dtype == FLOAT or self.bits in (2, 4, 8, 16, 32)

    def fit_range(self, low: Array | float, high: Array | float) -> QuantParams:
        """Fit the smallest scale that holds `low`, zero and `high`."""
        low, high = np.minimum(low, 0, dtype=np.float64), np.maximum(high, 0, dtype=np.float64)
        first, last = code_range(self.dtype)
        middle = (first + last + 1) // 2
        if self.is_narrow:
            first, last = middle - SEVEN_BIT_REACH, middle + SEVEN_BIT_REACH
        scale = (
            np.maximum(-low, high) / (last - middle) if self.is_symmetric else (high - low) / (last - first)
        )
        scale = np.where(scale > 0, np.maximum(scale, _SMALLEST_SCALE), 1.0)
        if self.is_power_of_two:
            scale = np.exp2(np.ceil(np.log2(scale)))
        zero = (
            np.full(scale.shape, middle)
            if self.is_symmetric
            else np.rint(first - low / scale).clip(first, last)
        )
        numbers = np.asarray(scale, np.float32), np.asarray(zero, np.float32)
        return QuantParams(*numbers, self.dtype, self.axis or 0, self.block_size)

    def fit(self, values: Array) -> QuantParams:
        """Fit the scales of stored values."""
        if self.block_size:
            return self._fit_blocks(values)
        rows = values.ravel() if self.axis is None else channel_rows(values, self.axis)
        params = self.fit_range(rows.min(axis=-1), rows.max(axis=-1))
        if self.is_power_of_two and not self.is_narrow:  # rounding a scale up can waste most of a bit
            finer = replace(params, scale=params.scale / 2)
            return min(params, finer, key=lambda option: energy(option.round(values) - values))
        return params

    def _fit_blocks(self, values: Array) -> QuantParams:
        axis = self.axis or 0
        starts = np.arange(0, values.shape[axis], self.block_size)
        low, high = (extreme.reduceat(values, starts, axis) for extreme in (np.minimum, np.maximum))
        params = self.fit_range(low, high)
        if not self.is_symmetric:
            return params
        # There is one more code below zero, and a signed scale gives it to the larger end.
        peak = np.where(high > -low, high, low)
        return replace(params, scale=np.where(peak, -2 * peak / 2**self.bits, 1).astype(np.float32))


@dataclass(frozen=True)
class Conventions:
    """What the target hardware may rely on in activations' scales, and a change must therefore keep."""

    powers_of_two: bool = False
    symmetric: frozenset[str] = frozenset()  # the types whose zero point is always the middle code

    @classmethod
    def of(cls, quantizations: list[QuantParams]) -> "Conventions":
        powers_of_two = _is_usual(quantizations, lambda params: (np.frexp(params.scale)[0] == 0.5).all())
        by_type = {own.dtype: [p for p in quantizations if p.dtype == own.dtype] for own in quantizations}
        symmetric = {dtype for dtype, own in by_type.items() if _is_usual(own, lambda p: p.is_symmetric)}
        widened = {dtype.replace("8", "16") for dtype in symmetric} - by_type.keys()
        return cls(powers_of_two, frozenset(symmetric | widened))

    def format(self, dtype: str) -> Format:
        return Format(dtype, dtype in self.symmetric, is_power_of_two=self.powers_of_two)


def _is_usual(quantizations: list[QuantParams], test: Callable[[QuantParams], object]) -> bool:
    """Whether over two thirds pass `test`. A few may be faulty, or pass it by chance."""
    return bool(quantizations) and float(np.mean([bool(test(params)) for params in quantizations])) > 2 / 3
