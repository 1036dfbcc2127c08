"""The two sides of a comparison, and all that is decided about them before measuring."""

from collections.abc import Collection, Container
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tracediff.backends.options import RunOptions
from tracediff.backends.stream import Stream
from tracediff.base import thresholds
from tracediff.base.arrays import Array, Shape, Tensors
from tracediff.base.errors import pluralize
from tracediff.base.levels import QuantParams
from tracediff.base.masks import is_masking_op
from tracediff.base.resources import count_threads, find_budget, find_chunk_budget
from tracediff.data.traces.trace import Trace
from tracediff.graph.model import Model
from tracediff.graph.topology import Node, Topology
from tracediff.judging.judge import Judge
from tracediff.judging.padding import AnswerLengths, Padding, find_padding
from tracediff.pairing.eager.trace import HookedTrace, is_same_model
from tracediff.pairing.pairs import Pair
from tracediff.pairing.unmatched import Unmatched

_MOST_KEPT_BYTES = 1 << 29


@dataclass(frozen=True)
class Sides:
    """Two traces are enough to compare. The float model adds blame, and the candidate's model more causes."""

    reference: Trace
    candidate: Trace
    float_model: Model | None = None
    candidate_model: Model | None = None
    options: RunOptions = field(default_factory=RunOptions)
    stream: Stream | None = None  # of which the samples are some steps
    answers: AnswerLengths = field(default_factory=dict)

    def declared_params(self, pair: Pair) -> QuantParams | None:
        return self.candidate.info.quantizations.get(pair.candidate_tensor)

    @property
    def reruns_for_each_chunk(self) -> bool:
        return self.reference.reruns_for_each_chunk or self.candidate.reruns_for_each_chunk

    @cached_property
    def chunk_values(self) -> int:
        """How many of one side's values a chunk may hold."""
        return (
            find_chunk_budget(self.options.max_memory, self.reruns_for_each_chunk) // self._bytes_of_a_value
        )

    @cached_property
    def spare_bytes(self) -> int:
        """How much of what is kept from the chunks stays in memory."""
        return min(find_budget(self.options.max_memory) // 8, _MOST_KEPT_BYTES)

    def count_threads(self, values: int) -> int:
        """How many samples to read side by side, with so many `values` in each."""
        if not (self.reference.is_thread_safe and self.candidate.is_thread_safe):
            return 1
        room = find_chunk_budget(self.options.max_memory, is_rerun=True) // self._bytes_of_a_value
        return max(1, min(count_threads(), room // max(1, values)))

    @property
    def _bytes_of_a_value(self) -> int:
        return 16 if self.float_model else 8  # both sides in float32; and the replay, with working room

    @property
    def hooked(self) -> HookedTrace | None:
        """The reference, if it holds a module's values and the candidate is that module's export."""
        reference = self.reference
        if isinstance(reference, HookedTrace) and is_same_model(reference.reference, self.candidate):
            return reference
        return None


@dataclass(frozen=True)
class Slices:
    """Some slices of a tensor along one axis."""

    axis: int
    chosen: tuple[bool, ...]

    def take(self, values: Array) -> Array:
        fits = self.axis < values.ndim and values.shape[self.axis] == len(self.chosen)
        return values.compress(self.chosen, self.axis) if fits else values


@dataclass(frozen=True, eq=False)
class ComparisonSetup:
    """Tensors go by the reference's names. A layer is the float nodes between paired tensors, named by the last."""

    topology: Topology  # the float model's, or else the reference's
    pairs: dict[str, Pair]  # in graph order
    unmatched: list[Unmatched]
    cuts: frozenset[str]  # the paired tensors at which layers end
    sources: dict[str, list[str]]  # for each layer, the cuts and inputs that it reads
    sizes: dict[str, int]  # the values in each, on the first sample; roughly
    chunks: list[list[str]]  # runs of paired tensors that fit in memory together
    random: frozenset[str]  # layers whose noise differs between the sides
    answers: AnswerLengths = field(default_factory=dict)
    # Decided on the first sample:
    orders: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of axes that the candidate transposed
    reshaped: frozenset[str] = frozenset()  # held in another shape, whether transposed or not
    # Where one Transpose gives that shape.
    transposes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # As the candidate stores it; as float has it.
    types: dict[str, tuple[np.dtype, np.dtype]] = field(default_factory=dict)
    shapes: dict[str, Shape] = field(default_factory=dict)  # the reference's
    unpadded: frozenset[str] = frozenset()  # they follow from images alone, whatever their shape
    small_slices: dict[str, Slices] = field(default_factory=dict)
    judge: Judge = field(default_factory=Judge)
    raw_inputs: tuple[str, ...] = ()  # which the candidate preprocesses by itself, and so are not paired
    rescaled: frozenset[str] = frozenset()  # by a gain per channel that a later layer undoes

    def find_padding(self, feed: Tensors) -> Padding:
        return find_padding(feed, self.topology).with_answer(feed, self.answers)

    def nodes(self, tensor: str) -> list[Node]:
        """The float nodes of the layer that ends in `tensor`."""
        return self.topology.upstream([tensor], self.cuts)[0]

    def computing_nodes(self, tensor: str) -> list[Node]:
        """The same, without those that only make constants."""
        return list(filter(self.topology.operands, self.nodes(tensor)))

    def is_span(self, tensor: str) -> bool:
        """Whether so little was paired before `tensor` that its layer is a whole span of the model."""
        return sum(map(self.topology.has_weights, self.nodes(tensor))) > thresholds.LONGEST_LAYER

    def describe_few_pairs(self) -> str | None:
        """Say so, if most weights lie in spans or after the last pair."""
        layers = (self.nodes(name) for name in self.pairs if not self.is_span(name))
        seen = {node for nodes in layers for node in nodes if self.topology.has_weights(node)}
        count = sum(map(self.topology.has_weights, self.topology.nodes))
        if len(seen) >= thresholds.LEAST_PAIRED * count:
            return None
        return f"Only {len(seen)} of {pluralize(count, 'layer')} with weights could be paired"

    def in_graph_order(self, tensors: Container[str]) -> list[str]:
        return [name for name in self.pairs if name in tensors]

    def add_inseparable(self, layers: Collection[str], apart: frozenset[str]) -> set[str]:
        """Add the layers on both sides of each tensor at which the two models cannot be joined."""
        whole = set(layers)
        for name in (pending := list(whole)):
            more = {*apart.intersection(self.sources[name]), *(self.readers[name] if name in apart else ())}
            pending += more - whole
            whole |= more
        return whole

    def channel_axis(self, tensor: str, values: Array) -> int:
        """Without a graph, four axes are taken to be NCHW."""
        return self.topology.channel_axis(tensor) if self.topology.nodes or values.ndim != 4 else 1

    @cached_property
    def readers(self) -> dict[str, list[str]]:
        """For each paired tensor, the layers that read it."""
        readers: dict[str, list[str]] = {name: [] for name in self.pairs}
        for name in self.pairs:
            for source in filter(readers.__contains__, self.sources[name]):
                readers[source].append(name)
        return readers

    @cached_property
    def can_mask(self) -> bool:
        """Whether the graph, if there is one, has an operator that hugely negative values could be meant for."""
        return not self.topology.nodes or any(map(is_masking_op, {node.op for node in self.topology.nodes}))

    @cached_property
    def candidate_cuts(self) -> frozenset[str]:
        return frozenset(pair.candidate_tensor for pair in self.pairs.values())

    @property
    def judged_tensors(self) -> set[str]:
        """The paired outputs, and whatever else the judge reads."""
        return self.pairs.keys() & {*self.topology.outputs, *self.judge.tensors}

    @cached_property
    def chunk_of(self) -> dict[str, int]:
        return {name: index for index, chunk in enumerate(self.chunks) for name in chunk}
