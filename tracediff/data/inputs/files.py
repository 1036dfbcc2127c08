"""Read one sample's file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from tracediff.base.arrays import Shape, Tensors, load_npy, load_npz, read_npy_shape, read_npz_shapes
from tracediff.base.errors import TracediffError, first_few, warn
from tracediff.base.wrong_files import refuse_archive, refuse_lfs_pointer, refuse_other_format
from tracediff.data.inputs.fit import check_shape, fits_input, is_stack
from tracediff.data.inputs.images import IMAGE_SUFFIXES, Preprocessing, load_image
from tracediff.data.inputs.raw import load_raw
from tracediff.graph.model import InputSpec

ARRAY_SUFFIXES = {".npy", ".npz"}
SAMPLE_SUFFIXES = IMAGE_SUFFIXES | ARRAY_SUFFIXES | {".bin", ".raw"}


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
    if suffix not in SAMPLE_SUFFIXES:
        if suffix != ".pb":  # which is more likely an ONNX tensor
            refuse_other_format(path, "As an input, give its arrays in a .npy or .npz file")
        refuse_archive(path)
        raise TracediffError(
            f"Expected a .npy, .npz, .bin, .raw or image file, or a .txt list of them, as input, but found {path}."
        )
    spec = _only_input(path, specs)
    return {
        spec.name: load_image(path, spec, preprocessing) if suffix in IMAGE_SUFFIXES else load_raw(path, spec)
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
    """Each input takes the array of its name. A sole input otherwise takes the only array that fits it."""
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
