"""Read AIMET's `.encodings` files, from 0.4.0 to 2.1.0, and make the QDQ model that one describes."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from tracediff.base.arrays import Array, Shape, shape_text
from tracediff.base.errors import TracediffError, first_few, pluralize, warn
from tracediff.base.levels import QuantParams, code_range
from tracediff.base.schema import load_json
from tracediff.graph.builder import GraphBuilder
from tracediff.graph.mapped_weights import load_mapped
from tracediff.graph.model import Model, load_model
from tracediff.graph.ops import ACTIVATIONS, DEQUANTIZE, FULL_OPSET, KEEPS_ENCODING, LINEAR_OPS, QUANTIZE
from tracediff.graph.quantized import QuantizedGraph
from tracediff.graph.rewrite import convert_opset, rename_tensors
from tracediff.graph.shapes import find_element_types

_SECTIONS = ("activation_encodings", "param_encodings", "encodings")
_TYPE = re.compile(r"u?int([2-9]|1[0-6]|32)|b?float16|float32|float8e(4m3fn|4m3fnuz|5m2|5m2fnuz)")


@dataclass(frozen=True)
class Encoding:
    """real = (code - zero_point) * scale. Before version 2 there is no `axis`, and the numbers lack their shape."""

    dtype: str  # as "uint8", "int6" or "float16"
    scale: Array = field(default_factory=lambda: np.ones(()))
    zero_point: Array = field(default_factory=lambda: np.zeros(()))
    axis: int | None = None
    block_size: int = 0


def read_encodings(path: Path) -> dict[str, Encoding]:
    """Read each tensor's encoding. An entry's fields tell its version, since the oldest files state none."""
    if not path.is_file():
        state = "is a folder" if path.is_dir() else "does not exist"
        raise TracediffError(f"--encodings {path} {state}. Give the .encodings file that AIMET exported.")
    try:
        document = load_json(path)
    except ValueError as error:
        raise TracediffError(
            f"{path} is not whole JSON ({error}). Give the .encodings file that AIMET exported, not its YAML copy."
        ) from error
    if not isinstance(document, dict) or document.keys().isdisjoint(_SECTIONS):
        raise TracediffError(
            f"{path} holds none of {first_few(_SECTIONS)}. Give the .encodings file that AIMET exported."
        )
    if not str(version := document.get("version", "0.4.0")).startswith(("0.", "1.", "2.")):
        raise TracediffError(
            f"{path} has version {version}, and this tracediff reads up to 2.1.0. Export that."
        )
    encodings, name = {}, ""
    try:
        for section in _SECTIONS:
            name, entries = section, document.get(section) or {}
            named = entries.items() if isinstance(entries, dict) else [(e["name"], e) for e in entries]
            for name, entry in named:
                encodings[str(name)] = _check(_read_entry(entry, is_weight=section == "param_encodings"))
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise TracediffError(
            f"Cannot read {name!r} in {path}: {problem}. Export the encodings again."
        ) from error
    return encodings


def _read_entry(entry: Any, is_weight: bool) -> Encoding:
    if "output_dtype" in entry:
        return _read_version_2(entry)
    if "bw" in entry:
        return _read_version_1(entry, is_weight)
    if "input" in entry or "output" in entry:
        raise ValueError("it describes a PyTorch module, as in NAME_torch.encodings; use NAME.encodings")
    return _read_version_0([entry] if isinstance(entry, dict) else entry, is_weight)


def _read_version_0(channels: list[dict[str, Any]], is_weight: bool) -> Encoding:
    first = channels[0]
    bits = int(first["bitwidth"])
    if first.get("dtype", "int").lower() == "float":
        return Encoding(f"float{bits}")
    scale, zero_point = np.array([_read_channel(channel, bits) for channel in channels], float).T
    return _from_unsigned(bits, scale, zero_point, is_weight and str(first.get("is_symmetric")) == "True")


def _read_channel(channel: dict[str, Any], bits: int) -> tuple[float, float]:
    if "scale" in channel and "offset" in channel:
        # The first exporters for TensorFlow left out the offset's sign.
        return channel["scale"], abs(channel["offset"])
    # Qualcomm's converters take the same file with only the range.
    low, high = min(channel["min"], 0), max(channel["max"], 0)
    scale = (high - low) / (2**bits - 1)
    return scale, round(-low / scale)


def _read_version_1(entry: dict[str, Any], is_weight: bool) -> Encoding:
    bits = int(entry["bw"])
    if entry["dtype"].lower() == "float":
        return Encoding(f"float{bits}")
    scale, block_size = np.array(entry["scale"], float), int(entry.get("block_size") or 0)
    if "per_block_int_scale" in entry:
        scale = scale.reshape(-1, 1) * np.reshape(entry["per_block_int_scale"], (scale.size, -1))
        return Encoding(f"int{int(entry['compressed_bw'])}", scale, block_size=block_size)
    zero_point = -(np.array(entry["offset"], float) + entry.get("zero_point_shift", 0))
    return _from_unsigned(bits, scale, zero_point, is_weight and entry.get("is_sym") is True, block_size)


def _read_version_2(entry: dict[str, Any]) -> Encoding:
    if "per_block_int_scale" in entry:
        scale = np.multiply(entry["per_block_int_scale"], entry["per_channel_float_scale"], dtype=float)
    elif isinstance(nested := entry["y_scale"], dict):  # a scale for each block, itself quantized per channel
        step, zero = np.array(nested["x_scale"], float), np.array(nested.get("x_zero_point") or 0, float)
        params = QuantParams(step, zero, "int32", nested.get("axis", -1), nested.get("block_size") or 0)
        scale = params.dequantize(np.array(nested["x"], float)).astype(float)
    else:
        scale = np.array(nested, float)
    zero_point = np.array(entry.get("y_zero_point") or 0, float)
    axis, block_size = int(entry.get("axis", 1)), int(entry.get("block_size") or 0)
    return Encoding(entry["output_dtype"], scale, zero_point, axis, block_size)


def _from_unsigned(
    bits: int, scale: Array, zero_point: Array, is_signed: bool, block_size: int = 0
) -> Encoding:
    """Make an encoding from an offset that counts from the lowest code, as all do before version 2."""
    if is_signed:
        return Encoding(f"int{bits}", scale, zero_point - 2 ** (bits - 1), block_size=block_size)
    return Encoding(f"uint{bits}", scale, zero_point, block_size=block_size)


def _check(encoding: Encoding) -> Encoding:
    scale, zero_point = encoding.scale, encoding.zero_point
    if not _TYPE.fullmatch(encoding.dtype):
        raise ValueError(f"its type {encoding.dtype} is not one that tracediff can run")
    if not (scale.size and np.isfinite(scale).all() and (scale > 0).all() and np.isfinite(zero_point).all()):
        raise ValueError(f"its scales should be positive numbers, but are {first_few(scale.ravel(), 3)}")
    if zero_point.size != 1 and zero_point.shape != scale.shape:
        raise ValueError(f"it has {scale.size} scales and {zero_point.size} offsets")
    return encoding


def find_encodings(model: Path) -> Path | None:
    """Find the file that AIMET exports beside a float model."""
    beside = (model.parent / f"{model.stem}.{suffix}" for suffix in ("encodings", "ENCODINGS"))
    path = next(filter(Path.is_file, beside), None)
    return None if path is None or load_model(model).topology.is_quantized else path


def load_quantized(path: Path, float_model: Path | None) -> Model:
    """Load a quantized model, or AIMET's encodings with the export beside them or else with `float_model`."""
    if path.suffix.lower() == ".onnx":
        model = load_mapped(path)
        if encodings := find_encodings(path):
            return apply_encodings(model, encodings)
        if not model.topology.is_quantized:
            raise TracediffError(
                f"--encodings {path} is a float model. Give the quantized one that was compiled."
            )
        return model
    beside = path.parent / f"{path.stem}.onnx"
    if (exported := beside if beside.is_file() else float_model) is None:
        raise TracediffError(f"{path} has no model beside it. Name the float model with --model.")
    return apply_encodings(load_mapped(exported), path)


def apply_encodings(model: Model, path: Path) -> Model:
    if model.topology.is_quantized:
        raise TracediffError(f"{model.path} is quantized already, so {path.name} cannot apply. Leave it out.")
    types = find_element_types(model)
    encodings = _select_encodings(model, types, path)
    if any(
        e.block_size or "float8" in e.dtype or types.get(n) == TensorProto.FLOAT16
        for n, e in encodings.items()
    ):
        model = convert_opset(model, max(model.opset, FULL_OPSET))
    rewriter = _Rewriter(model, types)
    for name, encoding in encodings.items():
        try:
            rewriter.add(name, encoding)
        except (ValueError, IndexError) as error:
            raise TracediffError(
                f"In {path}, the encoding of {name!r} does not fit {model.path.name}: {error}. "
                "Give the two files of one export."
            ) from error
    return rewriter.build()


def _select_encodings(model: Model, types: dict[str, int], path: Path) -> dict[str, Encoding]:
    """Keep those of the model's real-valued tensors, and hand them on through nodes that only move values."""
    topology, given = model.topology, read_encodings(path)
    known = {*topology.activations, *topology.producers, *model.stored}
    if known.isdisjoint(given):
        raise TracediffError(
            f"{path} describes {first_few(given, 3)}, but {model.path.name} has {first_few(topology.activations, 3)}. "
            "Give the two files of one export, or run the float model with --encodings none."
        )
    if unknown := [name for name in given if name not in known]:
        warn(
            "unused-encodings",
            f"{path.name} describes {pluralize(len(unknown), 'tensor')} that the main graph of {model.path.name} "
            f"lacks: {first_few(unknown, 3)}. So less is quantized here than on the target.",
        )
    not_real = {name for name, kind in types.items() if kind not in (TensorProto.FLOAT, TensorProto.FLOAT16)}
    kept = {name: encoding for name, encoding in given.items() if name in known and name not in not_real}
    for node in topology.nodes:
        if node.op == "Clip" and node.inputs[0] not in kept and node.outputs[0] in kept:
            # It is fused into the layer before, which a runtime does only with plain bounds.
            for bound in set(node.inputs).difference(topology.operands(node)):
                kept.pop(bound, None)
        is_handed_on = node.op in KEEPS_ENCODING and node.inputs[0] in topology.activations
        source = kept.get(node.inputs[0]) if is_handed_on else None
        if source and source.scale.size == 1 and "int" in source.dtype:
            kept |= {name: source for name in node.outputs if name not in given and name not in not_real}
    # 32 bits are as good as float, but a bias in them lets a runtime use its integer kernels.
    return {
        n: e for n, e in kept.items() if "32" not in e.dtype or (e.dtype == "int32" and n in model.stored)
    }


class _Rewriter:
    """Adds Q/DQ to a model, and names their tensors as onnxruntime's quantizer does."""

    def __init__(self, model: Model, types: dict[str, int]) -> None:
        self._model, self._types, self._builder = model, types, GraphBuilder(model)

        self._reads: dict[str, str] = {}  # what the model's own nodes are to read instead
        self._writes: dict[str, str] = {}

    def add(self, name: str, encoding: Encoding) -> None:
        topology, source, result = self._model.topology, name, f"{name}_DequantizeLinear_Output"
        if name in topology.outputs and name in topology.producers:
            source, result = f"{name}_QuantizeLinear_Input", name
            self._writes[name] = source
        else:
            self._reads[name] = result
        if "float8" in encoding.dtype and topology.op(name) in ACTIVATIONS:
            # Before a float8 quantizer, onnxruntime drops a Relu and refuses a Clip. A Max of one keeps them apart.
            self._writes[name] = f"{name}_unfused"
            self._builder.add("Max", [self._writes[name]], source)
        kind = self._types.get(name, TensorProto.FLOAT)
        if encoding.dtype.endswith("float16"):
            half = getattr(TensorProto, encoding.dtype.upper())
            narrow = self._builder.add("Cast", [source], f"{name}_Cast", to=half)
            self._builder.add("Cast", [narrow], result, to=kind)
        else:
            self._add_quantizers(name, source, result, encoding, helper.tensor_dtype_to_np_dtype(kind))

    def build(self) -> Model:
        for node in map(self._builder.edit, self._model.topology.nodes):
            node.CopyFrom(rename_tensors(node, self._reads, self._writes))
        return self._builder.build()

    def _add_quantizers(
        self, name: str, source: str, result: str, encoding: Encoding, real: np.dtype
    ) -> None:
        values, codes = self._model.constant(name), f"{name}_QuantizeLinear_Output"
        params = self._arrange(name, encoding, None if values is None else values.shape)
        held = _find_container(params.dtype, is_stored=values is not None)
        if not _is_code(params.zero_point, held):  # as between two codes, which ONNX cannot express
            if values is None or params.code_range is None:
                raise ValueError(f"its zero point {first_few(params.zero_point.ravel(), 3)} is no {held}")
            scale, zero_point = (params.spread(n, values.shape) for n in (params.scale, params.zero_point))
            rounded = params.dequantize(np.rint(values / scale + zero_point).clip(*params.code_range))
            self._builder.store(result, rounded.astype(real))
            return
        kind = helper.tensor_dtype_to_np_dtype(getattr(TensorProto, held.upper()))
        held_params = replace(params, dtype=kind.name)
        if values is not None and params.code_range:
            stored = params.quantize(values.astype(np.float32)).astype(np.float64).clip(*params.code_range)
            codes = self._builder.store(f"{name}_quantized", stored.astype(kind))
        else:
            source = source if held == params.dtype else self._add_limits(name, source, params, real)
            self._builder.convert(QUANTIZE, source, codes, held_params, real)
        self._builder.convert(DEQUANTIZE, codes, result, held_params, real)

    def _add_limits(self, name: str, source: str, params: QuantParams, real: np.dtype) -> str:
        """Hold an activation to fewer bits than the type that carries it."""
        if params.limits is None:
            raise ValueError(f"ONNX has no {params.dtype} with several scales")
        for op, limit in zip(("Max", "Min"), params.limits, strict=True):
            source = self._builder.add(op, [source, np.array(limit, real)], f"{name}_{op}")
        return source

    def _arrange(self, name: str, encoding: Encoding, shape: Shape | None) -> QuantParams:
        """Give the scales and zero points the shape and axis that Q/DQ take."""
        numbers = [
            np.asarray(held, np.float32) for held in np.broadcast_arrays(encoding.scale, encoding.zero_point)
        ]
        axis, size = encoding.axis, encoding.block_size
        if encoding.scale.size == 1:
            return QuantParams(numbers[0].reshape(()), numbers[1].reshape(()), encoding.dtype)
        if shape is None:
            return QuantParams(numbers[0], numbers[1], encoding.dtype, 1 if axis is None else axis, size)
        if axis is None:
            axis = channels = self._find_channel_axis(name, shape)
            if size:  # the blocks run along the input channels
                axis = channels - 1 if channels else 1
                listed = [
                    length if at == channels else -1 if at == axis else 1 for at, length in enumerate(shape)
                ]
                is_turned = channels > axis and 2 in (len(shape), encoding.scale.ndim)  # listed by channel
                numbers = [n.reshape(listed[::-1]).T if is_turned else n.reshape(listed) for n in numbers]
        if size:
            blocks = list(shape)
            blocks[axis] = -(-shape[axis] // size)
            numbers = [np.broadcast_to(held, blocks) for held in numbers]
        elif shape[axis] != encoding.scale.size:
            raise ValueError(f"it has {encoding.scale.size} scales, and the tensor is {shape_text(shape)}")
        return QuantParams(numbers[0], numbers[1], encoding.dtype, axis, size)

    def _find_channel_axis(self, name: str, shape: Shape) -> int:
        """The axis of a weight's output channels, which files before version 2 do not state."""
        graph = QuantizedGraph(self._model)
        for node in graph.topology.consumers(name) if len(shape) > 1 else ():
            if node.op in LINEAR_OPS:
                return graph.output_axis(node) % len(shape)
            if node.op == "Transpose":
                order = self._model.attributes(node).get("perm", range(len(shape))[::-1])
                return int(order[self._find_channel_axis(node.outputs[0], shape)])
        return 0


def _find_container(dtype: str, is_stored: bool) -> str:
    """The narrowest ONNX type that holds such codes. Runtimes have few kernels for 4-bit activations."""
    sign, is_integer, bits = dtype.partition("int")
    if not is_integer:
        return dtype
    return next(
        (f"{sign}int{width}" for width in (4 if is_stored else 8, 8, 16) if width >= int(bits)), "int32"
    )


def _is_code(zero_point: Array, dtype: str) -> bool:
    """Whether Q/DQ take this zero point. In int32 and float8 it has to be 0."""
    low, high = code_range(dtype) if "int" in dtype and dtype != "int32" else (0, 0)
    return np.array_equal(zero_point, np.rint(zero_point).clip(low, high))
