"""Pair the linear nodes of two graphs by their weights.

The signs of a weight survive rounding, a folded BatchNorm, equalization, and any fault in another layer.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator

import numpy as np

from tracediff.base.arrays import Array, Shape
from tracediff.base.layout import arrange, list_axis_orders
from tracediff.data.traces.trace import Trace
from tracediff.graph.ops import LINEAR_OPS, float_op
from tracediff.graph.topology import Node
from tracediff.pairing.traced import TracedGroups

_SIGNS = 1024  # compared for each pair
_LEAST_EXCESS = 5.0  # of equal signs, in standard deviations; chance reaches that once in three million
_LEAD = 2.0  # over any other weight; two layers may share theirs


def match_weights(reference: Trace, candidate: TracedGroups, named: Container[str]) -> dict[Node, Node]:
    """Find the reference's twin of each of the candidate's nodes that has no known name, if its weights tell."""
    chains = {
        node: _list_scaling(candidate, node)
        for node in candidate.topology.nodes
        if float_op(node.op) in LINEAR_OPS
    }
    linear = [
        node
        for node, chain in chains.items()
        if all(candidate.of.get(n.outputs[0]) not in named for n in chain)
    ]
    originals: dict[Shape, dict[Node, Array]] = defaultdict(dict)
    if linear and reference.info.topology:
        for node, values in _read_weights(reference, reference.info.topology.nodes):
            originals[values.shape][node] = _take_signs(values)
    stacks = {shape: np.array(list(signs.values())) for shape, signs in originals.items()}
    twins: dict[Node, Node] = {}
    for node, values in _read_weights(candidate.trace, linear):
        scores: dict[Node, float] = defaultdict(float)
        for shape, stack in stacks.items():
            for order in list_axis_orders(shape, values.shape):
                signs = _take_signs(arrange(values, shape, order))
                excess = stack @ signs / np.sqrt(np.maximum(1, np.abs(stack) @ np.abs(signs)))
                scores |= {
                    n: max(scores[n], score) for n, score in zip(originals[shape], excess, strict=True)
                }
        best, second, *_ = [*sorted(scores.values(), reverse=True), 0.0, 0.0]
        if best >= max(_LEAST_EXCESS, _LEAD * second):
            twin, chain = max(scores, key=scores.__getitem__), chains[node]
            last = chain[-2] if chain[-1].op == "Add" and not twin.inputs[2:] else chain[-1]
            twins |= {} if last.op.endswith("Integer") else {last: twin}
    return twins


def _list_scaling(side: TracedGroups, node: Node) -> list[Node]:
    """List the node and, if it gives raw accumulators, those that scale them and add the bias."""
    chain = [node]
    for op in ("Cast", "Mul", "Add") if node.op.endswith("Integer") else ():
        readers = side.topology.consumers(chain[-1].outputs[0])
        if [reader.op for reader in readers] != [op]:
            break
        chain += readers
    return chain


def _read_weights(trace: Trace, nodes: Iterable[Node]) -> Iterator[tuple[Node, Array]]:
    for node in nodes:
        if float_op(node.op) in LINEAR_OPS and (weights := trace.weights(node)):
            yield node, weights[0]


def _take_signs(values: Array) -> Array:
    spread = np.random.default_rng(0).choice(values.size, min(values.size, _SIGNS), replace=False)
    return np.sign(values.flat[spread].astype(np.float32))
