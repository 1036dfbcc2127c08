"""A set of changes to a quantized model, as data."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from tracediff.graph.quantized import BIAS, WEIGHTS, StoredValue
from tracediff.graph.topology import Node
from tracediff.numerics.levels import QuantParams
from tracediff.repair.analysis import QdqAnalysis
from tracediff.repair.quantizers import Quantizer
from tracediff.support.arrays import Array

Slot = tuple[Node, int]  # a node, and an index among its inputs


_INT32_REACH = 2.0**31 - 128  # the largest float32 that fits


@dataclass(frozen=True)
class Plan:
    params: Mapping[Quantizer, QuantParams | None] = field(default_factory=dict)  # None removes a quantizer
    operands: Mapping[Slot, StoredValue] = field(default_factory=dict)
    in_float: frozenset[Node] = frozenset()
    in_16_bits: frozenset[Node] = frozenset()

    def __or__(self, later: "Plan") -> "Plan":
        in_float = self.in_float | later.in_float
        return Plan(
            {**self.params, **later.params},
            {**self.operands, **later.operands},
            in_float,
            (self.in_16_bits | later.in_16_bits) - in_float,
        )

    def __bool__(self) -> bool:
        return bool(self.params or self.operands)

    def params_of(self, quantizer: Quantizer) -> QuantParams | None:
        return self.params.get(quantizer, quantizer.written)

    def operand(self, analysis: QdqAnalysis, node: Node, index: int) -> StoredValue:
        return self.operands.get((node, index)) or analysis.counterparts[node].stored[index]

    def moved(self, analysis: QdqAnalysis) -> set[Node]:
        """The layers that this plan takes to 16 bits or to float."""
        return analysis.layers & (self.in_float | self.in_16_bits)


@dataclass(frozen=True)
class Remedy:
    name: str
    # Takes a node or a group of quantizers, and the least gain on its own tensor that makes a run worthwhile.
    propose: Callable[[QdqAnalysis, Plan, Any, float], Plan] = lambda *_: Plan()
    is_for_ranges: bool = False  # it changes a group of quantizers, and not a node
    causes: tuple[str, ...] = ()  # it is tried first where `compare` names one of these
    is_local: bool = False  # it is tried on each suspect
    mends_damage: bool = False  # it is tried at once on every tensor that it improves plainly
    stage: int | None = None  # when it is tried on the whole model; remedies of one stage are rivals
    least_db: float = 0.0  # the gain that it then asks of each tensor
    settings: tuple[str, ...] | None = ()  # of onnxruntime's quantizer, which do the same; None if none can


@dataclass(frozen=True)
class Change:
    remedies: tuple[Remedy, ...]
    tensors: tuple[str, ...]  # the float model's names for the results of the layers that it is aimed at
    plan: Plan
    cause: str | None = None

    @property
    def name(self) -> str:
        return " + ".join(remedy.name for remedy in self.remedies)


def join_plans(plans: Iterable[Plan]) -> Plan:
    return reduce(or_, plans, Plan())


def rescale_biases(analysis: QdqAnalysis, plan: Plan) -> Plan:
    """Give each affected int32 bias the input's scale times the weights', which integer kernels assume."""
    operands = dict(plan.operands)
    for node, counterpart in analysis.counterparts.items():
        if not {WEIGHTS, BIAS} <= counterpart.stored.keys():
            continue
        source = analysis.quantizer_of(node.inputs[0])
        if source not in plan.params and not {(node, WEIGHTS), (node, BIAS)} & plan.operands.keys():
            continue
        weights, bias = (plan.operand(analysis, node, index) for index in (WEIGHTS, BIAS))
        read = source and plan.params_of(source)
        if not (read and weights.params and bias.params and bias.params.dtype == "int32"):
            continue
        if weights.params.scale.size not in (1, bias.values.size):
            continue
        is_planned = (node, BIAS) in plan.operands
        values = bias.values if is_planned else _recover_bias(bias, counterpart.exact.get(BIAS))
        scale = weights.params.scale
        excess = np.abs(values.ravel()) / (read.scale.item() * scale.ravel().astype(float) * _INT32_REACH)
        if excess.max() > 1:  # only a coarser step for the weights makes room
            factor = np.exp2(np.ceil(np.log2(np.where(excess > 1, 2 * excess, 1))))
            scale = (scale * (factor.max() if scale.size == 1 else factor)).astype(np.float32)
            operands[node, WEIGHTS] = StoredValue(weights.values, replace(weights.params, scale=scale))
        product = np.asarray(read.scale.reshape(()) * scale.squeeze())
        params = QuantParams(product, np.zeros_like(product), "int32", axis=values.ndim - 1)
        operands[node, BIAS] = StoredValue(values, params)
    return replace(plan, operands=operands)


def _recover_bias(bias: StoredValue, exact: Array | None) -> Array:
    """Take the float model's bias, except where the quantizer changed it by more than rounding."""
    if exact is None or bias.params is None:
        return bias.values
    step = bias.params.spread(bias.params.scale, exact.shape)
    is_only_rounded = (np.abs(bias.values - exact) <= step) | (np.abs(exact) > step * _INT32_REACH)
    return np.where(is_only_rounded, exact, bias.values)
