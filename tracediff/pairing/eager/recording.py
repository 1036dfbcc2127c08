"""What the runs of a module gave, and which module each node of its export came from. It needs no torch."""

import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from tracediff.base.errors import TracediffError
from tracediff.graph.model import Model
from tracediff.graph.topology import Node
from tracediff.pairing.dumps.dump import Dump


def is_module(given: object) -> bool:
    """Whether this is a PyTorch module. Whoever has one has imported torch."""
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


def read_scopes(export: Model, modules: Collection[str]) -> dict[Node, str]:
    """Find the innermost module of each node that says it. The known `modules` settle what is ambiguous."""
    known = {parent for module in modules for parent in list_parents(module)}
    scopes = {}
    for node, proto in zip(export.topology.nodes, export.proto.graph.node, strict=True):
        if listed := next((p.value for p in proto.metadata_props if p.key.endswith(".name_scopes")), None):
            scopes[node] = ["", *re.findall(r"'([^']*)'", listed)[:-1]][-1]  # the last is the operator
        elif node.name.startswith("/"):
            scopes[node] = _join(node.name.split("/")[1:-1], known)
    return scopes


@contextmanager
def name_failing_module(export: Model, modules: Collection[str]) -> Iterator[None]:
    """Where onnxruntime stops at a node of the export, add the module that it came from."""
    try:
        yield
    except TracediffError as error:
        scopes = read_scopes(export, modules).items()
        module = next((scope for node, scope in scopes if f"Name:'{node.name}'" in str(error)), None)
        if module is None:
            raise
        raise TracediffError(
            f"The module runs on these inputs, but its export fails in {module or 'the top module'}. Look there for "
            f"a size that tracing froze, or export with dynamo=True and dynamic_shapes. {error}"
        ) from error


def list_parents(module: str) -> list[str]:
    """List the module and those that hold it, the nearest first."""
    parts = module.split(".") if module else []
    return [".".join(parts[:length]) for length in range(len(parts), -1, -1)]


def is_inside(module: str, parent: str) -> bool:
    return parent in list_parents(module)


def _join(steps: Iterable[str], known: Collection[str]) -> str:
    """TorchScript writes layer1.0.relu as layer1/layer1.0/relu, and a second call of it as .../relu_1."""
    module = ""
    for step in steps:
        for spelling in (step, re.sub(r"_\d+$", "", step)):
            # It also leaves out the ModuleDict that holds a module, and so a name may have only its end.
            inner = (
                m for m in known if m != module and f".{m}".endswith(f".{spelling}") and is_inside(m, module)
            )
            if nearest := min(inner, key=len, default=None):
                module = nearest
                break
        else:
            break
    return module
