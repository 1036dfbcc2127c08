"""Read which module each node of an export came from, as both of PyTorch's exporters record it."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from tracediff.base.errors import TracediffError
from tracediff.graph.model import Model
from tracediff.graph.topology import Node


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
            found = (
                m for m in known if m != module and f".{m}".endswith(f".{spelling}") and is_inside(m, module)
            )
            if nearest := min(found, key=len, default=None):
                module = nearest
                break
        else:
            break
    return module
