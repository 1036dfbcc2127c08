"""Which layers a candidate quantizes, and what its quantizer would do if told to leave some out."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from tracediff.diff.setup import ComparisonSetup
from tracediff.graph.model import Model
from tracediff.graph.ops import (
    ACTIVATIONS,
    DEQUANTIZERS,
    FAKE_QUANTIZERS,
    LINEAR_OPS,
    PASS_CODES,
    QUANTIZE,
    QUANTIZED_OPS,
    TABLE_OPS,
    WEIGHT_ONLY_OPS,
    float_op,
    is_integer_op,
)
from tracediff.graph.quantized import WEIGHTS, QuantizedGraph, find_weight_positions
from tracediff.graph.topology import Node
from tracediff.graph.value_groups import ValueGroups
from tracediff.numerics.levels import QuantParams

_WEIGHTED = LINEAR_OPS | TABLE_OPS | {"LSTM", "GRU", "Attention", "MoE"}
_EXCLUDABLE = QUANTIZED_OPS | _WEIGHTED | ACTIVATIONS


class QuantizedLayers:
    """Layers and tensors go by the reference's names."""

    def __init__(self, setup: ComparisonSetup, candidate: Model) -> None:
        self._setup, self._topology = setup, candidate.topology
        self._graph, self._groups = QuantizedGraph(candidate), ValueGroups(candidate.topology)
        # The candidate's nodes in each layer.
        self.nodes = {
            name: candidate.topology.upstream([pair.candidate_tensor], setup.candidate_cuts)[0]
            for name, pair in setup.pairs.items()
        }
        self._ops = {name: {node.op for node in setup.computing_nodes(name)} for name in setup.pairs}
        self._rounded = {name for name in setup.pairs if self.list_codes(name) or self._is_fixed_point(name)}
        self.weighted = [name for name in setup.pairs if self._has_quantized_weights(name)]
        # These make a quantizer round what they read and write.
        self._rounding = {name for name in setup.pairs if self._rounds(name)}

    def list_codes(self, tensor: str) -> list[str]:
        """List the candidate's integer tensors that hold this value."""
        members = self._groups.list_members(self._setup.pairs[tensor].candidate_tensor)
        return [name for name in members if name in self._graph.activation_params]

    def find_adjustable(self, tensors: Iterable[str]) -> dict[str, QuantParams]:
        """Find the scales of those tensors that pass through a QuantizeLinear, and have one finite range."""
        found = {}
        for name in tensors:
            codes = self.list_codes(name)
            if codes and all(self._topology.op(held) == QUANTIZE for held in codes):
                found[name] = self._graph.activation_params[codes[-1]]
        return {name: params for name, params in found.items() if np.isfinite(params.limits or np.nan).all()}

    def is_dynamic(self, tensor: str) -> bool:
        return any(node.op.startswith("DynamicQuantize") for node in self.nodes[tensor])

    def is_quantized(self, tensor: str) -> bool:
        return tensor in self._rounding or tensor in self.weighted

    def find_unrounded(self, in_float: Collection[str]) -> set[str]:
        """A tensor stays quantized for as long as a quantized layer writes or reads it."""
        setup, found = self._setup, set[str]()
        for name in filter(self._rounded.__contains__, setup.pairs):
            passes_codes, readers = self._passes_codes(name), setup.readers[name]
            is_fed_codes = any(
                source in self._rounded and source not in found for source in setup.sources[name]
            )
            is_written = name not in in_float and (self.is_quantized(name) or (passes_codes and is_fed_codes))
            is_read = any(reader in self._rounding and reader not in in_float for reader in readers)
            is_near = passes_codes or any(layer in in_float for layer in [name, *readers])
            if is_near and not is_written and not is_read:
                found.add(name)
        return found

    def add_copies(self, tensors: Collection[str]) -> list[str]:
        """Add the tensors that only hand on these ones' codes, and so share their scale."""
        found = list(tensors)
        for name in found:
            readers = self._setup.readers[name] if name in self._rounded or self._is_float16(name) else []
            found += [reader for reader in readers if self._passes_codes(reader) and reader not in found]
        return found

    def add_readers(self, layers: Collection[str]) -> set[str]:
        """Add what must be in float too, for these layers' results to be rounded no more."""
        whole = set(copies := self.add_copies(layers))
        for name in copies:
            if self._is_float16(name):
                whole.update(self._setup.readers[name])
            elif name in self._rounded:
                whole.update(self._rounding.intersection(self._setup.readers[name]))
        return whole

    def list_nodes(self, layers: Collection[str]) -> list[Node]:
        """List the float nodes of these layers that the quantizer would quantize, under the names that it looks for."""
        nodes: dict[Node, None] = {}
        for name in filter(self.is_quantized, self._setup.in_graph_order(layers)):
            for node in self._setup.computing_nodes(name):
                # quantize_dynamic turns each Gemm into a MatMul before it reads the list.
                is_renamed = node.op == "Gemm" and node.name and self.is_dynamic(name)
                if node.op in _EXCLUDABLE if name in self._rounding else self._has_weights(node):
                    nodes[replace(node, name=f"{node.name}_MatMul") if is_renamed else node] = None
        return list(nodes)

    def _has_weights(self, node: Node) -> bool:
        """In a fused layer, there are also Gathers that read shapes, and MatMuls of two activations."""
        topology = self._setup.topology
        if node.op == "Gather":
            return node.inputs[0] not in topology.operands(node)
        return topology.has_weights(node) if node.op in LINEAR_OPS else node.op in _WEIGHTED

    def _passes_codes(self, tensor: str) -> bool:
        return bool(self._ops[tensor]) and self._ops[tensor] <= PASS_CODES and tensor not in self.weighted

    def _is_float16(self, tensor: str) -> bool:
        casts = [self._graph.model.attributes(node) for node in self.nodes[tensor] if node.op == "Cast"]
        stored_type = self._setup.types.get(tensor, [None])[0]
        return stored_type == np.float16 or any(cast["to"] == TensorProto.FLOAT16 for cast in casts)

    def _is_fixed_point(self, tensor: str) -> bool:
        return self._topology.op(self._setup.pairs[tensor].candidate_tensor) in FAKE_QUANTIZERS

    def _has_quantized_weights(self, tensor: str) -> bool:
        return bool(self._ops[tensor] & _WEIGHTED) and any(map(self._reads_stored_codes, self.nodes[tensor]))

    def _reads_stored_codes(self, node: Node) -> bool:
        operands = self._topology.operands(node)
        if node.op == "Gather":
            return node.inputs[0] not in operands and node.outputs[0] in self._graph.activation_params
        if node.op in WEIGHT_ONLY_OPS:
            return True
        if is_integer_op(node.op) and float_op(node.op) in _WEIGHTED:
            return node.inputs[(find_weight_positions(node) or (WEIGHTS,))[0]] not in operands
        return node.op in DEQUANTIZERS and not operands

    def _rounds(self, tensor: str) -> bool:
        types = self._setup.types
        sources = {
            name for name in self._setup.sources[tensor] if name in types and types[name][1].kind == "f"
        }
        is_in_integers = tensor in self._rounded or (tensor in self.weighted and bool(sources))
        return bool(self._ops[tensor] & QUANTIZED_OPS) and sources <= self._rounded and is_in_integers
