"""The `inspect` command: sum up each tensor of one trace, say what its input holds, and report faults."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import islice, product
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
from tracediff.base.levels import QuantParams, radix
from tracediff.base.schema import pick_fields
from tracediff.data.inputs.images import IMAGE_SUFFIXES, image_channel_axis, normalisation
from tracediff.data.preprocessing.normalisation import (
    FittedPreprocessing,
    describe_range,
    find_fitting_presets,
    fit_preprocessing,
)
from tracediff.data.traces.statistics import TensorStats, gather_statistics
from tracediff.data.traces.trace import Trace
from tracediff.diagnosis.checks.result import WARNING, Finding
from tracediff.graph.ops import DEQUANTIZERS, MOVES, QUANTIZERS, SELECTIONS
from tracediff.pairing.values.entries import strip_quantizer_suffix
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
_NAMED_AS_INPUT = re.compile(r"x$|((.*[/_])?input|data|image|img|pixel)s?(?![a-z])(?!.*out)", re.IGNORECASE)
_MOST_TRIES = 16  # pairs of an original and a tensor, until one matches
_SMALLEST_PICTURE = 64  # values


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


@dataclass(frozen=True)
class InputReview:
    tensor: str
    values: str  # "codes" or "real"
    scale: float | None  # real = (code - zero point) * scale
    radix: int | None
    fits: list[str] | None  # presets; None if the input is no picture
    applied: FittedPreprocessing | None
    notes: list[str]

    def to_dict(self) -> dict[str, object]:
        fields = pick_fields(self, "tensor", "values", "scale", "radix", "fits", "notes")
        return fields | {"applied": self.applied and self.applied.to_dict()}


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
            "tensors": list(map(asdict, self.tensors)),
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


def find_inputs(trace: Trace, statistics: dict[str, TensorStats], originals: Sequence[Path]) -> list[str]:
    """Find the inputs. With no graph, guess one from its name, its shape or its likeness to an original."""
    if trace.info.topology:
        return [name for name in trace.info.topology.inputs if name in statistics]
    sizes = {name: math.prod(s.shape) for name, s in statistics.items() if _could_be_picture(trace, s)}
    named = [name for name in sizes if _NAMED_AS_INPUT.match(strip_quantizer_suffix(name))]
    coloured = [name for name in sizes if len(statistics[name].shape) > 2 and 3 in statistics[name].shape]
    if suggested := [name for name in named if name in coloured] or named or coloured:
        return suggested[:1]
    flat = [name for name, size in sizes.items() if size % 3 == 0]
    if originals:
        return next(([name] for name in flat[:_MOST_TRIES] if _fit_originals(trace, name, originals[:1])), [])
    square = [name for name in flat if math.sqrt(sizes[name] / 3).is_integer()]
    return square if len(square) == 1 < len(statistics) else []


def review_input(trace: Trace, name: str, stats: TensorStats, originals: Sequence[Path]) -> InputReview:
    params, step = _find_params(trace, name), stats.step()
    is_scaled = name in trace.info.quantizations
    is_integer = "int" in stats.dtype or stats.dtype == "bool"
    are_codes = not is_scaled and stats.holds_whole_numbers() and (is_integer or stats.high - stats.low > 1)
    is_picture = _could_be_picture(trace, stats)
    scale = params.step if params else None
    notes = [_describe_values(stats, is_integer, are_codes and is_picture, is_scaled)]
    if not trace.info.topology:
        notes.insert(0, "This looks like the input; --model would confirm it.")
    if params and scale:
        zero_point = f" and zero point {params.zero_point.flat[0]:g}" if params.zero_point.any() else ""
        notes.append(f"Its {params.dtype} codes have {_describe_scale(scale)}{zero_point}.")
    elif step and not (are_codes or is_integer) and radix(step) is not None:
        scale = step
        notes.append(f"The values lie on a grid, as codes with {_describe_scale(step)} would.")
    fits, applied = None, None
    if is_picture and stats.low <= stats.high:
        fitting = find_fitting_presets(stats.low, stats.high, scale or 0.0, are_codes)
        fits = [fit.preset for fit in fitting]
        applied = _fit_originals(trace, name, originals)
        if not (applied and fits):
            notes += describe_range(stats.low, stats.high, fitting, are_codes)[: 1 if applied else None]
        notes += applied.describe(are_codes) if applied else _explain_no_fit(trace, originals)
    kind = "codes" if are_codes or is_integer else "real"
    return InputReview(name, kind, scale, radix(scale) if scale else None, fits, applied, notes)


def _could_be_picture(trace: Trace, stats: TensorStats) -> bool:
    if stats.dtype in ("bool", "int64") or math.prod(stats.shape) < _SMALLEST_PICTURE:
        return False
    return bool(image_channel_axis(stats.shape)) or (len(stats.shape) <= 2 and not trace.info.topology)


def _find_params(trace: Trace, name: str) -> QuantParams | None:
    """Find the input's scale and zero point: its own, or those of the quantizer that reads it."""
    readers = trace.info.topology.consumers(name) if trace.info.topology else []
    names = [name, *(node.outputs[0] for node in readers if node.op in QUANTIZERS)]
    return next((trace.info.quantizations[n] for n in names if n in trace.info.quantizations), None)


def _describe_values(stats: TensorStats, is_integer: bool, are_codes: bool, is_scaled: bool) -> str:
    if stats.low > stats.high:
        return "It holds no finite value."
    span = f"from {stats.low:.4g} to {stats.high:.4g}"
    if is_integer and is_scaled:
        return f"It holds integer codes, which stand for values {span}."
    if are_codes and (stats.low < 0 or stats.high > 255):
        return f"It holds whole numbers {span}, so probably integer codes. Their radix or scale is not known."
    if are_codes:
        return f"It holds whole numbers {span}: pixels, or integer codes whose radix or scale is not known."
    return f"It holds {'integers' if is_integer else 'real numbers'} {span}."


def _describe_scale(scale: float) -> str:
    return f"scale {scale:.6g}" + ("" if radix(scale) is None else f" (radix {radix(scale)})")


def _fit_originals(trace: Trace, name: str, originals: Sequence[Path]) -> FittedPreprocessing | None:
    pairs = product(range(len(trace.samples)), originals)
    named = [(trace.samples.index(image.name), image) for image in originals if image.name in trace.samples]
    for sample, image in named[:1] or islice(pairs, _MOST_TRIES):
        if applied := fit_preprocessing(image, trace.real(name, trace.read(name, sample))):
            return applied
    return None


def _explain_no_fit(trace: Trace, originals: Sequence[Path]) -> list[str]:
    if originals:
        return [
            f"No gain and offset per channel turn {originals[0].name} into this input, so it is another picture "
            "or another crop. Give the very image that was fed, or feed a smooth colour ramp and dump again."
        ]
    if trace.info.preprocessing or trace.info.model_path == trace.info.path.absolute():
        return []
    return ["A range is only a hint. Give the original image with -i to see what was really applied."]
