"""Rank the layers, and examine the leading ones."""

from dataclasses import dataclass, field
from statistics import median

import numpy as np

from tracediff.diff.causes.candidate_layers import CandidateLayers
from tracediff.diff.causes.finding import HEALTHY, Diagnosis, finding
from tracediff.diff.causes.layer_error import LayerError
from tracediff.diff.causes.table import diagnose
from tracediff.diff.impact import Impacts, blame, inherited_snr_db, measure_impacts
from tracediff.diff.measure import ComparisonStats
from tracediff.diff.output_metrics import pool, worst
from tracediff.diff.paired_traces import LayerValues, PairedTraces
from tracediff.graph.model import Model
from tracediff.numerics.metrics import SNR_LIMIT_DB, noise, snr_db

_CONFIRMED_SAMPLES = 4
_ALWAYS_FAULTS = {"overflow", "kernel", "dead", "layout"}
_FLOAT_NOISE_DB = 100.0


@dataclass
class Ranking:
    method: str  # blame, drop or snr
    order: list[str]
    samples: list[int]  # those examined, the worst first
    impacts: Impacts = field(default_factory=Impacts)
    # Each measured layer's blame, as a share of the outputs' error on the same samples.
    shares: dict[str, float] = field(default_factory=dict)
    drops_db: dict[str, float] = field(default_factory=dict)
    findings: dict[str, Diagnosis] = field(default_factory=dict)
    faulty: set[str] = field(default_factory=set)  # worse than quantization makes a healthy layer
    leaders: dict[int, str] = field(default_factory=dict)  # the layer with most impact, by sample

    def is_minor(self, tensor: str) -> bool:
        """Whether the layer is known to matter little, beside a fault elsewhere that matters much."""
        others = sum(self.shares[name] for name in self.faulty - {tensor})
        return self.shares.get(tensor, 1.0) < 0.15 and others > 0.5

    def put_first(self, tensor: str, found: Diagnosis) -> None:
        self.order.sort(key=lambda name: name != tensor)
        self.findings[tensor] = found


def by_snr(stats: ComparisonStats) -> Ranking:
    order = sorted(stats.layers, key=lambda name: stats.layers[name].accumulated.snr_db)
    return Ranking("snr", order, _telling_samples(stats))


def by_drop(paired: PairedTraces, stats: ComparisonStats) -> Ranking:
    """By how far the SNR falls across each layer. Without a graph, the layer before stands for its inputs."""
    drops, before = {}, SNR_LIMIT_DB
    snrs = {name: totals.accumulated.snr_db for name, totals in stats.layers.items()}
    # The first rounding falls from "identical" by 150 dB or more, so count from what is usual here.
    usual = min(_FLOAT_NOISE_DB, max((snr for snr in snrs.values() if snr < SNR_LIMIT_DB), default=0) + 6)
    ceiling = max(usual, 40.0)
    for name, snr in snrs.items():
        inherited = inherited_snr_db(paired, stats, name) if paired.topology.nodes else before
        drops[name], before = min(inherited, ceiling) - min(snr, ceiling), snr
    return Ranking(
        "drop", sorted(drops, key=lambda name: -drops[name]), _telling_samples(stats), drops_db=drops
    )


def by_blame(
    paired: PairedTraces, stats: ComparisonStats, model: Model, candidate_model: Model | None
) -> Ranking:
    samples = _telling_samples(stats)
    impacts = measure_impacts(paired, model, stats, samples)
    blames = {name: blame(paired, stats, name, impacts.snr_db(name)) for name in impacts.readings}

    def standing(name: str) -> tuple[int, float]:
        if name in blames:
            return (0 if name in impacts.views else 1, -blames[name])
        own = stats.layers[name].own_snr_db
        return (2, SNR_LIMIT_DB + 1 if own is None else own)

    ranking = Ranking("blame", sorted(stats.layers, key=standing), samples, impacts)
    for name, readings in impacts.readings.items():
        damage = noise(worst(pool([stats.readings[sample] for sample in readings]))[1])
        ranking.shares[name] = min(1.0, blames[name] / min(1.0, damage))
    for sample in samples:
        measured = {name: r[sample] for name, r in impacts.readings.items() if sample in r}
        if scores := {name: blame(paired, stats, name, worst(r)[1]) for name, r in measured.items()}:
            ranking.leaders[sample] = max(scores, key=scores.__getitem__)
    candidate_layers = CandidateLayers(paired, model, candidate_model) if candidate_model else None
    for name, views in impacts.views.items():
        if usable := [view for view in views if view.replayed is not None]:
            ranking.findings[name] = diagnose(_specimen(paired, stats, model, name, usable, candidate_layers))
    ranking.faulty = {name for name in ranking.findings if _is_fault(paired, stats, ranking, name)}
    for name in paired.rescaled & stats.layers.keys() - ranking.faulty:
        totals = stats.layers[name]
        evidence = (
            f"It reads {totals.accumulated.snr_db:.1f} dB only through a gain per channel that a later layer "
            f"undoes; without that, its own SNR is {totals.own_snr_db or 0:.1f} dB."
        )
        ranking.findings[name] = finding("rescaled", evidence)
    return ranking


def _telling_samples(stats: ComparisonStats) -> list[int]:
    """The worst sample, then others spread evenly from worst to best."""
    ordered = sorted(stats.readings, key=lambda sample: worst(stats.readings[sample])[1]) or [0]
    places = np.linspace(0, len(ordered), _CONFIRMED_SAMPLES, endpoint=False).astype(int)
    return [ordered[place] for place in dict.fromkeys(places)]


def _specimen(
    paired: PairedTraces,
    stats: ComparisonStats,
    model: Model,
    tensor: str,
    views: list[LayerValues],
    candidate_layers: CandidateLayers | None,
) -> LayerError:
    is_rescaled = bool(paired.rescaled.intersection([tensor, *paired.sources[tensor]]))
    info = paired.candidate.info
    features = (info.runtime.get("cpu") or {}).get("features", ())
    is_integer = bool(candidate_layers) or any(
        found.dtype.endswith("int8") for found in info.quantizations.values()
    )
    return LayerError(
        tensor,
        views,
        paired.topology.channel_axis(tensor),
        model,
        paired.nodes(tensor),
        declared=None if tensor in paired.rescaled else paired.declared(tensor),
        faint=stats.layers[tensor].faint,
        candidate_layers=None if is_rescaled else candidate_layers,
        unfused=None if is_rescaled else candidate_layers.unfused if candidate_layers else paired.unfused,
        can_saturate="AVX2" in features and "AVX512VNNI" not in features and is_integer,
    )


def _is_fault(paired: PairedTraces, stats: ComparisonStats, ranking: Ranking, tensor: str) -> bool:
    """Every quantized layer has some error. A fault wrecks the outputs alone, or stands out from its kind."""
    cause = ranking.findings[tensor].cause
    if cause in HEALTHY | _ALWAYS_FAULTS:
        return cause in _ALWAYS_FAULTS
    if ranking.impacts.snr_db(tensor) < 15 and ranking.shares[tensor] > 0.6 * sum(ranking.shares.values()):
        return True
    totals = stats.layers[tensor]
    own = min(totals.own_snr_db or 0.0, snr_db(*totals.own_faint))
    others = {n: t.own_snr_db for n, t in stats.layers.items() if n != tensor and t.own_snr_db is not None}
    peers = [snr for name, snr in others.items() if paired.topology.op(name) == paired.topology.op(tensor)]
    usual = median(peers if len(peers) >= 3 else others.values() or [SNR_LIMIT_DB])
    return own < 12 or own < usual - (6 if own < 25 else 12)
