"""The smallest reproducer: one layer as a self-contained model, with its real inputs and both outputs.

A device's compiler may go wrong only where a layer meets its neighbours, and then those are added.
"""

import math
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnx.compose
from google.protobuf.message import Message
from onnx import helper, numpy_helper

from tracediff.backends.float_model import FloatModel
from tracediff.backends.options import RunOptions
from tracediff.backends.session import Session
from tracediff.backends.tflite.packing import TfliteModel
from tracediff.backends.toolchain.jobs import make_standalone, walk_messages
from tracediff.base import thresholds
from tracediff.base.arrays import Array, Tensors, is_numeric
from tracediff.base.errors import TracediffError, pluralize
from tracediff.base.metrics import snr_between
from tracediff.diagnosis.result import DeviceRun, Layer, Report, ReportData
from tracediff.graph.model import Model
from tracediff.graph.ops import DEQUANTIZE, QUANTIZE
from tracediff.graph.quantized import QuantizedGraph
from tracediff.graph.rewrite import expose_tensors, extract_part
from tracediff.graph.topology import Topology
from tracediff.measure.sample_chunk import LayerValues

_MOST_MATRICES = 4  # beyond that a "layer" is a span of the model
_MOST_WEIGHTS = 1 << 28  # a gigabyte of float32; no ticket takes that, and ONNX stops at two
_SAME_DB = 60.0
_PREFIX = "candidate/"
_MOST_BEFORE, _MOST_AFTER = 6, 2  # layers around the culprit; each choice is compiled for the device


class NotIncluded(Exception):
    """Why a model is not in the bundle."""


@dataclass(frozen=True)
class Reproducer:
    tensor: str
    values: LayerValues
    expected: Array
    observed: Array
    model: onnx.ModelProto
    weights: int  # values stored in `model`
    all_weights: int  # and in the whole float model
    model_inputs: Sequence[str]  # where the layer reads one of these, the bundle holds a user's sample
    inner: frozenset[str] = frozenset()  # the paired tensors inside it, if it spans several layers


def choose_layer(report: Report) -> Layer:
    """Choose a culprit that only the vendor can mend, or else the first, or else the leading suspect."""
    rows, held = {row.tensor: row for row in report.rows}, report.data.layers if report.data else {}
    culprits = [rows[name] for name in report.run.get("culprits", ())]
    kernels = [row for row in culprits if row.cause == "kernel" and row.tensor in held]
    return (kernels or culprits or report.rows)[0]


def cut_reproducer(report: Report) -> Reproducer:
    """Cut out the float layer that `choose_layer` names."""
    tensor, data = choose_layer(report).tensor, report.data
    if report.verdict.status == "ok":
        raise NotIncluded("the candidate agrees with the reference, so there is no fault to reproduce")
    if data is None or data.float_model is None:
        raise NotIncluded("no float model was replayed. Leave out --fast, and name that model with --model")
    if choose_layer(report).module:
        raise NotIncluded("the expected values come from a PyTorch module, whose code the bundle cannot hold")
    whole = data.float_model
    if isinstance(whole, TfliteModel):
        raise NotIncluded("the float model is a TFLite file, and a reproducer is cut only from ONNX")
    if tensor in whole.topology.inputs:
        raise NotIncluded(f"the error is already in the model's input {tensor}, before any layer")
    return _cut_layers(whole, tensor, data.layers[tensor].values if tensor in data.layers else None)


def _cut_layers(whole: Model, tensor: str, view: LayerValues | None) -> Reproducer:
    """Cut out the float nodes that compute `tensor` from the inputs in `view`."""
    if view is None or view.replayed is None or not all(map(is_numeric, view.inputs.values())):
        raise NotIncluded(f"{tensor} could not be replayed on its own inputs")
    part = _cut_part(whole, tensor, view.inputs)
    weights, all_weights = (sum(map(math.prod, _list_weight_shapes(m.proto))) for m in (part, whole))
    matrices = len(_list_matrix_sizes(part.proto))
    if matrices > _MOST_MATRICES or (matrices > 1 and weights > all_weights / 2):
        raise NotIncluded(
            f"the layer that ends at {tensor} spans {pluralize(len(part.topology.nodes), 'node')}, and would give "
            f"away {weights / all_weights:.0%} of the model's weights. Dump more tensors to narrow it down"
        )
    if weights > _MOST_WEIGHTS:
        raise NotIncluded(f"the layer that ends at {tensor} holds {weights:,} weights, too many to send")
    model = make_standalone(part, view.inputs, {tensor: view.replayed})
    _run(model, view.inputs)
    observed = view.unscaled.astype(view.replayed.dtype)
    return Reproducer(
        tensor, view, view.replayed, observed, model.proto, weights, all_weights, whole.topology.inputs
    )


def cut_candidate(report: Report, layer: Reproducer) -> Model:
    """Cut out the candidate's version of that layer."""
    data = report.data
    if data is None or data.candidate_model is None:
        raise NotIncluded("the candidate is not an ONNX model at hand")
    whole, view = data.candidate_model, layer.values
    names = {name: held for name, held in data.candidate_tensors.items() if name not in layer.inner}
    target = names[layer.tensor]
    nodes, sources = whole.topology.upstream([target], set(names.values()))
    inputs = {name: names[name] for name in layer.values.inputs if names.get(name) in sources}
    if not nodes or set(inputs.values()) != set(sources) or not _has_same_inputs(data, view, inputs):
        raise NotIncluded("the candidate's layer reads other inputs than the float layer")
    part = _cut_part(whole, target, {name: view.stored[name] for name in sources})
    if sum(_list_matrix_sizes(part.proto)) > 2 * layer.weights:
        raise NotIncluded("the candidate's layer holds the weights of other layers too")
    part = _add_conversions(part, whole, inputs | {layer.tensor: target}, view.stored, layer)
    return make_standalone(part, layer.values.inputs, {layer.tensor: layer.expected})


def _run_candidate(candidate: Model, layer: Reproducer, opt_level: str) -> Array:
    result = _run(candidate, layer.values.inputs, opt_level)[layer.tensor]
    if result.shape != layer.observed.shape:
        raise NotIncluded("the candidate's layer gives its result in another shape than the float layer")
    return result


def describe_fidelity(candidate: Model, layer: Reproducer, device: str | None, run: DeviceRun | None) -> str:
    """Say whether the layer gives the observed output, fused or not: alone, a runtime may fuse it differently."""
    if device:
        return _describe_on_device(candidate, layer, device, run)
    fused, unfused = (_run_candidate(candidate, layer, level) for level in ("all", "none"))
    if (agreement := snr_between(layer.observed, fused)) >= _SAME_DB:
        return "Run on this CPU, candidate.onnx gives the observed output."
    if snr_between(layer.observed, unfused) >= _SAME_DB:
        return "Run on this CPU with graph optimizations off, candidate.onnx gives the observed output."
    return (
        f"Run on this CPU, candidate.onnx matches the observed output to only {agreement:.1f} dB. "
        "The provider, its settings, or fusion with neighbouring layers may explain the rest."
    )


def _has_same_inputs(data: ReportData, view: LayerValues, inputs: dict[str, str]) -> bool:
    """Whether the candidate's inputs hold the replayed values. They do not if it transposes or rescales them."""
    for name, source in inputs.items():
        if source not in view.stored:
            return False
        params = None if data.candidate.holds_real_values else data.candidate.quantizations.get(source)
        real = params.dequantize(view.stored[source]) if params else view.stored[source]
        if not np.array_equal(real.astype(view.inputs[name].dtype), view.inputs[name], equal_nan=True):
            return False
    return True


def _run(model: Model, inputs: Tensors, opt_level: str = "all") -> Tensors:
    """Run a layer in plain onnxruntime, to prove that it works by itself."""
    try:
        return Session(model, RunOptions(opt_level=opt_level)).run(inputs)
    except TracediffError as error:
        raise NotIncluded(f"plain onnxruntime cannot run the layer by itself ({error})") from error


def _cut_part(whole: Model, tensor: str, inputs: Tensors) -> Model:
    """Extract a layer, without the local functions that it does not call: they hold the rest of the model."""
    part = extract_part(whole, [tensor], {name: values.dtype for name, values in inputs.items()})
    proto = part.proto
    unused = {(function.domain, function.name, function.overload): function for function in proto.functions}
    callers: list[Message] = [proto.graph]
    while callers:
        for node in (node for node in walk_messages(callers.pop()) if isinstance(node, onnx.NodeProto)):
            if (key := (node.domain, node.op_type, node.overload)) in unused:
                callers.append(unused.pop(key))
    for function in unused.values():
        proto.functions.remove(function)
    return part


def _list_weight_shapes(proto: onnx.ModelProto) -> list[tuple[int, ...]]:
    """List the shape of every stored tensor, those in bodies and functions included."""
    return [tuple(message.dims) for message in walk_messages(proto) if isinstance(message, onnx.TensorProto)]


def _list_matrix_sizes(proto: onnx.ModelProto) -> list[int]:
    """List the sizes of the weight matrices and kernels, without biases, scales and shapes."""
    return [math.prod(shape) for shape in _list_weight_shapes(proto) if sum(size > 1 for size in shape) > 1]


def _add_conversions(
    part: Model, whole: Model, names: dict[str, str], stored: Tensors, layer: Reproducer
) -> Model:
    """Make a part of the candidate read and write real values, under the reference's names.

    Both layers can then share one data set. The quantizers at the ends also let a runtime fuse the layer as it
    does in the whole model. `names` gives the candidate's name for each input and for the output.
    """
    proto = onnx.compose.add_prefix(part.proto, _PREFIX, rename_nodes=False, rename_functions=False)
    quantizations, graph = QuantizedGraph(whole).activation_params, proto.graph
    domain = next((node.domain for node in whole.proto.graph.node if node.op_type == DEQUANTIZE), "")

    def convert(op: str, name: str, dtype: np.dtype) -> onnx.NodeProto:
        source, target = (name, _PREFIX + names[name]) if op == QUANTIZE else (_PREFIX + names[name], name)
        if (params := quantizations.get(names[name])) is None:
            return helper.make_node("Cast", [source], [target], to=helper.np_dtype_to_tensor_dtype(dtype))
        inputs = [source, f"{target}/scale", f"{target}/zero_point"]
        values = [params.scale, params.zero_point.astype(params.dtype)]
        graph.initializer.extend(map(numpy_helper.from_array, values, inputs[1:]))
        axis, block_size = params.axis if params.scale.size > 1 else None, params.block_size or None
        return helper.make_node(op, inputs, [target], domain=domain, axis=axis, block_size=block_size)

    for name in (name for name in names if name != layer.tensor):
        graph.node.insert(0, convert(QUANTIZE, name, stored[names[name]].dtype))
    graph.node.append(convert(DEQUANTIZE, layer.tensor, layer.expected.dtype))
    return Model(proto, part.path, part.weights_folder)


def widen_until_repeated(report: Report, layer: Reproducer) -> Reproducer:
    """Add the fewest neighbours with which the device repeats its fault; none if it never does."""
    data = report.data
    if not (data and (run := data.device_run) and data.float_model and data.candidate_model):
        return layer
    if _repeats(report, layer, run):
        return layer
    names = data.candidate_tensors
    with suppress(TracediffError):
        traced = [name for name in names.values() if name not in run.feed]
        stored = run.feed | Session(expose_tensors(data.candidate_model, traced), run.options).run(run.feed)
        for end, inner in _list_spans(data.float_model.topology, names, layer.tensor):
            with suppress(NotIncluded, TracediffError):
                view = _read_span(data, data.float_model, names, stored, end, inner)
                wider = replace(_cut_layers(data.float_model, end, view), inner=inner)
                if _repeats(report, wider, run):
                    return wider
    return layer


def _describe_on_device(candidate: Model, layer: Reproducer, device: str, run: DeviceRun | None) -> str:
    """Set the observed output against the CPU's, and say whether the device repeats it for these nodes alone."""
    on_cpu = snr_between(layer.observed, _run_candidate(candidate, layer, "none"))
    if on_cpu >= _SAME_DB:
        return f"Run on this CPU, candidate.onnx gives the output that was observed on {device}."
    text = f"On the CPU, candidate.onnx matches the observed output to {on_cpu:.1f} dB."
    if run is None:
        return f"{text} It was not tried by itself on {device}, whose compiler may treat it otherwise then."
    try:
        alone = snr_between(layer.observed, _run_on_device(candidate, layer, run))
    except TracediffError as error:
        return f"{text} By itself it does not run on {device}: {error}"
    if alone >= _SAME_DB:
        return f"{text} On {device} it gives the observed output."
    if alone >= on_cpu + thresholds.CLEAR_DB:
        return f"{text} On {device} it matches it to {alone:.1f} dB."
    return f"{text} On {device} it comes no closer ({alone:.1f} dB), so what differs shows only in the whole model."


def _run_on_device(candidate: Model, layer: Reproducer, run: DeviceRun) -> Array:
    return Session(candidate, run.options).run(layer.values.inputs)[layer.tensor]


def _repeats(report: Report, layer: Reproducer, run: DeviceRun) -> bool:
    """Whether the device, given only these nodes, comes clearly closer to what was observed than the CPU does."""
    try:
        candidate = cut_candidate(report, layer)
        on_cpu, alone = _run_candidate(candidate, layer, "none"), _run_on_device(candidate, layer, run)
    except (NotIncluded, TracediffError):
        return False
    return snr_between(layer.observed, alone) >= snr_between(layer.observed, on_cpu) + thresholds.CLEAR_DB


def _list_spans(topology: Topology, cuts: Container[str], culprit: str) -> list[tuple[str, frozenset[str]]]:
    """List spans of layers around the culprit, the shortest first: the last layer of each, and the others.

    They follow the graph's order, as do the pieces that a provider compiles.
    """
    layers = [name for name in topology.activations if name in cuts and name in topology.producers]
    after = topology.downstream([culprit])
    spans = []
    for end in [name for name in layers if name in after][: _MOST_AFTER + 1]:
        needed = {name for node in topology.upstream([end], ())[0] for name in node.outputs}
        earlier = [name for name in layers if name in needed and name != end]
        place = earlier.index(culprit) if culprit in earlier else len(earlier)
        spans += [
            (end, frozenset(earlier[start:])) for start in range(max(0, place - _MOST_BEFORE), place + 1)
        ]
    return sorted((span for span in spans if span[1]), key=lambda span: len(span[1]))


def _read_span(
    data: ReportData, model: Model, names: dict[str, str], stored: Tensors, end: str, inner: frozenset[str]
) -> LayerValues:
    """Read what these layers took and gave in the whole model, with the float layers' result on the same inputs."""
    sources = model.topology.upstream([end], names.keys() - inner)[1]
    if not names.keys() >= set(sources):
        raise NotIncluded("an input of the model was not paired")
    real = {}
    for name in [*sources, end]:
        params, values = data.candidate.quantizations.get(names[name]), stored[names[name]]
        real[name] = params.dequantize(values) if params else values
        real[name] = real[name].astype("float32") if real[name].dtype == "float16" else real[name]
    observed = real.pop(end)
    expected = FloatModel(model).run_part([end], real)[end]
    return LayerValues(expected, observed, expected, observed, real, stored)
