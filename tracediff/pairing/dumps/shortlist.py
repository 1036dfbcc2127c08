"""Find the few samples that are most like a given one, without comparing it with each in full."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np

from tracediff.pairing.dumps.value_sample import ValueSample

Key = TypeVar("Key")

LENGTH = 8


class Shortlist(Generic[Key]):
    def __init__(self, members: Sequence[tuple[Key, ValueSample]]) -> None:
        """The samples are of one size. A key may have several."""
        self._keys = [key for key, _ in members]
        self._sketches = np.array([sampled.sketch for _, sampled in members])

    def find(
        self,
        target: ValueSample | None,
        is_open: Callable[[Key], bool] = lambda key: True,
        length: int = LENGTH,
    ) -> list[Key]:
        likeness = self._sketches @ target.sketch if target and self._keys else np.zeros(len(self._keys))
        found: dict[Key, None] = {}
        for key in filter(
            is_open, map(self._keys.__getitem__, np.argsort(-likeness, kind="stable").tolist())
        ):
            found[key] = None
            if len(found) == length:
                break
        return list(found)
