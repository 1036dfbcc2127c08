"""Read both traces side by side, with the replay. Only one chunk of a few samples is in memory at a time."""

import copy
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TypeVar, cast

from tracediff.diff.cpu_run import CpuRun, start_cpu_run
from tracediff.diff.replay import Replay, Replayed
from tracediff.diff.result import LayerValues
from tracediff.diff.setup import ComparisonSetup, Sides
from tracediff.graph.ops import SELECTIONS
from tracediff.judging.padding import Padding, find_padding
from tracediff.numerics.layout import align_to_shape
from tracediff.numerics.levels import QuantParams
from tracediff.pairing.pairs import Pair
from tracediff.runners.float_model import FloatModel
from tracediff.runners.ort import OrtTrace
from tracediff.support.arrays import Array, Tensors, is_numeric
from tracediff.support.memory import split_into_chunks
from tracediff.support.spool import Kept, Spool
from tracediff.support.threads import count_threads, map_in_threads
from tracediff.traces.trace import ReadDeployed, Trace

_LEAST_SHARED = 20_000  # values in a layer; for fewer, threads only wait for each other

T = TypeVar("T")


class PairedTraces:
    """Gives the same values whenever it is asked. It caches, so reading in graph order is fastest."""

    def __init__(self, sides: Sides, setup: ComparisonSetup) -> None:
        self.sides, self.setup = sides, setup
        self.float_model = FloatModel(sides.float_model, sides.options) if sides.float_model else None
        trusted: ReadDeployed = (
            (lambda *_: {}) if _is_unharmed(sides.reference) else sides.reference.deployed_reader()
        )
        self.deployed_readers = trusted, sides.candidate.deployed_reader()
        self.spool = Spool(sides.spare_bytes)  # for what is kept of the chunks
        self.expected: dict[int, dict[str, Kept]] = {}  # the reference's judged tensors, by sample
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

    def focus(self, tensors: Container[str]) -> "PairedTraces":
        """A copy that reads only these layers, unless all are read at once anyway."""
        setup = self.setup
        if not setup.chunks[1:]:
            return self
        sizes = {name: setup.sizes[name] for name in setup.in_graph_order(tensors)}
        # Each layer's inputs come on top.
        chunks = split_into_chunks(sizes, self.sides.chunk_values / 2, setup.sources)
        return self.with_setup(replace(setup, chunks=chunks))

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
        return self.sides.declared_params(self.setup.pairs[tensor])

    def load(self, tensor: str, sample: int) -> "SampleChunk":
        """Read the chunk that holds `tensor`."""
        cache, key = self._cache, (self.setup, self.setup.chunk_of[tensor], sample)
        if cache.values is None or cache.key != key:
            cache.values, reader = None, self._open(tensor)
            cache.key, cache.values = key, SampleChunk(self, reader, tensor, sample, reader.read_once(sample))
        return cache.values

    def read_judged(self) -> Callable[[int], "SampleChunk"]:
        """Make a function that reads only what is judged, and so runs the models as good as untraced."""
        self.release()
        judged = self.setup.in_graph_order(self.setup.judged_tensors)
        reader = _ChunkReader(self.sides, self.setup, judged, judged, [])
        return lambda sample: SampleChunk(self, reader, judged[0], sample, reader.read(sample))

    def apply(self, task: Callable[["SampleChunk"], T], chunk: list[str], sample: int) -> T:
        if sample == 0 and (key := self._identify(task, chunk)) in self._cache.ahead:
            return cast(T, self._cache.ahead.pop(key))
        return task(self.load(chunk[0], sample))

    def apply_ahead(self, task: Callable[["SampleChunk"], object], chunk: list[str]) -> None:
        """Do on the first sample what `apply` will be asked for, while the chunk is in memory."""
        self._cache.ahead[self._identify(task, chunk)] = task(self.load(chunk[0], 0))

    def apply_to_all(
        self, task: Callable[["SampleChunk"], T], chunk: list[str], samples: Sequence[int]
    ) -> Iterator[T]:
        """Samples are read side by side, as far as cores and memory allow."""
        count = self.sides.count_threads(sum(self.setup.sizes[name] for name in chunk))
        serial = samples if count < 2 else samples[:1]  # the first one compiles the sessions
        yield from (self.apply(task, chunk, sample) for sample in serial)
        if others := samples[len(serial) :]:
            self._cache.values, reader = None, self._open(chunk[0])
            reader.forget()
            yield from map_in_threads(
                lambda sample: task(SampleChunk(self, reader, chunk[0], sample, reader.read(sample), 1)),
                others,
                count,
            )

    def _identify(self, task: object, chunk: list[str]) -> tuple[object, ...]:
        return task, self.setup.rescaled, self.setup.raw_inputs, *chunk

    def _open(self, tensor: str) -> "_ChunkReader":
        setup, cache = self.setup, self._cache
        tensors = self._with_rescaled_sources(setup.chunks[setup.chunk_of[tensor]])
        read = {*tensors, *(name for layer in tensors if self.float_model for name in setup.sources[layer])}
        if next(reversed(setup.pairs)) in tensors:  # the last chunk is read with all that is judged
            read |= setup.judged_tensors
        names = setup.in_graph_order(read)
        if cache.reader is None or (cache.reader.tensors, cache.reader.names) != (tensors, names):
            cache.reader = None  # let go of its sessions first
            cache.reader = _ChunkReader(self.sides, setup, tensors, names, list(setup.pairs.values()))
        return cache.reader

    def _with_rescaled_sources(self, tensors: Sequence[str]) -> list[str]:
        setup, wanted = self.setup, set(tensors)
        for name in reversed(setup.pairs if setup.rescaled else ()):
            if name in wanted:
                wanted.update(setup.rescaled.intersection(setup.sources[name]))
        return setup.in_graph_order(wanted)


def _is_unharmed(trace: Trace) -> bool:
    """Tracing a float32 model on the CPU only changes the order of its sums."""
    is_on_cpu = isinstance(trace, OrtTrace) and not trace.info.device
    return is_on_cpu and not (
        trace.info.rounds_float16 or (trace.info.topology and trace.info.topology.is_quantized)
    )


@dataclass
class _Cache:
    key: tuple[ComparisonSetup | None, int, int] = (None, 0, 0)  # with the chunk and the sample
    reader: "_ChunkReader | None" = None
    values: "SampleChunk | None" = None
    ahead: dict[tuple[object, ...], object] = field(default_factory=dict)


class _ChunkReader:
    """The sessions that serve the layers `tensors`. They read `names`, which may be a part `among` all pairs."""

    def __init__(
        self, sides: Sides, setup: ComparisonSetup, tensors: list[str], names: list[str], among: list[Pair]
    ) -> None:
        self.tensors, self.names, pairs = tensors, names, [setup.pairs[name] for name in names]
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
        paired: PairedTraces,
        reader: _ChunkReader,
        member: str,
        sample: int,
        stored: tuple[Tensors, Tensors],
        threads: int = 0,
    ) -> None:
        """It is the chunk that holds `member`. By default, its layers may use all `threads`."""
        self.sides, self.setup, self.spool, self._model = (
            paired.sides,
            paired.setup,
            paired.spool,
            paired.float_model,
        )
        self.tensors = self.setup.chunks[self.setup.chunk_of[member]]
        self._reader, self.sample, self._threads = reader, sample, threads or count_threads()
        (self.stored_reference, self.stored_candidate), self._inputs = stored, reader.inputs
        self._aligned: dict[str, tuple[Array, Array] | None] = {}
        self._replayed: Replayed | None = None

    def map(self, function: Callable[["SampleChunk", str], T]) -> dict[str, T]:
        """Call `function` for each layer, after the replay."""
        self.replay()
        is_large = sum(self.setup.sizes[name] for name in self.tensors) > _LEAST_SHARED * len(self.tensors)
        results = map_in_threads(partial(function, self), self.tensors, self._threads if is_large else 1)
        return dict(zip(self.tensors, results, strict=True))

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
        return find_padding(self.feed())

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
        for name in reader.names:
            both = self.read_aligned(name)
            reference[name] = (both or self.read_stored(name))[0]
            # Shapes and other integers that do not follow from real values are fed as the reference has them.
            if both and (both[0].dtype.kind == "f" or setup.topology.op(name) in {None, *SELECTIONS}):
                candidate[name] = both[1]
        if reader.replay is None:
            tensors = [name for name in reader.tensors if name in setup.cuts and is_numeric(reference[name])]
            reader.replay = Replay(self._model, tensors, setup.sources, reference)
        return reader.replay.run(reference, {} if self.sides.hooked else candidate, setup.rescaled)
