"""Follow a printed remedy as its reader would: turn it into arguments for onnxruntime's quantizers."""

import re
from pathlib import Path
from typing import Any

from onnxruntime.quantization import CalibrationMethod, QuantType


def follow_remedy(remedy: dict[str, Any], inputs: Path) -> dict[str, Any] | None:
    """Return None for a remedy that these quantizers have no setting for."""
    action, is_global = (
        remedy["action"],
        re.search("all activations|the model|the weights(?! of)", remedy["action"]),
    )
    if remedy["nodes"]:
        return {"nodes_to_exclude": remedy["nodes"]}
    if "16 bits" in action:
        overrides = {name: [{"quant_type": QuantType.QInt16}] for name in remedy["tensors"]}
        if is_global:
            return {"activation_type": QuantType.QInt16, "extra_options": {"UseQDQContribOps": True}}
        return {"extra_options": {"UseQDQContribOps": True, "TensorQuantOverrides": overrides}}
    if action.endswith("8 bits"):
        return {"bits": 8}
    if is_global and "per channel" in action:
        return {"per_channel": True}
    if is_global and (percentile := re.search(r"([\d.]+) percentile", action)):
        options = {"CalibPercentile": float(percentile[1])}
        return {
            "calibration": inputs,
            "calibrate_method": CalibrationMethod.Percentile,
            "extra_options": options,
        }
    return {"calibration": inputs} if is_global and "min-max" in action else None
