"""The second pass: measure the impact of the layers that look worst, until the outputs' error is explained."""

from copy import deepcopy
from dataclasses import dataclass, field

import numpy as np

from tracediff.diff.injection import Injector
from tracediff.diff.measure import ComparisonStats
from tracediff.diff.output_metrics import MetricSums, pool, worst
from tracediff.diff.paired_traces import LayerValues, PairedTraces
from tracediff.graph.model import Model
from tracediff.numerics.metrics import SNR_LIMIT_DB, noise, snr_db
from tracediff.support.progress import track

BUDGET = 32  # layers, each measured once, on the worst sample
LEADING = 8  # the shortlist's first length, and how many of it are measured again on the other samples
_ACCOUNTED = 0.8  # of the outputs' error
_WILD_INPUT_DB = 6.0


@dataclass
class Impacts:
    readings: dict[str, dict[int, MetricSums]] = field(default_factory=dict)  # tensor, then sample
    views: dict[str, list[LayerValues]] = field(
        default_factory=dict
    )  # of the leading suspects, worst sample first
    is_exhaustive: bool = False

    def snr_db(self, tensor: str) -> float:
        return worst(pool(list(self.readings[tensor].values())))[1]


def measure_impacts(
    paired: PairedTraces, model: Model, stats: ComparisonStats, samples: list[int]
) -> Impacts:
    """`samples` has the worst first."""
    order = _shortlist(paired, stats)
    impacts = Impacts()
    if not order or not stats.metrics:
        return Impacts(is_exhaustive=True)
    injector = Injector(paired, model, stats, order[:BUDGET])
    to_explain = min(1.0, noise(worst(stats.readings[samples[0]])[1]))
    explained = 0.0
    for done, name in enumerate(track(order[:BUDGET], "Measuring impact")):
        if done >= LEADING and explained >= _ACCOUNTED * to_explain:
            continue
        if reading := injector.read(name, samples[0]):
            impacts.readings[name] = {samples[0]: reading}
            explained += blame(paired, stats, name, impacts.snr_db(name))
    impacts.is_exhaustive = len(impacts.readings) == len(order)
    blames = {name: blame(paired, stats, name, impacts.snr_db(name)) for name in impacts.readings}
    leading = paired.in_graph_order(sorted(blames, key=lambda name: -blames[name])[:LEADING])
    for sample in track(samples, "Confirming"):
        for name in leading:
            if sample != samples[0] and (reading := injector.read(name, sample)):
                impacts.readings[name][sample] = reading
            kept = impacts.views.setdefault(name, [])
            if sum(view.reference.size for view in kept) < 1 << 18 and (view := paired.view(name, sample)):
                kept.append(deepcopy(view))  # the original would keep its session's whole arena alive
    return impacts


def blame(paired: PairedTraces, stats: ComparisonStats, tensor: str, impact_snr_db: float) -> float:
    """The impact as noise, reduced for a layer whose inputs were already wild.

    Such a layer was never calibrated for them, so it answers only for its share of the error that it passes on.
    """
    totals = stats.layers[tensor]
    if totals.own is None or np.isinf(totals.own[1]):
        return noise(impact_snr_db)
    is_victim = inherited_snr_db(paired, stats, tensor) < _WILD_INPUT_DB and totals.accumulated.error > 0
    share = min(1.0, totals.own[1] / totals.accumulated.error) if is_victim else 1.0
    return min(noise(impact_snr_db), 1.0 if is_victim else np.inf) * share


def inherited_snr_db(paired: PairedTraces, stats: ComparisonStats, tensor: str) -> float:
    """The SNR of the layer's worst input."""
    return min(
        (
            inherited_snr_db(paired, stats, name)
            if name in paired.rescaled
            else stats.layers[name].accumulated.snr_db
            for name in paired.sources[tensor]
            if name in stats.layers
        ),
        default=SNR_LIMIT_DB,
    )


def _shortlist(paired: PairedTraces, stats: ComparisonStats) -> list[str]:
    """Layers by their own error, taking turns with layers by how much they add to what they inherit."""
    size, novelty = {}, {}
    for name, totals in stats.layers.items():
        if totals.own is None or not totals.own[1] or totals.dtype.kind != "f":
            continue
        signal = max(totals.own[0], totals.accumulated.signal)
        size[name] = noise(min(snr_db(signal, totals.own[1]), snr_db(*totals.own_faint)))
        novelty[name] = size[name] * min(1.0, size[name] / noise(inherited_snr_db(paired, stats, name)))
    rankings = [sorted(scores, key=scores.__getitem__, reverse=True) for scores in (novelty, size)]
    return list(dict.fromkeys(name for turn in zip(*rankings, strict=True) for name in turn))
