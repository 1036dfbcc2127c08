"""Recover the gains of an equalized model from its weights.

Equalization multiplies a layer's output channels by gains that a later layer divides out. Restoring either
layer alone from the float model would break the pair. A gain that nothing undoes is a fault, and is not kept.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tracediff.arrays import Array
from tracediff.graph.quantization import CONVERSIONS
from tracediff.graph.topology import Node, Topology
from tracediff.metrics import channel_rows, snr_between
from tracediff.repair.originals import BIAS, WEIGHTS, Original
from tracediff.repair.qdq import ACTIVATIONS

_PASSES_GAIN = {*CONVERSIONS, *ACTIVATIONS, "LeakyRelu", "PRelu", "Pad", "Flatten", "Reshape", "Identity"}
_PASSES_GAIN |= {"MaxPool", "AveragePool", "GlobalAveragePool", "ReduceMean"}
_CLEAR_DB = 6.0
_SLIGHT_DB = 3.0

Equalized = tuple[dict[Node, Original], dict[str, Array]]  # and the gains of the tensors between the layers


def equalized(topology: Topology, originals: Mapping[Node, Original]) -> Equalized:
    """The originals in the quantized model's own units."""
    layers, gains = dict[Node, Original](), dict[str, Array]()
    for node, original in originals.items():
        if node in layers or not _is_linear(original):
            continue
        scaled, gain = _with_fitted_gain(original)
        if _weights_db(scaled) > _weights_db(original) + _CLEAR_DB and (
            rest := _undone(topology, originals, node, gain)
        ):
            layers |= {node: scaled} | rest[0]
            gains |= rest[1]
    return dict(originals) | layers, gains


def _undone(
    topology: Topology, originals: Mapping[Node, Original], node: Node, gain: Array
) -> Equalized | None:
    """The later layers, if every path from `node` divides `gain` out again."""
    layers, gains = dict[Node, Original](), {node.outputs[0]: gain}
    if node.outputs[0] in topology.outputs:
        return None
    for reader in topology.consumers(node.outputs[0]):
        original, passed = originals.get(reader), gain
        if original and _is_linear(original) and (spread := original.per_input(gain)) is not None:
            undoing = replace(original, exact={**original.exact, WEIGHTS: original.exact[WEIGHTS] / spread})
            scaled, passed = _with_fitted_gain(undoing)
            if _weights_db(undoing) > max(
                _weights_db(scaled) - _CLEAR_DB, _weights_db(original) + _SLIGHT_DB
            ):
                layers[reader] = undoing
                continue
            layers[reader] = scaled
        elif reader.op not in _PASSES_GAIN:
            return None
        if (rest := _undone(topology, originals, reader, passed)) is None:
            return None
        layers |= rest[0]
        gains |= rest[1]
    return layers, gains


def _is_linear(original: Original) -> bool:
    return original.axis is not None and WEIGHTS in original.exact


def _weights_db(original: Original) -> float:
    return snr_between(original.stored[WEIGHTS].values, original.exact[WEIGHTS])


def _with_fitted_gain(original: Original) -> tuple[Original, Array]:
    exact, stored = (
        channel_rows(values, original.axis or 0)
        for values in (original.exact[WEIGHTS], original.stored[WEIGHTS].values)
    )
    with np.errstate(all="ignore"):
        gain = (exact * stored).sum(axis=1) / np.square(exact).sum(axis=1)
    gain = np.where(np.isfinite(gain) & (gain > 0), gain, 1)
    scaled = {
        place: values * (gain if place == BIAS else original.per_output(gain))
        for place, values in original.exact.items()
    }
    return replace(original, exact=scaled), gain
