"""Tests for a range that is too narrow, or that no longer does a Relu's work."""

from tracediff.base import thresholds
from tracediff.base.metrics import energy, snr_db
from tracediff.diagnosis.causes.layer_error import LayerError
from tracediff.graph.ops import ACTIVATIONS


def find_clipping(layer: LayerError) -> str | None:
    (clipping, rounding, rest), levels = layer.energies, layer.levels
    if clipping <= max(rounding, rest) or (levels.low == levels.high and not levels.is_declared):
        return None
    # A wrong gain or offset also drives values to the ends, but then the rest are wrong too.
    is_rest_wrong = (
        snr_db(energy(layer.replayed[~layer.pinned]), rest) < thresholds.CLEAR_DB < snr_db(rest, rounding)
    )
    if is_rest_wrong and not _is_rest_the_kernels(layer):
        return None
    pinned = layer.pinned.mean()
    share = f"{pinned:.0%}" if pinned >= 0.01 else f"{100 * pinned:.1g}%"
    return (
        f"{share} of the values are pinned at the ends of the range {levels.low:.3g} to "
        f"{levels.high:.3g}, where float gives {layer.replayed.min():.3g} to {layer.replayed.max():.3g}; "
        f"that is {clipping / energy(layer.error):.0%} of this layer's error."
    )


def _is_rest_the_kernels(layer: LayerError) -> bool:
    """Whether the values within the range come right when the nodes run unfused."""
    if layer.unfused is None:
        return False
    left = layer.unfused - layer.replayed.clip(layer.levels.low, layer.levels.high)
    return snr_db(layer.energies[2], energy(left)) > thresholds.UNRELATED_DB


def find_shifted_range(layer: LayerError) -> str | None:
    if not find_lost_relu(layer) or layer.energies[0] < 0.001 * energy(layer.error):
        return None
    shifted = f"the range {layer.levels.low:.3g} to {layer.levels.high:.3g} is shifted"
    return f"Values are negative although the layer ends in a Relu, and the largest are clipped: {shifted}."


def find_lost_relu(layer: LayerError) -> str | None:
    """A quantizer stands in for a Relu only while its range starts at zero."""
    negative = layer.candidate < -(layer.levels.step or 0)
    if ACTIVATIONS.isdisjoint(layer.ops[-1:]) or layer.replayed.min() < 0 or not negative.any():
        return None
    if energy(layer.error[negative]) + layer.energies[0] < thresholds.MOST * energy(layer.error):
        return None
    return f"the reference's {layer.ops[-1]} is missing, and {negative.mean():.0%} of the values are negative"
