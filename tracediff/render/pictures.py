"""Tensors as small PNG pictures. Every colour scale rises in brightness, so none needs colour vision."""

import base64
import io
import math
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

from tracediff.diff.result import LayerSnapshot
from tracediff.numerics.layout import without_ones
from tracediff.numerics.masks import find_signal
from tracediff.render.plot_data import absolute_error, shrink_to_worst
from tracediff.support.arrays import Array, Shape, is_numeric, shape_text

_SIDE = 192  # pixels, at most
_LEAST_SIDE = 8
_MOST_OBLONG = 6  # a detector's list of boxes is far longer than it is wide
_HEAT = {"black": "#0b1026", "mid": "#c2531b", "white": "#fff6c8"}
_LABELS = {"black": "#10204b", "mid": "#3f9a8c", "white": "#fdf0a0"}


@dataclass(frozen=True)
class Picture:
    source: str  # a data: URL
    caption: str


def error_pictures(snapshot: LayerSnapshot, image: Shape | None) -> list[Picture]:
    """Where a layer's error lies, beside where its signal does. `image` is the input's height and width."""
    view = snapshot.values
    if len(without_ones(view.reference.shape)) < 2 or not view.reference.size:
        return []
    error = absolute_error(view.reference if view.replayed is None else view.replayed, view.unscaled)
    signal = np.where(find_signal(view.reference), np.abs(view.reference.astype(np.float64)), 0)
    (signal, axes), (error, _) = (_planes(values, snapshot.channel_axis, image) for values in (signal, error))
    worst = int(error.sum(axis=(1, 2)).argmax())
    return [
        Picture(
            _png(_scaled(_thinned(signal[worst]), 0, signal[worst].max())), f"Reference magnitude, {axes}"
        ),
        _heat(error[worst], "Error" if view.replayed is None else "Own error"),
    ]


def _planes(values: Array, channel_axis: int, image: Shape | None) -> tuple[Array, str]:
    """A stack of matrices, and in words what their axes are."""
    if values.ndim == 3 and channel_axis == -1 and image and (grid := _patches(values.shape[1], image)):
        tokens = values.mean(-1)[:, -math.prod(grid) :]
        return tokens.reshape(-1, *grid), f"with axis 1 read as {shape_text(grid)} patches"
    if len(without_ones(values.shape)) > 2 or (values.ndim == 4 and channel_axis == 1):
        values, axes = values.mean(channel_axis), "mean over channels"
    else:
        values, axes = values.squeeze(), f"as a {shape_text(without_ones(values.shape))} matrix"
    return values.reshape(-1, *values.shape[-2:]), axes


def _patches(tokens: int, image: Shape) -> Shape | None:
    """The grid of a vision transformer that has this many tokens, perhaps after a class token."""
    grids = ((image[0] // side, image[1] // side) for side in (2, 4, 8, 14, 16, 32))
    return next((grid for grid in grids if min(grid) > 3 and tokens - math.prod(grid) in (0, 1)), None)


def output_pictures(reference: Array, candidate: Array, channel_axis: int) -> list[Picture]:
    """Both sides and their difference, if the output is shaped like an image."""
    if not (is_numeric(reference) and reference.shape == candidate.shape and reference.size):
        return []
    axis = _image_channels(reference.shape, channel_axis)
    if axis is None:
        return []
    ours, theirs = (
        np.moveaxis(side.reshape((*side.shape, 1) if side.ndim < 4 else side.shape), axis, -1)
        for side in (reference, candidate)
    )
    ours, theirs = (side.reshape(-1, *side.shape[-3:]) for side in (ours, theirs))
    worst = int(absolute_error(ours, theirs).sum(axis=(1, 2, 3)).argmax())
    ours, theirs = ours[worst], theirs[worst]
    difference = _heat(absolute_error(ours, theirs).max(-1), "Difference in value")
    if ours.shape[-1] not in (1, 3):
        return [*_masks(ours.argmax(-1), theirs.argmax(-1)), difference]
    if ours.shape[-1] == 1 and ours.dtype.kind != "f" and len(np.unique(ours)) <= 32:
        return _masks(ours[..., 0], theirs[..., 0])
    drawable = ours[find_signal(ours)].astype(np.float64)
    low, high = (drawable.min(), drawable.max()) if drawable.size else (0.0, 1.0)
    scale = f"{low:.3g} to {high:.3g}" + (", channels as red, green and blue" if ours.shape[-1] == 3 else "")
    return [
        Picture(_png(_scaled(_thinned(ours), low, high).squeeze()), f"Reference, {scale}"),
        Picture(_png(_scaled(_thinned(theirs), low, high).squeeze()), "Candidate, on the same scale"),
        difference,
    ]


def _image_channels(shape: Shape, channel_axis: int) -> int | None:
    """The axis whose removal leaves an image; -1 also stands for an image that has no such axis."""
    planes: dict[int, Shape]
    if len(shape) == 4:
        planes = {1: shape[2:], -1: shape[1:3]}
        axes = [1, -1] if channel_axis == 1 or shape[1] < shape[3] else [-1, 1]
    elif len(shape) in (2, 3):
        planes, axes = {-1: shape[-2:]}, [-1]
    else:
        return None
    return next((a for a in axes if max(_LEAST_SIDE, max(planes[a]) / _MOST_OBLONG) <= min(planes[a])), None)


def _masks(ours: Array, theirs: Array) -> list[Picture]:
    labels, differs = np.union1d(ours, theirs), ours != theirs
    first, second = (
        _png(_scaled(np.searchsorted(labels, _thinned(side)), 0, len(labels) - 1), _LABELS)
        for side in (ours, theirs)
    )
    return [
        Picture(first, "Reference, a shade for each class (argmax)"),
        Picture(second, "Candidate"),
        Picture(
            _png(_scaled(_thinned(differs), 0, 1), _HEAT),
            f"Bright where the class differs: {differs.mean():.1%} of the pixels",
        ),
    ]


def _heat(error: Array, title: str) -> Picture:
    """Shrinking keeps the worst of each block, so that a single bad pixel stays visible."""
    is_finite = np.isfinite(error)
    peak = error[is_finite].max(initial=0)
    for axis in (0, 1):
        error, _ = shrink_to_worst(error, axis, _SIDE, np.maximum)
    brightest = f"{peak:.3g}" + ("" if is_finite.all() else ", NaN or infinity")
    return Picture(_png(_scaled(error, 0, peak), _HEAT), f"{title}: dark is 0, brightest is {brightest}")


def _thinned(image: Array) -> Array:
    return image[:: -(-image.shape[0] // _SIDE), :: -(-image.shape[1] // _SIDE)]


def _scaled(values: Array, low: float, high: float) -> Array:
    with np.errstate(all="ignore"):
        shares = np.nan_to_num((values.astype(np.float64) - low) / (high - low))
    return np.rint(255 * shares.clip(0, 1)).astype(np.uint8)


def _png(pixels: Array, colours: dict[str, str] | None = None) -> str:
    image = Image.fromarray(pixels)
    if colours:
        ramp = Image.fromarray(np.arange(256, dtype=np.uint8)[np.newaxis])
        image.putpalette(
            ImageOps.colorize(ramp, colours["black"], colours["white"], colours["mid"]).tobytes()
        )
    file = io.BytesIO()
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
