"""A float .tflite file as a Model, so that the rewrites which cut a model or add errors to it apply unchanged.

Nothing is translated. Each node only points to one of the file's operators, and a rewritten graph is packed as a
flatbuffer again, and runs in LiteRT.
"""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tracediff.graph.model import Model
from tracediff.graph.topology import Node, Topology
from tracediff.runners.session import Run
from tracediff.runners.tflite.flatbuffer import Flatbuffer
from tracediff.runners.tflite.interpreter import import_schema, run_flatbuffer
from tracediff.support.arrays import Array, Tensors

_DOMAIN = "tflite"


@dataclass(frozen=True, eq=False)
class TfliteModel(Model):
    file: Flatbuffer

    @cached_property
    def topology(self) -> Topology:
        return replace(super().topology, is_channels_last=True)

    def compile(self) -> Run:
        content, topology = _Packer(self).pack(), self.topology

        def run(feed: Tensors) -> Tensors:
            results = run_flatbuffer(content, [feed[name] for name in topology.inputs], "BUILTIN", self.path)
            return dict(zip(topology.outputs, results, strict=True))

        return run


def load_float_model(path: Path) -> TfliteModel | None:
    """None if the file is quantized."""
    file = Flatbuffer(path)
    if any(map(file.params, file.names)):
        return None
    topology, graph = file.topology, onnx.GraphProto()
    for node in topology.nodes:
        stated = {"axis": node.axis, "transB": 1 if node.op == "Gemm" else None}
        graph.node.append(
            helper.make_node(node.op, node.inputs, node.outputs, node.name, None, _DOMAIN, None, **stated)
        )
    for name in dict.fromkeys(name for node in topology.nodes for name in node.inputs if name):
        if stored := file.stored(name):
            graph.initializer.append(numpy_helper.from_array(stored.values, name))
    for spec in map(file.spec, topology.inputs):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype))
        graph.input.append(helper.make_tensor_value_info(spec.name, kind, spec.shape))
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in topology.outputs)
    opsets = [helper.make_opsetid("", onnx.defs.onnx_opset_version()), helper.make_opsetid(_DOMAIN, 1)]
    return TfliteModel(helper.make_model(graph, opset_imports=opsets), path, path.parent, file)


class _Packer:
    """Writes a rewritten model as the main graph of its file. The bodies of loops and branches stay as they are."""

    def __init__(self, model: TfliteModel) -> None:
        self._model, self._file, self._schema = model, model.file, import_schema()
        self._packed = packed = copy.copy(self._file.model)
        self._graph = self._schema.SubGraphT()
        packed.subgraphs = [self._graph, *packed.subgraphs[1:]]
        packed.signatureDefs = packed.metadata = packed.metadataBuffer = None
        packed.operatorCodes = [*packed.operatorCodes, self._schema.OperatorCodeT()]  # by default, ADD
        kept = {tensor.buffer for body in packed.subgraphs[1:] for tensor in body.tensors or ()}
        packed.buffers = [
            self._make_buffer(self._file.data(index) if index in kept else np.zeros(0))
            for index in range(max(kept, default=0) + 1)
        ]
        self._graph.tensors, self._indices = [], {"": -1}

    def pack(self) -> bytes:
        import flatbuffers

        file, graph, topology = self._file, self._graph, self._model.topology
        graph.inputs = [self._add_input(name) for name in topology.inputs]
        starters = [
            op for op in file.graph.operators if file.builtin(op) == "CALL_ONCE"
        ]  # they set variables
        graph.operators = [*starters, *map(self._make_operator, topology.nodes)]
        graph.outputs = list(map(self._find_tensor, topology.outputs))
        builder = flatbuffers.Builder()
        builder.Finish(self._packed.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def _make_operator(self, node: Node) -> Any:
        file, inputs = self._file, list(map(self._find_tensor, node.inputs))
        if self._model.node_proto(node).domain == _DOMAIN:
            operator = copy.copy(file.operators[node.name])
            results = [file.graph.tensors[index] for index in operator.outputs]
            operator.inputs, operator.intermediates = file.swap_data(operator, inputs), None
        else:
            assert node.op == "Add", "the only operator that a rewrite adds"
            operator, results = self._schema.OperatorT(), [self._graph.tensors[inputs[0]]]
            operator.inputs, operator.opcodeIndex = inputs, len(self._packed.operatorCodes) - 1
        operator.outputs = list(map(self._add_tensor, node.outputs, results))
        return operator

    def _add_input(self, name: str) -> int:
        """One that the file lacks is an error to add: float32, of the shape that it is fed."""
        return self._add_tensor(name, self._file.tensors.get(name) or self._schema.TensorT())

    def _find_tensor(self, name: str) -> int:
        """A tensor that nothing has written yet is a constant, or a recurrent layer's state."""
        if name not in self._indices:
            original, values = self._file.tensors[name], self._model.constant(name)
            if values is None:
                values = self._file.data(original.buffer)
            elif axes := self._file.kernel_axes.get(name):
                values = values.transpose(np.argsort(axes))
            self._add_tensor(name, original, values)
        return self._indices[name]

    def _add_tensor(self, name: str, like: Any, values: Array | None = None) -> int:
        tensor = copy.copy(like)
        tensor.name, tensor.buffer = None, 0
        if values is not None and values.size:
            tensor.buffer = len(self._packed.buffers)
            self._packed.buffers.append(self._make_buffer(values))
        self._indices[name] = len(self._graph.tensors)
        self._graph.tensors.append(tensor)
        return self._indices[name]

    def _make_buffer(self, values: Array) -> Any:
        buffer = self._schema.BufferT()
        buffer.data = values.ravel().view(np.uint8) if values.size else None
        return buffer
