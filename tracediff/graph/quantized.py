"""Read a model's scales and zero points."""

import math
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper

from tracediff.graph.model import Model
from tracediff.graph.topology import MOVES, Node, Topology
from tracediff.support.arrays import Array, Shape

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
CONVERSIONS = (QUANTIZE, DEQUANTIZE)


class InputPositions(NamedTuple):
    """Where a QOperator node takes its inputs. A scale follows each operand, and a zero point each scale."""

    operands: tuple[int, ...]
    output_scale: int
    bias: int | None = None


_UNARY = ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool", "ReduceMean")
_PLACES = {
    **{f"QLinear{op}": InputPositions((0,), 3) for op in _UNARY},
    **{f"QLinear{op}": InputPositions((0, 3), 6) for op in ("MatMul", "Add", "Mul")},
    **{f"QLinear{op}": InputPositions((0, 3), 6, bias=8) for op in ("Conv", "ConvTranspose")},
    "QGemm": InputPositions((0, 3), 7, bias=6),
    "QLinearWhere": InputPositions((1, 4), 7),
}
_INTEGER_OP = re.compile("QLinear|QGemm|QAttention|Integer|DynamicQuantize|NBits")
_KEEPS_SCALE = MOVES | {"MaxPool", "Resize", "Slice", "Split", "Gather", "Pad", "Relu", "Clip", "Expand"}


@dataclass(frozen=True, eq=False)
class QuantParams:
    """real = (code - zero_point) * scale."""

    scale: Array
    zero_point: Array
    dtype: str  # of the codes, such as "uint8" or "int4"
    axis: int = 1
    block_size: int = 0

    def dequantize(self, codes: Array) -> Array:
        real = codes.astype(np.float32)
        if self.zero_point.any():
            real -= self.spread(self.zero_point, codes.shape)
        real *= self.spread(self.scale, codes.shape)
        return real

    def quantize(self, real: Array) -> Array:
        """The codes, held as floats."""
        codes = real / self.spread(self.scale, real.shape)
        if self.code_range is None:
            return codes
        return np.clip(np.rint(codes) + self.spread(self.zero_point, real.shape), *self.code_range)

    def spread(self, parameter: Array, shape: Shape) -> Array:
        """A scale or zero point, made to broadcast against a tensor of `shape`."""
        if parameter.size == 1:
            return parameter.reshape(())
        if self.block_size:
            return parameter.take(np.arange(shape[self.axis]) // self.block_size, self.axis)
        return parameter.reshape([-1 if axis == self.axis % len(shape) else 1 for axis in range(len(shape))])

    @property
    def code_range(self) -> tuple[int, int] | None:
        """The lowest and highest code. Float8 has no evenly spaced codes."""
        return code_range(self.dtype) if re.fullmatch(r"u?int\d+", self.dtype) else None

    @property
    def step(self) -> float | None:
        """The distance between levels, where the whole tensor has one."""
        return abs(self.scale.item()) if self.scale.size == 1 and self.code_range else None

    @property
    def limits(self) -> tuple[float, float] | None:
        """The lowest and highest real value, where the whole tensor has one scale."""
        if self.step is None or self.zero_point.size != 1:
            return None
        low, high = sorted(self.dequantize(np.array(self.code_range)).tolist())
        return low, high


def code_range(dtype: str) -> tuple[int, int]:
    """The lowest and highest code of an integer type of any width."""
    unsigned, _, bits = dtype.partition("int")
    levels = 2 ** int(bits)
    return (0, levels - 1) if unsigned else (-levels // 2, levels // 2 - 1)


def radix(scale: float, tolerance: float = 1e-3) -> int | None:
    """The number of fractional bits, if `scale` is within `tolerance` bits of a power of two."""
    if not 0 < scale < math.inf:
        return None
    bits = -math.log2(scale)
    return round(bits) if abs(bits - round(bits)) < tolerance else None


def is_quantized(topology: Topology) -> bool:
    return any(node.op in CONVERSIONS or is_integer_op(node.op) for node in topology.nodes)


def is_integer_op(op: str) -> bool:
    return bool(_INTEGER_OP.search(op))


def input_places(node: Node) -> InputPositions | None:
    """None, unless the node reads and writes codes."""
    if node.op == "QLinearConcat":
        return InputPositions(tuple(range(2, len(node.inputs), 3)), 0)
    return _PLACES.get(node.op)


def float_op(op: str) -> str:
    """The float operator that an integer one stands for."""
    known = {"QGemm": "Gemm", "MatMulNBits": "MatMul", "FusedConv": "Conv"}
    return known.get(op, op.removeprefix("QLinear").removesuffix("Integer"))


def parameters(model: Model, node: Node, scale_at: int = 1) -> QuantParams | None:
    """The scale at input `scale_at` of `node` with its zero point, if both are stored in the model."""
    codes, scale_name, zero_name = ("", *node.inputs, "", "")[scale_at : scale_at + 3]
    scale, zero_point = model.constant(scale_name), model.constant(zero_name)
    if scale is None or scale.dtype.kind in "iub" or (zero_name and zero_point is None):
        return None
    attributes = {item.name: item.i for item in model.node_proto(node).attribute}
    if zero_point is None:
        written = attributes.get("output_dtype") if node.op == QUANTIZE else None
        stored = model.stored[codes].data_type if node.op != QUANTIZE and codes in model.stored else None
        zero_point = np.zeros((), helper.tensor_dtype_to_np_dtype(written or stored or TensorProto.UINT8))
    return QuantParams(
        scale.astype(np.float32),
        zero_point.astype(np.float32),
        zero_point.dtype.name,
        attributes.get("axis", 1),
        attributes.get("block_size", 0),
    )


def quantizations(model: Model) -> dict[str, QuantParams]:
    """How each integer activation is read. Where its writer and its reader disagree, the reader counts."""
    topology = model.topology
    found: dict[str, QuantParams] = {}
    for node in topology.nodes:
        written = None
        if node.op == QUANTIZE:
            written = parameters(model, node)
        elif places := input_places(node):
            written = parameters(model, node, places.output_scale)
        elif node.op in _KEEPS_SCALE:
            written = found.get(node.inputs[0])
        if written:
            found |= {name: written for name in node.outputs if name in topology.activations}
    for node in reversed(topology.nodes):
        if node.op == DEQUANTIZE or input_places(node):
            for place, name in enumerate(node.inputs):
                if name in topology.activations and (read := parameters(model, node, place + 1)):
                    found[name] = replace(read, dtype=found.get(name, read).dtype)
    return found


def stored_value(model: Model, name: str) -> tuple[Array, QuantParams | None] | None:
    """The real values of a weight or bias, whether it is stored as floats, as codes, or behind Q/DQ."""
    node = model.topology.producers.get(name)
    if node and node.op in (*CONVERSIONS, "Cast"):
        source, grid = stored_value(model, node.inputs[0]), parameters(model, node)
        if source is None or grid is None:
            return source if node.op == "Cast" else None
        return grid.quantize(source[0]) if node.op == QUANTIZE else grid.dequantize(source[0]), grid
    value = model.constant(name)
    return None if value is None else (value, None)


def operand_values(model: Model, node: Node) -> list[tuple[Array, QuantParams | None]]:
    """The real values of a node's stored weights and bias, in order, for float and integer operators."""
    if node.op == QUANTIZE:
        return []
    if (places := input_places(node)) is None:
        found = (stored_value(model, name) for name in node.inputs)
        return [value for value in found if value]
    values: list[tuple[Array, QuantParams | None]] = []
    for place in places.operands:
        codes, grid = model.constant(node.inputs[place]), parameters(model, node, place + 1)
        if codes is not None and grid:
            rows_are_outputs = node.op == "QLinearConv" or model.attributes(node).get("transB")
            grid = replace(grid, axis=0 if rows_are_outputs else -1)
            values.append((grid.dequantize(codes), grid))
    return values
