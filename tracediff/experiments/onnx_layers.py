"""The quantization of an ONNX candidate, and what its quantizer would do if told to leave some layers out."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np
from onnx import TensorProto

from tracediff.backends.options import plain_options
from tracediff.backends.ort import OrtTrace
from tracediff.base.arrays import Array
from tracediff.base.errors import collect_warnings
from tracediff.data.inputs.samples import Inputs
from tracediff.experiments.counterparts import activation_bounds, find_counterpart, find_equalization
from tracediff.experiments.layers import Layers
from tracediff.experiments.parts import UNBOUNDED, Operator, Quantizer, SharedScale
from tracediff.experiments.plan import Edit, Gain, InputGain, Range, Weights
from tracediff.graph.emulation import uses_float16
from tracediff.graph.model import Model
from tracediff.graph.ops import (
    ACTIVATIONS,
    AXIS_OPSET,
    CONVERSIONS,
    DEQUANTIZERS,
    FAKE_QUANTIZERS,
    LINEAR_OPS,
    MOVES,
    PASS_CODES,
    QUANTIZE,
    QUANTIZED_OPS,
    QUANTIZERS,
    TABLE_OPS,
    WEIGHT_ONLY_OPS,
    WEIGHTED_OPS,
    float_op,
    is_integer_op,
)
from tracediff.graph.qoperator import split_operators
from tracediff.graph.quantized import (
    WEIGHTS,
    QdqPair,
    QuantizedGraph,
    find_nodes_around,
    find_positions,
    find_quantizers,
    find_weight_positions,
    group_quantizers,
)
from tracediff.graph.rewrite import convert_opset
from tracediff.graph.splice import share_weights_folder
from tracediff.graph.topology import Node, ValueGroups
from tracediff.measure.candidate_layer import CandidateLayer, LayerWeights
from tracediff.measure.paired_traces import PairedTraces
from tracediff.pairing.pairs import pair_tensors

_WEIGHTED = WEIGHTED_OPS | TABLE_OPS
_EXCLUDABLE = QUANTIZED_OPS | _WEIGHTED | ACTIVATIONS


class OnnxLayers(Layers):
    def __init__(
        self, paired: PairedTraces, float_model: Model, given: Model, inputs: Inputs, samples: Sequence[int]
    ) -> None:
        """`model` is the `given` one with QOperator nodes as QDQ, which can be edited."""
        float_model, self.model = share_weights_folder(float_model, split_operators(given))
        super().__init__(paired, float_model, samples)
        setup, topology = self.setup, self.model.topology
        self.given, self.inputs, self.graph = given, inputs, QuantizedGraph(self.model)
        self.tool, self._groups = guess_tool(given), ValueGroups(topology)
        self._operators: dict[Node, Operator] = {}
        self.has_integer_operators = any(map(find_positions, given.topology.nodes))
        self.regrouped = setup.reshaped.difference(setup.transposes)  # no layer can be spliced in at these
        ends = (
            name
            for name in topology.outputs
            if name in setup.pairs and name not in self.graph.activation_params
        )
        self.plain_outputs = {name for name in ends if setup.pairs[name].candidate_label == name}
        # The candidate's nodes in each layer.
        self.nodes = {
            name: topology.upstream([pair.candidate_tensor], setup.candidate_cuts)[0]
            for name, pair in setup.pairs.items()
        }
        self._ops = {name: {node.op for node in setup.computing_nodes(name)} for name in setup.pairs}
        self._rounded = set(filter(self._is_rounded, setup.pairs))
        self.weighted = list(filter(self._has_quantized_weights, setup.pairs))
        # These make a quantizer round what they touch.
        self._rounding = set(filter(self._rounds, setup.pairs))

    def is_quantized(self, layer: str) -> bool:
        return layer in self._rounding or layer in self.weighted

    def is_dynamic(self, layer: str) -> bool:
        return any(node.op.startswith("DynamicQuantize") for node in self.nodes.get(layer, ()))

    def rounds_blocks(self, layer: str) -> bool:
        return any(map(self.graph.rounds_blocks, self.nodes[layer]))

    def add_copies(self, layers: Collection[str]) -> list[str]:
        copies = list(layers)
        for name in copies:
            readers = self.setup.readers[name] if name in self._rounded or self._is_float16(name) else []
            copies += [reader for reader in readers if self._passes_codes(reader) and reader not in copies]
        return copies

    def add_readers(self, layers: Collection[str]) -> set[str]:
        whole = set(copies := self.add_copies(layers))
        for name in copies:
            if self._is_float16(name):
                whole.update(self.setup.readers[name])
            elif name in self._rounded:
                whole.update(self._rounding.intersection(self.setup.readers[name]))
        return whole

    def add_inseparable(self, layers: Collection[str]) -> set[str]:
        return self.setup.add_inseparable(layers, self.setup.rescaled | self.regrouped)

    def find_unrounded(self, in_float: set[str]) -> set[str]:
        """Find the tensors that these layers free. One stays quantized while a quantized layer writes or reads it."""
        setup, freed = self.setup, set[str]()
        for name in setup.in_graph_order(self._rounded):
            passes_codes, readers = self._passes_codes(name), setup.readers[name]
            is_fed_codes = any(
                source in self._rounded and source not in freed for source in setup.sources[name]
            )
            is_written = name not in in_float and (self.is_quantized(name) or (passes_codes and is_fed_codes))
            is_read = any(reader in self._rounding and reader not in in_float for reader in readers)
            is_near = passes_codes or any(layer in in_float for layer in [name, *readers])
            if is_near and not is_written and not is_read:
                freed.add(name)
        return freed | (setup.rescaled & in_float)

    def list_nodes(self, layers: Collection[str]) -> list[Node]:
        nodes = (
            node
            for name in filter(self.is_quantized, self.setup.in_graph_order(layers))
            for node in self.setup.computing_nodes(name)
            if (node.op in _EXCLUDABLE if name in self._rounding else self._has_weights(node))
        )
        return list(dict.fromkeys(nodes))

    def list_computing(self, layers: Collection[str] | None = None) -> list[Node]:
        """List the candidate's nodes that are neither conversions nor constants."""
        topology = self.model.topology
        nodes = (
            topology.nodes
            if layers is None
            else (n for name in self.list_layers(layers) for n in self.nodes[name])
        )
        return [
            node for node in dict.fromkeys(nodes) if node.op not in CONVERSIONS and topology.operands(node)
        ]

    def list_operators(self, layers: Collection[str] | None = None) -> list[Operator]:
        own = map(self.operator, self.list_computing(layers))
        return list(
            {operator.name: operator for operator in [*own, *super().list_operators(layers)]}.values()
        )

    def list_scales(self, layers: Collection[str] | None = None) -> list[SharedScale]:
        if layers is None:
            return self._scales
        nodes = {node for name in layers for node in self.nodes.get(name, ())}
        return [
            s
            for s in self._scales
            if any(self.wiring[q.name].writer in nodes or q.tensor in layers for q in s)
        ]

    def list_neighbours(self, quantizers: Iterable[str]) -> tuple[list[Operator], list[Operator]]:
        names = list(quantizers)
        writers = {node for name in names for node in self.wiring[name].find_producers(self.model.topology)}
        return list(map(self.operator, writers)), list(map(self.operator, self.list_around(names)))

    def find_operator(self, name: str) -> Operator:
        rebuilt = (operator for operator in self.list_rebuilt(self.find_layer(name)) if operator.name == name)
        return next(rebuilt, None) or self.operator(self.node_of[name])

    def read_weights(self, layer: str) -> LayerWeights | None:
        operators = map(self.operator, self.list_computing([layer]))
        if any(operator.op in LINEAR_OPS and WEIGHTS in operator.known for operator in operators):
            return None
        return CandidateLayer(self.paired, self.float_model, self.model, layer)

    def find_layer(self, name: str) -> str:
        own = super().find_layer(
            name := self.quantizers[name].tensor if "#" in name and name in self.wiring else name
        )
        return own if own in self.setup.pairs else self._layer_of.get(name, name)

    def has_subject(self, edit: Edit) -> bool:
        """Whether the candidate has the layer, quantizer or operator that this edit changes."""
        if isinstance(edit, Weights | InputGain):
            return edit.tensor in self.node_of or bool(self.list_rebuilt(self.find_layer(edit.tensor)))
        return edit.tensor in (self.wiring if isinstance(edit, Range | Gain) else self.setup.pairs)

    def has_setting(self, edit: Edit) -> bool:
        is_dynamic_conv = self.setup.topology.op(edit.tensor) == "Conv" and self.tool == "quantize_dynamic"
        if is_dynamic_conv and isinstance(edit, Weights) and edit.format.axis is not None:
            return False  # its ConvInteger has one scale, whatever the quantizer is told
        return super().has_setting(edit)

    @property
    def allows_channel_scales(self) -> bool:
        return self.model.opset >= AXIS_OPSET and super().allows_channel_scales

    @cached_property
    def equalized(self) -> Mapping[str, Array]:
        operators = {node: self.operator(node) for node in self.list_computing()}
        return {
            self.name(own): gain for own, gain in find_equalization(self.model.topology, operators).items()
        }

    @cached_property
    def converted(self) -> Model:
        """The float model in the candidate's opset."""
        return convert_opset(self.float_model, self.model.opset)

    @cached_property
    def real_type(self) -> np.dtype:
        """The type of the values that the quantizers round."""
        results = (pair.readers[0].outputs[0] for pair in self.wiring.values())
        return next(map(self.graph.find_real_type, results), np.dtype(np.float32))

    @cached_property
    def wiring(self) -> dict[str, QdqPair]:
        """The nodes of each quantizer, by its name."""
        seen, pairs = Counter[str](), {}
        for pair in find_quantizers(self.graph):
            seen[name := self.name(pair.source)] += 1
            pairs[name if seen[name] == 1 else f"{name}#{seen[name]}"] = pair
        return pairs

    def name(self, tensor: str) -> str:
        """Give a plan's name for one of the candidate's tensors: the float model's, if that has the same value."""
        origin = self.model.topology.origin(tensor, CONVERSIONS)
        return self._float_names.get(origin) or f"candidate:{origin}"

    def operator(self, node: Node) -> Operator:
        if node not in self._operators:
            names = self.name(node.outputs[0]), self.name(node.inputs[0])
            self._operators[node] = find_counterpart(self.float_model, self.graph, node, *names)
        return self._operators[node]

    @cached_property
    def node_of(self) -> dict[str, Node]:
        """The candidate's node for each operator's name."""
        return {self.name(node.outputs[0]): node for node in self.list_computing()}

    def find_quantizer(self, tensor: str) -> Quantizer | None:
        """Find the quantizer that one of the candidate's tensors comes out of."""
        return self._by_result.get(self.model.topology.origin(tensor, MOVES))

    def list_around(self, quantizers: Iterable[str]) -> set[Node]:
        """List the nodes that write or read these quantizers."""
        return find_nodes_around(self.model.topology, [self.wiring[name] for name in quantizers])

    @cached_property
    def _float_names(self) -> dict[str, str]:
        """The runtime fuses some tensors away, so the graphs are paired once more, unfused."""
        sides = self.paired.sides
        with collect_warnings():
            unfused = OrtTrace(self.model, self.inputs, plain_options(sides.options, "none"))
            pairs, _ = pair_tensors(sides.reference, unfused, sides.float_model, sides.options)
        pairs += self.setup.pairs.values()
        origins = {
            pair.tensor: self.model.topology.origin(pair.candidate_tensor, CONVERSIONS) for pair in pairs
        }
        return {origin: name for name, origin in origins.items()}

    @cached_property
    def _layer_of(self) -> dict[str, str]:
        return {self.name(node.outputs[0]): name for name, nodes in self.nodes.items() for node in nodes}

    @cached_property
    def _by_result(self) -> dict[str, Quantizer]:
        return {
            n.outputs[0]: self.quantizers[name] for name, pair in self.wiring.items() for n in pair.readers
        }

    @cached_property
    def _scales(self) -> list[SharedScale]:
        described = {pair: self._describe_quantizer(name, pair) for name, pair in self.wiring.items()}
        groups = group_quantizers(self.model.topology, list(described))
        return [tuple(described[pair] for pair in group) for group in groups]

    def _describe_quantizer(self, name: str, pair: QdqPair) -> Quantizer:
        topology, results = self.model.topology, [reader.outputs[0] for reader in pair.readers]
        writer = topology.producers.get(pair.source)
        low, high = folded = (
            self.operator(writer).bounds if writer and writer.op not in CONVERSIONS else UNBOUNDED
        )
        ends = [activation_bounds(self.model, node) for node in pair.find_consumers(topology)]
        is_requantized = any(node.op == QUANTIZE for result in results for node in topology.consumers(result))
        if is_requantized or not ends or set(results).intersection(topology.outputs):
            ends.append(UNBOUNDED)
        useful = max(low, min(end[0] for end in ends)), min(high, max(end[1] for end in ends))
        return Quantizer(name, self.name(pair.source), pair.written, pair.read, folded, useful)

    def _has_weights(self, node: Node) -> bool:
        """In a fused layer, there are also Gathers that read shapes, and MatMuls of two activations."""
        topology = self.setup.topology
        if node.op == "Gather":
            return node.inputs[0] not in topology.operands(node)
        return topology.has_weights(node) if node.op in LINEAR_OPS else node.op in _WEIGHTED

    def _passes_codes(self, layer: str) -> bool:
        return bool(self._ops[layer]) and self._ops[layer] <= PASS_CODES and layer not in self.weighted

    def _is_float16(self, layer: str) -> bool:
        casts = [self.model.attributes(node) for node in self.nodes[layer] if node.op == "Cast"]
        stored_type = self.setup.types.get(layer, [None])[0]
        return stored_type == np.float16 or any(cast["to"] == TensorProto.FLOAT16 for cast in casts)

    def _is_rounded(self, layer: str) -> bool:
        held = self.setup.pairs[layer].candidate_tensor
        is_coded = not self.graph.activation_params.keys().isdisjoint(self._groups.list_members(held))
        return is_coded or self.model.topology.op(held) in FAKE_QUANTIZERS

    def _has_quantized_weights(self, layer: str) -> bool:
        return bool(self._ops[layer] & _WEIGHTED) and any(map(self._reads_stored_codes, self.nodes[layer]))

    def _reads_stored_codes(self, node: Node) -> bool:
        operands = self.model.topology.operands(node)
        if node.op == "Gather":
            return node.inputs[0] not in operands and node.outputs[0] in self.graph.activation_params
        if node.op in WEIGHT_ONLY_OPS:
            return True
        if is_integer_op(node.op) and float_op(node.op) in _WEIGHTED:
            return node.inputs[(find_weight_positions(node) or (WEIGHTS,))[0]] not in operands
        return node.op in DEQUANTIZERS and not operands

    def _rounds(self, layer: str) -> bool:
        types = self.setup.types
        sources = {name for name in self.setup.sources[layer] if name in types and types[name][1].kind == "f"}
        is_in_integers = layer in self._rounded or (layer in self.weighted and bool(sources))
        return bool(self._ops[layer] & QUANTIZED_OPS) and sources <= self._rounded and is_in_integers


def guess_tool(candidate: Model | None) -> str:
    """Name the function of onnxruntime that makes such a model."""
    if candidate is None:
        return Layers.tool
    topology = candidate.topology
    ops = {node.op for node in topology.nodes if topology.operands(node)}
    if ops & QUANTIZERS or any(op.startswith("QLinear") for op in ops):
        return "quantize_static"
    if any(op.startswith("DynamicQuantize") for op in ops):
        return "quantize_dynamic"
    if topology.is_quantized:
        return "MatMulNBitsQuantizer"
    return "convert_float_to_float16" if uses_float16(candidate) else "quantize_static"
