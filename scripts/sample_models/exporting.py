"""From a torch module to a tidy ONNX file."""

import io
from pathlib import Path

import onnx
import torch


def export(network: torch.nn.Module, example: torch.Tensor, path: Path) -> None:
    """Write an opset-17 model from `image` to `logits`, with static shapes and BatchNorm folded."""
    buffer = io.BytesIO()
    # The TorchScript exporter names tensors after their modules, as in most models that users bring.
    torch.onnx.export(
        network,
        (example,),
        buffer,
        input_names=["image"],
        output_names=["logits"],
        opset_version=17,
        dynamo=False,
    )
    model = onnx.load_from_string(buffer.getvalue())
    _lift_constants(model.graph)
    _name_folded_weights(model.graph)
    model = onnx.shape_inference.infer_shapes(model, strict_mode=True)
    onnx.checker.check_model(model)
    onnx.save(model, path)


def _lift_constants(graph: onnx.GraphProto) -> None:
    for node in [node for node in graph.node if node.op_type == "Constant"]:
        initializer = graph.initializer.add()
        initializer.CopyFrom(node.attribute[0].t)
        initializer.name = node.output[0]
        graph.node.remove(node)


def _name_folded_weights(graph: onnx.GraphProto) -> None:
    """Give back its module's name to each weight that folding left with one like onnx::Conv_213."""
    folded = {tensor.name: tensor for tensor in graph.initializer if tensor.name.startswith("onnx::")}
    for node in graph.node:
        module = ".".join(node.name.split("/")[1:-1])
        for position, name in enumerate(node.input):
            if name in folded:
                role = "weight" if position == 1 else "bias"
                node.input[position] = folded[name].name = f"{module}.{role}"
