"""Prove culprits on a toolchain, where each run is a build: find the list to keep, and see which layers it mends."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from tracediff.base import thresholds
from tracediff.base.metrics import noise
from tracediff.diagnosis.blame.culprits import Groups, Proof, shows_culprits
from tracediff.diagnosis.blame.trials import Outcome, Trials
from tracediff.experiments.built import BuiltCandidate, grow_list, shorten_list
from tracediff.experiments.experiment import Experiment, Trial
from tracediff.experiments.plan import InFloat, Plan


def try_recalibration(trials: Trials) -> Outcome | None:
    """Have a toolchain calibrate on the inputs. No list mends ranges that are wrong all over the model."""
    candidate, given = trials.candidate, trials.experiment
    if not (isinstance(candidate, BuiltCandidate) and given) or trials.stats.score.is_sound:
        return None
    if not (candidate.trace.builder.options.calibration and candidate.trace.builder.has_spare):
        return None
    other = Experiment(
        replace(candidate, is_recalibrated=True), given.expect, trials.setup.judge, given.samples
    )
    outcome = replace(
        trials.unchanged, action="Calibrate on samples like these inputs", trial=other.run(Plan())
    )
    return outcome if outcome.trial.beats(outcome.observed, thresholds.SURE_LOSS_DB) else None


def prove_by_list(groups: Groups, trials: Trials, lossy: int, blames: Mapping[str, float]) -> Proof | None:
    """None for any other candidate, and where no list could be built."""
    if not isinstance(trials.candidate, BuiltCandidate):
        return None
    is_odd, trace = any(group.stands_out for group in groups), trials.candidate.trace
    score = trials.stats.score
    if score.agrees and score.snr_db >= thresholds.OK_DB and not is_odd:  # not worth a build
        return Proof()
    order = sorted(
        filter(trials.layers.is_quantized, trials.setup.pairs), key=lambda name: -blames.get(name, 0)
    )
    start, best = trials.unchanged.trial, _grow(trials, order)
    if is_odd and trace.takes_lists and not (best.score.is_sound or best.beats(start, thresholds.CLEAR_DB)):
        # More bits do not mend a wrong operator, and some operators cannot get them.
        trace.is_cut = True
        trials.forget()
        trace.is_cut = (around := _grow(trials, order)).beats(best, thresholds.NOTABLE_LOSS_DB)
        best = around if trace.is_cut else best
        trials.forget()
    if not best.plan:
        return None if trace.takes_lists is None else Proof()
    assert trials.experiment
    outcome = trials.try_in_float(shorten_list(trials.experiment, order, best).plan.tensors(InFloat))
    # A culprit is a kept layer that costs more by itself than all that is left.
    left = min(noise(outcome.after.snr_db), noise(thresholds.POOR_DB))
    mended = {name for name in outcome.tensors if blames.get(name, 0) > left}
    kept = ([name for name in group.layers if name in mended] for group in groups)
    culprits = [replace(group, layers=layers) for group, layers in zip(groups, kept, strict=True) if layers]
    cost, total = (sum(min(1.0, blames[name]) for name in names) for names in (mended, blames))
    is_most = bool(culprits) and cost >= thresholds.CULPRITS_SHARE * total
    is_few = len(mended) <= max(thresholds.MOST_CULPRITS, thresholds.MOST_CULPRIT_LAYERS * lossy)
    return Proof(culprits, outcome, is_most and is_few and shows_culprits(culprits, outcome, lossy))


def _grow(trials: Trials, order: list[str]) -> Trial:
    """Grow a list until the outputs are good, to half of the layers at most."""
    assert trials.experiment
    start = trials.unchanged.trial
    most = min(max(len(order) // 2, thresholds.LEADING_LAYERS), len(order) - 1)  # all of them prove nothing
    grow = partial(grow_list, trials.experiment, trials.layers, order)
    best = grow(start, lambda trial: trial.score.is_sound, most)
    # The last few decibels are not worth keeping most of a small model.
    return grow(best, lambda trial: trial.score.is_surely_sound, len(order) // 2 if best.plan else most)
