"""Find the samples that the user named: in files, folders, lists and feed dicts."""

import copy
import itertools
import os
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tracediff.base.errors import TracediffError, check_type, collect_warnings, first_few, pluralize, warn
from tracediff.base.paths import PathLike, hide_home, name_folder, to_path
from tracediff.base.resources import MOST_SAMPLES, measure_free_memory, size_text
from tracediff.base.wrong_files import refuse_lfs_pointer
from tracediff.data.inputs.files import (
    LIST_SUFFIXES,
    SAMPLE_SUFFIXES,
    is_test_data_set,
    load_iterations,
    read_list,
)
from tracediff.data.inputs.images import Preprocessing, unit_warnings
from tracediff.data.inputs.samples import Inputs, Parts, has_suffix
from tracediff.data.inputs.sound import SOUND_SUFFIXES, check_rates
from tracediff.data.inputs.text import TABLE_SUFFIXES, TEXT_SUFFIXES, Line, Tokenizer, read_lines, read_pairs

Given = PathLike | Mapping[str, Any] | Iterable[PathLike | Mapping[str, Any]]

_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx")


def find_inputs(given: Given, preprocessing: Preprocessing | None = None) -> Inputs:
    """Find the samples in paths, "NAME=PATH" texts and feed dicts."""
    preprocessing = preprocessing or Preprocessing()
    tokenizer = Tokenizer(Path(preprocessing.tokenizer)) if preprocessing.tokenizer else None
    files = [tokenizer.path, tokenizer.config_path] if tokenizer else []
    feeds, columns = list[Parts](), dict[str | None, list[Parts]]()
    with collect_warnings() as warnings:
        for item in _list_items(given):
            if isinstance(item, Mapping):
                feeds.append(item)
            else:
                name, path = _split_name(os.fspath(item))
                columns.setdefault(name, []).extend(_expand(path, name, tokenizer, files))
        longest = max(columns.values(), key=len, default=[])
        parts = [part for column in columns.values() for sample in column for part in sample.values()]
        check_rates([part for part in parts if has_suffix(part, SOUND_SUFFIXES)], preprocessing)
        if tokenizer and not any(isinstance(part, Line) for part in parts):
            warn("unused-tokenizer", "No input is a .txt file, so --tokenizer was not used.")
    if any(len(column) not in (1, len(longest)) for column in columns.values()):
        counts = first_few(f"{len(column)} for {name or 'the rest'}" for name, column in columns.items())
        raise TracediffError(
            f"The inputs have different numbers of samples: {counts}. Give each as many, or one to share."
        )
    samples = feeds + [
        {key: part for column in columns.values() for key, part in column[place % len(column)].items()}
        for place in range(len(longest))
    ]
    if not samples:
        raise TracediffError("Found no samples. Give at least one input file or feed.")
    labels = [f"#{number}" for number in range(len(feeds))] + _make_labels(longest)
    return _unpack_polygraphy(
        Inputs(labels, samples, preprocessing, [*unit_warnings(preprocessing), *warnings], files)
    )


def _list_items(given: Any) -> Iterator[Any]:
    """Yield paths and feed dicts. A generator's are copied, since it may refill one array for each."""
    is_iterable = isinstance(given, Iterable) or hasattr(given, "__getitem__")  # as a torch Dataset is
    is_one = not is_iterable or isinstance(given, str | bytes | Mapping | np.ndarray)
    items: Any = [given] if is_one else given
    is_stored, held, room = isinstance(items, list | tuple), 0, measure_free_memory() / 2
    for number, item in enumerate(items):
        if not isinstance(item, Mapping):
            to_path("inputs", item, "paths or feed dicts (give an array as {input name: array})")
        else:
            item = _copy_feed(item, number, is_deep=not is_stored)
            held += sum(getattr(value, "nbytes", 0) for value in item.values())
        if not is_stored and (number == MOST_SAMPLES or held > room):
            raise TracediffError(
                f"The inputs still go on after {number:,} samples, which take {size_text(held)}. Take a few, "
                "as with itertools.islice(inputs, 32)."
            )
        yield item


def _copy_feed(feed: Mapping[Any, Any], number: int, is_deep: bool) -> dict[str, Any]:
    for name in feed:
        check_type("A feed dict", name, str, "input names as keys")
    try:
        return copy.deepcopy(dict(feed)) if is_deep else dict(feed)
    except (ValueError, TypeError, RuntimeError) as error:
        raise TracediffError(f"Cannot read sample #{number} ({error}). Give NumPy arrays.") from error


def _split_name(text: str) -> tuple[str | None, Path]:
    """Split NAME=PATH. Both may hold "=", so take the reading whose path exists."""
    readings = [(None, text), *((text[: m.start()], text[m.end() :]) for m in re.finditer("=", text))]
    for name, path in readings:
        if path and os.path.exists(existing := to_path("inputs", path)):  # noqa: PTH110 (never raises)
            return name or None, existing
    raise TracediffError(f"The input {text} does not exist. Give a file, a folder, or NAME=PATH.")


def _expand(path: Path, name: str | None, tokenizer: Tokenizer | None, files: list[Path]) -> list[Parts]:
    """List the samples of a folder, a text, a list or a plain file. Texts and lists are added to `files`."""
    if path.is_dir() and not is_test_data_set(path):
        inside = _list_samples(path, SAMPLE_SUFFIXES | ({".txt"} if tokenizer else set()))
        return [parts for file in inside for parts in _expand(file, name, tokenizer, files)]
    refuse_lfs_pointer(path)
    if path.is_dir() or not has_suffix(path, TEXT_SUFFIXES | TABLE_SUFFIXES if tokenizer else LIST_SUFFIXES):
        if tokenizer and has_suffix(path, LIST_SUFFIXES | {".jsonl"}):
            raise TracediffError(
                f"Cannot tell the text in {path}. Save it as .txt, with a sample on each line."
            )
        return [{name: path}]
    files.append(path)
    if tokenizer:
        read = read_pairs if has_suffix(path, TABLE_SUFFIXES) else read_lines
        return [{name: line} for line in read(path, tokenizer)]
    entries = read_list(path)
    if name and any(None not in entry for entry in entries):
        raise TracediffError(
            f"{path} lists files for several inputs, so it cannot feed {name} alone. Give -i {path}."
        )
    return [{name: entry[None]} if name else entry for entry in entries]


def _make_labels(samples: list[Parts]) -> list[str]:
    """Label each sample with its file's name, and with as many folders as it takes to tell them apart."""
    parts = (next(iter(sample.values())) for sample in samples)
    paths = [Path(f"{part.path}:{part.number}") if isinstance(part, Line) else part for part in parts]
    paths = list(map(hide_home, paths))
    for depth in itertools.count(1):
        labels = ["/".join(path.parts[-depth:]) for path in paths]
        if len(set(labels)) == len(set(paths)):
            break
    return labels


def _unpack_polygraphy(inputs: Inputs) -> Inputs:
    """Replace each file from Polygraphy's --save-inputs with the samples that it holds."""
    files = [parts[None] for parts in inputs.samples if has_suffix(parts.get(None), {".json"})]
    if len(files) < len(inputs):
        return inputs
    feeds = [
        (f"{label}#{number}", feed)
        for label, path in zip(inputs.labels, files, strict=True)
        for number, feed in enumerate(load_iterations(path))
    ]
    if not feeds:
        raise TracediffError(
            f"Found no samples in {first_few(files)}. Save them with Polygraphy's --save-inputs."
        )
    samples = [{None: feed.copy} for _, feed in feeds]
    return replace(inputs, labels=[label for label, _ in feeds], samples=samples, other_files=files)


def natural_order(path: Path) -> list[tuple[int, str]]:
    """A sort key that puts 2 before 10."""
    return [(int(digits or 0), text) for digits, text in re.findall(r"([0-9]+)|([^0-9]+)", path.name.lower())]


def _list_samples(folder: Path, suffixes: Container[str]) -> list[Path]:
    """List the samples in natural order, and warn of every other file."""
    if _looks_like_trace(folder):
        raise TracediffError(
            f"{folder} is a trace, not a folder of samples. Give it as one side of compare, which then needs no -i."
        )
    entries = list(_walk(folder, set()))
    samples = [entry for entry in entries if entry.suffix.lower() in suffixes or is_test_data_set(entry)]
    # Recordings are often kept beside their features, and a picture beside recordings.
    sounds = [sample for sample in samples if has_suffix(sample, SOUND_SUFFIXES)]
    rest = [sample for sample in samples if not has_suffix(sample, SOUND_SUFFIXES)]
    samples = max(rest, sounds, key=len)
    others = [entry.relative_to(folder).as_posix() for entry in sorted(set(entries) - set(samples))]
    if not samples:
        has_text = any(name.lower().endswith(".txt") for name in others)
        raise TracediffError(
            f"Expected .npy, .npz, .bin, .raw, image or sound files, or test_data_set_N folders, in {folder}, "
            f"but found {first_few(others)}." + (" For text, add --tokenizer." if has_text else "")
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
