"""Turn the evidence and the verdict into a Report."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tracediff.backends.insides import name_inner
from tracediff.backends.ort import OrtTrace
from tracediff.base import thresholds
from tracediff.base.errors import WarningRecord, first_few, merge_warnings, pluralize
from tracediff.base.metrics import ErrorSums, snr_db
from tracediff.base.paths import name_folder
from tracediff.data.traces.trace import TraceInfo
from tracediff.diagnosis.answers import list_untested
from tracediff.diagnosis.blame.trials import Outcome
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
