"""Choose scales and zero points, in the manner of the quantizer that made the model."""

from dataclasses import dataclass, replace

import numpy as np

from tracediff.graph.quantized import QuantParams, code_range
from tracediff.numerics.metrics import channel_rows, energy
from tracediff.repair.quantizers import is_usual
from tracediff.support.arrays import Array

# The widest codes at which two products with uint8 values still fit a 16-bit sum.
SEVEN_BIT_REACH = 64

_SMALLEST_SCALE = 1e-12


@dataclass(frozen=True)
class Conventions:
    """What the target hardware may rely on, and a repair must therefore keep."""

    powers_of_two: bool = False
    centred: frozenset[str] = frozenset()  # the types whose zero point is always the middle code

    @classmethod
    def of(cls, grids: list[QuantParams]) -> "Conventions":
        by_type = {grid.dtype: [other for other in grids if other.dtype == grid.dtype] for grid in grids}
        return cls(
            is_usual(grids, lambda grid: (np.frexp(grid.scale)[0] == 0.5).all()),
            frozenset(dtype for dtype, alike in by_type.items() if is_usual(alike, is_centred)),
        )

    def widened(self) -> "Conventions":
        return replace(self, centred=frozenset(dtype.replace("8", "16") for dtype in self.centred))


def is_centred(grid: QuantParams) -> bool:
    return grid.code_range is not None and bool((grid.zero_point == (sum(grid.code_range) + 1) // 2).all())


def fit_range(
    low: Array | float, high: Array | float, dtype: str, rules: Conventions, reach: int | None = None
) -> QuantParams:
    """The finest grid that holds `low`, zero and `high`, with codes within `reach` of the middle one."""
    low, high = np.minimum(low, 0, dtype=np.float64), np.maximum(high, 0, dtype=np.float64)
    first, last = code_range(dtype)
    middle = (first + last + 1) // 2
    if reach:
        first, last = middle - reach, middle + reach
    is_fixed = dtype in rules.centred
    scale = np.maximum(-low, high) / (last - middle) if is_fixed else (high - low) / (last - first)
    scale = np.where(scale > 0, np.maximum(scale, _SMALLEST_SCALE), 1.0)
    if rules.powers_of_two:
        scale = np.exp2(np.ceil(np.log2(scale)))
    zero_point = (
        np.full(scale.shape, middle) if is_fixed else np.clip(np.rint(first - low / scale), first, last)
    )
    return QuantParams(np.asarray(scale, np.float32), np.asarray(zero_point, np.float32), dtype)


def round_to_params(values: Array, grid: QuantParams | None) -> Array:
    return values if grid is None else grid.dequantize(grid.quantize(values))


def fit_weight_params(
    values: Array, like: QuantParams, axis: int | None, powers_of_two: bool, reach: int | None = None
) -> QuantParams:
    """A grid of the same type as `like`, with one scale for each slice along `axis`, or one in all."""
    rules = Conventions(powers_of_two, frozenset([like.dtype] if is_centred(like) else []))
    rows = values.ravel() if axis is None else channel_rows(values, axis)
    grid = replace(fit_range(rows.min(axis=-1), rows.max(axis=-1), like.dtype, rules, reach), axis=axis or 0)
    if powers_of_two and not reach:  # rounding a scale up can waste most of a bit
        finer = replace(grid, scale=grid.scale / 2)
        return min(grid, finer, key=lambda option: energy(round_to_params(values, option) - values))
    return grid
