"""Experiments on one layer that need the candidate's own model."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from onnx import numpy_helper

from tracediff.diff.paired_traces import LayerValues, PairedTraces
from tracediff.diff.replay import remove_gain
from tracediff.errors import TracediffError
from tracediff.graph.model import Model
from tracediff.graph.quantized import QuantParams, float_op, input_places, operand_values, quantizations
from tracediff.graph.rewrite import extract_part, rebuild_model
from tracediff.graph.topology import LINEAR_OPS, Node
from tracediff.numerics.layout import align_to_shape
from tracediff.numerics.metrics import measure
from tracediff.runners.session import Session
from tracediff.support.arrays import Array, Tensors

_WEIGHTED_OPS = LINEAR_OPS | {"Gather"}
# Where an integer operator takes its weights and their zero point.
_INTEGER_WEIGHTS = dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), (3, 5))
_INTEGER_WEIGHTS |= dict.fromkeys(("MatMulInteger", "ConvInteger"), (1, 3))


@dataclass(frozen=True)
class StoredWeights:
    """A layer's weights or bias in the float model and in the candidate, with output channels on `axis`."""

    name: str
    original: Array
    stored: Array
    grid: QuantParams | None
    axis: int


class CandidateLayers:
    def __init__(self, paired: PairedTraces, float_model: Model, candidate_model: Model) -> None:
        self._bench, self._ours, self._theirs = paired, float_model, candidate_model
        self._unfused = replace(paired.options, opt_level="none")
        self._taps = {pair.candidate_tensor for pair in paired.pairs.values()}

    @cached_property
    def _declared(self) -> dict[str, QuantParams]:
        return quantizations(self._theirs)

    def nodes(self, tensor: str) -> tuple[list[Node], list[Node]]:
        """The layer's nodes in the float model and in the candidate."""
        theirs, _ = self._theirs.topology.upstream([self._bench.pairs[tensor].candidate_tensor], self._taps)
        return self._bench.nodes(tensor), theirs

    def unfused(self, tensor: str, views: list[LayerValues]) -> list[Array] | None:
        """What the candidate's nodes specify, run one by one on the inputs that the layer really had."""
        trace, target = self._bench.candidate, self._bench.pairs[tensor].candidate_tensor
        _, sources = self._theirs.topology.upstream([target], self._taps)
        if not sources or not views[0].stored.keys() >= set(sources) or trace.info.holds_real_values:
            return None
        for name in {*sources, target} & self._declared.keys() & trace.info.quantizations.keys():
            if not np.array_equal(self._declared[name].scale, trace.info.quantizations[name].scale):
                return None  # the runtime merged two quantizers, so these codes are not the model's
        types = {name: views[0].stored[name].dtype for name in sources}
        try:
            session = Session(_without_saturation(extract_part(self._theirs, [target], types)), self._unfused)
            results = [trace.real(target, session.run(view.stored)[target]) for view in views]
        except TracediffError:
            return None  # an operator or a type that only the deployed provider has
        order = self._bench.orders.get(tensor)
        fitted = [
            align_to_shape(result, view.unscaled.shape, order)
            for result, view in zip(results, views, strict=True)
        ]
        return [values for values in fitted if values is not None] if fitted[0] is not None else None

    def weights(self, tensor: str) -> StoredWeights | None:
        ours, theirs = self.nodes(tensor)
        stored = [found for node in theirs for found in self._operands(node) if found[0].ndim > 1]
        is_folded = _count(ours, "BatchNormalization") > _count(theirs, "BatchNormalization")
        for node in (node for node in ours if node.op in _WEIGHTED_OPS):
            name = node.inputs[0 if node.op == "Gather" else 1]
            original = self._ours.constant(name)
            if original is None:
                continue
            outputs_first = node.op == "Conv" or self._ours.attributes(node).get("transB")
            axis = 0 if outputs_first else 1 if node.op == "ConvTranspose" else -1
            options = [
                (v, grid) for held, grid in stored for v in (held, held.T) if v.shape == original.shape
            ]
            if options:
                values, grid = max(options, key=lambda option: measure(original, option[0]).cosine)
                if is_folded or any(twin.op.endswith("Integer") for twin in theirs):
                    values = remove_gain(original, values, axis)
                return StoredWeights(name, original, values.astype(original.dtype), grid, axis)
        return None

    def _operands(self, node: Node) -> list[tuple[Array, QuantParams | None]]:
        if float_op(node.op) not in _WEIGHTED_OPS:
            return []
        codes = self._theirs.constant(node.inputs[1]) if node.op.endswith("Integer") else None
        if codes is None:
            return operand_values(self._theirs, node)
        # Their scale is applied by a later node, so `weights` fits it.
        zero_point = self._theirs.constant((*node.inputs, "", "")[3])
        zero = np.asarray(0 if zero_point is None else zero_point, np.float32)
        grid = QuantParams(np.ones_like(zero), zero, codes.dtype.name, 0 if node.op == "ConvInteger" else -1)
        return [(grid.dequantize(codes), grid)]

    def bias(self, tensor: str) -> StoredWeights | None:
        """A Conv's or a Gemm's bias. Where the candidate has none, it is zero."""
        ours, theirs = self.nodes(tensor)
        name = next((node.inputs[2] for node in ours if node.op in _WEIGHTED_OPS and node.inputs[2:]), "")
        original = self._ours.constant(name)
        if original is None:
            return None
        stored = (
            found for node in theirs for found in self._operands(node) if found[0].shape == original.shape
        )
        values, grid = next(stored, (np.zeros_like(original), None))
        for node in theirs:
            if (places := input_places(node)) and places.bias:
                codes, first, second = (
                    self._theirs.constant((*node.inputs, "")[i]) for i in (places.bias, 1, 4)
                )
                if codes is not None and first is not None and codes.shape == original.shape:
                    values = codes * first * second  # the input's scale and the weights'
        return StoredWeights(name, original, values.astype(original.dtype), grid, 0)

    def run_float(
        self, tensor: str, feeds: list[Tensors], swapped: Sequence[StoredWeights] = ()
    ) -> list[Array]:
        """The float layer, with some of the candidate's stored values in place of its own."""
        layer = extract_part(self._ours, [tensor], {name: values.dtype for name, values in feeds[0].items()})
        weights = [numpy_helper.from_array(operand.stored, operand.name) for operand in swapped]
        nodes = [node for node in layer.proto.graph.node if node.output[0] not in {w.name for w in weights}]
        session = Session(rebuild_model(layer, nodes, [tensor], weights=weights), self._unfused)
        return [session.run(feed)[tensor] for feed in feeds]

    def changed_attribute(self, tensor: str, surely: bool) -> str | None:
        """In words, an attribute that differs between the two models' layers.

        Converters spell out defaults and renumber axes without changing anything, so those are never sure.
        """
        ours, theirs = self.nodes(tensor)
        for node in ours:
            twins = [twin for twin in theirs if float_op(twin.op) == node.op]
            if len(twins) != 1 or _count(ours, node.op) != 1 or node.op in ("Constant", "Cast"):
                continue
            first, second = self._ours.attributes(node), self._theirs.attributes(twins[0])
            keys = first.keys() & second.keys() - {"axis", "axes"} if surely else first.keys() | second.keys()
            for key in sorted(keys):
                before, after = (_text(side.get(key, "the default")) for side in (first, second))
                if before != after:
                    return f"{node.op}'s {key} is {before} in the reference and {after} in the candidate"
        return None


def _without_saturation(layer: Model) -> Model:
    """Integer operators stay integer when unfused. With the same weights held as uint8, they cannot saturate."""
    nodes, weights = [copy(node) for node in layer.proto.graph.node], []
    for node in nodes:
        places = _INTEGER_WEIGHTS.get(node.op_type, ())
        held = [layer.constant(node.input[place]) for place in places if place < len(node.input)]
        for place, codes in zip(places, held, strict=False):
            if len(held) == 2 and codes is not None and codes.dtype == np.int8:
                node.input[place] += "::unsigned"
                weights.append(
                    numpy_helper.from_array(np.asarray(codes + np.int16(128), np.uint8), node.input[place])
                )
    return rebuild_model(layer, nodes, layer.topology.outputs, weights=weights)


def _count(nodes: list[Node], op: str) -> int:
    return sum(node.op == op for node in nodes)


def _text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return f"{value:.3g}" if isinstance(value, float) else str(value)[:40]
