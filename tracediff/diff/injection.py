"""Injection: add one layer's own error to an otherwise exact float run."""

from dataclasses import dataclass

import numpy as np

from tracediff.diff.measure import ComparisonStats
from tracediff.diff.output_metrics import MetricSums
from tracediff.diff.paired_traces import LayerValues, PairedTraces
from tracediff.errors import TracediffError
from tracediff.graph.model import Model
from tracediff.graph.rewrite import add_error_inputs, error_name, extract_part
from tracediff.numerics.metrics import energy
from tracediff.runners.session import Session
from tracediff.support.arrays import Array, Tensors

_STAGES = 6  # the model is run in this many parts, so that those before a suspect need not run again
_MASK = 1e30  # values beyond this are attention masks, not signal
_STILL_MASKED = -20.0  # as good as a mask, to a Softmax


@dataclass(frozen=True)
class _Stage:
    session: Session
    suspects: frozenset[str]


class Injector:
    def __init__(
        self, paired: PairedTraces, model: Model, stats: ComparisonStats, suspects: list[str]
    ) -> None:
        self._bench, self._gauges = paired, stats.metrics
        topology = model.topology
        types = {name: stats.layers[name].dtype for name in stats.layers if name in topology.producers}
        stage_of = {
            name: topology.place(topology.producers[name]) * _STAGES // len(topology.nodes) for name in types
        }
        points = {name: types[name] for name in suspects if name in types}
        self._no_errors = {error_name(name): np.zeros((), dtype) for name, dtype in points.items()}
        self._exact: tuple[int, Tensors] | None = None
        self._stages: list[_Stage] = []
        needed = {metric.tensor for metric in stats.metrics}
        for stage in reversed(range(_STAGES)):
            outputs = [name for name in types if stage_of[name] == stage and name in needed]
            if outputs:
                part = extract_part(
                    model, outputs, {name: types[name] for name in types if stage_of[name] < stage}
                )
                own = {name: dtype for name, dtype in points.items() if stage_of[name] == stage}
                self._stages.insert(
                    0, _Stage(Session(add_error_inputs(part, own, outputs), paired.options), frozenset(own))
                )
                needed.update(part.topology.inputs)

    def read(self, tensor: str, sample: int) -> MetricSums | None:
        """What the layer's own error does to each gauge."""
        view = self._bench.view(tensor, sample)
        if view is None or view.replayed is None:
            return None
        if self._exact is None or self._exact[0] != sample:
            self._exact = (sample, self._run(self._bench.feed(sample) | self._no_errors, 0))
        exact, error = self._exact[1], _error_on_exact_inputs(view, view.replayed)
        if tensor in self._bench.topology.inputs:
            change, first = {tensor: np.asarray(exact[tensor] + error)}, 0
        else:
            holders = (place for place, stage in enumerate(self._stages) if tensor in stage.suspects)
            change, first = {error_name(tensor): error}, next(holders, len(self._stages))
        try:
            damaged = self._run(exact | change, first)
        except TracediffError:
            return None  # the error drove an index or a shape out of range
        metrics = (metric for metric in self._gauges if metric.tensor in exact)
        return {metric: metric.read(exact[metric.tensor], damaged[metric.tensor]) for metric in metrics}

    def _run(self, values: Tensors, first: int) -> Tensors:
        for stage in self._stages[first:]:
            values = values | stage.session.run(values)
        return values


def _error_on_exact_inputs(view: LayerValues, expected: Array) -> Array:
    """The own error that the layer would have made without the error that it inherited.

    Where it clips, the reference is clipped in its place. Otherwise a layer would be blamed for clipping wild
    inputs, or for clipping values that the next activation discards anyway.
    """
    reference, actual = view.reference, view.unscaled.astype(view.reference.dtype, copy=False)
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
