"""Run `inspect`: sum up each tensor of one trace, review its input, and report faults."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tracediff.base.errors import (
    TracediffError,
    WarningRecord,
    collect_warnings,
    first_few,
    merge_warnings,
    warn,
)
from tracediff.base.schema import pick_fields
from tracediff.data.inputs.images import IMAGE_SUFFIXES, normalisation
from tracediff.data.traces.statistics import TensorStats, gather_statistics
from tracediff.data.traces.trace import Trace
from tracediff.diagnosis.checks.result import Finding
from tracediff.diagnosis.inspection.findings import find_coarse_outputs, find_first_nan
from tracediff.diagnosis.inspection.input import InputReview, find_inputs, review_input
from tracediff.graph.ops import DEQUANTIZERS
from tracediff.sources import OpenOptions, is_model, open_source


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
    """`originals` are the pictures that the trace's input was made from."""
    statistics = gather_statistics(trace, max_memory)
    if not statistics:
        raise TracediffError(f"{trace.info.path} holds no tensor of numbers. Check the path, or --model.")
    rows = [_make_row(trace, name, found) for name, found in statistics.items()]
    inputs = find_inputs(trace, statistics, originals)
    reviews = [review_input(trace, name, statistics[name], originals) for name in inputs]
    steps = {row.tensor: row.step for row in rows if row.tensor not in inputs}
    findings = [*find_first_nan(trace, statistics), *find_coarse_outputs(trace, statistics, steps)]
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


def _make_row(trace: Trace, name: str, found: TensorStats) -> TensorRow:
    low, high = (end if math.isfinite(end) else None for end in (found.low, found.high))
    zeros, nans, infinities = (n / max(1, found.count) for n in (found.zeros, found.nans, found.infinities))
    levels = None if found.levels is None else found.levels.size
    topology = trace.info.topology
    params = trace.info.quantizations.get(topology.origin(name, DEQUANTIZERS) if topology else name)
    step = params.step if params and params.step and math.isfinite(params.step) else found.step()
    return TensorRow(name, list(found.shape), found.dtype, low, high, step, levels, zeros, nans, infinities)
