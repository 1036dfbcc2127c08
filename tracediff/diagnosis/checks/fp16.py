"""What would overflow or vanish if a model ran in float16."""

import re
from collections.abc import Iterator

import numpy as np
from onnx import TensorProto

from tracediff.base.arrays import Array
from tracediff.base.levels import FLOAT16_MAX
from tracediff.base.masks import MASK_LEVEL
from tracediff.data.traces.statistics import TensorStats
from tracediff.diagnosis.checks.result import ERROR, WARNING, Finding
from tracediff.graph.model import Model
from tracediff.graph.ops import CONVERSIONS
from tracediff.graph.topology import Node

_OVERFLOWS, _VANISHES = 65520.0, 2.0**-25  # from here on, rounding gives infinity; up to here, zero
_FEW_VALUES = 16  # in a constant this small, every value matters
_NORM = re.compile(r"(?!Batch|.*Embed).*Norm(alization)?|ReduceL2")
_UNCENTRED = re.compile("RMS|Simplified|Lp|L2")
_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_ONLY_COMPARED = ("Clip", "Min", "Max", *_COMPARISONS)

_OVERFLOW = (
    "float16 ends at 65,504, and anything larger becomes infinity, then often NaN. Keep these nodes and the "
    "ones that read them in float32, or scale the values down."
)
_NEAR = "That is over half of float16's largest value, 65,504. Other inputs may overflow: keep it in float32."
_SQUARES = (
    "A kernel that computes them in float16 gives zeros or NaN. Check that the device's keeps float32 inside, "
    "or keep this node in float32."
)
_MASK = (
    "It looks like a mask. Some converters clamp it; a plain cast makes it -infinity, which gives NaN when "
    "multiplied by zero or when a whole row is masked. Use -10,000 instead."
)
_UNDERFLOW = (
    "float16 rounds anything below 3e-8 to zero, and a zero epsilon or divisor gives NaN. Raise an epsilon to "
    "1e-4 or so, or keep the node in float32."
)


def check_constants(model: Model) -> Iterator[Finding]:
    for name, tensor in model.stored.items():
        readers = [n for n in model.topology.consumers(name) if n.op not in (*CONVERSIONS, *_COMPARISONS)]
        is_wide = tensor.data_type in (TensorProto.FLOAT, TensorProto.DOUBLE)
        if readers and is_wide and (values := model.constant(name)) is not None:
            yield from _check_constant(name, values[np.isfinite(values) & (values != 0)], readers)
    for node in model.topology.nodes:
        epsilon = model.attributes(node).get("epsilon") if "Norm" in node.op else None
        if isinstance(epsilon, float) and 0 < epsilon <= _VANISHES:
            evidence = f"Its epsilon, {epsilon:.3g}, becomes zero."
            yield Finding("fp16-underflow", WARNING, node.name or None, node.outputs[0], evidence, _UNDERFLOW)


def _check_constant(name: str, values: Array, readers: list[Node]) -> Iterator[Finding]:
    node, sizes = readers[0].name or None, np.abs(values)
    large = np.unique(values[sizes >= _OVERFLOWS])
    if large.size and not all(reader.op in _ONLY_COMPARED for reader in readers):
        evidence = f"The constant {name} holds {max(large, key=abs):.4g}."
        if large.size == 1 and large[0] < 0:
            yield Finding("fp16-mask", WARNING, node, name, evidence, _MASK)
        else:
            yield Finding("fp16-overflow", ERROR, node, name, evidence, _OVERFLOW)
    lost = sizes[sizes <= _VANISHES]
    # Trained weights hold stray tiny values, which are lost without harm beside the others.
    if lost.size and (values.size <= _FEW_VALUES or lost.sum() > 0.01 * sizes.sum()):
        share = "which becomes" if values.size == 1 else f"and {lost.size:,} of its values become"
        evidence = f"The constant {name} holds {lost.max():.3g}, {share} zero."
        yield Finding("fp16-underflow", WARNING, node, name, evidence, _UNDERFLOW)


def check_tensors(model: Model, statistics: dict[str, TensorStats], masks: set[str]) -> Iterator[Finding]:
    """Find the tensors that overflow or nearly do, except for values handed on from the constants in `masks`."""
    topology, masked, overflowing = model.topology, set(masks), set()
    for node in topology.nodes:
        if masked.intersection(node.inputs):
            masked.update(n for n in node.outputs if n not in statistics or statistics[n].low <= MASK_LEVEL)
    for name in topology.activations:
        stats, producer = statistics.get(name), topology.producers.get(name)
        if stats is None or "float" not in stats.dtype:
            continue
        peak = max(0.0 if name in masked else min(stats.low, 0.0), max(stats.high, 0.0), key=abs)
        node_name = (producer.name or None) if producer else None
        has_overflowed = stats.dtype == "float16" and stats.infinities and not _holds_infinity(model, name)
        if abs(peak) >= _OVERFLOWS or has_overflowed:
            inherited = next((n for n in producer.inputs if n in overflowing), None) if producer else None
            origin = f"after {inherited} overflowed" if inherited else "and the overflow starts here"
            evidence = f"{name} reaches {'infinity' if has_overflowed else format(peak, '.4g')}, {origin}."
            overflowing.add(name)
            yield Finding("fp16-overflow", ERROR, node_name, name, evidence, _OVERFLOW)
        elif abs(peak) > FLOAT16_MAX / 2:
            yield Finding("fp16-headroom", WARNING, node_name, name, f"{name} reaches {peak:.5g}.", _NEAR)


def check_norms(model: Model, statistics: dict[str, TensorStats]) -> Iterator[Finding]:
    """Find the norms in one node whose squares overflow, which no tensor shows."""
    for node in model.topology.nodes:
        if not (_NORM.fullmatch(node.op) and (stats := statistics.get(node.inputs[0]))):
            continue
        size = max(-stats.low, stats.high)
        if not _UNCENTRED.search(node.op):  # the mean is taken away first
            size = min(size, stats.high - stats.low)
        if size >= _OVERFLOWS**0.5:
            evidence = (
                f"Inside this {node.op}, the squares of {node.inputs[0]} reach about {size * size:.3g}."
            )
            yield Finding("fp16-squares", WARNING, node.name or None, node.outputs[0], evidence, _SQUARES)


def _holds_infinity(model: Model, tensor: str) -> bool:
    """Whether a constant upstream is infinite, or as good as infinite, on purpose, as masks are."""
    nodes, _ = model.topology.upstream([tensor], ())
    small = (n for node in nodes for n in node.inputs if n in model.stored and len(model.stored[n].dims) < 2)
    values = (model.constant(name) for name in small)
    return any(v is not None and v.dtype.kind == "f" and (v <= -FLOAT16_MAX).any() for v in values)
