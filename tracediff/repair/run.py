"""A whole repair: set samples aside, search on the others, and prove the result on those."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from tracediff.diff.result import Report
from tracediff.diff.run import CompareOptions, compare_traces
from tracediff.diff.setup import Sides
from tracediff.errors import TracediffError, WarningRecord, first_few, pluralize
from tracediff.graph.model import Model
from tracediff.graph.ops import DEQUANTIZE, is_integer_op
from tracediff.inputs.samples import Inputs
from tracediff.judging.kinds import Choice
from tracediff.repair.analysis import QdqAnalysis
from tracediff.repair.evaluate import SLIP_DB, Evaluator, Score
from tracediff.repair.plan import apply_plan
from tracediff.repair.result import GOOD_DB, Figures, MetricFigure, RepairResult, Step, settings_from_plan
from tracediff.repair.search import Search, State
from tracediff.runners.options import RunOptions
from tracediff.runners.ort import OrtTrace

_ENOUGH_SAMPLES = 16
_MOST_SEARCH_SAMPLES = 32
_DIAGNOSED_SAMPLES = 3
_MOST_STEPS = 30

History = list[tuple[State, Score]]  # each model on the way, with its score on the held-out samples


@dataclass(frozen=True)
class RepairOptions:
    target_snr_db: float | None = None
    max_float_percent: float = 10.0
    options: RunOptions = field(default_factory=RunOptions)
    judge: Sequence[Choice] = ()

    def __post_init__(self) -> None:
        if not 0 <= (percent := self.max_float_percent) <= 100:
            raise TracediffError(f"--max-float takes a percentage from 0 to 100, but found {percent}.")
        if not math.isfinite(self.target_snr_db or 0):
            raise TracediffError(f"--target-snr takes decibels, such as 30, but found {self.target_snr_db}.")
        if (runtime := self.options.runtime) != "onnxruntime":
            raise TracediffError(f"fix runs models in onnxruntime only. Leave out --runtime {runtime}.")


def repair(float_model: Model, quantized: Model, inputs: Inputs, goal: RepairOptions) -> RepairResult:
    require_qdq(float_model, quantized)
    inputs = inputs.adapt(quantized.inputs).adapt(float_model.inputs)
    searched = list(range(0, len(inputs), 2 * math.ceil(len(inputs) / 2 / _MOST_SEARCH_SAMPLES)))
    held_out = [sample for sample in range(len(inputs)) if sample not in searched]
    reference = OrtTrace(float_model, inputs.select(searched), goal.options)
    evaluator = held_out_evaluator = Evaluator(reference, quantized, goal.options, goal.judge)
    if held_out:
        held_out_evaluator = Evaluator(
            OrtTrace(float_model, inputs.select(held_out), goal.options), quantized, goal.options, goal.judge
        )
    analysis = QdqAnalysis(reference, quantized, goal.options)
    movable = int(len(analysis.layers) * goal.max_float_percent / 100)

    def diagnose(model: Model, score: Score) -> Report:
        few = reference.inputs.select(score.worst_samples[:: math.ceil(len(searched) / _DIAGNOSED_SAMPLES)])
        float_trace, trace = (OrtTrace(side, few, goal.options) for side in (float_model, model))
        return compare_traces(
            Sides(float_trace, trace, float_model, model, goal.options),
            CompareOptions(judge=goal.judge, tries_remedies=False),
        )

    search = Search(analysis, evaluator, diagnose)
    history = [(search.state, held_out_evaluator.score(quantized))]
    while len(history) <= _MOST_STEPS:
        snr = min(history[-1][0].score.snr_db, history[-1][1].snr_db)
        is_good = snr >= (GOOD_DB if goal.target_snr_db is None else goal.target_snr_db)
        has_met_target = is_good and goal.target_snr_db is not None
        if has_met_target or not (state := search.step(0 if is_good else movable)):
            break
        history.append((state, held_out_evaluator.score(apply_plan(analysis, state.plan))))
    history, dropped = _confirmed(history)

    plan = history[-1][0].plan
    return RepairResult(
        target_snr_db=goal.target_snr_db,
        search_samples=list(reference.samples),
        held_out_samples=[inputs.labels[sample] for sample in held_out],
        layer_count=len(analysis.layers),
        movable_layer_count=movable,
        before=_figures(analysis, evaluator, *history[0]),
        after=_figures(analysis, evaluator, *history[-1]),
        steps=[
            Step(c.name, list(c.tensors), c.cause, state.score.snr_db, score.snr_db if held_out else None)
            for state, score in history
            if (c := state.change)
        ],
        moved_to_16_bits=analysis.labels(plan.in_16_bits & analysis.layers),
        moved_to_float=analysis.labels(plan.in_float & analysis.layers),
        warnings=list(dict.fromkeys([*reference.info.warnings, *_sample_warnings(len(inputs)), *dropped])),
        model=apply_plan(analysis, plan),
        decision=settings_from_plan(analysis, plan, [state.change for state, _ in history if state.change]),
    )


def require_qdq(float_model: Model, quantized: Model) -> None:
    if float_model.topology.is_quantized:
        raise TracediffError(
            f"{float_model.path} is quantized. Give the float model first, and the quantized model second."
        )
    ops = dict.fromkeys(node.op for node in quantized.topology.nodes)
    integer_ops = list(filter(is_integer_op, ops))
    if integer_ops or DEQUANTIZE not in ops:
        found = f"integer operators ({first_few(integer_ops, 3)})" if integer_ops else f"no {DEQUANTIZE}"
        raise TracediffError(
            f"fix repairs QDQ models only, but {quantized.path} has {found}. Quantize statically in the QDQ format, "
            "or run compare with --export for lists to give your toolchain."
        )


def _confirmed(history: History) -> tuple[History, list[WarningRecord]]:
    """Undo the last steps for as long as the held-out samples say that an earlier model was better."""
    kept = list(history)
    while kept[-1][1].is_worse_than(kept[0][1]) or any(
        kept[-1][1].snr_db < score.snr_db - SLIP_DB for _, score in kept
    ):
        kept.pop()
    message = (
        f"Undid the last {pluralize(len(history) - len(kept), 'step')}: a gain on the search samples was a loss on "
        "the held-out ones. More samples would make the search surer."
    )
    return kept, [WarningRecord("steps-undone", message)] if len(kept) < len(history) else []


def _sample_warnings(count: int) -> list[WarningRecord]:
    if count >= _ENOUGH_SAMPLES:
        return []
    unproven = "none can be held out, so nothing is proven"
    problem = unproven if count < 2 else "the figures may be off by several dB"
    message = f"Too few samples: with {count}, {problem}. Give {_ENOUGH_SAMPLES} or more."
    return [WarningRecord("few-samples", message)]


def _figures(analysis: QdqAnalysis, evaluator: Evaluator, state: State, held_out: Score) -> Figures:
    model = apply_plan(analysis, state.plan)
    return Figures(
        snr_db=held_out.snr_db,
        metrics=[
            MetricFigure(metric.tensor, metric.label, snr)
            for metric, snr in zip(held_out.metrics, held_out.by_metric, strict=True)
        ],
        search_snr_db=state.score.snr_db,
        layer_count_outside_int8=len(analysis.outside_int8 | state.plan.moved(analysis)),
        file_bytes=model.proto.ByteSize() + sum(file.stat().st_size for file in model.weight_files),
        latency_ms=evaluator.latency_ms(model),
    )
