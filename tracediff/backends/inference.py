"""Types and shapes for the models that tracediff writes, since other tools need them declared."""

from contextlib import suppress

import numpy as np
import onnx
from onnx import helper

from tracediff.backends.options import RunOptions
from tracediff.backends.session import create_session
from tracediff.base.errors import TracediffError
from tracediff.graph.model import Model
from tracediff.graph.rewrite import rebuild_model
from tracediff.graph.shapes import infer_types, is_complete


def infer_all_types(model: Model) -> dict[str, onnx.TypeProto]:
    """Infer each tensor's type. ONNX stops at a contrib operator such as QLinearAdd, so onnxruntime goes on."""
    types = infer_types(model, {})
    computed = (name for node in model.topology.nodes for name in node.outputs if name)
    if unknown := [name for name in computed if name not in types or not is_complete(types[name])]:
        with suppress(TracediffError):  # a vendor's operator may not load
            types |= _ask_runtime(model, unknown)
    return types


def _ask_runtime(model: Model, names: list[str]) -> dict[str, onnx.TypeProto]:
    """Take what a session declares. Where that has no rank, as behind a computed Reshape, run it on zeros."""
    # A session declares a scalar and a tensor of unknown rank alike. The length of their Shape tells them apart.
    shapes = {name: f"{name}::tracediff_shape" for name in names}
    nodes = [helper.make_node("Shape", [name], [shape]) for name, shape in shapes.items()]
    probe = rebuild_model(model, [*model.proto.graph.node, *nodes], [*names, *shapes.values()])
    session = create_session(probe, RunOptions(opt_level="none"))
    outputs = {output.name: output for output in session.get_outputs()}
    sizes = {n: outputs[n].shape for n in names if outputs[shapes[n]].shape == [len(outputs[n].shape)]}
    if unranked := [name for name in names if name not in sizes]:
        with suppress(
            Exception
        ):  # zeros may not suit the model, and onnxruntime's errors have no common base
            feed = {s.name: np.zeros([size or 1 for size in s.shape or ()], s.dtype) for s in probe.inputs}
            measured = session.run([shapes[name] for name in unranked], feed)
            sizes |= {name: [None] * len(shape) for name, shape in zip(unranked, measured, strict=True)}
    return {
        name: helper.make_tensor_type_proto(_parse_type(outputs[name].type), sizes.get(name))
        for name in names
    }


def _parse_type(description: str) -> int:
    return onnx.TensorProto.DataType.Value(description.removeprefix("tensor(").removesuffix(")").upper())
