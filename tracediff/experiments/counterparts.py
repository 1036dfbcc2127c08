"""What each node of a quantized ONNX model should hold, according to the float model.

A quantizer may have folded BatchNorms, biases and activations into a node, and equalized its channels.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from onnx import helper

from tracediff.backends.float_model import compute_constant
from tracediff.base import thresholds
from tracediff.base.arrays import Array, Shape
from tracediff.base.metrics import fit_gains, snr_between
from tracediff.experiments.layers import read_constant
from tracediff.experiments.parts import UNBOUNDED, Bounds, Operator, Parameter
from tracediff.graph.model import Model
from tracediff.graph.ops import ACTIVATIONS, CONVERSIONS, LINEAR_OPS
from tracediff.graph.quantized import BIAS, WEIGHTS, QuantizedGraph
from tracediff.graph.topology import Node, Topology

_FOLDED = {*ACTIVATIONS, "BatchNormalization", "Add", "Mul", "Identity", "Dropout"}
_PASSES_GAIN = {*CONVERSIONS, *ACTIVATIONS, "LeakyRelu", "PRelu", "Pad", "Flatten", "Reshape", "Identity"}
_PASSES_GAIN |= {"MaxPool", "AveragePool", "GlobalAveragePool", "ReduceMean"}
_SLIGHT_DB = 3.0
_PROBED_CHANNELS, _ALL = 32, slice(None)

Readers = dict[int, Callable[[], Array]]  # of a node's constants, by index


def find_counterpart(
    float_model: Model, graph: QuantizedGraph, node: Node, name: str, source: str
) -> Operator:
    """Describe a computing node. `name` and `source` are the float model's for its result and its first input."""
    nodes = _find_folded_nodes(float_model.topology, name, node.op)
    if not nodes and node.name:
        nodes = tuple(n for n in float_model.topology.nodes if (n.name, n.op) == (node.name, node.op))[-1:]
    stored = {index: held for index, given in enumerate(node.inputs) if (held := _find_stored(graph, given))}
    bounds = [activation_bounds(float_model, step) for step in nodes[1:] if step.op in ACTIVATIONS]
    operator = Operator(name, node.op, source, nodes, stored, bounds=bounds[-1] if bounds else UNBOUNDED)
    if not nodes or not stored:
        return operator
    found = {index: _find_shape(float_model, given) for index, given in enumerate(nodes[0].inputs)}
    shapes = {index: shape for index, shape in found.items() if shape is not None}
    exact: Readers = {index: partial(read_constant, float_model, nodes[0].inputs[index]) for index in shapes}
    if (axis := _find_output_axis(graph, node, stored)) is not None and WEIGHTS in exact:
        given = graph.model.attributes(node)
        operator = replace(operator, axis=axis, groups=given.get("group", 1))
        is_turned = bool(given.get("transB")) != bool(float_model.attributes(nodes[0]).get("transB"))
        fits = shapes[WEIGHTS][:: -1 if is_turned else 1] == stored[WEIGHTS].shape
        exact = _fold(float_model, operator, exact, is_turned) if fits else {}
        shapes |= {BIAS: exact[BIAS]().shape} if BIAS in exact else {}
        if BIAS in exact and len(node.inputs) <= BIAS and node.op != "MatMul":  # the bias may have been lost
            stored[BIAS] = Parameter(
                shapes[BIAS], stored[WEIGHTS].dtype, None, partial(np.zeros, shapes[BIAS], np.float32)
            )
    elif any(step.op not in ACTIVATIONS for step in nodes[1:]):
        return operator
    for index in exact.keys() & stored.keys():
        if math.prod(shapes[index]) == math.prod(stored[index].shape):
            stored[index] = replace(
                stored[index], read_exact=partial(_read_as, exact[index], stored[index].shape)
            )
    return operator


def activation_bounds(model: Model, node: Node) -> Bounds:
    """Find the inputs beyond which the node's result no longer changes."""
    given = {key: value for key, value in model.attributes(node).items() if isinstance(value, float)}
    if node.op == "HardSigmoid" and (alpha := given.get("alpha", 0.2)) > 0:
        return -given.get("beta", 0.5) / alpha, (1 - given.get("beta", 0.5)) / alpha
    if node.op == "Clip":
        ends = zip(("min", "max"), node.inputs[1:], strict=False)
        graph = QuantizedGraph(model)
        given |= {end: value.values.item() for end, name in ends if (value := graph.stored_value(name))}
        return given.get("min", -np.inf), given.get("max", np.inf)
    return 0.0 if node.op == "Relu" else -np.inf, np.inf


def _find_stored(graph: QuantizedGraph, name: str) -> Parameter | None:
    """Describe a constant of real values, whether it is stored as floats, as codes, or behind Q/DQ."""
    tensor = graph.model.stored.get(graph.topology.origin(name, {*CONVERSIONS, "Cast", "Identity"}))
    if tensor is None:
        return None
    node = graph.producer(name, {"Cast"})
    params = graph.params(node) if node and node.op in CONVERSIONS else None
    if params is None and helper.tensor_dtype_to_np_dtype(tensor.data_type).kind != "f":
        return None

    def read() -> Array:
        held = graph.stored_value(name)
        return held.values if held else read_constant(graph.model, name)

    return Parameter(tuple(tensor.dims), graph.find_real_type(name), params, read)


def _find_shape(model: Model, name: str) -> Shape | None:
    if name in model.stored and name not in model.topology.activations:
        return tuple(model.stored[name].dims)
    return None if (values := compute_constant(model, name)) is None else values.shape


def _read_as(read: Callable[[], Array], shape: Shape) -> Array:
    return read().reshape(shape).astype(np.float32, copy=False)


def _find_folded_nodes(topology: Topology, tensor: str, op: str) -> tuple[Node, ...]:
    """Find the chain of float nodes that starts with the operator `op` and ends at `tensor`."""
    nodes = list[Node]()
    while node := topology.producers.get(tensor):
        nodes.insert(0, node)
        if node.op == op or (node.op, op) == ("MatMul", "Gemm"):
            return tuple(nodes)
        if node.op not in _FOLDED or len(topology.operands(node)) != 1:
            break
        (tensor,) = topology.operands(node)
    return ()


def _find_output_axis(graph: QuantizedGraph, node: Node, stored: Mapping[int, Parameter]) -> int | None:
    """Find the weights' axis, 0 or 1, on which each output channel has one slice to itself."""
    if node.op not in LINEAR_OPS or WEIGHTS not in stored:
        return None
    is_grouped_transpose = node.op == "ConvTranspose" and graph.model.attributes(node).get("group", 1) != 1
    is_batched = "Conv" not in node.op and len(stored[WEIGHTS].shape) != 2
    return None if is_grouped_transpose or is_batched else graph.output_axis(node) % 2


def _fold(float_model: Model, operator: Operator, exact: Readers, is_turned: bool) -> Readers:
    """Fold the factors and shifts of the operator's later nodes into the weights and bias."""
    channels = operator.parameters[WEIGHTS].shape[operator.axis or 0]
    bias, gain = exact[BIAS]() if BIAS in exact else np.zeros(channels, np.float32), np.ones(1, np.float32)
    for node in operator.nodes[1:]:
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
        gain, bias = gain * factor, bias.ravel() * factor + shift

    def read_weights() -> Array:
        weights = exact[WEIGHTS]().T if is_turned else exact[WEIGHTS]()
        return weights if (gain == 1).all() else weights * operator.per_output(gain)

    return {WEIGHTS: read_weights} | ({BIAS: bias.copy} if bias.any() or BIAS in operator.parameters else {})


def find_equalization(topology: Topology, operators: Mapping[Node, Operator]) -> dict[str, Array]:
    """Recover from the weights of an equalized model the gain of each of its tensors.

    Equalization multiplies a layer's output channels by gains that a later layer divides out. Restoring either
    layer alone from the float model would break the pair. A gain that nothing undoes is a fault, and is not kept.
    """
    gains = dict[str, Array]()
    for node, operator in operators.items():
        if operator.is_linear and not gains.keys() & {node.inputs[0], node.outputs[0]}:
            plain_db, scaled_db, _ = _fit_output_gain(operator, channels=slice(_PROBED_CHANNELS))
            if scaled_db > plain_db + thresholds.CLEAR_DB:
                gains |= _follow_gain(topology, operators, node, _fit_output_gain(operator)[2]) or {}
    return gains


def _follow_gain(
    topology: Topology, operators: Mapping[Node, Operator], node: Node, gain: Array
) -> dict[str, Array] | None:
    """Find the gains after `node`. None unless every path from it divides `gain` out again."""
    gains = {node.outputs[0]: gain}
    if node.outputs[0] in topology.outputs:
        return None
    for reader in topology.consumers(node.outputs[0]):
        operator, passed = operators.get(reader), gain
        if operator and operator.is_linear and operator.per_input(gain) is not None:
            undone_db, scaled_db, passed = _fit_output_gain(operator, gain)
            if undone_db > max(scaled_db - thresholds.CLEAR_DB, _fit_output_gain(operator)[0] + _SLIGHT_DB):
                continue
        elif reader.op not in _PASSES_GAIN:
            return None
        if (rest := _follow_gain(topology, operators, reader, passed)) is None:
            return None
        gains |= rest
    return gains


def _fit_output_gain(
    operator: Operator, input_gain: Array | None = None, channels: slice = _ALL
) -> tuple[float, float, Array]:
    """Give the SNR of the stored weights without and with a gain per output channel, and that gain."""
    held = operator.parameters[WEIGHTS]
    assert held.read_exact
    stored, exact = held.read_stored(), operator.rescale(held.read_exact(), WEIGHTS, input_gain, None)
    stored, exact = (values[:, channels] if operator.axis else values[channels] for values in (stored, exact))
    gain = fit_gains(exact, stored, operator.axis or 0)
    gain = np.where(np.isfinite(gain) & (gain > 0), gain, 1).astype(np.float32)
    return snr_between(stored, exact), snr_between(stored, exact * operator.per_output(gain)), gain
