"""A whole repair: set samples aside, search on the others, and report the result on those."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tracediff.backends.live import split_batches
from tracediff.backends.options import RunOptions, plain_options
from tracediff.backends.ort import OrtTrace
from tracediff.base import progress, thresholds
from tracediff.base.errors import TracediffError, WarningRecord, collect_warnings, merge_warnings
from tracediff.data.inputs.samples import Inputs
from tracediff.experiments.building import finish_model
from tracediff.experiments.candidates import OnnxCandidate, open_experiment
from tracediff.experiments.onnx_layers import OnnxLayers
from tracediff.experiments.plan import InFloat, Plan, SplitOutput
from tracediff.experiments.remedies.table import Change
from tracediff.experiments.settings import settings_from_plan
from tracediff.graph.model import Model
from tracediff.judging.agreement import Generation
from tracediff.judging.kinds import Choice
from tracediff.judging.user_metric import UserMetric
from tracediff.measure.generation import Answers, Decoder, answer_prompts
from tracediff.measure.prepare import prepare
from tracediff.measure.setup import Sides
from tracediff.repair.budget import Budget, Precision
from tracediff.repair.cost import Cost, count_file_bytes
from tracediff.repair.features import find_features
from tracediff.repair.following import follow_search
from tracediff.repair.measuring import HeldOut, list_alternatives
from tracediff.repair.result import Option, RepairResult, Split, Step
from tracediff.repair.samples import ENOUGH_SAMPLES, drop_copies, split_samples, split_stream
from tracediff.repair.search import Goal, Search, State
from tracediff.repair.suitability import check_pairs, require_comparable, require_twins
from tracediff.streams import choose_steps, find_stream

_MOVED_PERCENT = 10.0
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
    max_latency: float | None = None  # as multiples of the candidate's
    max_size: float | None = None
    remedy: Change | None = None  # to apply, with no search

    def __post_init__(self) -> None:
        if not 0 <= (percent := self.max_float_percent or 0) <= 100:
            raise TracediffError(f"--max-float takes a percentage from 0 to 100, but found {percent}.")
        if not math.isfinite(self.target_snr_db or 0):
            raise TracediffError(f"--target-snr takes decibels, such as 30, but found {self.target_snr_db}.")
        if self.time_limit_s is not None and not self.time_limit_s > 0:
            raise TracediffError(f"--time-limit takes seconds above 0, but found {self.time_limit_s:g}.")
        for flag, ratio in {"--max-latency": self.max_latency, "--max-size": self.max_size}.items():
            if ratio is not None and not ratio >= 1:
                raise TracediffError(
                    f"{flag} takes a multiple of the candidate's, 1 or more, but found {ratio:g}."
                )
        if self.remedy and {self.max_latency, self.max_size, self.max_float_percent, self.time_limit_s} != {
            None
        }:
            raise TracediffError(
                "--plan makes no search. Leave out --max-float, --max-latency, --max-size and --time-limit."
            )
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
        layers, held = pair_models(float_model, candidate, inputs, wanted, answers)
    for record in (first := check_pairs(layers.setup)):
        progress.tell(record.message)
    percent = _MOVED_PERCENT if wanted.max_float_percent is None else wanted.max_float_percent
    paired, budget = layers.paired, Budget(layers, percent)
    watched = [] if paired.sides.stream else find_features(paired, len(layers.samples))
    paired.release()
    experiment = open_experiment(paired, OnnxCandidate(layers, watched), layers.samples, watched)
    search = Search(layers, experiment, budget, _make_goal(layers, wanted, percent))
    states, stopped_by = follow_search(search, deadline, lambda plan: keep(finish_model(layers, plan)))
    keep(finish_model(layers, states[-1].plan))  # the last one may have been interrupted

    held_out, start, rejected = HeldOut(layers, budget, held), states[0], None
    chosen = states if stopped_by else held_out.drop_fitted(states)
    model = finish_model(layers, chosen[-1].plan)
    generations = _follow_answers(
        layers, answers, [candidate, model] if chosen[-1].plan else [candidate], held
    )
    if held_out.is_worse(chosen[-1], start) or (generations and generations[-1].kl > generations[0].kl):
        rejected, chosen, generations = held_out.run(chosen[-1]), [start], generations[:1]
        model = finish_model(layers, Plan())
    if chosen != states:
        keep(model)
    end, plan = chosen[-1], chosen[-1].plan
    float_ms, before_ms, after_ms = search.meter.time_ms([layers.float_model, layers.given, model])
    failures = (
        WarningRecord("not-run", f"{name!r} could not be run. {why}") for name, why in search.not_run.items()
    )
    return RepairResult(
        target_snr_db=wanted.target_snr_db,
        search_samples=_list_labels(layers, layers.samples),
        held_out_samples=_list_labels(layers, held),
        stream=paired.sides.stream,
        layer_count=len(budget.counted),
        movable_layer_count=budget.movable,
        float_file_bytes=count_file_bytes(float_model),
        float_latency_ms=float_ms,
        before=held_out.measure(start, before_ms),
        after=held_out.measure(end, after_ms if plan else before_ms),
        steps=[
            Step.of(
                own.change,
                own.trial.snr_db,
                held_out.run(own).snr_db if held and (own is end or not stopped_by) else None,
            )
            for own in chosen
            if own.change
        ],
        is_confirmed=bool(held and plan) and held_out.run(end).beats(held_out.run(start), 0),
        rejected_snr_db=rejected.snr_db if rejected else None,
        stopped_by=stopped_by,
        moved_to_8_bits=_list_moved(layers, budget, plan, "8 bits"),
        moved_to_16_bits=_list_moved(layers, budget, plan, "16 bits"),
        moved_to_float=_list_moved(layers, budget, plan, "float"),
        split_outputs={name: _describe_split(layers, name) for name in sorted(plan.tensors(SplitOutput))},
        beyond_budget=None if rejected else _offer(budget, search.beyond_budget, end),
        alternatives=[]
        if rejected
        else list_alternatives([s for s in search.measured if s not in states[len(chosen) :]], search.meter),
        warnings=list(merge_warnings(first, paired.sides.reference.info.warnings, warnings, failures)),
        model=model,
        settings=settings_from_plan(layers, plan),
        generations=generations,
    )


def _make_goal(layers: OnnxLayers, wanted: RepairOptions, percent: float) -> Goal:
    metric = layers.setup.judge.user_metric
    return Goal(
        wanted.target_snr_db,
        allows_moves=percent > 0,
        is_hurried=bool(wanted.time_limit_s) or _is_large(layers),
        evaluated=metric.evaluated.status if metric and metric.evaluated else None,
        is_for_npu=wanted.options.target == "npu",
        most_cost=Cost(wanted.max_latency or math.inf, wanted.max_size or math.inf),
        is_timed=bool(wanted.time_limit_s),
        given=wanted.remedy,
    )


def _describe_split(layers: OnnxLayers, output: str) -> Split:
    concat = layers.setup.topology.producers[output]
    return Split(list(concat.inputs), layers.float_model.attributes(concat)["axis"])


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
    if stream := None if answers else find_stream(float_model, inputs, wanted.state, options):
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
