"""Run a TFLite candidate again with some layers in float.

Its operators cannot share a graph with the float model's, so each layer runs by itself, in its own runtime.
"""

from collections.abc import Collection
from functools import cache, partial

import numpy as np

from tracediff.diff.measure import ComparisonStats
from tracediff.diff.paired_traces import PairedTraces
from tracediff.errors import TracediffError
from tracediff.graph.ops import PASS_CODES
from tracediff.judging.padding import find_padding
from tracediff.judging.score import Score, pool
from tracediff.numerics.layout import align_to_shape
from tracediff.runners.float_model import FloatModel
from tracediff.runners.session import Run
from tracediff.runners.tflite.trace import TfliteTrace
from tracediff.support.arrays import Array, Tensors


class LayerwiseRuns:
    def __init__(
        self,
        paired: PairedTraces,
        model: FloatModel,
        candidate: TfliteTrace,
        stats: ComparisonStats,
        samples: list[int],
    ) -> None:
        self._paired, self._setup, self._layers = paired, paired.setup, stats.layers
        self._model, self._candidate, self.samples = model, candidate, samples
        self._judged = [name for name in self._setup.judge.tensors if name in stats.layers]
        self._compile_stored = cache(partial(candidate.compile_layer, cuts=self._setup.candidate_cuts))
        self._compile_float, self._read_sample = cache(self._compile_layer), cache(self._run_reference)
        self._compile_expected = cache(partial(model.compile_part, self._judged, {}))

    def add_readers(self, layers: Collection[str]) -> set[str]:
        """Add what must be in float too, for these layers' results to be rounded no more."""
        found = set(layers)
        for name in (unrounded := [name for name in layers if self._paired.declared_params(name)]):
            readers = [reader for reader in self._setup.readers[name] if reader not in found]
            found.update(readers)
            unrounded += [
                r for r in readers if all(n.op in PASS_CODES for n in self._setup.computing_nodes(r))
            ]
        return found

    def run_in_float(self, layers: Collection[str]) -> Score | None:
        """None where the two models cannot be joined around these layers."""
        joints = {*layers, *(source for name in layers for source in self._setup.sources[name])}
        if not self._setup.rescaled.isdisjoint(joints):
            return None  # the candidate holds them in other units
        try:
            return pool(self._score(layers, sample) for sample in self.samples)
        except (TracediffError, KeyError):  # one graph computes a tensor later than the other needs it
            return None

    def _score(self, layers: Collection[str], sample: int) -> Score:
        feed, held, expected = self._read_sample(sample)
        held, exact = dict(held), dict[str, Array]()  # as the candidate holds them; as float layers gave them

        def read(name: str) -> Array:
            if name in exact or name not in self._setup.pairs:
                return exact[name] if name in exact else feed[name]
            tensor = self._setup.pairs[name].candidate_tensor
            real = self._align(name, self._candidate.real(tensor, held[tensor]))
            return real.astype(self._layers[name].dtype)

        for name, pair in self._setup.pairs.items():
            if (tensor := pair.candidate_tensor) not in held:
                held |= self._compile_stored(tensor)(held)
            if name in layers:
                sources = {source: read(source) for source in self._setup.sources[name]}
                exact[name] = feed[name] if name in feed else self._compile_float(name)(sources)[name]
                held[tensor] = self._store(name, exact[name], held[tensor])
        return self._setup.judge.score(
            expected, {name: read(name) for name in self._judged}, find_padding(feed)
        )

    def _align(self, name: str, values: Array) -> Array:
        if (
            aligned := align_to_shape(values, self._layers[name].shape, self._setup.orders.get(name))
        ) is None:
            raise TracediffError(f"The shape of {name} varies.")
        return aligned

    def _store(self, name: str, real: Array, like: Array) -> Array:
        """Bring a float layer's result into the candidate's layout and type."""
        places = self._align(name, np.arange(like.size).reshape(like.shape))
        if places.shape != real.shape:
            raise TracediffError(f"The shape of {name} varies.")
        stored = np.empty(like.size, real.dtype)
        stored[places] = real
        tensor = self._setup.pairs[name].candidate_tensor
        return self._candidate.quantize(tensor, stored.reshape(like.shape)).astype(like.dtype)

    def _compile_layer(self, name: str) -> Run:
        paired = (source for source in self._setup.sources[name] if source in self._layers)
        return self._model.compile_part([name], {n: np.empty(0, self._layers[n].dtype) for n in paired})

    def _run_reference(self, sample: int) -> tuple[Tensors, Tensors, Tensors]:
        """Give both sides' feeds, and the reference's judged tensors."""
        feed = self._paired.sides.reference.feed(sample)
        return feed, self._candidate.feed(sample), self._compile_expected()(feed)


def prepare_layerwise(
    paired: PairedTraces, model: FloatModel, stats: ComparisonStats, samples: list[int]
) -> LayerwiseRuns | None:
    """None for any other candidate, or where one sample's tensors do not fit in memory together."""
    candidate = paired.sides.candidate
    if isinstance(candidate, TfliteTrace) and len(paired.setup.chunks) == 1:
        return LayerwiseRuns(paired, model, candidate, stats, samples)
    return None
