"""Bring a candidate's array into the reference's shape and order."""

from collections.abc import Iterator
from itertools import permutations

from tracediff.arrays import Array, Shape
from tracediff.metrics import measure

_CLEAR_COSINE = 0.7


def without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def transpositions(values: Array, shape: Shape) -> Iterator[tuple[int, ...]]:
    """The orders of the axes longer than 1 that give `values` the same axes as `shape`."""
    sizes = without_ones(values.shape)
    if sorted(sizes) == sorted(without_ones(shape)) and len(sizes) <= 5:
        for order in permutations(range(len(sizes))):
            if tuple(sizes[axis] for axis in order) == without_ones(shape):
                yield order


def confirmed_order(reference: Array, candidate: Array) -> tuple[int, ...] | None:
    """The transposition under which the values clearly agree, if there is one."""
    cosines = {
        order: measure(reference, candidate.squeeze().transpose(order).reshape(reference.shape)).cosine
        for order in transpositions(candidate, reference.shape)
    }
    best = max(cosines, key=cosines.__getitem__, default=None)
    return best if best is not None and cosines[best] > _CLEAR_COSINE else None


def aligned(candidate: Array, shape: Shape, order: tuple[int, ...] | None) -> Array | None:
    """`candidate` in `shape`, or None if it does not fit."""
    if candidate.shape == shape and order is None:
        return candidate
    squeezed = candidate.squeeze()
    if order is not None and len(order) == squeezed.ndim:
        squeezed = squeezed.transpose(order)
    return squeezed.reshape(shape) if squeezed.shape == without_ones(shape) else None
