"""Read both traces side by side, with the replay. Only one chunk of one sample is in memory at a time."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tracediff.diff.cpu_run import CpuRun, start_cpu_run
from tracediff.diff.replay import Replay, Replayed
from tracediff.diff.result import LayerValues
from tracediff.diff.setup import ComparisonSetup, Sides
from tracediff.graph.ops import SELECTIONS
from tracediff.judging.padding import Padding, find_padding
from tracediff.numerics.layout import align_to_shape
from tracediff.numerics.levels import QuantParams
from tracediff.runners.float_model import FloatModel
from tracediff.support.arrays import Array, Tensors, is_numeric


class PairedTraces:
    """Gives the same values whenever it is asked. It caches, so reading in graph order is fastest."""

    def __init__(self, sides: Sides, setup: ComparisonSetup) -> None:
        self.sides, self.setup = sides, setup
        self.float_model = FloatModel(sides.float_model, sides.options) if sides.float_model else None
        self.deployed_readers = sides.reference.deployed_reader(), sides.candidate.deployed_reader()
        self._cache = _Cache()

    @cached_property
    def cpu_run(self) -> CpuRun | None:
        return start_cpu_run(self.sides, self.setup)

    def with_setup(self, setup: ComparisonSetup) -> "PairedTraces":
        """A copy under another set-up, which shares the sessions."""
        other = copy.copy(self)
        other.setup = setup
        return other

    def with_rescaled(self, rescaled: frozenset[str]) -> "PairedTraces":
        return (
            self
            if rescaled == self.setup.rescaled
            else self.with_setup(replace(self.setup, rescaled=rescaled))
        )

    def release(self) -> None:
        """Let go of the sessions and values that are cached."""
        self._cache.reader = self._cache.values = None

    def read(self, tensor: str, sample: int) -> LayerValues | None:
        return self.load(tensor, sample).read_layer(tensor)

    def feed(self, sample: int) -> Tensors:
        """The float model's inputs."""
        if self._cache.values and self._cache.values.sample == sample:
            return self._cache.values.feed()
        return self.sides.reference.feed(sample)

    def declared_params(self, tensor: str) -> QuantParams | None:
        return self.sides.candidate.info.quantizations.get(self.setup.pairs[tensor].candidate_tensor)

    def load(self, tensor: str, sample: int) -> "SampleChunk":
        """Read the chunk that holds `tensor`."""
        cache, key = self._cache, (self.setup, self.setup.chunk_of[tensor], sample)
        if cache.values is None or cache.key != key:
            cache.values, wanted = None, self._with_rescaled_sources(self.setup.chunks[key[1]])
            is_last = key[1] == len(self.setup.chunks) - 1  # which is read with all that is judged
            judged = self.setup.judged_tensors.difference(wanted) if is_last else set()
            if cache.reader is None or (cache.reader.tensors, cache.reader.judged) != (wanted, judged):
                cache.reader = None  # let go of its sessions first
                cache.reader = _ChunkReader(self.sides, self.setup, wanted, judged)
            cache.key, cache.values = key, SampleChunk(self, cache.reader, sample)
        return cache.values

    def _with_rescaled_sources(self, tensors: Sequence[str]) -> list[str]:
        setup, wanted = self.setup, set(tensors)
        for name in reversed(setup.pairs if setup.rescaled else ()):
            if name in wanted:
                wanted.update(setup.rescaled.intersection(setup.sources[name]))
        return setup.in_graph_order(wanted)


@dataclass
class _Cache:
    key: tuple[ComparisonSetup | None, int, int] = (None, 0, 0)  # with the chunk and the sample
    reader: "_ChunkReader | None" = None
    values: "SampleChunk | None" = None


class _ChunkReader:
    """The sessions that serve some tensors and the inputs of their layers."""

    def __init__(self, sides: Sides, setup: ComparisonSetup, tensors: list[str], judged: set[str]) -> None:
        self.tensors, self.judged, pairs = tensors, judged, setup.pairs.values()
        sources = (
            {source for name in tensors for source in setup.sources[name]} if sides.float_model else set()
        )
        self.pairs = [setup.pairs[name] for name in setup.in_graph_order({*tensors, *sources, *judged})]
        inputs = setup.topology.inputs if setup.topology.nodes else ()
        self.inputs = [name for name in inputs if name in sides.reference.names]
        self._read_candidate = sides.candidate.reader(
            [pair.candidate_tensor for pair in self.pairs], [pair.candidate_tensor for pair in pairs]
        )
        self._read_reference = sides.reference.reader(
            [*(pair.reference_tensor for pair in self.pairs), *self.inputs],
            [p.reference_tensor for p in pairs],
        )
        self.replay: Replay | None = None
        self._last: dict[int, tuple[Tensors, Tensors]] = {}

    def read(self, sample: int) -> tuple[Tensors, Tensors]:
        if sample not in self._last:
            self._last.clear()
            self._last[sample] = self._read_reference(sample), self._read_candidate(sample)
        return self._last[sample]


class SampleChunk:
    """One chunk of both traces, on one sample."""

    def __init__(self, paired: PairedTraces, reader: _ChunkReader, sample: int) -> None:
        self._sides, self._setup, self._model = paired.sides, paired.setup, paired.float_model
        self._reader, self.sample = reader, sample
        self.stored_reference, self.stored_candidate = reader.read(sample)
        self._aligned: dict[str, tuple[Array, Array] | None] = {}

    def feed(self) -> Tensors:
        return {name: self.stored_reference[name] for name in self._reader.inputs}

    @cached_property
    def padding(self) -> Padding:
        return find_padding(self.feed())

    def read_stored(self, tensor: str) -> tuple[Array, Array]:
        pair = self._setup.pairs[tensor]
        return self.stored_reference[pair.reference_tensor], self.stored_candidate[pair.candidate_tensor]

    def read_real(self, tensor: str) -> tuple[Array, Array] | None:
        """Both sides dequantized, or None unless both hold numbers."""
        sides, pair, (reference, candidate) = self._sides, self._setup.pairs[tensor], self.read_stored(tensor)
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
        candidate = both and align_to_shape(both[1], both[0].shape, self._setup.orders.get(tensor))
        result = None if both is None or candidate is None else (both[0], candidate)
        if self._model:
            self._aligned[tensor] = result  # the replay reads it again
        return result

    def read_layer(self, tensor: str) -> LayerValues | None:
        if (both := self.read_aligned(tensor)) is None:
            return None
        setup, replayed, fed = self._setup, self.replayed.results.get(tensor), self.replayed.fed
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
        if self._sides.hooked:
            # The replay is the candidate's own layer, and the reference is what it should give.
            replayed, unscaled = both[0], replayed
        return LayerValues(
            *both, replayed, unscaled, {name: fed[name] for name in setup.sources[tensor]}, stored, real
        )

    @cached_property
    def replayed(self) -> Replayed:
        setup, reader = self._setup, self._reader
        if self._model is None:
            return Replayed({}, {}, {})
        reference, candidate = self.feed(), {}
        for name in (pair.tensor for pair in reader.pairs):
            both = self.read_aligned(name)
            reference[name] = (both or self.read_stored(name))[0]
            # Shapes and other integers that do not follow from real values are fed as the reference has them.
            if both and (both[0].dtype.kind == "f" or setup.topology.op(name) in {None, *SELECTIONS}):
                candidate[name] = both[1]
        if reader.replay is None:
            tensors = [name for name in reader.tensors if name in setup.cuts and is_numeric(reference[name])]
            reader.replay = Replay(self._model, tensors, setup.sources, reference)
        return reader.replay.run(reference, {} if self._sides.hooked else candidate, setup.rescaled)
