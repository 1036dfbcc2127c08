"""Rank the layers, and name the causes of the leading ones."""

from dataclasses import dataclass, field, replace
from functools import partial
from statistics import median

import numpy as np

from tracediff import thresholds
from tracediff.diff.causes.layer_error import LayerError
from tracediff.diff.causes.table import RESCALED, Diagnosis, Severity, diagnose
from tracediff.diff.impact import Impacts, compute_blame, inherited_snr_db, measure_impacts
from tracediff.diff.measure import ComparisonStats, LayerStats
from tracediff.diff.output_metrics import find_worst, pool
from tracediff.diff.paired_traces import PairedTraces
from tracediff.diff.setup import ComparisonSetup
from tracediff.numerics.metrics import SNR_LIMIT_DB, noise, snr_db
from tracediff.runners.float_model import FloatModel


@dataclass(frozen=True)
class Ranking:
    method: str  # blame, drop or snr
    order: list[str]
    samples: list[int]  # those examined, the worst first
    impacts: Impacts = field(default_factory=Impacts)
    shares: dict[str, float] = field(default_factory=dict)  # each measured layer's part of the outputs' error
    drops_db: dict[str, float] = field(default_factory=dict)
    diagnoses: dict[str, Diagnosis] = field(default_factory=dict)
    faulty: frozenset[str] = frozenset()  # worse than quantization makes a healthy layer
    leaders: frozenset[str] = frozenset()  # the layers with most impact on some sample

    def is_minor(self, tensor: str) -> bool:
        """Whether the layer is known to matter little, beside a fault elsewhere that matters much."""
        others = sum(self.shares[name] for name in self.faulty - {tensor})
        return self.shares.get(tensor, 1.0) < thresholds.NOTABLE_SHARE and others > thresholds.CULPRITS_SHARE

    def with_first(self, tensor: str, diagnosis: Diagnosis) -> "Ranking":
        order = sorted(self.order, key=lambda name: name != tensor)
        return replace(self, order=order, diagnoses=self.diagnoses | {tensor: diagnosis})


def rank_by_snr(stats: ComparisonStats) -> Ranking:
    order = sorted(stats.layers, key=lambda name: stats.layers[name].accumulated.snr_db)
    return Ranking("snr", order, _choose_samples(stats))


def rank_by_drop(setup: ComparisonSetup, stats: ComparisonStats) -> Ranking:
    """Rank by how far the SNR falls across each layer. Without a graph, the layer before stands for its inputs."""
    drops, before = {}, SNR_LIMIT_DB
    snrs = {name: layer.accumulated.snr_db for name, layer in stats.layers.items()}
    # The first rounding falls from "identical" by 150 dB or more, so count from what is usual here.
    best = max((snr for snr in snrs.values() if snr < SNR_LIMIT_DB), default=0)
    ceiling = float(np.clip(best + thresholds.CLEAR_DB, *thresholds.DROP_CEILING_DB))
    for name, snr in snrs.items():
        inherited = inherited_snr_db(setup, stats, name) if setup.topology.nodes else before
        drops[name], before = min(inherited, ceiling) - min(snr, ceiling), snr
    return Ranking(
        "drop", sorted(drops, key=lambda name: -drops[name]), _choose_samples(stats), drops_db=drops
    )


def rank_by_blame(paired: PairedTraces, model: FloatModel, stats: ComparisonStats) -> Ranking:
    setup, samples = paired.setup, _choose_samples(stats)
    impacts, blame = measure_impacts(paired, model, stats, samples), partial(compute_blame, setup, stats)
    blames = {name: blame(name, impacts.snr_db(name)) for name in impacts.sums}

    def standing(name: str) -> tuple[int, float]:
        if name in blames:
            return (0 if name in impacts.values else 1, -blames[name])
        own = stats.layers[name].own_snr_db
        return (2, SNR_LIMIT_DB + 1 if own is None else own)

    shares, leaders = {}, set()
    for name, measured in impacts.sums.items():
        damage = noise(find_worst(pool([stats.by_sample[sample] for sample in measured]))[1])
        shares[name] = min(1.0, blames[name] / min(1.0, damage))
    for sample in samples:
        if scores := {n: blame(n, find_worst(m[sample])[1]) for n, m in impacts.sums.items() if sample in m}:
            leaders.add(max(scores, key=scores.__getitem__))
    replayed = {
        name: [v for v in values if v.replayed is not None] for name, values in impacts.values.items()
    }
    diagnoses = {
        n: diagnose(LayerError(paired, model, n, values)) for n, values in replayed.items() if values
    }
    ranking = Ranking(
        "blame", sorted(stats.layers, key=standing), samples, impacts, shares, diagnoses=diagnoses
    )
    faulty = frozenset(name for name in diagnoses if _is_faulty(setup, stats, ranking, name))
    rescaled = {
        name: _explain_rescaled(stats.layers[name]) for name in setup.rescaled & stats.layers.keys() - faulty
    }
    return replace(ranking, diagnoses=diagnoses | rescaled, faulty=faulty, leaders=frozenset(leaders))


def _choose_samples(stats: ComparisonStats) -> list[int]:
    """Choose the worst sample, then others spread evenly from worst to best."""
    ordered = sorted(stats.by_sample, key=lambda sample: find_worst(stats.by_sample[sample])[1]) or [0]
    indices = np.linspace(0, len(ordered), thresholds.EXAMINED_SAMPLES, endpoint=False).astype(int)
    return [ordered[index] for index in dict.fromkeys(indices)]


def _explain_rescaled(layer: LayerStats) -> Diagnosis:
    return Diagnosis(
        RESCALED,
        f"It reads {layer.accumulated.snr_db:.1f} dB only through a gain per channel that a later layer "
        f"undoes; without that, its own SNR is {layer.own_snr_db or 0:.1f} dB.",
    )


def _is_faulty(setup: ComparisonSetup, stats: ComparisonStats, ranking: Ranking, tensor: str) -> bool:
    """Every quantized layer has some error. A fault wrecks the outputs alone, or stands out from its peers."""
    if (severity := ranking.diagnoses[tensor].cause.severity) is not Severity.BY_SIZE:
        return severity is Severity.FAULT
    is_leading = ranking.shares[tensor] > thresholds.LEADING_SHARE * sum(ranking.shares.values())
    if is_leading and ranking.impacts.snr_db(tensor) < thresholds.WRECKING_IMPACT_DB:
        return True
    own = min(stats.layers[tensor].own_snr_db or 0.0, snr_db(*stats.layers[tensor].own_small))
    others = {n: s.own_snr_db for n, s in stats.layers.items() if n != tensor and s.own_snr_db is not None}
    peers = [snr for name, snr in others.items() if setup.topology.op(name) == setup.topology.op(tensor)]
    usual = median(peers if len(peers) >= thresholds.LEAST_PEERS else others.values() or [SNR_LIMIT_DB])
    margin = thresholds.CLEAR_DB * (1 if own < thresholds.OK_DB else 2)
    return own < max(thresholds.BROKEN_LAYER_DB, usual - margin)
