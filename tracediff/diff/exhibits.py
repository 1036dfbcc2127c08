"""The values behind a report, kept for `--layer`, the HTML page and the bundle."""

from dataclasses import dataclass, field

from tracediff.diff.paired_traces import LayerValues
from tracediff.graph.model import Model
from tracediff.numerics.levels import Levels
from tracediff.support.arrays import Array
from tracediff.traces.trace import TraceInfo


@dataclass(frozen=True)
class LayerSnapshot:
    """One layer, on the worst sample."""

    view: LayerValues
    grid: Levels
    channel_axis: int
    channel_snr_db: Array  # accumulated, over all samples


@dataclass(frozen=True)
class ReportData:
    reference: TraceInfo
    candidate: TraceInfo
    float_model: Model | None
    candidate_model: Model | None
    layers: dict[str, LayerSnapshot] = field(default_factory=dict)  # the leading suspects, and any asked for
    outputs: dict[str, tuple[Array, Array]] = field(default_factory=dict)  # both sides, on its worst sample
