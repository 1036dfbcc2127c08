"""What may cost a model accuracy, as far as its graph and weights show. Weights are read one at a time."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from tracediff.base.masks import MASK_LEVEL
from tracediff.diagnosis.checks.result import ERROR, WARNING, Finding
from tracediff.graph.ops import ACTIVATIONS, CONVERSIONS, LINEAR_OPS, MOVES, float_op
from tracediff.graph.packed_weights import WEIGHT_INPUTS
from tracediff.graph.quantized import Operand, QuantizedGraph
from tracediff.graph.topology import Node

_UNEVEN_CHANNELS = 2  # widest over narrowest; below this, one scale costs less than a bit
_UNEVEN_PARTS, _FEW_LEVELS = 10, 32
_MILDEST_MASK = -100  # as in Swin; it shows only beside a stored mask constant
_INT32_MAX, _INT16_MAX = 2**31 - 1, 2**15 - 1
_NAMED_AS_RELU = re.compile(
    r"(?<![a-z])(?<!leaky_)(?<!pre_)(?<!before_)(relu|clip)[\d_.:@]*(tmp|out|output)?[\d_]*(quantized)?$"
)
_BOUNDED = {"Sigmoid": 1.0, "HardSigmoid": 1.0, "Softmax": 1.0, "Tanh": 2.0}  # the width of their range


@dataclass(frozen=True)
class Hazard:
    code: str
    ops: tuple[str, ...] | None  # as float operators; None for all
    evidence: Callable[[QuantizedGraph, Node], str | None]
    advice: str
    severity: str = WARNING


def find_hazards(graph: QuantizedGraph, among: Sequence[Node] = ()) -> Iterator[Finding]:
    for hazard, node in product(HAZARDS, filter(graph.topology.operands, among or graph.topology.nodes)):
        if (hazard.ops is None or float_op(node.op) in hazard.ops) and (text := hazard.evidence(graph, node)):
            name = node.name or node.outputs[0]
            yield Finding(hazard.code, hazard.severity, name, node.outputs[0], text, hazard.advice)


def _check_scales(graph: QuantizedGraph, node: Node) -> str | None:
    written = None if node.op in CONVERSIONS else graph.output_params(node)
    activations = [o for o in graph.operands(node) if o.tensor in graph.topology.activations]
    model_inputs = [operand.params for operand in activations if graph.producer(operand.tensor) is None]
    for scale in (params.scale for params in [written, *model_inputs] if params):
        if (invalid := scale[~np.isfinite(scale) | (scale == 0)]).size:
            return f"It is quantized with a scale of {invalid.flat[0]:g}."
    return None


def _check_batch_norm(graph: QuantizedGraph, node: Node) -> str | None:
    source = graph.producer(node.inputs[0])
    if source and source.op == "Add" and len(graph.topology.operands(source)) == 1:  # a bias
        source = graph.producer(graph.topology.operands(source)[0])
    if source is None or float_op(source.op) not in LINEAR_OPS or len(graph.consumers(source)) != 1:
        return None
    rounded = ", whose output is rounded first" if graph.output_params(source) else ""
    return f"It follows the {source.op} {source.name or source.outputs[0]}{rounded}."


def _check_depthwise(graph: QuantizedGraph, node: Node) -> str | None:
    weights = graph.operands(node)[1]
    if graph.model.attributes(node).get("group", 1) == 1 or not (weights.params and weights.params.step):
        return None
    codes = graph.stored_codes(weights)
    if codes is None or not graph.is_depthwise(node, codes):
        return None
    reach = np.abs(codes.reshape(len(codes), -1) - weights.params.zero_point.flat[0]).max(axis=1)
    if reach.max() <= _UNEVEN_CHANNELS * reach.min() or reach.min() > 127:
        return None
    return (
        f"{len(reach)} channels share one scale: the largest reaches {reach.max():.0f} steps, the median "
        f"{np.median(reach):.0f} and the smallest {reach.min():.0f}."
    )


def _check_bias(graph: QuantizedGraph, node: Node) -> str | None:
    for bias in graph.operands(node)[1:]:
        codes = graph.stored_codes(bias) if bias.params and bias.params.dtype == "int32" else None
        # A quantizer that widens a weight scale to make the bias fit stops 0.01% short of the limit.
        if codes is not None and (pinned := np.abs(codes.astype(np.float64)) > _INT32_MAX * 0.99999).any():
            return f"The bias is at the limit of int32 in {pinned.sum()} of {pinned.size} channels."
    return None


def _check_mask(graph: QuantizedGraph, node: Node) -> str | None:
    params = graph.output_params(node, through=MOVES | {"Cast"})
    if not (params and params.limits and params.step) or params.limits[0] > _MILDEST_MASK * 0.9:
        return None
    low, high = params.limits
    stored = (_find_lowest_stored(graph, operand) for operand in graph.operands(node))
    adds_mask = any(lowest <= max(low / 2, MASK_LEVEL) for lowest in stored)
    is_mask_like = low <= MASK_LEVEL and (high < -low / 20 or _feeds_softmax(graph, node))
    if params.step < 0.1 or not (adds_mask or is_mask_like):
        return None
    return f"Its range is {low:.4g} to {high:.4g}, so one step is {params.step:.3g}."


def _find_lowest_stored(graph: QuantizedGraph, operand: Operand) -> float:
    codes = graph.stored_codes(operand)
    if codes is None or not codes.size:
        return 0.0
    return float((operand.params.dequantize(codes) if operand.params else codes).min())


def _feeds_softmax(graph: QuantizedGraph, node: Node) -> bool:
    readers = graph.consumers(node)
    moves = (reader for reader in readers if reader.op in MOVES | {"Cast"})
    return any(float_op(n.op) == "Softmax" for n in readers) or any(_feeds_softmax(graph, n) for n in moves)


def _check_concat(graph: QuantizedGraph, node: Node) -> str | None:
    params = graph.output_params(node, through=MOVES)
    widths = {o.tensor: width for o in graph.operands(node) if (width := _find_width(graph, o))}
    if not (params and params.limits and params.step and widths):
        return None
    name = min(widths, key=widths.__getitem__)
    whole, levels = params.limits[1] - params.limits[0], widths[name] / params.step
    if whole < _UNEVEN_PARTS * widths[name] or levels >= _FEW_LEVELS:
        return None
    source = graph.producer(name)
    return (
        f"Its range is {whole:.3g} wide with a step of {params.step:.3g}, but {source.outputs[0] if source else name} "
        f"spans only {widths[name]:.3g}, or {levels:.1f} steps."
    )


def _find_width(graph: QuantizedGraph, operand: Operand) -> float | None:
    """Find the narrowest known range of an activation. Its own may be that of the Concat that reads it."""
    if operand.tensor not in graph.topology.activations:
        return None
    source = graph.producer(operand.tensor, through=CONVERSIONS | MOVES)
    widths = [_BOUNDED.get(float_op(source.op))] if source else []
    for params in (operand.params, source and graph.output_params(source)):
        if params and params.limits:
            widths.append(params.limits[1] - params.limits[0])
    return min(filter(None, widths), default=None)


def _check_dropped_relu(graph: QuantizedGraph, node: Node) -> str | None:
    """Find a signed range under a Relu's name: a quantizer that drops a Relu gives its name to its input."""
    named = _NAMED_AS_RELU.search(node.outputs[0].lower())
    params = graph.output_params(node) if named else None
    if not (named and params and params.limits and params.step):
        return None
    low, high = params.limits
    is_kept = all(reader.op in ACTIVATIONS for reader in graph.consumers(node) or [node])
    could_be_relu = named[1] == "relu" or 1.1 < high < 6.1  # other Clips have symmetric bounds
    if low > -high / 2 or is_kept or not could_be_relu:
        return None
    return f"Its output {node.outputs[0]} is named like a Relu's, but has a range of {low:.3g} to {high:.3g}."


def _check_saturation(graph: QuantizedGraph, node: Node) -> str | None:
    """Find weights that can overflow on AVX2, which adds two neighbouring byte products in 16 bits."""
    data, weights = graph.operands(node)[:2]
    reads_bytes = data.params and data.params.dtype in ("uint8", "int8")
    if not (reads_bytes or node.op.endswith("Integer") or node.op in WEIGHT_INPUTS):
        return None
    codes = graph.stored_codes(weights)
    if codes is None or codes.ndim < 2 or graph.is_depthwise(node, codes):
        return None
    if (weights.params.dtype if weights.params else codes.dtype.name) != "int8":
        return None
    has_rows = graph.output_axis(node) == 0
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
        _check_scales,
        "No value survives a scale that is zero, infinite or NaN. Calibration met an infinity, as in a mask, "
        "or a constant tensor: leave this node in float, or calibrate on real data.",
        ERROR,
    ),
    Hazard(
        "unfolded-batchnorm",
        ("BatchNormalization",),
        _check_batch_norm,
        "A BatchNorm left on its own magnifies the rounding of the layer before it. Fold it into that layer "
        "before quantizing, as onnxruntime's quant_pre_process does, unless your toolchain does so itself.",
    ),
    Hazard(
        "depthwise-one-scale",
        ("Conv",),
        _check_depthwise,
        "Under one scale, the small channels of a depthwise convolution lose their precision. Quantize the "
        "weights per channel, or use cross-layer equalization.",
    ),
    Hazard(
        "bias-limit",
        (*LINEAR_OPS, "Add"),
        _check_bias,
        "The bias was probably clipped, because the input's scale times the weights' is tiny, and the sum can "
        "overflow. Give those channels a larger weight scale, or keep this layer in float.",
    ),
    Hazard(
        "mask-scale",
        ("Add", "Sub", "Where"),
        _check_mask,
        "A mask's large negative value seems to have set the scale, which leaves few levels or none for the "
        "real scores. Keep this node and its Softmax in float, or mask with a small value such as -20.",
    ),
    Hazard(
        "concat-ranges",
        ("Concat",),
        _check_concat,
        "One scale serves every part of a Concat, so the narrow part is rounded away, as scores are beside "
        "boxes. Keep it in float or 16 bits, or make its parts separate outputs.",
    ),
    Hazard(
        "dropped-relu",
        (*LINEAR_OPS, "Add", "Mul", "BatchNormalization"),
        _check_dropped_relu,
        "Quantizers drop a Relu where the range starts at zero. This range does not, so if the float model has "
        "a Relu here, negative values now pass. Keep the Relu, or quantize with an asymmetric range.",
    ),
    Hazard(
        "x86-saturation",
        ("Conv", "Gemm", "MatMul"),
        _check_saturation,
        "On x86 CPUs without VNNI, integer kernels add pairs of products in 16 bits, and full 8-bit weights can "
        "saturate them. For such CPUs, quantize with reduce_range=True or with uint8 weights. Other hardware "
        "is not affected.",
    ),
)
