"""The last resort: take layers to 16 bits or to float, as few as possible."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

import numpy as np

from tracediff.graph.quantized import QuantParams
from tracediff.repair.analysis import LayerParts, QdqAnalysis
from tracediff.repair.counterparts import StoredValue
from tracediff.repair.plan import Change, Plan, join_plans
from tracediff.repair.quantizers import Quantizer

_ROOM_IN_16_BITS = 2.0  # one of the eight more bits guards against inputs that were not seen
_BATCH_SHARE = 0.5  # of the impact that the budget can remove
_SINGLES = 2


def propose_moves(
    analysis: QdqAnalysis,
    plan: Plan,
    parts: Mapping[str, LayerParts],
    impacts: Mapping[str, float],
    movable: int,
) -> Iterator[list[Change]]:
    """Rival moves of the layers that remove most noise for their cost: a few, all that fit, then one by one.

    Where the loss is spread out, one layer's gain is too small to measure, so layers move in batches.
    """
    parts = {name: _with_twins(analysis, parts[name]) for name in impacts}
    plans = {name: found for name in parts if (found := to_float(analysis, plan, parts[name]))}
    costs = {name: found.moved(analysis) for name, found in plans.items()}
    chosen, spent = list[str](), plan.moved(analysis)
    while fitting := [name for name in plans if name not in chosen and len(spent | costs[name]) <= movable]:
        chosen.append(max(fitting, key=lambda name: impacts[name] / (len(costs[name] - spent) + 0.5)))
        spent |= costs[chosen[-1]]
    removed = list(accumulate(impacts[name] for name in chosen))
    few = 1 + sum(share < _BATCH_SHARE * removed[-1] for share in removed)
    for batch in (chosen[:few], chosen, *([name] for name in chosen[:_SINGLES])):
        yield [
            Change(
                "move to 16 bits",
                tuple(batch),
                join_plans(to_16_bits(analysis, plan, parts[n]) for n in batch),
            ),
            Change("move to float", tuple(batch), join_plans(plans[name] for name in batch)),
        ]


def to_16_bits(analysis: QdqAnalysis, plan: Plan, parts: LayerParts) -> Plan:
    """Widen the results. The weights keep their bits."""
    grids: dict[Quantizer, QuantParams] = {}
    for group in parts.groups:
        data, now = analysis.calibration.get(group), plan.grid(group[0])
        if data and now and now.dtype.endswith("int8"):
            # More room would let through what a folded Clip holds back, and cost a node to restore it.
            room = _ROOM_IN_16_BITS if analysis.folded_bounds(group[0])[1] == np.inf else 1.0
            grids |= dict.fromkeys(
                group, data.wide(now.dtype.replace("8", "16"), analysis.rules.widened(), room)
            )
    return Plan(grids, in_16_bits=frozenset(analysis.around(grids)))


def to_float(analysis: QdqAnalysis, plan: Plan, parts: LayerParts) -> Plan:
    """Remove the results' quantizers. Their readers then run in float too, so all get their weights back."""
    quantizers = [q for group in parts.groups for q in group if plan.grid(q)]
    nodes = ({*parts.nodes, *analysis.around(quantizers)} - plan.in_float) & analysis.with_codes
    operands = {
        (node, place): StoredValue(analysis.counterparts[node].exact.get(place, held.values))
        for node in sorted(nodes, key=analysis.topology.place)
        for place, held in analysis.counterparts[node].stored.items()
    }
    return Plan(dict.fromkeys(quantizers), operands, in_float=frozenset(analysis.around(quantizers) | nodes))


def _with_twins(analysis: QdqAnalysis, parts: LayerParts) -> LayerParts:
    """A tensor and its multiple, as in a HardSwish, are rounded alike. Sparing only one of them gains nothing."""
    groups = list(parts.groups)
    for node in analysis.around(q for group in parts.groups for q in group):
        factors = analysis.counterparts[node].stored.values()
        if node.op in ("Mul", "Div") and any(factor.values.size == 1 for factor in factors):
            groups += [
                group for group in analysis.groups if group not in groups and node in analysis.around(group)
            ]
    return LayerParts(parts.nodes, groups)
