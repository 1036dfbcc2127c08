"""Notice that the comparison itself is wrong, so that no layer is blamed for it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array, is_numeric
from tracediff.base.errors import WarningRecord, first_few, warn
from tracediff.base.metrics import SNR_LIMIT_DB, snr_between
from tracediff.data.preprocessing.same_input import is_same_feed
from tracediff.data.traces.trace import Trace
from tracediff.diagnosis.causes.layer_error import LayerError
from tracediff.diagnosis.causes.weights import fit_weights
from tracediff.diagnosis.input_mismatch import describe_alike_samples, describe_hidden_gain
from tracediff.diagnosis.ranking import Ranking
from tracediff.graph.emulation import uses_float16
from tracediff.graph.model import Model, bodies
from tracediff.measure.candidate_layer import read_layer_weights
from tracediff.measure.paired_traces import PairedTraces
from tracediff.measure.raw_inputs import find_first_layer
from tracediff.measure.setup import ComparisonSetup, Sides
from tracediff.measure.stats import ComparisonStats

_MOST_COMPARED_SAMPLES = 64
_READS_NAN = ("IsNaN", "IsInf", "Imputer", "TreeEnsemble")


@dataclass(frozen=True)
class WrongComparison:
    code: str
    status: str  # input or inconclusive
    text: str  # what is wrong, and in the last sentence what to do
    spoils_figures: bool = False  # so that even a good one means nothing

    def answer(self, question: str) -> dict[str, str]:
        """Give what is wrong as the answer to `question`, and the advice as its own."""
        problem, _, advice = self.text.rpartition(". ")
        return {question: f"{problem}.", "advice": advice}


def find_wrong_comparison(
    paired: PairedTraces, stats: ComparisonStats, ranking: Ranking, warnings: Sequence[WarningRecord]
) -> WrongComparison | None:
    # An export must agree on any input.
    wrong_feed = None if paired.sides.hooked else _find_wrong_feed(warnings)
    mistake = _find_nan(paired, stats) or wrong_feed or _find_swapped_sides(paired.sides)
    if mistake or stats.score.is_surely_sound:
        return mistake
    return (
        _find_noise(paired.setup)
        or _find_other_weights(paired, stats)
        or _as_doubt("hidden-gain", describe_hidden_gain(paired, ranking))
        or _find_other_frame(paired, stats, ranking)
        or _as_doubt("alike-samples", describe_alike_samples(paired, stats, ranking))
    )


def _as_doubt(code: str, text: str | None) -> WrongComparison | None:
    return WrongComparison(code, "inconclusive", text) if text else None


def list_remarks(
    sides: Sides, setup: ComparisonSetup, stats: ComparisonStats, warnings: Sequence[WarningRecord]
) -> Iterator[str]:
    runtime, model = sides.candidate.info.runtime, sides.candidate_model
    is_identical = stats.score.snr_db >= thresholds.FLOAT_NOISE_DB
    is_on_cpu = runtime.get("provider", "CPU").startswith("CPU")
    if is_identical and is_on_cpu and not sides.hooked and _is_plain_float(sides.candidate, model):
        is_same = sides.candidate.info.model_sha256 == sides.reference.info.model_sha256
        yield (
            f"The candidate is {'the same' if is_same else 'a'} float model, with no quantization in it. "
            "If you meant to test a quantized model, this is not it."
        )
    if sides.candidate.info.rounds_float16:
        plain = min((output.sums.snr_db for output in stats.outputs.values()), default=-SNR_LIMIT_DB)
        is_hidden = plain > stats.score.snr_db + thresholds.CLEAR_DB and not stats.score.is_sound
        hidden = f"; a CPU hides the loss by computing in float32 ({plain:.1f} dB)" if is_hidden else ""
        yield f"It was judged as float16 hardware would run it, with {runtime['float16']}{hidden}."
    varying = setup.judge.data_shaped.intersection(stats.misshapen).difference(setup.judge.detections)
    if unseen := stats.score.only_lengths:
        yield (
            f"The values of {unseen[0]} were not judged, since its length differs in every sample. The figures leave "
            "out the layers that follow that length, which may lose more."
        )
    elif name := next((name for name in setup.judge.judged if name in varying), None):
        yield f"The length of {name} depends on the data; in the samples where it differs, only that is judged."
    if "noise" in runtime and not setup.random:
        yield "The model is random, so both sides were given the same noise."
    yield from (w.message for w in warnings if w.code == "inner-state")
    if stats.score.is_sound:  # the library prints no warning, and these limit what `ok` means
        yield from (w.message for w in warnings if w.code in ("untested-value", "output-order"))
    if stats.score.snr_db < thresholds.SURELY_OK_DB:
        yield from (w.message for w in warnings if w.code in ("reduced-precision", "model-changed"))


def _is_plain_float(trace: Trace, model: Model | None) -> bool:
    """Whether the trace is known to come from a model with no quantization and no float16."""
    if model is None:
        return trace.is_converted_float
    return not _is_reduced(trace, model) and not any(any(bodies(node)) for node in model.proto.graph.node)


def _is_reduced(trace: Trace, model: Model | None) -> bool:
    topology = trace.info.topology
    is_half = trace.info.rounds_float16 or bool(model and uses_float16(model))
    return is_half or bool(topology and topology.is_quantized)


def _find_nan(paired: PairedTraces, stats: ComparisonStats) -> WrongComparison | None:
    labels = paired.sides.reference.samples
    expects_nan = any(node.op.startswith(_READS_NAN) for node in paired.setup.topology.nodes)
    if stats.nan_inputs and not expects_nan:
        samples = first_few((labels[sample] for sample in sorted(stats.nan_inputs)), 3)
        text = (
            f"Your input {next(iter(stats.nan_inputs.values()))} holds NaN or infinity, in {samples}, so the results "
            "mean nothing. Check the code that made it, or leave those samples out."
        )
        return WrongComparison("nan-input", "input", text, spoils_figures=True)
    for name, output in stats.outputs.items():
        if (
            name in paired.setup.judge.judged
            and output.worst[1].size
            and not np.isfinite(output.worst[1]).any()
        ):
            text = (
                f"The reference itself gives only NaN or infinity in {name}, so there is nothing to agree with. "
                "Check the inputs, and find where it starts with `tracediff inspect` on the float model."
            )
            return WrongComparison("nan-reference", "inconclusive", text, spoils_figures=True)
    return None


def _find_wrong_feed(warnings: Sequence[WarningRecord]) -> WrongComparison | None:
    mistakes = (WrongComparison(w.code, "input", w.message) for w in warnings if w.code == "normalised-twice")
    return next(mistakes, None)


def _find_swapped_sides(sides: Sides) -> WrongComparison | None:
    is_reduced = sides.reference.info.quantizations or _is_reduced(
        sides.reference, sides.reference.onnx_model
    )
    if not (is_reduced and _is_plain_float(sides.candidate, sides.candidate_model)):
        return None
    text = (
        "The two sides look swapped: the reference is quantized or float16, and the candidate is plain float. "
        "Name the float model first."
    )
    return WrongComparison("swapped", "inconclusive", text)


def _find_noise(setup: ComparisonSetup) -> WrongComparison | None:
    if not setup.random:
        return None
    text = (
        f"The model is random, and the two sides drew different noise at {setup.in_graph_order(setup.random)[0]}, so "
        "they differ even if nothing is wrong. Export the model with the noise as an input."
    )
    return WrongComparison("random", "inconclusive", text)


def list_weighted_snrs(setup: ComparisonSetup, stats: ComparisonStats) -> dict[str, float]:
    """Give the own SNR of each layer that has weights."""
    return {
        name: layer.own_snr_db
        for name, layer in stats.layers.items()
        if layer.own_snr_db is not None and any(map(setup.topology.has_weights, setup.nodes(name)))
    }


def is_other_checkpoint(differing: int, weighted: int) -> bool:
    """Whether nearly all layers with weights differ. A fault changes only a few."""
    return differing >= max(thresholds.LEAST_PEERS, thresholds.MOST * weighted)


def _find_other_weights(paired: PairedTraces, stats: ComparisonStats) -> WrongComparison | None:
    sides, own = paired.sides, list_weighted_snrs(paired.setup, stats)
    other = [name for name in own if own[name] < thresholds.SURELY_OK_DB]
    if not is_other_checkpoint(len(other), len(own)) or sides.float_model is None:
        return None
    if sides.candidate_model or sides.candidate.read_stored:
        layers = (read_layer_weights(paired, sides.float_model, name) for name in other)
        count = sum(any(held.is_unrelated for held in layer.weights) for layer in layers if layer)
        evidence = "the stored weights differ from the float model's by more than rounding"
    else:  # a wrong scale or range leaves a likeness
        count = sum(
            own[name] < thresholds.CLEAR_DB and abs(stats.layers[name].accumulated.cosine) < 0.9
            for name in other
        )
        evidence = "the results are unlike what the float weights give"
    if not is_other_checkpoint(count, len(own)):
        return None
    text = (
        f"In {count} of {len(own)} layers with weights, {evidence}. So the candidate was probably made from another "
        "checkpoint, or trained further. Give the float model that it was made from."
    )
    return WrongComparison("other-weights", "inconclusive", text)


def _find_other_frame(
    paired: PairedTraces, stats: ComparisonStats, ranking: Ranking
) -> WrongComparison | None:
    """Find a first layer that no fault explains. Where the candidate's input is not seen, it was fed another."""
    setup, sample = paired.setup, ranking.samples[0]
    for name in (name for name in setup.topology.inputs if name not in setup.pairs):
        tensor = find_first_layer(setup, name)
        values = paired.read(tensor, sample) if tensor in stats.layers and tensor else None
        if not (tensor and values):
            continue
        if (snr := snr_between(values.reference, values.candidate)) >= thresholds.OK_DB:
            continue
        labels, opening = paired.sides.reference.samples, "The candidate's trace holds no input, and"
        if (twin := _find_twin_sample(paired, tensor, values.candidate, snr)) is not None:
            text = (
                f"{opening} what it has for {labels[sample]} matches {labels[twin]} instead: its frames are in "
                "another order. Give -i the frames in the order in which the dump was made."
            )
            return WrongComparison("other-order", "input", text)
        diagnosis = ranking.diagnoses.get(tensor)
        if not (paired.float_model and diagnosis and diagnosis.cause.code == "unexplained"):
            continue
        if setup.is_span(tensor):  # any fault inside it would look the same
            continue
        fit = fit_weights(LayerError(paired, paired.float_model, tensor, [values], sample))
        if (fit is None and snr < thresholds.UNRELATED_DB) or (fit and fit.share < thresholds.MOST):
            text = (
                f"{opening} its first layer, {tensor}, does not follow from {labels[sample]}"
                f"{' under any weights' if fit else ''}. So it was probably made from another frame, or another "
                f"crop{'' if fit else ', unless that layer itself is at fault'}. Give -i the very input that the "
                "dump was made from, or dump the input too."
            )
            return WrongComparison("other-frame", "input" if fit else "inconclusive", text)
    return None


def _find_twin_sample(paired: PairedTraces, tensor: str, candidate: Array, own_snr_db: float) -> int | None:
    """Find the sample for which the reference has what the candidate has here."""
    reference, name = paired.sides.reference, paired.setup.pairs[tensor].reference_tensor
    read, least = reference.reader([name]), max(thresholds.POOR_DB, own_snr_db + thresholds.CLEAR_DB)
    for sample in range(len(reference.samples))[:_MOST_COMPARED_SAMPLES]:
        values = reference.real(name, read(sample)[name])
        if values.shape == candidate.shape and snr_between(values, candidate) > least:
            return sample
    return None


def warn_of_differences(reference: Trace, candidate: Trace, same_inputs: bool) -> None:
    """Warn where the sides were made differently. `same_inputs` is whether they are meant to be fed alike."""
    first, second = reference.info, candidate.info
    if same_inputs and first.topology and second.topology and first.runtime and second.runtime:
        _warn_of_inputs(reference, candidate)
    if same_inputs and (one := first.preprocessing) and (other := second.preprocessing):
        keys = [key for key in ("mean", "std", "bgr", "resize") if one.get(key) != other.get(key)]
        settings = ({key: side.get(key) for key in keys} for side in (one, other))
        _warn_of_setting("different-preprocessing", "preprocessing", *settings)
    if first.kind == second.kind:
        levels, versions = ((first.runtime.get(k), second.runtime.get(k)) for k in ("opt_level", "version"))
        _warn_of_setting("different-opt-level", "optimization levels", *levels)
        _warn_of_setting("different-runtime-version", "runtime versions", *versions)


def _warn_of_setting(code: str, words: str, reference: object, candidate: object) -> None:
    if reference != candidate:
        difference = f"different {words}: {reference} against {candidate}"
        warn(code, f"The traces were made with {difference}. Some of the error may come from that alone.")


def _warn_of_inputs(reference: Trace, candidate: Trace) -> None:
    differing = []
    for sample, label in enumerate(reference.samples):
        first, second = reference.feed(sample), candidate.feed(sample)
        if not all(_is_same_input(first[name], second[name]) for name in first.keys() & second.keys()):
            differing.append(label)
    if differing:
        samples = first_few(differing, 3)
        warn("different-inputs", f"The two sides were given different inputs, in samples {samples}.")


def _is_same_input(first: Array, second: Array) -> bool:
    """Whether two inputs are equal, also where a converted model takes its channels last."""
    return is_same_feed(first, second) or (
        is_numeric(first) and first.ndim > 2 and is_same_feed(np.moveaxis(first, 1, -1), second)
    )
