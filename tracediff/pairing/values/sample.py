"""How well two tensors agree, judged on a fixed sample of their elements."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Generic, TypeVar

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array
from tracediff.base.masks import find_signal

_CAP_DB = 60.0
_SIZE, _SKETCH = 8192, 512
_FEW = 8  # values; so few correlate by chance
# A layer and its activation are in the same order too, so that evidence must lose to a plain fit.
_ORDER_CAP_DB, _ORDER_PENALTY_DB = thresholds.POOR_DB - 1, thresholds.BETTER_PAIR_DB
K = TypeVar("K")

SHORTLIST_LENGTH = 8


def take_sample(array: Array) -> Array:
    chosen = array.flat[_choose_indices(array.size)] if array.size > _SIZE else array.ravel()
    with np.errstate(all="ignore"):
        return chosen.astype(np.float32)


class ValueSample:
    def __init__(self, array: Array) -> None:
        values = take_sample(array)
        self.values = np.where(find_signal(values), values, 0)  # misread bytes are absurd too
        self.size, self._finite = values.size, ~np.isnan(values)
        if (values == np.inf).any():  # minus infinity alone is a mask; what overflowed is still the largest
            self.values[values == np.inf] = self.values.max(initial=0)
            self.values[values == -np.inf] = self.values.min(initial=0)
            self._finite = np.isfinite(values)
        self._mean = float(self.values.mean(dtype=np.float64)) if self.size else 0.0
        self._centred = self.values - np.float32(self._mean)
        self._spread = float(self._centred @ self._centred)

    def is_same(self, other: "ValueSample") -> bool:
        return np.array_equal(self.values, other.values)

    def likeness_db(self, other: "ValueSample") -> float:
        """The SNR after the best positive gain and offset; 0 for unrelated values."""
        dot = float(self._centred @ other._centred)
        spreads = self._spread * other._spread
        return _to_decibels(1 - dot * dot / spreads) if dot > 0 and spreads else 0.0

    def agreement_db(self, other: "ValueSample", is_scaled: bool) -> float:
        """For real values, the mean of `likeness_db` and `closeness_db`; for codes, which have no scale, the first."""
        if self.size < _FEW:
            return self.closeness_db(other) if is_scaled else 0.0
        if parts := self._take_finite(other):
            return parts[0].agreement_db(parts[1], is_scaled)
        if is_scaled:
            return (self.closeness_db(other) + self.likeness_db(other)) / 2
        likeness = self.likeness_db(other)
        return likeness if likeness >= _ORDER_CAP_DB else max(likeness, self._order_db(other))

    def _take_finite(self, other: "ValueSample") -> tuple["ValueSample", "ValueSample"] | None:
        """Keep the values that are finite on both sides: where some overflowed, the rest still tell the tensor."""
        finite = self._finite & other._finite
        is_partial = _FEW <= np.count_nonzero(finite) < self.size
        return (ValueSample(self.values[finite]), ValueSample(other.values[finite])) if is_partial else None

    def _order_db(self, other: "ValueSample") -> float:
        """How far the other's values rise with these, which they still do where they are clipped or coarse."""
        if not (self._spread and other._spread):
            return 0.0
        error = other._centred[self._order] - other._sorted
        return min(_ORDER_CAP_DB, _to_decibels(float(error @ error) / other._spread) - _ORDER_PENALTY_DB)

    @cached_property
    def _order(self) -> Array:
        return np.argsort(self.values)

    @cached_property
    def _sorted(self) -> Array:
        return np.sort(self._centred)

    def closeness_db(self, other: "ValueSample") -> float:
        """The SNR with no gain fitted, against the spread of these values."""
        if parts := self._take_finite(other):
            return parts[0].closeness_db(parts[1])
        difference = self.values - other.values
        return _to_decibels(float(difference @ difference) / self._spread) if self._spread else 0.0

    @property
    def sketch(self) -> Array:
        """A short unit vector. The product of two is the correlation of their samples, roughly."""
        few = self._centred[:: self.size // _SKETCH + 1]
        return few / (np.linalg.norm(few) or 1)

    @property
    def chance_db(self) -> float:
        """The likeness that unrelated values reach once in ten thousand tries, or a correlation of 0.5."""
        return max(1.25, 80 / max(1, self.size - 2 if self.size >= _FEW else self.size + 1))


def _to_decibels(unexplained: float) -> float:
    return min(_CAP_DB, max(0.0, -10 * math.log10(max(unexplained, 1e-9))))


@lru_cache(maxsize=64)
def _choose_indices(size: int) -> Array:
    return np.sort(np.random.default_rng(size).choice(size, _SIZE, replace=False))


class Shortlist(Generic[K]):
    """Finds the few samples that are most like a given one, without comparing it with each in full."""

    def __init__(self, members: Sequence[tuple[K, ValueSample]]) -> None:
        """The samples are of one size. A key may have several."""
        self._keys = [key for key, _ in members]
        self._sketches = np.array([sampled.sketch for _, sampled in members])

    def find(
        self,
        target: ValueSample | None,
        is_open: Callable[[K], bool] = lambda key: True,
        length: int = SHORTLIST_LENGTH,
    ) -> list[K]:
        likeness = self._sketches @ target.sketch if target and self._keys else np.zeros(len(self._keys))
        nearest: dict[K, None] = {}
        ranked = (self._keys[place] for place in np.argsort(-likeness, kind="stable").tolist())
        for key in filter(is_open, ranked):
            nearest[key] = None
            if len(nearest) == length:
                break
        return list(nearest)
