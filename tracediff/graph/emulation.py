"""Rewrite a model so that a CPU runs it as a device would, and alike each time.

onnxruntime's CPU provider computes float16 in float32, which hides overflow. Its integer kernels can saturate on x86,
and its random operators give other noise in every run.
"""

import zlib
from functools import partial
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from tracediff.base.arrays import Array
from tracediff.graph.builder import GraphBuilder
from tracediff.graph.model import Model, bodies
from tracediff.graph.ops import CONVERSIONS, DEQUANTIZE, LINEAR_OPS, MOVES, RANDOM_OPS
from tracediff.graph.quantized import WEIGHTS, find_weight_positions
from tracediff.graph.rewrite import rebuild_model, rename_tensors
from tracediff.graph.shapes import complete_types, find_element_types, infer_graph
from tracediff.graph.topology import Node

# These compute nothing, or name their result's type themselves.
_LEFT_ALONE = {
    "Cast",
    "CastLike",
    "Constant",
    "ConstantOfShape",
    "EyeLike",
    "Shape",
    "Size",
    *CONVERSIONS,
    *RANDOM_OPS,
}
_LEFT_ALONE |= {"Concat", "Split", "Slice", "Expand", "Gather", "GatherBlockQuantized"}
_LEFT_ALONE |= MOVES - {"Transpose"}  # onnxruntime 1.32 can crash on a Transpose, one Cast and a MatMul

FIXABLE_OPS = RANDOM_OPS - {"Multinomial"}
_TABLE_SIZE = 65_521  # a prime, so that the noise does not repeat in step with a tensor's rows


def uses_float16(model: Model) -> bool:
    return _has_float16(model.proto.graph)


def round_results(model: Model) -> Model:
    """Compute each float16 node in float32, and store its results in float16. The tensors keep their names."""
    nodes = list(model.proto.graph.node)
    if any(any(bodies(node)) for node in nodes):
        nodes = list(infer_graph(model, {}).node)  # their bodies state their types
    return rebuild_model(model, _round_nodes(nodes, find_element_types(model)), model.topology.outputs)


def _has_float16(graph: GraphProto) -> bool:
    types = {value.type.tensor_type.elem_type for value in graph.input}
    types |= {tensor.data_type for tensor in graph.initializer}
    casts = (node for node in graph.node if node.op_type == "Cast")
    types |= {item.i for node in casts for item in node.attribute if item.name == "to"}
    return TensorProto.FLOAT16 in types or any(
        _has_float16(body) for node in graph.node for body in bodies(node)
    )


def _round_nodes(given: list[NodeProto], types: dict[str, int], depth: int = 0) -> list[NodeProto]:
    """Bodies are changed in place. The `depth` keeps their new names apart from those outside."""
    nodes, widened = [], dict[str, str]()
    for node in given:
        for body in bodies(node):
            inner = _round_nodes(list(body.node), complete_types(body, types), depth + 1)
            body.ClearField("node")
            body.node.extend(inner)
        halves = [name for name in node.input if types.get(name) == TensorProto.FLOAT16]
        is_typed = all(types.get(name) for name in [*node.input, *node.output] if name)
        if node.op_type in _LEFT_ALONE or not halves or not is_typed or any(bodies(node)):
            nodes.append(node)
            continue
        for name in halves:
            if name not in widened:
                widened[name] = f"{name}::tracediff_widened{depth or ''}"
                nodes.append(helper.make_node("Cast", [name], [widened[name]], to=TensorProto.FLOAT))
        exact = {
            name: f"{name}::tracediff_exact" for name in node.output if types.get(name) == TensorProto.FLOAT16
        }
        nodes.append(rename_tensors(node, widened, exact))
        nodes += [helper.make_node("Cast", [exact[name]], [name], to=TensorProto.FLOAT16) for name in exact]
    return nodes


def _gives_weights(model: Model, node: Node) -> bool:
    readers = model.topology.consumers(node.outputs[0]) if node.op == DEQUANTIZE else ()
    return any(reader.op in LINEAR_OPS and reader.input(WEIGHTS) == node.outputs[0] for reader in readers)


def _store_unsigned(builder: GraphBuilder, name: str, codes: Array | None) -> str:
    return builder.store(f"{name}::unsigned", np.asarray(np.asarray(codes, np.int16) + 128, np.uint8))


def prevent_saturation(layer: Model) -> Model:
    """Hold the int8 weights of linear operators as uint8, which gives the same results and cannot saturate."""
    builder, nodes = GraphBuilder(layer), layer.topology.nodes
    for node in nodes:
        positions = [at for at in find_weight_positions(node) if at < len(node.inputs)]
        before = map(layer.constant, node.inputs[: min(positions, default=0)])
        if any(values is not None and values.dtype == np.int8 for values in before):
            continue  # no kernel takes a signed input with unsigned weights
        for at in positions:
            codes = layer.constant(node.inputs[at])
            if len(positions) == 2 and codes is not None and codes.dtype == np.int8:
                builder.set_input(node, at, _store_unsigned(builder, node.inputs[at], codes))
    for node in filter(partial(_gives_weights, layer), nodes):
        codes = layer.constant(node.inputs[0])
        if (
            codes is not None
            and codes.dtype == np.int8
            and (scale := layer.constant(node.inputs[1])) is not None
        ):
            zero = layer.constant(node.inputs[2]) if node.input(2) else np.zeros(scale.shape, np.int8)
            for at, values in {0: codes, 2: zero}.items():
                builder.set_input(node, at, _store_unsigned(builder, f"{node.outputs[0]}::{at}", values))
    return builder.assemble(list(map(builder.edit, nodes)), layer.topology.outputs)


def is_random(model: Model) -> bool:
    """Whether the model has noise to fix. That takes operators of opset 11."""
    return model.opset >= 11 and any(node.op_type in FIXABLE_OPS for node in model.proto.graph.node)


def name_noise(node: Node) -> str:
    """The name that seeds a node's noise: its result's, without what a quantizer or a rewrite has added."""
    return node.outputs[0].partition("::tracediff")[0].removesuffix("_QuantizeLinear_Input")


def fix_noise(model: Model) -> Model:
    """Read each random tensor from a table. A seed would not do, since a seeded operator moves on with each run."""
    builder, types = GraphBuilder(model), find_element_types(model)
    for node in model.topology.nodes:
        if node.op in FIXABLE_OPS:
            _read_from_table(builder, node, types)
    return builder.build()


def _read_from_table(builder: GraphBuilder, node: Node, types: dict[str, int]) -> None:
    result, given = node.outputs[0], builder.model.attributes(node)
    generator = np.random.default_rng(zlib.crc32(name_noise(node).encode()))

    def add(op: str, *inputs: str | Array, **attributes: Any) -> str:
        return builder.add(op, inputs, builder.name(f"{result}::tracediff_noise"), **attributes)

    if "Normal" in node.op:
        table = generator.normal(given.get("mean", 0), given.get("scale", 1), _TABLE_SIZE)
    else:
        table = generator.uniform(given.get("low", 0), given.get("high", 1), _TABLE_SIZE)
    shape = add("Shape", node.inputs[0]) if node.inputs else np.array(given["shape"], np.int64)
    indices = add("Range", np.array(0), add("ReduceProd", shape, keepdims=0), np.array(1))
    noise = add("Gather", table.astype(np.float32), add("Mod", indices, np.array(_TABLE_SIZE)))
    noise = add("Reshape", noise, shape)
    if node.op == "Bernoulli":
        noise = add("Less", noise, add("Cast", node.inputs[0], to=TensorProto.FLOAT))
    builder.add("Cast", [noise], result, to=given.get("dtype") or types.get(result) or TensorProto.FLOAT)
