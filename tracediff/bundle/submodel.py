"""Make a part of a model fit to send: typed, self-contained, and with nothing but what it computes with."""

import math
from collections.abc import Iterator

import numpy as np
import onnx
import onnx.compose
from google.protobuf.message import Message
from onnx import helper, numpy_helper

from tracediff.graph.model import Model
from tracediff.graph.ops import DEQUANTIZE, QUANTIZE
from tracediff.graph.quantized import QuantizedGraph
from tracediff.support.arrays import Tensors

_PREFIX = "candidate/"
_FIRST_IR_WITH_PLAIN_WEIGHTS = 4  # before it, weights had to be listed as inputs


def standalone(part: Model, inputs: Tensors, outputs: Tensors) -> onnx.ModelProto:
    """A copy with these inputs and outputs, its weights embedded, and no notes: exporters put paths in those."""
    proto = onnx.ModelProto(producer_name="tracediff")
    proto.MergeFrom(part.proto)
    proto.ir_version = max(proto.ir_version, _FIRST_IR_WITH_PLAIN_WEIGHTS)
    proto.graph.name = "layer"
    for declared, tensors in ((proto.graph.input, inputs), (proto.graph.output, outputs)):
        del declared[:]
        declared.extend(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(values.dtype), values.shape)
            for name, values in tensors.items()
        )
    for message in _messages(proto):
        if isinstance(message, onnx.TensorProto) and message.data_location == message.EXTERNAL:
            message.CopyFrom(part.embedded(message))
        for field in {"doc_string", "metadata_props"}.intersection(message.DESCRIPTOR.fields_by_name):
            message.ClearField(field)
    return proto


def drop_unused_functions(proto: onnx.ModelProto) -> None:
    """They hold the rest of the architecture, and can hold weights."""
    unused = {(function.domain, function.name, function.overload): function for function in proto.functions}
    callers: list[Message] = [proto.graph]
    while callers:
        for node in _messages(callers.pop()):
            if (
                isinstance(node, onnx.NodeProto)
                and (key := (node.domain, node.op_type, node.overload)) in unused
            ):
                callers.append(unused.pop(key))
    for function in unused.values():
        proto.functions.remove(function)


def weight_shapes(proto: onnx.ModelProto) -> list[tuple[int, ...]]:
    """Of every stored tensor, those in bodies and functions included."""
    return [tuple(message.dims) for message in _messages(proto) if isinstance(message, onnx.TensorProto)]


def matrix_sizes(proto: onnx.ModelProto) -> list[int]:
    """The weights that make a layer; biases, scales and shapes only go with them."""
    return [math.prod(shape) for shape in weight_shapes(proto) if sum(size > 1 for size in shape) > 1]


def with_real_ends(
    part: Model, whole: Model, inputs: dict[str, str], output: tuple[str, str], stored: Tensors, real: Tensors
) -> Model:
    """A part of the candidate, made to read and write real values under the reference's names.

    Both layers can then share one data set. The quantizers at the ends also let a runtime fuse the layer as it
    does in the whole model. `inputs` and `output` pair the reference's names with the candidate's.
    """
    proto = onnx.compose.add_prefix(part.proto, _PREFIX, rename_nodes=False, rename_functions=False)
    all_params, graph = QuantizedGraph(whole).activation_params, proto.graph
    domain = next((node.domain for node in whole.proto.graph.node if node.op_type == DEQUANTIZE), "")

    def convert(op: str, theirs: str, source: str, target: str, dtype: np.dtype) -> onnx.NodeProto:
        if theirs not in all_params:
            return helper.make_node("Cast", [source], [target], to=helper.np_dtype_to_tensor_dtype(dtype))
        params = all_params[theirs]
        parameters = {
            f"{target}/scale": params.scale,
            f"{target}/zero_point": params.zero_point.astype(params.dtype),
        }
        graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in parameters.items())
        axis, block_size = params.axis if params.scale.size > 1 else None, params.block_size or None
        return helper.make_node(
            op, [source, *parameters], [target], domain=domain, axis=axis, block_size=block_size
        )

    for ours, theirs in inputs.items():
        graph.node.insert(0, convert(QUANTIZE, theirs, ours, _PREFIX + theirs, stored[theirs].dtype))
    ours, theirs = output
    graph.node.append(convert(DEQUANTIZE, theirs, _PREFIX + theirs, ours, real[ours].dtype))
    return Model(proto, part.path, part.weights_folder)


def _messages(message: Message) -> Iterator[Message]:
    """`message` and all that it holds. A tensor's data is not touched, since reading it would copy it."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type:
            value = getattr(message, field.name)
            is_absent = isinstance(value, Message) and not message.HasField(field.name)
            for inner in () if is_absent else [value] if isinstance(value, Message) else value:
                yield from _messages(inner)
