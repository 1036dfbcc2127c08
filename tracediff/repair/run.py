"""A whole repair: set samples aside, search on the others, and report the result on those."""

import math
import time
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tracediff.backends.live import split_batches
from tracediff.backends.options import RunOptions, plain_options
from tracediff.backends.ort import OrtTrace
from tracediff.backends.session import Session
from tracediff.base import progress, thresholds
from tracediff.base.errors import TracediffError, WarningRecord, collect_warnings, merge_warnings, pluralize
from tracediff.data.inputs.samples import Inputs
from tracediff.experiments.building import finish_model
from tracediff.experiments.candidates import OnnxCandidate, open_experiment
from tracediff.experiments.experiment import Trial
from tracediff.experiments.onnx_layers import OnnxLayers
from tracediff.experiments.plan import InFloat, Plan, Range
from tracediff.experiments.settings import settings_from_plan
from tracediff.graph.expose import save_model
from tracediff.graph.model import Model
from tracediff.judging.generation import Generation
from tracediff.judging.kinds import Choice
from tracediff.judging.user_metric import MetricResult, UserMetric
from tracediff.measure.generation import Answers, Decoder, answer_prompts
from tracediff.measure.prepare import prepare
from tracediff.measure.setup import Sides
from tracediff.repair.budget import Budget, Precision
from tracediff.repair.features import find_features
from tracediff.repair.following import follow_search
from tracediff.repair.intervals import find_agreement_range, find_snr_range
from tracediff.repair.result import Figures, MetricFigure, Option, RepairResult, Step
from tracediff.repair.samples import ENOUGH_SAMPLES, drop_copies, split_samples, split_stream
from tracediff.repair.search import Goal, Search, State
from tracediff.repair.suitability import check_pairs, require_comparable, require_twins
from tracediff.streams import choose_steps, find_stream

_MOVED_PERCENT = 10.0
_TIMED_RUNS = 9
_WORTH_OFFERING_DB = 3.0
_LARGE_VALUES = 20_000_000  # weights and one sample's tensors; beyond this a diagnosis takes a minute


@dataclass(frozen=True)
class RepairOptions:
    target_snr_db: float | None = None
    max_float_percent: float | None = None  # by default 10, and any for a toolchain
    options: RunOptions = field(default_factory=RunOptions)
    judge: Sequence[Choice] = ()
    time_limit_s: float | None = None
    metric: UserMetric | None = None
    state: Sequence[str] = ()
    generate: int | None = None  # the most tokens after each prompt

    def __post_init__(self) -> None:
        if not 0 <= (percent := self.max_float_percent or 0) <= 100:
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
        answers = _answer_prompts(float_model, candidate, inputs, wanted)
        layers, held_out = pair_models(float_model, candidate, inputs, wanted, answers)
    for record in (first := check_pairs(layers.setup)):
        progress.tell(record.message)
    percent = _MOVED_PERCENT if wanted.max_float_percent is None else wanted.max_float_percent
    paired, budget = layers.paired, Budget(layers, percent)
    watched = [] if paired.sides.stream else find_features(paired, len(layers.samples))
    paired.release()
    experiment = open_experiment(paired, OnnxCandidate(layers, watched), layers.samples, watched)
    is_hurried = bool(wanted.time_limit_s) or _is_large(layers)
    metric = layers.setup.judge.user_metric
    task = metric.evaluated.status if metric and metric.evaluated else None
    search = Search(layers, experiment, budget, Goal(wanted.target_snr_db, percent > 0, is_hurried, task))
    states, stopped_by = follow_search(search, deadline, lambda plan: keep(finish_model(layers, plan)))
    keep(model := finish_model(layers, states[-1].plan))  # the last one may have been interrupted

    # Only now are the held-out samples run. They choose no step, and can only reject them all.
    results = _measure_held_out(layers, [states[0], states[-1]] if stopped_by else states, held_out)
    before, after = (results.get(state, state.trial) for state in (states[0], states[-1]))
    is_confirmed, rejected = bool(held_out) and after.beats(before, 0), None
    tasks = [trial.score.task_result for trial in (before, after)]
    if metric and metric.evaluated:
        tasks = [
            metric.evaluated,
            metric.evaluate(partial(save_model, model)) if states[-1].plan else metric.evaluated,
        ]
    generations = _follow_answers(
        layers, answers, [candidate, model] if states[-1].plan else [candidate], held_out
    )
    is_worse = after.gain_db(before) < 0 or after.is_worse_than(before) or _is_evaluated_worse(*tasks)
    if is_worse or (generations and generations[-1].kl > generations[0].kl):
        rejected, states, after, tasks = after, states[:1], before, tasks[:1] * 2
        generations = generations[:1]
        keep(model := finish_model(layers, Plan()))
    plan = states[-1].plan
    failures = (
        WarningRecord("not-run", f"{name!r} could not be run. {why}") for name, why in search.not_run.items()
    )
    return RepairResult(
        target_snr_db=wanted.target_snr_db,
        search_samples=_list_labels(layers, layers.samples),
        held_out_samples=_list_labels(layers, held_out),
        stream=paired.sides.stream,
        layer_count=len(budget.counted),
        movable_layer_count=budget.movable,
        before=_measure_figures(layers, budget, finish_model(layers, Plan()), states[0], before, tasks[0]),
        after=_measure_figures(layers, budget, model, states[-1], after, tasks[1]),
        steps=[
            Step.of(state.change, state.trial.snr_db, results[state].snr_db if state in results else None)
            for state in states
            if state.change
        ],
        is_confirmed=is_confirmed and bool(plan),
        rejected_snr_db=rejected.snr_db if rejected else None,
        stopped_by=stopped_by,
        moved_to_8_bits=_list_moved(layers, budget, plan, "8 bits"),
        moved_to_16_bits=_list_moved(layers, budget, plan, "16 bits"),
        moved_to_float=_list_moved(layers, budget, plan, "float"),
        beyond_budget=None if rejected else _offer(budget, search.beyond_budget, states[-1]),
        warnings=list(merge_warnings(first, paired.sides.reference.info.warnings, warnings, failures)),
        model=model,
        settings=settings_from_plan(layers, plan),
        generations=generations,
    )


def pair_models(
    float_model: Model,
    candidate: Model,
    inputs: Inputs,
    wanted: RepairOptions,
    answers: Answers | None = None,
) -> tuple[OnnxLayers, list[int]]:
    """Pair the models as `compare` does, and say which samples are held out."""
    require_twins(float_model, candidate)
    options, specs = wanted.options, [float_model.inputs, candidate.inputs]
    open_float = partial(OrtTrace, float_model, options=plain_options(options, options.opt_level))
    inputs, lengths = (answers.inputs, answers.lengths) if answers else (inputs, {})
    if stream := None if answers else find_stream(float_model, inputs, wanted.state):
        stream, inputs = choose_steps(stream, float_model, inputs, options, thresholds.TRACED_STEPS)
        labels, (searched, held_out) = stream.labels, split_stream(stream)
    else:
        inputs = inputs.adapt(candidate.inputs).adapt(float_model.inputs)
        inputs = split_batches(inputs, specs, open_float, options.max_memory, ENOUGH_SAMPLES)
        labels, inputs = inputs.labels, drop_copies(inputs, float_model.inputs)
        searched, held_out = split_samples(len(inputs))
    metric = wanted.metric and wanted.metric.bind(labels, float_model.path, candidate.path)
    sides = Sides(
        open_float(inputs),
        OrtTrace(candidate, inputs, options),
        float_model,
        candidate,
        options,
        stream,
        lengths,
    )
    require_comparable(paired := prepare(sides, wanted.judge, metric=metric), candidate)
    return OnnxLayers(paired, float_model, candidate, inputs, searched), held_out


def _answer_prompts(
    float_model: Model, candidate: Model, inputs: Inputs, wanted: RepairOptions
) -> Answers | None:
    if wanted.generate is None:
        return None
    reference = Decoder.open(float_model, plain_options(wanted.options, wanted.options.opt_level))
    return answer_prompts(
        reference, inputs.adapt(candidate.inputs).adapt(float_model.inputs), wanted.generate
    )


def _follow_answers(
    layers: OnnxLayers, answers: Answers | None, models: list[Model], held_out: list[int]
) -> list[Generation]:
    """The search runs each answer at once, so the result is also measured step by step."""
    prompts, options = layers.inputs.select(held_out or layers.samples), layers.paired.sides.options
    return [answers.follow(Decoder.open(model, options), prompts) for model in models] if answers else []


def _measure_held_out(layers: OnnxLayers, states: list[State], samples: list[int]) -> dict[State, Trial]:
    if not samples:
        return {}
    progress.tell(f"Measuring on {pluralize(len(samples), 'held-out sample')}.")
    experiment = open_experiment(layers.paired, OnnxCandidate(layers, is_whole=True), samples)
    return {state: experiment.measure(state.plan) for state in states}


def _is_evaluated_worse(before: MetricResult | None, after: MetricResult | None) -> bool:
    """A command's figure has no range, so any loss counts that leaves the model short of its target."""
    if not (before and after and after.samples is None and after.status == "loss"):
        return False
    return (after.drop or 0) > (before.drop or 0)


def _list_labels(layers: OnnxLayers, samples: Sequence[int]) -> list[str]:
    if stream := layers.paired.sides.stream:
        return [stream.labels[step] for sample in samples for step in stream.spans[sample]]
    return [layers.inputs.labels[sample] for sample in samples]


def _is_large(layers: OnnxLayers) -> bool:
    weights = sum(math.prod(tensor.dims) for tensor in layers.float_model.stored.values())
    return weights + sum(layers.paired.sides.reference.sizes().values()) > _LARGE_VALUES


def _list_moved(layers: OnnxLayers, budget: Budget, plan: Plan, precision: Precision) -> list[str]:
    topology, moved = layers.model.topology, budget.find_moved(plan)
    nodes = sorted((node for node in moved if moved[node] == precision), key=topology.index)
    names = list(dict.fromkeys(layers.label(layers.name(node.outputs[0])) for node in nodes))
    if (
        precision == "float" and not topology.is_quantized
    ):  # layers without weights move too, but are not counted
        return layers.setup.in_graph_order({*names, *plan.tensors(InFloat)})
    return names


def _offer(budget: Budget, forbidden: State | None, best: State) -> Option | None:
    if not forbidden or forbidden.trial.snr_db < best.trial.snr_db + _WORTH_OFFERING_DB:
        return None
    return Option(
        math.ceil(100 * len(budget.find_moved(forbidden.plan)) / len(budget.counted)), forbidden.trial.snr_db
    )


def _measure_figures(
    layers: OnnxLayers, budget: Budget, model: Model, state: State, trial: Trial, task: MetricResult | None
) -> Figures:
    score = trial.score
    return Figures(
        snr_db=trial.snr_db,
        snr_range_db=find_snr_range(trial),
        agreement=score.agreement if score.agreement_value is not None else None,
        agreement_range=find_agreement_range(trial),
        metrics=[MetricFigure(metric.tensor, metric.label, snr) for metric, snr in score.snrs.items()],
        search_snr_db=state.trial.snr_db,
        layer_count_outside_int8=len(budget.outside_int8.union(budget.find_moved(state.plan))),
        fused_quantizer_count=sum(edit.params is None for edit in state.plan.select(Range)),
        file_bytes=model.proto.ByteSize() + sum(file.stat().st_size for file in model.weight_files),
        latency_ms=_measure_latency_ms(layers, model),
        task=task,
        stream_snr_db=_measure_stream_db(layers, state.plan),
    )


def _measure_stream_db(layers: OnnxLayers, plan: Plan) -> float | None:
    if layers.paired.sides.stream is None:
        return None
    return (
        open_experiment(layers.paired, OnnxCandidate(layers), range(len(layers.inputs))).measure(plan).snr_db
    )


def _measure_latency_ms(layers: OnnxLayers, model: Model) -> float:
    session = Session(model, layers.paired.sides.options, is_plain=True)
    run = partial(session.run, layers.inputs.feed(0, model.inputs))
    return 1000 * min(timeit.repeat(run, number=1, repeat=_TIMED_RUNS))  # other programs only ever add time
