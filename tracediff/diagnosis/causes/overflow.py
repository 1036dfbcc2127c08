"""Tests for values that leave their type: NaN, infinity and wraparound."""

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array
from tracediff.base.levels import FLOAT16_MAX
from tracediff.base.masks import find_new_non_finite
from tracediff.base.metrics import energy
from tracediff.diagnosis.causes.catalogue import OVERFLOW, LayerCause
from tracediff.diagnosis.causes.layer_error import LayerError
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
