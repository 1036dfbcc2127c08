"""Recover the gains of an equalized model from its weights.

Equalization multiplies a layer's output channels by gains that a later layer divides out. Restoring either
layer alone from the float model would break the pair. A gain that nothing undoes is a fault, and is not kept.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tracediff.graph.ops import ACTIVATIONS, CONVERSIONS
from tracediff.graph.quantized import BIAS, WEIGHTS
from tracediff.graph.topology import Node, Topology
from tracediff.numerics.gains import fit_gains
from tracediff.numerics.metrics import snr_between
from tracediff.repair.counterparts import FloatCounterpart
from tracediff.support.arrays import Array

_PASSES_GAIN = {*CONVERSIONS, *ACTIVATIONS, "LeakyRelu", "PRelu", "Pad", "Flatten", "Reshape", "Identity"}
_PASSES_GAIN |= {"MaxPool", "AveragePool", "GlobalAveragePool", "ReduceMean"}
_CLEAR_DB = 6.0
_SLIGHT_DB = 3.0

Equalized = tuple[
    dict[Node, FloatCounterpart], dict[str, Array]
]  # and the gains of the tensors between the layers


def undo_equalization(topology: Topology, counterparts: Mapping[Node, FloatCounterpart]) -> Equalized:
    """The originals in the quantized model's own units."""
    layers, gains = dict[Node, FloatCounterpart](), dict[str, Array]()
    for node, counterpart in counterparts.items():
        if node in layers or not _is_linear(counterpart):
            continue
        scaled, gain = _with_fitted_gain(counterpart)
        if _weights_db(scaled) > _weights_db(counterpart) + _CLEAR_DB and (
            rest := _undone(topology, counterparts, node, gain)
        ):
            layers |= {node: scaled} | rest[0]
            gains |= rest[1]
    return dict(counterparts) | layers, gains


def _undone(
    topology: Topology, counterparts: Mapping[Node, FloatCounterpart], node: Node, gain: Array
) -> Equalized | None:
    """The later layers, if every path from `node` divides `gain` out again."""
    layers, gains = dict[Node, FloatCounterpart](), {node.outputs[0]: gain}
    if node.outputs[0] in topology.outputs:
        return None
    for reader in topology.consumers(node.outputs[0]):
        counterpart, passed = counterparts.get(reader), gain
        if counterpart and _is_linear(counterpart) and (spread := counterpart.per_input(gain)) is not None:
            undoing = replace(
                counterpart, exact={**counterpart.exact, WEIGHTS: counterpart.exact[WEIGHTS] / spread}
            )
            scaled, passed = _with_fitted_gain(undoing)
            if _weights_db(undoing) > max(
                _weights_db(scaled) - _CLEAR_DB, _weights_db(counterpart) + _SLIGHT_DB
            ):
                layers[reader] = undoing
                continue
            layers[reader] = scaled
        elif reader.op not in _PASSES_GAIN:
            return None
        if (rest := _undone(topology, counterparts, reader, passed)) is None:
            return None
        layers |= rest[0]
        gains |= rest[1]
    return layers, gains


def _is_linear(counterpart: FloatCounterpart) -> bool:
    return counterpart.axis is not None and WEIGHTS in counterpart.exact


def _weights_db(counterpart: FloatCounterpart) -> float:
    return snr_between(counterpart.stored[WEIGHTS].values, counterpart.exact[WEIGHTS])


def _with_fitted_gain(counterpart: FloatCounterpart) -> tuple[FloatCounterpart, Array]:
    gain = fit_gains(counterpart.exact[WEIGHTS], counterpart.stored[WEIGHTS].values, counterpart.axis or 0)
    gain = np.where(np.isfinite(gain) & (gain > 0), gain, 1).astype(np.float32)
    scaled = {
        place: values * (gain if place == BIAS else counterpart.per_output(gain))
        for place, values in counterpart.exact.items()
    }
    return replace(counterpart, exact=scaled), gain
