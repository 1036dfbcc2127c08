"""Find the tensors whose shape, or order of rows, depends on values that the model computes."""

from tracediff.graph.ops import LINEAR_OPS, SELECTIONS, float_op
from tracediff.graph.topology import Topology

_FILTERS = {"NonMaxSuppression", "NonZero", "Unique", "Compress"}
_ROUNDING = {"Ceil", "Floor", "Round"}
# Where an operator reads the shape of its result.
_SHAPE_INPUTS = {
    "Range": slice(0, 3),
    "ConstantOfShape": slice(0, 1),
    "Slice": slice(1, 5),
    "Resize": slice(2, 4),
}
_SHAPE_INPUTS |= dict.fromkeys(("Reshape", "Expand", "Tile", "Pad", "TopK"), slice(1, 2))


def find_data_dependent(topology: Topology) -> tuple[frozenset[str], frozenset[str]]:
    """Find the tensors whose shape can differ between two sound runs; and, with those, all that follow a choice."""
    computed, shaped, chosen = set[str](), set[str](), set[str]()
    for node in topology.nodes:
        op, reads = float_op(node.op), set(node.inputs)
        sizes = node.inputs[_SHAPE_INPUTS.get(op, slice(0))]
        filters = op == "NonMaxSuppression" or (op in _FILTERS and reads & computed)
        if filters or computed.intersection(sizes) or reads & shaped:
            shaped.update(node.outputs)
        elif op in ("Shape", "Size"):
            continue
        if op in LINEAR_OPS or reads & computed:
            computed.update(filter(topology.activations.__contains__, node.outputs))
        if reads & chosen or (op in SELECTIONS | _ROUNDING and reads & computed):
            chosen.update(node.outputs)
    return frozenset(shaped - {""}), frozenset(shaped | chosen) - {""}
