"""Read both traces side by side, with the replay, a piece of the model at a time."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from tracediff.arrays import Array, Tensors, is_numeric
from tracediff.diff.align import aligned, confirmed_order, without_ones
from tracediff.diff.match import Pair
from tracediff.diff.replay import Replay
from tracediff.errors import Notice, TracediffError
from tracediff.graph.model import Model
from tracediff.graph.quantization import Quantization
from tracediff.graph.shapes import non_tensors
from tracediff.graph.topology import Node, Topology
from tracediff.memory import pieces
from tracediff.runners.options import RunOptions
from tracediff.traces.trace import Trace

_NOT_CUT = ("Sequence", "SplitToSequence", "Optional", "String", "ZipMap")
# Integers that follow from real values, and so may differ. For shapes and the like, the reference's are fed.
_SELECTIONS = {"ArgMax", "ArgMin", "TopK", "NonMaxSuppression", "NonZero"}


@dataclass(frozen=True)
class View:
    """One layer on one sample, in real values and in the reference's shape."""

    reference: Array
    candidate: Array
    expected: Array | None  # the float layer applied to `inputs`; None without a replay
    actual: Array  # `candidate`, less any rescaling that a later layer undoes
    inputs: Tensors  # what the candidate gave the layer, by the reference's names
    stored: Tensors  # the same and the result as the candidate holds them, by its own names


class Bench:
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
        self.warnings: list[Notice] = []
        self.orders: dict[str, tuple[int, ...] | None] = {}  # for tensors that the candidate transposed
        self._loaded = (0, self.rescaled)
        self._piece: _Piece | None = None
        self._frame: Frame | None = None
        sizes = reference.sizes()
        copies = 4 if model else 2  # both sides, the replay, and working room
        costs = {pair.tensor: 4 * copies * sizes.get(pair.reference_tensor, 0) for pair in pairs}
        self.pieces = pieces(list(self.pairs), costs, max_memory)
        reference.will_read([pair.reference_tensor for pair in pairs])
        candidate.will_read([pair.candidate_tensor for pair in pairs])
        self._piece_of = {name: number for number, piece in enumerate(self.pieces) for name in piece}

    @cached_property
    def sources(self) -> dict[str, list[str]]:
        """For each tensor, the nearest paired tensors and inputs upstream."""
        return {name: self.topology.upstream([name], self.cuts)[1] for name in self.pairs}

    @cached_property
    def cuts(self) -> set[str]:
        """Where layers end. Sequences and strings pass between nodes inside a layer."""
        ends = {name for name in self.pairs if not (self.topology.op(name) or "").startswith(_NOT_CUT)}
        return ends - non_tensors(self.model) if self.model else ends

    def nodes(self, tensor: str) -> list[Node]:
        """The float nodes of the layer that ends in `tensor`."""
        return self.topology.upstream([tensor], self.cuts)[0]

    def unpair(self, name: str) -> None:
        """Stop comparing an input, so that the replay is fed the reference's."""
        del self.pairs[name]
        self.pieces[self._piece_of[name]].remove(name)
        self.preprocesses_itself = True
        self._piece = self._frame = None

    def channel_axis(self, tensor: str, values: Array) -> int:
        """Without a graph, four axes are taken to be NCHW."""
        return self.topology.channel_axis(tensor) if self.topology.nodes or values.ndim != 4 else 1

    def declared(self, tensor: str) -> Quantization | None:
        return self.candidate.info.quantizations.get(self.pairs[tensor].candidate_tensor)

    def frame(self, piece: int, sample: int) -> "Frame":
        """Only the last piece and sample stay in memory, so callers should finish one before the next."""
        if self._piece is None or self._loaded != (piece, self.rescaled):
            wanted = self._with_rescaled_sources(self.pieces[piece])
            if self._piece is None or self._piece.tensors != wanted:
                self._piece = self._frame = None
                self._piece = _Piece(self, wanted)
            self._loaded = (piece, self.rescaled)
        if self._frame is None or self._frame.sample != sample:
            self._frame = None
            self._frame = Frame(self, self._piece, sample)
        return self._frame

    def view(self, tensor: str, sample: int) -> View | None:
        return self.frame(self._piece_of[tensor], sample).view(tensor)

    def unfused(self, tensor: str, views: list[View]) -> list[Array] | None:
        """The layer without the runtime's integer kernels, from a candidate that can run it so."""
        results = self.candidate.unfused(self.pairs[tensor].candidate_tensor, [v.stored for v in views]) or []
        fits = [result.shape for result in results] == [view.actual.shape for view in views]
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

    def __init__(self, bench: Bench, tensors: list[str]) -> None:
        self.tensors = tensors
        sources = {source for name in tensors for source in bench.sources[name]} if bench.model else set()
        self.pairs = [bench.pairs[name] for name in bench.in_graph_order({*tensors, *sources})]
        self.inputs = list(bench.topology.inputs if bench.model else ())
        self.read_candidate = bench.candidate.reader([pair.candidate_tensor for pair in self.pairs])
        self.read_reference = bench.reference.reader(
            [*(p.reference_tensor for p in self.pairs), *self.inputs]
        )
        self.replay: Replay | None = None


class Frame:
    """One piece of both traces, on one sample."""

    def __init__(self, bench: Bench, piece: _Piece, sample: int) -> None:
        self._bench, self._piece, self.sample = bench, piece, sample
        self.stored_reference = piece.read_reference(sample)
        self.stored_candidate = piece.read_candidate(sample)
        self._replayed: tuple[frozenset[str], Tensors, Tensors] | None = None
        self._real: dict[str, tuple[Array, Array] | None] = {}

    def both(self, tensor: str) -> tuple[Array, Array] | None:
        """Real values in one shape, or None if the two cannot be compared."""
        if tensor in self._real:
            return self._real[tensor]
        bench, pair = self._bench, self._bench.pairs[tensor]
        ours, theirs = self.stored(tensor)
        if not (is_numeric(ours) and is_numeric(theirs)):
            return None
        ours = bench.reference.real(pair.reference_tensor, ours)
        theirs = bench.candidate.real(pair.candidate_tensor, theirs)
        if tensor not in bench.orders:
            is_same = without_ones(ours.shape) == without_ones(theirs.shape)
            bench.orders[tensor] = None if is_same else confirmed_order(ours, theirs)
        fitted = aligned(theirs, ours.shape, bench.orders[tensor])
        result = None if fitted is None else (ours, fitted)
        if bench.model:
            self._real[tensor] = result  # the replay reads it again
        return result

    def stored(self, tensor: str) -> tuple[Array, Array]:
        pair = self._bench.pairs[tensor]
        return self.stored_reference[pair.reference_tensor], self.stored_candidate[pair.candidate_tensor]

    def view(self, tensor: str) -> View | None:
        both = self.both(tensor)
        if both is None:
            return None
        bench = self._bench
        replayed, fed = self.replayed()
        expected = replayed.get(tensor)
        if expected is None or expected.shape != both[0].shape:
            return View(*both, None, both[1], {}, {})
        sources = bench.sources[tensor]
        paired = [name for name in sources if name in bench.pairs]
        if any(is_numeric(self.stored(name)[0]) and self.both(name) is None for name in paired):
            return View(*both, None, both[1], {}, {})  # it was replayed on other inputs than it really had
        theirs = [bench.pairs[name].candidate_tensor for name in [*paired, tensor]]
        actual = fed[tensor] if tensor in bench.rescaled else both[1]
        stored = {name: self.stored_candidate[name] for name in theirs}
        return View(*both, expected, actual, {name: fed[name] for name in sources}, stored)

    def feed(self) -> Tensors:
        """The float model's inputs."""
        return {name: self.stored_reference[name] for name in self._piece.inputs}

    def replayed(self) -> tuple[Tensors, Tensors]:
        """What `Replay.run` returns; nothing without a float model."""
        bench = self._bench
        if bench.model and (self._replayed is None or self._replayed[0] != bench.rescaled):
            try:
                self._replayed = (bench.rescaled, *self._replay(bench.model))
            except TracediffError as error:
                message = f"The float model could not be replayed on the candidate's values. {error}"
                bench.warnings.append(Notice("no-replay", message))
                bench.model = None
        return self._replayed[1:] if bench.model and self._replayed else ({}, {})

    def _replay(self, model: Model) -> tuple[Tensors, Tensors]:
        bench, piece = self._bench, self._piece
        reference, candidate = self.feed(), {}
        for pair in piece.pairs:
            both = self.both(pair.tensor)
            reference[pair.tensor] = both[0] if both else self.stored(pair.tensor)[0]
            if both and (both[0].dtype.kind == "f" or bench.topology.op(pair.tensor) in {None, *_SELECTIONS}):
                candidate[pair.tensor] = both[1]
        if piece.replay is None:
            tensors = [name for name in piece.tensors if name in bench.cuts and is_numeric(reference[name])]
            piece.replay = Replay(model, tensors, bench.sources, reference, bench.options)
        return piece.replay.run(reference, candidate, bench.rescaled)
