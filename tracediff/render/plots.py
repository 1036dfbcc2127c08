"""What is plotted of a tensor: histograms, a scatter, the worst elements, and small PNG pictures."""

import base64
import io
import math
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

from tracediff.diff.result import LayerSnapshot
from tracediff.numerics.layout import without_ones
from tracediff.numerics.levels import Levels
from tracediff.numerics.masks import find_signal
from tracediff.support.arrays import Array, Shape, is_numeric, shape_text

_SIDE = 192  # pixels, at most
_LEAST_SIDE = 8
_MOST_OBLONG = 6  # a detector's list of boxes is far longer than it is wide
# Every colour scale rises in brightness, so none needs colour vision.
_HEAT = {"black": "#0b1026", "mid": "#c2531b", "white": "#fff6c8"}
_LABELS = {"black": "#10204b", "mid": "#3f9a8c", "white": "#fdf0a0"}


@dataclass(frozen=True)
class Histograms:
    edges: Array
    reference: Array  # counts
    candidate: Array
    undrawn: str  # a sentence on the values that were left out, if any were


def absolute_error(reference: Array, candidate: Array) -> Array:
    """The error of each element: 0 where both sides hold the same NaN or infinity, infinite where one does."""
    reference, candidate = reference.astype(np.float64), candidate.astype(np.float64)
    with np.errstate(all="ignore"):
        error = np.abs(candidate - reference)
    agree = (reference == candidate) | (np.isnan(reference) & np.isnan(candidate))
    return np.where(agree, 0.0, np.where(np.isnan(error), np.inf, error))


def histograms(snapshot: LayerSnapshot, bins: int) -> Histograms:
    """Count both sides' values in the same bins."""
    view = snapshot.values
    sides = [side[find_signal(side)].astype(np.float64) for side in (view.reference, view.candidate)]
    ends = [end for side in sides if side.size for end in (side.min(), side.max())] or [0.0]
    low, high = min(ends), max(ends)
    edges = np.linspace(low, high if high > low else low + max(1.0, abs(low)), bins + 1)
    reference, candidate = (np.histogram(side, edges)[0] for side in sides)
    left_out = (view.reference.size - sides[0].size, view.candidate.size - sides[1].size)
    undrawn = "Not drawn: NaN, infinite or mask values, {:,} in the reference and {:,} in the candidate."
    return Histograms(edges, reference, candidate, undrawn.format(*left_out) if any(left_out) else "")


def worst_elements(snapshot: LayerSnapshot, count: int) -> Array:
    """Flat indices of the largest errors, the worst first."""
    error = absolute_error(snapshot.values.reference, snapshot.values.candidate).ravel()
    largest = np.argpartition(error, -count)[-count:] if error.size > count else np.arange(error.size)
    largest = largest[error[largest] > 0]
    return largest[np.lexsort((largest, -error[largest]))]


def scatter(snapshot: LayerSnapshot, count: int) -> tuple[Array, Array]:
    """Choose points to plot: a random sample, and the extremes and worst elements, which it would miss."""
    reference, candidate = snapshot.values.reference.ravel(), snapshot.values.candidate.ravel()
    drawn = np.random.default_rng(0).choice(reference.size, min(count, reference.size), replace=False)
    extremes = [*worst_elements(snapshot, count // 30), reference.argmin(), reference.argmax()]
    chosen = np.unique([*drawn, *extremes])
    chosen = chosen[(find_signal(reference) & find_signal(candidate))[chosen]]
    return reference[chosen], candidate[chosen]


def shrink_to_worst(values: Array, axis: int, most: int, worst: np.ufunc) -> tuple[Array, int]:
    """Shrink `axis` to at most `most` entries, each the worst of a run. Also return the length of a run."""
    run = max(1, math.ceil(values.shape[axis] / most))
    return worst.reduceat(values, np.arange(0, values.shape[axis], run), axis), run


def describe_levels(levels: Levels) -> str:
    span = f"{levels.low:.4g} to {levels.high:.4g}"
    if levels.step is None:
        return f"The candidate's values run from {span}, with no single step."
    if levels.is_declared:
        return f"The candidate is quantized with step {levels.step:.4g} and range {span} ({levels.levels} levels)."
    return f"The candidate's values have step {levels.step:.4g} and cover the range {span}; both are read from them."


@dataclass(frozen=True)
class Picture:
    source: str  # a data: URL
    caption: str


def error_pictures(snapshot: LayerSnapshot, image: Shape | None) -> list[Picture]:
    """Draw a layer's error beside the reference's magnitude. `image` is the input's height and width."""
    view = snapshot.values
    if len(without_ones(view.reference.shape)) < 2 or not view.reference.size:
        return []
    error = absolute_error(view.reference if view.replayed is None else view.replayed, view.unscaled)
    signal = np.where(find_signal(view.reference), np.abs(view.reference.astype(np.float64)), 0)
    signal, axes = _to_matrices(signal, snapshot.channel_axis, image)
    error, _ = _to_matrices(error, snapshot.channel_axis, image)
    worst = int(error.sum(axis=(1, 2)).argmax())
    return [
        Picture(_draw(signal[worst], 0, signal[worst].max()), f"Reference magnitude, {axes}"),
        _draw_error(error[worst], "Error" if view.replayed is None else "Own error"),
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
    difference = _draw_error(absolute_error(reference, candidate).max(-1), "Difference in value")
    if is_mask and reference.shape[-1] > 1:
        return [*_draw_classes(reference.argmax(-1), candidate.argmax(-1)), difference]
    if reference.shape[-1] not in (1, 3):
        return [difference]
    if is_mask and reference.dtype.kind != "f":
        return _draw_classes(reference[..., 0], candidate[..., 0])
    drawable = reference[find_signal(reference)].astype(np.float64)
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
    labels, differs = np.union1d(reference, candidate), reference != candidate
    shades = (np.searchsorted(labels, side) for side in (reference, candidate))
    first, second = (_draw(side, 0, len(labels) - 1, _LABELS) for side in shades)
    share = f"{differs.mean():.1%} of the pixels"
    return [
        Picture(first, "Reference, a shade for each class (argmax)"),
        Picture(second, "Candidate"),
        Picture(_draw(differs, 0, 1, _HEAT), f"Bright where the class differs: {share}"),
    ]


def _draw_error(error: Array, title: str) -> Picture:
    """Draw an error as a heat map. Shrinking keeps the worst of each block, so one bad pixel stays visible."""
    is_finite = np.isfinite(error)
    peak = error[is_finite].max(initial=0)
    for axis in (0, 1):
        error, _ = shrink_to_worst(error, axis, _SIDE, np.maximum)
    brightest = f"{peak:.3g}" + ("" if is_finite.all() else ", NaN or infinity")
    return Picture(_draw(error, 0, peak, _HEAT), f"{title}: dark is 0, brightest is {brightest}")


def _draw(values: Array, low: float, high: float, colours: dict[str, str] | None = None) -> str:
    """Draw height x width (x channels) values as a data: URL, from dark at `low` to bright at `high`."""
    values = values[:: math.ceil(values.shape[0] / _SIDE), :: math.ceil(values.shape[1] / _SIDE)]
    with np.errstate(all="ignore"):
        shares = np.nan_to_num((values.astype(np.float64) - low) / (high - low))
    pixels = np.rint(255 * shares.clip(0, 1)).astype(np.uint8)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    if colours:
        ramp = Image.fromarray(np.arange(256, dtype=np.uint8)[np.newaxis])
        palette = ImageOps.colorize(ramp, colours["black"], colours["white"], colours["mid"])
        image.putpalette(palette.tobytes())
    file = io.BytesIO()
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
