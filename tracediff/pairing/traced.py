"""One side of a pairing: its values, and the tensor that is read for each."""

from collections.abc import Container
from functools import cached_property
from typing import NamedTuple

from tracediff.base.layout import Order
from tracediff.data.traces.trace import Doubt, Trace
from tracediff.graph.topology import Topology, ValueGroups


class Partner(NamedTuple):
    group: str  # the candidate's
    matched_by: str
    order: Order | None = None
    doubt: Doubt = Doubt.NONE


class TracedGroups(ValueGroups):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace.info.topology or Topology((), tuple(trace.names), ()))
        self.trace, names = trace, set(trace.names)
        chosen = {group: self.choose_traced(group, names, trace.info.quantizations) for group in self.members}
        self.traced = {group: name for group, name in chosen.items() if name}

    @cached_property
    def real(self) -> set[str]:
        """The traced groups that follow from the inputs' values, and not only from their shapes."""
        found = set(self.topology.inputs)
        for node in self.topology.nodes:
            if node.op not in ("Shape", "Size") and not found.isdisjoint(node.inputs):
                found.update(node.outputs)
        return found & self.traced.keys()

    def has_unpaired_inside(self, group: str, paired: Container[str]) -> bool:
        """Whether a value that could be paired lies between this one and the `paired` ones before it."""
        nodes = self.topology.upstream([group], paired)[0]
        return any(name in self.real and name not in paired for node in nodes for name in node.outputs)

    def follows(self, later: str, earlier: str) -> bool:
        return bool(self._ancestors[later] >> self.topology.activations[earlier] & 1)

    @cached_property
    def _ancestors(self) -> dict[str, int]:
        """For each tensor, a bit for each one that it follows from."""
        places, found = self.topology.activations, dict.fromkeys(self.topology.activations, 0)
        for node in self.topology.nodes:
            bits = 0
            for name in self.topology.operands(node):
                bits |= found[name] | 1 << places[name]
            found |= dict.fromkeys(node.outputs, bits)
        return found
