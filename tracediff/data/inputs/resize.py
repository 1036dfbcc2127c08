"""Resize an image as Pillow, OpenCV, torchvision or Ultralytics does. Sizes are (height, width)."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

from tracediff.base.arrays import Array
from tracediff.base.errors import TracediffError
from tracediff.base.resources import MOST_PIXELS

Size = tuple[int, int]

_BILINEAR = Image.Resampling.BILINEAR
_LETTERBOX_GREY = 114
_CROP_SHARE = 0.875  # 224 of 256
_ONE = 2048  # in OpenCV's fixed-point weights


@dataclass(frozen=True)
class Resize:
    method: str
    size: Size | None = None  # where the model's is open
    shorter_side: int | None = None  # before torchvision's crop

    def choose_size(self, wanted: tuple[int | None, ...], own: Size) -> Size:
        """Take the size that was asked for, or else the model's, or else the image's `own`."""
        if self.shorter_side:
            own = (round(self.shorter_side * _CROP_SHARE),) * 2
        return self.size or (wanted[0] or own[0], wanted[1] or own[1])

    def apply(self, image: Image.Image, size: Size) -> Array:
        """Resize to height x width x channels."""
        _check_size(*size)
        return np.atleast_3d(np.asarray(METHODS[self.method](image, size, self)))


def parse_resize(text: str) -> Resize:
    number = "([1-9][0-9]*)"
    match = re.fullmatch(
        rf"(?:(torchvision)[:, ]*{number}(?=:|$)|({'|'.join(METHODS)}))?[:, ]*(?:{number}(?:[x, ]+{number})?)?",
        text.lower(),
    )
    if not match:
        raise TracediffError(
            f"Cannot read --resize {text!r}. Give one of {', '.join(METHODS)}; a size such as 480x640 "
            "(height first); or both, as in crop:224x224."
        )
    cropping, shorter, method, height, width = match.groups()
    for sides in filter(all, [(shorter, shorter), (height, width or height)]):
        _check_size(*map(float, sides))
    size = (int(height), int(width or height)) if height else None
    return Resize(cropping or method or "stretch", size, int(shorter) if shorter else None)


def list_resizes(text: str) -> list[str]:
    """List the usual ways to reach the size in `text`, each as --resize takes it."""
    size = parse_resize(text).size
    methods = [*METHODS, "torchvision:232"]  # as for its newer weights
    return [f"{method}:{size[0]}x{size[1]}" if size else method for method in methods]


def _check_size(height: float, width: float) -> None:
    if height * width > MOST_PIXELS:
        raise TracediffError(
            f"An image of {height:.12g}x{width:.12g} is over the limit of {MOST_PIXELS:,} pixels. "
            "Give a smaller size with --resize."
        )


def _stretch(image: Image.Image, size: Size, _: Resize) -> Image.Image:
    return image.resize(size[::-1], _BILINEAR)


def _crop(image: Image.Image, size: Size, _: Resize) -> Image.Image:
    return ImageOps.fit(image, size[::-1], _BILINEAR)


def _letterbox(image: Image.Image, size: Size, _: Resize) -> Image.Image:
    return ImageOps.pad(image, size[::-1], _BILINEAR, color=(_LETTERBOX_GREY,) * len(image.getbands()))


def _resize_and_crop(image: Image.Image, size: Size, resize: Resize) -> Image.Image:
    """torchvision's Resize(shorter_side), then CenterCrop(size), which pads a smaller image with black."""
    shorter = resize.shorter_side or round(max(size) / _CROP_SHARE)
    height, width = (int(shorter * side / min(image.size)) for side in (image.height, image.width))
    _check_size(height, width)
    spare = (height - size[0], width - size[1])
    top, left = (round(pixels / 2) if pixels >= 0 else -(-pixels // 2) for pixels in spare)
    return image.resize((width, height), _BILINEAR).crop((left, top, left + size[1], top + size[0]))


def _resize_as_opencv(image: Image.Image, size: Size, _: Resize) -> Array:
    """cv2.resize with INTER_LINEAR: two taps an axis, whatever the ratio, in its integer arithmetic."""
    pixels = np.atleast_3d(np.asarray(image))
    columns, column_weights = _find_taps(image.width, size[1], merges_edges=True)
    rows, row_weights = _find_taps(image.height, size[0], merges_edges=False)
    total = np.full((*size, pixels.shape[2]), 2, np.int32)
    for row, row_weight in zip(rows, row_weights, strict=True):
        taps = zip(columns, column_weights, strict=True)
        line = sum(pixels[row[:, None], column] * weight[:, None] for column, weight in taps)
        total += (line >> 4) * row_weight[:, None, None] >> 16
    return (total >> 2).astype(np.uint8)


def _find_taps(length: int, new_length: int, merges_edges: bool) -> tuple[Array, Array]:
    """For each new pixel, its two neighbours' indices and their weights."""
    places = ((np.arange(new_length) + 0.5) * (1 / (new_length / length)) - 0.5).astype(np.float32)
    if merges_edges:
        places = places.clip(0, length - 1)
    first = np.floor(places)
    weights = np.rint(np.stack([1 - (places - first), places - first]) * _ONE)
    return np.stack([first, first + 1]).clip(0, length - 1).astype(int), weights.astype(np.int32)


def _letterbox_as_ultralytics(image: Image.Image, size: Size, resize: Resize) -> Array:
    ratio = min(size[0] / image.height, size[1] / image.width)
    inner = (max(round(image.height * ratio), 1), max(round(image.width * ratio), 1))
    spare = (size[0] - inner[0], size[1] - inner[1], 0)
    margins = [(pixels // 2, pixels - pixels // 2) for pixels in spare]
    return np.pad(_resize_as_opencv(image, inner, resize), margins, constant_values=_LETTERBOX_GREY)


METHODS: dict[str, Callable[[Image.Image, Size, Resize], Image.Image | Array]] = {
    "stretch": _stretch,
    "crop": _crop,
    "letterbox": _letterbox,
    "opencv": _resize_as_opencv,
    "torchvision": _resize_and_crop,
    "ultralytics": _letterbox_as_ultralytics,
}
