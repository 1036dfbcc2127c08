"""Pair a dump's entries with the tensors that their names mean."""

import math
from difflib import get_close_matches

from tracediff.base import thresholds
from tracediff.base.errors import TracediffError, first_few
from tracediff.pairing.dumps.dump import Dump
from tracediff.pairing.values.alignment import Clues
from tracediff.pairing.values.decoder import Decoder
from tracediff.pairing.values.entries import Entry
from tracediff.pairing.values.names import is_parameter
from tracediff.pairing.values.reference import SampledReference


def match_by_name(dump: Dump, reference: SampledReference, decoder: Decoder) -> Clues:
    clues, entries = Clues(), dump.entries.values()
    numbered = {e for e in entries if e.name.isdecimal() and not e.tensor and reference.names.meant_by(e)}
    belied = sum(_is_belied(entry, reference, decoder) for entry in numbered)
    # A converter's own numbers collide with an exporter's.
    distrusted = numbered if belied > thresholds.BELIED_NAMES * len(numbered) else set()
    for entry in entries:
        _check_shape(entry, decoder)
        if entry.refusal:
            clues.refused[entry] = entry.refusal
        elif entry in distrusted:
            clues.free[entry] = set()
        elif meant := reference.names.meant_by(entry):
            _check_map(entry, reference, decoder)
            _assign(clues, entry, meant, reference, decoder)
        elif entry.name.isdecimal() or not (is_parameter(entry.name) or reference.constants.meant_by(entry)):
            clues.free[entry] = set(reference.names.look_up(entry.guesses))
    for tensor, named in clues.named.items():
        named.sort(key=lambda entry: (entry.tensor is None, -entry.stage, entry.name != tensor))
    return clues


def _is_belied(entry: Entry, reference: SampledReference, decoder: Decoder) -> bool:
    """Whether the entry has another size than the tensor that it names, or clearly another tensor's values."""
    tensor = next(iter(reference.names.meant_by(entry)))
    if not decoder.has_size(entry, tensor):
        return True
    scores = {
        name: decoder.score(entry, name, reference.sampled.get(name))
        for name in [tensor, *decoder.list_alike(entry)]
    }
    return max(scores.values()) >= max(thresholds.GOOD_PAIR_DB, scores[tensor] + thresholds.CLEAR_DB)


def _assign(
    clues: Clues, entry: Entry, meant: dict[str, int], reference: SampledReference, decoder: Decoder
) -> None:
    """Give the entry to one of the tensors that its name means, or refuse it."""
    pairings = {name: p for name in meant if (p := decoder.choose(entry, name, reference.sampled.get(name)))}
    if not pairings:
        tensor = min(meant, key=meant.__getitem__)
        clues.refuse_size(entry, decoder.arrays(entry), tensor, reference.shapes[tensor])
        return
    scores = {name: pairing.agreement_db(reference.sampled.get(name)) for name, pairing in pairings.items()}
    # Of names that collide, the values choose; failing that, the closest spelling.
    close = [name for name in scores if scores[name] > max(scores.values()) - thresholds.BETTER_PAIR_DB]
    best = [name for name in close if meant[name] == min(meant[other] for other in close)]
    if len(best) > 1:
        clues.refused[entry] = f"its name fits {first_few(best)} alike; choose with --map"
        return
    clues.named.setdefault(best[0], []).append(entry)
    clues.confirmation_db += decoder.learn(pairings[best[0]], reference.sampled.get(best[0]))


def _check_shape(entry: Entry, decoder: Decoder) -> None:
    if entry.refusal or not (entry.shape and "shape" in entry.mapped):
        return
    if all(array.size != math.prod(entry.shape) for array in decoder.arrays(entry)):
        mismatch = entry.describe_mismatch(decoder.arrays(entry), "the map's shape", entry.shape)
        raise TracediffError(f"Cannot read {entry.file.path} ({mismatch}). Correct the row's shape or dtype.")


def _check_map(entry: Entry, reference: SampledReference, decoder: Decoder) -> None:
    if entry.tensor is None:
        return
    row = f"The map gives {entry.file.path.name} as {entry.tensor!r}"
    if entry.tensor not in reference.shapes:
        nearest = first_few(get_close_matches(entry.tensor, reference.shapes, 3) or reference.shapes)
        raise TracediffError(f"{row}, which the reference does not have. The nearest names are {nearest}.")
    if decoder.list_pairings(entry, entry.tensor):
        return
    problem = f"layout {entry.layout} has other axes"
    if not decoder.has_size(entry, entry.tensor):
        problem = entry.describe_mismatch(decoder.arrays(entry), entry.tensor, reference.shapes[entry.tensor])
    raise TracediffError(f"{row}, which does not fit ({problem}). Correct the row's tensor, dtype or layout.")
