"""Give random operators the same noise in every run, of the whole model or of any part."""

import zlib
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tracediff.graph.model import Model
from tracediff.graph.ops import RANDOM_OPS
from tracediff.graph.rewrite import rebuild_model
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
    nodes, types = list[onnx.NodeProto](), find_element_types(model)
    for node, proto in zip(model.topology.nodes, model.proto.graph.node, strict=True):
        nodes += _read_from_table(node, model.attributes(node), types) if node.op in FIXABLE_OPS else [proto]
    return rebuild_model(model, nodes, model.topology.outputs)


def _read_from_table(node: Node, given: dict[str, Any], types: dict[str, int]) -> list[onnx.NodeProto]:
    result, nodes = node.outputs[0], list[onnx.NodeProto]()
    generator = np.random.default_rng(zlib.crc32(name_noise(node).encode()))

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [f"{result}::tracediff_noise_{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def constant(values: Any, dtype: type = np.int64) -> str:
        return add("Constant", value=numpy_helper.from_array(np.array(values, dtype)))

    if "Normal" in node.op:
        table = generator.normal(given.get("mean", 0), given.get("scale", 1), _TABLE_SIZE)
    else:
        table = generator.uniform(given.get("low", 0), given.get("high", 1), _TABLE_SIZE)
    shape = add("Shape", node.inputs[0]) if node.inputs else constant(given["shape"])
    indices = add("Range", constant(0), add("ReduceProd", shape, keepdims=0), constant(1))
    noise = add("Gather", constant(table, np.float32), add("Mod", indices, constant(_TABLE_SIZE)))
    noise = add("Reshape", noise, shape)
    if node.op == "Bernoulli":
        noise = add("Less", noise, add("Cast", node.inputs[0], to=TensorProto.FLOAT))
    kind = given.get("dtype") or types.get(result) or TensorProto.FLOAT
    return [*nodes, helper.make_node("Cast", [noise], [result], to=kind)]
