"""A Trace: named tensors, sample by sample."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from enum import IntEnum
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tracediff.base.arrays import Array, Tensors
from tracediff.base.errors import (
    TracediffError,
    WarningRecord,
    check_type,
    explain_system_errors,
    first_few,
    pluralize,
)
from tracediff.base.levels import QuantParams
from tracediff.base.progress import track
from tracediff.base.resources import find_chunk_budget, split_into_chunks
from tracediff.graph.topology import Node, Route, Topology

if TYPE_CHECKING:  # `show` starts without onnx
    from tracediff.graph.model import Model
    from tracediff.graph.quantized import ReadStored

_BYTES_OF_A_VALUE = 8  # in float32, with working room

ReadSample = Callable[[int], Tensors]
# From a sample's index and its traced tensors to its outputs as deployed; empty where tracing changed nothing.
ReadDeployed = Callable[[int, Tensors], Tensors]


class Doubt(IntEnum):
    """How far a layer's error may be due to a guess."""

    NONE = 0
    FITTED = 1  # its scale is borne out, but takes on the gain of any fault before it
    UNCONFIRMED = 2  # a scale or a pair beside it is not borne out
    GAP = 3  # a file that is left over may belong inside it


@dataclass(frozen=True)
class Alias:
    """For a tensor that was given the float model's name: what it was called, and how that was decided."""

    name: str
    matched_by: str
    doubt: Doubt = Doubt.NONE


@dataclass(frozen=True)
class Branching:
    """The samples that take one route through a model's If nodes, and the graph that they run."""

    route: Route
    samples: tuple[int, ...]
    graph: Topology


@dataclass(frozen=True)
class TraceInfo:
    """All that is known about a trace besides its values."""

    kind: str  # a runner's name, or a dump reader's
    path: Path
    model_path: Path | None = None
    model_sha256: str | None = None
    runtime: dict[str, Any] = field(default_factory=dict)  # version, settings and CPU
    preprocessing: dict[str, Any] | None = None
    topology: Topology | None = None
    # A tensor that reads as integers is dequantized with this; for real values it only gives step and range.
    quantizations: dict[str, QuantParams] = field(default_factory=dict)
    holds_real_values: bool = False
    untraced: dict[str, str] = field(default_factory=dict)  # tensor: reason
    observer_snr_db: float | None = None  # traced against untouched outputs, at worst
    warnings: tuple[WarningRecord, ...] = ()  # about how the trace was made
    branchings: tuple[Branching, ...] = ()  # where the trace holds the tensors inside If nodes
    weights_sha256: str | None = None  # of the model's external weights, in a saved trace

    # For a vendor's dump:
    aliases: dict[str, Alias] = field(default_factory=dict)
    # A file's tensor that fits none of the model's: reason.
    unpaired: dict[str, str] = field(default_factory=dict)

    @property
    def rounds_float16(self) -> bool:
        """Whether the tensors are those of float16 hardware, where the untouched model computes in float32."""
        return "float16" in self.runtime

    @property
    def device(self) -> str | None:
        """What computed the tensors, as a sentence would name it. None for onnxruntime's CPU provider."""
        provider = str(self.runtime.get("provider", "")).removesuffix("ExecutionProvider")
        if self.kind == "onnxruntime":
            return None if provider in ("", "CPU") else provider
        return "OpenVINO" if self.kind == "openvino" else "the device"

    def is_left_to_cpu(self, nodes: Iterable[Node]) -> bool:
        """Whether the provider is known to have taken none of these nodes."""
        names = [node.name for node in nodes]
        taken, left = (
            isinstance(listed, list) and any(name in listed for name in names)
            for listed in map(self.runtime.get, ("provider_nodes", "cpu_nodes"))
        )
        return left and not taken


class Trace(ABC):
    """A model running live, a saved trace, or a vendor's dump.

    The public members are `names`, `samples` and `read`.
    """

    onnx_model: "Model | None" = None  # the model that is running, if it is at hand
    read_stored: "ReadStored | None" = None  # from a model that is at hand, but is not ONNX
    reruns_for_each_chunk = False  # the whole model, so that chunks multiply the work
    is_thread_safe = False  # whether one reader may read several samples at once
    traced_samples: Sequence[
        int
    ] = ()  # if given, the others have only their outputs, and only those are judged

    def __init__(self, names: Sequence[str], samples: Sequence[str], info: TraceInfo) -> None:
        self.names, self.samples, self.info = list(names), list(samples), info

    def read(self, name: str, sample: int = 0) -> Array:
        """Read the numbers that a tensor holds. A QuantizeLinear's output reads as its integers."""
        check_type("name", name, str, "a tensor's name")
        check_type("sample", sample, Integral, "an index into `samples`")
        if name not in self.names:
            nearest = first_few(get_close_matches(name, self.names, 3) or self.names)
            reason = self.info.untraced.get(name, f"the nearest names are {nearest}")
            raise TracediffError(f"{self.info.path} holds no tensor {name!r}: {reason}.")
        if not 0 <= sample < len(self.samples):
            held = pluralize(len(self.samples), "sample")
            raise TracediffError(f"{self.info.path} holds {held}, counted from 0, so it has no {sample}.")
        with explain_system_errors():
            return self.reader([name])(sample)[name]

    @abstractmethod
    def reader(self, names: Sequence[str], among: Sequence[str] = ()) -> ReadSample:
        """Make a function that reads at least `names` for a sample. This may be slow.

        If they are one chunk `among` more tensors, they get the values that reading all at once would give.
        A running model gives its outputs with the last chunk, at least.
        """

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """Elements per tensor in one sample; an estimate will do."""

    def stream(
        self, names: Sequence[str], max_memory: int | None, task: str, samples: Sequence[int] = ()
    ) -> Iterator[tuple[int, list[str], Tensors]]:
        """Yield a sample's index, a chunk of `names` that fits in memory, and at least that chunk's values."""
        most = find_chunk_budget(max_memory, self.reruns_for_each_chunk) / _BYTES_OF_A_VALUE
        known, topology, cuts = self.sizes(), self.info.topology, set(names)
        sources = {name: topology.upstream([name], cuts)[1] for name in names} if topology else {}
        for chunk in split_into_chunks({name: known.get(name, 0) for name in names}, most, sources):
            read = self.reader(chunk, names)
            for sample in track(samples or range(len(self.samples)), task):
                yield sample, chunk, (values := read(sample))
                values.clear()  # or two samples would be in memory at once

    def feed(self, sample: int) -> Tensors:
        """What the model was fed, as far as the trace holds it."""
        inputs = self.info.topology.inputs if self.info.topology else ()
        names = [name for name in inputs if name in self.names]
        values = self.reader(names)(sample)
        return {name: values[name] for name in names}

    def deployed_reader(self) -> ReadDeployed:
        """Make a function that gives the untouched model's outputs. Call this before making other readers."""
        return lambda sample, traced: {}

    def run_unfused(self, name: str, feeds: Sequence[Tensors]) -> list[Array] | None:
        """Compute `name` from the tensors before it without integer kernels, if the runtime can."""
        return None

    def run_unrounded(self, name: str, feeds: Sequence[Tensors]) -> list[Array] | None:
        """The same, with no quantizer but the last."""
        return None

    def weights(self, node: Node) -> list[Array]:
        """The real values of the node's weights, bias and other constants, in any layout; none if unknown."""
        return [stored.values for stored in self.read_stored(node)] if self.read_stored else []

    @cached_property
    def is_converted_float(self) -> bool:
        """Whether the model is in another format than ONNX, and is known to hold nothing quantized."""
        read, topology = self.read_stored, self.info.topology
        if read is None or topology is None or self.info.quantizations:
            return False
        return not any(stored.params for node in topology.nodes for stored in read(node))

    def real(self, name: str, values: Array) -> Array:
        """Dequantize a tensor's values, if they are codes."""
        quantization = None if self.info.holds_real_values else self.info.quantizations.get(name)
        return quantization.dequantize(values) if quantization else values


class Selection(Trace):
    """Some samples of a trace, seen as a trace of the graph that they run."""

    def __init__(self, whole: Trace, samples: Sequence[int], graph: Topology | None) -> None:
        self._whole, self._chosen = whole, samples
        self.reruns_for_each_chunk = whole.reruns_for_each_chunk
        names = [name for name in whole.names if graph is None or name in graph.activations]
        labels = [whole.samples[sample] for sample in samples]
        super().__init__(names, labels, replace(whole.info, topology=graph, branchings=()))

    def reader(self, names: Sequence[str], among: Sequence[str] = ()) -> ReadSample:
        read = self._whole.reader(names, among)
        return lambda sample: read(self._chosen[sample])

    def deployed_reader(self) -> ReadDeployed:
        read = self._whole.deployed_reader()
        return lambda sample, traced: read(self._chosen[sample], traced)

    def sizes(self) -> dict[str, int]:
        return self._whole.sizes()
