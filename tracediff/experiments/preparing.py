"""Write into the float model those edits of a plan that no quantizer has a setting for."""

from dataclasses import dataclass

import numpy as np

from tracediff.experiments.editing import divide_again, spread_gain
from tracediff.experiments.layers import Layers
from tracediff.experiments.parts import Operator
from tracediff.experiments.plan import Bias, Edit, Floor, Gain, InputGain, Plan, SplitOutput
from tracediff.graph.builder import GraphBuilder
from tracediff.graph.expose import split_output
from tracediff.graph.model import Model
from tracediff.graph.ops import ACTIVATIONS
from tracediff.graph.topology import Node


@dataclass(frozen=True)
class PreparedModel:
    """The float model to quantize. It keeps all names, and computes the same but for mild masks and biases."""

    model: Model
    edits: frozenset[Edit] = frozenset()  # that it holds
    scaled: frozenset[str] = frozenset()  # the tensors that a new Mul scales
    new_nodes: tuple[Node, ...] = ()


def prepare_float_model(layers: Layers, plan: Plan) -> PreparedModel | None:
    """None if the plan has no such edit."""
    gains, stored = plan.select(Gain), [edit for edit in plan if isinstance(edit, Bias | Floor)]
    if not (gains or stored or plan.select(SplitOutput)):
        return None
    builder, held, scaled = GraphBuilder(layers.float_model), set[Edit](), set[str]()
    for gain in gains:
        operators = [layers.find_operator(name) for name in [*gain.readers, *filter(None, [gain.writer])]]
        parameters = [(own, at) for own in operators for at in own.known]
        # The candidate's own equalization would be applied twice.
        if layers.equalized or not all(_is_plain(layers, own, at) for own, at in parameters):
            continue
        for own, at in parameters:
            _store(builder, own, at, layers.exact(plan, own, at))
        if gain.writer is None:
            _multiply(builder, layers, gain)
            scaled.add(gain.tensor)
        held.add(gain)
    for edit in stored:
        if _is_plain(layers, operator := layers.find_operator(edit.tensor), edit.index):
            _store(builder, operator, edit.index, _read_edited(layers, plan, operator, edit))
            held.add(edit)
    model = builder.build()
    for output in sorted(plan.tensors(SplitOutput)):
        model = split_output(model, output, layers.measure_parts(output))
    held.update(plan.select(SplitOutput))
    made = (
        node for node in model.topology.nodes if node.outputs[0] not in layers.float_model.topology.producers
    )
    return PreparedModel(model, frozenset(held), frozenset(scaled), tuple(made))


def _is_plain(layers: Layers, operator: Operator, index: int) -> bool:
    """Whether the float node stores this parameter as the candidate does, with nothing folded into it."""
    if not operator.nodes or any(node.op not in ACTIVATIONS for node in operator.nodes[1:]):
        return False
    values = layers.float_model.constant(operator.nodes[0].input(index))
    return values is not None and values.shape == operator.parameters[index].shape


def _read_edited(layers: Layers, plan: Plan, operator: Operator, edit: Bias | Floor) -> np.ndarray:
    exact = layers.exact(plan, operator, edit.index)
    return np.reshape(edit.values, exact.shape) if isinstance(edit, Bias) else np.maximum(exact, edit.least)


def _store(builder: GraphBuilder, operator: Operator, index: int, values: np.ndarray) -> None:
    node = operator.nodes[0]
    old = builder.model.constant(node.inputs[index])
    assert old is not None
    builder.set_input(
        node, index, builder.store(f"{node.inputs[index]}_prepared", np.asarray(values, old.dtype))
    )


def _multiply(builder: GraphBuilder, layers: Layers, gain: Gain) -> None:
    """Scale the readers' input. Other nodes read it divided again, so that only the scaled tensor is rounded."""
    nodes, factors = [layers.find_operator(name).nodes[0] for name in gain.readers], spread_gain(layers, gain)
    source = nodes[0].inputs[0]
    scaled = builder.add("Mul", [source, factors], builder.name(f"{source}_scaled"))
    for node in nodes:
        builder.set_input(node, 0, scaled)
    if not isinstance(gain, InputGain):
        divide_again(builder, source, scaled, factors, nodes)
