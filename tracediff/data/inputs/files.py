"""Read samples from a file: arrays, an image, raw bytes, ONNX's test data or Polygraphy's JSON."""

import base64
import io
import math
import zipfile
import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from tracediff.base.arrays import (
    Array,
    Shape,
    Tensors,
    load_npy,
    load_npz,
    read_member,
    read_npy,
    read_npy_shape,
    read_npz_shapes,
)
from tracediff.base.errors import TracediffError, first_few, warn
from tracediff.base.resources import check_fits_memory
from tracediff.base.schema import load_json
from tracediff.base.wrong_files import refuse_archive, refuse_lfs_pointer, refuse_other_format
from tracediff.data.inputs.fit import check_shape, fits_input, is_stack
from tracediff.data.inputs.images import IMAGE_SUFFIXES, Preprocessing, image_channel_axis, load_image
from tracediff.data.inputs.sound import SOUND_SUFFIXES, Frame, read_sound
from tracediff.graph.model import InputSpec

ARRAY_SUFFIXES = {".npy", ".npz"}
SAMPLE_SUFFIXES = IMAGE_SUFFIXES | SOUND_SUFFIXES | ARRAY_SUFFIXES | {".bin", ".raw"}

_MOST_COLOURS = 4

_DAMAGE = (ValueError, KeyError, TypeError, IndexError, AttributeError, zipfile.BadZipFile, zlib.error)


def is_test_data_set(path: Path) -> bool:
    return path.is_dir() and (path.name.startswith("test_data_set") or (path / "input_0.pb").is_file())


def load_sample(path: Path, specs: Sequence[InputSpec], preprocessing: Preprocessing) -> Tensors:
    suffix = path.suffix.lower()
    if path.is_dir():
        return _load_test_data_set(path, specs)
    refuse_lfs_pointer(path)
    if suffix in ARRAY_SUFFIXES:
        for spec, shape in read_shapes(path, specs).items():
            check_shape(shape, spec, path.name)  # before anything is unpacked
        return load_arrays(path, specs)
    if suffix in SOUND_SUFFIXES:
        return Frame(path, partial(read_sound, rate=preprocessing.sample_rate)).load(specs)
    if suffix not in SAMPLE_SUFFIXES:
        if suffix != ".pb":  # which is more likely an ONNX tensor
            refuse_other_format(path, "As an input, give its arrays in a .npy or .npz file")
        refuse_archive(path)
        raise TracediffError(
            f"Expected a .npy, .npz, .bin, .raw, image or sound file, or a .txt list of them, but found {path}."
        )
    spec = _only_input(path, specs)
    return {
        spec.name: load_image(path, spec, preprocessing)
        if suffix in IMAGE_SUFFIXES
        else _load_raw(path, spec)
    }


def read_shapes(path: Path, specs: Sequence[InputSpec]) -> dict[InputSpec, Shape]:
    """The shape that a .npy or .npz file holds for each input, from its headers alone."""
    if path.suffix.lower() == ".npy":
        return {_only_input(path, specs): read_npy_shape(path)}
    shapes = read_npz_shapes(path)
    return {spec: shapes[key] for spec, key in _choose_keys(path, shapes, specs).items()}


def load_arrays(path: Path, specs: Sequence[InputSpec], mapped: bool = False) -> Tensors:
    """Load the arrays that a .npy or .npz file holds for these inputs, and no others."""
    if path.suffix.lower() == ".npy":
        return {_only_input(path, specs).name: load_npy(path, mapped)}
    shapes = read_npz_shapes(path)
    keys = _choose_keys(path, shapes, specs)
    if unread := [key for key in shapes if key not in keys.values()]:
        used = first_few(key if key == spec.name else f"{key} (as {spec.name})" for spec, key in keys.items())
        warn(
            "unread-arrays",
            f"Of the arrays in the .npz input, the model takes {used}, and not {first_few(unread)}.",
        )
    return {spec.name: load_npz(path, key)[key] for spec, key in keys.items()}


def _choose_keys(path: Path, shapes: dict[str, Shape], specs: Sequence[InputSpec]) -> dict[InputSpec, str]:
    """Choose for each input the array of its name; or else, for a sole input, the only array that fits it."""
    if all(spec.name in shapes for spec in specs):
        return {spec: spec.name for spec in specs}
    if len(specs) == 1:
        fitting = [
            key for key, shape in shapes.items() if fits_input(shape, specs[0]) or is_stack(shape, specs[0])
        ]
        if len(keys := fitting or list(shapes)) == 1:
            return {specs[0]: keys[0]}
    raise TracediffError(
        f"The model's inputs are {first_few(specs, 8)}, but sample {path.name} gives {first_few(shapes, 8)}. "
        "Key its arrays by input name, or use -i NAME=PATH for each input."
    )


def _only_input(path: Path, specs: Sequence[InputSpec]) -> InputSpec:
    if len(specs) != 1:
        raise TracediffError(
            f"{path} holds one tensor, but the inputs to feed are {first_few(specs, 8)}. "
            "Use a .npz keyed by input name, or -i NAME=PATH for each input."
        )
    return specs[0]


def _load_test_data_set(folder: Path, specs: Sequence[InputSpec]) -> Tensors:
    """Load each file for the input that it names, or else for the one at its index."""
    by_name = {spec.name: spec for spec in specs}
    values: dict[str, Any] = {}
    for index, spec in enumerate(specs):
        path = folder / f"input_{index}.pb"
        if not path.is_file():
            continue
        try:
            if spec.dtype is None:
                values[spec.name] = numpy_helper.to_list(onnx.SequenceProto.FromString(path.read_bytes()))
                continue
            tensor = onnx.TensorProto.FromString(path.read_bytes())
            if tensor.data_location == tensor.EXTERNAL:
                raise ValueError("its data is in another file")
            values[by_name.get(tensor.name, spec).name] = numpy_helper.to_array(tensor)
        except (DecodeError, ValueError, TypeError, KeyError) as error:
            raise TracediffError(f"{path} is not a whole ONNX tensor ({error}). Save it again.") from error
    return values


def _load_raw(path: Path, spec: InputSpec) -> Array:
    """Read a headerless file, which states neither its shape nor its layout."""
    if spec.shape is None or spec.dtype is None or spec.dtype.kind == "O" or spec.shape[1:].count(None) > 1:
        raise TracediffError(f"{path} has no header, and the shape of {spec} is open. Give a .npy file.")
    shape = [size or -1 for size in spec.shape]
    if shape.count(-1) > 1:
        shape[0] = 1
    needed, held = abs(math.prod(shape)) * spec.dtype.itemsize, path.stat().st_size
    if held % needed or not held or (held != needed and -1 not in shape):
        raise TracediffError(
            f"The input {spec} takes {'a multiple of ' if -1 in shape else ''}{needed:,} bytes, but {path} has "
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
            f"{', as for Qualcomm' if is_qualcomm_like else ''}, transpose it and save it as .npy.",
        )
    return values


def _measure_roughness(values: Array, channel_axis: int) -> float:
    """The mean step between neighbouring pixels, down or across, whichever is larger."""
    with np.errstate(all="ignore"):
        planes = np.nan_to_num(np.moveaxis(values, channel_axis, -3).astype(np.float32), posinf=0, neginf=0)
        return max(float(np.abs(np.diff(planes, axis=axis)).sum()) for axis in (-2, -1)) / planes.size


def load_iterations(path: Path, runner: str | None = None) -> list[Tensors]:
    """Load the tensors of each iteration in Polygraphy's JSON of inputs or outputs, which holds encoded .npy files."""
    try:
        document = load_json(path)
        if isinstance(document, dict) and "lst" in document:
            document = [iteration["outputs"] for iteration in _choose_runner(path, document["lst"], runner)]
        return [
            {name: _decode_array(value, f"{name} in {path}") for name, value in iteration.items()}
            for iteration in (document if isinstance(document, list) else [document])
        ]
    except _DAMAGE as error:
        raise TracediffError(
            f"{path} is not a whole file of Polygraphy's --save-outputs or --save-inputs ({error!r:.100}). "
            "Save or copy it again."
        ) from error


def _choose_runner(path: Path, runs: list[tuple[str, list[Any]]], runner: str | None) -> list[Any]:
    chosen = [iterations for name, iterations in runs if name.startswith(runner or "")]
    if len(chosen) != 1:
        raise TracediffError(
            f"{path} holds the runners {first_few(name for name, _ in runs)}. Choose one by the start of its name, "
            f"as in '{path}#{runs[-1][0].partition('-runner')[0]}'."
        )
    return chosen[0]


def _decode_array(value: dict[str, Any], label: str) -> Array:
    value = value.get("values", value)
    if "tensor" in value:
        raise TracediffError(
            f"{label} was saved by torch.save, a pickle, which tracediff never loads. Save NumPy arrays instead."
        )
    text = value["array"]
    data = text.encode("latin-1") if text.startswith(("\x93NUMPY", "PK\x03")) else base64.b64decode(text)
    if data.startswith(b"PK"):  # older releases wrap the array in an .npz
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return read_member(archive, archive.infolist()[0], label)
    return read_npy(io.BytesIO(data), len(data), label)
