"""Inject the own errors of any layers into an exact float run, and score the outputs."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache, partial

import numpy as np

from tracediff.diff.measure import ComparisonStats
from tracediff.diff.own_error import keep_own_errors
from tracediff.diff.paired_traces import PairedTraces
from tracediff.errors import TracediffError
from tracediff.judging.padding import find_padding
from tracediff.judging.score import Score
from tracediff.runners.float_model import FloatModel, Injector
from tracediff.support.arrays import Array
from tracediff.support.memory import split_into_chunks
from tracediff.support.progress import track
from tracediff.support.spool import Kept
from tracediff.support.threads import map_in_threads

_STAGES = 8  # at least, so that those before an error need not run again


class Injection:
    """Holds every layer's own error on some `samples`."""

    def __init__(
        self, paired: PairedTraces, model: FloatModel, stats: ComparisonStats, samples: list[int]
    ) -> None:
        setup, self._judge, self.samples = paired.setup, paired.setup.judge, samples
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
        if setup.chunks[1:]:
            paired.release()
        sizes = {name: setup.sizes[name] for name in stats.layers}
        most = min(sum(sizes.values()) / _STAGES, paired.sides.chunk_values)
        stages = split_into_chunks(sizes, max(most, 2 * max(sizes.values())), setup.sources)
        types = [{name: stats.layers[name].dtype for name in stage} for stage in stages]
        self._compile = cache(partial(Injector, model, types, self.layers, self._judge.tensors))
        self._threads = paired.sides.count_threads(sum(sizes.values()) // len(stages))
        feeds = {sample: paired.feed(sample) for sample in samples}
        self._padding = {sample: find_padding(feed) for sample, feed in feeds.items()}
        self._exact = {sample: self._compile().run_exact(feed) for sample, feed in feeds.items()}

    def run(self, layers: Collection[str], weights: Mapping[str, float] | None = None) -> dict[int, Score]:
        """Score each sample with these layers' errors, whose energies may be scaled by `weights`."""
        self._compile()
        run = partial(self._run_sample, layers, weights or {})
        scores = map_in_threads(run, self.samples, min(self._threads, len(self.samples)))
        return {sample: score for sample, score in zip(self.samples, scores, strict=True) if score}

    def release(self) -> None:
        """Let go of the sessions, which hold a copy of the weights."""
        self._compile.cache_clear()

    def _run_sample(self, layers: Collection[str], weights: Mapping[str, float], sample: int) -> Score | None:
        held, exact = self._errors[sample], self._exact[sample]
        errors = {name: partial(_scale, held[name], weights.get(name, 1)) for name in layers if name in held}
        with suppress(TracediffError):  # the errors drove an index or a shape out of range
            return self._judge.score(
                exact, self._compile().run_with_errors(exact, errors), self._padding[sample]
            )
        return None


def _scale(kept: Kept, weight: float) -> Array:
    error = kept()
    return error if weight == 1 else np.asarray(error * error.dtype.type(weight**0.5))
