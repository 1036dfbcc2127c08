"""The last resort: take layers to 16 bits or to float, as few as possible."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

import numpy as np

from tracediff.graph.quantization import Quantization
from tracediff.repair.originals import Stored
from tracediff.repair.patient import Parts, Patient
from tracediff.repair.plan import Change, Plan, joined
from tracediff.repair.qdq import Quantizer

_ROOM_IN_16_BITS = 2.0  # one of the eight more bits guards against inputs that were not seen
_BATCH_SHARE = 0.5  # of the impact that the budget can remove
_SINGLES = 2


def moves(
    patient: Patient, plan: Plan, parts: Mapping[str, Parts], impacts: Mapping[str, float], movable: int
) -> Iterator[list[Change]]:
    """Rival moves of the layers that remove most noise for their cost: a few, all that fit, then one by one.

    Where the loss is spread out, one layer's gain is too small to measure, so layers move in batches.
    """
    parts = {name: _with_twins(patient, parts[name]) for name in impacts}
    plans = {name: found for name in parts if (found := to_float(patient, plan, parts[name]))}
    costs = {name: found.moved(patient) for name, found in plans.items()}
    chosen, spent = list[str](), plan.moved(patient)
    while fitting := [name for name in plans if name not in chosen and len(spent | costs[name]) <= movable]:
        chosen.append(max(fitting, key=lambda name: impacts[name] / (len(costs[name] - spent) + 0.5)))
        spent |= costs[chosen[-1]]
    removed = list(accumulate(impacts[name] for name in chosen))
    few = 1 + sum(share < _BATCH_SHARE * removed[-1] for share in removed)
    for batch in (chosen[:few], chosen, *([name] for name in chosen[:_SINGLES])):
        yield [
            Change(
                "move to 16 bits", tuple(batch), joined(to_16_bits(patient, plan, parts[n]) for n in batch)
            ),
            Change("move to float", tuple(batch), joined(plans[name] for name in batch)),
        ]


def to_16_bits(patient: Patient, plan: Plan, parts: Parts) -> Plan:
    """Widen the results. The weights keep their bits."""
    grids: dict[Quantizer, Quantization] = {}
    for group in parts.groups:
        demand, now = patient.demands.get(group), plan.grid(group[0])
        if demand and now and now.dtype.endswith("int8"):
            # More room would let through what a folded Clip holds back, and cost a node to restore it.
            room = _ROOM_IN_16_BITS if patient.folded_bounds(group[0])[1] == np.inf else 1.0
            grids |= dict.fromkeys(
                group, demand.wide(now.dtype.replace("8", "16"), patient.rules.widened(), room)
            )
    return Plan(grids, in_16_bits=frozenset(patient.around(grids)))


def to_float(patient: Patient, plan: Plan, parts: Parts) -> Plan:
    """Remove the results' quantizers. Their readers then run in float too, so all get their weights back."""
    quantizers = [q for group in parts.groups for q in group if plan.grid(q)]
    nodes = ({*parts.nodes, *patient.around(quantizers)} - plan.in_float) & patient.with_codes
    operands = {
        (node, place): Stored(patient.originals[node].exact.get(place, held.values))
        for node in sorted(nodes, key=patient.topology.place)
        for place, held in patient.originals[node].stored.items()
    }
    return Plan(dict.fromkeys(quantizers), operands, in_float=frozenset(patient.around(quantizers) | nodes))


def _with_twins(patient: Patient, parts: Parts) -> Parts:
    """A tensor and its multiple, as in a HardSwish, are rounded alike. Sparing only one of them gains nothing."""
    groups = list(parts.groups)
    for node in patient.around(q for group in parts.groups for q in group):
        factors = patient.originals[node].stored.values()
        if node.op in ("Mul", "Div") and any(factor.values.size == 1 for factor in factors):
            groups += [
                group for group in patient.groups if group not in groups and node in patient.around(group)
            ]
    return Parts(parts.nodes, groups)
