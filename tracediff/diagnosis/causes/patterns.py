"""Tests for a pattern in the error: clipping, an offset, a gain, or dead channels."""

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array
from tracediff.base.errors import first_few, pluralize
from tracediff.base.metrics import by_channel, energy, fit_gains, snr_between, snr_db
from tracediff.diagnosis.causes.catalogue import GAIN, LayerCause, Severity
from tracediff.diagnosis.causes.layer_error import LayerError
from tracediff.graph.ops import ACTIVATIONS, KEEPS_SCALE, LINEAR_OPS

_CARRY_GAIN = KEEPS_SCALE | {"LeakyRelu", "PRelu", "AveragePool", "GlobalAveragePool", "Concat"}


def find_uniform_shift(layer: LayerError) -> str | None:
    """One constant for the whole tensor. It moves the range too, so it is tested before clipping."""
    step, errors = layer.levels.step or 0, layer.error[layer.free]
    shift = float(np.median(errors)) if errors.size >= thresholds.LEAST_FITTED_VALUES else 0.0
    if abs(shift) <= 0.75 * step or energy(layer.error) < 2 * layer.energies[1]:
        return None
    if (share := layer.explained_by(layer.replayed + shift)) < thresholds.NEARLY_ALL:
        return None
    steps = f" ({shift / step:+.0f} steps)" if step else ""
    return f"Every value is off by {shift:+.3g}{steps}, which explains {share:.0%} of this layer's error."


def find_dead_channels(layer: LayerError) -> str | None:
    if (share := energy(layer.error[layer.dead]) / energy(layer.error)) < thresholds.MOST:
        return None
    return (
        f"{layer.dead.sum()} of {pluralize(len(layer.dead), 'channel')} are constant where float varies, "
        f"which is {share:.0%} of this layer's error."
    )


def find_gain_or_offset(layer: LayerError, wanted: str) -> str | None:
    """Fit one factor, a factor per channel and a constant per channel. The best must be of the `wanted` kind."""
    free, live = layer.free, layer.free.any(axis=1)
    replayed, error, rounding = layer.replayed * free, layer.error * free, energy(layer.rounding * free)
    if energy(layer.error[live]) < 0.1 * energy(layer.error) or energy(error) < 2 * rounding:
        return None
    offsets = error.sum(axis=1) / np.maximum(free.sum(axis=1), 1)
    gains = 1 + np.nan_to_num(fit_gains(replayed, error, 0))
    overall = 1 + (error * replayed).sum() / energy(replayed)

    def explained(left: Array, fitted: int) -> float:
        spare = free.sum() - fitted  # each fitted number explains one value for nothing
        if spare < thresholds.LEAST_FITTED_VALUES:
            return 0.0
        return min(1.0, 1 - (energy(left) * free.sum() / spare - rounding) / (energy(error) - rounding))

    by_overall = explained(error - (overall - 1) * replayed, 1)
    by_offset = explained((error - offsets[:, np.newaxis]) * free, live.sum())
    by_gain = explained(error - (gains[:, np.newaxis] - 1) * replayed, live.sum())
    if by_overall >= max(thresholds.NEARLY_ALL, by_gain - 0.02, by_offset - 0.02):
        evidence = f"Every value is {overall:.3g} times float's: {by_overall:.0%} of this layer's error."
        return evidence if wanted == "gain" else None
    # Rounded weights also shift channels, so a layer that has any must be explained almost wholly.
    has_unread_weights = LINEAR_OPS.intersection(layer.ops) and not layer.weights
    needed = thresholds.NEARLY_ALL if has_unread_weights else thresholds.MOST
    kind, values, best = ("offset", offsets, by_offset) if by_offset >= by_gain else ("gain", gains, by_gain)
    if kind != wanted or (by_offset < needed and by_gain < thresholds.NEARLY_ALL):
        return None
    return (
        f"One {'constant' if kind == 'offset' else 'factor'} per channel, from {values[live].min():.3g} to "
        f"{values[live].max():.3g}, explains {best:.0%} of this layer's error."
    )


def find_clipping(layer: LayerError) -> str | None:
    (clipping, rounding, rest), levels = layer.energies, layer.levels
    if clipping <= max(rounding, rest) or (levels.low == levels.high and not levels.is_declared):
        return None
    # A wrong gain or offset also drives values to the ends, but then the rest are wrong too.
    is_rest_wrong = (
        snr_db(energy(layer.replayed[~layer.pinned]), rest) < thresholds.CLEAR_DB < snr_db(rest, rounding)
    )
    if is_rest_wrong and not _is_rest_the_kernels(layer):
        return None
    pinned = layer.pinned.mean()
    share = f"{pinned:.0%}" if pinned >= 0.01 else f"{100 * pinned:.1g}%"
    is_relu6 = layer.ops[-1:] == ["Relu"] and abs(levels.high - 6) < 0.02
    return (
        f"{share} of the values are pinned at the ends of the range {levels.low:.3g} to "
        f"{levels.high:.3g}, where float gives {layer.replayed.min():.3g} to {layer.replayed.max():.3g}; "
        f"that is {clipping / energy(layer.error):.0%} of this layer's error."
        + (" A ReLU6 in place of the Relu has that range." if is_relu6 else "")
    )


def _is_rest_the_kernels(layer: LayerError) -> bool:
    """Whether the values within the range come right when the nodes run unfused."""
    if layer.unfused is None:
        return False
    left = layer.unfused - layer.replayed.clip(layer.levels.low, layer.levels.high)
    return snr_db(layer.energies[2], energy(left)) > thresholds.UNRELATED_DB


def find_shifted_range(layer: LayerError) -> str | None:
    """A quantizer stands in for a Relu only while its range starts at zero."""
    negative, total = layer.candidate < -(layer.levels.step or 0), energy(layer.error)
    if ACTIVATIONS.isdisjoint(layer.ops[-1:]) or layer.replayed.min() < 0 or not negative.any():
        return None
    if layer.energies[0] < max(0.001 * total, thresholds.MOST * total - energy(layer.error[negative])):
        return None
    shifted = f"the range {layer.levels.low:.3g} to {layer.levels.high:.3g} is shifted"
    return f"Values are negative although the layer ends in a Relu, and the largest are clipped: {shifted}."


def find_partial_rescaling(layer: LayerError) -> LayerCause | None:
    """Find a gain per channel that some readers undo and others do not, by running each without it."""
    own, setup = layer.samples[0], layer.paired.setup
    if layer.snr_db >= thresholds.RESCALED_BELOW_DB or layer.candidate.shape[1] < 4 or layer.is_rescaled:
        return None
    gains = np.nan_to_num(fit_gains(layer.replayed * layer.free, layer.candidate, 0), nan=1)
    if not gains.all() or layer.explained_by(gains[:, np.newaxis] * layer.replayed) < thresholds.MOST:
        return None
    undoing, others = list[str](), list[str]()
    restored = by_channel(own.unscaled, layer.axis) / gains[:, np.newaxis].astype(np.float32)
    pending = {layer.tensor: restored.reshape(own.unscaled.shape)}
    for source in (sources := [layer.tensor]):
        others += [f"the output {source}"] if source in setup.topology.outputs else []
        for name, reader in layer.read_others(setup.readers[source]):
            if reader.replayed is None or reader.reference.dtype.kind != "f" or name in pending:
                continue
            fed = {key: pending.get(key, given).astype(given.dtype) for key, given in reader.inputs.items()}
            result, ops = layer.model.run_part([name], fed)[name], [n.op for n in setup.computing_nodes(name)]
            gain = snr_between(result, reader.unscaled) - snr_between(reader.replayed, reader.unscaled)
            if gain > thresholds.CLEAR_DB:
                undoing.append(name)
            elif _CARRY_GAIN.issuperset(ops):
                pending[name] = result
                sources.append(name)
            else:
                is_skip = any(n.op == "Add" and source in n.inputs for n in setup.nodes(name))
                others.append(f"the skip connection into {name}" if is_skip else name)
    if not (undoing and others):
        return None
    meaning = (
        "its channels are rescaled, as by smoothing or equalization, and not every reader undoes that: "
        f"{first_few(undoing, 2)} does, but {first_few(others, 2)} does not"
    )
    advice = "Leave this tensor out of smoothing and equalization, or divide the factors out for each of its readers."
    evidence = (
        f"The factors run from {gains.min():.3g} to {gains.max():.3g}. Each reader was run without them."
    )
    return LayerCause(
        GAIN.narrow("partly undone", advice, meaning=meaning, severity=Severity.FAULT), evidence
    )


def find_undone_rescaling(layer: LayerError) -> LayerCause | None:
    """A reader that undoes such a gain differs from its replay too, but is part of the same fault."""
    own, setup = layer.samples[0], layer.paired.setup
    restored = snr_between(own.reference, own.unscaled)
    if layer.snr_db >= thresholds.POOR_DB or restored < layer.snr_db + thresholds.CLEAR_DB:
        return None
    for reader in (readers := [layer.tensor]):
        for name, values in layer.read_others([n for n in setup.sources[reader] if n in setup.pairs]):
            if values.replayed is None or values.reference.dtype.kind != "f" or name in readers:
                continue
            if found := find_partial_rescaling(
                LayerError(layer.paired, layer.model, name, [values], layer.first)
            ):
                evidence = f"It undoes the factors in {name}, and so agrees with float to {restored:.0f} dB."
                return LayerCause(found.cause, evidence)
            if _CARRY_GAIN.issuperset(node.op for node in setup.computing_nodes(name)):
                readers.append(name)
    return None
