"""Compare models that branch: each route through their If nodes by itself, on the samples that take it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

from tracediff.backends.insides import find_routes, select_route
from tracediff.base.errors import WarningRecord, collect_warnings, first_few, merge_warnings, pluralize
from tracediff.base.metrics import noise
from tracediff.diagnosis.blame.examination import choose_samples
from tracediff.diagnosis.build_report import build_report, list_worst_samples
from tracediff.diagnosis.result import Layer, RemedyResult, Report, ReportData, Verdict
from tracediff.diagnosis.run import CompareOptions, ComparisonResult, compare_traces, examine
from tracediff.diagnosis.verdict import decide
from tracediff.diagnosis.wording import describe_loss
from tracediff.experiments.settings import QuantizerSettings
from tracediff.graph.rewrite import follow_route
from tracediff.graph.topology import Route
from tracediff.measure.setup import Sides
from tracediff.measure.stats import ComparisonStats

_URGENCY = ("input", "localized", "diffuse", "inconclusive", "ok")


@dataclass(frozen=True)
class _Way:
    """The routes of the two sides."""

    reference: Route = ()
    candidate: Route = ()
    parting: str | None = None  # the If at which they take different branches, and which then stays closed

    def describe(self, samples: str) -> str:
        if self.parting:
            return f"In {samples}, the candidate takes the other branch of the If that gives {self.parting}"
        taken = (f"the {branch.name} branch of {branch.output}" for branch in self.reference)
        return f"In {first_few(taken, 2)} ({samples})"


def compare_routes(sides: Sides, options: CompareOptions, earlier: Sequence[WarningRecord] = ()) -> Report:
    with collect_warnings() as closed:
        takers = _group_samples(sides)
    earlier = [*earlier, *closed]
    if not takers:
        return compare_traces(sides, options, earlier)
    if len(takers) > 1:  # no one route's model can run the whole stream
        sides = replace(sides, stream=None)
    parts = [_select(sides, way, samples) for way, samples in takers.items()]
    found = [examine(part, _narrow(options, part, parts), earlier) for part in parts]
    taken = dict.fromkeys(branch for way in takers for branch in way.reference)
    others = (replace(branch, condition=not branch.condition) for branch in taken)
    # Samples on which the two sides part leave their If closed, and may have taken either branch.
    partings = {way.parting for way in takers}
    untaken = tuple(branch for branch in others if branch not in taken and branch.output not in partings)
    found = [own._replace(evidence=replace(own.evidence, untaken=untaken)) for own in found]
    pooled = sum(map(_renumber, (own.stats for own in found), takers.values()), ComparisonStats())
    reports = [_report(own, way, pooled) for own, way in zip(found, takers, strict=True)]
    losses = [len(own.evidence.labels) * min(1.0, noise(own.stats.score.snr_db)) for own in found]
    report = _merge(reports, [loss / sum(losses) for loss in losses], pooled)
    report = replace(report, worst_samples=list_worst_samples(pooled, sides.reference.samples))
    if report.verdict.status == "ok" and pooled.score.is_sound:  # then the routes need no mention
        evidence = found[losses.index(max(losses))].evidence
        ranking = replace(evidence.ranking, samples=choose_samples(pooled))
        verdict = decide(
            replace(evidence, stats=pooled, ranking=ranking, labels=sides.reference.samples)
        ).verdict
        return replace(report, verdict=verdict) if verdict.status == "ok" and not pooled.untraced else report
    return report


def _report(found: ComparisonResult, way: _Way, pooled: ComparisonStats) -> Report:
    """The verdict and remedies of one route, with the figures of all samples."""
    evidence, decision = found.evidence, found.decide()
    verdict, count, total = decision.verdict, len(evidence.labels), len(pooled.by_sample)
    if way.parting and verdict.status not in ("ok", "input"):
        advice = "Its condition comes out differently, so keep the layers that compute it in float."
        answers = {"loss": f"{describe_loss(evidence.stats)}.", "advice": advice}
        verdict = replace(Verdict.of("inconclusive", answers), snr_db=verdict.snr_db)
    samples = f"{count} of {total} samples" if count < total else "every sample"
    verdict = verdict.open_with(f"{way.describe(samples)}:")
    report = build_report(
        found.sides,
        replace(evidence, stats=pooled),
        decision._replace(verdict=verdict),
        found.snapshots,
        found.warnings,
    )
    return _limit_remedies(report, f" (for {samples})") if count < total else report


def _limit_remedies(report: Report, scope: str) -> Report:
    """In the verdict too, or the remedy that it advises would be listed again as another."""
    verdict, advice = report.verdict, report.verdict.answers.get("advice", [])
    for action in {remedy.action for remedy in report.remedies}:
        advice = [line.replace(action, action + scope) for line in advice]
    return replace(
        report,
        verdict=verdict.rewrite({"advice": advice}),
        remedies=[replace(remedy, action=remedy.action + scope) for remedy in report.remedies],
    )


def _group_samples(sides: Sides) -> dict[_Way, list[int]]:
    ours, takers = find_routes(sides.reference), defaultdict(list)
    if not any(ours) or len(ours) != len(sides.candidate.samples):
        return {}
    for sample, (first, second) in enumerate(zip(ours, find_routes(sides.candidate), strict=True)):
        both = zip(first, second, strict=False)
        parting = next((a.output for a, b in both if a.output == b.output and a != b), None)
        takers[_Way(parting=parting) if parting else _Way(first, second)].append(sample)
    return takers


def _select(sides: Sides, way: _Way, samples: list[int]) -> Sides:
    return replace(
        sides,
        reference=select_route(sides.reference, way.reference, samples),
        candidate=select_route(sides.candidate, way.candidate, samples),
        float_model=sides.float_model and follow_route(sides.float_model, way.reference),
        candidate_model=sides.candidate_model and follow_route(sides.candidate_model, way.candidate),
    )


def _narrow(options: CompareOptions, part: Sides, parts: Sequence[Sides]) -> CompareOptions:
    """Leave out the wanted layers that only another route has."""
    elsewhere = {name for other in parts for name in other.reference.names}.difference(part.reference.names)
    # A command cannot score one route's model.
    metric = options.metric and replace(options.metric, command=())
    return replace(options, layers=[name for name in options.layers if name not in elsewhere], metric=metric)


def _renumber(stats: ComparisonStats, samples: list[int]) -> ComparisonStats:
    by_sample = {samples[own]: score for own, score in stats.by_sample.items()}
    return replace(stats, by_sample=by_sample, untraced=frozenset(samples[own] for own in stats.untraced))


def _merge(reports: list[Report], weights: Sequence[float], pooled: ComparisonStats) -> Report:
    """Each report's figures are already those of all samples. `weights` are their parts of the error."""
    ranked = sorted(
        zip(reports, weights, strict=True), key=lambda own: (_URGENCY.index(own[0].verdict.status), -own[1])
    )
    reports, first = [report for report, _ in ranked], ranked[0][0]
    culprits = list(dict.fromkeys(name for report in reports for name in report.verdict.culprits))
    rows = _merge_rows(ranked, culprits)
    is_known = all(report.verdict.snr_db is not None for report in reports)
    overall = f"Over all {pluralize(len(pooled.by_sample), 'sample')}: {describe_loss(pooled)}."
    verdict = first.verdict.add(
        {"notes": [*map(_abridge, reports[1:3]), overall] if len(reports) > 1 else []}
    )
    return replace(
        first,
        verdict=replace(
            verdict,
            snr_db=pooled.score.snr_db if is_known else None,
            culprits=culprits,
            agrees=pooled.score.agrees,
        ),
        rows=rows,
        unmatched=list(dict.fromkeys(entry for report in reports for entry in report.unmatched)),
        warnings=list(merge_warnings(*(report.warnings for report in reports))),
        run=first.run
        | {
            "samples": len(pooled.by_sample),
            "traced_samples": len(pooled.by_sample) - len(pooled.untraced),
            "culprits": culprits,
        },
        data=_merge_data([report.data for report in reports if report.data]),
        remedies=[remedy for report in reports for remedy in report.remedies],
        iterations=list({e.tensor: e for report in reversed(reports) for e in report.iterations}.values()),
    )


def _merge_data(held: list[ReportData]) -> ReportData:
    first = replace(
        held[0], layers={name: kept for data in reversed(held) for name, kept in data.layers.items()}
    )
    exports = [data.exports for data in held if data.exports]
    # The routes' advice together; then their lists of nodes, which every toolchain takes.
    lists = [[tried for tried in own if tried[0].nodes][:1] for own in exports]
    choices = [[own[0] for own in exports], [tried for own in lists for tried in own]]
    return replace(first, exports=[_join_exports(choice) for choice in choices if choice])


def _join_exports(
    tried: list[tuple[RemedyResult, QuantizerSettings]],
) -> tuple[RemedyResult, QuantizerSettings]:
    worst = min((remedy for remedy, _ in tried), key=lambda remedy: remedy.snr_db or 0)
    tensors = list(dict.fromkeys(name for remedy, _ in tried for name in remedy.tensors))
    action = "; ".join(remedy.action for remedy, _ in tried)
    return replace(worst, action=action, tensors=tensors), reduce(or_, (settings for _, settings in tried))


def _merge_rows(ranked: list[tuple[Report, float]], culprits: list[str]) -> list[Layer]:
    rows: dict[str, Layer] = {}
    for report, weight in ranked:
        for row in report.rows:
            known = rows.setdefault(row.tensor, replace(row, share=row.share and 0.0))
            if row.share:
                rows[row.tensor] = replace(known, share=(known.share or 0) + row.share * weight)
    places = {name: place for place, name in enumerate(culprits)}
    is_by_snr = ranked[0][0].run["ranked_by"] == "snr"

    def standing(row: Layer) -> tuple[int, float, int]:
        return places.get(row.tensor, len(places)), row.snr_db if is_by_snr else -(row.share or 0), row.rank

    order = sorted(rows.values(), key=standing) if len(ranked) > 1 else rows.values()
    return [replace(row, rank=rank) for rank, row in enumerate(order, 1)]


def _abridge(report: Report) -> str:
    """Another route's verdict, as its headline and its culprits."""
    opening, culprits = report.verdict.answers["loss"][0].removesuffix("."), report.verdict.culprits
    return f"{opening}, and the error starts at {first_few(culprits, 2)}." if culprits else f"{opening}."
