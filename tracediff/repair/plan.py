"""A set of changes to a model, as data."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import reduce
from operator import or_
from typing import Any, Literal

from tracediff.graph.quantized import StoredValue
from tracediff.graph.topology import Node
from tracediff.numerics.levels import QuantParams
from tracediff.repair.analysis import Analysis
from tracediff.repair.quantizers import Quantizer
from tracediff.support.arrays import Array

Slot = tuple[Node, int]  # a node, and an index among its inputs
Precision = Literal["8 bits", "16 bits", "float"]


@dataclass(frozen=True, eq=False)
class Gain:
    """Factors that make each channel of a tensor fill its quantizer's range."""

    factors: Array  # they broadcast against the tensor
    undone_by: frozenset[Node]  # the readers whose weights divide them out
    is_folded: bool  # into the writer's weights; otherwise a Mul applies them


@dataclass(frozen=True, eq=False)
class Kernel:
    """A linear node of the float model, quantized anew. It replaces a dynamic or a MatMulNBits layer."""

    node: Node
    form: Literal["dynamic", "blocks", "float"]  # the last has integer weights, and computes in float
    weights: StoredValue  # as a Conv or a MatMul holds them
    gain: Array | None = None  # of its input
    attributes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Plan:
    """Nodes are the candidate's. Layers go by the float model's names."""

    params: Mapping[Quantizer, QuantParams | None] = field(default_factory=dict)  # None removes a quantizer
    operands: Mapping[Slot, StoredValue] = field(default_factory=dict)
    gains: Mapping[Quantizer, Gain] = field(default_factory=dict)
    rescaled: Mapping[Node, Mapping[int, Array]] = field(
        default_factory=dict
    )  # exact operands, with the gains
    kernels: Mapping[str, Kernel] = field(default_factory=dict)
    in_float: frozenset[str] = frozenset()
    restored: frozenset[str] = (
        frozenset()
    )  # the float model's layers too, but between the candidate's quantizers
    moved: Mapping[Node, Precision] = field(default_factory=dict)  # what all this costs of --max-float

    def __or__(self, later: "Plan") -> "Plan":
        return Plan(*(getattr(self, item.name) | getattr(later, item.name) for item in fields(self)))

    def __bool__(self) -> bool:
        return bool(self.params or self.operands or self.kernels or self.in_float or self.restored)

    def params_of(self, quantizer: Quantizer) -> QuantParams | None:
        return self.params.get(quantizer, quantizer.written)

    def operand(self, analysis: Analysis, node: Node, index: int) -> StoredValue:
        return self.operands.get((node, index)) or analysis.counterparts[node].stored[index]

    def exact(self, analysis: Analysis, node: Node) -> Mapping[int, Array]:
        """What the node's constants would be without quantization."""
        return self.rescaled.get(node, analysis.counterparts[node].exact)

    def moved_to(self, precision: Precision) -> list[Node]:
        return [node for node, found in self.moved.items() if found == precision]


@dataclass(frozen=True, eq=False)
class Method:
    """One way to change a model."""

    name: str
    # Takes one of its `parts`, and the least gain on that part's own tensor that makes a run worthwhile.
    propose: Callable[[Analysis, Plan, Any, float], Plan] = lambda *_: Plan()
    parts: Literal["nodes", "groups", "layers"] = "nodes"
    causes: tuple[str, ...] = ()  # it is tried first where `compare` names one of these
    is_local: bool = False  # it is tried on each suspect; otherwise always on the whole model
    mends_damage: bool = False  # it is tried at once on every tensor that it improves plainly
    stage: int | None = None  # when it is tried on the whole model; methods of one stage are rivals
    least_db: float = 0.0  # the gain that it then asks of each tensor
    # Those of onnxruntime's quantizer that do the same, beside ranges and lists; None if none can.
    settings: Mapping[str, object] | None = field(default_factory=dict)
    needs_float: bool = False  # so an integer-only NPU cannot use it, and --max-float 0 forbids it
    price_db: float = 0.0  # what it has to gain at the outputs, to be worth what it gives up
    caveat: str = ""  # what else it costs. Such a method is not tried on a model that is good.


@dataclass(frozen=True, eq=False)
class Change:
    methods: tuple[Method, ...]
    tensors: tuple[str, ...]  # the float model's names for the results of the layers that it is aimed at
    plan: Plan
    cause: str | None = None

    @property
    def name(self) -> str:
        return " + ".join(method.name for method in self.methods)


def join_plans(plans: Iterable[Plan]) -> Plan:
    return reduce(or_, plans, Plan())


def join_changes(changes: Iterable[Change]) -> Change:
    """Where two change the same thing, the later counts."""
    found = [change for change in changes if change.plan]
    methods = {method.name: method for change in found for method in change.methods}
    tensors = dict.fromkeys(name for change in found for name in change.tensors)
    causes = dict.fromkeys(change.cause for change in found if change.cause)
    plan = join_plans(change.plan for change in found)
    return Change(tuple(methods.values()), tuple(tensors), plan, ", ".join(causes) or None)
