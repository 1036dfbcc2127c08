"""Find the tensors of a quantized model that survive onnxruntime's fusion.

Exposing a tensor stops the fusion around it, so an integer kernel would run in float and hide its faults.
Letting the runtime fuse first, and exposing tensors of the fused graph, keeps the deployed kernels.
"""

import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from onnx import TensorProto

from tracediff.backends.options import RunOptions
from tracediff.backends.session import needs_rounding, optimize_model
from tracediff.base.arrays import Array
from tracediff.base.errors import TracediffError
from tracediff.base.levels import QuantParams
from tracediff.graph.emulation import round_results
from tracediff.graph.model import Model, sort_nodes, walk_nodes
from tracediff.graph.ops import ACTIVATIONS, AXIS_OPSET, CONTRIB, DEQUANTIZE, QUANTIZE
from tracediff.graph.quantized import QuantizedGraph
from tracediff.graph.rewrite import expose_tensors, list_unfused_tensors, rebuild_model
from tracediff.graph.shapes import find_element_types
from tracediff.graph.topology import Node, Topology

_LARGEST_SAVED_WEIGHTS = 1 << 30  # bytes; the fused graph is written to disk, with any weights it changed
_UNSIGNED_SHIFT = 128


@dataclass(frozen=True)
class TracedModel:
    """A model to expose, and where each of the user's tensors is found in it."""

    model: Model
    names: dict[str, str]  # the user's name: the name in `model`
    quantizations: dict[str, QuantParams]  # by the user's name
    made_unsigned: frozenset[str] = frozenset()

    def restored(self, name: str, value: Array) -> Array:
        """Convert back to int8 an activation that the runtime turned into uint8 on x86, by adding 128."""
        return (value ^ np.uint8(_UNSIGNED_SHIFT)).view(np.int8) if name in self.made_unsigned else value


def trace_after_fusion(model: Model, options: RunOptions) -> TracedModel:
    is_small = sum(file.stat().st_size for file in model.weight_files) < _LARGEST_SAVED_WEIGHTS
    if is_small and options.opt_level != "none":  # a device fuses at that level too, but unseen
        with suppress(TracediffError):  # a provider that compiles its nodes cannot save them
            return _map_fused_graph(model, options)
    return trace_as_given(model, list_unfused_tensors(model.topology))


def trace_as_given(model: Model, names: Iterable[str]) -> TracedModel:
    return TracedModel(model, {name: name for name in names}, QuantizedGraph(model).activation_params)


def _map_fused_graph(model: Model, options: RunOptions) -> TracedModel:
    declared = QuantizedGraph(model).activation_params
    signed = {name for name, params in declared.items() if params.dtype == "int8"}
    # Level "all" only adds changes of layout, which lose names. It is applied after the exposure.
    level = "basic" if options.opt_level == "basic" else "extended"
    copied = _keep_float16(model) if needs_rounding(model, options) else expose_tensors(model, [])
    before = _number_nodes(copied)
    after = _fuse(before, replace(options, opt_level=level))
    if level == "extended" and signed:
        # The basic pass may push a Transpose through a node, so names are traced back to its result.
        # That result is not what gets fused: a second basic pass would leave fewer integer kernels.
        before = _fuse(before, replace(options, opt_level="basic"))
    actual = QuantizedGraph(after).activation_params

    # An exposed shape may have been folded into a constant, which goes with the exposure.
    fused = rebuild_model(after, after.proto.graph.node, model.topology.outputs)
    names = {name: name for name in [*model.topology.inputs, *fused.topology.activations]}
    nodes = {node.name: node for node in before.topology.nodes}
    for name, quantization in actual.items():
        producer = after.topology.producers.get(name)
        if name not in before.topology.activations and producer and producer.name in nodes:
            index = producer.outputs.index(name)
            source = _find_fused_quantizer(before.topology, nodes[producer.name], index)
            if source in declared and np.array_equal(declared[source].scale, quantization.scale):
                names.setdefault(source, name)
    names = {name: names[name] for name in model.topology.activations if name in names}

    coded = {name: actual[names[name]] for name in names if names[name] in actual}
    unsigned = {name for name in coded if name in signed and coded[name].dtype == "uint8"}
    for name in unsigned:
        coded[name] = replace(coded[name], zero_point=coded[name].zero_point - _UNSIGNED_SHIFT, dtype="int8")
    return TracedModel(fused, names, coded, frozenset(unsigned))


def _keep_float16(model: Model) -> Model:
    """Round and expose the float16 tensors, which the CPU would turn into float32 ones of other names."""
    types, kept = find_element_types(model), (TensorProto.FLOAT16, TensorProto.INT64)  # in no integer kernel
    names = [name for name in list_unfused_tensors(model.topology) if types.get(name) in kept]
    return expose_tensors(round_results(model), names)


def _fuse(model: Model, options: RunOptions) -> Model:
    with tempfile.TemporaryDirectory() as scratch:
        result = optimize_model(model, options, Path(scratch))
    sort_nodes(result.proto.graph)
    if result.opset < AXIS_OPSET:
        # The runtime may give Q/DQ an axis even so, and would then refuse its own file. Its own Q/DQ take one.
        for node in walk_nodes(result.proto.graph.node):
            if node.op_type in (QUANTIZE, DEQUANTIZE) and node.attribute and not node.domain:
                node.domain = CONTRIB
    return result


def _number_nodes(model: Model) -> Model:
    """Name the nodes of a private copy. A fused node keeps a name, and new tensors are named after nodes."""
    for number, node in enumerate(model.proto.graph.node):
        node.name = f"tracediff_node_{number}_{node.op_type}"
    return replace(model)


def _find_fused_quantizer(topology: Topology, node: Node, output: int) -> str | None:
    """The output of the QuantizeLinear that was fused into `node`, past any folded activation."""
    tensor = node.outputs[min(output, len(node.outputs) - 1)]
    while topology.op(tensor) != QUANTIZE:
        readers = topology.consumers(tensor)
        if len(readers) != 1 or readers[0].op not in {QUANTIZE, *ACTIVATIONS}:
            return None
        tensor = readers[0].outputs[0]
    return tensor
