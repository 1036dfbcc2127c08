"""Rewrite integer operators so that x86 computes them exactly."""

from functools import partial

import numpy as np

from tracediff.base.arrays import Array
from tracediff.graph.builder import GraphBuilder
from tracediff.graph.model import Model
from tracediff.graph.ops import DEQUANTIZE, LINEAR_OPS
from tracediff.graph.quantized import WEIGHTS, find_weight_positions
from tracediff.graph.topology import Node


def _gives_weights(model: Model, node: Node) -> bool:
    readers = model.topology.consumers(node.outputs[0]) if node.op == DEQUANTIZE else ()
    return any(reader.op in LINEAR_OPS and reader.input(WEIGHTS) == node.outputs[0] for reader in readers)


def _store_unsigned(builder: GraphBuilder, name: str, codes: Array | None) -> str:
    return builder.store(f"{name}::unsigned", np.asarray(np.asarray(codes, np.int16) + 128, np.uint8))


def prevent_saturation(layer: Model) -> Model:
    """Hold the int8 weights of linear operators as uint8, which gives the same results and cannot saturate."""
    builder, nodes = GraphBuilder(layer), layer.topology.nodes
    for node in nodes:
        positions = [at for at in find_weight_positions(node) if at < len(node.inputs)]
        before = map(layer.constant, node.inputs[: min(positions, default=0)])
        if any(values is not None and values.dtype == np.int8 for values in before):
            continue  # no kernel takes a signed input with unsigned weights
        for at in positions:
            codes = layer.constant(node.inputs[at])
            if len(positions) == 2 and codes is not None and codes.dtype == np.int8:
                builder.set_input(node, at, _store_unsigned(builder, node.inputs[at], codes))
    for node in filter(partial(_gives_weights, layer), nodes):
        codes = layer.constant(node.inputs[0])
        if (
            codes is not None
            and codes.dtype == np.int8
            and (scale := layer.constant(node.inputs[1])) is not None
        ):
            zero = layer.constant(node.inputs[2]) if node.input(2) else np.zeros(scale.shape, np.int8)
            for at, values in {0: codes, 2: zero}.items():
                builder.set_input(node, at, _store_unsigned(builder, f"{node.outputs[0]}::{at}", values))
    return builder.assemble(list(map(builder.edit, nodes)), layer.topology.outputs)
