"""Notice normalised values fed to a model that normalises by itself. Both sides would be wrong alike."""

import numpy as np

from tracediff.errors import warn
from tracediff.graph.model import Model
from tracediff.graph.ops import CONVERSIONS
from tracediff.graph.quantized import QuantizedGraph
from tracediff.support.arrays import Tensors, is_numeric

_PASSES = {"Cast", "Transpose", "Identity", "Gather", *CONVERSIONS}
_PIXEL_SIZED = (32, 300)  # a mean or a std in pixel units
_LARGEST_NORMALISED = 8.0


def warn_if_normalised_twice(model: Model, feed: Tensors) -> None:
    for name, values in feed.items():
        if not (is_numeric(values) and values.ndim >= 3 and values.size and _expects_pixels(model, name)):
            continue
        low, high = float(values.min()), float(values.max())
        if low < high and (low < 0 or high < _LARGEST_NORMALISED):
            warn(
                "normalised-twice",
                f"{model.path.name} normalises its input {name} by itself and expects 0-255 pixels, but was fed "
                f"{low:.3g} to {high:.3g}: these look already normalised. Use --preprocess raw, or "
                "--candidate-preprocess raw if only the candidate does this.",
            )


def _expects_pixels(model: Model, tensor: str) -> bool:
    """Whether the first arithmetic on `tensor` subtracts, or divides by, something of a pixel's size."""
    readers = model.topology.consumers(tensor)
    if len(readers) != 1:
        return False
    (node,) = readers
    if node.op in _PASSES:
        return _expects_pixels(model, node.outputs[0])
    if node.op not in ("Sub", "Add", "Div", "Mul"):
        return False
    stored = [found.values for found in QuantizedGraph(model).stored_operands(node)]
    if len(stored) != 1 or stored[0].size > 4:
        return False
    with np.errstate(divide="ignore"):
        sizes = np.abs(stored[0].astype(np.float64)) ** (-1 if node.op == "Mul" else 1)
    return bool(((sizes > _PIXEL_SIZED[0]) & (sizes < _PIXEL_SIZED[1])).all()) or (
        node.op in ("Sub", "Add") and _expects_pixels(model, node.outputs[0])
    )
