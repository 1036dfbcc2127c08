"""Replay: run the float model with every layer reading the candidate's inputs.

What a layer then computes is what the candidate should have produced, so the difference is the layer's own error.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from tracediff.backends.float_model import FloatModel
from tracediff.backends.session import Run
from tracediff.base.arrays import Tensors
from tracediff.base.errors import TracediffError
from tracediff.base.metrics import remove_gain


class Replayed(NamedTuple):
    results: Tensors  # what each layer should have produced
    fed: Tensors  # the candidate's values, in the float model's types and units
    failures: dict[str, str]  # layers that could not run on those values, with the reason


class Replay:
    """Replays `tensors`. Each one's `sources` are the paired tensors and inputs that its layer reads."""

    def __init__(
        self, model: FloatModel, tensors: Sequence[str], sources: dict[str, list[str]], like: Tensors
    ) -> None:
        self._model, self._sources, producers = model, sources, model.topology.producers
        self._tensors = tuple(name for name in tensors if name in producers)
        read = [source for name in self._tensors for source in sources[name] if source in producers]
        self._types = {name: like[name].dtype for name in [*read, *self._tensors]}
        self._runs: dict[tuple[str, ...], Run] = {}
        self._split: set[tuple[str, ...]] = set()

    def run(self, reference: Tensors, candidate: Tensors, rescaled: Collection[str]) -> Replayed:
        """A `rescaled` tensor is divided by its gain before the next layer reads it.

        That gain is known only once its own inputs are in the right units, so a chain takes one run for each link.
        """
        topology, failures = self._model.topology, dict[str, str]()
        cast = {name: value.astype(reference[name].dtype, copy=False) for name, value in candidate.items()}
        fed = reference | cast
        results = {name: reference[name] for name in topology.inputs if name in reference}
        depths: dict[str, int] = {}
        for name in filter(rescaled.__contains__, self._tensors):
            depths[name] = 1 + max((depths.get(source, 0) for source in self._sources[name]), default=0)
        for link in range(1, max(depths.values(), default=0) + 2) if self._tensors else ():
            results |= self._compute(self._tensors, fed, failures)
            for name, depth in depths.items():
                if depth == link and name in results and results[name].shape == fed[name].shape:
                    fed[name] = remove_gain(results[name], fed[name], topology.channel_axis(name))
        return Replayed(results, fed, failures)

    def _compute(self, layers: tuple[str, ...], fed: Tensors, failures: dict[str, str]) -> Tensors:
        """Run the layers in one session. If one fails, as on an index out of range, run each half by itself."""
        if layers not in self._split:
            try:
                run = self._runs.get(layers) or self._model.compile_layers(layers, self._types)
                return self._runs.setdefault(layers, run)(fed)
            except TracediffError as error:
                if len(layers) == 1:
                    failures[layers[0]] = str(error)
                    return {}
                self._runs.pop(layers, None)
                self._split.add(layers)
        half = len(layers) // 2
        return self._compute(layers[:half], fed, failures) | self._compute(layers[half:], fed, failures)
