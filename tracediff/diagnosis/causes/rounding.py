"""Tests for error that rounding explains: healthy, or with a step that is too coarse."""

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array, Tensors, is_numeric, subsample
from tracediff.base.errors import first_few, pluralize
from tracediff.base.masks import find_signal
from tracediff.base.metrics import channel_rows, energy, fit_gains, snr_db
from tracediff.diagnosis.causes.catalogue import CLIPPING, COARSE, ROUNDING, LayerCause
from tracediff.diagnosis.causes.layer_error import LayerError
from tracediff.graph.ops import MOVES
from tracediff.graph.topology import Topology

_MAGNIFIERS = {"Log", "Sqrt", "Reciprocal"}
_MOST_OUTLIER_CHANNELS = 0.05
_MOST_PROBABILITIES = 1 << 20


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
    parts = "Boxes and scores" if layer.tensor in layer.paired.setup.judge.detections else "Its parts"
    return (
        f"{parts} share one scale: a step of {layer.levels.step:.3g} serves values up to "
        f"{np.abs(layer.replayed).max():.3g} and others that stay below "
        f"{np.abs(small.take(values.reference)).max():.3g}, "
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
    why = _describe_wide_range(layer, layer.tensor, values.reference, levels.step)
    return (
        f"The step is {levels.step:.3g} for values of typical size {_rms(layer.replayed):.3g}, which use "
        f"{_count_used_levels(layer, levels.step):,}{of} levels, and rounding alone leaves an SNR of "
        f"{snr_db(energy(layer.replayed), layer.energies[1]):.1f} dB. {why}"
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
        f"which {effect}. {_describe_wide_range(layer, name, first, step)}"
    ).strip()


def find_smoothed_rounding(layer: LayerError) -> LayerCause | None:
    """SmoothQuant scales each channel of what a layer reads, and quantizes that. No float tensor holds the result."""
    name = _find_multiplied(layer)
    if not (
        name and layer.snr_db < thresholds.ROUNDED_WEIGHTS_DB and (found := _read_smoothing(layer, name))
    ):
        return None
    (gains, (low, high), step), feeds = found, _compute_inputs(layer, [name])
    smoothed = [feed[name] * gains for feed in feeds]

    def explain(changed: list[Array]) -> float:
        others = [feed | {name: values / gains} for feed, values in zip(feeds, changed, strict=True)]
        return layer.explained_by(layer.replay_with(others))

    clipped = [values.clip(low, high) for values in smoothed]
    share = explain([low + np.rint((values - low) / step) * step for values in clipped])
    if share < thresholds.CONFIRMED_SHARE:
        return None
    evidence = (
        f"Its input is scaled by channel, as by SmoothQuant, and then quantized from {low:.3g} to {high:.3g} with a "
        f"step of {step:.3g}, for values of typical size {_rms(smoothed[0]):.3g} that reach "
        f"{max(np.abs(values).max() for values in smoothed):.3g}. That explains {share:.0%} of this layer's error."
    )
    if explain(clipped) > share / 2:
        return LayerCause(CLIPPING, evidence)
    return LayerCause(COARSE if layer.snr_db < thresholds.POOR_DB else ROUNDING, evidence)


def _read_smoothing(layer: LayerError, name: str) -> tuple[Array, tuple[float, float], float] | None:
    """Where the candidate's layer starts with a Mul and a quantizer, read their factors, range and step."""
    trace, setup = layer.candidate_trace, layer.paired.setup
    if (topology := trace.info.topology) is None or name not in setup.pairs:
        return None
    nodes = topology.upstream([setup.pairs[layer.tensor].candidate_tensor], setup.candidate_cuts)[0]
    if len(nodes) < 3 or not nodes[0].op.endswith("Mul"):
        return None
    ends = [*topology.operands(nodes[0]), nodes[0].outputs[0]]
    params = trace.info.quantizations.get(nodes[1].outputs[0])
    if not (params and params.step and params.limits and len(ends) == 2 and set(ends) <= set(trace.names)):
        return None
    read, axis = trace.reader(ends)(layer.first), setup.topology.channel_axis(name)
    plain, smoothed = (trace.real(end, read[end]) for end in ends)
    if not plain.shape == smoothed.shape == layer.samples[0].inputs[name].shape:
        return None
    gains = np.nan_to_num(fit_gains(plain, smoothed, axis), nan=1).astype(plain.dtype)
    return gains.reshape(-1, *[1] * (plain.ndim - 1 - axis % plain.ndim)), params.limits, params.step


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


def _describe_wide_range(layer: LayerError, tensor: str, values: Array, step: float) -> str:
    """`values` are those of `tensor`, the layer's result or its input, on the worst sample. Empty if nothing did."""
    topology, real = layer.model.topology, layer.samples[0].real
    is_softmax = topology.op(topology.origin(tensor, MOVES)) == "Softmax"
    if is_softmax and real is None and values.size > _MOST_PROBABILITIES:
        values = subsample(values, _MOST_PROBABILITIES)[np.newaxis]
    sizes = np.abs(np.where(find_signal(values), values, 0))
    peak, vanishing = sizes.max(initial=0), (sizes < step / 2) & (sizes > 0)
    real_peak = (sizes * real).max() if real is not None and real.shape[:-1] == sizes.shape[:-1] else peak
    if real_peak * thresholds.STRETCH < peak:
        return (
            f"Padding stretches the range: it reaches {peak:.3g}, and the real tokens only {real_peak:.3g}."
        )
    if is_softmax and vanishing.any():
        return (
            f"{vanishing.mean():.0%} of the probabilities round to zero, though together they hold "
            f"{sizes[vanishing].sum() / sizes.sum():.0%} of the weight."
        )
    if tensor == layer.tensor and layer.shares_input_scale and "AveragePool" in layer.ops:
        return f"The pool keeps its input's scale, though its averages reach only {peak:.3g}."
    reach = (
        max(-layer.levels.low, layer.levels.high)
        if layer.levels.is_declared and tensor == layer.tensor
        else 0
    )
    if (seen := max(peak, np.abs(layer.replayed).max())) * thresholds.STRETCH < reach:
        source = (
            "Another row of the table" if layer.ops == ["Gather"] else "An outlier in the calibration data"
        )
        return (
            f"{source} may have stretched the range: it reaches {reach:.3g}, and the values of the "
            f"{pluralize(len(layer.samples), 'sample')} examined only {seen:.3g}."
        )
    readers = _find_readers(topology, tensor)
    if "Sigmoid" in readers and values.min() < -thresholds.STRETCH * thresholds.SIGMOID_FLAT:
        return (
            f"The background stretches the range: it reaches {values.min():.3g}, though the Sigmoid that follows is "
            f"flat below {-thresholds.SIGMOID_FLAT:g}."
        )
    if (magnifiers := readers & _MAGNIFIERS) and vanishing.any():
        return f"{vanishing.mean():.0%} of the values round to zero, and the {min(magnifiers)} after magnifies those."
    channels = channel_rows(sizes, topology.channel_axis(tensor))
    peaks = channels.max(axis=1, initial=0)
    usual = np.quantile(peaks, 1 - _MOST_OUTLIER_CHANNELS, method="lower")
    if channels.shape[1] > 1 and usual * thresholds.STRETCH < peak and usual:
        outliers = np.flatnonzero(peaks > usual * thresholds.STRETCH)
        return (
            f"Outlier channels ({first_few(outliers[np.argsort(-peaks[outliers])], 3)}) stretch the range: they "
            f"reach {peak:.3g}, and 95% of the {len(peaks)} channels stay below {usual:.3g}."
        )
    if 0 < (most := np.quantile(subsample(sizes, 100_000), 0.99)) * thresholds.STRETCH < peak:
        return (
            f"Outliers stretch the range: they reach {peak:.3g}, and 99% of the values stay below {most:.3g}."
        )
    return ""


def _find_readers(topology: Topology, tensor: str, depth: int = 4) -> set[str]:
    """The operators that read a tensor, looking past moves and cheap arithmetic."""
    readers = topology.consumers(tensor) if depth else []
    passing = (node for node in readers if node.op in MOVES | {"Concat", "Add", "Mul", "Pow", "Clip", "Cast"})
    return {node.op for node in readers}.union(
        *(_find_readers(topology, n.outputs[0], depth - 1) for n in passing)
    )
