"""Analyse the model under repair: its quantizers and layers, their float counterparts and calibration data."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx

from tracediff.diff.experiments.candidate_runs import CandidateRuns
from tracediff.diff.paired_traces import PairedTraces
from tracediff.graph.float16 import uses_float16
from tracediff.graph.model import Model, bodies
from tracediff.graph.ops import (
    ACTIVATIONS,
    CONVERSIONS,
    DEQUANTIZE,
    LINEAR_OPS,
    MOVES,
    QUANTIZE,
    WEIGHT_ONLY_OPS,
    float_op,
    is_integer_op,
)
from tracediff.graph.quantized import WEIGHTS, QuantizedGraph, StoredValue
from tracediff.graph.topology import Node, Topology
from tracediff.inputs.samples import Inputs
from tracediff.numerics.levels import QuantParams
from tracediff.numerics.metrics import by_channel
from tracediff.pairing.pairs import pair_tensors
from tracediff.repair.calibration import CalibrationData, ChannelData, Conventions, QuantileSketch
from tracediff.repair.counterparts import activation_bounds, find_counterparts, undo_equalization
from tracediff.runners.options import plain_options
from tracediff.runners.ort import OrtTrace
from tracediff.runners.saturation import SEVEN_BIT_REACH
from tracediff.support.arrays import Array

WEIGHTED_OPS = LINEAR_OPS | {"LSTM", "GRU", "RNN", "Attention"}

_SAME_VALUES = MOVES | {"MaxPool"}
_SOME_VALUES = {"Resize", "Slice", "Split", "Gather", "Pad", "Expand", "Concat", "AveragePool", *ACTIVATIONS}


@dataclass(frozen=True, eq=False)
class Quantizer:
    """An activation's QuantizeLinear, with the DequantizeLinear nodes that read it."""

    writer: Node
    readers: tuple[Node, ...]
    written: QuantParams
    read: QuantParams  # the same, unless the model is faulty

    @property
    def source(self) -> str:
        return self.writer.inputs[0]

    def find_producers(self, topology: Topology) -> Iterator[Node]:
        """Yield the node whose result is quantized, and those that a runtime would fuse with it."""
        node = topology.producers.get(self.source)
        while node and node.op not in CONVERSIONS and topology.operands(node):
            yield node
            node = topology.producers.get(node.inputs[0]) if node.op in {*MOVES, *ACTIVATIONS} else None

    def find_consumers(self, topology: Topology) -> Iterator[Node]:
        """Yield the nodes that read the quantized values, however they are moved around first."""
        pending = [reader.outputs[0] for reader in self.readers]
        while pending:
            for node in topology.consumers(pending.pop()):
                if node.op not in CONVERSIONS:
                    yield node
                    pending += node.outputs[:1] if node.op in MOVES else ()


Group = tuple[Quantizer, ...]  # quantizers that must keep one scale, in graph order


def _find_quantizers(model: Model) -> list[Quantizer]:
    """Find the quantizers with one stored scale, whose integers stay inside the model. Others are not repaired."""
    graph, topology, found = QuantizedGraph(model), model.topology, []
    for node in topology.nodes:
        if node.op != QUANTIZE or not topology.operands(node):
            continue
        readers = _find_dequantizers(topology, node.outputs[0])
        params = [p for step in [node, *readers] if (p := graph.params(step)) and p.limits]
        if readers and len(params) == 1 + len(readers):
            read = next((other for other in params if not other.is_same(params[0])), params[0])
            found.append(Quantizer(node, tuple(readers), params[0], read))
    return found


def _find_dequantizers(topology: Topology, codes: str) -> list[Node]:
    """Find the DequantizeLinear nodes that read `codes`; none unless every use ends in one."""
    found = []
    for node in topology.consumers(codes):
        if node.op == DEQUANTIZE:
            found.append(node)
        elif node.op in _SAME_VALUES and (further := _find_dequantizers(topology, node.outputs[0])):
            found += further
        else:
            return []
    return [] if codes in topology.outputs else found


def _group_quantizers(topology: Topology, quantizers: list[Quantizer]) -> list[Group]:
    """Join quantizers across operators that compute nothing, so that no value is rounded twice."""
    by_result = {reader.outputs[0]: q for q in quantizers for reader in q.readers}
    groups = {q: [q] for q in quantizers}
    for later in quantizers:
        node = topology.producers.get(later.source)
        if node is None or node.op not in _SAME_VALUES | _SOME_VALUES | {DEQUANTIZE}:
            continue
        sources = node.outputs if node.op == DEQUANTIZE else node.inputs
        earlier = list(filter(None, map(by_result.get, sources)))
        if node.op in _SAME_VALUES or all(q.written.is_same(later.written) for q in earlier):
            joined = list(dict.fromkeys(member for q in (*earlier, later) for member in groups[q]))
            groups |= dict.fromkeys(joined, joined)
    ordered = (sorted(group, key=lambda q: topology.index(q.writer)) for group in groups.values())
    return list(dict.fromkeys(map(tuple, ordered)))


class LayerParts(NamedTuple):
    """Some of `compare`'s layers, with the candidate's nodes and groups of quantizers in them."""

    layers: list[str]
    nodes: list[Node]
    groups: list[Group]


Part = str | Node | Group


class Analysis:
    def __init__(self, paired: PairedTraces, runs: CandidateRuns, inputs: Inputs, given: Model) -> None:
        """Only the samples of `runs` are looked at. Its model is the `given` one, with QOperator nodes as QDQ."""
        self.paired, self.setup, self.runs, self.inputs, self.given = (
            paired,
            paired.setup,
            runs,
            inputs,
            given,
        )
        self.model = model = runs.model
        self.topology, self.float_model = model.topology, runs.float_model
        self.reference, self.options = paired.sides.reference, paired.sides.options
        # The runtime fuses some tensors away, and their nodes need counterparts too.
        unfused = OrtTrace(model, inputs, plain_options(self.options, "none"))
        pairs, _ = pair_tensors(self.reference, unfused, paired.sides.float_model, self.options)
        self._names = {self._origin(pair.candidate_tensor): pair.tensor for pair in pairs}
        counterparts = find_counterparts(self.float_model, model, self._names)
        self.counterparts, self._gains = undo_equalization(self.topology, counterparts)
        self._linear = [node for node in self.counterparts if node.op in LINEAR_OPS]
        self.quantizers = _find_quantizers(model)
        self.groups = _group_quantizers(self.topology, self.quantizers)
        self.rules = Conventions.of([quantizer.written for quantizer in self.quantizers])
        self._by_result = {reader.outputs[0]: q for q in self.quantizers for reader in q.readers}

    def _origin(self, tensor: str) -> str:
        return self.topology.origin(tensor, CONVERSIONS)

    def float_name(self, tensor: str) -> str | None:
        return self._names.get(self._origin(tensor))

    def label(self, part: Part) -> str:
        """The float model's name for a layer, a node's result or a group's first tensor."""
        if isinstance(part, str):
            return part
        tensor, node = (part.outputs[0], part) if isinstance(part, Node) else (part[0].source, part[0].writer)
        return self.float_name(tensor) or self._layer_of.get(node, tensor)

    @cached_property
    def _layer_of(self) -> dict[Node, str]:
        return {node: name for name, nodes in self.runs.quantization.nodes.items() for node in nodes}

    @cached_property
    def real_type(self) -> np.dtype:
        """The type of the values that the quantizers round."""
        scales = (self.model.constant(q.writer.inputs[1]) for q in self.quantizers)
        return next((scale.dtype for scale in scales if scale is not None), np.dtype(np.float32))

    def is_equalized(self, tensor: str) -> bool:
        return tensor in self._gains

    def gain(self, tensor: str, values: Array) -> Array:
        """The equalization gain that turns the float model's `values` for a tensor into this model's units."""
        gain = self._gains.get(tensor)
        axis = self.topology.channel_axis(tensor) % max(values.ndim, 1)
        if gain is None or values.shape[axis : axis + 1] != gain.shape:
            return np.ones((), values.dtype)
        return gain.reshape(-1, *[1] * (values.ndim - axis - 1))

    def labels(self, nodes: Iterable[Node]) -> list[str]:
        return list(dict.fromkeys(map(self.label, sorted(nodes, key=self.topology.index))))

    def quantizer_of(self, tensor: str) -> Quantizer | None:
        """The quantizer that `tensor` comes out of."""
        return self._by_result.get(self.topology.origin(tensor, MOVES))

    def folded_bounds(self, quantizer: Quantizer) -> tuple[float, float]:
        """The bounds of a Relu or Clip that only this quantizer's range still applies."""
        node = self.topology.producers.get(quantizer.source)
        return self.counterparts[node].bounds if node in self.counterparts else (-np.inf, np.inf)

    def around(self, quantizers: Iterable[Quantizer]) -> set[Node]:
        """The nodes that write or read these quantizers, and so leave int8 if they do."""
        graph = self.topology
        return {node for q in quantizers for node in (*q.find_producers(graph), *q.find_consumers(graph))}

    def parts_of(self, layers: Collection[str]) -> LayerParts:
        ordered = self.setup.in_graph_order(layers)
        nodes = dict.fromkeys(node for name in ordered for node in self.runs.quantization.nodes[name])
        groups = [
            g for g in self.groups if any(q.writer in nodes or self.float_name(q.source) in layers for q in g)
        ]
        return LayerParts(ordered, [node for node in nodes if node in self.counterparts], groups)

    @cached_property
    def whole(self) -> LayerParts:
        return LayerParts(list(self.setup.pairs), list(self.counterparts), self.groups)

    @cached_property
    def layers(self) -> set[Node]:
        """What --max-float counts: the nodes that have weights or touch a quantizer.

        Activations and reshapes count as part of these.
        """
        weighted = (node for node in self.counterparts if node.op in WEIGHTED_OPS)
        nodes = self.around(self.quantizers).union(weighted, self.with_codes, self._in_integers, self._opaque)
        return {node for node in nodes if node.op not in {*MOVES, *ACTIVATIONS, *CONVERSIONS, "Shape"}}

    @cached_property
    def reduced(self) -> set[Node]:
        """The layers that have less precision than float32, and so can move."""
        if uses_float16(self.model):
            return self.layers
        return self.layers & self.around(self.quantizers).union(
            self.with_codes, self._in_integers, self._opaque
        )

    @cached_property
    def outside_int8(self) -> set[Node]:
        """The layers that were in 16 bits or float to begin with."""
        narrow = self.around(q for q in self.quantizers if q.written.dtype.endswith("int8"))
        wide = self.around(q for q in self.quantizers if q.written.dtype.endswith("int16"))
        weights = {node: self.counterparts[node].stored.get(WEIGHTS) for node in self._linear}
        with_float_weights = {node for node, stored in weights.items() if stored and not stored.params}
        narrow |= {node for node in self._in_integers if node.op not in WEIGHT_ONLY_OPS}
        return self.layers - (narrow - wide - with_float_weights)

    @cached_property
    def _in_integers(self) -> set[Node]:
        coded = QuantizedGraph(self.model).activation_params
        tables = {node for node in self.counterparts if node.op == "Gather" and node.outputs[0] in coded}
        return tables | {
            n for n in self.counterparts if is_integer_op(n.op) and n.op != "DynamicQuantizeLinear"
        }

    @cached_property
    def _opaque(self) -> set[Node]:
        """The nodes with layers in a body, which can only move together."""

        def has_layers(node: onnx.NodeProto) -> bool:
            inner = (step for body in bodies(node) for step in body.node)
            return any(float_op(step.op_type) in WEIGHTED_OPS or has_layers(step) for step in inner)

        return {node for node in self.counterparts if has_layers(self.model.node_proto(node))}

    @cached_property
    def with_codes(self) -> set[Node]:
        return {node for node, c in self.counterparts.items() if any(s.params for s in c.stored.values())}

    @cached_property
    def has_seven_bit_weights(self) -> bool:
        weights = (o.stored[WEIGHTS] for o in self.counterparts.values() if o.axis is not None)
        reaches = [reach for stored in weights if (reach := int8_reach(stored))]
        return bool(reaches) and float(np.quantile(reaches, 0.75)) <= SEVEN_BIT_REACH

    @cached_property
    def calibration(self) -> dict[Group, CalibrationData]:
        """The calibration data of each group whose tensors have a counterpart in the float model."""
        sketches, _ = self._observed
        found = {
            group: CalibrationData.of((sketches[q.source], self._useful_bounds(q)) for q in group)
            for group in self.groups
        }
        return {group: data for group, data in found.items() if data}

    def channels(self, node: Node) -> ChannelData | None:
        """What each input channel of a linear layer, of either model, holds in the float model."""
        data = self._observed[1].get(self._input_key(node))
        return data if data and data.is_even else None

    def _input_key(self, node: Node) -> tuple[str, str | None]:
        """The tensor whose units count, and its float name."""
        return (
            (node.inputs[0], self.float_name(node.inputs[0]))
            if node in self.counterparts
            else ("", node.inputs[0])
        )

    def _useful_bounds(self, quantizer: Quantizer) -> tuple[float, float]:
        ends = [activation_bounds(self.model, node) for node in quantizer.find_consumers(self.topology)]
        results = [reader.outputs[0] for reader in quantizer.readers]
        is_requantized = any(n.op == QUANTIZE for name in results for n in self.topology.consumers(name))
        if is_requantized or not ends or set(results).intersection(self.topology.outputs):
            ends.append((-np.inf, np.inf))
        low, high = self.folded_bounds(quantizer)
        return max(low, min(end[0] for end in ends)), min(high, max(end[1] for end in ends))

    @cached_property
    def _observed(self) -> tuple[dict[str, QuantileSketch], dict[tuple[str, str | None], ChannelData]]:
        """Run the float model once, for each quantizer's values and each linear layer's input channels."""
        sketches = defaultdict[str, QuantileSketch](QuantileSketch)
        channels = defaultdict[tuple[str, str | None], ChannelData](ChannelData)
        dynamic = filter(self.runs.quantization.is_dynamic, self.setup.pairs)
        linear = [node for node in self._linear if self.counterparts[node].axis is not None]
        linear += [node for name in dynamic for node in self.setup.nodes(name) if node.op in LINEAR_OPS]
        axes = {self._input_key(node): 1 if "Conv" in node.op else -1 for node in linear}
        sources = dict.fromkeys((q.source, self.float_name(q.source)) for q in self.quantizers)
        wanted, traced = defaultdict(list), set(self.reference.names)
        for tensor, name in sources | axes:
            if name and name in traced:
                wanted[name].append(tensor)
        stream = self.reference.stream(
            list(wanted), self.options.max_memory, "Calibrating", self.runs.samples
        )
        for _, chunk, found in stream:
            for key in ((tensor, name) for name in chunk for tensor in wanted[name]):
                tensor, values = key[0], found[key[1]]
                values = values * self.gain(tensor, values) if self.is_equalized(tensor) else values
                if key in sources:
                    sketches[tensor].add(values)
                if key in axes and values.size:
                    channels[key].add(by_channel(values, axes[key]))
        return sketches, channels


def int8_reach(stored: StoredValue) -> float:
    """The largest code of int8 weights; 0 for any other type."""
    if stored.params is None or stored.params.dtype != "int8":
        return 0.0
    return float(max(int(stored.codes.max(initial=0)), -int(stored.codes.min(initial=0))))
