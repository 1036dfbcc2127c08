"""List what differs between the float layer's nodes and the candidate's: attributes, constants and operators."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from tracediff.backends.tflite.flatbuffer import Flatbuffer, find_fused_activation, read_options
from tracediff.backends.tflite.packing import TfliteModel
from tracediff.backends.tflite.trace import TfliteTrace
from tracediff.base.arrays import Array
from tracediff.base.errors import first_few
from tracediff.base.masks import MASK_LEVEL
from tracediff.data.traces.trace import Trace
from tracediff.diagnosis.causes.catalogue import Cause, name_change
from tracediff.diagnosis.causes.probe import Change
from tracediff.diagnosis.causes.weights import name_other_values
from tracediff.graph.model import Model
from tracediff.graph.ops import ACTIVATIONS, CONVERSIONS, LINEAR_OPS, MOVES, float_op
from tracediff.graph.quantized import QuantizedGraph
from tracediff.graph.topology import Node
from tracediff.measure.candidate_layer import CandidateLayer, LayerWeights, StoredWeights

_INVISIBLE = CONVERSIONS | {"Cast", "Identity", "Dropout", "Constant", "DynamicQuantizeLinear", "Shape"}
_FOLDABLE = {"Add", "Sub", "Mul", "Div", "BatchNormalization"}  # into a neighbour's weights
_SPELLINGS = {"MatMul": "Gemm", "GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}  # TFLite's
_NEUTRAL_LISTS = {"pads": 0, "output_padding": 0, "strides": 1, "dilations": 1}
_DERIVED = {"kernel_shape", "transA", "transB", "consumed_inputs", "stash_type", "allowzero"}
# The defaults of onnxruntime's own operators, which ONNX's schemas lack.
_EPSILONS = {f"{kind}LayerNormalization": 1e-12 for kind in ("Skip", "SkipSimplified", "Embed")}
_EPSILONS |= dict.fromkeys(("SimplifiedLayerNormalization", "GroupNorm", "SkipGroupNorm"), 1e-5)
_LARGEST_EPSILON = 0.02
_LISTED_NODES = 4
_LARGEST_CONSTANT = 8  # elements; a larger one is a bias or a table
_CONSTANT_TOLERANCE = 0.01  # bfloat16 rounds by less


class Step(NamedTuple):
    node: Node
    op: str  # the float operator
    attributes: dict[str, Any]


class LayerGraphs:
    """The computing nodes of one layer on both sides. `theirs` is None where the candidate's are not known."""

    def __init__(self, stored: LayerWeights | None, candidate: Trace, rank: int) -> None:
        self._own, self._rank = stored if isinstance(stored, CandidateLayer) else None, rank
        self.ours: list[Step] = []
        self.theirs: list[Step] | None = None
        source = (
            self._own.model if self._own else candidate.file if isinstance(candidate, TfliteTrace) else None
        )
        if stored and source:
            self.ours = _list_steps(stored.float_model, stored.float_nodes, rank)
            self.theirs = _list_steps(source, stored.nodes, rank)
        self._has_range = bool(
            self._own.graph.activation_params if self._own else candidate.info.quantizations
        )

    @property
    def twins(self) -> list[tuple[Step, Step]]:
        """Pair the nodes of each operator that both sides have equally often."""
        pairs: list[tuple[Step, Step]] = []
        for op in dict.fromkeys(step.op for step in self.ours):
            first, second = (
                [step for step in side if step.op == op] for side in (self.ours, self.theirs or [])
            )
            pairs += zip(first, second, strict=True) if len(first) == len(second) else ()
        return pairs

    def list_changes(self) -> Iterator[Change]:
        """Give a node each of its twin's attributes, all of them together, and each of its constants."""
        for ours, theirs in self.twins:
            differing = {
                key: theirs.attributes[key]
                for key in sorted(ours.attributes.keys() & theirs.attributes.keys())
                if len({_describe_attribute(key, step.attributes[key]) for step in (ours, theirs)}) > 1
            }
            singles = [{key: value} for key, value in differing.items()]
            for attributes in [*singles, differing] if len(singles) > 1 else singles:
                yield change_attributes(ours.node, ours.attributes, attributes)
            if self._own:
                yield from _list_other_constants(self._own, ours.node, theirs.node)

    def describe_operators(self, surely: bool) -> Cause | None:
        """Name other operators. Unless that must be `surely` the cause, include those that only scale or limit."""
        if not (own := self._own) and self.theirs is None:
            return None
        sides = self.ours, self.theirs or []
        before, after = (Counter(s.op if own else _SPELLINGS.get(s.op, s.op) for s in side) for side in sides)
        changed = {*(before - after), *(after - before)} - (set() if own else MOVES | {"Pad"})
        if not LINEAR_OPS.isdisjoint(before) and not LINEAR_OPS.isdisjoint(after):
            changed -= _FOLDABLE | MOVES | LINEAR_OPS
        if self._has_range and changed <= set(before):
            changed -= ACTIVATIONS  # a quantizer's range does their work
        # A Clip that was put in reads better as clipping, and a Mul or an Add as a gain or an offset.
        is_replaced = before - after and (after - before or {"Mul", "Div"} & changed)
        is_plain = changed <= _FOLDABLE | {"Clip"} and not is_replaced
        is_respelled = not own and len(changed) != 2  # TFLite's converter splits and joins operators freely
        if not changed or (surely and (is_plain or is_respelled)):
            return None
        old, new = (_describe_steps(side, changed) for side in sides)
        return name_change(old, f"the candidate computes {new} where the reference has {old}")

    def describe_opset(self) -> Cause | None:
        """Before opset 13, a Softmax works on all axes from its own on."""
        if not (own := self._own) or (own.float_model.opset < 13) == (own.model.opset < 13):
            return None
        side = "candidate" if own.model.opset < 13 else "reference"
        for ours, theirs in self.twins:
            axis = (theirs if side == "candidate" else ours).attributes.get("axis")
            if ours.op.endswith("max") and axis != self._rank - 1:
                text = f"the {side}'s {ours.op} has the meaning of opset 11, over all axes from {axis} on"
                return name_change(ours.op, text)
        return None

    def describe_any(self) -> Cause | None:
        """Name the first difference, where no run can tell which one matters."""
        return (
            next((change.cause for change in self.list_changes()), None)
            or self.describe_opset()
            or self.describe_operators(False)
        )


def change_attributes(
    node: Node, given: dict[str, Any], attributes: dict[str, Any], shown: int = 3
) -> Change:
    """Set some attributes of a node that has those `given`. Only the first ones are `shown`."""
    keys = list(attributes)[:shown]
    clauses = (
        f"{key} {'are' if key in _NEUTRAL_LISTS else 'is'} {_describe_attribute(key, given.get(key))} in the "
        f"reference and {_describe_attribute(key, attributes[key])} in the candidate"
        for key in keys
    )
    cause = name_change(f"{node.op}'s {' and '.join(keys)}", f"{node.op}'s {', and its '.join(clauses)}")
    return Change(cause, node, attributes)


def change_constant(node: Node, name: str, old: Array, new: Array) -> Change:
    what = "epsilon" if is_epsilon(node, old) else "constant"
    before, after = (
        to_text(values.ravel().tolist() if values.size > 1 else values.item()) for values in (old, new)
    )
    text = f"{node.op}'s {what} is {before} in the reference and {after} in the candidate"
    return Change(
        name_change(f"{node.op}'s {what}", text),
        node,
        values={name: new.astype(old.dtype).reshape(old.shape)},
    )


def is_epsilon(node: Node, values: Array) -> bool:
    return node.op in ("Add", "Max", "Clip") and values.size == 1 and 0 < values.item() <= _LARGEST_EPSILON


def read_attributes(model: Model, node: Node, rank: int, is_default: bool = False) -> dict[str, Any]:
    """Read the attributes that the float operator has, with their defaults. Tensors and graphs are left out."""
    given, known = {} if is_default else model.attributes(node), dict[str, Any]()
    with suppress(onnx.defs.SchemaError):
        for key, item in onnx.defs.get_schema(float_op(node.op), model.opset).attributes.items():
            if node.op == float_op(node.op) or key in given or "Conv" in node.op:
                known[key] = (
                    helper.get_attribute_value(item.default_value) if item.default_value.type else None
                )
    if node.op in _EPSILONS:
        given.setdefault("epsilon", _EPSILONS[node.op])
    values = {
        key: given.get(key, default) for key, default in (known or given).items() if key not in _DERIVED
    }
    if isinstance(values.get("axis"), int) and rank:
        values["axis"] %= rank
    return {key: value for key, value in values.items() if to_text(value)}


def list_traits(model: Model, nodes: list[Node]) -> list[str]:
    """Describe the nodes' operators, and then the attributes that are not at their default."""
    traits = [f"a {node.op}" for node in nodes if node.op not in _INVISIBLE | _FOLDABLE | MOVES]
    for node in nodes:
        defaults = read_attributes(model, node, 0, is_default=True)
        for key, value in model.attributes(node).items():
            if (text := _describe_attribute(key, value)) != (
                usual := _describe_attribute(key, defaults.get(key))
            ):
                traits += (
                    [f"a {node.op} with {key} {text}", f"a {node.op} with {key} other than {usual}"]
                    if text
                    else []
                )
    return traits


def _list_steps(source: Model | Flatbuffer, nodes: list[Node], rank: int) -> list[Step]:
    source = source.file if isinstance(source, TfliteModel) else source
    steps = []
    for node in (node for node in nodes if node.op not in _INVISIBLE and source.topology.operands(node)):
        if isinstance(source, Model):
            steps.append(Step(node, float_op(node.op), read_attributes(source, node, rank)))
            continue
        steps.append(Step(node, node.op, read_options(source, node)))
        if activation := find_fused_activation(source, node):
            steps.append(Step(node, activation, {}))
    return steps


def _describe_attribute(key: str, value: Any) -> str:
    is_neutral = key in _NEUTRAL_LISTS and set(value or ()) <= {_NEUTRAL_LISTS[key]}
    return to_text(_NEUTRAL_LISTS[key] if is_neutral else value)


def to_text(value: object) -> str:
    """Empty for a tensor or a graph, which has no short form."""
    if isinstance(value, list):
        return f"[{first_few(map(to_text, value), 8)}]"
    if isinstance(value, bytes):
        return value.decode(errors="replace")[:40]
    if isinstance(value, float):
        return f"{value:.4g}"
    return "the default" if value is None else str(value) if isinstance(value, int) else ""


def _list_other_constants(own: CandidateLayer, node: Node, twin: Node) -> Iterator[Change]:
    """List the numbers and tables that differ by more than their rounding. Weights and biases have their own tests."""
    if node.op in LINEAR_OPS | {"Reshape"} or "Norm" in node.op or own.float_model.topology.is_channels_last:
        return
    graph, second = QuantizedGraph(own.float_model), own.graph.stored_operands(twin)
    first = [(name, held.values) for name in node.inputs if (held := graph.stored_value(name))]
    for (name, before), held in zip(first, second, strict=True) if len(first) == len(second) else ():
        after = held.values
        if before.size != after.size or before.dtype.kind not in "fiu" or (before <= MASK_LEVEL).any():
            continue
        after, is_real = after.reshape(before.shape), before.dtype.kind == "f"
        if before.size <= _LARGEST_CONSTANT:
            step = float(held.params.scale.max()) if held.params and after.all() else 0.0
            if not np.allclose(after.astype(float), before, rtol=_CONSTANT_TOLERANCE * is_real, atol=step):
                yield change_constant(node, name, before, after)
        elif node.op in _FOLDABLE and is_real and before.squeeze().ndim > 1:
            table = StoredWeights(name, before, after.astype(before.dtype), held.params, -1)
            if not table.is_rounded:
                yield Change(name_other_values(table).cause, node, values={name: table.stored})


def _describe_steps(steps: list[Step], changed: set[str]) -> str:
    """Of many, name those that differ."""
    if len(steps) > _LISTED_NODES:
        steps = list({step.op: step for step in steps if step.op in changed - MOVES}.values()) or steps
    return first_few(map(_describe_step, steps), _LISTED_NODES) if steps else "nothing"


def _describe_step(step: Step) -> str:
    shown = [f"{key} {to_text(value)}" for key, value in step.attributes.items() if key in ("alpha", "mode")]
    return f"{step.op} ({', '.join(shown)})" if shown and step.op != "Gemm" else step.op
