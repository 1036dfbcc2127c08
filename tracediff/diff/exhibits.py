"""The values behind a report, kept for `--layer`, the HTML page and the bundle."""

from dataclasses import dataclass, field

from tracediff.arrays import Array
from tracediff.diff.bench import View
from tracediff.diff.grid import Grid
from tracediff.graph.model import Model
from tracediff.traces.trace import TraceInfo


@dataclass(frozen=True)
class Exhibit:
    """One layer, on the worst sample."""

    view: View
    grid: Grid
    channel_axis: int
    channel_snr_db: Array  # accumulated, over all samples


@dataclass(frozen=True)
class Exhibits:
    reference: TraceInfo
    candidate: TraceInfo
    float_model: Model | None
    candidate_model: Model | None
    layers: dict[str, Exhibit] = field(default_factory=dict)  # the leading suspects, and any asked for
    outputs: dict[str, tuple[Array, Array]] = field(default_factory=dict)  # both sides, on its worst sample
