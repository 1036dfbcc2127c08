"""Where damage to a model's results is read.

An output's SNR alone can hide it. A saturated Softmax reads 60 dB over logits at 19 dB, and in a detector's
last Concat the boxes drown scores that may all be zero. So those are gauged too, and the worst gauge counts.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass

import numpy as np

from tracediff import thresholds
from tracediff.graph.ops import MOVES
from tracediff.graph.topology import Topology
from tracediff.numerics.metrics import channel_rows, energies, snr_db
from tracediff.support.arrays import Array

_SQUASHING = {"Softmax", "LogSoftmax", "Sigmoid"}
_CHOOSING = {"ArgMax", "TopK"}
_LEAST_FAINT_SHARE = 0.1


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
    """A tensor, or a part of one, on which damage to the results is measured."""

    tensor: str
    label: str
    part: Slices | None = None
    limit: float | None = None

    def read(self, reference: Array, candidate: Array) -> Array:
        """Signal and error energy. For labels, their number and how many differ."""
        if reference.shape != candidate.shape:
            return np.array([1.0, 1.0])
        if reference.dtype.kind != "f":
            return np.array([reference.size, np.count_nonzero(reference != candidate)], float)
        if self.part:
            reference, candidate = self.part.take(reference), self.part.take(candidate)
        if self.limit:
            reference, candidate = (values.clip(-self.limit, self.limit) for values in (reference, candidate))
        return np.array(energies(reference, candidate))


MetricSums = Mapping[OutputMetric, Array]


def find_worst(readings: MetricSums) -> tuple[OutputMetric | None, float]:
    """The gauge with the lowest SNR, and that SNR."""
    snrs = {metric: snr_db(*reading) for metric, reading in readings.items()}
    metric = min(snrs, key=snrs.__getitem__, default=None)
    return metric, snrs[metric] if metric else snr_db(1, 0)


def pool(readings: list[MetricSums]) -> MetricSums:
    metrics = {metric: None for reading in readings for metric in reading}
    return {
        metric: np.sum([reading[metric] for reading in readings if metric in reading], 0)
        for metric in metrics
    }


def choose_inner_metrics(topology: Topology, paired: Container[str]) -> list[OutputMetric]:
    """Gauges besides the outputs: final logits, and the last paired tensors before an output that is missing."""
    metrics = {g.tensor: g for output in topology.outputs for g in _logits(topology, paired, output)}
    missing = [name for name in topology.outputs if name not in paired]
    for name in topology.upstream(missing, paired)[1]:
        if name not in topology.inputs and name not in topology.outputs:
            metrics.setdefault(name, OutputMetric(name, f"{name}, the last paired tensor before an output,"))
    return list(metrics.values())


def choose_output_metrics(
    topology: Topology, paired: Container[str], output: str, values: Array
) -> list[OutputMetric]:
    """One flipped label would outweigh all else, so labels count only if what chose them is not gauged."""
    if values.dtype.kind != "f" and _logits(topology, paired, output):
        return []
    metrics = [OutputMetric(output, f"the output {output}")]
    if part := find_small_slices(topology, output, values):
        metrics.append(OutputMetric(output, f"the small values (scores?) in {output}", part))
    return metrics


def _logits(topology: Topology, paired: Container[str], output: str) -> list[OutputMetric]:
    """Gauges on the input of the Softmax, Sigmoid, ArgMax or TopK that gives `output`."""
    tensor, squash = output, None
    while topology.op(tensor) in MOVES | _SQUASHING | _CHOOSING | {"Cast"}:
        node = topology.producers[tensor]
        tensor, squash = node.inputs[0], node.op if node.op in _SQUASHING | _CHOOSING else squash
        if squash in _SQUASHING and tensor in paired:
            break
    if squash and tensor in paired:
        limit = thresholds.SIGMOID_FLAT if squash == "Sigmoid" else None
        return [OutputMetric(tensor, f"the input of the final {squash}", limit=limit)]
    if squash in (None, "Sigmoid"):  # what comes before a Sigmoid could be far out in its flat part
        return []
    before = set(topology.upstream([tensor], paired)[1]) - set(topology.inputs)
    return [OutputMetric(name, f"{name}, just before the final {squash},") for name in sorted(before)]


def find_small_slices(topology: Topology, tensor: str, values: Array) -> Slices | None:
    """In what a Concat joined, the slices that are far smaller than the rest."""
    if topology.op(topology.origin(tensor, MOVES)) != "Concat" or values.dtype.kind != "f" or not values.size:
        return None
    parts = []
    for axis in range(values.ndim):
        with np.errstate(all="ignore"):
            loudness = np.sqrt(np.square(channel_rows(values, axis), dtype=np.float64).mean(axis=1))
        faint = loudness < thresholds.SMALL_SLICE * loudness.max()
        if faint.mean() >= _LEAST_FAINT_SHARE and loudness[faint].any():
            parts.append(Slices(axis, tuple(faint.tolist())))
    # With one value to a slice, "faint" would only mean "near zero this time".
    sound = [part for part in parts if values.size >= 4 * len(part.chosen)]
    return max(sound, key=lambda part: np.mean(part.chosen), default=None)
