"""Plant one fault at a time in a QDQ model made by onnxruntime's quantizer.

This uses onnx and onnxruntime alone, so that the benchmarks do not lean on the code that they judge.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

Feed = dict[str, np.ndarray]
Random = np.random.Generator

LEAST_COST_DB = 6.0
_TRIES = 6  # for each fault, before its kind is given up


@dataclass(frozen=True)
class Fault:
    kind: str
    tensor: str  # the float model's name for the faulty layer's result
    cause: str  # the right diagnosis
    model: onnx.ModelProto
    snr_db: float  # of the first output
    healthy_snr_db: float


class Graph:
    """A copy of a QDQ model, open to edits."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = onnx.ModelProto()
        self.model.CopyFrom(model)
        self.nodes = self.model.graph.node
        self.stored = {tensor.name: tensor for tensor in self.model.graph.initializer}
        self.producer = {name: node for node in self.nodes for name in node.output}
        self.readers = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                self.readers[name].append(node)

    def get(self, node: onnx.NodeProto, place: int) -> np.ndarray:
        return numpy_helper.to_array(self.stored[node.input[place]]).copy()

    def set(self, node: onnx.NodeProto, place: int, value: np.ndarray) -> None:
        """Quantizers share their parameters, so a changed one gets a name of its own."""
        node.input[place] = self.add(node.input[place], np.asarray(value, self.get(node, place).dtype))

    def add(self, name: str, value: np.ndarray) -> str:
        tensor = self.model.graph.initializer.add()
        tensor.CopyFrom(numpy_helper.from_array(value, f"{name}_{len(self.stored)}"))
        self.stored[tensor.name] = tensor
        return tensor.name

    def quantizers(self, *ops: str) -> list[onnx.NodeProto]:
        """Those of activations that one of `ops` computes, or, with none given, that any node computes."""
        moves = ("Reshape", "Transpose", "Flatten", "MaxPool", "Squeeze", "Unsqueeze", "Resize", "Gather")
        found = [n for n in self.nodes if n.op_type == "QuantizeLinear" and n.input[0] in self.producer]
        made_by = [(node, self.producer[node.input[0]].op_type) for node in found]
        return [node for node, op in made_by if (op in ops if ops else op not in moves)]

    def stored_operand(self, quantizer: onnx.NodeProto, place: int) -> onnx.NodeProto | None:
        """The DequantizeLinear of the layer's weights (place 1) or bias (place 2)."""
        inputs = self.producer[quantizer.input[0]].input
        node = self.producer.get(inputs[place]) if place < len(inputs) else None
        return node if node and node.op_type == "DequantizeLinear" and node.input[0] in self.stored else None

    def layers_with(self, place: int) -> list[onnx.NodeProto]:
        return [q for q in self.quantizers("Conv", "Gemm", "MatMul") if self.stored_operand(q, place)]

    def rescale(self, quantizer: onnx.NodeProto, factor: float) -> None:
        """As a quantizer would with another range: the biases of the next layers follow the scale."""
        scale = self.get(quantizer, 1) * factor
        for node in [quantizer, *self.readers[quantizer.output[0]]]:
            self.set(node, 1, scale)
            for reader in self.readers[node.output[0]]:
                if reader.op_type in ("Conv", "Gemm") and len(reader.input) > 2:
                    bias = self.producer.get(reader.input[2])
                    if bias and bias.input[0] in self.stored:
                        self.set(bias, 0, np.rint(self.get(bias, 0) / factor).clip(-(2**31), 2**31 - 1))
                        self.set(bias, 1, self.get(bias, 1) * factor)


def _pick(nodes: list[onnx.NodeProto], random: Random) -> onnx.NodeProto:
    if not nodes:
        raise LookupError
    return nodes[random.integers(len(nodes))]


def _clip_range(graph: Graph, random: Random) -> str:
    quantizer = _pick(graph.quantizers(), random)
    graph.rescale(quantizer, random.uniform(0.05, 0.3))
    return quantizer.input[0]


def _coarsen_scale(graph: Graph, random: Random) -> str:
    quantizer = _pick(graph.quantizers(), random)
    graph.rescale(quantizer, 256 ** graph.get(quantizer, 2).itemsize / random.uniform(4, 24))
    return quantizer.input[0]


def _crush_weights(graph: Graph, random: Random) -> str:
    quantizer = _pick(graph.layers_with(1), random)
    weights = graph.stored_operand(quantizer, 1)
    codes = graph.get(weights, 0)
    step = np.abs(codes.astype(int)).max() / random.choice([1, 2, 3])
    graph.set(weights, 0, np.rint(np.rint(codes / step) * step))
    return quantizer.input[0]


def _lose_bias(graph: Graph, random: Random) -> str:
    quantizer = _pick(graph.layers_with(2), random)
    bias = graph.stored_operand(quantizer, 2)
    graph.set(bias, 0, np.zeros_like(graph.get(bias, 0)))
    return quantizer.input[0]


def _zero_channels(graph: Graph, random: Random) -> str:
    quantizer = _pick(graph.layers_with(1), random)
    weights = graph.stored_operand(quantizer, 1)
    axis = next(attribute.i for attribute in weights.attribute if attribute.name == "axis")
    zeroed = random.random(graph.get(weights, 0).shape[axis]) < random.uniform(0.15, 0.5)
    for node, along in ((weights, axis), (graph.stored_operand(quantizer, 2), 0)):
        if node:
            codes = graph.get(node, 0)
            np.moveaxis(codes, along, 0)[zeroed] = 0
            graph.set(node, 0, codes)
    return quantizer.input[0]


def _shift_zero_point(graph: Graph, random: Random) -> str:
    quantizer = _pick(graph.quantizers(), random)
    zero_point = graph.get(quantizer, 2)
    levels = 256**zero_point.itemsize
    shift = round(levels * random.uniform(0.04, 0.2)) * (1 if zero_point < levels / 2 else -1)
    for reader in graph.readers[quantizer.output[0]]:
        graph.set(reader, 2, int(zero_point) + shift)
    return quantizer.input[0]


def _overflow_float16(graph: Graph, random: Random) -> str:
    """The layer leaves the integers and holds its result in float16, at a size that does not fit."""
    quantizer = _pick(graph.quantizers("Conv", "Gemm", "MatMul", "Add"), random)
    tensor, reach = quantizer.input[0], graph.get(quantizer, 1) * 256 ** graph.get(quantizer, 2).itemsize
    gain = graph.add("gain", np.float32(65504 / reach * random.uniform(6, 20)))
    layer = graph.producer[tensor]
    layer.output[0] = f"{tensor}_wide"
    floor = graph.add("floor", np.float32(0 if graph.get(quantizer, 2) == 0 else -np.inf))  # a folded Relu
    steps = [
        helper.make_node("Max", [f"{tensor}_wide", floor], [f"{tensor}_active"]),
        helper.make_node("Mul", [f"{tensor}_active", gain], [f"{tensor}_large"]),
        helper.make_node("Cast", [f"{tensor}_large"], [f"{tensor}_half"], to=TensorProto.FLOAT16),
        helper.make_node("Cast", [f"{tensor}_half"], [f"{tensor}_back"], to=TensorProto.FLOAT),
        helper.make_node("Div", [f"{tensor}_back", gain], [tensor]),
    ]
    dropped = [quantizer, *graph.readers[quantizer.output[0]]]
    if any(node.output[0] in {out.name for out in graph.model.graph.output} for node in dropped):
        raise LookupError
    for node in dropped[1:]:
        for reader in graph.readers[node.output[0]]:
            reader.input[:] = [tensor if name == node.output[0] else name for name in reader.input]
    kept = [step for node in graph.nodes if node not in dropped for step in [node, *steps * (node == layer)]]
    graph.model.graph.ClearField("node")
    graph.model.graph.node.extend(kept)
    return tensor


def _change_attribute(graph: Graph, random: Random) -> str:
    def other_value(node: onnx.NodeProto) -> tuple[str, object] | None:
        held = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        if node.op_type in ("Conv", "MaxPool") and held.get("pads") == [1, 1, 1, 1]:
            return "pads", [0, 0, 2, 2]
        return {
            "Resize": ("mode", "nearest"),
            "Softmax": ("axis", -2),
            "LayerNormalization": ("epsilon", 1.0),
        }.get(node.op_type)

    node = _pick([node for node in graph.nodes if other_value(node)], random)
    name, value = other_value(node)
    kept = [attribute for attribute in node.attribute if attribute.name != name]
    node.ClearField("attribute")
    node.attribute.extend([*kept, helper.make_attribute(name, value)])
    return node.output[0]


# kind: how to plant it, and its cause
KINDS: dict[str, tuple[Callable[[Graph, Random], str], str]] = {
    "clipped range": (_clip_range, "clipping"),
    "coarse scale": (_coarsen_scale, "coarse"),
    "crushed weights": (_crush_weights, "weights"),
    "lost bias": (_lose_bias, "offset"),
    "zeroed channels": (_zero_channels, "dead"),
    "wrong zero point": (_shift_zero_point, "offset"),
    "fp16 overflow": (_overflow_float16, "overflow"),
    "changed attribute": (_change_attribute, "operator"),
}
QUANTIZATION_KINDS = tuple(KINDS)[:6]


def planted_faults(
    float_model: Path,
    healthy: Path,
    feeds: Sequence[Feed],
    seed: int,
    count: int,
    kinds: Sequence[str] = tuple(KINDS),
) -> Iterator[Fault]:
    """Up to `count` faults, taking the kinds in turn. Each costs the first output 6 dB or more."""
    original, model = onnx.load(float_model), onnx.load(healthy)
    names = {name for node in original.graph.node for name in node.output}
    reference = first_output(original, feeds)
    healthy_snr_db = snr_db(reference, first_output(model, feeds))
    random = np.random.default_rng(seed)
    for kind in islice(cycle(kinds), count):
        plant, cause = KINDS[kind]
        for _ in range(_TRIES):
            graph = Graph(model)
            try:
                tensor = plant(graph, random).removesuffix("_QuantizeLinear_Input")
                while tensor not in names:  # an opset conversion added it
                    tensor = graph.readers[tensor][0].output[0]
            except LookupError:
                continue
            snr = snr_db(reference, first_output(graph.model, feeds))
            if snr <= healthy_snr_db - LEAST_COST_DB:
                yield Fault(kind, tensor, cause, graph.model, snr, healthy_snr_db)
                break


def first_output(model: onnx.ModelProto, feeds: Sequence[Feed]) -> np.ndarray:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return np.concatenate([session.run(None, feed)[0].ravel() for feed in feeds], dtype=np.float64)


def snr_db(reference: np.ndarray, candidate: np.ndarray) -> float:
    if not np.isfinite(candidate).all():
        return -200.0
    return float(10 * np.log10(np.sum(reference**2) / max(np.sum((candidate - reference) ** 2), 1e-300)))


def numbered(model: onnx.ModelProto, random: Random) -> onnx.ModelProto:
    """A copy in which every name of a tensor or a node is a number, in no order."""
    graph = (copy := Graph(model).model).graph
    values = [*graph.input, *graph.output, *graph.initializer]
    names = dict.fromkeys(
        [*(value.name for value in values), *(n for node in graph.node for n in node.output)]
    )
    numbers = dict(zip(names, map(str, random.permutation(len(names))), strict=True)) | {"": ""}
    graph.ClearField("value_info")
    for value in values:
        value.name = numbers[value.name]
    for node, number in zip(graph.node, random.permutation(len(graph.node)), strict=True):
        node.name = str(number)
        for held in (node.input, node.output):
            held[:] = [numbers[name] for name in held]
    return copy
