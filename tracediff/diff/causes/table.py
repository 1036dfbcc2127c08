"""The causes, and the tests that find them. A new cause is one test function and one row of TESTS."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial

from tracediff.diff.causes import clipping, kernel, overflow, patterns, rounding, weights
from tracediff.diff.causes.layer_error import LayerError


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

    def narrow(self, detail: str, advice: str) -> "Cause":
        return replace(self, detail=detail, advice=advice)


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    evidence: str  # one sentence, with numbers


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
    is_in_range=True,
    survives_guesses=True,
)
COARSE = Cause(
    "coarse",
    "the quantization step is too coarse",
    "Narrow the range (remove outliers from calibration, or use a percentile), or use 16 bits here.",
    is_in_range=True,
    survives_guesses=True,
)
WRONG_WEIGHTS = Cause(
    "weights",
    "the weights lost too much precision",
    "Quantize these weights per channel, or give them more bits.",
)
OFFSET = Cause(
    "offset",
    "the values are shifted, as by a lost bias or a wrong zero point",
    "Check that the bias survived conversion, or apply bias correction.",
)
GAIN = Cause(
    "gain",
    "the values are scaled wrongly",
    "Check this layer's weight and output scales, and any BatchNorm folded into it.",
)
UNEXPLAINED = Cause(
    "unexplained",
    "the result differs from float for a reason that tracediff cannot name",
    "Run this layer in float to confirm it, and send --bundle to the vendor.",
)
OVERFLOW = Cause(
    "overflow",
    "values overflow",
    "Keep this layer in float32, or scale its values down (float16 ends at 65,504).",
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
    "the runtime's kernel does not compute what the model specifies",
    "Lower the optimization level or keep the layer in float, and send --bundle to the vendor.",
    Severity.FAULT,
)
LAYOUT = Cause(
    "layout",
    "the values are in another order",
    "Check for a missing or extra Transpose (NCHW against NHWC) at this layer.",
    Severity.FAULT,
)
SATURATION = replace(
    KERNEL.narrow(
        "saturation",
        "Quantize again with reduce_range=True, or with uint8 weights (NNCF: overflow_fix=ENABLE).",
    ),
    meaning="integer saturation in the runtime's kernels",
)
ATTRIBUTE = UNEXPLAINED.narrow(
    "attribute", "Restore the attribute, or export the model with a setting that the toolchain supports."
)
INPUT = Cause("input", "the two sides saw different inputs", "")

# A test gives its evidence, or None. The first that holds names the cause.
TESTS: tuple[tuple[Callable[[LayerError], str | None], Cause], ...] = (
    (overflow.find_non_finite, OVERFLOW),
    (
        clipping.find_finite_mask,
        CLIPPING.narrow(
            "mask", "Leave the mask and its Add in float, or use a finite mask value such as -100."
        ),
    ),
    (
        overflow.find_wraparound,
        OVERFLOW.narrow(
            "wrap",
            "Widen the range so that nothing overflows, and report the missing saturation to the vendor.",
        ),
    ),
    (rounding.find_negligible, ROUNDING),
    (kernel.find_saturation, SATURATION),
    (kernel.find_faulty_kernel, KERNEL),
    (kernel.find_changed_attribute, ATTRIBUTE),
    (patterns.find_other_layout, LAYOUT),
    (
        patterns.find_uniform_shift,
        OFFSET.narrow(
            "zero point",
            "Check the zero point: the layer that writes this tensor and the one that reads it must agree.",
        ),
    ),
    (clipping.find_clipping, CLIPPING),
    (
        rounding.find_mixed_ranges,
        COARSE.narrow(
            "mixed ranges", "Leave this Concat in float or 16 bits, or make its parts separate outputs."
        ),
    ),
    (rounding.find_coarse_step, COARSE),
    (rounding.find_plain_rounding, ROUNDING),
    (weights.find_stored_weights, WRONG_WEIGHTS),
    (weights.find_stored_bias, OFFSET),
    (
        partial(rounding.find_dynamic_rounding, if_coarse=True),
        COARSE.narrow(
            "dynamic", "Outliers in its input stretch the step: leave this layer in float (nodes_to_exclude)."
        ),
    ),
    (rounding.find_dynamic_rounding, ROUNDING),
    (
        clipping.find_shifted_range,
        OFFSET.narrow("shifted range", "Check the zero point: after a Relu, the range should start at zero."),
    ),
    (
        clipping.find_lost_relu,
        UNEXPLAINED.narrow(
            "lost relu", "Keep the Relu, or quantize this tensor with a range that starts at zero."
        ),
    ),
    (weights.find_fitted_weights, WRONG_WEIGHTS),
    (partial(patterns.find_gain_or_offset, wanted="gain"), GAIN),
    (partial(patterns.find_gain_or_offset, wanted="offset"), OFFSET),
    (patterns.find_dead_channels, DEAD),
    (rounding.find_near_rounding, ROUNDING),
    (partial(kernel.find_changed_attribute, surely=False), ATTRIBUTE),
    (
        kernel.find_possible_saturation,
        UNEXPLAINED.narrow(
            "possible saturation",
            "On x86 without VNNI 8-bit weights can saturate: try 7 bits (reduce_range, overflow_fix).",
        ),
    ),
    (
        kernel.find_unseen_weights,
        UNEXPLAINED.narrow(
            "unexplained weights",
            "Suspect its weights first: try per-channel or 16-bit weights for this layer.",
        ),
    ),
    (kernel.describe_unexplained, UNEXPLAINED),
)


def diagnose(layer: LayerError) -> Diagnosis:
    return next(Diagnosis(cause, evidence) for test, cause in TESTS if (evidence := test(layer)))
