"""Bring a candidate's array into the reference's shape and order."""

from collections.abc import Iterator
from itertools import permutations

import numpy as np

from tracediff.numerics.metrics import channel_rows, measure, snr_between
from tracediff.support.arrays import Array, Shape

_CLEAR_COSINE = 0.7


def without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def find_axis_order(reference: Array, candidate: Array) -> tuple[int, ...] | None:
    """Find the order of the candidate's axes longer than 1 under which the values clearly agree, if any."""
    squeezed, sizes = candidate.squeeze(), without_ones(reference.shape)
    if sorted(squeezed.shape) != sorted(sizes) or len(sizes) > 5:
        return None
    views = {order: squeezed.transpose(order) for order in permutations(range(len(sizes)))}
    fitting = [order for order, view in views.items() if view.shape == sizes]
    cosines = {order: measure(reference, views[order].reshape(reference.shape)).cosine for order in fitting}
    best = max(cosines, key=cosines.__getitem__)
    return best if cosines[best] > _CLEAR_COSINE else None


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
    ours = channel_rows(expected, channel_axis)[:, :256].astype(np.float64)
    theirs = channel_rows(actual, channel_axis)[:, :256].astype(np.float64)
    if ours.shape[1] >= 8 and len(ours) <= 4096:
        nearest = np.argmax(2 * theirs @ ours.T - np.square(ours).sum(axis=1), axis=1)
        if len(set(nearest)) == len(np.unique(ours, axis=0)):
            yield "with its channels in another order", expected.take(nearest, channel_axis)
    # Unrelated values of one distribution also agree once sorted, but only to about one part in their number.
    in_order, size = np.sort(expected, None), expected.size
    if size >= 16 and snr_between(in_order, np.sort(actual, None)) > 10 + 10 * np.log10(size):
        yield "once both are sorted", in_order[np.argsort(np.argsort(actual, None))]
