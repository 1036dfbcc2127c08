"""Name a preprocessing mistake in the user's words, and give the right values in the toolchain's."""

from collections.abc import Callable

import numpy as np

from tracediff.preprocessing.affine_fit import (
    NCHW_AS_NHWC,
    NHWC_AS_NCHW,
    TRANSPOSED,
    AffineFit,
    distance,
    preset_statistics,
)
from tracediff.support.arrays import Array

Statistics = tuple[Array, Array]  # mean and std, in pixel units

_CLOSE = 0.02
_LAYOUTS = {
    NHWC_AS_NCHW: "NHWC data is read as NCHW",
    NCHW_AS_NHWC: "NCHW data is read as NHWC",
    TRANSPOSED: "height and width are swapped",
}


def listed(values: Array, separator: str = ", ", digits: int = 6) -> str:
    return separator.join(f"{value:.{digits}g}" for value in values)


# By the candidate's kind: its words for a mean and a std, and for swapping channels.
_TERMS: dict[str, tuple[Callable[[Array, Array], str], str]] = {
    "openvino": (lambda m, s: f"mean {listed(m)} and scale {listed(s)}", "reverse the input channels"),
    "tidl": (lambda m, s: f"input_mean {listed(m)} and input_scale {listed(1 / s)}", "swap the channels"),
    "rknn": (lambda m, s: f"mean_values {listed(m)} and std_values {listed(s)}", "swap the channels"),
}
_PLAIN_TERMS = (lambda m, s: f"mean {listed(m)} and std {listed(s)}", "swap the channels")


def known_mistakes(right: Statistics) -> dict[str, Statistics]:
    """What each mistake makes of the right statistics. The empty name is no mistake."""
    mean, std = right
    presets = preset_statistics(len(mean))
    mistakes = {
        "": right,
        "the division by 255 is missing (mean and std in 0-1 units meet 0-255 pixels)": (
            mean / 255,
            std / 255,
        ),
        "it is divided by 255 twice (0-1 pixels meet mean and std in 0-255 units)": (mean * 255, std * 255),
        "it is normalised twice": (mean + mean * std, std * std),
        "it is not normalised at all (raw 0-255 pixels)": presets["raw"],
        **{f"it has the {name} normalisation": other for name, other in presets.items() if name != "raw"},
        "it is 255 times too large": (mean, std / 255),
        "it is divided by 255 once too often": (mean, std * 255),
        "the mean is not subtracted": (0 * mean, std),
        "it is not divided by the std": (mean, std**0),
        "it is multiplied by the std instead of divided": (mean, 1 / std),
        "the mean is in 0-1 units, but the pixels are 0-255": (mean / 255, std),
        "it is normalised twice, the second time in 0-1 units": (mean + mean * std / 255, std * std / 255),
    }
    for name, (other_mean, other_std) in presets.items():
        if name != "raw":
            mistakes[f"it has the {name} mean and std in 0-1 units, with no division by 255"] = (
                other_mean / 255,
                other_std / 255,
            )
            mistakes[f"it is normalised twice, the second time as {name}"] = (
                mean + other_mean * std,
                std * other_std,
            )
    return mistakes


def name_scaling(relation: AffineFit, right: Statistics | None) -> str | None:
    """The mistake in gain and offset: "" for none, None if it has no name."""
    swapped = relation.layout_change.swapped
    if right is None:
        unit = (np.zeros_like(relation.gain), np.ones_like(relation.gain))
        factors = {"": 1, "it is 255 times too large": 255, "it is divided by 255 once too often": 1 / 255}
        fits = (
            n
            for n, f in factors.items()
            if np.allclose((relation.offset / f, relation.gain / f), unit, atol=0.03)
        )
        return next(fits, None)
    mean, std = (values[::-1] if swapped else values for values in right)
    with np.errstate(all="ignore"):
        used = (mean - relation.offset * std / relation.gain, std / relation.gain)
        distances = {
            # Channels may be swapped before the statistics are applied, or after.
            name: min(distance((m[::step], s[::step]), used) for step in ((1, -1) if swapped else (1,)))
            for name, (m, s) in known_mistakes(right).items()
        }
    least = min(distances.values())
    return next((name for name, far in distances.items() if far < min(_CLOSE, least + 0.004)), None)


def explain(relation: AffineFit, right: Statistics | None, toolchain: str) -> tuple[str, str] | None:
    """What is wrong with the candidate's input and what to do, or None if nothing is."""
    statistics_in, swap = _TERMS.get(toolchain, _PLAIN_TERMS)
    layout_change, scaling = relation.layout_change, name_scaling(relation, right)
    problems, remedies = [], []
    if scaling is None:
        gain, offset = (listed(values.round(6), digits=3) for values in (relation.gain, relation.offset))
        problems.append(f"its channels are the reference's times {gain}, plus {offset}")
    elif scaling:
        problems.append(scaling)
    if problems and right:
        once = ", once" if "twice" in problems[0] else ""
        remedies.append(f"apply {statistics_in(*right)} to 0-255 pixels{once}")
    elif problems:
        remedies.append("normalise it as the reference's is")
    if layout_change.swapped:
        problems.append("its channels are swapped (BGR against RGB)")
        remedies.append(swap)
    if layout_change.layout in _LAYOUTS:
        problems.append(_LAYOUTS[layout_change.layout])
        remedies.append("transpose the data instead of reshaping it")
    remedy = ", and ".join(remedies)
    return (", and ".join(problems), f"{remedy[0].upper()}{remedy[1:]}.") if problems else None
