"""Inject the own errors of any layers into an exact float run, and score the outputs."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from tracediff.backends.float_model import FloatModel, Injector
from tracediff.base.arrays import Array, Kept, Tensors
from tracediff.base.errors import TracediffError
from tracediff.base.progress import track
from tracediff.base.resources import map_in_threads, split_into_chunks
from tracediff.experiments.experiment import Built, Expected
from tracediff.experiments.plan import InFloat, Plan
from tracediff.judging.score import Score
from tracediff.measure.own_error import keep_own_errors
from tracediff.measure.paired_traces import PairedTraces
from tracediff.measure.stats import ComparisonStats

_STAGES = 8  # at least, so that those before an error need not run again


class Injection:
    """Holds every layer's own error on some `samples`."""

    def __init__(
        self, paired: PairedTraces, model: FloatModel, stats: ComparisonStats, samples: list[int]
    ) -> None:
        setup, self._judge, self.samples = paired.setup, paired.setup.judge, samples
        self._labels = paired.sides.reference.samples
        self.layers = [
            n for n, s in stats.layers.items() if s.own is not None and s.own[1] and s.dtype.kind == "f"
        ]
        self._errors: dict[int, dict[str, Kept]] = {sample: {} for sample in samples}
        for chunk in setup.chunks if self.layers else ():
            found = paired.apply_to_all(keep_own_errors, chunk, samples)
            for sample, errors in zip(track(samples, "Collecting errors"), found, strict=True):
                known = errors.keys() & stats.layers.keys()
                self._errors[sample] |= {
                    n: errors[n] for n in known if sample not in stats.layers[n].inherits_nan
                }
        if len(setup.chunks) > 1:
            paired.release()
        sizes = {name: setup.sizes[name] for name in stats.layers}
        most = min(sum(sizes.values()) / _STAGES, paired.sides.chunk_values)
        stages = split_into_chunks(sizes, max(most, 2 * max(sizes.values())), setup.sources)
        types = [{name: stats.layers[name].dtype for name in stage} for stage in stages]
        self._compile = cache(partial(Injector, model, types, self.layers, self._judge.tensors))
        self._threads = paired.sides.count_threads(sum(sizes.values()) // len(stages))
        feeds = {sample: paired.feed(sample) for sample in samples}
        self._padding = {sample: setup.find_padding(feed) for sample, feed in feeds.items()}
        self._exact = {sample: self._compile().run_exact(feed) for sample, feed in feeds.items()}

    def score(self, layers: Collection[str]) -> dict[int, Score]:
        """Score each sample with these layers' errors."""
        self._compile()
        score = partial(self._score, dict.fromkeys(layers, 1.0))
        scores = map_in_threads(score, self.samples, min(self._threads, len(self.samples)))
        return {sample: score for sample, score in zip(self.samples, scores, strict=True) if score}

    def run(self, weights: Mapping[str, float], sample: int) -> Tensors:
        """Run with these layers' errors, whose energies are scaled by the `weights`."""
        held = self._errors[sample]
        errors = {name: partial(_scale, held[name], weights[name]) for name in held.keys() & weights.keys()}
        return self._compile().run_with_errors(self._exact[sample], errors)

    def expect(self, sample: int) -> Expected:
        return Expected(self._exact[sample], self._padding[sample], self._labels[sample])

    def release(self) -> None:
        """Let go of the sessions, which hold a copy of the weights."""
        self._compile.cache_clear()

    def _score(self, weights: Mapping[str, float], sample: int) -> Score | None:
        with suppress(TracediffError):  # the errors drove an index or a shape out of range
            return self._judge.score(self._exact[sample], self.run(weights, sample), self._padding[sample])
        return None


@dataclass(frozen=True)
class PredictedCandidate:
    """Stands for a candidate that cannot be run: the float model with the own errors of the layers not in float."""

    injection: Injection
    weights: Mapping[str, float]  # of each layer's error
    is_prediction = True

    def apply(self, plan: Plan) -> Built:
        if len(in_float := plan.tensors(InFloat)) < len(plan):
            raise TracediffError("Without a run, only the effect of layers in float can be predicted.")
        return Built(
            partial(self.injection.run, {n: w for n, w in self.weights.items() if n not in in_float})
        )


def _scale(kept: Kept, weight: float) -> Array:
    error = kept()
    return error if weight == 1 else np.asarray(error * error.dtype.type(weight**0.5))
