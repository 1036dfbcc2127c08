"""The tests for a layer in which a TFLite file has another operator or option than the reference."""

from collections import Counter
from typing import NamedTuple

from tracediff.backends.tflite.flatbuffer import Flatbuffer, find_fused_activation, read_options
from tracediff.backends.tflite.packing import TfliteModel
from tracediff.backends.tflite.trace import TfliteTrace
from tracediff.base.errors import first_few
from tracediff.diagnosis.causes.layer_error import LayerError
from tracediff.diagnosis.causes.operators import confirm_difference, describe_attributes, read_attributes
from tracediff.graph.ops import ACTIVATIONS, CONVERSIONS, MOVES
from tracediff.graph.topology import Node

_UNSEEN = CONVERSIONS | MOVES | {"Cast", "Dropout", "Shape", "Pad"}
_FOLDED = {"Add", "Sub", "Mul", "Div", "BatchNormalization"}
# No two of these are spellings of one function.
_CURVES = {"Relu", "LeakyRelu", "Elu", "HardSwish", "Gelu", "Sigmoid", "Tanh", "Softplus", "Mish"}
_SPELLINGS = {"MatMul": "Gemm", "GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}


class _Step(NamedTuple):
    op: str
    attributes: dict[str, str]


def find_other_activation(layer: LayerError) -> str | None:
    """Tested early, since a fitted gain or offset would explain most of such an error."""
    sides = _list_both(layer)
    first, second = ([step for step in steps if step.op in _CURVES] for steps in sides)
    if len(first) != len(second) or any(step.op == "Mul" for steps in sides for step in steps):
        return None  # with a Mul, a Sigmoid or a Tanh may be part of another curve
    return confirm_difference(layer, lambda: _compare(first, second, has_range=False))


def find_possible_difference(layer: LayerError) -> str | None:
    """Converters respell much without changing a thing, so this is tested last."""
    return confirm_difference(layer, lambda: _compare(*_list_both(layer), layer.levels.is_declared))


def _compare(first: list[_Step], second: list[_Step], has_range: bool) -> str | None:
    return _compare_attributes(first, second) or _compare_operators(first, second, has_range)


def _list_both(layer: LayerError) -> tuple[list[_Step], list[_Step]]:
    """The reference's steps and the candidate's; none unless that is a TFLite file."""
    candidate, model = layer.candidate_trace, layer.model.model
    if not (isinstance(candidate, TfliteTrace) and layer.stored):
        return [], []
    nodes = list(filter(model.topology.operands, layer.nodes))
    if isinstance(model, TfliteModel):
        first = _list_steps(model.file, nodes)
    else:
        first = [_Step(node.op, read_attributes(model, node, layer.rank)) for node in nodes]
    second = _list_steps(candidate.file, [n for n in layer.stored.nodes if n.op not in CONVERSIONS])
    first, second = ([step for step in steps if step.op not in _UNSEEN] for steps in (first, second))
    return first, second


def _list_steps(file: Flatbuffer, nodes: list[Node]) -> list[_Step]:
    steps = []
    for node in nodes:
        steps.append(_Step(node.op, describe_attributes(read_options(file, node))))
        if activation := find_fused_activation(file, node):
            steps.append(_Step(activation, {}))
    return steps


def _compare_attributes(first: list[_Step], second: list[_Step]) -> str | None:
    for op in dict.fromkeys(step.op for step in first):
        old, new = ([step.attributes for step in steps if step.op == op] for steps in (first, second))
        for before, after in zip(old, new, strict=True) if len(old) == len(new) else ():
            is_implicit = before.get("auto_pad", "NOTSET") != "NOTSET"
            for key in sorted(after.keys() & before.keys() - ({"pads"} if is_implicit else set())):
                if before[key].removeprefix("pytorch_") != after[key]:
                    return f"{op}'s {key} is {before[key]} in the reference and {after[key]} in the candidate"
    return None


def _compare_operators(first: list[_Step], second: list[_Step], has_range: bool) -> str | None:
    before, after = (Counter(_SPELLINGS.get(step.op, step.op) for step in steps) for steps in (first, second))
    lost, added = set(before - after), set(after - before)
    if not added:  # into the weights, or into a quantizer's range
        lost -= _FOLDED | (ACTIVATIONS if has_range else set())
    if not (lost or added - _FOLDED):
        return None
    old, new = (
        first_few((step.op for step in steps), 4) if steps else "nothing" for steps in (first, second)
    )
    return f"the candidate computes {new} where the reference has {old}"
