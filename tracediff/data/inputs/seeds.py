"""Seeded random samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tracediff.base.arrays import Array, Tensors
from tracediff.base.errors import TracediffError
from tracediff.base.limits import MOST_UNPACKED_BYTES
from tracediff.base.memory import size_text
from tracediff.graph.model import InputSpec


@dataclass(frozen=True)
class Seed:
    """One random sample."""

    number: int

    def load(self, specs: Sequence[InputSpec]) -> Tensors:
        generator = np.random.default_rng(self.number)
        return {spec.name: _draw(spec, generator) for spec in specs}


def _draw(spec: InputSpec, generator: np.random.Generator) -> Array:
    if spec.dtype is None or spec.shape is None or spec.dtype.kind == "O":
        raise TracediffError(f"Cannot make random values for the input {spec}. Give it a file with -i.")
    if None in spec.shape[1:] and len(spec.shape) > 3:
        raise TracediffError(f"The size of the input {spec} is open, so --random cannot fill it. Use -i.")
    shape = [size or (8 if axis else 1) for axis, size in enumerate(spec.shape)]
    if math.prod(shape) * spec.dtype.itemsize > MOST_UNPACKED_BYTES:
        raise TracediffError(
            f"The input {spec} is over the limit of {size_text(MOST_UNPACKED_BYTES)} for --random. Use -i."
        )
    if spec.dtype.kind in "iub":
        # Wider integers are usually indices or masks, for which only 0 and 1 are surely valid.
        return generator.integers(0, 256 if spec.dtype == np.uint8 else 2, shape).astype(spec.dtype)
    return np.asarray(generator.standard_normal(shape)).astype(spec.dtype)
