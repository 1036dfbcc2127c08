"""Find each sample's true label: in a table, a folder of class folders, an array or a mapping."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracediff.base.arrays import load_npy
from tracediff.base.errors import TracediffError, first_few, pluralize

_TITLES = re.compile(r"label|class|target|truth|transcript|^y$|^gt$", re.IGNORECASE)
_PLACE = re.compile(r"[#:](\d+)$")  # a row of a stack, a line of a text, or a feed dict

Rows = list[list[str]]


@dataclass(frozen=True)
class Labels:
    by_sample: Mapping[str, Any]
    classes: Sequence[str]  # all labels that are text, sorted, also those of other samples


def find_labels(given: Path | Mapping[str, Any] | Sequence[Any], samples: Sequence[str]) -> Labels:
    """Give each of the `samples` its label. A sequence holds them in the samples' order."""
    if isinstance(given, Path) and not given.exists():
        raise TracediffError(f"--labels {given} does not exist. Give a table, or a folder of class folders.")
    source = given.name if isinstance(given, Path) else "labels"
    if isinstance(given, Mapping):
        pairs = [(str(name), label) for name, label in given.items()]
    elif not isinstance(given, Path) or given.suffix.lower() == ".npy":
        pairs = _pair_in_order(list(load_npy(given) if isinstance(given, Path) else given), samples, source)
    else:
        pairs = _read_folders(given) if given.is_dir() else _read_table(given, samples)
    index, by_sample = _Index(pairs), dict[str, Any]()
    for sample in samples:
        if len(labels := index.look_up(sample)) > 1 and len(set(map(str, labels))) > 1:
            raise TracediffError(f"{source} gives {sample} several labels: {first_few(labels, 3)}. Keep one.")
        if labels and str(labels[0]):
            by_sample[sample] = labels[0]
    if missing := [sample for sample in samples if sample not in by_sample]:
        raise TracediffError(
            f"{source} has no label for {len(missing)} of {pluralize(len(samples), 'sample')}: "
            f"{first_few(missing, 3)}. It names {first_few((name for name, _ in pairs), 3)}. "
            "Give UTF-8 text, with each sample's file and its label."
        )
    words = [sample for sample, label in by_sample.items() if isinstance(label, str)]
    if words and 2 * len(words) < len(samples):
        raise TracediffError(
            f"The labels in {source} are numbers, but that of {words[0]} is {by_sample[words[0]]!r}. Correct it."
        )
    return Labels(by_sample, sorted({label for _, label in pairs if isinstance(label, str)}))


class _Index:
    """Finds a sample under any path that ends like its own, in any letter case, with or without its suffix."""

    def __init__(self, pairs: Iterable[tuple[str, Any]]) -> None:
        self._by_name = defaultdict[str, list[tuple[list[str], Any]]](list)
        for name, label in pairs:
            *folders, file = _split_path(name)
            self._by_name[file].append((folders, label))

    def look_up(self, sample: str) -> list[Any]:
        *folders, file = _split_path(sample)
        place = _PLACE.search(sample)
        for name in (file, _drop_zeros(file.rpartition(".")[0]), *([place[1]] if place else [])):
            entries = self._by_name.get(name, ())
            if labels := [own for above, own in entries if all(map(str.__eq__, above[::-1], folders[::-1]))]:
                return labels
        return []


def _split_path(name: str) -> list[str]:
    *folders, file = name.strip().casefold().replace("\\", "/").split("/")
    return [*(folder for folder in folders if folder not in ("", ".")), _drop_zeros(file)]


def _drop_zeros(name: str) -> str:
    """A spreadsheet saves 007 as 7."""
    return name.lstrip("0") or "0" if name.isdecimal() else name


def _pair_in_order(labels: list[Any], samples: Sequence[str], source: str) -> list[tuple[str, Any]]:
    if len(labels) != len(samples):
        raise TracediffError(
            f"{source} has {pluralize(len(labels), 'label')} for {pluralize(len(samples), 'sample')}. "
            "Give one for each."
        )
    return list(zip(samples, labels, strict=True))


def _read_folders(folder: Path) -> list[tuple[str, Any]]:
    classes = [
        own for own in sorted(folder.iterdir()) if own.is_dir() and not own.name.startswith((".", "__"))
    ]
    if not classes:
        raise TracediffError(
            f"--labels {folder} holds no folders. Give the one that has a folder for each class."
        )
    # A class with no samples still takes its place among the others.
    files = ((own, file) for own in classes for file in [own, *own.rglob("*")])
    return [(file.relative_to(folder).as_posix(), _parse(own.name)) for own, file in files]


def _read_table(path: Path, samples: Sequence[str]) -> list[tuple[str, Any]]:
    """Take the separator and the column under which most samples are found. Rows that name none are ignored."""
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    lines = [line for line in text.splitlines(keepends=True) if line.strip(',;"\t \r\n')]
    try:
        tables = [list(csv.reader(lines, delimiter=mark, skipinitialspace=True)) for mark in "\t;,|"]
    except csv.Error as error:
        raise TracediffError(f"Cannot read --labels {path}: {error}. Save it as CSV, in UTF-8.") from error
    tables += [[line.split(maxsplit=1) for line in lines], [line.rsplit(maxsplit=1) for line in lines]]
    width = max((len(row) for rows in tables for row in rows), default=0)
    readings = ((rows, column) for rows in tables for column in range(width))
    rows, column = max(readings, key=lambda own: len(_find_rows(own[0], own[1], samples)), default=([], 0))
    if not (named := _find_rows(rows, column, samples)) and all(map(_PLACE.search, samples)):
        values = [_parse(line) for line in lines]  # one column, with or without a title
        return _pair_in_order(values[1:] if len(values) == len(samples) + 1 else values, samples, path.name)
    if not named:
        return [(line.strip()[:40], "") for line in lines[:3]]
    place = _find_label_column(rows, column, min(named), path)
    is_file = "." in rows[min(named)][column]
    body = [
        row
        for at, row in enumerate(rows)
        if len(row) > max(column, place) and (at >= min(named) or (is_file and "." in row[column]))
    ]
    return [(row[column], _parse(row[place])) for row in body]


def _find_rows(rows: Rows, column: int, samples: Sequence[str]) -> set[int]:
    index = _Index((row[column], at) for at, row in enumerate(rows) if len(row) > max(1, column))
    return {labels[0] for labels in map(index.look_up, samples) if labels}


def _find_label_column(rows: Rows, column: int, first: int, path: Path) -> int:
    others = [
        at
        for at in range(len(rows[first]))
        if at != column and any("".join(row[at : at + 1]).strip() for row in rows[first:])
    ]
    titles = (row for row in reversed(rows[:first]) if len(row) > max(others, default=0))
    titled = next(
        filter(None, ([at for at in others if _TITLES.search(row[at].strip())] for row in titles)), []
    )
    if len(others) == 1 or len(titled) == 1:
        return (titled or others)[0]
    raise TracediffError(
        f"Cannot tell which column of {path.name} holds the labels: a row reads {first_few(rows[first])}. "
        "Give that column, and no other, the title label."
    )


def _parse(text: str) -> int | float | str:
    """Read a label as a number where it is one, with a decimal point or a decimal comma."""
    with suppress(ValueError):
        if re.search(r"\d", text) and "_" not in text:
            return int(number) if (number := float(text.replace(",", "."))).is_integer() else number
    return text.strip()
