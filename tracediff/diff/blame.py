"""Rank the layers, and examine the leading ones."""

from dataclasses import dataclass, field
from statistics import median

import numpy as np

from tracediff.diff.bench import Bench, View
from tracediff.diff.causes.anatomy import Anatomy
from tracediff.diff.causes.diagnosis import diagnose
from tracediff.diff.causes.finding import HEALTHY, Finding, finding
from tracediff.diff.causes.specimen import Specimen
from tracediff.diff.gauges import pooled, worst
from tracediff.diff.impact import Impacts, blame, inherited_snr_db, measure_impacts
from tracediff.diff.survey import Survey
from tracediff.graph.model import Model
from tracediff.metrics import SNR_LIMIT_DB, noise, snr_db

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
    findings: dict[str, Finding] = field(default_factory=dict)
    faulty: set[str] = field(default_factory=set)  # worse than quantization makes a healthy layer
    leaders: dict[int, str] = field(default_factory=dict)  # the layer with most impact, by sample

    def is_minor(self, tensor: str) -> bool:
        """Whether the layer is known to matter little, beside a fault elsewhere that matters much."""
        others = sum(self.shares[name] for name in self.faulty - {tensor})
        return self.shares.get(tensor, 1.0) < 0.15 and others > 0.5

    def put_first(self, tensor: str, found: Finding) -> None:
        self.order.sort(key=lambda name: name != tensor)
        self.findings[tensor] = found


def by_snr(survey: Survey) -> Ranking:
    order = sorted(survey.layers, key=lambda name: survey.layers[name].accumulated.snr_db)
    return Ranking("snr", order, _telling_samples(survey))


def by_drop(bench: Bench, survey: Survey) -> Ranking:
    """By how far the SNR falls across each layer. Without a graph, the layer before stands for its inputs."""
    drops, before = {}, SNR_LIMIT_DB
    snrs = {name: totals.accumulated.snr_db for name, totals in survey.layers.items()}
    # The first rounding falls from "identical" by 150 dB or more, so count from what is usual here.
    usual = min(_FLOAT_NOISE_DB, max((snr for snr in snrs.values() if snr < SNR_LIMIT_DB), default=0) + 6)
    ceiling = max(usual, 40.0)
    for name, snr in snrs.items():
        inherited = inherited_snr_db(bench, survey, name) if bench.topology.nodes else before
        drops[name], before = min(inherited, ceiling) - min(snr, ceiling), snr
    return Ranking(
        "drop", sorted(drops, key=lambda name: -drops[name]), _telling_samples(survey), drops_db=drops
    )


def by_blame(bench: Bench, survey: Survey, model: Model, candidate_model: Model | None) -> Ranking:
    samples = _telling_samples(survey)
    impacts = measure_impacts(bench, model, survey, samples)
    blames = {name: blame(bench, survey, name, impacts.snr_db(name)) for name in impacts.readings}

    def standing(name: str) -> tuple[int, float]:
        if name in blames:
            return (0 if name in impacts.views else 1, -blames[name])
        own = survey.layers[name].own_snr_db
        return (2, SNR_LIMIT_DB + 1 if own is None else own)

    ranking = Ranking("blame", sorted(survey.layers, key=standing), samples, impacts)
    for name, readings in impacts.readings.items():
        damage = noise(worst(pooled([survey.readings[sample] for sample in readings]))[1])
        ranking.shares[name] = min(1.0, blames[name] / min(1.0, damage))
    for sample in samples:
        measured = {name: r[sample] for name, r in impacts.readings.items() if sample in r}
        if scores := {name: blame(bench, survey, name, worst(r)[1]) for name, r in measured.items()}:
            ranking.leaders[sample] = max(scores, key=scores.__getitem__)
    anatomy = Anatomy(bench, model, candidate_model) if candidate_model else None
    for name, views in impacts.views.items():
        if usable := [view for view in views if view.expected is not None]:
            ranking.findings[name] = diagnose(_specimen(bench, survey, model, name, usable, anatomy))
    ranking.faulty = {name for name in ranking.findings if _is_fault(bench, survey, ranking, name)}
    for name in bench.rescaled & survey.layers.keys() - ranking.faulty:
        totals = survey.layers[name]
        evidence = (
            f"It reads {totals.accumulated.snr_db:.1f} dB only through a gain per channel that a later layer "
            f"undoes; without that, its own SNR is {totals.own_snr_db or 0:.1f} dB."
        )
        ranking.findings[name] = finding("rescaled", evidence)
    return ranking


def _telling_samples(survey: Survey) -> list[int]:
    """The worst sample, then others spread evenly from worst to best."""
    ordered = sorted(survey.readings, key=lambda sample: worst(survey.readings[sample])[1]) or [0]
    places = np.linspace(0, len(ordered), _CONFIRMED_SAMPLES, endpoint=False).astype(int)
    return [ordered[place] for place in dict.fromkeys(places)]


def _specimen(
    bench: Bench, survey: Survey, model: Model, tensor: str, views: list[View], anatomy: Anatomy | None
) -> Specimen:
    is_rescaled = bool(bench.rescaled.intersection([tensor, *bench.sources[tensor]]))
    info = bench.candidate.info
    features = (info.runtime.get("cpu") or {}).get("features", ())
    is_integer = bool(anatomy) or any(found.dtype.endswith("int8") for found in info.quantizations.values())
    return Specimen(
        tensor,
        views,
        bench.topology.channel_axis(tensor),
        model,
        bench.nodes(tensor),
        declared=None if tensor in bench.rescaled else bench.declared(tensor),
        faint=survey.layers[tensor].faint,
        anatomy=None if is_rescaled else anatomy,
        unfused=None if is_rescaled else anatomy.unfused if anatomy else bench.unfused,
        can_saturate="AVX2" in features and "AVX512VNNI" not in features and is_integer,
    )


def _is_fault(bench: Bench, survey: Survey, ranking: Ranking, tensor: str) -> bool:
    """Every quantized layer has some error. A fault wrecks the outputs alone, or stands out from its kind."""
    cause = ranking.findings[tensor].cause
    if cause in HEALTHY | _ALWAYS_FAULTS:
        return cause in _ALWAYS_FAULTS
    if ranking.impacts.snr_db(tensor) < 15 and ranking.shares[tensor] > 0.6 * sum(ranking.shares.values()):
        return True
    totals = survey.layers[tensor]
    own = min(totals.own_snr_db or 0.0, snr_db(*totals.own_faint))
    others = {n: t.own_snr_db for n, t in survey.layers.items() if n != tensor and t.own_snr_db is not None}
    peers = [snr for name, snr in others.items() if bench.topology.op(name) == bench.topology.op(tensor)]
    usual = median(peers if len(peers) >= 3 else others.values() or [SNR_LIMIT_DB])
    return own < 12 or own < usual - (6 if own < 25 else 12)
