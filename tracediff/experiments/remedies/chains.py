"""Remedies for runs of layers without weights: the chains that runtimes fuse, and a detector's decoding."""

from tracediff.experiments.formats import Format
from tracediff.experiments.layers import Layers
from tracediff.experiments.onnx_layers import OnnxLayers
from tracediff.experiments.parts import SharedScale
from tracediff.experiments.plan import FloatDecoder, InFloat, Plan, Range, SplitOutput, Weights
from tracediff.graph.ops import ACTIVATIONS, MOVES

_FUSED = {"Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Neg", "Abs", "Reciprocal", "Exp", "Log", "Max", "Min"}
_FUSED |= {"Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Erf", "Gelu", "LeakyRelu", "PRelu", "Elu"}
_FUSED |= {"Softplus", "Mish", "Selu", "Swish", "QuickGelu", "FastGelu", "BiasGelu", *ACTIVATIONS}
_FUSED |= {"Softmax", "LogSoftmax", "ReduceMean", "ReduceL2", "Where", "Cast", "Shape", *MOVES}


def fuse_chain(
    layers: OnnxLayers, plan: Plan, scale: SharedScale, least_db: float, is_after_conv: bool
) -> Plan:
    """Remove a quantizer that no Conv, MatMul, pool or output reads. Its readers get their exact constants."""
    topology, pairs = layers.model.topology, [layers.wiring[quantizer.name] for quantizer in scale]
    writers = [node for pair in pairs for node in pair.find_producers(topology)]
    readers = [node for pair in pairs for node in pair.find_consumers(topology)]
    ends = {layers.find_quantizer(name) for name in topology.outputs}
    is_inner = pairs[0].source not in topology.inputs and ends.isdisjoint(scale)
    if (
        not (scale[0].params(plan) and is_inner)
        or not all(node.op in _FUSED or "Normalization" in node.op for node in readers)
        or any("Conv" in node.op for node in writers) != is_after_conv
    ):
        return Plan()
    exact = (
        Weights(operator.name, index, Format())
        for operator in map(layers.operator, readers)
        for index in operator.known
        if layers.format(plan, operator, index) != Format()
    )
    return Plan([*(Range(quantizer.name) for quantizer in scale), *exact])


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
