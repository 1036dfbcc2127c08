"""What a plan costs: the layers that it gives more bits, its estimated work, and its measured latency and size."""

import math
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Literal

import numpy as np
import onnx

from tracediff.backends.options import plain_options
from tracediff.backends.session import Session
from tracediff.base.arrays import Array
from tracediff.diagnosis.blame.state import find_state_layers
from tracediff.experiments.building import finish_model
from tracediff.experiments.experiment import Trial
from tracediff.experiments.formats import FLOAT, Format
from tracediff.experiments.onnx_layers import OnnxLayers
from tracediff.experiments.plan import FloatInput, Gain, InFloat, Plan, Range, Restore, Weights
from tracediff.graph.emulation import uses_float16
from tracediff.graph.model import Model, bodies
from tracediff.graph.ops import (
    ACTIVATIONS,
    LINEAR_OPS,
    MOVES,
    WEIGHT_ONLY_OPS,
    WEIGHTED_OPS,
    float_op,
    is_integer_op,
)
from tracediff.graph.quantized import WEIGHTS
from tracediff.graph.topology import Node

Precision = Literal["8 bits", "16 bits", "float"]

SAME_LATENCY = 1.15  # a smaller ratio is mostly chance

_PART_OF_A_LAYER = {*MOVES, *ACTIVATIONS, "Shape"}
_FLOAT_WORK = 4  # a multiply-add on 32 bits, against one on 8
_OVERHEAD_WORK, _OVERHEAD_BYTES = 10_000_000, 10_000  # of a call, and of a few nodes
_TURN_S, _MOST_TURNS = 0.05, 200


class Budget:
    """--max-float counts the nodes that have weights or touch a quantizer."""

    def __init__(self, layers: OnnxLayers, percent: float) -> None:
        self._layers, model = layers, layers.model
        operators = {node: layers.operator(node) for node in layers.list_computing()}

        def around(suffix: str) -> set[Node]:
            return layers.list_around(
                name for name, q in layers.quantizers.items() if q.written.dtype.endswith(suffix)
            )

        coded = layers.graph.activation_params
        in_integers = {node for node in operators if node.op == "Gather" and node.outputs[0] in coded}
        in_integers |= {n for n in operators if is_integer_op(n.op) and n.op != "DynamicQuantizeLinear"}
        with_codes = (
            node for node, own in operators.items() if any(p.params for p in own.parameters.values())
        )
        opaque = (node for node in operators if _has_layers_inside(model.node_proto(node)))
        reduced = around("").union(in_integers, with_codes, opaque)
        weighted = (node for node in operators if node.op in WEIGHTED_OPS)
        self.counted = {node for node in reduced.union(weighted) if node.op not in _PART_OF_A_LAYER}
        self.counted -= _list_state_copies(layers)
        self.movable = int(len(self.counted) * percent / 100)
        self._reduced = self.counted if uses_float16(model) else self.counted & reduced  # so they can move

        weights = {
            node: own.parameters.get(WEIGHTS) for node, own in operators.items() if node.op in LINEAR_OPS
        }
        narrow = around("int8") | {node for node in in_integers if node.op not in WEIGHT_ONLY_OPS}
        in_int8 = (
            narrow - around("int16") - {node for node, held in weights.items() if held and not held.params}
        )
        self.outside_int8 = self.counted - in_int8  # in 16 bits or float to begin with
        self._sizes = {
            node: sum(math.prod(p.shape) for p in own.parameters.values()) for node, own in operators.items()
        }
        self._works = {layer: self._count_work(layer) for layer in layers.setup.pairs}
        self._per_weight = len(self.counted) / max(sum(self._sizes.values()), 1)

    def _count_work(self, layer: str) -> int:
        """Count a layer's multiply-adds with weights. The float model tells, however the candidate packs them."""
        setup, stored = self._layers.setup, self._layers.float_model.stored
        linear = filter(setup.topology.has_weights, setup.nodes(layer))
        weights = stored.keys() & {
            setup.topology.origin(name, MOVES) for n in linear for name in n.inputs[:2]
        }
        shape = setup.shapes.get(layer) or (1,)
        positions = math.prod(shape) // max(shape[setup.topology.channel_axis(layer) % len(shape)], 1)
        return positions * sum(math.prod(stored[name].dims) for name in weights)

    def weigh(self, node: Node) -> float:
        """Weigh the cost of moving a node. A hundredth of the weights costs as much as a hundredth of the layers."""
        return 1 + self._per_weight * self._sizes[node]

    def estimate_growth(self, trial: Trial, other: Trial) -> float:
        """Say how many times as much a model costs as another, by counts, which are the same in every run.

        The larger ratio decides: of bytes, or the root of that of multiply-adds, which are only a part of the latency.
        """
        size, other_size = ((own.file_bytes or 0) + _OVERHEAD_BYTES for own in (trial, other))
        return max(size / other_size, math.sqrt(self._sum_work(trial.plan) / self._sum_work(other.plan)))

    def _sum_work(self, plan: Plan) -> int:
        layers, unrounded = self._layers, (edit.tensor for edit in plan.select(Range) if edit.dtype == FLOAT)
        # Unlike a MatMul's, a Conv's integer kernel cannot write floats.
        convs = [own for own in layers.list_neighbours(unrounded)[0] if "Conv" in own.op]
        moved = (layers.operator(node) for node in self.find_moved(plan) if float_op(node.op) in LINEAR_OPS)
        slowed = sum(
            self._works.get(name, 0) for name in {layers.find_layer(o.name) for o in [*convs, *moved]}
        )
        return sum(self._works.values()) + _OVERHEAD_WORK + (_FLOAT_WORK - 1) * slowed

    def find_moved(self, plan: Plan) -> dict[Node, Precision]:
        layers, quantizers = self._layers, self._layers.quantizers
        wide = (
            e.tensor for e in plan.select(Range) if e.dtype not in (FLOAT, quantizers[e.tensor].written.dtype)
        )
        widened = (
            layers.find_layer(edit.tensor)
            for edit in plan.select(Weights)
            if 0
            < Format.of(layers.find_operator(edit.tensor).parameters[edit.index].params).bits
            < 8
            == edit.format.bits
        )
        # A restored layer keeps its quantizers, so only one with weights leaves its type.
        restored = (
            n for n in layers.list_computing(plan.tensors(Restore)) if n.op in WEIGHTED_OPS or not quantizers
        )
        computed = layers.list_computing(
            [
                *(edit.tensor for edit in plan if type(edit) is InFloat),
                *filter(layers.is_dynamic, plan.tensors(FloatInput)),
            ]
        )
        moved: dict[Node, Precision] = dict.fromkeys(layers.list_around(wide) & self.counted, "16 bits")
        moved |= {node: "8 bits" for node in layers.list_computing({*widened}) if node in self._reduced}
        return moved | {node: "float" for node in [*restored, *computed] if node in self._reduced}


def _list_state_copies(layers: OnnxLayers) -> set[Node]:
    """Packing and unpacking a state computes nothing, and so costs no speed in any type."""
    nodes = layers.list_computing(find_state_layers(layers.paired))
    return {node for node in nodes if node.op in ("Concat", "Slice", "Split", "Gather")}


def _has_layers_inside(node: onnx.NodeProto) -> bool:
    """The layers in a body can only move together."""
    inner = (step for body in bodies(node) for step in body.node)
    return any(float_op(step.op_type) in WEIGHTED_OPS or _has_layers_inside(step) for step in inner)


class Meter:
    """Measures models beside the candidate. Timings vary, so they steer a search only for --max-latency."""

    def __init__(self, layers: OnnxLayers) -> None:
        self._layers, self._latencies = layers, {Plan(): 1.0}
        self.finish = lru_cache(1)(partial(finish_model, layers))

    def measure_size(self, plan: Plan) -> float:
        return count_file_bytes(self.finish(plan)) / count_file_bytes(self._layers.given)

    def measure_latency(self, plan: Plan, turns: int = 3) -> float:
        """Plans that differ only in their numbers take as long, and are timed once."""
        if (shape := self.find_shape(plan)) not in self._latencies:
            old, new = self.time_ms([self._layers.given, self.finish(plan)], turns)
            self._latencies[shape] = new / old
        return self._latencies[shape]

    def find_shape(self, plan: Plan) -> Plan:
        """Keep the edits that change nodes or types."""
        return Plan(filter(self._changes_graph, plan))

    def time_ms(self, models: Sequence[Model], turns: int = 3) -> list[float]:
        """Run the models in turns, and take each one's fastest run, since other programs only ever add time.

        Quick models get more `turns`.
        """
        layers = self._layers
        sessions = [self._candidate if model is layers.given else self._open(model) for model in models]
        feeds = [layers.inputs.feed(0, model.inputs) for model in models]
        fastest, end = np.full((2, len(models)), np.inf), time.perf_counter() + turns * _TURN_S
        for turn in range(_MOST_TURNS):
            if turn >= turns and time.perf_counter() > end:
                break
            for at, (session, feed) in enumerate(zip(sessions, feeds, strict=True)):
                start = _read_clocks()
                session.run(feed)
                fastest[:, at] = np.minimum(fastest[:, at], 1000 * (_read_clocks() - start))
        waited, worked = fastest
        # On a busy machine, runs wait for a core. Windows counts the work too coarsely to tell.
        is_on_cpu = not layers.paired.sides.candidate.info.device
        return (worked if (waited > worked).any() and is_on_cpu and os.name != "nt" else waited).tolist()

    @cached_property
    def _candidate(self) -> Session:
        return self._open(self._layers.given)

    def _open(self, model: Model) -> Session:
        options = self._layers.paired.sides.options
        return Session(
            model, plain_options(options) if model is self._layers.float_model else options, is_plain=True
        )

    def _changes_graph(self, edit: object) -> bool:
        if isinstance(edit, Range):
            return edit.dtype != self._layers.quantizers[edit.tensor].written.dtype
        if isinstance(edit, Weights):
            old = self._layers.format(Plan(), self._layers.find_operator(edit.tensor), edit.index)
            return replace(edit.format, is_narrow=old.is_narrow) != old
        return not (isinstance(edit, Gain) and edit.writer)


def _read_clocks() -> Array:
    return np.array([time.perf_counter(), time.process_time()])


def count_file_bytes(model: Model) -> int:
    """A mapped model reads its weights from its own file."""
    sizes = {file: file.stat().st_size for file in model.weight_files}
    return sum(sizes.values()) + (0 if model.path.resolve() in sizes else model.proto.ByteSize())
