"""Choose the quantizer's settings that come nearest to a repair."""

from collections.abc import Iterable, Sequence

from tracediff.export.toolchains import QuantizerSettings, guess_tool
from tracediff.graph.ops import ACTIVATIONS, LINEAR_OPS
from tracediff.graph.topology import Node
from tracediff.repair.analysis import Analysis
from tracediff.repair.counterparts import activation_bounds
from tracediff.repair.moves import EXPORTED_AS_LISTS
from tracediff.repair.plan import Change, Plan

_BASIS = "These changes were measured in the repaired model. Measure again what your toolchain makes of them."


def settings_from_plan(analysis: Analysis, plan: Plan, changes: Sequence[Change]) -> QuantizerSettings:
    topology, quantization = analysis.float_model.topology, analysis.runs.quantization
    ranges, wide = {}, {}
    for quantizer, params in plan.params.items():
        name = analysis.float_name(quantizer.source)
        if params and params.limits and name:
            if not (analysis.is_equalized(quantizer.source) or quantizer in plan.gains):  # it has other units
                ranges[name] = _keep_within_activation(analysis, name, params.limits)
            if params.dtype != quantizer.written.dtype:
                wide[name] = params.dtype
    layers = {*plan.in_float, *(name for name, kernel in plan.kernels.items() if kernel.form == "float")}
    # Where the quantizer cannot give one layer 8 bits, float is the nearest that is as good.
    layers |= set(analysis.labels(plan.moved_to("8 bits"))) & analysis.setup.pairs.keys()
    tool = guess_tool(analysis.model)
    in_float = quantization.list_nodes(layers)
    if tool == "convert_float_to_float16":
        in_float = [node for name in layers for node in analysis.setup.computing_nodes(name)]
    removed = [quantizer for quantizer, params in plan.params.items() if params is None]
    fused = _list_float_nodes(
        analysis, (n for n in analysis.around(removed) if n.op not in LINEAR_OPS | {"Gather"})
    )
    methods = [method for change in changes for method in change.methods]
    settings = {key: value for method in methods for key, value in (method.settings or {}).items()}
    stored = [*plan.operands.values(), *(kernel.weights for kernel in plan.kernels.values())]
    narrow = [held.params for held in stored if held.params and held.params.dtype != "int32"]
    if any(params.scale.size > 1 and not params.block_size for params in narrow):
        settings["per_channel"] = True
    else:
        settings.pop("per_channel", None)
    if blocks := [params.block_size for params in narrow if params.block_size and params.dtype[-1] != "8"]:
        settings["block_size"] = min(blocks)
    return QuantizerSettings(
        topology,
        _BASIS,
        sorted(set(in_float), key=topology.index),
        _list_float_nodes(analysis, plan.moved_to("16 bits")),
        wide,
        ranges,
        weight_settings=settings,
        remedies={m.name: m.settings is not None for m in methods if m not in EXPORTED_AS_LISTS},
        fused_nodes=fused,
        unrounded_ops=sorted(
            {n.op for q in removed for n in q.find_producers(analysis.topology)} & LINEAR_OPS
        ),
        tool=tool,
    )


def _list_float_nodes(analysis: Analysis, nodes: Iterable[Node]) -> list[Node]:
    found = {original for node in nodes for original in analysis.counterparts[node].nodes}
    return sorted(found, key=analysis.float_model.topology.index)


def _keep_within_activation(
    analysis: Analysis, tensor: str, limits: tuple[float, float]
) -> tuple[float, float]:
    """The quantizer may delete a Relu or a Clip, and leave its work to this range."""
    node = analysis.float_model.topology.producers.get(tensor)
    if node is None or node.op not in ACTIVATIONS:
        return limits
    low, high = activation_bounds(analysis.float_model, node)
    return max(limits[0], low), min(limits[1], high)
