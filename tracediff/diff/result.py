"""What a comparison found. docs/report.md describes each field."""

from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tracediff.errors import WarningRecord

if TYPE_CHECKING:
    import pandas as pd

    from tracediff.diff.exhibits import ReportData

SCHEMA = 1


@dataclass(frozen=True)
class Verdict:
    status: str  # ok, localized, diffuse, input or inconclusive
    summary: str


@dataclass(frozen=True)
class Output:
    tensor: str
    cosine: float | None = None
    mae: float | None = None
    snr_db: float | None = None
    argmax_agreement: float | None = None


@dataclass(frozen=True, kw_only=True)
class Layer:
    rank: int
    tensor: str
    node: str | None
    op: str | None
    shape: list[int]
    cosine: float | None
    mae: float | None
    snr_db: float
    max_abs_error: float | None
    non_finite: int
    worst_channel: int | None
    worst_channel_snr_db: float | None
    own_snr_db: float | None = None
    impact_snr_db: float | None = None
    baseline_snr_db: float | None = None
    cause: str | None = None
    evidence: str | None = None
    advice: str | None = None
    candidate_tensor: str
    matched_by: str


@dataclass(frozen=True)
class Unmatched:
    tensor: str
    side: str  # reference or candidate
    reason: str


COLUMNS = tuple(column.name for column in fields(Layer))


@dataclass(frozen=True, eq=False)
class Report:
    """The public members are `verdict`, `outputs`, `layers`, `unmatched`, `warnings` and `to_dict`."""

    verdict: Verdict
    outputs: list[Output]
    rows: list[Layer] = field(repr=False)  # in rank order
    unmatched: list[Unmatched] = field(repr=False)
    warnings: list[WarningRecord]
    # How the report was made: both sides, the samples, the ranking, the culprits and the graph order.
    run: dict[str, Any] = field(repr=False)
    data: "ReportData | None" = field(default=None, repr=False)  # a saved report has none

    @cached_property
    def layers(self) -> "pd.DataFrame":
        """One row for each layer, in rank order."""
        import pandas as pd

        measured = {c: float for c in COLUMNS if c.endswith("_db") or c in ("cosine", "mae", "max_abs_error")}
        return pd.DataFrame(map(asdict, self.rows), columns=list(COLUMNS)).astype(measured)

    def to_dict(self) -> dict[str, Any]:
        """The fields of the JSON report."""
        return {
            "schema": SCHEMA,
            "verdict": asdict(self.verdict),
            "outputs": [asdict(output) for output in self.outputs],
            "layers": [asdict(row) for row in self.rows],
            "unmatched": [asdict(entry) for entry in self.unmatched],
            "warnings": [asdict(notice) for notice in self.warnings],
            "run": self.run,
        }
