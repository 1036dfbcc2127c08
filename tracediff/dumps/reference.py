"""What a dump is placed against: the reference's names, shapes and values, and its float model if there is one."""

import math
from collections.abc import Callable, Container, Sequence
from functools import cached_property

import numpy as np

from tracediff.dumps.names import NameIndex
from tracediff.dumps.value_sample import ValueSample
from tracediff.errors import TracediffError
from tracediff.graph.model import Model
from tracediff.graph.quantized import CONVERSIONS
from tracediff.graph.rewrite import extract_part
from tracediff.graph.topology import Topology
from tracediff.runners.options import RunOptions
from tracediff.runners.session import Session
from tracediff.support.arrays import Array, Shape, Tensors, is_numeric
from tracediff.support.memory import split_into_chunks
from tracediff.traces.trace import Trace

_LONGEST_REPLAY = 64  # nodes; so far from the last placed tensor, the reference's own values are as good
_LONGEST_FUSION = 5  # nodes, as in a decomposed GELU
_UNFUSED = ("Conv", "MatMul", "Gemm")
_SIZED_BY_VALUES = {"NonMaxSuppression", "NonZero", "Unique", "Compress", "If", "Loop"}


class DumpReference:
    def __init__(
        self, trace: Trace, model: Model | None, options: RunOptions, has_values: bool = True
    ) -> None:
        """Without `has_values`, the trace ran on made-up inputs, and only its shapes count."""
        self.trace, self.model, self.has_values = trace, model, has_values
        self.topology = (model.topology if model else trace.info.topology) or Topology((), (), ())
        self._options = options
        self._taps = self._activations()
        self.shapes: dict[str, Shape] = {}  # in graph order
        self.dtypes: dict[str, np.dtype] = {}
        self.probes: dict[str, ValueSample] = {}
        self._later_shapes: dict[int, dict[str, Shape]] = {}
        self._visit(0, self._keep)

    def _activations(self) -> dict[str, str]:
        """The traced tensor that holds each value. A quantized trace holds it under a quantizer's name."""
        if not self.topology.nodes:
            return {name: name for name in self.trace.names}
        topology = self.topology
        taps = filter(set(self.trace.names).__contains__, topology.activations)
        return {topology.origin(tap, CONVERSIONS, stops=topology.outputs): tap for tap in taps}

    def _visit(self, sample: int, visitor: Callable[[str, Array], None]) -> None:
        sizes = self.trace.sizes()
        costs = {name: 8 * sizes.get(tap, 0) for name, tap in self._taps.items()}
        for chunk in split_into_chunks(list(self._taps), costs, self._options.max_memory):
            values = self.trace.reader([self._taps[name] for name in chunk])(sample)
            for name in chunk:
                if is_numeric(value := values[self._taps[name]]):
                    visitor(name, self.trace.real(self._taps[name], value))

    def _keep(self, name: str, value: Array) -> None:
        # With no graph to say otherwise, integers are codes: real values, in units of their step.
        self.shapes[name] = value.shape
        self.dtypes[name] = value.dtype if self.topology.nodes else np.dtype(np.float32)
        if self.has_values:
            self.probes[name] = ValueSample(value)

    @cached_property
    def has_open_shapes(self) -> bool:
        specs = self.model.inputs if self.model else []
        return any(spec.shape is None or None in spec.shape[1:] for spec in specs)

    def shape_in(self, tensor: str, sample: int) -> Shape:
        """For a model whose shapes vary from sample to sample."""
        if sample not in self._later_shapes:
            shapes = self._later_shapes[sample] = {}
            self._visit(
                sample % len(self.trace.samples), lambda name, value: shapes.update({name: value.shape})
            )
        return self._later_shapes[sample].get(tensor, self.shapes[tensor])

    def is_sized_by_values(self, tensor: str, sample: int) -> bool:
        """Like a detector's boxes, whose number the candidate may get wrong."""
        if self.shape_in(tensor, sample) != self.shapes[tensor] and not self.has_open_shapes:
            return True
        return any(node.op in _SIZED_BY_VALUES for node in self.topology.upstream([tensor], ())[0])

    @cached_property
    def names(self) -> NameIndex:
        nodes = {n.name: n.outputs[0] for n in self.topology.nodes if n.name and n.outputs[0] in self.shapes}
        return NameIndex(self.shapes, nodes)

    @cached_property
    def constants(self) -> NameIndex:
        read = (name for node in self.topology.nodes for name in (*node.inputs, *node.outputs))
        return NameIndex(name for name in read if name and name not in self.topology.activations)

    def size(self, tensor: str) -> int:
        return math.prod(self.shapes.get(tensor, (0,)))

    def followers(self, tensor: str) -> list[str]:
        """The tensors of the same size that a toolchain could fuse into this one, nearest first."""
        found, last = [], [tensor]
        for _ in range(_LONGEST_FUSION):
            readers = [node for name in last for node in self.topology.consumers(name)]
            results = [node.outputs[0] for node in readers if not node.op.startswith(_UNFUSED)]
            last = [name for name in dict.fromkeys(results) if self.size(name) == self.size(tensor)]
            found += last
        return list(dict.fromkeys(found))

    def expected(
        self, tensors: Sequence[str], placed: Container[str], values: Callable[[str], Array]
    ) -> dict[str, ValueSample]:
        """What the float model makes of the dump's `placed` tensors. A fault upstream does not spoil that."""
        fallback = {name: self.probes[name] for name in tensors if name in self.probes}
        computed = [name for name in tensors if name in self.topology.producers]
        nodes, sources = self.topology.upstream(computed, placed)
        cuts = [name for name in sources if name in placed and name not in computed]
        is_fed = self.has_values or len(cuts) == len(sources)
        if not (self.model and cuts and is_fed) or (len(nodes) > _LONGEST_REPLAY and self.has_values):
            return fallback
        fed = {name: values(name) for name in cuts}
        try:
            part = extract_part(self.model, computed, {name: value.dtype for name, value in fed.items()})
            unfused = RunOptions(opt_level="none", custom_ops=self._options.custom_ops)
            results = Session(part, unfused).run(self._feed | fed)
        except TracediffError:
            return fallback  # the dump's values drove an index or a shape out of range
        return fallback | {
            name: ValueSample(results[name]) for name in computed if results[name].shape == self.shapes[name]
        }

    @cached_property
    def _feed(self) -> Tensors:
        return self.trace.feed(0)
