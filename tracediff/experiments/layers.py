"""One view of how a candidate is quantized, under the float model's names. Remedies read nothing else of it."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from tracediff.backends.float_model import compute_constant
from tracediff.backends.session import SEVEN_BIT_REACH, can_saturate
from tracediff.base.arrays import Array
from tracediff.base.levels import QuantParams
from tracediff.base.metrics import by_channel, snr_between
from tracediff.experiments.calibration import CalibrationData, ChannelData, QuantileSketch
from tracediff.experiments.formats import Conventions, Format
from tracediff.experiments.parts import (
    Encoded,
    Operator,
    Parameter,
    Quantizer,
    SharedScale,
)
from tracediff.experiments.plan import Bias, Edit, Floor, Gain, InFloat, Plan, Range, Restore, Weights
from tracediff.graph.model import Model
from tracediff.graph.ops import LINEAR_OPS, TABLE_OPS, WEIGHTED_OPS
from tracediff.graph.quantized import WEIGHTS
from tracediff.graph.topology import Node
from tracediff.measure.candidate_layer import LayerWeights, StoredWeights
from tracediff.measure.paired_traces import PairedTraces

_MEASURED_WEIGHTS = 50_000


class Layers:
    """This class serves a dump, of which little is known. Its subclasses read a model.

    Where a method takes `layers`, None stands for the whole model.
    """

    tool = "quantize_static"  # the function of onnxruntime that makes such a model
    weighted: Sequence[str] = ()  # the layers with quantized weights
    has_integer_operators = False  # in the QOperator format

    def __init__(self, paired: PairedTraces, float_model: Model, samples: Sequence[int]) -> None:
        """Only these `samples` are used to calibrate."""
        self.paired, self.setup, self.float_model, self.samples = paired, paired.setup, float_model, samples
        self._calibration: dict[SharedScale, CalibrationData | None] = {}
        self._rebuilt: dict[str, list[Operator]] = {}
        self._encoded = defaultdict[object, dict[object, Encoded]](dict)
        self._snrs: dict[object, float] = {}

    def is_quantized(self, layer: str) -> bool:
        return False

    def is_dynamic(self, layer: str) -> bool:
        """Whether the layer rounds its input at run time."""
        return False

    def rounds_blocks(self, layer: str) -> bool:
        """Whether it has block-wise weights, and rounds its input too."""
        return False

    def add_copies(self, layers: Collection[str]) -> list[str]:
        """Add the layers that only hand on these ones' codes, and so share their scale."""
        return list(layers)

    def add_readers(self, layers: Collection[str]) -> set[str]:
        """Add what must be in float too, for these layers' results to be rounded no more."""
        return set(layers)

    def list_nodes(self, layers: Collection[str]) -> list[Node]:
        """List the float nodes of these layers that a quantizer would quantize, under the names that it looks for."""
        quantized = filter(self.is_quantized, self.setup.in_graph_order(layers))
        return list(dict.fromkeys(node for name in quantized for node in self.setup.computing_nodes(name)))

    def list_scales(self, layers: Collection[str] | None = None) -> list[SharedScale]:
        return []

    def list_operators(self, layers: Collection[str] | None = None) -> list[Operator]:
        return [operator for name in self.list_layers(layers) for operator in self.list_rebuilt(name)]

    def list_neighbours(self, quantizers: Iterable[str]) -> tuple[list[Operator], list[Operator]]:
        """List the operators that write these quantizers, and all that write or read them."""
        return [], []

    def find_operator(self, name: str) -> Operator:
        return next(
            operator for operator in self.list_rebuilt(self.find_layer(name)) if operator.name == name
        )

    def list_layers(self, layers: Collection[str] | None = None) -> list[str]:
        return list(self.setup.pairs) if layers is None else self.setup.in_graph_order(layers)

    def read_weights(self, layer: str) -> LayerWeights | None:
        """Read the quantized weights of a layer that has to be rebuilt to change them."""
        return None

    @cached_property
    def equalized(self) -> Mapping[str, Array]:
        """For some tensors, the gains per channel that the candidate's own weights apply and undo."""
        return {}

    @cached_property
    def decoder(self) -> list[str]:
        """The layers after the last ones with weights."""
        topology = self.setup.topology
        last = [node.outputs[0] for node in topology.nodes if self._is_trained(node)]
        before, after = set(topology.upstream(last, ())[0]), topology.downstream(last)
        return [
            name
            for name in self.setup.in_graph_order(after)
            if before.isdisjoint(self.setup.computing_nodes(name))
        ]

    def _is_trained(self, node: Node) -> bool:
        """Weights that count 0, 1, 2 are a formula, as in the Conv with which YOLOv8 averages its bins."""
        if node.op not in LINEAR_OPS:
            is_table = node.op in TABLE_OPS and node.inputs[0] in self.float_model.stored
            return is_table or node.op in WEIGHTED_OPS
        held = self.float_model.stored.get(node.input(WEIGHTS))
        if held is None or math.prod(held.dims) > max(held.dims, default=1):
            return True
        return not np.array_equal(
            read_constant(self.float_model, node.inputs[WEIGHTS]).ravel(), range(max(held.dims))
        )

    def measure_parts(self, output: str) -> dict[str, int]:
        """Give the tensors that an output's Concat joins, each with its length."""
        concat = self.setup.topology.producers[output]
        return {
            name: self.setup.shapes[name][self.float_model.attributes(concat)["axis"]]
            for name in concat.inputs
        }

    @cached_property
    def quantizers(self) -> dict[str, Quantizer]:
        return {quantizer.name: quantizer for scale in self.list_scales() for quantizer in scale}

    @cached_property
    def conventions(self) -> Conventions:
        return Conventions.of([quantizer.written for quantizer in self.quantizers.values()])

    @property
    def allows_channel_scales(self) -> bool:
        """Hardware that needs powers of two has one shift for each tensor."""
        return not self.conventions.powers_of_two

    @property
    def may_saturate(self) -> bool:
        """Whether this CPU's integer kernels can. Any provider may leave nodes to them."""
        return can_saturate(self.paired.sides.candidate.info.runtime, is_left_to_cpu=True)

    @cached_property
    def has_narrow_weights(self) -> bool:
        """Whether the int8 weights have 7 bits. One layer's may only be damaged, so several are read."""
        operators = self.list_operators(self.weighted[:: len(self.weighted) // 16 + 1])
        weights = (held for o in operators for index, held in o.parameters.items() if o.has_channels(index))
        reaches = [held.reach for held in weights if held.reach]
        return bool(reaches) and float(np.quantile(reaches, 0.75)) <= SEVEN_BIT_REACH

    def find_layer(self, name: str) -> str:
        """Find the layer that holds a plan's tensor."""
        return self._owners.get(name, name)

    @cached_property
    def _owners(self) -> dict[str, str]:
        nodes = ((layer, node) for layer in self.setup.pairs for node in self.setup.nodes(layer))
        return {name: layer for layer, node in nodes for name in node.outputs if name not in self.setup.pairs}

    def label(self, name: str) -> str:
        """Name a plan's tensor for the user: as the float model does, or else by its layer."""
        return name if name in self.setup.topology.activations else self.find_layer(name)

    def list_changed(self, plan: Plan) -> list[str]:
        return self.setup.in_graph_order({self.find_layer(edit.tensor) for edit in plan})

    def is_replaced(self, plan: Plan, operator: Operator) -> bool:
        """Whether the plan takes this operator's layer from the float model."""
        layer = self.find_layer(operator.name)
        return bool(plan.get(InFloat, layer) or plan.get(Restore, layer))

    def has_setting(self, edit: Edit) -> bool:
        """Whether the user's quantizer could be told to make this edit."""
        op = self.setup.topology.op(edit.tensor)
        if isinstance(edit, Range):  # a Softmax's range is 0 to 1, whatever the data
            return op != "Softmax" or edit.dtype != self.quantizers[edit.tensor].written.dtype
        return not isinstance(edit, Weights) or op not in TABLE_OPS

    def list_rebuilt(self, layer: str) -> list[Operator]:
        """List the float nodes of a layer whose quantized weights cannot be edited in place."""
        if layer not in self._rebuilt and layer in self.setup.pairs:
            is_rescaled = not self.setup.rescaled.isdisjoint([layer, *self.setup.sources[layer]])
            is_plain = (
                layer in self.weighted and not is_rescaled and self.setup.topology.op(layer) not in TABLE_OPS
            )
            weights = self.read_weights(layer) if is_plain else None
            self._rebuilt[layer] = list(self._read_rebuilt(layer, weights)) if weights else []
        return self._rebuilt.get(layer, [])

    def _read_rebuilt(self, layer: str, weights: LayerWeights) -> Iterator[Operator]:
        quantized = {held.name: held for held in weights.weights if held.original.ndim > 1}
        for node in self.setup.computing_nodes(layer):
            found = {at: quantized[name] for at, name in enumerate(node.inputs) if name in quantized}
            parameters = {
                at: self._describe(layer, held, held.params) for at, held in found.items() if held.params
            }
            if parameters and node.op not in TABLE_OPS:
                first, groups = found[min(found)], self.float_model.attributes(node).get("group", 1)
                axis = first.axis % first.original.ndim
                yield Operator(
                    node.outputs[0],
                    node.op,
                    node.inputs[0],
                    (node,),
                    parameters,
                    axis,
                    groups,
                    is_rebuilt=True,
                )

    def _describe(self, layer: str, held: StoredWeights, params: QuantParams) -> Parameter:
        """Take the weights to be the float ones in the candidate's format, but in the float model's layout."""
        form, axis = Format.of(params), held.axis % held.original.ndim
        form = replace(
            form,
            axis=int(not axis) if form.block_size else form.axis if form.axis is None else axis,
            is_symmetric=form.is_symmetric or self.is_dynamic(layer),  # ConvInteger takes one zero point
            is_narrow=form.dtype == "int8" and round(held.reach) <= SEVEN_BIT_REACH,
        )
        params = form.fit(held.original) if form.can_fit else params
        read = partial(read_constant, self.float_model, held.name)
        return Parameter(held.original.shape, held.original.dtype, params, partial(read, params), read)

    def format(self, plan: Plan, operator: Operator, index: int) -> Format:
        """How a parameter is quantized under `plan`."""
        if edit := plan.get(Weights, operator.name, index):
            return edit.format
        form = Format.of(operator.parameters[index].params)
        is_narrow = form.dtype == "int8" and operator.has_channels(index) and self.has_narrow_weights
        is_power_of_two = bool(form.bits) and not form.block_size and self.conventions.powers_of_two
        return replace(form, is_narrow=is_narrow, is_power_of_two=is_power_of_two)

    def exact(self, plan: Plan, operator: Operator, index: int) -> Array:
        """What a parameter would be without quantization; or as it is stored, where the float model does not tell."""
        held = operator.parameters[index]
        if held.read_exact is None:
            return held.read_stored()
        values = held.read_exact()
        if operator.is_linear:
            values = operator.rescale(
                values, index, *map(self.equalized.get, (operator.source, operator.name))
            )
        for gain in _list_gains(plan, operator):
            factors = np.array(gain.factors, np.float32)
            sides = (None, factors) if gain.writer == operator.name else (factors, None)
            values = operator.rescale(values, index, *sides)
        return values

    def encode(self, plan: Plan, operator: Operator, index: int) -> Encoded:
        """Quantize a parameter that `plan` changes. An int32 bias stays real, since its layer sets its scale."""
        held, edit = operator.parameters[index], plan.get(Weights, operator.name, index)
        if edit is None:
            return Encoded(held.read_stored())
        recent, key = self._encoded[edit.key], (edit, *_list_gains(plan, operator))
        encoded = recent.pop(key, None) or self._encode(edit, self.exact(plan, operator, index), held)
        recent[key] = encoded
        if len(recent) > 2:  # the best model's and a trial's
            del recent[next(iter(recent))]
        return encoded

    def _encode(self, edit: Weights, values: Array, held: Parameter) -> Encoded:
        if isinstance(edit, Bias):
            values = np.array(edit.values, np.float32).reshape(held.shape)
        elif isinstance(edit, Floor):
            values = np.asarray(np.maximum(values, values.dtype.type(edit.least)))
        if edit.format.bits in (0, 32):
            return Encoded(values if edit.format.bits else values.astype(held.dtype, copy=False))
        params = edit.format.fit(values)
        return Encoded.of(values, replace(params, scale=params.scale.astype(held.dtype).astype(np.float32)))

    def measure(self, plan: Plan, operator: Operator, index: int) -> float:
        """Measure the SNR of a parameter under `plan`."""
        held, edit = operator.parameters[index], plan.get(Weights, operator.name, index)
        if (key := (operator, index, edit, *_list_gains(plan, operator))) not in self._snrs:
            exact = self.exact(plan, operator, index)
            # Of large weights, some of each output channel's stand for the rest.
            every = slice(None, None, exact.size // _MEASURED_WEIGHTS | 1)
            part = (
                ((every,) if operator.axis else (slice(None), every))
                if operator.is_linear and index == WEIGHTS
                else ...
            )
            if edit and type(edit) is Weights and edit.format.bits == 8 and not edit.format.block_size:
                self._snrs[key] = snr_between(exact[part], edit.format.fit(exact).round(exact[part]))
            else:
                stored = self.encode(plan, operator, index).values if edit else held.read_stored()
                self._snrs[key] = snr_between(exact[part], stored[part])
        return self._snrs[key]

    def list_calibrated(self, layers: Collection[str] | None = None) -> list[SharedScale]:
        """List the scales, after one pass over the samples has gathered their values."""
        scales = self.list_scales(layers)
        missing = [scale for scale in scales if scale not in self._calibration]
        sketches = {quantizer.tensor: QuantileSketch() for scale in missing for quantizer in scale}
        for name, values in self._observe(sketches):
            sketches[name].add(values)
        for scale in missing:
            self._calibration[scale] = CalibrationData.of((sketches[q.tensor], q.useful) for q in scale)
        return scales

    def calibration(self, scale: SharedScale) -> CalibrationData | None:
        """The values of a scale that `list_calibrated` gave; None if the float model has no such tensor."""
        return self._calibration[scale]

    def channels(self, operator: Operator) -> ChannelData | None:
        """What each input channel of a linear operator holds in the float model."""
        data = self._channels.get(operator.source)
        return data if data and data.is_even else None

    @cached_property
    def _channels(self) -> dict[str, ChannelData]:
        linear = (operator for operator in self.list_operators() if operator.is_linear)
        axes, found = {o.source: 1 if "Conv" in o.op else -1 for o in linear}, dict[str, ChannelData]()
        for name, values in self._observe(axes):
            if values.size:
                found.setdefault(name, ChannelData()).add(by_channel(values, axes[name]))
        return found

    def _observe(self, tensors: Iterable[str]) -> Iterator[tuple[str, Array]]:
        """Yield those of the tensors that the reference has, sample by sample, in the candidate's units."""
        sides, pairs = self.paired.sides, self.setup.pairs
        held = {pairs[name].reference_tensor if name in pairs else name: name for name in tensors}
        names = [name for name in sides.reference.names if name in held]
        stream = sides.reference.stream(names, sides.options.max_memory, "Calibrating", self.samples)
        for _, chunk, found in stream if names else ():
            for name, values in ((held[own], found[own]) for own in chunk):
                yield name, self._equalize(name, values)

    def _equalize(self, tensor: str, values: Array) -> Array:
        gain, cube = self.equalized.get(tensor), by_channel(values, self.setup.topology.channel_axis(tensor))
        if gain is None or gain.size != cube.shape[1]:
            return values
        return (cube * gain[:, None]).reshape(values.shape)


def _list_gains(plan: Plan, operator: Operator) -> list[Gain]:
    return [gain for gain in plan.select(Gain) if operator.name in (*gain.readers, gain.writer)]


def read_constant(model: Model, name: str, params: QuantParams | None = None) -> Array:
    values = np.asarray(compute_constant(model, name))
    return params.round(values) if params else values
