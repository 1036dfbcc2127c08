"""Where damage to a model's results is read.

An output's SNR alone can hide it. A saturated Softmax reads 60 dB over logits at 19 dB, and in a detector's
last Concat the boxes drown scores that may all be zero. So those are gauged too, and the worst gauge counts.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass

import numpy as np

from tracediff.arrays import Array
from tracediff.graph.topology import MOVES, Topology
from tracediff.metrics import channel_rows, energies, snr_db

_SQUASHING = {"Softmax", "LogSoftmax", "Sigmoid"}
_CHOOSING = {"ArgMax", "TopK"}
_SIGMOID_FLAT = 4.0  # beyond this, an error in the input barely reaches the result
_FAINT = 0.05  # of the loudest slice's RMS
_LEAST_FAINT_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class Part:
    """Some slices of a tensor along one axis."""

    axis: int
    chosen: Array

    def of(self, values: Array) -> Array:
        fits = self.axis < values.ndim and values.shape[self.axis] == len(self.chosen)
        return values.compress(self.chosen, self.axis) if fits else values


@dataclass(frozen=True, eq=False)
class Gauge:
    tensor: str
    label: str
    part: Part | None = None
    limit: float | None = None

    def read(self, reference: Array, candidate: Array) -> Array:
        """Signal and error energy. For labels, their number and how many differ."""
        if reference.shape != candidate.shape:
            return np.array([1.0, 1.0])
        if reference.dtype.kind != "f":
            return np.array([reference.size, np.count_nonzero(reference != candidate)], float)
        if self.part:
            reference, candidate = self.part.of(reference), self.part.of(candidate)
        if self.limit:
            reference, candidate = (values.clip(-self.limit, self.limit) for values in (reference, candidate))
        return np.array(energies(reference, candidate))


Readings = Mapping[Gauge, Array]


def worst(readings: Readings) -> tuple[Gauge | None, float]:
    """The gauge with the lowest SNR, and that SNR."""
    snrs = {gauge: snr_db(*reading) for gauge, reading in readings.items()}
    gauge = min(snrs, key=snrs.__getitem__, default=None)
    return gauge, snrs[gauge] if gauge else snr_db(1, 0)


def pooled(readings: list[Readings]) -> Readings:
    gauges = {gauge: None for reading in readings for gauge in reading}
    return {
        gauge: np.sum([reading[gauge] for reading in readings if gauge in reading], 0) for gauge in gauges
    }


def inner_gauges(topology: Topology, paired: Container[str]) -> list[Gauge]:
    """Gauges besides the outputs: final logits, and the last paired tensors before an output that is missing."""
    gauges = {g.tensor: g for output in topology.outputs for g in _logits(topology, paired, output)}
    missing = [name for name in topology.outputs if name not in paired]
    for name in topology.upstream(missing, paired)[1]:
        if name not in topology.inputs and name not in topology.outputs:
            gauges.setdefault(name, Gauge(name, f"{name}, the last paired tensor before an output,"))
    return list(gauges.values())


def output_gauges(topology: Topology, paired: Container[str], output: str, values: Array) -> list[Gauge]:
    """One flipped label would outweigh all else, so labels count only if what chose them is not gauged."""
    if values.dtype.kind != "f" and _logits(topology, paired, output):
        return []
    gauges = [Gauge(output, f"the output {output}")]
    if part := faint_part(topology, output, values):
        gauges.append(Gauge(output, f"the small values (scores?) in {output}", part))
    return gauges


def _logits(topology: Topology, paired: Container[str], output: str) -> list[Gauge]:
    """Gauges on the input of the Softmax, Sigmoid, ArgMax or TopK that gives `output`."""
    tensor, squash = output, None
    while topology.op(tensor) in MOVES | _SQUASHING | _CHOOSING | {"Cast"}:
        node = topology.producers[tensor]
        tensor, squash = node.inputs[0], node.op if node.op in _SQUASHING | _CHOOSING else squash
        if squash in _SQUASHING and tensor in paired:
            break
    if squash and tensor in paired:
        limit = _SIGMOID_FLAT if squash == "Sigmoid" else None
        return [Gauge(tensor, f"the input of the final {squash}", limit=limit)]
    if squash in (None, "Sigmoid"):  # what comes before a Sigmoid could be far out in its flat part
        return []
    before = set(topology.upstream([tensor], paired)[1]) - set(topology.inputs)
    return [Gauge(name, f"{name}, just before the final {squash},") for name in sorted(before)]


def faint_part(topology: Topology, tensor: str, values: Array) -> Part | None:
    """In what a Concat joined, the slices that are far smaller than the rest."""
    while topology.op(tensor) in MOVES:
        tensor = topology.producers[tensor].inputs[0]
    if topology.op(tensor) != "Concat" or values.dtype.kind != "f" or not values.size:
        return None
    parts = []
    for axis in range(values.ndim):
        with np.errstate(all="ignore"):
            loudness = np.sqrt(np.square(channel_rows(values, axis), dtype=np.float64).mean(axis=1))
        faint = loudness < _FAINT * loudness.max()
        if faint.mean() >= _LEAST_FAINT_SHARE and loudness[faint].any():
            parts.append(Part(axis, faint))
    # With one value to a slice, "faint" would only mean "near zero this time".
    sound = [part for part in parts if values.size >= 4 * len(part.chosen)]
    return max(sound, key=lambda part: part.chosen.mean(), default=None)
