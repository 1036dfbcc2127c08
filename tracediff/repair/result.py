"""What a repair did, gained and cost. docs/fix.md describes each field."""

from dataclasses import asdict, dataclass, field
from typing import Any

from tracediff.backends.stream import Stream
from tracediff.base.errors import WarningRecord
from tracediff.base.schema import pick_fields
from tracediff.experiments.experiment import SLIP_DB
from tracediff.experiments.remedies.table import Change
from tracediff.experiments.settings import QuantizerSettings
from tracediff.graph.model import Model
from tracediff.judging.agreement import Agreement, Generation
from tracediff.judging.user_metric import MetricResult
from tracediff.repair.samples import Interval

_SCHEMA = 1


@dataclass(frozen=True)
class Step:
    change: Change
    search_snr_db: float
    held_out_snr_db: float | None

    def to_dict(self) -> dict[str, object]:
        change = self.change
        return {
            "remedy": change.name,
            "tensors": list(change.tensors),
            "cause": change.cause,
            **pick_fields(self, "search_snr_db", "held_out_snr_db"),
            "needs_float": change.needs_float,
        }


@dataclass(frozen=True)
class Option:
    """A better model that was run, and that --max-float forbade."""

    max_float_percent: int
    search_snr_db: float


@dataclass(frozen=True)
class Alternative:
    """A model that the search ran. `fix --plan` builds it again."""

    action: str
    search_snr_db: float
    latency: float  # as multiples of the candidate's
    size: float
    plan: list[dict[str, Any]]


@dataclass(frozen=True)
class Split:
    """How to join an output again."""

    parts: list[str]
    axis: int


@dataclass(frozen=True)
class MetricFigure:
    tensor: str
    description: str
    snr_db: float


@dataclass(frozen=True)
class Figures:
    """The accuracy and cost of one model. All but `search_snr_db` are on any held-out samples."""

    snr_db: float  # of the worst output metric
    unjudged: list[str]  # outputs of another length in every sample, whose values that figure leaves out
    snr_range_db: Interval | None
    is_on_all: bool  # the held-out samples alone would flatter it
    agreement: Agreement | None
    agreement_range: Interval | None
    metrics: list[MetricFigure]
    search_snr_db: float
    layer_count_outside_int8: int
    fused_quantizer_count: int
    file_bytes: int
    latency_ms: float
    task: MetricResult | None  # the user's metric
    stream_snr_db: float | None  # over the whole stream

    def to_dict(self) -> dict[str, object]:
        return {
            **pick_fields(self, "snr_db", "search_snr_db", "layer_count_outside_int8"),
            **pick_fields(self, "file_bytes", "latency_ms", "stream_snr_db"),
            "gauges": [asdict(metric) for metric in self.metrics],
            "metric": self.task and asdict(self.task),
            "agreement": self.agreement and self.agreement.value,
            **pick_fields(self, "agreement_range", "snr_range_db", "is_on_all", "fused_quantizer_count"),
        }


@dataclass(frozen=True, kw_only=True)
class RepairResult:
    target_snr_db: float | None
    search_samples: list[str]
    held_out_samples: list[str]
    stream: Stream | None
    layer_count: int
    movable_layer_count: int
    float_file_bytes: int
    float_latency_ms: float
    before: Figures
    after: Figures
    steps: list[Step]
    is_confirmed: bool  # the held-out samples show a gain beyond chance
    rejected_snr_db: float | None  # of the search's model, where the held-out samples found it worse
    stopped_by: str | None  # "time limit" or "interrupt"
    moved_to_8_bits: list[str]
    moved_to_16_bits: list[str]
    moved_to_float: list[str]
    split_outputs: dict[str, Split]
    beyond_budget: Option | None
    alternatives: list[Alternative]
    warnings: list[WarningRecord]
    model: Model = field(repr=False)
    settings: QuantizerSettings = field(repr=False)
    generations: list[Generation] = field(default_factory=list)  # of the candidate, and of any repair

    @property
    def missed_target(self) -> bool:
        return self.missed_snr or (self.after.task is not None and self.after.task.status != "ok")

    @property
    def basis(self) -> str:
        """The note of an export."""
        return "These changes were measured in the repaired model. Measure again what your toolchain makes of them."

    @property
    def missed_snr(self) -> bool:
        target = self.target_snr_db
        return target is not None and (self.after.snr_db < target or bool(self.after.unjudged))

    @property
    def has_backfired(self) -> bool:
        """Whether the search's model was worse by more than chance, so that the samples misled it."""
        return self.rejected_snr_db is not None and self.rejected_snr_db < self.before.snr_db - SLIP_DB

    def to_dict(self) -> dict[str, Any]:
        """What `--json` writes."""
        return {
            "schema": _SCHEMA,
            **pick_fields(self, "target_snr_db", "missed_target", "search_samples", "held_out_samples"),
            **pick_fields(self, "layer_count", "movable_layer_count", "moved_to_16_bits", "moved_to_float"),
            "metric": self.after.task and asdict(self.after.task),
            "stream": self.stream
            and {
                "pairs": self.stream.list_pairs(),
                "steps": len(self.stream.labels),
                "snr_db": self.after.stream_snr_db,
            },
            "float": {"file_bytes": self.float_file_bytes, "latency_ms": self.float_latency_ms},
            "split_outputs": {name: asdict(split) for name, split in self.split_outputs.items()},
            "remedies": [asdict(own) for own in self.alternatives],
            "before": self.before.to_dict(),
            "after": self.after.to_dict(),
            "generation": {"before": asdict(self.generations[0]), "after": asdict(self.generations[-1])}
            if self.generations
            else None,
            "steps": [step.to_dict() for step in self.steps],
            "warnings": [asdict(record) for record in self.warnings],
            **pick_fields(self, "moved_to_8_bits", "is_confirmed", "rejected_snr_db", "stopped_by"),
            "beyond_budget": self.beyond_budget and asdict(self.beyond_budget),
        }
