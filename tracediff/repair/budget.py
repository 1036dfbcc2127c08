"""What --max-float counts: the nodes that have weights or touch a quantizer, and those that a plan gives more bits."""

import math
from typing import Literal

import onnx

from tracediff.diagnosis.blame.state import find_state_layers
from tracediff.experiments.formats import FLOAT, Format
from tracediff.experiments.onnx_layers import OnnxLayers
from tracediff.experiments.plan import FloatInput, InFloat, Plan, Range, Restore, Weights
from tracediff.graph.emulation import uses_float16
from tracediff.graph.model import bodies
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

_PART_OF_A_LAYER = {*MOVES, *ACTIVATIONS, "Shape"}


class Budget:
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
        self._per_weight = len(self.counted) / max(sum(self._sizes.values()), 1)

    def weigh(self, node: Node) -> float:
        """Weigh the cost of moving a node. A hundredth of the weights costs as much as a hundredth of the layers."""
        return 1 + self._per_weight * self._sizes[node]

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
