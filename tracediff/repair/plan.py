"""A set of changes to a quantized model, as data."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_

import numpy as np

from tracediff.graph.quantized import QuantParams
from tracediff.graph.topology import Node
from tracediff.repair.analysis import QdqAnalysis
from tracediff.repair.counterparts import BIAS, WEIGHTS, StoredValue
from tracediff.repair.quantizers import Quantizer
from tracediff.support.arrays import Array

Slot = tuple[Node, int]  # a place among a node's inputs

AND = " + "  # joins the names of remedies that were applied together

_INT32_REACH = 2.0**31 - 128  # the largest float32 that fits


@dataclass(frozen=True)
class Plan:
    grids: Mapping[Quantizer, QuantParams | None] = field(default_factory=dict)  # None removes a quantizer
    operands: Mapping[Slot, StoredValue] = field(default_factory=dict)
    in_float: frozenset[Node] = frozenset()
    in_16_bits: frozenset[Node] = frozenset()

    def __or__(self, later: "Plan") -> "Plan":
        in_float = self.in_float | later.in_float
        return Plan(
            {**self.grids, **later.grids},
            {**self.operands, **later.operands},
            in_float,
            (self.in_16_bits | later.in_16_bits) - in_float,
        )

    def __bool__(self) -> bool:
        return bool(self.grids or self.operands)

    def grid(self, quantizer: Quantizer) -> QuantParams | None:
        return self.grids.get(quantizer, quantizer.written)

    def operand(self, analysis: QdqAnalysis, node: Node, place: int) -> StoredValue:
        return self.operands.get((node, place)) or analysis.counterparts[node].stored[place]

    def moved(self, analysis: QdqAnalysis) -> set[Node]:
        """The layers that this takes to more bits."""
        return analysis.layers & (self.in_float | self.in_16_bits)


@dataclass(frozen=True)
class Change:
    remedy: str
    tensors: tuple[str, ...]  # the float model's names for the results of the layers that it is aimed at
    plan: Plan
    cause: str | None = None


def join_plans(plans: Iterable[Plan]) -> Plan:
    return reduce(or_, plans, Plan())


def rescale_biases(analysis: QdqAnalysis, plan: Plan) -> Plan:
    """Integer kernels take an int32 bias's scale to be the input's times the weights', whatever it says."""
    operands = dict(plan.operands)
    for node, counterpart in analysis.counterparts.items():
        if not {WEIGHTS, BIAS} <= counterpart.stored.keys():
            continue
        source = analysis.quantizer_of(node.inputs[0])
        if source not in plan.grids and not {(node, WEIGHTS), (node, BIAS)} & plan.operands.keys():
            continue
        weights, bias = (plan.operand(analysis, node, place) for place in (WEIGHTS, BIAS))
        read = source and plan.grid(source)
        if not (read and weights.grid and bias.grid and bias.grid.dtype == "int32"):
            continue
        if weights.grid.scale.size not in (1, bias.values.size):
            continue
        values = (
            bias.values if (node, BIAS) in plan.operands else _unrounded(bias, counterpart.exact.get(BIAS))
        )
        scale = weights.grid.scale
        excess = np.abs(values.ravel()) / (read.scale.item() * scale.ravel().astype(float) * _INT32_REACH)
        if excess.max() > 1:  # only a coarser step for the weights makes room
            factor = np.exp2(np.ceil(np.log2(np.where(excess > 1, 2 * excess, 1))))
            scale = (scale * (factor.max() if scale.size == 1 else factor)).astype(np.float32)
            operands[node, WEIGHTS] = StoredValue(weights.values, replace(weights.grid, scale=scale))
        product = np.asarray(read.scale.reshape(()) * scale.squeeze())
        grid = QuantParams(product, np.zeros_like(product), "int32", axis=values.ndim - 1)
        operands[node, BIAS] = StoredValue(values, grid)
    return replace(plan, operands=operands)


def _unrounded(bias: StoredValue, exact: Array | None) -> Array:
    """The float values, except where the quantizer changed the bias on purpose."""
    if exact is None or bias.grid is None:
        return bias.values
    step = bias.grid.spread(bias.grid.scale, exact.shape)
    is_only_rounded = (np.abs(bias.values - exact) <= step) | (np.abs(exact) > step * _INT32_REACH)
    return np.where(is_only_rounded, exact, bias.values)
