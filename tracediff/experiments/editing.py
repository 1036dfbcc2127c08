"""Apply a plan's changes to an ONNX candidate's own quantizers and constants."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from tracediff.base.arrays import Array
from tracediff.base.levels import QuantParams
from tracediff.experiments.layers import Layers
from tracediff.experiments.onnx_layers import OnnxLayers
from tracediff.experiments.parts import Encoded, Operator, Quantizer
from tracediff.experiments.plan import FloatInput, Gain, Plan, Range, Weights
from tracediff.graph.builder import GraphBuilder
from tracediff.graph.model import Model
from tracediff.graph.ops import DEQUANTIZE, QUANTIZE
from tracediff.graph.quantized import BIAS, WEIGHTS
from tracediff.graph.topology import Node

_INT32_REACH = 2.0**31 - 128  # the largest float32 that fits


def edit_model(layers: OnnxLayers, plan: Plan) -> Model:
    ranges, exact_inputs = plan.select(Range), plan.tensors(FloatInput)
    if not (ranges or exact_inputs or plan.tensors(Weights)):
        return layers.model
    editor = _Editor(layers)
    for (node, index), stored in _encode_parameters(layers, plan).items():
        editor.store_parameter(node, index, stored)
    for edit in ranges:
        editor.restore_activation(layers.quantizers[edit.tensor], edit.params)
    for gain in plan.select(Gain):
        if type(gain) is Gain and gain.writer is None:
            editor.multiply_around(gain)
    for edit in ranges:
        editor.set_params(edit.tensor, edit.params)
    for node in filter(layers.graph.rounds_blocks, layers.list_computing(exact_inputs)):
        next(item for item in editor.builder.edit(node).attribute if item.name == "accuracy_level").i = 0
    return editor.finish()


def spread_gain(layers: Layers, gain: Gain) -> Array:
    """Shape a gain's factors so that they broadcast against its tensor."""
    rank = len(layers.find_operator(gain.readers[0]).parameters[WEIGHTS].shape)
    return np.array(gain.factors, np.float32).reshape(-1, *[1] * (rank - 2))


def divide_again(
    builder: GraphBuilder, tensor: str, scaled: str, factors: Array, but: Collection[Node]
) -> None:
    """Have the readers of `tensor` read `scaled` without its `factors`, `but` for those whose weights undo them."""
    if others := [node for node in builder.model.topology.consumers(tensor) if node not in but]:
        plain = builder.add("Mul", [scaled, 1 / factors], builder.name(f"{tensor}_unscaled"))
        for inputs in (builder.edit(node).input for node in others):
            inputs[:] = [plain if name == tensor else name for name in inputs]


def _encode_parameters(layers: OnnxLayers, plan: Plan) -> dict[tuple[Node, int], Encoded]:
    """Encode those that the plan changes in place, and the int32 biases that have to follow."""
    edited = ((layers.find_operator(edit.tensor), edit.index) for edit in plan.select(Weights))
    encoded = {
        (layers.node_of[o.name], index): layers.encode(plan, o, index)
        for o, index in edited
        if not o.is_rebuilt
    }
    readers = layers.list_around(plan.tensors(Range)).union(node for node, _ in encoded)
    for node in sorted(readers, key=layers.model.topology.index):
        operator, source = layers.operator(node), layers.find_quantizer(node.inputs[0])
        bias = operator.parameters.get(BIAS)
        is_affected = (source and plan.get(Range, source.name)) or encoded.keys() & {
            (node, WEIGHTS),
            (node, BIAS),
        }
        if is_affected and bias and bias.params and bias.params.dtype == "int32":
            read = source.params(plan) if source else None
            scaled = _scale_bias(layers, plan, operator, read, bias.params, encoded.get((node, WEIGHTS)))
            encoded |= {(node, index): stored for index, stored in scaled.items()}
    return encoded


def _scale_bias(
    layers: OnnxLayers,
    plan: Plan,
    operator: Operator,
    read: QuantParams | None,
    old: QuantParams,
    new_weights: Encoded | None,
) -> dict[int, Encoded]:
    """Give an int32 bias the input's scale times the weights', which integer kernels assume."""
    values, held = layers.encode(plan, operator, BIAS).values, operator.parameters.get(WEIGHTS)
    if not plan.get(Weights, operator.name, BIAS):
        # Take the float model's, except where the quantizer changed it by more than rounding.
        exact, step = layers.exact(plan, operator, BIAS), old.spread(old.scale, values.shape)
        values = np.where(
            (np.abs(values - exact) <= step) | (np.abs(exact) > step * _INT32_REACH), exact, values
        )
    weights, encoded = new_weights.params if new_weights else held and held.params, {}
    if not (read and weights and weights.scale.size in (1, values.size)):
        return {BIAS: Encoded.of(values.astype(float), old)}
    scale = weights.scale
    excess = np.abs(values.ravel()) / (read.scale.item() * scale.ravel().astype(float) * _INT32_REACH)
    if excess.max() > 1:  # only a coarser step for the weights makes room
        factor = np.exp2(np.ceil(np.log2(np.where(excess > 1, 2 * excess, 1))))
        scale = (scale * (factor.max() if scale.size == 1 else factor)).astype(np.float32)
        encoded[WEIGHTS] = Encoded.of(
            layers.encode(plan, operator, WEIGHTS).values, replace(weights, scale=scale)
        )
    product = np.asarray(read.scale.reshape(()) * scale.squeeze()).astype(operator.parameters[BIAS].dtype)
    params = QuantParams(product, np.zeros_like(product), "int32", axis=values.ndim - 1)
    return encoded | {BIAS: Encoded.of(values.astype(float), params)}  # float32 lacks the digits


class _Editor:
    """Quantizers share their parameters, so changed ones are stored under new names."""

    def __init__(self, layers: OnnxLayers) -> None:
        self._layers, self._topology, self.builder = layers, layers.model.topology, GraphBuilder(layers.model)
        self._bypassed: dict[str, str] = {}

    def store_parameter(self, node: Node, index: int, stored: Encoded) -> None:
        builder, real = self.builder, self._layers.operator(node).parameters[index].dtype
        stem = (
            f"{node.inputs[min(index, len(node.inputs) - 1)]}_fixed"  # a lost bias is named after the weights
        )
        if stored.params:
            codes = builder.store(f"{stem}_codes", stored.codes)
            builder.set_input(
                node, index, builder.convert(DEQUANTIZE, codes, builder.name(stem), stored.params, real)
            )
        else:
            builder.set_input(node, index, builder.store(stem, stored.codes.astype(real)))

    def set_params(self, quantizer: str, params: QuantParams | None) -> None:
        pair = self._layers.wiring[quantizer]
        nodes, is_direct = (
            [pair.writer, *pair.readers],
            all(n.inputs[0] in pair.writer.outputs for n in pair.readers),
        )
        if (
            params and "16" in params.dtype and not is_direct
        ):  # a MaxPool takes no such codes, so it gets values
            source, result, real = (
                self.builder.edit(pair.writer).input[0],
                pair.writer.outputs[0],
                self._find_real_type(quantizer),
            )
            codes = self.builder.convert(QUANTIZE, source, self.builder.name(f"{result}_wide"), params, real)
            self.builder.convert(DEQUANTIZE, codes, result, params, real)
            nodes, params = list(pair.readers), None
        for node in nodes:
            source, result = self.builder.edit(node).input[0], node.outputs[0]
            if params:
                op = QUANTIZE if node is pair.writer else DEQUANTIZE
                self.builder.convert(op, source, result, params, self._find_real_type(quantizer))
            else:
                self._bypassed[self.builder.add("Identity", [source], result)] = source

    def restore_activation(self, quantizer: Quantizer, params: QuantParams | None) -> None:
        """Put back a Relu or Clip that the old range stood for, unless the new one does too."""
        low, high = (params and params.limits) or (-np.inf, np.inf)
        slack, bounds = (params and params.step) or 0, quantizer.folded
        if low >= bounds[0] - slack / 2 and high <= bounds[1] + slack / 2:
            return
        tensor, real = self._layers.wiring[quantizer.name].source, self._find_real_type(quantizer.name)
        layer = self.builder.edit(self._topology.producers[tensor])
        if layer.output[0] != tensor:
            return  # for another quantizer of the same tensor
        layer.output[0] = self.builder.name(f"{tensor}_unclipped")
        if bounds == (0, np.inf):
            self.builder.add("Relu", layer.output[:1], tensor)
        else:
            self.builder.add("Clip", [layer.output[0], *(np.array(end, real) for end in bounds)], tensor)

    def multiply_around(self, gain: Gain) -> None:
        """Multiply before the quantizer, and divide again for the readers whose weights do not."""
        layers, builder, pair = self._layers, self.builder, self._layers.wiring[gain.tensor]
        factors = spread_gain(layers, gain).astype(self._find_real_type(gain.tensor))
        scaled = builder.add("Mul", [pair.source, factors], builder.name(f"{pair.source}_scaled"))
        builder.set_input(pair.writer, 0, scaled)
        for result in (reader.outputs[0] for reader in pair.readers):
            divide_again(builder, result, result, factors, [layers.node_of[name] for name in gain.readers])

    def finish(self) -> Model:
        """A bypassed quantizer's Identity stays only for an output or a subgraph."""
        return self.builder.build(aliases=self._bypassed)

    def _find_real_type(self, quantizer: str) -> np.dtype:
        return self._layers.graph.find_real_type(self._layers.wiring[quantizer].readers[0].outputs[0])
