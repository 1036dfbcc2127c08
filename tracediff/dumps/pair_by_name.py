"""Sort a dump's entries by what their names claim."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from difflib import get_close_matches

from tracediff import thresholds
from tracediff.dumps.decoder import Decoder
from tracediff.dumps.decodings import size_mismatch
from tracediff.dumps.entries import Dump, Entry
from tracediff.dumps.names import is_parameter
from tracediff.dumps.reference import DumpReference
from tracediff.errors import TracediffError, first_few
from tracediff.support.arrays import Array, Shape


@dataclass
class NameMatches:
    named: dict[str, list[Entry]] = field(default_factory=lambda: defaultdict(list))  # by tensor, best first
    free: dict[Entry, set[str]] = field(
        default_factory=dict
    )  # to pair by value, with the tensors they hint at
    refused: dict[Entry, str] = field(default_factory=dict)
    wrong_size: list[Entry] = field(default_factory=list)  # those refused for their size
    confirmation_db: float = 0.0  # how far the values bear out the names, in sum

    def refuse_size(self, entry: Entry, arrays: list[Array], tensor: str, shape: Shape) -> None:
        self.refused[entry] = size_mismatch(entry, arrays, tensor, shape)
        self.wrong_size.append(entry)


def match_by_name(dump: Dump, reference: DumpReference, decoder: Decoder) -> NameMatches:
    claims = NameMatches()
    for entry in dump.entries.values():
        _check_shape(entry, decoder)
        if entry.refusal:
            claims.refused[entry] = entry.refusal
        elif meant := reference.names.meant_by(entry):
            _check_map(entry, reference, decoder)
            _claim(claims, entry, meant, reference, decoder)
        elif not (is_parameter(entry.name) or reference.constants.meant_by(entry)):
            claims.free[entry] = set(reference.names.guessed_from(entry))
    for tensor, entries in claims.named.items():
        entries.sort(key=lambda entry: (entry.tensor is None, -entry.stage, entry.name != tensor))
    return claims


def _claim(
    claims: NameMatches, entry: Entry, meant: dict[str, int], reference: DumpReference, decoder: Decoder
) -> None:
    fits = [fit for name in meant if (fit := decoder.best(entry, name, reference.probes.get(name)))]
    if not fits:
        tensor = min(meant, key=meant.__getitem__)
        claims.refuse_size(entry, decoder.arrays(entry), tensor, reference.shapes[tensor])
        return
    scores = {fit.tensor: fit.agreement_db(reference.probes.get(fit.tensor)) for fit in fits}
    # Of names that collide, the values choose; failing that, the closest spelling.
    fits = [fit for fit in fits if scores[fit.tensor] > max(scores.values()) - thresholds.BETTER_PAIR_DB]
    fits = [fit for fit in fits if meant[fit.tensor] == min(meant[other.tensor] for other in fits)]
    if len(fits) > 1:
        claims.refused[entry] = (
            f"its name fits {first_few(fit.tensor for fit in fits)} alike; choose with --map"
        )
        return
    claims.named[fits[0].tensor].append(entry)
    claims.confirmation_db += decoder.note(fits[0], reference.probes.get(fits[0].tensor))


def _check_shape(entry: Entry, decoder: Decoder) -> None:
    if entry.refusal or not (entry.shape and "shape" in entry.mapped):
        return
    if all(array.size != math.prod(entry.shape) for array in decoder.arrays(entry)):
        mismatch = size_mismatch(entry, decoder.arrays(entry), "the map's shape", entry.shape)
        raise TracediffError(f"Cannot read {entry.file.path} ({mismatch}). Correct the row's shape or dtype.")


def _check_map(entry: Entry, reference: DumpReference, decoder: Decoder) -> None:
    if entry.tensor is None:
        return
    row = f"The map gives {entry.file.path.name} as {entry.tensor!r}"
    if entry.tensor not in reference.shapes:
        nearest = first_few(get_close_matches(entry.tensor, reference.shapes, 3) or reference.shapes)
        raise TracediffError(f"{row}, which the reference does not have. The nearest names are {nearest}.")
    if not decoder.fits(entry, entry.tensor):
        mismatch = size_mismatch(entry, decoder.arrays(entry), entry.tensor, reference.shapes[entry.tensor])
        problem = (
            f"layout {entry.layout} has other axes" if decoder.has_size(entry, entry.tensor) else mismatch
        )
        raise TracediffError(
            f"{row}, which does not fit ({problem}). Correct the row's tensor, dtype or layout."
        )
