"""A graph's nodes and edges without its weights: small enough to store in every trace."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile

from tracediff.graph.ops import CONVERSIONS, LINEAR_OPS, MOVES, RANDOM_OPS, is_integer_op

_CHANNELS_FIRST = {"Conv", "Pool", "BatchNormalization", "InstanceNormalization", "GroupNormalization"}
_CHANNELS_FIRST |= {"DepthToSpace", "SpaceToDepth", "LRN", "GridSample", "RoiAlign"}
_NEW_AXES = (MOVES - {"Identity"}) | {"MatMul", "Gemm", "Einsum", "Gather", "Shape", "ArgMax", "ArgMin"}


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

    @property
    def cache_scales(self) -> list[str]:
        """The scales with which an attention operator quantizes its keys and values."""
        return list(filter(None, self.inputs[12:14])) if self.op == "GroupQueryAttention" else []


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
        found = set(tensors)
        for node in self.nodes:
            if not found.isdisjoint(node.inputs):
                found.update(filter(None, node.outputs))
        return found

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
        """1 for an NCHW convolution's tensors, a Concat's own axis, otherwise the last."""
        node = self.producers.get(tensor)
        if node and node.op == "Concat" and node.axis is not None:
            return node.axis
        return 1 if tensor in self._channels_first and not self.is_channels_last else -1

    @cached_property
    def _channels_first(self) -> set[str]:
        found: set[str] = set()
        convolutional = {node.op for node in self.nodes if any(word in node.op for word in _CHANNELS_FIRST)}
        for node in reversed(self.nodes):
            if node.op in convolutional or (node.op not in _NEW_AXES and found.intersection(node.outputs)):
                found.update(self.operands(node))
        for node in self.nodes:
            if node.op in convolutional or (node.op not in _NEW_AXES and found.intersection(node.inputs)):
                found.update(node.outputs)
        return found
