"""Remedies for what follows a model's last layers with weights, such as a detector's decoding of its boxes."""

from tracediff.experiments.layers import Layers
from tracediff.experiments.plan import FloatDecoder, InFloat, Plan, SplitOutput


def decode_in_float(layers: Layers, plan: Plan, layer: str, _: float) -> Plan:
    """Take the whole decoder from the float model, if the layer is a part of it."""
    if (
        layer not in layers.decoder
        or plan.get(InFloat, layer)
        or not any(map(layers.is_quantized, layers.decoder))
    ):
        return Plan()
    return Plan(FloatDecoder(name) for name in layers.decoder if not plan.get(InFloat, name))


def split_concat(layers: Layers, plan: Plan, layer: str, _: float) -> Plan:
    """Drop an output's Concat, so that boxes and scores no longer share a scale."""
    topology, nodes = layers.setup.topology, layers.setup.computing_nodes(layer)
    is_last = (
        layer in topology.outputs and not topology.consumers(layer) and [n.op for n in nodes] == ["Concat"]
    )
    if not is_last or plan.get(InFloat, layer) or not layers.is_quantized(layer):
        return Plan()
    parts = nodes[0].inputs
    is_apart = len(set(parts).difference(topology.outputs, topology.inputs)) == len(parts) > 1
    return Plan([SplitOutput(layer)] if is_apart and layers.setup.shapes.keys() >= set(parts) else [])
