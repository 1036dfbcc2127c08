"""A whole repair: set samples aside, search on the others, and report the result on those."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tracediff.backends.live import split_batches
from tracediff.backends.options import plain_options
from tracediff.backends.ort import OrtTrace
from tracediff.base import progress, thresholds
from tracediff.base.errors import (
    TracediffError,
    WarningRecord,
    collect_warnings,
    first_few,
    merge_warnings,
    pluralize,
)
from tracediff.data.inputs.samples import Inputs
from tracediff.diagnosis.ranking import rank_by_snr
from tracediff.diagnosis.wrong_comparison import find_wrong_comparison
from tracediff.experiments.candidates import OnnxCandidate, open_experiment
from tracediff.experiments.onnx_layers import OnnxLayers
from tracediff.experiments.plan import InFloat, Plan, SplitOutput
from tracediff.experiments.settings import settings_from_plan
from tracediff.graph.model import Model
from tracediff.judging.agreement import Generation
from tracediff.measure.generation import Answers, Decoder, answer_prompts
from tracediff.measure.paired_traces import PairedTraces
from tracediff.measure.prepare import prepare
from tracediff.measure.setup import ComparisonSetup, Sides
from tracediff.measure.stats import measure_samples
from tracediff.repair.cost import Budget, Precision, count_file_bytes
from tracediff.repair.goal import RepairOptions
from tracediff.repair.measuring import HeldOut, list_alternatives
from tracediff.repair.result import Option, RepairResult, Split, Step
from tracediff.repair.samples import ENOUGH_SAMPLES, drop_copies, find_features, split_samples, split_stream
from tracediff.repair.search import Search, State
from tracediff.streams import choose_steps, find_stream

_WORTH_OFFERING_DB = 3.0
_LONGEST_SILENCE_S = 30.0
_ADVICE = "Give the float model that it was made from."


class _OutOfTimeError(Exception):
    pass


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
    for record in (first := _check_pairs(layers.setup)):
        progress.tell(record.message)
    paired, wanted = layers.paired, replace(wanted, metric=layers.setup.judge.user_metric)
    watched = [] if paired.sides.stream else find_features(paired, len(layers.samples))
    paired.release()
    experiment = open_experiment(paired, OnnxCandidate(layers, watched), layers.samples, watched)
    search = Search(layers, experiment, wanted)
    budget, finish = search.budget, search.meter.finish
    states, stopped_by = _follow_search(search, deadline, lambda plan: keep(finish(plan)))
    keep(finish(states[-1].plan))  # the last one may have been interrupted

    held_out, start, rejected = HeldOut(layers, search, held), states[0], None
    chosen = states if stopped_by else held_out.drop_fitted(states)
    model = finish(chosen[-1].plan)
    generations = _follow_answers(
        layers, answers, [candidate, model] if chosen[-1].plan else [candidate], held
    )
    if held_out.is_worse(chosen[-1], start) or (generations and generations[-1].kl > generations[0].kl):
        rejected, chosen, generations = held_out.run(chosen[-1]), [start], generations[:1]
        model = finish(Plan())
    if chosen != states:
        keep(model)
    end, plan = chosen[-1], chosen[-1].plan
    measured = ([end] if stopped_by else chosen) if held else []
    float_ms, before_ms = search.meter.time_ms([layers.float_model, layers.given])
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
        after=held_out.measure(end, before_ms * search.meter.measure_latency(plan)),
        before=held_out.measure(start, before_ms),
        steps=[
            Step(own.change, own.trial.snr_db, held_out.run(own).snr_db if own in measured else None)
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
        else list_alternatives([s for s in search.gainers if s not in states[len(chosen) :]], search.meter),
        warnings=list(merge_warnings(first, paired.sides.reference.info.warnings, warnings, failures)),
        model=model,
        settings=settings_from_plan(layers, plan),
        generations=generations,
    )


def _follow_search(
    search: Search, deadline: float, keep: Callable[[Plan], None]
) -> tuple[list[State], str | None]:
    """Give each model on the way, and what cut the search short."""
    states, announce, told_at = [search.state], progress.listener.get(), 0.0

    def tell(opening: str, ending: str = "") -> None:
        nonlocal told_at
        told_at = time.monotonic()
        progress.tell(f"{opening} {_describe(states[-1])}{ending}.")

    def look_at_clock(task: str, done: int, total: int | None) -> None:
        """All long work announces its progress, so this is called often."""
        if done != total and time.monotonic() > deadline:
            raise _OutOfTimeError
        if time.monotonic() > told_at + _LONGEST_SILENCE_S:
            tell(f"{task}. Best so far:")
        announce(task, done, total)

    tell("Starting from")
    token = progress.listener.set(look_at_clock)
    try:
        for state in search.run():
            states.append(state)
            tell("Best so far:", f", after {state.change.name}" if state.change else "")
            keep(state.trial.plan)
    except (_OutOfTimeError, KeyboardInterrupt) as stop:
        progress.tell("Stopping, with the best model so far.")
        return states, "interrupt" if isinstance(stop, KeyboardInterrupt) else "time limit"
    finally:
        progress.listener.reset(token)
    return states, None


def _describe(state: State) -> str:
    trial = state.trial
    features = "" if trial.feature_db is None else f" ({trial.feature_db:.1f} dB before the last layer)"
    return f"{trial.snr_db:.1f} dB on {pluralize(len(trial.records), 'search sample')}{features}"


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
    _require_twins(float_model, candidate)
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
    _require_comparable(paired := prepare(sides, wanted.judge, metric=metric), candidate)
    return OnnxLayers(paired, float_model, candidate, inputs, searched), held_out


def _require_twins(float_model: Model, candidate: Model) -> None:
    """Check what can be told without a run."""
    if float_model.topology.is_quantized:
        raise TracediffError(
            f"{float_model.path} is quantized. Give the float model first, and the quantized model second."
        )
    ours, theirs = (model.topology for model in (float_model, candidate))
    if len(ours.inputs) != len(theirs.inputs) and not set(theirs.inputs) <= set(ours.inputs):
        raise TracediffError(
            f"{candidate.path} has the inputs {first_few(theirs.inputs)}, but the float model has "
            f"{first_few(ours.inputs)}. {_ADVICE}"
        )


def _require_comparable(paired: PairedTraces, candidate: Model) -> None:
    """Splicing could turn any model into the float one, so a wrong float model must be caught first."""
    setup = paired.setup
    outputs = setup.judge.judged
    if missing := [name for name in outputs if name not in setup.pairs]:
        raise TracediffError(
            f"{candidate.path} has the outputs {first_few(candidate.topology.outputs)}, but the float model has "
            f"{first_few(missing)}. {_ADVICE}"
        )
    for name in setup.reshaped.intersection(outputs):
        ours, theirs = (list(values.shape) for values in paired.load(name, 0).read_stored(name))
        raise TracediffError(
            f"{candidate.path} gives {name} the shape {theirs}, but the float model {ours}. {_ADVICE}"
        )
    stats = measure_samples(paired, [0])
    if not stats.score.snrs:
        raise TracediffError(f"No output of {candidate.path} is a tensor of numbers, so none can be scored.")
    if mistake := find_wrong_comparison(paired, stats, rank_by_snr(stats), ()):
        raise TracediffError(mistake.text)


def _check_pairs(setup: ComparisonSetup) -> list[WarningRecord]:
    if not (few := setup.describe_few_pairs()):
        return []
    message = (
        f"{few}, which is too little for a full repair. The rest can only move to float, in whole spans. "
        "Give the very export that was quantized."
    )
    return [WarningRecord("few-pairs", message)]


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
