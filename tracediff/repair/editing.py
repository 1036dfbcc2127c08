"""Apply a plan's changes to the candidate's own quantizers and constants."""

from dataclasses import replace
from itertools import count

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tracediff.graph.model import Model, sort_nodes
from tracediff.graph.ops import CONTRIB, DEQUANTIZE
from tracediff.graph.quantized import BIAS, WEIGHTS, StoredValue
from tracediff.graph.rewrite import rebuild_model
from tracediff.graph.topology import Node
from tracediff.numerics.levels import QuantParams
from tracediff.repair.analysis import Analysis
from tracediff.repair.plan import Gain, Plan
from tracediff.repair.quantizers import Quantizer
from tracediff.support.arrays import Array

_INT32_REACH = 2.0**31 - 128  # the largest float32 that fits
_FIRST_16_BIT_OPSET = 21  # before it only onnxruntime's own Q/DQ know these types


def _rescale_biases(analysis: Analysis, plan: Plan) -> Plan:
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
        values = bias.values if is_planned else _recover_bias(bias, plan.exact(analysis, node).get(BIAS))
        scale = weights.params.scale
        excess = np.abs(values.ravel()) / (read.scale.item() * scale.ravel().astype(float) * _INT32_REACH)
        if excess.max() > 1:  # only a coarser step for the weights makes room
            factor = np.exp2(np.ceil(np.log2(np.where(excess > 1, 2 * excess, 1))))
            scale = (scale * (factor.max() if scale.size == 1 else factor)).astype(np.float32)
            operands[node, WEIGHTS] = StoredValue(weights.values, replace(weights.params, scale=scale))
        product = np.asarray(read.scale.reshape(()) * scale.squeeze())
        params = QuantParams(product, np.zeros_like(product), "int32", axis=values.ndim - 1)
        operands[node, BIAS] = StoredValue(values.astype(float), params)  # float32 lacks the digits
    return replace(plan, operands=operands)


def _recover_bias(bias: StoredValue, exact: Array | None) -> Array:
    """Take the float model's bias, except where the quantizer changed it by more than rounding."""
    if exact is None or bias.params is None:
        return bias.values
    step = bias.params.spread(bias.params.scale, exact.shape)
    is_only_rounded = (np.abs(bias.values - exact) <= step) | (np.abs(exact) > step * _INT32_REACH)
    return np.where(is_only_rounded, exact, bias.values)


def edit_model(analysis: Analysis, plan: Plan) -> Model:
    if not (plan.params or plan.operands):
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
    for quantizer, gain in plan.gains.items():
        if not gain.is_folded:
            editor.multiply_around(quantizer, gain)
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
        if real != np.float32:  # its scale will be rounded
            stored = StoredValue(
                stored.values, replace(params, scale=params.scale.astype(real).astype(float))
            )
        inputs = [self._store(f"{like}_codes", stored.codes), *self._store_params(like, params, real)]
        node = self._add(DEQUANTIZE, inputs, self._make_name(like))
        if params.scale.size > 1:
            node.attribute.append(helper.make_attribute("axis", params.axis))
        if params.block_size:
            node.attribute.append(helper.make_attribute("block_size", params.block_size))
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

    def multiply_around(self, quantizer: Quantizer, gain: Gain) -> None:
        """Multiply before the quantizer, and divide again for the readers whose weights do not."""
        real = self._real_type(quantizer.readers[0].outputs[0])
        self.set_input(quantizer.writer, 0, self._multiply(quantizer.source, gain.factors.astype(real)))
        for result in (reader.outputs[0] for reader in quantizer.readers):
            if others := [node for node in self._topology.consumers(result) if node not in gain.undone_by]:
                plain = self._multiply(result, (1 / gain.factors).astype(real))
                for inputs in (self._proto(node).input for node in others):
                    inputs[:] = [plain if name == result else name for name in inputs]

    def _multiply(self, tensor: str, factors: Array) -> str:
        inputs = [tensor, self._store(f"{tensor}_gain", factors)]
        return self._add("Mul", inputs, self._make_name(f"{tensor}_scaled")).output[0]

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
        edited = Model(onnx.ModelProto(graph=self._graph), self._model.path, self._model.weights_folder)
        needed = map(edited.node_proto, edited.topology.upstream(self._topology.outputs, ())[0])
        return rebuild_model(self._model, needed, self._topology.outputs, weights=self._graph.initializer)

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
        return CONTRIB if params.dtype.endswith("16") and self._model.opset < _FIRST_16_BIT_OPSET else ""

    def _store_params(self, tensor: str, params: QuantParams, real: np.dtype) -> list[str]:
        shape = params.scale.shape if params.block_size else params.scale.squeeze().shape
        zero_point = (
            params.zero_point.reshape(shape) if params.zero_point.size > 1 else params.zero_point.item()
        )
        return [
            self._store(f"{tensor}_scale", params.scale.reshape(shape).astype(real)),
            self._store(f"{tensor}_zero_point", np.full(shape, zero_point).astype(params.dtype)),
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
