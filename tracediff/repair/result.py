"""What a repair did, gained and cost. docs/fix.md describes each field."""

from dataclasses import dataclass, field
from typing import Any

from tracediff.errors import WarningRecord
from tracediff.export.toolchains import QuantizerSettings
from tracediff.graph.model import Model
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
    """One model. SNRs are on the held-out samples if there are any, except for `search_snr_db`."""

    snr_db: float  # of the worst gauge
    metrics: list[MetricFigure]
    search_snr_db: float
    layer_count_outside_int8: int
    file_bytes: int
    latency_ms: float

    def to_dict(self) -> dict[str, object]:
        return {
            **pick_fields(
                self, "snr_db", "search_snr_db", "layer_count_outside_int8", "file_bytes", "latency_ms"
            ),
            "gauges": [pick_fields(metric, "tensor", "description", "snr_db") for metric in self.metrics],
        }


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
        return {
            "schema": _SCHEMA,
            **pick_fields(self, "target_snr_db", "missed_target", "search_samples", "held_out_samples"),
            **pick_fields(self, "layer_count", "movable_layer_count", "moved_to_16_bits", "moved_to_float"),
            "before": self.before.to_dict(),
            "after": self.after.to_dict(),
            "steps": [
                pick_fields(step, "remedy", "tensors", "cause", "search_snr_db", "held_out_snr_db")
                for step in self.steps
            ],
            "warnings": [pick_fields(notice, "code", "message") for notice in self.warnings],
        }
