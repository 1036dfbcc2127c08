"""Injection: add one layer's own error to an otherwise exact float run."""

from dataclasses import dataclass

import numpy as np

from tracediff.arrays import Array, Tensors
from tracediff.diff.bench import Bench, View
from tracediff.diff.gauges import Readings
from tracediff.diff.survey import Survey
from tracediff.errors import TracediffError
from tracediff.graph.model import Model
from tracediff.graph.surgery import error_name, extracted, injected
from tracediff.metrics import energy
from tracediff.runners.session import Session

_STAGES = 6  # the model is run in this many parts, so that those before a suspect need not run again
_MASK = 1e30  # values beyond this are attention masks, not signal
_STILL_MASKED = -20.0  # as good as a mask, to a Softmax


@dataclass(frozen=True)
class _Stage:
    session: Session
    suspects: frozenset[str]


class Injector:
    def __init__(self, bench: Bench, model: Model, survey: Survey, suspects: list[str]) -> None:
        self._bench, self._gauges = bench, survey.gauges
        topology = model.topology
        types = {name: survey.layers[name].dtype for name in survey.layers if name in topology.producers}
        stage_of = {
            name: topology.place(topology.producers[name]) * _STAGES // len(topology.nodes) for name in types
        }
        points = {name: types[name] for name in suspects if name in types}
        self._no_errors = {error_name(name): np.zeros((), dtype) for name, dtype in points.items()}
        self._exact: tuple[int, Tensors] | None = None
        self._stages: list[_Stage] = []
        needed = {gauge.tensor for gauge in survey.gauges}
        for stage in reversed(range(_STAGES)):
            outputs = [name for name in types if stage_of[name] == stage and name in needed]
            if outputs:
                part = extracted(
                    model, outputs, {name: types[name] for name in types if stage_of[name] < stage}
                )
                own = {name: dtype for name, dtype in points.items() if stage_of[name] == stage}
                self._stages.insert(
                    0, _Stage(Session(injected(part, own, outputs), bench.options), frozenset(own))
                )
                needed.update(part.topology.inputs)

    def read(self, tensor: str, sample: int) -> Readings | None:
        """What the layer's own error does to each gauge."""
        view = self._bench.view(tensor, sample)
        if view is None or view.expected is None:
            return None
        if self._exact is None or self._exact[0] != sample:
            self._exact = (sample, self._run(self._bench.feed(sample) | self._no_errors, 0))
        exact, error = self._exact[1], _error_on_exact_inputs(view, view.expected)
        if tensor in self._bench.topology.inputs:
            change, first = {tensor: np.asarray(exact[tensor] + error)}, 0
        else:
            holders = (place for place, stage in enumerate(self._stages) if tensor in stage.suspects)
            change, first = {error_name(tensor): error}, next(holders, len(self._stages))
        try:
            damaged = self._run(exact | change, first)
        except TracediffError:
            return None  # the error drove an index or a shape out of range
        gauges = (gauge for gauge in self._gauges if gauge.tensor in exact)
        return {gauge: gauge.read(exact[gauge.tensor], damaged[gauge.tensor]) for gauge in gauges}

    def _run(self, values: Tensors, first: int) -> Tensors:
        for stage in self._stages[first:]:
            values = values | stage.session.run(values)
        return values


def _error_on_exact_inputs(view: View, expected: Array) -> Array:
    """The own error that the layer would have made without the error that it inherited.

    Where it clips, the reference is clipped in its place. Otherwise a layer would be blamed for clipping wild
    inputs, or for clipping values that the next activation discards anyway.
    """
    reference, actual = view.reference, view.actual.astype(view.reference.dtype, copy=False)
    error = np.where(actual == expected, 0, actual - expected)
    low, high = actual.min(initial=np.inf), actual.max(initial=-np.inf)
    masked = (reference < -_MASK) & (actual < _STILL_MASKED)
    if np.isfinite([low, high]).all():
        error[masked] = 0
        floor, ceiling = (expected < low) & (actual == low), (expected > high) & (actual == high)
        elsewhere = _mean_square(error[~(floor | ceiling)])
        # Rounding also leaves values just beyond the extremes, as in a layer that reads clipped ones.
        clips_low, clips_high = (
            low < high and np.count_nonzero(end) > 1 and _mean_square(error[end]) > 9 * elsewhere
            for end in (floor, ceiling)
        )
        error[(floor & clips_low) | (ceiling & clips_high)] = 0
        swelling = energy(expected) / (energy(reference) or np.inf)
        if 2 < swelling < np.inf:
            error /= swelling**0.5
        clipped = reference.clip(low if clips_low else -np.inf, high if clips_high else np.inf)
        error += np.nan_to_num(clipped - reference)
    error[masked] = 0
    return error


def _mean_square(errors: Array) -> float:
    return energy(errors) / (int(np.count_nonzero(errors)) or 1)
