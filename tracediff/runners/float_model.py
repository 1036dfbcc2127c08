"""The one way to run parts of the float model: alone, fed from outside at every layer, or with errors added."""

from collections.abc import Iterable, Sequence

import numpy as np
from onnx import numpy_helper

from tracediff.graph.model import Model
from tracediff.graph.rewrite import Types, add_error_inputs, cut_at, error_name, extract_part, rebuild_model
from tracediff.runners.options import RunOptions, plain_options
from tracediff.runners.session import Run, Session
from tracediff.runners.tflite.float_graph import TfliteModel
from tracediff.support.arrays import Tensors

# An injection runs the model in this many parts, so that those before the error need not run again.
_STAGES = 6


class FloatModel:
    """Runs on the CPU, in onnxruntime or for a .tflite file in LiteRT, whatever runs the candidate."""

    def __init__(self, model: Model, options: RunOptions | None = None) -> None:
        self.model, self.topology, self._options = model, model.topology, options or RunOptions()

    def compile(self, part: Model, opt_level: str = "all") -> Run:
        if isinstance(part, TfliteModel):
            return part.compile()
        return Session(part, plain_options(self._options, opt_level)).run

    def compile_part(self, outputs: Sequence[str], like: Tensors, weights: Tensors | None = None) -> Run:
        """Compile the nodes that compute `outputs` from tensors `like` these, with some `weights` replaced."""
        part = extract_part(self.model, outputs, {name: values.dtype for name, values in like.items()})
        if weights:
            nodes = [node for node in part.proto.graph.node if node.output[0] not in weights]
            stored = [numpy_helper.from_array(values, name) for name, values in weights.items()]
            part = rebuild_model(part, nodes, outputs, weights=stored)
        return self.compile(part, "none")

    def run_part(self, outputs: Sequence[str], fed: Tensors) -> Tensors:
        return self.compile_part(outputs, fed)(fed)

    def compile_layers(self, outputs: Sequence[str], cuts: Types) -> Run:
        """Compile the layers that end in `outputs`. Each reads the tensors in `cuts` from the feed."""
        run = self.compile(cut_at(self.model, cuts, outputs))
        return lambda fed: dict(zip(outputs, run(fed).values(), strict=True))


class Injector:
    """Runs the float model with errors added at some `points`. It may be split into stages at the `cuts`."""

    def __init__(self, model: FloatModel, points: Types, outputs: Iterable[str], cuts: Types) -> None:
        topology, needed = model.topology, set(outputs)
        types = {name: dtype for name, dtype in {**cuts, **points}.items() if name in topology.producers}
        stage_of = {
            name: topology.index(topology.producers[name]) * _STAGES // len(topology.nodes) if cuts else 0
            for name in [*types, *(name for name in outputs if name in topology.producers)]
        }
        self._no_errors = {error_name(name): np.zeros((), types[name]) for name in points if name in types}
        self._stages: list[tuple[Run, Types]] = []
        for stage in reversed(range(_STAGES)):
            if ends := [name for name, own in stage_of.items() if own == stage and name in needed]:
                earlier = {name: dtype for name, dtype in types.items() if stage_of[name] < stage}
                part = extract_part(model.model, ends, earlier)
                held = {name: types[name] for name in points if stage_of.get(name) == stage}
                self._stages.insert(0, (model.compile(add_error_inputs(part, held, ends)), held))
                needed.update(part.topology.inputs)
        self._inputs = topology.inputs

    def run_exact(self, feed: Tensors) -> Tensors:
        return self._run_from(0, feed | self._no_errors)

    def run_with_errors(self, exact: Tensors, errors: Tensors) -> Tensors:
        """Repeat the `exact` run from the first of the `errors` onward."""
        inputs = {name: np.asarray(exact[name] + errors[name]) for name in self._inputs if name in errors}
        changed = (n for n, (_, held) in enumerate(self._stages) if inputs or errors.keys() & held.keys())
        added = {error_name(name): error for name, error in errors.items()}
        return self._run_from(next(changed, len(self._stages)), exact | inputs | added)

    def _run_from(self, first: int, values: Tensors) -> Tensors:
        for run, _ in self._stages[first:]:
            values = values | run(values)
        return values
