"""Tests for values that leave their type: NaN, infinity and wraparound."""

import numpy as np

from tracediff import thresholds
from tracediff.diff.causes.layer_error import LayerError
from tracediff.numerics.metrics import energy


def find_non_finite(layer: LayerError) -> str | None:
    replayed, candidate = layer.raw_replayed, layer.raw_candidate
    broken = ~np.isfinite(candidate) & (candidate != replayed) & ~np.isnan(replayed)
    if not broken.any():
        return None
    return (
        f"{broken.sum():,} of {broken.size:,} values turn NaN or infinite here, from finite inputs; "
        f"in float they reach {np.abs(layer.replayed).max(initial=0):.4g}."
    )


def find_wraparound(layer: LayerError) -> str | None:
    step = layer.levels.step
    for span in (256 * step, 65536 * step) if step else ():
        turns = np.rint(layer.error / span)
        wrapped = (turns != 0) & ~layer.pinned
        is_exact = energy((layer.error - turns * span)[wrapped]) < wrapped.sum() * (span / 50) ** 2
        if is_exact and energy(layer.error[wrapped]) > thresholds.MOST * energy(layer.error):
            return f"{wrapped.sum():,} values wrap around, by multiples of {span:.4g}."
    return None
