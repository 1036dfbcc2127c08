"""The tests for causes, in order. Each gives a Finding or None, and the first that holds names the cause."""

from collections.abc import Callable
from functools import partial

from tracediff.diff.causes import experiments, levels, patterns
from tracediff.diff.causes.finding import Diagnosis
from tracediff.diff.causes.layer_error import LayerError
from tracediff.diff.causes.weights import fitted_weights

_TESTS: tuple[Callable[[LayerError], Diagnosis | None], ...] = (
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


def diagnose(layer: LayerError) -> Diagnosis:
    return next(found for test in _TESTS if (found := test(layer)))
