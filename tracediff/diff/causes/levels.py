"""Causes in a tensor's range and step."""

import numpy as np

from tracediff.diff.causes.finding import Diagnosis, finding
from tracediff.diff.causes.layer_error import MOST, POOR_DB, LayerError
from tracediff.numerics.metrics import energy, snr_between, snr_db

_NEGLIGIBLE_DB = 60.0
_FEW_LEVELS = 40


def overflow(layer: LayerError) -> Diagnosis | None:
    broken = ~np.isfinite(layer.candidate) & ~np.isfinite(layer.error) & ~np.isnan(layer.replayed)
    if broken.any():
        largest = np.abs(layer.replayed[np.isfinite(layer.replayed)]).max(initial=0)
        return finding(
            "overflow",
            f"{broken.sum():,} of {broken.size:,} values turn NaN or infinite here, from finite inputs; "
            f"in float they reach {largest:.4g}.",
        )
    if (cut := np.isinf(layer.replayed) & np.isfinite(layer.candidate)).any():
        evidence = f"{cut.sum():,} values that are infinite in float, as in a mask, read {layer.candidate[cut][0]:.4g}."
        return finding("clipping", evidence, "mask")
    layer.keep_finite()
    step = layer.grid.step
    for span in (256 * step, 65536 * step) if step else ():
        turns = np.rint(layer.error / span)
        wrapped = (turns != 0) & ~layer.pinned
        is_exact = energy((layer.error - turns * span)[wrapped]) < wrapped.sum() * (span / 50) ** 2
        if is_exact and energy(layer.error[wrapped]) > MOST * energy(layer.error):
            return finding(
                "overflow", f"{wrapped.sum():,} values wrap around, by multiples of {span:.4g}.", "wrap"
            )
    return None


def negligible(layer: LayerError) -> Diagnosis | None:
    snr = snr_db(energy(layer.replayed), energy(layer.error))
    if snr < _NEGLIGIBLE_DB or _faint_snr_db(layer) < _NEGLIGIBLE_DB:
        return None
    return finding("rounding", f"The layer's own error is {snr:.0f} dB below its signal.")


def clipped(layer: LayerError) -> Diagnosis | None:
    clipping, rounding, rest = layer.energies
    grid = layer.grid
    if clipping <= max(rounding, rest) or (grid.low == grid.high and not grid.is_declared):
        return None
    # A wrong gain or offset also drives values to the ends, but then the rest are wrong too.
    inner_snr = snr_db(energy(layer.replayed[~layer.pinned]), rest)
    if inner_snr < 6 and rest > 4 * rounding:
        return None
    return finding(
        "clipping",
        f"{_percent(layer.pinned.mean())} of the values are pinned at the ends of the range {grid.low:.3g} to "
        f"{grid.high:.3g}, where float gives {layer.replayed.min():.3g} to {layer.replayed.max():.3g}; "
        f"that is {clipping / energy(layer.error):.0%} of this layer's error.",
    )


def step_size(layer: LayerError) -> Diagnosis | None:
    """Rounding explains the error. What is left to decide is whether the step suits the signal."""
    grid, (clipping, rounding, rest) = layer.grid, layer.energies
    if not grid.step or rest + clipping > 2 * rounding:
        return None
    snr = snr_db(energy(layer.replayed), rounding)
    used = round((max(layer.replayed.max(), 0) - min(layer.replayed.min(), 0)) / grid.step) + 1
    if _faint_snr_db(layer) < min(POOR_DB, snr - 10) and layer.faint:
        small = layer.faint.of(layer.views[0].reference)
        lost = np.mean(layer.faint.of(layer.views[0].unscaled) == 0)
        evidence = (
            f"One step of {grid.step:.3g} serves values up to {np.abs(layer.replayed).max():.3g} and others "
            f"that stay below {np.abs(small).max():.3g}, {lost:.0%} of which become zero."
        )
        return finding("coarse", evidence, "mixed ranges")
    is_sliver = grid.is_declared and used < (grid.levels or 0) / 16
    if snr < POOR_DB or (used < _FEW_LEVELS and snr < 30) or (is_sliver and snr < 45):
        of = f" of {grid.levels:,}" if grid.is_declared else ""
        typical = np.sqrt(np.mean(np.square(layer.replayed)))
        evidence = f"The step is {grid.step:.3g} for values of RMS {typical:.3g}, so they span only"
        if used >= _FEW_LEVELS and not is_sliver:
            evidence = f"Outliers set a step of {grid.step:.3g} for values of RMS {typical:.3g}, which span"
        return finding("coarse", f"{evidence} {used:,}{of} levels, and rounding alone gives {snr:.1f} dB.")
    return near_rounding(layer)


def near_rounding(layer: LayerError) -> Diagnosis | None:
    """Up to 0.7 steps is what healthy layers show, with the rounding of their weights."""
    step, rms = layer.grid.step, np.sqrt(np.mean(np.square(layer.error)))
    if not step or rms > 0.7 * step:
        return None
    return finding(
        "rounding", f"The RMS error is {rms / step:.2f} steps of {step:.3g}; rounding alone gives 0.29."
    )


def _faint_snr_db(layer: LayerError) -> float:
    view, part = layer.views[0], layer.faint
    if part is None or view.replayed is None:
        return np.inf
    return snr_between(part.of(view.replayed), part.of(view.unscaled))


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else f"{100 * share:.1g}%"
