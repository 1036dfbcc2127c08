"""Make a float16 model run on a CPU as it would on float16 hardware.

onnxruntime's CPU provider computes such a model in float32, and hands float32 from node to node. That hides overflow.
"""

from onnx import GraphProto, NodeProto, TensorProto, helper

from tracediff.graph.model import Model, bodies
from tracediff.graph.ops import CONVERSIONS, MOVES, RANDOM_OPS
from tracediff.graph.rewrite import rebuild_model, rename_tensors
from tracediff.graph.shapes import complete_types, find_element_types, infer_graph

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
