"""One chunk of both traces on one sample: as stored, as real values, and replayed."""

import copy
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

from tracediff.backends.float_model import FloatModel
from tracediff.base.arrays import Array, Spool, Tensors, is_numeric
from tracediff.base.layout import align_to_shape
from tracediff.base.resources import count_threads, map_in_threads
from tracediff.graph.ops import SELECTIONS
from tracediff.judging.padding import Padding
from tracediff.measure.replay import Replay, Replayed
from tracediff.measure.setup import ComparisonSetup, Sides
from tracediff.pairing.pairs import Pair

_LEAST_SHARED = 20_000  # values in a layer; for fewer, threads only wait for each other
_MEASURING = threading.Lock()  # so samples with small layers are only run side by side, and measured in turn

T = TypeVar("T")


@dataclass(frozen=True)
class LayerValues:
    """One layer on one sample, in real values and in the reference's shape."""

    reference: Array
    candidate: Array
    replayed: Array | None  # the float layer applied to `inputs`; None without a replay
    unscaled: Array  # `candidate`, less any rescaling that a later layer undoes
    inputs: Tensors  # what the candidate gave the layer, by the reference's names
    stored: Tensors  # the same and the result as the candidate holds them, by its own names
    real: Array | None = None  # marks the real tokens, where there is padding

    def list_arrays(self) -> dict[int, Array]:
        """By identity, since several fields may hold one."""
        held = (
            self.reference,
            self.candidate,
            self.replayed,
            self.unscaled,
            *self.inputs.values(),
            *self.stored.values(),
        )
        return {id(array): array for array in held if array is not None and is_numeric(array)}

    def spooled(self, spool: Spool) -> "LayerValues":
        """The same values, of which those that do not fit in memory are mapped from a file."""
        moved = {key: spool.keep(array)() for key, array in self.list_arrays().items()}

        def move(held: Any) -> Any:
            return (
                {name: move(v) for name, v in held.items()}
                if isinstance(held, dict)
                else moved.get(id(held), held)
            )

        return LayerValues(**move(vars(self)))


class ChunkReader:
    """The sessions that serve the layers `tensors`. They read `names`, which may be a part `among` all pairs."""

    def __init__(
        self,
        sides: Sides,
        spool: Spool,
        setup: ComparisonSetup,
        tensors: list[str],
        names: list[str],
        among: list[Pair],
    ) -> None:
        self.tensors, self.names, pairs = tensors, names, [setup.pairs[name] for name in names]
        self.sides, self.spool = sides, spool
        inputs = setup.topology.inputs if setup.topology.nodes else ()
        self.inputs = [name for name in inputs if name in sides.reference.names]
        self._read_candidate = sides.candidate.reader(
            [pair.candidate_tensor for pair in pairs], [pair.candidate_tensor for pair in among]
        )
        self._read_reference = sides.reference.reader(
            [*(pair.reference_tensor for pair in pairs), *self.inputs],
            [pair.reference_tensor for pair in among],
        )
        self.replay: Replay | None = None
        self._last: dict[int, tuple[Tensors, Tensors]] = {}

    def read(self, sample: int) -> tuple[Tensors, Tensors]:
        return self._read_reference(sample), self._read_candidate(sample)

    def read_once(self, sample: int) -> tuple[Tensors, Tensors]:
        if sample not in self._last:
            self.forget()
            self._last[sample] = self.read(sample)
        return self._last[sample]

    def forget(self) -> None:
        self._last.clear()


class SampleChunk:
    """One chunk of both traces, on one sample."""

    def __init__(
        self,
        setup: ComparisonSetup,
        reader: ChunkReader,
        member: str,
        sample: int,
        stored: tuple[Tensors, Tensors],
        threads: int = 0,
    ) -> None:
        """It is the chunk that holds `member`. By default, its layers may use all `threads`."""
        self.sides, self.setup, self.spool = reader.sides, setup, reader.spool
        self._model = self.sides.float_model
        self.tensors = self.setup.chunks[self.setup.chunk_of[member]]
        self._reader, self.sample, self._threads = reader, sample, threads or count_threads()
        (self.stored_reference, self.stored_candidate), self._inputs = stored, reader.inputs
        self._aligned: dict[str, tuple[Array, Array] | None] = {}
        self._replayed: Replayed | None = None

    def map(self, function: Callable[["SampleChunk", str], T]) -> dict[str, T]:
        """Call `function` for each layer, after the replay."""
        self.replay()
        if not self._is_large:
            with _MEASURING:
                return {name: function(self, name) for name in self.tensors}
        results = map_in_threads(partial(function, self), self.tensors, self._threads)
        return dict(zip(self.tensors, results, strict=True))

    @property
    def _is_large(self) -> bool:
        return sum(self.setup.sizes[name] for name in self.tensors) > _LEAST_SHARED * len(self.tensors)

    def keep_judged(self) -> "SampleChunk":
        """A copy without the layers' values, which take the memory."""
        light, pairs = copy.copy(self), [self.setup.pairs[name] for name in self.setup.judged_tensors]
        graphs = filter(None, (self.setup.topology, self.sides.candidate.info.topology))
        kept = {name for graph in graphs for name in (*graph.inputs, *graph.outputs)}
        kept.update(name for pair in pairs for name in (pair.reference_tensor, pair.candidate_tensor))
        light.stored_reference, light.stored_candidate = (
            {name: stored[name] for name in kept & stored.keys()}
            for stored in (self.stored_reference, self.stored_candidate)
        )
        light._aligned = {}
        del light._reader, light._replayed
        return light

    def feed(self) -> Tensors:
        return {name: self.stored_reference[name] for name in self._inputs}

    @cached_property
    def padding(self) -> Padding:
        return self.setup.find_padding(self.feed())

    def read_stored(self, tensor: str) -> tuple[Array, Array]:
        pair = self.setup.pairs[tensor]
        return self.stored_reference[pair.reference_tensor], self.stored_candidate[pair.candidate_tensor]

    def read_real(self, tensor: str) -> tuple[Array, Array] | None:
        """Both sides dequantized, or None unless both hold numbers."""
        sides, pair, (reference, candidate) = self.sides, self.setup.pairs[tensor], self.read_stored(tensor)
        if not (is_numeric(reference) and is_numeric(candidate)):
            return None
        return sides.reference.real(pair.reference_tensor, reference), sides.candidate.real(
            pair.candidate_tensor, candidate
        )

    def read_aligned(self, tensor: str) -> tuple[Array, Array] | None:
        """Both sides dequantized and in the reference's shape, or None if they cannot be compared."""
        if tensor in self._aligned:
            return self._aligned[tensor]
        both = self.read_real(tensor)
        candidate = both and align_to_shape(both[1], both[0].shape, self.setup.orders.get(tensor))
        result = None if both is None or candidate is None else (both[0], candidate)
        if self._model:
            self._aligned[tensor] = result  # the replay reads it again
        return result

    def read_layer(self, tensor: str) -> LayerValues | None:
        if (both := self.read_aligned(tensor)) is None:
            return None
        setup, replayed, fed = self.setup, self.replay().results.get(tensor), self.replay().fed
        held = [name for name in setup.sources[tensor] if name in setup.pairs]
        padding = Padding() if tensor in setup.unpadded else self.padding
        real = padding.find_real(both[0].shape, setup.channel_axis(tensor, both[0]))
        # Where an input has another shape, the layer was replayed on other inputs than it really had.
        if (
            replayed is None
            or tensor in setup.random
            or replayed.shape != both[0].shape
            or any(is_numeric(self.read_stored(name)[0]) and self.read_aligned(name) is None for name in held)
        ):
            return LayerValues(*both, None, both[1], {}, {}, real)
        stored = {setup.pairs[name].candidate_tensor: self.read_stored(name)[1] for name in [*held, tensor]}
        unscaled = fed[tensor] if tensor in setup.rescaled else both[1]
        if self.sides.hooked:
            # The replay is the candidate's own layer, and the reference is what it should give.
            replayed, unscaled = both[0], replayed
        return LayerValues(
            *both, replayed, unscaled, {name: fed[name] for name in setup.sources[tensor]}, stored, real
        )

    def replay(self) -> Replayed:
        self._replayed = self._replayed or self._run_replay()
        return self._replayed

    def _run_replay(self) -> Replayed:
        setup, reader = self.setup, self._reader
        if self._model is None:
            return Replayed({}, {}, {})
        reference, candidate = self.feed(), {}
        aligned = map_in_threads(self.read_aligned, reader.names, self._threads if self._is_large else 1)
        for name, both in zip(reader.names, aligned, strict=True):
            reference[name] = (both or self.read_stored(name))[0]
            # Shapes and other integers that do not follow from real values are fed as the reference has them.
            if both and (both[0].dtype.kind == "f" or setup.topology.op(name) in {None, *SELECTIONS}):
                candidate[name] = both[1]
        if reader.replay is None:
            tensors = [name for name in reader.tensors if name in setup.cuts and is_numeric(reference[name])]
            reader.replay = Replay(
                FloatModel(self._model, self.sides.options), tensors, setup.sources, reference
            )
        return reader.replay.run(reference, {} if self.sides.hooked else candidate, setup.rescaled)
