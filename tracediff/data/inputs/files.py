"""Read samples from a file: arrays, an image, raw bytes, ONNX's test data, Polygraphy's JSON, or a list of paths."""

import base64
import csv
import io
import math
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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

LIST_SUFFIXES = {".txt", ".lst", ".list", ".csv", ".tsv"}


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


@dataclass(frozen=True)
class Column:
    """One of several files on a line."""

    number: int  # among those files, from 1
    title: str  # in the header, if there is one

    def names(self, name: str) -> bool:
        return self.title.casefold() == name.casefold()


# A line's files: under None if it has one, or else by the input's name or the column.
Entry = dict[str | Column | None, Path]

_NAMED = re.compile(r"(\S+):=(.*?)(?=\s+\S+:=|$)")  # Qualcomm's
_LONGEST_LINE = 100_000


def read_list(path: Path) -> list[Entry]:
    """Read each line's files, past labels, comments and empty lines. Warn of lines above that title no column."""
    entries, above = list[Entry](), list[str]()
    header = ""  # the last line above the paths, even if it is a comment, as numpy writes it
    text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    for number, line in enumerate((line.strip()[:_LONGEST_LINE] for line in text.split("\n")), 1):
        is_comment = line.startswith(("#", "%")) and not _locate(line, path)
        if not line.strip(',;"\t '):
            continue
        if is_comment:
            header = header if entries or above else line
        elif entry := _parse_line(line, path, header.lstrip("#% ")):
            entries.append(entry)
        elif entries or any(map(_has_sample_suffix, re.split(r"[\s,;\"']+", line))):
            raise TracediffError(
                f"Line {number} of {path} names no sample that exists: {line[:200]!r}. Give each file's path in "
                "full, or relative to the list's folder or the current one."
            )
        else:
            above.append(header := line)
    if not entries:
        state = f"it starts with {above[0][:60]!r}" if above else "it is empty"
        raise TracediffError(
            f"{path} lists no sample files: {state}. A list is UTF-8 text with a "
            "path on each line. For lines of text, add --tokenizer."
        )
    has_titles = any(isinstance(key, Column) and key.title for key in entries[0])
    if unread := [repr(line[:60]) for line in (above[:-1] if has_titles else above)]:
        warn("unread-lines", f"Not read in {path.name}, as they name no file: {first_few(unread, 3)}.")
    return entries


def _parse_line(line: str, source: Path, header: str) -> Entry | None:
    """Try each way to split the line, and take the first under which all its paths exist."""
    if named := _NAMED.findall(line):
        entry = {name: path for name, text in named if (path := _locate(text, source))}
        return entry if len(entry) == len(named) else None
    for cells, titles in zip(_split_every_way(line), _split_every_way(header), strict=True):
        places = [n for n, text in enumerate(cells) if _has_sample_suffix(text) or "test_data_set" in text]
        paths = [path for place in places if (path := _locate(cells[place], source))]
        if paths and len(paths) == len(places):
            if len(titles) >= len(cells):
                titles = [titles[place] for place in places]
            elif len(titles) != len(paths):  # or else only the labels or the rows' numbers lack a title
                titles = [""] * len(paths)
            columns = (Column(number, title.strip("\"' ")) for number, title in enumerate(titles, 1))
            return {None: paths[0]} if len(paths) == 1 else dict(zip(columns, paths, strict=True))
    return None


def _split_every_way(line: str) -> Iterator[list[str]]:
    yield [line]
    yield from (next(csv.reader([line], delimiter=mark, skipinitialspace=True)) for mark in ",;\t ")
    yield line.rsplit(maxsplit=1)


def _has_sample_suffix(text: str) -> bool:
    return text.strip("\"' ").lower().endswith(tuple(SAMPLE_SUFFIXES))


def _locate(text: str, source: Path) -> Path | None:
    """Find a listed file beside the list, or else in the current folder."""
    text = os.path.expanduser(text.strip("\"' "))  # noqa: PTH111 (never raises)
    places = [folder / name for folder in (source.parent, Path()) for name in (text, text.replace("\\", "/"))]
    existing = [place for place in places if os.path.exists(place)]  # noqa: PTH110 (never raises)
    samples = [place for place in existing if not place.is_dir() or is_test_data_set(place)]
    if samples and not samples[0].samefile(samples[-1]):
        warn(
            "ambiguous-paths",
            f"Paths in {source.name} exist both beside it and in the current folder. Those beside it were read.",
        )
    return samples[0] if samples else None
