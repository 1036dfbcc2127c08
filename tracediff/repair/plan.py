"""A set of changes to a quantized model, as data, and the rewrite that applies it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import count
from operator import or_
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tracediff.graph.model import Model, sort_nodes
from tracediff.graph.ops import DEQUANTIZE
from tracediff.graph.quantized import BIAS, WEIGHTS, StoredValue
from tracediff.graph.rewrite import extract_part, rebuild_model
from tracediff.graph.topology import Node
from tracediff.numerics.levels import QuantParams
from tracediff.repair.analysis import QdqAnalysis, Quantizer
from tracediff.support.arrays import Array

Slot = tuple[Node, int]  # a node, and an index among its inputs

_INT32_REACH = 2.0**31 - 128  # the largest float32 that fits
_CONTRIB = "com.microsoft"  # converts to 16 bits in any opset
_FIRST_16_BIT_OPSET = 21


@dataclass(frozen=True)
class Plan:
    params: Mapping[Quantizer, QuantParams | None] = field(default_factory=dict)  # None removes a quantizer
    operands: Mapping[Slot, StoredValue] = field(default_factory=dict)
    in_float: frozenset[Node] = frozenset()
    in_16_bits: frozenset[Node] = frozenset()

    def __or__(self, later: "Plan") -> "Plan":
        params, operands = {**self.params, **later.params}, {**self.operands, **later.operands}
        in_float = self.in_float | later.in_float
        return Plan(params, operands, in_float, (self.in_16_bits | later.in_16_bits) - in_float)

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


def _rescale_biases(analysis: QdqAnalysis, plan: Plan) -> Plan:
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


def apply_plan(analysis: QdqAnalysis, plan: Plan) -> Model:
    if not plan:
        return analysis.model
    plan, editor = _rescale_biases(analysis, plan), _GraphEditor(analysis.model)
    for (node, index), stored in plan.operands.items():
        # A bias that was missing takes the type of the weights.
        like = node.inputs[index if index < len(node.inputs) else WEIGHTS]
        editor.set_input(node, index, editor.store_operand(like, stored))
    for quantizer, params in plan.params.items():
        editor.restore_activation(quantizer, params, analysis.folded_bounds(quantizer))
        if params:
            editor.set_params(quantizer, params)
    for quantizer in (quantizer for quantizer, params in plan.params.items() if params is None):
        for node in (quantizer.writer, *quantizer.readers):
            editor.bypass(node)
    return editor.finish()


class _GraphEditor:
    """Edits a copy of the graph. Quantizers share their parameters, so changed ones are stored under new names."""

    def __init__(self, model: Model) -> None:
        self._model, self._topology = model, model.topology
        self._graph = onnx.GraphProto(node=model.proto.graph.node)
        self._names = {*model.stored, *self._topology.producers, *self._topology.inputs}
        self._names |= {node.name for node in self._topology.nodes}
        self._bypassed: dict[str, str] = {}

    def set_input(self, node: Node, index: int, name: str) -> None:
        inputs = self._proto(node).input
        inputs.extend([""] * (index + 1 - len(inputs)))
        inputs[index] = name

    def store_operand(self, like: str, stored: StoredValue) -> str:
        """Store values that take the place of the tensor `like`."""
        real, params = self._real_type(like), stored.params
        if params is None:
            return self._store(like, stored.values.astype(real))
        params = replace(params, scale=params.scale.astype(real).astype(np.float64))
        codes = params.quantize(stored.values.astype(np.float64)).astype(params.dtype)
        inputs = [self._store(f"{like}_codes", codes), *self._store_params(like, params, real)]
        node = self._add(DEQUANTIZE, inputs, self._make_name(like))
        if params.scale.size > 1:
            node.attribute.append(helper.make_attribute("axis", params.axis))
        node.domain = self._domain(params)
        return node.output[0]

    def set_params(self, quantizer: Quantizer, params: QuantParams) -> None:
        real = self._real_type(quantizer.readers[0].outputs[0])
        inputs = self._store_params(quantizer.source, params, real)
        for node in map(self._proto, (quantizer.writer, *quantizer.readers)):
            node.input[1:] = inputs
            node.domain = self._domain(params)
            node.ClearField("attribute")  # with one scale and a zero point, none of them matters

    def restore_activation(
        self, quantizer: Quantizer, params: QuantParams | None, bounds: tuple[float, float]
    ) -> None:
        """Put back a Relu or Clip that the old range stood for, unless the new one does too."""
        low, high = (params and params.limits) or (-np.inf, np.inf)
        slack = (params and params.step) or 0
        if low >= bounds[0] - slack / 2 and high <= bounds[1] + slack / 2:
            return
        tensor, real = quantizer.source, self._real_type(quantizer.readers[0].outputs[0])
        layer = self._proto(self._topology.producers[tensor])
        if layer.output[0] != tensor:
            return  # for another quantizer of the same tensor
        layer.output[0] = self._make_name(f"{tensor}_unclipped")
        if bounds == (0, np.inf):
            self._add("Relu", layer.output[:1], tensor)
        else:
            ends = [self._store(f"{tensor}_bound", np.array(end, real)) for end in bounds]
            self._add("Clip", [layer.output[0], *ends], tensor)

    def bypass(self, node: Node) -> None:
        proto = self._proto(node)
        proto.CopyFrom(helper.make_node("Identity", proto.input[:1], proto.output, proto.name))
        self._bypassed[proto.output[0]] = proto.input[0]

    def finish(self) -> Model:
        for node in self._graph.node:
            for index, name in enumerate(node.input):
                while name in self._bypassed:  # the Identity stays only for an output or a subgraph
                    name = node.input[index] = self._bypassed[name]
        sort_nodes(self._graph)
        outputs, source = self._topology.outputs, self._model.proto
        whole = rebuild_model(self._model, self._graph.node, outputs, weights=self._graph.initializer)
        proto = extract_part(whole, outputs, {}).proto
        for item, value in source.ListFields():  # applications read class names and the like from these
            if isinstance(value, str) or item.name == "model_version":
                setattr(proto, item.name, value)
        del proto.metadata_props[:], proto.graph.input[:]
        proto.metadata_props.extend(source.metadata_props)
        kept = {*self._topology.inputs, *(tensor.name for tensor in proto.graph.initializer)}
        proto.graph.input.extend(value for value in source.graph.input if value.name in kept)
        if _CONTRIB in {node.domain for node in proto.graph.node} - {e.domain for e in proto.opset_import}:
            proto.opset_import.append(helper.make_opsetid(_CONTRIB, 1))
        return replace(self._model, proto=proto)

    def _proto(self, node: Node) -> onnx.NodeProto:
        return self._graph.node[self._topology.index(node)]

    def _real_type(self, tensor: str) -> np.dtype:
        """Find whether a tensor is float32 or float16, from its stored value or the scale that dequantizes it."""
        node = self._topology.producers.get(tensor)
        if node and node.op == "Cast":
            return helper.tensor_dtype_to_np_dtype(int(str(self._model.attributes(node)["to"])))
        value = self._model.constant(node.inputs[1] if node and node.op == DEQUANTIZE else tensor)
        return np.dtype(np.float32) if value is None else value.dtype

    def _domain(self, params: QuantParams) -> str:
        return _CONTRIB if params.dtype.endswith("16") and self._model.opset < _FIRST_16_BIT_OPSET else ""

    def _store_params(self, tensor: str, params: QuantParams, real: np.dtype) -> list[str]:
        return [
            self._store(f"{tensor}_scale", params.scale.squeeze().astype(real)),
            self._store(f"{tensor}_zero_point", params.zero_point.squeeze().astype(params.dtype)),
        ]

    def _store(self, name: str, values: Array) -> str:
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(values), self._make_name(name)))
        return self._graph.initializer[-1].name

    def _add(self, op: str, inputs: list[str], output: str) -> onnx.NodeProto:
        self._graph.node.append(helper.make_node(op, inputs, [output], self._make_name(f"{output}_{op}")))
        return self._graph.node[-1]

    def _make_name(self, stem: str) -> str:
        names = (f"{stem}_fixed{number or ''}" for number in count())
        name = next(name for name in names if name not in self._names)
        self._names.add(name)
        return name
