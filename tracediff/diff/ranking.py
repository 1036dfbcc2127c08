"""Rank the layers, and name the causes of the leading ones."""

from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from tracediff import thresholds
from tracediff.diff.causes.catalogue import RESCALED, Diagnosis
from tracediff.diff.experiments.culprits import Proof, prove_culprits
from tracediff.diff.experiments.examination import Examination, choose_samples
from tracediff.diff.experiments.remedies import Context, measure_activations_share, try_remedies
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
    setup, score = paired.setup, stats.score
    with closing(Examination(paired, model, stats)) as found:
        proof, remedies, activations_share, can_run = Proof(), list[Trial](), None, False
        if tries_remedies and found.groups and not score.is_surely_sound:
            trials = found.prepare_trials()
            look_again, can_run = partial(found.look_again, trials), trials.runs is not None
            is_float = paired.sides.candidate_model and not paired.sides.candidate_model.topology.is_quantized
            lossy = len(found.impacts.blames if is_float else stats.lossy_layers)
            if not (is_miscalibrated and found.groups[0].cause.is_in_range):  # or the fault is in every layer
                proof = prove_culprits(found.groups, trials, score, lossy, look_again)
            found.admit(proof.layers)
            if proof.is_proven or not score.is_sound:
                remedies, activations_share = _find_remedies(paired, stats, trials, found.impacts, proof)
    impacts, diagnoses, culprits = found.impacts, found.diagnoses, proof.layers if proof.is_proven else []

    places = {name: place for place, name in enumerate(culprits)}

    def standing(name: str) -> tuple[int, float]:
        if name in impacts.blames:
            return (places.get(name, len(places)), -impacts.blames[name])
        own = stats.layers[name].own_snr_db
        return (len(places) + 1, SNR_LIMIT_DB + 1 if own is None else own)

    faulty = frozenset(
        name for group in [*found.groups, *proof.groups] if group.is_faulty for name in group.layers
    )
    costly = [
        n for n, share in impacts.shares.items() if share >= thresholds.CULPRITS_SHARE and not score.is_sound
    ]
    causes = diagnoses.found | {
        n: diagnoses.as_coarse[n] for n in diagnoses.as_coarse.keys() & {*culprits, *costly}
    }
    harmless = setup.rescaled & stats.layers.keys() - faulty - {*culprits}
    return Ranking(
        "blame",
        sorted(stats.layers, key=standing),
        found.samples,
        impacts=impacts,
        diagnoses=causes | {name: _explain_rescaled(stats.layers[name]) for name in harmless},
        values=diagnoses.values,
        faulty=faulty,
        proof=proof,
        trials=remedies,
        can_run=can_run,
        activations_share=activations_share,
    )


def _find_remedies(
    paired: PairedTraces, stats: ComparisonStats, trials: Trials, impacts: Impacts, proof: Proof
) -> tuple[list[Trial], float | None]:
    if proof.is_proven and proof.trial:
        settable = [
            group for group in proof.groups if group.cause.is_setting or group.cause.code == "rounding"
        ]
        layers = [name for group in settable for name in group.layers]
        context = Context(paired, trials, impacts, layers, {group.cause.code for group in settable})
        # Beside a fault that no setting mends, a setting could show no gain.
        tried = try_remedies(context) if len(settable) == len(proof.groups) else []
        return sorted([proof.trial, *tried], key=lambda trial: -trial.after.snr_db), None
    order = sorted(paired.setup.pairs, key=lambda name: -impacts.blames.get(name, 0))
    context = Context(
        paired,
        trials,
        impacts,
        order,
        set(),
        order[: max(1, round(thresholds.LISTED_LAYERS * len(stats.lossy_layers)))],
    )
    return try_remedies(context), measure_activations_share(context)


def _explain_rescaled(layer: LayerStats) -> Diagnosis:
    return Diagnosis(
        RESCALED,
        f"It reads {layer.accumulated.snr_db:.1f} dB only through a gain per channel that a later layer "
        f"undoes; without that, its own SNR is {layer.own_snr_db or 0:.1f} dB.",
    )
