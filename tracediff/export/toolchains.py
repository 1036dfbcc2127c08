"""A decision as the settings of a quantizer, under the names which that quantizer expects."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tracediff.errors import WarningRecord, first_few, pluralize
from tracediff.graph.topology import Node, Topology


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
    weight_settings: Mapping[str, bool] = field(default_factory=dict)  # per_channel, reduce_range
    # The repair's remedies that kept layers in their integers, and whether onnxruntime has a setting for each.
    remedies: Mapping[str, bool] = field(default_factory=dict)

    @property
    def moved_nodes(self) -> list[Node]:
        return sorted({*self.float_nodes, *self.wide_nodes}, key=self.topology.index)


def _names(nodes: Iterable[Node]) -> list[str]:
    """An empty name would stand for every unnamed node."""
    return [node.name for node in nodes if node.name]


def _onnxruntime(decision: QuantizerSettings) -> dict[str, Any]:
    overrides: dict[str, dict[str, object]]
    overrides = {name: {"rmin": low, "rmax": high} for name, (low, high) in decision.ranges.items()}
    for name, dtype in decision.wide_tensors.items():
        if decision.topology.producers.get(name) not in decision.float_nodes:
            overrides.setdefault(name, {})["quant_type"] = "QUInt16" if dtype == "uint16" else "QInt16"
    return {
        "nodes_to_exclude": _names(decision.float_nodes),
        **decision.weight_settings,
        "extra_options": {"TensorQuantOverrides": {name: [entry] for name, entry in overrides.items()}},
    }


def _nncf(decision: QuantizerSettings) -> dict[str, Any]:
    names = [node.name or f"{node.op}_nncf_{decision.topology.index(node)}" for node in decision.moved_nodes]
    return {"ignored_scope": {"names": names}}


def _tidl(decision: QuantizerSettings) -> dict[str, Any]:
    wide = [decision.dump_names.get(name, name) for name in decision.wide_tensors]
    denied = [node.name or node.outputs[0] for node in decision.float_nodes]
    return {
        "advanced_options:output_feature_16bit_names_list": ",".join(wide),
        "deny_list:layer_name": ",".join(denied),
    }


def _vitis(decision: QuantizerSettings) -> dict[str, Any]:
    return {"nodes_to_exclude": _names(decision.moved_nodes)}


TOOLCHAINS = {"onnxruntime": _onnxruntime, "nncf": _nncf, "tidl": _tidl, "vitis": _vitis}


def export(decision: QuantizerSettings, toolchain: str) -> tuple[dict[str, Any], list[WarningRecord]]:
    """The settings with a note on their basis, and what they cannot say."""
    gaps, is_ort = [], toolchain == "onnxruntime"
    if lost := [repr(name) for name, in_ort in decision.remedies.items() if not (in_ort and is_ort)]:
        gaps.append(f"It has no setting for {first_few(lost, 8)}; only the repaired model has that.")
    nodes = decision.moved_nodes if toolchain == "vitis" else decision.float_nodes
    if toolchain in ("onnxruntime", "vitis") and (unnamed := [node for node in nodes if not node.name]):
        gaps.append(
            f"It selects nodes by name, and {pluralize(len(unnamed), 'node')} to leave out, such as the one that "
            f"computes {unnamed[0].outputs[0]}, have none. Name the float model's nodes and run this again."
        )
    listed = [*decision.wide_tensors, *_names(decision.float_nodes)] if toolchain == "tidl" else []
    if split := [name for name in listed if set(name) & set(", \t")]:
        gaps.append(f"It cannot read names with a comma or a space, such as {split[0]!r}. Rename them.")
    opening = f"The export for {toolchain} is incomplete."
    notices = [WarningRecord("export-incomplete", f"{opening} {gap}") for gap in gaps]
    return {"note": " ".join([decision.basis, *gaps])} | TOOLCHAINS[toolchain](decision), notices
