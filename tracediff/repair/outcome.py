"""What a repair did, gained and cost. docs/fix.md describes each field."""

from dataclasses import asdict, dataclass, field
from typing import Any

from tracediff.errors import Notice
from tracediff.graph.model import Model
from tracediff.repair.exports import Decision

SCHEMA = 1
GOOD_DB = 30.0  # without a target, no layer leaves int8 for more than this


@dataclass(frozen=True)
class Step:
    remedy: str
    tensors: list[str]
    cause: str | None
    search_snr_db: float
    held_out_snr_db: float | None


@dataclass(frozen=True)
class Figures:
    """One model. SNRs are on the held-out samples if there are any, except for `search_snr_db`."""

    snr_db: float  # of the worst gauge
    gauges: dict[str, float]
    search_snr_db: float
    layers_outside_int8: int
    file_bytes: int
    latency_ms: float


@dataclass(frozen=True, kw_only=True)
class Outcome:
    target_snr_db: float | None
    search_samples: list[str]
    held_out_samples: list[str]
    layers: int
    movable_layers: int
    before: Figures
    after: Figures
    steps: list[Step]
    moved_to_16_bits: list[str]
    moved_to_float: list[str]
    warnings: list[Notice]
    model: Model = field(repr=False)
    decision: Decision = field(repr=False)

    @property
    def missed_target(self) -> bool:
        return self.target_snr_db is not None and self.after.snr_db < self.target_snr_db

    def to_dict(self) -> dict[str, Any]:
        """What `--json` writes."""
        plain = {name: value for name, value in vars(self).items() if name not in ("model", "decision")}
        nested = {
            "before": asdict(self.before),
            "after": asdict(self.after),
            "steps": [asdict(step) for step in self.steps],
            "warnings": [asdict(notice) for notice in self.warnings],
        }
        return {"schema": SCHEMA, "missed_target": self.missed_target} | plain | nested
