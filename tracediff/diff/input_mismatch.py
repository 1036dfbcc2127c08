"""Whether the two sides saw the same input, and if not, what the candidate's preprocessing did."""

from dataclasses import dataclass

import numpy as np

from tracediff.diff.causes.finding import Diagnosis
from tracediff.diff.measure import ComparisonStats
from tracediff.diff.paired_traces import PairedTraces
from tracediff.numerics.levels import find_levels
from tracediff.numerics.metrics import energy, snr_between
from tracediff.preprocessing.affine_fit import (
    LayoutChange,
    fit_affine,
    likely_preset,
    preset_statistics,
    same_scene,
)
from tracediff.preprocessing.first_layer import FirstLayer, first_layer, picture_in
from tracediff.preprocessing.mistakes import Statistics, explain, name_scaling
from tracediff.support.arrays import Array, is_numeric

_SAME_DB = 35.0
_SOUND_LAYER_DB = 20.0


@dataclass(frozen=True)
class InputMismatch:
    tensor: str  # the input, or the first layer where the input itself is not seen
    problem: str
    finding: Diagnosis


def preprocessed_inputs(paired: PairedTraces) -> list[str]:
    """Inputs that the candidate has under the same name, but takes raw and preprocesses by itself."""
    found = []
    for name in paired.pairs.keys() & set(paired.topology.inputs):
        view, layer = paired.view(name, 0), first_layer(paired, name)
        # With no view, the candidate takes another layout or size.
        ours = view.reference if view else paired.reference.feed(0).get(name)
        is_picture = isinstance(ours, np.ndarray) and ours.dtype.kind == "f" and picture_in(ours) is not None
        if is_picture and (view is None or snr_between(view.reference, view.candidate) < 10):
            after = paired.view(layer, 0) if layer else None
            if after and _does_not_follow(after.reference, after.replayed, after.candidate):
                found.append(name)
    return found


def _does_not_follow(reference: Array, expected: Array | None, candidate: Array) -> bool:
    if expected is None:  # with no replay, all that shows is a first layer that is right despite its input
        return snr_between(reference, candidate) > _SOUND_LAYER_DB
    return snr_between(expected.clip(candidate.min(), candidate.max()), candidate) < 10


def find_mistake(paired: PairedTraces, stats: ComparisonStats, sample: int) -> InputMismatch | None:
    for name in paired.topology.inputs:
        totals = stats.layers.get(name)
        differs = totals is not None and totals.accumulated.snr_db < _SAME_DB
        if mistake := (differs and _seen(paired, name, sample)) or _inferred(paired, stats, name, sample):
            return mistake
    return None


def _seen(paired: PairedTraces, name: str, sample: int) -> InputMismatch | None:
    view = paired.view(name, sample)
    if view is None:
        return None
    ours, theirs = view.reference, _before_quantization(paired, name, sample, view.candidate)
    snr = snr_between(ours, theirs)
    if snr >= _SAME_DB or not np.isfinite(theirs).all() or _is_only_quantized(ours, theirs):
        return None
    first, second = picture_in(ours), picture_in(theirs)
    advice = "Give both sides the same samples, in the same order."
    if first is None or second is None or theirs.min() == theirs.max():
        problem = f"it is all {theirs.min():g}" if theirs.min() == theirs.max() else "it holds other values"
    elif relation := fit_affine(first, second):
        right, caveat = _right_statistics(paired, first)
        explained = explain(relation, right, paired.candidate.info.kind)
        if explained is None:
            return None
        problem, advice = explained[0] + caveat, explained[1]
    elif same_scene(first, second):
        problem = "it looks like the same picture after another resize or crop"
        advice = "Resize and crop both alike (see --resize), or give the reference the candidate's own input."
    else:
        problem = "it looks like another picture"
    evidence = f"The candidate's input matches the reference's to only {snr:.1f} dB: {problem}."
    return InputMismatch(name, problem, Diagnosis("input", evidence, advice))


def _before_quantization(paired: PairedTraces, name: str, sample: int, seen: Array) -> Array:
    """What was fed, where the trace holds that: the input's own quantizer may have clipped it."""
    topology, tap = paired.candidate.info.topology, paired.pairs[name].candidate_tensor
    if topology and paired.declared(name):
        nodes, sources = topology.upstream([tap], ())
        if len(sources) == 1 and all("quantize" in node.op.lower() for node in nodes):
            fed = paired.candidate.feed(sample).get(sources[0], seen)
            return fed if fed.shape == seen.shape and is_numeric(fed) else seen
    return seen


def _is_only_quantized(ours: Array, theirs: Array) -> bool:
    """Whether rounding and clipping the reference's input gives the candidate's."""
    if ours.dtype.kind != "f" or np.ptp(theirs) == 0:
        return False
    return energy(theirs - find_levels(theirs).snap(ours)) <= 0.01 * energy(theirs - theirs.mean())


def _inferred(paired: PairedTraces, stats: ComparisonStats, name: str, sample: int) -> InputMismatch | None:
    """Where the input looks right or is not seen, the first layer can still show what it was given."""
    layer = first_layer(paired, name) if paired.model else None
    if not (paired.model and layer in stats.layers and layer):
        return None
    if stats.layers[layer].accumulated.snr_db > _SOUND_LAYER_DB + 5:
        return None
    view, feed = paired.view(layer, sample), paired.feed(sample)
    picture = picture_in(feed[name]) if is_numeric(feed[name]) and feed[name].dtype.kind == "f" else None
    if view is None or picture is None or not np.isfinite(view.unscaled).all():
        return None
    if layer in paired.rescaled:
        return None
    probe = FirstLayer(paired, paired.model, name, layer, view, feed)
    right, caveat = _right_statistics(paired, picture)
    plain, relation = probe.fit_db(LayoutChange()), probe.fit_affine(len(picture), right)
    is_named = name_scaling(relation, right) is not None
    # A wrong scale on the first layer looks like a plain gain on its input, so that alone is not claimed.
    is_plain_gain = np.ptp(relation.gain) < 0.02 * np.abs(relation.gain).max() and (
        np.abs(relation.offset).max() < 0.05 * np.abs(relation.gain).max() * picture.std()
    )
    if relation.fit_db < max(plain + 10, 12 if is_named else 25) or (is_plain_gain and not is_named):
        return None
    explained = explain(relation, right, paired.candidate.info.kind)
    if explained is None or _reads_right_input(paired, name, layer, sample):
        return None
    evidence = (
        f"This first layer matches float to {relation.fit_db:.0f} dB instead of {plain:.0f} dB if its input is "
        f"altered so that {explained[0]}."
    )
    return InputMismatch(layer, explained[0] + caveat, Diagnosis("input", evidence, explained[1]))


def _reads_right_input(paired: PairedTraces, name: str, layer: str, sample: int) -> bool:
    """If the layer is sound on the input that was seen, the fault is in that input's quantizer."""
    view = paired.view(layer, sample) if name in paired.pairs else None
    return (
        view is not None
        and view.replayed is not None
        and snr_between(view.replayed, view.unscaled) > _SOUND_LAYER_DB
    )


def _right_statistics(paired: PairedTraces, picture: Array) -> tuple[Statistics | None, str]:
    """The reference's mean and std, as given or as its values suggest, and a caveat if that is a guess."""
    if given := paired.reference.info.preprocessing:
        mean, std = (np.resize(np.array(given[key], float), len(picture)) for key in ("mean", "std"))
        return (mean, std), ""
    preset, is_certain = likely_preset(picture) or (None, True)
    caveat = "" if is_certain else f" (judging by its range, the reference's has the {preset} normalisation)"
    return preset_statistics(len(picture))[preset] if preset else None, caveat
