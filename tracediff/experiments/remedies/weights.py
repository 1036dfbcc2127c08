"""Remedies for an operator's weights and bias."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tracediff.backends.session import SEVEN_BIT_REACH, can_saturate
from tracediff.base.arrays import Array
from tracediff.base.metrics import channel_rows, energy
from tracediff.experiments.formats import FLOAT, Format
from tracediff.experiments.layers import Layers
from tracediff.experiments.parts import UNBOUNDED, Operator
from tracediff.experiments.plan import Bias, FloatInput, Gain, Plan, Weights
from tracediff.graph.ops import LINEAR_OPS
from tracediff.graph.quantized import BIAS, WEIGHTS

DAMAGE_DB = 6.0  # a tensor that a remedy improves by this much was damaged, not just rounded

_KEEPS_OFFSET = ("Flatten", "Identity", "Reshape", "Squeeze", "Resize")
_EXACT_DB = 60.0
_LOST_BIAS_DB = 12.0  # quantizers correct biases on purpose, but by less than this
_LEAST_CENTRING_SAMPLES = 6
_SMALLEST_BLOCK = 16  # that MatMulNBits takes


def requantize(layers: Layers, plan: Plan, operator: Operator, index: int, **changes: object) -> Plan:
    """Quantize a parameter from the float model as it is quantized now, but per channel and with any `changes`."""
    form = layers.format(plan, operator, index)
    is_allowed = layers.allows_channel_scales or layers.is_dynamic(layers.find_layer(operator.name))
    if form.bits and not form.block_size and operator.has_channels(index) and is_allowed:
        form = replace(form, axis=operator.axis)
    return Plan([Weights(operator.name, index, replace(form, **changes))] if form.can_fit else [])  # type: ignore[arg-type]


def restore_weights(layers: Layers, plan: Plan, operator: Operator, least_db: float) -> Plan:
    """Quantize the float weights again. The bias too, since it may have been changed to suit the old weights."""
    new = Plan(edit for index in operator.known for edit in requantize(layers, plan, operator, index))
    for edit in new.select(Weights):
        is_same = operator.is_rebuilt and edit.format == layers.format(plan, operator, edit.index)
        if not is_same and (edit.index != BIAS or operator.is_rebuilt):
            before = layers.measure(plan, operator, edit.index)
            if before < _EXACT_DB and layers.measure(plan | new, operator, edit.index) > before + least_db:
                return new
    return Plan()


def narrow_weights(layers: Layers, plan: Plan, operator: Operator, least_db: float) -> Plan:
    """Quantize int8 weights to 7 bits, except in depthwise kernels, which widen first and cannot saturate."""
    if not (layers.may_saturate and operator.axis is not None and WEIGHTS in operator.parameters):
        return Plan()
    if _is_narrow(plan, operator) is not False or (operator.is_depthwise and not operator.is_rebuilt):
        return Plan()
    return requantize(layers, plan, operator, WEIGHTS, is_narrow=True)


def widen_weights(
    layers: Layers, plan: Plan, operator: Operator, least_db: float, is_depthwise: bool
) -> Plan:
    """Give 7-bit weights their eighth bit: all where this CPU cannot saturate, and otherwise the depthwise ones."""
    if not (operator.is_linear and not operator.is_rebuilt and layers.has_narrow_weights):
        return Plan()
    if is_depthwise != can_saturate(layers.paired.sides.candidate.info.runtime):
        return Plan()
    if (is_depthwise and not operator.is_depthwise) or not _is_narrow(plan, operator):
        return Plan()
    return requantize(layers, plan, operator, WEIGHTS, is_narrow=False)


def _is_narrow(plan: Plan, operator: Operator) -> bool | None:
    """Whether the weights have 7 bits; None unless they are int8."""
    if edit := plan.get(Weights, operator.name, WEIGHTS):
        return edit.format.is_narrow if edit.format.dtype == "int8" else None
    return reach <= SEVEN_BIT_REACH if (reach := operator.parameters[WEIGHTS].reach) else None


def give_8_bits(layers: Layers, plan: Plan, operator: Operator, least_db: float) -> Plan:
    forms = _list_small_formats(layers, plan, operator).items()
    return Plan(
        Weights(operator.name, index, replace(form, dtype=f"{form.dtype[:-1]}8")) for index, form in forms
    )


def halve_blocks(layers: Layers, plan: Plan, operator: Operator, least_db: float) -> Plan:
    return Plan(
        Weights(operator.name, index, replace(form, block_size=form.block_size // 2))
        for index, form in _list_small_formats(layers, plan, operator).items()
        if form.block_size >= 2 * _SMALLEST_BLOCK
    )


def _list_small_formats(layers: Layers, plan: Plan, operator: Operator) -> dict[int, Format]:
    """List the formats of the weights that have under 8 bits."""
    small = (index for index in operator.known if Format.of(operator.parameters[index].params).bits in (2, 4))
    forms = {index: layers.format(plan, operator, index) for index in small}
    return {index: form for index, form in forms.items() if form.bits < 8}


def stop_rounding_input(layers: Layers, plan: Plan, operator: Operator, least_db: float, dtype: str) -> Plan:
    """Have a dynamic layer compute in float. Its weights are stored as integers, which keeps the file small."""
    layer = layers.find_layer(operator.name)
    if not (operator.is_rebuilt and operator.is_linear and layers.is_dynamic(layer)) or plan.get(
        FloatInput, layer
    ):
        return Plan()
    return Plan([FloatInput(layer), Weights(operator.name, WEIGHTS, Format(dtype, True, operator.axis))])


def stop_rounding_blocks(layers: Layers, plan: Plan, layer: str, least_db: float) -> Plan:
    return Plan(
        [FloatInput(layer)] if layers.rounds_blocks(layer) and not plan.get(FloatInput, layer) else []
    )


def restore_bias(layers: Layers, plan: Plan, operator: Operator, least_db: float) -> Plan:
    has_bias = BIAS in operator.known and (operator.op in LINEAR_OPS or "Norm" in operator.op)
    if not has_bias or plan.get(Weights, operator.name, BIAS):
        return Plan()
    is_wrong = layers.measure(plan, operator, BIAS) < (_LOST_BIAS_DB if least_db >= DAMAGE_DB else _EXACT_DB)
    return requantize(layers, plan, operator, BIAS) if is_wrong else Plan()


def correct_bias(layers: Layers, plan: Plan, operator: Operator, least_db: float) -> Plan:
    """Take out the shift of each channel's mean, which is its weights' error times the mean input."""
    if operator.op not in ("Conv", "Gemm") or not (operator.is_linear and BIAS in operator.known):
        return Plan()
    if layers.format(plan, operator, WEIGHTS).dtype == FLOAT or not (channels := layers.channels(operator)):
        return Plan()
    gain = next((np.array(gain.factors) for gain in plan.select(Gain) if operator.name in gain.readers), 1)
    spread, axis = operator.per_input((channels.mean * gain).astype(np.float32)), operator.axis or 0
    bias = layers.encode(plan, operator, BIAS).values
    if spread is None or bias.size != operator.parameters[WEIGHTS].shape[axis]:
        return Plan()
    lost = (layers.exact(plan, operator, WEIGHTS) - layers.encode(plan, operator, WEIGHTS).values) * spread
    values = layers.exact(plan, operator, BIAS) + channel_rows(lost, axis).sum(axis=1, dtype=np.float32)
    return _set_bias(layers, plan, operator, BIAS, values) if energy(values - bias) else Plan()


def centre_outputs(layers: Layers, plan: Plan, errors: Mapping[str, Array]) -> Plan:
    """Correct the last biases for a consistent offset of the outputs. `errors` are by sample and channel."""
    found = Plan()
    for tensor, by_sample in errors.items():
        if (last := find_last_bias(layers, tensor)) and len(by_sample) >= _LEAST_CENTRING_SAMPLES:
            bias, mean = layers.encode(plan, *last).values, by_sample.mean(axis=0)
            # Part of any mean is chance, and that part would be an error on other samples.
            lasting = 1 - by_sample.var(axis=0, ddof=1).sum() / len(by_sample) / (energy(mean) or np.inf)
            if lasting > 0.5 and bias.size == mean.size:
                found |= _set_bias(layers, plan, *last, bias - lasting * mean.reshape(bias.shape))
    return found


def find_last_bias(layers: Layers, output: str) -> tuple[Operator, int] | None:
    tensor = layers.float_model.topology.origin(output, _KEEPS_OFFSET)
    for operator in layers.list_operators([layers.find_layer(tensor)]):
        is_last = operator.nodes and tensor in operator.nodes[-1].outputs and not operator.is_rebuilt
        if is_last and operator.bounds == UNBOUNDED:
            indices = operator.parameters if operator.op == "Add" else [] if operator.axis is None else [BIAS]
            return next(((operator, index) for index in indices if index in operator.parameters), None)
    return None


def _set_bias(layers: Layers, plan: Plan, operator: Operator, index: int, values: Array) -> Plan:
    form = layers.format(plan, operator, index)
    is_valid = form.can_fit and np.isfinite(values).all()
    return Plan([Bias(operator.name, index, form, tuple(values.ravel().tolist()))] if is_valid else [])
