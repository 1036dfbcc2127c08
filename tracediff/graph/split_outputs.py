"""Hand over the parts of an output in place of the Concat that joins them; and join them again, to compare."""

import copy
from collections.abc import Mapping, Sequence

from tracediff.graph.builder import GraphBuilder
from tracediff.graph.model import Model
from tracediff.graph.rewrite import rename_tensors


def split_output(model: Model, output: str, sizes: Mapping[str, int]) -> Model:
    """`sizes` has the name that each part is to have, in order, with its length along the Concat's axis."""
    concat, proto = model.topology.producers[output], copy.deepcopy(model.proto)
    graph, axis = proto.graph, model.attributes(concat)["axis"]
    renames = {held: name for held, name in zip(concat.inputs, sizes, strict=True) if held != name}
    renames |= {name: f"{name}_unrounded" for name in renames.values() if name not in renames}
    nodes = [
        rename_tensors(model.node_proto(n), renames, renames) for n in model.topology.nodes if n is not concat
    ]
    outputs = []
    for value in model.proto.graph.output:
        for name, size in sizes.items() if value.name == output else [(value.name, 0)]:
            outputs.append(part := copy.deepcopy(value))
            part.name = name
            if size and (dims := part.type.tensor_type.shape.dim) and dims[axis].dim_value:
                dims[axis].dim_value = size
    for field in ("node", "output", "value_info"):
        graph.ClearField(field)
    graph.node.extend(nodes)
    graph.output.extend(outputs)
    return Model(proto, model.path, model.weights_folder)


def list_split_outputs(reference: Model, candidate: Model) -> list[str]:
    """List the reference's outputs that the candidate gives only in parts."""
    ours, theirs = reference.topology, candidate.topology
    joined = (name for name in ours.outputs if ours.op(name) == "Concat" and name not in theirs.activations)
    return [name for name in joined if set(ours.producers[name].inputs) <= set(theirs.outputs)]


def join_outputs(reference: Model, candidate: Model, outputs: Sequence[str]) -> Model:
    builder, concats = GraphBuilder(candidate), [reference.topology.producers[name] for name in outputs]
    parts = {name for node in concats for name in node.inputs}.difference(reference.topology.outputs)
    nodes = [*candidate.proto.graph.node, *map(reference.node_proto, concats)]
    return builder.assemble(
        nodes, [*outputs, *(name for name in candidate.topology.outputs if name not in parts)]
    )
