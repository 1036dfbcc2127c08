"""Read AIMET's `.encodings` files, in every version: 0.4.0 to 0.6.1, 1.0.0, 2.0.0 and 2.1.0."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tracediff.base.arrays import Array
from tracediff.base.errors import TracediffError, first_few
from tracediff.base.levels import QuantParams
from tracediff.base.schema import load_json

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
