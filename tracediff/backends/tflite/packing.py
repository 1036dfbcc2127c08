"""Pack some of a .tflite file's operators as a flatbuffer of their own, and run it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tracediff.backends.session import Run
from tracediff.backends.tflite.flatbuffer import MAGIC, Flatbuffer
from tracediff.backends.tflite.interpreter import import_schema, run_flatbuffer
from tracediff.base.arrays import Array, Tensors
from tracediff.graph.model import Model
from tracediff.graph.topology import Node, Topology

ReadConstant = Callable[[str], Array | None]  # None leaves a constant as the file stores it

_DOMAIN = "tflite"


@dataclass(frozen=True, eq=False)
class TfliteModel(Model):
    """A float .tflite file as a Model, so that the rewrites which cut a model or add errors to it apply unchanged.

    Nothing is translated: each node only points to one of the file's operators.
    """

    file: Flatbuffer

    @cached_property
    def topology(self) -> Topology:
        return replace(super().topology, is_channels_last=True)

    def compile(self) -> Run:
        return compile_in_float(self.file, self.topology, self.constant)


def load_float_model(path: Path) -> TfliteModel | None:
    """Load a float file; None if it is quantized."""
    file = Flatbuffer(path)
    if file.is_quantized:
        return None
    topology, graph = file.topology, onnx.GraphProto()
    for node in topology.nodes:
        stated = {"axis": node.axis, "transB": 1 if node.op == "Gemm" else None}
        graph.node.append(
            helper.make_node(node.op, node.inputs, node.outputs, node.name, None, _DOMAIN, None, **stated)
        )
    for name in dict.fromkeys(name for node in topology.nodes for name in node.inputs if name):
        if (values := file.constant(name)) is not None:
            graph.initializer.append(numpy_helper.from_array(values, name))
    for spec in map(file.spec, topology.inputs):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype))
        graph.input.append(helper.make_tensor_value_info(spec.name, kind, spec.shape))
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in topology.outputs)
    opsets = [helper.make_opsetid("", onnx.defs.onnx_opset_version()), helper.make_opsetid(_DOMAIN, 1)]
    return TfliteModel(helper.make_model(graph, opset_imports=opsets), path, path.parent, file)


def pack_as_stored(file: Flatbuffer, part: Topology) -> bytes:
    def read_float(name: str) -> Array | None:
        return None if file.params(name) else file.constant(name)

    return _Packer(file, read_float, is_float=False).pack(part)


def compile_as_stored(file: Flatbuffer, part: Topology, provider: str) -> Run:
    return partial(_run_part, pack_as_stored(file, part), part, provider, file.path)


def compile_in_float(file: Flatbuffer, part: Topology, read_constant: ReadConstant) -> Run:
    """Compile a part with its quantized tensors as float32. It may also hold Adds with no name."""
    content = _Packer(file, read_constant, is_float=True).pack(part)
    return partial(_run_part, content, part, "BUILTIN", file.path)


def _run_part(content: bytes, part: Topology, provider: str, path: Path, feed: Tensors) -> Tensors:
    results = run_flatbuffer(content, [feed[name] for name in part.inputs], provider, path)
    return dict(zip(part.outputs, results, strict=True))


class _Packer:
    """Writes a part as the main graph of its file. The bodies of loops and branches stay as they are."""

    def __init__(self, file: Flatbuffer, read_constant: ReadConstant, is_float: bool) -> None:
        self._file, self._read_constant, self._is_float = file, read_constant, is_float
        self._schema = import_schema()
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

    def pack(self, topology: Topology) -> bytes:
        import flatbuffers

        file, graph = self._file, self._graph
        graph.inputs = [self._add_input(name) for name in topology.inputs]
        # These set the variables.
        starters = [op for op in file.graph.operators if file.builtin(op) == "CALL_ONCE"]
        graph.operators = [*starters, *map(self._make_operator, topology.nodes)]
        graph.outputs = list(map(self._find_tensor, topology.outputs))
        builder = flatbuffers.Builder()
        builder.Finish(self._packed.Pack(builder), MAGIC)
        return bytes(builder.Output())

    def _make_operator(self, node: Node) -> Any:
        file, inputs = self._file, list(map(self._find_tensor, node.inputs))
        if node.name:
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
        """Add an input. One that the file lacks is an error to add: float32, of the shape that it is fed."""
        return self._add_tensor(name, self._file.tensors.get(name) or self._schema.TensorT())

    def _find_tensor(self, name: str) -> int:
        """Find a tensor's index. One that nothing has written yet is a constant, or a recurrent layer's state."""
        if name not in self._indices:
            original, values = self._file.tensors[name], self._read_constant(name)
            if values is None:
                values = self._file.data(original.buffer)
            elif axes := self._file.kernel_axes.get(name):
                values = values.transpose(np.argsort(axes))
            self._add_tensor(name, original, values)
        return self._indices[name]

    def _add_tensor(self, name: str, like: Any, values: Array | None = None) -> int:
        tensor = copy.copy(like)
        tensor.name, tensor.buffer = None, 0
        if self._is_float and name in self._file.tensors and self._file.params(name):
            tensor.type, tensor.quantization = self._schema.TensorType.FLOAT32, None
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
