"""What can be tried. A remedy gives a Plan for one node or group, empty where it has nothing to offer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tracediff.arrays import Array
from tracediff.graph.quantization import Quantization
from tracediff.graph.topology import Node
from tracediff.metrics import channel_rows, energy, noise, snr_between
from tracediff.repair.fitting import SEVEN_BIT_REACH, rounded, weight_grid
from tracediff.repair.originals import BIAS, WEIGHTS, Stored
from tracediff.repair.patient import Patient, int8_reach
from tracediff.repair.plan import Change, Plan, Slot
from tracediff.repair.qdq import Group, is_same
from tracediff.repair.rewrite import opset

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
    prescribe: Callable[[Patient, Plan, Any, float], Plan]
    is_for_ranges: bool = False


def _grids(plan: Plan, group: Group) -> list[tuple[Quantization, Quantization]]:
    """How the group's values are written and read now. Nothing once they are in float."""
    return [(grid, plan.grids.get(q) or q.read) for q in group if (grid := plan.grid(q))]


def _refit(patient: Patient, plan: Plan, group: Group, least_db: float, is_tight: bool) -> Plan:
    demand, now = patient.demands.get(group), _grids(plan, group)
    if demand is None or not now or now[0][0].dtype not in _REQUANTIZED:
        return Plan()
    if now[0][0].dtype != group[0].written.dtype:
        return Plan()  # it was fitted when it moved to 16 bits
    grid = (demand.tight if is_tight else demand.wide)(now[0][0].dtype, patient.rules)
    bounds = patient.folded_bounds(group[0])
    low, high = now[0][1].limits or bounds
    leaks = low < bounds[0] - (grid.step or 0) or high > bounds[1] + (high - low) / 10  # a lost Relu or Clip
    if not leaks and demand.error(grid) >= noise(least_db) * max(demand.error(*pair) for pair in now):
        return Plan()
    return Plan(dict.fromkeys(group, grid))


def _reconcile(patient: Patient, plan: Plan, group: Group, least_db: float) -> Plan:
    """Where the members of a group disagree, all take the best of the grids that they have."""
    demand, grids = patient.demands.get(group), [grid for pair in _grids(plan, group) for grid in pair]
    if all(is_same(grid, grids[0]) for grid in grids) or len({grid.dtype for grid in grids}) > 1:
        return Plan()
    best = min(grids, key=demand.error) if demand else grids[0]
    if demand and demand.error(best) >= noise(least_db) * max(demand.error(*p) for p in _grids(plan, group)):
        return Plan()
    return Plan(dict.fromkeys(group, best))


def _requantized(patient: Patient, node: Node, place: int, now: Stored, is_narrow: bool) -> Stored | None:
    original = patient.originals[node]
    exact = original.exact.get(place, now.values if is_narrow else None)
    if exact is None or now.grid is None:
        return None if exact is None else Stored(exact)
    if now.grid.dtype not in _REQUANTIZED or now.grid.block_size:
        return Stored(exact, now.grid) if now.grid.dtype == "int32" else None
    is_weights = place == WEIGHTS and original.axis is not None
    axis = now.grid.axis if now.grid.scale.size > 1 else None
    # Hardware that needs powers of two has one shift for each tensor.
    if is_weights and opset(patient.model) >= _FIRST_PER_CHANNEL_OPSET and not patient.rules.powers_of_two:
        axis = original.axis
    is_narrow = is_weights and now.grid.dtype == "int8" and (is_narrow or patient.has_seven_bit_weights)
    reach = SEVEN_BIT_REACH if is_narrow else None
    return Stored(exact, weight_grid(exact, now.grid, axis, patient.rules.powers_of_two, reach))


def _restore_weights(patient: Patient, plan: Plan, node: Node, least_db: float) -> Plan:
    """The bias comes back with them, since it may have been changed to suit the old weights."""
    original, operands, helps = patient.originals[node], {}, False
    for place, exact in original.exact.items():
        now = plan.operand(patient, node, place)
        was_narrowed = (node, place) in plan.operands and 0 < int8_reach(now) <= SEVEN_BIT_REACH
        if new := _requantized(patient, node, place, now, was_narrowed):
            operands[node, place] = new
            before, after = (snr_between(exact, rounded(held.values, held.grid)) for held in (now, new))
            helps |= place != BIAS and after > before + least_db and before < _EXACT_DB
    return Plan(operands=operands if helps else {})


def _narrow_weights(patient: Patient, plan: Plan, node: Node, least_db: float) -> Plan:
    """Depthwise kernels widen their operands first, so they cannot saturate and keep their eighth bit."""
    original = patient.originals[node]
    if original.axis is None or (original.groups > 1 and original.stored[WEIGHTS].values.shape[1] == 1):
        return Plan()
    now = plan.operand(patient, node, WEIGHTS)
    new = _requantized(patient, node, WEIGHTS, now, True) if int8_reach(now) > SEVEN_BIT_REACH else None
    return Plan(operands={(node, WEIGHTS): new} if new else {})


def _restore_bias(patient: Patient, plan: Plan, node: Node, least_db: float) -> Plan:
    exact = patient.originals[node].exact.get(BIAS)
    if exact is None or (node, BIAS) in plan.operands:
        return Plan()
    now = plan.operand(patient, node, BIAS)
    new = _requantized(patient, node, BIAS, now, False)
    is_wrong = snr_between(exact, now.values) < (_LOST_BIAS_DB if least_db >= PLAIN_DAMAGE_DB else _EXACT_DB)
    return Plan(operands={(node, BIAS): new} if new and is_wrong else {})


def _correct_bias(patient: Patient, plan: Plan, node: Node, least_db: float) -> Plan:
    """Rounded weights shift each channel's mean, by their error times the mean input. Take that out."""
    original = patient.originals[node]
    if node.op not in ("Conv", "Gemm") or not {WEIGHTS, BIAS} <= original.exact.keys():
        return Plan()
    weights, bias, mean = (
        *(plan.operand(patient, node, at) for at in (WEIGHTS, BIAS)),
        patient.mean_input(node),
    )
    spread = None if mean is None else original.per_input(mean)
    if spread is None or bias.values.size != weights.values.shape[original.axis or 0]:
        return Plan()
    lost = (original.exact[WEIGHTS] - rounded(weights.values, weights.grid)) * spread
    values = original.exact[BIAS] + channel_rows(lost, original.axis or 0).sum(axis=1, dtype=np.float32)
    if not np.isfinite(values).all() or not energy(values - bias.values):
        return Plan()
    return Plan(operands={(node, BIAS): Stored(values, bias.grid)})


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


def centred_results(patient: Patient, plan: Plan, errors: Mapping[str, Array]) -> Change:
    """Take a lasting offset of the results out of the last biases. `errors` are by sample and channel."""
    operands = {}
    for tensor, by_sample in errors.items():
        slot = _last_bias(patient, tensor)
        if slot is None or len(by_sample) < _LEAST_CENTRING_SAMPLES:
            continue
        bias, mean = plan.operand(patient, *slot), by_sample.mean(axis=0)
        # Part of any mean is chance, and that part would be an error on other samples.
        lasting = 1 - by_sample.var(axis=0, ddof=1).sum() / len(by_sample) / (energy(mean) or np.inf)
        if lasting > 0.5 and bias.values.size == mean.size and np.isfinite(mean).all():
            values = (bias.values - lasting * mean.reshape(bias.values.shape)).astype(np.float32)
            grid = bias.grid
            if grid and grid.dtype in _REQUANTIZED:
                grid = weight_grid(values, grid, None, patient.rules.powers_of_two)
            operands[slot] = Stored(values, grid)
    return Change(CENTRE_RESULTS, tuple(patient.label(node) for node, _ in operands), Plan(operands=operands))


def _last_bias(patient: Patient, tensor: str) -> Slot | None:
    topology = patient.float_model.topology
    while topology.op(tensor) in ("Flatten", "Identity", "Reshape", "Squeeze", "Resize"):
        tensor = topology.producers[tensor].inputs[0]
    for node, original in patient.originals.items():
        if original.nodes and tensor in original.nodes[-1].outputs and original.bounds == (-np.inf, np.inf):
            places = original.stored if node.op == "Add" else [BIAS] if original.axis is not None else []
            return next(((node, place) for place in places if place in original.stored), None)
    return None
