"""Fit the normalisation that turned an original picture into the input that a trace holds."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array
from tracediff.base.schema import pick_fields
from tracediff.data.inputs.images import Channels, load_pixels, picture_in
from tracediff.data.preprocessing.affine_fit import AS_IS, AffineFit, fit_affine, measure_distance
from tracediff.data.preprocessing.mistakes import DIVIDED_TWICE, MISSING_DIVISION, find_preset
from tracediff.data.preprocessing.value_range import preset_text
from tracediff.graph.model import InputSpec

_CLOSE_DB = 25.0
_RESIZES = ("stretch", "crop", "letterbox")
_BLURRED_SIDE = 24
_MOST_ELONGATED = 4.01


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
