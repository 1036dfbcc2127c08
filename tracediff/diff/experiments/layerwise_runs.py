"""Run a TFLite candidate again with a change, such as some layers in float.

Its operators cannot share a graph with the float model's, so each layer runs by itself, in its own runtime.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np

from tracediff.diff.causes.candidate_layer import ConvertedLayer
from tracediff.diff.experiments.tflite_layers import TfliteLayers
from tracediff.diff.measure import ComparisonStats
from tracediff.diff.paired_traces import PairedTraces
from tracediff.errors import TracediffError
from tracediff.judging.padding import find_padding
from tracediff.judging.score import Score, pool
from tracediff.numerics.layout import align_to_shape
from tracediff.numerics.levels import QuantParams
from tracediff.runners.float_model import FloatModel
from tracediff.runners.session import Run
from tracediff.runners.tflite.trace import TfliteTrace
from tracediff.support.arrays import Array, Tensors


@dataclass(frozen=True)
class _Change:
    """Every layer that is not named runs in LiteRT's own kernels."""

    in_float: Mapping[str, Run] = field(default_factory=dict)  # the float model's layer runs in its place
    unfused: Collection[str] = ()  # the file's operators run in float32, on their stored weights
    params: Mapping[str, QuantParams] = field(default_factory=dict)  # round the results of either kind


class LayerwiseRuns:
    """Each method raises a TracediffError where this candidate cannot be changed so."""

    def __init__(
        self,
        paired: PairedTraces,
        model: FloatModel,
        candidate: TfliteTrace,
        stats: ComparisonStats,
        samples: list[int],
    ) -> None:
        if len(paired.setup.chunks) > 1:
            raise TracediffError("One sample's tensors do not fit in memory together.")
        self._paired, self._setup, self._layers = paired, paired.setup, stats.layers
        self._model, self._candidate, self.samples = model, candidate, samples
        self.quantization, cuts = TfliteLayers(paired, candidate), self._setup.candidate_cuts
        self._judged = [name for name in self._setup.judge.tensors if name in stats.layers]
        self._compile_stored = cache(partial(candidate.compile_layer, cuts=cuts))
        self._compile_unfused = cache(partial(candidate.compile_unfused, cuts=cuts))
        self._compile_float, self._read_sample = cache(self._compile_layer), cache(self._run_reference)
        self._run_expected = model.compile_part(self._judged, {})

    def run_in_float(self, layers: Collection[str]) -> Score:
        """As if the converter had been told to leave these layers' operators out."""
        whole = self._setup.add_inseparable(layers, self._setup.rescaled)
        return self._run(_Change({name: self._compile_float(name) for name in whole}))

    def run_with_weights(self, steps: Mapping[str, QuantParams], layers: Collection[str]) -> Score:
        """Round the float weights of these layers to other `steps`, or not at all. Activations stay quantized."""
        if any(map(self.quantization.is_dynamic, layers)):
            raise TracediffError("LiteRT rounds these layers' inputs inside its kernels.")
        weights = {
            name: own.round(np.asarray(self._model.model.constant(name))) for name, own in steps.items()
        }
        whole = self._setup.add_inseparable(layers, self._setup.rescaled)
        runs = {name: self._compile_layer(name, weights) for name in whole}
        return self._run(_Change(runs, (), self.quantization.find_adjustable(whole)))

    def run_with_params(self, changed: Mapping[str, QuantParams]) -> Score:
        """Quantize some paired tensors with other scales, zero points or types."""
        changed = self.quantization.share_ranges(changed)
        touched = set(changed).union(*(self._setup.readers[name] for name in changed))
        return self._run(_Change({}, touched, self.quantization.params | dict(changed)))

    def read_layer(self, tensor: str) -> ConvertedLayer:
        return ConvertedLayer(self._paired, self._model.model, self._candidate.file.stored_operands, tensor)

    def _run(self, change: _Change) -> Score:
        try:
            return pool(self._score(change, sample) for sample in self.samples)
        except KeyError as error:
            raise TracediffError(f"The two graphs do not compute {error} at the same point.") from error

    def _score(self, change: _Change, sample: int) -> Score:
        feed, fed, expected = self._read_sample(sample)
        candidate, pairs = self._candidate, self._setup.pairs
        # Both are in the candidate's layout: as LiteRT's kernels read them, and as the changed layers do.
        held, real = dict(fed), dict(fed)

        def read(name: str) -> Array:
            if name not in pairs:
                return feed[name]
            return self._align(name, real[pairs[name].candidate_tensor]).astype(self._layers[name].dtype)

        for name, pair in pairs.items():
            if (tensor := pair.candidate_tensor) not in held:
                held |= self._compile_stored(tensor)(held)
            if name in change.in_float:
                sources = feed | {
                    source: read(source) for source in self._setup.sources[name] if source != name
                }
                result = self._store(name, change.in_float[name](sources)[name], held[tensor])
            elif name in change.unfused:
                result = self._compile_unfused(tensor)(real)[tensor]
            else:
                real.setdefault(tensor, candidate.real(tensor, held[tensor]))
                continue
            params = change.params.get(name)
            real[tensor] = params.dequantize(params.quantize(result)) if params else result
            held[tensor] = candidate.quantize(tensor, real[tensor]).astype(held[tensor].dtype)
        return self._setup.judge.score(expected, {n: read(n) for n in self._judged}, find_padding(feed))

    def _align(self, name: str, values: Array) -> Array:
        aligned = align_to_shape(values, self._layers[name].shape, self._setup.orders.get(name))
        if aligned is None:
            raise TracediffError(f"The shape of {name} varies.")
        return aligned

    def _store(self, name: str, real: Array, like: Array) -> Array:
        """Bring a float layer's result into the candidate's layout."""
        places = self._align(name, np.arange(like.size).reshape(like.shape))
        if places.shape != real.shape:
            raise TracediffError(f"The shape of {name} varies.")
        stored = np.empty(like.size, real.dtype)
        stored[places] = real
        return stored.reshape(like.shape)

    def _compile_layer(self, name: str, weights: Tensors | None = None) -> Run:
        if name in self._setup.topology.inputs:
            return lambda fed: fed
        paired = (source for source in self._setup.sources[name] if source in self._layers)
        own = {source for node in self._setup.nodes(name) for source in node.inputs}
        return self._model.compile_part(
            [name],
            {source: np.empty(0, self._layers[source].dtype) for source in paired},
            {source: values for source, values in (weights or {}).items() if source in own},
        )

    def _run_reference(self, sample: int) -> tuple[Tensors, Tensors, Tensors]:
        """Give both sides' feeds, and the reference's judged tensors."""
        feed = self._paired.sides.reference.feed(sample)
        return feed, self._candidate.feed(sample), self._run_expected(feed)
