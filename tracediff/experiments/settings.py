"""A plan in the terms that quantizers take: lists of nodes, ranges, types and switches."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tracediff.experiments.counterparts import activation_bounds
from tracediff.experiments.formats import FLOAT, Format
from tracediff.experiments.layers import Layers
from tracediff.experiments.parts import Operator
from tracediff.experiments.plan import (
    Bias,
    Edit,
    FloatInput,
    Floor,
    Gain,
    InFloat,
    Plan,
    Range,
    Restore,
    SplitOutput,
    Weights,
)
from tracediff.experiments.preparing import prepare_float_model
from tracediff.graph.model import Model
from tracediff.graph.ops import ACTIVATIONS, LINEAR_OPS
from tracediff.graph.topology import Node, Topology, make_name

# The kinds of edit that some toolchain has a setting for. The others go by their remedy's name.
TO_FLOAT, TO_16_BITS, SETTING = "move to float", "move to 16 bits", "new ranges and weights"
SPLIT_OUTPUT = "split output"


@dataclass(frozen=True)
class QuantizerSettings:
    """All nodes and tensors are the float model's."""

    topology: Topology
    tool: str = Layers.tool  # the function of onnxruntime that takes the settings
    kinds: Sequence[str] = ()  # of the plan's edits
    float_nodes: Sequence[Node] = ()
    wide_nodes: Sequence[Node] = ()  # in 16 bits
    wide_tensors: Mapping[str, str] = field(default_factory=dict)  # each with its type
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    switches: Mapping[str, Any] = field(default_factory=dict)  # onnxruntime's, such as per_channel
    # The nodes within chains that have no quantizers, and the operators that start them. Other toolchains fuse anyway.
    fused_nodes: Sequence[Node] = ()
    unrounded_ops: Sequence[str] = ()
    dump_names: Mapping[str, str] = field(default_factory=dict)  # what a vendor's dump calls a tensor
    prepared: Model | None = None  # the float model to quantize, if it had to be changed

    def __or__(self, other: "QuantizerSettings") -> "QuantizerSettings":
        """Join the settings for two routes through one model."""
        lists = ("kinds", "float_nodes", "wide_nodes", "fused_nodes", "unrounded_ops")
        joined: dict[str, Any] = {
            name: [*dict.fromkeys([*getattr(self, name), *getattr(other, name)])] for name in lists
        }
        joined |= {
            name: getattr(other, name) | getattr(self, name)
            for name in ("wide_tensors", "ranges", "switches")
        }
        return replace(self, **joined)

    @property
    def moved_nodes(self) -> list[Node]:
        return list(dict.fromkeys([*self.float_nodes, *self.wide_nodes]))

    def name(self, node: Node) -> str:
        """Give the name that onnxruntime's tool looks for. quantize_dynamic first turns each Gemm into a MatMul."""
        suffix = "_MatMul" if node.op == "Gemm" and self.tool == "quantize_dynamic" else ""
        return (node.name or make_name(node.op, node.outputs[0])) + suffix


def settings_from_plan(layers: Layers, plan: Plan) -> QuantizerSettings:
    topology, kinds = layers.setup.topology, {edit: _name_kind(layers, plan, edit) for edit in plan}
    ranges, wide, prepared = {}, dict[str, str](), prepare_float_model(layers, plan)
    held, scaled = (prepared.edits, prepared.scaled) if prepared else (frozenset(), frozenset())
    for edit in plan.select(Range):
        if (
            edit.params
            and edit.params.limits
            and (name := layers.quantizers[edit.tensor].tensor) in topology.activations
        ):
            # With a gain it has other units. The quantizer calibrates that, so that the settings suit either model.
            if not (name in layers.equalized or plan.get(Gain, edit.tensor)):
                ranges[name] = _keep_within_activation(layers, name, edit.params.limits)
            wide |= {name: edit.dtype} if kinds[edit] == TO_16_BITS else {}
    if layers.has_integer_operators:  # the quantizer then reads a folded activation's range at its input
        folded = (topology.producers[name] for name in list(ranges) if topology.op(name) in ACTIVATIONS)
        ranges |= {n.inputs[0]: ranges[n.outputs[0]] for n in folded if n.inputs[0] not in layers.setup.pairs}
    # Where a quantizer cannot give one layer more bits, float is the nearest that is as good.
    moved = layers.list_changed(Plan(e for e, kind in kinds.items() if kind in (TO_FLOAT, "move to 8 bits")))
    every = [node for name in moved for node in layers.setup.computing_nodes(name)]
    listed = [] if layers.tool == "convert_float_to_float16" else layers.list_nodes(moved)
    unrounded = [edit.tensor for edit in plan.select(Range) if edit.dtype == FLOAT]
    writers, around = layers.list_neighbours(unrounded)
    before_muls = layers.list_neighbours(layers.quantizers.keys() & scaled)[0]
    writers, around = writers + before_muls, around + before_muls
    switches = list_weight_settings(layers, plan)
    if any(layers.rounds_blocks(name) for name in plan.tensors(FloatInput)):
        switches["accuracy_level"] = 0
    if wide and layers.has_integer_operators:  # which take only 8 bits
        switches["quant_format"] = "QDQ"
    return QuantizerSettings(
        topology,
        layers.tool,
        list(dict.fromkeys(kind for edit, kind in kinds.items() if edit not in held)),
        sorted({*(listed or every)}, key=topology.index),
        _list_float_nodes(
            topology, layers.list_neighbours(e.tensor for e in kinds if kinds[e] == TO_16_BITS)[1]
        ),
        wide,
        ranges,
        switches,
        [
            *_list_float_nodes(topology, (own for own in around if own.op not in LINEAR_OPS | {"Gather"})),
            *(prepared.new_nodes if prepared else ()),
        ],
        sorted({operator.op for operator in writers} & LINEAR_OPS),
        prepared=prepared.model if prepared and held else None,
    )


def list_weight_settings(layers: Layers, plan: Plan) -> dict[str, Any]:
    """List the switches of onnxruntime's quantizers that make the plan's changes to the weights' formats."""
    switches: dict[str, Any] = {}
    for edit in plan.select(Weights):
        operator, new = layers.find_operator(edit.tensor), edit.format
        if new.bits in (0, 32) or not operator.has_channels(edit.index):
            continue
        old = layers.format(Plan(), operator, edit.index)
        if new.axis is not None and old.axis is None:
            switches["per_channel"] = True
        if new.dtype == old.dtype and new.is_narrow != old.is_narrow and not operator.is_depthwise:
            switches["reduce_range"] = new.is_narrow
        if new.block_size < old.block_size:
            switches["block_size"] = min(new.block_size, switches.get("block_size", new.block_size))
        if old.bits < new.bits == 8 and _widens_all(layers, plan):
            switches |= {"bits": 8} if layers.tool == "MatMulNBitsQuantizer" else {"weight_type": "QInt8"}
    return switches


def _name_kind(layers: Layers, plan: Plan, edit: Edit) -> str:
    match edit:
        case SplitOutput():
            return SPLIT_OUTPUT
        case InFloat():
            return TO_FLOAT
        case FloatInput():
            return TO_FLOAT if layers.is_dynamic(edit.tensor) else SETTING
        case Restore():
            return "restore operator"
        case Gain():
            return "equalize channels" if edit.writer else "smooth outliers"
        case Floor():
            return "mild mask" if edit.least < 0 else "larger epsilon"
        case Bias():
            return "correct bias"
        case Range():
            return (
                SETTING if edit.dtype in (FLOAT, layers.quantizers[edit.tensor].written.dtype) else TO_16_BITS
            )
    assert isinstance(edit, Weights)
    operator = layers.find_operator(edit.tensor)
    if 0 < Format.of(operator.parameters[edit.index].params).bits < edit.format.bits == 8:
        return SETTING if _widens_all(layers, plan) else "move to 8 bits"
    is_widened = layers.format(Plan(), operator, edit.index).is_narrow > edit.format.is_narrow
    return (
        "8-bit depthwise weights" if is_widened and operator.is_depthwise and layers.may_saturate else SETTING
    )


def _widens_all(layers: Layers, plan: Plan) -> bool:
    widened = {layers.find_layer(edit.tensor) for edit in plan.select(Weights) if edit.format.bits == 8}
    return all(name in widened for name in layers.weighted if layers.setup.topology.op(name) != "Gather")


def _list_float_nodes(topology: Topology, operators: Iterable[Operator]) -> list[Node]:
    return sorted({node for operator in operators for node in operator.nodes}, key=topology.index)


def _keep_within_activation(layers: Layers, tensor: str, limits: tuple[float, float]) -> tuple[float, float]:
    """The quantizer may delete a Relu or a Clip, and leave its work to this range."""
    node = layers.float_model.topology.producers.get(tensor)
    if node is None or node.op not in ACTIVATIONS:
        return limits
    low, high = activation_bounds(layers.float_model, node)
    return max(limits[0], low), min(limits[1], high)
