"""Notice ranges that are wrong all over the model."""

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array, subsample
from tracediff.base.levels import Levels, find_levels
from tracediff.base.metrics import energy
from tracediff.graph.ops import QUANTIZERS
from tracediff.measure.paired_traces import PairedTraces
from tracediff.measure.sample_chunk import LayerValues, SampleChunk

_LEAST_VALUES = 64
_SAMPLED = 20_000


def find_calibration_mismatch(paired: PairedTraces, sample: int) -> str | None:
    """A sentence, if the reference's values overrun or barely enter the ranges of many layers."""
    model = paired.sides.candidate_model
    if model and not any(node.op in QUANTIZERS for node in model.topology.nodes):
        return None  # float, dynamic or weight-only: nothing was calibrated
    quantized, clipped, slivers = np.sum(
        [paired.apply(count_symptoms, c, sample) for c in paired.setup.chunks], 0
    )
    for count, symptom in ((clipped, "clip"), (slivers, "use only a sliver of their range")):
        if count >= max(thresholds.LEAST_MISCALIBRATED_LAYERS, thresholds.WIDESPREAD_SHARE * quantized):
            return (
                f"{count} of {quantized} quantized layers {symptom}, so the calibration data does not look like "
                "these inputs, or was preprocessed differently."
            )
    return None


def count_symptoms(chunk: SampleChunk) -> Array:
    """Count the layers that are quantized, that clip, and that use a sliver of their range."""
    counts = np.zeros(3, int)
    for name in chunk.tensors:
        layer = None if name in chunk.setup.rescaled else chunk.read_layer(name)
        if layer is None or layer.reference.dtype.kind != "f" or layer.reference.size < _LEAST_VALUES:
            continue
        declared = chunk.sides.declared_params(chunk.setup.pairs[name])
        levels = find_levels(subsample(layer.candidate, _SAMPLED), declared)
        if levels.step and 0 < (span := np.ptp(layer.reference)) < np.inf:
            least = thresholds.UNUSED_RANGE * ((levels.is_declared and levels.levels) or 256)
            counts += 1, _clips(layer, levels), span / levels.step < least
    return counts


def _clips(layer: LayerValues, levels: Levels) -> bool:
    """A range that is only the extremes seen also shrinks after a fault, so there the replay must overrun it."""
    values, least = (
        (layer.reference, thresholds.CLIPPED_ENERGY)
        if levels.is_declared
        else (layer.replayed, thresholds.CLIPPED_REPLAY_ENERGY)
    )
    if values is None:
        return False
    values, margin = subsample(values, _SAMPLED), levels.step or 0
    return energy(values - values.clip(levels.low - margin, levels.high + margin)) > least * energy(values)
