"""A small network to quantize and repair. Plain onnxruntime scores it, on samples that `fix` never saw."""

import json
from types import SimpleNamespace

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime.quantization import QuantType
from quantizing import quantized
from support import naive_snr, plain_outputs, write_model

NETWORK = """
net (float[1,4,8,8] x) => (float[1,8,8,8] y) {
    [first] a = Conv <pads = [1,1,1,1]> (x, w1, b1)
    [relu] r = Relu (a)
    [second] c = Conv (r, w2, b2)
    [clip] k = Clip (c, low, high)
    [pool] p = MaxPool <kernel_shape = [1,1]> (k)
    [third] y = Conv (p, w3, b3)
}
"""


def network_weights():
    random = np.random.default_rng(0)
    shapes = {"w1": (8, 4, 3, 3), "w2": (8, 8, 1, 1), "w3": (8, 8, 1, 1), "b1": 8, "b2": 8, "b3": 8}
    weights = {name: np.float32(random.normal(0, 0.4, shape)) for name, shape in shapes.items()}
    return weights | {"low": np.float32(0), "high": np.float32(6)}


class Case:
    """A small float model with inputs, and ways to quantize and repair it."""

    def __init__(self, folder, cli):
        self.folder, self.cli = folder, cli
        self.float = write_model(folder / "float.onnx", NETWORK, 17, **network_weights())
        self.fixed = folder / "fixed.onnx"
        (folder / "inputs").mkdir()
        self.draw_inputs((1, 4, 8, 8))

    def draw_inputs(self, shape, reach=1):
        samples = np.float32(reach * np.random.default_rng(1).normal(size=(32, *shape)))
        self.given, self.unseen = ([{"x": x} for x in part] for part in (samples[:16], samples[16:]))
        for number, feed in enumerate(self.given):
            np.save(self.folder / f"inputs/{number}.npy", feed["x"])

    def quantized(self, name="int8.onnx", source=None, ranges=None, **settings):
        overrides = {
            tensor: [{"rmin": np.float32(low), "rmax": np.float32(high)}]
            for tensor, (low, high) in (ranges or {}).items()
        }
        usual = {"activation_type": QuantType.QUInt8, "extra_options": {"TensorQuantOverrides": overrides}}
        return quantized(source or self.float, self.folder / name, self.given, **usual | settings)

    def fix(self, model, *flags):
        report = self.folder / "fix.json"
        result = self.cli(
            "fix", self.float, model, "-i", self.folder / "inputs", "-o", self.fixed, "--json", report, *flags
        )
        result.report = json.loads(report.read_text()) if report.exists() else None
        return result

    def snr(self, model):
        with np.errstate(divide="ignore"):  # a model that is back in float can be exact
            return naive_snr(*(plain_outputs(path, self.unseen)[0] for path in (self.float, model)))


def conversions(path):
    """Each QuantizeLinear and DequantizeLinear, with its scale and zero point."""
    graph = onnx.load(path).graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    return [
        SimpleNamespace(node=node, scale=stored[node.input[1]], zero_point=stored[node.input[2]])
        for node in graph.node
        if node.op_type.endswith("uantizeLinear")
    ]


def activation_types(path):
    return [
        str(found.zero_point.dtype) for found in conversions(path) if found.node.op_type == "QuantizeLinear"
    ]


def edited(path, change):
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        values = numpy_helper.to_array(tensor)
        tensor.CopyFrom(
            numpy_helper.from_array(np.asarray(change(tensor.name, values), values.dtype), tensor.name)
        )
    onnx.save(model, path)
    return path
