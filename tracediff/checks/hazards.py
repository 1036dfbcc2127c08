"""What may cost a model accuracy, as far as its graph and weights show. Weights are read one at a time."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tracediff.checks.operands import CONVERTERS, Operand, maker, operands, output_grid, stored_codes
from tracediff.checks.result import ERROR, WARNING, Finding
from tracediff.graph.model import Model
from tracediff.graph.quantized import float_op
from tracediff.graph.topology import LINEAR_OPS, MOVES, Node
from tracediff.support.arrays import Array

_UNEVEN_CHANNELS = 2  # widest over narrowest; below this, one scale costs less than a bit
_UNEVEN_PARTS, _FEW_LEVELS = 10, 32
_MASK_LIKE, _SMALLEST_MASK = (
    -1000,
    -100,
)  # no trained score is as low as the first; Swin masks with the second
_INT32_MAX, _INT16_MAX = 2**31 - 1, 2**15 - 1
_NAMED_AS_RELU = re.compile(
    r"(?<![a-z])(?<!leaky_)(?<!pre_)(?<!before_)(relu|clip)[\d_.:@]*(tmp|out|output)?[\d_]*(quantized)?$"
)
_BOUNDED = {"Sigmoid": 1.0, "HardSigmoid": 1.0, "Softmax": 1.0, "Tanh": 2.0}  # the width of their range


@dataclass(frozen=True)
class Hazard:
    code: str
    ops: tuple[str, ...] | None  # as float operators; None for all
    evidence: Callable[[Model, Node], str | None]
    advice: str
    severity: str = WARNING


def find_hazards(model: Model) -> list[Finding]:
    nodes = [node for node in model.topology.nodes if model.topology.operands(node)]
    return [
        Finding(
            hazard.code, hazard.severity, node.name or node.outputs[0], node.outputs[0], text, hazard.advice
        )
        for hazard in HAZARDS
        for node in nodes
        if (hazard.ops is None or float_op(node.op) in hazard.ops) and (text := hazard.evidence(model, node))
    ]


def _invalid_scale(model: Model, node: Node) -> str | None:
    grid = None if node.op in CONVERTERS else output_grid(model, node)
    grids = [grid, *(o.grid for o in operands(model, node) if _is_input_of_model(model, o))]
    for scale in (grid.scale for grid in grids if grid):
        if (invalid := scale[~np.isfinite(scale) | (scale == 0)]).size:
            return f"It is quantized with a scale of {invalid.flat[0]:g}."
    return None


def _is_input_of_model(model: Model, operand: Operand) -> bool:
    return operand.tensor in model.topology.activations and maker(model, operand.tensor) is None


def _unfolded_batch_norm(model: Model, node: Node) -> str | None:
    source = maker(model, node.inputs[0])
    if source and source.op == "Add" and len(model.topology.operands(source)) == 1:  # a bias
        source = maker(model, model.topology.operands(source)[0])
    if source is None or float_op(source.op) not in LINEAR_OPS or len(_readers(model, source)) != 1:
        return None
    is_rounded = output_grid(model, source) is not None
    return f"It follows the {source.op} {source.name or source.outputs[0]}" + (
        ", whose output is rounded first." if is_rounded else "."
    )


def _readers(model: Model, node: Node) -> list[Node]:
    """The nodes that use this one's result, looking past Q/DQ."""
    direct = model.topology.consumers(node.outputs[0])
    return [found for n in direct for found in (_readers(model, n) if n.op in CONVERTERS else [n])]


def _is_depthwise(model: Model, node: Node, weights: Array) -> bool:
    is_grouped = model.attributes(node).get("group", 1) != 1
    return float_op(node.op) == "Conv" and is_grouped and weights.shape[1:2] == (1,)


def _depthwise_under_one_scale(model: Model, node: Node) -> str | None:
    weights = operands(model, node)[1]
    if model.attributes(node).get("group", 1) == 1 or not (weights.grid and weights.grid.step):
        return None
    codes = stored_codes(model, weights)
    if codes is None or not _is_depthwise(model, node, codes):
        return None
    reach = np.abs(codes.reshape(len(codes), -1) - weights.grid.zero_point.flat[0]).max(axis=1)
    if reach.max() <= _UNEVEN_CHANNELS * reach.min() or reach.min() > 127:
        return None
    return (
        f"{len(reach)} channels share one scale: the largest reaches {reach.max():.0f} steps, the median "
        f"{np.median(reach):.0f} and the smallest {reach.min():.0f}."
    )


def _bias_at_limit(model: Model, node: Node) -> str | None:
    for bias in operands(model, node)[1:]:
        codes = stored_codes(model, bias) if bias.grid and bias.grid.dtype == "int32" else None
        # A quantizer that widens a weight scale to make the bias fit stops 0.01% short of the limit.
        if codes is not None and (pinned := np.abs(codes.astype(np.float64)) > _INT32_MAX * 0.99999).any():
            return f"The bias is at the limit of int32 in {pinned.sum()} of {pinned.size} channels."
    return None


def _stretched_by_mask(model: Model, node: Node) -> str | None:
    grid = output_grid(model, node, through=MOVES | {"Cast"})
    if not (grid and grid.limits and grid.step) or grid.limits[0] > _SMALLEST_MASK * 0.9:
        return None
    low, high = grid.limits
    stored = (_lowest_stored(model, operand) for operand in operands(model, node))
    adds_mask = any(lowest <= max(low / 2, _MASK_LIKE) for lowest in stored)
    is_mask_like = low <= _MASK_LIKE and (high < -low / 20 or _feeds_softmax(model, node))
    if grid.step < 0.1 or not (adds_mask or is_mask_like):
        return None
    return f"Its range is {low:.4g} to {high:.4g}, so one step is {grid.step:.3g}."


def _lowest_stored(model: Model, operand: Operand) -> float:
    codes = stored_codes(model, operand)
    if codes is None or not codes.size:
        return 0.0
    return float((operand.grid.dequantize(codes) if operand.grid else codes).min())


def _feeds_softmax(model: Model, node: Node) -> bool:
    return any(
        float_op(reader.op) == "Softmax" or (reader.op in MOVES | {"Cast"} and _feeds_softmax(model, reader))
        for reader in _readers(model, node)
    )


def _mixed_ranges(model: Model, node: Node) -> str | None:
    grid = output_grid(model, node, through=MOVES)
    widths = {operand.tensor: width for operand in operands(model, node) if (width := _width(model, operand))}
    if not (grid and grid.limits and grid.step and widths):
        return None
    name = min(widths, key=widths.__getitem__)
    whole, levels = grid.limits[1] - grid.limits[0], widths[name] / grid.step
    if whole < _UNEVEN_PARTS * widths[name] or levels >= _FEW_LEVELS:
        return None
    source = maker(model, name)
    return (
        f"Its range is {whole:.3g} wide with a step of {grid.step:.3g}, but {source.outputs[0] if source else name} "
        f"spans only {widths[name]:.3g}, or {levels:.1f} steps."
    )


def _width(model: Model, operand: Operand) -> float | None:
    """How far apart an activation's values can lie. A quantizer may give a Concat's parts its scale."""
    if operand.tensor not in model.topology.activations:
        return None
    source = maker(model, operand.tensor, through=CONVERTERS | MOVES)
    widths = [_BOUNDED.get(float_op(source.op))] if source else []
    for grid in (operand.grid, source and output_grid(model, source)):
        widths += [grid.limits[1] - grid.limits[0]] if grid and grid.limits else []
    return min(filter(None, widths), default=None)


def _dropped_relu(model: Model, node: Node) -> str | None:
    """A quantizer that drops a Relu hands its name to the value before it."""
    named = _NAMED_AS_RELU.search(node.outputs[0].lower())
    grid = output_grid(model, node) if named else None
    if not (named and grid and grid.limits and grid.step):
        return None
    low, high = grid.limits
    is_kept = all(reader.op in ("Relu", "Clip") for reader in _readers(model, node) or [node])
    could_be_relu = named[1] == "relu" or 1.1 < high < 6.1  # other Clips have symmetric bounds
    if low > -high / 2 or is_kept or not could_be_relu:
        return None
    return f"Its output {node.outputs[0]} is named like a Relu's, but has a range of {low:.3g} to {high:.3g}."


def _saturation(model: Model, node: Node) -> str | None:
    """AVX2 adds two neighbouring products of an unsigned and a signed byte in 16 bits."""
    data, weights = operands(model, node)[:2]
    if not (node.op.endswith("Integer") or (data.grid and data.grid.dtype in ("uint8", "int8"))):
        return None
    codes = stored_codes(model, weights)
    if codes is None or codes.ndim < 2 or _is_depthwise(model, node, codes):
        return None
    if (weights.grid.dtype if weights.grid else codes.dtype.name) != "int8":
        return None
    has_rows = float_op(node.op) == "Conv" or model.attributes(node).get("transB")
    rows = np.moveaxis(codes, 1, -1).reshape(len(codes), -1) if has_rows else codes.swapaxes(-1, -2)
    pairs = np.abs(rows[..., :-1:2].astype(np.int16) + rows[..., 1::2])
    worst = 255 * int(pairs.max(initial=0))
    if worst <= _INT16_MAX:
        return None
    share = np.mean(pairs > _INT16_MAX // 255)
    return f"{100 * share:.2g}% of its weight pairs can exceed {_INT16_MAX:,}, the worst with {worst:,}."


HAZARDS = (
    Hazard(
        "invalid-scale",
        None,
        _invalid_scale,
        "No value survives a scale that is zero, infinite or NaN. Calibration met an infinity, as in a mask, "
        "or a constant tensor: leave this node in float, or calibrate on real data.",
        ERROR,
    ),
    Hazard(
        "unfolded-batchnorm",
        ("BatchNormalization",),
        _unfolded_batch_norm,
        "A BatchNorm left on its own magnifies the rounding of the layer before it. Fold it into that layer "
        "before quantizing, as onnxruntime's quant_pre_process does, unless your toolchain does so itself.",
    ),
    Hazard(
        "depthwise-one-scale",
        ("Conv",),
        _depthwise_under_one_scale,
        "Under one scale, the small channels of a depthwise convolution lose their precision. Quantize the "
        "weights per channel, or use cross-layer equalization.",
    ),
    Hazard(
        "bias-limit",
        (*LINEAR_OPS, "Add"),
        _bias_at_limit,
        "The bias was probably clipped, because the input's scale times the weights' is tiny, and the sum can "
        "overflow. Give those channels a larger weight scale, or keep this layer in float.",
    ),
    Hazard(
        "mask-scale",
        ("Add", "Sub", "Where"),
        _stretched_by_mask,
        "A mask's large negative value seems to have set the scale, which leaves few levels or none for the "
        "real scores. Keep this node and its Softmax in float, or mask with a small value such as -20.",
    ),
    Hazard(
        "concat-ranges",
        ("Concat",),
        _mixed_ranges,
        "One scale serves every part of a Concat, so the narrow part is rounded away, as scores are beside "
        "boxes. Keep it in float or 16 bits, or make its parts separate outputs.",
    ),
    Hazard(
        "dropped-relu",
        (*LINEAR_OPS, "Add", "Mul", "BatchNormalization"),
        _dropped_relu,
        "Quantizers drop a Relu where the range starts at zero. This range does not, so if the float model has "
        "a Relu here, negative values now pass. Keep the Relu, or quantize with an asymmetric range.",
    ),
    Hazard(
        "x86-saturation",
        ("Conv", "Gemm", "MatMul"),
        _saturation,
        "On x86 CPUs without VNNI, integer kernels add pairs of products in 16 bits, and full 8-bit weights can "
        "saturate them. For such CPUs, quantize with reduce_range=True or with uint8 weights. Other hardware "
        "is not affected.",
    ),
)
