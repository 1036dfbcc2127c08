"""The remedies that `fix` tries. Each gives a Plan for one node or group, empty if it does not apply."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from tracediff.graph.quantized import BIAS, WEIGHTS, QuantizedGraph, StoredValue
from tracediff.graph.topology import Node
from tracediff.numerics.levels import QuantParams
from tracediff.numerics.metrics import channel_rows, energy, noise, snr_between
from tracediff.repair.analysis import Group, QdqAnalysis, int8_reach
from tracediff.repair.calibration import fit_weight_params, round_to_params
from tracediff.repair.plan import Change, Plan, Remedy, Slot
from tracediff.runners.saturation import SEVEN_BIT_REACH
from tracediff.support.arrays import Array

DAMAGE_DB = 6.0  # a tensor that a remedy improves by this much was damaged, not just rounded
WORTH_A_RUN_DB = 1.0  # a gain on the changed tensor itself

_FIRST_PER_CHANNEL_OPSET = 13
_REQUANTIZED = ("int8", "uint8", "int16", "uint16")
_KEEPS_OFFSET = ("Flatten", "Identity", "Reshape", "Squeeze", "Resize")
_EXACT_DB = 60.0
_LOST_BIAS_DB = 12.0  # quantizers correct biases on purpose, but by less than this
_LEAST_CENTRING_SAMPLES = 6


def _current_params(plan: Plan, group: Group) -> list[tuple[QuantParams, QuantParams]]:
    """List the parameters that each quantizer is now written and read with; none once it is in float."""
    return [(params, plan.params.get(q) or q.read) for q in group if (params := plan.params_of(q))]


def _refit(analysis: QdqAnalysis, plan: Plan, group: Group, least_db: float, is_tight: bool) -> Plan:
    data, now = analysis.calibration.get(group), _current_params(plan, group)
    if data is None or not now or now[0][0].dtype not in _REQUANTIZED:
        return Plan()
    if now[0][0].dtype != group[0].written.dtype:
        return Plan()  # it was fitted when it moved to 16 bits
    params = (data.fit_tight if is_tight else data.fit_wide)(now[0][0].dtype, analysis.rules)
    bounds = analysis.folded_bounds(group[0])
    low, high = now[0][1].limits or bounds
    lost_activation = low < bounds[0] - (params.step or 0) or high > bounds[1] + (high - low) / 10
    if not lost_activation and data.error(params) >= noise(least_db) * max(data.error(*pair) for pair in now):
        return Plan()
    return Plan(dict.fromkeys(group, params))


def _reconcile(analysis: QdqAnalysis, plan: Plan, group: Group, least_db: float) -> Plan:
    """Where the quantizers of a group disagree, give all of them the best scale that any has."""
    data, now = analysis.calibration.get(group), _current_params(plan, group)
    options = [params for pair in now for params in pair]
    if all(params.is_same(options[0]) for params in options) or len({params.dtype for params in options}) > 1:
        return Plan()
    best = min(options, key=data.error) if data else options[0]
    if data and data.error(best) >= noise(least_db) * max(data.error(*pair) for pair in now):
        return Plan()
    return Plan(dict.fromkeys(group, best))


def _requantize(
    analysis: QdqAnalysis, node: Node, index: int, now: StoredValue, is_narrow: bool
) -> StoredValue | None:
    counterpart = analysis.counterparts[node]
    exact = counterpart.exact.get(index, now.values if is_narrow else None)
    if exact is None or now.params is None:
        return None if exact is None else StoredValue(exact)
    if now.params.dtype not in _REQUANTIZED or now.params.block_size:
        return StoredValue(exact, now.params) if now.params.dtype == "int32" else None
    is_weights = index == WEIGHTS and counterpart.axis is not None
    axis = now.params.axis if now.params.scale.size > 1 else None
    # Hardware that needs powers of two has one shift for each tensor.
    if is_weights and analysis.model.opset >= _FIRST_PER_CHANNEL_OPSET and not analysis.rules.powers_of_two:
        axis = counterpart.axis
    is_narrow = is_weights and now.params.dtype == "int8" and (is_narrow or analysis.has_seven_bit_weights)
    reach = SEVEN_BIT_REACH if is_narrow else None
    return StoredValue(exact, fit_weight_params(exact, now.params, axis, analysis.rules.powers_of_two, reach))


def _restore_weights(analysis: QdqAnalysis, plan: Plan, node: Node, least_db: float) -> Plan:
    """Quantize the float weights again. The bias too, since it may have been changed to suit the old weights."""
    counterpart, operands, helps = analysis.counterparts[node], {}, False
    for index, exact in counterpart.exact.items():
        now = plan.operand(analysis, node, index)
        was_narrowed = (node, index) in plan.operands and 0 < int8_reach(now) <= SEVEN_BIT_REACH
        if new := _requantize(analysis, node, index, now, was_narrowed):
            operands[node, index] = new
            before, after = (snr_between(exact, round_to_params(v.values, v.params)) for v in (now, new))
            helps |= index != BIAS and after > before + least_db and before < _EXACT_DB
    return Plan(operands=operands if helps else {})


def _narrow_weights(analysis: QdqAnalysis, plan: Plan, node: Node, least_db: float) -> Plan:
    """Quantize int8 weights to 7 bits, except in depthwise kernels, which widen first and cannot saturate."""
    counterpart, graph = analysis.counterparts[node], QuantizedGraph(analysis.model)
    if counterpart.axis is None or graph.is_depthwise(node, counterpart.stored[WEIGHTS].values):
        return Plan()
    now = plan.operand(analysis, node, WEIGHTS)
    new = _requantize(analysis, node, WEIGHTS, now, True) if int8_reach(now) > SEVEN_BIT_REACH else None
    return Plan(operands={(node, WEIGHTS): new} if new else {})


def _restore_bias(analysis: QdqAnalysis, plan: Plan, node: Node, least_db: float) -> Plan:
    exact = analysis.counterparts[node].exact.get(BIAS)
    if exact is None or (node, BIAS) in plan.operands:
        return Plan()
    now = plan.operand(analysis, node, BIAS)
    new = _requantize(analysis, node, BIAS, now, False)
    is_wrong = snr_between(exact, now.values) < (_LOST_BIAS_DB if least_db >= DAMAGE_DB else _EXACT_DB)
    return Plan(operands={(node, BIAS): new} if new and is_wrong else {})


def _correct_bias(analysis: QdqAnalysis, plan: Plan, node: Node, least_db: float) -> Plan:
    """Rounded weights shift each channel's mean, by their error times the mean input. Take that out."""
    counterpart = analysis.counterparts[node]
    if node.op not in ("Conv", "Gemm") or not {WEIGHTS, BIAS} <= counterpart.exact.keys():
        return Plan()
    weights, bias = (plan.operand(analysis, node, index) for index in (WEIGHTS, BIAS))
    mean = analysis.mean_input(node)
    spread = None if mean is None else counterpart.per_input(mean)
    if spread is None or bias.values.size != weights.values.shape[counterpart.axis or 0]:
        return Plan()
    lost = (counterpart.exact[WEIGHTS] - round_to_params(weights.values, weights.params)) * spread
    values = counterpart.exact[BIAS] + channel_rows(lost, counterpart.axis or 0).sum(axis=1, dtype=np.float32)
    if not np.isfinite(values).all() or not energy(values - bias.values):
        return Plan()
    return Plan(operands={(node, BIAS): StoredValue(values, bias.params)})


_RANGE_CAUSES = ("clipping", "coarse")
_SEVEN_BIT_SETTINGS = ("per_channel", "reduce_range")
_range_remedy = partial(Remedy, is_for_ranges=True, causes=_RANGE_CAUSES, is_local=True)
# With a lower bar on the whole model, ranges shrink to fit the search samples, and clip the others.
_refit_remedy = partial(_range_remedy, stage=3, least_db=WORTH_A_RUN_DB)

# Of two that help alike, the earlier is kept. A new remedy is one function and one row.
REMEDIES = (
    _range_remedy("reconcile scales", _reconcile, causes=(*_RANGE_CAUSES, "gain", "offset")),
    Remedy(
        "requantize weights",
        _restore_weights,
        causes=("weights", "dead", "gain"),
        is_local=True,
        mends_damage=True,
        stage=1,
        least_db=WORTH_A_RUN_DB,
        settings=("per_channel",),
    ),
    Remedy("restore bias", _restore_bias, causes=("offset",), is_local=True, mends_damage=True),
    _refit_remedy("refit range", partial(_refit, is_tight=False), mends_damage=True),
    _refit_remedy("tighten range", partial(_refit, is_tight=True)),
    Remedy("7-bit weights", _narrow_weights, causes=("kernel",), stage=0, settings=_SEVEN_BIT_SETTINGS),
    Remedy("correct bias", _correct_bias, stage=2, settings=None),
)
CENTRE_OUTPUTS = Remedy("correct last bias", settings=None)


def centre_outputs(analysis: QdqAnalysis, plan: Plan, errors: Mapping[str, Array]) -> Change:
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
            if params and params.dtype in _REQUANTIZED:
                params = fit_weight_params(values, params, None, analysis.rules.powers_of_two)
            operands[slot] = StoredValue(values, params)
    tensors = tuple(analysis.label(node) for node, _ in operands)
    return Change((CENTRE_OUTPUTS,), tensors, Plan(operands=operands))


def _find_last_bias(analysis: QdqAnalysis, output: str) -> Slot | None:
    tensor = analysis.float_model.topology.origin(output, _KEEPS_OFFSET)
    for node, counterpart in analysis.counterparts.items():
        is_last = counterpart.nodes and tensor in counterpart.nodes[-1].outputs
        if is_last and counterpart.bounds == (-np.inf, np.inf):
            indices = counterpart.stored if node.op == "Add" else [] if counterpart.axis is None else [BIAS]
            return next(((node, index) for index in indices if index in counterpart.stored), None)
    return None
