"""Calibrate as onnxruntime's quantizer does, from the reference's values."""

import math
from collections import Counter

import numpy as np

from tracediff.diff.paired_traces import PairedTraces
from tracediff.support.arrays import Array

Ranges = dict[str, tuple[float, float]]

PERCENTILE = 99.99
_TAIL = 1 - PERCENTILE / 100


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
            name, finite = names[held], values[held][np.isfinite(values[held])]
            low, high = extremes[name]
            extremes[name] = float(finite.min(initial=low)), float(finite.max(initial=high))
            counts[name] += finite.size
            # Twice the tail, in case later samples are longer.
            kept = math.ceil(2 * _TAIL * finite.size * len(samples)) + 1
            largest[name] = _take_largest(np.concatenate([largest[name], np.abs(finite)]), kept)
    percentiles = {}
    for name, (low, high) in extremes.items():
        limit = float(_take_largest(largest[name], int(_TAIL * counts[name]) + 1).min(initial=np.inf))
        percentiles[name] = max(low, -limit), min(high, limit)
    return extremes, percentiles


def _take_largest(values: Array, count: int) -> Array:
    return np.partition(values, -count)[-count:].copy() if count < values.size else values
