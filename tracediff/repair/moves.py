"""The last resort: give the most sensitive layers more bits, or take them from the float model. As few as possible."""

from collections.abc import Collection, Iterator
from itertools import accumulate

import numpy as np

from tracediff.graph.float16 import uses_float16
from tracediff.numerics.levels import QuantParams
from tracediff.repair.analysis import Analysis
from tracediff.repair.budget import WEIGHTED_OPS
from tracediff.repair.calibration import fit_range
from tracediff.repair.diagnosis import Diagnosis
from tracediff.repair.kernels import stop_quantizing_input, widen_blocks
from tracediff.repair.plan import Change, Method, Plan, join_plans
from tracediff.repair.quantizers import Group, Quantizer

TO_8_BITS = Method("move to 8 bits", settings=None)
TO_16_BITS = Method("move to 16 bits")
TO_FLOAT_INPUT = Method("compute in float", needs_float=True)
TO_WIDE_WEIGHTS = Method("compute in float, with 16-bit weights", needs_float=True)
TO_FLOAT = Method("move to float", needs_float=True)
EXPORTED_AS_LISTS = (TO_16_BITS, TO_FLOAT_INPUT, TO_WIDE_WEIGHTS, TO_FLOAT)
RESTORE = Method("restore operator", settings=None)

_ROOM_IN_16_BITS = 2.0  # one of the eight more bits guards against inputs that were not seen
_BATCH_SHARE = 0.5  # of the blame that the budget can remove
_SINGLES = 2
_MOST_RANKED = 200


def propose_batches(analysis: Analysis, plan: Plan, found: Diagnosis, movable: int) -> Iterator[list[Change]]:
    """Propose moving the layers that remove most noise for their cost: a few, all that fit, then one by one.

    Where the loss is spread out, one layer's gain is too small to measure, so layers move in batches.
    """
    blames, spent, chosen = found.blames, set(plan.moved), list[str]()
    leaders = sorted(blames, key=blames.__getitem__, reverse=True)[:_MOST_RANKED]
    blamed = {name: _add_gained_inputs(analysis, plan, name) for name in leaders}
    around = {name: found.add_readers(layers) for name, layers in blamed.items()}
    plans = {name: moved for name in leaders if (moved := to_float(analysis, plan, around[name]))}
    costs = {name: moved.moved.keys() for name, moved in plans.items()}
    # A hundredth of the weights costs as much as a hundredth of the layers.
    sizes = {node: sum(s.values.size for s in c.stored.values()) for node, c in analysis.counterparts.items()}
    per_weight = len(analysis.layers.all) / max(sum(sizes.values()), 1)

    def find_worth(name: str) -> float:
        return blames[name] / (0.5 + sum(1 + per_weight * sizes[node] for node in costs[name] - spent))

    while fitting := [name for name in plans if name not in chosen and len(spent | costs[name]) <= movable]:
        chosen.append(max(fitting, key=find_worth))
        spent |= costs[chosen[-1]]
    removed = list(accumulate(blames[name] for name in chosen))
    few = 1 + sum(share < _BATCH_SHARE * removed[-1] for share in removed)
    for batch in (chosen[:few], chosen, *([name] for name in chosen[:_SINGLES])):
        yield propose_moves(
            analysis, plan, *(set[str]().union(*map(table.__getitem__, batch)) for table in (blamed, around))
        )


def propose_moves(
    analysis: Analysis, plan: Plan, layers: Collection[str], around: Collection[str]
) -> list[Change]:
    """Propose rival moves, the mildest first. The layers `around` would go to float for these to be exact."""
    parts = analysis.parts_of(layers)
    plans = {
        TO_8_BITS: join_plans(widen_blocks(analysis, plan, name) for name in parts.layers),
        TO_16_BITS: _to_16_bits(analysis, plan, _add_scaled_copies(analysis, parts.groups)),
        TO_FLOAT_INPUT: join_plans(stop_quantizing_input(analysis, plan, n, "int8") for n in parts.layers),
        TO_WIDE_WEIGHTS: join_plans(stop_quantizing_input(analysis, plan, n, "int16") for n in parts.layers),
        TO_FLOAT: to_float(analysis, plan, around),
    }
    return [Change((method,), tuple(parts.layers), moved) for method, moved in plans.items()]


def to_float(analysis: Analysis, plan: Plan, layers: Collection[str]) -> Plan:
    new = analysis.runs.add_inseparable(layers) - plan.in_float
    nodes = analysis.layers.reduced.intersection(analysis.parts_of(new).nodes)
    return Plan(in_float=frozenset(new), moved=dict.fromkeys(nodes, "float"))


def restore_operators(analysis: Analysis, plan: Plan, layers: Collection[str]) -> Change:
    """Take layers from the float model, and keep their quantizers. Only one with weights then leaves its type."""
    parts = analysis.parts_of(analysis.runs.add_inseparable(layers) - plan.in_float - plan.restored)
    weighted = [
        n
        for n in analysis.layers.reduced.intersection(parts.nodes)
        if n.op in WEIGHTED_OPS or not analysis.quantizers
    ]
    is_free = not uses_float16(analysis.model)  # there, the float model's operator is also a move to float32
    restored = Plan(
        restored=frozenset(parts.layers if is_free else ()), moved=dict.fromkeys(weighted, "float")
    )
    return Change((RESTORE,), tuple(parts.layers), restored)


def _to_16_bits(analysis: Analysis, plan: Plan, groups: list[Group]) -> Plan:
    """Give activations 16 bits. The weights keep theirs."""
    changed, rules = dict[Quantizer, QuantParams](), analysis.rules.widened()
    for group in groups:
        data, now = analysis.calibration.get(group), plan.params_of(group[0])
        if data and now and now.limits and now.dtype.endswith("int8"):
            # More room would let through what a folded Clip holds back, and cost a node to restore it.
            room = _ROOM_IN_16_BITS if analysis.folded_bounds(group[0])[1] == np.inf else 1.0
            low, high = now.limits if group[0] in plan.gains else (data.low, data.high)
            changed |= dict.fromkeys(
                group, fit_range(low * room, high * room, now.dtype.replace("8", "16"), rules)
            )
    nodes = (analysis.around(changed) & analysis.layers.all).difference(plan.moved)
    return Plan(changed, moved=dict.fromkeys(nodes, "16 bits"))


def _add_scaled_copies(analysis: Analysis, given: list[Group]) -> list[Group]:
    """Add the quantizers of a tensor's multiples, as in a HardSwish. They round alike, so all must move."""
    groups = list(given)
    for node in sorted(analysis.around(q for group in given for q in group), key=analysis.topology.index):
        factors = analysis.counterparts[node].stored.values()
        if node.op in ("Mul", "Div") and any(factor.values.size == 1 for factor in factors):
            groups += [g for g in analysis.groups if g not in groups and node in analysis.around(g)]
    return groups


def _add_gained_inputs(analysis: Analysis, plan: Plan, layer: str) -> set[str]:
    """A tensor that is rounded only after a Mul has its error blamed on the layer that reads it."""
    gained = {analysis.float_name(q.source) for q, gain in plan.gains.items() if not gain.is_folded}
    return {layer, *(name for name in analysis.setup.sources[layer] if name in gained)}
