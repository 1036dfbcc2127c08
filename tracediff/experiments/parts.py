"""The parts of a candidate that a plan can change: its quantizers, operators and their parameters."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tracediff.base.arrays import Array, Shape
from tracediff.base.levels import QuantParams
from tracediff.experiments.plan import Plan, Range
from tracediff.graph.ops import LINEAR_OPS
from tracediff.graph.quantized import BIAS, WEIGHTS
from tracediff.graph.topology import Node

Bounds = tuple[float, float]
UNBOUNDED = (-math.inf, math.inf)


@dataclass(frozen=True, eq=False)
class Quantizer:
    """How the candidate rounds one tensor, with one scale."""

    name: str  # in a plan
    tensor: str  # the same, unless it has several quantizers
    written: QuantParams
    read: QuantParams  # the same, unless the model is faulty
    folded: Bounds = UNBOUNDED  # of a Relu or Clip that only this range still applies
    useful: Bounds = UNBOUNDED  # beyond these, values make no difference to their readers

    def params(self, plan: Plan) -> QuantParams | None:
        """The parameters under `plan`; None if it removes this quantizer."""
        return edit.params if (edit := plan.get(Range, self.name)) else self.written


SharedScale = tuple[Quantizer, ...]  # quantizers that must keep one scale, in graph order


@dataclass(frozen=True, eq=False)
class Parameter:
    """A weight, bias or other constant. Its values are read when they are needed, since they may be large."""

    shape: Shape
    dtype: np.dtype  # of its real values
    params: QuantParams | None
    read_stored: Callable[[], Array]
    read_exact: Callable[[], Array] | None = None  # without quantization, where the float model tells

    @cached_property
    def reach(self) -> float:
        """The largest code of int8 values; 0 for any other type."""
        if self.params is None or self.params.dtype != "int8":
            return 0.0
        return float(np.abs(self.params.quantize(self.read_stored())).max(initial=0))


@dataclass(frozen=True, eq=False)
class Operator:
    """One computing node of the candidate, with the float nodes that it stands for."""

    name: str  # of its result
    op: str
    source: str  # its first input
    nodes: tuple[Node, ...]  # the first has its operator, and the others are folded into it
    parameters: Mapping[int, Parameter]  # by index among its inputs
    axis: int | None = None  # of the output channels in its weights, for a linear layer
    groups: int = 1
    bounds: Bounds = UNBOUNDED  # of a Relu or Clip that only its result's range applies
    is_rebuilt: bool = False  # to change it, its layer is made anew from the float model's

    @property
    def known(self) -> list[int]:
        """The parameters whose exact values are known."""
        return [index for index, held in self.parameters.items() if held.read_exact]

    @property
    def is_linear(self) -> bool:
        return self.op in LINEAR_OPS and self.axis is not None and WEIGHTS in self.known

    @property
    def is_depthwise(self) -> bool:
        return self.op == "Conv" and self.groups != 1 and self.parameters[WEIGHTS].shape[1:2] == (1,)

    def has_channels(self, index: int) -> bool:
        """Whether this parameter has a slice for each output channel."""
        return self.axis is not None and (index == WEIGHTS or self.is_rebuilt)

    def per_output(self, values: Array) -> Array:
        """Reshape one value for each output channel, so that it broadcasts against the weights."""
        return values.reshape(
            [-1 if at == self.axis else 1 for at in range(len(self.parameters[WEIGHTS].shape))]
        )

    def per_input(self, values: Array) -> Array | None:
        """Reshape one value for each input channel likewise. None if their number does not fit."""
        shape = self.parameters[WEIGHTS].shape
        if self.axis is None or values.size != shape[1 - self.axis] * self.groups:
            return None
        if self.axis == 0:
            values = values.reshape(self.groups, -1).repeat(shape[0] // self.groups, axis=0)
        return values.reshape(-1, 1 if self.axis else shape[1], *[1] * (len(shape) - 2))

    def rescale(self, values: Array, index: int, read: Array | None, written: Array | None) -> Array:
        """Adapt a parameter to the gains on the channels that this operator reads and writes."""
        if read is not None and index == WEIGHTS and (spread := self.per_input(read)) is not None:
            values = values / spread
        return (
            values if written is None else values * (written if index == BIAS else self.per_output(written))
        )


class Encoded(NamedTuple):
    """A parameter as a file stores it."""

    codes: Array
    params: QuantParams | None = None

    @classmethod
    def of(cls, values: Array, params: QuantParams) -> "Encoded":
        return cls(params.quantize(values).astype(params.dtype), params)

    @property
    def values(self) -> Array:
        return self.params.dequantize(self.codes) if self.params else self.codes
