"""Causes that show as a pattern in the error."""

import numpy as np

from tracediff.diff.causes.finding import Diagnosis, finding
from tracediff.diff.causes.layer_error import MOST, NEARLY_ALL, LayerError
from tracediff.errors import pluralize
from tracediff.graph.topology import LINEAR_OPS
from tracediff.numerics.layout import list_reorderings
from tracediff.numerics.metrics import energy, snr_between
from tracediff.support.arrays import Array


def layout(layer: LayerError) -> Diagnosis | None:
    view = layer.views[0]
    if view.replayed is None or snr_between(view.replayed, view.unscaled) > 10:
        return None
    for how, values in list_reorderings(view.replayed, view.unscaled, layer.axis):
        if (snr := snr_between(values.ravel(), view.unscaled.ravel())) > 20:
            return finding("layout", f"The values match float to {snr:.0f} dB {how}.")
    return None


def uniform_shift(layer: LayerError) -> Diagnosis | None:
    """One constant for the whole tensor. It moves the range too, so it is tested before clipping."""
    shift = float(np.median(layer.error[layer.free])) if layer.free.sum() >= 8 else 0.0
    if abs(shift) <= 0.75 * (layer.grid.step or 0) or energy(layer.error) < 2 * layer.energies[1]:
        return None
    share = layer.explained_by(layer.replayed + shift)
    if share < NEARLY_ALL:
        return None
    steps = f" ({shift / layer.grid.step:+.0f} steps)" if layer.grid.step else ""
    evidence = f"Every value is off by {shift:+.3g}{steps}, which explains {share:.0%} of this layer's error."
    return finding("offset", evidence, "zero point")


def dead_channels(layer: LayerError) -> Diagnosis | None:
    share = energy(layer.error[layer.dead]) / energy(layer.error)
    if share < MOST:
        return None
    return finding(
        "dead",
        f"{layer.dead.sum()} of {pluralize(len(layer.dead), 'channel')} are constant where float varies, "
        f"which is {share:.0%} of this layer's error.",
    )


def gain_or_offset(layer: LayerError) -> Diagnosis | None:
    """One constant or one factor per channel, whichever leaves less."""
    free, live = layer.free, layer.free.any(axis=1)
    expected, error = layer.replayed * free, layer.error * free
    if energy(layer.error[live]) < 0.1 * energy(layer.error):
        return None
    offsets = error.sum(axis=1) / np.maximum(free.sum(axis=1), 1)
    gains = 1 + np.nan_to_num((error * expected).sum(axis=1) / np.square(expected).sum(axis=1))
    overall = 1 + (error * expected).sum() / energy(expected)
    rounding = energy(layer.rounding * free)

    def share(left: Array, fitted: int) -> float:
        spare = free.sum() - fitted  # each fitted number explains one value for nothing
        excess = energy(error) - rounding
        return min(1.0, 1 - (energy(left) * free.sum() / spare - rounding) / excess) if spare >= 8 else 0.0

    if energy(error) < 2 * rounding:
        return None
    by_overall = share(error - (overall - 1) * expected, 1)
    by_offset = share((error - offsets[:, np.newaxis]) * free, live.sum())
    by_gain = share(error - (gains[:, np.newaxis] - 1) * expected, live.sum())
    if by_overall >= max(NEARLY_ALL, by_gain - 0.02, by_offset - 0.02):
        return finding(
            "gain", f"Every value is {overall:.3g} times float's: {by_overall:.0%} of this layer's error."
        )
    # Rounded weights also shift channels, so a layer that has any must be explained almost wholly.
    needed = NEARLY_ALL if LINEAR_OPS.intersection(layer.ops) and not layer.weights else MOST
    if by_offset < needed and by_gain < NEARLY_ALL:
        return None
    cause, values, best = ("offset", offsets, by_offset) if by_offset >= by_gain else ("gain", gains, by_gain)
    return finding(
        cause,
        f"One {'constant' if cause == 'offset' else 'factor'} per channel, from {values[live].min():.3g} to "
        f"{values[live].max():.3g}, explains {best:.0%} of this layer's error.",
    )


def lost_relu(layer: LayerError) -> Diagnosis | None:
    """A quantizer stands in for a Relu only while its range starts at zero."""
    negative = layer.candidate < -(layer.grid.step or 0)
    if layer.ops[-1:] not in (["Relu"], ["Clip"]) or layer.replayed.min() < 0 or not negative.any():
        return None
    leaked, clipped = (
        part / energy(layer.error) for part in (energy(layer.error[negative]), layer.energies[0])
    )
    evidence = f"{negative.mean():.0%} of the values are negative, although the layer ends in a Relu"
    if leaked + clipped < MOST:
        return None
    if clipped < 0.001:
        return finding("unexplained", f"{evidence}.", "lost relu")
    shifted = f"the range {layer.grid.low:.3g} to {layer.grid.high:.3g} is shifted"
    return finding("offset", f"{evidence}, and the largest are clipped: {shifted}.", "shifted range")


def unexplained(layer: LayerError) -> Diagnosis:
    snr, advice = snr_between(layer.replayed, layer.candidate), None
    if LINEAR_OPS.intersection(layer.ops) and not layer.weights:
        advice = (
            "possible saturation"
            if layer.can_saturate and not layer.candidate_layers
            else "unexplained weights"
        )
    evidence = f"The layer reads {snr:.1f} dB, and no step, range, offset or gain accounts for that."
    return finding("unexplained", evidence, advice)
