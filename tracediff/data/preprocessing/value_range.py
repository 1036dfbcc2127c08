"""What the range of an input's values says about its normalisation."""

import math
from dataclasses import dataclass

import numpy as np

from tracediff.base.arrays import Tensors, is_numeric
from tracediff.base.errors import warn
from tracediff.data.preprocessing.affine_fit import preset_statistics
from tracediff.data.preprocessing.mistakes import MISSING_DIVISION, NORMALISED_TWICE, TOO_SMALL
from tracediff.graph.model import Model
from tracediff.graph.ops import CONVERSIONS
from tracediff.graph.quantized import QuantizedGraph

_LEAST_FILL = 0.1  # of a preset's range; no real picture is flatter
_TELLING_FILL = 0.85  # a range this well filled is no coincidence, so wider presets are not offered
_CODES_ARE_NOT_REAL = (
    "Codes are not the normalised values: real = code / (scale * 2^radix). Kneron's _fl.txt holds those."
)
_FORMULAS = {
    "imagenet": "a mean and std per channel",
    "tensorflow": "pixel/127.5 - 1",
    "kneron": "pixel/256 - 0.5",
    "yolo": "pixel/255",
    "raw": "pixels as they are",
}


@dataclass(frozen=True)
class PresetFit:
    preset: str
    radix: int | None  # for codes: the one at which the preset fills 8 bits
    fill: float


def preset_text(preset: str, radix: int | None = None) -> str:
    formula = f" ({_FORMULAS[preset]})" if preset in _FORMULAS else ""
    return preset + formula + (f" at radix {radix}" if radix else "")


def find_fitting_presets(low: float, high: float, step: float, are_codes: bool) -> list[PresetFit]:
    """Find the presets that can give this range, the best filled first."""
    fits = []
    for preset, (mean, std) in preset_statistics(3).items():
        if preset == "caffe":  # nearly any range fits within its own
            continue
        least, most = float(np.min(-mean / std)), float(np.max((255 - mean) / std))
        radix = math.floor(math.log2(128.01 / max(-least, most))) if are_codes and preset != "raw" else None
        least, most = (end * 2.0 ** (radix or 0) for end in (least, most))
        slack = min(max(step, (most - least) / 100), (most - least) / 16)
        fill = (high - low) / (most - least)
        if low >= (least - slack if least < 0 else least) and high <= most + slack and fill >= _LEAST_FILL:
            fits.append(PresetFit(preset, radix, fill))
    fits.sort(key=lambda fit: -fit.fill)
    return [fit for fit in fits if fit.fill >= _TELLING_FILL] or fits


def describe_range(low: float, high: float, fits: list[PresetFit], are_codes: bool) -> list[str]:
    if fits:
        listed = ", or ".join(preset_text(fit.preset, fit.radix) for fit in fits)
        caveat = f" It fills at most {fits[0].fill:.0%} of that, so it proves little."
        return [f"The range fits {listed}.{'' if fits[0].fill > 0.5 else caveat}"]
    opening = f"No usual normalisation gives a range of {low:.4g} to {high:.4g}"
    if are_codes:
        return [f"{opening}, in 8-bit codes.", _CODES_ARE_NOT_REAL, _explain_codes(high - low)]
    return [f"{opening}: they all stay within -2.2 to 2.7, or 0 to 255.", _explain_real(low, high - low)]


def _explain_codes(span: float) -> str:
    if span > 255:
        return "They need more than 8 bits: 16-bit codes, or 0-1 statistics applied to 0-255 pixels."
    if span > 255 * _LEAST_FILL:
        return "They may be pixels less a mean, or have a zero point."
    return (
        f"They span only {span + 1:.0f} of 256 levels, so most of the picture's detail is lost. Likeliest: "
        "the calibration images were normalised differently from this one, which made the radix too low."
    )


def _explain_real(low: float, span: float) -> str:
    if span == 0:
        return "The input is constant: the picture is blank, or never reached the model."
    if span < 0.5:
        return f"Likeliest: {NORMALISED_TWICE.text}, or {TOO_SMALL.text}, or the picture is almost blank."
    if span > 300:
        return f"Likeliest: {MISSING_DIVISION.text}."
    if low < 0 and span > 64:
        return "Likeliest: a mean was subtracted from 0-255 pixels and nothing divided them, as Caffe models expect."
    std = 255 / span
    return (
        f"For a picture that runs from black to white, it would take a mean of {-low * std + 0:.3g} and a std of "
        f"{std:.3g}. Likeliest: it was normalised twice (once by you, once by the toolchain or the model); or it "
        "was converted from integer codes with the wrong radix or scale; or the file holds a later tensor, such "
        "as the first layer's output."
    )


_PASSES = {"Cast", "Transpose", "Identity", "Gather", *CONVERSIONS}
_PIXEL_SIZED = (32, 300)  # a mean or a std in pixel units
_LARGEST_NORMALISED = 8.0


def warn_if_normalised_twice(model: Model, feed: Tensors, is_image: bool) -> None:
    """Warn of normalised values fed to a model that normalises by itself. Both sides would be wrong alike."""
    advice = (
        "Use --preprocess raw, or --candidate-preprocess raw if only the candidate does this."
        if is_image
        else "Save the arrays as 0-255 pixels; or, if only the candidate needs those, dump each model with its "
        "own inputs and compare the two traces."
    )
    for name, values in feed.items():
        if not (is_numeric(values) and values.ndim >= 3 and values.size and _expects_pixels(model, name)):
            continue
        low, high = float(values.min()), float(values.max())
        if low < high and (low < 0 or high < _LARGEST_NORMALISED):
            warn(
                "normalised-twice",
                f"{model.path.name} normalises its input {name} by itself and expects 0-255 pixels, but was fed "
                f"{low:.3g} to {high:.3g}: these look already normalised. {advice}",
            )


def _expects_pixels(model: Model, tensor: str) -> bool:
    """Whether the first arithmetic on `tensor` subtracts, or divides by, something of a pixel's size."""
    readers = model.topology.consumers(tensor)
    if len(readers) != 1:
        return False
    (node,) = readers
    if node.op in _PASSES:
        return _expects_pixels(model, node.outputs[0])
    if node.op not in ("Sub", "Add", "Div", "Mul"):
        return False
    stored = [operand.values for operand in QuantizedGraph(model).stored_operands(node)]
    if len(stored) != 1 or stored[0].size > 4:
        return False
    with np.errstate(divide="ignore"):
        sizes = np.abs(stored[0].astype(np.float64)) ** (-1 if node.op == "Mul" else 1)
    is_pixel_sized = bool(((sizes > _PIXEL_SIZED[0]) & (sizes < _PIXEL_SIZED[1])).all())
    return is_pixel_sized or (node.op in ("Sub", "Add") and _expects_pixels(model, node.outputs[0]))
