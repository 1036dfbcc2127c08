"""The first pass: accumulated and own error of every layer, over all samples."""

import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tracediff.arrays import Array, Shape, is_numeric, shape_text
from tracediff.diff.align import aligned
from tracediff.diff.bench import Bench, Frame
from tracediff.diff.gauges import Gauge, Part, faint_part, inner_gauges, output_gauges
from tracediff.metrics import ErrorSums, argmax_matches, energies, measure, snr_db
from tracediff.progress import track

_MOST_THREADS = 8


@dataclass
class Totals:
    """One layer's running sums. Energies are (signal, error)."""

    shape: Shape
    dtype: np.dtype
    accumulated: ErrorSums = field(default_factory=ErrorSums)
    own: Array | None = None
    faint: Part | None = None
    own_faint: Array = field(default_factory=lambda: np.zeros(2))

    @property
    def own_snr_db(self) -> float | None:
        return None if self.own is None else snr_db(*self.own)


@dataclass
class OutputTotals:
    sums: ErrorSums = field(default_factory=ErrorSums)
    same_class: int = 0
    positions: int = 0
    lowest_snr_db: float = np.inf


@dataclass
class Survey:
    layers: dict[str, Totals] = field(default_factory=dict)
    outputs: dict[str, OutputTotals] = field(default_factory=dict)  # of the untouched models
    gauges: list[Gauge] = field(default_factory=list)
    readings: dict[int, dict[Gauge, Array]] = field(default_factory=lambda: defaultdict(dict))  # by sample
    worst_outputs: dict[str, tuple[Array, Array]] = field(default_factory=dict)  # each on its worst sample
    misshapen: dict[str, str] = field(default_factory=dict)  # tensor: both shapes
    not_numeric: set[str] = field(default_factory=set)


def survey(bench: Bench) -> Survey:
    result = Survey(gauges=inner_gauges(bench.topology, bench.cuts))
    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
        for piece, tensors in enumerate(bench.pieces):
            for sample in track(range(len(bench.reference.samples)), "Comparing"):
                _add_frame(result, bench, bench.frame(piece, sample), tensors, pool)
    result.layers = {name: result.layers[name] for name in bench.in_graph_order(result.layers)}
    return result


def _add_frame(
    result: Survey, bench: Bench, frame: Frame, tensors: list[str], pool: ThreadPoolExecutor
) -> None:
    frame.replayed()
    list(pool.map(partial(_add_layer, result, bench, frame), tensors))
    outputs = [name for name in tensors if name in bench.topology.outputs]
    deployed = _deployed(bench, frame, outputs) if outputs else {}
    for name, (ours, theirs) in deployed.items():
        if name not in result.outputs:
            result.gauges += output_gauges(bench.topology, bench.cuts, name, ours)
        totals, axis = result.outputs.setdefault(name, OutputTotals()), bench.channel_axis(name, ours)
        sums = measure(ours, theirs, axis)
        totals.sums += sums
        if sums.snr_db < totals.lowest_snr_db:
            totals.lowest_snr_db, result.worst_outputs[name] = sums.snr_db, (ours.copy(), theirs.copy())
        same, positions = argmax_matches(ours, theirs, axis)
        totals.same_class += same
        totals.positions += positions
    for gauge in result.gauges:
        if gauge.tensor in tensors and (both := deployed.get(gauge.tensor) or frame.both(gauge.tensor)):
            result.readings[frame.sample][gauge] = gauge.read(*both)


def _add_layer(result: Survey, bench: Bench, frame: Frame, tensor: str) -> None:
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
        faint = faint_part(bench.topology, tensor, view.reference)
        result.layers[tensor] = Totals(view.reference.shape, view.reference.dtype, faint=faint)
    totals = result.layers[tensor]
    totals.accumulated += measure(view.reference, view.candidate, bench.channel_axis(tensor, view.reference))
    if view.expected is None:
        return
    own = np.array(energies(view.expected, view.actual))
    if np.isinf(own[1]) and not all(_is_finite(values) for values in view.inputs.values()):
        return  # what a layer makes of NaN or infinity says nothing about the layer
    totals.own = own if totals.own is None else totals.own + own
    if totals.faint:
        totals.own_faint += energies(totals.faint.of(view.expected), totals.faint.of(view.actual))


def _deployed(bench: Bench, frame: Frame, outputs: list[str]) -> dict[str, tuple[Array, Array]]:
    """Both sides' outputs, from the untouched models where tracing changed them."""
    ours = bench.reference.untouched_outputs(frame.sample, frame.stored_reference)
    theirs = bench.candidate.untouched_outputs(frame.sample, frame.stored_candidate)
    deployed = {}
    for name in outputs:
        if both := frame.both(name):
            first = bench.reference.real(name, ours[name]) if name in ours else both[0]
            second: Array | None = both[1]
            if (output := bench.pairs[name].candidate_label) in theirs:
                second = aligned(
                    bench.candidate.real(output, theirs[output]), first.shape, bench.orders[name]
                )
            if second is not None and second.shape == first.shape:
                deployed[name] = (first, second)
    return deployed


def _is_finite(values: Array) -> bool:
    return not is_numeric(values) or bool(np.isfinite(values).all())
