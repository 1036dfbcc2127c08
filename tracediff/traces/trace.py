"""The one idea that the rest is built on: named tensors, sample by sample."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from tracediff.errors import TracediffError, WarningRecord, first_few, pluralize
from tracediff.graph.quantized import QuantParams
from tracediff.graph.topology import Topology
from tracediff.support.arrays import Array, Tensors

Reader = Callable[[int], Tensors]


@dataclass(frozen=True)
class Alias:
    """For a tensor that was given the float model's name: what it was called, and how that was decided."""

    name: str
    matched_by: str


@dataclass
class TraceInfo:
    """All that is known about a trace besides its values."""

    kind: str  # "onnxruntime", "openvino", or a vendor's reader
    path: Path
    model_path: Path | None = None
    model_sha256: str | None = None
    runtime: dict[str, Any] = field(default_factory=dict)  # version, settings and CPU
    preprocessing: dict[str, Any] | None = None
    topology: Topology | None = None
    # A tensor that reads as integers is dequantized with this; for real values it only gives step and range.
    quantizations: dict[str, QuantParams] = field(default_factory=dict)
    holds_real_values: bool = False
    aliases: dict[str, Alias] = field(default_factory=dict)
    untraced: dict[str, str] = field(default_factory=dict)  # tensor: reason
    unplaced: dict[str, str] = field(
        default_factory=dict
    )  # a dump's tensor that fits no model tensor: reason
    observer_snr_db: float | None = None  # traced against untouched outputs, at worst
    warnings: list[WarningRecord] = field(default_factory=list)


class Trace(ABC):
    """A model running live, a saved trace, or a vendor's dump.

    The public members are `names`, `samples` and `read`.
    """

    def __init__(self, names: Sequence[str], samples: Sequence[str], info: TraceInfo) -> None:
        self.names = list(names)
        self.samples = list(samples)
        self.info = info
        self._announced: list[str] = []

    def read(self, name: str, sample: int = 0) -> Array:
        """The numbers that the tensor holds: a QuantizeLinear's output reads as its integers."""
        if name not in self.names:
            nearest = first_few(get_close_matches(name, self.names, 3) or self.names)
            reason = self.info.untraced.get(name, f"the nearest names are {nearest}")
            raise TracediffError(f"{self.info.path} holds no tensor {name!r}: {reason}.")
        if not 0 <= sample < len(self.samples):
            held = pluralize(len(self.samples), "sample")
            raise TracediffError(f"{self.info.path} holds {held}, counted from 0, so it has no {sample}.")
        return self.reader([name])(sample)[name]

    @abstractmethod
    def reader(self, names: Sequence[str]) -> Reader:
        """A function from a sample's index to at least these tensors. Making one may be slow."""

    def will_read(self, names: Sequence[str]) -> None:
        """Announce all that will be read, so that reading it in pieces gives the same values as at once."""
        self._announced = list(names)

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """Elements per tensor in one sample; an estimate will do."""

    def feed(self, sample: int) -> Tensors:
        """What the model was fed, as far as the trace holds it."""
        names = (
            [name for name in self.info.topology.inputs if name in self.names] if self.info.topology else []
        )
        values = self.reader(names)(sample)
        return {name: values[name] for name in names}

    def untouched_outputs(self, sample: int, traced: Tensors) -> Tensors:
        """The outputs as deployed, where they may differ from those in `traced`."""
        return {}

    def unfused(self, name: str, feeds: Sequence[Tensors]) -> list[Array] | None:
        """What the model specifies for `name` given the tensors before it, if the trace can work that out."""
        return None

    def real(self, name: str, values: Array) -> Array:
        """What the next layer reads from this tensor."""
        quantization = None if self.info.holds_real_values else self.info.quantizations.get(name)
        return quantization.dequantize(values) if quantization else values
