"""The pairs found so far between a candidate's entries and the reference's tensors, and what they predict."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from tracediff.base.arrays import Array, Shape
from tracediff.pairing.values.decoder import Decoder, Pairing
from tracediff.pairing.values.entries import Entry
from tracediff.pairing.values.reference import SampledReference
from tracediff.pairing.values.sample import SHORTLIST_LENGTH, Shortlist, ValueSample

Targets = dict[str, ValueSample]  # the values expected of a tensor, and of those that may be fused with it
Changes = Mapping[str, Pairing | None]  # other pairs for some tensors; None for no pair

_IN_ORDER = 8  # pairs that follow the files' order, with none against it; shuffled files do so once in 256


@dataclass
class Clues:
    """What names, and the candidate's graph if it has one, say about its entries."""

    named: dict[str, list[Entry]] = field(default_factory=dict)  # sure, by tensor; the best first
    free: dict[Entry, set[str]] = field(default_factory=dict)  # to pair by value, with the tensors hinted at
    refused: dict[Entry, str] = field(default_factory=dict)
    wrong_size: list[Entry] = field(default_factory=list)  # those refused for their size
    confirmation_db: float = 0.0  # how far the values confirm the names, in sum
    # From a graph: what points to a pair, where it is not the name; and whether one entry follows from another.
    reasons: dict[tuple[Entry, str], str] = field(default_factory=dict)
    follows: Callable[[Entry, Entry], bool] | None = None

    def refuse_size(self, entry: Entry, arrays: list[Array], tensor: str, shape: Shape) -> None:
        self.refused[entry] = entry.describe_mismatch(arrays, tensor, shape)
        self.wrong_size.append(entry)


class Alignment:
    def __init__(
        self, entries: Sequence[Entry], reference: SampledReference, decoder: Decoder, clues: Clues
    ) -> None:
        self.reference, self.decoder, self.clues = reference, decoder, clues
        self.paired: dict[str, Pairing] = {}
        self.taken = {entry for named in clues.named.values() for entry in named}
        self.places = {entry: place for place, entry in enumerate(entries)}
        self._real: dict[str, Pairing] = {}  # those that a replay can read
        self._in_order = Counter[bool]()
        self._shortlists: dict[tuple[Shape, str], Shortlist[Entry]] = {}
        self._hinted: dict[str, list[Entry]] = {}
        for entry, tensors in clues.free.items():
            for tensor in tensors:
                self._hinted.setdefault(tensor, []).append(entry)
        self._decode = lru_cache(maxsize=4)(decoder.decode)

    @property
    def left_over(self) -> list[Entry]:
        return [entry for entry in self.clues.free if entry not in self.taken]

    def change(self, changes: Changes) -> None:
        for tensor, pairing in changes.items():
            self._real.pop(tensor, None)
            if (old := self.paired.pop(tensor, None)) and old.entry in self.clues.free:
                self.taken.discard(old.entry)
            if pairing is None:
                continue
            place = self.places[pairing.entry]
            self._in_order.update(self.places[entry] < place for entry in self._list_read(tensor))
            self.paired[tensor] = pairing
            self.taken.add(pairing.entry)
            if pairing.is_real:
                self._real[tensor] = pairing

    def list_sources(self, tensor: str) -> list[str]:
        """List the paired tensors that the tensor's layer reads."""
        sources = self.reference.topology.upstream([tensor], self.paired)[1]
        return [name for name in sources if name in self.paired]

    def find_readers(self, tensor: str) -> Iterator[str]:
        """Yield the paired tensors whose layers read this one."""
        return (name for name in self.paired if tensor in self.list_sources(name))

    def list_computed(self, tensor: str) -> list[str]:
        """List the reference's tensors that the tensor's layer computes, with itself."""
        nodes = self.reference.topology.upstream([tensor], self.paired)[0]
        return [name for node in nodes for name in node.outputs if name in self.reference.shapes]

    def predict(self, tensors: Sequence[str], changes: Changes | None = None) -> Targets:
        real = dict(self._real)
        for name, pairing in (changes or {}).items():
            real.pop(name, None)
            if pairing and pairing.is_real:
                real[name] = pairing
        return self.reference.predict(tensors, real, lambda name: self._decode(real[name]))

    def expect(self, tensor: str, changes: Changes | None = None) -> ValueSample | None:
        return self.predict([tensor], changes).get(tensor)

    def measure_fit_db(self, tensor: str) -> float:
        """Measure how well a paired tensor's entry follows from the entries before it."""
        return self.paired[tensor].fit_db(self.expect(tensor))

    def list_entries(
        self, tensor: str, target: ValueSample | None, length: int = SHORTLIST_LENGTH
    ) -> list[Entry]:
        """List the entries that may hold the tensor: those that a clue points to, and those most like `target`."""
        if tensor in self.clues.named:
            return self.clues.named[tensor]
        if tensor in self.paired:
            return [self.paired[tensor].entry]
        read = self._list_read(tensor)

        def is_open(entry: Entry) -> bool:
            return entry not in self.taken and self._follows_all(entry, read)

        hinted = (e for e in self._hinted.get(tensor, ()) if is_open(e) and self.decoder.has_shape(e, tensor))
        return list(dict.fromkeys([*hinted, *self._find_shortlist(tensor).find(target, is_open, length)]))

    def has_entries(self, tensor: str) -> bool:
        return bool(self.list_entries(tensor, None, 1))

    def is_copy(self, entry: Entry) -> bool:
        """Whether a paired entry holds the very same values, as after ncnn's Split."""
        stored = self.decoder.arrays(entry)[:1]
        twins = (self.paired[name].entry for name in self.decoder.list_alike(entry) if name in self.paired)
        return any(
            np.array_equal(a.ravel(), self.decoder.arrays(twin)[0].ravel()) for twin in twins for a in stored
        )

    def _list_read(self, tensor: str) -> list[Entry]:
        """List the entries that the layer reads, apart from inputs, whose copies a dump may write at any time."""
        sources = (name for name in self.list_sources(tensor) if name not in self.reference.topology.inputs)
        return [self.paired[name].entry for name in sources]

    def _follows_all(self, entry: Entry, read: list[Entry]) -> bool:
        if follows := self.clues.follows:
            return not read or any(follows(entry, earlier) for earlier in read)
        is_ordered = self._in_order[True] >= _IN_ORDER and not self._in_order[False]
        return not is_ordered or all(self.places[earlier] < self.places[entry] for earlier in read)

    def _find_shortlist(self, tensor: str) -> Shortlist[Entry]:
        key = self.reference.shapes[tensor], self.reference.dtypes[tensor].kind
        if key not in self._shortlists:
            fitting = (entry for entry in self.clues.free if self.decoder.has_shape(entry, tensor))
            pairings = (p for entry in fitting for p in self.decoder.list_pairings(entry, tensor))
            self._shortlists[key] = Shortlist([(p.entry, p.sampled) for p in pairings])
        return self._shortlists[key]
