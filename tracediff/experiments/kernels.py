"""Quantize layers of the float model anew, for candidates whose weights cannot be edited in place.

The nodes follow the patterns of onnxruntime's quantizers, so that the runtime fuses them as before.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from tracediff.base.arrays import Array
from tracediff.base.levels import QuantParams
from tracediff.experiments.editing import spread_gain
from tracediff.experiments.onnx_layers import OnnxLayers
from tracediff.experiments.parts import Encoded, Operator
from tracediff.experiments.plan import FloatInput, InputGain, Plan, Weights
from tracediff.graph.builder import GraphBuilder
from tracediff.graph.model import Model
from tracediff.graph.ops import CONTRIB, DEQUANTIZE
from tracediff.graph.quantized import BIAS, WEIGHTS


def list_rebuilt_layers(layers: OnnxLayers, plan: Plan) -> set[str]:
    rebuilt = {
        layers.find_layer(name) for name in plan.tensors(Weights) if layers.find_operator(name).is_rebuilt
    }
    return rebuilt | {
        name for name in plan.tensors(FloatInput) if layers.is_dynamic(name) and layers.list_rebuilt(name)
    }


def install_kernels(layers: OnnxLayers, plan: Plan, rebuilt: Collection[str]) -> Model:
    """Make a float model in which these layers are quantized. They can then be spliced in."""
    if not rebuilt:
        return layers.converted
    builder = GraphBuilder(layers.converted)
    for layer in layers.setup.in_graph_order(rebuilt):
        for operator in layers.list_rebuilt(layer):
            _KernelWriter(builder, layers, plan, layer, operator).write()
    return builder.build()


class _KernelWriter:
    def __init__(
        self, builder: GraphBuilder, layers: OnnxLayers, plan: Plan, layer: str, operator: Operator
    ) -> None:
        self._builder = builder
        self._layers = layers
        self._plan = plan
        self._layer = layer
        self._operator = operator
        self._node = builder.model.topology.producers[operator.name]
        self._source = self._node.inputs[0]
        kept = (
            Weights(operator.name, index, layers.format(plan, operator, index))
            for index in operator.parameters
        )
        self._weights = {
            index: layers.encode(Plan(kept) | plan, operator, index) for index in operator.parameters
        }

    def write(self) -> None:
        layers, operator, given = self._layers, self._operator, self._builder.model.attributes(self._node)
        if gain := self._plan.get(InputGain, operator.name):
            self._source = self._add("Mul", self._source, spread_gain(layers, gain))
        if not is_plain_linear(layers, operator) or not (params := self._weights[WEIGHTS].params):
            return self._replace_weights()
        codes, is_turned = self._weights[WEIGHTS].codes, bool(given.get("transB"))
        if params.block_size and params.dtype.startswith("uint") and operator.op != "Conv":
            result = self._multiply_blocks(codes.T if is_turned else codes, params, is_turned)
        elif layers.is_dynamic(self._layer) and not self._plan.get(FloatInput, self._layer):
            result = self._multiply_dynamically(codes.T if is_turned else codes, params, given)
        else:
            return self._replace_weights()
        if bias := "".join(self._node.inputs[BIAS:]):
            shape = np.array([-1, *[1] * (codes.ndim - 2)])
            result = self._add(
                "Add", result, self._add("Reshape", bias, shape) if operator.op == "Conv" else bias
            )
        return self._builder.rename(result, operator.name)

    def _replace_weights(self) -> None:
        """Compute in float, on weights that the file holds as integers."""
        self._builder.set_input(self._node, 0, self._source)
        for index, stored in self._weights.items():
            self._builder.set_input(
                self._node, index, self._dequantize(stored, self._operator.parameters[index].dtype)
            )

    def _dequantize(self, stored: Encoded, real: np.dtype) -> str:
        builder, params = self._builder, stored.params
        if params is None or params.block_size:
            return builder.store(f"{self._operator.name}_weights", stored.values.astype(real))
        codes = builder.store(f"{self._operator.name}_codes", stored.codes)
        if params.zero_point.any() or not self._layers.is_dynamic(self._layer):
            return builder.convert(
                DEQUANTIZE, codes, builder.name(f"{self._operator.name}_weights"), params, real
            )
        # Runtimes fold this when they load the model, and a DequantizeLinear they do not.
        cast = self._add("Cast", codes, to=helper.np_dtype_to_tensor_dtype(real))
        return self._add("Mul", cast, params.spread(params.scale, stored.codes.shape).astype(real))

    def _multiply_dynamically(self, codes: Array, params: QuantParams, given: dict[str, Any]) -> str:
        held = [
            self._builder.name(f"{self._operator.name}_input_{part}") for part in ("codes", "scale", "zero")
        ]
        self._builder.insert(helper.make_node("DynamicQuantizeLinear", [self._source], held))
        op, given = ("ConvInteger", given) if self._operator.op == "Conv" else ("MatMulInteger", {})
        sums = self._add(op, held[0], codes, held[2], params.zero_point.flat[0].astype(codes.dtype), **given)
        scale = self._add("Mul", held[1], params.scale.reshape(-1, *[1] * (codes.ndim - 2)))
        return self._add("Mul", self._add("Cast", sums, to=TensorProto.FLOAT), scale)

    def _multiply_blocks(self, codes: Array, params: QuantParams, is_turned: bool) -> str:
        bits, (rows, columns) = int(params.dtype[-1]), codes.shape
        scale, zero = (held.T if is_turned else held for held in (params.scale, params.zero_point))

        def pack(fields: Array, multiple: int) -> Array:
            padded = np.pad(fields.T.astype(np.uint8), [(0, 0), (0, -len(fields) % multiple)])
            shifted = padded.reshape(columns, -1, 8 // bits) << np.arange(0, 8, bits, dtype=np.uint8)
            return shifted.sum(axis=2, dtype=np.uint8)

        packed = pack(codes, params.block_size).reshape(columns, len(scale), -1)
        zeros = [] if params.is_symmetric else [pack(zero, 8 // bits)]
        own = (self._layers.model.attributes(node) for node in self._layers.nodes[self._layer])
        level = (
            0
            if self._plan.get(FloatInput, self._layer)
            else max(given.get("accuracy_level", 0) for given in own)
        )
        sizes = {
            "K": rows,
            "N": columns,
            "bits": bits,
            "block_size": params.block_size,
            "accuracy_level": level or None,
        }
        return self._add("MatMulNBits", self._source, packed, scale.T, *zeros, domain=CONTRIB, **sizes)

    def _add(self, op: str, *inputs: str | Array, **attributes: Any) -> str:
        return self._builder.add(op, inputs, self._builder.name(f"{self._operator.name}_{op}"), **attributes)


def is_plain_linear(layers: OnnxLayers, operator: Operator) -> bool:
    """Whether an integer kernel computes just what this float operator does."""
    given, weights = layers.float_model.attributes(operator.nodes[0]), operator.parameters.get(WEIGHTS)
    if operator.op not in ("Conv", "Gemm", "MatMul") or weights is None or weights.dtype != np.float32:
        return False
    is_unscaled = given.get("alpha", 1) == given.get("beta", 1) == 1 and not given.get("transA")
    return is_unscaled and (operator.op == "Conv" or len(weights.shape) == 2)
