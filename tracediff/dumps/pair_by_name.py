"""Pair a dump's entries with the tensors that their names mean."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from difflib import get_close_matches

from tracediff import thresholds
from tracediff.dumps.decoder import Decoder
from tracediff.dumps.entries import Dump, Entry
from tracediff.dumps.names import is_parameter
from tracediff.dumps.reference import DumpReference
from tracediff.errors import TracediffError, first_few
from tracediff.support.arrays import Array, Shape


@dataclass
class NameMatches:
    named: dict[str, list[Entry]] = field(default_factory=lambda: defaultdict(list))  # by tensor, best first
    free: dict[Entry, set[str]] = field(default_factory=dict)  # to pair by value, with the tensors hinted at
    refused: dict[Entry, str] = field(default_factory=dict)
    wrong_size: list[Entry] = field(default_factory=list)  # those refused for their size
    confirmation_db: float = 0.0  # how far the values confirm the names, in sum

    def refuse_size(self, entry: Entry, arrays: list[Array], tensor: str, shape: Shape) -> None:
        self.refused[entry] = entry.describe_mismatch(arrays, tensor, shape)
        self.wrong_size.append(entry)


def match_by_name(dump: Dump, reference: DumpReference, decoder: Decoder) -> NameMatches:
    matches = NameMatches()
    for entry in dump.entries.values():
        _check_shape(entry, decoder)
        if entry.refusal:
            matches.refused[entry] = entry.refusal
        elif meant := reference.names.meant_by(entry):
            _check_map(entry, reference, decoder)
            _assign(matches, entry, meant, reference, decoder)
        elif not (is_parameter(entry.name) or reference.constants.meant_by(entry)):
            matches.free[entry] = set(reference.names.look_up(entry.guesses))
    for tensor, entries in matches.named.items():
        entries.sort(key=lambda entry: (entry.tensor is None, -entry.stage, entry.name != tensor))
    return matches


def _assign(
    matches: NameMatches, entry: Entry, meant: dict[str, int], reference: DumpReference, decoder: Decoder
) -> None:
    """Give the entry to one of the tensors that its name means, or refuse it."""
    pairings = {name: p for name in meant if (p := decoder.choose(entry, name, reference.sampled.get(name)))}
    if not pairings:
        tensor = min(meant, key=meant.__getitem__)
        matches.refuse_size(entry, decoder.arrays(entry), tensor, reference.shapes[tensor])
        return
    scores = {name: pairing.agreement_db(reference.sampled.get(name)) for name, pairing in pairings.items()}
    # Of names that collide, the values choose; failing that, the closest spelling.
    close = [name for name in scores if scores[name] > max(scores.values()) - thresholds.BETTER_PAIR_DB]
    best = [name for name in close if meant[name] == min(meant[other] for other in close)]
    if len(best) > 1:
        matches.refused[entry] = f"its name fits {first_few(best)} alike; choose with --map"
        return
    matches.named[best[0]].append(entry)
    matches.confirmation_db += decoder.learn(pairings[best[0]], reference.sampled.get(best[0]))


def _check_shape(entry: Entry, decoder: Decoder) -> None:
    if entry.refusal or not (entry.shape and "shape" in entry.mapped):
        return
    if all(array.size != math.prod(entry.shape) for array in decoder.arrays(entry)):
        mismatch = entry.describe_mismatch(decoder.arrays(entry), "the map's shape", entry.shape)
        raise TracediffError(f"Cannot read {entry.file.path} ({mismatch}). Correct the row's shape or dtype.")


def _check_map(entry: Entry, reference: DumpReference, decoder: Decoder) -> None:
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
