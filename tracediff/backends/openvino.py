"""An IR or an ONNX model running in OpenVINO, as a Trace."""

import math
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tracediff.backends.live import LiveTrace, warn_of_inner_state
from tracediff.backends.openvino_graph import Graph, read_graph
from tracediff.backends.options import RunOptions, shorten_provider
from tracediff.backends.saturation import describe_cpu
from tracediff.backends.session import Run
from tracediff.base.arrays import Array, Tensors
from tracediff.base.errors import TracediffError, collect_warnings, first_few, import_extra, warn
from tracediff.base.wrong_files import read_start, refuse_lfs_pointer
from tracediff.data.inputs.samples import Inputs
from tracediff.data.traces.trace import TraceInfo
from tracediff.graph.model import InputSpec, Model, load_model
from tracediff.graph.quantized import QuantizedGraph
from tracediff.graph.rewrite import list_unfused_tensors

_TELEMETRY = "openvino_telemetry"
_NOT_IN_NUMPY = re.compile(r"bf16|f8.*|f4.*|nf4|[iu][1-6]")
_PRECISION = "INFERENCE_PRECISION_HINT"
_IN_FLOAT = {_PRECISION: "f32", "LP_TRANSFORMS_MODE": "NO", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
_NOT_KERNELS = ("Const", "Input", "Output", "Reorder", "Reshape")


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
