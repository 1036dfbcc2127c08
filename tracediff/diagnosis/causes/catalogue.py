"""The causes, each with what it means and what to do about it."""

from dataclasses import dataclass, replace
from enum import Enum
from typing import Any


class Severity(Enum):
    HEALTHY = "never a fault"
    BY_SIZE = "a fault if the layer stands out"
    FAULT = "a fault of any size"


@dataclass(frozen=True)
class Cause:
    code: str  # the report's `cause`
    meaning: str  # completes "Accuracy breaks at this layer: ..."
    advice: str
    severity: Severity = Severity.BY_SIZE
    is_in_range: bool = False  # calibration sets it
    survives_guesses: bool = False  # a fitted scale or a pair by value cannot give this cause falsely
    detail: str = ""  # names a narrower case, which has advice of its own
    is_setting: bool = False  # the advice is to change a quantizer's setting, which has to be tried

    def narrow(self, detail: str, advice: str, **changes: Any) -> "Cause":
        return replace(self, detail=detail, advice=advice, **changes)


@dataclass(frozen=True)
class LayerCause:
    cause: Cause
    evidence: str  # one sentence, with numbers
    origin: str = ""  # an earlier tensor that has the fault, where this layer only shows it


ROUNDING = Cause(
    "rounding",
    "the values are only rounded",
    "Nothing is wrong here; only more bits would reduce this.",
    Severity.HEALTHY,
)
RESCALED = Cause(
    "rescaled",
    "the values are only rescaled",
    "Nothing is wrong here; equalization and BatchNorm folding do this on purpose.",
    Severity.HEALTHY,
)
CLIPPING = Cause(
    "clipping",
    "values are clipped by a range that is too narrow",
    "Widen the range: calibrate on data like these inputs, with min-max or a higher percentile.",
    is_setting=True,
    is_in_range=True,
    survives_guesses=True,
)
COARSE = Cause(
    "coarse",
    "the quantization step is too coarse, so rounding wipes out the detail",
    "Narrow the range (remove outliers from calibration, or use a percentile), or use 16 bits here.",
    is_setting=True,
    is_in_range=True,
    survives_guesses=True,
)
WRONG_WEIGHTS = Cause(
    "weights",
    "the weights lost too much precision",
    "Quantize these weights per channel, or give them more bits.",
    is_setting=True,
)
OFFSET = Cause(
    "offset",
    "the values are shifted, as by a lost bias or a wrong zero point",
    "Check that the bias survived conversion, or apply bias correction.",
)
GAIN = Cause(
    "gain",
    "the values are scaled wrongly",
    "Check this layer's scales and constants.",
)
UNEXPLAINED = Cause(
    "unexplained",
    "the result differs from float for a reason that tracediff cannot name",
    "Keep this layer in float, and send --bundle to the vendor.",
)
OVERFLOW = Cause(
    "overflow",
    "values overflow",
    "Keep these nodes in float32, or scale their values down (float16 ends at 65,504).",
    Severity.FAULT,
    survives_guesses=True,
)
DEAD = Cause(
    "dead",
    "channels have gone constant",
    "Check for zeroed weights or scales, and quantize the weights per channel.",
    Severity.FAULT,
)
KERNEL = Cause(
    "kernel",
    "the runtime's code for this layer does not compute what the model specifies",
    "Lower the optimization level or keep the layer in float, and send --bundle to the vendor.",
    Severity.FAULT,
)
LAYOUT = Cause(
    "layout",
    "the values are in another order",
    "Check for a missing or extra Transpose (NCHW against NHWC) at this layer.",
    Severity.FAULT,
)
MASK = Cause(
    "mask",
    "a mask's large negative value stretches the range, and leaves no precision for the real values",
    "Export the model with a mild mask constant, such as -20.",
    Severity.FAULT,
    survives_guesses=True,
)
OPERATOR = Cause("operator", "the candidate computes something else", "", Severity.FAULT)
SATURATION = KERNEL.narrow(
    "saturation",
    "Quantize again with 7-bit or uint8 weights. In onnxruntime: reduce_range=True. In NNCF: "
    "advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE). "
    "Saturation belongs to this CPU, so if you deploy on an NPU, add --target npu instead.",
    meaning="integer sums overflow in the runtime's fast kernels (saturation)",
)
DEVICE_KERNEL = KERNEL.narrow(
    "device",
    "Send --bundle to the device's vendor, and meanwhile leave its faulty nodes in float or on the CPU.",
    meaning="the device does not compute what the model specifies",
)
OTHER_WEIGHTS = WRONG_WEIGHTS.narrow(
    "other weights",
    "More bits will not help. Check how the converter folded, transposed or reordered them.",
    meaning="the stored weights are not the float model's",
    is_setting=False,
)
ZERO_POINTS = OTHER_WEIGHTS.narrow(
    "zero points",
    "More bits will not help. Check how the weights' zero points are stored and read: formats differ in their "
    "offset, sign and packing.",
    severity=Severity.FAULT,
)
DRIFTING_TABLE = OTHER_WEIGHTS.narrow(
    "drift",
    "Compute the table in float32 or float64, and only then convert it; or copy it from the reference.",
    meaning="a stored table drifts from the float model's, as when its angles were computed in float16",
)
INPUT = Cause("input", "the two sides saw different inputs", "")

_SEVERITIES = {
    cause.code: cause.severity
    for cause in (ROUNDING, RESCALED, OVERFLOW, DEAD, KERNEL, LAYOUT, MASK, OPERATOR)
}


def name_change(subject: str, meaning: str) -> Cause:
    """Name a change to `subject`, such as "Conv's dilations". Layers with one subject are one finding."""
    advice = f"Make the toolchain keep the {subject} unchanged, or export an equivalent that it supports."
    return OPERATOR.narrow(subject, advice, meaning=meaning)


def find_severity(code: str | None) -> Severity:
    """Of a report's `cause`."""
    return _SEVERITIES.get(code, Severity.BY_SIZE) if code else Severity.HEALTHY
