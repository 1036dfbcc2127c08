"""Group the tensors that carry one value. Quantizers wrap a value in Q/DQ, and hand its name to any of them."""

from collections import defaultdict
from collections.abc import Container

from tracediff.graph.ops import CONVERSIONS, WRITES_CODES
from tracediff.graph.topology import Node, Topology


class ValueGroups:
    """A group goes by the name of its first tensor."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self.of: dict[str, str] = {}  # each tensor's group
        self.members: dict[str, list[str]] = defaultdict(list)
        for name in topology.activations:
            source = topology.producers[name].inputs[0] if topology.op(name) in CONVERSIONS else name
            self.of[name] = self.of.get(source, name)
            self.members[self.of[name]].append(name)

    def list_members(self, tensor: str) -> list[str]:
        """List the tensors that carry the same value: the one computed first, then those behind Q/DQ."""
        return self.members[self.of[tensor]] if tensor in self.of else [tensor]

    def choose_traced(self, group: str, traced: Container[str], coded: Container[str]) -> str | None:
        """Choose the `traced` member that holds what the next layer reads. The `coded` ones have known scales."""
        members = [name for name in self.members[group] if name in traced]
        if codes := [name for name in members if name in coded]:
            # Of two quantizers side by side take the first; of two in a row, the second.
            return next(name for name in codes if not any(self._leads_to(name, other) for other in codes))
        real = [name for name in members if self.topology.op(name) not in WRITES_CODES]
        return next(iter([name for name in real if self.topology.op(name) in CONVERSIONS] or real), None)

    def _leads_to(self, earlier: str, later: str) -> bool:
        return earlier != later and self.topology.origin(later, CONVERSIONS, stops=[earlier]) == earlier

    def label(self, group: str) -> str:
        """The name that users know the value by: an output's, if the group holds one."""
        outputs = [name for name in self.members[group] if name in self.topology.outputs]
        return group if group in self.topology.inputs or not outputs else outputs[-1]

    def consumers(self, group: str) -> list[Node]:
        nodes = (node for name in self.members[group] for node in self.topology.consumers(name))
        return list(dict.fromkeys(node for node in nodes if node.op not in CONVERSIONS))

    def operands(self, node: Node) -> list[str]:
        return [self.of[name] for name in self.topology.operands(node)]

    def is_output(self, group: str) -> bool:
        return any(name in self.topology.outputs for name in self.members[group])
