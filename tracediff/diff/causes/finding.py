"""What each cause means, and what to do about it, in a user's words."""

from dataclasses import dataclass

HEALTHY = {"rounding", "rescaled"}

# Completes "Accuracy breaks at this layer: ...".
MEANING = {
    "clipping": "values are clipped by a range that is too narrow",
    "coarse": "the quantization step is too coarse",
    "weights": "the weights lost too much precision",
    "offset": "the values are shifted, as by a lost bias or a wrong zero point",
    "gain": "the values are scaled wrongly",
    "dead": "channels have gone constant",
    "overflow": "values overflow",
    "kernel": "the runtime's kernel does not compute what the model specifies",
    "saturation": "integer saturation in the runtime's kernels",
    "layout": "the values are in another order",
    "unexplained": "the result differs from float for a reason that tracediff cannot name",
}

# By cause, or by a narrower case of one.
ADVICE = {
    "rounding": "Nothing is wrong here; only more bits would reduce this.",
    "rescaled": "Nothing is wrong here; equalization and BatchNorm folding do this on purpose.",
    "clipping": "Widen the range: calibrate on data like these inputs, with min-max or a higher percentile.",
    "coarse": "Narrow the range (remove outliers from calibration, or use a percentile), or use 16 bits here.",
    "dynamic": "Outliers in its input stretch the step: leave this layer in float (nodes_to_exclude).",
    "mixed ranges": "Leave this Concat in float or 16 bits, or make its parts separate outputs.",
    "weights": "Quantize these weights per channel, or give them more bits.",
    "offset": "Check that the bias survived conversion, or apply bias correction.",
    "zero point": "Check the zero point: the layer that writes this tensor and the one that reads it must agree.",
    "gain": "Check this layer's weight and output scales, and any BatchNorm folded into it.",
    "dead": "Check for zeroed weights or scales, and quantize the weights per channel.",
    "overflow": "Keep this layer in float32, or scale its values down (float16 ends at 65,504).",
    "wrap": "Widen the range so that nothing overflows, and report the missing saturation to the vendor.",
    "kernel": "Lower the optimization level or keep the layer in float, and send --bundle to the vendor.",
    "saturation": "Quantize again with reduce_range=True, or with uint8 weights (NNCF: overflow_fix=ENABLE).",
    "layout": "Check for a missing or extra Transpose (NCHW against NHWC) at this layer.",
    "mask": "Leave the mask and its Add in float, or use a finite mask value such as -100.",
    "attribute": "Restore the attribute, or export the model with a setting that the toolchain supports.",
    "shifted range": "Check the zero point: after a Relu, the range should start at zero.",
    "lost relu": "Keep the Relu, or quantize this tensor with a range that starts at zero.",
    "unexplained weights": "Suspect its weights first: try per-channel or 16-bit weights for this layer.",
    "possible saturation": "On x86 without VNNI 8-bit weights can saturate: try 7 bits (reduce_range, overflow_fix).",
    "unexplained": "Run this layer in float to confirm it, and send --bundle to the vendor.",
}

# For loss that is spread over many layers, by the cause that weighs most.
SPREAD_ADVICE = {
    "rounding": "What usually helps then is 16-bit activations, percentile calibration or quantization-aware training.",
    "weights": "Per-channel or wider weights usually help most then, followed by bias correction.",
    "clipping": "Calibrating on more, and more typical, samples usually helps then.",
}


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    evidence: str  # one sentence, with numbers
    advice: str


def finding(cause: str, evidence: str, advice: str | None = None) -> Diagnosis:
    return Diagnosis(cause, evidence, ADVICE[advice or cause])
