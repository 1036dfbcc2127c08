"""A TFLite candidate: how it is quantized, and how it runs with a change.

Its operators cannot share a graph with the float model's, so each layer runs by itself, in its own runtime.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cache, cached_property, partial

import numpy as np

from tracediff.backends.float_model import FloatModel
from tracediff.backends.session import Run
from tracediff.backends.tflite.trace import TfliteTrace
from tracediff.base.arrays import Array, Tensors
from tracediff.base.errors import TracediffError
from tracediff.base.layout import align_to_shape
from tracediff.base.levels import QuantParams
from tracediff.experiments.experiment import Built
from tracediff.experiments.layers import Layers
from tracediff.experiments.parts import Quantizer, SharedScale
from tracediff.experiments.plan import FloatInput, InFloat, Plan, Range, Weights
from tracediff.graph.ops import CONVERSIONS, LINEAR_OPS
from tracediff.measure.candidate_layer import ConvertedLayer, LayerWeights
from tracediff.measure.paired_traces import PairedTraces

_SAME_STEP = 0.01


class TfliteLayers(Layers):
    def __init__(
        self, paired: PairedTraces, model: FloatModel, trace: TfliteTrace, samples: Sequence[int]
    ) -> None:
        super().__init__(paired, model.model, samples)
        setup, file, self.trace = self.setup, trace.file, trace
        self.params = {name: params for name in setup.pairs if (params := paired.declared_params(name))}
        nodes = {
            name: file.topology.upstream([pair.candidate_tensor], setup.candidate_cuts)[0]
            for name, pair in setup.pairs.items()
        }
        self.weighted = [
            name
            for name, own in nodes.items()
            if any(n.op in LINEAR_OPS and any(held.params for held in file.stored_operands(n)) for n in own)
        ]
        self._rounding = {
            name
            for name, own in nodes.items()
            if any(n.op not in CONVERSIONS and n.outputs[0] in trace.info.quantizations for n in own)
        }

    def is_quantized(self, layer: str) -> bool:
        return layer in self._rounding or layer in self.weighted

    def is_dynamic(self, layer: str) -> bool:
        return layer in self.weighted and layer not in self._rounding

    def add_copies(self, layers: Collection[str]) -> list[str]:
        found = list(layers)
        for name in found:
            found += [r for r in self.setup.readers[name] if r not in found and self._takes_scale(r, name)]
        return found

    def add_readers(self, layers: Collection[str]) -> set[str]:
        copies = self.add_copies(layers)
        return set(copies).union(*(self.setup.readers[name] for name in copies if name in self.params))

    def list_scales(self, layers: Collection[str] | None = None) -> list[SharedScale]:
        return [scale for scale in self._scales if layers is None or any(q.name in layers for q in scale)]

    def read_weights(self, layer: str) -> LayerWeights | None:
        return ConvertedLayer(self.paired, self.float_model, self.trace.file.stored_operands, layer)

    @cached_property
    def _scales(self) -> list[SharedScale]:
        """A pool, a Resize or a Concat must have its inputs' scale."""
        setup, tied = self.setup, dict[str, frozenset[str]]()
        for name in (name for name, own in self.params.items() if own.limits and name not in setup.rescaled):
            sources = (
                tied[source]
                for source in setup.sources[name]
                if source in tied and self._takes_scale(name, source)
            )
            members = frozenset([name]).union(*sources)
            tied |= dict.fromkeys(members, members)
        groups = map(setup.in_graph_order, dict.fromkeys(tied.values()))
        return [tuple(Quantizer(n, n, self.params[n], self.params[n]) for n in names) for names in groups]

    def _takes_scale(self, reader: str, source: str) -> bool:
        first, second = (self.params[name].step if name in self.params else None for name in (reader, source))
        is_same = first and second and math.isclose(first, second, rel_tol=_SAME_STEP)
        return bool(is_same) and reader not in self.weighted


class TfliteCandidate:
    """Every layer that a plan does not touch runs in LiteRT's own kernels."""

    is_prediction = False

    def __init__(self, layers: TfliteLayers, model: FloatModel) -> None:
        self._layers, self._setup, self._trace, self._model = layers, layers.setup, layers.trace, model
        self._compile_stored = cache(partial(self._trace.compile_layer, cuts=self._setup.candidate_cuts))
        self._compile_unfused = cache(partial(self._trace.compile_unfused, cuts=self._setup.candidate_cuts))
        self._compile_float = cache(self._compile_layer)

    def apply(self, plan: Plan) -> Built:
        layers, setup = self._layers, self._setup
        if len(setup.chunks) > 1:
            raise TracediffError("One sample's tensors do not fit in memory together.")
        if not all(isinstance(edit, InFloat | Range | Weights | FloatInput) for edit in plan):
            raise TracediffError("A .tflite file takes no such change.")
        in_float = setup.add_inseparable(plan.tensors(InFloat), setup.rescaled)
        runs = {name: self._compile_float(name) for name in in_float}
        for name in {layers.find_layer(edit.tensor) for edit in plan.select(Weights)} - in_float:
            if layers.is_dynamic(name):
                raise TracediffError("LiteRT rounds these layers' inputs inside its kernels.")
            weights = ((o, index) for o in layers.list_rebuilt(name) for index in o.parameters)
            runs[name] = self._compile_layer(
                name, {o.nodes[0].inputs[index]: layers.encode(plan, o, index).values for o, index in weights}
            )
        ranges = {edit.tensor: edit.params for edit in plan.select(Range)}
        unfused = plan.tensors(FloatInput).union(ranges, *(setup.readers[name] for name in ranges))
        params = {name: own for name, own in (layers.params | ranges).items() if own and name not in in_float}
        return Built(partial(self._run, runs, unfused, params))

    def _run(
        self,
        in_float: Mapping[str, Run],
        unfused: Collection[str],
        params: Mapping[str, QuantParams],
        sample: int,
    ) -> Tensors:
        """Run the `unfused` layers in float32, on their stored weights. Changed layers' results get `params`."""
        trace, setup, feed = self._trace, self._setup, self._layers.paired.feed(sample)
        # Both are in the candidate's layout: as LiteRT's kernels read them, and as the changed layers do.
        held = trace.feed(sample)
        real = dict(held)

        def read(name: str) -> Array:
            if name not in setup.pairs:
                return feed[name]
            return self._align(name, real[setup.pairs[name].candidate_tensor]).astype(setup.types[name][1])

        try:
            for name, pair in setup.pairs.items():
                if (tensor := pair.candidate_tensor) not in held:
                    held |= self._compile_stored(tensor)(held)
                if name in in_float:
                    sources = feed | {
                        source: read(source) for source in setup.sources[name] if source != name
                    }
                    result = self._store(name, in_float[name](sources)[name], held[tensor])
                elif name in unfused:
                    result = self._compile_unfused(tensor)(real)[tensor]
                else:
                    real.setdefault(tensor, trace.real(tensor, held[tensor]))
                    continue
                real[tensor] = params[name].round(result) if name in params else result
                held[tensor] = trace.quantize(tensor, real[tensor]).astype(held[tensor].dtype)
            return {name: read(name) for name in setup.judge.tensors if name in setup.types}
        except KeyError as error:
            raise TracediffError(f"The two graphs do not compute {error} at the same point.") from error

    def _align(self, name: str, values: Array) -> Array:
        aligned = align_to_shape(values, self._setup.shapes[name], self._setup.orders.get(name))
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
        setup = self._setup
        if name in setup.topology.inputs:
            return lambda fed: fed
        like = {
            source: np.empty(0, setup.types[source][1])
            for source in setup.sources[name]
            if source in setup.types
        }
        return self._model.compile_part([name], like, weights)
