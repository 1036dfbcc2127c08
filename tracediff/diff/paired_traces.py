"""Read both traces side by side, with the replay, a piece of the model at a time."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from tracediff.diff.pairing import Pair
from tracediff.diff.replay import Replay
from tracediff.errors import TracediffError, WarningRecord
from tracediff.graph.model import Model
from tracediff.graph.quantized import QuantParams
from tracediff.graph.shapes import find_non_tensors
from tracediff.graph.topology import Node, Topology
from tracediff.numerics.layout import align_to_shape, find_axis_order, without_ones
from tracediff.runners.options import RunOptions
from tracediff.support.arrays import Array, Tensors, is_numeric
from tracediff.support.memory import split_into_chunks
from tracediff.traces.trace import Trace

_NOT_CUT = ("Sequence", "SplitToSequence", "Optional", "String", "ZipMap")
# Integers that follow from real values, and so may differ. For shapes and the like, the reference's are fed.
_SELECTIONS = {"ArgMax", "ArgMin", "TopK", "NonMaxSuppression", "NonZero"}


@dataclass(frozen=True)
class LayerValues:
    """One layer on one sample, in real values and in the reference's shape."""

    reference: Array
    candidate: Array
    replayed: Array | None  # the float layer applied to `inputs`; None without a replay
    unscaled: Array  # `candidate`, less any rescaling that a later layer undoes
    inputs: Tensors  # what the candidate gave the layer, by the reference's names
    stored: Tensors  # the same and the result as the candidate holds them, by its own names


class PairedTraces:
    def __init__(
        self,
        reference: Trace,
        candidate: Trace,
        pairs: list[Pair],
        model: Model | None,
        max_memory: int | None,
        custom_ops: Sequence[str],
    ) -> None:
        self.reference, self.candidate, self.model = reference, candidate, model
        self.pairs = {pair.tensor: pair for pair in pairs}
        self.topology = (model.topology if model else reference.info.topology) or Topology((), (), ())
        self.options = RunOptions(custom_ops=custom_ops)  # for all that is made from the float model
        self.rescaled: frozenset[str] = frozenset()
        self.preprocesses_itself = False  # said of the candidate
        self.warnings: list[WarningRecord] = []
        self.orders: dict[str, tuple[int, ...] | None] = {}  # for tensors that the candidate transposed
        self._loaded = (0, self.rescaled)
        self._piece: _Piece | None = None
        self._frame: SampleChunk | None = None
        sizes = reference.sizes()
        copies = 4 if model else 2  # both sides, the replay, and working room
        costs = {pair.tensor: 4 * copies * sizes.get(pair.reference_tensor, 0) for pair in pairs}
        self.chunks = split_into_chunks(list(self.pairs), costs, max_memory)
        reference.will_read([pair.reference_tensor for pair in pairs])
        candidate.will_read([pair.candidate_tensor for pair in pairs])
        self._piece_of = {name: number for number, chunk in enumerate(self.chunks) for name in chunk}

    @cached_property
    def sources(self) -> dict[str, list[str]]:
        """For each tensor, the nearest paired tensors and inputs upstream."""
        return {name: self.topology.upstream([name], self.cuts)[1] for name in self.pairs}

    @cached_property
    def cuts(self) -> set[str]:
        """Where layers end. Sequences and strings pass between nodes inside a layer."""
        ends = {name for name in self.pairs if not (self.topology.op(name) or "").startswith(_NOT_CUT)}
        return ends - find_non_tensors(self.model) if self.model else ends

    def nodes(self, tensor: str) -> list[Node]:
        """The float nodes of the layer that ends in `tensor`."""
        return self.topology.upstream([tensor], self.cuts)[0]

    def unpair(self, name: str) -> None:
        """Stop comparing an input, so that the replay is fed the reference's."""
        del self.pairs[name]
        self.chunks[self._piece_of[name]].remove(name)
        self.preprocesses_itself = True
        self._piece = self._frame = None

    def channel_axis(self, tensor: str, values: Array) -> int:
        """Without a graph, four axes are taken to be NCHW."""
        return self.topology.channel_axis(tensor) if self.topology.nodes or values.ndim != 4 else 1

    def declared(self, tensor: str) -> QuantParams | None:
        return self.candidate.info.quantizations.get(self.pairs[tensor].candidate_tensor)

    def frame(self, chunk: int, sample: int) -> "SampleChunk":
        """Only the last piece and sample stay in memory, so callers should finish one before the next."""
        if self._piece is None or self._loaded != (chunk, self.rescaled):
            wanted = self._with_rescaled_sources(self.chunks[chunk])
            if self._piece is None or self._piece.tensors != wanted:
                self._piece = self._frame = None
                self._piece = _Piece(self, wanted)
            self._loaded = (chunk, self.rescaled)
        if self._frame is None or self._frame.sample != sample:
            self._frame = None
            self._frame = SampleChunk(self, self._piece, sample)
        return self._frame

    def view(self, tensor: str, sample: int) -> LayerValues | None:
        return self.frame(self._piece_of[tensor], sample).view(tensor)

    def unfused(self, tensor: str, views: list[LayerValues]) -> list[Array] | None:
        """The layer without the runtime's integer kernels, from a candidate that can run it so."""
        results = self.candidate.unfused(self.pairs[tensor].candidate_tensor, [v.stored for v in views]) or []
        fits = [result.shape for result in results] == [view.unscaled.shape for view in views]
        return results if fits else None

    def feed(self, sample: int) -> Tensors:
        """The float model's inputs."""
        return self.frame(self._loaded[0], sample).feed()

    def in_graph_order(self, tensors: Collection[str]) -> list[str]:
        return [name for name in self.pairs if name in tensors]

    def _with_rescaled_sources(self, tensors: Sequence[str]) -> list[str]:
        wanted = set(tensors)
        for name in reversed(self.pairs if self.rescaled else ()):
            if name in wanted:
                wanted.update(self.rescaled.intersection(self.sources[name]))
        return self.in_graph_order(wanted)


class _Piece:
    """The sessions that serve some of the tensors."""

    def __init__(self, paired: PairedTraces, tensors: list[str]) -> None:
        self.tensors = tensors
        sources = {source for name in tensors for source in paired.sources[name]} if paired.model else set()
        self.pairs = [paired.pairs[name] for name in paired.in_graph_order({*tensors, *sources})]
        self.inputs = list(paired.topology.inputs if paired.model else ())
        self.read_candidate = paired.candidate.reader([pair.candidate_tensor for pair in self.pairs])
        self.read_reference = paired.reference.reader(
            [*(p.reference_tensor for p in self.pairs), *self.inputs]
        )
        self.replay: Replay | None = None


class SampleChunk:
    """One piece of both traces, on one sample."""

    def __init__(self, paired: PairedTraces, chunk: _Piece, sample: int) -> None:
        self._bench, self._piece, self.sample = paired, chunk, sample
        self.stored_reference = chunk.read_reference(sample)
        self.stored_candidate = chunk.read_candidate(sample)
        self._replayed: tuple[frozenset[str], Tensors, Tensors] | None = None
        self._real: dict[str, tuple[Array, Array] | None] = {}

    def both(self, tensor: str) -> tuple[Array, Array] | None:
        """Real values in one shape, or None if the two cannot be compared."""
        if tensor in self._real:
            return self._real[tensor]
        paired, pair = self._bench, self._bench.pairs[tensor]
        ours, theirs = self.stored(tensor)
        if not (is_numeric(ours) and is_numeric(theirs)):
            return None
        ours = paired.reference.real(pair.reference_tensor, ours)
        theirs = paired.candidate.real(pair.candidate_tensor, theirs)
        if tensor not in paired.orders:
            is_same = without_ones(ours.shape) == without_ones(theirs.shape)
            paired.orders[tensor] = None if is_same else find_axis_order(ours, theirs)
        fitted = align_to_shape(theirs, ours.shape, paired.orders[tensor])
        result = None if fitted is None else (ours, fitted)
        if paired.model:
            self._real[tensor] = result  # the replay reads it again
        return result

    def stored(self, tensor: str) -> tuple[Array, Array]:
        pair = self._bench.pairs[tensor]
        return self.stored_reference[pair.reference_tensor], self.stored_candidate[pair.candidate_tensor]

    def view(self, tensor: str) -> LayerValues | None:
        both = self.both(tensor)
        if both is None:
            return None
        paired = self._bench
        replayed, fed = self.replayed()
        expected = replayed.get(tensor)
        if expected is None or expected.shape != both[0].shape:
            return LayerValues(*both, None, both[1], {}, {})
        sources = paired.sources[tensor]
        held = [name for name in sources if name in paired.pairs]
        if any(is_numeric(self.stored(name)[0]) and self.both(name) is None for name in held):
            return LayerValues(
                *both, None, both[1], {}, {}
            )  # it was replayed on other inputs than it really had
        theirs = [paired.pairs[name].candidate_tensor for name in [*held, tensor]]
        actual = fed[tensor] if tensor in paired.rescaled else both[1]
        stored = {name: self.stored_candidate[name] for name in theirs}
        return LayerValues(*both, expected, actual, {name: fed[name] for name in sources}, stored)

    def feed(self) -> Tensors:
        """The float model's inputs."""
        return {name: self.stored_reference[name] for name in self._piece.inputs}

    def replayed(self) -> tuple[Tensors, Tensors]:
        """What `Replay.run` returns; nothing without a float model."""
        paired = self._bench
        if paired.model and (self._replayed is None or self._replayed[0] != paired.rescaled):
            try:
                self._replayed = (paired.rescaled, *self._replay(paired.model))
            except TracediffError as error:
                message = f"The float model could not be replayed on the candidate's values. {error}"
                paired.warnings.append(WarningRecord("no-replay", message))
                paired.model = None
        return self._replayed[1:] if paired.model and self._replayed else ({}, {})

    def _replay(self, model: Model) -> tuple[Tensors, Tensors]:
        paired, chunk = self._bench, self._piece
        reference, candidate = self.feed(), {}
        for pair in chunk.pairs:
            both = self.both(pair.tensor)
            reference[pair.tensor] = both[0] if both else self.stored(pair.tensor)[0]
            if both and (
                both[0].dtype.kind == "f" or paired.topology.op(pair.tensor) in {None, *_SELECTIONS}
            ):
                candidate[pair.tensor] = both[1]
        if chunk.replay is None:
            tensors = [name for name in chunk.tensors if name in paired.cuts and is_numeric(reference[name])]
            chunk.replay = Replay(model, tensors, paired.sources, reference, paired.options)
        return chunk.replay.run(reference, candidate, paired.rescaled)
