"""Read a list of samples: a path on each line, as Caffe, RKNN, TIDL and Qualcomm keep them, or a CSV."""

import csv
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tracediff.base.errors import TracediffError, first_few, warn
from tracediff.data.inputs.files import SAMPLE_SUFFIXES, is_test_data_set

LIST_SUFFIXES = {".txt", ".lst", ".list", ".csv", ".tsv"}


@dataclass(frozen=True)
class Column:
    """One of several files on a line."""

    number: int  # among those files, from 1
    title: str  # in the header, if there is one

    def names(self, name: str) -> bool:
        return self.title.casefold() == name.casefold()


# A line's files: under None if it has one, or else by the input's name or the column.
Entry = dict[str | Column | None, Path]

_NAMED = re.compile(r"(\S+):=(.*?)(?=\s+\S+:=|$)")  # Qualcomm's
_LONGEST_LINE = 100_000


def read_list(path: Path) -> list[Entry]:
    """Read each line's files, past labels, comments and empty lines. Warn of lines above that title no column."""
    entries, above = list[Entry](), list[str]()
    header = ""  # the last line above the paths, even if it is a comment, as numpy writes it
    text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    for number, line in enumerate((line.strip()[:_LONGEST_LINE] for line in text.split("\n")), 1):
        is_comment = line.startswith(("#", "%")) and not _locate(line, path)
        if not line.strip(',;"\t '):
            continue
        if is_comment:
            header = header if entries or above else line
        elif entry := _parse_line(line, path, header.lstrip("#% ")):
            entries.append(entry)
        elif entries or any(map(_has_sample_suffix, re.split(r"[\s,;\"']+", line))):
            raise TracediffError(
                f"Line {number} of {path} names no sample that exists: {line[:200]!r}. Give each file's path in "
                "full, or relative to the list's folder or the current one."
            )
        else:
            above.append(header := line)
    if not entries:
        state = f"it starts with {above[0][:60]!r}" if above else "it is empty"
        raise TracediffError(
            f"{path} lists no sample files: {state}. A list is UTF-8 text with a "
            "path on each line. For lines of text, add --tokenizer."
        )
    has_titles = any(isinstance(key, Column) and key.title for key in entries[0])
    if unread := [repr(line[:60]) for line in (above[:-1] if has_titles else above)]:
        warn("unread-lines", f"Not read in {path.name}, as they name no file: {first_few(unread, 3)}.")
    return entries


def _parse_line(line: str, source: Path, header: str) -> Entry | None:
    """Try each way to split the line, and take the first under which all its paths exist."""
    if named := _NAMED.findall(line):
        entry = {name: path for name, text in named if (path := _locate(text, source))}
        return entry if len(entry) == len(named) else None
    for cells, titles in zip(_split_every_way(line), _split_every_way(header), strict=True):
        places = [n for n, text in enumerate(cells) if _has_sample_suffix(text) or "test_data_set" in text]
        paths = [path for place in places if (path := _locate(cells[place], source))]
        if paths and len(paths) == len(places):
            if len(titles) >= len(cells):
                titles = [titles[place] for place in places]
            elif len(titles) != len(paths):  # or else only the labels or the rows' numbers lack a title
                titles = [""] * len(paths)
            columns = (Column(number, title.strip("\"' ")) for number, title in enumerate(titles, 1))
            return {None: paths[0]} if len(paths) == 1 else dict(zip(columns, paths, strict=True))
    return None


def _split_every_way(line: str) -> Iterator[list[str]]:
    yield [line]
    yield from (next(csv.reader([line], delimiter=mark, skipinitialspace=True)) for mark in ",;\t ")
    yield line.rsplit(maxsplit=1)


def _has_sample_suffix(text: str) -> bool:
    return text.strip("\"' ").lower().endswith(tuple(SAMPLE_SUFFIXES))


def _locate(text: str, source: Path) -> Path | None:
    """Find a listed file beside the list, or else in the current folder."""
    text = os.path.expanduser(text.strip("\"' "))  # noqa: PTH111 (never raises)
    places = [folder / name for folder in (source.parent, Path()) for name in (text, text.replace("\\", "/"))]
    existing = [place for place in places if os.path.exists(place)]  # noqa: PTH110 (never raises)
    samples = [place for place in existing if not place.is_dir() or is_test_data_set(place)]
    if samples and not samples[0].samefile(samples[-1]):
        warn(
            "ambiguous-paths",
            f"Paths in {source.name} exist both beside it and in the current folder. Those beside it were read.",
        )
    return samples[0] if samples else None
