"""Read the weights that onnxruntime's own operators store in forms of their own, as the float operator has them."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from tracediff.base.arrays import Array
from tracediff.base.levels import QuantParams
from tracediff.graph.model import Model
from tracediff.graph.topology import Node

Weights = Iterator[tuple[Array, QuantParams]]  # real values, and how they are quantized

# The levels of bitsandbytes' two types, by code, in units of a block's largest value.
_FP4 = np.outer([1, -1], [0, 1 / 16, 8, 12, 4, 6, 2, 3]).ravel() / 12
_NF4_NEGATIVE = [-1, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500]
_NF4 = np.array(
    [*_NF4_NEGATIVE, 0, 0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1]
)

# Where these take each weight's codes, scale and zero point.
WEIGHT_INPUTS = {
    "DynamicQuantizeMatMul": [(1, 2, 3)],
    "MatMulIntegerToFloat": [(1, 3, 5)],
    "QAttention": [(1, 4, 7)],
    "QEmbedLayerNormalization": [(2 + n, 8 + n, 13 + n) for n in range(5)],
}


def _read_inputs(model: Model, node: Node, *positions: int) -> list[Array | None]:
    return [model.constant(node.input(at)) for at in positions]


def _unpack(packed: Array, bits: int) -> Array:
    """Split the bytes of the last axis, the low bits first."""
    fields = np.stack([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1)
    return fields.reshape(*packed.shape[:-1], -1)


def _read_blocks(
    codes: Array, scales: Array, zeros: Array | None, bits: int, block_size: int, blocks: Array | None = None
) -> Weights:
    """Read unsigned codes, which are packed and put in blocks along the last axis. So are their zero points.

    `blocks` gives each position's block, where they are not in order.
    """
    if 8 % bits:
        return
    codes, scales = _unpack(codes, bits), scales.reshape(*codes.shape[:-1], -1).astype(np.float32)
    if zeros is None:
        zeros = np.array(2 ** (bits - 1))
    else:
        zeros = zeros.reshape(*codes.shape[:-1], -1)
        zeros = _unpack(zeros, bits)[..., : scales.shape[-1]] if zeros.dtype == np.uint8 else zeros
    params = QuantParams(scales, zeros.astype(np.float32), f"uint{bits}", -1, block_size or codes.shape[-1])
    if blocks is None:
        yield params.dequantize(codes), params
    else:
        shift = params.zero_point[..., blocks] if zeros.ndim else params.zero_point
        yield (codes[..., : len(blocks)] - shift) * scales[..., blocks], params


def _transpose(values: Array, params: QuantParams) -> tuple[Array, QuantParams]:
    return values.T, QuantParams(params.scale.T, params.zero_point.T, params.dtype, 0, params.block_size)


def _read_plain(positions: list[tuple[int, int, int]], model: Model, node: Node) -> Weights:
    for codes, scale, zero in (_read_inputs(model, node, *at) for at in positions):
        if codes is not None and scale is not None:
            zero = np.asarray(0 if zero is None else zero, np.float32)
            params = QuantParams(scale.astype(np.float32), zero, codes.dtype.name, -1)
            yield params.dequantize(codes), params


def _read_n_bits(model: Model, node: Node) -> Weights:
    given, (packed, scales, zeros, blocks) = model.attributes(node), _read_inputs(model, node, 1, 2, 3, 4)
    if packed is not None and scales is not None:
        rows, bits = packed.reshape(given["N"], -1), given.get("bits", 4)
        for values, params in _read_blocks(rows, scales, zeros, bits, given["block_size"], blocks):
            yield _transpose(values[:, : given["K"]], params)


def _read_bitsandbytes(model: Model, node: Node) -> Weights:
    """Read a MatMulBnb4, whose blocks run through the flat matrix, whatever the rows."""
    given, (packed, scales) = model.attributes(node), _read_inputs(model, node, 1, 2)
    if packed is not None and scales is not None:
        codes = _unpack(packed.reshape(-1, 1), 4)[:, ::-1].ravel()[: given["N"] * given["K"]]
        levels = (_NF4 if given["quant_type"] else _FP4).astype(np.float32)
        scales = scales.astype(np.float32).ravel()
        params = QuantParams(scales, np.zeros(()), "float4", 0, given["block_size"])
        values = params.dequantize(levels[codes]).reshape(given["N"], given["K"])
        yield values.T if given.get("transB", 1) else values, params


def _read_table(model: Model, node: Node) -> Weights:
    given, (codes, scales, zeros) = model.attributes(node), _read_inputs(model, node, 0, 2, 3)
    block_size = given.get("block_size", 128)
    if codes is None or scales is None:
        return
    if codes.dtype == np.uint8:
        yield from _read_blocks(codes, scales, zeros, given.get("bits", 4), block_size)
        return
    zeros, axis = np.asarray(0 if zeros is None else zeros).astype(np.float32), given.get("quantize_axis", 1)
    params = QuantParams(scales.astype(np.float32), zeros, codes.dtype.name, axis, block_size)
    yield params.dequantize(codes), params


def _read_experts(model: Model, node: Node) -> Weights:
    given = model.attributes(node)
    for layer in range(3 if given.get("quant_type", b"int") == b"int" else 0):
        codes, scales, zeros = _read_inputs(model, node, 2 + 3 * layer, 3 + 3 * layer, 11 + layer)
        if codes is None or scales is None:
            continue
        bits = given.get(f"fc{layer + 1}_expert_weight_bits") or given.get("expert_weight_bits", 4)
        block_size = given.get("block_size", 0) if scales.ndim > 2 else 0
        # Weights that were packed for a GPU have other shapes.
        if all(held is None or held.shape[:2] == codes.shape[:2] for held in (scales, zeros)):
            yield from _read_blocks(codes, scales, zeros, bits, block_size)


def _read_gates(model: Model, node: Node) -> Weights:
    for which in (0, 1):  # the input weights, and the recurrent ones
        codes, scale, zero = _read_inputs(model, node, 1 + which, 8 + 2 * which, 9 + 2 * which)
        if codes is None or scale is None or zero is None:
            continue
        scale, zero = (numbers.reshape(len(codes), -1, 1).astype(np.float32) for numbers in (scale, zero))
        # One scale for each direction is still one for the whole matrix.
        params = QuantParams(scale.max(axis=0).ravel(), zero[0].ravel(), codes.dtype.name)
        yield (codes.swapaxes(1, 2) - zero) * scale, params


# Each operator's reader, and where it takes a float bias.
READERS: dict[str, tuple[Callable[[Model, Node], Weights], int | None]] = {
    "MatMulNBits": (_read_n_bits, 5),
    "MatMulBnb4": (_read_bitsandbytes, None),
    "GatherBlockQuantized": (_read_table, None),
    "QMoE": (_read_experts, None),
    "DynamicQuantizeLSTM": (_read_gates, 3),
    **{op: (partial(_read_plain, positions), None) for op, positions in WEIGHT_INPUTS.items()},
}
