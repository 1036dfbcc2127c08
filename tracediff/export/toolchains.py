"""A decision as the settings of a quantizer, under the names which that quantizer expects."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tracediff.errors import WarningRecord, first_few, pluralize
from tracediff.graph.float16 import uses_float16
from tracediff.graph.model import Model
from tracediff.graph.ops import ACTIVATIONS, LINEAR_OPS, QUANTIZERS
from tracediff.graph.topology import Node, Topology

_TIDL_FOLDS = {"BatchNormalization", "Add", "Mul"}  # with constants, into a linear layer
_TIDL_HEADS = {*LINEAR_OPS, *_TIDL_FOLDS}  # these take in an activation
_MOST_TIDL_SUBGRAPHS = 16


@dataclass(frozen=True)
class QuantizerSettings:
    """All nodes and tensors are the float model's."""

    topology: Topology
    basis: str  # a sentence on how far the lists can be trusted
    float_nodes: Sequence[Node] = ()
    wide_nodes: Sequence[Node] = ()  # in 16 bits
    wide_tensors: Mapping[str, str] = field(default_factory=dict)  # each with its type
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    dump_names: Mapping[str, str] = field(default_factory=dict)  # what a vendor's dump calls a tensor
    weight_settings: Mapping[str, object] = field(
        default_factory=dict
    )  # per_channel, reduce_range, block_size
    # The repair's remedies that kept layers in their integers, and whether onnxruntime has a setting for each.
    remedies: Mapping[str, bool] = field(default_factory=dict)
    # The nodes within chains that have no quantizers, and the operators that start them. Other toolchains fuse anyway.
    fused_nodes: Sequence[Node] = ()
    unrounded_ops: Sequence[str] = ()
    tool: str = "quantize_static"  # the function of onnxruntime that takes the settings

    @property
    def moved_nodes(self) -> list[Node]:
        return sorted({*self.float_nodes, *self.wide_nodes}, key=self.topology.index)


def guess_tool(candidate: Model) -> str:
    """Name the function of onnxruntime that makes such a model."""
    topology = candidate.topology
    ops = {node.op for node in topology.nodes if topology.operands(node)}
    if ops & QUANTIZERS or any(op.startswith("QLinear") for op in ops):
        return "quantize_static"
    if any(op.startswith("DynamicQuantize") for op in ops):
        return "quantize_dynamic"
    if topology.is_quantized:
        return "MatMulNBitsQuantizer"
    return "convert_float_to_float16" if uses_float16(candidate) else "quantize_static"


def _names(nodes: Iterable[Node]) -> list[str]:
    """An empty name would stand for every unnamed node."""
    return [node.name for node in nodes if node.name]


def _onnxruntime(decision: QuantizerSettings) -> dict[str, Any]:
    nodes = _names(dict.fromkeys([*decision.float_nodes, *decision.fused_nodes]))
    if decision.tool == "convert_float_to_float16":  # it would leave a rounding before a listed Cast
        return {"node_block_list": _names(node for node in decision.float_nodes if node.op != "Cast")}
    if decision.tool != "quantize_static":
        return {"nodes_to_exclude": nodes, **decision.weight_settings}
    overrides: dict[str, dict[str, object]]
    overrides = {name: {"rmin": low, "rmax": high} for name, (low, high) in decision.ranges.items()}
    for name, dtype in decision.wide_tensors.items():
        if decision.topology.producers.get(name) not in decision.float_nodes:
            overrides.setdefault(name, {})["quant_type"] = "QUInt16" if dtype == "uint16" else "QInt16"
    options: dict[str, object] = {
        "TensorQuantOverrides": {name: [entry] for name, entry in overrides.items()}
    }
    if decision.unrounded_ops:
        options["OpTypesToExcludeOutputQuantization"] = list(decision.unrounded_ops)
    return {"nodes_to_exclude": nodes, **decision.weight_settings, "extra_options": options}


def _nncf(decision: QuantizerSettings) -> dict[str, Any]:
    names = [node.name or f"{node.op}_nncf_{decision.topology.index(node)}" for node in decision.moved_nodes]
    return {"ignored_scope": {"names": names}}


def _tidl(decision: QuantizerSettings) -> dict[str, Any]:
    ends = (
        decision.dump_names.get(name) or _find_fused_end(decision.topology, name)
        for name in decision.wide_tensors
    )
    wide = dict.fromkeys(ends)
    denied = [node.name or node.outputs[0] for node in decision.float_nodes]
    return {
        "advanced_options:output_feature_16bit_names_list": ",".join(wide),
        "deny_list:layer_name": ",".join(denied),
    }


def _find_fused_end(topology: Topology, tensor: str) -> str:
    """TIDL knows a layer by the last tensor that it fuses into it, and ignores other names in silence."""
    while topology.op(tensor) in _TIDL_HEADS and tensor not in topology.outputs:
        readers = topology.consumers(tensor)
        if len(readers) != 1 or len(topology.operands(readers[0])) != 1:
            break
        is_sum = len(topology.operands(topology.producers[tensor])) > 1  # only an activation fuses with one
        if readers[0].op not in (ACTIVATIONS if is_sum else ACTIVATIONS | _TIDL_FOLDS):
            break
        tensor = readers[0].outputs[0]
    return tensor


def _count_subgraphs(topology: Topology, denied: Collection[Node]) -> int:
    """Count the fewest parts into which the denied nodes cut the others."""
    crossings: dict[str, int] = {}  # how often the way to a tensor changes sides, at most
    parts = set()
    for node in filter(topology.operands, topology.nodes):
        before = max(crossings.get(name, 0) for name in node.inputs)
        own = before + (before % 2 != (node in denied))
        crossings |= dict.fromkeys(node.outputs, own)
        parts.add(own)
    return sum(part % 2 == 0 for part in parts)


def _vitis(decision: QuantizerSettings) -> dict[str, Any]:
    return {"nodes_to_exclude": _names(decision.moved_nodes)}


TOOLCHAINS = {"onnxruntime": _onnxruntime, "nncf": _nncf, "tidl": _tidl, "vitis": _vitis}


def export(decision: QuantizerSettings, toolchain: str) -> tuple[dict[str, Any], list[WarningRecord]]:
    """The settings with a note on their basis, and what they cannot say."""
    gaps, is_ort = [], toolchain == "onnxruntime"
    if lost := [repr(name) for name, in_ort in decision.remedies.items() if not (in_ort and is_ort)]:
        gaps.append(
            f"It has no setting for {first_few(lost, 8)}; only the repaired model has that. "
            "Steps build on each other, so more can be lost than that step gained."
        )
    if is_ort and decision.tool == "convert_float_to_float16" and decision.float_nodes[1:]:
        gaps.append(
            "The function convert_float_to_float16 still rounds between two listed nodes, which can overflow again. "
            "Use the method OnnxModel(model).convert_float_to_float16, which does not."
        )
    nodes = decision.moved_nodes if toolchain == "vitis" else decision.float_nodes
    if toolchain in ("onnxruntime", "vitis") and (unnamed := [node for node in nodes if not node.name]):
        gaps.append(
            f"It selects nodes by name, and {pluralize(len(unnamed), 'node')} to leave out, such as the one that "
            f"computes {unnamed[0].outputs[0]}, have none. Name the float model's nodes and run this again."
        )
    listed = [*decision.wide_tensors, *_names(decision.float_nodes)] if toolchain == "tidl" else []
    if split := [name for name in listed if set(name) & set(", \t")]:
        gaps.append(f"It cannot read names with a comma or a space, such as {split[0]!r}. Rename them.")
    if (
        toolchain == "tidl"
        and (count := _count_subgraphs(decision.topology, {*nodes})) > _MOST_TIDL_SUBGRAPHS
    ):
        gaps.append(
            f"The deny list cuts the model into at least {count} subgraphs, and TIDL takes {_MOST_TIDL_SUBGRAPHS}. "
            "Use 16 bits for these layers, or deny fewer."
        )
    opening = f"The export for {toolchain} is incomplete."
    notices = [WarningRecord("export-incomplete", f"{opening} {gap}") for gap in gaps]
    return {"note": " ".join([decision.basis, *gaps])} | TOOLCHAINS[toolchain](decision), notices
