"""Read a sample from a headerless file, which states neither its shape nor its layout."""

import math
from pathlib import Path

import numpy as np

from tracediff.base.arrays import Array
from tracediff.base.errors import TracediffError, warn
from tracediff.base.memory import check_fits_memory
from tracediff.data.inputs.images import image_channel_axis
from tracediff.graph.model import InputSpec

_MOST_COLOURS = 4


def load_raw(path: Path, spec: InputSpec) -> Array:
    if spec.shape is None or spec.dtype is None or spec.dtype.kind == "O" or spec.shape[1:].count(None) > 1:
        raise TracediffError(f"{path} has no header, and the shape of {spec} is open. Give a .npy file.")
    shape = [size or -1 for size in spec.shape]
    if shape.count(-1) > 1:
        shape[0] = 1
    needed, held = abs(math.prod(shape)) * spec.dtype.itemsize, path.stat().st_size
    if held % needed or not held or (held != needed and -1 not in shape):
        raise TracediffError(
            f"The input {spec} takes {'a multiple of ' * (-1 in shape)}{needed:,} bytes, but {path} has "
            f"{held:,}. Write it as headerless little-endian {spec.dtype}."
        )
    check_fits_memory(held, path)
    return _correct_layout(np.fromfile(path, spec.dtype).reshape(shape), path, spec)


def _correct_layout(values: Array, path: Path, spec: InputSpec) -> Array:
    """Transpose a picture that is clearly in the other layout. It is smooth only when it is read rightly."""
    if values.ndim != 4 and not (values.ndim == 3 and image_channel_axis(values.shape)):
        return values
    axis = image_channel_axis(values.shape) or (-3 if values.shape[-3] <= values.shape[-1] else -1)
    if values.shape[axis] in (1, math.prod(values.shape[-3:])):  # both layouts are the same
        return values
    other_axis, (own, other) = (-1, ("NCHW", "NHWC")) if axis == -3 else (-3, ("NHWC", "NCHW"))
    transposed = np.moveaxis(values.reshape(np.moveaxis(values, axis, other_axis).shape), other_axis, axis)
    as_stored, as_transposed = (_measure_roughness(picture, axis) for picture in (values, transposed))
    margin = 1.1 + 8 / math.sqrt(values.size)  # noise differs by chance, the more so if it is small
    subject = f"raw {path.suffix} data for {spec}"
    if as_stored > margin * as_transposed and values.shape[axis] <= _MOST_COLOURS:
        warn("raw-layout", f"The {subject} shows a picture only as {other}, so it was transposed to {own}.")
        return np.ascontiguousarray(transposed)
    is_qualcomm_like = path.suffix.lower() == ".raw" and own == "NCHW"
    if as_stored > margin * as_transposed or (is_qualcomm_like and as_stored * margin > as_transposed):
        warn(
            "raw-layout",
            f"The {subject} was read as {own}, but its values do not bear that out. If it is {other}"
            f"{', as for Qualcomm' * is_qualcomm_like}, transpose it and save it as .npy.",
        )
    return values


def _measure_roughness(values: Array, channel_axis: int) -> float:
    """The mean step between neighbouring pixels, down or across, whichever is larger."""
    with np.errstate(all="ignore"):
        planes = np.nan_to_num(np.moveaxis(values, channel_axis, -3).astype(np.float32), posinf=0, neginf=0)
        return max(float(np.abs(np.diff(planes, axis=axis)).sum()) for axis in (-2, -1)) / planes.size
