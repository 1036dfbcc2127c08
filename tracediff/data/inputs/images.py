"""Turn an image into a model's input, resized as Pillow, OpenCV, torchvision or Ultralytics does."""

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFile, ImageOps

from tracediff.base.arrays import Array, shape_text
from tracediff.base.errors import (
    TracediffError,
    WarningRecord,
    check_type,
    make_argument_error,
    to_list,
    warn,
)
from tracediff.base.paths import PathLike, to_path
from tracediff.base.resources import MOST_PIXELS
from tracediff.base.schema import pick_fields
from tracediff.graph.model import InputSpec

Channels = tuple[float, ...]

# Mean and standard deviation in pixel units, 0-255.
PRESETS: dict[str, tuple[Channels, Channels]] = {
    "imagenet": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "tensorflow": ((127.5,), (127.5,)),
    "kneron": ((128.0,), (256.0,)),
    "yolo": ((0.0,), (255.0,)),
    "raw": ((0.0,), (1.0,)),
    "caffe": ((103.939, 116.779, 123.68), (1.0,)),
}
_BGR_PRESETS = ("caffe",)
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}
_TOP_OF_14_BITS = 64  # in the highest 8 of 16

Size = tuple[int, int]

_BILINEAR = Image.Resampling.BILINEAR
_LETTERBOX_GREY = 114
_CROP_SHARE = 0.875  # 224 of 256
_ONE = 2048  # in OpenCV's fixed-point weights


@dataclass(frozen=True)
class Preprocessing:
    """How images, text and sound become a model's input.

    For images, input = (pixel - mean) / std, in pixel units (0-255) and in the model's channel order. Give a
    `preset`, or `mean` with `std` (divides) or `scale` (multiplies). `resize` is a method such as "crop" or
    "opencv", a size as "HxW" or (height, width), or both, as in "crop:224x224".

    For lines of text, `tokenizer` is a tokenizer.json or its folder.

    Sound is resampled to `sample_rate`, and cut by `frame`: a length, or (length, hop).
    """

    preset: str | None = None
    _: KW_ONLY
    mean: Channels | None = None
    std: Channels | None = None
    scale: Channels | None = None
    bgr: bool = False
    resize: str = "stretch"
    tokenizer: PathLike | None = None
    sample_rate: int | None = None
    frame: Any = None  # once checked, a tuple or None

    def __post_init__(self) -> None:
        check_type("preset", self.preset, str | None, "a name such as 'imagenet'")
        check_type("bgr", self.bgr, int | np.bool_ | None, "True or False")
        plain = {name: _to_channels(name, getattr(self, name)) for name in ("mean", "std", "scale")} | {
            "bgr": bool(self.bgr) or (self.preset or "").lower() in _BGR_PRESETS,
            "resize": _to_resize_text(self.resize),
            "tokenizer": None if self.tokenizer is None else to_path("tokenizer", self.tokenizer),
            "frame": _to_frame(self.frame),
        }
        check_type("sample_rate", self.sample_rate, int | np.integer | None, "hertz, such as 16000")
        if self.sample_rate is not None and not 100 <= self.sample_rate <= 1_000_000:
            raise make_argument_error("--sample-rate", "hertz, such as 16000", self.sample_rate)
        for name, value in plain.items():
            object.__setattr__(self, name, value)
        if self.preset is not None and self.preset.lower() not in PRESETS:
            raise TracediffError(f"Unknown preprocessing {self.preset!r}. Choose from {', '.join(PRESETS)}.")
        if (self.std and self.scale) or (self.preset and (self.mean or self.std or self.scale)):
            raise TracediffError(
                "Found more than one normalisation. Give --preprocess, or --mean with either --std or --scale."
            )
        if 0 in (self.std or self.scale or ()):
            raise TracediffError(f"--std and --scale cannot hold 0; found {self.std or self.scale}.")
        parse_resize(self.resize)


def _to_channels(name: str, given: Any) -> Channels | None:
    """Take one number, or any sequence or array of them."""
    if given is None:
        return None
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if np.isfinite(values := np.asarray(given, float)).all():
            return tuple(values.ravel().tolist())
    raise make_argument_error(name, "one finite number, or one for each channel", given)


def _to_frame(given: Any) -> tuple[int, ...] | None:
    wanted = "a length, or a length and a hop that is no longer, as in 512:128"
    is_text = isinstance(given, str) and re.fullmatch(r"[0-9]{1,8}(:[0-9]{1,8})?", given)
    sizes = to_list("--frame", map(int, given.split(":")) if is_text else given, int | np.integer, wanted)
    if given is not None and not (len(sizes) in (1, 2) and 0 < sizes[-1] <= sizes[0]):
        raise make_argument_error("--frame", wanted, given)
    return tuple(sizes) or None


def _to_resize_text(given: Any) -> str:
    if given is None or isinstance(given, str):
        return "stretch" if given is None else given
    wanted = "text such as 'crop:224x224', or (height, width)"
    return "x".join(map(str, to_list("resize", given, int | np.integer, wanted)))


def normalisation(preprocessing: Preprocessing) -> tuple[Channels, Channels] | None:
    """The mean and the divisor, or None if the user gave neither."""
    if preprocessing.preset:
        return PRESETS[preprocessing.preset.lower()]
    if not (preprocessing.mean or preprocessing.std or preprocessing.scale):
        return None
    std = preprocessing.std or tuple(1 / factor for factor in preprocessing.scale or (1.0,))
    return tuple(preprocessing.mean or (0.0,)), tuple(std)


def record_preprocessing(preprocessing: Preprocessing) -> dict[str, Any] | None:
    """What a manifest and a report say about the preprocessing of images."""
    if not (statistics := normalisation(preprocessing)):
        return None
    mean, std = map(list, statistics)
    geometry = pick_fields(preprocessing, "bgr", "resize")
    return {"preset": preprocessing.preset, "mean": mean, "std": std, **geometry}


def unit_warnings(preprocessing: Preprocessing) -> list[WarningRecord]:
    """Warn of a mean and std in 0-1 units: the commonest mistake, and one that both sides would share."""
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
    """Load an image at the input's size, as height x width x channels in RGB, 0-255."""
    axis = image_channel_axis(spec.shape)
    if spec.shape is None or axis is None:
        raise TracediffError(
            f"{path} is an image, but the input {spec} has no axis of 1 or 3 colours. Give a .npy file instead."
        )
    method, wanted = parse_resize(resize), spec.shape[-2:] if axis == -3 else spec.shape[-3:-1]
    if method.size and any(
        side not in (asked, None) for asked, side in zip(method.size, wanted, strict=True)
    ):
        raise TracediffError(
            f"Wrong shape: the model's input is {spec}, but --resize asks for {shape_text(method.size)}. "
            "Leave the size out."
        )
    image = _open_image(path, "RGB" if spec.shape[axis] == 3 else "L")
    return method.apply(image, method.choose_size(wanted, (image.height, image.width)))


def _open_image(path: Path, mode: str) -> Image.Image:
    try:
        with warnings.catch_warnings():
            # It warns of a large image, odd metadata or a transparent palette. A huge image it refuses unread.
            warnings.filterwarnings("ignore", module="PIL")
            with Image.open(path) as file:
                if file.mode.startswith(("I", "F")):
                    raise ValueError(f"it has more than 8 bits a channel (mode {file.mode})")
                # A phone's JPEG holds a preview.
                if file.format != "MPO" and getattr(file, "n_frames", 1) > 1:
                    warn("unread-frames", f"Only the first frame of {path.name} was read.")
                is_deep = _has_deep_colour(file)  # which loading forgets
                image = _remove_alpha(ImageOps.exif_transpose(file)).convert(mode)
                if is_deep and np.asarray(image).max() < _TOP_OF_14_BITS:
                    raise ValueError(
                        "it has 16 bits a channel, and leaves the highest unused, as a 12-bit camera does"
                    )
                return image
    except Image.DecompressionBombError as error:
        raise TracediffError(f"The image {path} is too large: {error} Scale it down.") from error
    except (OSError, ValueError, SyntaxError, TypeError) as error:
        raise TracediffError(
            f"Cannot read the image {path}: {error}. Give an 8-bit image or a .npy."
        ) from error


def _has_deep_colour(file: ImageFile.ImageFile) -> bool:
    """Whether the file has 16 bits a channel, of which Pillow keeps the highest 8."""
    return any(re.search(r";16[BLN]|, 65535\)", str(tile[3])) for tile in file.tile)


def _remove_alpha(image: Image.Image) -> Image.Image:
    """Drop transparency, as Pillow and OpenCV do. A drawing that lies in it alone is put on a ground."""
    if not image.has_transparency_data:
        return image
    pixels = np.asarray(image := image.convert("RGBA"))
    colours, alpha = pixels[..., :3], pixels[..., 3]
    if alpha.min() == 255:
        return image
    if (colours != colours[0, 0]).any():
        warn(
            "transparent-image",
            "Transparency was dropped, as in Pillow and OpenCV, so colours that it hid were fed. "
            "If your pipeline puts pictures on a ground, save them that way.",
        )
        return image
    ground = "white" if colours[0, 0].mean() < 128 else "black"
    warn("transparent-image", f"Drawings in one colour on a transparent ground were put on {ground}.")
    return Image.alpha_composite(Image.new("RGBA", image.size, ground), image)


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
