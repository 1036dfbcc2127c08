"""A graph's nodes and edges without its weights: small enough to store in every trace."""

from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile

from tracediff.graph.ops import (
    CONVERSIONS,
    LINEAR_OPS,
    MOVES,
    RANDOM_OPS,
    SELECTIONS,
    WRITES_CODES,
    float_op,
    is_integer_op,
)

_CHANNELS_FIRST = {"Conv", "Pool", "BatchNormalization", "InstanceNormalization", "GroupNormalization"}
_CHANNELS_FIRST |= {"DepthToSpace", "SpaceToDepth", "LRN", "GridSample", "RoiAlign"}
_NEW_AXES = (MOVES - {"Identity"}) | {"MatMul", "Gemm", "Einsum", "Gather", "Shape", "ArgMax", "ArgMin"}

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


@dataclass(frozen=True)
class Branch:
    output: str  # the If's first
    condition: bool

    @property
    def name(self) -> str:
        return "then" if self.condition else "else"


Route = tuple[Branch, ...]  # the branches that one sample takes, in order


@dataclass(frozen=True)
class Node:
    name: str
    op: str
    inputs: tuple[str, ...]  # by position, "" where omitted; then the outer tensors that its bodies read
    outputs: tuple[str, ...]  # from the first that is not omitted
    axis: int | None = None

    def __post_init__(self) -> None:
        # A node is known by its first output, which an LSTM may leave out.
        named = tuple(dropwhile(lambda name: not name, self.outputs))
        object.__setattr__(self, "outputs", named or self.outputs)

    def input(self, position: int) -> str:
        """Name the input at `position`; "" if it is omitted."""
        return self.inputs[position] if position < len(self.inputs) else ""

    @property
    def cache_scales(self) -> list[str]:
        """The scales with which an attention operator quantizes its keys and values."""
        return list(filter(None, self.inputs[12:14])) if self.op == "GroupQueryAttention" else []


def make_name(op: str, result: str) -> str:
    """Name a node that has none."""
    return f"{result}/{op}"


@dataclass(frozen=True)
class Topology:
    nodes: tuple[Node, ...]  # producers before consumers
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    is_channels_last: bool = False  # whether its convolutions take NHWC, as TFLite's do

    @cached_property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @cached_property
    def _consumers(self) -> dict[str, list[Node]]:
        consumers: dict[str, list[Node]] = {}
        for node in self.nodes:
            for name in dict.fromkeys(node.inputs):
                consumers.setdefault(name, []).append(node)
        return consumers

    def consumers(self, tensor: str) -> list[Node]:
        return self._consumers.get(tensor, [])

    def op(self, tensor: str) -> str | None:
        """The operator that produces `tensor`."""
        return self.producers[tensor].op if tensor in self.producers else None

    def origin(self, tensor: str, through: Container[str], stops: Container[str] = ()) -> str:
        """What `tensor` was before the operators of the kinds in `through` that led straight to it."""
        while (node := self.producers.get(tensor)) and node.op in through and tensor not in stops:
            tensor = node.inputs[0]
        return tensor

    @cached_property
    def activations(self) -> dict[str, int]:
        """The tensors that are not constants, each with its place in graph order."""
        varying = dict.fromkeys(self.inputs)
        for node in self.nodes:
            if node.op in RANDOM_OPS or any(name in varying for name in node.inputs):
                varying.update(dict.fromkeys(filter(None, node.outputs)))
        return {name: place for place, name in enumerate(varying | dict.fromkeys(self.outputs))}

    def operands(self, node: Node) -> list[str]:
        """The inputs of `node` that are activations."""
        return [name for name in node.inputs if name in self.activations]

    def has_weights(self, node: Node) -> bool:
        return node.op in LINEAR_OPS and len(self.operands(node)) == 1

    def upstream(self, tensors: Iterable[str], stops: Container[str]) -> tuple[list[Node], list[str]]:
        """The nodes that compute `tensors` from `stops`, and the stops and graph inputs that they read."""
        nodes: dict[int, Node] = {}
        sources: dict[str, None] = {}
        pending = [self.producers[name] for name in tensors if name in self.producers]
        while pending:
            node = pending.pop()
            if (index := self.index(node)) in nodes:
                continue
            nodes[index] = node
            for name in node.inputs:
                if name in stops or name in self.inputs:
                    sources[name] = None
                elif name in self.producers:
                    pending.append(self.producers[name])
        return [nodes[place] for place in sorted(nodes)], list(sources)

    def downstream(self, tensors: Iterable[str]) -> set[str]:
        """These tensors, and all that follow from them."""
        reached = set(tensors)
        for node in self.nodes:
            if not reached.isdisjoint(node.inputs):
                reached.update(filter(None, node.outputs))
        return reached

    def index(self, node: Node) -> int:
        return self._indices[node.outputs]

    @cached_property
    def _indices(self) -> dict[tuple[str, ...], int]:
        return {node.outputs: index for index, node in enumerate(self.nodes)}

    @cached_property
    def is_quantized(self) -> bool:
        return any(
            node.op in CONVERSIONS or is_integer_op(node.op) or node.cache_scales for node in self.nodes
        )

    def channel_axis(self, tensor: str) -> int:
        """Find the axis of channels: 1 for an NCHW convolution's tensors, a Concat's own axis, otherwise the last."""
        node = self.producers.get(tensor)
        if node and node.op == "Concat" and node.axis is not None:
            return node.axis
        return 1 if tensor in self._channels_first and not self.is_channels_last else -1

    @cached_property
    def _channels_first(self) -> set[str]:
        tensors: set[str] = set()
        convolutional = {node.op for node in self.nodes if any(word in node.op for word in _CHANNELS_FIRST)}
        for node in reversed(self.nodes):
            if node.op in convolutional or (node.op not in _NEW_AXES and tensors.intersection(node.outputs)):
                tensors.update(self.operands(node))
        for node in self.nodes:
            if node.op in convolutional or (node.op not in _NEW_AXES and tensors.intersection(node.inputs)):
                tensors.update(node.outputs)
        return tensors


class ValueGroups:
    """Groups the tensors that carry one value through Q/DQ. A group goes by the name of its first tensor."""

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


def split_around(nodes: Iterable[Node], apart: Container[Node]) -> dict[int, list[Node]]:
    """Split nodes into the fewest parts that can run in turn. Those with an odd number hold the nodes set `apart`."""
    crossings, parts = dict[str, int](), defaultdict[int, list[Node]](list)
    for node in nodes:
        before = max(crossings.get(name, 0) for name in node.inputs)
        own = before + (before % 2 != (node in apart))
        crossings |= dict.fromkeys(filter(None, node.outputs), own)
        parts[own].append(node)
    return dict(sorted(parts.items()))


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
