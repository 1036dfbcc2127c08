"""Choose a quantizer's settings from a repair that was run."""

from collections.abc import Iterable, Sequence

from tracediff.export.toolchains import QuantizerSettings
from tracediff.graph.topology import Node
from tracediff.repair.analysis import QdqAnalysis
from tracediff.repair.plan import Change, Plan


def settings_from_plan(analysis: QdqAnalysis, plan: Plan, changes: Sequence[Change]) -> QuantizerSettings:
    topology = analysis.float_model.topology

    def float_nodes(nodes: Iterable[Node]) -> list[Node]:
        return sorted(
            {twin for node in nodes for twin in analysis.counterparts[node].nodes}, key=topology.index
        )

    ranges, wide = {}, {}
    for quantizer, params in plan.params.items():
        if params and params.limits and (name := analysis.float_name(quantizer.source)):
            if not analysis.is_equalized(quantizer.source):  # its range would be in other units
                ranges[name] = params.limits
            if params.dtype != quantizer.written.dtype:
                wide[name] = params.dtype
    kept = [change for change in changes if not (change.plan.in_float or change.plan.in_16_bits)]
    used = list(dict.fromkeys(remedy for change in kept for remedy in change.remedies))
    settings = dict.fromkeys((setting for remedy in used for setting in remedy.settings or ()), True)
    if "per_channel" in settings:
        settings["per_channel"] = any(
            held.params and held.params.scale.size > 1 for held in plan.operands.values()
        )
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
        remedies={remedy.name: remedy.settings is not None for remedy in used},
    )
