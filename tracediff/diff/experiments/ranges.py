"""Calibrate as onnxruntime's quantizer does, from the reference's values."""

import math
from collections import Counter

import numpy as np

from tracediff.diff.paired_traces import PairedTraces
from tracediff.support.arrays import Array, subsample

Ranges = dict[str, tuple[float, float]]

PERCENTILE = 99.99
_TAIL = 1 - PERCENTILE / 100
_PROBED = 8192


def gather_ranges(paired: PairedTraces, tensors: list[str], samples: list[int]) -> tuple[Ranges, Ranges]:
    """Find each tensor's extremes; and the same, held within a percentile of its values' sizes."""
    names = {paired.setup.pairs[name].reference_tensor: name for name in tensors}
    extremes, counts = dict.fromkeys(tensors, (0.0, 0.0)), Counter[str]()
    largest: dict[str, Array] = dict.fromkeys(tensors, np.zeros(0, np.float32))
    stream = paired.sides.reference.stream(
        list(names), paired.sides.options.max_memory, "Calibrating", samples
    )
    for _, chunk, values in stream:
        for held in chunk:
            name, finite = names[held], values[held]
            if not np.isfinite(ends := [finite.min(initial=0), finite.max(initial=0)]).all():
                finite = finite[np.isfinite(finite)]
                ends = [finite.min(initial=0), finite.max(initial=0)]
            extremes[name] = min(float(ends[0]), extremes[name][0]), max(float(ends[1]), extremes[name][1])
            counts[name] += finite.size
            # Twice the tail, in case later samples are longer.
            kept = math.ceil(2 * _TAIL * finite.size * len(samples)) + 1
            largest[name] = _take_largest(np.concatenate([largest[name], _find_tail(finite, kept)]), kept)
    percentiles = {}
    for name, (low, high) in extremes.items():
        limit = float(_take_largest(largest[name], int(_TAIL * counts[name]) + 1).min(initial=np.inf))
        percentiles[name] = max(low, -limit), min(high, limit)
    return extremes, percentiles


def _find_tail(values: Array, count: int) -> Array:
    """The sizes of at least the `count` largest values, or all but surely so. Sorting them all would take long."""
    if values.size < 2 * _PROBED or (rank := 2 * count * _PROBED // values.size + 32) > _PROBED // 4:
        return np.abs(values).ravel()
    floor = _take_largest(np.abs(subsample(values, _PROBED)), rank).min()
    return np.concatenate([values[values > floor], -values[values < -floor], np.full(count, floor)])


def _take_largest(values: Array, count: int) -> Array:
    return np.sort(values)[-count:].copy()
