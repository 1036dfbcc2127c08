"""Run a model in plain onnxruntime, with float16 results stored as float16 hardware would store them."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from scripts.benchmarks.helpers.real_models import Feed


def run_model(path: Path, feeds: list[Feed]) -> list[np.ndarray]:
    """Return the model's first output for each feed, in float32."""
    return [next(iter(outputs.values())) for outputs in run_for_outputs(path, feeds, count=1)]


def run_for_outputs(path: Path, feeds: list[Feed], count: int | None = None) -> list[Feed]:
    """Return the model's outputs for each feed, or the first `count` of them, by name and in float32."""
    if path.suffix == ".tflite":
        return _run_tflite(path, feeds)
    model = onnx.load(path)
    names = [value.name for value in model.graph.output[:count]]
    types = {
        value.name: helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        for value in model.graph.input
    }
    feeds = [{name: array.astype(types[name]) for name, array in feed.items()} for feed in feeds]
    if _uses_float16(model.graph):
        outputs = _run_node_by_node(model, feeds, names)
    else:
        session = open_session(model)
        outputs = [session.run(names, feed) for feed in feeds]
    return [dict(zip(names, map(np.float32, arrays), strict=True)) for arrays in outputs]


def open_session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    """Open a quiet session on one CPU thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def _run_tflite(path: Path, feeds: list[Feed]) -> list[Feed]:
    """Run a model of one input and one output in plain LiteRT, from real values to real values."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    (given,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    outputs = []
    for feed in feeds:
        (values,), (scale, zero) = feed.values(), given["quantization"]
        if scale:
            values = np.clip(np.rint(values / scale) + zero, -128, 127)
        interpreter.set_tensor(given["index"], values.astype(given["dtype"]))
        interpreter.invoke()
        scale, zero = result["quantization"]
        outputs.append(
            {"output": (np.float32(interpreter.get_tensor(result["index"])) - zero) * (scale or 1)}
        )
    return outputs


def _uses_float16(graph: onnx.GraphProto) -> bool:
    casts = [helper.get_node_attr_value(node, "to") for node in graph.node if node.op_type == "Cast"]
    return onnx.TensorProto.FLOAT16 in {*casts, *(tensor.data_type for tensor in graph.initializer)}


def _run_node_by_node(model: onnx.ModelProto, feeds: list[Feed], names: list[str]) -> list[list[np.ndarray]]:
    """Run each node of a sorted graph without subgraphs in a session of its own.

    Within one session the CPU provider passes float32 from node to node, which hides overflow. Between
    sessions, a float16 result can only travel as a float16 array.
    """
    graph = model.graph
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    samples = [weights | feed for feed in feeds]
    last_readers = {name: index for index, node in enumerate(graph.node) for name in node.input}
    for index, node in enumerate(graph.node):
        inputs = list(dict.fromkeys(filter(None, node.input)))
        outputs = list(filter(None, node.output))
        session = open_session(_isolate_node(model, node, {name: samples[0][name] for name in inputs}))
        for tensors in samples:
            results = session.run(outputs, {name: tensors[name] for name in inputs})
            tensors.update(zip(outputs, results, strict=True))
            for name in inputs:
                if last_readers[name] == index and name not in names:
                    del tensors[name]
    return [[tensors[name] for name in names] for tensors in samples]


def _isolate_node(model: onnx.ModelProto, node: onnx.NodeProto, feed: Feed) -> onnx.ModelProto:
    """Build a model of one node, whose inputs have the feed's types and any shape."""
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
        for name, array in feed.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    graph = helper.make_graph([node], "node", inputs, outputs)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
