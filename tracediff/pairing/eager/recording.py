"""What the runs of a module gave, in a form that needs no torch."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tracediff.pairing.dumps.entries import Dump


def is_module(given: object) -> bool:
    """Whoever has a module has imported torch."""
    return "torch" in sys.modules and isinstance(given, sys.modules["torch"].nn.Module)


@dataclass(frozen=True)
class Readout:
    """A place where `forward` turns a tensor into a Python value, which tracing keeps as a constant."""

    module: str
    method: str  # such as item or __bool__
    place: str  # a file's name, without its folder, and the line
    is_library: bool  # the code is an installed package's

    @property
    def is_branch(self) -> bool:
        return self.method in ("__bool__", "equal", "allclose", "is_nonzero")

    def __str__(self) -> str:
        call = f"{self.method.strip('_')}()" if "__" in self.method else f".{self.method}()"
        what = "takes a branch on a tensor's value" if self.is_branch else f"reads a tensor with {call}"
        return f"{what} at {self.place}"


@dataclass(frozen=True)
class Recording(Dump):
    """A dump whose files are the module's runs. Modules go by their dotted names, and the top one by ""."""

    version: str = ""  # of torch
    modules: Sequence[str] = ()  # called or not
    owners: Mapping[str, str] = field(default_factory=dict)  # entry: the module whose own code computed it
    outputs: Mapping[str, str] = field(default_factory=dict)  # the export's output: its entry
    readouts: Mapping[Readout, Sequence[str]] = field(default_factory=dict)  # with the values that each gave
