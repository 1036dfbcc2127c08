"""Make a float16 model run on a CPU as it would on float16 hardware.

onnxruntime's CPU provider computes such a model in float32, and hands float32 from node to node. That hides overflow.
"""

from onnx import TensorProto, helper

from tracediff.graph.model import Model, bodies
from tracediff.graph.ops import CONVERSIONS, MOVES, RANDOM_OPS
from tracediff.graph.rewrite import rebuild_model, rename_tensors
from tracediff.graph.shapes import find_element_types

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
    graph = model.proto.graph
    types = {value.type.tensor_type.elem_type for value in graph.input}
    types |= {tensor.data_type for tensor in graph.initializer}
    types |= {
        item.i
        for node in graph.node
        if node.op_type == "Cast"
        for item in node.attribute
        if item.name == "to"
    }
    return TensorProto.FLOAT16 in types


def round_results(model: Model) -> Model:
    """Compute each float16 node in float32, and store its results in float16. The tensors keep their names."""
    types = find_element_types(model)
    nodes, widened = [], dict[str, str]()
    for node in model.proto.graph.node:
        halves = [name for name in node.input if types.get(name) == TensorProto.FLOAT16]
        is_plain = all(types.get(name) for name in [*node.input, *node.output] if name) and not any(
            bodies(node)
        )
        if node.op_type in _LEFT_ALONE or not halves or not is_plain:
            nodes.append(node)
            continue
        for name in halves:
            if name not in widened:
                widened[name] = f"{name}::tracediff_widened"
                nodes.append(helper.make_node("Cast", [name], [widened[name]], to=TensorProto.FLOAT))
        exact = {
            name: f"{name}::tracediff_exact" for name in node.output if types.get(name) == TensorProto.FLOAT16
        }
        nodes.append(rename_tensors(node, widened, exact))
        nodes += [helper.make_node("Cast", [exact[name]], [name], to=TensorProto.FLOAT16) for name in exact]
    return rebuild_model(model, nodes, model.topology.outputs)
