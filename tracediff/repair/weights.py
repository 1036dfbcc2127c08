"""Remedies for a node's weights and bias."""

from collections.abc import Mapping

import numpy as np

from tracediff.graph.ops import LINEAR_OPS
from tracediff.graph.quantized import BIAS, WEIGHTS, QuantizedGraph, StoredValue
from tracediff.graph.topology import Node
from tracediff.numerics.metrics import channel_rows, energy, snr_between
from tracediff.repair.analysis import Analysis
from tracediff.repair.calibration import (
    INTEGER_TYPES,
    fit_block_params,
    fit_weight_params,
    int8_reach,
    round_to_params,
)
from tracediff.repair.plan import Plan, Slot
from tracediff.runners.saturation import SEVEN_BIT_REACH, can_saturate
from tracediff.support.arrays import Array

DAMAGE_DB = 6.0  # a tensor that a remedy improves by this much was damaged, not just rounded

_FIRST_PER_CHANNEL_OPSET = 13
_KEEPS_OFFSET = ("Flatten", "Identity", "Reshape", "Squeeze", "Resize")
_EXACT_DB = 60.0
_LOST_BIAS_DB = 12.0  # quantizers correct biases on purpose, but by less than this
_LEAST_CENTRING_SAMPLES = 6


def requantize(
    analysis: Analysis, plan: Plan, slot: Slot, exact: Array, is_narrow: bool | None = None
) -> StoredValue | None:
    """Quantize `exact` in the way of the operand that it replaces. `is_narrow` asks for 7 or 8 bits."""
    (node, index), now = slot, plan.operand(analysis, *slot)
    if (params := now.params) is None or params.dtype == "int32":
        return StoredValue(exact, params)
    if params.block_size and params.code_range:
        return StoredValue(exact, fit_block_params(exact, params, params.dtype, params.block_size))
    if params.dtype not in INTEGER_TYPES:
        return None
    is_weights = index == WEIGHTS and analysis.counterparts[node].axis is not None
    axis = params.axis if params.scale.size > 1 else None
    if is_weights and allows_channel_scales(analysis):
        axis = analysis.counterparts[node].axis
    if is_narrow is None:
        is_narrow = (
            int8_reach(now) <= SEVEN_BIT_REACH if slot in plan.operands else analysis.has_seven_bit_weights
        )
    reach = SEVEN_BIT_REACH if is_narrow and is_weights and params.dtype == "int8" else None
    return StoredValue(exact, fit_weight_params(exact, params, axis, analysis.rules.powers_of_two, reach))


def allows_channel_scales(analysis: Analysis) -> bool:
    """Hardware that needs powers of two has one shift for each tensor."""
    return analysis.model.opset >= _FIRST_PER_CHANNEL_OPSET and not analysis.rules.powers_of_two


def restore_weights(analysis: Analysis, plan: Plan, node: Node, least_db: float) -> Plan:
    """Quantize the float weights again. The bias too, since it may have been changed to suit the old weights."""
    operands, helps = {}, False
    for index, exact in plan.exact(analysis, node).items():
        if new := requantize(analysis, plan, (node, index), exact):
            operands[node, index] = new
            if index != BIAS and (before := _measure(exact, plan.operand(analysis, node, index))) < _EXACT_DB:
                helps |= _measure(exact, new) > before + least_db
    return Plan(operands=operands if helps else {})


def _measure(exact: Array, stored: StoredValue) -> float:
    return snr_between(exact, round_to_params(stored.values, stored.params))


def narrow_weights(analysis: Analysis, plan: Plan, node: Node, least_db: float) -> Plan:
    """Quantize int8 weights to 7 bits, except in depthwise kernels, which widen first and cannot saturate."""
    counterpart, graph = analysis.counterparts[node], QuantizedGraph(analysis.model)
    if counterpart.axis is None or graph.is_depthwise(node, counterpart.stored[WEIGHTS].values):
        return Plan()
    now = plan.operand(analysis, node, WEIGHTS)
    if int8_reach(now) <= SEVEN_BIT_REACH or not analysis.may_saturate:
        return Plan()
    new = requantize(
        analysis, plan, (node, WEIGHTS), plan.exact(analysis, node).get(WEIGHTS, now.values), True
    )
    return Plan(operands={(node, WEIGHTS): new} if new else {})


def widen_weights(analysis: Analysis, plan: Plan, node: Node, least_db: float, is_depthwise: bool) -> Plan:
    """Give 7-bit weights their eighth bit: all where this CPU cannot saturate, and otherwise the depthwise ones."""
    exact = plan.exact(analysis, node).get(WEIGHTS)
    if exact is None or analysis.counterparts[node].axis is None or not analysis.has_seven_bit_weights:
        return Plan()
    if (
        is_depthwise != can_saturate(analysis.paired.sides.candidate.info.runtime)
        or (is_depthwise and not QuantizedGraph(analysis.model).is_depthwise(node, exact))
        or not 0 < int8_reach(plan.operand(analysis, node, WEIGHTS)) <= SEVEN_BIT_REACH
    ):
        return Plan()
    new = requantize(analysis, plan, (node, WEIGHTS), exact, False)
    return Plan(operands={(node, WEIGHTS): new} if new else {})


def restore_bias(analysis: Analysis, plan: Plan, node: Node, least_db: float) -> Plan:
    exact = plan.exact(analysis, node).get(BIAS)
    if exact is None or (node, BIAS) in plan.operands or not (node.op in LINEAR_OPS or "Norm" in node.op):
        return Plan()
    now, new = plan.operand(analysis, node, BIAS), requantize(analysis, plan, (node, BIAS), exact)
    is_wrong = snr_between(exact, now.values) < (_LOST_BIAS_DB if least_db >= DAMAGE_DB else _EXACT_DB)
    return Plan(operands={(node, BIAS): new} if new and is_wrong else {})


def correct_bias(analysis: Analysis, plan: Plan, node: Node, least_db: float) -> Plan:
    """Rounded weights shift each channel's mean, by their error times the mean input. Take that out."""
    counterpart, exact = analysis.counterparts[node], plan.exact(analysis, node)
    if node.op not in ("Conv", "Gemm") or not {WEIGHTS, BIAS} <= exact.keys():
        return Plan()
    weights, bias = (plan.operand(analysis, node, index) for index in (WEIGHTS, BIAS))
    if not (weights.params and (channels := analysis.channels(node))):
        return Plan()
    gain = next((gain.factors.ravel() for gain in plan.gains.values() if node in gain.undone_by), 1)
    spread = counterpart.per_input((channels.mean * gain).astype(np.float32))
    if spread is None or bias.values.size != weights.values.shape[counterpart.axis or 0]:
        return Plan()
    lost = (exact[WEIGHTS] - round_to_params(weights.values, weights.params)) * spread
    values = exact[BIAS] + channel_rows(lost, counterpart.axis or 0).sum(axis=1, dtype=np.float32)
    if not np.isfinite(values).all() or not energy(values - bias.values):
        return Plan()
    return Plan(operands={(node, BIAS): StoredValue(values, bias.params)})


def centre_outputs(analysis: Analysis, plan: Plan, errors: Mapping[str, Array]) -> Plan:
    """Correct the last biases for a consistent offset of the outputs. `errors` are by sample and channel."""
    operands = {}
    for tensor, by_sample in errors.items():
        slot = _find_last_bias(analysis, tensor)
        if slot is None or len(by_sample) < _LEAST_CENTRING_SAMPLES:
            continue
        bias, mean = plan.operand(analysis, *slot), by_sample.mean(axis=0)
        # Part of any mean is chance, and that part would be an error on other samples.
        lasting = 1 - by_sample.var(axis=0, ddof=1).sum() / len(by_sample) / (energy(mean) or np.inf)
        if lasting > 0.5 and bias.values.size == mean.size and np.isfinite(mean).all():
            values = (bias.values - lasting * mean.reshape(bias.values.shape)).astype(np.float32)
            params = bias.params
            if params and params.dtype in INTEGER_TYPES:
                params = fit_weight_params(values, params, None, analysis.rules.powers_of_two)
            operands[slot] = StoredValue(values, params)
    return Plan(operands=operands)


def _find_last_bias(analysis: Analysis, output: str) -> Slot | None:
    tensor = analysis.float_model.topology.origin(output, _KEEPS_OFFSET)
    for node, counterpart in analysis.counterparts.items():
        is_last = counterpart.nodes and tensor in counterpart.nodes[-1].outputs
        if is_last and counterpart.bounds == (-np.inf, np.inf):
            indices = counterpart.stored if node.op == "Add" else [] if counterpart.axis is None else [BIAS]
            return next(((node, index) for index in indices if index in counterpart.stored), None)
    return None
