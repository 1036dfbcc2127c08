"""Name the cause of a layer's own error. Each test gives one sentence of evidence, or None."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from tracediff.arrays import Array
from tracediff.diff.advice import ADVICE
from tracediff.diff.align import reorderings
from tracediff.diff.anatomy import WEIGHTED_OPS
from tracediff.diff.replay import without_gain
from tracediff.diff.specimen import Specimen
from tracediff.errors import counted
from tracediff.metrics import channel_rows, energy, snr_between, snr_db

HEALTHY = {"rounding", "rescaled"}

_MOST = 0.7  # the share of the error that a cause must explain
_NEARLY_ALL = 0.9
_NEGLIGIBLE_DB = 60.0
_COARSE_DB = 20.0
_FEW_LEVELS = 40


@dataclass(frozen=True)
class Finding:
    cause: str
    evidence: str
    advice: str


def finding(cause: str, evidence: str, advice: str | None = None) -> Finding:
    return Finding(cause, evidence, ADVICE[advice or cause])


def diagnose(layer: Specimen) -> Finding:
    with np.errstate(all="ignore"):
        return next(found for test in _TESTS if (found := test(layer)))


def _overflow(layer: Specimen) -> Finding | None:
    broken = ~np.isfinite(layer.error) & ~(np.isnan(layer.actual) & np.isnan(layer.expected))
    if broken.any():
        largest = np.abs(layer.expected[np.isfinite(layer.expected)]).max(initial=0)
        return finding(
            "overflow",
            f"{broken.sum():,} of {broken.size:,} values turn NaN or infinite here, from finite inputs; "
            f"in float they reach {largest:.4g}.",
        )
    if not np.isfinite(layer.expected).all():  # both sides agree on these, as on a mask of -inf
        usable = np.isfinite(layer.expected)
        layer.expected, layer.actual = np.where(usable, layer.expected, 0), np.where(usable, layer.actual, 0)
        layer.error = layer.actual - layer.expected
    step = layer.grid.step
    for span in (256 * step, 65536 * step) if step else ():
        turns = np.rint(layer.error / span)
        wrapped = (turns != 0) & ~layer.pinned
        is_exact = energy((layer.error - turns * span)[wrapped]) < wrapped.sum() * (span / 50) ** 2
        if is_exact and energy(layer.error[wrapped]) > _MOST * energy(layer.error):
            return finding(
                "overflow", f"{wrapped.sum():,} values wrap around, by multiples of {span:.4g}.", "wrap"
            )
    return None


def _negligible(layer: Specimen) -> Finding | None:
    snr = snr_db(energy(layer.expected), energy(layer.error))
    if snr < _NEGLIGIBLE_DB or _faint_snr_db(layer) < _NEGLIGIBLE_DB:
        return None
    return finding("rounding", f"The layer's own error is {snr:.0f} dB below its signal.")


def _kernel(layer: Specimen) -> Finding | None:
    clipping, rounding, rest = layer.energies
    if not layer.unfused or rest < max(rounding, clipping / 10):
        return None
    unfused = layer.unfused(layer.tensor, layer.views)
    if unfused is None or layer.rows(unfused).shape != layer.actual.shape:
        return None
    before, after = (
        snr_between(layer.expected, layer.actual),
        snr_between(layer.expected, layer.rows(unfused)),
    )
    if after < before + 3:
        return None
    evidence = f"The layer reads {before:.1f} dB as deployed, but {after:.1f} dB when its nodes run unfused"
    weights = layer.weights
    is_int8 = weights and weights.grid and weights.grid.dtype == "int8"
    if layer.can_saturate and (is_int8 if layer.anatomy else {"Conv", "Gemm", "MatMul"} & set(layer.ops)):
        evidence += ": on x86 without VNNI, uint8 x int8 products saturate a 16-bit sum."
        return finding("kernel", evidence, "saturation")
    return finding("kernel", evidence + ".")


def _layout(layer: Specimen) -> Finding | None:
    view = layer.views[0]
    if view.expected is None or snr_between(view.expected, view.actual) > 10:
        return None
    for how, values in reorderings(view.expected, view.actual, layer.axis):
        if (snr := snr_between(values.ravel(), view.actual.ravel())) > 20:
            return finding("layout", f"The values match float to {snr:.0f} dB {how}.")
    return None


def _shift(layer: Specimen) -> Finding | None:
    """One constant for the whole tensor. It moves the range too, so it is tested before clipping."""
    shift = float(np.median(layer.error[layer.free])) if layer.free.sum() >= 8 else 0.0
    if abs(shift) <= 0.75 * (layer.grid.step or 0) or energy(layer.error) < 2 * layer.energies[1]:
        return None
    share = layer.explained_by(layer.expected + shift)
    if share < _NEARLY_ALL:
        return None
    steps = f" ({shift / layer.grid.step:+.0f} steps)" if layer.grid.step else ""
    evidence = f"Every value is off by {shift:+.3g}{steps}, which explains {share:.0%} of this layer's error."
    return finding("offset", evidence, "zero point")


def _clipping(layer: Specimen) -> Finding | None:
    clipping, rounding, rest = layer.energies
    grid = layer.grid
    if clipping <= max(rounding, rest) or (grid.low == grid.high and not grid.is_declared):
        return None
    # A wrong gain or offset also drives values to the ends, but then the rest are wrong too.
    inner_snr = snr_db(energy(layer.expected[~layer.pinned]), rest)
    if inner_snr < 6 and rest > 4 * rounding:
        return None
    return finding(
        "clipping",
        f"{_percent(layer.pinned.mean())} of the values are pinned at the ends of the range {grid.low:.3g} to "
        f"{grid.high:.3g}, where float gives {layer.expected.min():.3g} to {layer.expected.max():.3g}; "
        f"that is {clipping / energy(layer.error):.0%} of this layer's error.",
    )


def _step(layer: Specimen) -> Finding | None:
    """Rounding explains the error. What is left to decide is whether the step suits the signal."""
    grid, (clipping, rounding, rest) = layer.grid, layer.energies
    if not grid.step or rest + clipping > 2 * rounding:
        return None
    snr = snr_db(energy(layer.expected), rounding)
    used = round((max(layer.expected.max(), 0) - min(layer.expected.min(), 0)) / grid.step) + 1
    if _faint_snr_db(layer) < min(_COARSE_DB, snr - 10) and layer.faint:
        small = layer.faint.of(layer.views[0].reference)
        lost = np.mean(layer.faint.of(layer.views[0].actual) == 0)
        evidence = (
            f"One step of {grid.step:.3g} serves values up to {np.abs(layer.expected).max():.3g} and others "
            f"that stay below {np.abs(small).max():.3g}, {lost:.0%} of which become zero."
        )
        return finding("coarse", evidence, "mixed ranges")
    is_sliver = grid.is_declared and used < (grid.levels or 0) / 16
    if snr < _COARSE_DB or (used < _FEW_LEVELS and snr < 30) or (is_sliver and snr < 45):
        of = f" of {grid.levels:,}" if grid.is_declared else ""
        typical = np.sqrt(np.mean(np.square(layer.expected)))
        evidence = f"The step is {grid.step:.3g} for values of RMS {typical:.3g}, so they span only"
        if used >= _FEW_LEVELS and not is_sliver:
            evidence = f"Outliers set a step of {grid.step:.3g} for values of RMS {typical:.3g}, which span"
        return finding("coarse", f"{evidence} {used:,}{of} levels, and rounding alone gives {snr:.1f} dB.")
    return _rounding(layer)


def _rounding(layer: Specimen) -> Finding | None:
    """Up to 0.7 steps is what healthy layers show, with the rounding of their weights."""
    step, rms = layer.grid.step, np.sqrt(np.mean(np.square(layer.error)))
    if not step or rms > 0.7 * step:
        return None
    return finding(
        "rounding", f"The RMS error is {rms / step:.2f} steps of {step:.3g}; rounding alone gives 0.29."
    )


def _weights(layer: Specimen) -> Finding | None:
    weights = layer.weights
    if weights is None:
        return None
    snr = snr_between(weights.original, weights.stored)
    original, stored = (channel_rows(values, weights.axis) for values in (weights.original, weights.stored))
    # Zeroed or rescaled rows have their own causes, unless they are simply smaller than one step.
    step = float(np.abs(stored[stored != 0]).min(initial=np.inf))
    zeroed = ~stored.any(axis=1) & (np.abs(original).max(axis=1) > step)
    intact = snr_between(original[~zeroed], stored[~zeroed])
    regained = snr_between(original, without_gain(original, stored, 0))
    if (
        (zeroed.any() and intact > snr + 10)
        or (regained > snr + 10 and original.shape[1] > 1)
        or not stored.any()
    ):
        return None
    share = layer.explained_by(layer.in_float(swapped=[weights]))
    if share < 0.5:
        return None
    is_per_tensor = weights.grid is not None and weights.grid.scale.size == 1
    return finding(
        "weights",
        f"The stored weights{' share one scale and' * is_per_tensor} match the float ones to {snr:.1f} dB, "
        f"which explains {share:.0%} of this layer's error.",
    )


def _bias(layer: Specimen) -> Finding | None:
    bias = layer.anatomy and layer.anatomy.bias(layer.tensor)
    if not bias or (snr := snr_between(bias.original, bias.stored)) > _COARSE_DB:
        return None
    share = layer.explained_by(layer.in_float(swapped=[bias]))
    state = f"matches the float one to only {snr:.1f} dB" if bias.stored.any() else "is zero or missing"
    evidence = f"The stored bias {state}, which explains {share:.0%} of this layer's error."
    return finding("offset", evidence) if share >= _MOST else None


def _dynamic_input(layer: Specimen) -> Finding | None:
    """Dynamic quantization rounds what a layer reads, to 256 levels between its extremes."""
    theirs = layer.anatomy.nodes(layer.tensor)[1] if layer.anatomy else []
    given = {name: values for name, values in layer.views[0].inputs.items() if values.dtype.kind == "f"}
    if len(given) != 1 or not any(node.op == "DynamicQuantizeLinear" for node in theirs):
        return None
    ((name, values),) = given.items()
    steps = [(max(v.inputs[name].max(), 0) - min(v.inputs[name].min(), 0)) / 255 or 1 for v in layer.views]
    feeds = [
        v.inputs | {name: np.rint(v.inputs[name] / s) * s} for v, s in zip(layer.views, steps, strict=True)
    ]
    share = layer.explained_by(layer.in_float(feeds))
    typical = np.sqrt(np.mean(np.square(values)))
    evidence = (
        f"Its input is quantized at run time, with a step of {steps[0]:.3g} for values of RMS {typical:.3g}, "
        f"which explains {share:.0%} of this layer's error."
    )
    if share < 0.5:
        return None
    is_coarse = steps[0] > typical / 6 or snr_between(layer.expected, layer.actual) < _COARSE_DB
    return finding("coarse", evidence, "dynamic") if is_coarse else finding("rounding", evidence)


def _dead(layer: Specimen) -> Finding | None:
    share = energy(layer.error[layer.dead]) / energy(layer.error)
    if share < _MOST:
        return None
    return finding(
        "dead",
        f"{layer.dead.sum()} of {counted(len(layer.dead), 'channel')} are constant where float varies, "
        f"which is {share:.0%} of this layer's error.",
    )


def _per_channel(layer: Specimen) -> Finding | None:
    """One constant or one factor per channel, whichever leaves less."""
    free, live = layer.free, layer.free.any(axis=1)
    expected, error = layer.expected * free, layer.error * free
    if energy(layer.error[live]) < 0.1 * energy(layer.error):
        return None
    offsets = error.sum(axis=1) / np.maximum(free.sum(axis=1), 1)
    gains = 1 + np.nan_to_num((error * expected).sum(axis=1) / np.square(expected).sum(axis=1))
    overall = 1 + (error * expected).sum() / energy(expected)
    rounding = energy(layer.rounding * free)

    def share(left: Array, fitted: int) -> float:
        spare = free.sum() - fitted  # each fitted number explains one value for nothing
        excess = energy(error) - rounding
        return min(1.0, 1 - (energy(left) * free.sum() / spare - rounding) / excess) if spare >= 8 else 0.0

    if energy(error) < 2 * rounding:
        return None
    by_overall = share(error - (overall - 1) * expected, 1)
    by_offset = share((error - offsets[:, np.newaxis]) * free, live.sum())
    by_gain = share(error - (gains[:, np.newaxis] - 1) * expected, live.sum())
    if by_overall >= max(_NEARLY_ALL, by_gain - 0.02, by_offset - 0.02):
        return finding(
            "gain", f"Every value is {overall:.3g} times float's: {by_overall:.0%} of this layer's error."
        )
    # Rounded weights also shift channels, so a layer that has any must be explained almost wholly.
    needed = _NEARLY_ALL if WEIGHTED_OPS.intersection(layer.ops) and not layer.weights else _MOST
    if by_offset < needed and by_gain < _NEARLY_ALL:
        return None
    cause, values, best = ("offset", offsets, by_offset) if by_offset >= by_gain else ("gain", gains, by_gain)
    return finding(
        cause,
        f"One {'constant' if cause == 'offset' else 'factor'} per channel, from {values[live].min():.3g} to "
        f"{values[live].max():.3g}, explains {best:.0%} of this layer's error.",
    )


def _attribute(layer: Specimen, surely: bool = True) -> Finding | None:
    clipping, rounding, rest = layer.energies
    changed = (
        rest > clipping + rounding and layer.anatomy and layer.anatomy.changed_attribute(layer.tensor, surely)
    )
    snr = snr_between(layer.expected, layer.actual)
    return (
        finding("unexplained", f"The layer reads {snr:.1f} dB, and {changed}.", "attribute")
        if changed
        else None
    )


def _unexplained(layer: Specimen) -> Finding:
    snr = snr_db(energy(layer.expected), energy(layer.error))
    negative = layer.actual < -(layer.grid.step or 0)
    if layer.ops[-1:] in (["Relu"], ["Clip"]) and layer.expected.min() >= 0:
        share = energy(layer.error[negative]) / energy(layer.error)
        if share > _MOST:
            evidence = f"{negative.mean():.0%} of the values are negative, although the layer ends in a Relu."
            return finding("unexplained", evidence, "lost relu")
    advice = None
    if WEIGHTED_OPS.intersection(layer.ops) and not layer.weights:
        advice = "possible saturation" if layer.can_saturate and not layer.anatomy else "unexplained weights"
    evidence = f"The layer reads {snr:.1f} dB, and no step, range, offset or gain accounts for that."
    return finding("unexplained", evidence, advice)


def _faint_snr_db(layer: Specimen) -> float:
    view, part = layer.views[0], layer.faint
    if part is None or view.expected is None:
        return np.inf
    return snr_between(part.of(view.expected), part.of(view.actual))


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else f"{100 * share:.1g}%"


# The first test that holds names the cause.
_TESTS: tuple[Callable[[Specimen], Finding | None], ...] = (
    _overflow,
    _negligible,
    _kernel,
    _attribute,
    _layout,
    _shift,
    _clipping,
    _step,
    _weights,
    _bias,
    _dynamic_input,
    _per_channel,
    _dead,
    _rounding,
    partial(_attribute, surely=False),
    _unexplained,
)
