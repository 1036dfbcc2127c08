"""Find the groups that account for the loss: mend suspects until a run recovers, then let go of the idle ones.

Rules only choose which suspects are worth a run. The runs decide who is a culprit, and in which order.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from tracediff.base import thresholds
from tracediff.base.metrics import noise, snr_db
from tracediff.diagnosis.blame.groups import SuspectGroup
from tracediff.diagnosis.blame.trials import Outcome, Trials
from tracediff.diagnosis.causes.catalogue import Severity
from tracediff.judging.score import Score

_MOST_GROWTH = 5
_AMPLE_DB = thresholds.SURELY_OK_DB + thresholds.CLEAR_DB  # beyond it, no further gain makes a culprit
_ORDINARY = {"coarse", "rounding", "weights"}  # the causes that a sound quantizer leaves
_ABOUT_RESULTS = {"clipping", "coarse", "rounding", "mask", "overflow"}  # and not about how they are computed

Groups = list[SuspectGroup]


@dataclass(frozen=True)
class Proof:
    groups: Groups = field(default_factory=list)  # the one whose layers each win most back comes first
    outcome: Outcome | None = None  # with those groups in float
    is_proven: bool = False
    wins: dict[SuspectGroup, float] = field(default_factory=dict)  # the noise that each tried group took away

    @property
    def layers(self) -> list[str]:
        return [name for group in self.groups for name in group.layers]


def prove_culprits(
    groups: Groups, trials: Trials, lossy: int, look_again: Callable[[Outcome], Groups]
) -> Proof:
    """`lossy` counts the quantized layers. `look_again` gives the groups that show once some layers are mended."""
    if not (chosen := _choose_groups(groups, [], trials.stats.score, lossy)):
        return Proof()
    outcome = _try_groups(chosen, trials)
    # A second fault may be small beside the first, or unseen behind it, and yet be most of what is left.
    for _ in range(thresholds.MOST_CULPRITS - 1):
        if outcome.after.is_sound:
            break
        left, is_poor = min(1.0, noise(outcome.after.snr_db)), outcome.after.snr_db < thresholds.POOR_DB
        rest = [replace(group, share=min(1.0, group.blame / left)) for group in groups if group.stands_out]
        if not (
            more := _choose_groups((is_poor and look_again(outcome)) or rest, chosen, outcome.after, lossy)
        ):
            break
        chosen = chosen + more
        outcome = _try_groups(chosen, trials)
    if outcome.gain_db < thresholds.NOTABLE_LOSS_DB:
        wins = dict.fromkeys(chosen, _find_win(outcome)) if outcome.is_verified else {}
        return Proof(chosen, outcome, shows_culprits(chosen, outcome, lossy), wins)
    # On few values, a leader could seem to do without the rest of its group by luck.
    return _shrink(chosen if outcome.trial.is_rough else _split_leaders(chosen), outcome, trials, lossy)


def shows_culprits(groups: Groups, outcome: Outcome, lossy: int) -> bool:
    """A run that ends the NaN has gained, even if another fault still ruins the outputs."""
    ends_nan = outcome.after.is_finite and not outcome.before.is_finite
    return ends_nan or (outcome.helps and outcome.gain_db >= _find_bar_db(groups, lossy))


def _find_bar_db(groups: Groups, lossy: int) -> float:
    """Find the gain that shows these groups to be culprits, and not only a part of the model's ordinary loss."""
    if (count := _count_ordinary(groups)) > max(1, lossy / 2):
        return float("inf")
    odds = thresholds.CONCENTRATION * count / max(1, lossy - count)
    is_healthy = any(group.cause.severity is Severity.HEALTHY for group in groups)
    least = thresholds.SENSITIVE_SHARE if is_healthy else thresholds.CULPRITS_SHARE
    # No quantizer means to clip that much.
    is_exempt = all(group.cause.code == "clipping" for group in groups)
    return snr_db(1, 1 - (least if is_exempt else max(least, odds / (1 + odds))))


def _count_ordinary(groups: Groups) -> int:
    ordinary = (group for group in groups if group.follows_from_settings)
    return sum(1 if group.carries_state else len(group.layers) for group in ordinary)


def _choose_groups(groups: Groups, known: Groups, score: Score, lossy: int) -> Groups:
    """Choose what is worth a run: the layers that stand out and matter, and in a real loss all that cost much of it."""
    harm, wreck = noise(thresholds.POOR_DB), noise(thresholds.WRECKING_IMPACT_DB)
    taken = {name for group in known for name in group.layers}
    groups = [group for group in groups if taken.isdisjoint(group.layers)]
    odd = [group for group in groups if group.stands_out]
    least = thresholds.NOTABLE_SHARE * odd[0].share if odd and odd[0].share >= thresholds.NOTABLE_SHARE else 1
    standing = [group for group in odd if group.blame > harm or group.share >= least]
    costly = [group for group in groups if group.share >= thresholds.DOMINANT_SHARE or group.blame > wreck]
    most = max(thresholds.MOST_CULPRITS, thresholds.MOST_CULPRIT_LAYERS * lossy)
    # The model's ordinary loss must not crowd out a fault that is known already.
    chosen = [group for group in standing if not (known and group.follows_from_settings)]
    for group in [*standing, *(() if score.is_sound else costly)]:
        if group not in chosen and _count_ordinary([*known, *chosen, group]) <= most:
            chosen.append(group)
    return [group for group in groups if group in chosen]


def _try_groups(
    groups: Groups,
    trials: Trials,
    rival: Outcome | None = None,
    least_db: float = 0,
    spared: Collection[str] = (),
) -> Outcome:
    """Put groups in float. A result is rounded while a quantized layer reads it, so readers may have to follow."""
    layers, setup, stats = {name for group in groups for name in group.layers}, trials.setup, trials.stats
    about_results = {name for group in groups if group.cause.code in _ABOUT_RESULTS for name in group.layers}
    broken = {name for group in groups if group.makes_nan for name in group.layers}
    if any(group.cause.code == "overflow" for group in groups):  # the first overflow hides the later ones
        about_results |= {name for name, layer in stats.layers.items() if layer.exceeds_float16}
    best = trials.try_in_float(layers | trials.layers.add_readers(about_results), rival, least_db)
    # Then grow along the graph. What makes a NaN, such as a lost epsilon, can lie a few layers before it.
    # It does not take in the `spared` layers, or their neighbours would get the credit for mending them.
    wider = trials.layers.add_readers(layers).difference(spared) | trials.layers.add_readers(about_results)
    for _ in range(_MOST_GROWTH if broken else 1):
        if best.after.is_surely_sound:
            break
        margin = (
            thresholds.NOTABLE_LOSS_DB if best.gain_db >= thresholds.CLEAR_DB else thresholds.LEAST_GAIN_DB
        )
        outcome = trials.try_in_float(wider | broken, *((rival, least_db) if rival else (best, margin)))
        if (outcome.is_verified or not best.is_verified) and (rival or not outcome.trial.is_stopped):
            gained = outcome.against(best)
            best = outcome if gained.after.snr_db > gained.before.snr_db + margin else best
        if best.gain_db >= thresholds.CLEAR_DB:
            break
        broken |= {
            near
            for name in broken
            for near in [*setup.sources[name], *setup.readers[name]]
            if near in stats.layers
        }
    return best


def _split_leaders(groups: Groups) -> Groups:
    """Set a clear leader apart from its group, since layers that only look alike may not share its fault."""

    def has_leader(group: SuspectGroup) -> bool:
        is_ahead = group.blames[0] >= thresholds.DOMINANT_SHARE * group.blame and not group.carries_state
        return (
            is_ahead
            and group.cause.severity is not Severity.FAULT
            and len(groups) <= thresholds.MOST_CULPRITS
        )

    return [part for group in groups for part in (group.split() if has_leader(group) else [group])]


def _shrink(chosen: Groups, outcome: Outcome, trials: Trials, lossy: int) -> Proof:
    """Run without each group in turn, and let go of those that gain nothing or are only ordinary loss."""

    def leave_out(group: SuspectGroup) -> Outcome:
        """Measure what the group adds to the others' mending; also without any that mend it as their reader."""
        others = [other for other in chosen if other is not group]
        apart = [other for other in others if not takes_in(other, group)]
        added = add_to(others, group, outcome)
        if apart == others:
            return added
        return max(
            added, add_to(apart, group, _try_groups([*apart, group], trials)), key=lambda own: own.gain_db
        )

    def add_to(others: Groups, group: SuspectGroup, whole: Outcome) -> Outcome:
        bar = min(_find_bar_db([group], lossy), thresholds.SURE_LOSS_DB)
        return whole.against(_try_groups(others, trials, whole, -bar, group.layers)) if others else whole

    def takes_in(other: SuspectGroup, group: SuspectGroup) -> bool:
        return other.cause.code in _ABOUT_RESULTS and group.layers[0] in trials.layers.add_readers(
            other.layers
        )

    wins = {group: _find_win(leave_out(group)) for group in chosen[: thresholds.LEADING_LAYERS]}
    *rest, leader = sorted(wins, key=lambda group: (wins[group], group.blame))
    for group in rest:
        added, others = leave_out(group), [other for other in chosen if other is not group]
        wins[group] = _find_win(added)
        is_idle = added.gain_db < thresholds.LEAST_GAIN_DB or added.before.snr_db >= _AMPLE_DB
        mends_answers = added.after.agrees > added.before.agrees and not is_idle  # or a label flipped by luck
        if mends_answers or added.after.is_finite > added.before.is_finite:
            continue
        # Where the settings wreck the outputs in several places, each of them counts.
        is_apart = leader.cause.code not in _ORDINARY or added.before.snr_db >= thresholds.WRECKING_IMPACT_DB
        if is_idle or (
            is_apart and 2 * wins[group] < wins[leader] and not shows_culprits([group], added, lossy)
        ):
            fewer = _try_groups(others, trials, spared=group.layers)
            if is_idle or shows_culprits(others, fewer, lossy) or not shows_culprits(chosen, outcome, lossy):
                chosen, outcome = others, fewer
    ranked = sorted(chosen, key=lambda group: -wins.get(group, 0) / len(group.layers))
    return Proof(ranked, outcome, shows_culprits(chosen, outcome, lossy), wins if outcome.is_verified else {})


def _find_win(outcome: Outcome) -> float:
    """Find the noise that a trial took away. Of a ruined output, all of it counts."""
    before, after = (min(1.0, noise(score.snr_db)) for score in (outcome.before, outcome.after))
    return 1.0 if before == 1 else max(0.0, before - after)
