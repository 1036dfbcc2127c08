"""The one way to run parts of the float model: alone, fed from outside at every layer, or with errors added."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
from onnx import numpy_helper

from tracediff.backends.options import RunOptions, plain_options
from tracediff.backends.session import Run, Session
from tracediff.backends.tflite.packing import TfliteModel
from tracediff.base.arrays import Array, Kept, Tensors
from tracediff.graph.model import Model
from tracediff.graph.rewrite import Types, add_error_inputs, cut_at, error_name, extract_part, rebuild_model

_FEW_WEIGHTS = 4_000_000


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
        is_fed = not isinstance(self.model, TfliteModel)  # each edit of a model would copy stored weights
        fed = weights if weights and is_fed else {}
        part = extract_part(
            self.model, outputs, {name: values.dtype for name, values in (like | fed).items()}
        )
        if weights and not is_fed:
            nodes = [node for node in part.proto.graph.node if node.output[0] not in weights]
            stored = [numpy_helper.from_array(values, name) for name, values in weights.items()]
            part = rebuild_model(part, nodes, outputs, weights=stored)
        run = self.compile(part, "none")
        return lambda given: run(given | fed)

    def run_part(self, outputs: Sequence[str], fed: Tensors) -> Tensors:
        return self.compile_part(outputs, fed)(fed)

    def compile_layers(self, outputs: Sequence[str], cuts: Types) -> Run:
        """Compile the layers that end in `outputs`. Each reads the tensors in `cuts` from the feed."""
        run = self.compile(cut_at(self.model, cuts, outputs))
        return lambda fed: dict(zip(outputs, run(fed).values(), strict=True))


def compute_constant(model: Model, name: str) -> Array | None:
    """Read a constant, or compute it where nodes do, as for a reshaped bias. None for an activation."""
    if not name or name in model.topology.activations:
        return None
    value = model.constant(name)
    if value is None and name in model.topology.producers:
        return FloatModel(model).run_part([name], {})[name]
    return value


class Injector:
    """Runs the float model with errors added at some `points`, in `stages` that end at the tensors given."""

    def __init__(
        self, model: FloatModel, stages: Sequence[Types], points: Collection[str], outputs: Iterable[str]
    ) -> None:
        topology, needed = model.topology, set(outputs)
        self._inputs, self._stages = topology.inputs, list[_Stage]()
        stages = [{n: dtype for n, dtype in stage.items() if n in topology.producers} for stage in stages]
        earlier = {name: dtype for stage in stages for name, dtype in stage.items()}
        ends = [name for name in outputs if name in topology.producers and name not in earlier]
        for stage in reversed(stages):
            earlier = {name: dtype for name, dtype in earlier.items() if name not in stage}
            if ends := [*ends, *filter(needed.__contains__, stage)]:
                part = extract_part(model.model, ends, earlier)
                held = {name: stage[name] for name in points if name in stage}
                self._stages.insert(0, _Stage(model, part, held))
                needed.update(part.topology.inputs)
            ends = []

    def run_exact(self, feed: Tensors) -> Tensors:
        return self._run_from(0, feed, {})

    def run_with_errors(self, exact: Tensors, errors: Mapping[str, Kept]) -> Tensors:
        """Repeat the `exact` run from the first of the `errors` onward."""
        inputs = {name: np.asarray(exact[name] + errors[name]()) for name in self._inputs if name in errors}
        changed = (n for n, stage in enumerate(self._stages) if inputs or errors.keys() & stage.points.keys())
        return self._run_from(next(changed, len(self._stages)), exact | inputs, errors)

    def _run_from(self, first: int, values: Tensors, errors: Mapping[str, Kept]) -> Tensors:
        for stage in self._stages[first:]:
            values = values | stage.run(values, errors)
        return values


class _Stage:
    def __init__(self, model: FloatModel, part: Model, points: Types) -> None:
        self.points = points
        self._zeros = {error_name(name): np.zeros((), dtype) for name, dtype in points.items()}
        self._run = self._run_plain = model.compile(add_error_inputs(part, points, part.topology.outputs))
        # Adding zeros keeps operators from fusing. A second session is worth it where the weights are few.
        if points and sum(math.prod(tensor.dims) for tensor in part.stored.values()) < _FEW_WEIGHTS:
            self._run_plain = model.compile(part)

    def run(self, values: Tensors, errors: Mapping[str, Kept]) -> Tensors:
        added = {error_name(name): errors[name]() for name in self.points if name in errors}
        return self._run(values | self._zeros | added) if added else self._run_plain(values | self._zeros)
