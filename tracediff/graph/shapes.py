"""Types and sizes of tensors, worked out without running the model."""

import math
from collections.abc import Mapping
from contextlib import suppress

import onnx
from onnx import TensorProto, helper

from tracediff.base.arrays import Shape
from tracediff.graph.model import Model, bodies
from tracediff.graph.ops import DEQUANTIZERS, QUANTIZERS, SELECTIONS, WEIGHT_ONLY_OPS, is_integer_op

_LARGEST_SHAPE_OPERAND = 1024  # elements; inference reads small constants and only the dims of weights


def infer_types(model: Model, input_shapes: Mapping[str, Shape]) -> dict[str, onnx.TypeProto]:
    """Run ONNX's own inference, which stops at operators from other domains."""
    graph = infer_graph(model, input_shapes)
    return {value.name: value.type for value in [*graph.input, *graph.value_info]}


def infer_graph(model: Model, input_shapes: Mapping[str, Shape]) -> onnx.GraphProto:
    """Copy the graph without its weights, and with the types that inference adds to it and to its bodies."""
    source = model.proto
    graph = onnx.GraphProto(name="shapes", node=source.graph.node)
    for value in source.graph.input:
        if value.name in input_shapes:
            kind = value.type.tensor_type.elem_type
            graph.input.append(helper.make_tensor_value_info(value.name, kind, input_shapes[value.name]))
        elif value.name not in model.stored:
            graph.input.append(value)
    for tensor in source.graph.initializer:
        if math.prod(tensor.dims) > _LARGEST_SHAPE_OPERAND or tensor.data_location == tensor.EXTERNAL:
            graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        else:
            graph.initializer.append(tensor)
    light = onnx.ModelProto(
        ir_version=max(4, source.ir_version),
        opset_import=source.opset_import,
        functions=source.functions,
        graph=graph,
    )
    # The runtime has the last word on whether a model is valid.
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError):
        graph = onnx.shape_inference.infer_shapes(light, data_prop=True).graph
    return graph


def is_complete(kind: onnx.TypeProto) -> bool:
    """Whether `onnx.checker` takes this as an output's type: a tensor needs its element type and its rank."""
    if kind.HasField("tensor_type"):
        return bool(kind.tensor_type.elem_type) and kind.tensor_type.HasField("shape")
    return kind.WhichOneof("value") is not None


def _static_shape(kind: onnx.TypeProto) -> Shape | None:
    dims = kind.tensor_type.shape.dim
    if kind.tensor_type.HasField("shape") and all(dim.HasField("dim_value") for dim in dims):
        return tuple(dim.dim_value for dim in dims)
    return None


def estimate_sizes(model: Model, input_shapes: Mapping[str, Shape]) -> tuple[dict[str, int], set[str]]:
    """Count each tensor's elements, and list those of unknown shape, taken to be as large as their largest operand."""
    shapes = {name: _static_shape(kind) for name, kind in infer_types(model, input_shapes).items()}
    sizes = {name: math.prod(shape) for name, shape in shapes.items() if shape is not None}
    for node in model.topology.nodes:
        largest = max((sizes.get(name, 1) for name in model.topology.operands(node)), default=1)
        for name in node.outputs:
            sizes.setdefault(name, largest)
    return sizes, {name for name in sizes if shapes.get(name) is None}


def find_non_tensors(model: Model) -> set[str]:
    """Find the sequences, maps and optionals that come out of an operator which could as well give a tensor."""
    if not any(node.op in ("Identity", "If", "Loop") for node in model.topology.nodes):
        return set()
    types = infer_types(model, {})
    return {name for name, kind in types.items() if kind.WhichOneof("value") not in ("tensor_type", None)}


def find_element_types(model: Model) -> dict[str, int]:
    """Find each tensor's type. Past a contrib operator, where inference stops, the operator's kind decides."""
    types = {name: kind.tensor_type.elem_type for name, kind in infer_types(model, {}).items()}
    return complete_types(model.proto.graph, types | {name: t.data_type for name, t in model.stored.items()})


def complete_types(graph: onnx.GraphProto, known: Mapping[str, int]) -> dict[str, int]:
    """Add the types of the other tensors in a graph or a body: as it states them, or as their operators suggest."""
    stated = {value.name: value.type.tensor_type.elem_type for value in [*graph.value_info, *graph.output]}
    types = {**known, **{value.name: value.type.tensor_type.elem_type for value in graph.input}}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    for node in graph.node:
        for position, name in enumerate(node.output):
            if (
                name
                and not types.get(name)
                and (kind := stated.get(name) or _guess_type(node, position, types))
            ):
                types[name] = kind
    return types


def _guess_type(node: onnx.NodeProto, position: int, types: Mapping[str, int]) -> int | None:
    op, given = node.op_type, [types.get(name) for name in node.input]
    if op == "Cast":
        return next(item.i for item in node.attribute if item.name == "to")
    if op in ("Shape", "Size", *SELECTIONS) and (op != "TopK" or position):
        return TensorProto.INT64
    if op.endswith("EmbedLayerNormalization") and position == 1:
        return TensorProto.INT32
    if op.startswith(("Equal", "Less", "Greater", "Is")):
        return TensorProto.BOOL
    writes_codes = op in QUANTIZERS or (is_integer_op(op) and op not in WEIGHT_ONLY_OPS)
    if writes_codes or any(bodies(node)) or "Sequence" in op:
        return None
    real = (kind for kind in given if kind in (TensorProto.FLOAT, TensorProto.FLOAT16))
    return next(real, None) if op == "Where" or node.domain or op in DEQUANTIZERS else next(iter(given), None)
