"""What a trace's input holds: codes or real numbers, at which scale, and under which normalisation."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path

from tracediff.base.levels import QuantParams, radix
from tracediff.base.schema import pick_fields
from tracediff.data.inputs.images import image_channel_axis
from tracediff.data.preprocessing.normalisation import (
    FittedPreprocessing,
    describe_range,
    find_fitting_presets,
    fit_preprocessing,
)
from tracediff.data.traces.trace import TensorStats, Trace
from tracediff.graph.ops import QUANTIZERS
from tracediff.pairing.values.names import strip_quantizer_suffix

_NAMED_AS_INPUT = re.compile(r"x$|((.*[/_])?input|data|image|img|pixel)s?(?![a-z])(?!.*out)", re.IGNORECASE)
_MOST_TRIES = 16  # pairs of an original and a tensor, until one matches
_SMALLEST_PICTURE = 64  # values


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
