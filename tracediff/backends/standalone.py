"""Make a part of a model into a file that a vendor's compiler takes."""

from collections.abc import Iterator
from dataclasses import replace

import onnx
from google.protobuf.message import Message
from onnx import helper

from tracediff.backends.session import infer_all_types
from tracediff.base.arrays import Tensors
from tracediff.graph.model import Model

_FIRST_IR_WITH_PLAIN_WEIGHTS = 4  # before it, weights had to be listed as inputs


def make_standalone(part: Model, inputs: Tensors, outputs: Tensors) -> Model:
    """Copy `part` with these inputs and outputs, its weights embedded, and no doc strings, which hold paths."""
    proto = onnx.ModelProto(producer_name="tracediff")
    proto.MergeFrom(part.proto)
    proto.ir_version = max(proto.ir_version, _FIRST_IR_WITH_PLAIN_WEIGHTS)
    proto.graph.name = "layer"
    for declared, tensors in ((proto.graph.input, inputs), (proto.graph.output, outputs)):
        del declared[:]
        for name, values in tensors.items():
            kind = helper.np_dtype_to_tensor_dtype(values.dtype)
            declared.append(helper.make_tensor_value_info(name, kind, values.shape))
    for message in walk_messages(proto):
        if isinstance(message, onnx.TensorProto) and message.data_location == message.EXTERNAL:
            message.CopyFrom(part.embedded(message))
        for field in {"doc_string", "metadata_props"}.intersection(message.DESCRIPTOR.fields_by_name):
            message.ClearField(field)
    _declare_inner_tensors(model := replace(part, proto=proto))
    return model


def _declare_inner_tensors(model: Model) -> None:
    """Fill in `value_info`, without which compilers such as TIDL refuse a model."""
    types, topology = infer_all_types(model), model.topology
    inner = (name for node in topology.nodes for name in node.outputs if name not in topology.outputs)
    model.proto.graph.value_info.extend(helper.make_value_info(n, types[n]) for n in inner if n in types)


def walk_messages(message: Message) -> Iterator[Message]:
    """Yield `message` and all that it holds. A tensor's data is not touched, since reading it would copy it."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type:
            held = getattr(message, field.name)
            if isinstance(held, Message):
                held = [held] if message.HasField(field.name) else []
            for inner in held:
                yield from walk_messages(inner)
