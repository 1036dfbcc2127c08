"""The model under repair, as the remedies see it: its parts, and what the float model has in their place."""

from collections.abc import Collection, Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tracediff.diff.experiments.candidate_runs import CandidateRuns
from tracediff.diff.paired_traces import PairedTraces
from tracediff.graph.model import Model
from tracediff.graph.ops import (
    CONVERSIONS,
    LINEAR_OPS,
    MOVES,
    QUANTIZE,
)
from tracediff.graph.quantized import WEIGHTS
from tracediff.graph.topology import Node
from tracediff.inputs.samples import Inputs
from tracediff.pairing.pairs import pair_tensors
from tracediff.repair.budget import count_layers
from tracediff.repair.calibration import CalibrationData, ChannelData, Conventions, int8_reach
from tracediff.repair.counterparts import activation_bounds, find_counterparts, undo_equalization
from tracediff.repair.observing import Observations, Probe, observe
from tracediff.repair.quantizers import Group, Quantizer, find_nodes_around, find_quantizers, group_quantizers
from tracediff.runners.options import plain_options
from tracediff.runners.ort import OrtTrace
from tracediff.runners.saturation import SEVEN_BIT_REACH, can_saturate


class LayerParts(NamedTuple):
    """Some of `compare`'s layers, with the candidate's nodes and groups of quantizers in them."""

    layers: list[str]
    nodes: list[Node]
    groups: list[Group]


Part = str | Node | Group


class Analysis:
    def __init__(self, paired: PairedTraces, runs: CandidateRuns, inputs: Inputs, given: Model) -> None:
        """Only the samples of `runs` are looked at. Its model is the `given` one, with QOperator nodes as QDQ."""
        self.paired, self.setup, self.runs = paired, paired.setup, runs
        self.inputs, self.given = inputs, given
        self.model = model = runs.model
        self.topology, self.float_model = model.topology, runs.float_model
        self.reference, self.options = paired.sides.reference, paired.sides.options
        # The runtime fuses some tensors away, and their nodes need counterparts too.
        unfused = OrtTrace(model, inputs, plain_options(self.options, "none"))
        pairs, _ = pair_tensors(self.reference, unfused, paired.sides.float_model, self.options)
        self._names = {self._origin(pair.candidate_tensor): pair.tensor for pair in pairs}
        counterparts = find_counterparts(self.float_model, model, self._names)
        self.counterparts, self._gains = undo_equalization(self.topology, counterparts)
        self.quantizers = find_quantizers(model)
        self.groups = group_quantizers(self.topology, self.quantizers)
        self.layers = count_layers(model, self.counterparts, self.quantizers)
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

    @property
    def may_saturate(self) -> bool:
        """Whatever the provider, since it may use this CPU. Elsewhere 7-bit weights only gain by luck."""
        return can_saturate(self.paired.sides.candidate.info.runtime, is_left_to_cpu=True)

    def is_equalized(self, tensor: str) -> bool:
        return tensor in self._gains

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
        return find_nodes_around(self.topology, quantizers)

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
    def has_seven_bit_weights(self) -> bool:
        weights = (o.stored[WEIGHTS] for o in self.counterparts.values() if o.axis is not None)
        reaches = [reach for stored in weights if (reach := int8_reach(stored))]
        return bool(reaches) and float(np.quantile(reaches, 0.75)) <= SEVEN_BIT_REACH

    @cached_property
    def calibration(self) -> dict[Group, CalibrationData]:
        """The calibration data of each group whose tensors have a counterpart in the float model."""
        sketches = self._observed.sketches
        found = {
            group: CalibrationData.of(
                (sketches[self._probe(q.source)], self._useful_bounds(q)) for q in group
            )
            for group in self.groups
        }
        return {group: data for group, data in found.items() if data}

    def channels(self, node: Node) -> ChannelData | None:
        """What each input channel of a linear layer, of either model, holds in the float model."""
        data = self._observed.channels.get(self._probe_input(node))
        return data if data and data.is_even else None

    def _probe(self, tensor: str) -> Probe:
        return Probe(self.float_name(tensor), tensor)

    def _probe_input(self, node: Node) -> Probe:
        return self._probe(node.inputs[0]) if node in self.counterparts else Probe(node.inputs[0], "")

    def _useful_bounds(self, quantizer: Quantizer) -> tuple[float, float]:
        ends = [activation_bounds(self.model, node) for node in quantizer.find_consumers(self.topology)]
        results = [reader.outputs[0] for reader in quantizer.readers]
        is_requantized = any(n.op == QUANTIZE for name in results for n in self.topology.consumers(name))
        if is_requantized or not ends or set(results).intersection(self.topology.outputs):
            ends.append((-np.inf, np.inf))
        low, high = self.folded_bounds(quantizer)
        return max(low, min(end[0] for end in ends)), min(high, max(end[1] for end in ends))

    @cached_property
    def _observed(self) -> Observations:
        dynamic = filter(self.runs.quantization.is_dynamic, self.setup.pairs)
        linear = [node for node, found in self.counterparts.items() if found.axis is not None]
        linear += [node for name in dynamic for node in self.setup.nodes(name) if node.op in LINEAR_OPS]
        axes = {self._probe_input(node): 1 if "Conv" in node.op else -1 for node in linear}
        rounded = dict.fromkeys(self._probe(q.source) for q in self.quantizers)
        return observe(self.paired.sides, self.runs.samples, rounded, axes, self._gains, self.topology)
