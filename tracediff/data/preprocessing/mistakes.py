"""Fit how one picture was made from another, name the mistake, and give the right values in the toolchain's words.

Arrays here are channels x height x width.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tracediff.base import thresholds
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

Statistics = tuple[Array, Array]  # mean and std, in pixel units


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


def _join(values: Array, digits: int = 6) -> str:
    return ", ".join(f"{value:.{digits}g}" for value in values)


# By the candidate's kind: its words for a mean and a std, and for swapping channels.
_TERMS: dict[str, tuple[Callable[[Array, Array], str], str]] = {
    "openvino": (lambda m, s: f"mean {_join(m)} and scale {_join(s)}", "reverse the input channels"),
    "tidl": (lambda m, s: f"input_mean {_join(m)} and input_scale {_join(1 / s)}", "swap the channels"),
    "rknn": (lambda m, s: f"mean_values {_join(m)} and std_values {_join(s)}", "swap the channels"),
}
_PLAIN_TERMS = (lambda m, s: f"mean {_join(m)} and std {_join(s)}", "swap the channels")


@dataclass(frozen=True)
class Mistake:
    text: str  # completes "The input is wrong: ..."
    apply: Callable[[Array, Array], Statistics]  # from the right mean and std to those that take effect
    is_repeated_step: bool = False


NO_MISTAKE = Mistake("", lambda m, s: (m, s))
MISSING_DIVISION = Mistake(
    "the division by 255 is missing (mean and std in 0-1 units meet 0-255 pixels)",
    lambda m, s: (m / 255, s / 255),
)
DIVIDED_TWICE = Mistake(
    "it is divided by 255 twice (0-1 pixels meet mean and std in 0-255 units)",
    lambda m, s: (m * 255, s * 255),
    True,
)
NORMALISED_TWICE = Mistake("it is normalised twice", lambda m, s: (m + m * s, s * s), True)
TOO_LARGE = Mistake("it is 255 times too large", lambda m, s: (m, s / 255))
TOO_SMALL = Mistake("it is divided by 255 once too often", lambda m, s: (m, s * 255))


def list_mistakes(channels: int) -> list[Mistake]:
    """The catalogue of normalisation mistakes. Of two that fit, the earlier is named."""
    presets = preset_statistics(channels)
    raw = presets.pop("raw")

    def replacing(text: str, other: Statistics) -> Mistake:
        return Mistake(text, lambda m, s: other)

    def repeating(text: str, other: Statistics) -> Mistake:
        return Mistake(text, lambda m, s: (m + other[0] * s, s * other[1]), True)

    mistakes = [
        NO_MISTAKE,
        MISSING_DIVISION,
        DIVIDED_TWICE,
        NORMALISED_TWICE,
        replacing("it is not normalised at all (raw 0-255 pixels)", raw),
        *(replacing(f"it has the {name} normalisation", other) for name, other in presets.items()),
        TOO_LARGE,
        TOO_SMALL,
        Mistake("the mean is not subtracted", lambda m, s: (0 * m, s)),
        Mistake("it is not divided by the std", lambda m, s: (m, s**0)),
        Mistake("it is multiplied by the std instead of divided", lambda m, s: (m, 1 / s)),
        Mistake("the mean is in 0-1 units, but the pixels are 0-255", lambda m, s: (m / 255, s)),
        Mistake(
            "it is normalised twice, the second time in 0-1 units",
            lambda m, s: (m + m * s / 255, s * s / 255),
            True,
        ),
    ]
    for name, other in presets.items():
        text = f"it has the {name} mean and std in 0-1 units, with no division by 255"
        mistakes.append(replacing(text, MISSING_DIVISION.apply(*other)))
        mistakes.append(repeating(f"it is normalised twice, the second time as {name}", other))
    return mistakes


def find_mistake(fit: AffineFit, right: Statistics | None) -> Mistake | None:
    """Find the mistake that gives this gain and offset, which may be NO_MISTAKE. None if no known one does."""
    if right is None:
        unit = (np.zeros_like(fit.gain), np.ones_like(fit.gain))
        gains = {mistake: 1 / mistake.apply(*unit)[1] for mistake in (NO_MISTAKE, TOO_LARGE, TOO_SMALL)}
        near = (m for m, g in gains.items() if np.allclose((fit.offset / g, fit.gain / g), unit, atol=0.03))
        return next(near, None)
    # Channels may be swapped before the statistics are applied, or after.
    steps = (1, -1) if fit.layout_change.swapped else (1,)
    mean, std = (values[:: steps[-1]] for values in right)
    with np.errstate(all="ignore"):
        used = (mean - fit.offset * std / fit.gain, std / fit.gain)
        distances = {}
        for mistake in list_mistakes(len(mean)):
            m, s = mistake.apply(*right)
            distances[mistake] = min(measure_distance((m[::step], s[::step]), used) for step in steps)
    limit = min(thresholds.SAME_STATISTICS, min(distances.values()) + 0.004)
    return next((mistake for mistake, distance in distances.items() if distance < limit), None)


def find_preset(used: Statistics, mistake: Mistake = NO_MISTAKE) -> str | None:
    """Find the preset that `mistake` turns into the `used` statistics, in either channel order."""
    presets, (mean, std) = preset_statistics(len(used[0])), used
    distances = {
        name: min(measure_distance(mistake.apply(*right), (mean[::step], std[::step])) for step in (1, -1))
        for name, right in presets.items()
    }
    nearest = min(distances, key=distances.__getitem__)
    return nearest if distances[nearest] < thresholds.SAME_STATISTICS else None


def explain_fit(fit: AffineFit, right: Statistics | None, toolchain: str) -> tuple[str, str] | None:
    """Say what is wrong with the candidate's input and what to do. None if nothing is."""
    statistics_in, swap = _TERMS.get(toolchain, _PLAIN_TERMS)
    layout_change, mistake = fit.layout_change, find_mistake(fit, right)
    problems, remedies = [], []
    if mistake is None:
        gain, offset = (_join(values.round(6), digits=3) for values in (fit.gain, fit.offset))
        problems.append(f"its channels are the reference's times {gain}, plus {offset}")
    elif mistake is not NO_MISTAKE:
        problems.append(mistake.text)
    if problems and right:
        once = ", once" if mistake and mistake.is_repeated_step else ""
        remedies.append(f"apply {statistics_in(*right)} to 0-255 pixels{once}")
    elif problems:
        remedies.append("normalise it as the reference's is")
    if layout_change.swapped:
        problems.append("its channels are swapped (BGR against RGB)")
        remedies.append(swap)
    if layout_change.layout in LAYOUT_MISTAKES:
        problems.append(LAYOUT_MISTAKES[layout_change.layout])
        remedies.append("transpose the data instead of reshaping it")
    remedy = ", and ".join(remedies)
    return (", and ".join(problems), f"{remedy[0].upper()}{remedy[1:]}.") if problems else None
