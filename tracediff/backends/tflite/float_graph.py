"""A float .tflite file as a Model, so that the rewrites which cut a model or add errors to it apply unchanged.

Nothing is translated. Each node only points to one of the file's operators, and a rewritten graph is packed as a
flatbuffer again, and runs in LiteRT.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tracediff.backends.session import Run
from tracediff.backends.tflite.flatbuffer import Flatbuffer
from tracediff.backends.tflite.packing import compile_in_float
from tracediff.graph.model import Model
from tracediff.graph.topology import Topology

_DOMAIN = "tflite"


@dataclass(frozen=True, eq=False)
class TfliteModel(Model):
    file: Flatbuffer

    @cached_property
    def topology(self) -> Topology:
        return replace(super().topology, is_channels_last=True)

    def compile(self) -> Run:
        return compile_in_float(self.file, self.topology, self.constant)


def load_float_model(path: Path) -> TfliteModel | None:
    """None if the file is quantized."""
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
