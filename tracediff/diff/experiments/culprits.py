"""Find the groups that account for the loss: add them until a run recovers, then shrink."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from tracediff import thresholds
from tracediff.diff.causes.catalogue import Severity
from tracediff.diff.experiments.groups import Group
from tracediff.diff.experiments.trials import Trial, Trials
from tracediff.judging.score import Score
from tracediff.numerics.metrics import noise

_MOST_GROWTH = 5
_ABOUT_RESULTS = {"clipping", "coarse", "rounding", "mask", "overflow"}  # and not about how they are computed


@dataclass(frozen=True)
class Proof:
    groups: list[Group] = field(default_factory=list)
    trial: Trial | None = None  # with those groups in float
    is_proven: bool = False

    @property
    def layers(self) -> list[str]:
        return [name for group in self.groups for name in group.layers]


def prove_culprits(
    groups: list[Group], trials: Trials, score: Score, lossy: int, look_again: Callable[[Trial], list[Group]]
) -> Proof:
    """`score` is the candidate's own, and `lossy` counts its quantized layers.

    `look_again` gives the groups that show once a trial's layers are mended.
    """
    chosen = _choose_groups(groups, [], score, lossy)
    if not chosen:
        return Proof()
    trial = _try_groups(chosen, trials)
    # A second fault may be small beside the first, or unseen behind it, and yet be most of what is left.
    for _ in range(thresholds.MOST_CULPRITS - 1):
        if trial.after.is_sound:
            break
        left, is_poor = min(1.0, noise(trial.after.snr_db)), trial.after.snr_db < thresholds.POOR_DB
        rest = [replace(group, share=min(1.0, group.blame / left)) for group in groups if group.is_faulty]
        if not (more := _choose_groups((is_poor and look_again(trial)) or rest, chosen, trial.after, lossy)):
            break
        wider = _try_groups(chosen + more, trials)
        is_enough = _is_proven(chosen, trial.gain_db, lossy)
        if is_enough and not _is_proven(more, wider.after.snr_db - max(trial.after.snr_db, 0), lossy):
            break
        chosen, trial = chosen + more, wider
    faults = [group for group in chosen if group.is_faulty]
    if not _is_proven(chosen, trial.gain_db, lossy) and faults not in (chosen, []):
        fewer = _try_groups(faults, trials)
        chosen, trial = (faults, fewer) if _is_proven(faults, fewer.gain_db, lossy) else (chosen, trial)
    if trial.gain_db >= thresholds.NOTABLE_LOSS_DB:
        chosen, trial = _shrink(chosen, trial, trials)
    return Proof(chosen, trial, _is_proven(chosen, trial.gain_db, lossy))


def _is_proven(groups: list[Group], gain_db: float, lossy: int) -> bool:
    """Faults must cause half of the error. Layers that look healthy must cause more, and the more they are."""
    count, removed = _count_rounding(groups), 1 - noise(gain_db)
    if count > max(1, lossy / 2):
        return False  # that is the whole model's loss
    if all(group.is_faulty for group in groups):
        return removed >= thresholds.CULPRITS_SHARE
    return removed >= np.clip(
        thresholds.CONCENTRATION * count / max(lossy, 1), thresholds.SENSITIVE_SHARE, thresholds.NEARLY_ALL
    )


def _count_rounding(groups: list[Group]) -> int:
    return sum(len(group.layers) for group in groups if group.follows_from_settings)


def _choose_groups(groups: list[Group], known: list[Group], score: Score, lossy: int) -> list[Group]:
    """Choose the faults that matter; and where the loss is real, whatever else costs much of it."""
    harm, wreck = noise(thresholds.POOR_DB), noise(thresholds.WRECKING_IMPACT_DB)
    taken = {name for group in known for name in group.layers}
    groups = [group for group in groups if taken.isdisjoint(group.layers)]
    faults = [group for group in groups if group.is_faulty]
    is_notable = bool(faults) and faults[0].share >= thresholds.NOTABLE_SHARE
    chosen = [
        g
        for g in faults
        if g.blame > harm or (is_notable and g.share >= thresholds.NOTABLE_SHARE * faults[0].share)
    ]
    for group in () if score.is_sound else groups:
        is_few = _count_rounding([*known, *chosen, group]) <= max(
            thresholds.MOST_CULPRITS, thresholds.MOST_CULPRIT_LAYERS * lossy
        )
        if (
            group not in chosen
            and is_few
            and (group.share >= thresholds.DOMINANT_SHARE or group.blame > wreck)
        ):
            chosen.append(group)
    return [group for group in groups if group in chosen]


def _try_groups(groups: list[Group], trials: Trials) -> Trial:
    """A layer's result is rounded for as long as a quantized layer reads it, so its readers may have to follow."""
    layers = {name for group in groups for name in group.layers}
    about_results = [name for group in groups if group.cause.code in _ABOUT_RESULTS for name in group.layers]
    broken = [
        name
        for group in groups
        if group.cause.code == "overflow" or group.cause.detail == "infinite"
        for name in group.layers
    ]
    if any(group.cause.code == "overflow" for group in groups):
        about_results += trials.list_too_large()
    best = trials.try_in_float(layers | trials.add_readers(about_results))
    # Then grow along the graph. What makes a NaN, such as a lost epsilon, can lie a few layers before it.
    wider = trials.add_readers(layers | {*about_results})
    for _ in range(_MOST_GROWTH if broken else 1):
        if best.after.is_surely_sound:
            break
        trial, is_helped = trials.try_in_float(wider | {*broken}), best.gain_db >= thresholds.CLEAR_DB
        margin = thresholds.NOTABLE_LOSS_DB if is_helped else thresholds.TIED_DB
        if trial.after.snr_db > best.after.snr_db + margin:
            best = trial
        if best.gain_db >= thresholds.CLEAR_DB:
            break
        broken = list(trials.add_neighbours(broken))
    return best


def _shrink(chosen: list[Group], trial: Trial, trials: Trials) -> tuple[list[Group], Trial]:
    """Let go of each group, and of each group's lesser members, that the run recovers without."""
    least = min(trial.after.snr_db - thresholds.TIED_DB, thresholds.SURELY_OK_DB + thresholds.CLEAR_DB)
    for group in reversed(chosen[: thresholds.LEADING_LAYERS]):
        at = chosen.index(group)
        options: list[list[Group]] = [[]] if len(chosen) > 1 else []
        if len(group.layers) > 1 and group.cause.severity is not Severity.FAULT:
            options.append([replace(group, layers=group.layers[:1])])
        for option in options:
            let_go = set(group.layers).difference(*(kept.layers for kept in option))
            if noise(trial.after.snr_db) + trials.find_least_noise(let_go) > noise(least):
                continue
            fewer = chosen[:at] + option + chosen[at + 1 :]
            after = (smaller := _try_groups(fewer, trials)).after
            if after.snr_db >= least and after.agrees >= trial.after.agrees:
                chosen, trial = fewer, smaller
                break
    return chosen, trial
