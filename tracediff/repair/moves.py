"""The last resort: give the most sensitive layers more bits, or take them from the float model. As few as possible."""

from collections.abc import Collection, Iterator
from itertools import accumulate

from tracediff.experiments.onnx_layers import OnnxLayers
from tracediff.experiments.plan import Gain, InFloat, Plan, Restore
from tracediff.experiments.remedies.table import MOVES, Change, Remedy, propose
from tracediff.graph.emulation import uses_float16
from tracediff.repair.budget import Budget
from tracediff.repair.hints import RepairHints

TO_FLOAT = Remedy("move to float", needs_float=True)
RESTORE = Remedy("restore operator")

_BATCH_SHARE = 0.5  # of the blame that the budget can remove
_SINGLES = 2
_MOST_RANKED = 200


def propose_batches(
    layers: OnnxLayers, plan: Plan, hints: RepairHints, budget: Budget
) -> Iterator[list[Change]]:
    """Propose moving the layers that remove most noise for their cost: a few, all that fit, then one by one.

    Where the loss is spread out, one layer's gain is too small to measure, so layers move in batches.
    """
    blames, spent, chosen = hints.blames, set(budget.find_moved(plan)), list[str]()
    leaders = sorted(blames, key=blames.__getitem__, reverse=True)[:_MOST_RANKED]
    blamed = {name: _add_gained_inputs(layers, plan, name) for name in leaders}
    around = {name: hints.add_readers(own) for name, own in blamed.items()}
    plans = {name: moved for name in leaders if (moved := to_float(layers, plan, around[name]))}
    costs = {name: budget.find_moved(moved).keys() for name, moved in plans.items()}

    def find_worth(name: str) -> float:
        return blames[name] / (0.5 + sum(map(budget.weigh, costs[name] - spent)))

    while fitting := [
        name for name in plans if name not in chosen and len(spent | costs[name]) <= budget.movable
    ]:
        chosen.append(max(fitting, key=find_worth))
        spent |= costs[chosen[-1]]
    removed = list(accumulate(blames[name] for name in chosen))
    few = 1 + sum(share < _BATCH_SHARE * removed[-1] for share in removed)
    for batch in (chosen[:few], chosen, *([name] for name in chosen[:_SINGLES])):
        yield propose_moves(
            layers, plan, *(set[str]().union(*map(own.__getitem__, batch)) for own in (blamed, around))
        )


def propose_moves(
    layers: OnnxLayers, plan: Plan, scope: Collection[str], around: Collection[str]
) -> list[Change]:
    """Propose rival moves, the mildest first. The layers `around` would go to float for these to be exact."""
    names, wider = tuple(layers.list_layers(scope)), _add_scaled_copies(layers, scope)
    plans = {
        move: propose(layers, plan, move, wider if move.parts == "calibrated" else scope, 0).plan
        for move in MOVES
    }
    return [
        Change((move,), names, own)
        for move, own in (plans | {TO_FLOAT: to_float(layers, plan, around)}).items()
    ]


def to_float(layers: OnnxLayers, plan: Plan, scope: Collection[str]) -> Plan:
    return Plan.in_float(layers.add_inseparable(scope) - plan.tensors(InFloat))


def restore_operators(layers: OnnxLayers, plan: Plan, scope: Collection[str]) -> Change:
    """Take layers from the float model, and keep their quantizers. In float16, that would be a move to float32."""
    names = layers.list_layers(layers.add_inseparable(scope) - plan.tensors(InFloat) - plan.tensors(Restore))
    return Change(
        (RESTORE,), tuple(names), Plan() if uses_float16(layers.model) else Plan(map(Restore, names))
    )


def _add_scaled_copies(layers: OnnxLayers, scope: Collection[str]) -> set[str]:
    """Add the quantizers of a tensor's multiples, as in a HardSwish. They round alike, so all must move."""
    found = set(scope)
    for node in layers.list_around(q.name for scale in layers.list_scales(scope) for q in scale):
        factors = layers.operator(node).parameters.values()
        if node.op in ("Mul", "Div") and any(set(factor.shape) <= {1} for factor in factors):
            found.update(q.tensor for q in layers.quantizers.values() if node in layers.list_around([q.name]))
    return found


def _add_gained_inputs(layers: OnnxLayers, plan: Plan, layer: str) -> set[str]:
    """Add the tensors that are rounded only after a Mul, whose error is blamed on the layer that reads them."""
    gains = (plan.get(Gain, name) for name in layers.setup.sources[layer])
    return {layer, *(gain.tensor for gain in gains if gain and not gain.writer)}
