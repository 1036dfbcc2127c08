"""Read the DPU's positions from what Xilinx's Caffe quantizer writes."""

import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from tracediff.base.errors import TracediffError, first_few, pluralize, warn
from tracediff.diagnosis.checks.dpu_rules import VITIS, FixedLayer, check_layers, not_checked
from tracediff.diagnosis.checks.result import CheckResult, Finding

# The few fields of caffe.proto that matter here. The library passes over the others.
_SCHEMA = """
name: "caffe.proto"
message_type { name: "Net"
  field { name: "layer" number: 100 label: LABEL_REPEATED type_name: "Layer" } }
message_type { name: "Layer"
  field { name: "name" number: 1 type: TYPE_BYTES }
  field { name: "type" number: 2 type: TYPE_BYTES }
  field { name: "top" number: 4 label: LABEL_REPEATED type: TYPE_BYTES }
  field { name: "fixed_param" number: 1100 type_name: "Fixed" } }
message_type { name: "Fixed"
  field { name: "fix_info" number: 5 label: LABEL_REPEATED type: TYPE_INT32 } }
"""
_WEIGHTED = re.compile(r".*convolution.*|innerproduct|batchnorm|scale")
_KINDS = {"eltwise": "add", "concat": "aligned", "pooling": "aligned"}
_NAMED_AS_JOIN = re.compile(
    r"(?!.*(conv|fc|bn|norm|scale)).*(concat|eltwise|(?<![a-z])(add|sum|cat)(?![a-z]))"
)
_NO_TYPE = (
    "This finding is uncertain: the file has no layer types, and a Concat or Eltwise of three inputs looks "
    "the same. Put deploy.prototxt beside it, or check deploy.caffemodel."
)
_NO_BIAS = "This finding is uncertain: one of the layer's four positions is missing, taken to be the bias's."


@dataclass(frozen=True)
class CaffeLayer:
    name: str
    positions: tuple[int, ...]
    type: str | None = None
    top: str | None = None


def check_caffemodel(path: Path) -> CheckResult:
    try:
        layers = _list_layers(_make_net_class().FromString(path.read_bytes()))
    except DecodeError:
        layers = []
    if not layers:
        raise TracediffError(
            f"{path} is not a Caffe model, or is truncated: no layers were found in its "
            f"{path.stat().st_size:,} bytes. Copy the quantizer's deploy.caffemodel again."
        )
    return _check(path, layers)


def check_prototxt(path: Path) -> CheckResult:
    return _check(path, _read_prototxt(path))


def check_fix_info(path: Path) -> CheckResult:
    layers = _read_fix_info(path)
    if prototxt := next((p for p in path.parent.iterdir() if p.name.lower() == "deploy.prototxt"), None):
        typed = {layer.name: layer for layer in _read_prototxt(prototxt)}
        layers = [replace(typed.get(layer.name, layer), positions=layer.positions) for layer in layers]
    result = _check(path, layers)
    if not (untyped := sum(layer.type is None for layer in layers)):
        return result
    count = pluralize(untyped, "layer")
    problem = f"{prototxt.name} lacks {count}" if prototxt else "There is no deploy.prototxt"
    scope = (
        f"{result.scope} {problem} to give types, so lines with four positions were taken for layers with "
        "weights, and the rest were left out."
    )
    return replace(result, scope=scope)


def _check(path: Path, layers: list[CaffeLayer]) -> CheckResult:
    if not any(layer.positions for layer in layers):
        raise TracediffError(
            f"{path} has {pluralize(len(layers), 'layer')} but no fixed-point positions. Give the "
            "deploy.caffemodel or quantize_info.txt that the quantizer wrote."
        )
    return check_layers(list(map(_read_layer, layers)), [VITIS])


def _read_layer(layer: CaffeLayer) -> FixedLayer | Finding | None:
    kind, positions = (layer.type or "").lower(), layer.positions
    is_weighted = _WEIGHTED.fullmatch(kind) if kind else len(positions) == 4
    if is_weighted and len(positions) in (3, 4):
        data, output, *stored = positions
        caveat = _NO_TYPE if not kind else _NO_BIAS if len(stored) == 1 else ""
        looks_like_join = len(set(positions)) == 1 or bool(_NAMED_AS_JOIN.match(layer.name.lower()))
        fixed = FixedLayer(layer.name, layer.top, "weighted", (data, *stored), output)
        return replace(fixed, caveat=caveat, is_guess=looks_like_join and not kind)
    if is_weighted:
        reason = f"this {layer.type} has {pluralize(len(positions), 'position')} instead of 4"
        return not_checked(layer.name, layer.top, reason, "It may be meant to run on the CPU.")
    if kind in _KINDS and len(positions) >= (2 if kind == "pooling" else 3):
        return FixedLayer(layer.name, layer.top, _KINDS[kind], positions[:-1], positions[-1])
    return None


@cache
def _make_net_class() -> Any:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Net"))


def _list_layers(net: Any) -> list[CaffeLayer]:
    return [
        CaffeLayer(
            layer.name.decode(errors="replace"),
            tuple(layer.fixed_param.fix_info[1::2]),
            layer.type.decode(errors="replace") or None,
            layer.top[0].decode(errors="replace") if layer.top else None,
        )
        for layer in net.layer
    ]


def _read_prototxt(path: Path) -> list[CaffeLayer]:
    try:
        net = text_format.Merge(_read_utf8(path), _make_net_class()(), allow_unknown_field=True)
    except (text_format.ParseError, RecursionError) as error:
        raise TracediffError(f"{path} is not a whole Caffe prototxt: {error}. Copy it again.") from error
    return _list_layers(net)


def _read_utf8(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise TracediffError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error


def _read_fix_info(path: Path) -> list[CaffeLayer]:
    """Read the layers. Each line is an index, a name, then pairs of bits and position."""
    layers, passed_over = [], []
    for number, line in enumerate(_read_utf8(path).replace("\N{MINUS SIGN}", "-").split("\n"), start=1):
        words = [word.strip("\"'") for word in re.findall(r"[^\s,;|]+", line.partition(" #")[0])]
        words = list(filter(None, words))
        if not words or words[0].startswith("#"):
            continue
        numbers = [int(word) for word in words[2:] if re.fullmatch(r"[-+]?\d{1,4}", word)]
        is_whole = len(numbers) == len(words) - 2 and len(numbers) % 2 == 0
        if words[0].isdecimal() and is_whole and all(1 <= bits <= 32 for bits in numbers[::2]):
            layers.append(CaffeLayer(words[1], tuple(numbers[1::2])))
        elif words[0].isdecimal() or re.search(r"(\W+8\W+\d+){2}", line):
            raise TracediffError(
                f"Line {number} of {path} should be an index, a name, then pairs of bits and position, as in "
                f"'1 conv1 8 -1 8 3 8 13 8 5', but is {line[:100]!r}. Correct it, or copy the file again."
            )
        else:
            passed_over.append(number)
    if not layers:
        raise TracediffError(
            f"{path} has no line like '1 conv1 8 -1 8 3 8 13 8 5'. Give the quantizer's quantize_info.txt or "
            "fix_info.txt, deploy.caffemodel, or an ONNX model."
        )
    if passed_over:
        lines = first_few(passed_over)
        warn("skipped-lines", f"These lines of {path.name} describe no layer, and were passed over: {lines}.")
    return layers
