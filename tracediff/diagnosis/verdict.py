"""Choose the verdict that the evidence supports, and no more. Its sentences are in answers.py."""

from dataclasses import replace
from typing import NamedTuple

from tracediff.base import thresholds
from tracediff.data.traces.trace import Doubt
from tracediff.diagnosis import answers
from tracediff.diagnosis.answers import Case, list_missing, list_untested
from tracediff.diagnosis.causes.catalogue import Severity
from tracediff.diagnosis.evidence import Evidence
from tracediff.diagnosis.exported.verdict import judge_export
from tracediff.diagnosis.ranking import Ranking
from tracediff.diagnosis.result import Verdict
from tracediff.diagnosis.wording import describe_loss


class Decision(NamedTuple):
    verdict: Verdict
    rule: str  # the name of the one that held


def decide(evidence: Evidence) -> Decision:
    stats, judge, mistake = evidence.stats, evidence.setup.judge, evidence.mistake
    culprits = (
        [evidence.input_mismatch.tensor] if evidence.input_mismatch else _choose_culprits(evidence.ranking)
    )
    culprits[1:] = [name for name in culprits[1:] if not evidence.setup.pairs[name].doubt]
    unscored = [n for n in judge.judged if n not in stats.not_numeric and not stats.has_scored(n, judge)]
    snr = stats.score.snr_db if stats.score.snrs else None
    case = Case(**vars(evidence), snr_db=snr, culprits=culprits, unscored=unscored)
    verdict, rule = next((found, rule) for rule in _RULES if (found := rule(case)))
    if "loss" not in verdict.answers:
        verdict = verdict.add({"loss": f"{describe_loss(stats)}."})
    # Where only a length differs, a poor figure from before that point is known to be poor.
    is_unknown = unscored and (case.is_sound or not judge.data_shaped.issuperset(unscored))
    is_blamed = verdict.status == "localized" or rule is _wrong_input
    if verdict.status == "ok":
        verdict = verdict.add({"untested": list_untested(evidence)})
        snr = None if snr is None else stats.score.as_read().snr_db
    verdict = replace(
        verdict.add({"device": answers.describe_device(case), "notes": evidence.remarks}),
        agrees=stats.score.agrees and not stats.score.only_lengths,
        snr_db=None if is_unknown or (mistake and mistake.spoils_figures) else snr,
        culprits=(verdict.culprits or culprits or evidence.ranking.order[:1]) if is_blamed else [],
    )
    return Decision(
        verdict, mistake.code if mistake and rule in (_spoiled, _mistaken) else rule.__name__.strip("_")
    )


def _choose_culprits(ranking: Ranking) -> list[str]:
    if ranking.method == "drop":
        first, *others = (ranking.drops_db[name] for name in ranking.order)
        is_clear = first >= max(thresholds.CLEAR_DROP_DB, max(others, default=0) + thresholds.CLEAR_DB)
        return ranking.order[:1] if is_clear else []
    proof = ranking.proof
    # Where nothing could be run, NaN or another operator is a fault even if mending it is not enough.
    is_predicted = proof.outcome and not proof.outcome.is_verified
    sure = [group for group in proof.groups if is_predicted and group.cause.severity is Severity.FAULT]
    groups = proof.groups if proof.is_proven else sure
    is_enough = proof.is_proven or sum(group.share for group in sure) >= thresholds.CULPRITS_SHARE
    return [name for name in ranking.order if is_enough and any(name in group.layers for group in groups)]


def _spoiled(case: Case) -> Verdict | None:
    if case.mistake is None or not case.mistake.spoils_figures:
        return None
    return Verdict.of(case.mistake.status, case.mistake.answer("loss"))


def _wrong_input(case: Case) -> Verdict | None:
    if (found := case.input_mismatch) is None:
        return None
    return Verdict.of("input", answers.wrong_input(found.problem, found.diagnosis.cause.advice))


def _mistaken(case: Case) -> Verdict | None:
    if case.mistake is None or case.is_sound or case.snr_db is None:
        return None
    return Verdict.of(case.mistake.status, answers.mistaken(case, case.mistake.answer("why")))


def _wrong_export(case: Case) -> Verdict | None:
    return judge_export(case.export, case.setup, case.stats) if case.export else None


def _wrong_shape(case: Case) -> Verdict | None:
    misshapen = case.stats.misshapen.keys() - case.setup.judge.data_shaped
    lost = [name for name in case.setup.judge.judged if name in misshapen]
    explained = sum(case.ranking.shares.values())
    is_unexplained = (case.snr_db or 0) < thresholds.OK_DB and explained < thresholds.NOTABLE_SHARE
    if not (lost or (misshapen and is_unexplained and not case.culprits)):
        return None
    return Verdict.of(
        "inconclusive", answers.wrong_shape(case, case.setup.in_graph_order(misshapen)[0], lost)
    )


def _no_outputs(case: Case) -> Verdict | None:
    """As between two vendors' dumps, which do not say what the outputs are."""
    if case.snr_db is not None:
        return None
    lowest = min(layer.snr_db for layer in case.stats.layers.values())
    # A candidate with tensors of its own only names them otherwise. One that just has fewer may have been cut off.
    has_others = any(entry.side == "candidate" for entry in case.setup.unmatched)
    most_missing = len(case.stats.layers) if has_others else 0
    is_whole = len(list_missing(case.setup)) <= most_missing and not case.stats.misshapen
    if lowest >= thresholds.SURELY_OK_DB and is_whole:
        return Verdict.of("ok", answers.layers_agree(case, lowest))
    return Verdict.of("inconclusive", answers.no_outputs(case))


def _hidden_overflow(case: Case) -> Verdict | None:
    """A traced tensor overflows, which would wreck the outputs, and yet they are sound."""
    first = case.ranking.order[0]
    found = case.ranking.diagnoses.get(first)
    if not (
        found
        and found.cause.code == "overflow"
        and case.ranking.impacts.snrs.get(first, 0) < 0 < (case.snr_db or 0) - thresholds.OK_DB
    ):
        return None
    return Verdict.of("localized", answers.hidden_overflow(case, first))


def _fine(case: Case) -> Verdict | None:
    if not case.is_sound:
        return None
    if case.unscored:
        return Verdict.of("inconclusive", answers.unscored(case))
    return Verdict.of("ok", answers.fine(case))


def _no_replay(case: Case) -> Verdict | None:
    if case.ranking.method == "blame":
        return None
    if case.ranking.method == "snr":
        return Verdict.of("inconclusive", answers.not_examined())
    return Verdict.of("localized" if case.culprits else "inconclusive", answers.largest_drop(case))


def _too_few_pairs(case: Case) -> Verdict | None:
    is_proven = case.culprits and case.ranking.proof.is_proven
    if case.setup.is_span(case.ranking.order[0]) or (case.setup.describe_few_pairs() and not is_proven):
        return Verdict.of("inconclusive", answers.too_few_pairs(case))
    return None


def _wrong_calibration(case: Case) -> Verdict | None:
    if not case.ranking.miscalibration:
        return None
    return Verdict.of("diffuse", answers.wrong_calibration(case))


def _guessed_pairs(case: Case) -> Verdict | None:
    """A fitted scale can hide a fault until a later layer, and so can a tensor that could not be paired."""
    first = case.culprits[0] if case.culprits else None
    found = case.ranking.diagnoses.get(first or "")
    least = Doubt.GAP if found and found.cause.survives_guesses else Doubt.UNCONFIRMED
    if first is None or case.setup.pairs[first].doubt < least:
        return None
    return Verdict.of("inconclusive", answers.guessed_pairs(case))


def _localized(case: Case) -> Verdict | None:
    outcome = case.ranking.proof.outcome
    return Verdict.of("localized", answers.localized(case, outcome)) if case.culprits and outcome else None


def _spread(case: Case) -> Verdict:
    ranking, outcome = case.ranking, case.ranking.proof.outcome
    if ranking.impacts.explained < thresholds.NOTABLE_SHARE:
        return Verdict.of("inconclusive", answers.unexplained(case))
    if outcome and ranking.shares[ranking.order[0]] >= thresholds.CULPRITS_SHARE:
        return Verdict.of("diffuse", answers.one_leader(case, outcome))
    return Verdict.of("diffuse", answers.spread(case))


# The first rule that holds gives the verdict.
_RULES = (
    _spoiled,
    _wrong_input,
    _mistaken,
    _wrong_export,
    _wrong_shape,
    _no_outputs,
    _hidden_overflow,
    _fine,
    _no_replay,
    _too_few_pairs,
    _wrong_calibration,
    _guessed_pairs,
    _localized,
    _spread,
)
