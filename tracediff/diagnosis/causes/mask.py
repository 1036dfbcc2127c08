"""Tests for an attention mask or a padding constant that ruins a range, or turns infinite."""

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import is_numeric, subsample
from tracediff.base.errors import pluralize
from tracediff.base.masks import MASK_LEVEL, find_masked, find_new_non_finite
from tracediff.base.metrics import energy
from tracediff.diagnosis.causes.layer_error import LayerError


def find_mask_turned_nan(layer: LayerError) -> str | None:
    values = layer.samples[0]
    broken = find_new_non_finite(values.reference, values.unscaled)
    held = [values.reference, *(given for given in values.inputs.values() if is_numeric(given))]
    if not broken.any() or not any(find_masked(array).any() for array in held):
        return None
    if scale := layer.hazards.get("invalid-scale"):
        return f"An infinite mask set this tensor's range. {scale}"
    how = "a row that is all masked gives NaN" if "Softmax" in layer.ops else "zero times infinity is NaN"
    return f"The mask has become infinite, and {how}: {broken.sum():,} of {broken.size:,} values here."


def find_mask_in_range(layer: LayerError) -> str | None:
    levels, masked = layer.levels, layer.masked
    real = layer.replayed[~masked]
    if not real.any() or layer.snr_db >= thresholds.OK_DB:
        return None
    hazards = layer.hazards
    if "invalid-scale" in hazards and masked.any():
        return f"An infinite mask set this tensor's range. {hazards['invalid-scale']}"
    # These inputs may hold no padding, although the calibration data did.
    is_stretched = levels.is_declared and levels.low <= min(MASK_LEVEL, 20 * real.min(), -20 * levels.high)
    is_flat = np.ptp(layer.candidate[~masked]) == 0
    is_coarse = bool(levels.step) and layer.energies[1] > energy(layer.error) / 3
    has_mask = masked.any() or is_stretched or "mask-scale" in hazards
    if not ((masked.any() and is_flat) or (has_mask and is_coarse)):
        return None
    low = layer.raw_replayed[masked].min() if masked.any() else levels.low
    left = pluralize(len(np.unique(subsample(layer.candidate[~masked], 100_000))), "level")
    return (
        f"A mask of {low:.3g} shares one scale with real values from {real.min():.3g} to {real.max():.3g}, "
        f"which are left with {left}."
    )


def find_padding_constant(layer: LayerError) -> str | None:
    """A constant that a converter put in, and that is quantized together with real values inside the layer."""
    own = layer.own_nodes
    if own is None or layer.snr_db >= thresholds.OK_DB or layer.masked.any():
        return None
    for node in (node for node in own.nodes if node.op in ("Pad", "Concat")):
        params = own.graph.output_params(node)
        if params and params.limits and params.limits[0] <= MASK_LEVEL:
            lowest = min((held.values.min(initial=0) for held in own.graph.stored_operands(node)), default=0)
            if lowest <= MASK_LEVEL:
                return (
                    f"The candidate's {node.op} fills in {lowest:.3g}, which gives its result a step of "
                    f"{params.step:.3g}. The real values reach only {np.abs(layer.replayed).max():.3g}."
                )
    return None


def find_lost_mask(layer: LayerError) -> str | None:
    lost = layer.raw_candidate[layer.masked & (layer.raw_candidate >= thresholds.STILL_MASKED)]
    if not lost.size:
        return None
    low = layer.raw_replayed[layer.masked].min()
    return f"{lost.size:,} values that a mask sets to {low:.3g} in float are {lost.min():.4g} or more here."
