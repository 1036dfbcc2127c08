"""Give random operators the same noise in every run, of the whole model or of any part."""

import zlib
from typing import Any

import numpy as np
from onnx import TensorProto

from tracediff.base.arrays import Array
from tracediff.graph.builder import GraphBuilder
from tracediff.graph.model import Model
from tracediff.graph.ops import RANDOM_OPS
from tracediff.graph.shapes import find_element_types
from tracediff.graph.topology import Node

FIXABLE_OPS = RANDOM_OPS - {"Multinomial"}
_TABLE_SIZE = 65_521  # a prime, so that the noise does not repeat in step with a tensor's rows


def is_random(model: Model) -> bool:
    """Whether the model has noise to fix. That takes operators of opset 11."""
    return model.opset >= 11 and any(node.op_type in FIXABLE_OPS for node in model.proto.graph.node)


def name_noise(node: Node) -> str:
    """The name that seeds a node's noise: its result's, without what a quantizer or a rewrite has added."""
    return node.outputs[0].partition("::tracediff")[0].removesuffix("_QuantizeLinear_Input")


def fix_noise(model: Model) -> Model:
    """Read each random tensor from a table. A seed would not do, since a seeded operator moves on with each run."""
    builder, types = GraphBuilder(model), find_element_types(model)
    for node in model.topology.nodes:
        if node.op in FIXABLE_OPS:
            _read_from_table(builder, node, types)
    return builder.build()


def _read_from_table(builder: GraphBuilder, node: Node, types: dict[str, int]) -> None:
    result, given = node.outputs[0], builder.model.attributes(node)
    generator = np.random.default_rng(zlib.crc32(name_noise(node).encode()))

    def add(op: str, *inputs: str | Array, **attributes: Any) -> str:
        return builder.add(op, inputs, builder.name(f"{result}::tracediff_noise"), **attributes)

    if "Normal" in node.op:
        table = generator.normal(given.get("mean", 0), given.get("scale", 1), _TABLE_SIZE)
    else:
        table = generator.uniform(given.get("low", 0), given.get("high", 1), _TABLE_SIZE)
    shape = add("Shape", node.inputs[0]) if node.inputs else np.array(given["shape"], np.int64)
    indices = add("Range", np.array(0), add("ReduceProd", shape, keepdims=0), np.array(1))
    noise = add("Gather", table.astype(np.float32), add("Mod", indices, np.array(_TABLE_SIZE)))
    noise = add("Reshape", noise, shape)
    if node.op == "Bernoulli":
        noise = add("Less", noise, add("Cast", node.inputs[0], to=TensorProto.FLOAT))
    builder.add("Cast", [noise], result, to=given.get("dtype") or types.get(result) or TensorProto.FLOAT)
