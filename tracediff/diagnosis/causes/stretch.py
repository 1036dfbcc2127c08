"""Say what stretched a tensor's range, so that its step is too coarse for the values that matter."""

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array, subsample
from tracediff.base.errors import first_few
from tracediff.base.masks import find_signal
from tracediff.base.metrics import channel_rows
from tracediff.diagnosis.causes.layer_error import LayerError
from tracediff.graph.ops import MOVES
from tracediff.graph.topology import Topology

_MAGNIFIERS = {"Log", "Sqrt", "Reciprocal"}
_MOST_OUTLIER_CHANNELS = 0.05
_MOST_PROBABILITIES = 1 << 20


def describe_stretch(layer: LayerError, tensor: str, values: Array, step: float) -> str:
    """`values` are those of `tensor`, the layer's result or its input, on the worst sample. Empty if nothing did."""
    topology, real = layer.model.topology, layer.samples[0].real
    if topology.op(topology.origin(tensor, MOVES)) == "Softmax" and real is None:
        values = (
            subsample(values, _MOST_PROBABILITIES)[np.newaxis]
            if values.size > _MOST_PROBABILITIES
            else values
        )
    sizes = np.abs(np.where(find_signal(values), values, 0))
    peak, vanishing = sizes.max(initial=0), (sizes < step / 2) & (sizes > 0)
    real_peak = (sizes * real).max() if real is not None and real.shape[:-1] == sizes.shape[:-1] else peak
    if real_peak * thresholds.STRETCH < peak:
        return (
            f"Padding stretches the range: it reaches {peak:.3g}, and the real tokens only {real_peak:.3g}."
        )
    if topology.op(topology.origin(tensor, MOVES)) == "Softmax" and vanishing.any():
        return (
            f"{vanishing.mean():.0%} of the probabilities round to zero, though together they hold "
            f"{sizes[vanishing].sum() / sizes.sum():.0%} of the weight."
        )
    if tensor == layer.tensor and layer.shares_input_scale and "AveragePool" in layer.ops:
        return f"The pool keeps its input's scale, though its averages reach only {peak:.3g}."
    reach = (
        max(-layer.levels.low, layer.levels.high)
        if layer.levels.is_declared and tensor == layer.tensor
        else 0
    )
    if max(peak, np.abs(layer.replayed).max()) * thresholds.STRETCH < reach:
        source = (
            "Another row of the table" if layer.ops == ["Gather"] else "An outlier in the calibration data"
        )
        return f"{source} may have stretched the range: it reaches {reach:.3g}, and these values only {peak:.3g}."
    readers = _find_readers(topology, tensor)
    if "Sigmoid" in readers and values.min() < -thresholds.STRETCH * thresholds.SIGMOID_FLAT:
        return (
            f"The background stretches the range: it reaches {values.min():.3g}, though the Sigmoid that follows is "
            f"flat below {-thresholds.SIGMOID_FLAT:g}."
        )
    if (magnifiers := readers & _MAGNIFIERS) and vanishing.any():
        return f"{vanishing.mean():.0%} of the values round to zero, and the {min(magnifiers)} after magnifies those."
    channels = channel_rows(sizes, topology.channel_axis(tensor))
    peaks = channels.max(axis=1, initial=0)
    usual = np.quantile(peaks, 1 - _MOST_OUTLIER_CHANNELS, method="lower")
    if channels.shape[1] > 1 and usual * thresholds.STRETCH < peak and usual:
        outliers = np.flatnonzero(peaks > usual * thresholds.STRETCH)
        return (
            f"Outlier channels ({first_few(outliers[np.argsort(-peaks[outliers])], 3)}) stretch the range: they "
            f"reach {peak:.3g}, and 95% of the {len(peaks)} channels stay below {usual:.3g}."
        )
    if 0 < (most := np.quantile(subsample(sizes, 100_000), 0.99)) * thresholds.STRETCH < peak:
        return (
            f"Outliers stretch the range: they reach {peak:.3g}, and 99% of the values stay below {most:.3g}."
        )
    return ""


def _find_readers(topology: Topology, tensor: str, depth: int = 4) -> set[str]:
    """The operators that read a tensor, looking past moves and cheap arithmetic."""
    readers = topology.consumers(tensor) if depth else []
    passing = (node for node in readers if node.op in MOVES | {"Concat", "Add", "Mul", "Pow", "Clip", "Cast"})
    return {node.op for node in readers}.union(
        *(_find_readers(topology, n.outputs[0], depth - 1) for n in passing)
    )
