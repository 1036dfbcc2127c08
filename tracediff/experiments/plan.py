"""A change to a candidate, as data. The advice, the export and the repaired model all come from one Plan."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import numpy as np

from tracediff.base.levels import QuantParams
from tracediff.base.schema import parse_as
from tracediff.experiments.formats import FLOAT, Format

Key = tuple[str, str, int]


@dataclass(frozen=True)
class Edit:
    """One change. Tensors have the float model's names, and a layer or an operator has that of its result."""

    tensor: str
    subject: ClassVar[str]  # of two edits to the same subject and tensor, the later counts

    @property
    def key(self) -> Key:
        return self.subject, self.tensor, 0


@dataclass(frozen=True)
class InFloat(Edit):
    """Take a layer from the float model, as if the quantizer had been told to leave it out."""

    subject = "layer"


@dataclass(frozen=True)
class FloatDecoder(InFloat):
    """The same for a layer after the last weights, which is cheap in any type."""


@dataclass(frozen=True)
class SplitOutput(InFloat):
    """Give the parts of an output in place of their Concat. It scores as that Concat would in float."""


@dataclass(frozen=True)
class Restore(Edit):
    """Take a layer from the float model, and keep the candidate's quantizers around it."""

    subject = "operator"


@dataclass(frozen=True)
class FloatInput(Edit):
    """Stop a layer from rounding its input at run time."""

    subject = "input"


@dataclass(frozen=True)
class Range(Edit):
    """Round a tensor to other levels, or with the type "float" not at all."""

    subject = "range"
    dtype: str = FLOAT
    scale: float = 1.0
    zero_point: int = 0

    @classmethod
    def of(cls, tensor: str, params: QuantParams) -> "Range":
        return cls(tensor, params.dtype, params.scale.item(), int(params.zero_point.item()))

    @cached_property
    def params(self) -> QuantParams | None:
        numbers = np.array(self.scale, np.float32), np.array(self.zero_point, np.float32)
        return None if self.dtype == FLOAT else QuantParams(*numbers, self.dtype)


@dataclass(frozen=True)
class Weights(Edit):
    """Quantize one of an operator's stored inputs again, from the float model's values."""

    subject = "stored"
    index: int
    format: Format

    @property
    def key(self) -> Key:
        return self.subject, self.tensor, self.index


@dataclass(frozen=True)
class Floor(Weights):
    """The same, with no value under `least`, as for a mask or an epsilon."""

    least: float


@dataclass(frozen=True)
class Bias(Weights):
    """Store these values instead."""

    values: tuple[float, ...]


@dataclass(frozen=True)
class Gain(Edit):
    """Multiply each channel of a tensor before it is rounded, and divide that out of the `readers`' weights."""

    subject = "gain"
    factors: tuple[float, ...]
    readers: tuple[str, ...]
    writer: str | None = None  # the operator whose weights apply the factors; otherwise a Mul does


@dataclass(frozen=True)
class InputGain(Gain):
    """The same for an operator that rounds its own input. It is both the `tensor` and the only reader."""

    subject = "input gain"


_EDITS = InFloat, FloatDecoder, SplitOutput, Restore, FloatInput, Range, Weights, Floor, Bias, Gain, InputGain
E = TypeVar("E", bound=Edit)


class Plan:
    """Edits that apply together. Plans are immutable and equal by value, and `|` adds a later one."""

    def __init__(self, edits: Iterable[Edit] = ()) -> None:
        self._edits = {edit.key: edit for edit in edits}

    @classmethod
    def in_float(cls, layers: Iterable[str]) -> "Plan":
        return cls(map(InFloat, sorted(layers)))

    def __iter__(self) -> Iterator[Edit]:
        return iter(self._edits.values())

    def __len__(self) -> int:
        return len(self._edits)

    def __or__(self, later: "Plan") -> "Plan":
        joined = Plan()
        joined._edits = self._edits | later._edits
        return joined

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._edits == other._edits

    def __hash__(self) -> int:
        return hash(frozenset(self._edits))

    def get(self, kind: type[E], tensor: str, index: int = 0) -> E | None:
        edit = self._edits.get((kind.subject, tensor, index))
        return edit if isinstance(edit, kind) else None

    def select(self, kind: type[E]) -> list[E]:
        return [edit for edit in self if isinstance(edit, kind)]

    def tensors(self, kind: type[Edit]) -> set[str]:
        return {edit.tensor for edit in self.select(kind)}

    def to_list(self) -> list[dict[str, Any]]:
        """Give the edits as a report holds them."""
        return [{"edit": _name_edit(type(edit)), **asdict(edit)} for edit in self]

    @classmethod
    def from_list(cls, edits: list[dict[str, Any]]) -> "Plan":
        """Raise ValueError for a list that `to_list` did not write."""
        kinds = {_name_edit(kind): kind for kind in _EDITS}
        if unknown := [edit.get("edit") for edit in edits if str(edit.get("edit")) not in kinds]:
            raise ValueError(f"there is no edit {unknown[0]!r}")
        return cls(parse_as(kinds[edit["edit"]], edit, at) for at, edit in enumerate(edits))


def _name_edit(kind: type[Edit]) -> str:
    return re.sub(r"\B([A-Z])", r"_\1", kind.__name__).lower()


def join_plans(plans: Iterable[Plan]) -> Plan:
    return Plan(edit for plan in plans for edit in plan)
