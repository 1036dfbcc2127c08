"""A whole repair: set samples aside, search on the others, and report the result on those."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tracediff.diff.experiments.candidate_runs import CandidateRuns
from tracediff.diff.prepare import prepare
from tracediff.diff.setup import Sides
from tracediff.errors import TracediffError, collect_warnings, merge_warnings, pluralize
from tracediff.graph.model import Model
from tracediff.graph.qoperator import split_operators
from tracediff.inputs.samples import Inputs
from tracediff.judging.kinds import Choice
from tracediff.repair.analysis import Analysis
from tracediff.repair.build import finish_model
from tracediff.repair.evaluate import SLIP_DB, Evaluation, evaluate, measure_latency_ms
from tracediff.repair.features import find_features
from tracediff.repair.following import follow_search
from tracediff.repair.plan import Plan
from tracediff.repair.result import Figures, MetricFigure, Option, RepairResult, Step
from tracediff.repair.samples import ENOUGH_SAMPLES, drop_copies, split_samples
from tracediff.repair.search import Goal, Search, State
from tracediff.repair.settings import settings_from_plan
from tracediff.repair.suitability import check_pairs, require_comparable, require_twins
from tracediff.runners.batches import split_batches
from tracediff.runners.options import RunOptions, plain_options
from tracediff.runners.ort import OrtTrace
from tracediff.support import progress

_WORTH_OFFERING_DB = 3.0
_LARGE_VALUES = 20_000_000  # weights and one sample's tensors; beyond this a diagnosis takes a minute


@dataclass(frozen=True)
class RepairOptions:
    target_snr_db: float | None = None
    max_float_percent: float = 10.0
    options: RunOptions = field(default_factory=RunOptions)
    judge: Sequence[Choice] = ()
    time_limit_s: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= (percent := self.max_float_percent) <= 100:
            raise TracediffError(f"--max-float takes a percentage from 0 to 100, but found {percent}.")
        if not math.isfinite(self.target_snr_db or 0):
            raise TracediffError(f"--target-snr takes decibels, such as 30, but found {self.target_snr_db}.")
        if self.time_limit_s is not None and not self.time_limit_s > 0:
            raise TracediffError(f"--time-limit takes seconds above 0, but found {self.time_limit_s:g}.")
        if (runtime := self.options.runtime) != "onnxruntime":
            raise TracediffError(f"fix runs models in onnxruntime only. Leave out --runtime {runtime}.")


@np.errstate(all="ignore")  # NaN and infinity are findings here, not accidents
def repair(
    float_model: Model,
    candidate: Model,
    inputs: Inputs,
    wanted: RepairOptions,
    keep: Callable[[Model], None] = lambda _: None,
) -> RepairResult:
    """Each better model goes to `keep` at once, so that a process that is killed leaves its best."""
    deadline = time.monotonic() + (wanted.time_limit_s or math.inf)
    with collect_warnings() as warnings:
        analysis, held_out = analyse(float_model, candidate, inputs, wanted)
    for record in (first := check_pairs(analysis.setup)):
        progress.tell(record.message)
    movable = int(len(analysis.layers.all) * wanted.max_float_percent / 100)
    is_hurried = bool(wanted.time_limit_s) or _is_large(analysis)
    search = Search(analysis, Goal(wanted.target_snr_db, movable, wanted.max_float_percent > 0, is_hurried))
    states, stopped_by = follow_search(search, deadline, lambda plan: keep(finish_model(analysis, plan)))
    keep(model := finish_model(analysis, states[-1].plan))  # the last one may have been interrupted

    # Only now are the held-out samples run. They choose no step, and can only reject them all.
    measured = dict.fromkeys([states[0], states[-1]] if stopped_by else states) if held_out else ()
    if held_out:
        progress.tell(f"Measuring on {pluralize(len(held_out), 'held-out sample')}.")
    results = {state: evaluate(analysis, state.plan, held_out) for state in measured}
    before, after = (results.get(state, state.result) for state in (states[0], states[-1]))
    rejected = None
    if after.gain_db(before) < 0 or after.is_worse_than(before):
        rejected, states, after = after, states[:1], before
        keep(model := finish_model(analysis, Plan()))
    plan, beyond = states[-1].plan, None if rejected else search.beyond_budget
    changes = [state.change for state in states if state.change]
    is_confirmed = after.beats(before, 0) and after.snr_db > before.snr_db - SLIP_DB
    return RepairResult(
        target_snr_db=wanted.target_snr_db,
        search_samples=[analysis.inputs.labels[sample] for sample in analysis.runs.samples],
        held_out_samples=[analysis.inputs.labels[sample] for sample in held_out],
        layer_count=len(analysis.layers.all),
        movable_layer_count=movable,
        before=_figures(analysis, finish_model(analysis, Plan()), states[0], before),
        after=_figures(analysis, model, states[-1], after),
        steps=[
            Step.of(state.change, state.result.snr_db, results[state].snr_db if state in results else None)
            for state in states
            if state.change
        ],
        is_confirmed=bool(held_out and changes and is_confirmed),
        rejected_snr_db=rejected.snr_db if rejected else None,
        stopped_by=stopped_by,
        moved_to_8_bits=analysis.labels(plan.moved_to("8 bits")),
        moved_to_16_bits=analysis.labels(plan.moved_to("16 bits")),
        moved_to_float=_list_in_float(analysis, plan),
        beyond_budget=_offer(analysis, beyond, states[-1]),
        warnings=list(merge_warnings(first, analysis.reference.info.warnings, warnings)),
        model=model,
        decision=settings_from_plan(analysis, plan, changes),
    )


def analyse(
    float_model: Model, candidate: Model, inputs: Inputs, wanted: RepairOptions
) -> tuple[Analysis, list[int]]:
    """Pair the models as `compare` does, and say which samples are held out."""
    require_twins(float_model, candidate)
    options, model = wanted.options, split_operators(candidate)
    open_float = partial(OrtTrace, float_model, options=plain_options(options, options.opt_level))
    inputs, sides = (
        inputs.adapt(candidate.inputs).adapt(float_model.inputs),
        [float_model.inputs, candidate.inputs],
    )
    inputs = split_batches(inputs, sides, open_float, options.max_memory, ENOUGH_SAMPLES)
    inputs = drop_copies(inputs, float_model.inputs)
    searched, held_out = split_samples(len(inputs))
    reference = open_float(inputs)
    paired = prepare(
        Sides(reference, OrtTrace(model, inputs, options), float_model, model, options), wanted.judge
    )
    require_comparable(paired, candidate)
    assert paired.float_model
    runs = CandidateRuns(paired, paired.float_model, model, searched, find_features(paired, len(searched)))
    paired.release()
    return Analysis(paired, runs, inputs, candidate), held_out


def _is_large(analysis: Analysis) -> bool:
    weights = sum(math.prod(tensor.dims) for tensor in analysis.float_model.stored.values())
    return weights + sum(analysis.reference.sizes().values()) > _LARGE_VALUES


def _list_in_float(analysis: Analysis, plan: Plan) -> list[str]:
    """In a float16 model, layers without weights move too, although --max-float does not count them."""
    moved = analysis.labels(plan.moved_to("float"))
    return (
        moved if analysis.topology.is_quantized else analysis.setup.in_graph_order({*moved, *plan.in_float})
    )


def _offer(analysis: Analysis, forbidden: State | None, best: State) -> Option | None:
    if not forbidden or forbidden.result.snr_db < best.result.snr_db + _WORTH_OFFERING_DB:
        return None
    return Option(
        math.ceil(100 * len(forbidden.plan.moved) / len(analysis.layers.all)), forbidden.result.snr_db
    )


def _figures(analysis: Analysis, model: Model, state: State, result: Evaluation) -> Figures:
    score, removed = result.score, sum(params is None for params in state.plan.params.values())
    return Figures(
        snr_db=result.snr_db,
        snr_range_db=result.snr_range_db,
        agreement=score.agreement if score.agreement_value is not None else None,
        agreement_range=result.agreement_range,
        metrics=[MetricFigure(metric.tensor, metric.label, snr) for metric, snr in score.snrs.items()],
        search_snr_db=state.result.snr_db,
        layer_count_outside_int8=len(analysis.layers.outside_int8.union(state.plan.moved)),
        fused_quantizer_count=removed,
        file_bytes=model.proto.ByteSize() + sum(file.stat().st_size for file in model.weight_files),
        latency_ms=measure_latency_ms(analysis, model),
    )
