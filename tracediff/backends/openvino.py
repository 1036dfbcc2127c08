"""An IR or an ONNX model running in OpenVINO, as a Trace whose graph is in ONNX's terms.

OpenVINO splits an ONNX node into several, and only the last keeps the tensor's name. So a node here is
all the operations between the ports that are worth tracing. Ports and operations are OpenVINO's objects.
"""

import math
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tracediff.backends.live import LiveTrace, warn_of_inner_state
from tracediff.backends.options import RunOptions, shorten_provider
from tracediff.backends.session import Run, describe_cpu
from tracediff.base.arrays import Array, Tensors
from tracediff.base.errors import TracediffError, collect_warnings, first_few, import_extra, warn
from tracediff.base.levels import QuantParams
from tracediff.base.wrong_files import read_start, refuse_lfs_pointer
from tracediff.data.inputs.samples import Inputs
from tracediff.data.traces.trace import TraceInfo
from tracediff.graph.model import InputSpec, Model, load_model
from tracediff.graph.ops import DEQUANTIZE
from tracediff.graph.quantized import QuantizedGraph
from tracediff.graph.rewrite import list_unfused_tensors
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

_TELEMETRY = "openvino_telemetry"
_NOT_IN_NUMPY = re.compile(r"bf16|f8.*|f4.*|nf4|[iu][1-6]")
_PRECISION = "INFERENCE_PRECISION_HINT"
_IN_FLOAT = {_PRECISION: "f32", "LP_TRANSFORMS_MODE": "NO", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
_NOT_KERNELS = ("Const", "Input", "Output", "Reorder", "Reshape")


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


def import_openvino() -> Any:
    """Import OpenVINO with its telemetry package hidden, so that it does not report the import to Intel."""
    earlier = sys.modules.get(_TELEMETRY)
    sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        return import_extra("openvino", "Running this model needs OpenVINO", "openvino", "openvino")
    finally:
        del sys.modules[_TELEMETRY]
        sys.modules.update({_TELEMETRY: earlier} if earlier else {})


class OpenVinoTrace(LiveTrace):
    def __init__(self, path: Path, inputs: Inputs, options: RunOptions) -> None:
        if not path.is_file():
            raise TracediffError(f"Expected a model file, but {path} is not one. Check the path.")
        for file in (path, path.with_suffix(".bin")) if is_ir(path) else ():
            refuse_lfs_pointer(file)
        self.onnx_model = source = None if is_ir(path) else load_model(path)
        self._openvino, self._path, self._options = import_openvino(), path, options
        self._core = self._openvino.Core()
        self._device = _choose_device(options.provider, self._core.available_devices)
        with _explain_errors(f"load {path}" + ("" if source else " with the .bin file beside it")):
            for library in options.custom_ops:
                self._core.add_extension(str(library))
            self._model = self._core.read_model(path)
        graph = _read_onnx_graph(self._model, source) if source else read_graph(self._model)
        self._topology = topology = graph.topology
        self._aliases = {name: f"tracediff_port_{number}" for number, name in enumerate(graph.ports)}
        for name, port in graph.ports.items():
            # A Result has names of its own, which take the place of its input's in a clone.
            readers = [target.get_node() for target in port.get_target_inputs()]
            for held in [port, *(op.output(0) for op in readers if op.get_type_name() == "Result")]:
                held.add_names({self._aliases[name]})
        with collect_warnings() as warnings:
            runtime = self._describe_runtime()
            if self._model.get_variables():
                warn_of_inner_state(path, "reset_state")
        traced = [name for name in topology.activations if name in self._aliases]
        lost = [name for name in topology.activations if name not in self._aliases]
        info = TraceInfo(
            kind="openvino",
            path=path,
            runtime=runtime,
            warnings=tuple(warnings),
            topology=topology,
            quantizations=graph.quantizations,
            holds_real_values=source is None,
            untraced=dict.fromkeys(lost, "fused away by OpenVINO"),
        )
        specs = source.inputs if source else [_read_spec(name, graph.ports[name]) for name in topology.inputs]
        super().__init__(traced, specs, inputs, info)

    def compile(self, names: Sequence[str] | None, among: Sequence[str] = ()) -> Run:
        wanted = [*self.outputs, *(names or ())]
        compiled = self._compile_with_outputs(self._add_bias_outputs(names or ()))
        ports = {name: port for port in compiled.outputs for name in port.get_names()}
        fed = {self._aliases[spec.name]: spec.name for spec in self.specs if spec.name in self._aliases}

        def run(feed: Tensors) -> Tensors:
            with _explain_errors(f"run {self._path} on these inputs"):
                # A request of its own, so that a model with state starts each sample afresh.
                values = compiled.create_infer_request().infer({alias: feed[fed[alias]] for alias in fed})
            return {name: values[ports[self._aliases[name]]] for name in wanted}

        return run

    def sizes(self) -> dict[str, int]:
        model, feed = self._model.clone(), self.feed(self.largest_sample)
        if model.is_dynamic():
            with suppress(RuntimeError):  # the run will explain
                model.reshape({self._aliases[n]: list(feed[n].shape) for n in feed if n in self._aliases})
        ports = _list_ports(model)
        shapes = {name: ports[alias].get_partial_shape() for name, alias in self._aliases.items()}
        return {name: math.prod(shape.to_shape()) for name, shape in shapes.items() if shape.is_static}

    def run_unfused(self, name: str, feeds: Sequence[Tensors]) -> list[Array] | None:
        """Run the layer alone, on the CPU, with its quantizers simulated in float32."""
        if not self.info.holds_real_values or self.info.runtime["precision"] != "f32":
            return None  # an ONNX file is run in onnxruntime; 16-bit rounding is no kernel's fault
        ports = _list_ports(self._model.clone())
        target = ports[self._aliases[name]]
        sources = {ports[self._aliases[source]]: source for source in feeds[0]}
        sources.pop(target, None)
        parameters = []
        for port in sources:
            parameters.append(self._openvino.op.Parameter(port.get_element_type(), port.get_partial_shape()))
            for reader in port.get_target_inputs():
                reader.replace_source_output(parameters[-1].output(0))
        with suppress(RuntimeError):  # it reads a tensor that has no pair
            layer = self._core.compile_model(self._openvino.Model([target], parameters), "CPU", _IN_FLOAT)
            return [layer([feed[source] for source in sources.values()])[0] for feed in feeds]
        return None

    def _add_bias_outputs(self, names: Sequence[str]) -> list[str]:
        """Also expose the Adds that follow: the CPU device miscomputes a bias after an exposed MatMul otherwise."""
        readers = (node for name in names for node in self._topology.consumers(name))
        sums = [node.outputs[0] for node in readers if node.op.endswith("Add")]
        return [*names, *filter(self._aliases.__contains__, sums)]

    def _compile_with_outputs(self, names: Sequence[str]) -> Any:
        model = self._model.clone()
        with _explain_errors(f"compile {self._path} for {self._device}"):
            model.add_outputs([self._aliases[name] for name in names])
            widened = self._openvino.preprocess.PrePostProcessor(model)
            for index, port in enumerate(model.outputs):
                if _NOT_IN_NUMPY.fullmatch(port.get_element_type().get_type_name()):
                    widened.output(index).tensor().set_element_type(self._openvino.Type.f32)
            settings = dict(self._options.provider_options)
            return self._core.compile_model(widened.build(), self._device, settings)

    def _describe_runtime(self) -> dict[str, Any]:
        """Record the version and settings, and the precision that the device chose, whatever the model's."""
        compiled, name = self._compile_with_outputs(()), self._path.name
        runtime: dict[str, Any] = {
            "version": self._openvino.__version__,
            "provider": self._device,
            "provider_options": dict(self._options.provider_options),
            "precision": _read_precision(compiled),
            "kernel_precisions": None,
            "cpu": describe_cpu(),
        }
        with suppress(RuntimeError, KeyError):
            kernels = [op.get_rt_info() for op in compiled.get_runtime_model().get_ordered_ops()]
            working = [kernel for kernel in kernels if kernel["layerType"].astype(str) not in _NOT_KERNELS]
            runtime["kernel_precisions"] = dict(Counter(k["runtimePrecision"].astype(str) for k in working))
        if runtime["precision"] in ("f16", "bf16"):
            message = (
                f"{self._device} runs {name} in {runtime['precision']}, which adds error of its own. "
                "To leave that out, add --provider-option INFERENCE_PRECISION_HINT=f32."
            )
            warn("reduced-precision", message)
        if self._options.opt_level != "all":
            message = f"OpenVINO has no optimization levels, so --opt-level does not apply to {name}."
            warn("unused-option", message)
        return runtime


def _read_precision(compiled: Any) -> str | None:
    """The device's float type, if it tells. AUTO and HETERO stand for other devices, of which the narrowest counts."""
    with suppress(RuntimeError):
        return compiled.get_property(_PRECISION).get_type_name()
    with suppress(RuntimeError):
        devices = compiled.get_property("DEVICE_PROPERTIES").values()
        types = [device[_PRECISION] for device in devices if _PRECISION in device]
        return min(types, key=lambda kind: kind.bitwidth).get_type_name() if types else None
    return None


def _read_onnx_graph(model: Any, source: Model) -> Graph:
    """Describe the run by the ONNX file's own graph, since OpenVINO keeps its names."""
    topology, ports = source.topology, _list_ports(model)
    names = list_unfused_tensors(topology) if topology.is_quantized else topology.activations
    if lost := [name for name in topology.outputs if name not in ports]:
        missing = first_few(lost)
        raise TracediffError(f"OpenVINO lost the outputs {missing} of {source.path}. Use onnxruntime.")
    traced = {name: ports[name] for name in names if name in ports}
    return Graph(topology, traced, QuantizedGraph(source).activation_params)


def _list_ports(model: Any) -> dict[str, Any]:
    ops = [op for op in model.get_ordered_ops() if op.get_type_name() != "Result"]
    return {name: port for op in ops for port in op.outputs() for name in port.get_names()}


def _read_spec(name: str, port: Any) -> InputSpec:
    shape, dtype = port.get_partial_shape(), port.get_element_type().to_dtype()
    if shape.rank.is_dynamic:
        return InputSpec(name, dtype, None)
    return InputSpec(name, dtype, tuple(size.get_length() if size.is_static else None for size in shape))


def _choose_device(wanted: str | None, available: Sequence[str]) -> str:
    """Check a device's name, such as GPU, GPU.1, AUTO or HETERO:GPU,CPU, in any letter case."""
    device = shorten_provider(wanted).upper()
    kinds = {"AUTO", "HETERO", "MULTI", "BATCH", *(name.partition(".")[0] for name in available)}
    if re.split("[.:]", device)[0] not in kinds:
        raise TracediffError(f"OpenVINO has no device {wanted!r} here. It has {first_few(available, 8)}.")
    return device


@contextmanager
def _explain_errors(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # OpenVINO's front ends raise classes of their own
        lines = [line for line in str(error).splitlines() if not re.match(r"Exception from|Check '", line)]
        raise TracediffError(f"OpenVINO could not {action}: {' '.join(' '.join(lines).split())}") from error


def is_ir(path: Path) -> bool:
    """Whether a model file is OpenVINO's XML rather than ONNX."""
    return path.suffix.lower() == ".xml" or read_start(path).startswith(b"<?xml")
