"""The one rule for telling attention masks and padding constants from signal."""

import re

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array

MASK_LEVEL = -1000.0  # no trained attention score is this low, and the mildest usual mask is -10,000
_GAP = 30.0  # a mask lies this many times further from zero than any other value
_BEYOND_SIGNAL = 1e15  # no activation is this large, whatever stands beside it


def is_masking_op(op: str) -> bool:
    """Whether this operator writes a mask, ignores what is masked, or has a body that may."""
    return bool(re.search("Softmax|Attention|Max|TopK|Where|Sigmoid|Exp$|^(If|Loop|Scan)$", op))


def may_hold_mask(values: Array) -> bool:
    if not (values.size and values.dtype.kind == "f"):
        return False
    lowest = values.min()
    return bool((np.fmin.reduce(values, axis=None) if np.isnan(lowest) else lowest) <= MASK_LEVEL)


def find_masked(values: Array) -> Array:
    """Mark the elements that are hugely negative on purpose, so that a Softmax or a MaxPool ignores them."""
    if not may_hold_mask(values):
        return np.zeros(values.shape, bool)
    values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
    masked = values <= -_BEYOND_SIGNAL
    rest = values[~masked & np.isfinite(values)]
    # Where two masks are added, as a causal and a padding one, they reach twice or three times as low.
    ceiling = min(MASK_LEVEL, rest.min(initial=0) / 4)
    low, others = rest[rest <= ceiling], rest[rest > ceiling]
    if low.size and others.size and -low.max() / _GAP > np.abs(others).max():
        return values <= ceiling
    return masked


def find_signal(values: Array) -> Array:
    """Mark the elements that are ordinary numbers: no mask, NaN, infinity or absurd size."""
    return (np.abs(values) < np.float32(_BEYOND_SIGNAL)) & ~find_masked(values)


def find_still_masked(reference: Array, candidate: Array) -> Array:
    """Mark the masked elements that the candidate also holds low enough, so that their error does no harm."""
    masked = find_masked(reference)
    return masked & (candidate < thresholds.STILL_MASKED) if masked.any() else masked


def find_new_non_finite(reference: Array, candidate: Array) -> Array:
    """Mark where only the candidate is NaN or infinite. A mask that turns into minus infinity still does its work."""
    broken = ~np.isfinite(candidate)
    if not broken.any():
        return broken
    return broken & np.isfinite(reference) & ~find_still_masked(reference, candidate)
