"""What entries are matched against: the reference's names, shapes and values, and its float model if any."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from functools import cached_property, lru_cache

import numpy as np

from tracediff.backends.float_model import FloatModel
from tracediff.backends.options import RunOptions
from tracediff.backends.session import Run
from tracediff.base.arrays import Array, Shape, Tensors, is_numeric
from tracediff.base.errors import TracediffError
from tracediff.data.traces.trace import Trace
from tracediff.graph.model import Model
from tracediff.graph.ops import LINEAR_OPS
from tracediff.graph.topology import Topology, ValueGroups
from tracediff.pairing.values.entries import NameIndex
from tracediff.pairing.values.sample import Shortlist, ValueSample

_LONGEST_REPLAY = 16  # nodes with weights; further from a pair, the reference's own values are as good
_LONGEST_FUSION = 5  # nodes, as in a decomposed GELU
_UNFUSED = ("Conv", "MatMul", "Gemm")
_SIZED_BY_VALUES = {"NonMaxSuppression", "NonZero", "Unique", "Compress", "If", "Loop"}


class SampledReference:
    def __init__(
        self, trace: Trace, model: Model | None, options: RunOptions, has_values: bool = True
    ) -> None:
        """Without `has_values`, the trace ran on made-up inputs, and only its shapes count."""
        self.trace, self.model, self.has_values, self._options = trace, model, has_values, options
        self.topology = (model.topology if model else trace.info.topology) or Topology((), (), ())
        groups = ValueGroups(self.topology if self.topology.nodes else Topology((), tuple(trace.names), ()))
        traced, coded = set(trace.names), trace.info.quantizations
        chosen = {group: groups.choose_traced(group, traced, coded) for group in groups.members}
        self._labels = {name: groups.label(group) for group, name in chosen.items() if name}
        self.shapes: dict[str, Shape] = {}  # in graph order
        self.dtypes: dict[str, np.dtype] = {}
        self.sampled: dict[str, ValueSample] = {}
        self._later_shapes: dict[int, dict[str, Shape]] = {}
        self._compile = lru_cache(maxsize=8)(self._compile_part)
        for name, value in self._read(0):
            self.shapes[name] = value.shape
            # With no graph to say otherwise, integers are codes: real values, in units of their step.
            self.dtypes[name] = value.dtype if self.topology.nodes else np.dtype(np.float32)
            if has_values:
                self.sampled[name] = ValueSample(value)

    def _read(self, sample: int) -> Iterator[tuple[str, Array]]:
        """Yield each tensor's real values, under the float model's name."""
        chunks = self.trace.stream(list(self._labels), self._options.max_memory, "Reading", [sample])
        for _, chunk, values in chunks:
            for name in (name for name in chunk if is_numeric(values[name])):
                yield self._labels[name], self.trace.real(name, values[name])

    @cached_property
    def has_open_shapes(self) -> bool:
        specs = self.model.inputs if self.model else []
        return any(spec.shape is None or None in spec.shape[1:] for spec in specs)

    def shape_in(self, tensor: str, sample: int) -> Shape:
        """Find the tensor's shape in a given sample, for a model whose shapes vary."""
        if sample not in self._later_shapes:
            values = self._read(sample % len(self.trace.samples))
            self._later_shapes[sample] = {name: value.shape for name, value in values}
        return self._later_shapes[sample].get(tensor, self.shapes[tensor])

    def is_sized_by_values(self, tensor: str, sample: int) -> bool:
        """Whether the tensor's size depends on values, as the number of a detector's boxes does."""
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

    def list_alike(self, tensor: str, sampled: ValueSample) -> list[str]:
        """List the few tensors of this one's shape whose values are most like `sampled`."""
        return self._by_shape[self.shapes[tensor]].find(sampled)

    @cached_property
    def _by_shape(self) -> dict[Shape, Shortlist[str]]:
        groups = defaultdict(list)
        for name, sampled in self.sampled.items():
            groups[self.shapes[name]].append((name, sampled))
        return {shape: Shortlist(members) for shape, members in groups.items()}

    @cached_property
    def one_of_each_shape(self) -> list[str]:
        return list({self.shapes[name]: name for name in self.sampled}.values())

    def get_sampled(self, tensors: Sequence[str]) -> dict[str, ValueSample]:
        return {name: self.sampled[name] for name in tensors if name in self.sampled}

    def size(self, tensor: str) -> int:
        return math.prod(self.shapes.get(tensor, (0,)))

    def list_followers(self, tensor: str) -> list[str]:
        """List the later tensors of the same size that a toolchain could fuse into this one, nearest first."""
        followers, last = [], [tensor]
        for _ in range(_LONGEST_FUSION):
            readers = [node for name in last for node in self.topology.consumers(name)]
            results = [node.outputs[0] for node in readers if not node.op.startswith(_UNFUSED)]
            last = [name for name in dict.fromkeys(results) if self.size(name) == self.size(tensor)]
            followers += last
        return list(dict.fromkeys(followers))

    def predict(
        self, tensors: Sequence[str], paired: Container[str], values: Callable[[str], Array]
    ) -> dict[str, ValueSample]:
        """Replay `tensors` from the dump's `paired` ones, so that a fault upstream does not spoil the match."""
        fallback = self.get_sampled(tensors)
        computed = tuple(name for name in tensors if name in self.topology.producers)
        nodes, sources = self.topology.upstream(computed, paired)
        cuts = [name for name in sources if name in paired and name not in computed]
        is_fed = self.has_values or len(cuts) == len(sources)
        is_far = sum(node.op in LINEAR_OPS for node in nodes) > _LONGEST_REPLAY
        if not (self.model and cuts and is_fed) or (is_far and self.has_values):
            return fallback
        fed = {name: values(name) for name in cuts}
        try:
            run = self._compile(computed, tuple((name, fed[name].dtype) for name in cuts))
            results = run(self._feed | fed)
        except TracediffError:
            return fallback  # the dump's values drove an index or a shape out of range
        fitting = [name for name in computed if results[name].shape == self.shapes[name]]
        return fallback | {name: ValueSample(results[name]) for name in fitting}

    def _compile_part(self, tensors: tuple[str, ...], cuts: tuple[tuple[str, np.dtype], ...]) -> Run:
        assert self.model
        like = {name: np.empty(0, dtype) for name, dtype in cuts}
        return FloatModel(self.model, self._options).compile_part(tensors, like)

    @cached_property
    def _feed(self) -> Tensors:
        return self.trace.feed(0)
