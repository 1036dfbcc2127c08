"""The first pass: accumulated and own error of every layer, over all samples."""

import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tracediff.diff.output_metrics import (
    OutputMetric,
    Slices,
    choose_inner_metrics,
    choose_output_metrics,
    find_small_slices,
)
from tracediff.diff.paired_traces import PairedTraces, SampleChunk
from tracediff.numerics.layout import align_to_shape
from tracediff.numerics.metrics import ErrorSums, argmax_matches, energies, measure, snr_db
from tracediff.support.arrays import Array, Shape, is_numeric, shape_text
from tracediff.support.progress import track

_MOST_THREADS = 8


@dataclass
class LayerStats:
    """One layer's running sums. Energies are (signal, error)."""

    shape: Shape
    dtype: np.dtype
    accumulated: ErrorSums = field(default_factory=ErrorSums)
    own: Array | None = None
    faint: Slices | None = None
    own_faint: Array = field(default_factory=lambda: np.zeros(2))

    @property
    def own_snr_db(self) -> float | None:
        return None if self.own is None else snr_db(*self.own)


@dataclass
class OutputStats:
    sums: ErrorSums = field(default_factory=ErrorSums)
    same_class: int = 0
    positions: int = 0
    lowest_snr_db: float = np.inf


@dataclass
class ComparisonStats:
    layers: dict[str, LayerStats] = field(default_factory=dict)
    outputs: dict[str, OutputStats] = field(default_factory=dict)  # of the untouched models
    metrics: list[OutputMetric] = field(default_factory=list)
    readings: dict[int, dict[OutputMetric, Array]] = field(
        default_factory=lambda: defaultdict(dict)
    )  # by sample
    worst_outputs: dict[str, tuple[Array, Array]] = field(default_factory=dict)  # each on its worst sample
    misshapen: dict[str, str] = field(default_factory=dict)  # tensor: both shapes
    not_numeric: set[str] = field(default_factory=set)


def measure_samples(paired: PairedTraces) -> ComparisonStats:
    result = ComparisonStats(metrics=choose_inner_metrics(paired.topology, paired.cuts))
    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
        for chunk, tensors in enumerate(paired.chunks):
            for sample in track(range(len(paired.reference.samples)), "Comparing"):
                _add_frame(result, paired, paired.frame(chunk, sample), tensors, pool)
    result.layers = {name: result.layers[name] for name in paired.in_graph_order(result.layers)}
    return result


def _add_frame(
    result: ComparisonStats,
    paired: PairedTraces,
    frame: SampleChunk,
    tensors: list[str],
    pool: ThreadPoolExecutor,
) -> None:
    frame.replayed()
    list(pool.map(partial(_add_layer, result, paired, frame), tensors))
    outputs = [name for name in tensors if name in paired.topology.outputs]
    deployed = _deployed(paired, frame, outputs) if outputs else {}
    for name, (ours, theirs) in deployed.items():
        if name not in result.outputs:
            result.metrics += choose_output_metrics(paired.topology, paired.cuts, name, ours)
        totals, axis = result.outputs.setdefault(name, OutputStats()), paired.channel_axis(name, ours)
        sums = measure(ours, theirs, axis)
        totals.sums += sums
        if sums.snr_db < totals.lowest_snr_db:
            totals.lowest_snr_db, result.worst_outputs[name] = sums.snr_db, (ours.copy(), theirs.copy())
        same, positions = argmax_matches(ours, theirs, axis)
        totals.same_class += same
        totals.positions += positions
    for metric in result.metrics:
        if metric.tensor in tensors and (both := deployed.get(metric.tensor) or frame.both(metric.tensor)):
            result.readings[frame.sample][metric] = metric.read(*both)


def _add_layer(result: ComparisonStats, paired: PairedTraces, frame: SampleChunk, tensor: str) -> None:
    """Runs in a thread, and touches only this tensor's entries."""
    view = frame.view(tensor)
    if view is None:
        ours, theirs = frame.stored(tensor)
        if is_numeric(ours) and is_numeric(theirs):
            shapes = f"{shape_text(ours.shape)} in the reference, {shape_text(theirs.shape)} in the candidate"
            result.misshapen.setdefault(tensor, shapes)
        else:
            result.not_numeric.add(tensor)
        return
    if tensor not in result.layers:
        faint = find_small_slices(paired.topology, tensor, view.reference)
        result.layers[tensor] = LayerStats(view.reference.shape, view.reference.dtype, faint=faint)
    totals = result.layers[tensor]
    totals.accumulated += measure(view.reference, view.candidate, paired.channel_axis(tensor, view.reference))
    if view.replayed is None:
        return
    own = np.array(energies(view.replayed, view.unscaled))
    if np.isinf(own[1]) and not all(_is_finite(values) for values in view.inputs.values()):
        return  # what a layer makes of NaN or infinity says nothing about the layer
    totals.own = own if totals.own is None else totals.own + own
    if totals.faint:
        totals.own_faint += energies(totals.faint.of(view.replayed), totals.faint.of(view.unscaled))


def _deployed(paired: PairedTraces, frame: SampleChunk, outputs: list[str]) -> dict[str, tuple[Array, Array]]:
    """Both sides' outputs, from the untouched models where tracing changed them."""
    ours = paired.reference.untouched_outputs(frame.sample, frame.stored_reference)
    theirs = paired.candidate.untouched_outputs(frame.sample, frame.stored_candidate)
    deployed = {}
    for name in outputs:
        if both := frame.both(name):
            first = paired.reference.real(name, ours[name]) if name in ours else both[0]
            second: Array | None = both[1]
            if (output := paired.pairs[name].candidate_label) in theirs:
                second = align_to_shape(
                    paired.candidate.real(output, theirs[output]), first.shape, paired.orders[name]
                )
            if second is not None and second.shape == first.shape:
                deployed[name] = (first, second)
    return deployed


def _is_finite(values: Array) -> bool:
    return not is_numeric(values) or bool(np.isfinite(values).all())
