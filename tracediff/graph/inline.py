"""Put the nodes of local functions in place of their calls, so that their tensors can be traced."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import onnx

from tracediff.graph.ops import CONTRIB

Functions = Mapping[tuple[str, str, str], onnx.FunctionProto]


def walk_nodes(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These nodes, and those in their bodies."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from walk_nodes(attribute.g.node)


def rename_everywhere(graph: onnx.GraphProto, rename: Callable[[str], str]) -> None:
    """Rename the tensors of a graph and its bodies, in place."""
    for value in [*graph.input, *graph.output, *graph.value_info]:
        value.name = rename(value.name)
    for tensor in graph.initializer:
        tensor.name = rename(tensor.name)
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [rename(name) if name else "" for name in names]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                rename_everywhere(attribute.g, rename)


def inline_functions(model: onnx.ModelProto) -> None:
    """Expand each call in place. Its tensors are named after it, so that they keep their names in a quantized copy.

    onnx's own inliner numbers them instead.
    """
    # A runtime has its own kernels for these domains.
    local = {(f.domain, f.name, f.overload): f for f in model.functions if f.domain not in ("", CONTRIB)}
    if not local:
        return
    _expand_calls(model.graph, local)
    versions = {item.domain: item for function in local.values() for item in function.opset_import}
    known = {item.domain for item in model.opset_import}
    model.opset_import.extend(item for domain, item in versions.items() if domain not in known)
    others = [f for f in model.functions if (f.domain, f.name, f.overload) not in local]
    model.ClearField("functions")
    model.functions.extend(others)


def _expand_calls(graph: onnx.GraphProto, functions: Functions) -> None:
    nodes, uses = list[onnx.NodeProto](), Counter(node.name for node in graph.node)
    for node in graph.node:
        if (key := (node.domain, node.op_type, node.overload)) in functions:
            prefix = node.name if node.name and uses[node.name] == 1 else next(filter(None, node.output), "")
            body = _bind(functions[key], node, f"{prefix}/")
            _expand_calls(body, {other: function for other, function in functions.items() if other != key})
            nodes += body.node
            continue
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _expand_calls(attribute.g, functions)
        nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)


def _bind(function: onnx.FunctionProto, call: onnx.NodeProto, prefix: str) -> onnx.GraphProto:
    """Copy the function's nodes, with the call's tensors and attributes."""
    body = onnx.GraphProto(node=function.node)
    bound = dict.fromkeys(function.input, "") | dict(zip(function.input, call.input, strict=False))
    bound |= {formal: actual for formal, actual in zip(function.output, call.output, strict=False) if actual}
    rename_everywhere(body, lambda name: bound.get(name, prefix + name))
    given = {attribute.name: attribute for attribute in [*function.attribute_proto, *call.attribute]}
    for node in list(walk_nodes(body.node)):
        node.name = prefix + node.name if node.name else ""
        for attribute in [attribute for attribute in node.attribute if attribute.ref_attr_name]:
            node.attribute.remove(attribute)
            if attribute.ref_attr_name in given:
                node.attribute.append(copy.copy(given[attribute.ref_attr_name]))
                node.attribute[-1].name = attribute.name
    return body
