"""Find the sample files in a folder and its subfolders."""

import re
from collections.abc import Container, Iterator
from pathlib import Path

from tracediff.base.errors import TracediffError, first_few, pluralize, warn
from tracediff.base.paths import name_folder
from tracediff.data.inputs.files import is_test_data_set

_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx")


def natural_order(path: Path) -> list[tuple[int, str]]:
    """A sort key that puts 2 before 10."""
    return [(int(digits or 0), text) for digits, text in re.findall(r"([0-9]+)|([^0-9]+)", path.name.lower())]


def list_samples(folder: Path, suffixes: Container[str]) -> list[Path]:
    """List the samples in natural order, and warn of every other file."""
    if _looks_like_trace(folder):
        raise TracediffError(
            f"{folder} is a trace, not a folder of samples. Give it as one side of compare, which then needs no -i."
        )
    entries = list(_walk(folder, set()))
    samples = [entry for entry in entries if entry.suffix.lower() in suffixes or is_test_data_set(entry)]
    others = [entry.relative_to(folder).as_posix() for entry in sorted(set(entries) - set(samples))]
    if not samples:
        has_text = any(name.lower().endswith(".txt") for name in others)
        raise TracediffError(
            f"Expected .npy, .npz, .bin, .raw or image files, or test_data_set_N folders, in {folder}, "
            f"but found {first_few(others)}." + " For text, add --tokenizer." * has_text
        )
    name = name_folder(folder)
    if others:
        warn("unread-files", f"Not read in {name}, as they are not samples: {first_few(others)}.")
    # Beside a folder's own samples, a subfolder is more often their masks or an older set than a class.
    direct = [sample for sample in samples if sample.parent == folder]
    if len(direct) < len(samples) <= 2 * len(direct):
        subfolders = dict.fromkeys(
            path.relative_to(folder).parts[0] for path in samples if path.parent != folder
        )
        warn(
            "unread-files",
            f"Only the samples directly in {name} were read, and not {pluralize(len(samples) - len(direct), 'file')} "
            f"in {first_few(subfolders)}. To use a subfolder too, give it its own -i.",
        )
        return direct
    return samples


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield files, and the folders that are not entered. Links are followed, but to no folder twice."""
    visited.add(folder.resolve())
    for entry in sorted(sorted(folder.iterdir()), key=natural_order):
        if entry.name.startswith(".") or entry.name.lower() in _SYSTEM_FILES:
            continue
        is_entered = entry.is_dir() and not (
            entry.resolve() in visited or is_test_data_set(entry) or _looks_like_trace(entry)
        )
        yield from _walk(entry, visited) if is_entered else [entry]


def _looks_like_trace(folder: Path) -> bool:
    return (folder / "manifest.json").is_file() and (folder / "sample_0000").is_dir()
