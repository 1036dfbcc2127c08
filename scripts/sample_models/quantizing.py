"""Static quantization, with or without a wrong range for one tensor."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_static


@dataclass(frozen=True)
class Fault:
    """A tensor whose calibrated range is multiplied: below 1 it clips, far above 1 it has too few levels."""

    tensor: str
    range_factor: float


class _Reader(CalibrationDataReader):
    def __init__(self, images: np.ndarray) -> None:
        self._feeds = ({"image": image[None]} for image in images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def quantize(source: Path, target: Path, calibration: np.ndarray, fault: Fault | None = None) -> None:
    overrides = {}
    if fault:
        values = run(source, calibration, fault.tensor) * np.float32(fault.range_factor)
        overrides[fault.tensor] = [{"rmin": values.min(), "rmax": values.max()}]
    quantize_static(
        source,
        target,
        _Reader(calibration),
        quant_format=QuantFormat.QDQ,
        activation_type=QuantType.QUInt8,
        weight_type=QuantType.QInt8,
        per_channel=True,
        # Full-range weights saturate on x86 without VNNI, and the damage would depend on the CPU.
        reduce_range=True,
        extra_options={"TensorQuantOverrides": overrides},
    )


def run(path: Path, images: np.ndarray, tensor: str = "logits") -> np.ndarray:
    """One tensor's values for each image, joined along the batch axis."""
    model = onnx.load(path)
    if tensor != "logits":
        model.graph.output.add(name=tensor)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return np.concatenate([session.run([tensor], {"image": image[None]})[0] for image in images])
