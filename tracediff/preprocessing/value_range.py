"""What the range of an input's values says about its normalisation."""

import math
from dataclasses import dataclass

import numpy as np

from tracediff.preprocessing.affine_fit import preset_statistics
from tracediff.preprocessing.mistakes import MISSING_DIVISION, NORMALISED_TWICE, TOO_SMALL

_LEAST_FILL = 0.1  # of a preset's range; no real picture is flatter
_TELLING_FILL = 0.85  # a range this well filled is no coincidence, so wider presets are not offered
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


def fitting_presets(low: float, high: float, step: float, are_codes: bool) -> list[PresetFit]:
    """The presets that can give this range, the best filled first."""
    fits = []
    for preset, (mean, std) in preset_statistics(3).items():
        least, most = float(np.min(-mean / std)), float(np.max((255 - mean) / std))
        radix = math.floor(math.log2(128.01 / max(-least, most))) if are_codes and preset != "raw" else None
        least, most = (end * 2.0 ** (radix or 0) for end in (least, most))
        slack = min(max(step, (most - least) / 100), (most - least) / 16)
        fill = (high - low) / (most - least)
        if low >= least - slack * (least < 0) and high <= most + slack and fill >= _LEAST_FILL:
            fits.append(PresetFit(preset, radix, fill))
    fits.sort(key=lambda fit: -fit.fill)
    return [fit for fit in fits if fit.fill >= _TELLING_FILL] or fits


def verdict_on_range(low: float, high: float, fits: list[PresetFit], are_codes: bool) -> list[str]:
    if fits:
        listed = ", or ".join(preset_text(fit.preset, fit.radix) for fit in fits)
        doubt = (
            ""
            if fits[0].fill > 0.5
            else f" It fills at most {fits[0].fill:.0%} of that, so it proves little."
        )
        return [f"The range fits {listed}.{doubt}"]
    opening = f"No usual normalisation gives a range of {low:.4g} to {high:.4g}"
    if are_codes:
        return [f"{opening}, in 8-bit codes.", *_why_codes(low, high)]
    return [f"{opening}: they all stay within -2.2 to 2.7, or 0 to 255.", *_why_real(low, high)]


def _why_codes(low: float, high: float) -> list[str]:
    convert = (
        "Codes are not the normalised values: real = code / (scale * 2^radix). Kneron's _fl.txt holds those."
    )
    if high - low > 255:
        return [
            convert,
            "They need more than 8 bits: 16-bit codes, or 0-1 statistics applied to 0-255 pixels.",
        ]
    if high - low > 255 * _LEAST_FILL:
        return [convert, "They may be pixels less a mean, or have a zero point."]
    return [
        convert,
        f"They span only {high - low + 1:.0f} of 256 levels, so most of the picture's detail is lost. Likeliest: "
        "the calibration images were normalised differently from this one, which made the radix too low.",
    ]


def _why_real(low: float, high: float) -> list[str]:
    span = high - low
    if span == 0:
        return ["The input is constant: the picture is blank, or never reached the model."]
    if span < 0.5:
        return [f"Likeliest: {NORMALISED_TWICE.text}, or {TOO_SMALL.text}, or the picture is almost blank."]
    if span > 300:
        return [f"Likeliest: {MISSING_DIVISION.text}."]
    if low < 0 and span > 64:
        return [
            "Likeliest: a mean was subtracted from 0-255 pixels and nothing divided them, as Caffe models expect."
        ]
    std = 255 / span
    return [
        f"For a picture that runs from black to white, it would take a mean of {-low * std + 0:.3g} and a std of "
        f"{std:.3g}. Likeliest: it was normalised twice (once by you, once by the toolchain or the model); or it "
        "was converted from integer codes with the wrong radix or scale; or the file holds a later tensor, such "
        "as the first layer's output."
    ]
