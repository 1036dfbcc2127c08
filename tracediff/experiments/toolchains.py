"""Write settings for a toolchain, under the names that it expects. A new one is one function and one row."""

import copy
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from tracediff.backends.toolchain.jobs import list_kept
from tracediff.base.errors import first_few
from tracediff.experiments.settings import SETTING, TO_16_BITS, TO_FLOAT, QuantizerSettings
from tracediff.graph.expose import save_model
from tracediff.graph.model import Model, bodies
from tracediff.graph.ops import ACTIVATIONS, LINEAR_OPS
from tracediff.graph.topology import Node, Topology, make_name, split_around

_TIDL_FOLDS = {"BatchNormalization", "Add", "Mul"}  # with constants, into a linear layer
_TIDL_HEADS = {*LINEAR_OPS, *_TIDL_FOLDS}  # these take in an activation
_MOST_TIDL_SUBGRAPHS = 16


@dataclass(frozen=True)
class Toolchain:
    write: Callable[[QuantizerSettings], dict[str, Any]]
    takes: Collection[str]  # the kinds of edit that it has a setting for
    list_gaps: Callable[[QuantizerSettings], Iterator[str]] = lambda _: iter(())  # what else it cannot do
    needs_names: bool = False  # it cannot select a node that has none

    def allows(self, settings: QuantizerSettings) -> bool:
        return all(kind in self.takes for kind in settings.kinds)

    def describe_gaps(self, settings: QuantizerSettings) -> list[str]:
        """Say what the toolchain's result will lack. Layers that it cannot give more bits are left in float."""
        lost = [repr(k) for k in settings.kinds if k not in self.takes and not k.startswith("move to")]
        lacking = (
            f"It has no setting for {first_few(lost, 8)}; only the repaired model has that. "
            "Steps build on each other, so more can be lost than that step gained."
        )
        return [*([lacking] if lost else []), *self.list_gaps(settings)]

    def lacks_names(self, settings: QuantizerSettings) -> bool:
        nodes = (
            [*settings.float_nodes, *settings.fused_nodes] if SETTING in self.takes else settings.moved_nodes
        )
        return self.needs_names and not all(node.name for node in nodes)


def save_with_names(model: Model, target: Path) -> None:
    """Save a float model, and give each of its nodes the name that an export has for it."""

    def name_nodes(graph: onnx.GraphProto) -> None:
        for node in graph.node:
            node.name = node.name or make_name(node.op_type, next(filter(None, node.output), ""))
            for body in bodies(node):
                name_nodes(body)

    name_nodes((proto := copy.deepcopy(model.proto)).graph)
    save_model(replace(model, proto=proto), target)


def _write_onnxruntime(settings: QuantizerSettings) -> dict[str, Any]:
    nodes = list(dict.fromkeys(map(settings.name, [*settings.float_nodes, *settings.fused_nodes])))
    if settings.tool == "convert_float_to_float16":  # it would leave a rounding before a listed Cast
        return {
            "node_block_list": [settings.name(node) for node in settings.float_nodes if node.op != "Cast"]
        }
    if settings.tool != "quantize_static":
        return {"nodes_to_exclude": nodes, **settings.switches}
    overrides: dict[str, dict[str, object]]
    overrides = {name: {"rmin": low, "rmax": high} for name, (low, high) in settings.ranges.items()}
    for name, dtype in settings.wide_tensors.items():
        around = [settings.topology.producers.get(name), *settings.topology.consumers(name)]
        if any(node and node not in settings.float_nodes for node in around):
            overrides.setdefault(name, {})["quant_type"] = "QUInt16" if dtype == "uint16" else "QInt16"
    switches = dict(settings.switches)
    options: dict[str, object] = {
        "TensorQuantOverrides": {name: [entry] for name, entry in overrides.items()}
    }
    if settings.unrounded_ops:
        options["OpTypesToExcludeOutputQuantization"] = list(settings.unrounded_ops)
    if "block_size" in switches:
        options["BlockSize"] = switches.pop("block_size")
    return {"nodes_to_exclude": nodes, **switches, "extra_options": options}


def _list_onnxruntime_gaps(settings: QuantizerSettings) -> Iterator[str]:
    if settings.tool == "convert_float_to_float16" and len(settings.float_nodes) > 1:
        yield (
            "The function convert_float_to_float16 still rounds between two listed nodes, which can overflow again. "
            "Use the method OnnxModel(model).convert_float_to_float16, which does not."
        )
    if "quant_format" in settings.switches:
        yield "QOperator nodes take only 8 bits, so these settings write the QDQ format."


def _write_nncf(settings: QuantizerSettings) -> dict[str, Any]:
    names = [node.name or f"{node.op}_nncf_{settings.topology.index(node)}" for node in settings.moved_nodes]
    # OpenVINO splits a layer from its bias, names some after their results, and drops others.
    stems = dict.fromkeys(
        name for node in settings.moved_nodes for name in (node.name, node.outputs[0]) if name
    )
    patterns = [f"^{re.escape(stem)}(/WithoutBiases)?$" for stem in stems]
    return {"ignored_scope": {"names": names, "patterns": patterns, "validate": False}}


def _write_tidl(settings: QuantizerSettings) -> dict[str, Any]:
    ends = (
        settings.dump_names.get(name) or _find_fused_end(settings.topology, name)
        for name in settings.wide_tensors
    )
    return {
        "advanced_options:output_feature_16bit_names_list": ",".join(dict.fromkeys(ends)),
        "deny_list:layer_name": ",".join(node.name or node.outputs[0] for node in settings.float_nodes),
    }


def _list_tidl_gaps(settings: QuantizerSettings) -> Iterator[str]:
    listed = [*settings.wide_tensors, *(node.name or node.outputs[0] for node in settings.float_nodes)]
    if split := [name for name in listed if set(name) & set(", \t")]:
        yield f"It cannot read names with a comma or a space, such as {split[0]!r}. Rename them."
    if (count := _count_subgraphs(settings.topology, {*settings.float_nodes})) > _MOST_TIDL_SUBGRAPHS:
        yield (
            f"The deny list cuts the model into at least {count} subgraphs, and TIDL takes {_MOST_TIDL_SUBGRAPHS}. "
            "Use 16 bits for these layers, or deny fewer."
        )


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
    return sum(number % 2 == 0 for number in split_around(filter(topology.operands, topology.nodes), denied))


def _write_list(settings: QuantizerSettings, key: str) -> dict[str, Any]:
    return {key: list_kept(settings.moved_nodes)["nodes"]}


TOOLCHAINS = {
    "onnxruntime": Toolchain(
        _write_onnxruntime, (TO_FLOAT, TO_16_BITS, SETTING), _list_onnxruntime_gaps, True
    ),
    "nncf": Toolchain(_write_nncf, (TO_FLOAT,)),
    "tidl": Toolchain(_write_tidl, (TO_FLOAT, TO_16_BITS), _list_tidl_gaps),
    "vitis": Toolchain(partial(_write_list, key="nodes_to_exclude"), (TO_FLOAT,), needs_names=True),
    "quark": Toolchain(partial(_write_list, key="exclude"), (TO_FLOAT,), needs_names=True),
    "keep": Toolchain(lambda settings: list_kept(settings.moved_nodes), (TO_FLOAT,), needs_names=True),
}
