"""What can be tried. A remedy gives a Plan for one node or group, empty where it has nothing to offer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tracediff.graph.quantized import QuantParams
from tracediff.graph.topology import Node
from tracediff.numerics.metrics import channel_rows, energy, noise, snr_between
from tracediff.repair.analysis import QdqAnalysis, int8_reach
from tracediff.repair.apply_plan import opset
from tracediff.repair.choose_params import SEVEN_BIT_REACH, fit_weight_params, round_to_params
from tracediff.repair.counterparts import BIAS, WEIGHTS, StoredValue
from tracediff.repair.plan import Change, Plan, Slot
from tracediff.repair.quantizers import Group, is_same
from tracediff.support.arrays import Array

PLAIN_DAMAGE_DB = 6.0  # a tensor that a remedy improves by this much was damaged, not just rounded

_FIRST_PER_CHANNEL_OPSET = 13
_REQUANTIZED = ("int8", "uint8", "int16", "uint16")
_EXACT_DB = 60.0
_LOST_BIAS_DB = 12.0  # quantizers correct biases on purpose, but by less than this
_LEAST_CENTRING_SAMPLES = 6


@dataclass(frozen=True)
class Remedy:
    name: str
    # Takes the least gain in dB, measured on the tensor itself, that makes the change worth a run.
    propose: Callable[[QdqAnalysis, Plan, Any, float], Plan]
    is_for_ranges: bool = False


def _grids(plan: Plan, group: Group) -> list[tuple[QuantParams, QuantParams]]:
    """How the group's values are written and read now. Nothing once they are in float."""
    return [(grid, plan.grids.get(q) or q.read) for q in group if (grid := plan.grid(q))]


def _refit(analysis: QdqAnalysis, plan: Plan, group: Group, least_db: float, is_tight: bool) -> Plan:
    data, now = analysis.calibration.get(group), _grids(plan, group)
    if data is None or not now or now[0][0].dtype not in _REQUANTIZED:
        return Plan()
    if now[0][0].dtype != group[0].written.dtype:
        return Plan()  # it was fitted when it moved to 16 bits
    grid = (data.tight if is_tight else data.wide)(now[0][0].dtype, analysis.rules)
    bounds = analysis.folded_bounds(group[0])
    low, high = now[0][1].limits or bounds
    leaks = low < bounds[0] - (grid.step or 0) or high > bounds[1] + (high - low) / 10  # a lost Relu or Clip
    if not leaks and data.error(grid) >= noise(least_db) * max(data.error(*pair) for pair in now):
        return Plan()
    return Plan(dict.fromkeys(group, grid))


def _reconcile(analysis: QdqAnalysis, plan: Plan, group: Group, least_db: float) -> Plan:
    """Where the members of a group disagree, all take the best of the grids that they have."""
    data, grids = analysis.calibration.get(group), [grid for pair in _grids(plan, group) for grid in pair]
    if all(is_same(grid, grids[0]) for grid in grids) or len({grid.dtype for grid in grids}) > 1:
        return Plan()
    best = min(grids, key=data.error) if data else grids[0]
    if data and data.error(best) >= noise(least_db) * max(data.error(*p) for p in _grids(plan, group)):
        return Plan()
    return Plan(dict.fromkeys(group, best))


def _requantized(
    analysis: QdqAnalysis, node: Node, place: int, now: StoredValue, is_narrow: bool
) -> StoredValue | None:
    counterpart = analysis.counterparts[node]
    exact = counterpart.exact.get(place, now.values if is_narrow else None)
    if exact is None or now.grid is None:
        return None if exact is None else StoredValue(exact)
    if now.grid.dtype not in _REQUANTIZED or now.grid.block_size:
        return StoredValue(exact, now.grid) if now.grid.dtype == "int32" else None
    is_weights = place == WEIGHTS and counterpart.axis is not None
    axis = now.grid.axis if now.grid.scale.size > 1 else None
    # Hardware that needs powers of two has one shift for each tensor.
    if is_weights and opset(analysis.model) >= _FIRST_PER_CHANNEL_OPSET and not analysis.rules.powers_of_two:
        axis = counterpart.axis
    is_narrow = is_weights and now.grid.dtype == "int8" and (is_narrow or analysis.has_seven_bit_weights)
    reach = SEVEN_BIT_REACH if is_narrow else None
    return StoredValue(exact, fit_weight_params(exact, now.grid, axis, analysis.rules.powers_of_two, reach))


def _restore_weights(analysis: QdqAnalysis, plan: Plan, node: Node, least_db: float) -> Plan:
    """The bias comes back with them, since it may have been changed to suit the old weights."""
    counterpart, operands, helps = analysis.counterparts[node], {}, False
    for place, exact in counterpart.exact.items():
        now = plan.operand(analysis, node, place)
        was_narrowed = (node, place) in plan.operands and 0 < int8_reach(now) <= SEVEN_BIT_REACH
        if new := _requantized(analysis, node, place, now, was_narrowed):
            operands[node, place] = new
            before, after = (
                snr_between(exact, round_to_params(held.values, held.grid)) for held in (now, new)
            )
            helps |= place != BIAS and after > before + least_db and before < _EXACT_DB
    return Plan(operands=operands if helps else {})


def _narrow_weights(analysis: QdqAnalysis, plan: Plan, node: Node, least_db: float) -> Plan:
    """Depthwise kernels widen their operands first, so they cannot saturate and keep their eighth bit."""
    counterpart = analysis.counterparts[node]
    if counterpart.axis is None or (
        counterpart.groups > 1 and counterpart.stored[WEIGHTS].values.shape[1] == 1
    ):
        return Plan()
    now = plan.operand(analysis, node, WEIGHTS)
    new = _requantized(analysis, node, WEIGHTS, now, True) if int8_reach(now) > SEVEN_BIT_REACH else None
    return Plan(operands={(node, WEIGHTS): new} if new else {})


def _restore_bias(analysis: QdqAnalysis, plan: Plan, node: Node, least_db: float) -> Plan:
    exact = analysis.counterparts[node].exact.get(BIAS)
    if exact is None or (node, BIAS) in plan.operands:
        return Plan()
    now = plan.operand(analysis, node, BIAS)
    new = _requantized(analysis, node, BIAS, now, False)
    is_wrong = snr_between(exact, now.values) < (_LOST_BIAS_DB if least_db >= PLAIN_DAMAGE_DB else _EXACT_DB)
    return Plan(operands={(node, BIAS): new} if new and is_wrong else {})


def _correct_bias(analysis: QdqAnalysis, plan: Plan, node: Node, least_db: float) -> Plan:
    """Rounded weights shift each channel's mean, by their error times the mean input. Take that out."""
    counterpart = analysis.counterparts[node]
    if node.op not in ("Conv", "Gemm") or not {WEIGHTS, BIAS} <= counterpart.exact.keys():
        return Plan()
    weights, bias, mean = (
        *(plan.operand(analysis, node, at) for at in (WEIGHTS, BIAS)),
        analysis.mean_input(node),
    )
    spread = None if mean is None else counterpart.per_input(mean)
    if spread is None or bias.values.size != weights.values.shape[counterpart.axis or 0]:
        return Plan()
    lost = (counterpart.exact[WEIGHTS] - round_to_params(weights.values, weights.grid)) * spread
    values = counterpart.exact[BIAS] + channel_rows(lost, counterpart.axis or 0).sum(axis=1, dtype=np.float32)
    if not np.isfinite(values).all() or not energy(values - bias.values):
        return Plan()
    return Plan(operands={(node, BIAS): StoredValue(values, bias.grid)})


WIDE_RANGE = Remedy("refit range", partial(_refit, is_tight=False), is_for_ranges=True)
TIGHT_RANGE = Remedy("tighten range", partial(_refit, is_tight=True), is_for_ranges=True)
RECONCILE = Remedy("reconcile scales", _reconcile, is_for_ranges=True)
RESTORE_WEIGHTS = Remedy("requantize weights", _restore_weights)
NARROW_WEIGHTS = Remedy("7-bit weights", _narrow_weights)
RESTORE_BIAS = Remedy("restore bias", _restore_bias)
CORRECT_BIAS = Remedy("correct bias", _correct_bias)
CENTRE_RESULTS = "correct last bias"

# Causes are hints: these are tried first, and the other remedies after them.
BY_CAUSE = {
    "clipping": (RECONCILE, WIDE_RANGE, TIGHT_RANGE),
    "coarse": (RECONCILE, WIDE_RANGE, TIGHT_RANGE),
    "weights": (RESTORE_WEIGHTS,),
    "dead": (RESTORE_WEIGHTS,),
    "gain": (RESTORE_WEIGHTS, RECONCILE),
    "offset": (RECONCILE, RESTORE_BIAS),
}
FOR_ANY_LAYER = (RECONCILE, RESTORE_WEIGHTS, RESTORE_BIAS, WIDE_RANGE, TIGHT_RANGE)


def centre_outputs(analysis: QdqAnalysis, plan: Plan, errors: Mapping[str, Array]) -> Change:
    """Take a lasting offset of the results out of the last biases. `errors` are by sample and channel."""
    operands = {}
    for tensor, by_sample in errors.items():
        slot = _last_bias(analysis, tensor)
        if slot is None or len(by_sample) < _LEAST_CENTRING_SAMPLES:
            continue
        bias, mean = plan.operand(analysis, *slot), by_sample.mean(axis=0)
        # Part of any mean is chance, and that part would be an error on other samples.
        lasting = 1 - by_sample.var(axis=0, ddof=1).sum() / len(by_sample) / (energy(mean) or np.inf)
        if lasting > 0.5 and bias.values.size == mean.size and np.isfinite(mean).all():
            values = (bias.values - lasting * mean.reshape(bias.values.shape)).astype(np.float32)
            grid = bias.grid
            if grid and grid.dtype in _REQUANTIZED:
                grid = fit_weight_params(values, grid, None, analysis.rules.powers_of_two)
            operands[slot] = StoredValue(values, grid)
    return Change(
        CENTRE_RESULTS, tuple(analysis.label(node) for node, _ in operands), Plan(operands=operands)
    )


def _last_bias(analysis: QdqAnalysis, tensor: str) -> Slot | None:
    topology = analysis.float_model.topology
    while topology.op(tensor) in ("Flatten", "Identity", "Reshape", "Squeeze", "Resize"):
        tensor = topology.producers[tensor].inputs[0]
    for node, counterpart in analysis.counterparts.items():
        if (
            counterpart.nodes
            and tensor in counterpart.nodes[-1].outputs
            and counterpart.bounds == (-np.inf, np.inf)
        ):
            places = (
                counterpart.stored if node.op == "Add" else [BIAS] if counterpart.axis is not None else []
            )
            return next(((node, place) for place in places if place in counterpart.stored), None)
    return None
