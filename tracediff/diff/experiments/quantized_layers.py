"""Which layers a candidate quantizes, and what its quantizer would do if told to leave some out."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from tracediff.diff.setup import ComparisonSetup
from tracediff.graph.model import Model
from tracediff.graph.ops import (
    ACTIVATIONS,
    DEQUANTIZERS,
    FIX_NEURON,
    LINEAR_OPS,
    PASS_CODES,
    QUANTIZED_OPS,
    float_op,
    is_integer_op,
)
from tracediff.graph.quantized import QuantizedGraph
from tracediff.graph.topology import Node
from tracediff.graph.value_groups import ValueGroups

_WEIGHTED = LINEAR_OPS | {"Gather", "LSTM", "GRU", "Attention"}
_EXCLUDABLE = QUANTIZED_OPS | _WEIGHTED | ACTIVATIONS


class QuantizedLayers:
    def __init__(self, setup: ComparisonSetup, candidate: Model) -> None:
        self._setup, self._topology, self.graph = setup, candidate.topology, QuantizedGraph(candidate)
        self._groups = ValueGroups(candidate.topology)
        self._nodes = {
            name: candidate.topology.upstream([pair.candidate_tensor], setup.candidate_cuts)[0]
            for name, pair in setup.pairs.items()
        }
        self._ops = {
            name: {node.op for node in setup.nodes(name) if setup.topology.operands(node)}
            for name in setup.pairs
        }
        self._rounded = {name for name in setup.pairs if self.list_codes(name) or self._is_fixed_point(name)}
        self.weighted = [name for name in setup.pairs if self._has_quantized_weights(name)]
        # These make a quantizer round what they read and write.
        self._rounding = {name for name in setup.pairs if self._rounds(name)}

    def list_codes(self, tensor: str) -> list[str]:
        """The candidate's integer tensors that hold this value."""
        members = self._groups.members.get(
            self._groups.of.get(self._setup.pairs[tensor].candidate_tensor, ""), []
        )
        return [name for name in members if name in self.graph.activation_params]

    def is_dynamic(self, tensor: str) -> bool:
        return any(node.op.startswith("DynamicQuantize") for node in self._nodes[tensor])

    def is_quantized(self, tensor: str) -> bool:
        return tensor in self._rounding or tensor in self.weighted

    def find_unrounded(self, in_float: Collection[str]) -> set[str]:
        """A tensor stays quantized for as long as a quantized layer writes or reads it."""
        setup, found = self._setup, set[str]()
        for name in filter(self._rounded.__contains__, setup.pairs):
            passes_codes = (
                bool(self._ops[name]) and self._ops[name] <= PASS_CODES and name not in self.weighted
            )
            is_fed_codes = any(s in self._rounded and s not in found for s in setup.sources[name])
            is_written = name not in in_float and (self.is_quantized(name) or (passes_codes and is_fed_codes))
            is_read = any(r in self._rounding and r not in in_float for r in setup.readers[name])
            is_near = name in in_float or passes_codes or any(r in in_float for r in setup.readers[name])
            if is_near and not is_written and not is_read:
                found.add(name)
        return found

    def add_readers(self, layers: Collection[str]) -> set[str]:
        """Add what must be in float too, for these layers' results to be rounded no more."""
        whole = set(layers)
        for name in (pending := list(layers)):
            is_half = self._is_float16(name)
            for reader in self._setup.readers[name] if name in self._rounded or is_half else ():
                is_passing = self._ops[reader] <= PASS_CODES and reader not in self.weighted
                if is_passing and reader not in pending:
                    pending.append(reader)
                if is_passing or is_half or reader in self._rounding:
                    whole.add(reader)
        return whole

    def list_nodes(self, layers: Collection[str]) -> list[Node]:
        """The float nodes of these layers that the quantizer would quantize, under the names that it looks for."""
        setup, nodes = self._setup, dict[Node, None]()
        for name in setup.in_graph_order(layers):
            own = [node for node in setup.nodes(name) if setup.topology.operands(node)]
            if self.is_dynamic(
                name
            ):  # quantize_dynamic turns each Gemm into a MatMul before it reads the list
                own = [replace(n, name=f"{n.name}_MatMul") if n.op == "Gemm" and n.name else n for n in own]
            if self._topology.is_quantized:
                own = [node for node in own if self.is_quantized(name) and node.op in _EXCLUDABLE]
            nodes |= dict.fromkeys(own)
        return list(nodes)

    def _is_float16(self, tensor: str) -> bool:
        casts = (
            self.graph.model.attributes(node).get("to") for node in self._nodes[tensor] if node.op == "Cast"
        )
        return self._setup.types.get(tensor, [None])[0] == np.float16 or TensorProto.FLOAT16 in casts

    def _is_fixed_point(self, tensor: str) -> bool:
        return self._topology.op(self._setup.pairs[tensor].candidate_tensor) == FIX_NEURON

    def _has_quantized_weights(self, tensor: str) -> bool:
        topology = self._topology
        return bool(self._ops[tensor] & _WEIGHTED) and any(
            (
                is_integer_op(node.op)
                and float_op(node.op) in _WEIGHTED
                and any(n and n not in topology.activations for n in node.inputs[1:2] + node.inputs[3:4])
            )
            or (node.op in DEQUANTIZERS and not topology.operands(node))
            or (
                node.op == "Gather"
                and node.outputs[0] in self.graph.activation_params
                and node.inputs[0] not in topology.activations
            )
            for node in self._nodes[tensor]
        )

    def _rounds(self, tensor: str) -> bool:
        setup = self._setup
        sources = [
            name for name in setup.sources[tensor] if name in setup.types and setup.types[name][1].kind == "f"
        ]
        reads_codes = all(name in self._rounded for name in sources)
        return (
            bool(self._ops[tensor] & QUANTIZED_OPS)
            and reads_codes
            and (tensor in self._rounded or (tensor in self.weighted and bool(sources)))
        )
