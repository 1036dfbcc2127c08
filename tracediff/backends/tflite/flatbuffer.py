"""Read a .tflite file's main graph: its tensors, operators, options, scales and constants."""

import math
import re
import struct
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tracediff.backends.tflite.interpreter import import_schema, load_interpreter
from tracediff.base.arrays import Array
from tracediff.base.errors import TracediffError, first_few
from tracediff.base.levels import QuantParams
from tracediff.base.progress import STDERR, silence
from tracediff.base.wrong_files import read_start, refuse_lfs_pointer
from tracediff.graph.model import InputSpec
from tracediff.graph.ops import DEQUANTIZE, QUANTIZE
from tracediff.graph.quantized import WEIGHTS, StoredValue
from tracediff.graph.topology import Node, Topology

MAGIC = b"TFL3"
_IN_NUMPY = re.compile(r"bool|(float|complex)\d\d+|u?int(8|16|32|64)")
_OUTPUTS_FIELD = 8  # of a subgraph's table
_LARGEST_FILE = 2**31 - 2**20  # a flatbuffer's offsets end at 2 GB

# Any other operator goes by its own name in ONNX's style, as HARD_SWISH by HardSwish.
_ONNX_OPS = {
    "AveragePool": "AVERAGE_POOL_2D",
    "Clip": "RELU6 RELU_0_TO_1 RELU_N1_TO_1",
    "Concat": "CONCATENATION PACK",
    "Conv": "CONV_2D CONV_3D DEPTHWISE_CONV_2D",
    "ConvTranspose": "TRANSPOSE_CONV CONV_3D_TRANSPOSE",
    "CumSum": "CUMSUM",
    DEQUANTIZE: "DEQUANTIZE",
    "Expand": "BROADCAST_TO",
    "Gather": "EMBEDDING_LOOKUP",
    "GatherND": "GATHER_ND",
    "Gemm": "FULLY_CONNECTED",
    "LpNormalization": "L2_NORMALIZATION",
    "LRN": "LOCAL_RESPONSE_NORMALIZATION",
    "LSTM": "LSTM UNIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_LSTM",
    "Loop": "WHILE",
    "MatMul": "BATCH_MATMUL",
    "Max": "MAXIMUM",
    "MaxPool": "MAX_POOL_2D",
    "Min": "MINIMUM",
    "NonMaxSuppression": "NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5",
    "NonZero": "WHERE",
    "Pad": "PADV2 MIRROR_PAD",
    "PRelu": "PRELU",
    QUANTIZE: "QUANTIZE",
    "RandomNormal": "RANDOM_STANDARD_NORMAL",
    "ReduceMean": "MEAN",
    "ReduceSum": "SUM",
    "Resize": "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR",
    "Sigmoid": "LOGISTIC",
    "Slice": "STRIDED_SLICE",
    "Split": "SPLIT_V UNPACK",
    "Sum": "ADD_N",
    "TopK": "TOPK_V2",
    "Unsqueeze": "EXPAND_DIMS",
    "Where": "SELECT SELECT_V2",
}
_OPS = {builtin: op for op, builtins in _ONNX_OPS.items() for builtin in builtins.split()}
# These take their data after another input. Swapping the two gives ONNX's order, and back.
_DATA_AT = {"TRANSPOSE_CONV": 2, "CONV_3D_TRANSPOSE": 2, "SPLIT": 1, "EMBEDDING_LOOKUP": 1}
# The order of a kernel's axes that gives ONNX's layout.
_KERNEL_AXES = {
    "CONV_2D": (0, 3, 1, 2),
    "DEPTHWISE_CONV_2D": (3, 0, 1, 2),
    "TRANSPOSE_CONV": (3, 0, 1, 2),
    "CONV_3D": (4, 3, 0, 1, 2),
    "CONV_3D_TRANSPOSE": (4, 3, 0, 1, 2),
}
_COMPILED = {"edgetpu-custom-op": "the Edge TPU", "ethos-u": "the Ethos-U", "DISPATCH_OP": "an NPU"}

_FUSED = {1: "Relu", 2: "Clip", 3: "Clip", 4: "Tanh"}
_SAME = 0


def is_tflite(path: Path) -> bool:
    return path.suffix.lower() == ".tflite" or read_start(path)[4:8] == MAGIC


class Flatbuffer:
    """Tensors go by unique names. Nodes have ONNX's operators and order of inputs, and kernels ONNX's layout."""

    def __init__(self, path: Path) -> None:
        self.path, self.content, schema = path, _read_verified(path), import_schema()
        self.model = schema.ModelT.InitFromPackedBuf(self.content, 0)
        self.graph = self.model.subgraphs[0]
        self._builtins, self._types = _name_codes(schema.BuiltinOperator), _name_codes(schema.TensorType)
        self._refuse_foreign_operators()
        self.tensors: dict[str, Any] = {}
        for index, tensor in enumerate(self.graph.tensors):
            self.tensors[self.make_unique(_to_text(tensor.name) or f"tensor_{index}")] = tensor
        self.names = list(self.tensors)
        self.operators: dict[str, Any] = {}  # by the name of their node
        self._dequantized: dict[str, str] = {}  # a constant that DEQUANTIZE gives: the stored one
        nodes = tuple(filter(None, map(self._read_node, self.graph.operators or ())))
        self.topology = Topology(
            nodes, self._name(self.graph.inputs), self._name(self.graph.outputs), is_channels_last=True
        )

    @property
    def keeps_state(self) -> bool:
        writes = any(self.builtin(operator) == "ASSIGN_VARIABLE" for operator in self.graph.operators or ())
        return writes or any(tensor.isVariable for tensor in self.graph.tensors)

    def make_unique(self, name: str) -> str:
        while name in self.tensors:
            name += "_"
        return name

    def builtin(self, operator: Any) -> str:
        code = self.model.operatorCodes[operator.opcodeIndex]
        return _to_text(code.customCode) or self._builtins[max(code.builtinCode, code.deprecatedBuiltinCode)]

    def swap_data(self, operator: Any, inputs: Sequence[Any]) -> list[Any]:
        """Turn an operator's inputs from TFLite's order to ONNX's, or back."""
        swapped, at = list(inputs), _DATA_AT.get(self.builtin(operator), 0)
        if at:
            swapped[0], swapped[at] = swapped[at], swapped[0]
        return swapped

    def type_name(self, name: str) -> str:
        return self._types[self.tensors[name].type].lower()

    def dtype(self, name: str) -> np.dtype | None:
        """Find numpy's type. None for what the interpreter cannot hand over: text, a resource, or packed codes."""
        return np.dtype(self.type_name(name)) if _IN_NUMPY.fullmatch(self.type_name(name)) else None

    def shape(self, name: str) -> tuple[int, ...]:
        return _to_tuple(self.tensors[name].shape)

    def params(self, name: str) -> QuantParams | None:
        stated = self.tensors[name].quantization
        if stated is None or not np.any(stated.scale) or "int" not in self.type_name(name):
            return None
        scale, zero_point = (
            np.array(numbers, np.float32).squeeze()
            for numbers in (stated.scale, _to_tuple(stated.zeroPoint) or 0)
        )
        # Early converters gave a depthwise layer's bias the axis of its kernel.
        axis = min(stated.quantizedDimension, max(len(self.shape(name)) - 1, 0))
        return QuantParams(scale, zero_point, self.type_name(name), axis)

    def spec(self, name: str) -> InputSpec:
        if (dtype := self.dtype(name)) is None:
            raise TracediffError(
                f"The input {name!r} of {self.path} takes {self.type_name(name)} values, which tracediff cannot "
                "feed. Convert the model from its first tensor of numbers."
            )
        sizes = _to_tuple(self.tensors[name].shapeSignature) or self.shape(name)
        return InputSpec(name, dtype, tuple(size if size >= 0 else None for size in sizes))

    @cached_property
    def signature_names(self) -> dict[str, str]:
        """For each input, the name that it had before conversion, where the file keeps that."""
        main = (entry for entry in self.model.signatureDefs or () if entry.subgraphIndex == 0)
        items = [item for entry in main for item in entry.inputs or ()]
        return {self.names[item.tensorIndex]: _to_text(item.name) for item in items}

    @cached_property
    def kernel_axes(self) -> dict[str, tuple[int, ...]]:
        kinds = ((node, self.builtin(self.operators[node.name])) for node in self.topology.nodes)
        return {node.inputs[WEIGHTS]: _KERNEL_AXES[kind] for node, kind in kinds if kind in _KERNEL_AXES}

    def stored(self, name: str) -> StoredValue | None:
        """A constant's real values. None for an activation, or for a constant that is sparse or in blocks."""
        source = self._dequantized.get(name, name)
        if (values := self._decode(source)) is None:
            return None
        if params := self.params(source):
            values = params.dequantize(values)
        elif source != name:
            values = values.astype(np.float32)
        if axes := self.kernel_axes.get(name):
            values = values.transpose(axes)
            params = replace(params, axis=axes.index(params.axis)) if params else None
        return StoredValue(values, params)

    def constant(self, name: str) -> Array | None:
        return stored.values if (stored := self.stored(name)) else None

    def stored_operands(self, node: Node) -> list[StoredValue]:
        """A node's weights, bias and other real constants, in order."""
        operands = (self.stored(name) for name in node.inputs if name in self.tensors)
        return [stored for stored in operands if stored and stored.values.dtype.kind == "f"]

    @cached_property
    def is_quantized(self) -> bool:
        return any(map(self.params, self.names))

    def data(self, index: int) -> Array:
        """A buffer's bytes, which newer converters put after the flatbuffer."""
        buffer = self.model.buffers[index]
        if buffer.offset > 1:
            return np.frombuffer(self.content, np.uint8, buffer.size, buffer.offset)
        return np.asarray(() if buffer.data is None else buffer.data, np.uint8)

    def with_outputs(self, names: Sequence[str]) -> bytes:
        """The file with other outputs: a new list goes at its end, so that nothing else moves or changes."""
        table = import_schema().Model.GetRootAs(self.content).Subgraphs(0)._tab
        field, places = table.Pos + table.Offset(_OUTPUTS_FIELD), {n: i for i, n in enumerate(self.names)}
        padding, content = -len(self.content) % 4, memoryview(self.content)
        pointer = struct.pack("<I", len(content) + padding - field)
        outputs = np.array([len(names), *map(places.__getitem__, names)], "<i4").tobytes()
        return b"".join([content[:field], pointer, content[field + 4 :], bytes(padding), outputs])

    def _decode(self, name: str) -> Array | None:
        tensor, shape = self.tensors[name], self.shape(name)
        data, dtype = self.data(tensor.buffer), self.dtype(name)
        if not data.size or tensor.sparsity or (tensor.quantization and tensor.quantization.details):
            return None
        if self.type_name(name) == "int4":  # two to a byte, the low half first
            values = np.stack([data << 4, data], 1).view(np.int8).ravel() >> 4
        elif dtype:
            values = data[: data.size - data.size % dtype.itemsize].view(dtype)
        else:
            return None
        return values[: math.prod(shape)].reshape(shape) if values.size >= math.prod(shape) else None

    def _read_node(self, operator: Any) -> Node | None:
        builtin, outputs = self.builtin(operator), self._name(operator.outputs)
        inputs = tuple(self.swap_data(operator, self._name(operator.inputs)))
        if not outputs:  # it only sets a variable
            return None
        if builtin == "DEQUANTIZE" and self._decode(inputs[0]) is not None:
            self._dequantized[outputs[0]] = inputs[0]
            return None
        self.operators[outputs[0]] = operator
        op = _OPS.get(builtin) or (builtin.title().replace("_", "") if builtin.isupper() else builtin)
        return Node(outputs[0], op, inputs, outputs, getattr(operator.builtinOptions, "axis", None))

    def _name(self, indices: Any) -> tuple[str, ...]:
        return tuple(self.names[index] if index >= 0 else "" for index in _to_tuple(indices))

    def _refuse_foreign_operators(self) -> None:
        custom = [_to_text(code.customCode) for code in self.model.operatorCodes or ()]
        if flex := [name for name in custom if name.startswith("Flex")]:
            raise TracediffError(
                f"{self.path} has Flex operators ({first_few(flex)}), which need TensorFlow and do not run in "
                "LiteRT. Convert it with built-in operators only: without SELECT_TF_OPS, or with onnx2tf's -rtpo."
            )
        if device := next(filter(None, map(_COMPILED.get, custom)), None):
            raise TracediffError(
                f"{self.path} is compiled for {device}, and does not run on a CPU. Give the .tflite file that "
                "went into that compiler."
            )


def find_fused_activation(file: Flatbuffer, node: Node) -> str | None:
    return _FUSED.get(_read_fields(file, node).get("fusedActivationFunction", 0))


def read_options(file: Flatbuffer, node: Node) -> dict[str, Any]:
    """Read, as ONNX's attributes, the options that a converter can get wrong without changing the result's shape."""
    given = _read_fields(file, node)
    options: dict[str, Any] = {key: given[key] for key in ("alpha", "beta") if key in given}
    if "approximate" in given:
        options["approximate"] = b"tanh" if given["approximate"] else b"none"
    if node.op == "Resize":
        options["mode"] = b"linear" if "BILINEAR" in file.builtin(file.operators[node.name]) else b"nearest"
        unaligned = b"half_pixel" if given.get("halfPixelCenters") else b"asymmetric"
        options["coordinate_transformation_mode"] = (
            b"align_corners" if given.get("alignCorners") else unaligned
        )
    if node.op in ("Conv", "MaxPool", "AveragePool") and "strideH" in given and "strideD" not in given:
        options |= _read_window(file, node, given)
    return options


def _read_window(file: Flatbuffer, node: Node, given: dict[str, Any]) -> dict[str, Any]:
    is_conv = node.op == "Conv"
    kernel = (
        file.shape(node.inputs[WEIGHTS])[1:3] if is_conv else (given["filterHeight"], given["filterWidth"])
    )
    gaps = [given.get(f"dilation{side}Factor", 1) for side in "HW"]
    options = {"dilations": gaps} if is_conv else {"kernel_shape": list(kernel)}
    before, after = (file.shape(name)[1:3] for name in (node.inputs[0], node.outputs[0]))
    is_padded = given["padding"] == _SAME and file.topology.op(node.inputs[0]) != "Pad"
    if is_padded and len(before) == len(after) == 2:
        strides = [given["strideH"], given["strideW"]]
        reach = (np.array(after) - 1) * strides + (np.array(kernel) - 1) * gaps + 1
        total = np.maximum(reach - before, 0)
        options["pads"] = np.concatenate([total // 2, total - total // 2]).tolist()
    return options


def _read_fields(file: Flatbuffer, node: Node) -> dict[str, Any]:
    return getattr(file.operators[node.name].builtinOptions, "__dict__", {})


def _read_verified(path: Path) -> bytes:
    if not path.is_file():
        raise TracediffError(f"Expected a model file, but {path} is not one. Check the path.")
    refuse_lfs_pointer(path)
    if (size := path.stat().st_size) > _LARGEST_FILE:
        raise TracediffError(f"{path} has {size:,} bytes, and TFLite files are traced only up to 2 GB.")
    content = path.read_bytes()
    if content[4:8] != MAGIC:
        raise TracediffError(
            f"{path} is not a TFLite model: it has {size:,} bytes and starts with {content[:16]!r}, where bytes "
            f"4 to 7 should be {MAGIC.decode()}. Convert or copy the model again."
        )
    try:
        with silence(STDERR):  # it remarks on buffers that are not aligned
            load_interpreter(content, "BUILTIN")
    except (ValueError, RuntimeError) as error:
        raise TracediffError(
            f"{path} is truncated or damaged, or too new for this LiteRT: it has {size:,} bytes, and LiteRT says "
            f'"{" ".join(str(error).split())}". Copy or convert it again, or upgrade ai-edge-litert.'
        ) from error
    return content


def _name_codes(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if name.isupper()}


def _to_text(stored: bytes | None) -> str:
    return (stored or b"").decode(errors="replace")


def _to_tuple(numbers: Any) -> tuple[int, ...]:
    return () if numbers is None else tuple(map(int, numbers))
