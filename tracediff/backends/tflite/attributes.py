"""An operator's options, as the attributes and the activation that ONNX would give it."""

from typing import Any

import numpy as np

from tracediff.backends.tflite.flatbuffer import Flatbuffer
from tracediff.graph.quantized import WEIGHTS
from tracediff.graph.topology import Node

_FUSED = {1: "Relu", 2: "Clip", 3: "Clip", 4: "Tanh"}
_SAME = 0


def find_fused_activation(file: Flatbuffer, node: Node) -> str | None:
    return _FUSED.get(_read_fields(file, node).get("fusedActivationFunction", 0))


def read_options(file: Flatbuffer, node: Node) -> dict[str, Any]:
    """Only those that a converter can get wrong without changing the result's shape."""
    given = _read_fields(file, node)
    found: dict[str, Any] = {key: given[key] for key in ("alpha", "beta") if key in given}
    if "approximate" in given:
        found["approximate"] = b"tanh" if given["approximate"] else b"none"
    if node.op == "Resize":
        found["mode"] = b"linear" if "BILINEAR" in file.builtin(file.operators[node.name]) else b"nearest"
        found["coordinate_transformation_mode"] = (
            b"align_corners"
            if given.get("alignCorners")
            else b"half_pixel"
            if given.get("halfPixelCenters")
            else b"asymmetric"
        )
    if node.op in ("Conv", "MaxPool", "AveragePool") and "strideH" in given and "strideD" not in given:
        found |= _read_window(file, node, given)
    return found


def _read_window(file: Flatbuffer, node: Node, given: dict[str, Any]) -> dict[str, Any]:
    is_conv = node.op == "Conv"
    kernel = (
        file.shape(node.inputs[WEIGHTS])[1:3] if is_conv else (given["filterHeight"], given["filterWidth"])
    )
    gaps = [given.get(f"dilation{side}Factor", 1) for side in "HW"]
    found = {"dilations": gaps} if is_conv else {"kernel_shape": list(kernel)}
    before, after = (file.shape(name)[1:3] for name in (node.inputs[0], node.outputs[0]))
    if (
        given["padding"] == _SAME
        and len(before) == len(after) == 2
        and file.topology.op(node.inputs[0]) != "Pad"
    ):
        reach = (
            (np.array(after) - 1) * [given["strideH"], given["strideW"]] + (np.array(kernel) - 1) * gaps + 1
        )
        total = np.maximum(reach - before, 0)
        found["pads"] = np.concatenate([total // 2, total - total // 2]).tolist()
    return found


def _read_fields(file: Flatbuffer, node: Node) -> dict[str, Any]:
    return getattr(file.operators[node.name].builtinOptions, "__dict__", {})
