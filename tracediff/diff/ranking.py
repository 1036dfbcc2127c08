"""Rank the layers, and name the causes of the leading ones."""

import heapq
from dataclasses import dataclass, field, replace

import numpy as np

from tracediff import thresholds
from tracediff.diff.causes.catalogue import RESCALED, Diagnosis
from tracediff.diff.experiments.culprits import Proof
from tracediff.diff.experiments.examination import Examination, choose_samples
from tracediff.diff.experiments.remedies import (
    Scope,
    measure_activations_share,
    try_leaders_in_float,
    try_settings,
)
from tracediff.diff.experiments.shares import Impacts, inherited_snr_db
from tracediff.diff.experiments.trials import Trial, Trials
from tracediff.diff.measure import ComparisonStats, LayerStats
from tracediff.diff.paired_traces import PairedTraces
from tracediff.diff.result import LayerValues
from tracediff.diff.setup import ComparisonSetup
from tracediff.numerics.metrics import SNR_LIMIT_DB
from tracediff.runners.float_model import FloatModel


@dataclass(frozen=True)
class Ranking:
    method: str  # blame, drop or snr
    order: list[str]
    samples: list[int]  # those examined, the worst first
    drops_db: dict[str, float] = field(default_factory=dict)
    # Only for a ranking by blame:
    impacts: Impacts = field(default_factory=Impacts)
    diagnoses: dict[str, Diagnosis] = field(default_factory=dict)
    values: dict[str, LayerValues] = field(default_factory=dict)  # of the leading layers, on the worst sample
    faulty: frozenset[str] = frozenset()
    proof: Proof = field(default_factory=Proof)
    trials: list[Trial] = field(default_factory=list)  # of remedies, the best first
    can_run: bool = False  # whether changes to the candidate could be tried
    activations_share: float | None = None  # of the error; the rest is the weights'

    @property
    def shares(self) -> dict[str, float]:
        return self.impacts.shares

    @property
    def remedies(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.gain_db >= thresholds.TIED_DB]

    def is_minor(self, tensor: str) -> bool:
        """Whether the layer is known to matter little, beside a fault elsewhere that matters much."""
        others = sum(self.shares[name] for name in self.faulty - {tensor})
        return self.shares.get(tensor, 1.0) < thresholds.NOTABLE_SHARE and others > thresholds.CULPRITS_SHARE

    def with_first(self, tensor: str, diagnosis: Diagnosis) -> "Ranking":
        order = sorted(self.order, key=lambda name: name != tensor)
        return replace(self, order=order, diagnoses=self.diagnoses | {tensor: diagnosis})


def rank_by_snr(stats: ComparisonStats) -> Ranking:
    order = sorted(stats.layers, key=lambda name: stats.layers[name].accumulated.snr_db)
    return Ranking("snr", order, choose_samples(stats))


def rank_by_drop(setup: ComparisonSetup, stats: ComparisonStats) -> Ranking:
    """Rank by how far the SNR falls across each layer. Without a graph, the layer before stands for its inputs."""
    drops, before = {}, SNR_LIMIT_DB
    snrs = {name: layer.snr_db for name, layer in stats.layers.items()}
    # The first rounding falls from "identical" by 150 dB or more, so count from what is usual here.
    best = max((snr for snr in snrs.values() if snr < SNR_LIMIT_DB), default=0)
    ceiling = float(np.clip(best + thresholds.CLEAR_DB, *thresholds.DROP_CEILING_DB))
    for name, snr in snrs.items():
        inherited = inherited_snr_db(setup, stats, name) if setup.topology.nodes else before
        drops[name], before = min(inherited, ceiling) - min(snr, ceiling), snr
    return Ranking(
        "drop", sorted(drops, key=lambda name: -drops[name]), choose_samples(stats), drops_db=drops
    )


def rank_by_blame(
    paired: PairedTraces,
    model: FloatModel,
    stats: ComparisonStats,
    tries_remedies: bool,
    is_miscalibrated: bool,
) -> Ranking:
    found = Examination(paired, model, stats, thresholds.NEGLIGIBLE_SHARE)
    ranking = Ranking("blame", [], found.samples, values=found.diagnoses.values)
    if tries_remedies and found.groups and not stats.score.is_surely_sound:
        trials = found.prepare_trials()
        # Where every range is wrong, no few layers are to blame.
        if not (is_miscalibrated and found.groups[0].cause.is_in_range):
            ranking = replace(ranking, proof=found.prove(trials))
        if ranking.proof.is_proven or not stats.score.is_sound:
            ranking = _add_remedies(ranking, paired, stats, found.impacts, trials)
    impacts, diagnoses = found.impacts, found.diagnoses
    culprits = ranking.proof.layers if ranking.proof.is_proven else []
    places = {name: place for place, name in enumerate(culprits)}

    def standing(name: str) -> tuple[int, float]:
        if name in impacts.blames:
            return (places.get(name, len(places)), -impacts.blames[name])
        own = stats.layers[name].own_snr_db
        return (len(places) + 1, SNR_LIMIT_DB + 1 if own is None else own)

    faulty = {
        name for group in found.groups + ranking.proof.groups if group.is_faulty for name in group.layers
    }
    costly = {
        n
        for n, share in impacts.shares.items()
        if share >= thresholds.CULPRITS_SHARE and not (stats.score.is_sound or found.is_chance)
    }
    causes = diagnoses.found | {
        n: diagnoses.as_coarse[n] for n in diagnoses.as_coarse.keys() & {*culprits, *costly}
    }
    for name in paired.setup.rescaled & stats.layers.keys() - faulty - places.keys():
        causes[name] = _explain_rescaled(stats.layers[name])
    order = sorted(stats.layers, key=standing)
    return replace(ranking, order=order, impacts=impacts, diagnoses=causes, faulty=frozenset(faulty))


def _add_remedies(
    ranking: Ranking, paired: PairedTraces, stats: ComparisonStats, impacts: Impacts, trials: Trials
) -> Ranking:
    proof, runs, activations_share = ranking.proof, trials.runs, None
    if proof.is_proven and proof.trial:
        tried = [proof.trial]
        # Beside a fault that no setting mends, a setting could show no gain.
        if runs and all(group.follows_from_settings for group in proof.groups):
            scope = Scope(paired, trials, runs, impacts.shares, proof.layers)
            tried += try_settings(scope, {group.cause.code for group in proof.groups})
    else:
        count = max(1, round(thresholds.LISTED_LAYERS * len(stats.lossy_layers)))
        tried = [
            try_leaders_in_float(trials, heapq.nlargest(count, impacts.blames, impacts.blames.__getitem__))
        ]
        if runs:
            scope = Scope(paired, trials, runs, impacts.shares, [])
            tried += try_settings(scope, ())
            activations_share = measure_activations_share(scope)
    tried.sort(key=lambda trial: -trial.gain_db)
    return replace(ranking, trials=tried, can_run=runs is not None, activations_share=activations_share)


def _explain_rescaled(layer: LayerStats) -> Diagnosis:
    return Diagnosis(
        RESCALED,
        f"Its SNR is {layer.accumulated.snr_db:.1f} dB only because of a gain per channel that a later layer "
        f"undoes; without that, its own SNR is {layer.own_snr_db or 0:.1f} dB.",
    )
