"""Two traces in, a Report out."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches

import numpy as np

from tracediff.diff.exhibits import LayerSnapshot, ReportData
from tracediff.diff.impact import LEADING
from tracediff.diff.input_mismatch import find_mistake, preprocessed_inputs
from tracediff.diff.measure import ComparisonStats, measure_samples
from tracediff.diff.paired_traces import PairedTraces
from tracediff.diff.pairing import pair_tensors
from tracediff.diff.provenance import describe, input_differences, setting_differences
from tracediff.diff.ranking import Ranking, by_blame, by_drop, by_snr
from tracediff.diff.rescaling import find_rescaled
from tracediff.diff.result import Layer, Output, Report, Unmatched
from tracediff.diff.verdict import decide
from tracediff.errors import TracediffError, WarningRecord, first_few, pluralize
from tracediff.graph.model import Model
from tracediff.numerics.levels import find_levels
from tracediff.numerics.metrics import ErrorSums, snr_db
from tracediff.traces.trace import Trace
from tracediff.version import __version__


@dataclass(frozen=True)
class Job:
    """The engine needs only the two traces. It says more with the float model, and more with the candidate's."""

    reference: Trace
    candidate: Trace
    float_model: Model | None = None
    candidate_model: Model | None = None
    fast: bool = False
    max_memory: int | None = None
    snapshot: Sequence[str] = ()  # tensors to keep the values of, besides the leading suspects
    custom_ops: Sequence[str] = ()  # libraries that the models need


@np.errstate(all="ignore")  # NaN and infinity are findings here, not accidents
def compare_traces(job: Job) -> Report:
    paired, unmatched = _prepare(job)
    if paired.model:
        paired.rescaled = find_rescaled(paired)
    totals = measure_samples(paired)
    if not totals.layers:
        raise TracediffError(_nothing_comparable(totals))
    if job.fast:
        ranking = by_snr(totals)
    elif paired.model:
        ranking = by_blame(paired, totals, paired.model, job.candidate_model)
    else:
        ranking = by_drop(paired, totals)
    mistake = find_mistake(paired, totals, ranking.samples[0])
    if mistake and ranking.is_minor(mistake.tensor):
        mistake = None
    if mistake:
        ranking.put_first(mistake.tensor, mistake.finding)
    verdict, culprits = decide(paired, totals, ranking, mistake)
    data = _exhibits(job, paired, totals, ranking)
    unmatched += _left_out(totals)
    return Report(
        verdict,
        outputs=[_output(name, totals) for name in paired.topology.outputs],
        rows=[_row(rank, name, paired, totals, ranking) for rank, name in enumerate(ranking.order, 1)],
        unmatched=unmatched,
        warnings=_warnings(job, paired, totals, ranking),
        run={
            "tracediff": __version__,
            "reference": describe(job.reference.info),
            "candidate": describe(job.candidate.info),
            "samples": len(job.reference.samples),
            "worst_sample": job.reference.samples[ranking.samples[0]],
            "ranked_by": ranking.method,
            "culprits": culprits,
            "graph_order": list(totals.layers),
        },
        data=data,
    )


def _prepare(job: Job) -> tuple[PairedTraces, list[Unmatched]]:
    reference, candidate = job.reference, job.candidate
    if len(reference.samples) != len(candidate.samples):
        raise TracediffError(
            f"The reference has {pluralize(len(reference.samples), 'sample')} and the candidate has "
            f"{len(candidate.samples)}. Give both the same inputs."
        )
    pairs, unmatched = pair_tensors(reference, candidate)
    topology = reference.info.topology
    inputs = topology.inputs if topology and topology.nodes else ()
    if all(pair.tensor in inputs for pair in pairs):
        raise TracediffError(
            f"No tensors could be paired. The reference has "
            f"{first_few(n for n in reference.names if n not in inputs)}; "
            f"the candidate has {first_few([*candidate.names, *candidate.info.unplaced])}. "
            "Check that both come from one model; for a vendor's dump, pair them with --map."
        )
    model = None if job.fast else job.float_model
    paired = PairedTraces(reference, candidate, pairs, model, job.max_memory, job.custom_ops)
    for name in preprocessed_inputs(paired):
        paired.unpair(name)
        unmatched.append(Unmatched(name, "reference", "the candidate takes it raw, and preprocesses it"))
    for name in job.snapshot:
        if name not in paired.pairs:
            nearest = first_few(get_close_matches(name, paired.pairs, 3) or paired.pairs)
            raise TracediffError(f"{name!r} is not a paired tensor. The nearest are {nearest}.")
    return paired, unmatched


def _nothing_comparable(totals: ComparisonStats) -> str:
    found = first_few(f"{name} is {shapes}" for name, shapes in totals.misshapen.items())
    return f"No paired tensors hold numbers of the same shape ({found}). Give both sides the same inputs."


def _output(name: str, totals: ComparisonStats) -> Output:
    if name not in totals.outputs or name in totals.misshapen:
        return Output(name)  # figures for only the samples that fit would flatter it
    found = totals.outputs[name]
    agreement = found.same_class / found.positions if found.positions else None
    cosine, mae, _ = _finite_metrics(found.sums)
    return Output(name, cosine, mae, found.sums.snr_db, agreement)


def _finite_metrics(sums: ErrorSums) -> tuple[float, float, float] | tuple[None, None, None]:
    """Cosine, MAE and largest error, which need at least one value that is not NaN or infinite."""
    return (
        (None, None, None)
        if sums.non_finite and not sums.count
        else (sums.cosine, sums.mae, sums.max_abs_error)
    )


def _row(rank: int, name: str, paired: PairedTraces, totals: ComparisonStats, ranking: Ranking) -> Layer:
    layer, pair, found = totals.layers[name], paired.pairs[name], ranking.findings.get(name)
    sums = totals.outputs[name].sums if name in totals.outputs else layer.accumulated
    node, alias = (
        paired.topology.producers.get(name),
        paired.candidate.info.aliases.get(pair.candidate_tensor),
    )
    channel, channel_snr_db = sums.worst_channel() or (None, None)
    cosine, mae, max_abs_error = _finite_metrics(sums)
    return Layer(
        rank=rank,
        tensor=name,
        node=node.name if node else None,
        op=node.op if node else "Input" if name in paired.topology.inputs else None,
        shape=list(layer.shape),
        cosine=cosine,
        mae=mae,
        snr_db=sums.snr_db,
        max_abs_error=max_abs_error,
        non_finite=sums.non_finite,
        worst_channel=channel,
        worst_channel_snr_db=channel_snr_db,
        own_snr_db=layer.own_snr_db if ranking.method == "blame" else None,
        impact_snr_db=ranking.impacts.snr_db(name) if name in ranking.impacts.readings else None,
        cause=found.cause if found else None,
        evidence=found.evidence if found else None,
        advice=found.advice if found else None,
        candidate_tensor=alias.name if alias else pair.candidate_tensor,
        matched_by=pair.matched_by,
    )


def _left_out(totals: ComparisonStats) -> list[Unmatched]:
    reasons = {name: f"shape mismatch: {shapes}" for name, shapes in totals.misshapen.items()}
    reasons |= dict.fromkeys(sorted(totals.not_numeric), "not a tensor of numbers")
    return [
        Unmatched(name, "reference", reason) for name, reason in reasons.items() if name not in totals.layers
    ]


def _warnings(
    job: Job, paired: PairedTraces, totals: ComparisonStats, ranking: Ranking
) -> list[WarningRecord]:
    reference, candidate = job.reference, job.candidate
    notices = [*input_differences(reference, candidate), *setting_differences(reference.info, candidate.info)]
    if paired.preprocesses_itself:
        notices = [n for n in notices if n.code not in ("different-inputs", "different-preprocessing")]
    if totals.misshapen:
        first = paired.in_graph_order(totals.misshapen)[0]
        message = (
            f"Shapes differ in {pluralize(len(totals.misshapen), 'tensor')}, first in {first}: "
            f"{totals.misshapen[first]}. A sample in which they differ is not scored."
        )
        notices.append(WarningRecord("shape-mismatch", message))
    if transposed := [name for name, order in paired.orders.items() if order]:
        message = (
            f"The candidate holds {first_few(transposed, 3)} transposed; they were compared after reordering."
        )
        notices.append(WarningRecord("transposed", message))
    if ranking.method == "drop":
        message = (
            "With no float model to replay, layers are ranked by the drop in SNR across each. That is weaker, "
            "and gives no causes. Name the float model with --model."
        )
        notices.append(WarningRecord("no-float-model", message))
    return list(
        dict.fromkeys([*reference.info.warnings, *candidate.info.warnings, *paired.warnings, *notices])
    )


def _exhibits(job: Job, paired: PairedTraces, totals: ComparisonStats, ranking: Ranking) -> ReportData:
    data = ReportData(job.reference.info, job.candidate.info, paired.model, job.candidate_model)
    leading = [] if job.fast else ranking.order[: len(ranking.impacts.views) or LEADING // 2]
    for name in dict.fromkeys([*leading, *job.snapshot]):
        view = next(iter(ranking.impacts.views.get(name, [])), None) or paired.view(name, ranking.samples[0])
        if view and name in totals.layers:
            sums = totals.layers[name].accumulated
            channels = np.array(list(map(snr_db, sums.channel_signal, sums.channel_error)))
            grid = find_levels(view.candidate, paired.declared(name))
            data.layers[name] = LayerSnapshot(view, grid, paired.channel_axis(name, view.reference), channels)
    data.outputs.update(totals.worst_outputs)
    return data
