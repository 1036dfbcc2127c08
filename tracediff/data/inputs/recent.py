"""Remember the samples that were read last, since both models and every experiment ask for the same ones."""

import threading
from collections.abc import Callable, Hashable

from tracediff.base.arrays import Tensors

_MOST_BYTES = 64 << 20  # a hundred images of 224x224


class RecentSamples:
    def __init__(self) -> None:
        self._held, self._bytes, self._lock = dict[Hashable, Tensors](), 0, threading.Lock()

    def load(self, key: Hashable, read: Callable[[], Tensors]) -> Tensors:
        values = self._held.get(key) or read()
        with self._lock:
            self._bytes += _count_bytes(values) - _count_bytes(self._held.pop(key, {}))
            self._held[key] = values
            while self._bytes > _MOST_BYTES:
                self._bytes -= _count_bytes(self._held.pop(next(iter(self._held))))
        return values


def _count_bytes(values: Tensors) -> int:
    return sum(getattr(array, "nbytes", 0) for array in values.values())
