"""Change a model's outputs: add its tensors, or hand over a Concat's parts and join them again. And save it."""

import copy
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import onnx

from tracediff.base.atomic_write import write_atomically
from tracediff.base.errors import TracediffError, first_few, warn
from tracediff.graph.builder import GraphBuilder
from tracediff.graph.model import Model, external_tensors, file_sha256, location
from tracediff.graph.quantized import QuantizedGraph
from tracediff.graph.rewrite import list_traceable, list_unfused_tensors, rename_tensors
from tracediff.graph.shapes import is_complete

Types = Mapping[str, onnx.TypeProto]

_DIGEST_LENGTH = 12


def select_names(
    names: Sequence[str], include: Sequence[str], exclude: Sequence[str], kept: Sequence[str] = ()
) -> list[str]:
    """Select the names that the globs choose, and those in `kept`. An exact name always counts as a match."""

    def matches(name: str, patterns: Sequence[str]) -> bool:
        return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)

    for pattern in include:
        if not any(matches(name, [pattern]) for name in names):
            examples = first_few(names)
            raise TracediffError(f"--include {pattern!r} matches no tensor. The names look like {examples}.")
    return [n for n in names if n in kept or (matches(n, include or ["*"]) and not matches(n, exclude))]


def save_exposed(
    model: Model, types: Types, include: Sequence[str], exclude: Sequence[str], target: Path
) -> int:
    """Save `model` with the chosen tensors as outputs, and count its outputs."""
    topology = model.topology
    names = list_unfused_tensors(topology) if topology.is_quantized else list_traceable(model)
    names = select_names([name for name in names if name not in topology.inputs], include, exclude)
    save_model(replace(model, proto=_add_outputs(model, names, types)), target)
    if any(params.dtype == "int8" for params in QuantizedGraph(model).activation_params.values()):
        advice = "Check the outputs against the original's."
        warn("observer-effect", f"Exposing int8 tensors can change which kernels run. {advice}")
    return len({*names, *topology.outputs})


def save_model(model: Model, target: Path) -> None:
    """Write `model` as it is, sharing its external weights wherever a runtime would find them.

    Copied weights are named after their content, so they never replace those of an earlier model. They are moved
    into place only once all is written, and the model last.
    """
    if target.exists() and any(target.samefile(file) for file in [model.path, *model.weight_files]):
        raise TracediffError(
            f"{target} is part of the model itself, which is never changed. Choose another -o."
        )
    proto = copy.deepcopy(model.proto) if model.weight_files else model.proto
    with write_atomically(target) as partial, ExitStack() as copies:
        home = partial.parent
        # A runtime reads weights only from within the model's folder.
        moved = {file: file for file in model.weight_files if file.is_relative_to(home)}
        for file in sorted(set(model.weight_files) - moved.keys()):
            digest = file_sha256(file)
            duplicate = home / f"{target.name}.{digest[:_DIGEST_LENGTH]}.data"
            is_there = duplicate.is_file() and file_sha256(duplicate) == digest
            if not is_there and duplicate not in moved.values():
                unfinished = copies.enter_context(write_atomically(duplicate))
                # The copy is as private as the model.
                unfinished.touch(target.stat().st_mode if target.exists() else 0o666)
                shutil.copyfile(file, unfinished)
            moved[file] = duplicate
            advice = "To share them instead, write beside the model."
            warn("weights-copied", f"Copied the weights to {duplicate.name}. {advice}")
        for entry in map(location, external_tensors(proto.graph)):
            entry.value = moved[model.weights_folder / entry.value].relative_to(home).as_posix()
        partial.write_bytes(proto.SerializeToString())


def _add_outputs(model: Model, tensors: Sequence[str], types: Types) -> onnx.ModelProto:
    """Copy the model with more outputs. Other tools want their types, so those are given where known."""
    proto = copy.deepcopy(model.proto)
    graph, codes = proto.graph, QuantizedGraph(model).activation_params
    stated = {value.name: value.type.tensor_type for value in model.proto.graph.value_info}
    for name in (name for name in dict.fromkeys(tensors) if name not in model.topology.outputs):
        kind = graph.output.add(name=name, type=types.get(name)).type
        if is_complete(kind):
            continue
        # Inference stops at a vendor's operator. Stored sizes may be stale, but a wrong type would not have run.
        stored = stated.get(name, onnx.TypeProto.Tensor())
        element = (
            getattr(onnx.TensorProto, codes[name].dtype.upper(), 0) if name in codes else stored.elem_type
        )
        if element := kind.tensor_type.elem_type or element:
            shape = [None] * len(stored.shape.dim) if stored.HasField("shape") else None
            kind.CopyFrom(onnx.helper.make_tensor_type_proto(element, shape))
    if unknown := [output.name for output in graph.output if not is_complete(output.type)]:
        advice = "Runtimes take the model, but onnx.checker does not. To leave them out, give --exclude."
        warn("unknown-rank", f"The rank of {first_few(unknown, 3)} could not be found. {advice}")
    outputs = {output.name for output in graph.output}
    others = [value for value in model.proto.graph.value_info if value.name not in outputs]
    graph.ClearField("value_info")
    graph.value_info.extend(others)
    return proto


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
