"""Tests for a layer in which the candidate has another operator, attribute or constant.

Their evidence is a clause, which the verdict takes as its headline.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tracediff.base import thresholds
from tracediff.base.errors import first_few
from tracediff.base.masks import MASK_LEVEL
from tracediff.diagnosis.causes.layer_error import LayerError
from tracediff.diagnosis.causes.rounding import find_dynamic_rounding
from tracediff.graph.model import Model
from tracediff.graph.ops import ACTIVATIONS, CONVERSIONS, LINEAR_OPS, MOVES, float_op
from tracediff.graph.quantized import QuantizedGraph
from tracediff.graph.topology import Node
from tracediff.measure.candidate_layer import CandidateLayer

_INVISIBLE = CONVERSIONS | {"Cast", "Identity", "Dropout", "Constant", "DynamicQuantizeLinear", "Shape"}
_FOLDABLE = {"Add", "Sub", "Mul", "Div", "BatchNormalization"}  # into a neighbour's weights
_NEUTRAL_LISTS = {"pads": 0, "output_padding": 0, "strides": 1, "dilations": 1}
_DERIVED = {"kernel_shape", "transA", "transB", "consumed_inputs", "stash_type", "allowzero"}
_LISTED_NODES = 4
_LARGEST_CONSTANT = 8  # elements; a larger one is a bias or a weight
_CONSTANT_TOLERANCE = 0.01  # bfloat16 rounds by less


def find_other_setting(layer: LayerError) -> str | None:
    return _confirm(layer, lambda own: next(_list_other_settings(own, layer.rank, surely=True), None))


def find_other_operator(layer: LayerError) -> str | None:
    return _confirm(layer, lambda own: _describe_other_operators(own, surely=True))


def find_possible_difference(layer: LayerError) -> str | None:
    """Converters also fold operators and respell padding without changing a thing, so this is tested last."""
    return _confirm(
        layer,
        lambda own: (
            next(_list_other_settings(own, layer.rank, surely=False), None)
            or _describe_other_operators(own, surely=False)
        ),
    )


def describe_difference(own: CandidateLayer) -> str | None:
    """The same from the nodes alone, for a layer whose error cannot be measured."""
    return next(_list_other_settings(own, 0, surely=True), None) or _describe_other_operators(
        own, surely=False
    )


def _confirm(layer: LayerError, describe: Callable[[CandidateLayer], str | None]) -> str | None:
    return confirm_difference(layer, lambda: describe(layer.own_nodes) if layer.own_nodes else None)


def confirm_difference(layer: LayerError, describe: Callable[[], str | None]) -> str | None:
    """A difference counts unless the error is the weights', or rounding's at the layer's ends or inside it."""
    clipping, rounding, rest = layer.energies
    is_unexplained = rest > clipping + rounding if layer.levels.is_declared else rest + clipping > rounding
    found = is_unexplained and describe()
    if not found or layer.is_rounded_inside or find_dynamic_rounding(layer):
        return None
    by_weights = layer.explained_by(layer.replay_with(weights=layer.weights)) if layer.weights else 0
    return found if by_weights < thresholds.PARTLY else None


def _list_computing(model: Model, nodes: list[Node]) -> list[Node]:
    return [node for node in nodes if node.op not in _INVISIBLE and model.topology.operands(node)]


def _list_other_settings(own: CandidateLayer, rank: int, surely: bool) -> Iterator[str]:
    sides = _list_computing(own.float_model, own.float_nodes), _list_computing(own.model, own.nodes)
    is_moved = [n.op for n in sides[0] if n.op in MOVES] != [n.op for n in sides[1] if n.op in MOVES]
    for op in dict.fromkeys(node.op for node in sides[0]):
        nodes, twins = ([node for node in side if float_op(node.op) == op] for side in sides)
        for node, twin in zip(nodes, twins, strict=True) if len(nodes) == len(twins) else ():
            first = read_attributes(own.float_model, node, rank)
            second = read_attributes(own.model, twin, rank)
            doubtful = {"axis", "axes", "perm"} if is_moved else set()
            doubtful |= {"pads", "auto_pad"} if first.get("auto_pad") != second.get("auto_pad") else set()
            # An attribute that only one side's opset or quantized operator has is no change.
            for key in sorted(first.keys() & second.keys() - (doubtful if surely else set())):
                if first[key] != second[key]:
                    yield f"{op}'s {key} is {first[key]} in the reference and {second[key]} in the candidate"
            old, new = (model.opset < 13 for model in (own.float_model, own.model))
            if op.endswith("max") and old != new and first.get("axis") != str(rank - 1):
                side = "reference" if old else "candidate"
                yield f"the {side}'s {op} has the meaning of opset 11, over all axes from {first.get('axis')} on"
            if found := compare_constants(own, node, twin):
                yield found


def read_attributes(model: Model, node: Node, rank: int) -> dict[str, str]:
    """Read the attributes that the float operator has, as text, with their defaults."""
    given, known = model.attributes(node), dict[str, Any]()
    with suppress(onnx.defs.SchemaError):
        for key, item in onnx.defs.get_schema(float_op(node.op), model.opset).attributes.items():
            if node.op == float_op(node.op) or key in given or "Conv" in node.op:
                known[key] = (
                    helper.get_attribute_value(item.default_value) if item.default_value.type else None
                )
    values = {
        key: given.get(key, default) for key, default in (known or given).items() if key not in _DERIVED
    }
    if isinstance(values.get("axis"), int) and rank:
        values["axis"] %= rank
    return describe_attributes(values)


def describe_attributes(values: dict[str, Any]) -> dict[str, str]:
    neutral = {key: None for key, fill in _NEUTRAL_LISTS.items() if set(values.get(key) or ()) == {fill}}
    return {key: text for key, value in (values | neutral).items() if (text := _to_text(value))}


def _to_text(value: object) -> str:
    """Empty for a tensor or a graph, which has no short form."""
    if isinstance(value, list):
        return f"[{first_few(map(_to_text, value), 8)}]"
    if isinstance(value, bytes):
        return value.decode(errors="replace")[:40]
    return (
        "the default"
        if value is None
        else f"{value:.4g}"
        if isinstance(value, float)
        else str(value)
        if isinstance(value, int)
        else ""
    )


def compare_constants(own: CandidateLayer, node: Node, twin: Node) -> str | None:
    """Describe a small constant that differs by more than its rounding."""
    if node.op in LINEAR_OPS | {"Reshape"} or "Norm" in node.op:
        return None
    first, second = QuantizedGraph(own.float_model).stored_operands(node), own.graph.stored_operands(twin)
    for original, held in zip(first, second, strict=True) if len(first) == len(second) else ():
        before, after = (stored.values.astype(float).ravel() for stored in (original, held))
        if before.size != after.size or before.size > _LARGEST_CONSTANT or (before <= MASK_LEVEL).any():
            continue
        is_real = original.values.dtype.kind == "f"
        step = float(held.params.scale.max()) if held.params and after.all() else 0.0
        if not np.allclose(after, before, rtol=_CONSTANT_TOLERANCE * is_real, atol=step):
            old, new = (
                _to_text(values.tolist() if values.size > 1 else values.item()) for values in (before, after)
            )
            return f"{node.op}'s constant is {old} in the reference and {new} in the candidate"
    return None


def _describe_other_operators(own: CandidateLayer, surely: bool) -> str | None:
    first, second = _list_computing(own.float_model, own.float_nodes), _list_computing(own.model, own.nodes)
    before, after = (Counter(float_op(node.op) for node in nodes) for nodes in (first, second))
    changed = {*(before - after), *(after - before)}
    if not LINEAR_OPS.isdisjoint(before) and not LINEAR_OPS.isdisjoint(after):
        changed -= _FOLDABLE | MOVES | LINEAR_OPS
    if own.graph.activation_params and changed <= set(before):
        changed -= ACTIVATIONS  # a quantizer's range does their work
    # A Clip that was put in reads better as clipping, and a Mul or an Add as a gain or an offset.
    is_replaced = before - after and (after - before or {"Mul", "Div"} & changed)
    is_plain = changed <= _FOLDABLE | {"Clip"} and not is_replaced
    if not changed or (surely and is_plain):
        return None
    old, new = (
        _describe_nodes(model, nodes, changed)
        for model, nodes in ((own.float_model, first), (own.model, second))
    )
    return f"the candidate computes {new} where the reference has {old}"


def _describe_nodes(model: Model, nodes: list[Node], changed: set[str]) -> str:
    """Of many, name those that differ."""
    if len(nodes) > _LISTED_NODES:
        differing = [node for node in nodes if float_op(node.op) in changed - MOVES]
        nodes = list({node.op: node for node in differing}.values()) or nodes
    return first_few((_describe_node(model, node) for node in nodes), _LISTED_NODES) if nodes else "nothing"


def _describe_node(model: Model, node: Node) -> str:
    shown = {
        key: text for key, text in read_attributes(model, node, 0).items() if key in ("alpha", "axis", "mode")
    }
    settings = ", ".join(f"{key} {text}" for key, text in shown.items() if node.op != "Gemm")
    return f"{float_op(node.op)} ({settings})" if settings else float_op(node.op)
