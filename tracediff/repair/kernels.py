"""Remedies for dynamic and block-wise layers, which are quantized anew from the float model's."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tracediff.graph.model import Model
from tracediff.graph.ops import CONTRIB, LINEAR_OPS, is_integer_op
from tracediff.graph.quantized import BIAS, WEIGHTS, QuantizedGraph, StoredValue
from tracediff.graph.rewrite import rebuild_model
from tracediff.graph.topology import Node
from tracediff.numerics.levels import QuantParams, code_range
from tracediff.repair.analysis import Analysis
from tracediff.repair.calibration import fit_block_params, fit_weight_params, is_centred
from tracediff.repair.counterparts import FloatCounterpart, compute_constant
from tracediff.repair.equalizing import choose_gain
from tracediff.repair.plan import Kernel, Plan
from tracediff.runners.saturation import SEVEN_BIT_REACH
from tracediff.support.arrays import Array

_DYNAMIC_OPS = ("MatMulInteger", "ConvInteger", "DynamicQuantizeMatMul", "MatMulIntegerToFloat")
_SMALLEST_BLOCK = 16  # that MatMulNBits takes


def scale_channels(analysis: Analysis, plan: Plan, layer: str, least_db: float) -> Plan:
    """Give a dynamic layer's weights a scale for each channel."""
    kernel = None if layer in plan.kernels else _make_dynamic(analysis, plan, layer)
    node = _find_integer_node(analysis, layer, _DYNAMIC_OPS)
    numbers = map(analysis.model.constant, node.inputs[2:6] if node else ())
    has_scales = node and node.op == "MatMulInteger" and any(v is not None and v.size > 1 for v in numbers)
    return Plan(kernels={layer: kernel} if kernel and not has_scales else {})


def narrow_kernel(analysis: Analysis, plan: Plan, layer: str, least_db: float) -> Plan:
    kernel = _make_dynamic(analysis, plan, layer) if analysis.may_saturate else None
    if not kernel or kernel.weights.codes.dtype != np.int8 or _find_reach(kernel.weights.codes):
        return Plan()
    return Plan(kernels={layer: _requantize(kernel, kernel.weights.values, SEVEN_BIT_REACH)})


def smooth_kernel(analysis: Analysis, plan: Plan, layer: str, least_db: float) -> Plan:
    """Scale the channels of a dynamic layer's input, so that a few large ones no longer set its step."""
    kernel = _make_dynamic(analysis, plan, layer)
    if not kernel or kernel.gain is not None or not (data := analysis.channels(kernel.node)):
        return Plan()
    exact, groups = kernel.weights.values, analysis.float_model.attributes(kernel.node).get("group", 1)
    reader = FloatCounterpart(
        (), {WEIGHTS: kernel.weights}, {WEIGHTS: exact}, _find_axis(kernel.node), groups
    )
    if (gain := choose_gain(data, [reader], True, least_db)) is None:
        return Plan()
    smoothed = _requantize(kernel, exact / reader.per_input(gain), _find_reach(kernel.weights.codes))
    return Plan(kernels={layer: replace(smoothed, gain=gain.reshape(-1, *[1] * (exact.ndim - 2)))})


def stop_quantizing_input(analysis: Analysis, plan: Plan, layer: str, dtype: str) -> Plan:
    """A dynamic layer computes in float. Its weights are stored as integers, which keeps the file small."""
    kernel, node = _make_dynamic(analysis, plan, layer), _find_integer_node(analysis, layer, _DYNAMIC_OPS)
    if not (kernel and node):
        return Plan()
    like = StoredValue(kernel.weights.values, QuantParams(np.ones(()), np.zeros(()), dtype))
    plain = _requantize(replace(kernel, form="float", weights=like), like.values, None)
    return Plan(kernels={layer: plain}, moved={node: "float"})


def halve_blocks(analysis: Analysis, plan: Plan, layer: str, least_db: float) -> Plan:
    return _change_blocks(analysis, plan, layer, is_wider=False)


def widen_blocks(analysis: Analysis, plan: Plan, layer: str) -> Plan:
    return _change_blocks(analysis, plan, layer, is_wider=True)


def _change_blocks(analysis: Analysis, plan: Plan, layer: str, is_wider: bool) -> Plan:
    """Give weights of under 8 bits either 8 bits or smaller blocks, in a MatMulNBits or behind a DequantizeLinear."""

    def refit(exact: Array, now: QuantParams | None) -> StoredValue | None:
        if not (now and now.code_range and now.dtype[-1] in "24") or layer in plan.in_float:
            return None
        if is_wider and not now.block_size:
            like = replace(now, dtype=f"{now.dtype[:-1]}8", zero_point=now.zero_point * 16)
            return StoredValue(
                exact, fit_weight_params(exact, like, now.axis if now.scale.size > 1 else None, False)
            )
        if is_wider:
            return StoredValue(exact, fit_block_params(exact, now, f"{now.dtype[:-1]}8", now.block_size))
        is_divisible = now.block_size >= 2 * _SMALLEST_BLOCK
        return (
            StoredValue(exact, fit_block_params(exact, now, now.dtype, now.block_size // 2))
            if is_divisible
            else None
        )

    for node in analysis.runs.quantization.nodes[layer]:
        moved = Plan(moved={node: "8 bits"} if is_wider else {})
        if node.op == "MatMulNBits" and (found := _read_float_weights(analysis, layer)):
            held = plan.kernels[layer].weights if layer in plan.kernels else None
            stored = [held] if held else QuantizedGraph(analysis.model).stored_operands(node)
            if stored and (new := refit(found[1], stored[0].params)):
                kept = {k: v for k, v in analysis.model.attributes(node).items() if k == "accuracy_level"}
                return moved | Plan(kernels={layer: Kernel(found[0], "blocks", new, attributes=kept)})
        exact = plan.exact(analysis, node).get(WEIGHTS) if node in analysis.counterparts else None
        if exact is not None and (new := refit(exact, plan.operand(analysis, node, WEIGHTS).params)):
            return moved | Plan(operands={(node, WEIGHTS): new})
    return Plan()


def _find_integer_node(analysis: Analysis, layer: str, ops: Iterable[str]) -> Node | None:
    """Find the layer's only integer operator, if it is one of `ops`."""
    nodes = [
        n for n in analysis.runs.quantization.nodes[layer] if is_integer_op(n.op) and n in analysis.layers.all
    ]
    return nodes[0] if len(nodes) == 1 and nodes[0].op in ops else None


def _read_float_weights(analysis: Analysis, layer: str) -> tuple[Node, Array] | None:
    """Find the layer's only linear node, with its weights as a Conv or a MatMul holds them."""
    model = analysis.float_model
    nodes = [node for node in analysis.setup.computing_nodes(layer) if node.op in LINEAR_OPS]
    if len(nodes) != 1 or (values := compute_constant(model, nodes[0].inputs[WEIGHTS])) is None:
        return None
    given = model.attributes(nodes[0])
    is_plain = given.get("alpha", 1) == given.get("beta", 1) == 1 and not given.get("transA")
    if not is_plain or values.dtype != np.float32 or (nodes[0].op != "Conv" and values.ndim != 2):
        return None
    return nodes[0], np.ascontiguousarray(values.T if given.get("transB") else values)


def _make_dynamic(analysis: Analysis, plan: Plan, layer: str) -> Kernel | None:
    """Give the layer's kernel in this plan, or a first one in the candidate's type and with a scale per channel."""
    node = _find_integer_node(analysis, layer, _DYNAMIC_OPS)
    if node is None or node in plan.moved or layer in plan.kernels:
        return None if node in plan.moved or node is None else plan.kernels[layer]
    codes, found = analysis.model.constant(node.inputs[WEIGHTS]), _read_float_weights(analysis, layer)
    if codes is None or found is None:
        return None
    middle = np.array((sum(code_range(codes.dtype.name)) + 1) // 2)  # ConvInteger takes one zero point
    like = StoredValue(found[1], QuantParams(np.ones(()), middle, codes.dtype.name))
    return _requantize(Kernel(found[0], "dynamic", like), found[1], _find_reach(codes))


def _find_reach(codes: Array) -> int | None:
    is_narrow = codes.dtype == np.int8 and max(int(codes.max()), -int(codes.min())) <= SEVEN_BIT_REACH
    return SEVEN_BIT_REACH if is_narrow else None


def _find_axis(node: Node) -> int:
    return 0 if node.op == "Conv" else 1


def _requantize(kernel: Kernel, exact: Array, reach: int | None) -> Kernel:
    assert kernel.weights.params
    params = fit_weight_params(exact, kernel.weights.params, _find_axis(kernel.node), False, reach)
    return replace(kernel, weights=StoredValue(exact, params))


def install_kernels(float_model: Model, kernels: Iterable[Kernel]) -> Model:
    """Make a float model in which the kernels stand for their nodes. Its layers can then be spliced in."""
    writers = {kernel.node.outputs: _KernelWriter(float_model, kernel) for kernel in kernels}
    if not writers:
        return float_model
    replacing = {outputs: writer.nodes for outputs, writer in writers.items()}
    nodes = [
        new for node in float_model.proto.graph.node for new in replacing.get(tuple(node.output), [node])
    ]
    weights = [tensor for writer in writers.values() for tensor in writer.weights]
    return rebuild_model(float_model, nodes, float_model.topology.outputs, weights=weights)


class _KernelWriter:
    """Writes the nodes in the patterns of onnxruntime's quantizers, so that the runtime fuses them as before."""

    def __init__(self, model: Model, kernel: Kernel) -> None:
        self.nodes, self.weights = list[onnx.NodeProto](), list[onnx.TensorProto]()
        node, params, codes = kernel.node, kernel.weights.params, kernel.weights.codes
        assert params
        self._stem, is_conv, spatial = node.outputs[0], node.op == "Conv", [1] * (codes.ndim - 2)
        op, given = ("Conv", model.attributes(node)) if is_conv else ("MatMul", {})
        source, zero = node.inputs[0], params.zero_point.flat[0]
        if kernel.gain is not None:
            source = self._add("Mul", source, kernel.gain)
        if kernel.form == "blocks":
            result = self._add_blocks(source, kernel, params)
        elif kernel.form == "float":  # runtimes fold this when they load the model
            real = self._add("Cast", codes, to=TensorProto.FLOAT)
            result = self._add(
                op, source, self._add("Mul", real, params.spread(params.scale, codes.shape)), **given
            )
        else:
            held = self._add("DynamicQuantizeLinear", source)
            self.nodes[-1].output.extend([f"{held}_scale", f"{held}_zero_point"])
            sums = self._add(
                f"{op}Integer", held, codes, f"{held}_zero_point", zero.astype(codes.dtype), **given
            )
            scale = self._add("Mul", f"{held}_scale", params.scale.reshape(-1, *spatial))
            result = self._add("Mul", self._add("Cast", sums, to=TensorProto.FLOAT), scale)
        if bias := "".join(node.inputs[BIAS:]):
            self._add(
                "Add", result, self._add("Reshape", bias, np.array([-1, *spatial])) if is_conv else bias
            )
        self.nodes[-1].output[0] = self._stem

    def _add_blocks(self, source: str, kernel: Kernel, params: QuantParams) -> str:
        bits, (rows, columns) = int(params.dtype[-1]), kernel.weights.codes.shape

        def pack(fields: Array, multiple: int) -> Array:
            padded = np.pad(fields.T.astype(np.uint8), [(0, 0), (0, -len(fields) % multiple)])
            shifted = padded.reshape(columns, -1, 8 // bits) << np.arange(0, 8, bits, dtype=np.uint8)
            return shifted.sum(axis=2, dtype=np.uint8)

        packed = pack(kernel.weights.codes, params.block_size).reshape(columns, len(params.scale), -1)
        zeros = [] if is_centred(params) else [pack(params.zero_point, 8 // bits)]
        sizes = {"K": rows, "N": columns, "bits": bits, "block_size": params.block_size}
        return self._add(
            "MatMulNBits",
            source,
            packed,
            params.scale.T,
            *zeros,
            domain=CONTRIB,
            **sizes,
            **kernel.attributes,
        )

    def _add(self, op: str, *inputs: str | Array, **attributes: object) -> str:
        name, names = f"{self._stem}_{op}_{len(self.nodes)}", []
        for at, given in enumerate(inputs):
            names.append(given if isinstance(given, str) else f"{name}_{at}")
            if not isinstance(given, str):
                self.weights.append(numpy_helper.from_array(np.asarray(given), names[-1]))
        self.nodes.append(helper.make_node(op, names, [name], **attributes))  # type: ignore[arg-type]
        return name
