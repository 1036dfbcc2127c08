"""Remedies for ranges: those of quantizers that share a scale, and masks and epsilons that a type cannot hold."""

import math

import numpy as np

from tracediff.base.arrays import Array
from tracediff.base.levels import QuantParams
from tracediff.base.masks import MASK_LEVEL
from tracediff.base.metrics import noise
from tracediff.experiments.calibration import MASKED_DEPTH, CalibrationData
from tracediff.experiments.formats import INTEGER_TYPES, Format
from tracediff.experiments.layers import Layers
from tracediff.experiments.onnx_layers import OnnxLayers
from tracediff.experiments.parts import Operator, SharedScale
from tracediff.experiments.plan import Floor, Gain, Plan, Range, join_plans

_ROOM_IN_16_BITS = 2.0  # one of the eight more bits guards against inputs that were not seen
_MASKING_OPS = ("Add", "Mul", "Where", "Pad", "Expand")
_GUARDING_OPS = ("Add", "Max", "Clip")
_FLOAT16_MASK = -10_000.0  # several of these add up to a finite number
_FLOAT16_EPSILON = float(np.finfo(np.float16).smallest_normal)  # hardware may flush smaller numbers to zero


def set_range(scale: SharedScale, params: QuantParams) -> Plan:
    return Plan(Range.of(quantizer.name, params) for quantizer in scale)


def refit(layers: Layers, plan: Plan, scale: SharedScale, least_db: float, is_tight: bool) -> Plan:
    """Fit the range to the float model's values: to all of them, or for the least squared error."""
    data, now, first = layers.calibration(scale), _list_params(plan, scale), scale[0]
    if data is None or not now or now[0][0].dtype not in INTEGER_TYPES:
        return Plan()
    if now[0][0].dtype != first.written.dtype or plan.get(Gain, first.name):
        return Plan()  # it was fitted when it moved to 16 bits, or got its gains
    form = layers.conventions.format(first.written.dtype)
    fit = CalibrationData.fit_tight if is_tight else CalibrationData.fit_wide
    params, (low, high) = fit(data, form), now[0][1].limits or first.folded
    lost_activation = low < first.folded[0] - (params.step or 0) or high > first.folded[1] + (high - low) / 10
    # A range flatters the samples that it was fitted to, so each half is tried on the other.
    error = (
        sum(other.error(fit(half, form)) for half, other in data.halves)
        if data.halves
        else data.error(params)
    )
    if not lost_activation and error >= noise(least_db) * max(data.error(*pair) for pair in now):
        return Plan()
    return set_range(scale, params)


def reconcile(layers: Layers, plan: Plan, scale: SharedScale, least_db: float) -> Plan:
    """Where the quantizers disagree, give all of them the best scale that any has."""
    data, now = layers.calibration(scale), _list_params(plan, scale)
    options = [params for pair in now for params in pair]
    if all(params.is_same(options[0]) for params in options) or len({params.dtype for params in options}) > 1:
        return Plan()
    best = min(options, key=data.error) if data else options[0]
    if data and data.error(best) >= noise(least_db) * max(data.error(*pair) for pair in now):
        return Plan()
    return set_range(scale, best)


def widen(layers: Layers, plan: Plan, scale: SharedScale, least_db: float, is_refitted: bool = False) -> Plan:
    """Give the quantizers 16 bits: for the same range, or for the float model's values with room to spare."""
    first, now = scale[0], scale[0].params(plan)
    if not (now and now.limits and now.dtype.endswith("int8") and all(map(math.isfinite, now.limits))):
        return Plan()
    (low, high), room = now.limits, 1.0
    if is_refitted:
        if (data := layers.calibration(scale)) is None:
            return Plan()
        low, high = now.limits if plan.get(Gain, first.name) else (data.low, data.high)
        # More room would let through what a folded Clip holds back, and cost a node to restore it.
        room = _ROOM_IN_16_BITS if first.folded[1] == math.inf else 1.0
    return set_range(
        scale, layers.conventions.format(now.dtype.replace("8", "16")).fit_range(low * room, high * room)
    )


def _list_params(plan: Plan, scale: SharedScale) -> list[tuple[QuantParams, QuantParams]]:
    """List the parameters that each quantizer is now written and read with; none once it is in float."""
    return [
        (params, params if plan.get(Range, q.name) else q.read) for q in scale if (params := q.params(plan))
    ]


def exclude_mask(layers: OnnxLayers, plan: Plan, scale: SharedScale, least_db: float) -> Plan:
    """Fit a range that a mask has inflated to the other values, and make the mask as mild."""
    now, data = scale[0].params(plan), layers.calibration(scale)
    if not (now and now.limits and data) or now.limits[0] > MASK_LEVEL or data.low < now.limits[0] / 2:
        return Plan()
    writers = (node for q in scale for node in layers.wiring[q.name].find_producers(layers.model.topology))
    softened = join_plans(_soften_mask(layers, plan, layers.operator(node)) for node in writers)
    return softened | set_range(scale, data.fit_wide(layers.conventions.format(now.dtype)))


def _soften_mask(layers: Layers, plan: Plan, operator: Operator) -> Plan:
    stored = _read_parameters(layers, plan, operator) if operator.op in _MASKING_OPS else {}
    forms = {
        index: layers.format(plan, operator, index) for index in stored if (stored[index] <= MASK_LEVEL).any()
    }
    return Plan(
        Floor(operator.name, at, form, -MASKED_DEPTH)
        for at, form in forms.items()
        if form.dtype in INTEGER_TYPES
    )


def soften_float16_mask(layers: Layers, plan: Plan, operator: Operator, least_db: float) -> Plan:
    """Raise a mask from the end of float16's range, where a sum makes it infinite and a Softmax NaN."""
    stored = _read_parameters(layers, plan, operator) if operator.op in _MASKING_OPS else {}
    low = (
        index
        for index, values in stored.items()
        if values.dtype == np.float16 and (values < _FLOAT16_MASK).any()
    )
    return Plan(Floor(operator.name, index, Format(), _FLOAT16_MASK) for index in low)


def raise_epsilon(layers: Layers, plan: Plan, operator: Operator, least_db: float) -> Plan:
    stored = _read_parameters(layers, plan, operator) if operator.op in _GUARDING_OPS else {}
    small = (
        i for i, v in stored.items() if v.dtype == np.float16 and v.size == 1 and v.item() < _FLOAT16_EPSILON
    )
    lost = (
        index for index in small if index in operator.known and layers.exact(plan, operator, index).item() > 0
    )
    return Plan(Floor(operator.name, index, Format(), _FLOAT16_EPSILON) for index in lost)


def _read_parameters(layers: Layers, plan: Plan, operator: Operator) -> dict[int, Array]:
    return {index: layers.encode(plan, operator, index).values for index in operator.parameters}
