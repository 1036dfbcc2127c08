"""The first pass: accumulated and own error of every layer, over all samples. Its statistics can be added."""

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from tracediff.diff.output_metrics import MetricSums
from tracediff.diff.paired_traces import PairedTraces, SampleChunk
from tracediff.diff.setup import ComparisonSetup
from tracediff.numerics.layout import align_to_shape
from tracediff.numerics.metrics import ErrorSums, argmax_matches, energies, measure, snr_db
from tracediff.support.arrays import Array, Shape, is_numeric, shape_text
from tracediff.support.progress import track

_MOST_THREADS = 8

K = TypeVar("K")


def _add_by_key(
    first: Mapping[K, Any], second: Mapping[K, Any], add: Callable[[Any, Any], Any] = operator.add
) -> dict[K, Any]:
    return {
        **first,
        **{key: add(first[key], value) if key in first else value for key, value in second.items()},
    }


@dataclass(frozen=True)
class LayerStats:
    """Energies are (signal, error)."""

    shape: Shape  # in the first sample
    dtype: np.dtype
    accumulated: ErrorSums
    own: Array | None = None
    own_small: Array = field(default_factory=lambda: np.zeros(2))  # in the layer's small slices

    def __add__(self, other: "LayerStats") -> "LayerStats":
        own = self.own if other.own is None else other.own if self.own is None else self.own + other.own
        return replace(
            self,
            accumulated=self.accumulated + other.accumulated,
            own=own,
            own_small=self.own_small + other.own_small,
        )

    @property
    def own_snr_db(self) -> float | None:
        return None if self.own is None else snr_db(*self.own)


@dataclass(frozen=True)
class OutputStats:
    sums: ErrorSums
    same_class: int
    positions: int
    worst: tuple[float, Array, Array]  # the lowest SNR of a sample, and both sides on it

    def __add__(self, other: "OutputStats") -> "OutputStats":
        worst = min(self.worst, other.worst, key=lambda sample: sample[0])
        return OutputStats(
            self.sums + other.sums,
            self.same_class + other.same_class,
            self.positions + other.positions,
            worst,
        )


@dataclass(frozen=True)
class ComparisonStats:
    layers: dict[str, LayerStats] = field(default_factory=dict)
    outputs: dict[str, OutputStats] = field(default_factory=dict)  # of the untouched models
    by_sample: dict[int, MetricSums] = field(default_factory=dict)
    misshapen: dict[str, str] = field(default_factory=dict)  # tensor: both shapes, where they first differed
    not_numeric: frozenset[str] = frozenset()
    not_replayed: dict[str, str] = field(default_factory=dict)  # tensor: the runtime's error

    def __add__(self, other: "ComparisonStats") -> "ComparisonStats":
        return ComparisonStats(
            _add_by_key(self.layers, other.layers),
            _add_by_key(self.outputs, other.outputs),
            _add_by_key(self.by_sample, other.by_sample, _add_by_key),
            _add_by_key(self.misshapen, other.misshapen, lambda first, _: first),
            self.not_numeric | other.not_numeric,
            self.not_replayed | other.not_replayed,
        )


def measure_samples(paired: PairedTraces, samples: Sequence[int]) -> ComparisonStats:
    stats, setup = ComparisonStats(), paired.setup
    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
        for tensors in setup.chunks:
            for sample in track(samples, "Comparing"):
                stats += _measure_chunk(paired, paired.load(tensors[0], sample), tensors, pool)
    return replace(stats, layers={name: stats.layers[name] for name in setup.in_graph_order(stats.layers)})


def _measure_chunk(
    paired: PairedTraces, chunk: SampleChunk, tensors: list[str], pool: ThreadPoolExecutor
) -> ComparisonStats:
    setup, failures = paired.setup, chunk.replayed.failures
    layers = dict(zip(tensors, pool.map(partial(_measure_layer, setup, chunk), tensors), strict=True))
    left_out = {name: chunk.read_real(name) for name, found in layers.items() if found is None}
    deployed = _read_deployed(paired, chunk, [name for name in tensors if name in setup.topology.outputs])
    sums = {
        metric: metric.read(*both)
        for metric in setup.metrics
        if metric.tensor in layers
        and (both := deployed.get(metric.tensor) or chunk.read_aligned(metric.tensor))
    }
    return ComparisonStats(
        {name: found for name, found in layers.items() if found},
        {name: _measure_output(*both, setup.channel_axis(name, both[0])) for name, both in deployed.items()},
        {chunk.sample: sums} if sums else {},
        {
            name: f"{shape_text(both[0].shape)} in the reference, {shape_text(both[1].shape)} in the candidate"
            for name, both in left_out.items()
            if both
        },
        frozenset(name for name, both in left_out.items() if not both),
        failures,
    )


def _measure_layer(setup: ComparisonSetup, chunk: SampleChunk, tensor: str) -> LayerStats | None:
    if (values := chunk.read_layer(tensor)) is None:
        return None
    accumulated = measure(values.reference, values.candidate, setup.channel_axis(tensor, values.reference))
    stats = LayerStats(values.reference.shape, values.reference.dtype, accumulated)
    if values.replayed is None:
        return stats
    own = np.array(energies(values.replayed, values.unscaled))
    if np.isinf(own[1]) and not all(np.isfinite(v).all() for v in values.inputs.values() if is_numeric(v)):
        return stats  # what a layer makes of NaN or infinity says nothing about the layer
    if small := setup.small_slices.get(tensor):
        stats = replace(
            stats, own_small=np.array(energies(small.take(values.replayed), small.take(values.unscaled)))
        )
    return replace(stats, own=own)


def _measure_output(reference: Array, candidate: Array, axis: int) -> OutputStats:
    sums = measure(reference, candidate, axis)
    return OutputStats(
        sums, *argmax_matches(reference, candidate, axis), (sums.snr_db, reference.copy(), candidate.copy())
    )


def _read_deployed(
    paired: PairedTraces, chunk: SampleChunk, outputs: list[str]
) -> dict[str, tuple[Array, Array]]:
    """Read both sides' outputs, from the untouched models where tracing changed them."""
    if not outputs:
        return {}
    sides, setup, deployed = paired.sides, paired.setup, {}
    references = paired.deployed_readers[0](chunk.sample, chunk.stored_reference)
    candidates = paired.deployed_readers[1](chunk.sample, chunk.stored_candidate)
    for name in outputs:
        if both := chunk.read_aligned(name):
            first = sides.reference.real(name, references[name]) if name in references else both[0]
            second: Array | None = both[1]
            if (label := setup.pairs[name].candidate_label) in candidates:
                second = align_to_shape(
                    sides.candidate.real(label, candidates[label]), first.shape, setup.orders.get(name)
                )
            if second is not None and second.shape == first.shape:
                deployed[name] = (first, second)
    return deployed
