"""Remedies for masks and epsilons, which a narrow type cannot hold."""

import numpy as np

from tracediff.base.arrays import Array
from tracediff.base.masks import MASK_LEVEL
from tracediff.experiments.calibration import MASKED_DEPTH
from tracediff.experiments.formats import INTEGER_TYPES, Format
from tracediff.experiments.layers import Layers
from tracediff.experiments.onnx_layers import OnnxLayers
from tracediff.experiments.parts import Operator, SharedScale
from tracediff.experiments.plan import Floor, Plan, join_plans
from tracediff.experiments.remedies.ranges import set_range

_MASKING_OPS = ("Add", "Mul", "Where", "Pad", "Expand")
_GUARDING_OPS = ("Add", "Max", "Clip")
_FLOAT16_MASK = -10_000.0  # several of these add up to a finite number
_FLOAT16_EPSILON = float(np.finfo(np.float16).smallest_normal)  # hardware may flush smaller numbers to zero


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
