"""Follow a printed remedy as its reader would: turn it into arguments for onnxruntime's quantizers."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from onnxruntime.quantization import QuantType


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
    if is_global and "min-max" in action:
        return {"calibration": inputs}
    if {edit["edit"] for edit in remedy["plan"]} != {"range"}:
        return None
    return {
        "extra_options": {
            "TensorQuantOverrides": {edit["tensor"]: [_override(edit)] for edit in remedy["plan"]}
        }
    }


def _override(edit: dict[str, Any]) -> dict[str, np.ndarray]:
    return {
        "scale": np.array(edit["scale"], np.float32),
        "zero_point": np.array(edit["zero_point"], edit["dtype"]),
    }
