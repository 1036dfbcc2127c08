"""The changes that a toolchain may make to a layer unseen. A new kind is one function and one row of a table."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations, product
from typing import Any

import numpy as np

from tracediff.base.arrays import Array
from tracediff.diagnosis.causes.catalogue import (
    INPUT,
    OPERATOR,
    OTHER_WEIGHTS,
    ZERO_POINTS,
    Cause,
    name_change,
)
from tracediff.diagnosis.causes.layouts import MISREAD_TYPES, name_other_type, reinterpret
from tracediff.diagnosis.causes.operators import (
    change_attributes,
    change_constant,
    is_epsilon,
    read_attributes,
    to_text,
)
from tracediff.diagnosis.causes.probe import Change, LayerProbe
from tracediff.graph.ops import ACTIVATIONS, LINEAR_OPS, MOVES
from tracediff.graph.quantized import WEIGHTS, QuantizedGraph
from tracediff.graph.topology import Node

# ONNX's schemas give these values only in prose.
_CHOICES = {
    "mode": "nearest linear cubic constant reflect edge DCR CRD bilinear avg max",
    "coordinate_transformation_mode": "asymmetric half_pixel align_corners output_half_pixel",
    "nearest_mode": "floor round_prefer_floor round_prefer_ceil ceil",
    "padding_mode": "zeros border reflection",
    "approximate": "none tanh",
    "direction": "forward reverse",
}
_SIZES = {"group", "keepdims", "to", "layout", "training_mode", "pads", "dilations", "auto_pad", "perm"}
_FAMILIES = (
    ("MaxPool", "AveragePool"),
    ("GlobalMaxPool", "GlobalAveragePool"),
    ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2"),
    ("Add", "Sub", "Mul", "Div", "Max", "Min"),
    ("Softmax", "LogSoftmax"),
    ("Floor", "Round", "Ceil"),
    ("Sin", "Cos"),
)
_WINDOWS = {"Conv", "ConvTranspose", "MaxPool", "AveragePool"}
_EPSILONS = (1e-5, 1e-12, 1e-6, 1e-3)  # the usual defaults
_RELU6 = "ReLU6"
_CURVES: dict[str, Callable[[Array], Array]] = {
    "Relu": lambda x: np.maximum(x, 0),
    _RELU6: lambda x: x.clip(0, 6),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Tanh": np.tanh,
    "HardSigmoid": lambda x: (x / 5 + 0.5).clip(0, 1),
    "HardSwish": lambda x: x * (x / 6 + 0.5).clip(0, 1),
    "SiLU": lambda x: x / (1 + np.exp(-x)),
    "Gelu": lambda x: x / 2 * (1 + np.tanh(0.79788456 * x * (1 + 0.044715 * x * x))),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "Selu": lambda x: 1.0507 * np.where(x > 0, x, 1.67326 * np.expm1(x)),
    "Elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "": lambda x: x,  # last, since a range from zero makes it a Relu
}
_CURVE_OPS = {*_CURVES, "Clip", "LeakyRelu", "PRelu", "Erf", "Celu"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Pow"}
_LOST_RELU = "Keep the Relu, or quantize this tensor with a range that starts at zero."
_MASK_AS_LENGTH = OPERATOR.narrow(
    "mask",
    "Give the candidate's operator the whole mask, leave these nodes unfused, or pad on the right.",
    meaning="the mask is read as a length, so it is wrong unless all padding is on the right",
)


def _draw_attributes(probe: LayerProbe, node: Node) -> Iterator[Change]:
    """Set each attribute to its default and to its other allowed values, and then each two that are words."""
    rank = probe.read(node.inputs[0]).ndim
    given = read_attributes(probe.model, node, rank)
    defaults = read_attributes(probe.model, node, rank, is_default=True)
    options: dict[str, list[Any]] = {}
    for key in sorted(given.keys() - _SIZES):
        others: list[Any] = list(_CHOICES[key].encode().split()) if key in _CHOICES else [defaults.get(key)]
        if key == "axis":
            others = list(range(rank))
        elif isinstance(given[key], int) and defaults.get(key) in (0, 1):
            others = [0, 1]
        options[key] = [v for v in others if to_text(v) != to_text(given[key])]
    words = [key for key in options if key in _CHOICES]
    for keys in [*combinations(options, 1), *combinations(words, 2)]:
        for values in product(*(options[key] for key in keys)):
            yield change_attributes(node, given, dict(zip(keys, values, strict=True)))


def _draw_windows(probe: LayerProbe, node: Node) -> Iterator[Change]:
    """Move a window's padding, fill it in another way, and change its dilation."""
    if node.op not in _WINDOWS:
        return
    given, images = probe.model.attributes(node), probe.read(node.inputs[0])
    kernel = np.array(given.get("kernel_shape") or probe.read(node.inputs[WEIGHTS]).shape[2:])
    pads = np.reshape(given.get("pads", [0] * 2 * len(kernel)), (2, -1))
    mode, total = given.setdefault("auto_pad", b"NOTSET"), pads.sum(axis=0)
    gaps = np.array(given.get("dilations", [1] * len(kernel)))
    for gap in (gap for gap in (1, 2, 3) if set(gaps) != {gap} and kernel.max() > 1):
        scaled = pads * gap // gaps
        for moved in (scaled, np.stack([scaled.sum(axis=0) // 2, -(-scaled.sum(axis=0) // 2)]), pads):
            attributes = {
                "dilations": [gap] * len(kernel),
                "pads": moved.ravel().tolist() if mode == b"NOTSET" else None,
            }
            yield change_attributes(node, given, attributes, shown=1)
    if mode.startswith(b"SAME"):
        other = b"SAME_LOWER" if mode == b"SAME_UPPER" else b"SAME_UPPER"
        yield change_attributes(node, given, {"auto_pad": other})
    for start in product(*({0, size // 2, size - size // 2, size} for size in total.tolist())):
        if start != tuple(pads[0]):
            yield change_attributes(node, given, {"pads": np.concatenate([start, total - start]).tolist()})
    for fill in ("edge", "reflect", "constant") if total.any() and node.op != "ConvTranspose" else ():
        padded = np.pad(images, [(0, 0), (0, 0), *pads.T], fill)
        how = "zeros" if fill == "constant" else f"its input's own values (mode {fill})"
        cause = name_change(f"{node.op}'s padding", f"the candidate pads the {node.op} with {how}")
        yield Change(cause, node, {"pads": None}, {node.inputs[0]: padded})


def _draw_kernels(probe: LayerProbe, node: Node) -> Iterator[Change]:
    """Read the weights in another order."""
    if not probe.model.topology.has_weights(node) or node.inputs[WEIGHTS] in probe.model.topology.activations:
        return
    weights = probe.read(name := node.inputs[WEIGHTS])
    options = {"transposed": weights.swapaxes(-1, -2)} if weights.ndim > 1 else {}
    if weights.ndim > 2:
        options["flipped"] = np.flip(weights, tuple(range(2, weights.ndim)))
        options["with their input and output channels exchanged"] = weights.swapaxes(0, 1)
        options["as if their channels came last"] = np.moveaxis(weights, 1, -1).reshape(weights.shape)
    for how, values in options.items():
        if values.shape == weights.shape and not np.array_equal(values, weights):
            text = f"the candidate reads the {node.op}'s weights {how}"
            yield Change(
                OTHER_WEIGHTS.narrow("order", OTHER_WEIGHTS.advice, meaning=text),
                node,
                values={name: values.copy()},
            )


def _draw_operators(probe: LayerProbe, node: Node) -> Iterator[Change]:
    """Run a related operator, exchange the operands, or leave the node out."""
    given, operands = probe.model.attributes(node), probe.model.topology.operands(node)
    for op in (op for family in _FAMILIES if node.op in family for op in family if op != node.op):
        cause = name_change(node.op, f"the candidate computes {op} where the reference has {node.op}")
        yield Change(cause, node, dict.fromkeys(given.keys() & {"count_include_pad", "storage_order"}), op=op)
    for first, second in combinations(operands[:4], 2) if node.op not in ("Add", "Mul") else ():
        values = {first: probe.read(second), second: probe.read(first)}
        if values[first].dtype == values[second].dtype:
            text = f"the {node.op} reads {first} and {second} in the other order"
            yield Change(name_change(f"{node.op}'s operands", text), node, values=values)
    if node.op == "Softmax" and (source := probe.read(node.inputs[0])).ndim > 2:
        powers = np.exp(source - source.max())
        text = "the candidate's Softmax has the meaning of opset 11, over all axes from 1 on"
        whole = powers / powers.sum(tuple(range(1, source.ndim)), keepdims=True)
        yield Change(name_change(node.op, text), values={node.outputs[0]: whole})
    # A lost bias or factor reads better as an offset or a gain.
    constants = (probe.read(name) for name in node.inputs if name and name not in operands)
    if node.op not in _CURVE_OPS | MOVES and not (
        node.op in _ARITHMETIC and any(c.squeeze().ndim < 2 for c in constants)
    ):
        for name in operands:
            if probe.read(name).shape == probe.read(node.outputs[0]).shape:
                cause = name_change(node.op, f"the reference's {node.op} is missing")
                yield Change(cause, values={node.outputs[0]: probe.read(name)})


def _draw_activations(probe: LayerProbe, node: Node) -> Iterator[Change]:
    """Exchange or drop an activation, and add one to a layer that ends in none."""
    is_last = probe.tensor in node.outputs
    spans = [[node]] if node.op in _CURVE_OPS else []
    if is_last and len(tail := _list_last_curve(probe)) > 1:
        spans.append(tail)
    for nodes in spans or ([[]] if is_last else []):
        source = probe.read(probe.model.topology.operands(nodes[0])[0] if nodes else probe.tensor)
        old = ", ".join(_name_curve(probe, step) for step in nodes)
        for new, curve in _CURVES.items() if source.dtype.kind == "f" else ():
            if not nodes:
                cause = name_change("layer", f"the candidate adds a {new} after the {node.op}")
            elif new:
                cause = name_change(old, f"the candidate computes {new} where the reference has {old}")
            else:
                cause = name_change(old, f"the reference's {old} is missing")
                if node.op in ACTIVATIONS and probe.step:
                    cause = cause.narrow("lost relu", _LOST_RELU)
            yield Change(cause, values={node.outputs[0]: np.asarray(curve(source), source.dtype)}, op=new)


def _list_last_curve(probe: LayerProbe) -> list[Node]:
    """List the last nodes, if together they are one activation of one tensor, as Sigmoid and Mul are."""
    tail: list[Node] = []
    for place in reversed(range(len(probe.nodes))):
        nodes = probe.nodes[place:]
        constants = [n for n in nodes[0].inputs if n and n not in probe.model.topology.activations]
        if nodes[0].op not in _CURVE_OPS | _ARITHMETIC or any(probe.read(n).size > 1 for n in constants):
            break
        read = {name for node in nodes for name in probe.model.topology.operands(node)}
        if len(read - {node.outputs[0] for node in nodes}) == 1 and any(n.op in _CURVE_OPS for n in nodes):
            tail = nodes
    return tail


def _name_curve(probe: LayerProbe, node: Node) -> str:
    limits = [probe.read(name).tolist() for name in node.inputs[1:] if name] if node.op == "Clip" else []
    return _RELU6 if limits == [0, 6] else node.op


def draw_inputs(probe: LayerProbe) -> Iterator[Change]:
    """Misread a mask, or the type of one of the model's inputs."""
    for name, values in ((name, values) for name, values in probe.inputs.items() if values.size > 2):
        low, high = values.min(), values.max()
        if low < high and ((values == low) | (values == high)).all():
            yield Change(_MASK_AS_LENGTH, values={name: np.flip(np.sort(values), -1).copy()})
            yield Change(_name_mask("is ignored"), values={name: np.full_like(values, high)})
            yield Change(_name_mask("is inverted"), values={name: np.where(values == low, high, low)})
        for written, read in MISREAD_TYPES:
            if name in probe.model.topology.inputs and values.dtype == written:
                misread = np.resize(reinterpret(values, written, read), values.shape).astype(values.dtype)
                cause = replace(name_other_type(written, read), code=INPUT.code)
                yield Change(cause, values={name: misread})


def _name_mask(how: str) -> Cause:
    return name_change("mask", f"the mask {how}")


def draw_epsilons(probe: LayerProbe, node: Node, epsilons: Iterable[float] = _EPSILONS) -> Iterator[Change]:
    """Give a norm another epsilon, whether it is one node or is spelled out."""
    given = read_attributes(probe.model, node, 0)
    for epsilon in epsilons:
        if "epsilon" in given:
            yield change_attributes(node, given, {"epsilon": epsilon})
        for name, values in _list_numbers(probe, node):
            if is_epsilon(node, values):
                yield change_constant(node, name, values, np.array(epsilon))


def fit_numbers(probe: LayerProbe, node: Node) -> Iterator[Change | None]:
    """Fit each real attribute and single constant, a LeakyRelu's slope, and a shift of the weights."""
    given = read_attributes(probe.model, node, 0)
    for key, value in given.items():
        if isinstance(value, float):
            make = partial(_set_attribute, node, given, key)
            yield probe.fit(make, value, max(1e-3, 2 * value) if key == "epsilon" else 1.2 * value or 0.1)
    for name, values in _list_numbers(probe, node):
        value = values.item()
        guess = max(1e-3, 2 * value) if is_epsilon(node, values) else 0.8 * value or 0.1
        yield probe.fit(partial(_set_constant, node, name, values), value, guess)
    if node.op in _CURVE_OPS - {"LeakyRelu"}:
        yield probe.fit(partial(_set_slope, probe, node), 0, 0.1)
    if node.op in LINEAR_OPS and node.inputs[WEIGHTS] not in probe.model.topology.activations:
        weights = probe.read(node.inputs[WEIGHTS])
        axis = QuantizedGraph(probe.model).output_axis(node) % weights.ndim
        for axes in (tuple(a for a in range(weights.ndim) if a != axis), None):
            peaks = np.abs(weights).max(axes, keepdims=True)
            yield probe.fit(partial(_shift_weights, node, weights, peaks), 0, 1)


def _list_numbers(probe: LayerProbe, node: Node) -> Iterator[tuple[str, Array]]:
    for name in node.inputs if node.op in _ARITHMETIC | {"Clip", "Max", "Min", "Pad", "PRelu"} else ():
        values = probe.model.constant(name)
        if values is not None and values.size == 1 and values.dtype.kind == "f":
            yield name, values


def _set_attribute(node: Node, given: dict[str, Any], key: str, number: float) -> Change:
    return change_attributes(node, given, {key: max(number, 0.0) if key == "epsilon" else number})


def _set_constant(node: Node, name: str, old: Array, number: float) -> Change:
    return change_constant(node, name, old, np.array(max(number, 0.0) if is_epsilon(node, old) else number))


def _set_slope(probe: LayerProbe, node: Node, slope: float) -> Change:
    old, source = _name_curve(probe, node), probe.read(node.inputs[0])
    text = f"the candidate computes LeakyRelu (alpha {slope:.3g}) where the reference has {old}"
    values = {node.outputs[0]: np.where(source > 0, source, slope * source).astype(source.dtype)}
    return Change(name_change(old, text), values=values, op="LeakyRelu")


def _shift_weights(node: Node, weights: Array, peaks: Array, percent: float) -> Change:
    text = f"every weight is off by {percent:+.2g}% of the largest, as when the zero points are wrong"
    shifted = (weights + peaks * percent / 100).astype(weights.dtype)
    return Change(replace(ZERO_POINTS, meaning=text), node, values={node.inputs[WEIGHTS]: shifted})


# Each draws changes to one node. Of two that fit equally well, the earlier one is named.
DRAWS = (_draw_attributes, draw_epsilons, _draw_windows, _draw_activations, _draw_operators, _draw_kernels)
PLACING_DRAWS = (_draw_attributes, _draw_windows)  # those that move values, whatever they are
