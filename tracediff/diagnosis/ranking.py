"""Rank the layers, and name the causes of the leading ones."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from tracediff.backends.float_model import FloatModel
from tracediff.base import thresholds
from tracediff.base.metrics import SNR_LIMIT_DB
from tracediff.diagnosis.blame.advice import (
    measure_activations_share,
    try_everywhere,
    try_on_culprits,
    try_remedy,
)
from tracediff.diagnosis.blame.culprits import Proof
from tracediff.diagnosis.blame.examination import Examination, choose_samples
from tracediff.diagnosis.blame.explain import explain_culprits
from tracediff.diagnosis.blame.lists import try_recalibration
from tracediff.diagnosis.blame.shares import Impacts, inherited_snr_db
from tracediff.diagnosis.blame.trials import Outcome, Trials
from tracediff.diagnosis.causes.catalogue import RESCALED, LayerCause
from tracediff.experiments.remedies.table import REFIT
from tracediff.experiments.settings import TO_16_BITS, TO_FLOAT
from tracediff.measure.paired_traces import PairedTraces
from tracediff.measure.range_symptoms import find_calibration_mismatch
from tracediff.measure.sample_chunk import LayerValues
from tracediff.measure.setup import ComparisonSetup
from tracediff.measure.stats import ComparisonStats, LayerStats


@dataclass(frozen=True)
class Ranking:
    method: str  # blame, drop or snr
    order: list[str]
    samples: list[int]  # those examined, the worst first
    drops_db: dict[str, float] = field(default_factory=dict)
    # Only for a ranking by blame:
    impacts: Impacts = field(default_factory=Impacts)
    diagnoses: dict[str, LayerCause] = field(default_factory=dict)
    values: dict[str, LayerValues] = field(default_factory=dict)  # of the leading layers, on the worst sample
    faulty: frozenset[str] = frozenset()
    proof: Proof = field(default_factory=Proof)
    outcomes: list[Outcome] = field(default_factory=list)  # of remedies, the best first
    miscalibration: str | None = None  # how the ranges are wrong all over the model
    can_run: bool = False  # whether changes to the candidate could be tried
    activations_share: float | None = None  # of the error; the rest is the weights'
    is_for_npu: bool = False  # so only integer remedies count

    @property
    def shares(self) -> dict[str, float]:
        return self.impacts.shares

    @property
    def remedies(self) -> list[Outcome]:
        return [
            own
            for own in self.outcomes
            if own.helps and not (self.is_for_npu and TO_FLOAT in own.settings.kinds)
        ]

    @property
    def advised(self) -> Outcome | None:
        """The remedy to follow. A setting that keeps the culprits in integers is worth a few decibels."""
        proof, close = self.proof.outcome if self.proof.is_proven else None, self.remedies
        if self.is_for_npu and proof and proof.is_verified:
            proof = None
        if proof:
            least = min(thresholds.OK_DB, proof.after.snr_db - thresholds.NOTABLE_LOSS_DB)
            close = [own for own in close if own is not proof and own.after.snr_db >= least]
            close = [own for own in close if own.after.fails_task <= proof.after.fails_task]

        def merit(own: Outcome) -> tuple[float, float]:
            """More bits have to gain clearly over new scales."""
            return own.task_gain if own.after.fails_task else math.inf, own.gain_db - (
                TO_16_BITS in own.settings.kinds
            )

        return max(close, key=merit, default=proof)

    def with_advised(self, outcome: Outcome) -> "Ranking":
        """Put `outcome` in the place of the advised one."""
        old = self.advised
        proof = replace(self.proof, outcome=outcome) if self.proof.outcome is old else self.proof
        return replace(self, proof=proof, outcomes=[outcome if own is old else own for own in self.outcomes])

    def is_minor(self, tensor: str) -> bool:
        """Whether the layer is known to matter little, beside a fault elsewhere that matters much."""
        others = sum(self.shares[name] for name in self.faulty - {tensor})
        return self.shares.get(tensor, 1.0) < thresholds.NOTABLE_SHARE and others > thresholds.CULPRITS_SHARE

    def with_first(self, tensor: str, diagnosis: LayerCause) -> "Ranking":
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
    paired: PairedTraces, model: FloatModel, stats: ComparisonStats, tries_remedies: bool
) -> Ranking:
    examined = Examination(paired, model, stats, thresholds.NEGLIGIBLE_SHARE)
    ranking = Ranking("blame", [], examined.samples, values=examined.diagnoses.values)
    task = stats.assess_task(paired.setup.judge)
    is_lost = task is not None and task.status == "loss"
    is_fine = task.status == "ok" if task else stats.score.is_surely_sound
    if tries_remedies and examined.groups and not is_fine:
        ranking = _run_trials(ranking, paired, examined, is_lost)
    impacts, diagnoses = examined.impacts, examined.diagnoses
    culprits = ranking.proof.layers if ranking.proof.is_proven else []
    places = {name: place for place, name in enumerate(culprits)}

    def standing(name: str) -> tuple[int, float]:
        if name in impacts.blames or name in places:
            return (places.get(name, len(places)), -impacts.blames.get(name, 0))
        own = stats.layers[name].own_snr_db
        return (len(places) + 1, SNR_LIMIT_DB + 1 if own is None else own)

    faulty = {
        name for group in examined.groups + ranking.proof.groups if group.stands_out for name in group.layers
    }
    causes = dict(diagnoses.found)
    for name in paired.setup.rescaled & stats.layers.keys() - faulty - places.keys():
        causes[name] = _explain_rescaled(stats.layers[name])
    order = sorted(stats.layers, key=standing)
    return replace(ranking, order=order, impacts=impacts, diagnoses=causes, faulty=frozenset(faulty))


def _run_trials(ranking: Ranking, paired: PairedTraces, examined: Examination, is_lost: bool) -> Ranking:
    """The task `is_lost` if the user's metric says so, whatever the SNR."""
    trials = examined.prepare_trials()
    if recalibrated := try_recalibration(trials):
        why = "The ranges from the calibration samples do not fit these inputs."
        return replace(ranking, outcomes=[recalibrated], miscalibration=why, can_run=True)
    proof, share = explain_culprits(paired, examined.prove(trials), examined.diagnoses), None
    if miscalibration := _confirm_miscalibration(paired, trials, proof):
        proof = Proof()
    if proof.is_proven and proof.outcome:
        # Beside a fault that no setting mends, a setting could show no gain.
        is_open = trials.can_run and all(group.follows_from_settings for group in proof.groups)
        causes = {group.cause.code.replace("rounding", "coarse") for group in proof.groups if is_open}
        outcomes = try_on_culprits(trials, proof.outcome, proof.layers, causes)
        is_buffer = not proof.outcome.is_verified or set(proof.layers) <= set(paired.setup.topology.outputs)
        if is_buffer and all(group.cause.code == "layout" for group in proof.groups):
            outcomes = []  # it is misread in float too
    elif trials.stats.score.is_sound and not is_lost:
        outcomes = []
    elif trials.is_built and proof.outcome and proof.outcome.helps:
        outcomes = [proof.outcome]
    else:
        outcomes = try_everywhere(
            trials, examined.impacts.blames, {group.cause.code for group in examined.groups}
        )
        share = measure_activations_share(trials) if trials.can_run else None
    ranking = replace(
        ranking,
        proof=proof,
        outcomes=sorted(outcomes, key=lambda outcome: (-outcome.task_gain, -outcome.gain_db)),
        miscalibration=miscalibration,
        can_run=trials.can_run,
        activations_share=share,
        is_for_npu=paired.sides.options.target == "npu",
    )
    return ranking.with_advised(trials.evaluate(ranking.advised)) if ranking.advised else ranking


def _confirm_miscalibration(paired: PairedTraces, trials: Trials, proof: Proof) -> str | None:
    """Where many ranges look wrong, calibrate anew and run. Of a dump, their look is all that is known."""
    mended = proof.outcome if proof.is_proven else None
    if mended and (not proof.groups[0].cause.is_in_range or (trials.can_run and mended.after.is_sound)):
        return None
    symptoms = find_calibration_mismatch(paired, choose_samples(trials.stats, 2, 2)[-1])  # a typical sample
    if not (symptoms and trials.can_run):
        return symptoms
    outcome = try_remedy(trials, REFIT, None, thresholds.NOTABLE_LOSS_DB)
    is_best = (
        outcome
        and outcome.helps
        and outcome.gain_db >= thresholds.NOTABLE_LOSS_DB + (mended.gain_db if mended else 0)
    )
    return symptoms if is_best else None


def _explain_rescaled(layer: LayerStats) -> LayerCause:
    return LayerCause(
        RESCALED,
        f"Its SNR is {layer.accumulated.snr_db:.1f} dB only because of a gain per channel that a later layer "
        f"undoes; without that, its own SNR is {layer.own_snr_db or 0:.1f} dB.",
    )
