"""Take the quantizers out of chains that runtimes fuse: a layer with its bias, activation, residual or norm."""

from tracediff.experiments.formats import Format
from tracediff.experiments.onnx_layers import OnnxLayers
from tracediff.experiments.parts import SharedScale
from tracediff.experiments.plan import Plan, Range, Weights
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
