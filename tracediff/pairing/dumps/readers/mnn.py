"""Alibaba's MNN: what a callback saves of each operator's result, under the operator's name."""

from dataclasses import replace

from tracediff.pairing.dumps.dump import DumpFolder
from tracediff.pairing.dumps.readers import generic
from tracediff.pairing.values.entries import Entry, strip_suffixes

_AS_CONVOLUTION = "__matmul_converted"
_HELPER = rf"_raster_\d+|{_AS_CONVOLUTION}"


def recognises(folder: DumpFolder) -> bool:
    entries = generic.entries_of(folder, generic.tensor_files(folder))
    return any(strip_suffixes(entry.name, _HELPER) for entry in entries)


def read(folder: DumpFolder) -> list[Entry]:
    entries = generic.read(folder)
    names = {entry.name for entry in entries}
    return [_add_hints(entry, names) for entry in entries]


def _add_hints(entry: Entry, names: set[str]) -> Entry:
    if entry.name.endswith(_AS_CONVOLUTION):
        return replace(entry, stems=strip_suffixes(entry.name, _AS_CONVOLUTION))
    # A raster step may hold its operator's input, a value in between, or the only copy of its result.
    operator = strip_suffixes(entry.name, _HELPER)[-1:]
    return replace(entry, guesses=operator if names.isdisjoint(operator) else ())
