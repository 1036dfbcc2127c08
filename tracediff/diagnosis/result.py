"""What a comparison found. docs/report.md describes each field."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypedDict

from tracediff.base.arrays import Array, Tensors
from tracediff.base.errors import WarningRecord
from tracediff.base.levels import Levels
from tracediff.data.traces.trace import TraceInfo
from tracediff.judging.agreement import Generation
from tracediff.judging.user_metric import MetricResult
from tracediff.pairing.unmatched import Unmatched

if TYPE_CHECKING:  # `show` starts without these
    import pandas as pd

    from tracediff.backends.options import RunOptions
    from tracediff.experiments.settings import QuantizerSettings
    from tracediff.graph.model import Model
    from tracediff.judging.detections import Detections
    from tracediff.measure.sample_chunk import LayerValues

SCHEMA = 1
# What a reader asks, in order, and the label of each answer. The first is the headline.
QUESTIONS = {
    "loss": "",
    "texts": "Texts",
    "device": "Device",
    "where": "Where",
    "why": "Why",
    "evidence": "Evidence",
    "advice": "To do",
    "confidence": "How sure",
    "untested": "Not tested",
    "notes": "Note",
}
Answers = Mapping[str, str | Sequence[str]]  # by question: a line, or several


@dataclass(frozen=True)
class Verdict:
    status: str  # ok, localized, diffuse, input or inconclusive
    summary: str
    snr_db: float | None = None  # the worst judged SNR
    culprits: list[str] = field(default_factory=list, hash=False)
    answers: dict[str, list[str]] = field(default_factory=dict, hash=False)  # its lines, by question
    agrees: bool | None = None  # whether enough labels, pixels and detections are kept

    @classmethod
    def of(cls, status: str, answers: Answers, culprits: Sequence[str] = ()) -> "Verdict":
        return cls(status, "", culprits=list(culprits)).add(answers)

    def add(self, answers: Answers) -> "Verdict":
        """Give more answers. The summary follows them, but leaves out the evidence and the texts."""
        merged = {}
        for question in QUESTIONS:
            new = answers.get(question, ())
            lines = [*self.answers.get(question, ()), *([new] if isinstance(new, str) else new)]
            merged[question] = [line.strip() for line in lines if line.strip()]
        merged = {question: lines for question, lines in merged.items() if lines}
        summary = " ".join(
            " ".join(lines) for key, lines in merged.items() if key not in ("evidence", "texts")
        )
        return replace(self, summary=summary, answers=merged)

    def rewrite(self, answers: Answers) -> "Verdict":
        return replace(self, answers={}).add({**self.answers, **answers})

    def open_with(self, words: str) -> "Verdict":
        return self.rewrite({"loss": " ".join([words, *self.answers["loss"]])})


@dataclass(frozen=True)
class Split:
    """A device's error in two parts. Each figure is a worst judged SNR."""

    device: str
    quantization_snr_db: float  # the CPU's run of the candidate, against the reference
    quantization_agreement: float | None
    device_snr_db: float  # the device's run, against the CPU's


@dataclass(frozen=True)
class StreamResult:
    pairs: list[str]  # as --state takes them
    steps: int
    step_snr_db: float | None  # with both sides in the same state
    snr_db: float  # with each in its own
    parts_at: int | None  # the step from which the stream is clearly the worse
    # A step; the stream's SNR from there to the next; and a single step's there.
    curve: list[list[float | None]]


@dataclass(frozen=True)
class Output:
    tensor: str
    cosine: float | None = None
    mae: float | None = None
    snr_db: float | None = None
    argmax_agreement: float | None = None
    kind: str | None = None
    judged_snr_db: float | None = None
    agreement: float | None = None
    judged_on: str | None = None  # what `judged_snr_db` is taken on, where it differs from `snr_db`
    is_count: bool = False  # `judged_snr_db` only counts labels, detections or rows
    holds_labels: bool = False  # or indices, of which `snr_db` means nothing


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
    share: float | None = None
    module: str | None = None
    role: str | None = None  # culprit, contributor, minor, victim or harmless
    inherits_from: str | None = None  # the chief source of its error, where it adds little of that itself
    ops: str | None = None  # of a layer of several nodes, as in Conv+Relu


@dataclass(frozen=True)
class RemedyResult:
    action: str
    tensors: list[str]
    nodes: list[str]  # to leave in float, where that is the action
    verified: bool  # by a real run; otherwise the figures are predicted
    snr_db: float | None
    agreement: float | None
    plan: list[dict[str, Any]] = field(default_factory=list)
    file_bytes: int | None = None  # of the changed model, where one was built
    not_run: str | None = None  # why it could not be tried
    metric: float | None = None  # the user's
    is_advised: bool = False


@dataclass(frozen=True)
class Iterations:
    """One tensor of a Loop's or a Scan's body."""

    tensor: str
    loop: str  # that node's first output
    snr_db: list[float]  # in each iteration
    start: int | None  # the first iteration in which it is poor, from 0


@dataclass(frozen=True)
class SampleScore:
    sample: str
    snr_db: float  # the worst judged SNR
    agreement: float | None
    traced: bool


COLUMNS = tuple(column.name for column in fields(Layer))


class RunInfo(TypedDict, total=False):
    """How a report was made. A saved report may lack any of it."""

    tracediff: str
    reference: dict[str, Any] | None
    candidate: dict[str, Any] | None
    baseline: dict[str, Any] | None
    samples: int
    traced_samples: int
    worst_sample: Any
    ranked_by: str
    culprits: list[str]
    graph_order: list[str]
    command: str


@dataclass(frozen=True)
class LayerSnapshot:
    """One layer, on the worst sample."""

    values: "LayerValues"
    levels: Levels
    channel_axis: int
    channel_snr_db: Array  # accumulated, over all samples


@dataclass(frozen=True)
class Boxes:
    """Both sides' confident detections, on the worst sample."""

    output: str
    sides: "list[Detections]"
    feed: Tensors


@dataclass(frozen=True)
class DeviceRun:
    """How to repeat a provider's run on the worst sample. A saved trace has none: its options may be a stranger's."""

    options: "RunOptions"
    feed: Tensors


@dataclass(frozen=True)
class ReportData:
    """What `--layer`, the HTML page, the bundle and the exports need besides the report's fields."""

    reference: TraceInfo
    candidate: TraceInfo
    float_model: "Model | None"
    candidate_model: "Model | None"
    layers: dict[str, LayerSnapshot]  # the leading suspects, and any asked for
    outputs: dict[str, tuple[Array, Array, Tensors]]  # on each one's worst sample: both sides, and the feed
    faulty: frozenset[str]  # the layers that stand out, whether or not that matters
    cause_details: dict[str, str]  # by tensor: which case of its cause was found
    cause_meanings: dict[str, str]  # by code
    verdict_rule: str  # the name of the rule that gave the verdict
    exports: "list[tuple[RemedyResult, QuantizerSettings]]"  # the advised remedy, then the others that help
    tool: str  # the function of onnxruntime that makes such a candidate
    candidate_tensors: dict[str, str]  # as the candidate's model names them; a row names a dump's file
    device_run: DeviceRun | None
    labels: tuple[Sequence[str], Sequence[str]]  # of each side's samples, which a bundle leaves out
    boxes: Boxes | None
    # The files of the smallest job that a toolchain gets wrong.
    cut: dict[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True, eq=False, kw_only=True)
class SharedFields:
    """What a Report and its JSON hold under the same names."""

    verdict: Verdict
    metric: MetricResult | None = None
    stream: StreamResult | None = field(default=None, repr=False)
    generation: Generation | None = None
    outputs: list[Output]
    remedies: list[RemedyResult] = field(default_factory=list)  # the best first
    iterations: list[Iterations] = field(default_factory=list, repr=False)  # for each loop, by blame
    split: Split | None = None
    worst_samples: list[SampleScore] = field(default_factory=list, repr=False)
    untested: list[str] = field(default_factory=list)  # what the samples never tried
    unmatched: list[Unmatched] = field(repr=False)
    warnings: list[WarningRecord]
    run: RunInfo = field(default_factory=RunInfo, repr=False)


@dataclass(frozen=True, eq=False, kw_only=True)
class Report(SharedFields):
    """docs/api.md lists the public members."""

    rows: list[Layer] = field(repr=False)  # in rank order
    data: ReportData | None = field(default=None, repr=False)  # a saved report has none

    @property
    def is_count(self) -> bool:
        """Whether the verdict's SNR only counts labels, detections or rows, so that no reader is shown it."""
        judged = [output for output in self.outputs if output.judged_snr_db is not None]
        return bool(judged) and min(judged, key=lambda output: output.judged_snr_db or 0).is_count

    @cached_property
    def layers(self) -> "pd.DataFrame":
        """One row for each layer, in rank order."""
        import pandas as pd

        measured = {
            c: float for c in COLUMNS if c.endswith("_db") or c in ("cosine", "mae", "max_abs_error", "share")
        }
        return pd.DataFrame(map(asdict, self.rows), columns=list(COLUMNS)).astype(measured)

    def to_dict(self) -> dict[str, Any]:
        """The fields of the JSON report."""
        document = asdict(replace(self, data=None))
        del document["data"]
        document["layers"] = document.pop("rows")
        return {"schema": SCHEMA, **document}
