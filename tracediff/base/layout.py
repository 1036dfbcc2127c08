"""Bring a candidate's array into the reference's shape and order."""

import math
from itertools import accumulate, permutations
from operator import mul

import numpy as np

from tracediff.base.arrays import Array, Shape
from tracediff.base.metrics import measure

Order = tuple[int, ...]  # the reference's axes, as another side stores them

_CLEAR_COSINE = 0.7
_MOST_AXES = 5


def without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def arrange(stored: Array, shape: Shape, order: Order) -> Array:
    """Bring into `shape` values that were stored with its axes in this `order`, however they were grouped."""
    return stored.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist())


def list_axis_orders(shape: Shape, stored: Shape) -> list[Order]:
    """List the orders of `shape`'s axes that give the shape `stored`. Axes of size 1 stay in place."""
    long, sizes = [axis for axis, size in enumerate(shape) if size != 1], without_ones(stored)
    if len(long) > _MOST_AXES or sorted(sizes) != sorted(without_ones(shape)):
        return []
    fitting = (iter(order) for order in permutations(long) if tuple(shape[axis] for axis in order) == sizes)
    return [tuple(next(order) if axis in long else axis for axis in range(len(shape))) for order in fitting]


def find_transpose(shape: Shape, stored: Shape, order: Order | None) -> Order | None:
    """Find the one Transpose that takes `shape` to `stored`, with its long axes in this `order`."""
    order = order or tuple(range(len(shape)))
    if len(order) != len(shape) or sorted(shape) != sorted(stored):
        return None
    ones, long = (iter([a for a in order if (shape[a] == 1) == is_one]) for is_one in (True, False))
    transpose = tuple(next(ones if size == 1 else long) for size in stored)
    return transpose if tuple(shape[axis] for axis in transpose) == stored else None


def is_regrouping(first: Shape, second: Shape) -> bool:
    """Whether one shape comes from the other by only merging axes, as a Flatten does."""
    fewer, more = sorted(({1, *accumulate(shape, mul)} for shape in (first, second)), key=len)
    return fewer <= more


def find_axis_order(reference: Array, candidate: Array) -> Order | None:
    """Find the order in which the candidate holds the reference's axes, if the values clearly agree under one."""
    cosines = {
        order: measure(reference, arrange(candidate, reference.shape, order)).cosine
        for order in list_axis_orders(reference.shape, candidate.shape)
    }
    best = max(cosines, key=cosines.__getitem__, default=None)
    return best if best and cosines[best] > _CLEAR_COSINE else None


def align_to_shape(candidate: Array, shape: Shape, order: Order | None) -> Array | None:
    """Bring `candidate` into `shape`; None if it does not fit."""
    if order is not None and len(order) == len(shape) and candidate.size == math.prod(shape):
        return arrange(candidate, shape, order)
    return candidate.reshape(shape) if without_ones(candidate.shape) == without_ones(shape) else None
