"""Sets of operators that several stages need."""

import re

# Only move values around.
MOVES = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})
# Multiply their first input by a weight, their second.
LINEAR_OPS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
# A quantizer folds these into the range of the layer before.
ACTIVATIONS = frozenset({"Relu", "Clip"})
# Those and the others whose weights a quantizer rounds, tables aside.
WEIGHTED_OPS = LINEAR_OPS | {"LSTM", "GRU", "RNN", "Attention", "MoE"}
# Hand on the values that they read, and so their scale: all of those values, or some of them.
SAME_VALUES = MOVES | {"MaxPool"}
_PICKS = {"Slice", "Split", "Gather", "Expand"}
KEEPS_SCALE = SAME_VALUES | ACTIVATIONS | _PICKS | {"Resize", "Pad"}  # with codes in and out
SOME_VALUES = (KEEPS_SCALE - SAME_VALUES) | {"Concat", "AveragePool"}
# AIMET writes no encoding for the results of these, which keep their first operand's.
KEEPS_ENCODING = SAME_VALUES | _PICKS | {"Tile", "DepthToSpace", "SpaceToDepth"}
RANDOM_OPS = frozenset({"RandomNormal", "RandomUniform", "Bernoulli", "Multinomial"})
RANDOM_OPS |= {"RandomNormalLike", "RandomUniformLike"}
# Give integers that follow from real values, and so may differ between two sides.
SELECTIONS = frozenset({"ArgMax", "ArgMin", "TopK", "NonMaxSuppression", "NonZero"})

# onnxruntime's quantizers round what these read and write. The second kind only hand on codes that they are given.
_NORMALIZATIONS = {"BatchNormalization", "InstanceNormalization", "LayerNormalization"}
QUANTIZED_OPS = LINEAR_OPS | _NORMALIZATIONS | {"Add", "Mul", "Concat", "Where", "CumSum", "Split", "Pad"}
QUANTIZED_OPS |= {"Softmax", "Sigmoid", "LeakyRelu", "GlobalAveragePool"}
PASS_CODES = (SAME_VALUES - {"Identity"}) | ACTIVATIONS
PASS_CODES |= {"AveragePool", "Resize", "Slice", "TopK", "Gather", "GatherElements"}

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
CONTRIB = "com.microsoft"  # onnxruntime's domain, whose Q/DQ take 4 and 16 bits, and an axis, at any opset
AXIS_OPSET, FULL_OPSET = 13, 21  # from which ONNX's own Q/DQ take an axis, and every type
FIX_NEURON = "FixNeuron"  # Vitis AI's
QONNX_QUANTIZERS = frozenset({"Quant", "IntQuant"})
# A Q/DQ pair in one node.
FAKE_QUANTIZERS = QONNX_QUANTIZERS | {FIX_NEURON, "BipolarQuant", "FloatQuant"}
TENSORRT_FP8 = "TRT_FP8"
_DIALECTS = ("", "Vitis", "Extended", TENSORRT_FP8)
QUANTIZERS = FAKE_QUANTIZERS | {"QuantizeWithOrder", *(prefix + QUANTIZE for prefix in _DIALECTS)}
DEQUANTIZERS = FAKE_QUANTIZERS | {"DequantizeWithOrder", *(prefix + DEQUANTIZE for prefix in _DIALECTS)}
CONVERSIONS = QUANTIZERS | DEQUANTIZERS
WRITES_CODES = QUANTIZERS - DEQUANTIZERS

# These hold quantized weights, but read and write floats. Each stands for a float operator.
WEIGHT_ONLY_OPS = {
    **dict.fromkeys(["MatMulNBits", "MatMulBnb4", "MatMulFpQ4"], "MatMul"),
    **{f"MatMulBlockQuantizedFp{bits}Weight": "MatMul" for bits in (4, 8)},
    "GatherBlockQuantized": "Gather",
    "QMoE": "MoE",
    "QEmbedLayerNormalization": "EmbedLayerNormalization",
}
TABLE_OPS = frozenset({"Gather", "EmbedLayerNormalization"})  # look rows up in their weights

_INTEGER_OP = re.compile("QLinear|QOrdered|QGemm|QAttention|Integer|DynamicQuantize|uantizeBFP")
_FLOAT_OPS = WEIGHT_ONLY_OPS | {
    "QGemm": "Gemm",
    "QAttention": "Attention",
    "FusedConv": "Conv",
    "DynamicQuantizeLSTM": "LSTM",
    "DynamicQuantizeMatMul": "MatMul",
    "MatMulIntegerToFloat": "MatMul",
}


def is_integer_op(op: str) -> bool:
    return op in WEIGHT_ONLY_OPS or bool(_INTEGER_OP.search(op))


def float_op(op: str) -> str:
    """The float operator that an integer one stands for."""
    return _FLOAT_OPS.get(op, op.removeprefix("QLinear").removeprefix("QOrdered").removesuffix("Integer"))
