"""Tests for a runtime that does not compute what the model specifies."""

from tracediff.base import thresholds
from tracediff.diagnosis.causes.layer_error import LayerError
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
