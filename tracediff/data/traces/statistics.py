"""Running statistics of a trace's tensors. Their size does not grow with the number of samples."""

import math
from dataclasses import dataclass, field

import numpy as np

from tracediff.base.arrays import Array, Shape, is_numeric
from tracediff.base.levels import recover_step
from tracediff.data.traces.trace import Trace

MOST_FREE_LEVELS = 4096  # more distinct values than this are counted only if they lie on a grid


@dataclass
class TensorStats:
    """One tensor's statistics, dequantized if its scale is known. Extremes and levels leave out NaN and infinity."""

    shape: Shape  # in the first sample
    dtype: str  # as stored
    levels: Array | None = field(default_factory=lambda: np.empty(0, np.float32))  # None: too many
    count: int = 0
    zeros: int = 0
    nans: int = 0
    infinities: int = 0
    low: float = math.inf
    high: float = -math.inf

    def add(self, values: Array) -> None:
        is_finite = np.isfinite(values)
        finite = values if is_finite.all() else values[is_finite]
        nans = 0 if finite is values else int(np.isnan(values).sum())
        self.count += values.size
        self.zeros += int(np.count_nonzero(values == 0))
        self.nans += nans
        self.infinities += values.size - finite.size - nans
        if not finite.size:
            return
        self.low, self.high = min(self.low, float(finite.min())), max(self.high, float(finite.max()))
        if self.levels is not None:
            self.levels = np.union1d(self.levels, np.unique(finite))
            if self.levels.size > MOST_FREE_LEVELS and not self.step():
                self.levels = None

    def holds_whole_numbers(self) -> bool:
        if np.dtype(self.dtype).kind != "f" and self.levels is None:
            return True
        return self.levels is not None and bool((self.levels == np.rint(self.levels)).all())

    def step(self) -> float | None:
        """Estimate the quantization step from the distinct values. Repeats count as more evidence."""
        if self.levels is None or not self.levels.size:
            return None
        return recover_step(self.levels.repeat(min(4, self.count // self.levels.size)))


def gather_statistics(
    trace: Trace, max_memory: int | None, count_levels: bool = True
) -> dict[str, TensorStats]:
    """Read the whole trace, and sum up each tensor that holds numbers."""
    statistics: dict[str, TensorStats] = {}
    for _, chunk, tensors in trace.stream(trace.names, max_memory, "Reading tensors"):
        for name in (name for name in chunk if is_numeric(tensors.get(name))):
            levels = np.empty(0, np.float32) if count_levels else None
            first = TensorStats(tensors[name].shape, tensors[name].dtype.name, levels)
            statistics.setdefault(name, first).add(trace.real(name, tensors[name]))
    return statistics
