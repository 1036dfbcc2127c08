"""The ways in which an entry's file can be read as a tensor of a given shape."""

import math
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from tracediff.dumps.entries import Entry
from tracediff.support.arrays import Array, Shape, is_numeric, shape_text, subsample

_MOST_AXES = 5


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
        return layout_name(self.order)

    def arranged(self, stored: Array, shape: Shape) -> Array:
        return stored.reshape([shape[axis] for axis in self.order]).transpose(np.argsort(self.order).tolist())

    def real(self, values: Array) -> Array:
        if self.scale is None:
            return values
        with np.errstate(all="ignore"):
            return (values.astype(np.float32) - np.float32(self.zero_point)) * np.float32(self.scale)


def layout_name(order: tuple[int, ...]) -> str:
    if order == tuple(sorted(order)):
        return "NCHW"
    return "NHWC" if order == _channels_last(len(order)) else "".join(map(str, order))


def stored_values(entry: Entry) -> list[Array]:
    """The file as each type that it may hold, the likeliest first."""
    arrays = list(filter(is_numeric, entry.file.read(entry.dtypes)))
    return sorted(arrays, key=_is_implausible) if len(arrays) > 1 else arrays


def list_decodings(
    entry: Entry, arrays: list[Array], shape: Shape, dtype: np.dtype
) -> list[tuple[Decoding, Array]]:
    """Each way to read `arrays` as a tensor of this shape and type, with the values, not yet scaled."""
    found = []
    for array in arrays:
        if array.size != math.prod(shape) or not array.size:
            continue
        if dtype.kind != "f" and array.dtype.kind == "f" and len(arrays) > 1 and _is_implausible(array):
            continue
        is_wide = array.dtype.kind == "i" and array.dtype.itemsize > 2 and entry.file.is_raw
        if dtype.kind == "f" and is_wide and array.dtype.name != entry.dtypes[0]:
            continue  # the bits of a float rise with its value, so this reading would look plausible
        needs_scale = dtype.kind == "f" and array.dtype.kind in "iu" and entry.scale is None
        for order in _orders(entry, stated_shape(entry, array), shape):
            reading = Decoding(array.dtype.name, order, needs_scale, entry.scale, entry.zero_point or 0.0)
            found.append((reading, reading.arranged(array, shape)))
    return found


def stated_shape(entry: Entry, array: Array) -> Shape | None:
    if entry.shape is not None and math.prod(entry.shape) == array.size:
        return entry.shape
    return array.shape if array.ndim > 1 else None


def size_mismatch(entry: Entry, arrays: list[Array], tensor: str, shape: Shape) -> str:
    """Why `entry` is not `tensor`."""
    held = f"{entry.file.path.stat().st_size:,} bytes" if entry.file.is_raw else "no numbers"
    if arrays and not entry.file.is_raw:
        held = f"{arrays[0].size:,} values"
    return f"size mismatch: it holds {held}, but {tensor} is {shape_text(shape)}, {math.prod(shape):,} values"


def moved_axes(order: tuple[int, ...], shape: Shape) -> tuple[int, ...]:
    """Orders that differ only in axes of size 1 are the same."""
    return tuple(axis for axis in order if shape[axis] != 1)


def _channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1) if rank > 2 else tuple(range(rank))


def _orders(entry: Entry, stated: Shape | None, shape: Shape) -> list[tuple[int, ...]]:
    same, last = tuple(range(len(shape))), _channels_last(len(shape))
    usual = [same, last, *[(0, 3, 1, 2)] * (len(shape) == 4)]  # the last is for a channels-last model
    if "layout" in entry.mapped and entry.layout:
        given = tuple(map(int, entry.layout)) if entry.layout.isdigit() else usual[entry.layout == "NHWC"]
        return [given] if len(given) == len(shape) else []
    sizes = [size for size in stated or () if size != 1]
    long = moved_axes(same, shape)
    if stated and len(long) <= _MOST_AXES and sorted(sizes) == sorted(shape[axis] for axis in long):
        # A stated shape that is the tensor's own leaves no doubt, even if two of its sizes are equal.
        is_own = sizes == [shape[axis] for axis in long] and len(long) > 2
        others = [] if is_own else [_with_short_axes(order, shape) for order in permutations(long)]
        usual = [o for o in [*usual, *others] if [shape[axis] for axis in moved_axes(o, shape)] == sizes]
    distinct: dict[tuple[int, ...], tuple[int, ...]] = {}
    for order in usual:
        distinct.setdefault(moved_axes(order, shape), order)
    return list(distinct.values())


def _with_short_axes(order: tuple[int, ...], shape: Shape) -> tuple[int, ...]:
    pending = iter(order)
    return tuple(axis if size == 1 else next(pending) for axis, size in enumerate(shape))


def _is_implausible(array: Array) -> bool:
    """Bytes misread as floats are often absurdly small or large. Read with the wrong sign, codes wrap around."""
    values = subsample(array, 65536)
    if array.dtype.kind == "f":
        sizes = np.abs(values[np.isfinite(values) & (values != 0)].astype(np.float64))
        return bool(
            ((sizes < 1e-30) | (sizes > 1e20)).sum() > 0.05 * sizes.size and values.dtype.itemsize > 2
        )
    limits = np.iinfo(array.dtype)
    reach, middle = (limits.max - limits.min) // 16, (limits.max + limits.min + 1) // 2

    def crossing(below: int, above: int) -> int:
        lower, upper = (
            (values >= below - reach) & (values < below),
            (values > above) & (values <= above + reach),
        )
        return int(min(lower.sum(), upper.sum()))

    return crossing(limits.max, limits.min) > crossing(middle - 1, middle)
