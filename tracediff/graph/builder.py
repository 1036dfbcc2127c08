"""Add nodes and weights to a model, and edit its own."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tracediff.base.arrays import Array
from tracediff.base.levels import QuantParams
from tracediff.graph.model import Model, describe_node, find_order
from tracediff.graph.ops import AXIS_OPSET, CONTRIB, FULL_OPSET
from tracediff.graph.rewrite import rebuild_model, rename_tensors
from tracediff.graph.topology import Node, Topology

_FLOAT32 = np.dtype(np.float32)


class GraphBuilder:
    """Collects changes, and leaves `model` as it is. A new node replaces whatever made its result before."""

    def __init__(self, model: Model) -> None:
        self.model, topology = model, model.topology
        self.weights: list[onnx.TensorProto] = []
        self._added: dict[tuple[str, ...], onnx.NodeProto] = {}
        self._edited: dict[Node, onnx.NodeProto] = {}
        self._taken = {*model.stored, *topology.producers, *topology.inputs}
        self._taken.update(node.name for node in topology.nodes)

    def name(self, stem: str) -> str:
        """Make a name that nothing has."""
        return make_unique(stem, self._taken)

    def store(self, stem: str, values: Array) -> str:
        self.weights.append(numpy_helper.from_array(np.asarray(values), self.name(stem)))
        return self.weights[-1].name

    def insert(self, node: onnx.NodeProto) -> str:
        self._added[tuple(node.output)] = node
        return node.output[0]

    def add(self, op: str, inputs: Iterable[str | Array], result: str, **attributes: Any) -> str:
        """Add a node, and store those of its inputs that are arrays."""
        names = [
            given if isinstance(given, str) else self.store(f"{result}_{op}_value", given) for given in inputs
        ]
        name = None if op == "Identity" else self.name(f"{result}_{op}")
        return self.insert(helper.make_node(op, names, [result], name, **attributes))

    def rename(self, result: str, name: str) -> None:
        """Have the new node that makes `result` make `name` instead."""
        node = self._added.pop((result,))
        node.output[0] = name
        self.insert(node)

    def convert(
        self, op: str, source: str, result: str, params: QuantParams, real: np.dtype = _FLOAT32
    ) -> str:
        """Add a QuantizeLinear or a DequantizeLinear, whose scale has the type of the `real` values."""
        shape = params.scale.shape if params.block_size else params.scale.squeeze().shape
        zero = params.zero_point.reshape(shape) if params.zero_point.size > 1 else params.zero_point.item()
        numbers = (
            self.store(f"{result}_scale", params.scale.reshape(shape).astype(real)),
            self.store(f"{result}_zero_point", np.full(shape, zero).astype(params.dtype)),
        )
        least = FULL_OPSET if params.dtype not in ("int8", "uint8", "int32") else AXIS_OPSET if shape else 10
        domain = "" if self.model.opset >= least or "float" in params.dtype else CONTRIB
        axis, size = params.axis if shape else None, params.block_size or None
        return self.add(op, [source, *numbers], result, domain=domain, axis=axis, block_size=size)

    def edit(self, node: Node) -> onnx.NodeProto:
        """Give one of the model's nodes, to be changed in place."""
        if node not in self._edited:
            self._edited[node] = copy.deepcopy(self.model.node_proto(node))
        return self._edited[node]

    def set_input(self, node: Node, index: int, name: str) -> None:
        inputs = self.edit(node).input
        inputs.extend([""] * (index + 1 - len(inputs)))
        inputs[index] = name

    def build(self, outputs: Iterable[str] = (), aliases: Mapping[str, str] | None = None) -> Model:
        """Make the model, with these further `outputs` and without the nodes that no output needs.

        Nodes read what `aliases` gives in place of each of its tensors.
        """
        model, outputs = self.model, [*self.model.topology.outputs, *outputs]
        replaced = {name: f"{name}::tracediff_replaced" for made in self._added for name in made if name}
        # Reading a proto is slow, so only the nodes that change are read again.
        protos, nodes, aliases = [], [], aliases or {}
        for node, proto in zip(model.topology.nodes, model.proto.graph.node, strict=True):
            if node in self._edited or replaced.keys() & node.outputs or aliases.keys() & node.inputs:
                proto = _apply_aliases(rename_tensors(self._edited.get(node, proto), {}, replaced), aliases)
                node = describe_node(proto)
            protos.append(proto)
            nodes.append(node)
        protos += [_apply_aliases(proto, aliases) for proto in self._added.values()]
        nodes += map(describe_node, protos[len(nodes) :])
        whole = Topology(tuple(nodes), (), ())
        needed = whole.upstream(outputs, ())[0]
        order = find_order([(node.inputs, node.outputs) for node in needed])
        return self.assemble([protos[whole.index(needed[place])] for place in order], outputs)

    def assemble(self, nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> Model:
        """Make a model of exactly these nodes, in this order, with the stored weights that they read."""
        built = rebuild_model(self.model, nodes, outputs, weights=self.weights)
        built.proto.ir_version = max(4, built.proto.ir_version)  # before it, every weight had to be an input
        if CONTRIB in {node.domain for node in nodes} - {item.domain for item in built.proto.opset_import}:
            built.proto.opset_import.add(domain=CONTRIB, version=1)
        return built


def _apply_aliases(node: onnx.NodeProto, aliases: Mapping[str, str]) -> onnx.NodeProto:
    while aliases.keys() & node.input:
        node.input[:] = [aliases.get(name, name) for name in node.input]
    return node


def make_unique(stem: str, taken: set[str]) -> str:
    name = next(name for n in count() if (name := f"{stem}_{n}" if n else stem) not in taken)
    taken.add(name)
    return name
