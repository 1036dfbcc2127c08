"""Scale each channel of a linear layer's input to fill the range, and divide that out of its weights."""

from collections.abc import Sequence

import numpy as np

from tracediff.base.arrays import Array
from tracediff.base.metrics import by_channel, noise
from tracediff.experiments.calibration import ChannelData
from tracediff.experiments.kernels import is_plain_linear
from tracediff.experiments.onnx_layers import OnnxLayers
from tracediff.experiments.parts import Operator, SharedScale
from tracediff.experiments.plan import FloatInput, Gain, InputGain, Plan, join_plans
from tracediff.experiments.remedies.ranges import set_range
from tracediff.experiments.remedies.weights import requantize
from tracediff.graph.ops import ACTIVATIONS
from tracediff.graph.quantized import BIAS, WEIGHTS
from tracediff.graph.topology import Node

_STRENGTHS = (0.0, 0.25, 0.5, 0.75, 1.0)  # 1 gives every channel the same peak
_MOST_GAIN = 32.0
_EXAMINED_WEIGHTS = 1 << 20


def equalize(layers: OnnxLayers, plan: Plan, scale: SharedScale, least_db: float, is_folded: bool) -> Plan:
    """Equalize a quantized tensor. The layer before applies the gains if `is_folded`, and otherwise a Mul does."""
    (quantizer, *others), topology = scale, layers.model.topology
    now, pair = quantizer.params(plan), layers.wiring[quantizer.name]
    if others or not (now and now.dtype.endswith("int8")) or plan.get(Gain, quantizer.name):
        return Plan()
    results = [reader.outputs[0] for reader in pair.readers]
    consumers = [node for name in results for node in topology.consumers(name) if node.op != "Shape"]
    readers = [
        layers.operator(n) for n in consumers if n.inputs[0] in results and _is_scalable(layers, plan, n)
    ]
    is_direct = all(reader.inputs[0] in pair.writer.outputs for reader in pair.readers)
    is_private = len(topology.consumers(pair.source)) == 1 and {pair.source, *results}.isdisjoint(
        topology.outputs
    )
    if not (readers and is_direct and is_private) or len({reader.op == "Conv" for reader in readers}) > 1:
        return Plan()
    writer = _find_writer(layers, plan, pair.source, readers[0]) if len(readers) == len(consumers) else None
    if bool(writer) != is_folded or not (data := layers.channels(readers[0])):
        return Plan()
    weights = [(reader, layers.exact(plan, reader, WEIGHTS)) for reader in readers]
    if (gain := _choose_gain(data, weights, layers.allows_channel_scales, least_db)) is None:
        return Plan()
    changed = [
        (operator, index) for operator in [*readers, *filter(None, [writer])] for index in operator.known
    ]
    if len(edits := join_plans(requantize(layers, plan, *part) for part in changed)) < len(changed):
        return Plan()
    low, high = quantizer.folded
    ends = max(low, -(data.estimate_reach(-1) * gain).max()), min(high, (data.estimate_reach(1) * gain).max())
    names = tuple(reader.name for reader in readers)
    edits |= Plan([Gain(quantizer.name, tuple(gain.tolist()), names, writer.name if writer else None)])
    return edits | set_range(scale, layers.conventions.format(now.dtype).fit_range(*ends))


def smooth_input(layers: OnnxLayers, plan: Plan, operator: Operator, least_db: float) -> Plan:
    """Scale the channels of a dynamic layer's input, so that a few large ones no longer set its step."""
    layer, name = layers.find_layer(operator.name), operator.name
    if not (operator.is_rebuilt and layers.is_dynamic(layer) and is_plain_linear(layers, operator)):
        return Plan()
    if plan.get(InputGain, name) or plan.get(FloatInput, layer) or not (data := layers.channels(operator)):
        return Plan()
    if (
        gain := _choose_gain(data, [(operator, layers.exact(plan, operator, WEIGHTS))], True, least_db)
    ) is None:
        return Plan()
    return Plan([InputGain(name, tuple(gain.tolist()), (name,))]) | requantize(
        layers, plan, operator, WEIGHTS
    )


def _choose_gain(
    data: ChannelData, readers: Sequence[tuple[Operator, Array]], has_channel_scales: bool, least_db: float
) -> Array | None:
    """Choose the gains that leave least noise in the readers' results, from input and weights together.

    What a gain takes from the input's rounding it adds to the weights', except in a depthwise Conv.
    """
    below, above = data.estimate_reach(-1), data.estimate_reach(1)
    peaks = np.maximum(below, above)
    if not peaks.any() or any(reader.per_input(peaks) is None for reader, _ in readers):
        return None
    # A channel that was quiet in these few samples may not be in others.
    room = peaks.max() / np.maximum(peaks, max(np.median(peaks) / 2, peaks.max() / _MOST_GAIN))

    def estimate_noise(gain: Array) -> float:
        step = ((below * gain).max() + (above * gain).max()) / 255
        return sum(_estimate_noise(*r, gain, step, data.mean_square, has_channel_scales) for r in readers)

    noises = {strength: estimate_noise(room**strength) for strength in _STRENGTHS}
    best = min(noises, key=noises.__getitem__)
    return (room**best).astype(np.float32) if noises[best] < noise(least_db) * noises[0] else None


def _estimate_noise(
    reader: Operator, weights: Array, gain: Array, step: float, mean_square: Array, has_channel_scales: bool
) -> float:
    axis, every = reader.axis or 0, weights.size // _EXAMINED_WEIGHTS + 1

    def sample(values: Array | None) -> Array:
        assert values is not None
        return np.moveaxis(np.broadcast_to(values, weights.shape), axis, 0)[::every]

    scaled = by_channel(sample(weights) / sample(reader.per_input(gain)), 0)[0]
    inputs = by_channel(sample(reader.per_input(mean_square * gain**2)), 0)[0]
    steps = np.abs(scaled).max(axis=1 if has_channel_scales else None) / 127
    return every * float(step**2 * np.sum(scaled**2) + np.sum(steps**2 * inputs.sum(axis=1)))


def _is_scalable(layers: OnnxLayers, plan: Plan, node: Node) -> bool:
    operator = layers.operator(node)
    if not operator.is_linear or node.op == "ConvTranspose" or layers.is_replaced(plan, operator):
        return False
    return len(operator.known) == len(operator.parameters) and not layers.model.attributes(node).get("transA")


def _find_writer(layers: OnnxLayers, plan: Plan, tensor: str, reader: Operator) -> Operator | None:
    """Find the linear layer that computes this tensor alone, with at most a Relu after it."""
    topology = layers.model.topology
    if topology.op(tensor) in ACTIVATIONS - {"Clip"}:
        tensor = topology.producers[tensor].inputs[0]
    node = topology.producers.get(tensor)
    is_alone = len(topology.consumers(tensor)) == 1 and tensor not in topology.outputs
    if not (node and is_alone and _is_scalable(layers, plan, node)) or (node.op == "Conv") != (
        reader.op == "Conv"
    ):
        return None
    held = (operator := layers.operator(node)).parameters
    channels = held[WEIGHTS].shape[operator.axis or 0]
    has_fitting_bias = np.prod(held[BIAS].shape) == channels if BIAS in held else not any(node.inputs[BIAS:])
    return operator if has_fitting_bias else None
