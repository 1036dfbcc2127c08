"""Whether the two sides saw the same input, and if not, what the candidate's preprocessing did."""

from dataclasses import dataclass

import numpy as np

from tracediff.arrays import Array, is_numeric
from tracediff.diff.bench import Bench
from tracediff.diff.causes.finding import Finding
from tracediff.diff.first_layer import FirstLayer, first_layer, picture_in
from tracediff.diff.grid import grid_of
from tracediff.diff.survey import Survey
from tracediff.inputs.mistakes import Statistics, explain, name_scaling
from tracediff.inputs.relation import Arrangement, likely_preset, preset_statistics, relate, same_scene
from tracediff.metrics import energy, snr_between

_SAME_DB = 35.0
_SOUND_LAYER_DB = 20.0


@dataclass(frozen=True)
class Mistake:
    tensor: str  # the input, or the first layer where the input itself is not seen
    problem: str
    finding: Finding


def preprocessed_inputs(bench: Bench) -> list[str]:
    """Inputs that the candidate has under the same name, but takes raw and preprocesses by itself."""
    found = []
    for name in bench.pairs.keys() & set(bench.topology.inputs):
        view, layer = bench.view(name, 0), first_layer(bench, name)
        # With no view, the candidate takes another layout or size.
        ours = view.reference if view else bench.reference.feed(0).get(name)
        is_picture = isinstance(ours, np.ndarray) and ours.dtype.kind == "f" and picture_in(ours) is not None
        if is_picture and (view is None or snr_between(view.reference, view.candidate) < 10):
            after = bench.view(layer, 0) if layer else None
            if after and _does_not_follow(after.reference, after.expected, after.candidate):
                found.append(name)
    return found


def _does_not_follow(reference: Array, expected: Array | None, candidate: Array) -> bool:
    if expected is None:  # with no replay, all that shows is a first layer that is right despite its input
        return snr_between(reference, candidate) > _SOUND_LAYER_DB
    return snr_between(expected.clip(candidate.min(), candidate.max()), candidate) < 10


def find_mistake(bench: Bench, survey: Survey, sample: int) -> Mistake | None:
    for name in bench.topology.inputs:
        totals = survey.layers.get(name)
        differs = totals is not None and totals.accumulated.snr_db < _SAME_DB
        if mistake := (differs and _seen(bench, name, sample)) or _inferred(bench, survey, name, sample):
            return mistake
    return None


def _seen(bench: Bench, name: str, sample: int) -> Mistake | None:
    view = bench.view(name, sample)
    if view is None:
        return None
    ours, theirs = view.reference, _before_quantization(bench, name, sample, view.candidate)
    snr = snr_between(ours, theirs)
    if snr >= _SAME_DB or not np.isfinite(theirs).all() or _is_only_quantized(ours, theirs):
        return None
    first, second = picture_in(ours), picture_in(theirs)
    advice = "Give both sides the same samples, in the same order."
    if first is None or second is None or theirs.min() == theirs.max():
        problem = f"it is all {theirs.min():g}" if theirs.min() == theirs.max() else "it holds other values"
    elif relation := relate(first, second):
        right, caveat = _right_statistics(bench, first)
        explained = explain(relation, right, bench.candidate.info.kind)
        if explained is None:
            return None
        problem, advice = explained[0] + caveat, explained[1]
    elif same_scene(first, second):
        problem = "it looks like the same picture after another resize or crop"
        advice = "Resize and crop both alike (see --resize), or give the reference the candidate's own input."
    else:
        problem = "it looks like another picture"
    evidence = f"The candidate's input matches the reference's to only {snr:.1f} dB: {problem}."
    return Mistake(name, problem, Finding("input", evidence, advice))


def _before_quantization(bench: Bench, name: str, sample: int, seen: Array) -> Array:
    """What was fed, where the trace holds that: the input's own quantizer may have clipped it."""
    topology, tap = bench.candidate.info.topology, bench.pairs[name].candidate_tensor
    if topology and bench.declared(name):
        nodes, sources = topology.upstream([tap], ())
        if len(sources) == 1 and all("quantize" in node.op.lower() for node in nodes):
            fed = bench.candidate.feed(sample).get(sources[0], seen)
            return fed if fed.shape == seen.shape and is_numeric(fed) else seen
    return seen


def _is_only_quantized(ours: Array, theirs: Array) -> bool:
    """Whether rounding and clipping the reference's input gives the candidate's."""
    if ours.dtype.kind != "f" or np.ptp(theirs) == 0:
        return False
    return energy(theirs - grid_of(theirs).snap(ours)) <= 0.01 * energy(theirs - theirs.mean())


def _inferred(bench: Bench, survey: Survey, name: str, sample: int) -> Mistake | None:
    """Where the input looks right or is not seen, the first layer can still show what it was given."""
    layer = first_layer(bench, name) if bench.model else None
    if not (bench.model and layer in survey.layers and layer):
        return None
    if survey.layers[layer].accumulated.snr_db > _SOUND_LAYER_DB + 5:
        return None
    view, feed = bench.view(layer, sample), bench.feed(sample)
    picture = picture_in(feed[name]) if is_numeric(feed[name]) and feed[name].dtype.kind == "f" else None
    if view is None or picture is None or not np.isfinite(view.actual).all():
        return None
    if layer in bench.rescaled:
        return None
    probe = FirstLayer(bench, bench.model, name, layer, view, feed)
    right, caveat = _right_statistics(bench, picture)
    plain, relation = probe.fit_db(Arrangement()), probe.relate(len(picture), right)
    is_named = name_scaling(relation, right) is not None
    # A wrong scale on the first layer looks like a plain gain on its input, so that alone is not claimed.
    is_plain_gain = np.ptp(relation.gain) < 0.02 * np.abs(relation.gain).max() and (
        np.abs(relation.offset).max() < 0.05 * np.abs(relation.gain).max() * picture.std()
    )
    if relation.fit_db < max(plain + 10, 12 if is_named else 25) or (is_plain_gain and not is_named):
        return None
    explained = explain(relation, right, bench.candidate.info.kind)
    if explained is None or _reads_right_input(bench, name, layer, sample):
        return None
    evidence = (
        f"This first layer matches float to {relation.fit_db:.0f} dB instead of {plain:.0f} dB if its input is "
        f"altered so that {explained[0]}."
    )
    return Mistake(layer, explained[0] + caveat, Finding("input", evidence, explained[1]))


def _reads_right_input(bench: Bench, name: str, layer: str, sample: int) -> bool:
    """If the layer is sound on the input that was seen, the fault is in that input's quantizer."""
    view = bench.view(layer, sample) if name in bench.pairs else None
    return (
        view is not None
        and view.expected is not None
        and snr_between(view.expected, view.actual) > _SOUND_LAYER_DB
    )


def _right_statistics(bench: Bench, picture: Array) -> tuple[Statistics | None, str]:
    """The reference's mean and std, as given or as its values suggest, and a caveat if that is a guess."""
    if given := bench.reference.info.preprocessing:
        mean, std = (np.resize(np.array(given[key], float), len(picture)) for key in ("mean", "std"))
        return (mean, std), ""
    preset, is_certain = likely_preset(picture) or (None, True)
    caveat = "" if is_certain else f" (judging by its range, the reference's has the {preset} normalisation)"
    return preset_statistics(len(picture))[preset] if preset else None, caveat
