"""Turn QOperator nodes into the QDQ form, which can be edited, and back."""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tracediff.graph.model import Model
from tracediff.graph.ops import AXIS_OPSET, DEQUANTIZE, LINEAR_OPS, QUANTIZE, float_op
from tracediff.graph.quantized import BIAS, WEIGHTS, QuantizedGraph, find_positions
from tracediff.graph.rewrite import extract_part, rebuild_model
from tracediff.graph.topology import Node

_OWN_ATTRIBUTES = ("channels_last", "opset")  # which the float operators lack


def split_operators(model: Model) -> Model:
    """Replace each QLinear node with DequantizeLinear nodes, its float operator and a QuantizeLinear."""
    splittable = set(_list_splittable(model))
    if not splittable:
        return model
    graph, nodes, weights = QuantizedGraph(model), list[onnx.NodeProto](), list[onnx.TensorProto]()
    taken = {*model.topology.activations, *model.stored}
    for node, proto in zip(model.topology.nodes, model.proto.graph.node, strict=True):
        if node not in splittable or not (positions := find_positions(node)):
            nodes.append(proto)
            continue
        op, codes, inputs = float_op(node.op), node.outputs[0], []
        operands = [list(node.inputs[at : at + 3]) for at in positions.operands]
        if positions.bias and (bias := node.input(positions.bias)):
            params = graph.operands(node)[BIAS].params
            assert params
            scale = np.asarray(params.scale, np.float32)
            operands.append([bias, f"{codes}_bias_scale", f"{codes}_bias_zero_point"])
            weights += map(numpy_helper.from_array, (scale, np.zeros_like(scale, np.int32)), operands[-1][1:])
        for index, operand in enumerate(operands):
            inputs.append(f"{codes}_input_{index}")
            nodes.append(helper.make_node(DEQUANTIZE, operand, inputs[-1:]))
            if op in LINEAR_OPS and _has_several(model, operand[1]):
                axis = graph.output_axis(node) if index == WEIGHTS else 0
                nodes[-1].attribute.append(helper.make_attribute("axis", axis))
        result = f"{codes}_real" if (stem := codes.removesuffix("_quantized")) in taken else stem
        nodes.append(helper.make_node(op, inputs, [result], node.name))
        nodes[-1].attribute.extend(item for item in proto.attribute if item.name not in _OWN_ATTRIBUTES)
        scaling = node.inputs[positions.output_scale :][:2]
        nodes.append(helper.make_node(QUANTIZE, [result, *scaling], [codes]))
    return rebuild_model(model, nodes, model.topology.outputs, weights=weights)


def join_operators(model: Model, original: Model) -> Model:
    """Undo `split_operators` of `original`, wherever an operator still lies between 8-bit quantizers."""
    templates = {float_op(node.op): original.node_proto(node) for node in _list_splittable(original)}
    if not templates:
        return model
    topology, joined = model.topology, dict[Node, onnx.NodeProto]()
    for node in (node for node in topology.nodes if node.op in templates):
        sources = [topology.producers.get(name) for name in node.inputs if name]
        readers = topology.consumers(node.outputs[0])
        operands = [source for source in sources if source and source.op == DEQUANTIZE]
        bias = [operands.pop().inputs[0]] if node.op in LINEAR_OPS and len(operands) > BIAS else []
        if (
            len(operands) + len(bias) < len(sources)
            or [reader.op for reader in readers] != [QUANTIZE]
            or not all(_has_8_bits(model, step) for step in [*operands, *readers])
            or not all(_is_stored_int32(model, name) for name in bias)
        ):
            continue
        inputs, scaling = [name for step in operands for name in step.inputs], list(readers[0].inputs[1:])
        order = {"Concat": scaling + inputs, "Gemm": inputs + (bias or [""]) + scaling}
        template, inputs = templates[node.op], order.get(node.op, inputs + scaling + bias)
        new = helper.make_node(
            template.op_type, inputs, readers[0].outputs, node.name, domain=template.domain
        )
        new.attribute.extend(item for item in model.node_proto(node).attribute if item.name != "beta")
        new.attribute.extend(item for item in template.attribute if item.name in _OWN_ATTRIBUTES)
        joined[readers[0]] = new
    nodes = (joined.get(node) or model.node_proto(node) for node in topology.nodes)
    return extract_part(rebuild_model(model, nodes, topology.outputs), topology.outputs, {})


def _list_splittable(model: Model) -> Iterable[Node]:
    graph = QuantizedGraph(model)
    for node in model.topology.nodes:
        if not (positions := find_positions(node)) or node.op in ("QLinearWhere", "QLinearReduceMean"):
            continue
        params = [
            graph.params(node, at) for at in (positions.output_scale, *(at + 1 for at in positions.operands))
        ]
        fits_opset = model.opset >= AXIS_OPSET or all(p and p.scale.size == 1 for p in params)
        given = model.attributes(node)
        is_plain = not given.get("channels_last") and (given.get("alpha", 1) == 1 or node.op != "QGemm")
        if all(params) and fits_opset and is_plain:
            yield node


def _has_several(model: Model, scale: str) -> bool:
    """Whether there is a scale for each channel. A bias's is not stored yet, and has an axis in any case."""
    return (values := model.constant(scale)) is None or values.size > 1


def _is_stored_int32(model: Model, name: str) -> bool:
    return name in model.stored and model.stored[name].data_type == TensorProto.INT32


def _has_8_bits(model: Model, conversion: Node) -> bool:
    params = QuantizedGraph(model).params(conversion)
    return len(conversion.inputs) == 3 and params is not None and params.dtype in ("int8", "uint8")
