"""Run `inspect`: sum up each tensor of one trace, review its input, and report faults."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tracediff.base.arrays import Array
from tracediff.base.errors import (
    TracediffError,
    WarningRecord,
    collect_warnings,
    first_few,
    merge_warnings,
    pluralize,
    warn,
)
from tracediff.base.schema import pick_fields
from tracediff.data.inputs.images import IMAGE_SUFFIXES, normalisation
from tracediff.data.traces.trace import TensorStats, Trace, gather_statistics
from tracediff.diagnosis.checks.result import WARNING, Finding
from tracediff.diagnosis.inspection.input import InputReview, find_inputs, review_input
from tracediff.graph.ops import DEQUANTIZERS, MOVES, SELECTIONS
from tracediff.sources import OpenOptions, is_model, open_source

FEW_LEVELS = 64  # a quarter of what 8 bits offer
_LEAST_VALUES, _MORE_THAN_LOGITS = 128, 4096  # in one sample
_MAKE_LABELS = SELECTIONS | {"Equal", "Greater", "Less", "OneHot"}
_NAN_ADVICE = "Look at what that layer reads: an infinity, a zero divisor, or a float16 overflow gives NaN."
_COARSE_ADVICE = (
    "That is quantization: a smooth slope cannot come out finer than the step. Either the range was calibrated "
    "far wider than these values, or the input is not normalised as it was in calibration. Check the input "
    "first; then calibrate on data like this, clip outliers, or give the last layers 16 bits."
)


@dataclass(frozen=True)
class TensorRow:
    """One tensor's figures over all samples, in real values where the scale is known."""

    tensor: str
    shape: list[int]
    dtype: str
    min: float | None
    max: float | None
    step: float | None
    levels: int | None  # None: thousands, not evenly spaced
    zero_share: float
    nan_share: float
    infinite_share: float

    def to_dict(self) -> dict[str, object]:
        figures = pick_fields(self, "tensor", "shape", "dtype", "min", "max", "step", "levels")
        return figures | pick_fields(self, "zero_share", "nan_share", "infinite_share")


@dataclass(frozen=True)
class Inspection:
    sample_count: int
    tensors: list[TensorRow]
    inputs: list[InputReview]
    findings: list[Finding]
    warnings: Sequence[WarningRecord] = ()

    def to_dict(self) -> dict[str, object]:
        return {
            "schema": 1,
            "sample_count": self.sample_count,
            "tensors": [row.to_dict() for row in self.tensors],
            "inputs": [review.to_dict() for review in self.inputs],
            "findings": [finding.to_dict() for finding in self.findings],
            "warnings": [pick_fields(record, "code", "message") for record in self.warnings],
        }


def inspect_source(source: Path, options: OpenOptions) -> Inspection:
    """Inspect a model, a trace or a dump. For the last two, images among the inputs are the originals fed."""
    inputs = options.inputs
    paths = inputs.paths if inputs and not is_model(source) else []
    originals = [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES]
    meant = normalisation(inputs.preprocessing) if inputs else None
    with collect_warnings() as warnings:
        trace = open_source(source, replace(options, inputs=None) if originals and not meant else options)
        inspection = _inspect_trace(trace, originals, options.run.max_memory)
    for review in inspection.inputs:
        applied = review.applied if review.values == "real" else None
        if inputs and meant and applied and not applied.agrees_with(meant, inputs.preprocessing.bgr):
            review.notes.append("That is not the preprocessing that the flags describe.")
    return replace(inspection, warnings=merge_warnings(trace.info.warnings, warnings))


def _inspect_trace(trace: Trace, originals: Sequence[Path], max_memory: int | None) -> Inspection:
    """Inspect an open trace. `originals` are the pictures that its input was made from."""
    statistics = gather_statistics(trace, max_memory)
    if not statistics:
        raise TracediffError(f"{trace.info.path} holds no tensor of numbers. Check the path, or --model.")
    rows = [_make_row(trace, name, stats) for name, stats in statistics.items()]
    inputs = find_inputs(trace, statistics, originals)
    reviews = [review_input(trace, name, statistics[name], originals) for name in inputs]
    steps = {row.tensor: row.step for row in rows if row.tensor not in inputs}
    findings = [*_find_first_nan(trace, statistics), *_find_coarse_outputs(trace, statistics, steps)]
    if not inputs:
        unnamed = "No tensor looks like the input (try --model)"
        reason = "The input was not dumped" if trace.info.topology else unnamed
        warn("no-input", f"{reason}, so its normalisation was not checked.")
    elif originals and all(review.fits is None for review in reviews):
        warn("unused-inputs", "The input is not shaped like a picture, so -i was not used.")
    if left_out := [*(name for name in trace.names if name not in statistics), *trace.info.unpaired]:
        names = first_few(left_out, 3)
        warn("left-out", f"Not shown, as holding no numbers or fitting no tensor of the model: {names}.")
    return Inspection(len(trace.samples), rows, reviews, findings)


def _make_row(trace: Trace, name: str, stats: TensorStats) -> TensorRow:
    low, high = (end if math.isfinite(end) else None for end in (stats.low, stats.high))
    zeros, nans, infinities = (n / max(1, stats.count) for n in (stats.zeros, stats.nans, stats.infinities))
    levels = None if stats.levels is None else stats.levels.size
    topology = trace.info.topology
    params = trace.info.quantizations.get(topology.origin(name, DEQUANTIZERS) if topology else name)
    step = params.step if params and params.step and math.isfinite(params.step) else stats.step()
    return TensorRow(name, list(stats.shape), stats.dtype, low, high, step, levels, zeros, nans, infinities)


def _find_first_nan(trace: Trace, statistics: Mapping[str, TensorStats]) -> Iterator[Finding]:
    """Report the first tensor with NaN. Infinity is left to the table, since masks hold it on purpose."""
    if broken := [name for name, stats in statistics.items() if stats.nans]:
        first = "first" if trace.info.topology else "first listed"
        evidence = f"NaN is in {pluralize(len(broken), 'tensor')}, and {broken[0]} is the {first}."
        yield Finding("overflow", WARNING, _name_node(trace, broken[0]), broken[0], evidence, _NAN_ADVICE)


def _find_coarse_outputs(
    trace: Trace, statistics: Mapping[str, TensorStats], steps: Mapping[str, float | None]
) -> Iterator[Finding]:
    """Report the outputs among `steps` that have few levels. With no graph, any tensor may be an output."""
    topology = trace.info.topology
    for name in (name for name in steps if not topology or name in topology.outputs):
        stats, step = statistics[name], steps[name]
        is_output = bool(topology) or len(steps) == 1 or name.lower().startswith("out")
        if step and stats.levels is not None and _is_coarse(trace, name, stats, step, is_output):
            evidence = (
                f"{name} takes only {stats.levels.size} levels, a step of {step:.4g} apart, from {stats.low:.4g} to "
                f"{stats.high:.4g}, so it comes out as a staircase."
            )
            yield Finding("coarse", WARNING, _name_node(trace, name), name, evidence, _COARSE_ADVICE)


def _name_node(trace: Trace, tensor: str) -> str | None:
    node = trace.info.topology.producers.get(tensor) if trace.info.topology else None
    return (node.name or None) if node else None


def _is_coarse(trace: Trace, name: str, stats: TensorStats, step: float, is_output: bool) -> bool:
    """Whether a tensor has few levels and is no mask or label. If not surely an output map, it must be smooth."""
    size, topology = np.prod(stats.shape), trace.info.topology
    if stats.levels is None or not 2 <= stats.levels.size <= FEW_LEVELS or size < _LEAST_VALUES:
        return False
    source = topology.op(topology.origin(name, MOVES | {"Cast"})) if topology else None
    if stats.dtype in ("bool", "int64") or source in _MAKE_LABELS:
        return False
    is_mask = stats.levels.size == 2 and stats.low == 0
    if is_mask or stats.zeros > 0.9 * stats.count:  # the second are scores that are almost all zero
        return False
    is_map = sum(length >= 8 for length in stats.shape) >= 2 or size > _MORE_THAN_LOGITS
    could_be_labels = stats.holds_whole_numbers() and stats.low >= 0 and name not in trace.info.quantizations
    if is_output and is_map and not could_be_labels:
        return True
    too_few = could_be_labels and stats.levels.size < 4
    return not too_few and _is_smooth(trace.real(name, trace.read(name)), step)


def _is_smooth(values: Array, step: float) -> bool:
    """Whether neighbours are mostly equal or one step apart. Labels and logits jump by any amount."""
    jumps = np.abs(np.diff(values.astype(np.float64).ravel())) / step
    changes = jumps[jumps > 0.5]
    # In a flat file, the jump at the end of each row cannot be told from any other.
    return bool(0 < changes.size <= jumps.size * 0.6 and np.mean(changes < 1.5) >= 0.7)
