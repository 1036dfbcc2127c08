"""One layer as the candidate's own model has it: its nodes, weights, bias and attributes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tracediff.diff.paired_traces import PairedTraces
from tracediff.diff.result import LayerValues
from tracediff.errors import TracediffError
from tracediff.graph.model import Model
from tracediff.graph.ops import LINEAR_OPS, float_op
from tracediff.graph.quantized import BIAS, WEIGHTS, QuantizedGraph, StoredValue
from tracediff.graph.rewrite import extract_part
from tracediff.graph.topology import Node
from tracediff.numerics.gains import remove_gain
from tracediff.numerics.layout import align_to_shape
from tracediff.numerics.levels import QuantParams
from tracediff.numerics.metrics import measure
from tracediff.runners.options import plain_options
from tracediff.runners.saturation import prevent_saturation
from tracediff.runners.session import Session
from tracediff.support.arrays import Array

_WEIGHTED_OPS = LINEAR_OPS | {"Gather"}


@dataclass(frozen=True)
class StoredWeights:
    """A layer's weights or bias in the float model and in the candidate, with output channels on `axis`."""

    name: str
    original: Array
    stored: Array
    params: QuantParams | None
    axis: int


class CandidateLayer:
    def __init__(self, paired: PairedTraces, float_model: Model, model: Model, tensor: str) -> None:
        self._paired, self._tensor, self._target = paired, tensor, paired.setup.pairs[tensor].candidate_tensor
        self._float_model, self._model, self._graph = float_model, model, QuantizedGraph(model)
        self._float_nodes = paired.setup.nodes(tensor)
        cuts = {pair.candidate_tensor for pair in paired.setup.pairs.values()}
        self.nodes, self._sources = model.topology.upstream([self._target], cuts)

    def run_unfused(self, samples: list[LayerValues]) -> list[Array] | None:
        """Run the nodes one by one, on the inputs that the layer really had."""
        sides, target, sources = self._paired.sides, self._target, self._sources
        info, declared = sides.candidate.info, self._graph.activation_params
        if not sources or not samples[0].stored.keys() >= set(sources) or info.holds_real_values:
            return None
        for name in {*sources, target} & declared.keys() & info.quantizations.keys():
            if not np.array_equal(declared[name].scale, info.quantizations[name].scale):
                return None  # the runtime merged two quantizers, so these codes are not the model's
        try:
            part = extract_part(
                self._model, [target], {name: samples[0].stored[name].dtype for name in sources}
            )
            session = Session(prevent_saturation(part), plain_options(sides.options, "none"))
            results = [sides.candidate.real(target, session.run(values.stored)[target]) for values in samples]
        except TracediffError:
            return None  # an operator or a type that only the deployed provider has
        order = self._paired.setup.orders.get(self._tensor)
        aligned = (align_to_shape(r, v.unscaled.shape, order) for r, v in zip(results, samples, strict=True))
        return [result for result in aligned if result is not None]

    def find_weights(self) -> StoredWeights | None:
        is_folded = _count(self._float_nodes, "BatchNormalization") > _count(self.nodes, "BatchNormalization")
        for node in (node for node in self._float_nodes if node.op in _WEIGHTED_OPS):
            name = node.inputs[0 if node.op == "Gather" else WEIGHTS]
            if (original := self._float_model.constant(name)) is None:
                continue
            matrices = (held for held in self._stored if held.values.ndim > 1)
            options = [
                (v, held.params)
                for held in matrices
                for v in (held.values, held.values.T)
                if v.shape == original.shape
            ]
            if options:
                values, params = max(options, key=lambda option: measure(original, option[0]).cosine)
                axis = QuantizedGraph(self._float_model).output_axis(node)
                if is_folded or any(twin.op.endswith("Integer") for twin in self.nodes):
                    values = remove_gain(original, values, axis)  # another node holds that gain
                return StoredWeights(name, original, values.astype(original.dtype), params, axis)
        return None

    def find_bias(self) -> StoredWeights | None:
        """Find a Conv's or a Gemm's bias. Where the candidate has none, it is zero."""
        name = next(
            (n.inputs[BIAS] for n in self._float_nodes if n.op in _WEIGHTED_OPS and n.inputs[BIAS:]), ""
        )
        if (original := self._float_model.constant(name)) is None:
            return None
        held = next((h for h in self._stored if h.values.shape == original.shape), StoredValue(0 * original))
        return StoredWeights(name, original, held.values.astype(original.dtype), held.params, 0)

    @cached_property
    def _stored(self) -> list[StoredValue]:
        weighted = (node for node in self.nodes if float_op(node.op) in _WEIGHTED_OPS)
        return [held for node in weighted for held in self._graph.stored_operands(node)]

    def find_changed_attribute(self, surely: bool) -> str | None:
        """Describe an attribute that differs from the float layer's.

        Converters spell out defaults and renumber axes without changing anything, so those are never sure.
        """
        for node in self._float_nodes:
            twins = [twin for twin in self.nodes if float_op(twin.op) == node.op]
            if len(twins) != 1 or _count(self._float_nodes, node.op) != 1 or node.op in ("Constant", "Cast"):
                continue
            first, second = self._float_model.attributes(node), self._model.attributes(twins[0])
            keys = first.keys() & second.keys() - {"axis", "axes"} if surely else first.keys() | second.keys()
            for key in sorted(keys):
                before, after = (_text(side.get(key, "the default")) for side in (first, second))
                if before != after:
                    return f"{node.op}'s {key} is {before} in the reference and {after} in the candidate"
        return None


def _count(nodes: list[Node], op: str) -> int:
    return sum(node.op == op for node in nodes)


def _text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return f"{value:.3g}" if isinstance(value, float) else str(value)[:40]
