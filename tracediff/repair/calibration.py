"""The values that each quantizer has to hold, and the scales and zero points that suit them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tracediff.numerics.levels import QuantParams, code_range
from tracediff.numerics.masks import find_masked
from tracediff.numerics.metrics import channel_rows, energy
from tracediff.repair.quantizers import is_usual
from tracediff.support.arrays import Array

_SMALLEST_SCALE = 1e-12


@dataclass(frozen=True)
class Conventions:
    """What the target hardware may rely on, and a repair must therefore keep."""

    powers_of_two: bool = False
    centred: frozenset[str] = frozenset()  # the types whose zero point is always the middle code

    @classmethod
    def of(cls, all_params: list[QuantParams]) -> "Conventions":
        by_type = {
            params.dtype: [other for other in all_params if other.dtype == params.dtype]
            for params in all_params
        }
        return cls(
            is_usual(all_params, lambda params: (np.frexp(params.scale)[0] == 0.5).all()),
            frozenset(dtype for dtype, alike in by_type.items() if is_usual(alike, is_centred)),
        )

    def widened(self) -> "Conventions":
        return replace(self, centred=frozenset(dtype.replace("8", "16") for dtype in self.centred))


def is_centred(params: QuantParams) -> bool:
    return params.code_range is not None and bool(
        (params.zero_point == (sum(params.code_range) + 1) // 2).all()
    )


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


def round_to_params(values: Array, params: QuantParams | None) -> Array:
    return values if params is None else params.dequantize(params.quantize(values))


def fit_weight_params(
    values: Array, like: QuantParams, axis: int | None, powers_of_two: bool, reach: int | None = None
) -> QuantParams:
    """A grid of the same type as `like`, with one scale for each slice along `axis`, or one in all."""
    rules = Conventions(powers_of_two, frozenset([like.dtype] if is_centred(like) else []))
    rows = values.ravel() if axis is None else channel_rows(values, axis)
    params = replace(
        fit_range(rows.min(axis=-1), rows.max(axis=-1), like.dtype, rules, reach), axis=axis or 0
    )
    if powers_of_two and not reach:  # rounding a scale up can waste most of a bit
        finer = replace(params, scale=params.scale / 2)
        return min(params, finer, key=lambda option: energy(round_to_params(values, option) - values))
    return params


_BULK, _TAIL = 512, 64  # values kept from each sample: evenly by rank, and at each extreme
_SHRINKS = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3)
_MASKED_DEPTH = 16.0  # this far below the other values, Softmax still gives nothing


@dataclass
class QuantileSketch:
    """A small stand-in for a tensor's values on many samples. Each kept value stands for `counts` others."""

    values: list[Array] = field(default_factory=list)
    counts: list[Array] = field(default_factory=list)

    def add(self, values: Array) -> None:
        flat = np.sort(values, axis=None).astype(np.float32, copy=False)
        flat = _soften_mask(flat[: np.searchsorted(flat, np.inf)])
        places = np.arange(flat.size)
        if flat.size > _BULK + 2 * _TAIL:
            bulk = np.linspace(_TAIL, flat.size - _TAIL - 1, _BULK).astype(int)
            places = np.concatenate([places[:_TAIL], bulk, places[-_TAIL:]])
        if flat.size:
            self.values.append(flat[places])
            self.counts.append(np.gradient(places) if flat.size > 1 else np.ones(1))


def _soften_mask(ordered: Array) -> Array:
    """Raise a mask to just below the other sorted values. Its own size would take up the whole range."""
    rest = ordered[~find_masked(ordered)]
    return np.maximum(ordered, rest[0] - _MASKED_DEPTH) if rest.size else rest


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

        def params(low: float, high: float) -> QuantParams:
            return fit_range(self.low * low, self.high * high, dtype, rules)

        both = min(_SHRINKS, key=lambda share: self.error(params(share, share)))
        high = min(_SHRINKS, key=lambda share: self.error(params(both, share)))
        return min((params(share, high) for share in _SHRINKS), key=self.error)


def _reach(peaks: Sequence[float]) -> float:
    """The largest of the samples' peaks, and more as they are few and differ. Below zero it stays there."""
    largest = float(max(peaks))
    return largest + min(max(largest, 0) / 2, 2 * float(np.std(peaks)) / np.sqrt(len(peaks)))
