"""Change how a model is quantized, as another setting of its quantizer would."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tracediff.graph.mapped_weights import move_to_file
from tracediff.graph.model import Model
from tracediff.graph.ops import DEQUANTIZE, QUANTIZE
from tracediff.graph.quantized import QuantizedGraph, StoredValue
from tracediff.graph.rewrite import rebuild_model, rename_tensors
from tracediff.graph.topology import Node
from tracediff.numerics.levels import QuantParams, code_range
from tracediff.support.arrays import Array

_CONTRIB = "com.microsoft"  # whose Q/DQ take 16 bits at any opset


def remove_inner_quantizers(model: Model) -> Model:
    """Take out the Q/DQ pairs between the model's operators. Those at its inputs and outputs stay."""
    topology, nodes = model.topology, []
    for node, proto in zip(topology.nodes, model.proto.graph.node, strict=True):
        writer = topology.producers.get(node.inputs[0]) if node.op == DEQUANTIZE else None
        if writer and writer.op == QUANTIZE and writer.inputs[0] in topology.activations:
            proto = helper.make_node("Identity", writer.inputs[:1], node.outputs)
        nodes.append(proto)
    return rebuild_model(model, nodes, topology.outputs)


def set_activation_params(model: Model, changed: Mapping[str, QuantParams], float_model: Model) -> Model:
    """Give the codes of some QuantizeLinear nodes other scales, zero points or types."""
    graph, nodes, weights = QuantizedGraph(model), list[onnx.NodeProto](), list[onnx.TensorProto]()
    for node, proto in zip(model.topology.nodes, model.proto.graph.node, strict=True):
        codes = node.outputs[0] if node.op == QUANTIZE else node.inputs[0] if node.op == DEQUANTIZE else ""
        if params := changed.get(codes):
            names = [f"{node.outputs[0]}::tracediff_{part}" for part in ("scale", "zero_point")]
            numbers = params.scale.astype(np.float32), params.zero_point.astype(params.dtype)
            weights += map(numpy_helper.from_array, numbers, names)
            domain = _CONTRIB if "16" in params.dtype else proto.domain
            nodes.append(helper.make_node(node.op, [node.inputs[0], *names], node.outputs, domain=domain))
        elif (
            codes in model.stored
            and model.stored[codes].data_type == TensorProto.INT32
            and (bias := graph.stored_value(node.outputs[0]))
        ):
            # An integer kernel would take this bias to be in units of the input's new scale.
            weights.append(
                numpy_helper.from_array(
                    _restore(bias, float_model.constant(node.outputs[0])), node.outputs[0]
                )
            )
        else:
            nodes.append(proto)
    changed_model = rebuild_model(model, nodes, model.topology.outputs, weights=weights)
    if all(item.domain != _CONTRIB for item in changed_model.proto.opset_import):
        changed_model.proto.opset_import.add(domain=_CONTRIB, version=1)
    return changed_model


def _restore(bias: StoredValue, original: Array | None) -> Array:
    """Undo a bias's rounding, which followed from the old scale, if it was rounded from `original`."""
    if original is None or bias.params is None or original.shape != bias.values.shape:
        return bias.values
    return original if (np.abs(original - bias.values) <= bias.params.scale).all() else bias.values


def params_for_range(low: float, high: float, dtype: str, is_symmetric: bool) -> QuantParams:
    """Spread the codes over a range, which is widened to hold zero."""
    first, last = code_range(dtype)
    low, high = (
        (-max(-low, high), max(-low, high)) if is_symmetric and low < 0 else (min(low, 0), max(high, 0))
    )
    scale = (high - low) / (last - first) or 1.0
    return QuantParams(np.array(scale), np.array(np.clip(round(first - low / scale), first, last)), dtype)


def simulate_quantization(
    model: Model, steps: Mapping[str, QuantParams], dynamic: Collection[Node], file: Path | None = None
) -> Model:
    """In a float model, round some weights to their `steps`, and the input of `dynamic` nodes to 256 levels.

    The rounded weights go into `file`, if one in the model's folder is given.
    """
    nodes, weights = list[onnx.NodeProto](), list[onnx.TensorProto]()
    rounded = {name: f"{name}::tracediff_rounded" for name in steps}
    for name, params in steps.items():
        weights.append(numpy_helper.from_array(params.round(np.asarray(model.constant(name))), rounded[name]))
        if file:
            weights[-1] = move_to_file(weights[-1], file, model.weights_folder)
    for node, proto in zip(model.topology.nodes, model.proto.graph.node, strict=True):
        read = {name: rounded[name] for name in node.inputs if name in rounded}
        if node in dynamic:
            *parts, result = (f"{node.outputs[0]}::tracediff_input_{n}" for n in range(4))
            nodes += [
                helper.make_node("DynamicQuantizeLinear", node.inputs[:1], parts),
                helper.make_node(DEQUANTIZE, parts, [result]),
            ]
            read[node.inputs[0]] = result
        nodes.append(rename_tensors(proto, read, {}) if read else proto)
    return rebuild_model(model, nodes, model.topology.outputs, weights=weights)
