"""Tests for values that are right but lie in other places: another order, stride, packing, type or tensor."""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import combinations, permutations

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array, Shape
from tracediff.base.errors import first_few
from tracediff.base.metrics import channel_rows, energy, snr_between, snr_db
from tracediff.diagnosis.causes.catalogue import LAYOUT, Cause, LayerCause
from tracediff.diagnosis.causes.layer_error import LayerError
from tracediff.measure.paired_traces import PairedTraces

# As a buffer is written, and as it is then read.
MISREAD_TYPES = [
    pair
    for types in ("int64 int32", "float32 float16", "float64 float32", "int32 float32", "int64 float32")
    for pair in permutations(types.split())
]
_ALIGNMENTS = (2, 4, 8, 16, 32, 64, 128, 256)
_PACKS = (4, 8, 16, 32, 2)
_PLACES = 1024  # that are compared
_MOST_RIVALS = 8
_UNPADDED = "Read the buffer with the strides that the runtime reports, or copy it without its padding."
_UNPACK = "Have the runtime convert this tensor to the plain layout (NCHW) before it is read."
_BY_NAME = "Bind the tensors by name, not by position, and check the order in which the converter lists them."

# The cause, and for some places in the float result, where the candidate has their values.
Placement = tuple[Cause, Array, Array]


def find_other_layout(layer: LayerError) -> LayerCause | None:
    expected, actual = layer.samples[0].replayed, layer.samples[0].unscaled
    if expected is None or not _is_scrambled(layer):
        return None
    return _name_fit(layer, _fit_placement(expected, actual, layer.axis) or _fit_other_tensor(layer))


def find_other_type(layer: LayerError) -> LayerCause | None:
    """Tested first, since misread bytes are often NaN."""
    expected, actual = layer.samples[0].replayed, layer.samples[0].unscaled
    if expected is None or not _is_scrambled(layer):
        return None
    return _name_fit(layer, fit_type(expected, actual))


def _is_scrambled(layer: LayerError) -> bool:
    """Values that share a large offset agree well even in the wrong places, so the offset does not count."""
    signal, error = layer.replayed.var() * layer.replayed.size, energy(layer.error)
    if not signal or layer.is_usual or snr_db(signal, error) >= thresholds.POOR_DB:
        return False
    is_only_coarse = layer.levels.is_declared and layer.energies[1] > thresholds.MOST * error
    return not is_only_coarse


def _name_fit(layer: LayerError, fit: tuple[Cause, float] | None) -> LayerCause | None:
    return fit and layer.name_match(*fit, "Read in that way, the values match float")


def reinterpret(values: Array, written: str, read: str) -> Array:
    """Write the values in one type, and read as many as those bytes give in another."""
    data = values.astype(written).tobytes()
    return np.frombuffer(data, read, len(data) // np.dtype(read).itemsize)


def name_other_type(written: str, read: str) -> Cause:
    advice = f"Convert the values to {read} before they are copied, or make both sides of that buffer use {written}."
    return LAYOUT.narrow("type", advice, meaning=f"its bytes are written as {written}, but read as {read}")


def fit_type(expected: Array, actual: Array) -> tuple[Cause, float] | None:
    """Find the type in which the bytes of `actual` hold the values `expected`, with the SNR that it gives."""
    for written, read in MISREAD_TYPES:
        restored = reinterpret(actual.ravel()[:_PLACES], read, written)[: min(_PLACES, expected.size)].astype(
            float
        )
        wanted = expected.ravel()[: restored.size].astype(float)
        if np.count_nonzero(wanted) > 2:
            is_whole = np.isfinite(restored)  # a NaN may have lost its bits on the way
            snr = snr_between(wanted[is_whole], restored[is_whole])
            if snr > thresholds.POOR_DB and is_whole.mean() > thresholds.NEARLY_ALL:
                return name_other_type(written, read), snr
    return None


def _fit_placement(expected: Array, actual: Array, axis: int) -> tuple[Cause, float] | None:
    """Of the placements that fit, name the first that none beats clearly."""
    fits, axis = [], axis % max(1, expected.ndim)
    views = [(expected, actual, axis)]
    if 0 < axis < expected.ndim - 1:  # the candidate may hold its channels last, and be read so
        views.append((np.moveaxis(expected, axis, -1), np.moveaxis(actual, axis, -1), expected.ndim - 1))
    for first, second, channels in views if expected.ndim else ():
        wanted, got = first.ravel(), second.ravel()
        for cause, ours, theirs in _list_placements(first, second, channels):
            inside = (ours < first.size) & (theirs < first.size)
            values, found = wanted[ours[inside]].astype(float), got[theirs[inside]]
            if np.count_nonzero(values) < thresholds.LEAST_FITTED_VALUES or not np.ptp(values):
                continue
            signal = energy(values)
            snr, in_place = (snr_db(signal, energy(v - found)) for v in (values, wanted[theirs[inside]]))
            if snr > max(thresholds.POOR_DB, in_place + thresholds.UNRELATED_DB):
                fits.append((cause, snr))
    best = max((snr for _, snr in fits), default=0)
    fit = next((fit for fit in fits if fit[1] > best - thresholds.CLEAR_DB), None)
    # Unrelated values of one distribution also agree once sorted, but only to about one part in their number.
    if fit is None and expected.size >= 16:
        snr = snr_between(np.sort(expected, None), np.sort(actual, None))
        least = max(0, snr_between(expected, actual)) + thresholds.UNRELATED_DB + 10 * np.log10(expected.size)
        return (LAYOUT, snr) if snr > least else None
    return fit


def _list_placements(expected: Array, actual: Array, axis: int) -> Iterator[Placement]:
    shape, size = expected.shape, expected.size
    places = np.arange(size) if size <= _PLACES else np.random.default_rng(0).integers(size, size=_PLACES)
    index = np.array(np.unravel_index(places, shape))
    for detail, how, advice, addresses in _list_storages(shape, index, axis):
        written = f"{how}, but are read as if they were not"
        read = f"{how} for the reader, but not for the writer"
        yield LAYOUT.narrow(detail, advice, meaning=written), places, addresses
        yield LAYOUT.narrow(detail, advice, meaning=read), addresses, places
    orders = [(a, np.arange(shape[a])[::-1], f"axis {a} is reversed") for a in range(len(shape))]
    ours, theirs = (channel_rows(values, axis) for values in (expected, actual))
    ours, theirs = (rows[:, :: rows.shape[1] // 256 | 1].astype(float) for rows in (ours, theirs))
    if ours.shape[1] >= 8 and len(ours) <= 4096:
        nearest = np.argmax(2 * theirs @ ours.T - np.square(ours).sum(axis=1), axis=1)
        if len(set(nearest)) == len(np.unique(ours, axis=0)):
            orders.append((axis, nearest, f"it has its channels in another order ({first_few(nearest)})"))
    for moved, order, how in orders:
        sources = [order[row] if a == moved else row for a, row in enumerate(index)]
        advice = (
            "Check the order in which this layer's result is written, and any Concat, Slice or Gather in it."
        )
        yield LAYOUT.narrow("order", advice, meaning=how), np.ravel_multi_index(sources, shape), places


def _list_storages(shape: Shape, index: Array, axis: int) -> Iterator[tuple[str, str, str, Array]]:
    """List ways to store a tensor: the cause's detail, meaning and advice, and the address of each `index`."""

    def address(order: Sequence[int]) -> Array:
        return np.asarray(np.ravel_multi_index(tuple(index[list(order)]), [shape[a] for a in order]))

    long = [a for a in range(len(shape)) if shape[a] > 1]
    for order in list(permutations(long))[1:] if len(long) <= 4 else ():
        axes = iter(order)
        whole = tuple(next(axes) if a in long else a for a in range(len(shape)))
        yield "axes", f"the axes are stored in the order {whole}", LAYOUT.advice, address(order)
    plain, area, channels = address(range(len(shape))), math.prod(shape[axis + 1 :]), shape[axis]
    for pack in _PACKS if area > 1 else ():
        group = plain // (area * channels) * -(-channels // pack) + index[axis] // pack
        how = f"the channels are packed in groups of {pack} (NC{pack}HW{pack})"
        yield "packed", how, _UNPACK, (group * area + plain % area) * pack + index[axis] % pack
    last = address([*(a for a in range(len(shape)) if a != axis), axis])
    runs = {math.prod(shape[a:]): plain for a in reversed(range(1, len(shape)))}
    for length, flat in [*runs.items(), *([(channels, last)] if area > 1 else [])]:
        what = "each pixel's channels" if flat is last else "rows" if length == shape[-1] else "planes"
        strides = {-(-length // size) * size for size in _ALIGNMENTS} | {
            length + size for size in (1, *_ALIGNMENTS[:6])
        }
        for stride in sorted(strides - {length}) if length < math.prod(shape) else ():
            how = f"{what} of {length} values are padded, and stored {stride} apart"
            yield "stride", how, _UNPADDED, flat // length * stride + flat % length


def _fit_other_tensor(layer: LayerError) -> tuple[Cause, float] | None:
    """Find the output, or the layer on the same inputs, whose values the candidate has here."""
    setup, tensor, own = layer.paired.setup, layer.tensor, layer.samples[0]
    outputs = setup.topology.outputs if tensor in setup.topology.outputs else ()
    near = [*outputs, *(name for source in setup.sources[tensor] for name in setup.readers.get(source, ()))]
    alike = [n for n in dict.fromkeys(near) if n != tensor and setup.sizes.get(n) == setup.sizes[tensor]]
    least = max(thresholds.POOR_DB, layer.snr_db + thresholds.UNRELATED_DB)
    for name, other in layer.read_others(alike[:_MOST_RIVALS]):
        if other.replayed is None or own.replayed is None or other.replayed.size != own.replayed.size:
            continue
        if (snr := snr_between(other.replayed.ravel(), own.unscaled.ravel())) > least:
            is_mutual = snr_between(own.replayed.ravel(), other.unscaled.ravel()) > least
            both = f"the {'outputs' if name in outputs else 'tensors'} {' and '.join(sorted([tensor, name]))}"
            how = f"{both} are swapped" if is_mutual else f"{tensor} holds the values of {name}"
            return LAYOUT.narrow("swapped", _BY_NAME, meaning=how), snr
    return None


def find_swapped_shapes(
    paired: PairedTraces, outputs: Collection[str], sample: int
) -> tuple[str, str] | None:
    """Among `outputs` of another shape, which have no layer to examine, find two that hold each other's values."""
    read = {name: paired.load(name, sample).read_real(name) for name in paired.setup.in_graph_order(outputs)}
    for (name, ours), (other, theirs) in combinations(read.items(), 2):
        crossed = [(ours[0], theirs[1]), (theirs[0], ours[1])] if ours and theirs else []
        if crossed and all(
            a.shape == b.shape and snr_between(a, b) > thresholds.UNRELATED_DB for a, b in crossed
        ):
            return name, f"the outputs {name} and {other} are swapped"
    return None
