"""Where and how the SNR of an output is judged.

An output's plain SNR can hide damage. A constant added to all logits is signal that no user reads, a saturated
Softmax reads 60 dB over logits at 19 dB, and a detector's boxes drown scores that may all be zero.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array
from tracediff.base.masks import find_still_masked
from tracediff.base.metrics import channel_rows, energies
from tracediff.graph.ops import MOVES
from tracediff.graph.topology import Topology
from tracediff.judging.detections import find_head_axis
from tracediff.judging.kinds import CLASSES, DETECTIONS, MASK, SQUASHING, find_class_axis, find_label_source

_CHOOSING = {"ArgMax", "ArgMin", "TopK"}
_COMPARING = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_LEAST_SMALL_SHARE = 0.1


@dataclass(frozen=True)
class Slices:
    """Some slices of a tensor along one axis."""

    axis: int
    chosen: tuple[bool, ...]

    def take(self, values: Array) -> Array:
        fits = self.axis < values.ndim and values.shape[self.axis] == len(self.chosen)
        return values.compress(self.chosen, self.axis) if fits else values


@dataclass(frozen=True)
class OutputMetric:
    """A tensor, or a part of one, whose SNR stands for some `outputs`."""

    outputs: tuple[str, ...]
    tensor: str
    label: str
    part: Slices | None = None
    limit: float | None = None  # values are clipped to this first
    class_axis: int | None = None  # along which the mean is taken out
    counts_if_poor: bool = False  # and otherwise not at all

    def read(self, reference: Array, candidate: Array, real: Array | None = None) -> Array:
        """Signal and error energy where `real` is true. For labels, their number and how many differ."""
        if reference.shape != candidate.shape:
            return np.array([1.0, 1.0])
        counted = np.broadcast_to(True if real is None else real, reference.shape)
        if reference.dtype.kind != "f":
            return np.array([counted.sum(), (counted & (reference != candidate)).sum()], float)
        if reference.size and np.isnan(reference).all():
            return np.array([0.0, np.inf])  # NaN on both sides is no agreement
        reference, candidate = (
            v.astype(np.promote_types(v.dtype, np.float32), copy=False) for v in (reference, candidate)
        )
        counted = counted & ~find_still_masked(reference, candidate)
        if self.class_axis is not None and self.class_axis < reference.ndim:
            reference, candidate = (
                _centre(values, counted, self.class_axis) for values in (reference, candidate)
            )
        if not counted.all():
            reference, candidate = np.where(counted, reference, 0), np.where(counted, candidate, 0)
        if self.part:
            reference, candidate = self.part.take(reference), self.part.take(candidate)
        if self.limit:
            reference, candidate = (values.clip(-self.limit, self.limit) for values in (reference, candidate))
        return np.array(energies(reference, candidate))


def name_output(output: str) -> str:
    return "the output" if output == "output" else f"the output {output}"


def _centre(values: Array, counted: Array, axis: int) -> Array:
    finite = counted & np.isfinite(values)
    total = values.sum(axis, keepdims=True, where=finite, dtype=float)
    return values - (total / np.maximum(finite.sum(axis, keepdims=True), 1)).astype(values.dtype)


def choose_own_metrics(topology: Topology, output: str, kind: str, values: Array) -> list[OutputMetric]:
    """Choose the metrics on the output itself."""
    plain = OutputMetric((output,), output, name_output(output))
    if values.dtype.kind != "f":
        return [plain]
    if kind in (CLASSES, MASK) and values.ndim >= (4 if kind == MASK else 1):
        axis = find_class_axis(topology, output, values)
        has_logits = values.shape[axis] > 1 and not are_probabilities(values)
        return [replace(plain, class_axis=axis) if has_logits else plain]
    if kind == DETECTIONS and (axis := find_head_axis(values) or 0):
        is_box = np.arange(values.shape[axis]) < 4
        parts = {
            "boxes": Slices(axis, tuple(is_box.tolist())),
            "scores": Slices(axis, tuple((~is_box).tolist())),
        }
        return [
            replace(plain, label=f"the part of {output} that holds {name}", part=part)
            for name, part in parts.items()
        ]
    small = find_small_slices(topology, output, values)
    return (
        [plain, replace(plain, label=f"the part of {output} with small values (scores?)", part=small)]
        if small
        else [plain]
    )


def are_probabilities(values: Array) -> bool:
    return bool(values.size and values.min() >= 0 and values.max() <= 1)


def choose_logit_metrics(
    topology: Topology, paired: Container[str], output: str, has_labels: bool
) -> list[OutputMetric]:
    """Choose metrics on the input of the Softmax, Sigmoid, ArgMax, TopK or threshold that gives `output`."""
    tensor, final = find_label_source(topology, output) if has_labels else output, None
    while topology.op(tensor) in MOVES | SQUASHING | _CHOOSING | _COMPARING | {"Cast"}:
        node = topology.producers[tensor]
        tensor, final = node.inputs[0], final if node.op in MOVES | {"Cast"} else node
        if final and final.op in SQUASHING and tensor in paired:
            break
    if final and tensor in paired:
        metric = OutputMetric((output,), tensor, f"the input of the final {final.op}")
        if final.op == "Sigmoid":
            return [replace(metric, limit=thresholds.SIGMOID_FLAT)]
        axis = final.axis if final.axis is not None else 0 if final.op.startswith("Arg") else -1
        has_classes = tensor == final.inputs[0] and final.op not in _COMPARING
        return [replace(metric, class_axis=axis) if has_classes else metric]
    # What comes before a Sigmoid could be far out in its flat part.
    if final is None or final.op == "Sigmoid":
        return []
    return choose_earlier_metrics(topology, paired, [tensor], (output,), f"just before the final {final.op}")


def choose_earlier_metrics(
    topology: Topology, paired: Container[str], tensors: Iterable[str], outputs: tuple[str, ...], where: str
) -> list[OutputMetric]:
    """Choose metrics on the last `paired` tensors before some others."""
    before = set(topology.upstream(tensors, paired)[1]) - {*topology.inputs, *topology.outputs}
    return [OutputMetric(outputs, name, f"{name} ({where})") for name in sorted(before)]


def find_small_slices(topology: Topology, tensor: str, values: Array) -> Slices | None:
    """In what a Concat joined, find the slices that are far smaller than the rest."""
    if topology.op(topology.origin(tensor, MOVES)) != "Concat" or values.dtype.kind != "f" or not values.size:
        return None
    parts = []
    for axis in range(values.ndim):
        with np.errstate(all="ignore"):
            rms = np.sqrt(np.square(channel_rows(values, axis), dtype=np.float64).mean(axis=1))
        small = rms < thresholds.SMALL_SLICE * rms.max()
        if small.mean() >= _LEAST_SMALL_SHARE and rms[small].any():
            parts.append(Slices(axis, tuple(small.tolist())))
    # With one value to a slice, "small" would only mean "near zero this time".
    sound = [part for part in parts if values.size >= 4 * len(part.chosen)]
    return max(sound, key=lambda part: np.mean(part.chosen), default=None)
