"""Tests for a runtime that does not compute what the model specifies."""

from tracediff.base import thresholds
from tracediff.diagnosis.causes.catalogue import UNEXPLAINED, LayerCause
from tracediff.diagnosis.causes.layer_error import LayerError
from tracediff.diagnosis.causes.weights import fit_weights
from tracediff.graph.ops import LINEAR_OPS


def find_faulty_kernel(layer: LayerError) -> str | None:
    clipping, rounding, rest = layer.energies
    unfused = layer.unfused_snr_db if rest >= max(rounding, clipping / 10) else None
    is_harmless = (
        layer.device and layer.snr_db >= thresholds.SURELY_OK_DB
    )  # a device rounds in ways of its own
    if unfused is None or unfused < layer.snr_db + (
        thresholds.CLEAR_DB if is_harmless else thresholds.KERNEL_GAIN_DB
    ):
        return None
    return (
        f"The layer's own SNR is {layer.snr_db:.1f} dB as deployed, but {unfused:.1f} dB when its nodes run one by "
        "one (unfused)."
    )


def find_faulty_device(layer: LayerError) -> str | None:
    if not (layer.device and find_faulty_kernel(layer)):
        return None
    snr = layer.unfused_snr_db or 0
    on_cpu = "the layer is exact" if snr >= thresholds.FLOAT_NOISE_DB else f"it is {snr:.1f} dB"
    return (
        f"On {layer.device} its own SNR is {layer.snr_db:.1f} dB. On the CPU, from the same inputs, {on_cpu}."
    )


def find_saturation(layer: LayerError) -> str | None:
    if not layer.can_saturate or not (evidence := find_faulty_kernel(layer)):
        return None
    is_int8 = any(held.params and held.params.dtype == "int8" for held in layer.weights)
    if not (is_int8 if layer.own_nodes else LINEAR_OPS.intersection(layer.ops)):
        return None
    return (
        f"{evidence.removesuffix('.')}: x86 CPUs without VNNI add 8-bit products in 16 bits, which saturate."
    )


def name_unexplained(layer: LayerError) -> LayerCause:
    """Say what was ruled out, and advise only on what could not be."""
    tried, cause = ["rounding", "clipping", "a gain", "an offset"], UNEXPLAINED
    if layer.changes_tried:
        tried.append("another order of the values")
        tried.append(f"{layer.changes_tried} changes to its attributes, constants and operators")
    fit = None if layer.weights else fit_weights(layer)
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
