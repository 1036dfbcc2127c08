"""What every format says of the verdict, and of each layer's part in it, as plain text."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from tracediff.base import thresholds
from tracediff.base.errors import pluralize
from tracediff.base.metrics import SNR_LIMIT_DB
from tracediff.diagnosis.result import QUESTIONS, Layer, Report

_LEAST_FOLDED = 3  # layers of one fault, to share a row
_ROLES = {
    "minor": "Minor: its own error matters only together with many others.",
    "culprit": "Culprit.",
    "contributor": "It adds to the loss, but is not named as a culprit.",
}
_PAIRED_BY = {
    "name": "which has the same name",
    "mangled-name": "whose name is a changed form of this one",
    "structure": "which has the same place in the graph",
    "weights": "whose layer has the same weights",
    "value": "whose values fit best; no name confirms that",
    "next-layer": "from which the next layer's values follow; no name confirms that",
    "position": "which was left over at this place; neither name nor values confirm that",
    "map": "as the map says",
}


def get_headline(report: Report) -> str:
    """Get the verdict's first answer, or the summary of a stored report that has no answers."""
    return " ".join(report.verdict.answers.get("loss", ())) or report.verdict.summary


def describe_shortfall(report: Report, least_db: float) -> str:
    """Say why --fail-under fails. A count and NaN have no decibels that would tell a reader."""
    snr = report.verdict.snr_db
    if snr is not None and (report.is_count or snr <= -SNR_LIMIT_DB):
        return f"The outputs lose more than --fail-under {least_db:g} allows. {get_headline(report)}"
    result = "could not be judged" if snr is None else f"have an SNR of {snr:.1f} dB"
    return f"The outputs {result}, and --fail-under asks for {least_db:g} dB."


def list_answers(report: Report) -> dict[str, list[str]]:
    """List the verdict's lines by their label, with the evidence against any culprit that it passes over."""
    answers = {question: list(report.verdict.answers.get(question, ())) for question in QUESTIONS}
    answers["untested"] = list(report.untested)
    where = " ".join(answers["where"]) if answers["why"] else ""
    for first, *others in group_culprits(report)[: thresholds.MOST_CULPRITS]:
        is_told = any(row.tensor in where for row in (first, *others))
        if first.evidence and not is_told and first.evidence not in report.verdict.summary:
            more = f" and {pluralize(len(others), 'more layer')}" if others else ""
            answers["evidence"].append(f"At {first.tensor}{more} ({first.cause}): {first.evidence}")
            if first.advice and first.advice not in report.verdict.summary:
                answers["advice"].append(first.advice)
    answers["where"] = [_add_places(report, line) for line in answers["where"]]
    return {QUESTIONS[key]: lines for key, lines in answers.items() if lines and QUESTIONS[key]}


def _add_places(report: Report, line: str) -> str:
    """Follow a suspect's name with its operators and its place, unless the name tells them."""
    order, suspects = report.run.get("graph_order", []), set(report.run.get("culprits", ()))
    for row in report.rows:
        ops = row.ops or row.op or "a tensor"
        is_told = all(op in row.tensor for op in ops.split("+"))
        if (row.rank == 1 or row.tensor in suspects) and row.tensor in order and not is_told:
            place = f"{ops}, layer {order.index(row.tensor) + 1} of {len(order)}"
            name = rf"(?: at| across| and|,) {re.escape(row.tensor)}(?=[.,](?: |$)| and | once | stands )"
            if match := re.search(name, line):
                line = f"{line[: match.end()]} ({place}){line[match.end() :]}"
    return line


def group_culprits(report: Report) -> list[list[Layer]]:
    """Group the culprits by cause: layers that share one are one finding."""
    culprits, groups = set(report.run.get("culprits", ())), defaultdict(list)
    for row in report.rows:
        if row.tensor in culprits and row.cause:
            groups[row.cause].append(row)
    return list(groups.values())


def find_where_harm_shows(report: Report) -> dict[str, Layer]:
    """Find the culprit that suffers for each flawless-looking one before it, as a Div does for a lost epsilon."""
    places = {name: place for place, name in enumerate(report.run.get("graph_order", ()))}
    culprits = [row for row in report.rows if row.role == "culprit" and row.tensor in places]
    return {
        row.tensor: later
        for row, later in pairwise(sorted(culprits, key=lambda row: places[row.tensor]))
        if row.share == 0 and later.share and (row.own_snr_db or 0) >= thresholds.NEGLIGIBLE_DB
    }


def explain_good_figures(report: Report) -> dict[str, str]:
    """Say why a culprit is one, wherever its own SNR makes it look innocent."""
    sensitive = {
        row.tensor: "Its own error is slight, but the outputs are very sensitive to it."
        for row in report.rows
        if row.role == "culprit"
        and row.impact_snr_db is not None
        and row.impact_snr_db < thresholds.SURELY_OK_DB <= (row.own_snr_db or 0)
    }
    return sensitive | {
        name: f"Its own error is too slight to measure, and the harm shows at {later.tensor}."
        for name, later in find_where_harm_shows(report).items()
    }


def fold_groups(report: Report) -> Iterator[tuple[Layer, int]]:
    """Yield the rows in rank order, each with the number of layers that it stands for."""
    groups = [group for group in group_culprits(report) if len(group) >= _LEAST_FOLDED]
    leaders, folded = {group[0].tensor: group for group in groups}, {r.tensor for g in groups for r in g[1:]}
    for row in report.rows:
        if group := leaders.get(row.tensor):
            share = None if row.share is None else sum(member.share or 0 for member in group)
            yield replace(row, share=share, cause=f"{row.cause} x{len(group)}"), len(group)
        elif row.tensor not in folded:
            yield row, 1


def label_cause(row: Layer, ranks: dict[str, int]) -> str:
    """Give the layer's cell in a table's column of causes."""
    if row.role == "victim":
        return f"victim of #{ranks[row.inherits_from]}" if row.inherits_from in ranks else "victim"
    return row.role if row.role in ("minor", "harmless") else row.cause or "-"


def describe_role(row: Layer, good_figures: dict[str, str]) -> str:
    if row.cause == "input":
        return "The wrong input shows here first. The layer itself is not at fault."
    if row.role == "victim":
        return f"Victim: nothing needs mending here. It inherits its error, chiefly from {row.inherits_from}."
    if row.role == "harmless":
        return "Harmless: its own error is too small to matter, so nothing needs mending here."
    parts = [
        _ROLES.get(row.role or "", "It is not named as a culprit." if row.cause else ""),
        f"Cause: {row.cause}." if row.cause else "",
        f"It also inherits error, chiefly from {row.inherits_from}." if row.inherits_from else "",
        good_figures.get(row.tensor),
    ]
    return " ".join(filter(None, parts))


def describe_advice(row: Layer) -> str:
    """Give the layer's advice, with a caveat unless it is a culprit."""
    if not row.advice or row.role in ("victim", "harmless"):
        return ""
    return row.advice if row.role == "culprit" else f"This may gain little: {row.advice}"


def describe_pairing(row: Layer) -> str:
    how = _PAIRED_BY.get(row.matched_by, f"paired by {row.matched_by}")
    if row.matched_by == "name" and row.candidate_tensor != row.tensor:
        how = "which is named after it"
    return f"Compared with the candidate's {row.candidate_tensor}, {how}."
