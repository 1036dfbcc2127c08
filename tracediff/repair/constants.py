"""Remedies for constants that a narrow type cannot hold."""

import numpy as np

from tracediff.graph.quantized import StoredValue
from tracediff.graph.topology import Node
from tracediff.numerics.masks import MASK_LEVEL
from tracediff.repair.analysis import Analysis
from tracediff.repair.calibration import INTEGER_TYPES, MASKED_DEPTH, fit_weight_params
from tracediff.repair.plan import Plan

_MASKING_OPS = ("Add", "Mul", "Where", "Pad", "Expand")
_GUARDING_OPS = ("Add", "Max", "Clip")
_FLOAT16_MASK = -10_000.0  # several of these add up to a finite number
_FLOAT16_EPSILON = np.finfo(np.float16).smallest_normal  # hardware may flush smaller numbers to zero


def soften_mask(analysis: Analysis, plan: Plan, node: Node, least_db: float) -> Plan:
    operands = {}
    for index in analysis.counterparts[node].stored if node.op in _MASKING_OPS else ():
        now = plan.operand(analysis, node, index)
        if now.params and now.params.dtype in INTEGER_TYPES and (now.values <= MASK_LEVEL).any():
            mild = np.maximum(plan.exact(analysis, node).get(index, now.values), np.float32(-MASKED_DEPTH))
            params = fit_weight_params(mild, now.params, None, analysis.rules.powers_of_two)
            operands[node, index] = StoredValue(mild, params)
    return Plan(operands=operands)


def soften_float16_mask(analysis: Analysis, plan: Plan, node: Node, least_db: float) -> Plan:
    """A mask at the end of float16's range becomes infinite in a sum, and then NaN in a Softmax or a product."""
    stored = _list_float16(analysis, plan, node) if node.op in _MASKING_OPS else {}
    low = {index: values for index, values in stored.items() if (values < _FLOAT16_MASK).any()}
    return Plan(operands={(node, at): StoredValue(np.maximum(low[at], _FLOAT16_MASK)) for at in low})


def raise_epsilon(analysis: Analysis, plan: Plan, node: Node, least_db: float) -> Plan:
    operands, exact = {}, plan.exact(analysis, node)
    for index, values in _list_float16(analysis, plan, node).items() if node.op in _GUARDING_OPS else ():
        if values.size == 1 and index in exact and exact[index].item() > 0 and values < _FLOAT16_EPSILON:
            operands[node, index] = StoredValue(np.full_like(values, _FLOAT16_EPSILON))
    return Plan(operands=operands)


def _list_float16(analysis: Analysis, plan: Plan, node: Node) -> dict[int, np.ndarray]:
    stored = {index: plan.operand(analysis, node, index) for index in analysis.counterparts[node].stored}
    return {index: held.values for index, held in stored.items() if held.values.dtype == np.float16}
