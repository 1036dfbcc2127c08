"""Whether the two sides saw the same input, and if not, what the candidate's preprocessing did."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from tracediff.backends.live import LiveTrace
from tracediff.base import thresholds
from tracediff.base.arrays import Array, is_numeric, subsample
from tracediff.base.errors import TracediffError, warn
from tracediff.base.metrics import energy, noise, snr_between
from tracediff.data.inputs.images import list_resizes, picture_in
from tracediff.data.preprocessing.mistakes import (
    LayoutChange,
    Statistics,
    explain_fit,
    find_mistake,
    fit_affine,
    likely_preset,
    preset_statistics,
)
from tracediff.data.preprocessing.same_input import FirstLayer, is_only_quantized, is_same_scene
from tracediff.diagnosis.causes.catalogue import INPUT, LayerCause
from tracediff.diagnosis.causes.layer_error import LayerError
from tracediff.diagnosis.causes.layouts import fit_type
from tracediff.diagnosis.causes.probe import Change, LayerProbe, open_probe
from tracediff.diagnosis.ranking import Ranking
from tracediff.measure.paired_traces import PairedTraces
from tracediff.measure.raw_inputs import find_first_layer, read_unquantized
from tracediff.measure.stats import ComparisonStats

_NARROWEST_SIGNAL = 64  # values; fewer are a table's columns, whose units differ more than its rows


@dataclass(frozen=True)
class InputMismatch:
    tensor: str  # the input, or the first layer where the input itself is not seen
    problem: str
    diagnosis: LayerCause


def find_input_mismatch(paired: PairedTraces, stats: ComparisonStats, sample: int) -> InputMismatch | None:
    states = paired.sides.stream.pairs.values() if paired.sides.stream else ()
    for name in (name for name in paired.setup.topology.inputs if name not in states):
        if mismatch := (
            _try_other_resizes(paired, name, sample)
            or _compare_input(paired, stats, name, sample)
            or _infer_from_first_layer(paired, stats, name, sample)
        ):
            return mismatch
    return None


def _make_mismatch(tensor: str, problem: str, evidence: str, advice: str) -> InputMismatch:
    return InputMismatch(tensor, problem, LayerCause(replace(INPUT, advice=advice), evidence))


def _compare_input(
    paired: PairedTraces, stats: ComparisonStats, name: str, sample: int
) -> InputMismatch | None:
    differs = name in stats.layers and stats.layers[name].accumulated.snr_db < thresholds.SAME_INPUT_DB
    if not (differs and (values := paired.read(name, sample))):
        return None
    reference, candidate = values.reference, read_unquantized(paired, name, sample, values.candidate)
    snr = snr_between(reference, candidate)
    if snr < thresholds.UNRELATED_DB and (fit := fit_type(reference, candidate)):
        evidence = f"It matches to only {snr:.1f} dB, but its bytes hold the reference's values."
        return _make_mismatch(name, fit[0].meaning, evidence, fit[0].advice)
    is_finite = np.isfinite(candidate).all()
    if snr >= thresholds.SAME_INPUT_DB or not is_finite or is_only_quantized(reference, candidate):
        return None
    first, second = picture_in(reference), picture_in(candidate)
    advice = "Give both sides the same samples, in the same order."
    if candidate.min() == candidate.max():
        problem = f"it is all {candidate.min():g}"
    elif first is None or second is None:
        problem = "it holds other values"
    elif relation := fit_affine(first, second):
        right, caveat = _right_statistics(paired, first)
        explained = explain_fit(relation, right, paired.sides.candidate.info.kind)
        if explained is None:
            return None
        problem, advice = explained[0] + caveat, explained[1]
    elif is_same_scene(first, second):
        problem = "it looks like the same picture after another resize or crop"
        advice = "Resize and crop both alike (see --resize), or give the reference the candidate's own input."
    else:
        problem = "it looks like another picture"
    evidence = f"The candidate's input matches the reference's to only {snr:.1f} dB: {problem}."
    return _make_mismatch(name, problem, evidence, advice)


def _infer_from_first_layer(
    paired: PairedTraces, stats: ComparisonStats, name: str, sample: int
) -> InputMismatch | None:
    """Infer what the first layer was given, where the input looks right or is not seen."""
    layer = find_first_layer(paired.setup, name) if paired.float_model else None
    if not (paired.float_model and layer in stats.layers and layer):
        return None
    if stats.layers[layer].accumulated.snr_db > thresholds.OK_DB:
        return None
    values, feed = paired.read(layer, sample), paired.feed(sample)
    picture = picture_in(feed[name]) if is_numeric(feed[name]) and feed[name].dtype.kind == "f" else None
    if values is None or picture is None or not np.isfinite(values.unscaled).all():
        return None
    if layer in paired.setup.rescaled:
        return None
    run, axis = paired.float_model.compile_part([layer], {}), paired.setup.topology.channel_axis(layer)
    probe = FirstLayer(lambda given: run(feed | {name: given})[layer], feed[name], values.unscaled, axis)
    right, caveat = _right_statistics(paired, picture)
    plain, relation = probe.fit_db(LayoutChange()), probe.fit_affine(len(picture), right)
    is_named = find_mistake(relation, right) is not None
    # A wrong scale on the first layer looks like a plain gain on its input, so `describe_hidden_gain` names both.
    is_plain_gain = np.ptp(relation.gain) < 0.02 * np.abs(relation.gain).max() and (
        np.abs(relation.offset).max() < 0.05 * np.abs(relation.gain).max() * picture.std()
    )
    least = max(plain + 10, thresholds.NAMED_FIT_DB if is_named else thresholds.UNNAMED_FIT_DB)
    if relation.fit_db < least or (is_plain_gain and not is_named):
        return None
    explained = explain_fit(relation, right, paired.sides.candidate.info.kind)
    if explained is None or _reads_right_input(paired, name, layer, sample):
        return None
    evidence = (
        f"This first layer matches float to {relation.fit_db:.0f} dB instead of {plain:.0f} dB if its input is "
        f"altered so that {explained[0]}."
    )
    return _make_mismatch(layer, explained[0] + caveat, evidence, explained[1])


def _reads_right_input(paired: PairedTraces, name: str, layer: str, sample: int) -> bool:
    """Whether the layer is sound on the input that was seen, so that the fault is in that input's quantizer."""
    values = paired.read(layer, sample) if name in paired.setup.pairs else None
    if values is None or values.replayed is None:
        return False
    return snr_between(values.replayed, values.unscaled) > thresholds.POOR_DB


def _right_statistics(paired: PairedTraces, picture: Array) -> tuple[Statistics | None, str]:
    """Find the reference's mean and std, as given or as its values suggest, and a caveat if that is a guess."""
    if given := paired.sides.reference.info.preprocessing:
        mean, std = (np.resize(np.array(given[key], float), len(picture)) for key in ("mean", "std"))
        return (mean, std), ""
    preset, is_certain = likely_preset(picture) or (None, True)
    caveat = "" if is_certain else f" (judging by its range, the reference's has the {preset} normalisation)"
    return preset_statistics(len(picture))[preset] if preset else None, caveat


def _try_other_resizes(paired: PairedTraces, source: str, sample: int) -> InputMismatch | None:
    """Where tracediff resized the image at `source`, find a resize that fits the candidate clearly better."""
    reference, model = paired.sides.reference, paired.float_model
    if not (isinstance(reference, LiveTrace) and reference.inputs.has_image(sample)):
        return None
    tensor = (
        source if source in paired.setup.pairs else find_first_layer(paired.setup, source) if model else None
    )
    values = paired.read(tensor, sample) if tensor else None
    if isinstance(paired.sides.candidate, LiveTrace) or not (tensor and values):  # a model got the same image
        return None
    feed, observed = reference.feed(sample), values.unscaled
    run = model.compile_part([tensor], {}) if model and tensor != source else dict

    def measure(image: Array) -> float:
        expected = run(feed | {source: image})[tensor]
        return snr_between(expected.clip(observed.min(), observed.max()), observed)

    scores = {
        resize: measure(image)
        for resize, image in _resize_again(reference, source, sample)
        if image.shape == feed[source].shape
    }
    snr, best = measure(feed[source]), max(scores, key=scores.__getitem__, default=None)
    if best is None or not scores[best] >= max(snr + thresholds.BETTER_PAIR_DB, thresholds.POOR_DB):
        return None
    warn(
        "other-resize",
        f"The candidate's image was resized as by --resize {best}: {tensor} then agrees to {scores[best]:.0f} dB, "
        f"not {snr:.0f} dB. Add that flag.",
    )
    if snr >= thresholds.SAME_INPUT_DB:  # for a slight difference, the warning will do
        return None
    return _make_mismatch(
        tensor,
        f"it is the same picture after another resize or crop ({best})",
        f"With that resize, this tensor matches to {scores[best]:.0f} dB, not {snr:.0f} dB.",
        f"Compare again with --resize {best}. If the model was not trained that way, change the candidate's resize "
        "instead.",
    )


def _resize_again(reference: LiveTrace, source: str, sample: int) -> Iterator[tuple[str, Array]]:
    inputs = reference.inputs
    for resize in list_resizes(inputs.preprocessing.resize):
        other = replace(inputs, preprocessing=replace(inputs.preprocessing, resize=resize))
        with suppress(TracediffError):  # such as a long strip, which torchvision's way makes too large
            yield resize, other.feed(sample, reference.specs)[source]


def describe_hidden_gain(paired: PairedTraces, ranking: Ranking) -> str | None:
    """Say if one factor on an unseen input explains the leading layer. One on its weights would do the same."""
    tensor, sample, setup = ranking.order[0], ranking.samples[0], paired.setup
    hidden = [
        name for name in setup.topology.inputs if name in setup.sources[tensor] and name not in setup.pairs
    ]
    if not (hidden and paired.float_model and tensor in ranking.faulty):
        return None
    if (values := paired.read(tensor, sample)) is None or values.replayed is None:
        return None
    probe = open_probe(LayerError(paired, paired.float_model, tensor, [values], sample))
    for name in hidden:
        if probe and (gain := _fit_input_gain(probe, name)):
            return (
                f"The first layer, {tensor}, gives what it would if the input {name} were {gain:.3g} times as "
                "large. That input is not in the trace, and a wrong scale in the layer would look the same. "
                "Check how the candidate's input is scaled, or dump it too."
            )
    return None


def _fit_input_gain(probe: LayerProbe, name: str) -> float | None:
    given = probe.inputs.get(name)
    if given is None or given.dtype.kind != "f" or not energy(probe.specified):
        return None

    def scale(gain: float) -> Change:
        return Change(INPUT, values={name: given * gain})

    change = probe.fit(scale, 1, (probe.signal / energy(probe.specified)) ** 0.5)
    # A bias tells a factor before the layer from one after it.
    after = max(probe.measure_gain_or_offset(), probe.rounding)
    most = min((1 - thresholds.NEARLY_ALL) * probe.error, 2 * after)
    if change is None or probe.measure(probe.predict(change)) > most:
        return None
    return float(np.vdot(change.values[name], given) / energy(given))


def describe_alike_samples(paired: PairedTraces, stats: ComparisonStats, ranking: Ranking) -> str | None:
    """Say if the outputs fail only in what varies between samples, and the samples vary too little to test that."""
    score, task = stats.score, stats.assess_task(paired.setup.judge)
    causes = (found.cause for name, found in ranking.diagnoses.items() if name in ranking.faulty)
    only_rounds = all(cause.is_setting and cause.code != "clipping" for cause in causes)
    if task or stats.stream or score.is_sound or not only_rounds:
        return None
    if not score.without_variation().is_sound:
        return None
    samples = subsample(np.array(sorted(stats.by_sample)), thresholds.MOST_TRACED_SAMPLES)
    variation = _measure_variation(paired, samples.tolist())
    if variation > noise(max(thresholds.CLEAR_DB, thresholds.OK_DB - score.snr_db)):
        return None
    return (
        f"The samples are nearly equal: under {variation + 0.005:.0%} of the inputs' variance lies between them. "
        "So little varies in the outputs that ordinary rounding can hide it, and they are otherwise sound. Give varied "
        "samples, or your own --metric if real inputs differ no more than these."
    )


def _measure_variation(paired: PairedTraces, samples: list[int]) -> float:
    """Measure the largest share of an input's variance that lies between samples; 1 where that cannot be told."""
    rows = defaultdict(list)
    for sample in samples:
        for name, values in paired.feed(sample).items():
            is_signal = is_numeric(values) and values.dtype.kind == "f" and values.size >= _NARROWEST_SIGNAL
            if not is_signal:
                return 1.0
            rows[name].append(subsample(values, 4096))
    if len(samples) < 2 or any(len(set(map(len, own))) > 1 for own in rows.values()):
        return 1.0
    tables = (np.array(own, float) for own in rows.values())
    return max(
        (table.var(axis=0, ddof=1).mean() / table.var() for table in tables if table.var()), default=1.0
    )
