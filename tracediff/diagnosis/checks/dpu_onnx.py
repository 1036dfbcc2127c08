"""Read the DPU's positions from a quantized ONNX model."""

import math

import numpy as np

from tracediff.base.errors import TracediffError
from tracediff.base.levels import QuantParams, radix
from tracediff.diagnosis.checks.dpu_rules import QUARK, VITIS, FixedLayer, check_layers, not_checked
from tracediff.diagnosis.checks.result import CheckResult, Finding
from tracediff.graph.ops import LINEAR_OPS, float_op
from tracediff.graph.quantized import Operand, QuantizedGraph
from tracediff.graph.topology import Node

_KINDS = {
    **dict.fromkeys(LINEAR_OPS | {"BatchNormalization"}, "weighted"),
    "MatMul": "matmul",
    **dict.fromkeys(("Concat", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"), "aligned"),
    **dict.fromkeys(("Pad", "Slice"), "cut or padded"),
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "HardSwish": "hard swish",
    "HardSigmoid": "hard sigmoid",
}
_WEIGHTED = ("weighted", "matmul", "scale")
_OPERAND_COUNTS = {**dict.fromkeys(_WEIGHTED, 3), "add": 2, "subtract": 2, "multiply": 2, "swish": 2}
_FUSED_ACTIVATIONS = frozenset({"Relu", "LeakyRelu", "PRelu", "Clip"})
# Quantizers put a Mul by a float constant after these, to imitate the DPU's arithmetic.
_CORRECTED = ("AveragePool", "GlobalAveragePool", "HardSigmoid")
_HOW_TO_QUANTIZE = (
    "The DPU needs one power-of-two scale for each tensor. Quantize with Quark's XINT8 or with vai_q_onnx."
)
_ESTIMATED = (
    "This finding is uncertain: the BatchNorm's weights are still float, so their position is the one that "
    "fits its largest gain into 8 bits."
)


def check_onnx(graph: QuantizedGraph) -> CheckResult:
    topology = graph.topology
    if not topology.is_quantized:
        raise TracediffError(
            f"{graph.model.path} is a float model, and the DPU's rules are about quantized ones. Give the "
            "quantizer's output: a QDQ model, deploy.caffemodel or quantize_info.txt."
        )
    layers = [_read_layer(graph, node, kind) for node in topology.nodes if (kind := _find_kind(graph, node))]
    is_quark = "quark" in graph.model.proto.producer_name.lower()
    return check_layers(layers, [QUARK] if is_quark else [VITIS, QUARK])


def _find_kind(graph: QuantizedGraph, node: Node) -> str | None:
    op = float_op(node.op)
    if op not in _KINDS or not graph.topology.operands(node):
        return None
    if op == "HardSigmoid" and not _is_dpu_hard_sigmoid(graph, node):
        return None
    if op == "Mul":
        read = graph.operands(node)
        factors = [graph.producer(operand.tensor) for operand in read]
        if any(gate and _is_gate_of_swish(graph, gate, factors) for gate in factors):
            return "swish"
        if any((codes := graph.stored_codes(operand)) is not None and codes.size > 1 for operand in read):
            return "scale"  # which the compiler makes a depthwise convolution
    return _KINDS[op]


def _list_constants(graph: QuantizedGraph, node: Node) -> list[str]:
    return [o.tensor for o in graph.operands(node) if o.tensor not in graph.topology.activations]


def _is_dpu_hard_sigmoid(graph: QuantizedGraph, node: Node) -> bool:
    given = {"alpha": 0.2, "beta": 0.5} | graph.model.attributes(node)
    return np.allclose(np.array([given["alpha"], given["beta"]]), [1 / 6, 0.5], atol=1e-4)


def _is_gate_of_swish(graph: QuantizedGraph, gate: Node, factors: list[Node | None]) -> bool:
    source = graph.producer(gate.inputs[0]) if gate.inputs else None
    if gate.op == "Mul" and source and source.op == "HardSigmoid" and _list_constants(graph, gate):
        gate, source = source, graph.producer(source.inputs[0])
    return gate.op == "HardSigmoid" and any(source is factor for factor in factors)


def _read_layer(graph: QuantizedGraph, node: Node, kind: str) -> FixedLayer | Finding | None:
    """Read a node's positions. Return None for one that is no DPU layer, such as arithmetic on shapes."""
    name, tensor = node.name or node.outputs[0], node.outputs[0]
    read = graph.operands(node)[: None if node.op.endswith("Concat") else _OPERAND_COUNTS.get(kind, 1)]
    if kind == "scale":
        read.sort(key=lambda operand: operand.tensor not in graph.topology.activations)
    is_estimated = node.op == "BatchNormalization" and len(read) > 1 and read[1].params is None
    if is_estimated:
        read = [read[0], Operand(read[1].tensor, _estimate_batch_norm_params(graph, node))]
    through = _FUSED_ACTIVATIONS | _find_fused_arithmetic(graph, node)
    roles = ["input", "weights", "bias"] if kind in _WEIGHTED else ["input"] * len(read)
    by_role = [(role, operand.params) for role, operand in zip(roles, read, strict=False)]
    # A bias in float or in 32 bits has no shift of its own.
    by_role = [(role, p) for role, p in by_role if role != "bias" or (p and p.dtype != "int32")]
    by_role.append(("output", graph.output_params(node, through)))
    if kind not in _WEIGHTED and not all(params for _, params in by_role):
        return None
    if problem := next(filter(None, (_describe_problem(role, params) for role, params in by_role)), None):
        return not_checked(name, tensor, problem, _HOW_TO_QUANTIZE)
    *inputs, output = (round(-math.log2(params.scale.flat[0])) for _, params in by_role if params)
    if len(inputs) < min(2, _OPERAND_COUNTS.get(kind, 1)):
        return None
    is_leaky = any(reader.op == "LeakyRelu" for reader in graph.topology.consumers(tensor))
    caveat = _ESTIMATED if is_estimated else ""
    return FixedLayer(name, tensor, kind, tuple(inputs), output, is_leaky, caveat, is_guess=is_estimated)


def _find_fused_arithmetic(graph: QuantizedGraph, node: Node) -> set[str]:
    """Find what may stand between this node and its quantizer: a correcting Mul, or a bias as its own Add."""
    op = "Mul" if node.op in _CORRECTED else "Add" if node.op in ("MatMul", "Mul") else None
    readers = graph.topology.consumers(node.outputs[0])
    return {reader.op for reader in readers if reader.op == op and _list_constants(graph, reader)}


def _describe_problem(role: str, params: QuantParams | None) -> str | None:
    if params is None:
        return f"the model holds no scale for its {role}"
    if np.unique(params.scale).size != 1:
        return f"the scale of its {role} is per channel"
    scale = float(params.scale.flat[0])
    if radix(scale, tolerance=1e-5) is None:
        return f"the scale of its {role}, {scale:.6g}, is not a power of two"
    return None


def _estimate_batch_norm_params(graph: QuantizedGraph, node: Node) -> QuantParams | None:
    stored = [value.values for name in node.inputs[1:] if (value := graph.stored_value(name))]
    if len(stored) != 4:
        return None
    epsilon = np.array(graph.model.attributes(node).get("epsilon", 1e-5))
    gain = np.abs(stored[0] / np.sqrt(stored[3] + epsilon)).max()
    return QuantParams(np.array(2.0 ** np.ceil(np.log2(gain / 128))), np.zeros(()), "int8")
