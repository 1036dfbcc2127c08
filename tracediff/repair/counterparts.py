"""What each node of a quantized model should hold, according to the float model.

A quantizer may have folded BatchNorms, biases and activations into a node, and equalized its channels.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from tracediff.graph.model import Model
from tracediff.graph.ops import ACTIVATIONS, CONVERSIONS, LINEAR_OPS
from tracediff.graph.quantized import BIAS, WEIGHTS, QuantizedGraph, StoredValue
from tracediff.graph.topology import Node, Topology
from tracediff.numerics.gains import fit_gains
from tracediff.numerics.metrics import snr_between
from tracediff.runners.float_model import FloatModel
from tracediff.support.arrays import Array

_FOLDED = {*ACTIVATIONS, "BatchNormalization", "Add", "Mul", "Identity", "Dropout"}
_PASSES_GAIN = {*CONVERSIONS, *ACTIVATIONS, "LeakyRelu", "PRelu", "Pad", "Flatten", "Reshape", "Identity"}
_PASSES_GAIN |= {"MaxPool", "AveragePool", "GlobalAveragePool", "ReduceMean"}
_CLEAR_DB = 6.0
_SLIGHT_DB = 3.0


@dataclass(frozen=True, eq=False)
class FloatCounterpart:
    """The float nodes and unquantized weights that one node of the quantized model stands for."""

    nodes: tuple[Node, ...]  # the float nodes that it stands for; the first has its operator
    stored: Mapping[int, StoredValue]  # by index among its inputs
    exact: Mapping[int, Array]  # the same without quantization, where the float model tells
    axis: int | None = None  # of the output channels in its weights, for a linear layer
    groups: int = 1
    bounds: tuple[float, float] = (-np.inf, np.inf)  # of a Relu or Clip that only its output's range applies

    def per_output(self, values: Array) -> Array:
        """Reshape one value for each output channel, so that it broadcasts against the weights."""
        shape = [1] * self.stored[WEIGHTS].values.ndim
        shape[self.axis or 0] = -1
        return values.reshape(shape)

    def per_input(self, values: Array) -> Array | None:
        """Reshape one value for each input channel likewise. None if their number does not fit."""
        shape = self.stored[WEIGHTS].values.shape
        if self.axis is None or values.size != shape[1 - self.axis] * self.groups:
            return None
        if self.axis == 0:
            values = values.reshape(self.groups, -1).repeat(shape[0] // self.groups, axis=0)
        return values.reshape(-1, 1 if self.axis else shape[1], *[1] * (len(shape) - 2))


Counterparts = dict[Node, FloatCounterpart]
Equalized = tuple[Counterparts, dict[str, Array]]  # the rescaled layers; each tensor's gain


def find_counterparts(float_model: Model, model: Model, names: Mapping[str, str]) -> Counterparts:
    """Find each computing node's counterpart. `names` gives the float model's name for each node's result."""
    topology = model.topology
    named = {(node.name, node.op): node for node in float_model.topology.nodes if node.name}
    counterparts = {}
    for node in topology.nodes:
        if node.op in CONVERSIONS or not topology.operands(node):
            continue
        nodes = _find_folded_nodes(float_model, names.get(node.outputs[0], ""), node.op)
        if not nodes and (node.name, node.op) in named:
            nodes = (named[node.name, node.op],)
        counterparts[node] = _make_counterpart(float_model, model, node, nodes)
    return counterparts


def compute_constant(model: Model, name: str) -> Array | None:
    """Read a constant, or compute it where nodes do, as for a reshaped bias. None for an activation."""
    if not name or name in model.topology.activations:
        return None
    value = model.constant(name)
    if value is None and name in model.topology.producers:
        return FloatModel(model).run_part([name], {})[name]
    return value


def activation_bounds(model: Model, node: Node) -> tuple[float, float]:
    """The inputs beyond which the node's result no longer changes."""
    given = {key: value for key, value in model.attributes(node).items() if isinstance(value, float)}
    if node.op == "HardSigmoid" and (alpha := given.get("alpha", 0.2)) > 0:
        return -given.get("beta", 0.5) / alpha, (1 - given.get("beta", 0.5)) / alpha
    if node.op == "Clip":
        ends = zip(("min", "max"), node.inputs[1:], strict=False)
        graph = QuantizedGraph(model)
        given |= {end: value.values.item() for end, name in ends if (value := graph.stored_value(name))}
        return given.get("min", -np.inf), given.get("max", np.inf)
    return 0.0 if node.op == "Relu" else -np.inf, np.inf


def _find_folded_nodes(float_model: Model, tensor: str, op: str) -> tuple[Node, ...]:
    """Find the chain of float nodes that starts with the operator `op` and ends at `tensor`."""
    topology, nodes = float_model.topology, list[Node]()
    while node := topology.producers.get(tensor):
        nodes.insert(0, node)
        if node.op == op or (node.op, op) == ("MatMul", "Gemm"):
            return tuple(nodes)
        if node.op not in _FOLDED or len(topology.operands(node)) != 1:
            break
        (tensor,) = topology.operands(node)
    return ()


def _make_counterpart(
    float_model: Model, model: Model, node: Node, nodes: tuple[Node, ...]
) -> FloatCounterpart:
    operands = {index: QuantizedGraph(model).stored_value(name) for index, name in enumerate(node.inputs)}
    stored = {index: found for index, found in operands.items() if found and found.values.dtype.kind == "f"}
    counterpart = FloatCounterpart(nodes, stored, {})
    for step in nodes[1:]:
        if step.op in ACTIVATIONS:
            counterpart = replace(counterpart, bounds=activation_bounds(float_model, step))
    if not nodes or not stored:
        return counterpart
    found = {index: compute_constant(float_model, name) for index, name in enumerate(nodes[0].inputs)}
    exact = {index: values for index, values in found.items() if values is not None}
    if (axis := _find_output_axis(model, node, stored)) is not None and WEIGHTS in exact:
        attributes = model.attributes(node)
        counterpart = replace(counterpart, axis=axis, groups=int(str(attributes.get("group", 1))))
        if bool(attributes.get("transB")) != bool(float_model.attributes(nodes[0]).get("transB")):
            exact[WEIGHTS] = exact[WEIGHTS].T
        has_same_shape = exact[WEIGHTS].shape == stored[WEIGHTS].values.shape
        exact = _fold(float_model, counterpart, exact) if has_same_shape else {}
        if BIAS in exact and BIAS not in operands and node.op != "MatMul":  # the bias may have been lost
            stored[BIAS] = StoredValue(np.zeros_like(exact[BIAS]))
    elif any(step.op not in ACTIVATIONS for step in nodes[1:]):
        return counterpart
    fitting = [index for index in exact if index in stored and exact[index].size == stored[index].values.size]
    shaped = {index: exact[index].reshape(stored[index].values.shape) for index in fitting}
    return replace(counterpart, exact={index: values.astype(np.float32) for index, values in shaped.items()})


def _find_output_axis(model: Model, node: Node, stored: Mapping[int, StoredValue]) -> int | None:
    """Find the weights' axis, 0 or 1, on which each output channel has one slice to itself."""
    if node.op not in LINEAR_OPS or WEIGHTS not in stored:
        return None
    is_grouped_transpose = node.op == "ConvTranspose" and model.attributes(node).get("group", 1) != 1
    is_batched = "Conv" not in node.op and stored[WEIGHTS].values.ndim != 2
    return None if is_grouped_transpose or is_batched else QuantizedGraph(model).output_axis(node) % 2


def _fold(float_model: Model, counterpart: FloatCounterpart, exact: Mapping[int, Array]) -> dict[int, Array]:
    """Fold the factors and shifts of the counterpart's later nodes into the weights and bias."""
    weights = exact[WEIGHTS]
    channels = weights.shape[counterpart.axis or 0]
    bias = exact.get(BIAS, np.zeros(channels, np.float32))
    for node in counterpart.nodes[1:]:
        found = (compute_constant(float_model, name) for name in node.inputs)
        constants = [values.ravel() for values in found if values is not None]
        if any(values.size not in (1, channels) for values in [bias, *constants]):
            return {}
        factor, shift = np.ones(1, np.float32), np.zeros(1, np.float32)
        if node.op == "BatchNormalization":
            scale, offset, mean, variance = constants
            factor = scale / np.sqrt(variance + np.array(float_model.attributes(node).get("epsilon", 1e-5)))
            shift = offset - mean * factor
        elif node.op == "Mul":
            (factor,) = constants
        elif node.op == "Add":
            (shift,) = constants
        weights, bias = weights * counterpart.per_output(factor), bias.ravel() * factor + shift
    return {WEIGHTS: weights, BIAS: bias} if bias.any() or BIAS in counterpart.stored else {WEIGHTS: weights}


def undo_equalization(topology: Topology, counterparts: Counterparts) -> Equalized:
    """Rescale the float weights by the gains of an equalized model, which are recovered from its weights.

    Equalization multiplies a layer's output channels by gains that a later layer divides out. Restoring either
    layer alone from the float model would break the pair. A gain that nothing undoes is a fault, and is not kept.
    """
    layers, gains = dict[Node, FloatCounterpart](), dict[str, Array]()
    for node, counterpart in counterparts.items():
        if node in layers or not _is_linear(counterpart):
            continue
        scaled, gain = _fit_output_gain(counterpart)
        has_gain = _weights_db(scaled) > _weights_db(counterpart) + _CLEAR_DB
        if has_gain and (rest := _follow_gain(topology, counterparts, node, gain)):
            layers |= {node: scaled} | rest[0]
            gains |= rest[1]
    return counterparts | layers, gains


def _follow_gain(topology: Topology, counterparts: Counterparts, node: Node, gain: Array) -> Equalized | None:
    """Rescale the layers after `node`. None unless every path from it divides `gain` out again."""
    layers, gains = dict[Node, FloatCounterpart](), {node.outputs[0]: gain}
    if node.outputs[0] in topology.outputs:
        return None
    for reader in topology.consumers(node.outputs[0]):
        counterpart, passed = counterparts.get(reader), gain
        if counterpart and _is_linear(counterpart) and (spread := counterpart.per_input(gain)) is not None:
            exact = {**counterpart.exact, WEIGHTS: counterpart.exact[WEIGHTS] / spread}
            undoing = replace(counterpart, exact=exact)
            scaled, passed = _fit_output_gain(undoing)
            needed_db = max(_weights_db(scaled) - _CLEAR_DB, _weights_db(counterpart) + _SLIGHT_DB)
            if _weights_db(undoing) > needed_db:
                layers[reader] = undoing
                continue
            layers[reader] = scaled
        elif reader.op not in _PASSES_GAIN:
            return None
        if (rest := _follow_gain(topology, counterparts, reader, passed)) is None:
            return None
        layers |= rest[0]
        gains |= rest[1]
    return layers, gains


def _is_linear(counterpart: FloatCounterpart) -> bool:
    return counterpart.axis is not None and WEIGHTS in counterpart.exact


def _weights_db(counterpart: FloatCounterpart) -> float:
    return snr_between(counterpart.stored[WEIGHTS].values, counterpart.exact[WEIGHTS])


def _fit_output_gain(counterpart: FloatCounterpart) -> tuple[FloatCounterpart, Array]:
    gain = fit_gains(counterpart.exact[WEIGHTS], counterpart.stored[WEIGHTS].values, counterpart.axis or 0)
    gain = np.where(np.isfinite(gain) & (gain > 0), gain, 1).astype(np.float32)
    spread = counterpart.per_output(gain)
    scaled = {at: values * (gain if at == BIAS else spread) for at, values in counterpart.exact.items()}
    return replace(counterpart, exact=scaled), gain
