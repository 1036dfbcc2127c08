"""Sets of operators that several stages need."""

import re

# Only move values around.
MOVES = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})
# Multiply their first input by a weight, their second.
LINEAR_OPS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
# A quantizer folds these into the range of the layer before.
ACTIVATIONS = frozenset({"Relu", "Clip"})
RANDOM_OPS = frozenset({"RandomNormal", "RandomUniform", "Bernoulli", "Multinomial"})
RANDOM_OPS |= {"RandomNormalLike", "RandomUniformLike"}
# Give integers that follow from real values, and so may differ between two sides.
SELECTIONS = frozenset({"ArgMax", "ArgMin", "TopK", "NonMaxSuppression", "NonZero"})

# onnxruntime's quantizers round what these read and write. The second kind only hand on codes that they are given.
QUANTIZED_OPS = LINEAR_OPS | {
    "Add",
    "Mul",
    "Concat",
    "Where",
    "CumSum",
    "Softmax",
    "Sigmoid",
    "LeakyRelu",
    "Split",
    "Pad",
}
QUANTIZED_OPS |= {"GlobalAveragePool", "BatchNormalization", "InstanceNormalization", "LayerNormalization"}
PASS_CODES = (
    (MOVES - {"Identity"})
    | ACTIVATIONS
    | {"MaxPool", "AveragePool", "Resize", "Slice", "TopK", "Gather", "GatherElements"}
)

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
CONTRIB = "com.microsoft"  # onnxruntime's domain, whose Q/DQ take 4 and 16 bits, and an axis, at any opset
FIX_NEURON = "FixNeuron"  # Vitis AI's Q/DQ pair in one node
_DIALECTS = ("", "Vitis", "Extended")
QUANTIZERS = frozenset({FIX_NEURON, *(prefix + QUANTIZE for prefix in _DIALECTS)})
DEQUANTIZERS = frozenset({FIX_NEURON, *(prefix + DEQUANTIZE for prefix in _DIALECTS)})
CONVERSIONS = QUANTIZERS | DEQUANTIZERS
WRITES_CODES = QUANTIZERS - DEQUANTIZERS

_INTEGER_OP = re.compile("QLinear|QGemm|QAttention|Integer|DynamicQuantize|NBits")


def is_integer_op(op: str) -> bool:
    return bool(_INTEGER_OP.search(op))


def float_op(op: str) -> str:
    """The float operator that an integer one stands for."""
    known = {"QGemm": "Gemm", "MatMulNBits": "MatMul", "FusedConv": "Conv", "DynamicQuantizeLSTM": "LSTM"}
    return known.get(op, op.removeprefix("QLinear").removesuffix("Integer"))
