"""Measure what a model costs, beside the candidate: its latency and its size."""

import math
import os
import time
from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from tracediff.backends.options import plain_options
from tracediff.backends.session import Session
from tracediff.base.arrays import Array
from tracediff.experiments.building import finish_model
from tracediff.experiments.onnx_layers import OnnxLayers
from tracediff.experiments.plan import Bias, Floor, Gain, Plan, Range
from tracediff.graph.model import Model

SAME_LATENCY = 1.15  # a smaller ratio is mostly chance

_LEAST_TURNS, _MOST_TURNS = 3, 200
_OVERHEAD_MS, _OVERHEAD_BYTES = 0.1, 10_000  # of a call, and of a few nodes
_TIMED_S = 0.5  # for all models together


class Cost(NamedTuple):
    """As multiples of the candidate's."""

    latency: float = 1.0
    size: float = 1.0

    def is_within(self, limit: "Cost") -> bool:
        return self.latency <= limit.latency and self.size <= limit.size


UNLIMITED = Cost(math.inf, math.inf)


class Meter:
    def __init__(self, layers: OnnxLayers) -> None:
        self._layers, self._costs, self._base_ms = layers, {Plan(): Cost()}, 0.0

    def measure(self, plan: Plan) -> Cost:
        """Plans that differ only in their numbers cost the same, and are measured once."""
        if (shape := Plan(filter(self._changes_graph, plan))) not in self._costs:
            model = finish_model(self._layers, plan)
            self._base_ms, new = self.time_ms([self._layers.given, model])
            self._costs[shape] = Cost(
                new / self._base_ms, count_file_bytes(model) / count_file_bytes(self._layers.given)
            )
        return self._costs[shape]

    def compare_latency(self, old: Cost, new: Cost) -> float:
        """Give their ratio, or 1 where the difference is chance or the overhead of a call."""
        is_same = 1 / SAME_LATENCY < new.latency / old.latency < SAME_LATENCY
        return (
            1.0
            if is_same or abs(new.latency - old.latency) * self._base_ms < _OVERHEAD_MS
            else new.latency / old.latency
        )

    def is_cheaper(self, new: Cost, old: Cost) -> bool:
        """Whether latency and size together are clearly less."""
        is_same_size = abs(new.size - old.size) * count_file_bytes(self._layers.given) < _OVERHEAD_BYTES
        return (
            self.compare_latency(old, new) * (1 if is_same_size else new.size / old.size) < 1 / SAME_LATENCY
        )

    def time_ms(self, models: Sequence[Model]) -> list[float]:
        """Run the models in turns, and take each one's fastest run, since other programs only ever add time."""
        layers = self._layers
        sessions = [self._candidate if model is layers.given else self._open(model) for model in models]
        runs = [
            partial(own.run, layers.inputs.feed(0, m.inputs)) for own, m in zip(sessions, models, strict=True)
        ]
        fastest, end = np.full((2, len(runs)), np.inf), time.perf_counter() + _TIMED_S
        for turn in range(_MOST_TURNS):
            if turn >= _LEAST_TURNS and time.perf_counter() > end:
                break
            for at, run in enumerate(runs):
                start = _read_clocks()
                run()
                fastest[:, at] = np.minimum(fastest[:, at], 1000 * (_read_clocks() - start))
        waited, worked = fastest
        # On a busy machine, runs wait for a core. Windows counts the work too coarsely to tell.
        is_busy = (
            (waited > worked).any() and not layers.paired.sides.candidate.info.device and os.name != "nt"
        )
        return (worked if is_busy else waited).tolist()

    @cached_property
    def _candidate(self) -> Session:
        return self._open(self._layers.given)

    def _open(self, model: Model) -> Session:
        options = self._layers.paired.sides.options
        return Session(
            model, plain_options(options) if model is self._layers.float_model else options, is_plain=True
        )

    def _changes_graph(self, edit: object) -> bool:
        if isinstance(edit, Range):
            return edit.dtype != self._layers.quantizers[edit.tensor].written.dtype
        return not (isinstance(edit, Bias | Floor) or (isinstance(edit, Gain) and edit.writer))


def _read_clocks() -> Array:
    return np.array([time.perf_counter(), time.process_time()])


def count_file_bytes(model: Model) -> int:
    """A mapped model reads its weights from its own file."""
    sizes = {file: file.stat().st_size for file in model.weight_files}
    return sum(sizes.values()) + (0 if model.path.resolve() in sizes else model.proto.ByteSize())
