"""An OpenVINO IR's graph in ONNX's terms, so that it pairs with the model that it was converted from.

OpenVINO splits an ONNX node into several, and only the last keeps the tensor's name. So a node here is
all the operations between the ports that are worth tracing. Ports and operations are OpenVINO's objects.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tracediff.base.levels import QuantParams
from tracediff.graph.ops import DEQUANTIZE
from tracediff.graph.topology import Node, Topology

# Fusing one of these often loses its name, but it is still surely the float model's activation.
_ACTIVATIONS = {"HSwish": "HardSwish", "HSigmoid": "HardSigmoid", "Clamp": "Clip", "SoftPlus": "Softplus"}
_ACTIVATIONS |= {op: op for op in ("Relu", "PRelu", "Sigmoid", "Tanh", "Elu", "Gelu", "Mish", "Swish")}
_LAYERS = {"Convolution": "Conv", "GroupConvolution": "Conv", "MatMul": "MatMul"}
_LAYERS |= {f"{kind}BackpropData": "ConvTranspose" for kind in ("Convolution", "GroupConvolution")}
_ONNX_NAMES = _ACTIVATIONS | _LAYERS
_ONNX_NAMES |= {"Multiply": "Mul", "Subtract": "Sub", "Divide": "Div", "Power": "Pow", "Convert": "Cast"}
_ONNX_NAMES |= {"AvgPool": "AveragePool", "Interpolate": "Resize", "BatchNormInference": "BatchNormalization"}
_ONNX_NAMES |= {"StridedSlice": "Slice", "VariadicSplit": "Split", "ShapeOf": "Shape", "Select": "Where"}
_QUANTIZER = "FakeQuantize"


@dataclass
class Graph:
    topology: Topology
    ports: dict[str, Any]  # where each tensor is read
    quantizations: dict[str, QuantParams]


def read_graph(model: Any) -> Graph:
    ops = _list_varying_ops(model)
    names = _Names(model, ops)
    ports = {names.of(port)[0]: port for port in model.inputs}
    inputs = tuple(ports)
    nodes, quantizations = [], dict[str, QuantParams]()
    sources = {port: [name] for name, port in ports.items()}  # the nearest tensors, at or before each port
    layers: dict[Any, str | None] = {}  # the Conv or MatMul that an untraced port comes from

    for op in ops:
        kind, operands = op.get_type_name(), [port for port in op.input_values() if port in sources]
        read = tuple(name for port in operands for name in sources[port])
        layer = _LAYERS.get(kind) or (layers.get(operands[0]) if kind == "Add" and len(read) == 1 else None)
        for port in op.outputs():
            own = names.of(port)
            sources[port] = own[:1] or list(dict.fromkeys(read))
            ports |= dict.fromkeys(own, port)
            if not own:
                layers[port] = layer
            elif quantizer := names.quantizers.get(port):
                # Every name of the value gets a quantizer, so each is compared as the next layer reads it.
                before = names.of(quantizer.input_value(0))
                for name, source in zip(own, before, strict=True):
                    nodes.append(Node(quantizer.get_friendly_name(), DEQUANTIZE, (source,), (name,)))
                quantizations |= dict.fromkeys(own, params) if (params := _read_params(quantizer)) else {}
            else:
                axis = int(op.get_attributes()["axis"]) if kind == "Concat" else None
                nodes.append(Node(op.get_friendly_name(), _name_op(port, layer), read, (own[0],), axis))
                nodes += [Node("", "Identity", (own[0],), (other,)) for other in own[1:]]
    outputs = tuple(dict.fromkeys(names.output(result) for result in model.get_results()))
    return Graph(Topology(tuple(nodes), inputs, outputs), ports, quantizations)


def _list_varying_ops(model: Any) -> list[Any]:
    """The operations that depend on an input, or give an output, in order."""
    varying = set(model.inputs)
    ends = {result.input_value(0) for result in model.get_results()}
    ops = []
    for op in model.get_ordered_ops():
        is_wanted = varying.intersection(op.input_values()) or ends.intersection(op.outputs())
        if is_wanted and op.get_type_name() not in ("Parameter", "Result", "Assign"):
            varying.update(op.outputs())
            ops.append(op)
    return ops


class _Names:
    """The names under which each port is traced. A port with none is a step inside a node."""

    def __init__(self, model: Any, ops: list[Any]) -> None:
        self.quantizers: dict[Any, Any] = {}  # the port that holds a quantizer's real values: the quantizer
        codes = set()
        for op in ops:
            if op.get_type_name() == _QUANTIZER and (steps := _follow_to_real_values(op)):
                self.quantizers[steps[-1]] = op
                codes.update(steps[:-1])
        ends = {*model.inputs, *(result.input_value(0) for result in model.get_results())}
        needed = ends | {op.input_value(0) for op in self.quantizers.values()}
        ports = [*model.inputs, *(port for op in ops for port in op.outputs() if port not in codes)]
        has_names = any(port.get_names() for port in ports if port not in ends)
        self._taken = {name for port in ports for name in port.get_names()}
        self._names: dict[Any, list[str]] = {}
        for port in ports:
            names = sorted(port.get_names())
            if port in self.quantizers:
                count = len(self.of(self.quantizers[port].input_value(0)))
                names = [*names, *(self._invent(port) for _ in range(count - len(names)))][:count]
            elif port in model.inputs:
                names = [port.get_any_name() if names else self._invent(port)]
            elif not names and (port in needed or not has_names or _kind(port) in _ACTIVATIONS):
                names = [self._invent(port)]
            self._names[port] = names

    def of(self, port: Any) -> list[str]:
        return self._names.get(port, [])

    def output(self, result: Any) -> str:
        names = self.of(result.input_value(0))
        return next((name for name in names if name in result.output(0).get_names()), names[0])

    def _invent(self, port: Any) -> str:
        """Name a port after its operation, avoiding the names that tensors already have."""
        name = f"{port.get_node().get_friendly_name()}:{port.get_index()}"
        while name in self._taken:
            name += "'"
        self._taken.add(name)
        return name


def _kind(port: Any) -> str:
    return port.get_node().get_type_name()


def _name_op(port: Any, layer: str | None) -> str:
    """Give the ONNX operator's name, except to an unnamed port, which may hold only part of that node's work."""
    kind = layer or _ONNX_NAMES.get(_kind(port), _kind(port))
    return kind if port.get_names() or _kind(port) in _ACTIVATIONS else f"openvino.{kind}"


def _follow_to_real_values(quantizer: Any) -> list[Any]:
    """The ports from a FakeQuantize to its real values. One made from ONNX's QuantizeLinear writes codes,
    which Convert, Subtract and Multiply turn back. Empty if they do not."""
    steps = [quantizer.output(0)]
    while len(readers := [target.get_node() for target in steps[-1].get_target_inputs()]) == 1:
        holds_codes = any(step.get_element_type().is_integral() for step in steps)
        kind = readers[0].get_type_name()
        if kind not in (("Convert", "Subtract", "Multiply") if holds_codes else ("Convert",)):
            break
        steps.append(readers[0].output(0))
        if kind == "Multiply":
            return steps
    return [] if any(step.get_element_type().is_integral() for step in steps) else steps[:1]


def _read_params(quantizer: Any) -> QuantParams | None:
    """The step and range of a FakeQuantize, where the whole tensor has one."""
    levels = int(quantizer.get_attributes()["levels"])
    low, high = (_read_scalar(quantizer.input_value(index)) for index in (1, 2))
    if low is None or high is None or high <= low or levels & (levels - 1):
        return None
    step = np.array((high - low) / (levels - 1), np.float32)
    return QuantParams(step, np.array(-low / step, np.float32), f"uint{levels.bit_length() - 1}")


def _read_scalar(port: Any) -> float | None:
    if _kind(port) == "Convert":  # stored as float16
        port = port.get_node().input_value(0)
    values = set(port.get_node().get_vector()) if _kind(port) == "Constant" else set()
    return float(values.pop()) if len(values) == 1 else None
