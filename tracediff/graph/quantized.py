"""The one reader of a model's quantization, in every dialect: QDQ, QOperator, dynamic, weight-only and fake."""

import re
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import starmap
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from onnx import TensorProto, helper

from tracediff.base.arrays import Array
from tracediff.base.errors import TracediffError
from tracediff.base.levels import QuantParams
from tracediff.graph.model import Model
from tracediff.graph.ops import (
    ACTIVATIONS,
    CONVERSIONS,
    DEQUANTIZE,
    DEQUANTIZERS,
    FAKE_QUANTIZERS,
    FIX_NEURON,
    KEEPS_SCALE,
    LINEAR_OPS,
    MOVES,
    QONNX_QUANTIZERS,
    QUANTIZE,
    QUANTIZERS,
    SAME_VALUES,
    SOME_VALUES,
    TENSORRT_FP8,
    WRITES_CODES,
    float_op,
)
from tracediff.graph.packed_weights import READERS, WEIGHT_INPUTS
from tracediff.graph.topology import Node, Topology

WEIGHTS, BIAS = 1, 2  # positions among a linear layer's operands


class _Positions(NamedTuple):
    """Where a QOperator node takes its inputs. A scale follows each operand, and a zero point each scale."""

    operands: tuple[int, ...]
    output_scale: int
    bias: int | None = None


_UNARY = ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool", "ReduceMean")
_POSITIONS = {
    **{f"QLinear{op}": _Positions((0,), 3) for op in _UNARY},
    **{f"QLinear{op}": _Positions((0, 3), 6) for op in ("MatMul", "Add", "Mul")},
    **{f"QLinear{op}": _Positions((0, 3), 6, bias=8) for op in ("Conv", "ConvTranspose")},
    "QGemm": _Positions((0, 3), 7, bias=6),
    "QLinearWhere": _Positions((1, 4), 7),
}


@dataclass(frozen=True)
class Operand:
    """One input of a node, as the float operator would count them."""

    tensor: str  # the one before the dequantizer, if there is one
    params: QuantParams | None


@dataclass(frozen=True, eq=False)
class StoredValue:
    """A weight, bias or other constant: its real values, and how they are quantized unless they are float."""

    values: Array
    params: QuantParams | None = None

    @cached_property
    def codes(self) -> Array:
        """The values as a file stores them."""
        return self.params.quantize(self.values).astype(self.params.dtype) if self.params else self.values


# Gives a node's weights, bias and other constants. Kernels have ONNX's layout, and a Gemm's matrix is transposed.
ReadStored = Callable[[Node], list[StoredValue]]


_ACTIVATION_PARAMS = WeakKeyDictionary[Model, dict[str, QuantParams]]()  # every experiment asks for them


class QuantizedGraph:
    def __init__(self, model: Model) -> None:
        self.model, self.topology = model, model.topology

    def params(self, node: Node, scale_at: int = 1) -> QuantParams | None:
        """Read the scale at input `scale_at` of `node` with its zero point, if the model stores both."""
        if node.op == FIX_NEURON:
            return self._read_fix_neuron(node)
        if node.op in FAKE_QUANTIZERS:
            return self._read_qonnx(node) if node.op in QONNX_QUANTIZERS else None
        model = self.model
        codes = node.input(scale_at - 1) if scale_at else ""
        scale_name, zero_name = node.input(scale_at), node.input(scale_at + 1)
        scale, zero_point = model.constant(scale_name), model.constant(zero_name)
        if scale is None or scale.dtype.kind in "iub" or (zero_name and zero_point is None):
            return None
        given = {item.name: item.i for item in model.node_proto(node).attribute}
        if zero_point is None:
            stored = model.stored[codes].data_type if codes in model.stored else None
            kind = given.get("output_dtype") if node.op in QUANTIZERS else stored
            kind = TensorProto.FLOAT8E4M3FN if node.op.startswith(TENSORRT_FP8) else kind
            kind = TensorProto.INT8 if node.op.endswith("WithOrder") else kind
            zero_point = np.zeros((), helper.tensor_dtype_to_np_dtype(kind or TensorProto.UINT8))
        numbers = scale.astype(np.float32), zero_point.astype(np.float32)
        return QuantParams(*numbers, zero_point.dtype.name, given.get("axis", 1), given.get("block_size", 0))

    @cached_property
    def activation_params(self) -> dict[str, QuantParams]:
        """How each integer activation is read. Where its writer and its reader disagree, the reader counts."""
        if self.model not in _ACTIVATION_PARAMS:
            _ACTIVATION_PARAMS[self.model] = self._read_activation_params()
        return dict(_ACTIVATION_PARAMS[self.model])

    def _read_activation_params(self) -> dict[str, QuantParams]:
        topology, params = self.topology, dict[str, QuantParams]()
        for node in topology.nodes:
            written = None
            if node.op in WRITES_CODES:
                written = self.params(node)
            elif positions := find_positions(node):
                written = self.params(node, positions.output_scale)
            elif node.op in KEEPS_SCALE:
                written = params.get(node.inputs[0])
            if written:
                params |= {name: written for name in node.outputs if name in topology.activations}
        for node in reversed(topology.nodes):
            if node.op in DEQUANTIZERS - QUANTIZERS or find_positions(node):
                for position, name in enumerate(node.inputs):
                    if name in topology.activations and (read := self.params(node, position + 1)):
                        params[name] = replace(read, dtype=params.get(name, read).dtype)
        return params

    def operands(self, node: Node) -> list[Operand]:
        """List the inputs that `node` has as a float operator, in that order."""
        positions = find_positions(node)
        if node.op.endswith("Integer"):  # a later node applies the scales, so here they are 1
            codes = self.model.constant(node.inputs[1])
            zero_point = self.model.constant(node.input(3))
            zero = np.asarray(0 if zero_point is None else zero_point, np.float32)
            params = None if codes is None else QuantParams(np.ones_like(zero), zero, codes.dtype.name)
            operands = [Operand(node.inputs[0], None), Operand(node.inputs[1], params)]
        elif positions:
            operands = [Operand(node.inputs[at], self.params(node, at + 1)) for at in positions.operands]
        else:
            return [self._find_dequantized(name) for name in node.inputs if name]
        if float_op(node.op) in LINEAR_OPS and (weights := operands[WEIGHTS].params):
            operands[WEIGHTS] = replace(
                operands[WEIGHTS], params=replace(weights, axis=self.output_axis(node))
            )
        if positions and positions.bias and (bias := node.input(positions.bias)):
            data, weights = (operand.params for operand in operands)
            params = None
            if data and weights:
                params = QuantParams(data.scale.max() * weights.scale, np.zeros(()), "int32", 0)
            operands.append(Operand(bias, params))
        return operands

    def output_params(self, node: Node, through: Container[str] = ()) -> QuantParams | None:
        """Find how the node's result is quantized, at once or after operators of the kinds in `through`."""
        while (positions := find_positions(node)) is None:
            readers = self.topology.consumers(node.outputs[0])
            if quantizer := next((reader for reader in readers if reader.op in QUANTIZERS), None):
                return self.params(quantizer)
            if len(readers) != 1 or readers[0].op not in through:
                return None
            node = readers[0]
        return self.params(node, positions.output_scale)

    def output_axis(self, node: Node) -> int:
        """The axis of a linear layer's weights that holds its output channels."""
        op = float_op(node.op)
        if op in ("ConvTranspose", "LSTM", "GRU", "RNN", "MoE"):
            return 1
        return 0 if op == "Conv" or self.model.attributes(node).get("transB") else -1

    def is_depthwise(self, node: Node, weights: Array) -> bool:
        is_grouped = self.model.attributes(node).get("group", 1) != 1
        return float_op(node.op) == "Conv" and is_grouped and weights.shape[1:2] == (1,)

    def rounds_blocks(self, node: Node) -> bool:
        """Whether a layer with block-wise weights also rounds each block of its input to 8 bits."""
        return node.op == "MatMulNBits" and self.model.attributes(node).get("accuracy_level") == 4

    def find_real_type(self, tensor: str) -> np.dtype:
        """Find whether a tensor is float32 or float16, from its stored value or the node that converts it."""
        node, stored = self.topology.producers.get(tensor), self.model.stored
        if node and node.op == "Cast":
            return helper.tensor_dtype_to_np_dtype(self.model.attributes(node)["to"])
        typed = node.inputs[1] if node and node.op == DEQUANTIZE else tensor
        held = stored.get(self.topology.origin(typed, {"Identity"}))
        return helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT if held is None else held.data_type)

    def producer(self, tensor: str, through: Container[str] = CONVERSIONS) -> Node | None:
        """The node that computed `tensor`, looking past operators of the kinds in `through`."""
        return self.topology.producers.get(self.topology.origin(tensor, through))

    def consumers(self, node: Node) -> list[Node]:
        """The nodes that use this one's result, looking past Q/DQ."""
        direct = self.topology.consumers(node.outputs[0])
        return [reader for n in direct for reader in (self.consumers(n) if n.op in CONVERSIONS else [n])]

    def stored_codes(self, operand: Operand) -> Array | None:
        """A weight's integers, whether the file holds them or the floats that they are rounded from."""
        node = self.topology.producers.get(operand.tensor)
        if node is None or node.op not in QUANTIZERS:
            return self.model.constant(operand.tensor)
        real, params = self.model.constant(node.inputs[0]), self.params(node)
        return None if real is None or params is None else params.quantize(real)

    def stored_value(self, name: str) -> StoredValue | None:
        """Read a constant's real values, whether it is stored as floats, as codes, or behind Q/DQ."""
        node = self.topology.producers.get(name)
        if node is None or node.op not in CONVERSIONS | {"Cast"}:
            values = self.model.constant(name)
            return None if values is None else StoredValue(values)
        source, params = self.stored_value(node.inputs[0]), self.params(node)
        if source is None or params is None:
            return source if node.op == "Cast" else None
        values = params.quantize(source.values) if node.op in QUANTIZERS else source.values
        return StoredValue(params.dequantize(values) if node.op in DEQUANTIZERS else values, params)

    def stored_operands(self, node: Node) -> list[StoredValue]:
        """Read the node's weights, bias and other constants, in order."""
        if node.op in READERS:
            read, bias_at = READERS[node.op]
            bias = self.stored_value(node.input(bias_at)) if bias_at else None
            return [*starmap(StoredValue, read(self.model, node)), *([bias] if bias else [])]
        if node.op == "Gather" and (params := self.activation_params.get(node.outputs[0])):
            codes = self.model.constant(node.inputs[0])  # a table that is dequantized after the look-up
            return [] if codes is None else [StoredValue(params.dequantize(codes), params)]
        if not (find_positions(node) or node.op.endswith("Integer")):
            return list(filter(None, map(self.stored_value, node.inputs)))
        stored = ((self.stored_codes(operand), operand.params) for operand in self.operands(node))
        return [StoredValue(p.dequantize(codes), p) for codes, p in stored if codes is not None and p]

    def _find_dequantized(self, tensor: str) -> Operand:
        node = self.producer(tensor, through=MOVES)
        if node is None or node.op not in DEQUANTIZERS:
            return Operand(tensor, None)
        codes = node.outputs[0] if node.op in FAKE_QUANTIZERS else node.inputs[0]
        params, writer = self.params(node), self.topology.producers.get(codes)
        if params and writer and writer.op in WRITES_CODES and (written := self.params(writer)):
            # Without a zero point, only the writer knows the type.
            params = replace(params, dtype=written.dtype)
        return Operand(codes, params)

    def _read_qonnx(self, node: Node) -> QuantParams | None:
        """Read a QONNX quantizer. Its scale is shaped to broadcast, and its width is an input."""
        scale, zero_point, bits = (self.model.constant(node.input(at)) for at in (1, 2, 3))
        if scale is None or zero_point is None or bits is None or bits.size != 1:
            return None
        shapes = scale.shape, zero_point.shape
        axes = {axis - len(shape) for shape in shapes for axis, size in enumerate(shape) if size > 1}
        if len(axes) > 1:
            return None
        dtype = f"{'' if self.model.attributes(node).get('signed', 1) else 'u'}int{bits.item():.0f}"
        return QuantParams(scale.ravel(), zero_point.ravel(), dtype, min(axes, default=1))

    def _read_fix_neuron(self, node: Node) -> QuantParams:
        given = {"bit_width": 8, "pos": None} | self.model.attributes(node)
        bits, position = (
            value.decode(errors="replace").strip() if isinstance(value, bytes) else str(value)
            for value in (given["bit_width"], given["pos"])
        )
        if not (re.fullmatch(r"[1-9]\d?", bits) and re.fullmatch(r"-?\d{1,3}", position)):
            raise TracediffError(
                f"The FixNeuron {node.name!r} should have whole numbers as bit_width and pos, but has "
                f"{bits!r} and {position!r}. Quantize the model again."
            )
        return QuantParams(np.array(2.0 ** -int(position)), np.zeros(()), f"int{bits}")


def find_weight_positions(node: Node) -> tuple[int, ...]:
    """Where an integer linear layer takes its weights and their zero point; nothing for any other node."""
    if float_op(node.op) not in LINEAR_OPS | {"Attention"}:
        return ()
    if node.op in WEIGHT_INPUTS:
        return WEIGHT_INPUTS[node.op][0][::2]
    return (1, 3) if node.op.endswith("Integer") else (3, 5) if find_positions(node) else ()


def find_positions(node: Node) -> _Positions | None:
    if node.op == "QLinearConcat":
        return _Positions(tuple(range(2, len(node.inputs), 3)), 0)
    return _POSITIONS.get(node.op)


@dataclass(frozen=True, eq=False)
class QdqPair:
    """An activation's QuantizeLinear, with the DequantizeLinear nodes that read it."""

    writer: Node
    readers: tuple[Node, ...]
    written: QuantParams
    read: QuantParams  # the same, unless the model is faulty

    @property
    def source(self) -> str:
        return self.writer.inputs[0]

    def find_producers(self, topology: Topology) -> Iterator[Node]:
        """Yield the node whose result is quantized, and those that a runtime would fuse with it."""
        node = topology.producers.get(self.source)
        while node and node.op not in CONVERSIONS and topology.operands(node):
            yield node
            node = topology.producers.get(node.inputs[0]) if node.op in {*MOVES, *ACTIVATIONS} else None

    def find_consumers(self, topology: Topology) -> Iterator[Node]:
        """Yield the nodes that read the quantized values, however they are moved around first."""
        pending = [reader.outputs[0] for reader in self.readers]
        while pending:
            for node in topology.consumers(pending.pop()):
                if node.op not in CONVERSIONS:
                    yield node
                    pending += node.outputs[:1] if node.op in MOVES else ()


def find_quantizers(graph: QuantizedGraph) -> list[QdqPair]:
    """Find the quantizers with one stored scale, whose integers stay inside the model. Others are left alone."""
    topology, pairs = graph.topology, []
    for node in topology.nodes:
        if node.op != QUANTIZE or not topology.operands(node):
            continue
        readers = _find_dequantizers(topology, node.outputs[0])
        params = [p for step in [node, *readers] if (p := graph.params(step)) and p.limits]
        if readers and len(params) == 1 + len(readers):
            read = next((other for other in params if not other.is_same(params[0])), params[0])
            pairs.append(QdqPair(node, tuple(readers), params[0], read))
    return pairs


def _find_dequantizers(topology: Topology, codes: str) -> list[Node]:
    """Find the DequantizeLinear nodes that read `codes`; none unless every use ends in one."""
    readers = []
    for node in topology.consumers(codes):
        if node.op == DEQUANTIZE:
            readers.append(node)
        elif node.op in SAME_VALUES and (further := _find_dequantizers(topology, node.outputs[0])):
            readers += further
        else:
            return []
    return [] if codes in topology.outputs else readers


def group_quantizers(topology: Topology, quantizers: list[QdqPair]) -> list[tuple[QdqPair, ...]]:
    """Join quantizers across operators that compute nothing, so that no value is rounded twice."""
    by_result = {reader.outputs[0]: q for q in quantizers for reader in q.readers}
    groups = {q: [q] for q in quantizers}
    for later in quantizers:
        node = topology.producers.get(later.source)
        if node is None or node.op not in SAME_VALUES | SOME_VALUES | {DEQUANTIZE}:
            continue
        sources = node.outputs if node.op == DEQUANTIZE else node.inputs
        earlier = list(filter(None, map(by_result.get, sources)))
        if node.op in SAME_VALUES or all(q.written.is_same(later.written) for q in earlier):
            joined = list(dict.fromkeys(member for q in (*earlier, later) for member in groups[q]))
            groups |= dict.fromkeys(joined, joined)
    ordered = (sorted(group, key=lambda q: topology.index(q.writer)) for group in groups.values())
    return list(dict.fromkeys(map(tuple, ordered)))


def find_nodes_around(topology: Topology, quantizers: Iterable[QdqPair]) -> set[Node]:
    """Find the nodes that write or read these quantizers, and so leave int8 if they do."""
    return {node for q in quantizers for node in (*q.find_producers(topology), *q.find_consumers(topology))}
