"""Which of the reference's tensors a vendor's name can mean.

Mangling loses information, so the reference's names are mangled and looked up, never the other way round.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from tracediff.traces.vendors.dump import Entry
from tracediff.traces.vendors.names import plain


class Names:
    def __init__(self, tensors: Iterable[str], nodes: Mapping[str, str] | None = None) -> None:
        """`nodes` gives each node's output. Some toolchains name a file after the node."""
        self._tables: list[dict[str, list[tuple[str, str]]]] = []
        for spellings in ({name: name for name in tensors}, nodes or {}):
            table = defaultdict(list)
            for spelling, tensor in spellings.items():
                table[plain(spelling)].append((spelling, tensor))
            self._tables.append(table)

    def meant_by(self, entry: Entry) -> dict[str, int]:
        """What the entry's name surely means, each with how far it was mangled. More than one is a collision."""
        return {entry.tensor: 0} if entry.tensor else self._first([entry.name, *entry.stems])

    def guessed_from(self, entry: Entry) -> dict[str, int]:
        return self._first(entry.guesses)

    def _first(self, names: Iterable[str]) -> dict[str, int]:
        for name in names:
            for table in self._tables:
                if found := table.get(plain(name)):
                    return {tensor: _distance(spelling, name) for spelling, tensor in found}
        return {}


def _distance(spelling: str, name: str) -> int:
    if name in (spelling, spelling.replace("/", "_")):
        return int(name != spelling)
    return 2 + (len(name) != len(spelling))
