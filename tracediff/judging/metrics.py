"""Where and how the SNR of an output is judged.

An output's plain SNR can hide damage. A constant added to all logits is signal that no user reads, a saturated
Softmax reads 60 dB over logits at 19 dB, and a denoiser's copy of its input drowns all that it computes.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array
from tracediff.base.masks import find_still_masked
from tracediff.base.metrics import energies
from tracediff.graph.ops import LINEAR_OPS, MOVES
from tracediff.graph.topology import Topology
from tracediff.judging.kinds import (
    CHOOSING,
    CLASSES,
    COMPARING,
    EMBEDDING,
    LANDMARKS,
    MASK,
    PASSING,
    SOUND,
    SQUASHING,
    VALUES,
    find_class_axis,
    find_final_op,
    find_label_source,
    holds_labels,
)
from tracediff.judging.parts import Columns, Part, SmallColumns, Spread, Variation, WorstSample

Check = Callable[[Array, Array], Part]
LABELS, SPECTRUM, OVERLAP, COUNT = "labels", "spectrum", "overlap", "count"

_WINDOW = 512  # values of sound: 10 to 30 ms
_FEW_CLASSES = 256  # of more, each is too rare to count by itself


@dataclass(frozen=True)
class OutputMetric:
    """A tensor whose SNR stands for some `outputs`."""

    outputs: tuple[str, ...]
    tensor: str
    label: str
    allowance_db: float = 0  # how much lower it may be than the thresholds ask
    form: str | None = None  # in which it is compared, if not value by value
    limit: float | None = None  # logits are clipped to this first
    class_axis: int | None = None  # along which the mean is taken out
    signal: str | None = None  # another tensor, whose energy is the signal
    checks: tuple[Check, ...] = field(default=(), compare=False)  # of the parts that count by themselves

    def read(self, reference: Array, candidate: Array, real: Array | None = None) -> tuple[Array, list[Part]]:
        """Measure signal and error energy where `real` is true. For labels, their number and how many differ."""
        if reference.shape != candidate.shape:
            return np.array([1.0, 1.0]), []
        counted = np.broadcast_to(True if real is None else real, reference.shape)
        if self.form == LABELS:
            return np.array([counted.sum(), (counted & (reference != candidate)).sum()], float), []
        reference, candidate = (
            v.astype(np.promote_types(v.dtype, np.float32), copy=False) for v in (reference, candidate)
        )
        is_finite = np.isfinite(reference)
        if reference.size and not is_finite.any():
            return np.array([0.0, np.inf]), []  # NaN or infinity on both sides is no agreement
        masked = find_still_masked(reference, candidate)
        if masked.any():  # a logit only has to stay low, and any other value has to stay what it is
            is_logit = self.class_axis is not None or self.limit is not None
            counted = counted & ~(masked & (is_logit or np.isclose(candidate, reference, rtol=0.01)))
        if not is_finite.all():
            is_same = (reference == candidate) | (np.isnan(reference) & np.isnan(candidate))
            counted = counted & (is_finite | ~is_same)
        first, second = (self._prepare(values, counted) for values in (reference, candidate))
        sums = np.array(energies(first, second))
        is_measurable = first.size and np.isfinite(sums).all()
        return sums, [check(first, second) for check in self.checks if is_measurable]

    def _prepare(self, values: Array, counted: Array) -> Array:
        if self.class_axis is not None and -values.ndim <= self.class_axis < values.ndim:
            finite = counted & np.isfinite(values)
            total = values.sum(self.class_axis, keepdims=True, where=finite, dtype=float)
            values = values - (total / finite.sum(self.class_axis, keepdims=True).clip(1)).astype(
                values.dtype
            )
        if not counted.all():
            values = np.where(counted, values, 0)
        if self.limit:
            values = values.clip(-self.limit, self.limit)
        return _compute_spectrogram(values) if self.form == SPECTRUM and values.size else values


def name_output(output: str) -> str:
    return "the output" if output == "output" else f"the output {output}"


def are_probabilities(values: Array) -> bool:
    return bool(values.size and values.min() >= 0 and values.max() <= 1)


def choose_metrics(
    topology: Topology, paired: Container[str], output: str, kind: str, values: Array | None, may_shift: bool
) -> list[OutputMetric]:
    """Choose all metrics of one output. It has no `values` if it is unpaired, or no tensor."""
    # The rows of a batch are samples. Those of a stream's steps, which are joined later, are not.
    sample = partial(WorstSample.measure, is_batch=values is not None and values.ndim > 1 and len(values) > 1)
    has_labels = values is not None and holds_labels(topology, output, values)
    is_renamed = has_labels or topology.op(output) in ("Cast", "LabelEncoder")
    logits = [
        replace(m, checks=(sample,)) for m in _choose_logit_metrics(topology, paired, output, is_renamed)
    ]
    if values is None:
        where = "the last paired tensor before an output"
        return logits + choose_earlier_metrics(topology, paired, [output], (output,), where)
    plain, final = OutputMetric((output,), output, name_output(output)), find_final_op(topology, output)
    if has_labels or (kind in (CLASSES, MASK) and values.dtype.kind != "f"):
        # One flipped label would outweigh all else, so labels have an SNR only if their logits have none.
        allowance = thresholds.LABELS_DB if kind in (CLASSES, MASK) else 0
        return logits or [replace(plain, form=LABELS, allowance_db=allowance)]
    if kind == SOUND:
        return [replace(plain, label=f"the spectrum of {plain.label}", form=SPECTRUM, checks=(sample,))]
    axis = find_class_axis(topology, output, values)
    if kind not in (CLASSES, MASK):
        checks = tuple(_list_checks(kind, values, axis, final, sample))
        return [*logits, replace(plain, checks=checks), *_choose_branch_metric(topology, paired, plain)]
    classes = values.shape[axis] if values.ndim >= (4 if kind == MASK else 1) else 1
    if classes < 2 or final in ("Softmax", "Sigmoid") or (final is None and are_probabilities(values)):
        return [*logits, replace(plain, checks=(partial(sample, are_scores=True),))]
    columns = partial(Columns.measure, axis=axis, are_centred=True)
    centred = replace(
        plain, class_axis=axis, checks=(sample, columns) if classes <= _FEW_CLASSES else (sample,)
    )
    if may_shift or final == "LogSoftmax":
        return [*logits, centred]
    # A shift does no harm before a Softmax, but the application may apply a Sigmoid or a threshold instead.
    shifted = replace(plain, label=f"{plain.label}, with its offset,", limit=np.inf)
    return [centred, replace(shifted, allowance_db=thresholds.SLIGHT_DB)]


def choose_earlier_metrics(
    topology: Topology, paired: Container[str], tensors: Iterable[str], outputs: tuple[str, ...], where: str
) -> list[OutputMetric]:
    """Choose metrics on the last `paired` tensors before some others."""
    before = set(topology.upstream(tensors, paired)[1]) - {*topology.inputs, *topology.outputs}
    return [OutputMetric(outputs, name, f"{name} ({where})") for name in sorted(before)]


def _list_checks(
    kind: str, values: Array, axis: int, final: str | None, sample: Callable[..., Part]
) -> Iterator[Check]:
    yield partial(sample, are_scores=final == "Sigmoid")
    has_columns = kind != EMBEDDING
    if has_columns:
        yield partial(Columns.measure, axis=axis, are_scores=final == "Sigmoid", are_joined=final == "Concat")
    if has_columns and final == "Concat":
        yield partial(SmallColumns.measure, axis=axis)
    if kind == EMBEDDING or (has_columns and values.ndim > 2 and final != "Sigmoid"):
        yield Variation.measure
    if kind == LANDMARKS:
        yield partial(Spread.measure, allowance_db=thresholds.SLIGHT_DB)
    elif kind == VALUES and values.ndim == 3 and values.shape[-1] in (2, 3):  # which may be points too
        yield partial(Spread.measure, allowance_db=thresholds.PART_DB)


def _choose_branch_metric(
    topology: Topology, paired: Container[str], plain: OutputMetric
) -> list[OutputMetric]:
    """Where a skip connection adds the input to the output, only the other branch is signal."""
    node = topology.producers.get(topology.origin(plain.tensor, PASSING | {"Clip", "Relu"}))
    operands = topology.operands(node) if node and node.op in ("Add", "Sub") else []
    branches = [
        name for name in operands if any(own.op in LINEAR_OPS for own in topology.upstream([name], ())[0])
    ]
    if len(operands) != 2 or len(branches) != 1 or branches[0] not in paired:
        return []
    label = f"what {plain.label} adds to the input"
    return [replace(plain, label=label, signal=branches[0], allowance_db=thresholds.PART_DB)]


def _choose_logit_metrics(
    topology: Topology, paired: Container[str], output: str, has_labels: bool
) -> list[OutputMetric]:
    """Choose metrics on the input of the Softmax, Sigmoid, ArgMax, TopK or threshold that gives `output`."""
    tensor, final = find_label_source(topology, output) if has_labels else output, None
    while topology.op(tensor) in MOVES | SQUASHING | CHOOSING | COMPARING | {"Cast"}:
        node = topology.producers[tensor]
        tensor, final = node.inputs[0], final if node.op in MOVES | {"Cast"} else node
        if final and final.op in SQUASHING and tensor in paired:
            break
    if final and tensor in paired:
        metric = OutputMetric((output,), tensor, f"the input of the final {final.op}")
        if final.op == "Sigmoid":
            return [replace(metric, limit=thresholds.SIGMOID_FLAT)]
        axis = final.axis if final.axis is not None else 0 if final.op.startswith("Arg") else -1
        has_classes = tensor == final.inputs[0] and final.op not in COMPARING
        return [replace(metric, class_axis=axis) if has_classes else replace(metric, limit=np.inf)]
    # What comes before a Sigmoid could be far out in its flat part.
    if final is None or final.op == "Sigmoid":
        return []
    return choose_earlier_metrics(topology, paired, [tensor], (output,), f"just before the final {final.op}")


def _compute_spectrogram(sound: Array) -> Array:
    """Compute magnitudes by channel, frame and frequency. A shift in phase, which nobody hears, leaves them."""
    rows = np.moveaxis(sound, int(np.argmax(sound.shape)), -1).reshape(-1, max(sound.shape))
    padded = np.pad(rows, [(0, 0), (_WINDOW // 2, _WINDOW // 2)])
    frames = np.lib.stride_tricks.sliding_window_view(padded, _WINDOW, axis=1)[:, :: _WINDOW // 4]
    return np.abs(np.fft.rfft(frames * np.hanning(_WINDOW).astype(sound.dtype)))
