"""Find the layers that --max-float counts: the nodes that have weights or touch a quantizer."""

from dataclasses import dataclass

import onnx

from tracediff.graph.float16 import uses_float16
from tracediff.graph.model import Model, bodies
from tracediff.graph.ops import (
    ACTIVATIONS,
    CONVERSIONS,
    LINEAR_OPS,
    MOVES,
    WEIGHT_ONLY_OPS,
    float_op,
    is_integer_op,
)
from tracediff.graph.quantized import WEIGHTS, QuantizedGraph
from tracediff.graph.topology import Node
from tracediff.repair.counterparts import Counterparts
from tracediff.repair.quantizers import Quantizer, find_nodes_around

WEIGHTED_OPS = LINEAR_OPS | {"LSTM", "GRU", "RNN", "Attention"}

_PART_OF_A_LAYER = {*MOVES, *ACTIVATIONS, *CONVERSIONS, "Shape"}


@dataclass(frozen=True)
class CountedLayers:
    all: set[Node]
    reduced: set[Node]  # with less precision than float32, so they can move
    outside_int8: set[Node]  # in 16 bits or float to begin with


def count_layers(model: Model, counterparts: Counterparts, quantizers: list[Quantizer]) -> CountedLayers:
    def around(suffix: str) -> set[Node]:
        return find_nodes_around(model.topology, (q for q in quantizers if q.written.dtype.endswith(suffix)))

    coded = QuantizedGraph(model).activation_params
    in_integers = {node for node in counterparts if node.op == "Gather" and node.outputs[0] in coded}
    in_integers |= {n for n in counterparts if is_integer_op(n.op) and n.op != "DynamicQuantizeLinear"}
    with_codes = (
        node for node, found in counterparts.items() if any(s.params for s in found.stored.values())
    )
    opaque = (node for node in counterparts if _has_layers_inside(model.node_proto(node)))
    reduced = around("").union(in_integers, with_codes, opaque)
    weighted = (node for node in counterparts if node.op in WEIGHTED_OPS)
    layers = {node for node in reduced.union(weighted) if node.op not in _PART_OF_A_LAYER}

    weights = {
        node: found.stored.get(WEIGHTS) for node, found in counterparts.items() if node.op in LINEAR_OPS
    }
    with_float_weights = {node for node, stored in weights.items() if stored and not stored.params}
    narrow = around("int8") | {node for node in in_integers if node.op not in WEIGHT_ONLY_OPS}
    in_int8 = narrow - around("int16") - with_float_weights
    return CountedLayers(layers, layers if uses_float16(model) else layers & reduced, layers - in_int8)


def _has_layers_inside(node: onnx.NodeProto) -> bool:
    """The layers in a body can only move together."""
    inner = (step for body in bodies(node) for step in body.node)
    return any(float_op(step.op_type) in WEIGHTED_OPS or _has_layers_inside(step) for step in inner)
