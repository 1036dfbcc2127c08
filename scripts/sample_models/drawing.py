"""Pictures of coloured shapes on textured backgrounds, with their labels."""

import numpy as np
from PIL import Image, ImageDraw

SIZE = 64
MEAN = np.array([123.675, 116.28, 103.53], np.float32)
STD = np.array([58.395, 57.12, 57.375], np.float32)

# Swapping red and blue changes every colour here but green, so a BGR mix-up changes the answer.
COLOURS = {"red": (205, 55, 50), "green": (55, 180, 70), "blue": (50, 75, 210), "yellow": (220, 200, 55)}
SHAPES = ("disc", "triangle", "cross")

CLASSIFIER_CLASSES = len(COLOURS) * len(SHAPES)
SEGMENTER_CLASSES = 1 + len(COLOURS)


def classifier_picture(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """One shape. Its class is colour * len(SHAPES) + shape."""
    pixels = _background(rng)
    colour, shape = rng.integers(len(COLOURS)), rng.integers(len(SHAPES))
    mask = _shape_mask(rng, SHAPES[shape], radius=rng.uniform(14, 24))
    _paint(rng, pixels, mask, colour)
    return _add_grain(rng, pixels), np.array(colour * len(SHAPES) + shape, np.int64)


def segmenter_picture(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Several overlapping shapes. A pixel's class is 0 for background, else 1 + colour."""
    pixels = _background(rng)
    labels = np.zeros((SIZE, SIZE), np.int64)
    for _ in range(rng.integers(3, 6)):
        colour, shape = rng.integers(len(COLOURS)), rng.integers(len(SHAPES))
        mask = _shape_mask(rng, SHAPES[shape], radius=rng.uniform(11, 21))
        _paint(rng, pixels, mask, colour)
        labels[mask] = 1 + colour
    return _add_grain(rng, pixels), labels


def ramp() -> np.ndarray:
    """256x256 RGB: red is x, green is y, and blue is their mean, so each covers 0-255."""
    y, x = np.mgrid[:256, :256]
    return np.stack([x, y, (x + y) // 2], axis=-1).astype(np.uint8)


def normalise(pictures: np.ndarray) -> np.ndarray:
    """NHWC uint8 pictures as NCHW float32, with ImageNet normalisation."""
    return np.ascontiguousarray(((pictures.astype(np.float32) - MEAN) / STD).transpose(0, 3, 1, 2))


def _background(rng: np.random.Generator) -> np.ndarray:
    blotches = rng.normal(rng.uniform(70, 180), 18, (5, 5, 1)) + rng.normal(0, 14, (5, 5, 3))
    smooth = Image.fromarray(blotches.clip(0, 255).astype(np.uint8)).resize((SIZE, SIZE), Image.BICUBIC)
    y, x = np.mgrid[:SIZE, :SIZE]
    stripes = rng.uniform(4, 16) * np.sin(x * rng.uniform(-0.9, 0.9) + y * rng.uniform(-0.9, 0.9))
    return np.asarray(smooth, np.float64) + stripes[..., None]


def _shape_mask(rng: np.random.Generator, shape: str, radius: float) -> np.ndarray:
    centre = complex(*rng.uniform(0.8 * radius, SIZE - 0.8 * radius, 2))
    corners = centre + radius * np.exp(2j * np.pi * rng.random()) * _outline(shape)
    mask = Image.new("1", (SIZE, SIZE))
    ImageDraw.Draw(mask).polygon([(corner.real, corner.imag) for corner in corners], fill=1)
    return np.asarray(mask)


def _outline(shape: str) -> np.ndarray:
    """The corners of a shape of radius about 1, as complex numbers."""
    if shape == "cross":
        arm = np.array([1 - 0.3j, 1 + 0.3j, 0.3 + 0.3j])
        return np.concatenate([arm * 1j**turn for turn in range(4)])
    corners, radius = (3, 1.0) if shape == "triangle" else (32, 0.8)
    return radius * np.exp(2j * np.pi * np.arange(corners) / corners)


def _paint(rng: np.random.Generator, pixels: np.ndarray, mask: np.ndarray, colour: int) -> None:
    tint = np.array(list(COLOURS.values())[colour]) * rng.uniform(0.75, 1.1) + rng.normal(0, 12, 3)
    pixels[mask] = 0.8 * tint + 0.2 * pixels[mask]


def _add_grain(rng: np.random.Generator, pixels: np.ndarray) -> np.ndarray:
    return (pixels + rng.normal(0, 3, (SIZE, SIZE, 1))).clip(0, 255).astype(np.uint8)
