"""Causes that an experiment on the candidate's own nodes confirms."""

import numpy as np

from tracediff.diff.causes.finding import Diagnosis, finding
from tracediff.diff.causes.layer_error import MOST, POOR_DB, LayerError
from tracediff.diff.replay import remove_gain
from tracediff.graph.topology import LINEAR_OPS
from tracediff.numerics.metrics import channel_rows, snr_between
from tracediff.support.arrays import is_numeric


def kernel(layer: LayerError) -> Diagnosis | None:
    clipping, rounding, rest = layer.energies
    if not layer.unfused or rest < max(rounding, clipping / 10):
        return None
    unfused = layer.unfused(layer.tensor, layer.views)
    if unfused is None or layer.rows(unfused).shape != layer.candidate.shape:
        return None
    before, after = (
        snr_between(layer.replayed, layer.candidate),
        snr_between(layer.replayed, layer.rows(unfused)),
    )
    if after < before + 3:
        return None
    evidence = f"The layer reads {before:.1f} dB as deployed, but {after:.1f} dB when its nodes run unfused"
    weights = layer.weights
    is_int8 = weights and weights.grid and weights.grid.dtype == "int8"
    if layer.can_saturate and (is_int8 if layer.candidate_layers else LINEAR_OPS & set(layer.ops)):
        evidence += ": on x86 without VNNI, uint8 x int8 products saturate a 16-bit sum."
        return finding("kernel", evidence, "saturation")
    return finding("kernel", evidence + ".")


def attribute(layer: LayerError, surely: bool = True) -> Diagnosis | None:
    clipping, rounding, rest = layer.energies
    changed = (
        rest > clipping + rounding
        and layer.candidate_layers
        and layer.candidate_layers.changed_attribute(layer.tensor, surely)
    )
    snr = snr_between(layer.replayed, layer.candidate)
    return (
        finding("unexplained", f"The layer reads {snr:.1f} dB, and {changed}.", "attribute")
        if changed
        else None
    )


def stored_weights(layer: LayerError) -> Diagnosis | None:
    weights = layer.weights
    if weights is None:
        return None
    snr = snr_between(weights.original, weights.stored)
    original, stored = (channel_rows(values, weights.axis) for values in (weights.original, weights.stored))
    # Zeroed or rescaled rows have their own causes, unless they are simply smaller than one step.
    step = float(np.abs(stored[stored != 0]).min(initial=np.inf))
    zeroed = ~stored.any(axis=1) & (np.abs(original).max(axis=1) > step)
    intact = snr_between(original[~zeroed], stored[~zeroed])
    regained = snr_between(original, remove_gain(original, stored, 0))
    if (
        (zeroed.any() and intact > snr + 10)
        or (regained > snr + 10 and original.shape[1] > 1)
        or not stored.any()
    ):
        return None
    share = layer.explained_by(layer.in_float(swapped=[weights]))
    if share < 0.5:
        return None
    is_per_tensor = weights.grid is not None and weights.grid.scale.size == 1
    return finding(
        "weights",
        f"The stored weights{' share one scale and' * is_per_tensor} match the float ones to {snr:.1f} dB, "
        f"which explains {share:.0%} of this layer's error.",
    )


def stored_bias(layer: LayerError) -> Diagnosis | None:
    bias = layer.candidate_layers and layer.candidate_layers.bias(layer.tensor)
    if not bias or (snr := snr_between(bias.original, bias.stored)) > POOR_DB:
        return None
    share = layer.explained_by(layer.in_float(swapped=[bias]))
    state = f"matches the float one to only {snr:.1f} dB" if bias.stored.any() else "is zero or missing"
    evidence = f"The stored bias {state}, which explains {share:.0%} of this layer's error."
    return finding("offset", evidence) if share >= MOST else None


def dynamic_input(layer: LayerError) -> Diagnosis | None:
    """Dynamic quantization rounds what a layer reads, to 256 levels between its extremes."""
    theirs = layer.candidate_layers.nodes(layer.tensor)[1] if layer.candidate_layers else []
    given = {
        name: values
        for name, values in layer.views[0].inputs.items()
        if is_numeric(values) and values.dtype.kind == "f"
    }
    if len(given) != 1 or not any(node.op == "DynamicQuantizeLinear" for node in theirs):
        return None
    ((name, values),) = given.items()
    steps = [(max(v.inputs[name].max(), 0) - min(v.inputs[name].min(), 0)) / 255 or 1 for v in layer.views]
    feeds = [
        v.inputs | {name: np.rint(v.inputs[name] / s) * s} for v, s in zip(layer.views, steps, strict=True)
    ]
    share = layer.explained_by(layer.in_float(feeds))
    typical = np.sqrt(np.mean(np.square(values)))
    evidence = (
        f"Its input is quantized at run time, with a step of {steps[0]:.3g} for values of RMS {typical:.3g}, "
        f"which explains {share:.0%} of this layer's error."
    )
    if share < 0.5:
        return None
    is_coarse = steps[0] > typical / 6 or snr_between(layer.replayed, layer.candidate) < POOR_DB
    return finding("coarse", evidence, "dynamic") if is_coarse else finding("rounding", evidence)
