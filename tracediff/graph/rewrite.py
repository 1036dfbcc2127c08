"""Rewrite a graph: expose tensors, cut it at tensors, inject errors, extract a part, take an If's branch."""

import copy
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import onnx
import onnx.version_converter
from onnx import helper

from tracediff.base.arrays import Tensors
from tracediff.graph.model import Model, bodies, list_reads, rename_everywhere, sort_nodes, walk_nodes
from tracediff.graph.ops import ACTIVATIONS, DEQUANTIZE, DEQUANTIZERS, MOVES, QUANTIZE, QUANTIZERS
from tracediff.graph.topology import Branch, Node, Route, Topology

Types = Mapping[str, np.dtype]

_LARGEST_TRACED_CONSTANT = 4096  # elements

# Exporters wrap these in an If where they do not know a size. No error can start there.
_ONLY_ARRANGE = MOVES | {"If", "Constant", "Shape", "Size", "Gather", "Slice", "Concat", "Equal", "Cast"}


def rebuild_model(
    model: Model,
    nodes: Iterable[onnx.NodeProto],
    outputs: Iterable[str],
    inputs: Types | None = None,
    weights: Iterable[onnx.TensorProto] = (),
) -> Model:
    """Make a model of `nodes` with only the weights and inputs that they read.

    `inputs` and `weights` add to the model's own, or replace those of the same name. Inferred shapes are
    dropped, because they can be stale.
    """
    source = model.proto
    proto = onnx.ModelProto(
        ir_version=source.ir_version, opset_import=source.opset_import, functions=source.functions
    )
    graph = proto.graph
    graph.name = source.graph.name or "graph"
    graph.node.extend(nodes)
    declared = {value.name: value for value in source.graph.output}
    graph.output.extend(declared.get(name, onnx.ValueInfoProto(name=name)) for name in dict.fromkeys(outputs))
    read = {name for node in graph.node for name in list_reads(node)}
    made = {name for node in graph.node for name in node.output}
    needed = (read | {value.name for value in graph.output}) - made
    available = {value.name: value for value in source.graph.input}
    for name, dtype in (inputs or {}).items():
        available[name] = helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
    graph.input.extend(value for name, value in available.items() if name in needed)
    for name, tensor in {tensor.name: tensor for tensor in [*source.graph.initializer, *weights]}.items():
        if name in needed and name not in (inputs or {}):
            graph.initializer.add().CopyFrom(tensor)
    graph.sparse_initializer.extend(t for t in source.graph.sparse_initializer if t.values.name in needed)
    return replace(model, proto=proto)


def expose_tensors(model: Model, tensors: Iterable[str]) -> Model:
    """Add `tensors` to the model's outputs."""
    return rebuild_model(model, model.proto.graph.node, [*model.topology.outputs, *tensors])


def prevent_fusion(model: Model, tensors: Collection[str]) -> Model:
    """Keep anything from fusing across `tensors`, as exposing them would, but without keeping their values."""
    if not tensors:
        return model
    # onnxruntime starts from the last node that nothing reads. In this order, each tensor is soon let go.
    latest_first = sorted(tensors, key=lambda name: -model.topology.activations.get(name, 0))
    readers = [helper.make_node("Size", [name], [size_name(name)]) for name in latest_first]
    outputs = [*model.topology.outputs, *(node.output[0] for node in readers)]
    return rebuild_model(model, [*model.proto.graph.node, *readers], outputs)


def extract_part(model: Model, outputs: Collection[str], inputs: Types) -> Model:
    """Keep only the nodes that compute `outputs` from `inputs`."""
    nodes, _ = model.topology.upstream(outputs, inputs)
    return rebuild_model(model, map(model.node_proto, nodes), outputs, inputs)


def declare_inputs(part: Model, fed: Tensors) -> Model:
    """Give some inputs of a part the types and ranks of their values, in place. Some kernels are chosen by rank."""
    for value in (value for value in part.proto.graph.input if isinstance(fed.get(value.name), np.ndarray)):
        kind = helper.np_dtype_to_tensor_dtype(fed[value.name].dtype)
        value.CopyFrom(helper.make_tensor_value_info(value.name, kind, [None] * fed[value.name].ndim))
    return part


def _computed_name(tensor: str) -> str:
    """In a cut or injected model, the name of what the tensor's own node computes."""
    return f"{tensor}::tracediff_computed"


def size_name(tensor: str) -> str:
    return f"{tensor}::tracediff_size"


def error_name(tensor: str) -> str:
    return f"{tensor}::tracediff_error"


def cut_at(model: Model, cuts: Types, outputs: Collection[str]) -> Model:
    """Feed every reader of a tensor in `cuts` from outside.

    What the nodes compute for `outputs`, which must be among the cuts, comes out under `_computed_name`.
    """
    nodes, _ = model.topology.upstream(outputs, cuts)
    renamed = [_with_outputs_renamed(model.node_proto(node), cuts) for node in nodes]
    return rebuild_model(model, renamed, map(_computed_name, outputs), cuts)


def add_error_inputs(model: Model, points: Types, outputs: Collection[str]) -> Model:
    """Add the new input `error_name(tensor)` to each tensor in `points`."""
    nodes = []
    for node in model.topology.upstream(outputs, ())[0]:
        nodes.append(_with_outputs_renamed(model.node_proto(node), points))
        for name in node.outputs:
            if name in points:
                nodes.append(helper.make_node("Add", [_computed_name(name), error_name(name)], [name]))
    return rebuild_model(model, nodes, outputs, {error_name(name): dtype for name, dtype in points.items()})


def remove_inner_quantizers(model: Model) -> Model:
    """Take out the Q/DQ pairs between the model's operators. Those at its inputs and outputs stay."""
    topology, nodes = model.topology, []
    for node, proto in zip(topology.nodes, model.proto.graph.node, strict=True):
        writer = topology.producers.get(node.inputs[0]) if node.op == DEQUANTIZE else None
        if writer and writer.op == QUANTIZE and writer.inputs[0] in topology.activations:
            proto = helper.make_node("Identity", writer.inputs[:1], node.outputs)
        nodes.append(proto)
    return rebuild_model(model, nodes, topology.outputs)


def find_branching(model: Model) -> Node | None:
    """Find the first If whose branches compute something."""
    for node in (node for node in model.topology.nodes if node.op == "If"):
        if any(inner.op_type not in _ONLY_ARRANGE for inner in walk_nodes([model.node_proto(node)])):
            return node
    return None


def follow_route(model: Model, route: Route) -> Model:
    for step, taken in enumerate(route):
        if node := find_branching(model):
            model = take_branch(model, node, taken, is_first=not step)
    return model


def take_branch(model: Model, node: Node, taken: Branch, is_first: bool) -> Model:
    """Put the branch in place of its If, which gives a model that can be traced and cut.

    A name that it shares with another gets a prefix: then/ or else/, after any but the first If's name.
    """
    side, proto = taken.name, copy.deepcopy(model.proto)
    graph, place = proto.graph, model.topology.index(node)
    attribute = next(item for item in graph.node[place].attribute if item.name == f"{side}_branch")
    branch, prefix = copy.deepcopy(attribute.g), f"{side}/" if is_first else f"{node.outputs[0]}/{side}/"
    attribute.ClearField("g")
    shared = set(_list_defined(branch)).intersection(_list_defined(graph))
    rename_everywhere(branch, lambda name: prefix + name if name in shared else name)
    used = {other.name for other in graph.node} - {""}
    for inner in (inner for inner in branch.node if inner.name in used):
        inner.name = prefix + inner.name
    results = [
        helper.make_node("Identity", [value.name], [name])
        for value, name in zip(branch.output, graph.node[place].output, strict=False)
    ]
    nodes = [*graph.node[:place], *branch.node, *results, *graph.node[place + 1 :]]
    graph.ClearField("node")
    graph.node.extend(nodes)
    graph.initializer.extend(branch.initializer)
    sort_nodes(graph)
    return replace(model, proto=proto)


def _list_defined(graph: onnx.GraphProto) -> Iterator[str]:
    """The names of the tensors in a graph and its bodies."""
    yield from (value.name for value in graph.input)
    yield from (tensor.name for tensor in graph.initializer)
    for node in graph.node:
        yield from filter(None, node.output)
        for body in bodies(node):
            yield from _list_defined(body)


def convert_opset(model: Model, opset: int) -> Model:
    if model.opset == opset:
        return model
    try:
        return replace(model, proto=onnx.version_converter.convert_version(model.proto, opset))
    except (
        RuntimeError,
        ValueError,
        onnx.shape_inference.InferenceError,
        onnx.version_converter.ConvertError,
    ):
        return model  # few operators differ between opsets, and the runtime refuses those that do not fit


def list_traceable(model: Model) -> list[str]:
    """The inputs and every computed tensor, except weights that are only being converted."""
    topology, stored = model.topology, model.stored
    weights = {name for name in stored if math.prod(stored[name].dims) > _LARGEST_TRACED_CONSTANT}
    names = list(topology.inputs)
    for node in topology.nodes:
        if node.op == "Constant":
            continue
        if not topology.operands(node) and weights.intersection(node.inputs):
            weights.update(node.outputs)
        names += [name for name in node.outputs if name and name not in weights]
    return list(dict.fromkeys([*names, *topology.outputs]))


def list_unfused_tensors(topology: Topology) -> list[str]:
    """The activations that no integer kernel would fuse away: all but the floats on either side of Q/DQ."""

    def is_fused(name: str) -> bool:
        readers = topology.consumers(name)
        is_only_quantized = bool(readers) and all(node.op in QUANTIZERS for node in readers)
        is_folded = len(readers) == 1 and readers[0].op in ACTIVATIONS
        is_folded = is_folded and all(n.op in QUANTIZERS for n in topology.consumers(readers[0].outputs[0]))
        return topology.op(name) in DEQUANTIZERS - QUANTIZERS or is_only_quantized or is_folded

    ends = {*topology.inputs, *topology.outputs}
    return [name for name in topology.activations if name in ends or not is_fused(name)]


def rename_tensors(
    node: onnx.NodeProto, inputs: Mapping[str, str], outputs: Mapping[str, str]
) -> onnx.NodeProto:
    """Copy a node, with new names for some tensors that it or its bodies read, and for some that it writes."""
    renamed = copy.deepcopy(node)
    renamed.output[:] = [outputs.get(name, name) for name in node.output]
    pending = [renamed]
    for held in pending:
        held.input[:] = [inputs.get(name, name) for name in held.input]
        pending += [inner for body in bodies(held) for inner in body.node]
    return renamed


def _with_outputs_renamed(node: onnx.NodeProto, tensors: Collection[str]) -> onnx.NodeProto:
    return rename_tensors(node, {}, {name: _computed_name(name) for name in node.output if name in tensors})
