"""The second pass: inject the own errors of the layers that look worst into an exact float run."""

from copy import deepcopy
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from tracediff import thresholds
from tracediff.diff.measure import ComparisonStats
from tracediff.diff.output_metrics import MetricSums, find_worst, pool
from tracediff.diff.paired_traces import PairedTraces
from tracediff.diff.result import LayerValues
from tracediff.diff.setup import ComparisonSetup
from tracediff.errors import TracediffError
from tracediff.numerics.masks import find_masked
from tracediff.numerics.metrics import SNR_LIMIT_DB, energy, noise, snr_db
from tracediff.runners.float_model import FloatModel, Injector
from tracediff.support.arrays import Array
from tracediff.support.progress import track

_MOST_KEPT_VALUES = 1 << 18  # of one suspect, over all samples; enough to name its cause


@dataclass(frozen=True)
class Impacts:
    sums: dict[str, dict[int, MetricSums]] = field(default_factory=dict)  # by tensor, then sample
    values: dict[str, list[LayerValues]] = field(
        default_factory=dict
    )  # of the leading suspects, worst sample first
    is_exhaustive: bool = False

    def snr_db(self, tensor: str) -> float:
        return find_worst(pool(list(self.sums[tensor].values())))[1]


def measure_impacts(
    paired: PairedTraces, model: FloatModel, stats: ComparisonStats, samples: list[int]
) -> Impacts:
    """`samples` has the worst first."""
    setup, order = paired.setup, _list_suspects(paired.setup, stats)
    if not order or not stats.by_sample:
        return Impacts(is_exhaustive=True)
    shortlist = order[: thresholds.MOST_MEASURED_LAYERS]
    meter, sums, blames = ImpactMeter(paired, model, stats, shortlist), {}, dict[str, float]()
    to_explain = thresholds.ACCOUNTED_SHARE * min(1.0, noise(find_worst(stats.by_sample[samples[0]])[1]))
    for done, name in enumerate(track(shortlist, "Measuring impact")):
        is_needed = done < thresholds.LEADING_LAYERS or sum(blames.values()) < to_explain
        if is_needed and (found := meter.measure(name, samples[0])):
            sums[name], blames[name] = (
                {samples[0]: found},
                compute_blame(setup, stats, name, find_worst(found)[1]),
            )
    leading = sorted(blames, key=lambda name: -blames[name])[: thresholds.LEADING_LAYERS]
    kept: dict[str, list[LayerValues]] = {name: [] for name in setup.in_graph_order(leading)}
    for sample in track(samples, "Confirming"):
        for name, held in kept.items():
            if sample != samples[0] and (found := meter.measure(name, sample)):
                sums[name][sample] = found
            if sum(v.reference.size for v in held) < _MOST_KEPT_VALUES and (
                values := paired.read(name, sample)
            ):
                held.append(deepcopy(values))  # the original would keep its session's whole arena alive
    return Impacts(sums, kept, is_exhaustive=len(sums) == len(order))


def compute_blame(setup: ComparisonSetup, stats: ComparisonStats, tensor: str, impact_snr_db: float) -> float:
    """The impact as noise, reduced for a layer whose inputs were already wild.

    Such a layer was never calibrated for them, so it answers only for its share of the error that it passes on.
    """
    layer = stats.layers[tensor]
    if layer.own is None or np.isinf(layer.own[1]):
        return noise(impact_snr_db)
    is_victim = (
        inherited_snr_db(setup, stats, tensor) < thresholds.WILD_INPUT_DB and layer.accumulated.error > 0
    )
    share = min(1.0, layer.own[1] / layer.accumulated.error) if is_victim else 1.0
    return min(noise(impact_snr_db), 1.0 if is_victim else np.inf) * share


def inherited_snr_db(setup: ComparisonSetup, stats: ComparisonStats, tensor: str) -> float:
    """The SNR of the layer's worst input."""
    return min(
        (
            inherited_snr_db(setup, stats, name)
            if name in setup.rescaled
            else stats.layers[name].accumulated.snr_db
            for name in setup.sources[tensor]
            if name in stats.layers
        ),
        default=SNR_LIMIT_DB,
    )


def _list_suspects(setup: ComparisonSetup, stats: ComparisonStats) -> list[str]:
    """Layers by their own error, taking turns with layers by how much they add to what they inherit."""
    size, novelty = {}, {}
    for name, layer in stats.layers.items():
        if layer.own is None or not layer.own[1] or layer.dtype.kind != "f":
            continue
        signal = max(layer.own[0], layer.accumulated.signal)
        size[name] = noise(min(snr_db(signal, layer.own[1]), snr_db(*layer.own_small)))
        novelty[name] = size[name] * min(1.0, size[name] / noise(inherited_snr_db(setup, stats, name)))
    rankings = [sorted(scores, key=scores.__getitem__, reverse=True) for scores in (novelty, size)]
    return list(dict.fromkeys(name for turn in zip(*rankings, strict=True) for name in turn))


class ImpactMeter:
    def __init__(
        self, paired: PairedTraces, model: FloatModel, stats: ComparisonStats, suspects: list[str]
    ) -> None:
        measured = pool(list(stats.by_sample.values()))
        self._paired, self._metrics = (
            paired,
            [metric for metric in paired.setup.metrics if metric in measured],
        )
        types = {name: layer.dtype for name, layer in stats.layers.items()}
        self._injector = Injector(
            model, {n: types[n] for n in suspects}, [m.tensor for m in self._metrics], types
        )
        self._run_exact = lru_cache(1)(lambda sample: self._injector.run_exact(paired.feed(sample)))

    def measure(self, tensor: str, sample: int) -> MetricSums | None:
        """Measure what the layer's own error does to each output metric."""
        values = self._paired.read(tensor, sample)
        if values is None or values.replayed is None:
            return None
        exact, error = self._run_exact(sample), _error_on_exact_inputs(values, values.replayed)
        try:
            damaged = self._injector.run_with_errors(exact, {tensor: error})
        except TracediffError:
            return None  # the error drove an index or a shape out of range
        return {m: m.read(exact[m.tensor], damaged[m.tensor]) for m in self._metrics if m.tensor in exact}


def _error_on_exact_inputs(values: LayerValues, expected: Array) -> Array:
    """The own error that the layer would have made without the error that it inherited.

    Where it clips, the reference is clipped in its place. Otherwise a layer would be blamed for clipping wild
    inputs, or for clipping values that the next activation discards anyway.
    """
    reference, actual = values.reference, values.unscaled.astype(values.reference.dtype, copy=False)
    error = np.where(actual == expected, 0, actual - expected)
    low, high = actual.min(initial=np.inf), actual.max(initial=-np.inf)
    masked = find_masked(reference) & (actual < thresholds.STILL_MASKED)
    if np.isfinite([low, high]).all():
        error[masked] = 0
        floor, ceiling = (expected < low) & (actual == low), (expected > high) & (actual == high)
        elsewhere = _mean_square(error[~(floor | ceiling)])
        # Rounding also leaves values just beyond the extremes, as in a layer that reads clipped ones.
        clips_low, clips_high = (
            low < high and np.count_nonzero(end) > 1 and _mean_square(error[end]) > 9 * elsewhere
            for end in (floor, ceiling)
        )
        error[(floor & clips_low) | (ceiling & clips_high)] = 0
        swelling = energy(expected) / (energy(reference) or np.inf)
        if 2 < swelling < np.inf:
            error /= swelling**0.5
        clipped = reference.clip(low if clips_low else -np.inf, high if clips_high else np.inf)
        error += np.nan_to_num(clipped - reference)
    error[masked] = 0
    return error


def _mean_square(errors: Array) -> float:
    return energy(errors) / (int(np.count_nonzero(errors)) or 1)
