"""Running statistics of a trace's tensors. Their size does not grow with the number of samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tracediff.numerics.levels import recover_step
from tracediff.support.arrays import Array, Shape, is_numeric
from tracediff.support.memory import split_into_chunks
from tracediff.support.progress import track
from tracediff.traces.trace import Trace

MOST_FREE_LEVELS = 4096  # more distinct values than this are counted only if they lie on a grid
_BYTES_PER_ELEMENT = 8  # the tensor, and the runtime's own copy


@dataclass
class TensorStats:
    """Of real values, where the trace knows a scale. The extremes and the levels are of the finite ones."""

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
        """The step that the values show. Those that repeat are better evidence for it."""
        if self.levels is None or not self.levels.size:
            return None
        return recover_step(self.levels.repeat(min(4, self.count // self.levels.size)))


def gather_statistics(
    trace: Trace, names: Sequence[str], max_memory: int | None, levels: bool = True
) -> dict[str, TensorStats]:
    """For those of `names` that hold numbers."""
    costs = {name: size * _BYTES_PER_ELEMENT for name, size in trace.sizes().items()}
    found: dict[str, TensorStats] = {}
    trace.will_read(names)
    for chunk in split_into_chunks(names, costs, max_memory):
        read = trace.reader(chunk)
        for sample in track(range(len(trace.samples)), "Reading tensors"):
            tensors = read(sample)
            for name in chunk:
                if is_numeric(values := tensors.get(name)) and values is not None:
                    if name not in found:
                        found[name] = TensorStats(values.shape, values.dtype.name)
                        found[name].levels = found[name].levels if levels else None
                    found[name].add(trace.real(name, values))
            del tensors
    return found
