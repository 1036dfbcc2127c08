"""Tell wrong weights from traces alone: their error is a linear function of what the layer reads."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tracediff.diff.causes.finding import Diagnosis, finding
from tracediff.diff.causes.layer_error import NEARLY_ALL, LayerError
from tracediff.graph.topology import Node
from tracediff.numerics.metrics import energy
from tracediff.support.arrays import Array

_CHANNELS = 6  # those with most error stand for the rest
_MOST_WEIGHTS = 600  # for one channel
_MOST_POSITIONS = 3000


def fitted_weights(layer: LayerError) -> Diagnosis | None:
    """Where the stored weights are not at hand, fit the change in them that would give this error."""
    weighted = [node for node in layer.nodes if node.op in ("Conv", "MatMul", "Gemm")]
    if layer.weights or len(weighted) != 1 or weighted[0].inputs[0] not in layer.views[0].inputs:
        return None
    errors = np.square(layer.error * layer.free).sum(axis=1)
    if errors.sum() < 0.2 * energy(layer.error):
        return None
    excess = by_weights = by_affine = 0.0
    for channel in np.argsort(-errors)[:_CHANNELS]:
        operands = _operands(layer, weighted[0], channel)
        used = np.flatnonzero(layer.free[channel])
        used = used[:: len(used) // _MOST_POSITIONS + 1]
        if operands is None or len(operands) != layer.error.shape[1] or len(used) < 2 * operands.shape[1] + 8:
            continue
        error, rounding = layer.error[channel, used], energy(layer.rounding[channel, used])
        excess += energy(error) - rounding
        by_weights += _unexplained(error, operands[used]) - rounding
        by_affine += _unexplained(error, layer.replayed[channel, used, np.newaxis]) - rounding
    # A gain or an offset is linear too, so the weights must explain what those cannot.
    if not (0 < 0.03 * excess < by_affine and by_weights < min((1 - NEARLY_ALL) * excess, by_affine / 4)):
        return None
    share = min(1.0, 1 - by_weights / excess)
    evidence = (
        f"A change in the weights, fitted to the traces, explains {share:.0%} of the worst channels' error."
    )
    return finding("weights", evidence)


def _unexplained(error: Array, operands: Array) -> float:
    """The energy that a least-squares fit leaves, corrected for the numbers that it was free to choose."""
    design = np.column_stack([operands, np.ones(len(error))])
    gram = design.T @ design
    ridge = 1e-9 * np.trace(gram) * np.eye(len(gram))  # inputs that never vary would make it singular
    left = error - design @ np.linalg.solve(gram + ridge, design.T @ error)
    return energy(left) * len(error) / (len(error) - design.shape[1])


def _operands(layer: LayerError, node: Node, channel: int) -> Array | None:
    """For each value of the channel, the inputs that its weights multiply."""
    inputs = [view.inputs[node.inputs[0]] for view in layer.views]
    weights = layer.model.stored.get(node.inputs[1])
    if weights is None or not all(np.isfinite(values).all() for values in inputs):
        return None
    if node.op != "Conv":
        width = inputs[0].shape[-1]
        return np.concatenate([x.reshape(-1, width) for x in inputs]) if width <= _MOST_WEIGHTS else None
    outputs, depth, *kernel = weights.dims
    if len(kernel) != 2 or np.prod(weights.dims[1:]) > _MOST_WEIGHTS:
        return None
    given = {item.name: list(item.ints) or [item.i] for item in layer.model.node_proto(node).attribute}
    top, left, bottom, right = given.get("pads", [0] * 4)
    (stride_y, stride_x), (gap_y, gap_x) = given.get("strides", [1, 1]), given.get("dilations", [1, 1])
    first = channel // (outputs // given.get("group", [1])[0]) * depth
    patches = []
    for values in inputs:
        padded = np.pad(values[:, first : first + depth], [(0, 0), (0, 0), (top, bottom), (left, right)])
        reach = np.minimum(((kernel[0] - 1) * gap_y + 1, (kernel[1] - 1) * gap_x + 1), padded.shape[2:])
        windows = sliding_window_view(padded, tuple(reach), (2, 3))[
            :, :, ::stride_y, ::stride_x, ::gap_y, ::gap_x
        ]
        by_position = windows.transpose(0, 2, 3, 1, 4, 5)
        patches.append(by_position.reshape(np.prod(by_position.shape[:3]), -1))
    return np.concatenate(patches)
