"""Small PNG pictures of a layer's error, and of outputs that are like images."""

import base64
import colorsys
import io
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from tracediff.base.arrays import Array, Shape, Tensors, is_numeric, shape_text
from tracediff.base.errors import pluralize
from tracediff.base.layout import without_ones
from tracediff.base.masks import find_new_non_finite, find_signal, find_still_masked
from tracediff.data.inputs.images import picture_in
from tracediff.diagnosis.result import Boxes, LayerSnapshot
from tracediff.judging.detections import Detections, find_unmatched
from tracediff.report.plots import absolute_error, shrink_to_worst

_SIDE = 256  # pixels, at most
_LEAST_SIDE = 8
_MOST_OBLONG = 6  # a detector's list of boxes is far longer than it is wide
_BRIGHT_ERROR = 0.5  # of the values' typical size; a smaller error is not stretched to full brightness
_HEAT = ("#0b1026", "#fff6c8", "#c2531b")  # dark, bright and between; brightness needs no colour vision
# For the largest classes: Okabe and Ito's colours, which stay apart for every kind of colour vision.
_CLASS_COLOURS = (
    "#30343c",
    "#e69f00",
    "#56b4e9",
    "#009e73",
    "#f0e442",
    "#cc79a7",
    "#0072b2",
    "#d55e00",
    "#ffffff",
)
_KEYED_CLASSES = 20
_LABELLED_BOXES = 10
_OVERHANG = 1.5  # of the picture's size: a box may reach that far, if its object is cut off
_LEAST_BOX = 1 / 150  # of the frame; offsets from unknown anchors are all smaller


class Box(NamedTuple):
    """In percent of the picture."""

    x: float
    y: float
    width: float
    height: float
    label: str
    is_unmatched: bool


@dataclass(frozen=True)
class Picture:
    source: str  # a data: URL
    caption: str
    key: tuple[tuple[str, str], ...] = ()  # of a mask: each colour and its meaning
    boxes: tuple[Box, ...] = ()


def error_pictures(snapshot: LayerSnapshot, image: Shape | None, is_culprit: bool) -> list[Picture]:
    """Draw a layer's error beside the reference's magnitude. `image` is the input's height and width."""
    view = snapshot.values
    if len(without_ones(view.reference.shape)) < 2 or not view.reference.size:
        return []
    error = absolute_error(view.reference if view.replayed is None else view.replayed, view.unscaled)
    error[find_still_masked(view.reference, view.candidate)] = 0
    is_broken = find_new_non_finite(view.reference, view.candidate)
    error = is_broken.astype(float) if is_broken.any() else error
    signal = np.where(find_signal(view.reference), np.abs(view.reference.astype(np.float64)), 0)
    signal, axes = _to_matrices(signal, snapshot.channel_axis, image)
    error, _ = _to_matrices(error, snapshot.channel_axis, image)
    worst = int(error.sum(axis=(1, 2)).argmax())
    typical = 0.0 if is_culprit else signal[worst].mean()  # a culprit's error matters, however small
    drawn = _draw_error(error[worst], "Error" if view.replayed is None else "Own error", typical)
    return [
        Picture(_draw(signal[worst], 0, signal[worst].max()), f"Size of the reference's values, {axes}"),
        Picture(drawn.source, "Bright where the candidate is NaN or infinite") if is_broken.any() else drawn,
    ]


def _to_matrices(values: Array, channel_axis: int, image: Shape | None) -> tuple[Array, str]:
    """Reduce a tensor to a stack of matrices, and say in words what their axes are."""
    could_be_tokens = values.ndim == 3 and channel_axis == -1
    if could_be_tokens and image and (patches := _find_patch_layout(values.shape[1], image)):
        tokens = values.mean(-1)[:, -math.prod(patches) :]
        return tokens.reshape(-1, *patches), f"with axis 1 read as {shape_text(patches)} patches"
    if len(without_ones(values.shape)) > 2 or (values.ndim == 4 and channel_axis == 1):
        values, axes = values.mean(channel_axis), "mean over channels"
    else:
        values, axes = values.squeeze(), f"as a {shape_text(without_ones(values.shape))} matrix"
    return values.reshape(-1, *values.shape[-2:]), axes


def _find_patch_layout(tokens: int, image: Shape) -> Shape | None:
    """Find the rows and columns of patches that give a vision transformer this many tokens, or one fewer."""
    layouts = ((image[0] // side, image[1] // side) for side in (2, 4, 8, 14, 16, 32))
    return next((shape for shape in layouts if min(shape) > 3 and tokens - math.prod(shape) in (0, 1)), None)


def input_pictures(feed: Tensors) -> list[Picture]:
    """Draw the first input that is an image. Its normalisation is not known, so it is stretched to full contrast."""
    for values in filter(is_numeric, feed.values()):
        picture = picture_in(values)
        if picture is not None and len(picture) in (1, 3) and (real := picture[find_signal(picture)]).size:
            source = _draw(np.moveaxis(picture, 0, -1), float(real.min()), float(real.max()))
            return [Picture(source, "Input")]
    return []


def box_pictures(found: Boxes, image: Shape | None) -> list[Picture]:
    """Draw each side's boxes over the input."""
    every = np.vstack([side.boxes for side in found.sides])
    # The reference sets the frame, since the candidate's boxes may be anywhere.
    like = found.sides[0].boxes if len(found.sides[0].boxes) else every
    like, size = np.nan_to_num(like, posinf=0, neginf=0), np.array((image or (1, 1))[::-1] * 2)
    frame, doubt = np.ones(4) if like.max(initial=0) <= _OVERHANG else size, ""
    if (like > _OVERHANG * frame).any():
        frame = size * (like / size).max()
        doubt = " Their unit is not the input's pixel, so they are scaled to fit."
    if like.size and ((like[:, 2:] - like[:, :2]) / frame[:2]).max() < _LEAST_BOX:
        return []
    ground, drawn = (input_pictures(found.feed) or [Picture(_draw(np.zeros((1, 1)), 0, 1), "")])[0], []
    for name, (side, other) in {"Reference": found.sides, "Candidate": found.sides[::-1]}.items():
        boxes = _place_boxes(side.take(np.argsort(-side.best, stable=True)), other, frame)
        caption = f"{name}: {pluralize(len(boxes), 'detection')}."
        if unmatched := sum(box.is_unmatched for box in boxes):
            caption += f" Dashed: {unmatched} that the other side lacks."
        key = (
            f" The best have their class and score. Boxes are taken to give x first, then y.{doubt}"
            if boxes
            else ""
        )
        drawn.append(replace(ground, caption=caption + key, boxes=boxes))
    return drawn


def _place_boxes(side: Detections, other: Detections, frame: Array) -> tuple[Box, ...]:
    corners = np.nan_to_num(100 * side.boxes / frame).clip(0, 100).round(2).tolist()
    with np.errstate(all="ignore"):
        unmatched = find_unmatched(side, other).tolist()
    labels = [f"{label:.0f}: {score:.2f}" for label, score in zip(side.classes, side.best, strict=True)]
    return tuple(
        Box(x, y, max(0, right - x), max(0, low - y), labels[n] if n < _LABELLED_BOXES else "", unmatched[n])
        for n, (x, y, right, low) in enumerate(corners)
    )


def output_pictures(reference: Array, candidate: Array, channel_axis: int, is_mask: bool) -> list[Picture]:
    """Draw both sides and their difference, if the output is shaped like an image."""
    if not (is_numeric(reference) and reference.shape == candidate.shape and reference.size):
        return []
    axis = _find_image_channels(reference.shape, channel_axis)
    if axis is None:
        return []
    reference, candidate = _to_images(reference, axis), _to_images(candidate, axis)
    worst = int(absolute_error(reference, candidate).sum(axis=(1, 2, 3)).argmax())
    reference, candidate = reference[worst], candidate[worst]
    if is_mask and reference.shape[-1] > 1:
        return _draw_classes(reference.argmax(-1), candidate.argmax(-1))
    if is_mask and reference.dtype.kind != "f":
        return _draw_classes(reference[..., 0], candidate[..., 0])
    drawable = reference[find_signal(reference)].astype(np.float64)
    typical = np.abs(drawable).mean() if drawable.size else 0.0
    difference = _draw_error(absolute_error(reference, candidate).max(-1), "Difference", typical)
    if reference.shape[-1] not in (1, 3):
        return [difference]
    low, high = (drawable.min(), drawable.max()) if drawable.size else (0.0, 1.0)
    colours = ", channels as red, green and blue" if reference.shape[-1] == 3 else ""
    return [
        Picture(_draw(reference, low, high), f"Reference, {low:.3g} to {high:.3g}{colours}"),
        Picture(_draw(candidate, low, high), "Candidate, on the same scale"),
        difference,
    ]


def _to_images(values: Array, channel_axis: int) -> Array:
    """Arrange `values` as images x height x width x channels."""
    values = np.moveaxis(values[..., np.newaxis] if values.ndim < 4 else values, channel_axis, -1)
    return values.reshape(-1, *values.shape[-3:])


def _find_image_channels(shape: Shape, channel_axis: int) -> int | None:
    """Find the axis whose removal leaves an image; -1 also stands for an image that has no such axis."""
    planes: dict[int, Shape] = {-1: shape[-2:]} if len(shape) in (2, 3) else {}  # the likeliest first
    if len(shape) == 4:
        first, last = {1: shape[2:]}, {-1: shape[1:3]}
        planes = {**first, **last} if channel_axis == 1 or shape[1] < shape[3] else {**last, **first}
    fitting = (a for a, plane in planes.items() if min(plane) >= max(_LEAST_SIDE, max(plane) / _MOST_OBLONG))
    return next(fitting, None)


def _draw_classes(reference: Array, candidate: Array) -> list[Picture]:
    labels, counts = np.unique([reference, candidate], return_counts=True)
    order = np.argsort(-counts, stable=True)
    colours = np.array([_choose_colour(place) for place in np.argsort(order)], np.uint8)
    first, second = (
        _encode(_shrink(colours[np.searchsorted(labels, side)])) for side in (reference, candidate)
    )
    key = [
        (f"#{colours[n].tobytes().hex()}", f"class {int(labels[n])}") for n in sorted(order[:_KEYED_CLASSES])
    ]
    if others := len(order[_KEYED_CLASSES:]):
        key.append(("none", f"and {others} smaller"))
    differs = reference != candidate
    changed = f"Bright where the class differs: {differs.mean():.1%} of the pixels"
    return [
        Picture(first, "Reference", tuple(key)),
        Picture(second, "Candidate"),
        Picture(_draw(differs, 0, 1, is_heat=True), changed),
    ]


def _choose_colour(place: int) -> tuple[int, ...]:
    if place < len(_CLASS_COLOURS):
        return tuple(bytes.fromhex(_CLASS_COLOURS[place][1:]))
    # Steps of the golden ratio keep any run of hues far apart.
    shares = colorsys.hls_to_rgb(place * 0.618 % 1, (0.28, 0.8, 0.5)[place % 3], 0.9)
    return tuple(round(255 * share) for share in shares)


def _draw_error(error: Array, title: str, typical: float) -> Picture:
    """Draw an error as a heat map. Shrinking keeps the worst of each block, so one bad pixel stays visible."""
    is_finite = np.isfinite(error)
    peak = error[is_finite].max(initial=0)
    bright = max(peak, _BRIGHT_ERROR * typical)
    for axis, run in enumerate(_find_runs(error.shape)):
        error, _ = shrink_to_worst(error, axis, math.ceil(error.shape[axis] / run), np.maximum)
    scale = f"white is {bright:.3g}" + ("" if is_finite.all() else ", NaN or infinity")
    largest = f", and the largest is {peak:.3g}" if peak < bright else ""
    return Picture(_draw(error, 0, bright, is_heat=True), f"{title}: dark is 0, {scale}{largest}")


def _find_runs(shape: Shape) -> list[int]:
    """Find how many rows and columns make one pixel. An image keeps its shape; a long matrix is squeezed."""
    runs = [math.ceil(size / _SIDE) for size in shape[:2]]
    return [max(runs)] * 2 if max(shape[:2]) <= _MOST_OBLONG * min(shape[:2]) else runs


def _shrink(values: Array) -> Array:
    rows, columns = _find_runs(values.shape)
    return values[::rows, ::columns]


def _draw(values: Array, low: float, high: float, is_heat: bool = False) -> str:
    """Draw height x width (x channels) values, from dark at `low` to bright at `high`."""
    with np.errstate(all="ignore"):
        shares = np.nan_to_num((_shrink(values).astype(np.float64) - low) / (high - low))
    return _encode(np.rint(255 * shares.clip(0, 1)).astype(np.uint8), is_heat)


def _encode(pixels: Array, is_heat: bool = False) -> str:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    if is_heat:
        ramp = Image.fromarray(np.arange(256, dtype=np.uint8)[np.newaxis])
        image.putpalette(ImageOps.colorize(ramp, *_HEAT).tobytes())
    file = io.BytesIO()
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
