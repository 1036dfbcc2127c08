"""Try one entry as one tensor: every way to read it, scored by value and by the dump's habits."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tracediff.dumps.decodings import Decoding, list_decodings, stored_values
from tracediff.dumps.entries import Entry
from tracediff.dumps.reference import DumpReference
from tracediff.dumps.value_sample import ValueSample
from tracediff.support.arrays import Array, Shape


@dataclass(frozen=True)
class Pairing:
    entry: Entry
    tensor: str
    reading: Decoding
    probe: ValueSample  # of real values, or of codes where the scale is still to be found
    matched_by: str = "value"

    def likeness_db(self, target: ValueSample | None) -> float:
        return target.likeness_db(self.probe) if target else 0.0

    def agreement_db(self, target: ValueSample | None) -> float:
        return target.agreement_db(self.probe, not self.reading.needs_scale) if target else 0.0


class Decoder:
    def __init__(self, reference: DumpReference) -> None:
        self._reference = reference
        self.arrays = lru_cache(maxsize=4)(stored_values)
        self._sizes: dict[Entry, set[int]] = {}
        self._probes: dict[tuple[Entry, Shape, str], list[tuple[Decoding, ValueSample]]] = {}
        # What the values have confirmed so far. A broken layer confirms nothing, and is read like the others.
        self._layouts = Counter[tuple[int, bool | None, str]]()
        self._types = Counter[tuple[str, int]]()

    def has_size(self, entry: Entry, tensor: str) -> bool:
        if entry not in self._sizes:
            self._sizes[entry] = {array.size for array in self.arrays(entry)}
        return self._reference.size(tensor) in self._sizes[entry]

    def fits(self, entry: Entry, tensor: str) -> list[Pairing]:
        """All readings, the most habitual first."""
        if not self.has_size(entry, tensor):
            return []
        shape, dtype = self._reference.shapes[tensor], self._reference.dtypes[tensor]
        if (key := (entry, shape, dtype.kind)) not in self._probes:
            found = list_decodings(entry, self.arrays(entry), shape, dtype)
            self._probes[key] = [
                (reading, ValueSample(reading.real(ValueSample(a).values))) for reading, a in found
            ]
        fits = [Pairing(entry, tensor, reading, probe) for reading, probe in self._probes[key]]
        return sorted(fits, key=self._habit, reverse=True)

    def best(self, entry: Entry, tensor: str, target: ValueSample | None) -> Pairing | None:
        """The habitual reading, unless the values clearly speak for another."""
        fits = self.fits(entry, tensor)
        if not (fits and target):
            return fits[0] if fits else None
        best = max(fits, key=lambda fit: fit.likeness_db(target))
        is_clear = best.likeness_db(target) >= fits[0].likeness_db(target) + target.chance_db
        return best if is_clear else fits[0]

    def has_usual_type(self, fit: Pairing) -> bool:
        return not (fit.entry.file.is_raw and self._types) or self._types[_type(fit.reading.dtype)] > 0

    def is_credible(self, fit: Pairing) -> bool:
        """A truncated file of floats has the size of a whole file of narrower numbers."""
        is_integer = self._reference.dtypes[fit.tensor].kind != "f"
        return (
            is_integer or self.has_usual_type(fit) or _type(fit.reading.dtype) == _type(fit.entry.dtypes[0])
        )

    def note(self, fit: Pairing, target: ValueSample | None) -> float:
        """Learn the dump's habits from a fit that the values confirm. Gives its likeness, if they do."""
        if not target or fit.likeness_db(target) < 2 * target.chance_db:
            return 0.0
        self._types[_type(fit.reading.dtype)] += 1
        if len({other.reading.order for other in self.fits(fit.entry, fit.tensor)}) > 1:
            for family in (self._is_convolutional(fit.tensor), None):
                self._layouts[len(fit.reading.order), family, fit.reading.layout] += 1
        return fit.likeness_db(target)

    def _habit(self, fit: Pairing) -> tuple[int, ...]:
        rank, layout = len(fit.reading.order), fit.reading.layout
        return (
            self._types[_type(fit.reading.dtype)],
            self._layouts[rank, self._is_convolutional(fit.tensor), layout],
            self._layouts[rank, None, layout],
            layout == fit.entry.layout and rank == 4,
        )

    def _is_convolutional(self, tensor: str) -> bool:
        return self._reference.topology.channel_axis(tensor) == 1

    def values(self, fit: Pairing) -> Array:
        return real_values(self.arrays(fit.entry), fit, self._reference.shapes[fit.tensor], self._reference)


def real_values(arrays: list[Array], fit: Pairing, shape: Shape, reference: DumpReference) -> Array:
    """The entry as the reference's tensor. Codes with no scale, and real values for labels, keep their type."""
    stored = next((array for array in arrays if array.dtype.name == fit.reading.dtype), arrays[0])
    values = fit.reading.real(fit.reading.arranged(stored, shape))
    dtype = reference.dtypes[fit.tensor]
    with np.errstate(all="ignore"):
        converted = values.astype(dtype, order="C", copy=False)
    is_exact = dtype.kind == "f" or np.array_equal(converted, values)
    return converted if is_exact and not (fit.reading.needs_scale and fit.reading.scale is None) else values


def _type(name: str) -> tuple[str, int]:
    """Signed and unsigned codes mix in one dump."""
    return "float" if "float" in name else "int", np.dtype(name).itemsize
