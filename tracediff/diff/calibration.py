"""Notice ranges that are wrong all over the model."""

import numpy as np

from tracediff.diff.bench import Bench
from tracediff.diff.grid import grid_of

_WIDESPREAD = 0.4  # of the quantized layers
_LEAST_LAYERS = 4
_CLIPPED = 0.02  # of the signal's energy
_SLIVER = 1 / 6


def calibration_mismatch(bench: Bench, sample: int) -> str | None:
    """A sentence, if the reference's values overrun or barely enter the ranges of many layers."""
    quantized = clipped = slivers = 0
    for name in bench.pairs:
        view = bench.view(name, sample)
        if (
            view is None
            or name in bench.rescaled
            or view.reference.dtype.kind != "f"
            or view.reference.size < 64
        ):
            continue
        stride = view.reference.size // 20_000 | 1
        ours, theirs = view.reference.ravel()[::stride].astype(np.float64), view.candidate.ravel()[::stride]
        grid = grid_of(theirs, bench.declared(name))
        if not grid.step or not np.isfinite(ours).all() or np.ptp(ours) == 0:
            continue
        quantized += 1
        clipped += np.sum((ours - ours.clip(grid.low, grid.high)) ** 2) > _CLIPPED * np.sum(ours**2) and (
            grid.is_declared or np.isin(theirs[theirs != 0], [grid.low, grid.high]).mean() > 0.005
        )
        levels = (grid.levels if grid.is_declared else None) or 256
        slivers += np.ptp(view.reference) / grid.step < _SLIVER * levels
    for count, symptom in ((clipped, "clip"), (slivers, "use only a sliver of their range")):
        if count >= max(_LEAST_LAYERS, _WIDESPREAD * quantized):
            return (
                f"{count} of {quantized} quantized layers {symptom}, so the calibration data does not look like "
                "these inputs: calibrate again on real samples, with the same preprocessing."
            )
    return None
