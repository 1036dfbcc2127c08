"""Two traces in, a Report out."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches

import numpy as np

from tracediff.diff.bench import Bench
from tracediff.diff.blame import Ranking, by_blame, by_drop, by_snr
from tracediff.diff.exhibits import Exhibit, Exhibits
from tracediff.diff.feeds import find_mistake, preprocessed_inputs
from tracediff.diff.grid import grid_of
from tracediff.diff.impact import LEADING
from tracediff.diff.match import match
from tracediff.diff.provenance import describe, input_differences, setting_differences
from tracediff.diff.report import Layer, Output, Report, Unmatched
from tracediff.diff.rescaling import find_rescaled
from tracediff.diff.survey import Survey, survey
from tracediff.diff.verdict import decide
from tracediff.errors import Notice, TracediffError, counted, some
from tracediff.graph.model import Model
from tracediff.metrics import ErrorSums, snr_db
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
    exhibit: Sequence[str] = ()  # tensors to keep the values of, besides the leading suspects
    custom_ops: Sequence[str] = ()  # libraries that the models need


@np.errstate(all="ignore")  # NaN and infinity are findings here, not accidents
def run(job: Job) -> Report:
    bench, unmatched = _prepare(job)
    if bench.model:
        bench.rescaled = find_rescaled(bench)
    totals = survey(bench)
    if not totals.layers:
        raise TracediffError(_nothing_comparable(totals))
    if job.fast:
        ranking = by_snr(totals)
    elif bench.model:
        ranking = by_blame(bench, totals, bench.model, job.candidate_model)
    else:
        ranking = by_drop(bench, totals)
    mistake = find_mistake(bench, totals, ranking.samples[0])
    if mistake and ranking.is_minor(mistake.tensor):
        mistake = None
    if mistake:
        ranking.put_first(mistake.tensor, mistake.finding)
    verdict, culprits = decide(bench, totals, ranking, mistake)
    exhibits = _exhibits(job, bench, totals, ranking)
    unmatched += _left_out(totals)
    return Report(
        verdict,
        outputs=[_output(name, totals) for name in bench.topology.outputs],
        rows=[_row(rank, name, bench, totals, ranking) for rank, name in enumerate(ranking.order, 1)],
        unmatched=unmatched,
        warnings=_warnings(job, bench, totals, ranking),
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
        exhibits=exhibits,
    )


def _prepare(job: Job) -> tuple[Bench, list[Unmatched]]:
    reference, candidate = job.reference, job.candidate
    if len(reference.samples) != len(candidate.samples):
        raise TracediffError(
            f"The reference has {counted(len(reference.samples), 'sample')} and the candidate has "
            f"{len(candidate.samples)}. Give both the same inputs."
        )
    pairs, unmatched = match(reference, candidate)
    topology = reference.info.topology
    inputs = topology.inputs if topology and topology.nodes else ()
    if all(pair.tensor in inputs for pair in pairs):
        raise TracediffError(
            f"No tensors could be paired. The reference has {some(n for n in reference.names if n not in inputs)}; "
            f"the candidate has {some([*candidate.names, *candidate.info.unplaced])}. "
            "Check that both come from one model; for a vendor's dump, pair them with --map."
        )
    model = None if job.fast else job.float_model
    bench = Bench(reference, candidate, pairs, model, job.max_memory, job.custom_ops)
    for name in preprocessed_inputs(bench):
        bench.unpair(name)
        unmatched.append(Unmatched(name, "reference", "the candidate takes it raw, and preprocesses it"))
    for name in job.exhibit:
        if name not in bench.pairs:
            nearest = some(get_close_matches(name, bench.pairs, 3) or bench.pairs)
            raise TracediffError(f"{name!r} is not a paired tensor. The nearest are {nearest}.")
    return bench, unmatched


def _nothing_comparable(totals: Survey) -> str:
    found = some(f"{name} is {shapes}" for name, shapes in totals.misshapen.items())
    return f"No paired tensors hold numbers of the same shape ({found}). Give both sides the same inputs."


def _output(name: str, totals: Survey) -> Output:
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


def _row(rank: int, name: str, bench: Bench, totals: Survey, ranking: Ranking) -> Layer:
    layer, pair, found = totals.layers[name], bench.pairs[name], ranking.findings.get(name)
    sums = totals.outputs[name].sums if name in totals.outputs else layer.accumulated
    node, alias = bench.topology.producers.get(name), bench.candidate.info.aliases.get(pair.candidate_tensor)
    channel, channel_snr_db = sums.worst_channel() or (None, None)
    cosine, mae, max_abs_error = _finite_metrics(sums)
    return Layer(
        rank=rank,
        tensor=name,
        node=node.name if node else None,
        op=node.op if node else "Input" if name in bench.topology.inputs else None,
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


def _left_out(totals: Survey) -> list[Unmatched]:
    reasons = {name: f"shape mismatch: {shapes}" for name, shapes in totals.misshapen.items()}
    reasons |= dict.fromkeys(sorted(totals.not_numeric), "not a tensor of numbers")
    return [
        Unmatched(name, "reference", reason) for name, reason in reasons.items() if name not in totals.layers
    ]


def _warnings(job: Job, bench: Bench, totals: Survey, ranking: Ranking) -> list[Notice]:
    reference, candidate = job.reference, job.candidate
    notices = [*input_differences(reference, candidate), *setting_differences(reference.info, candidate.info)]
    if bench.preprocesses_itself:
        notices = [n for n in notices if n.code not in ("different-inputs", "different-preprocessing")]
    if totals.misshapen:
        first = bench.in_graph_order(totals.misshapen)[0]
        message = (
            f"Shapes differ in {counted(len(totals.misshapen), 'tensor')}, first in {first}: "
            f"{totals.misshapen[first]}. A sample in which they differ is not scored."
        )
        notices.append(Notice("shape-mismatch", message))
    if transposed := [name for name, order in bench.orders.items() if order]:
        message = (
            f"The candidate holds {some(transposed, 3)} transposed; they were compared after reordering."
        )
        notices.append(Notice("transposed", message))
    if ranking.method == "drop":
        message = (
            "With no float model to replay, layers are ranked by the drop in SNR across each. That is weaker, "
            "and gives no causes. Name the float model with --model."
        )
        notices.append(Notice("no-float-model", message))
    return list(
        dict.fromkeys([*reference.info.warnings, *candidate.info.warnings, *bench.warnings, *notices])
    )


def _exhibits(job: Job, bench: Bench, totals: Survey, ranking: Ranking) -> Exhibits:
    exhibits = Exhibits(job.reference.info, job.candidate.info, bench.model, job.candidate_model)
    leading = [] if job.fast else ranking.order[: len(ranking.impacts.views) or LEADING // 2]
    for name in dict.fromkeys([*leading, *job.exhibit]):
        view = next(iter(ranking.impacts.views.get(name, [])), None) or bench.view(name, ranking.samples[0])
        if view and name in totals.layers:
            sums = totals.layers[name].accumulated
            channels = np.array(list(map(snr_db, sums.channel_signal, sums.channel_error)))
            grid = grid_of(view.candidate, bench.declared(name))
            exhibits.layers[name] = Exhibit(view, grid, bench.channel_axis(name, view.reference), channels)
    exhibits.outputs.update(totals.worst_outputs)
    return exhibits
