"""The first pass: accumulated and own error of every layer, over all samples. Its statistics can be added."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array, Shape, Tensors, is_numeric, is_text, shape_text
from tracediff.base.layout import align_to_shape
from tracediff.base.levels import FLOAT16_MAX
from tracediff.base.masks import find_new_non_finite, find_signal, find_still_masked, may_hold_mask
from tracediff.base.metrics import ErrorSums, add_by_key, argmax_matches, energies, measure, snr_db
from tracediff.base.progress import track
from tracediff.judging.judge import Judge
from tracediff.judging.padding import list_masks
from tracediff.judging.score import Score, pool
from tracediff.judging.user_metric import MetricResult
from tracediff.measure.cpu_run import SplitScore
from tracediff.measure.paired_traces import PairedTraces
from tracediff.measure.sample_chunk import LayerValues, SampleChunk
from tracediff.measure.stream import StreamStats


@dataclass(frozen=True)
class LayerStats:
    """Energies are (signal, error), without padding and masked scores."""

    shape: Shape  # in the first sample
    dtype: np.dtype
    accumulated: ErrorSums  # of every element
    reported: ErrorSums  # the same, but without padding and masks where they would hide the error
    counted: Array  # the accumulated error
    own: Array | None = None
    own_small: Array = field(default_factory=lambda: np.zeros(2))  # in the layer's small slices
    inherits_nan: frozenset[int] = frozenset()  # the samples in which its inputs were already NaN or infinite
    exceeds_float16: bool = False  # in the reference

    def __add__(self, other: "LayerStats") -> "LayerStats":
        own = self.own if other.own is None else other.own if self.own is None else self.own + other.own
        return LayerStats(
            self.shape,
            self.dtype,
            self.accumulated + other.accumulated,
            self.reported + other.reported,
            self.counted + other.counted,
            own,
            self.own_small + other.own_small,
            self.inherits_nan | other.inherits_nan,
            self.exceeds_float16 or other.exceeds_float16,
        )

    @property
    def snr_db(self) -> float:
        return snr_db(*self.counted)

    @property
    def own_snr_db(self) -> float | None:
        return None if self.own is None else snr_db(*self.own)


@dataclass(frozen=True)
class OutputStats:
    sums: ErrorSums
    same_class: int
    positions: int
    worst: tuple[float, Array, Array, Tensors]  # the lowest SNR of a sample, both sides on it, and its feed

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
    by_sample: dict[int, Score] = field(default_factory=dict)
    misshapen: dict[str, str] = field(default_factory=dict)  # tensor: both shapes, where they first differed
    not_numeric: frozenset[str] = frozenset()
    not_replayed: dict[str, str] = field(default_factory=dict)  # tensor: the runtime's error
    nan_inputs: dict[int, str] = field(default_factory=dict)  # sample: an input that holds NaN or infinity
    split: SplitScore | None = None  # for a candidate on a device
    untraced: frozenset[int] = frozenset()  # the samples of which only the outputs were judged
    stream: StreamStats | None = None
    masks: dict[str, bool] = field(default_factory=dict)  # for each, whether it ever hides anything

    def __add__(self, other: "ComparisonStats") -> "ComparisonStats":
        return ComparisonStats(
            add_by_key(self.layers, other.layers),
            add_by_key(self.outputs, other.outputs),
            self.by_sample | other.by_sample,
            add_by_key(self.misshapen, other.misshapen, lambda first, _: first),
            self.not_numeric | other.not_numeric,
            self.not_replayed | other.not_replayed,
            self.nan_inputs | other.nan_inputs,
            self.split + other.split if self.split and other.split else self.split or other.split,
            self.untraced | other.untraced,
            self.stream or other.stream,
            add_by_key(self.masks, other.masks, max),
        )

    @cached_property
    def score(self) -> Score:
        return pool((self.stream.scores if self.stream else self.by_sample).values())

    def with_stream(self, stream: StreamStats) -> "ComparisonStats":
        """Let the whole stream's outputs stand in place of the traced steps'."""
        outputs = {
            name: replace(own, sums=stream.outputs.get(name, own.sums)) for name, own in self.outputs.items()
        }
        return replace(self, outputs=outputs, stream=stream)

    @property
    def lossy_layers(self) -> list[str]:
        """Those that lose more than float16 would."""
        own = {name: layer.own_snr_db for name, layer in self.layers.items()}
        return [name for name, snr in own.items() if snr is not None and snr < thresholds.NEGLIGIBLE_DB]

    def assess_task(self, judge: Judge) -> MetricResult | None:
        """Give what the user's metric says of the candidate, if there is one."""
        return (judge.user_metric.evaluated or self.score.task_result) if judge.user_metric else None

    def has_scored(self, output: str, judge: Judge) -> bool:
        """Whether the output itself was compared, and not only tensors before it."""
        if output in judge.data_shaped or output in self.not_numeric:
            has_values = output in self.outputs and self.outputs[output].sums.count > 0
            return has_values or bool(self.score.of(output).agreements)
        return output in self.outputs and output not in self.misshapen


def measure_samples(paired: PairedTraces, samples: Sequence[int]) -> ComparisonStats:
    stats, setup = ComparisonStats(), paired.setup
    for number, tensors in enumerate(setup.chunks, 1):
        task = f"Comparing, part {number} of {len(setup.chunks)}" if len(setup.chunks) > 1 else "Comparing"
        measured = paired.apply_to_all(measure_chunk, tensors, samples)
        for _, (found, judged) in zip(track(samples, task), measured, strict=True):
            stats += found + measure_outputs(paired, judged) if tensors is setup.chunks[-1] else found
    return replace(stats, layers={name: stats.layers[name] for name in setup.in_graph_order(stats.layers)})


def measure_chunk(chunk: SampleChunk) -> tuple[ComparisonStats, SampleChunk]:
    """Measure the layers, and hand on what is judged."""
    layers = chunk.map(_measure_layer)
    left_out = {name: chunk.read_real(name) for name, found in layers.items() if found is None}
    stats = ComparisonStats(
        layers={name: found for name, found in layers.items() if found},
        misshapen={
            name: f"{shape_text(both[0].shape)} in the reference, {shape_text(both[1].shape)} in the candidate"
            for name, both in left_out.items()
            if both
        },
        not_numeric=frozenset(name for name, both in left_out.items() if not both),
        not_replayed=chunk.replay().failures,
    )
    return stats, chunk.keep_judged()


def measure_outputs(paired: PairedTraces, chunk: SampleChunk) -> ComparisonStats:
    setup, judge = paired.setup, paired.setup.judge
    stored = chunk.stored_reference, chunk.stored_candidate
    untouched = [
        read(chunk.sample, values) for read, values in zip(paired.deployed_readers, stored, strict=True)
    ]
    deployed, outputs = read_judged(paired, chunk, untouched), {}
    for name, (reference, candidate) in deployed.items():
        if name in setup.topology.outputs and reference.shape == candidate.shape and is_numeric(reference):
            sums = measure(reference, candidate, setup.channel_axis(name, reference))
            read = judge.decisions.get(name)
            matches = argmax_matches(reference, candidate, read.axis) if read else (0, 0)
            worst = sums.snr_db, reference.copy(), candidate.copy(), chunk.feed()
            outputs[name] = OutputStats(sums, *matches, worst)
    judged = read_judged(paired, chunk, ({}, {})) if paired.sides.candidate.info.rounds_float16 else deployed
    first, second = ({name: both[side] for name, both in judged.items()} for side in (0, 1))
    split = None
    paired.keep_expected(chunk.sample, first, second)
    if paired.cpu_run:
        on_cpu = paired.cpu_run.read(chunk.sample, first)
        split = SplitScore(
            judge.score(first, on_cpu, chunk.padding), judge.score(on_cpu, second, chunk.padding)
        )
    label = paired.sides.reference.samples[chunk.sample]
    invalid = [name for name, values in chunk.feed().items() if _is_invalid_input(name, values)]
    return ComparisonStats(
        outputs=outputs,
        by_sample={chunk.sample: judge.score_sample(first, second, chunk.padding, label)},
        nan_inputs={chunk.sample: invalid[0]} if invalid else {},
        split=split,
        masks={name: bool(mask.min() < mask.max()) for name, mask in list_masks(chunk.feed()).items()},
    )


def _is_invalid_input(name: str, values: Array) -> bool:
    is_mask = re.search("mask|bias", name.lower())  # which may be given as minus infinity
    return is_numeric(values) and not (values < np.inf if is_mask else np.isfinite(values)).all()


@np.errstate(all="ignore")
def _measure_layer(chunk: SampleChunk, tensor: str) -> LayerStats | None:
    setup = chunk.setup
    if (values := chunk.read_layer(tensor)) is None:
        return None
    reference, replayed = values.reference, values.replayed
    axis = setup.channel_axis(tensor, reference)
    reported = accumulated = measure(reference, values.candidate, axis)
    ignored = _find_ignored(values, setup.can_mask)

    def count(first: Array, second: Array) -> Array:
        both = (
            (first, second) if ignored is None else (np.where(ignored, 0, side) for side in (first, second))
        )
        return np.array(energies(*both))

    is_plain = ignored is None and not accumulated.non_finite
    counted = (
        np.array([accumulated.signal, accumulated.error]) if is_plain else count(reference, values.candidate)
    )
    if ignored is not None and snr_db(*counted) < accumulated.snr_db - thresholds.CLEAR_DB:
        reported = measure(np.where(ignored, 0, reference), np.where(ignored, 0, values.candidate), axis)
        reported.count -= int(np.broadcast_to(ignored, reference.shape).sum())
    if (
        not accumulated.signal
        and reference.size
        and reference.dtype.kind == "f"
        and np.isnan(reference).all()
    ):
        counted[1] = np.inf  # NaN on both sides is no agreement
    could_be_large = accumulated.non_finite or accumulated.signal > FLOAT16_MAX**2
    is_large = could_be_large and np.abs(reference[find_signal(reference)]).max(initial=0) > FLOAT16_MAX
    stats = LayerStats(
        reference.shape, reference.dtype, accumulated, reported, counted, exceeds_float16=bool(is_large)
    )
    if replayed is None:
        return stats
    own = count(replayed, values.unscaled)
    if np.isinf(own[1]) and not accumulated.non_finite:
        # Rounded inputs can make 0/0, and no result is wrong for that.
        own = count(np.where(np.isnan(replayed), values.unscaled, replayed), values.unscaled)
    if accumulated.non_finite and find_new_non_finite(reference, values.candidate).any():
        own[1] = np.inf  # even if the float layer does the same on these inputs, and even in the padding
    if np.isinf(own[1]):
        inputs = (chunk.read_aligned(name) for name in setup.sources[tensor] if name in setup.pairs)
        if any(find_new_non_finite(*both).any() for both in inputs if both):
            # What a layer makes of NaN or infinity says nothing about the layer.
            return replace(stats, inherits_nan=frozenset([chunk.sample]))
    if small := setup.small_slices.get(tensor):
        stats = replace(
            stats, own_small=np.array(energies(small.take(replayed), small.take(values.unscaled)))
        )
    return replace(stats, own=own)


def _find_ignored(values: LayerValues, can_mask: bool) -> Array | None:
    """Mark the padding, and the scores that are masked on both sides. None if there are neither."""
    if not (can_mask and may_hold_mask(values.reference)):
        return None if values.real is None else ~values.real
    masked = find_still_masked(values.reference, values.candidate)
    return (masked if masked.any() else None) if values.real is None else masked | ~values.real


def read_judged(
    paired: PairedTraces, chunk: SampleChunk, untouched: Sequence[Tensors]
) -> dict[str, tuple[Array, Array]]:
    """Read the outputs and all that is judged. Each side's `untouched` outputs take the place of its traced ones."""
    sides, setup, (references, candidates) = paired.sides, paired.setup, untouched
    deployed: dict[str, tuple[Array, Array]] = {}
    for name in setup.in_graph_order(setup.judged_tensors):
        if not (both := chunk.read_real(name)):
            deployed |= {name: text} if all(map(is_text, text := chunk.read_stored(name))) else {}
            continue
        first = sides.reference.real(name, references[name]) if name in references else both[0]
        label = setup.pairs[name].candidate_label
        second = sides.candidate.real(label, candidates[label]) if label in candidates else both[1]
        aligned = align_to_shape(second, first.shape, setup.orders.get(name))
        if aligned is not None or name in setup.judge.data_shaped:
            deployed[name] = (first, second if aligned is None else aligned)
    return deployed
