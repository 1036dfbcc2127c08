"""Work out how an input was normalised: from the range of its values, or from the original picture."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array, Tensors, is_numeric
from tracediff.base.errors import warn
from tracediff.base.schema import pick_fields
from tracediff.data.inputs.images import Channels, load_pixels, picture_in
from tracediff.data.preprocessing.mistakes import (
    AS_IS,
    DIVIDED_TWICE,
    MISSING_DIVISION,
    NORMALISED_TWICE,
    TOO_SMALL,
    AffineFit,
    find_preset,
    fit_affine,
    measure_distance,
    preset_statistics,
)
from tracediff.graph.model import InputSpec, Model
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

_CLOSE_DB = 25.0
_RESIZES = ("stretch", "crop", "letterbox")
_BLURRED_SIDE = 24
_MOST_ELONGATED = 4.01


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


@dataclass(frozen=True)
class FittedPreprocessing:
    """input = (pixel - mean) / std, in pixel units and in the input's channel order."""

    image: str
    mean: list[float]
    std: list[float]
    preset: str | None
    bgr: bool
    layout: str
    resize: str
    is_rough: bool  # the pictures agree only loosely, or only once blurred

    def to_dict(self) -> dict[str, object]:
        return pick_fields(self, "image", "mean", "std", "preset", "bgr", "layout", "resize", "is_rough")

    def describe(self, are_codes: bool) -> list[str]:
        mean, std = np.array(self.mean), np.array(self.std)
        order = "" if len(mean) == 1 else f", in {'BGR' if self.bgr else 'RGB'} order"
        lines = [
            f"Applied to {self.image}: (pixel - mean) / std with mean {_join_distinct(mean.round(1))} and std "
            f"{_join_distinct(std)}{order}. {_name_normalisation(mean, std, are_codes)}"
        ]
        if self.layout != AS_IS:
            advice = "transpose the picture before feeding it"
            lines.append(f"The values are in the wrong order ({self.layout}): {advice}.")
        if self.is_rough:
            reason = "another resize filter or coarse rounding changed the detail"
            lines.append(f"These figures are rough: {reason}.")
        if self.resize != "stretch":
            lines.append(f"The picture was resized as by --resize {self.resize}.")
        return lines

    def agrees_with(self, statistics: tuple[Channels, Channels], bgr: bool) -> bool:
        mean, std = (np.resize(values, len(self.mean)) for values in statistics)
        distance = measure_distance((mean, std), (np.array(self.mean), np.array(self.std)))
        return distance < thresholds.SAME_STATISTICS and (self.bgr, self.layout) == (bgr, AS_IS)


def fit_preprocessing(image: Path, values: Array) -> FittedPreprocessing | None:
    options = [(target, resize) for target in _list_pictures(image, values) for resize in _RESIZES]
    # Another resize filter changes the fine detail, but not what is left after a blur. It is also quick.
    rough = [_fit_image(image, target, resize, _blur) for target, resize in options]
    closeness = [round(fit.fit_db) if fit else -math.inf for fit in rough]
    ranked = sorted(range(len(options)), key=lambda at: -closeness[at])
    if not options or (values.squeeze().ndim == 1 and not rough[ranked[0]]):
        return None
    # A wrong layout does not survive the blur, so a tensor with a shape is tried in full under each resize.
    for target, resize in (options[at] for at in ranked[: len(_RESIZES)]):
        if exact := _fit_image(image, target, resize, np.asarray):
            return _make_result(image, exact, resize, exact.fit_db < _CLOSE_DB)
    best = rough[ranked[0]]
    if best is None or best.layout_change.layout != AS_IS:
        return None
    return _make_result(image, best, options[ranked[0]][1], is_rough=True)


def _fit_image(image: Path, target: Array, resize: str, view: Callable[[Array], Array]) -> AffineFit | None:
    pixels = load_pixels(image, InputSpec("input", None, target.shape), resize).transpose(2, 0, 1)
    fit = fit_affine(view(pixels), view(target))
    return fit if fit and (fit.gain > 0).all() else None


def _make_result(image: Path, fit: AffineFit, resize: str, is_rough: bool) -> FittedPreprocessing:
    mean, std = -fit.offset / fit.gain, 1 / fit.gain
    return FittedPreprocessing(
        image=image.name,
        mean=[round(float(value), 3) + 0 for value in mean],
        std=[float(f"{value:.5g}") for value in std],
        preset=find_preset((mean, std)),
        bgr=fit.layout_change.swapped,
        layout=fit.layout_change.layout,
        resize=resize,
        is_rough=is_rough,
    )


def _name_normalisation(mean: Array, std: Array, are_codes: bool) -> str:
    if preset := find_preset((mean, std)):
        return f"That is {preset_text(preset)}."
    for mistake in (MISSING_DIVISION, DIVIDED_TWICE):
        if preset := find_preset((mean, std), mistake):
            return f"That is {preset}, but {mistake.text}."
    shifted = [(preset, bits) for bits in range(-8, 16) if (preset := find_preset((mean, std * 2.0**bits)))]
    if shifted and are_codes:
        return f"As codes, that is {', or '.join(preset_text(*option) for option in shifted)}."
    if shifted:
        preset, bits = min(shifted, key=lambda option: abs(option[1]))
        return f"That is {preset} times {2.0**bits:g}, as if read with a radix that is off by {abs(bits)}."
    return "That is none of the usual normalisations."


def _join_distinct(values: Array) -> str:
    texts = [f"{value + 0:.4g}" for value in values]
    return texts[0] if len(set(texts)) == 1 else ", ".join(texts)


def _list_pictures(image: Path, values: Array) -> Iterator[Array]:
    """Yield `values` as channels x height x width: if flat, in every likely shape, nearest the image's first."""
    if (picture := picture_in(values)) is not None:
        yield picture
        return
    values = values.squeeze()
    if values.ndim == 2:
        yield values[np.newaxis]
    if values.ndim != 1:
        return
    own_height, own_width = load_pixels(image, InputSpec("input", None, (3, None, None))).shape[:2]
    shapes = [
        (channels, height, values.size // channels // height)
        for channels in (3, 1)
        for height in range(8, math.isqrt(values.size * 4) + 1)
        if values.size % (channels * height) == 0
    ]
    likely = [shape for shape in shapes if 1 / _MOST_ELONGATED < shape[1] / shape[2] < _MOST_ELONGATED]
    likely += [shape for shape in shapes if shape[1:] == (own_height, own_width) and shape not in likely]
    for shape in sorted(likely, key=lambda s: (-s[0], abs(math.log(s[1] * own_width / (s[2] * own_height))))):
        yield values.reshape(shape)
        if shape[0] > 1:  # a file with no shape may be in either order, and neither is a mistake
            yield values.reshape(*shape[1:], shape[0]).transpose(2, 0, 1)


def _blur(picture: Array) -> Array:
    channels, height, width = picture.shape
    tall, wide = max(1, height // _BLURRED_SIDE), max(1, width // _BLURRED_SIDE)
    whole = picture[:, : height // tall * tall, : width // wide * wide]
    blocks = whole.reshape(channels, height // tall, tall, width // wide, wide)
    return blocks.mean(axis=(2, 4), dtype=np.float64)
