"""Run a float layer with one change, and measure how much of the candidate's result that leaves unexplained."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import helper

from tracediff.backends.float_model import compute_constant
from tracediff.backends.session import Run
from tracediff.backends.tflite.packing import TfliteModel
from tracediff.base import thresholds
from tracediff.base.arrays import Array, Tensors, is_numeric
from tracediff.base.errors import TracediffError
from tracediff.base.masks import find_signal
from tracediff.base.metrics import energy, noise
from tracediff.diagnosis.causes.catalogue import Cause
from tracediff.diagnosis.causes.layer_error import LayerError
from tracediff.graph.rewrite import declare_inputs, rebuild_model
from tracediff.graph.topology import Node

TIE = 1.05  # two changes whose errors are this close fit equally well
_MOST_VALUES = 1 << 16
_FITTING_STEPS = 10


@dataclass(frozen=True, eq=False)
class Change:
    """`node` runs as `op`, with these `attributes`, on these `values`. With no node, the values replace tensors."""

    cause: Cause
    node: Node | None = None
    attributes: dict[str, Any] = field(default_factory=dict)  # None takes one away
    values: Tensors = field(default_factory=dict)
    op: str = ""


class LayerProbe:
    """One layer on its worst sample. It has the candidate's weights where those are only rounded."""

    def __init__(self, layer: LayerError) -> None:
        self._layer, self.model, sample = layer, layer.model.model, layer.samples[0]
        self.tensor, self.nodes = layer.tensor, list(filter(self.model.topology.operands, layer.nodes))
        self.inputs = sample.inputs
        self._fed = sample.inputs | {held.name: held.stored for held in layer.weights if held.is_rounded}
        computed = [name for node in self.nodes for name in node.outputs if name]
        self._values = self._fed | layer.model.run_part(computed, self._fed)
        self._runs: dict[object, Run] = {}
        real = True if sample.real is None else sample.real
        places = np.flatnonzero(find_signal(self.read(self.tensor)) & np.isfinite(sample.unscaled) & real)
        is_many = len(places) > _MOST_VALUES
        self._places = np.random.default_rng(0).choice(places, _MOST_VALUES) if is_many else places
        self.observed = sample.unscaled.ravel()[self._places].astype(float)
        self.specified = self._take(self.read(self.tensor))
        # Energies: of the result, of its error, and of the part that its step or float32 accounts for.
        self.signal = energy(self.observed)
        self.error = self.measure(self.specified)
        self.step = layer.levels.step
        self.rounding = np.count_nonzero(self.observed) * (self.step or 0) ** 2 / 12
        self.rounding += noise(thresholds.FLOAT_NOISE_DB) * self.signal

    def read(self, name: str) -> Array:
        """Read any of the layer's tensors or constants."""
        return self._values[name] if name in self._values else np.asarray(compute_constant(self.model, name))

    def predict(self, change: Change) -> Array | None:
        """Give the changed layer's result, to hold against `observed`. None if it does not run or fit."""
        try:
            values = self._run_node(change.node, change) if change.node else change.values
            if self.tensor not in values:
                fed = self._fed | values
                if (key := tuple(values)) not in self._runs:
                    self._runs[key] = self._layer.model.compile_part([self.tensor], fed)
                values = self._runs[key](fed)
        except TracediffError:
            return None
        result = values[self.tensor]
        return self._take(result) if result.shape == self.read(self.tensor).shape else None

    def measure(self, prediction: Array | None) -> float:
        """Measure the energy of the error that a prediction leaves."""
        left = math.inf if prediction is None else energy(self.observed - prediction)
        return math.inf if math.isnan(left) else left

    def measure_gain_or_offset(self) -> float:
        """Measure the error that is left by one factor on the result, or by one constant."""
        gain = self.observed @ self.specified / (energy(self.specified) or 1)
        offset = np.mean(self.observed - self.specified)
        return min(self.measure(gain * self.specified), self.measure(self.specified + offset))

    def fit(self, make: Callable[[float], Change], previous: float, number: float) -> Change | None:
        """Find the number with which a change fits best, by the secant method from two starts."""
        earlier, enough = self.predict(make(previous)), self.error / 2
        for _ in range(_FITTING_STEPS):
            trial = self.predict(make(number))
            if trial is None or earlier is None or not 0 < energy(slope := trial - earlier) < math.inf:
                break
            stride = float((self.observed - trial) @ slope) / energy(slope)
            if self.measure(trial + stride * slope) > enough:
                return None
            previous, earlier, number = number, trial, number + stride * (number - previous)
            if abs(number - previous) < abs(number) / 2000:
                break
        # Of numbers that fit alike, the shortest is the likeliest.
        options = [make(float(f"{number:.{digits}g}")) for digits in (1, 2, 3, 4)]
        lefts = [self.measure(self.predict(change)) for change in options]
        return next(change for change, left in zip(options, lefts, strict=True) if left <= TIE * min(lefts))

    def _take(self, result: Array) -> Array:
        """Hold the values to the candidate's range, if it may have one, so that clipping earns a change nothing."""
        values, levels = result.ravel()[self._places].astype(float), self._layer.levels
        has_range = levels.is_declared or (levels.step and not self._layer.own_nodes)
        return values.clip(levels.low, levels.high) if has_range else values

    def _run_node(self, node: Node, change: Change) -> Tensors:
        fed = {name: self.read(name) for name in node.inputs if name} | change.values
        outputs, key = list(filter(None, node.outputs)), (node, change.op, repr(change.attributes))
        if key not in self._runs:
            proto = self.model.node_proto(node)
            changed = helper.make_node(change.op or node.op, proto.input, proto.output, domain=proto.domain)
            changed.attribute.extend(item for item in proto.attribute if item.name not in change.attributes)
            given = (item for item in change.attributes.items() if item[1] not in (None, []))
            changed.attribute.extend(helper.make_attribute(*item) for item in given)
            part = rebuild_model(
                self.model, [changed], outputs, {n: values.dtype for n, values in fed.items()}
            )
            self._runs[key] = self._layer.model.compile(declare_inputs(part, fed), "none")
        results = self._runs[key](fed)
        return {name: _crop(results[name], self.read(name)) for name in outputs}


def open_probe(layer: LayerError) -> LayerProbe | None:
    """None for a layer that cannot be run node by node."""
    inputs, model = layer.samples[0].inputs.values(), layer.model.model
    has_sequences = any("Sequence" in op for op in layer.ops)
    if isinstance(model, TfliteModel) or has_sequences or not all(map(is_numeric, inputs)):
        return None
    try:
        return LayerProbe(layer)
    except TracediffError:
        return None


def _crop(values: Array, like: Array) -> Array:
    """A device that ignores a stride or a dilation still fills only the result's own shape."""
    return values[tuple(map(slice, like.shape))] if values.ndim == like.ndim > 0 else values
