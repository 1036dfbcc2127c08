"""Scale each channel of a linear layer's input to fill the range, and divide that out of its weights."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tracediff.graph.ops import ACTIVATIONS
from tracediff.graph.quantized import BIAS, WEIGHTS
from tracediff.graph.topology import Node
from tracediff.numerics.metrics import by_channel, noise
from tracediff.repair.analysis import Analysis
from tracediff.repair.calibration import ChannelData, fit_range
from tracediff.repair.counterparts import FloatCounterpart
from tracediff.repair.plan import Gain, Plan
from tracediff.repair.quantizers import Group, Quantizer
from tracediff.repair.weights import allows_channel_scales, requantize
from tracediff.support.arrays import Array

_STRENGTHS = (0.0, 0.25, 0.5, 0.75, 1.0)  # 1 gives every channel the same peak
_MOST_GAIN = 32.0
_EXAMINED_WEIGHTS = 1 << 20


def choose_gain(
    data: ChannelData, readers: Sequence[FloatCounterpart], has_channel_scales: bool, least_db: float
) -> Array | None:
    """Choose the gains that leave least noise in the readers' results, from input and weights together.

    What a gain takes from the input's rounding it adds to the weights', except in a depthwise Conv.
    """
    below, above = data.estimate_reach(-1), data.estimate_reach(1)
    peaks = np.maximum(below, above)
    if not peaks.any() or any(reader.per_input(peaks) is None for reader in readers):
        return None
    # A channel that was quiet in these few samples may not be in others.
    room = peaks.max() / np.maximum(peaks, max(np.median(peaks) / 2, peaks.max() / _MOST_GAIN))

    def estimate_noise(gain: Array) -> float:
        step = ((below * gain).max() + (above * gain).max()) / 255
        return sum(_estimate_noise(r, gain, step, data.mean_square, has_channel_scales) for r in readers)

    noises = {strength: estimate_noise(room**strength) for strength in _STRENGTHS}
    best = min(noises, key=noises.__getitem__)
    return (room**best).astype(np.float32) if noises[best] < noise(least_db) * noises[0] else None


def _estimate_noise(
    reader: FloatCounterpart, gain: Array, step: float, mean_square: Array, has_channel_scales: bool
) -> float:
    weights, axis = reader.exact[WEIGHTS], reader.axis or 0
    every = weights.size // _EXAMINED_WEIGHTS + 1

    def sample(values: Array | None) -> Array:
        assert values is not None
        return np.moveaxis(np.broadcast_to(values, weights.shape), axis, 0)[::every]

    scaled = by_channel(sample(weights) / sample(reader.per_input(gain)), 0)[0]
    inputs = by_channel(sample(reader.per_input(mean_square * gain**2)), 0)[0]
    steps = np.abs(scaled).max(axis=1 if has_channel_scales else None) / 127
    return every * float(step**2 * np.sum(scaled**2) + np.sum(steps**2 * inputs.sum(axis=1)))


def equalize(analysis: Analysis, plan: Plan, group: Group, least_db: float, is_folded: bool) -> Plan:
    """The layer before applies the gains if it is linear and `is_folded`. Otherwise it takes a Mul."""
    (quantizer, *others), topology = group, analysis.topology
    now, results = plan.params_of(quantizer), [reader.outputs[0] for reader in quantizer.readers]
    if others or not (now and now.dtype.endswith("int8")) or quantizer in plan.gains:
        return Plan()
    consumers = [node for name in results for node in topology.consumers(name) if node.op != "Shape"]
    readers = [node for node in consumers if _is_scalable(analysis, plan, node) and node.inputs[0] in results]
    is_direct = all(reader.inputs[0] in quantizer.writer.outputs for reader in quantizer.readers)
    is_private = len(topology.consumers(quantizer.source)) == 1
    is_private &= {quantizer.source, *results}.isdisjoint(topology.outputs)
    if not (readers and is_direct and is_private) or len({node.op == "Conv" for node in readers}) > 1:
        return Plan()
    writer = _find_writer(analysis, plan, quantizer, readers[0]) if readers == consumers else None
    if bool(writer) != is_folded or not (data := analysis.channels(readers[0])):
        return Plan()
    counterparts = [replace(analysis.counterparts[n], exact=plan.exact(analysis, n)) for n in readers]
    if (gain := choose_gain(data, counterparts, allows_channel_scales(analysis), least_db)) is None:
        return Plan()

    rescaled = {
        node: {**held.exact, WEIGHTS: held.exact[WEIGHTS] / held.per_input(gain)}
        for node, held in zip(readers, counterparts, strict=True)
    }
    if writer:
        spread = {WEIGHTS: analysis.counterparts[writer].per_output(gain), BIAS: gain}
        rescaled[writer] = {at: values * spread[at] for at, values in plan.exact(analysis, writer).items()}
    found = {
        (n, at): requantize(analysis, plan, (n, at), v) for n in rescaled for at, v in rescaled[n].items()
    }
    operands = {slot: stored for slot, stored in found.items() if stored}
    if len(operands) < len(found):
        return Plan()
    low, high = analysis.folded_bounds(quantizer)
    ends = max(low, -(data.estimate_reach(-1) * gain).max()), min(high, (data.estimate_reach(1) * gain).max())
    factors = gain.reshape(-1, *[1] * (counterparts[0].exact[WEIGHTS].ndim - 2))
    return Plan(
        {quantizer: fit_range(*ends, now.dtype, analysis.rules)},
        operands,
        {quantizer: Gain(factors, frozenset(readers), is_folded)},
        rescaled,
    )


def _is_scalable(analysis: Analysis, plan: Plan, node: Node) -> bool:
    counterpart = analysis.counterparts.get(node)
    if not counterpart or counterpart.axis is None or node.op == "ConvTranspose" or node in plan.moved:
        return False
    is_known = counterpart.stored.keys() == counterpart.exact.keys()
    return is_known and not analysis.model.attributes(node).get("transA")


def _find_writer(analysis: Analysis, plan: Plan, quantizer: Quantizer, reader: Node) -> Node | None:
    """Find the linear layer that computes this tensor alone, with at most a Relu after it."""
    topology, tensor = analysis.topology, quantizer.source
    if topology.op(tensor) in ACTIVATIONS - {"Clip"}:
        tensor = topology.producers[tensor].inputs[0]
    node = topology.producers.get(tensor)
    is_alone = len(topology.consumers(tensor)) == 1 and tensor not in topology.outputs
    if not (node and is_alone and _is_scalable(analysis, plan, node)) or (node.op == "Conv") != (
        reader.op == "Conv"
    ):
        return None
    exact = plan.exact(analysis, node)
    channels = exact[WEIGHTS].shape[analysis.counterparts[node].axis or 0]
    has_fitting_bias = exact[BIAS].size == channels if BIAS in exact else not any(node.inputs[BIAS:])
    return node if has_fitting_bias else None
