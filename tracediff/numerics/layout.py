"""Bring a candidate's array into the reference's shape and order."""

from collections.abc import Iterator
from itertools import permutations

import numpy as np

from tracediff.numerics.metrics import channel_rows, measure, snr_between
from tracediff.support.arrays import Array, Shape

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


def find_axis_order(reference: Array, candidate: Array) -> tuple[int, ...] | None:
    """The transposition under which the values clearly agree, if there is one."""
    cosines = {
        order: measure(reference, candidate.squeeze().transpose(order).reshape(reference.shape)).cosine
        for order in transpositions(candidate, reference.shape)
    }
    best = max(cosines, key=cosines.__getitem__, default=None)
    return best if best is not None and cosines[best] > _CLEAR_COSINE else None


def align_to_shape(candidate: Array, shape: Shape, order: tuple[int, ...] | None) -> Array | None:
    """`candidate` in `shape`, or None if it does not fit."""
    if candidate.shape == shape and order is None:
        return candidate
    squeezed = candidate.squeeze()
    if order is not None and len(order) == squeezed.ndim:
        squeezed = squeezed.transpose(order)
    return squeezed.reshape(shape) if squeezed.shape == without_ones(shape) else None


def list_reorderings(expected: Array, actual: Array, channel_axis: int) -> Iterator[tuple[str, Array]]:
    """The values of `expected` in each order that a toolchain might have put them in, with that in words."""
    plain = expected.squeeze()
    for order in list(permutations(range(plain.ndim)))[1:] if plain.ndim <= 4 else []:
        yield f"with its axes in the order {order}", plain.transpose(order)
        misread = plain.reshape([plain.shape[axis] for axis in order])
        yield f"with its axes read in the order {order}", misread.transpose(np.argsort(order))
    for axis in range(expected.ndim):
        yield f"with axis {axis} reversed", np.flip(expected, axis)
    ours, theirs = (
        channel_rows(values, channel_axis)[:, :256].astype(np.float64) for values in (expected, actual)
    )
    if ours.shape[1] >= 8 and len(ours) <= 4096:
        nearest = np.argmax(2 * theirs @ ours.T - np.square(ours).sum(axis=1), axis=1)
        if len(set(nearest)) == len(np.unique(ours, axis=0)):
            yield "with its channels in another order", expected.take(nearest, channel_axis)
    # Unrelated values of one distribution also agree once sorted, but only to about one part in their number.
    in_order = np.sort(expected, None)
    if expected.size >= 16 and snr_between(in_order, np.sort(actual, None)) > 10 + 10 * np.log10(
        expected.size
    ):
        yield "once both are sorted", in_order[np.argsort(np.argsort(actual, None))]
