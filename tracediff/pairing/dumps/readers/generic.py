"""Any folder of .npy, .npz, .bin, .raw or .txt files named after tensors, with a subfolder per sample or none."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from tracediff.base.errors import TracediffError, first_few, warn
from tracediff.base.paths import name_folder
from tracediff.base.wrong_files import refuse_lfs_pointer
from tracediff.data.traces.folder import MANIFEST, is_trace
from tracediff.pairing.dumps.dump import DumpFolder
from tracediff.pairing.values.entries import (
    ANY_TYPE,
    Entry,
    TensorFile,
    add_usual_hints,
    holds_numbers,
    looks_numeric,
    npz_members,
)

_SUFFIXES = (".npy", ".npz", ".bin", ".raw", ".txt")  # of two copies of a tensor, the first is read


def recognises(folder: DumpFolder) -> bool:
    return bool(tensor_files(folder))


def read(folder: DumpFolder) -> list[Entry]:
    _refuse_traces(folder)
    paths = tensor_files(folder)
    stems = {path.with_suffix("") for path in paths}
    if not folder.options.map:  # which may say how to read the others
        others = (path for path in folder.files if path.with_suffix("") not in stems)
        warn_of_unread(folder, list(filter(looks_numeric, others)))
    return list(map(add_usual_hints, entries_of(folder, paths)))


def warn_of_unread(folder: DumpFolder, paths: list[Path]) -> None:
    if paths:
        warn(
            "unread-files",
            f"Not read in {name_folder(folder.root)}: {first_few(map(folder.relative, paths))}. Save a tensor "
            "as .npy, .bin, or a UTF-8 .txt that holds all its numbers; or describe the file with --map.",
        )


def _refuse_traces(folder: DumpFolder) -> None:
    """Refuse a folder that holds a trace, which as a dump would lose its names and scales."""
    traces = [path.parent for path in folder.files if path.name == MANIFEST and is_trace(path.parent)]
    if traces and not (folder.options.kind or folder.options.map):
        what = "is only a trace's manifest" if folder.path.is_file() else "is not a trace, but has one inside"
        raise TracediffError(f"{folder.path} {what}. Give the trace's own folder: {first_few(traces)}.")


def tensor_files(folder: DumpFolder) -> list[Path]:
    paths = [path for path in folder.files if path.suffix.lower() in _SUFFIXES]
    for path in paths:
        refuse_lfs_pointer(path)
    return [path for path in paths if path.suffix.lower() != ".txt" or holds_numbers(path)]


def entries_of(folder: DumpFolder, paths: list[Path]) -> list[Entry]:
    """Make an entry for each tensor, named by its path below its sample's folder: a "/" makes subfolders."""
    if not paths:
        return []
    homes = _sample_folders(paths)
    archives = {path: npz_members(path) for path in paths if path.suffix.lower() == ".npz"}
    are_samples = _are_alike(archives.values()) and len(set(homes.values())) == 1
    entries = []
    for path in sorted(paths, key=lambda path: _SUFFIXES.index(path.suffix.lower())):
        name = path.relative_to(homes[path]).with_suffix("").as_posix()
        entry = Entry(name, TensorFile(path), folder.relative(homes[path]), dtypes=ANY_TYPE)
        if path not in archives:
            entries.append(replace(entry, stems=(folder.relative(path.with_suffix("")),)))
        elif archives[path] == ["arr_0"]:
            entries.append(replace(entry, file=TensorFile(path, "arr_0")))
        else:
            sample = path.name if are_samples else entry.sample
            entries += [Entry(member, TensorFile(path, member), sample) for member in archives[path]]
    return entries


def _sample_folders(paths: list[Path]) -> dict[Path, Path]:
    """Find each file's sample. Subfolders are samples if they hold the same names, and no tensor lies beside them."""
    base = Path(os.path.commonpath([path.parent for path in paths]))
    homes = {path: base / path.relative_to(base).parts[0] for path in paths}
    contents: dict[Path, list[str]] = {}
    for path, home in homes.items():
        contents.setdefault(home, []).append(path.relative_to(home).as_posix())
    are_samples = all(home != path for path, home in homes.items()) and _are_alike(contents.values())
    return homes if are_samples else dict.fromkeys(paths, base)


def _are_alike(groups: Iterable[list[str]]) -> bool:
    """Whether there are several groups, and most names are in most of them."""
    lists = list(groups)
    uses = Counter(name for names in lists for name in names)
    common = sum(count > max(1, len(lists) / 2) for count in uses.values())
    return 2 * common >= len(uses) > 0
