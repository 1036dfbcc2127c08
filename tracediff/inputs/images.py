"""Turn an image into a model's input."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tracediff.errors import TracediffError, WarningRecord
from tracediff.graph.model import InputSpec
from tracediff.support.arrays import Array

Channels = tuple[float, ...]

# Mean and standard deviation in pixel units, 0-255.
PRESETS: dict[str, tuple[Channels, Channels]] = {
    "imagenet": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "tensorflow": ((127.5,), (127.5,)),
    "kneron": ((128.0,), (256.0,)),
    "yolo": ((0.0,), (255.0,)),
    "raw": ((0.0,), (1.0,)),
}
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}

_RESIZE = re.compile(r"(stretch|crop|letterbox)?[:, ]*(?:([1-9]\d*)(?:[x, ]+([1-9]\d*))?)?")
_LETTERBOX_GREY = 114


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """input = (pixel - mean) / std, in pixel units (0-255) and in the model's channel order.

    Give a `preset`, or `mean` with `std` (divides) or `scale` (multiplies).
    `resize` is "stretch", "crop" or "letterbox", a size "HxW", or both, as in "crop:224x224".
    """

    preset: str | None = None
    mean: Channels | None = None
    std: Channels | None = None
    scale: Channels | None = None
    bgr: bool = False
    resize: str = "stretch"

    def __post_init__(self) -> None:
        for name in ("mean", "std", "scale"):
            object.__setattr__(self, name, _as_channels(name, getattr(self, name)))
        if self.preset is not None and self.preset.lower() not in PRESETS:
            raise TracediffError(f"Unknown preprocessing {self.preset!r}. Choose from {', '.join(PRESETS)}.")
        if (self.std and self.scale) or (self.preset and (self.mean or self.std or self.scale)):
            raise TracediffError(
                "Found more than one normalisation. Give --preprocess, or --mean with either --std or --scale."
            )
        if 0 in (self.std or self.scale or ()):
            raise TracediffError(f"--std and --scale cannot hold 0; found {self.std or self.scale}.")
        if not _RESIZE.fullmatch(self.resize.lower()):
            raise TracediffError(
                f"Cannot read --resize {self.resize!r}. Give stretch, crop or letterbox, a size such as "
                "480x640 (height first), or both, as in crop:224x224."
            )


def _as_channels(name: str, given: Any) -> Channels | None:
    """Take one number, or any sequence or array of them."""
    try:
        return None if given is None else tuple(np.asarray(given, float).ravel().tolist())
    except (TypeError, ValueError) as error:
        raise TracediffError(
            f"{name} takes one number, or one for each channel, but found {given!r}."
        ) from error


def normalisation(preprocessing: Preprocessing) -> tuple[Channels, Channels] | None:
    """The mean and the divisor, or None if the user gave neither."""
    if preprocessing.preset:
        return PRESETS[preprocessing.preset.lower()]
    if not (preprocessing.mean or preprocessing.std or preprocessing.scale):
        return None
    std = preprocessing.std or tuple(1 / factor for factor in preprocessing.scale or (1.0,))
    return tuple(preprocessing.mean or (0.0,)), tuple(std)


def unit_warnings(preprocessing: Preprocessing) -> list[WarningRecord]:
    """Statistics in 0-1 units are the commonest preprocessing mistake, and both sides would share it."""
    mean, std = preprocessing.mean, preprocessing.std
    if not ((mean and 0 < max(mean) <= 1 and not preprocessing.scale) or (std and max(std) < 1)):
        return []
    given = {"--mean": mean, "--std": std}
    fixed = [
        f"{flag} {','.join(f'{value * 255 if max(values) <= 1 else value:g}' for value in values)}"
        for flag, values in given.items()
        if values
    ]
    message = f"--mean and --std look like 0-1 units, but they apply to 0-255 pixels. Try {' '.join(fixed)}."
    return [WarningRecord("preprocessing-units", message)]


def image_channel_axis(shape: tuple[int | None, ...] | None) -> int | None:
    """Where an image-shaped input keeps its colours, counted from the end: -3 (NCHW) or -1 (NHWC)."""
    if shape is None or len(shape) not in (3, 4):
        return None
    return next((axis for count in (3, 1) for axis in (-3, -1) if shape[axis] == count), None)


def load_pixels(path: Path, spec: InputSpec, resize: str = "stretch") -> Array:
    """The picture at the input's size, as height x width x channels in RGB, 0-255."""
    from PIL import Image, ImageOps

    axis = image_channel_axis(spec.shape)
    if spec.shape is None or axis is None:
        raise TracediffError(
            f"{path} is an image, but the input {spec} has no axis of 1 or 3 colours. Give a .npy file instead."
        )
    try:
        with Image.open(path) as file:
            if file.mode.startswith(("I", "F")):
                raise ValueError(f"it has more than 8 bits a channel (mode {file.mode})")
            image = ImageOps.exif_transpose(file).convert("RGB" if spec.shape[axis] == 3 else "L")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise TracediffError(
            f"Cannot read the image {path}: {error}. Give an 8-bit image or a .npy."
        ) from error
    mode, given_height, given_width = _RESIZE.findall(resize.lower())[0]
    height, width = spec.shape[-2:] if axis == -3 else spec.shape[-3:-1]
    size = (
        int(given_width or given_height or width or image.width),
        int(given_height or height or image.height),
    )
    bilinear = Image.Resampling.BILINEAR
    if mode == "crop":
        image = ImageOps.fit(image, size, bilinear)
    elif mode == "letterbox":
        image = ImageOps.pad(image, size, bilinear, color=(_LETTERBOX_GREY,) * len(image.getbands()))
    return np.atleast_3d(np.asarray(image.resize(size, bilinear)))


def load_image(path: Path, spec: InputSpec, preprocessing: Preprocessing) -> Array:
    pixels = load_pixels(path, spec, preprocessing.resize)
    takes_bytes = spec.dtype == np.uint8
    statistics = normalisation(preprocessing) or (PRESETS["raw"] if takes_bytes else None)
    if statistics is None:
        raise TracediffError(
            f"{path} is an image, and its normalisation is never guessed. Give --preprocess "
            f"({', '.join(PRESETS)}), or --mean with --std or --scale in pixel units, 0-255."
        )
    if any(len(values) not in (1, pixels.shape[-1]) for values in statistics):
        raise TracediffError(
            f"The input {spec} has {pixels.shape[-1]} channels, but the mean and std are {statistics}. "
            "Give one value, or one for each channel."
        )
    mean, std = (np.array(values, np.float32) for values in statistics)
    values = ((pixels[..., ::-1] if preprocessing.bgr else pixels) - mean) / std
    if spec.dtype is not None and spec.dtype.kind in "iu" and (values != values.astype(spec.dtype)).any():
        raise TracediffError(
            f"The input {spec} takes integers, but normalised pixels are not. The model probably "
            "normalises by itself: use --preprocess raw, or --candidate-preprocess raw."
        )
    return np.ascontiguousarray(
        values.transpose(2, 0, 1) if image_channel_axis(spec.shape) == -3 else values, spec.dtype
    )


def picture_in(values: Array) -> Array | None:
    """The first picture of an image-shaped tensor, channels first."""
    axis = image_channel_axis(values.shape)
    if axis is None or not values.size:
        return None
    return np.moveaxis(values.reshape(-1, *values.shape[-3:])[0], axis, 0)
