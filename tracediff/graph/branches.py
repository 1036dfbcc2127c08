"""Put the branch that a sample takes in place of each If, which gives a model that can be traced and cut."""

import copy
from collections.abc import Iterator
from dataclasses import replace

import onnx
from onnx import helper

from tracediff.graph.inline import rename_everywhere, walk_nodes
from tracediff.graph.model import Model, bodies, sort_nodes
from tracediff.graph.ops import MOVES
from tracediff.graph.topology import Branch, Node, Route

# Exporters wrap these in an If where they do not know a size. No error can start there.
_ONLY_ARRANGE = MOVES | {"If", "Constant", "Shape", "Size", "Gather", "Slice", "Concat", "Equal", "Cast"}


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
    """A name that the branch shares with another gets a prefix: then/ or else/, after any but the first If's name."""
    side, proto = taken.name, copy.deepcopy(model.proto)
    graph, place = proto.graph, model.topology.index(node)
    attribute = next(item for item in graph.node[place].attribute if item.name == f"{side}_branch")
    branch, prefix = copy.deepcopy(attribute.g), f"{side}/" if is_first else f"{node.outputs[0]}/{side}/"
    attribute.ClearField("g")
    shared = set(list_defined(branch)).intersection(list_defined(graph))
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


def list_defined(graph: onnx.GraphProto) -> Iterator[str]:
    """The names of the tensors in a graph and its bodies."""
    yield from (value.name for value in graph.input)
    yield from (tensor.name for tensor in graph.initializer)
    for node in graph.node:
        yield from filter(None, node.output)
        for body in bodies(node):
            yield from list_defined(body)
