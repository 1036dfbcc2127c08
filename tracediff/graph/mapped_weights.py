"""Leave a model's weights in its file, so that each session maps them instead of receiving a copy."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import onnx
from google.protobuf.message import DecodeError, Message

from tracediff.base.errors import TracediffError
from tracediff.base.wrong_files import refuse_unless_onnx_like
from tracediff.graph.model import Model, external_tensors, file_sha256, load_model, make_model

_SMALLEST_MAPPED = 1 << 16  # bytes; shape inference has to read the small ones
# In protobuf's encoding: the kinds of field, and the sizes of those that are fixed.
_VARINT, _BYTES, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}


class _Field(NamedTuple):
    number: int
    start: int  # of its tag
    content: int
    end: int


def load_mapped(path: Path) -> Model:
    """Load a model for running only: its large weights are marked as external data, held in its own file."""
    refuse_unless_onnx_like(path)
    # `load_model` says what is wrong.
    with suppress(OSError, ValueError, DecodeError), path.open("rb") as file:
        proto, places = _read_without_weights(file, path.stat().st_size)
        is_plain = path.resolve().name.isascii() and not any(external_tensors(proto.graph))
        if places and is_plain and proto.graph.output and proto.opset_import:
            for tensor, held in places:
                _point_at(tensor, path.name, held.content, held.end)
            return make_model(proto, path)
    return load_model(path)


def list_weight_files(path: Path) -> list[Path]:
    """List the other files that hold a model's weights. A file that is no sound ONNX model has none."""
    with suppress(TracediffError):
        return [file for file in load_mapped(path).weight_files if file != path.resolve()]
    return []


def hash_weights(path: Path) -> str | None:
    """Hash a model's external weights, if it has any. The files' names do not count, as they may be links."""
    digests = sorted(map(file_sha256, list_weight_files(path)))
    return hashlib.sha256("".join(digests).encode()).hexdigest() if digests else None


def _point_at(tensor: onnx.TensorProto, location: str, start: int, end: int) -> None:
    tensor.data_location = tensor.EXTERNAL
    for key, value in (("location", location), ("offset", start), ("length", end - start)):
        tensor.external_data.add(key=key, value=str(value))


def _read_without_weights(
    file: BinaryIO, size: int
) -> tuple[onnx.ModelProto, list[tuple[onnx.TensorProto, _Field]]]:
    """Parse all but the large weights, which protobuf's own parser would copy, and give their places in the file."""
    proto, places = onnx.ModelProto(), []
    for graph in _parse_but(file, 0, size, proto, onnx.ModelProto.GRAPH_FIELD_NUMBER):
        for weight in _parse_but(
            file, graph.content, graph.end, proto.graph, onnx.GraphProto.INITIALIZER_FIELD_NUMBER
        ):
            tensor = proto.graph.initializer.add()
            raw = _parse_but(file, weight.content, weight.end, tensor, onnx.TensorProto.RAW_DATA_FIELD_NUMBER)
            places += [(tensor, held) for held in raw]
    return proto, places


def _parse_but(file: BinaryIO, start: int, end: int, message: Message, number: int) -> Iterator[_Field]:
    """Parse a part of the file into `message`, except for the large fields with this `number`."""
    parsed = start
    for field in list(_list_fields(file, start, end)):
        if field.number == number and field.end - field.content >= _SMALLEST_MAPPED:
            file.seek(parsed)
            message.MergeFromString(file.read(field.start - parsed))
            parsed = field.end
            yield field
    file.seek(parsed)
    message.MergeFromString(file.read(end - parsed))


def _list_fields(file: BinaryIO, position: int, end: int) -> Iterator[_Field]:
    while (start := file.seek(position)) < end:
        number, kind = divmod(_read_varint(file), 8)
        length = _read_varint(file) if kind in (_VARINT, _BYTES) else _FIXED_SIZES.get(kind, end)
        position = file.tell() + (0 if kind == _VARINT else length)
        if position > end or not number:
            raise DecodeError
        yield _Field(number, start, file.tell(), position)


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)
        value |= (byte & 127) << shift
        if byte < 128:
            return value
    raise DecodeError
