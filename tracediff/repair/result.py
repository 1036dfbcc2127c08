"""What a repair did, gained and cost, and the quantizer's settings for it. docs/fix.md describes each field."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tracediff.errors import WarningRecord
from tracediff.export.toolchains import QuantizerSettings
from tracediff.graph.model import Model
from tracediff.graph.topology import Node
from tracediff.repair.analysis import QdqAnalysis
from tracediff.repair.plan import Change, Plan
from tracediff.support.schema import pick_fields

_SCHEMA = 1
GOOD_DB = 30.0  # without a target, no layer leaves int8 for more than this


@dataclass(frozen=True)
class Step:
    remedy: str
    tensors: list[str]
    cause: str | None
    search_snr_db: float
    held_out_snr_db: float | None


@dataclass(frozen=True)
class MetricFigure:
    tensor: str
    description: str
    snr_db: float


@dataclass(frozen=True)
class Figures:
    """The accuracy and cost of one model. SNRs other than `search_snr_db` are on any held-out samples."""

    snr_db: float  # of the worst output metric
    metrics: list[MetricFigure]
    search_snr_db: float
    layer_count_outside_int8: int
    file_bytes: int
    latency_ms: float

    def to_dict(self) -> dict[str, object]:
        snrs = pick_fields(self, "snr_db", "search_snr_db")
        costs = pick_fields(self, "layer_count_outside_int8", "file_bytes", "latency_ms")
        metrics = [pick_fields(metric, "tensor", "description", "snr_db") for metric in self.metrics]
        return snrs | costs | {"gauges": metrics}


@dataclass(frozen=True, kw_only=True)
class RepairResult:
    target_snr_db: float | None
    search_samples: list[str]
    held_out_samples: list[str]
    layer_count: int
    movable_layer_count: int
    before: Figures
    after: Figures
    steps: list[Step]
    moved_to_16_bits: list[str]
    moved_to_float: list[str]
    warnings: list[WarningRecord]
    model: Model = field(repr=False)
    decision: QuantizerSettings = field(repr=False)

    @property
    def missed_target(self) -> bool:
        return self.target_snr_db is not None and self.after.snr_db < self.target_snr_db

    def to_dict(self) -> dict[str, Any]:
        """What `--json` writes."""
        step_fields = ("remedy", "tensors", "cause", "search_snr_db", "held_out_snr_db")
        return {
            "schema": _SCHEMA,
            **pick_fields(self, "target_snr_db", "missed_target", "search_samples", "held_out_samples"),
            **pick_fields(self, "layer_count", "movable_layer_count", "moved_to_16_bits", "moved_to_float"),
            "before": self.before.to_dict(),
            "after": self.after.to_dict(),
            "steps": [pick_fields(step, *step_fields) for step in self.steps],
            "warnings": [pick_fields(record, "code", "message") for record in self.warnings],
        }


def settings_from_plan(analysis: QdqAnalysis, plan: Plan, changes: Sequence[Change]) -> QuantizerSettings:
    """Choose the quantizer's settings that come nearest to a repair."""
    topology = analysis.float_model.topology

    def float_nodes(nodes: Iterable[Node]) -> list[Node]:
        found = {original for node in nodes for original in analysis.counterparts[node].nodes}
        return sorted(found, key=topology.index)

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
    if not any(stored.params and stored.params.scale.size > 1 for stored in plan.operands.values()):
        settings.pop("per_channel", None)
    return QuantizerSettings(
        topology,
        "These changes were measured in the repaired model. Measure again what your toolchain makes of them.",
        float_nodes(plan.in_float),
        float_nodes(plan.in_16_bits),
        wide,
        ranges,
        weight_settings=settings,
        remedies={remedy.name: remedy.settings is not None for remedy in used},
    )
