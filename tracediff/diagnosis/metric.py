"""Let the user's metric decide the status, and head the verdict."""

from dataclasses import replace

from tracediff.base.errors import pluralize
from tracediff.base.metrics import find_unseen_share
from tracediff.diagnosis.result import Report
from tracediff.judging.user_metric import MetricResult


def head_with_metric(report: Report) -> Report:
    """A candidate that was fed something else stays `input`, since the metric then scores that mistake."""
    verdict, result = report.verdict, report.metric
    if result is None:
        return report
    answers = {"loss": [describe_metric(result), *verdict.answers["loss"]]}
    status = verdict.status
    if result.status == "ok" and status != "input":
        snr = (
            []
            if verdict.snr_db is None or report.is_count
            else [f"The outputs' SNR is {verdict.snr_db:z.1f} dB."]
        )
        notes = [*snr, *verdict.answers.get("notes", ())]
        confidence = [_describe_basis(result)]
        verdict, status = replace(verdict, answers={}, culprits=[]), "ok"
        answers = {
            "loss": answers["loss"][:1],
            "confidence": confidence,
            "untested": report.untested,
            "notes": notes,
        }
    elif status == "ok":
        verdict, status = replace(verdict, answers={}), "inconclusive"
        answers = {"loss": answers["loss"][:1], "notes": answers["loss"][1:]}
    elif result.status == "inconclusive" and status != "input":
        status = "inconclusive"
    return replace(
        report, verdict=replace(verdict.rewrite(answers), status=status, agrees=result.status == "ok")
    )


def describe_metric(result: MetricResult) -> str:
    """As in "The metric top-1 accuracy goes from 0.81 to 0.45: a drop of 0.36, where 0.0081 is allowed."."""
    if result.drop is None:
        return f"The metric {result.name} has no value. {result.reason}"
    figures = f"goes from {result.reference:.4g} to {result.candidate:.4g}"
    if result.reference == result.candidate:
        figures = f"is {result.reference:.4g} on both sides"
    ends = result.drop_range
    likely = f" (likely {ends[0]:z.2g} to {ends[1]:z.2g})" if ends and ends[0] < ends[1] else ""
    drop = f"a drop of {result.drop:z.3g}{likely}" if result.drop > 0 or likely else "no drop"
    text = f"The metric {result.name} {figures}: {drop}, where {result.max_drop:.3g} is allowed."
    if result.samples_needed:
        given = pluralize(result.samples or 0, "sample")
        return f"{text} That cannot be told from {given}; about {result.samples_needed:,} would do."
    if result.status == "loss" and not result.max_drop and result.reference == 0:
        return f"{text} Any share of 0 is 0, so give --max-drop in the metric's units."
    return f"{text} {result.reason}" if result.reason else text


def _describe_basis(result: MetricResult) -> str:
    if result.samples is None:
        return "This is your command's one figure for each model, so how far chance moves it is unknown."
    basis = f"This holds for the {pluralize(result.samples, 'sample')} given."
    if result.drop_range and result.drop_range[0] < result.drop_range[1]:
        return basis
    unseen = find_unseen_share(result.samples)
    return f"{basis} A loss on up to {unseen:.1%} of all inputs could have gone unseen."
