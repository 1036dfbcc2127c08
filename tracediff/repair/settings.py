"""What to tell a quantizer: from a repair that was run, or from a ranking alone."""

from collections.abc import Iterable, Sequence

from tracediff.diff.result import Layer, Report
from tracediff.errors import TracediffError
from tracediff.export.toolchains import QuantizerSettings
from tracediff.graph.quantized import CONVERSIONS
from tracediff.graph.topology import Node, Topology
from tracediff.repair import remedies
from tracediff.repair.analysis import QdqAnalysis
from tracediff.repair.plan import AND, Change, Plan

_LISTED_SHARE = 0.1  # of the layers, where the loss is spread out
_ABOUT_THE_RESULT = {"clipping", "coarse", "rounding", None}


def settings_from_plan(analysis: QdqAnalysis, plan: Plan, changes: Sequence[Change]) -> QuantizerSettings:
    topology = analysis.float_model.topology

    def float_nodes(nodes: Iterable[Node]) -> list[Node]:
        return sorted(
            {twin for node in nodes for twin in analysis.counterparts[node].nodes}, key=topology.place
        )

    ranges, wide = {}, {}
    for quantizer, grid in plan.grids.items():
        if grid and grid.limits and (name := analysis.float_name(quantizer.source)):
            if not analysis.is_equalized(quantizer.source):  # its range would be in other units
                ranges[name] = grid.limits
            if grid.dtype != quantizer.written.dtype:
                wide[name] = grid.dtype
    kept = [change for change in changes if not (change.plan.in_float or change.plan.in_16_bits)]
    names = list(dict.fromkeys(name for change in kept for name in change.remedy.split(AND)))
    settings = {}
    if {remedies.RESTORE_WEIGHTS.name, remedies.NARROW_WEIGHTS.name}.intersection(names):
        grids = (held.grid for held in plan.operands.values())
        settings["per_channel"] = any(grid and grid.scale.size > 1 for grid in grids)
    if remedies.NARROW_WEIGHTS.name in names:
        settings["reduce_range"] = True
    basis = (
        "These changes were measured in the repaired model. Measure again what your toolchain makes of them."
    )
    return QuantizerSettings(
        topology,
        basis,
        float_nodes(plan.in_float),
        float_nodes(plan.in_16_bits),
        wide,
        ranges,
        weight_settings={name: value for name, value in settings.items() if value},
        remedies=names,
    )


def settings_from_ranking(report: Report) -> QuantizerSettings:
    """The suspects both in 16 bits and in float, for the user to try one after the other."""
    data = report.data
    topology = data and (data.float_model.topology if data.float_model else data.reference.topology)
    if not (data and topology) or any(node.op in CONVERSIONS for node in topology.nodes):
        raise TracediffError(
            "--export needs the float model's names. Give that model as the reference or --model."
        )
    rows, ends = _suspects(report), {row.tensor for row in report.rows}
    nodes = set[Node]()
    for row in rows:
        nodes.update(filter(topology.operands, topology.upstream([row.tensor], ends)[0]))
        if row.cause in _ABOUT_THE_RESULT:  # a quantizer keeps a tensor in integers for any reader that is
            nodes.update(_reading_layers(topology, row.tensor))
    basis = "Unverified: these lists follow the ranking, and no model was run with them."
    if not rows:
        basis += f" They are empty, since the verdict ({report.verdict.status}) blames no layer."
    is_tidl = data.candidate.kind.startswith("tidl")
    return QuantizerSettings(
        topology,
        basis,
        sorted(nodes, key=topology.place),
        wide_tensors={row.tensor: "uint16" for row in rows},
        dump_names={row.tensor: row.candidate_tensor for row in rows if is_tidl},
    )


def _suspects(report: Report) -> list[Layer]:
    if report.verdict.status in ("ok", "input"):
        return []
    if report.verdict.status == "localized" and report.run["culprits"]:
        return [row for row in report.rows if row.tensor in report.run["culprits"]]
    return report.rows[: max(1, int(_LISTED_SHARE * len(report.rows)))]


def _reading_layers(topology: Topology, tensor: str) -> list[Node]:
    """With their activations, which would otherwise be quantized as layers of their own."""
    readers = topology.consumers(tensor)
    later = (node for reader in readers for node in topology.consumers(reader.outputs[0]))
    return [*readers, *(node for node in later if node.op in ("Relu", "Clip"))]
