"""Fit how one picture tensor was made from another. Arrays here are channels x height x width."""

from dataclasses import dataclass

import numpy as np

from tracediff.base.arrays import Array, subsample
from tracediff.base.metrics import energy, snr_db
from tracediff.data.inputs.images import PRESETS

AS_IS, NHWC_AS_NCHW, NCHW_AS_NHWC, TRANSPOSED = "as is", "NHWC as NCHW", "NCHW as NHWC", "transposed"
LAYOUT_MISTAKES = {
    NHWC_AS_NCHW: "NHWC data is read as NCHW",
    NCHW_AS_NHWC: "NCHW data is read as NHWC",
    TRANSPOSED: "height and width are swapped",
}

_LEAST_FIT_DB = 20.0
_CLEARLY_BETTER_DB = 3.0


@dataclass(frozen=True)
class LayoutChange:
    layout: str = AS_IS
    swapped: bool = False  # RGB against BGR

    @classmethod
    def list_all(cls, channels: int) -> list["LayoutChange"]:
        """List each mistake in layout and channel order, starting with none."""
        if channels == 1:
            return [cls(), cls(TRANSPOSED)]
        return [cls(layout, swap) for layout in (AS_IS, *LAYOUT_MISTAKES) for swap in (False, True)]

    def apply(self, picture: Array, gain: Array | float = 1.0, offset: Array | float = 0.0) -> Array:
        """Swap the channels, scale and shift each, then mistake the layout."""
        channels, height, width = picture.shape
        values = picture[::-1] if self.swapped else picture
        values = values * np.reshape(gain, (-1, 1, 1)) + np.reshape(offset, (-1, 1, 1))
        if self.layout == NCHW_AS_NHWC:
            return values.reshape(height, width, channels).transpose(2, 0, 1)
        order = {AS_IS: (0, 1, 2), NHWC_AS_NCHW: (1, 2, 0), TRANSPOSED: (0, 2, 1)}[self.layout]
        return values.transpose(order).reshape(picture.shape)


@dataclass(frozen=True, eq=False)
class AffineFit:
    """target = layout_change.apply(source, gain, offset), with a gain and an offset per channel."""

    layout_change: LayoutChange
    gain: Array
    offset: Array
    fit_db: float  # the target's variation against what the fit leaves


def choose_simplest(fits: list[AffineFit]) -> AffineFit:
    """Choose the first fit that is about as good as the best: in a grey picture, swapped channels fit too."""
    best = min(100.0, max(fit.fit_db for fit in fits))
    return next(fit for fit in fits if fit.fit_db > best - _CLEARLY_BETTER_DB)


def fit_affine(source: Array, target: Array) -> AffineFit | None:
    """Fit the change that turns `source` into `target`, up to rounding and clipping. None if there is none."""
    if source.shape != target.shape or not (np.isfinite(source).all() and np.isfinite(target).all()):
        return None
    source, target = source.astype(np.float64), target.astype(np.float64)
    fit = choose_simplest([_fit(source, target, option) for option in LayoutChange.list_all(len(source))])
    levels = np.unique(subsample(target, 20_000)).size
    # A target with a few levels is mostly rounding, so no fit can be close.
    return fit if fit.fit_db >= min(_LEAST_FIT_DB, max(6.0, 20 * np.log10(levels / 3))) else None


def _fit(source: Array, target: Array, layout_change: LayoutChange) -> AffineFit:
    moved = layout_change.apply(source)
    channel = LayoutChange(layout_change.layout).apply(np.zeros_like(source), 0, np.arange(len(source)))
    free = (target > target.min()) & (target < target.max())  # the ends may be clipped
    gain, offset = np.ones(len(source)), np.zeros(len(source))
    for index in range(len(source)):
        chosen = channel == index
        usable = chosen & free if np.unique(target[chosen & free][:4096]).size > 8 else chosen
        x, y = moved[usable], target[usable]
        if x.var() > 0:
            gain[index] = np.mean((x - x.mean()) * (y - y.mean())) / x.var()
        offset[index] = y.mean() - gain[index] * x.mean()
    fitted = layout_change.apply(source, gain, offset).clip(target.min(), target.max())
    variation = sum(energy(target[channel == i] - target[channel == i].mean()) for i in range(len(source)))
    fit_db = snr_db(variation, energy(target - fitted)) if variation else 0.0
    return AffineFit(layout_change, gain, offset, fit_db)


def measure_distance(first: tuple[Array, Array], second: tuple[Array, Array]) -> float:
    """Measure how far apart two (mean, std) put black and white, as a share of the first one's range."""
    ends = np.array([[0.0], [255.0]])
    right, other = ((ends - mean) / std for mean, std in (first, second))
    # Where the range is tiny beside its offset, as after normalising twice, the offset sets the precision.
    reach = np.maximum(np.abs(right[1] - right[0]), np.abs(right).max(axis=0) / 4)
    std_ratio = np.abs(np.log(np.abs(first[1] / second[1]))).max()
    return float(max((np.abs(right - other) / reach).max(), std_ratio / 10))


def preset_statistics(channels: int) -> dict[str, tuple[Array, Array]]:
    return {
        name: (np.resize(mean, channels), np.resize(std, channels))
        for name, (mean, std) in PRESETS.items()
        if len(mean) in (1, channels)
    }


def likely_preset(picture: Array) -> tuple[str, bool] | None:
    """Guess the preset that made `picture`, and say if that is certain: undoing it gives whole pixel values."""
    possible = {}
    for name, (mean, std) in preset_statistics(len(picture)).items():
        pixels = LayoutChange().apply(picture.astype(np.float64), std, mean)
        if pixels.min() > -0.5 and pixels.max() < 255.5:
            possible[name] = pixels
    widest_first = sorted(possible, key=lambda name: -np.ptp(possible[name]))
    for name in widest_first:
        if np.abs(possible[name] - np.rint(possible[name])).max() < 0.02 and np.ptp(possible[name]) > 8:
            return name, True
    return (widest_first[0], False) if widest_first and np.ptp(possible[widest_first[0]]) > 160 else None
