"""Decode a dump's file as a tensor: choose its type and order of axes, and read or fit its scale and zero point."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from tracediff.base.arrays import Array, Shape, is_numeric, subsample
from tracediff.base.layout import arrange, is_regrouping, list_axis_orders, without_ones
from tracediff.base.levels import QuantParams
from tracediff.base.metrics import energy
from tracediff.pairing.values.entries import CODES, Entry
from tracediff.pairing.values.reference import SampledReference
from tracediff.pairing.values.sample import ValueSample, take_sample

_KEPT = 0.7  # of the values, in a fit; the rest may be the layer's fault
_RECTIFIED = 0.1  # so many exact zeros, and nothing below them, come from a Relu
_FEW_LEVELS = 32
_LOOSE = 0.1  # of the energy, left unexplained
OFF_LEVEL = 0.05  # of a step


@dataclass(frozen=True)
class Decoding:
    """The file holds the tensor as `dtype`, transposed by `order`."""

    dtype: str
    order: tuple[int, ...]
    needs_scale: bool = False  # integers that stand for real values, by a scale that the dump does not give
    scale: float | None = None
    zero_point: float = 0.0

    @property
    def layout(self) -> str:
        if self.order == tuple(sorted(self.order)):
            return "NCHW"
        return "NHWC" if self.order == _channels_last(len(self.order)) else "".join(map(str, self.order))

    def with_params(self, scale: float, zero_point: float) -> "Decoding":
        """Set the scale, and the zero point within the codes' range: beyond it, that would hide an offset."""
        limits = np.iinfo(self.dtype)
        return replace(self, scale=scale, zero_point=float(np.clip(zero_point, limits.min, limits.max)))

    def quantize(self, values: Array) -> Array:
        return np.rint(values / (self.scale or 1.0) + self.zero_point)

    def dequantize(self, values: Array) -> Array:
        if self.scale is None:
            return values
        with np.errstate(all="ignore"):
            return (values.astype(np.float32) - np.float32(self.zero_point)) * np.float32(self.scale)


def read_arrays(entry: Entry) -> list[Array]:
    """Read the entry's file as each type that it may hold, the likeliest first."""
    arrays = list(filter(is_numeric, entry.file.read(entry.dtypes)))
    return sorted(arrays, key=_is_implausible) if len(arrays) > 1 else arrays


def list_decodings(
    entry: Entry, arrays: list[Array], shape: Shape, dtype: np.dtype
) -> list[tuple[Decoding, Array]]:
    """List each way to read `arrays` as a tensor of this shape and type, with its unscaled values."""
    decodings = []
    for array in arrays:
        if array.size != math.prod(shape) or not array.size:
            continue
        if dtype.kind != "f" and array.dtype.kind == "f" and len(arrays) > 1 and _is_implausible(array):
            continue
        is_wide = array.dtype.kind == "i" and array.dtype.itemsize > 2 and entry.file.is_raw
        if dtype.kind == "f" and is_wide and array.dtype.name != entry.dtypes[0]:
            continue  # the bits of a float rise with its value, so this decoding would look plausible
        needs_scale = dtype.kind == "f" and array.dtype.kind in "iu" and entry.scale is None
        for order in _list_axis_orders(entry, entry.find_shape(array), shape):
            decoding = Decoding(array.dtype.name, order, needs_scale, entry.scale, entry.zero_point or 0.0)
            decodings.append((decoding, arrange(array, shape, order)))
    return decodings


def drop_unit_axes(order: tuple[int, ...], shape: Shape) -> tuple[int, ...]:
    """Leave out the axes of size 1, since their position does not change the order of the values."""
    return tuple(axis for axis in order if shape[axis] != 1)


def _channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1) if rank > 2 else tuple(range(rank))


def _list_axis_orders(entry: Entry, stated: Shape | None, shape: Shape) -> list[tuple[int, ...]]:
    same, last = tuple(range(len(shape))), _channels_last(len(shape))
    usual = (
        [same, last, (0, 3, 1, 2)] if len(shape) == 4 else [same, last]
    )  # the third: a channels-last model
    if "layout" in entry.mapped and entry.layout:
        named = last if entry.layout == "NHWC" else same
        given = tuple(map(int, entry.layout)) if entry.layout.isdigit() else named
        return [given] if len(given) == len(shape) else []
    if stated and (others := list_axis_orders(shape, stated)):
        # A stated shape that is the tensor's own settles the order, even if two of its sizes are equal.
        sizes = without_ones(stated)
        orders = usual if sizes == without_ones(shape) and len(sizes) > 2 else usual + others
        usual = [order for order in orders if without_ones(tuple(shape[axis] for axis in order)) == sizes]
    elif stated:
        usual = [order for order in usual if is_regrouping(stated, tuple(shape[a] for a in order))] or usual

    distinct: dict[tuple[int, ...], tuple[int, ...]] = {}
    for order in usual:
        distinct.setdefault(drop_unit_axes(order, shape), order)
    return list(distinct.values())


def _is_implausible(array: Array) -> bool:
    """Whether bytes look misread: as floats of absurd size, or as codes that wrap around with the wrong sign."""
    values = subsample(array, 65536)
    if array.dtype.kind == "f":
        sizes = np.abs(values[np.isfinite(values) & (values != 0)].astype(np.float64))
        absurd = (sizes < 1e-30) | (sizes > 1e20)
        return bool(absurd.sum() > 0.05 * sizes.size and values.dtype.itemsize > 2)
    if array.dtype.kind == "b":
        return False
    limits = np.iinfo(array.dtype)
    reach, middle = (limits.max - limits.min) // 16, (limits.max + limits.min + 1) // 2

    def crossing(below: int, above: int) -> int:
        lower = (values >= below - reach) & (values < below)
        upper = (values > above) & (values <= above + reach)
        return int(min(lower.sum(), upper.sum()))

    return crossing(limits.max, limits.min) > crossing(middle - 1, middle)


@dataclass(frozen=True)
class Pairing:
    """A dump's entry, decoded in one way as one tensor of the reference."""

    entry: Entry
    tensor: str
    decoding: Decoding
    sampled: ValueSample  # real values, or codes where the scale is still to be found
    matched_by: str = "value"

    @property
    def is_real(self) -> bool:
        return bool(self.decoding.scale) or not self.decoding.needs_scale

    def with_scale(self, decoding: Decoding, codes: Array) -> "Pairing":
        return replace(self, decoding=decoding, sampled=ValueSample(decoding.dequantize(codes)))

    def likeness_db(self, target: ValueSample | None) -> float:
        return target.likeness_db(self.sampled) if target else 0.0

    def fit_db(self, target: ValueSample | None) -> float:
        """The plain SNR; for codes, that under the best scale."""
        if target is None or self.decoding.needs_scale:
            return self.agreement_db(target)
        return target.closeness_db(self.sampled)

    def agreement_db(self, target: ValueSample | None) -> float:
        return target.agreement_db(self.sampled, not self.decoding.needs_scale) if target else 0.0


class Decoder:
    """Decodes entries as the reference's tensors, and learns which types and layouts are usual in the dump."""

    def __init__(self, reference: SampledReference) -> None:
        self._reference = reference
        self.arrays = lru_cache(maxsize=4)(read_arrays)
        self._shapes: dict[Entry, dict[int, Shape | None]] = {}
        self._sampled: dict[tuple[Entry, Shape, str], list[tuple[Decoding, ValueSample]]] = {}
        self._plausible: dict[Entry, set[str]] = {}  # types
        # What the values have confirmed so far. A broken layer confirms nothing, and is read like the others.
        self._layouts = Counter[tuple[int, bool | None, str]]()
        self._types = Counter[tuple[str, int]]()
        self._exact_types = Counter[str]()

    def list_shapes(self, entry: Entry) -> dict[int, Shape | None]:
        """Map each number of values that the file may hold to the shape that it states."""
        if entry not in self._shapes:
            self._shapes[entry] = {array.size: entry.find_shape(array) for array in self.arrays(entry)}
        return self._shapes[entry]

    def has_size(self, entry: Entry, tensor: str) -> bool:
        return self._reference.size(tensor) in self.list_shapes(entry)

    def has_shape(self, entry: Entry, tensor: str) -> bool:
        """Whether the file has the tensor's size, and any shape that it states is the tensor's in some layout."""
        if not self.has_size(entry, tensor):
            return False
        shape, stated = self._reference.shapes[tensor], self.list_shapes(entry)[self._reference.size(tensor)]
        orders = _list_axis_orders(entry, stated, shape) if stated else ()
        return not stated or any(is_regrouping(stated, tuple(shape[axis] for axis in o)) for o in orders)

    def has_own_shape(self, entry: Entry, tensor: str) -> bool:
        stated = self.list_shapes(entry).get(self._reference.size(tensor))
        return without_ones(stated or ()) == without_ones(self._reference.shapes[tensor])

    def list_pairings(self, entry: Entry, tensor: str) -> list[Pairing]:
        """List every way to decode `entry` as `tensor`, with the dump's usual type and layout first."""
        if not self.has_size(entry, tensor):
            return []
        shape, dtype = self._reference.shapes[tensor], self._reference.dtypes[tensor]
        if (key := (entry, shape, dtype.kind)) not in self._sampled:
            decodings = list_decodings(entry, self.arrays(entry), shape, dtype)
            self._plausible[entry] = {a.dtype.name for a in self.arrays(entry) if not _is_implausible(a)}
            self._sampled[key] = [(d, ValueSample(d.dequantize(take_sample(a)))) for d, a in decodings]
        pairings = [Pairing(entry, tensor, decoding, sampled) for decoding, sampled in self._sampled[key]]
        return (
            sorted(pairings, key=self._count_confirmations, reverse=True) if len(pairings) > 1 else pairings
        )

    def score(self, entry: Entry, tensor: str, target: ValueSample | None) -> float:
        """Measure how well the entry agrees with `target`, in the best way to read it as this tensor."""
        return max((p.agreement_db(target) for p in self.list_pairings(entry, tensor)), default=0.0)

    def list_alike(self, entry: Entry) -> list[str]:
        """List the few tensors whose values in the reference are most like the entry's."""
        shapes = (name for name in self._reference.one_of_each_shape if self.has_shape(entry, name))
        pairings = (pairing for name in shapes for pairing in self.list_pairings(entry, name))
        alike = (name for p in pairings for name in self._reference.list_alike(p.tensor, p.sampled))
        return list(dict.fromkeys(alike))

    def choose(self, entry: Entry, tensor: str, target: ValueSample | None) -> Pairing | None:
        """Choose a file's type and layout: the dump's usual ones, unless others fit `target` much better."""
        pairings = self.list_pairings(entry, tensor)
        if not (pairings and target):
            return pairings[0] if pairings else None
        usual, best = pairings[0], max(pairings, key=lambda pairing: pairing.likeness_db(target))
        return best if best.likeness_db(target) >= usual.likeness_db(target) + target.chance_db else usual

    def choose_each(
        self, entries: Iterable[Entry], tensor: str, target: ValueSample | None
    ) -> Iterator[Pairing]:
        return filter(None, (self.choose(entry, tensor, target) for entry in entries))

    def has_usual_type(self, pairing: Pairing) -> bool:
        is_open = pairing.entry.file.is_raw and self._types
        return not is_open or self._types[_classify(pairing.decoding.dtype)] > 0

    def has_credible_type(self, pairing: Pairing) -> bool:
        """Whether the type is usual. A truncated file of floats has the size of a whole one of narrower numbers."""
        is_integer = self._reference.dtypes[pairing.tensor].kind != "f"
        is_likeliest = _classify(pairing.decoding.dtype) == _classify(pairing.entry.dtypes[0])
        return is_integer or is_likeliest or self.has_usual_type(pairing)

    def learn(self, pairing: Pairing, target: ValueSample | None) -> float:
        """If the values confirm the pairing, count its type and layout as usual, and return its likeness."""
        if not target or pairing.likeness_db(target) < 2 * target.chance_db:
            return 0.0
        self._types[_classify(pairing.decoding.dtype)] += 1
        self._exact_types[pairing.decoding.dtype] += 1
        if len({other.decoding.order for other in self.list_pairings(pairing.entry, pairing.tensor)}) > 1:
            self._layouts.update(self._list_layout_keys(pairing))
        return pairing.likeness_db(target)

    def _count_confirmations(self, pairing: Pairing) -> tuple[int, ...]:
        decoding = pairing.decoding
        layouts = [self._layouts[key] for key in self._list_layout_keys(pairing)]
        is_hinted = decoding.layout == pairing.entry.layout and len(decoding.order) == 4
        exact = self._exact_types[decoding.dtype] if decoding.dtype in self._plausible[pairing.entry] else -1
        return self._types[_classify(decoding.dtype)], *layouts, is_hinted, exact

    def _list_layout_keys(self, pairing: Pairing) -> list[tuple[int, bool | None, str]]:
        """List where a layout counts: among the tensors of its family (convolutional or not), and all of its rank."""
        is_convolutional = self._reference.topology.channel_axis(pairing.tensor) == 1
        rank, layout = len(pairing.decoding.order), pairing.decoding.layout
        return [(rank, is_convolutional, layout), (rank, None, layout)]

    def decode(self, pairing: Pairing) -> Array:
        shape, dtype = self._reference.shapes[pairing.tensor], self._reference.dtypes[pairing.tensor]
        return decode_tensor(self.arrays(pairing.entry), pairing.decoding, shape, dtype)


def decode_tensor(arrays: list[Array], decoding: Decoding, shape: Shape, dtype: np.dtype) -> Array:
    """Bring a file into `shape` and `dtype`. Codes with no scale, and real values for labels, keep their type."""
    stored = next((array for array in arrays if array.dtype.name == decoding.dtype), arrays[0])
    values = decoding.dequantize(arrange(stored, shape, decoding.order))
    with np.errstate(all="ignore"):
        converted = values.astype(dtype, order="C", copy=False)
    is_exact = dtype.kind == "f" or np.array_equal(converted, values)
    return converted if is_exact and not (decoding.needs_scale and decoding.scale is None) else values


def _classify(dtype: str) -> tuple[str, int]:
    """Reduce a type to its kind and width, since signed and unsigned codes mix in one dump."""
    return "float" if "float" in dtype else "int", np.dtype(dtype).itemsize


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
