"""Read both traces side by side, with the replay. Only one chunk of a few samples is in memory at a time."""

import copy
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar, cast

from tracediff.backends.float_model import FloatModel
from tracediff.backends.ort import OrtTrace
from tracediff.base.arrays import Spool, Tensors
from tracediff.base.levels import QuantParams
from tracediff.base.resources import map_in_threads, split_into_chunks
from tracediff.data.traces.trace import ReadDeployed, Trace
from tracediff.measure.cpu_run import CpuRun, start_cpu_run
from tracediff.measure.sample_chunk import ChunkReader, LayerValues, SampleChunk
from tracediff.measure.setup import ComparisonSetup, Sides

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
        self.expected: dict[int, Tensors] = {}  # the reference's judged tensors, by sample
        self.observed: dict[int, Tensors] = {}  # the candidate's, on one sample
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
        if len(setup.chunks) == 1:
            return self
        sizes = {name: setup.sizes[name] for name in setup.in_graph_order(tensors)}
        # Each layer's inputs come on top.
        chunks = split_into_chunks(sizes, self.sides.chunk_values / 2, setup.sources)
        return self.with_setup(replace(setup, chunks=chunks))

    def keep_expected(self, sample: int, judged: Tensors, observed: Tensors) -> None:
        """Spare the experiments a run of the reference, as far as there is room."""
        self.observed |= {} if self.observed else {sample: observed}
        size = sum(values.nbytes for values in judged.values())
        if self.float_model and size * (len(self.expected) + 1) < self.sides.spare_bytes / 4:
            self.expected[sample] = judged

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

    def load(self, tensor: str, sample: int) -> SampleChunk:
        """Read the chunk that holds `tensor`."""
        cache, key = self._cache, (self.setup, self.setup.chunk_of[tensor], sample)
        if cache.values is None or cache.key != key:
            cache.values, reader = None, self._open(tensor)
            cache.key = key
            cache.values = SampleChunk(self.setup, reader, tensor, sample, reader.read_once(sample))
        return cache.values

    def read_judged(self) -> Callable[[int], SampleChunk]:
        """Make a function that reads only what is judged, and so runs the models as good as untraced."""
        self.release()
        judged = self.setup.in_graph_order(self.setup.judged_tensors)
        reader = ChunkReader(self.sides, self.spool, self.setup, judged, judged, [])
        return lambda sample: SampleChunk(self.setup, reader, judged[0], sample, reader.read(sample))

    def apply(self, task: Callable[[SampleChunk], T], chunk: list[str], sample: int) -> T:
        if sample == 0 and (key := self._identify(task, chunk)) in self._cache.ahead:
            return cast(T, self._cache.ahead.pop(key))
        return task(self.load(chunk[0], sample))

    def apply_ahead(self, task: Callable[[SampleChunk], object], chunk: list[str]) -> None:
        """Do on the first sample what `apply` will be asked for, while the chunk is in memory."""
        self._cache.ahead[self._identify(task, chunk)] = task(self.load(chunk[0], 0))

    def apply_to_all(
        self, task: Callable[[SampleChunk], T], chunk: list[str], samples: Sequence[int]
    ) -> Iterator[T]:
        """Samples are read side by side, as far as cores and memory allow."""
        count = self.sides.count_threads(sum(self.setup.sizes[name] for name in chunk))
        serial = samples if count < 2 else samples[:1]  # the first one compiles the sessions
        yield from (self.apply(task, chunk, sample) for sample in serial)
        if others := samples[len(serial) :]:
            self._cache.values, reader = None, self._open(chunk[0])
            reader.forget()
            yield from map_in_threads(
                lambda sample: task(
                    SampleChunk(self.setup, reader, chunk[0], sample, reader.read(sample), 1)
                ),
                others,
                count,
            )

    def _identify(self, task: object, chunk: list[str]) -> tuple[object, ...]:
        return task, self.setup.rescaled, self.setup.raw_inputs, *chunk

    def _open(self, tensor: str) -> "ChunkReader":
        setup, cache = self.setup, self._cache
        tensors = self._with_rescaled_sources(setup.chunks[setup.chunk_of[tensor]])
        read = {*tensors, *(name for layer in tensors if self.float_model for name in setup.sources[layer])}
        if next(reversed(setup.pairs)) in tensors:  # the last chunk is read with all that is judged
            read |= setup.judged_tensors
        names = setup.in_graph_order(read)
        if cache.reader is None or (cache.reader.tensors, cache.reader.names) != (tensors, names):
            cache.reader = None  # let go of its sessions first
            cache.reader = ChunkReader(
                self.sides, self.spool, setup, tensors, names, list(setup.pairs.values())
            )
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
    reader: ChunkReader | None = None
    values: SampleChunk | None = None
    ahead: dict[tuple[object, ...], object] = field(default_factory=dict)
