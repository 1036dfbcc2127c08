"""The tests for causes, in order. Each gives a Finding or None, and the first that holds names the cause."""

from collections.abc import Callable
from functools import partial

from tracediff.diff.causes import experiments, levels, patterns
from tracediff.diff.causes.finding import Finding
from tracediff.diff.causes.regression import fitted_weights
from tracediff.diff.causes.specimen import Specimen

_TESTS: tuple[Callable[[Specimen], Finding | None], ...] = (
    levels.overflow,
    levels.negligible,
    experiments.kernel,
    experiments.attribute,
    patterns.layout,
    patterns.uniform_shift,
    levels.clipped,
    levels.step_size,
    experiments.stored_weights,
    experiments.stored_bias,
    experiments.dynamic_input,
    patterns.lost_relu,
    fitted_weights,
    patterns.gain_or_offset,
    patterns.dead_channels,
    levels.near_rounding,
    partial(experiments.attribute, surely=False),
    patterns.unexplained,
)


def diagnose(layer: Specimen) -> Finding:
    return next(found for test in _TESTS if (found := test(layer)))
