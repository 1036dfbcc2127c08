"""Rewrite integer operators so that x86 computes them exactly."""

import numpy as np

from tracediff.graph.builder import GraphBuilder
from tracediff.graph.model import Model
from tracediff.graph.quantized import find_weight_positions


def prevent_saturation(layer: Model) -> Model:
    """Hold the int8 weights of integer operators as uint8, which gives the same results and cannot saturate."""
    builder, nodes = GraphBuilder(layer), layer.topology.nodes
    for node in nodes:
        positions = [at for at in find_weight_positions(node) if at < len(node.inputs)]
        before = map(layer.constant, node.inputs[: min(positions, default=0)])
        if any(values is not None and values.dtype == np.int8 for values in before):
            continue  # no kernel takes a signed input with unsigned weights
        for at in positions:
            codes = layer.constant(node.inputs[at])
            if len(positions) == 2 and codes is not None and codes.dtype == np.int8:
                unsigned = np.asarray(codes + np.int16(128), np.uint8)
                builder.set_input(node, at, builder.store(f"{node.inputs[at]}::unsigned", unsigned))
    return builder.assemble(list(map(builder.edit, nodes)), layer.topology.outputs)
