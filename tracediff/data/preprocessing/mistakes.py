"""Name a preprocessing mistake in the user's words, and give the right values in the toolchain's."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array
from tracediff.data.preprocessing.affine_fit import (
    LAYOUT_MISTAKES,
    AffineFit,
    measure_distance,
    preset_statistics,
)

Statistics = tuple[Array, Array]  # mean and std, in pixel units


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
