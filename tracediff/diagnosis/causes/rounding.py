"""Tests for error that rounding explains: healthy, or with a step that is too coarse."""

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array, Tensors, is_numeric
from tracediff.base.metrics import energy, snr_db
from tracediff.diagnosis.causes.layer_error import LayerError
from tracediff.diagnosis.causes.stretch import describe_stretch


def find_negligible(layer: LayerError) -> str | None:
    if min(layer.snr_db, layer.small_snr_db) < thresholds.NEGLIGIBLE_DB:
        return None
    return f"The layer's own error is {layer.snr_db:.0f} dB below its signal."


def find_mixed_ranges(layer: LayerError) -> str | None:
    snr, small, values = _rounding_snr_db(layer), layer.small, layer.samples[0]
    if (
        snr is None
        or small is None
        or layer.small_snr_db >= min(thresholds.POOR_DB, snr - thresholds.UNRELATED_DB)
    ):
        return None
    return (
        f"One step of {layer.levels.step:.3g} serves values up to {np.abs(layer.replayed).max():.3g} and others "
        f"that stay below {np.abs(small.take(values.reference)).max():.3g}, "
        f"{np.mean(small.take(values.unscaled) == 0):.0%} of which become zero."
    )


def find_joined_range(layer: LayerError) -> str | None:
    """TFLite's converter gives all that a Concat joins the scale of its result."""
    if not ((step := layer.levels.step) and (joining := layer.find_joining()) and find_coarse_step(layer)):
        return None
    return (
        f"It has the scale of the Concat {joining}, so a step of {step:.3g} serves values that stay below "
        f"{np.abs(layer.replayed).max():.3g}, and they span {_count_used_levels(layer, step):,} of its levels."
    )


def find_coarse_step(layer: LayerError) -> str | None:
    snr, levels = _rounding_snr_db(layer), layer.levels
    if snr is None or not levels.step:
        return None
    used = _count_used_levels(layer, levels.step)
    least = thresholds.SURELY_OK_DB if used < thresholds.FEW_LEVELS else thresholds.POOR_DB
    if levels.is_declared and used < (levels.levels or 0) * thresholds.SLIVER:
        least = thresholds.SLIVER_HARMLESS_DB
    return describe_rounding(layer) if snr < least else None


def describe_rounding(layer: LayerError) -> str:
    """Give the step beside the values, and what stretched it."""
    levels, values = layer.levels, layer.samples[0]
    if dynamic := find_dynamic_rounding(layer):
        return dynamic
    if not levels.step or layer.is_float16:
        peak = np.abs(layer.replayed).max(initial=0)
        if not layer.is_float16:
            kind = f" to {layer.uneven_type[0]}" if layer.uneven_type else ""
            return f"The layer's rounding{kind} leaves an SNR of {layer.snr_db:.1f} dB."
        step, vanished = np.spacing(np.float16(peak)), np.mean((layer.candidate == 0) & (layer.replayed != 0))
        small = f", and {vanished:.0%} of the values are too small for it" if vanished >= 0.01 else ""
        return f"The values reach {peak:.5g}, where float16 has a step of {step:.3g}{small}."
    of = f" of {levels.levels:,}" if levels.is_declared else ""
    stretch = describe_stretch(layer, layer.tensor, values.reference, levels.step)
    return (
        f"The step is {levels.step:.3g} for values of typical size {_rms(layer.replayed):.3g}, which use "
        f"{_count_used_levels(layer, levels.step):,}{of} levels, and rounding alone leaves an SNR of "
        f"{snr_db(energy(layer.replayed), layer.energies[1]):.1f} dB. {stretch}"
    ).strip()


def find_float16_rounding(layer: LayerError) -> str | None:
    return find_uneven_rounding(layer, most=10) if layer.is_float16 else None


def find_uneven_rounding(layer: LayerError, most: float = 3) -> str | None:
    """Hold the error against that of rounding the float result to its type, which it may exceed `most` times."""
    if layer.uneven_type is None:
        return None
    rounding = energy(layer.uneven_type[1] - layer.replayed)
    return describe_rounding(layer) if energy(layer.error) <= most * rounding else None


def find_coarse_type(layer: LayerError) -> str | None:
    return find_uneven_rounding(layer) if layer.snr_db < thresholds.SURELY_OK_DB else None


def find_quantized_cache(layer: LayerError) -> str | None:
    """Round the keys and values of the float layer as the candidate's cache does, and compare the errors."""
    if not (own := layer.own_nodes):
        return None
    scales = [own.model.constant(name) for node in own.nodes for name in node.cache_scales]
    twins = [node for node in layer.nodes if node.op == "GroupQueryAttention"]
    if not (steps := [float(scale.mean()) for scale in scales if scale is not None]) or len(twins) != 1:
        return None
    cached = dict(zip(filter(None, twins[0].inputs[1:3]), steps, strict=False)) or {
        twins[0].inputs[0]: steps[0]
    }
    feeds = _compute_inputs(layer, list(cached))
    rounded = [
        feed | {name: np.rint(feed[name] / step) * step for name, step in cached.items()} for feed in feeds
    ]
    if energy(layer.error) > 2 * energy(layer.replay_with(rounded) - layer.replayed):
        return None
    return (
        f"Its cache has a step of {max(steps):.3g} for values of typical size {_rms(feeds[0][min(cached)]):.3g}, "
        "and rounding them so gives an error of about this size."
    )


def _compute_inputs(layer: LayerError, names: list[str]) -> list[Tensors]:
    """Give each sample's inputs, with those of `names` that lie inside the layer, where the candidate fused."""
    feeds = [values.inputs for values in layer.samples]
    if not (inner := [name for name in names if name not in feeds[0]]):
        return feeds
    run = layer.model.compile_part(inner, feeds[0])
    return [feed | run(feed) for feed in feeds]


def find_inner_rounding(layer: LayerError) -> str | None:
    if not layer.is_rounded_inside or layer.snr_db >= thresholds.POOR_DB:
        return None
    return (
        f"Its own SNR is {layer.snr_db:.1f} dB, and much better without the quantizers between its own nodes."
    )


def find_repeated_rounding(layer: LayerError) -> str | None:
    """A converter may spell one operator as many, and each of them rounds."""
    count, step = layer.stored.count_quantizers() if layer.stored else 0, layer.levels.step or 0
    is_small = _rms(layer.error) <= thresholds.HEALTHY_STEPS * step * count**0.5
    if layer.snr_db < thresholds.OK_DB or not (is_small or layer.is_rounded_inside):
        return None
    return (
        f"The candidate rounds {count} times within this layer, which leaves an SNR of {layer.snr_db:.1f} dB."
    )


def _count_used_levels(layer: LayerError, step: float) -> int:
    return round((max(layer.replayed.max(), 0) - min(layer.replayed.min(), 0)) / step) + 1


def find_plain_rounding(layer: LayerError) -> str | None:
    return None if _rounding_snr_db(layer) is None else find_near_rounding(layer)


def find_near_rounding(layer: LayerError) -> str | None:
    step, rms = layer.levels.step, _rms(layer.error)
    if not step or rms > thresholds.HEALTHY_STEPS * step:
        return None
    return (
        f"Its typical (RMS) error is {rms / step:.2f} of a step of {step:.3g}; perfect rounding gives 0.29."
    )


def find_dynamic_rounding(layer: LayerError, if_coarse: bool = False) -> str | None:
    """Dynamic quantization rounds what a layer reads, as it runs."""
    if layer.stored is None or not layer.stored.is_dynamic or not (name := _find_multiplied(layer)):
        return None
    feeds = _compute_inputs(layer, [name])
    steps = [layer.stored.find_dynamic_steps(feed[name]) for feed in feeds]
    step = _rms(steps[0])
    real, first = layer.samples[0].real, feeds[0][name]
    typical = _rms(
        first[np.broadcast_to(real, first.shape)]
        if real is not None and first.shape[:-1] == real.shape[:-1]
        else first
    )
    if if_coarse and typical >= thresholds.LEAST_DYNAMIC_STEPS * step and layer.snr_db >= thresholds.POOR_DB:
        return None
    rounded = [feed | {name: np.rint(feed[name] / own) * own} for feed, own in zip(feeds, steps, strict=True)]
    predicted = layer.replay_with(rounded)
    share, beside = layer.explained_by(predicted), ""
    if share < thresholds.CONFIRMED_SHARE and not if_coarse and layer.weights:
        share, beside = layer.explained_by(layer.replay_with(rounded, layer.weights)), "with its weights "
    if share >= thresholds.CONFIRMED_SHARE:
        effect = f"{beside}explains {share:.0%} of this layer's error"
    elif not if_coarse and energy(layer.error) <= 2 * energy(predicted - layer.replayed):
        effect = (
            "gives an error of about this size"  # after a gain, as in smoothing, other values are rounded
        )
    else:
        return None
    return (
        f"Its input is quantized at run time, with a step of {step:.3g} for values of typical size {typical:.3g}, "
        f"which {effect}. {describe_stretch(layer, name, first, step)}"
    ).strip()


def _find_multiplied(layer: LayerError) -> str | None:
    """Find the one tensor that the layer's weights multiply. A mask or a residual beside it is not rounded."""
    inputs, topology = layer.samples[0].inputs, layer.model.topology
    names = {topology.operands(node)[0] for node in layer.nodes if topology.has_weights(node)}
    names = names or {name for name, v in inputs.items() if is_numeric(v) and v.dtype.kind == "f"}
    return names.pop() if len(names) == 1 else None


def _rounding_snr_db(layer: LayerError) -> float | None:
    """The SNR that rounding alone leaves, if that is at least a third of the layer's error."""
    clipping, rounding, rest = layer.energies
    return (
        snr_db(energy(layer.replayed), rounding)
        if layer.levels.step and rest + clipping <= 2 * rounding
        else None
    )


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
