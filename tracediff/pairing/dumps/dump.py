"""A dump's folder, and its entries by sample."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from tracediff.base.errors import WarningRecord, first_few, pluralize, warn
from tracediff.base.paths import name_folder
from tracediff.data.inputs.finding import natural_order
from tracediff.graph.model import Model
from tracediff.pairing.values.entries import Entry, Key


@dataclass(frozen=True)
class DumpOptions:
    kind: str | None = None
    layer_info: tuple[Path, ...] = ()
    map: Path | None = None
    write_map: Path | None = None
    is_borrowed: bool = False  # given for another dump, so they hold only where they fit this one
    runner: str | None = None  # of several in one file


@dataclass(frozen=True)
class DumpFolder:
    """The folder or single file that a reader is given. Hidden files are left out."""

    path: Path
    options: DumpOptions = field(default_factory=DumpOptions)

    @cached_property
    def root(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    @cached_property
    def files(self) -> list[Path]:
        if not self.path.is_dir():
            return [self.path]
        paths = []
        for parent, folders, names in os.walk(self.path):
            folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
            paths += [Path(parent, name) for name in names if not name.startswith(".")]
        return sorted(filter(Path.is_file, paths), key=lambda path: _sort_key(self.relative(path)))

    def relative(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def names_above(self, *paths: Path) -> list[str]:
        """The folders that hold each file, from the dump's own down."""
        own = self.root.resolve().name
        return [name for path in paths for name in (own, *path.relative_to(self.root).parts[:-1])]


@dataclass(frozen=True)
class Dump:
    kind: str
    folder: DumpFolder
    samples: dict[str, dict[Key, Entry]]  # by label; each has the same keys
    incomplete: dict[str, str]  # entries that some sample lacks, with the reason
    is_ordered: bool  # whether the entries come in the order of execution
    warnings: tuple[WarningRecord, ...] = ()  # from reading it
    quantized_model: Model | None = None  # that it was made from, if the user named it

    @cached_property
    def entries(self) -> dict[Key, Entry]:
        """The entries of the first sample."""
        return next(iter(self.samples.values()))

    def entry(self, key: Key, sample: int) -> Entry:
        return self.samples[list(self.samples)[sample]][key]


def group_into_samples(kind: str, folder: DumpFolder, entries: Iterable[Entry], is_ordered: bool) -> Dump:
    """Group entries by sample. Folders with no entry in common are parts of one sample."""
    groups: dict[str, dict[Key, Entry]] = {}
    for entry in entries:
        groups.setdefault(entry.sample, {}).setdefault(entry.key, entry)
    everything = {key: entry for group in groups.values() for key, entry in group.items()}
    if len(everything) == sum(map(len, groups.values())):
        return Dump(kind, folder, {name_folder(folder.path): everything}, {}, is_ordered)
    labels = sorted(groups, key=_sort_key)
    absent = {key: label for label in labels for key in everything if key not in groups[label]}
    incomplete = {name: f"missing from sample {label}" for (_, name), label in absent.items()}
    if absent:
        message = (
            f"Not every sample of {name_folder(folder.path)} holds every tensor, so {pluralize(len(absent), 'tensor')} "
            f"went unused: {first_few((f'{name} is {reason}' for name, reason in incomplete.items()), 3)}."
        )
        warn("incomplete-dump", message)
    complete = [key for key in everything if key not in absent]
    samples = {label: {key: groups[label][key] for key in complete} for label in labels}
    return Dump(kind, folder, samples, incomplete, is_ordered)


def _sort_key(relative: str) -> list[list[tuple[int, str]]]:
    return [natural_order(Path(part)) for part in relative.split("/")]
