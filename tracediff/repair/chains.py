"""Take the quantizers out of chains that runtimes fuse: a layer with its bias, activation, residual or norm."""

from tracediff.graph.ops import ACTIVATIONS, MOVES
from tracediff.graph.quantized import StoredValue
from tracediff.repair.analysis import Analysis
from tracediff.repair.plan import Plan
from tracediff.repair.quantizers import Group

_ARITHMETIC = {
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Pow",
    "Sqrt",
    "Neg",
    "Abs",
    "Reciprocal",
    "Exp",
    "Log",
    "Max",
    "Min",
}
_CURVES = {
    "Sigmoid",
    "HardSigmoid",
    "HardSwish",
    "Tanh",
    "Erf",
    "Gelu",
    "LeakyRelu",
    "PRelu",
    "Elu",
    "Softplus",
}
_CURVES |= {"Mish", "Selu", "Swish", "QuickGelu", "FastGelu", "BiasGelu"}
_NORMS = {"Softmax", "LogSoftmax", "ReduceMean", "ReduceL2", "Where"}
_FUSED = {*_ARITHMETIC, *_CURVES, *_NORMS, *ACTIVATIONS, *MOVES, "Cast", "Shape"}


def fuse_chain(analysis: Analysis, plan: Plan, group: Group, least_db: float, is_after_conv: bool) -> Plan:
    """Remove a quantizer that no Conv, MatMul, pool or output reads. Its readers get their exact constants."""
    topology = analysis.topology
    writers = [node for q in group for node in q.find_producers(topology)]
    readers = [node for q in group for node in q.find_consumers(topology)]
    ends = {analysis.quantizer_of(name) for name in topology.outputs}
    is_inner = group[0].source not in topology.inputs and ends.isdisjoint(group)
    if (
        not (plan.params_of(group[0]) and is_inner)
        or not all(node.op in _FUSED or "Normalization" in node.op for node in readers)
        or any("Conv" in node.op for node in writers) != is_after_conv
    ):
        return Plan()
    operands = {
        (node, index): StoredValue(exact)
        for node in readers
        for index, exact in plan.exact(analysis, node).items()
        if plan.operand(analysis, node, index).params
    }
    return Plan(dict.fromkeys(group), operands)
