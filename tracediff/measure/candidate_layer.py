"""One layer as the candidate's own model has it: its nodes, weights and bias."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from tracediff.backends.float_model import compute_constant
from tracediff.backends.options import plain_options
from tracediff.backends.session import Session
from tracediff.base import thresholds
from tracediff.base.arrays import Array
from tracediff.base.errors import TracediffError
from tracediff.base.layout import align_to_shape
from tracediff.base.levels import QuantParams
from tracediff.base.metrics import energy, measure, remove_gain, snr_between
from tracediff.graph.emulation import prevent_saturation
from tracediff.graph.model import Model
from tracediff.graph.ops import CONVERSIONS, LINEAR_OPS, MOVES, QUANTIZE, float_op
from tracediff.graph.quantized import BIAS, QuantizedGraph, ReadStored, StoredValue
from tracediff.graph.rewrite import extract_part, remove_inner_quantizers
from tracediff.graph.topology import Node, Topology
from tracediff.measure.paired_traces import PairedTraces
from tracediff.measure.sample_chunk import LayerValues

_WITH_BIAS = LINEAR_OPS - {"MatMul"}
# The constants of these are no weights.
_UNWEIGHTED = MOVES | {"Add", "Sub", "Mul", "Div", "Pow", "Where", "Min", "Max", "Concat", "Expand"}
_COMPARED_VALUES, _MOST_EXAMINED_VALUES = 100_000, 2_000_000
_MOST_JOINED = 3


@dataclass(frozen=True)
class StoredWeights:
    """A layer's weights or bias in the float model and in the candidate, with output channels on `axis`."""

    name: str
    original: Array
    stored: Array
    params: QuantParams | None
    axis: int
    reach: float = 0.0  # the largest code
    is_rescaled: bool = False  # into the original's units, so that `params` has other ones

    @cached_property
    def rows(self) -> tuple[Array, Array]:
        """Both, with a row for each output channel. Of a huge matrix, some channels stand for the rest."""
        every = slice(None, None, self.original.size // _MOST_EXAMINED_VALUES + 1)
        first, second = (np.moveaxis(values, self.axis, 0)[every] for values in (self.original, self.stored))
        return first.reshape(len(first), -1), second.reshape(len(first), -1)

    @cached_property
    def snr_db(self) -> float:
        return snr_between(*self.rows)

    @property
    def has_one_scale(self) -> bool:
        return self.params is not None and self.params.scale.size == self.params.zero_point.size == 1

    @cached_property
    def is_rounded(self) -> bool:
        """Whether rounding and clipping could have made the stored values from the original ones."""
        if self.snr_db > thresholds.ROUNDED_WEIGHTS_DB or (self.params and not self.params.code_range):
            return self.snr_db > thresholds.UNRELATED_DB  # a narrow float type; 4 bits leave under 20 dB
        original, stored = self.rows if self.original.ndim > 1 else (self.original[None], self.stored[None])
        if self.params and not self.is_rescaled:
            step = float(np.sqrt(np.mean(np.square(self.params.scale, dtype=float))))
        else:  # zero is a level, so no step is larger than a row's smallest value
            smallest = np.abs(stored).min(axis=1, where=stored != 0, initial=np.inf)
            step = float(np.sqrt(np.mean(np.square(smallest[np.isfinite(smallest)], dtype=float))))
        error = stored - original.clip(stored.min(axis=1, keepdims=True), stored.max(axis=1, keepdims=True))
        return not energy(error) > error.size * step**2

    @property
    def is_unrelated(self) -> bool:
        """Whether neither rounding nor a wrong scale explains the stored values."""
        if self.is_rounded:
            return False
        unscaled = remove_gain(self.original, self.stored, self.axis)
        return not replace(self, stored=unscaled, is_rescaled=True).is_rounded


class LayerWeights(ABC):
    """Sets the constants of the candidate's `nodes` against those of the float layer."""

    float_model: Model
    float_nodes: list[Node]
    nodes: list[Node]
    _folded: ClassVar[tuple[str, ...]] = ("BatchNormalization",)  # operators whose gain may be in the weights

    @property
    @abstractmethod
    def _stored(self) -> list[tuple[Node, StoredValue]]: ...

    @abstractmethod
    def _find_output_axis(self, node: Node) -> int: ...

    @abstractmethod
    def count_quantizers(self) -> int: ...

    @property
    @abstractmethod
    def is_dynamic(self) -> bool:
        """Whether the layer rounds its input as it runs."""

    @abstractmethod
    def find_dynamic_steps(self, values: Array) -> Array:
        """The steps to which it would round this input."""

    @cached_property
    def _has_folded_gain(self) -> bool:
        return any(_count(self.float_nodes, op) > _count(self.nodes, op) for op in self._folded)

    @cached_property
    def weights(self) -> list[StoredWeights]:
        """Pair each of the float layer's weights with the stored ones of its shape that are most like it."""
        options = [
            (_find_likeness(original, values), node, name, (number, part), (original, values))
            for node, name, original in self._list_float_weights()
            for number, (twin, held) in enumerate(self._stored)
            if original.ndim > 1 or float_op(twin.op) == node.op
            for whole in self._orient(node, twin, held.values)
            for part, values in enumerate(_split_like(original, whole))
        ]
        found, taken = dict[str, StoredWeights](), set[tuple[int, int]]()
        for _, node, name, place, values in sorted(options, key=lambda option: -option[0]):
            if name not in found and place not in taken:
                taken.add(place)
                found[name] = self._pair_weights(node, name, *values, self._stored[place[0]][1])
        return list(found.values())

    def _orient(self, node: Node, twin: Node, values: Array) -> list[Array]:
        """Converters transpose a matrix as they swap Gemm and MatMul. Any other transposition is a fault."""
        if values.ndim != 2 or not LINEAR_OPS.issuperset([node.op, float_op(twin.op)]):
            return [values, values.T]
        axes = QuantizedGraph(self.float_model).output_axis(node), self._find_output_axis(twin)
        return [values if axes[0] == axes[1] else values.T]

    def _list_float_weights(self) -> Iterator[tuple[Node, str, Array]]:
        for node in (node for node in self.float_nodes if node.op not in _UNWEIGHTED):
            learns_vectors = "Norm" in node.op or node.op in ("PRelu", "MatMul")
            for name in node.inputs[: BIAS if node.op in _WITH_BIAS else None]:
                read = compute_constant if node.op in LINEAR_OPS else Model.constant
                values = read(self.float_model, name)
                if values is None or values.dtype.kind != "f" or values.size < 2:
                    continue
                if values.ndim > 1 or learns_vectors:
                    yield node, name, values

    def _pair_weights(
        self, node: Node, name: str, original: Array, values: Array, held: StoredValue
    ) -> StoredWeights:
        axis = QuantizedGraph(self.float_model).output_axis(node) if original.ndim > 1 else 0
        is_rescaled = node.op in LINEAR_OPS and (
            self._has_folded_gain or any(n.op.endswith("Integer") for n in self.nodes)
        )
        reach = float(max(values.max(), -values.min()) / held.params.scale.max()) if held.params else 0.0
        if is_rescaled:
            values = remove_gain(original, values, axis)  # another node holds that gain
        return StoredWeights(
            name, original, values.astype(original.dtype, copy=False), held.params, axis, reach, is_rescaled
        )

    def find_bias(self) -> StoredWeights | None:
        """Find a Conv's or a Gemm's bias. Where the candidate has none, it is zero."""
        name = next((n.inputs[BIAS] for n in self.float_nodes if n.op in _WITH_BIAS and n.inputs[BIAS:]), "")
        if (original := self.float_model.constant(name)) is None:
            return None
        fitting = (held for _, held in self._stored if held.values.shape == original.shape)
        held = next(fitting, StoredValue(0 * original))
        return StoredWeights(name, original, held.values.astype(original.dtype), held.params, 0)


class CandidateLayer(LayerWeights):
    def __init__(self, paired: PairedTraces, float_model: Model, model: Model, tensor: str) -> None:
        self._paired, self._tensor, self._target = paired, tensor, paired.setup.pairs[tensor].candidate_tensor
        self.float_model, self.model, self.graph = float_model, model, QuantizedGraph(model)
        self.float_nodes = paired.setup.nodes(tensor)
        self.nodes, self._sources = model.topology.upstream([self._target], paired.setup.candidate_cuts)

    def run_unfused(self, samples: list[LayerValues], is_rounded: bool = True) -> list[Array] | None:
        """Run the nodes one by one, on the inputs that the layer really had. Unless it `is_rounded`, skip its Q/DQ."""
        sides, target, sources = self._paired.sides, self._target, self._sources
        info, declared = sides.candidate.info, self.graph.activation_params
        if not sources or not samples[0].stored.keys() >= set(sources) or info.holds_real_values:
            return None
        for name in {*sources, target} & declared.keys() & info.quantizations.keys():
            if not np.array_equal(declared[name].scale, info.quantizations[name].scale):
                return None  # the runtime merged two quantizers, so these codes are not the model's
        try:
            part = extract_part(
                self.model, [target], {name: samples[0].stored[name].dtype for name in sources}
            )
            part = part if is_rounded else remove_inner_quantizers(part)
            session = Session(prevent_saturation(part), plain_options(sides.options, "none"))
            results = [sides.candidate.real(target, session.run(values.stored)[target]) for values in samples]
        except TracediffError:
            return None  # an operator or a type that only the deployed provider has
        order = self._paired.setup.orders.get(self._tensor)
        aligned = (align_to_shape(r, v.unscaled.shape, order) for r, v in zip(results, samples, strict=True))
        return [result for result in aligned if result is not None]

    @cached_property
    def _stored(self) -> list[tuple[Node, StoredValue]]:
        computing = (n for n in self.nodes if n.op not in CONVERSIONS and self.model.topology.operands(n))
        return [(node, held) for node in computing for held in self.graph.stored_operands(node)]

    def _find_output_axis(self, node: Node) -> int:
        return self.graph.output_axis(node)

    def count_quantizers(self) -> int:
        return _count(self.nodes, QUANTIZE)

    @property
    def is_dynamic(self) -> bool:
        is_whole = any(node.op in ("DynamicQuantizeLinear", "DynamicQuantizeMatMul") for node in self.nodes)
        return is_whole or bool(self.rounded_block_size)

    @property
    def rounded_block_size(self) -> int:
        """How many of the input's values share a step, where `accuracy_level` has them rounded; or else 0."""
        rounding = filter(self.graph.rounds_blocks, self.nodes)
        return next((self.model.attributes(node)["block_size"] for node in rounding), 0)

    def find_dynamic_steps(self, values: Array) -> Array:
        if not (size := self.rounded_block_size):
            return _find_dynamic_steps(values, None)
        peaks = np.maximum.reduceat(np.abs(values), np.arange(0, values.shape[-1], size), -1)
        return (
            np.where(peaks > 0, peaks / 127, 1).astype(values.dtype).repeat(size, -1)[..., : values.shape[-1]]
        )


class ConvertedLayer(LayerWeights):
    """A layer of a model in another format, whose converter folds any constant factor into the weights."""

    _folded = ("BatchNormalization", "Mul", "Div", "HardSigmoid")

    def __init__(self, paired: PairedTraces, float_model: Model, read: ReadStored, tensor: str) -> None:
        setup, topology = paired.setup, paired.sides.candidate.info.topology or Topology((), (), ())
        self.float_model, self.float_nodes, self._read = float_model, setup.nodes(tensor), read
        self._is_xnnpack = paired.sides.candidate.info.runtime.get("provider") == "XNNPACK"
        self._coded = paired.sides.candidate.info.quantizations
        self.nodes = topology.upstream([setup.pairs[tensor].candidate_tensor], setup.candidate_cuts)[0]

    @cached_property
    def _stored(self) -> list[tuple[Node, StoredValue]]:
        return [(node, held) for node in self.nodes for held in self._read(node)]

    def _find_output_axis(self, node: Node) -> int:
        return 0 if node.op == "Gemm" else -1

    def count_quantizers(self) -> int:
        return sum(node.outputs[0] in self._coded for node in self.nodes)

    @cached_property
    def _dynamic_weights(self) -> list[Array]:
        return [
            held.values
            for node, held in self._stored
            if node.op in LINEAR_OPS and held.params and node.outputs[0] not in self._coded
        ]

    @property
    def is_dynamic(self) -> bool:
        return bool(self._dynamic_weights)

    def find_dynamic_steps(self, values: Array) -> Array:
        """TFLite gives a step to each row of a matrix, and to each image. XNNPACK takes a 1x1 Conv for a matrix."""
        weights = self._dynamic_weights[0]
        if self._is_xnnpack and weights.shape[2:] == (1, 1) and values.ndim == 4:
            return _find_dynamic_steps(values, (-1 if self.float_model.topology.is_channels_last else 1,))
        has_rows = weights.ndim == 2 and values.shape[-1] in weights.shape
        return _find_dynamic_steps(values, (-1,) if has_rows else tuple(range(1, values.ndim)))


def read_layer_weights(paired: PairedTraces, float_model: Model, tensor: str) -> LayerWeights | None:
    """None if the candidate's model is not at hand."""
    model, read = paired.sides.candidate_model, paired.sides.candidate.read_stored
    if model:
        return CandidateLayer(paired, float_model, model, tensor)
    return ConvertedLayer(paired, float_model, read, tensor) if read else None


def _find_dynamic_steps(values: Array, axes: tuple[int, ...] | None) -> Array:
    """256 levels between the extremes."""
    span = values.max(axes, keepdims=True, initial=0) - values.min(axes, keepdims=True, initial=0)
    return np.where(span > 0, span / 255, 1).astype(values.dtype)


def _split_like(original: Array, stored: Array) -> list[Array]:
    """Fusion joins matrices side by side, as Attention does with those of its query, key and value."""
    if stored.shape == original.shape:
        return [stored]
    if not (stored.ndim == original.ndim == 2 and len(stored) == len(original)):
        return []
    count, rest = divmod(stored.shape[1], original.shape[1])
    return [] if rest or not 1 < count <= _MOST_JOINED else np.hsplit(stored, count)


def _find_likeness(original: Array, stored: Array) -> float:
    every = original.size // _COMPARED_VALUES + 1
    return abs(measure(original.flat[::every], stored.flat[::every]).cosine)


def _count(nodes: list[Node], op: str) -> int:
    return sum(node.op == op for node in nodes)
