"""What one trace shows by itself."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tracediff.checks.result import WARNING, Finding
from tracediff.errors import (
    TracediffError,
    WarningRecord,
    collect_warnings,
    first_few,
    merge_warnings,
    pluralize,
    warn,
)
from tracediff.graph.ops import DEQUANTIZERS
from tracediff.inputs.images import IMAGE_SUFFIXES, normalisation
from tracediff.inspection.input import InputReview, input_names, review_input
from tracediff.inspection.output_levels import find_few_levels
from tracediff.preprocessing.original_image import agrees
from tracediff.sources import OpenOptions, is_model, open_source
from tracediff.support.schema import pick_fields
from tracediff.traces.statistics import TensorStats, gather_statistics
from tracediff.traces.trace import Trace


@dataclass(frozen=True)
class TensorRow:
    """Over all samples, in real values where the scale is known."""

    tensor: str
    shape: list[int]
    dtype: str
    min: float | None
    max: float | None
    step: float | None
    levels: int | None  # None: thousands, on no grid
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
            "warnings": [pick_fields(notice, "code", "message") for notice in self.warnings],
        }


def inspect_source(source: Path, options: OpenOptions) -> Inspection:
    """A model runs on the inputs. For anything else, the images among them are what was fed, before normalising."""
    inputs = options.inputs
    paths = inputs.paths if inputs and not is_model(source) else []
    originals = [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES]
    meant = normalisation(inputs.preprocessing) if inputs else None
    with collect_warnings() as warnings:
        trace = open_source(source, replace(options, inputs=None) if originals and not meant else options)
        inspection = _inspect_trace(trace, originals, options.run.max_memory)
    for review in inspection.inputs:
        applied = review.applied if review.values == "real" else None
        if inputs and meant and applied and not agrees(applied, meant, inputs.preprocessing.bgr):
            review.notes.append("That is not the preprocessing that the flags describe.")
    return replace(inspection, warnings=merge_warnings(trace.info.warnings, warnings))


def _inspect_trace(trace: Trace, originals: Sequence[Path], max_memory: int | None) -> Inspection:
    """`originals` are the pictures that the trace's input was made from."""
    statistics = gather_statistics(trace, max_memory)
    if not statistics:
        raise TracediffError(f"{trace.info.path} holds no tensor of numbers. Check the path, or --model.")
    rows = [_row(trace, name, found) for name, found in statistics.items()]
    inputs = input_names(trace, statistics, originals)
    reviews = [review_input(trace, name, statistics[name], originals) for name in inputs]
    findings = _non_finite(trace, rows) + _staircases(trace, rows, statistics, inputs)
    if not inputs:
        reason = (
            "The input was not dumped"
            if trace.info.topology
            else "No tensor looks like the input (try --model)"
        )
        warn("no-input", f"{reason}, so its normalisation was not checked.")
    elif originals and all(review.fits is None for review in reviews):
        warn("unused-inputs", "The input is not shaped like a picture, so -i was not used.")
    if left_out := [*(name for name in trace.names if name not in statistics), *trace.info.unpaired]:
        message = (
            f"Not shown, as holding no numbers or fitting no tensor of the model: {first_few(left_out, 3)}."
        )
        warn("left-out", message)
    return Inspection(len(trace.samples), rows, reviews, findings)


def _row(trace: Trace, name: str, found: TensorStats) -> TensorRow:
    low, high = (end if math.isfinite(end) else None for end in (found.low, found.high))
    zeros, nans, infinities = (n / max(1, found.count) for n in (found.zeros, found.nans, found.infinities))
    levels = None if found.levels is None else found.levels.size
    step = _declared_step(trace, name) or found.step()
    return TensorRow(name, list(found.shape), found.dtype, low, high, step, levels, zeros, nans, infinities)


def _declared_step(trace: Trace, name: str) -> float | None:
    topology = trace.info.topology
    params = trace.info.quantizations.get(topology.origin(name, DEQUANTIZERS) if topology else name)
    return params.step if params and math.isfinite(params.step or 0) else None


def _staircases(
    trace: Trace, rows: list[TensorRow], statistics: dict[str, TensorStats], inputs: list[str]
) -> list[Finding]:
    """Without a graph, any tensor may be an output. A name, or being the only one left, makes that sure."""
    topology = trace.info.topology
    rows = [
        row for row in rows if row.tensor not in inputs and (not topology or row.tensor in topology.outputs)
    ]
    found = (
        find_few_levels(
            trace,
            row.tensor,
            statistics[row.tensor],
            row.step,
            is_output=bool(topology) or len(rows) == 1 or row.tensor.lower().startswith("out"),
        )
        for row in rows
    )
    return [finding for finding in found if finding]


def _non_finite(trace: Trace, rows: list[TensorRow]) -> list[Finding]:
    """Infinity alone is left to the table, since masks hold it on purpose."""
    broken = [row for row in rows if row.nan_share]
    if not broken:
        return []
    name, topology = broken[0].tensor, trace.info.topology
    node = topology.producers.get(name) if topology else None
    evidence = f"NaN is in {pluralize(len(broken), 'tensor')}, and {name} is the first{'' if topology else ' listed'}."
    advice = "Look at what that layer reads: an infinity, a zero divisor, or a float16 overflow gives NaN."
    return [Finding("overflow", WARNING, (node.name or None) if node else None, name, evidence, advice)]
