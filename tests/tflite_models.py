"""Small .tflite files, written through LiteRT's schema, and the plain interpreter as an oracle."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from support import write_model


def options(kind, **fields):
    made = getattr(schema, f"{kind}OptionsT")()
    vars(made).update(fields)
    return made


class Builder:
    """With `ranges`, a tensor that has one is int8."""

    def __init__(self, ranges=None):
        self.model, self.graph, self.ranges = schema.ModelT(), schema.SubGraphT(), ranges or {}
        self.model.version, self.model.subgraphs = 3, [self.graph]
        self.model.buffers, self.model.operatorCodes = [schema.BufferT()], []
        self.graph.tensors, self.graph.operators, self.graph.inputs = [], [], []

    def tensor(self, name, shape=(), dtype="float32", scale=None, zero_point=0, axis=0):
        tensor = schema.TensorT()
        if name in self.ranges:
            low, high = min(self.ranges[name][0], 0), self.ranges[name][1]
            dtype, scale = "int8", (high - low) / 255
            zero_point = round(-128 - low / scale)
        tensor.name, tensor.type = name, getattr(schema.TensorType, dtype.upper())
        tensor.shape, tensor.shapeSignature = [abs(size) for size in shape], list(shape)
        if scale is not None:
            tensor.quantization = stated = schema.QuantizationParametersT()
            stated.scale, stated.quantizedDimension = np.ravel(scale).tolist(), axis
            stated.zeroPoint = [zero_point] * np.size(scale)
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def input(self, *described, **more):
        self.graph.inputs.append(self.tensor(*described, **more))
        return self.graph.inputs[-1]

    def constant(self, values, **more):
        index = self.tensor("constant", values.shape, values.dtype.name, **more)
        self.graph.tensors[index].buffer = len(self.model.buffers)
        self.model.buffers.append(schema.BufferT())
        self.model.buffers[-1].data = np.frombuffer(values.tobytes(), np.uint8)
        return index

    def weights(self, source, kernel, bias, axis=0, per_channel=True):
        """A linear operator's two constants, quantized if its `source` is."""
        if not (stated := self.graph.tensors[source].quantization):
            return self.constant(kernel), self.constant(bias)
        others = tuple(n for n in range(kernel.ndim) if n != axis or not per_channel)
        scale = np.abs(kernel).max(others, keepdims=True) / 127
        product = scale.ravel() * stated.scale[0]
        return (
            self.constant(np.int8(np.rint(kernel / scale)), scale=scale, axis=axis),
            self.constant(np.int32(np.rint(bias / product)), scale=product),
        )

    def operator(self, builtin, inputs, outputs, settings=None, custom=None):
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode, code.customCode = getattr(schema.BuiltinOperator, builtin), custom
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        operator.opcodeIndex, operator.inputs = len(self.model.operatorCodes), list(inputs)
        operator.outputs = np.ravel(outputs).tolist()
        if settings:
            kind = getattr(schema.BuiltinOptions, type(settings).__name__.removesuffix("T"))
            operator.builtinOptionsType, operator.builtinOptions = kind, settings
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        return outputs

    def sign(self, **inputs):
        signature = schema.SignatureDefT()
        signature.signatureKey, signature.inputs = "serving_default", [schema.TensorMapT() for _ in inputs]
        for item, named in zip(signature.inputs, inputs.items(), strict=True):
            item.name, item.tensorIndex = named
        signature.outputs, self.model.signatureDefs = [], [signature]

    def save(self, path, *outputs):
        self.graph.outputs, builder = list(outputs), flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        path.write_bytes(builder.Output())
        return path


def run_plain(path, *inputs, **settings):
    """The real values of every named tensor. Only the outputs mean anything, unless all tensors are preserved."""
    interpreter = Interpreter(str(path), **settings)
    interpreter.allocate_tensors()
    for details, values in zip(interpreter.get_input_details(), inputs, strict=True):
        scale, zero_point = details["quantization"]
        codes = np.clip(np.rint(values / scale) + zero_point, -128, 127) if scale else values
        interpreter.set_tensor(details["index"], codes.astype(details["dtype"]))
    interpreter.invoke()
    listed = interpreter.get_tensor_details() if settings else interpreter.get_output_details()
    return {
        details["name"]: (np.float64(interpreter.get_tensor(details["index"])) - details["quantization"][1])
        * (details["quantization"][0] or 1)
        for details in listed
        if details["name"]
    }


def make_weights(spread=0):
    """In ONNX's layout. With a `spread`, the depthwise channels differ in size by up to that many octaves."""
    random = np.random.default_rng(0)
    shapes = {"w1": (8, 3, 3, 3), "w2": (8, 1, 3, 3), "w3": (8, 8, 1, 1), "w4": (40, 8)}
    weights = {name: random.normal(size=s) / np.prod(s[1:]) ** 0.5 for name, s in shapes.items()}
    weights |= {f"b{name[1]}": random.normal(size=shape[0]) / 2 for name, shape in shapes.items()}
    gains = 2.0 ** np.linspace(0, spread, 8)
    weights["w1"], weights["b1"] = weights["w1"] / gains[:, None, None, None], weights["b1"] / gains
    weights["w2"] = weights["w2"] * gains[:, None, None, None]
    return {name: np.float32(values) for name, values in weights.items()}


def write_onnx(path, weights):
    graph = """net (float[1,3,12,10] x) => (float[1,40] y) {
        c1 = Conv<pads=[1,1,1,1]>(x, w1, b1)  r1 = Relu(c1)
        c2 = Conv<pads=[1,1,1,1], group=8>(r1, w2, b2)  r2 = Relu(c2)
        c3 = Conv(r2, w3, b3)  s = Add(c3, r1)
        p = GlobalAveragePool(s)  f = Flatten(p)  y = Gemm<transB=1>(f, w4, b4) }"""
    return write_model(path, graph, **weights)


def write_tflite(path, weights, ranges=None, per_channel=True, is_mixed=False):
    """The same network as a converter would write it. A mixed one has its two middle layers in float."""
    b, shape, w = Builder(ranges), (1, 12, 10, 8), weights
    middle = ("float depthwise", "float project") if is_mixed else ("depthwise", "project")
    relu = {"strideW": 1, "strideH": 1, "fusedActivationFunction": schema.ActivationFunctionType.RELU}
    x = b.input("serving_default_x:0", (1, 12, 10, 3))
    held = b.weights(x, w["w1"].transpose(0, 2, 3, 1), w["b1"])
    stem = b.operator("CONV_2D", [x, *held], b.tensor("stem", shape), options("Conv2D", **relu))
    y = b.operator("DEQUANTIZE", [stem], b.tensor("float stem", shape)) if is_mixed else stem
    held = b.weights(y, w["w2"].transpose(1, 2, 3, 0), w["b2"], 3, per_channel)
    settings = options("DepthwiseConv2D", depthMultiplier=1, **relu)
    y = b.operator("DEPTHWISE_CONV_2D", [y, *held], b.tensor(middle[0], shape), settings)
    held = b.weights(y, w["w3"].transpose(0, 2, 3, 1), w["b3"])
    y = b.operator("CONV_2D", [y, *held], b.tensor(middle[1], shape), options("Conv2D", strideW=1, strideH=1))
    y = b.operator("QUANTIZE", [y], b.tensor("project", shape)) if is_mixed else y
    y = b.operator("ADD", [y, stem], b.tensor("sum", shape), options("Add"))
    y = b.operator("MEAN", [y, b.constant(np.int32([1, 2]))], b.tensor("pool", (1, 8)), options("Reducer"))
    held = b.weights(y, w["w4"], w["b4"])
    y = b.operator("FULLY_CONNECTED", [y, *held], b.tensor("out", (1, 40)), options("FullyConnected"))
    return b.save(path, y)


def calibrate(path, samples):
    runs = [run_plain(path, x, experimental_preserve_all_tensors=True) for x in samples]
    return {
        name: (min(run[name].min() for run in runs), max(run[name].max() for run in runs))
        for name in runs[0]
        if name != "constant"
    }
