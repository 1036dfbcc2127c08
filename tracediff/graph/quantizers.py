"""Find a model's activation quantizers, and the groups of them that must keep one scale."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tracediff.base.levels import QuantParams
from tracediff.graph.ops import (
    ACTIVATIONS,
    CONVERSIONS,
    DEQUANTIZE,
    MOVES,
    QUANTIZE,
    SAME_VALUES,
    SOME_VALUES,
)
from tracediff.graph.quantized import QuantizedGraph
from tracediff.graph.topology import Node, Topology


@dataclass(frozen=True, eq=False)
class QdqPair:
    """An activation's QuantizeLinear, with the DequantizeLinear nodes that read it."""

    writer: Node
    readers: tuple[Node, ...]
    written: QuantParams
    read: QuantParams  # the same, unless the model is faulty

    @property
    def source(self) -> str:
        return self.writer.inputs[0]

    def find_producers(self, topology: Topology) -> Iterator[Node]:
        """Yield the node whose result is quantized, and those that a runtime would fuse with it."""
        node = topology.producers.get(self.source)
        while node and node.op not in CONVERSIONS and topology.operands(node):
            yield node
            node = topology.producers.get(node.inputs[0]) if node.op in {*MOVES, *ACTIVATIONS} else None

    def find_consumers(self, topology: Topology) -> Iterator[Node]:
        """Yield the nodes that read the quantized values, however they are moved around first."""
        pending = [reader.outputs[0] for reader in self.readers]
        while pending:
            for node in topology.consumers(pending.pop()):
                if node.op not in CONVERSIONS:
                    yield node
                    pending += node.outputs[:1] if node.op in MOVES else ()


def find_quantizers(graph: QuantizedGraph) -> list[QdqPair]:
    """Find the quantizers with one stored scale, whose integers stay inside the model. Others are left alone."""
    topology, pairs = graph.topology, []
    for node in topology.nodes:
        if node.op != QUANTIZE or not topology.operands(node):
            continue
        readers = _find_dequantizers(topology, node.outputs[0])
        params = [p for step in [node, *readers] if (p := graph.params(step)) and p.limits]
        if readers and len(params) == 1 + len(readers):
            read = next((other for other in params if not other.is_same(params[0])), params[0])
            pairs.append(QdqPair(node, tuple(readers), params[0], read))
    return pairs


def _find_dequantizers(topology: Topology, codes: str) -> list[Node]:
    """Find the DequantizeLinear nodes that read `codes`; none unless every use ends in one."""
    readers = []
    for node in topology.consumers(codes):
        if node.op == DEQUANTIZE:
            readers.append(node)
        elif node.op in SAME_VALUES and (further := _find_dequantizers(topology, node.outputs[0])):
            readers += further
        else:
            return []
    return [] if codes in topology.outputs else readers


def group_quantizers(topology: Topology, quantizers: list[QdqPair]) -> list[tuple[QdqPair, ...]]:
    """Join quantizers across operators that compute nothing, so that no value is rounded twice."""
    by_result = {reader.outputs[0]: q for q in quantizers for reader in q.readers}
    groups = {q: [q] for q in quantizers}
    for later in quantizers:
        node = topology.producers.get(later.source)
        if node is None or node.op not in SAME_VALUES | SOME_VALUES | {DEQUANTIZE}:
            continue
        sources = node.outputs if node.op == DEQUANTIZE else node.inputs
        earlier = list(filter(None, map(by_result.get, sources)))
        if node.op in SAME_VALUES or all(q.written.is_same(later.written) for q in earlier):
            joined = list(dict.fromkeys(member for q in (*earlier, later) for member in groups[q]))
            groups |= dict.fromkeys(joined, joined)
    ordered = (sorted(group, key=lambda q: topology.index(q.writer)) for group in groups.values())
    return list(dict.fromkeys(map(tuple, ordered)))


def find_nodes_around(topology: Topology, quantizers: Iterable[QdqPair]) -> set[Node]:
    """Find the nodes that write or read these quantizers, and so leave int8 if they do."""
    return {node for q in quantizers for node in (*q.find_producers(topology), *q.find_consumers(topology))}
