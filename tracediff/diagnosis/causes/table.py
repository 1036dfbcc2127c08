"""The tests that name a layer's cause. A new cause is one test function and one row of TESTS."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from tracediff.base import thresholds
from tracediff.base.levels import FLOAT16_MAX
from tracediff.diagnosis.causes import kernel, layouts, mask, overflow, patterns, rounding, search, weights
from tracediff.diagnosis.causes.catalogue import (
    CLIPPING,
    COARSE,
    DEAD,
    DEVICE_KERNEL,
    GAIN,
    KERNEL,
    LAYOUT,
    MASK,
    OFFSET,
    OPERATOR,
    OTHER_WEIGHTS,
    OVERFLOW,
    ROUNDING,
    SATURATION,
    UNEXPLAINED,
    WRONG_WEIGHTS,
    Cause,
    LayerCause,
)
from tracediff.diagnosis.causes.layer_error import LayerError
from tracediff.graph.ops import LINEAR_OPS

_MIXED_RANGES = COARSE.narrow(
    "mixed ranges", "Leave this Concat in float or 16 bits, or make its parts separate outputs."
)


# A test gives its evidence, a narrower case of the cause with its evidence, or None. The first that holds counts.
TESTS: tuple[tuple[Callable[[LayerError], LayerCause | str | None], Cause], ...] = (
    (layouts.find_other_type, LAYOUT),
    (
        mask.find_mask_turned_nan,
        MASK.narrow(
            "infinite",
            "Export the model with a finite mask constant, such as -10,000 for float16 or -20 for int8.",
            meaning="a mask turns infinite, and then NaN",
        ),
    ),
    (overflow.find_undefined, OVERFLOW),
    (overflow.find_non_finite, OVERFLOW),
    (
        mask.find_padding_constant,
        MASK.narrow(
            "padding",
            "Pad with the tensor's own lowest value, or leave the padding to the operator that follows.",
            meaning="a padding constant ruins the range",
        ),
    ),
    (mask.find_mask_in_range, MASK),
    (mask.find_lost_mask, MASK.narrow("lost", MASK.advice, meaning="a mask is clipped away")),
    (
        overflow.find_wraparound,
        OVERFLOW.narrow(
            "wrap",
            "Widen the range so that nothing overflows, and report the missing saturation to the vendor.",
        ),
    ),
    (rounding.find_negligible, ROUNDING),
    (kernel.find_saturation, SATURATION),
    (kernel.find_faulty_device, DEVICE_KERNEL),
    (kernel.find_faulty_kernel, KERNEL),
    (patterns.find_partial_rescaling, GAIN),
    (patterns.find_undone_rescaling, GAIN),
    (weights.find_other_weights, OTHER_WEIGHTS),
    (search.find_change, OPERATOR),
    (layouts.find_other_layout, LAYOUT),
    (search.find_other_operator, OPERATOR),
    (rounding.find_float16_rounding, ROUNDING),
    (
        patterns.find_uniform_shift,
        OFFSET.narrow(
            "zero point",
            "Check the zero point: the layer that writes this tensor and the one that reads it must agree.",
        ),
    ),
    (patterns.find_clipping, CLIPPING),
    (rounding.find_mixed_ranges, _MIXED_RANGES),
    (rounding.find_joined_range, _MIXED_RANGES),
    (rounding.find_coarse_step, COARSE),
    (rounding.find_coarse_type, COARSE),
    (rounding.find_plain_rounding, ROUNDING),
    (rounding.find_uneven_rounding, ROUNDING),
    (weights.find_rounded_weights, WRONG_WEIGHTS),
    (weights.find_stored_bias, OFFSET),
    (
        partial(rounding.find_dynamic_rounding, if_coarse=True),
        COARSE.narrow(
            "dynamic", "Outliers in its input stretch the step: leave this layer in float (nodes_to_exclude)."
        ),
    ),
    (rounding.find_dynamic_rounding, ROUNDING),
    (rounding.find_smoothed_rounding, COARSE),
    (
        rounding.find_quantized_cache,
        COARSE.narrow(
            "cache",
            "Give the cache smaller scales or more bits, or keep it in float.",
            meaning="the attention's keys and values are quantized too coarsely",
            is_in_range=False,
        ),
    ),
    (
        patterns.find_shifted_range,
        OFFSET.narrow("shifted range", "Check the zero point: after a Relu, the range should start at zero."),
    ),
    (
        rounding.find_inner_rounding,
        COARSE.narrow("inner", "Keep this layer in float, or have the converter fuse its nodes."),
    ),
    (
        weights.find_fitted_weights,
        WRONG_WEIGHTS.narrow(
            "fitted",
            "If its weights share one scale, quantize them per channel; otherwise give them more bits.",
            meaning="the weights differ from the float model's",
        ),
    ),
    (partial(patterns.find_gain_or_offset, wanted="gain"), GAIN),
    (partial(patterns.find_gain_or_offset, wanted="offset"), OFFSET),
    (patterns.find_dead_channels, DEAD),
    (rounding.find_near_rounding, ROUNDING),
    (rounding.find_repeated_rounding, ROUNDING),
    (partial(weights.find_rounded_weights, least=thresholds.PARTLY), WRONG_WEIGHTS),
    (search.find_possible_difference, OPERATOR),
)


# The findings of `check` that bear on each cause.
_HAZARDS = {
    "coarse": ("concat-ranges", "unfolded-batchnorm"),
    "weights": ("depthwise-one-scale",),
    "dead": ("depthwise-one-scale", "invalid-scale"),
    "offset": ("bias-limit",),
    "unexplained": ("invalid-scale", "bias-limit", "unfolded-batchnorm"),
}


def diagnose(layer: LayerError) -> LayerCause:
    results = ((found, cause) for test, cause in TESTS if (found := test(layer)))
    found, cause = next(results, None) or (_name_unexplained(layer), UNEXPLAINED)
    found = LayerCause(cause, found) if isinstance(found, str) else found
    cause, evidence = found.cause, found.evidence
    if cause in (KERNEL, DEVICE_KERNEL) and (change := search.find_change(layer, trusts_graph=False)):
        evidence += f" It runs as if the model were changed, so that {change.cause.meaning}."
    # What `check` knows of these nodes may say how they came to this.
    more = [layer.hazards[code] for code in _HAZARDS.get(cause.code, ()) if code in layer.hazards]
    return LayerCause(_fit_advice(cause, layer), " ".join([evidence, *more]), found.origin)


def diagnose_rounding(layer: LayerError) -> LayerCause:
    """For a layer that only rounds, but whose rounding was shown to cost most of the output."""
    evidence = f"{rounding.describe_rounding(layer)} The layers after it magnify that error."
    return LayerCause(_fit_advice(COARSE, layer), evidence)


def weigh_rounding(layer: LayerError, found: LayerCause) -> LayerCause:
    """For a coarse culprit, blame the weights if their rounding costs the outputs more than the activations'."""
    if (snrs := weights.measure_rounding_apart(layer)) is None:
        return found
    split = "Alone, rounding its weights leaves the outputs at {:.0f} dB, and its activations at {:.0f} dB."
    if snrs[0] < snrs[1] - thresholds.NOTABLE_LOSS_DB:
        return LayerCause(_fit_advice(WRONG_WEIGHTS, layer), split.format(*snrs))
    return replace(found, evidence=f"{found.evidence} {split.format(*snrs)}")


def _name_unexplained(layer: LayerError) -> LayerCause:
    """Say what was ruled out, and advise only on what could not be."""
    tried, cause = ["rounding", "clipping", "a gain", "an offset"], UNEXPLAINED
    if layer.changes_tried:
        tried.append("another order of the values")
        tried.append(f"{layer.changes_tried} changes to its attributes, constants and operators")
    fit = None if layer.weights else weights.fit_weights(layer)
    if layer.weights or (fit and fit.share < thresholds.MOST):
        tried.append("its stored weights" if layer.weights else "any change in its weights")
    evidence = f"The layer's own SNR is {layer.snr_db:.1f} dB. Ruled out: {', '.join(tried)}."
    if LINEAR_OPS.isdisjoint(layer.ops) or layer.weights:
        return LayerCause(cause, evidence)
    if layer.can_saturate and not layer.own_nodes:
        advice = "On x86 without VNNI 8-bit weights can saturate: try 7 bits (reduce_range, overflow_fix)."
        cause = cause.narrow("possible saturation", advice)
    elif "weights" not in tried[-1] and not layer.stored:
        evidence += " Its weights could not be checked."
        if layer.is_usual:
            evidence += " Other layers with weights have as much error, as rounded weights would leave."
        hint = "Name the quantized model with --encodings, to have its weights checked. "
        is_ir = layer.candidate_trace.info.kind == "openvino"  # which no ONNX model stands behind
        cause = cause.narrow("unexplained weights", cause.advice if is_ir else hint + cause.advice)
    return LayerCause(cause, evidence)


def _fit_advice(cause: Cause, layer: LayerError) -> Cause:
    """Leave out what this candidate already does, or this operator does not have."""
    has_weights = not LINEAR_OPS.isdisjoint(layer.ops)
    params = [held.params for held in layer.weights if held.params]
    is_per_channel = bool(params) and not any(held.has_one_scale for held in layer.weights)
    if cause.is_setting and not layer.is_quantized:
        advice = (
            "Check for a Clip or another limit that the converter added."
            if cause.code == "clipping"
            else "Keep this layer in float32."
        )
        return replace(cause, advice=advice, is_setting=False, is_in_range=False)
    if cause is WRONG_WEIGHTS and is_per_channel:
        unit = "block" if params[0].block_size else "channel"
        return cause.narrow(
            "per channel",
            f"They already have a scale per {unit}: give them more bits, or keep them in float.",
        )
    if cause.code == "coarse" and layer.own_nodes and layer.own_nodes.rounded_block_size:
        return replace(cause, advice="Set accuracy_level to 0, so that its input is not rounded to 8 bits.")
    if cause is SATURATION and "encodings" in layer.candidate_trace.info.runtime:
        advice = (
            "The saturation is this CPU's, and not AIMET's or an NPU's: compare again with --opt-level none."
        )
        return replace(cause, advice=advice)
    if cause is OVERFLOW and np.abs(layer.replayed).max(initial=0) < FLOAT16_MAX**0.5:
        return replace(cause, advice="Keep these nodes in float32, or look for a division by zero in them.")
    if cause is GAIN and "BatchNormalization" in layer.ops:
        return replace(cause, advice="Check this layer's scales, and the BatchNorm that was folded into it.")
    if cause.code == "offset" and not layer.is_quantized:
        return replace(cause, advice="Check that this layer's bias and constants survived conversion.")
    if cause is OFFSET and not has_weights:
        return replace(cause, advice="Check this layer's constants, and its zero point if it has one.")
    if cause is DEAD and not (has_weights and layer.is_quantized and not is_per_channel):
        return replace(cause, advice="Check for zeroed weights, scales or constants in this layer.")
    return cause
