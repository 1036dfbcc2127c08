"""Make one sample of each frame, where a toolchain writes whole batches, or more frames than it was fed."""

import math
from collections import defaultdict
from dataclasses import replace

from tracediff.base.errors import first_few, pluralize, warn
from tracediff.base.paths import name_folder
from tracediff.pairing.dumps.entries import Dump, Entry
from tracediff.pairing.dumps.reference import DumpReference

WRITES_BATCHES = ("vitis", "vitis-pytorch", "decent")
_WRITES_IDLE_ENGINES = ("vart",)


def fit_frames(dump: Dump, reference: DumpReference) -> Dump:
    if dump.kind in _WRITES_IDLE_ENGINES and reference.has_values:
        return _drop_idle_engines(dump, len(reference.trace.samples))
    if dump.kind in WRITES_BATCHES and (count := _count_frames(dump, reference)) > 1:
        samples = {
            f"{label}#{index}": {key: _take_frame(entry, index, count) for key, entry in entries.items()}
            for label, entries in dump.samples.items()
            for index in range(count)
        }
        return replace(dump, samples=samples)
    return dump


def _drop_idle_engines(dump: Dump, given: int) -> Dump:
    """A run's frames go to its first engines. The others' files hold whatever was in their memory."""
    runs = defaultdict(list)
    for label in dump.samples:
        runs[label.rpartition("/")[0]].append(label)
    fed, rest = divmod(given, len(runs))
    kept = [label for engines in runs.values() for label in engines[:fed]]
    if rest or not len(kept) == given < len(dump.samples):
        return dump
    warn(
        "idle-engines",
        f"{name_folder(dump.folder.path)} has files for each of the DPU's engines, but was compared on "
        f"{pluralize(given, 'sample')}. The later engines were taken to be idle, and these were read: "
        f"{first_few(kept, 3)}.",
    )
    return replace(dump, samples={label: dump.samples[label] for label in kept})


def _count_frames(dump: Dump, reference: DumpReference) -> int:
    """Find the batch size at which most files have the size of a tensor, and all that have its name do."""
    entries = [entry for entry in dump.entries.values() if not entry.refusal]
    held = {entry: arrays[0].size for entry in entries if (arrays := entry.file.read(entry.dtypes[:1]))}
    named = {entry: set(map(reference.size, reference.names.meant_by(entry))) for entry in held}
    sizes = set(map(reference.size, reference.shapes))

    def count_fitting(frames: int) -> int:
        fits = {entry: size // frames in (named[entry] or sizes) for entry, size in held.items()}
        is_credible = 2 * sum(fits.values()) > len(fits) and all(fits[e] for e in held if named[e])
        return sum(fits.values()) if frames == 1 or is_credible else 0

    common = math.gcd(*held.values())
    return max((n for n in range(1, common + 1) if common % n == 0), key=count_fitting, default=1)


def _take_frame(entry: Entry, index: int, count: int) -> Entry:
    return replace(
        entry,
        file=replace(entry.file, frame=(index, count)),
        codes=entry.codes and replace(entry.codes, frame=(index, count)),
        shape=entry.shape
        if not entry.shape or entry.shape[0] % count
        else (entry.shape[0] // count, *entry.shape[1:]),
    )
