"""Notice ranges that are wrong all over the model."""

import numpy as np

from tracediff.diff.paired_traces import LayerValues, PairedTraces
from tracediff.numerics.levels import Levels, find_levels
from tracediff.numerics.metrics import energy
from tracediff.support.arrays import Array

_WIDESPREAD = 0.4  # of the quantized layers
_LEAST_LAYERS = 4
_LEAST_VALUES = 64
_SAMPLED = 20_000
_SLIVER = 1 / 6  # of the levels


def calibration_mismatch(paired: PairedTraces, sample: int) -> str | None:
    """A sentence, if the reference's values overrun or barely enter the ranges of many layers."""
    quantized = clipped = slivers = 0
    for name in paired.pairs:
        view = None if name in paired.rescaled else paired.view(name, sample)
        if view is None or view.reference.dtype.kind != "f" or view.reference.size < _LEAST_VALUES:
            continue
        grid, span = find_levels(_thinned(view.candidate), paired.declared(name)), np.ptp(view.reference)
        if grid.step and 0 < span < np.inf:
            quantized += 1
            clipped += _clips(view, grid)
            slivers += span / grid.step < _SLIVER * ((grid.is_declared and grid.levels) or 256)
    for count, symptom in ((clipped, "clip"), (slivers, "use only a sliver of their range")):
        if count >= max(_LEAST_LAYERS, _WIDESPREAD * quantized):
            return (
                f"{count} of {quantized} quantized layers {symptom}, so the calibration data does not look like "
                "these inputs: calibrate again on real samples, with the same preprocessing."
            )
    return None


def _clips(view: LayerValues, grid: Levels) -> bool:
    """A range that is only the extremes seen also shrinks after a fault, so there the replay must overrun it."""
    values, least = (view.reference, 0.02) if grid.is_declared else (view.replayed, 0.002)
    if values is None:
        return False
    values, margin = _thinned(values), grid.step or 0
    return energy(values - values.clip(grid.low - margin, grid.high + margin)) > least * energy(values)


def _thinned(values: Array) -> Array:
    return values.ravel()[:: values.size // _SAMPLED | 1]
