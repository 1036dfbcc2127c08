"""Read one sample's file, and check it against the model's input."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from tracediff.errors import TracediffError, first_few
from tracediff.graph.model import InputSpec
from tracediff.inputs.images import IMAGE_SUFFIXES, Preprocessing, load_image
from tracediff.support.arrays import Array, Tensors, load_npy, load_npz, shape_text

SAMPLE_SUFFIXES = IMAGE_SUFFIXES | {".npy", ".npz", ".bin", ".raw"}


def is_test_data_set(path: Path) -> bool:
    return path.is_dir() and (path.name.startswith("test_data_set") or (path / "input_0.pb").is_file())


def load_sample(path: Path, specs: Sequence[InputSpec], preprocessing: Preprocessing) -> Tensors:
    suffix = path.suffix.lower()
    if path.is_dir():
        return _load_test_data_set(path, specs)
    if suffix == ".npz":
        arrays = load_npz(path)
        is_unnamed = list(arrays) == ["arr_0"] and len(specs) == 1
        return {specs[0].name: arrays["arr_0"]} if is_unnamed else arrays
    if suffix not in SAMPLE_SUFFIXES:
        raise TracediffError(f"Expected a .npy, .npz, .bin, .raw or image file as input, but found {path}.")
    if len(specs) != 1:
        raise TracediffError(
            f"{path} holds one tensor, but the inputs to feed are {first_few(specs, 8)}. "
            "Use a .npz keyed by input name, or -i NAME=PATH for each input."
        )
    (spec,) = specs
    if suffix in IMAGE_SUFFIXES:
        return {spec.name: load_image(path, spec, preprocessing)}
    return {spec.name: load_npy(path) if suffix == ".npy" else _load_raw(path, spec)}


def fit_to_input(value: Any, spec: InputSpec, label: str) -> Any:
    """`value` as the input takes it. Only a batch axis is added, and a type changes only within its kind."""
    if spec.dtype is None:
        return value
    array = np.asarray(value)
    found = f"sample {label} is {array.dtype}, {shape_text(array.shape)}"
    if spec.shape is not None:
        if array.ndim == len(spec.shape) - 1 and spec.shape[0] in (1, None):
            array = array[np.newaxis]
        if not _fits(array.shape, spec.shape):
            raise TracediffError(
                f"Wrong shape: the model's input is {spec}, but {found}. {_hint(array, spec)}"
            )
    if not _converts(array, spec.dtype):
        raise TracediffError(
            f"Wrong dtype: the model's input is {spec}, but {found}. Save it as {spec.dtype}, "
            "preprocessed as the model expects."
        )
    return array.astype(spec.dtype, order="C", copy=False)


def _fits(shape: tuple[int, ...], wanted: tuple[int | None, ...]) -> bool:
    return len(shape) == len(wanted) and all(b in (a, None) for a, b in zip(shape, wanted, strict=True))


def _hint(array: Array, spec: InputSpec) -> str:
    wanted = spec.shape or ()
    if array.ndim == 4 and _fits(array.transpose(0, 3, 1, 2).shape, wanted):
        return "It looks like NHWC: transpose it to NCHW."
    if _fits(array.shape[1:], wanted) or (wanted and _fits(array.shape[1:], wanted[1:])):
        return "If it is a stack of samples, save one file for each."
    return "Save it in the model's shape."


def _converts(array: Array, dtype: np.dtype) -> bool:
    if array.dtype == dtype:
        return True
    if dtype.kind == "O":
        return array.dtype.kind in "US"
    if array.dtype.kind in "iub":
        is_integer = dtype.kind in "iub" or "int" in dtype.name
        return is_integer and np.array_equal(array.astype(dtype).astype(array.dtype), array)
    return "float" in array.dtype.name and "float" in dtype.name


def _load_raw(path: Path, spec: InputSpec) -> Array:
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
    return np.fromfile(path, spec.dtype).reshape(shape)


def _load_test_data_set(folder: Path, specs: Sequence[InputSpec]) -> Tensors:
    """Each file goes to the input that it names, or else to the one at its index."""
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
