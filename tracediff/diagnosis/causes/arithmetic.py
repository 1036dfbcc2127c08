"""Tests for arithmetic that breaks down: NaN and wraparound, a mask's huge constant, and a runtime's faulty kernel."""

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array, is_numeric, subsample
from tracediff.base.errors import pluralize
from tracediff.base.levels import FLOAT16_MAX
from tracediff.base.masks import MASK_LEVEL, find_masked, find_new_non_finite
from tracediff.base.metrics import energy
from tracediff.diagnosis.causes.catalogue import OVERFLOW, LayerCause
from tracediff.diagnosis.causes.layer_error import LayerError
from tracediff.graph.ops import LINEAR_OPS
from tracediff.graph.quantized import QuantizedGraph
from tracediff.measure.sample_chunk import LayerValues

# Some hardware flushes smaller values to zero.
_SMALLEST_FLOAT16 = float(np.finfo(np.float16).smallest_normal)
_UNDEFINED = {
    "Div": "divides by zero",
    "Reciprocal": "divides by zero",
    "Log": "reads zero or less",
    "Sqrt": "reads a negative value",
    "Pow": "has no result for its input",
}


def find_non_finite(layer: LayerError) -> str | None:
    for values in layer.samples:
        if (broken := find_new_non_finite(values.reference, values.unscaled)).any():
            kind = "NaN" if np.isnan(values.unscaled[broken]).any() else "infinite"
            opening = f"{broken.sum():,} of {broken.size:,} values turn {kind} here, from finite inputs"
            return f"{opening}: {_find_reason(layer, values, broken)}."
    return None


def find_undefined(layer: LayerError) -> LayerCause | None:
    """Find NaN or infinity that no large value explains, as from a division by zero."""
    steps = (_find_undefined_step(layer, values) for values in layer.samples)
    if not ((evidence := find_non_finite(layer)) and (step := next(filter(None, steps), None))):
        return None
    advice = "Add or raise an epsilon (1e-4 is safe in float16), or keep these nodes in float32."
    if lost := _find_lost_epsilon(layer):
        meaning = f"the epsilon of {lost[1]:.3g} in {lost[0]} underflows to zero, so {step}"
        return LayerCause(OVERFLOW.narrow("underflow", advice, meaning=meaning), evidence, origin=lost[0])
    return LayerCause(OVERFLOW.narrow("undefined", advice, meaning=step), evidence)


def _find_reason(layer: LayerError, values: LayerValues, broken: Array) -> str:
    if reason := _find_undefined_step(layer, values):
        return reason
    if scale := layer.hazards.get("invalid-scale"):
        return scale.lower().removesuffix(".")
    if (peak := np.abs(values.reference[broken]).max()) > FLOAT16_MAX / 2:
        return f"in float they reach {peak:.4g}, and float16 ends at {FLOAT16_MAX:,.0f}"
    return f"in float they reach only {peak:.4g}, so a step inside the layer overflows or divides by zero"


def _find_undefined_step(layer: LayerError, values: LayerValues) -> str | None:
    """Name the operator that has no result for the inputs that the candidate gave it."""
    if values.replayed is None or not find_new_non_finite(values.reference, values.replayed).any():
        return None
    return next((f"the {op} {_UNDEFINED[op]}" for op in reversed(layer.ops) if op in _UNDEFINED), None)


def _find_lost_epsilon(layer: LayerError) -> tuple[str, float] | None:
    """Look a few nodes upstream for a constant that is too small for float16."""
    model, nodes = layer.model.model, list(layer.nodes)
    for _ in range(3):
        nodes += [
            model.topology.producers[n]
            for node in nodes
            for n in model.topology.operands(node)
            if n in model.topology.producers
        ]
    for node in (node for node in nodes if node.op in ("Add", "Max", "Clip")):
        for held in QuantizedGraph(model).stored_operands(node):
            if held.values.size == 1 and 0 < held.values.item() < _SMALLEST_FLOAT16:
                return node.outputs[0], held.values.item()
    return None


def find_wraparound(layer: LayerError) -> str | None:
    step, low, high = layer.levels.step, layer.levels.low, layer.levels.high
    for span in (256 * step, 65536 * step) if step else ():
        turns = np.rint(layer.error / span)
        wrapped = (turns != 0) & ~layer.pinned & (layer.replayed != layer.replayed.clip(low, high))
        is_exact = energy((layer.error - turns * span)[wrapped]) < wrapped.sum() * (span / 50) ** 2
        if is_exact and energy(layer.error[wrapped]) > thresholds.MOST * energy(layer.error):
            return f"{wrapped.sum():,} values wrap around, by multiples of {span:.4g}."
    return None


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
