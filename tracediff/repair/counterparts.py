"""What each node of a quantized model should hold, according to the float model.

A quantizer may have folded BatchNorms, biases and activations into a node, and equalized its channels.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from tracediff.graph.model import Model
from tracediff.graph.ops import ACTIVATIONS, CONVERSIONS, LINEAR_OPS
from tracediff.graph.quantized import BIAS, WEIGHTS, QuantizedGraph, StoredValue
from tracediff.graph.topology import Node
from tracediff.runners.float_model import FloatModel
from tracediff.support.arrays import Array

_FOLDED = {*ACTIVATIONS, "BatchNormalization", "Add", "Mul", "Identity", "Dropout"}


@dataclass(frozen=True, eq=False)
class FloatCounterpart:
    """One node of the quantized model."""

    nodes: tuple[Node, ...]  # the float nodes that it stands for; the first has its operator
    stored: Mapping[int, StoredValue]  # by place among its inputs
    exact: Mapping[int, Array]  # the same without quantization, where the float model tells
    axis: int | None = None  # of the output channels in its weights, for a linear layer
    groups: int = 1
    bounds: tuple[float, float] = (-np.inf, np.inf)  # of a Relu or Clip that only its output's range applies

    def per_output(self, values: Array) -> Array:
        """One value for each output channel, made to broadcast against the weights."""
        shape = [1] * self.stored[WEIGHTS].values.ndim
        shape[self.axis or 0] = -1
        return values.reshape(shape)

    def per_input(self, values: Array) -> Array | None:
        """Likewise for each input channel; None if their number does not fit."""
        shape = self.stored[WEIGHTS].values.shape
        if self.axis is None or values.size != shape[1 - self.axis] * self.groups:
            return None
        if self.axis == 0:
            values = values.reshape(self.groups, -1).repeat(shape[0] // self.groups, axis=0)
        return values.reshape(-1, 1 if self.axis else shape[1], *[1] * (len(shape) - 2))


def find_counterparts(
    float_model: Model, model: Model, names: Mapping[str, str]
) -> dict[Node, FloatCounterpart]:
    """`names` gives the float model's name for each node's result."""
    topology = model.topology
    named = {(node.name, node.op): node for node in float_model.topology.nodes if node.name}
    counterparts = {}
    for node in topology.nodes:
        if node.op in CONVERSIONS or not topology.operands(node):
            continue
        nodes = _folded_into(float_model, names.get(node.outputs[0], ""), node.op)
        if not nodes and (node.name, node.op) in named:
            nodes = (named[node.name, node.op],)
        counterparts[node] = _original(float_model, model, node, nodes)
    return counterparts


def constant_value(model: Model, name: str) -> Array | None:
    """Also for a constant that nodes compute, such as a reshaped bias."""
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
        given |= {
            end: v.values.item() for end, name in ends if (v := QuantizedGraph(model).stored_value(name))
        }
        return given.get("min", -np.inf), given.get("max", np.inf)
    return 0.0 if node.op == "Relu" else -np.inf, np.inf


def _folded_into(float_model: Model, tensor: str, op: str) -> tuple[Node, ...]:
    """The float nodes from one with the operator `op` to `tensor`."""
    topology, nodes = float_model.topology, list[Node]()
    while node := topology.producers.get(tensor):
        nodes.insert(0, node)
        if node.op == op or (node.op, op) == ("MatMul", "Gemm"):
            return tuple(nodes)
        if node.op not in _FOLDED or len(topology.operands(node)) != 1:
            break
        (tensor,) = topology.operands(node)
    return ()


def _original(float_model: Model, model: Model, node: Node, nodes: tuple[Node, ...]) -> FloatCounterpart:
    held = {place: QuantizedGraph(model).stored_value(name) for place, name in enumerate(node.inputs)}
    stored = {place: found for place, found in held.items() if found and found.values.dtype.kind == "f"}
    counterpart = FloatCounterpart(nodes, stored, {})
    for step in nodes[1:]:
        if step.op in ACTIVATIONS:
            counterpart = replace(counterpart, bounds=activation_bounds(float_model, step))
    if not nodes or not stored:
        return counterpart
    found = {place: constant_value(float_model, name) for place, name in enumerate(nodes[0].inputs)}
    exact = {place: values for place, values in found.items() if values is not None}
    if (axis := _output_axis(model, node, stored)) is not None and WEIGHTS in exact:
        attributes = model.attributes(node)
        counterpart = replace(counterpart, axis=axis, groups=int(str(attributes.get("group", 1))))
        if bool(attributes.get("transB")) != bool(float_model.attributes(nodes[0]).get("transB")):
            exact[WEIGHTS] = exact[WEIGHTS].T
        exact = (
            _fold(float_model, counterpart, exact)
            if exact[WEIGHTS].shape == stored[WEIGHTS].values.shape
            else {}
        )
        if BIAS in exact and BIAS not in held and node.op != "MatMul":  # the bias may have been lost
            stored[BIAS] = StoredValue(np.zeros_like(exact[BIAS]))
    elif any(step.op not in ACTIVATIONS for step in nodes[1:]):
        return counterpart
    fitting = [place for place in exact if place in stored and exact[place].size == stored[place].values.size]
    shaped = {place: exact[place].reshape(stored[place].values.shape) for place in fitting}
    return replace(counterpart, exact={place: values.astype(np.float32) for place, values in shaped.items()})


def _output_axis(model: Model, node: Node, stored: Mapping[int, StoredValue]) -> int | None:
    """0 or 1, where each output channel has one slice of the weights to itself."""
    if node.op not in LINEAR_OPS or WEIGHTS not in stored:
        return None
    is_grouped_transpose = node.op == "ConvTranspose" and model.attributes(node).get("group", 1) != 1
    is_batched = "Conv" not in node.op and stored[WEIGHTS].values.ndim != 2
    return None if is_grouped_transpose or is_batched else QuantizedGraph(model).output_axis(node) % 2


def _fold(float_model: Model, counterpart: FloatCounterpart, exact: Mapping[int, Array]) -> dict[int, Array]:
    """The weights and bias, with the factors and shifts of the later nodes in them."""
    weights = exact[WEIGHTS]
    channels = weights.shape[counterpart.axis or 0]
    bias = exact.get(BIAS, np.zeros(channels, np.float32))
    for node in counterpart.nodes[1:]:
        found = (constant_value(float_model, name) for name in node.inputs)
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
