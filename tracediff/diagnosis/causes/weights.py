"""Tests for wrong weights and biases: as the candidate stores them, or fitted to the traces."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tracediff.base import thresholds
from tracediff.base.arrays import Array, is_numeric
from tracediff.base.errors import pluralize
from tracediff.base.metrics import energy, remove_gain, snr_between
from tracediff.diagnosis.causes.catalogue import DRIFTING_TABLE, OTHER_WEIGHTS, ZERO_POINTS, LayerCause
from tracediff.diagnosis.causes.layer_error import LayerError
from tracediff.graph.topology import Node
from tracediff.measure.candidate_layer import StoredWeights

_CHANNELS = 6  # those with most error stand for the rest
_MOST_WEIGHTS = 600  # for one channel
_MOST_POSITIONS = 3000


def find_other_weights(layer: LayerError) -> LayerCause | None:
    """Find stored weights that no rounding made, and run the float layer with them."""
    if layer.snr_db >= thresholds.ROUNDED_WEIGHTS_DB:
        return None
    other = [held for held in layer.weights if not held.is_rounded or _count_shifted_steps(held)]
    if not other or (share := _explain_by_weights(layer, other)) < thresholds.CONFIRMED_SHARE:
        return None
    found = name_other_values(other[0])
    return LayerCause(found.cause, f"{found.evidence}, which explains {share:.0%} of this layer's error.")


def name_other_values(held: StoredWeights) -> LayerCause:
    """Say how a constant was changed. The evidence is a sentence without its end."""
    original, stored = held.original, held.stored
    match = f"The stored {held.name} matches the float one to only {held.snr_db:.1f} dB"
    if steps := _count_shifted_steps(held):
        high, low = ("high", "low") if steps > 0 else ("low", "high")
        size = pluralize(abs(steps), "step")
        meaning = f"the weights' zero points are {abs(steps)} too {low}, so every weight is {size} too {high}"
        return LayerCause(replace(ZERO_POINTS, meaning=meaning), match)
    first, second = held.rows
    if (
        held.params
        and snr_between(first, second - (second - first).mean(1, keepdims=True))
        > held.snr_db + thresholds.CLEAR_DB
    ):
        meaning = "the weights of each channel are shifted, as when their zero points are wrong or ignored"
        return LayerCause(replace(ZERO_POINTS, meaning=meaning), match)
    if stored.T.shape == original.shape and snr_between(original, stored.T) > max(
        thresholds.UNRELATED_DB, held.snr_db
    ):
        return LayerCause(OTHER_WEIGHTS, f"The stored {held.name} is the float one transposed")
    if drift := _describe_drift(original, stored):
        return LayerCause(DRIFTING_TABLE, f"{match}: {drift}")
    return LayerCause(OTHER_WEIGHTS, f"{match}, far less than rounding would")


def _count_shifted_steps(held: StoredWeights) -> int:
    """Count the whole steps by which all weights are off, beside their rounding."""
    if not (held.params and held.params.code_range):
        return 0
    error, scale = held.rows[1] - held.rows[0], np.abs(held.params.scale, dtype=float)
    steps = round(float(np.nan_to_num(error.mean() / scale.mean(), posinf=0, neginf=0)))
    expected = (steps**2 + 1 / 12) * np.mean(scale**2)
    return steps if abs(energy(error) / error.size - expected) < expected / 4 else 0


def _describe_drift(original: Array, stored: Array) -> str | None:
    """Rounding is even. A wave whose angles were rounded is right at its start, and ever worse after."""
    for axis in (axis for axis in np.argsort(original.shape)[::-1] if original.shape[axis] >= 16):
        parts = (np.array_split(values, 8, axis) for values in (original, stored))
        snrs = list(map(snr_between, *parts))
        early, late = np.median(snrs[1:4]), np.median(snrs[4:])
        if snrs[0] > max(early + thresholds.NOTABLE_LOSS_DB, late + thresholds.CLEAR_DB) and early > late:
            return f"its error grows along axis {axis}, from an SNR of {snrs[0]:.0f} dB to {snrs[-1]:.0f} dB"
    return None


def find_rounded_weights(layer: LayerError, least: float = thresholds.CONFIRMED_SHARE) -> str | None:
    if not layer.weights or (share := _explain_by_weights(layer, layer.weights)) < least:
        return None
    worst = min(layer.weights, key=lambda held: held.snr_db)
    return (
        f"The stored weights{' share one scale and' if worst.has_one_scale else ''} match the float ones to "
        f"{worst.snr_db:.1f} dB, which explains {share:.0%} of this layer's error."
    )


def _explain_by_weights(layer: LayerError, weights: list[StoredWeights]) -> float:
    """The share of the error that goes away when the float layer runs with these stored weights."""
    worst = min(weights, key=lambda held: held.snr_db)
    original, stored = worst.rows
    # Zeroed or rescaled rows have their own causes, unless they are simply smaller than one step.
    step = float(np.abs(stored).min(where=stored != 0, initial=np.inf))
    zeroed = ~stored.any(axis=1) & (np.abs(original).max(axis=1) > step)
    snrs = [snr_between(original[~zeroed], stored[~zeroed])] if zeroed.any() else []
    snrs += [snr_between(original, remove_gain(original, stored, 0))] if original.shape[1] > 1 else []
    if max(snrs, default=worst.snr_db) > worst.snr_db + thresholds.UNRELATED_DB or not stored.any():
        return 0.0
    return layer.explained_by(layer.replay_with(weights=weights))


def measure_rounding_apart(layer: LayerError) -> tuple[float, float] | None:
    """Measure the outputs' SNR with only the error of the layer's weights, and with only the rest of its error."""
    own, model, tensor = layer.samples[0], layer.model, layer.tensor
    if not layer.weights or own.replayed is None or len(model.topology.producers[tensor].outputs) > 1:
        return None
    stored = {held.name: held.stored for held in layer.weights}
    with_weights = model.compile_part([tensor], own.inputs, stored)(own.inputs)[tensor]
    feed = layer.paired.feed(layer.first) | {tensor: own.reference}
    run = model.compile_part(model.topology.outputs, {tensor: own.reference})
    errors = 0, with_weights - own.replayed, own.unscaled - with_weights
    exact, *parts = (run(feed | {tensor: (own.reference + e).astype(own.reference.dtype)}) for e in errors)
    real = [n for n, v in exact.items() if is_numeric(v) and all(p[n].shape == v.shape for p in parts)]
    first, second = (min((snr_between(exact[n], part[n]) for n in real), default=0) for part in parts)
    return (first, second) if real else None


def find_stored_bias(layer: LayerError) -> str | None:
    bias = layer.stored and layer.stored.find_bias()
    if not bias or (snr := snr_between(bias.original, bias.stored)) > thresholds.POOR_DB:
        return None
    if (share := layer.explained_by(layer.replay_with(weights=[bias]))) < thresholds.MOST:
        return None
    state = f"matches the float one to only {snr:.1f} dB" if bias.stored.any() else "is zero or missing"
    return f"The stored bias {state}, which explains {share:.0%} of this layer's error."


def find_fitted_weights(layer: LayerError) -> str | None:
    """Where the stored weights are not at hand, fit the change in them that would give this error."""
    is_free = energy(layer.error[layer.free]) >= 0.2 * energy(layer.error)  # of a Relu and the range's ends
    fit = fit_weights(layer) if is_free and not layer.weights else None
    # A gain or an offset is linear too, so the weights must explain what those cannot.
    if (
        not fit
        or fit.affine_share > 0.97
        or fit.share < max(thresholds.NEARLY_ALL, 1 - (1 - fit.affine_share) / 4)
    ):
        return None
    return f"A fitted change in the weights explains {min(1, fit.share):.0%} of the worst channels' error."


class WeightFit(NamedTuple):
    """The shares of the error beyond rounding that a fit explains."""

    share: float  # with any weights
    affine_share: float  # with only a gain and an offset per channel


def fit_weights(layer: LayerError) -> WeightFit | None:
    """None where the layer has too few values, or is not one plain linear operator."""
    weighted = [node for node in layer.nodes if node.op in ("Conv", "MatMul", "Gemm")]
    if len(weighted) != 1 or weighted[0].inputs[0] not in layer.samples[0].inputs:
        return None
    errors = np.square(layer.error * layer.free).sum(axis=1)
    excess = by_weights = by_affine = 0.0
    for channel in np.argsort(-errors)[:_CHANNELS]:
        operands = _operands(layer, weighted[0], channel)
        operands = (
            operands[layer.columns] if operands is not None and len(operands) == len(layer.columns) else None
        )
        used = np.flatnonzero(layer.free[channel])
        used = used[:: len(used) // _MOST_POSITIONS + 1]
        if operands is None or len(used) < 2 * operands.shape[1] + 8:
            continue
        error, rounding = layer.error[channel, used], energy(layer.rounding[channel, used])
        excess += energy(error) - rounding
        by_weights += _unexplained(error, operands[used]) - rounding
        by_affine += _unexplained(error, layer.replayed[channel, used, np.newaxis]) - rounding
    return WeightFit(1 - by_weights / excess, 1 - by_affine / excess) if excess > 0 else None


def _unexplained(error: Array, operands: Array) -> float:
    """The energy that a least-squares fit leaves, corrected for the numbers that it was free to choose."""
    design = np.column_stack([operands, np.ones(len(error))])
    gram = design.T @ design
    ridge = 1e-9 * np.trace(gram) * np.eye(len(gram))  # inputs that never vary would make it singular
    left = error - design @ np.linalg.solve(gram + ridge, design.T @ error)
    return energy(left) * len(error) / (len(error) - design.shape[1])


def _operands(layer: LayerError, node: Node, channel: int) -> Array | None:
    """For each value of the channel, the inputs that its weights multiply."""
    inputs = [view.inputs[node.inputs[0]] for view in layer.samples]
    weights = layer.model.model.stored.get(node.inputs[1])
    if weights is None or not all(np.isfinite(values).all() for values in inputs):
        return None
    if node.op != "Conv":
        width = inputs[0].shape[-1]
        return np.concatenate([x.reshape(-1, width) for x in inputs]) if width <= _MOST_WEIGHTS else None
    outputs, depth, *kernel = weights.dims
    if len(kernel) != 2 or layer.model.topology.is_channels_last or np.prod(weights.dims[1:]) > _MOST_WEIGHTS:
        return None
    given = layer.model.model.attributes(node)
    first = channel // (outputs // given.get("group", 1)) * depth
    return np.concatenate(
        [_take_patches(values[:, first : first + depth], kernel, given) for values in inputs]
    )


def _take_patches(images: Array, kernel: list[int], attributes: dict[str, Any]) -> Array:
    """For each result of a 2-D convolution, the input values under its kernel."""
    strides, gaps = (np.array(attributes.get(key, [1, 1])) for key in ("strides", "dilations"))
    sizes, reach = np.array(images.shape[2:]), (np.array(kernel) - 1) * gaps + 1
    pads = np.reshape(attributes.get("pads", [0] * 4), (2, 2)).T
    if (mode := attributes.get("auto_pad")) in (b"SAME_UPPER", b"SAME_LOWER"):
        total = np.maximum((-(-sizes // strides) - 1) * strides + reach - sizes, 0)
        pads = np.stack([total // 2, total - total // 2][:: 1 if mode == b"SAME_UPPER" else -1], 1)
    padded = np.pad(images, [(0, 0), (0, 0), *pads])
    windows = sliding_window_view(padded, tuple(np.minimum(reach, padded.shape[2:])), (2, 3))
    by_position = windows[:, :, :: strides[0], :: strides[1], :: gaps[0], :: gaps[1]].transpose(
        0, 2, 3, 1, 4, 5
    )
    return by_position.reshape(np.prod(by_position.shape[:3]), -1)
