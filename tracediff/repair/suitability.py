"""Refuse two models that do not belong together, and warn where too little of them is paired."""

from tracediff.base.errors import TracediffError, WarningRecord, first_few
from tracediff.diagnosis.ranking import rank_by_snr
from tracediff.diagnosis.wrong_comparison import find_wrong_comparison
from tracediff.graph.model import Model
from tracediff.measure.paired_traces import PairedTraces
from tracediff.measure.setup import ComparisonSetup
from tracediff.measure.stats import measure_samples

_ADVICE = "Give the float model that it was made from."


def require_twins(float_model: Model, candidate: Model) -> None:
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


def require_comparable(paired: PairedTraces, candidate: Model) -> None:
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


def check_pairs(setup: ComparisonSetup) -> list[WarningRecord]:
    if not (few := setup.describe_few_pairs()):
        return []
    message = (
        f"{few}, which is too little for a full repair. The rest can only move to float, in whole spans. "
        "Give the very export that was quantized."
    )
    return [WarningRecord("few-pairs", message)]
