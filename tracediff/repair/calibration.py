"""The values that each quantizer has to hold, and the scales and zero points that suit them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tracediff.graph.quantized import StoredValue
from tracediff.numerics.levels import QuantParams, code_range
from tracediff.numerics.masks import find_masked
from tracediff.numerics.metrics import channel_rows, energy
from tracediff.support.arrays import Array

INTEGER_TYPES = ("int8", "uint8", "int16", "uint16")  # those whose ranges are fitted again

_SMALLEST_SCALE = 1e-12


@dataclass(frozen=True)
class Conventions:
    """What the target hardware may rely on, and a repair must therefore keep."""

    powers_of_two: bool = False
    centred: frozenset[str] = frozenset()  # the types whose zero point is always the middle code

    @classmethod
    def of(cls, quantizations: list[QuantParams]) -> "Conventions":
        powers_of_two = _is_usual(quantizations, lambda params: (np.frexp(params.scale)[0] == 0.5).all())
        dtypes = {params.dtype for params in quantizations}
        centred = (d for d in dtypes if _is_usual([p for p in quantizations if p.dtype == d], is_centred))
        return cls(powers_of_two, frozenset(centred))

    def widened(self) -> "Conventions":
        return replace(self, centred=frozenset(dtype.replace("8", "16") for dtype in self.centred))


def _is_usual(quantizations: list[QuantParams], test: Callable[[QuantParams], object]) -> bool:
    """Whether over two thirds pass `test`. A few may be faulty, or pass it by chance."""
    return bool(quantizations) and float(np.mean([bool(test(params)) for params in quantizations])) > 2 / 3


def is_centred(params: QuantParams) -> bool:
    codes = params.code_range
    return codes is not None and bool((params.zero_point == (sum(codes) + 1) // 2).all())


def int8_reach(stored: StoredValue) -> float:
    """The largest code of int8 weights; 0 for any other type."""
    if stored.params is None or stored.params.dtype != "int8":
        return 0.0
    return float(max(int(stored.codes.max(initial=0)), -int(stored.codes.min(initial=0))))


def fit_range(
    low: Array | float, high: Array | float, dtype: str, rules: Conventions, reach: int | None = None
) -> QuantParams:
    """Fit the smallest scale that holds `low`, zero and `high`, with codes within `reach` of the middle one."""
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
    zero_point = np.full(scale.shape, middle) if is_fixed else np.rint(first - low / scale).clip(first, last)
    return QuantParams(np.asarray(scale, np.float32), np.asarray(zero_point, np.float32), dtype)


def round_to_params(values: Array, params: QuantParams | None) -> Array:
    return values if params is None else params.dequantize(params.quantize(values))


def fit_weight_params(
    values: Array, like: QuantParams, axis: int | None, powers_of_two: bool, reach: int | None = None
) -> QuantParams:
    """Fit parameters of the same type as `like`, with one scale for each slice along `axis`, or one in all."""
    rules = Conventions(powers_of_two, frozenset([like.dtype] if is_centred(like) else []))
    rows = values.ravel() if axis is None else channel_rows(values, axis)
    params = fit_range(rows.min(axis=-1), rows.max(axis=-1), like.dtype, rules, reach)
    params = replace(params, axis=axis or 0)
    if powers_of_two and not reach:  # rounding a scale up can waste most of a bit
        finer = replace(params, scale=params.scale / 2)
        return min(params, finer, key=lambda option: energy(round_to_params(values, option) - values))
    return params


def fit_block_params(values: Array, like: QuantParams, dtype: str, size: int) -> QuantParams:
    """Fit a scale to each `size` weights along the axis of `like`, and keep its symmetry."""
    starts = np.arange(0, values.shape[like.axis], size)
    low, high = (extreme.reduceat(values, starts, like.axis) for extreme in (np.minimum, np.maximum))
    params = fit_range(low, high, dtype, Conventions(centred=frozenset([dtype] if is_centred(like) else [])))
    if is_centred(like):  # there is one more code below zero, and a signed scale gives it to the larger end
        first, last = code_range(dtype)
        peak = np.where(high > -low, high, low)
        params = replace(params, scale=np.where(peak, 2 * peak / (first - last - 1), 1).astype(np.float32))
    return replace(params, axis=like.axis, block_size=size)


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
        flat = _soften_mask(flat[: np.searchsorted(flat, np.inf)])
        ranks = np.arange(flat.size)
        if flat.size > _BULK + 2 * _TAIL:
            bulk = np.linspace(_TAIL, flat.size - _TAIL - 1, _BULK).astype(int)
            ranks = np.concatenate([ranks[:_TAIL], bulk, ranks[-_TAIL:]])
        if flat.size:
            self.values.append(flat[ranks])
            self.counts.append(np.gradient(ranks) if flat.size > 1 else np.ones(1))


def _soften_mask(ordered: Array) -> Array:
    """Raise a mask to just below the other sorted values. Its own size would take up the whole range."""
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

    def fit_wide(self, dtype: str, rules: Conventions, room: float = 1.0) -> QuantParams:
        """Fit a range that clips nothing."""
        return fit_range(self.low * room, self.high * room, dtype, rules)

    def fit_tight(self, dtype: str, rules: Conventions) -> QuantParams:
        """Fit a range that clips the rarest values for a finer step, where that lowers the squared error."""

        def params(low: float, high: float) -> QuantParams:
            return fit_range(self.low * low, self.high * high, dtype, rules)

        both = min(_SHRINKS, key=lambda share: self.error(params(share, share)))
        high = min(_SHRINKS, key=lambda share: self.error(params(both, share)))
        return min((params(share, high) for share in _SHRINKS), key=self.error)


def _extend_peak(peaks: Sequence[float] | Array) -> float:
    """Add a margin to the largest peak, wider where the peaks are few and differ. A negative peak gets none."""
    largest = float(max(peaks))
    return largest + min(max(largest, 0) / 2, 2 * float(np.std(peaks)) / np.sqrt(len(peaks)))
