"""Turn the evidence and the verdict into a Report, and give each of its layers a role."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tracediff.backends.insides import name_inner
from tracediff.backends.ort import OrtTrace
from tracediff.base import thresholds
from tracediff.base.errors import WarningRecord, first_few, merge_warnings, pluralize
from tracediff.base.metrics import ErrorSums, noise, snr_db
from tracediff.base.paths import name_folder
from tracediff.data.traces.trace import TraceInfo
from tracediff.diagnosis.answers import list_untested
from tracediff.diagnosis.blame.trials import Outcome
from tracediff.diagnosis.causes.catalogue import Severity, find_severity
from tracediff.diagnosis.evidence import Evidence
from tracediff.diagnosis.loops import LoopEvidence
from tracediff.diagnosis.result import (
    DeviceRun,
    Iterations,
    Layer,
    LayerSnapshot,
    Output,
    RemedyResult,
    Report,
    ReportData,
    RunInfo,
    SampleScore,
    Split,
)
from tracediff.diagnosis.stream import add_stream, summarize_stream
from tracediff.diagnosis.verdict import Decision
from tracediff.diagnosis.wording import advise, describe_judged
from tracediff.experiments.onnx_layers import guess_tool
from tracediff.experiments.plan import InFloat
from tracediff.judging.judge import Judge
from tracediff.judging.kinds import CLASSES, MASK, holds_labels
from tracediff.judging.score import Score
from tracediff.measure.setup import ComparisonSetup, Sides
from tracediff.measure.stats import ComparisonStats
from tracediff.pairing.unmatched import Unmatched
from tracediff.version import __version__


def build_report(
    sides: Sides,
    evidence: Evidence,
    decision: Decision,
    snapshots: dict[str, LayerSnapshot],
    warnings: Sequence[WarningRecord],
) -> Report:
    setup, stats, ranking = evidence.setup, evidence.stats, evidence.ranking
    reference, candidate = sides.reference.info, sides.candidate.info
    run = RunInfo(
        tracediff=__version__,
        reference=_describe_side(reference),
        candidate=_describe_side(candidate),
        samples=len(evidence.labels),
        traced_samples=len(evidence.labels) - len(stats.untraced),
        worst_sample=evidence.labels[ranking.samples[0]],
        ranked_by=ranking.method,
        culprits=decision.verdict.culprits,
        graph_order=list(dict.fromkeys(_list_in_graph_order(evidence))),
    )
    is_wanted = decision.verdict.status not in ("ok", "input") and not evidence.mistake
    helpful = ranking.remedies if is_wanted else []
    failed = [outcome for outcome in ranking.outcomes if is_wanted and outcome.trial.not_run]
    unsaid = (
        own for own in [*helpful, *failed] if own.not_run and own.not_run not in decision.verdict.summary
    )
    warnings = [
        *warnings,
        *(WarningRecord("not-run", f"{own.action}: this could not be run. {own.not_run}") for own in unsaid),
    ]
    is_on_provider = candidate.device and isinstance(sides.candidate, OrtTrace)
    data = ReportData(
        reference,
        candidate,
        sides.float_model,
        sides.candidate_model,
        snapshots,
        {name: output.worst[1:] for name, output in stats.outputs.items()},
        ranking.faulty,
        {name: found.cause.detail for name, found in ranking.diagnoses.items()},
        {found.cause.code: found.cause.meaning for found in reversed(ranking.diagnoses.values())},
        decision.rule,
        [(_remedy(own), own.settings) for own in sorted(helpful, key=lambda own: own is not ranking.advised)],
        guess_tool(sides.candidate_model),
        {name: pair.candidate_tensor for name, pair in setup.pairs.items()},
        DeviceRun(sides.options, sides.candidate.feed(ranking.samples[0])) if is_on_provider else None,
        (sides.reference.samples, sides.candidate.samples),
        evidence.boxes,
    )
    score = stats.score.as_read() if decision.verdict.status == "ok" else stats.score
    return Report(
        verdict=add_stream(decision.verdict, stats),
        outputs=[_output(name, setup, stats, score.of(name), candidate) for name in setup.topology.outputs],
        rows=[replace(row, rank=rank) for rank, row in enumerate(_list_rows(evidence, candidate), 1)],
        unmatched=[*setup.unmatched, *_left_out(setup.judge, stats)],
        warnings=list(
            merge_warnings(reference.warnings, candidate.warnings, warnings, _list_warnings(setup, stats))
        ),
        run=run,
        data=data,
        remedies=[replace(_remedy(own), is_advised=own is ranking.advised) for own in helpful + failed],
        iterations=[
            Iterations(_label(name, loop, evidence), loop.node.outputs[0], snrs, loop.find_start(name))
            for loop in evidence.loops
            for name, snrs in loop.snrs.items()
        ],
        split=_split(evidence),
        worst_samples=list_worst_samples(stats, evidence.labels)
        if len(stats.by_sample) == len(evidence.labels)
        else [],
        metric=stats.assess_task(setup.judge),
        stream=summarize_stream(stats, decision.verdict),
        untested=list_untested(evidence),
    )


def list_worst_samples(stats: ComparisonStats, labels: Sequence[str]) -> list[SampleScore]:
    scored = sorted(
        (pair for pair in stats.by_sample.items() if pair[1].snrs), key=lambda pair: pair[1].snr_db
    )
    return [
        SampleScore(labels[sample], score.snr_db, score.agreement_value, sample not in stats.untraced)
        for sample, score in scored[: thresholds.LISTED_SAMPLES]
    ]


def _split(evidence: Evidence) -> Split | None:
    if not (evidence.device and (split := evidence.split)):
        return None
    return Split(evidence.device, split.on_cpu.snr_db, split.on_cpu.agreement_value, split.added.snr_db)


def _remedy(outcome: Outcome) -> RemedyResult:
    settings, trial, after = outcome.settings, outcome.trial, outcome.after
    return RemedyResult(
        outcome.action,
        outcome.tensors,
        [settings.name(node) for node in settings.float_nodes if trial.plan.tensors(InFloat)],
        outcome.is_verified,
        None if trial.not_run else after.snr_db,
        None if trial.not_run else after.agreement_value,
        plan=trial.plan.to_list(),
        file_bytes=trial.file_bytes,
        not_run=outcome.not_run,
        metric=None if trial.not_run else outcome.tasks[1],
    )


def _finite_metrics(sums: ErrorSums) -> tuple[float, float, float] | tuple[None, None, None]:
    """Cosine, MAE and largest error, which need at least one value that is not NaN or infinite."""
    return (
        (None, None, None)
        if sums.non_finite and not sums.count
        else (sums.cosine, sums.mae, sums.max_abs_error)
    )


def _output(
    name: str, setup: ComparisonSetup, stats: ComparisonStats, score: Score, candidate: TraceInfo
) -> Output:
    judge = setup.judge
    output = Output(name, kind=judge.find_kind(name, score))
    # Plain figures for only the samples that fit would flatter it.
    if name in stats.outputs and name not in stats.misshapen:
        found = stats.outputs[name]
        has_classes = found.positions and output.kind in (CLASSES, MASK)
        same_argmax = found.same_class / found.positions if has_classes else None
        cosine, mae, _ = _finite_metrics(found.sums)
        output = replace(
            output,
            cosine=cosine,
            mae=mae,
            snr_db=found.sums.snr_db,
            argmax_agreement=same_argmax,
            holds_labels=holds_labels(setup.topology, name, found.worst[1]),
        )
    if not (stats.has_scored(name, judge) and score.snrs):
        return output
    is_plain = output.snr_db is None or round(output.snr_db, 1) == round(score.snr_db, 1)
    judged_on = None if is_plain else describe_judged(score, candidate.rounds_float16)
    return replace(
        output,
        judged_snr_db=score.snr_db,
        agreement=score.agreement_value,
        judged_on=judged_on,
        is_count=score.is_count,
    )


def _left_out(judge: Judge, stats: ComparisonStats) -> list[Unmatched]:
    reasons = {name: f"shape mismatch: {shapes}" for name, shapes in stats.misshapen.items()}
    reasons |= dict.fromkeys(
        sorted(judge.data_shaped & reasons.keys()), "its length depends on the data, and differs"
    )
    reasons |= dict.fromkeys(sorted(stats.not_numeric), "not a tensor of numbers")
    return [
        Unmatched(name, "reference", reason) for name, reason in reasons.items() if name not in stats.layers
    ]


def _list_rows(evidence: Evidence, candidate: TraceInfo) -> Iterator[Layer]:
    """A body's tensors come last, with no share of the outputs' error: that is their loop's."""
    modules = evidence.export.modules if evidence.export else {}
    build = partial(_row, candidate=candidate, sample_count=len(evidence.labels))
    for name in evidence.ranking.order:
        yield replace(build(name, evidence), module=", ".join(modules.get(name, ())) or None)
    for loop in evidence.loops:
        for row in (build(name, loop) for name in loop.ranking.order):
            words = " ".join(filter(None, [row.evidence, loop.describe_course(row.tensor)]))
            label = _label(row.tensor, loop, evidence)
            yield replace(row, tensor=label, evidence=words, impact_snr_db=None, share=None)


def _list_in_graph_order(evidence: Evidence) -> Iterator[str]:
    for name in dict.fromkeys([*evidence.setup.pairs, *evidence.stats.layers]):
        for loop in (loop for loop in evidence.loops if name in loop.layers):
            yield from (_label(inner, loop, evidence) for inner in loop.setup.in_graph_order(loop.snrs))
        if name in evidence.stats.layers:
            yield name


def _label(tensor: str, loop: LoopEvidence, evidence: Evidence) -> str:
    earlier = evidence.loops[: evidence.loops.index(loop)]
    is_taken = tensor in evidence.setup.topology.producers or any(tensor in other.snrs for other in earlier)
    return name_inner(tensor, loop.node, is_taken)


def _row(name: str, evidence: Evidence | LoopEvidence, candidate: TraceInfo, sample_count: int) -> Layer:
    setup, stats, ranking = evidence.setup, evidence.stats, evidence.ranking
    layer, pair, found = stats.layers[name], setup.pairs[name], ranking.diagnoses.get(name)
    sums = stats.outputs[name].sums if name in stats.outputs else layer.reported
    node = setup.topology.producers.get(name)
    alias = candidate.aliases.get(pair.candidate_tensor)
    channel, channel_snr_db = sums.worst_channel() or (None, None)
    cosine, mae, max_abs_error = _finite_metrics(sums)
    own, small = layer.own_snr_db, snr_db(*layer.own_small)
    if own is not None and small < min(own, thresholds.POOR_DB):  # as scores are, beside boxes
        own = small
    ops = [node.op for node in setup.computing_nodes(name)]
    return Layer(
        rank=0,
        tensor=name,
        node=node.name if node else None,
        op=node.op if node else "Input" if name in setup.topology.inputs else None,
        shape=list(layer.shape),
        cosine=cosine,
        mae=mae,
        snr_db=sums.snr_db,
        max_abs_error=max_abs_error,
        non_finite=sums.non_finite,
        worst_channel=channel,
        worst_channel_snr_db=channel_snr_db,
        own_snr_db=own if ranking.method == "blame" else None,
        impact_snr_db=ranking.impacts.snrs.get(name),
        cause=found.cause.code if found else None,
        evidence=found.evidence if found else None,
        advice=advise(ranking, name, sample_count),
        candidate_tensor=alias.name if alias else pair.candidate_tensor,
        matched_by=pair.matched_by,
        share=ranking.shares.get(name, 0.0) if ranking.method == "blame" else None,
        ops="+".join(ops if len(ops) < 4 else [ops[0], "...", ops[-1]]) if len(ops) > 1 else None,
    )


def _list_warnings(setup: ComparisonSetup, stats: ComparisonStats) -> Iterator[WarningRecord]:
    if misshapen := setup.in_graph_order(stats.misshapen.keys() - setup.judge.data_shaped):
        first = misshapen[0]
        yield WarningRecord(
            "shape-mismatch",
            f"Shapes differ in {pluralize(len(misshapen), 'tensor')}, first in {first}: "
            f"{stats.misshapen[first]}. A sample in which they differ is not scored.",
        )
    # A converter that renames tensors is expected to choose its own layout.
    expected = {name for name, pair in setup.pairs.items() if pair.order} | {*setup.topology.inputs}
    if transposed := [name for name in setup.orders if name not in expected]:
        message = (
            f"The candidate holds {first_few(transposed, 3)} transposed; they were compared after reordering."
        )
        yield WarningRecord("transposed", message)


def _describe_side(info: TraceInfo) -> dict[str, Any]:
    """Say how a side was made, with file names only: reports are sent to others, and folders name the user."""
    return {
        "name": name_folder(info.path) if info.path.is_dir() else info.path.name,
        "kind": info.kind,
        "model": info.model_path and info.model_path.name,
        "sha256": info.model_sha256,
        "runtime": info.runtime,
        "preprocessing": info.preprocessing,
        "observer_snr_db": info.observer_snr_db,
    }


def assign_roles(report: Report) -> Report:
    """Say what part each layer plays in the loss, so that one that does no harm does not look like a suspect.

    Where the verdict does not trust the layers' shares, only culprits get a role.
    """
    verdict = report.verdict
    is_known = verdict.snr_db is not None and (verdict.status in ("ok", "diffuse") or verdict.culprits)
    measured = [row for row in report.rows if is_known and None not in (row.share, row.own_snr_db)]
    if report.run.get("ranked_by") == "baseline":  # a layer that got worse matters, however small its error
        measured = [row for row in measured if row.rank > 1]
    roles = _weigh(report, measured) | dict.fromkeys(verdict.culprits, "culprit")
    sources = _find_sources(report, {name for name in roles if roles[name] in ("culprit", "contributor")})
    inherited = {row.tensor: sources.get(row.tensor) for row in measured if _inherits_most(row)}
    roles |= {
        name: "victim" for name in roles if roles[name] in ("minor", "harmless") and inherited.get(name)
    }
    rows = [
        replace(row, role=roles.get(row.tensor), inherits_from=inherited.get(row.tensor))
        for row in report.rows
    ]
    report = replace(report, rows=list(map(_clear_cause, rows)))
    return _clear_blame(report) if verdict.status == "input" else report


def _clear_blame(report: Report) -> Report:
    """List the layers in graph order, with no blame: what they make of a wrong input says nothing of them."""
    places = {name: place for place, name in enumerate(report.run["graph_order"])}
    rows = sorted(report.rows, key=lambda row: (row.cause != "input", places.get(row.tensor, len(places))))
    for place, row in enumerate(rows):
        if row.cause != "input":
            row = replace(row, cause=None, evidence=None, advice=None, role=None, inherits_from=None)
        rows[place] = replace(row, rank=place + 1, share=None, impact_snr_db=None)
    return replace(report, rows=rows, run=report.run | {"ranked_by": "graph"})


def _weigh(report: Report, rows: list[Layer]) -> dict[str, str]:
    """A minor layer's error would leave the outputs good. So would that of all harmless layers together."""
    shares = {row.tensor: row.share or 0.0 for row in rows}
    roles = {name: "contributor" for name, share in shares.items() if share}
    rows = [row for row in rows if find_severity(row.cause) is not Severity.FAULT]
    if report.verdict.status == "ok":
        faulty = report.data.faulty if report.data else frozenset()
        leading = {name for name in faulty if shares.get(name, 0) >= thresholds.CULPRITS_SHARE}
        return roles | {row.tensor: "harmless" for row in rows if row.tensor not in leading}
    bearable = noise(thresholds.SURELY_OK_DB - max(report.verdict.snr_db or 0, -thresholds.UNRELATED_DB))
    total = 0.0
    for row in sorted(filter(_may_be_harmless, rows), key=lambda row: shares[row.tensor]):
        total += shares[row.tensor]
        if total <= min(bearable, thresholds.NOTABLE_SHARE):
            roles[row.tensor] = "harmless"
        elif shares[row.tensor] <= min(bearable, thresholds.NEGLIGIBLE_SHARE):
            roles[row.tensor] = "minor"
    return roles


def _may_be_harmless(row: Layer) -> bool:
    # The error of an integer result cannot be injected, so its share of nothing means nothing.
    is_measured = bool(row.share) or (row.own_snr_db or 0) >= thresholds.NEGLIGIBLE_DB
    return is_measured and (row.impact_snr_db is None or row.impact_snr_db >= thresholds.SURELY_OK_DB)


def _find_sources(report: Report, harmful: set[str]) -> dict[str, str]:
    """For each layer, the `harmful` one of the highest rank that it follows from."""
    topology = report.data and report.data.reference.topology
    if not topology or report.verdict.status == "ok":
        return {}
    ranks, sources = {row.tensor: row.rank for row in report.rows}, dict[str, str]()
    for node in topology.nodes:
        earlier = [name for name in node.inputs if name in harmful and name in ranks]
        earlier += [sources[name] for name in node.inputs if name in sources]
        sources |= dict.fromkeys(node.outputs, min(earlier, key=ranks.__getitem__)) if earlier else {}
    return sources


def _inherits_most(row: Layer) -> bool:
    return row.snr_db < min(thresholds.OK_DB, (row.own_snr_db or 0) - thresholds.CLEAR_DB)


def _clear_cause(row: Layer) -> Layer:
    """The evidence stays, since it explains a low own SNR."""
    is_cleared = row.role in ("victim", "harmless") and find_severity(row.cause) is not Severity.HEALTHY
    return replace(row, cause=None, advice=None) if is_cleared else row
