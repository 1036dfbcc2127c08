"""Read a list of samples: a path on each line, as Caffe, RKNN, TIDL and Qualcomm keep them, or a CSV."""

import csv
import os
import re
from pathlib import Path

from tracediff.errors import TracediffError, first_few, warn
from tracediff.inputs.files import SAMPLE_SUFFIXES, is_test_data_set

LIST_SUFFIXES = {".txt", ".lst", ".list", ".csv", ".tsv"}

# A line's files: under None if it has one, or else by the input's name or position.
Entry = dict[str | int | None, Path]

_NAMED = re.compile(r"(\S+):=(.*?)(?=\s+\S+:=|$)")  # Qualcomm's
_LONGEST_LINE = 100_000


def read_list(path: Path) -> list[Entry]:
    """Labels beside the paths, comments and empty lines are ignored. A title or a header gets a warning."""
    entries, headers = list[Entry](), list[str]()
    text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    for number, line in enumerate((line.strip()[:_LONGEST_LINE] for line in text.split("\n")), 1):
        is_comment = line.startswith(("#", "%")) and not _locate(line, path)
        if is_comment or not line.strip(',;"\t '):
            continue
        if entry := _parse_line(line, path):
            entries.append(entry)
        elif entries or any(map(_has_sample_suffix, re.split(r"[\s,;\"']+", line))):
            raise TracediffError(
                f"Line {number} of {path} names no sample that exists: {line[:200]!r}. Give each file's path in "
                "full, or relative to the list's folder or the current one."
            )
        else:
            headers.append(repr(line[:60]))
    if not entries:
        found = f"it starts with {headers[0]}" if headers else "it is empty"
        raise TracediffError(
            f"{path} lists no sample files: {found}. A list is UTF-8 text with a "
            "path on each line. For lines of text, add --tokenizer."
        )
    if headers:
        warn("unread-lines", f"Not read in {path.name}, as they name no file: {first_few(headers, 3)}.")
    return entries


def _parse_line(line: str, source: Path) -> Entry | None:
    """Try each way to split the line, and take the first under which all its paths exist."""
    if named := _NAMED.findall(line):
        found = {name: path for name, text in named if (path := _locate(text, source))}
        return found if len(found) == len(named) else None
    cells = (next(csv.reader([line], delimiter=mark, skipinitialspace=True)) for mark in ",;\t ")
    for fields in ([line], *cells, line.rsplit(maxsplit=1)):
        texts = [text for text in fields if _has_sample_suffix(text) or "test_data_set" in text]
        paths = [path for text in texts if (path := _locate(text, source))]
        if paths and len(paths) == len(texts):
            return {None: paths[0]} if len(paths) == 1 else dict(enumerate(paths))
    return None


def _has_sample_suffix(text: str) -> bool:
    return text.strip("\"' ").lower().endswith(tuple(SAMPLE_SUFFIXES))


def _locate(text: str, source: Path) -> Path | None:
    """Find a listed file beside the list, or else in the current folder."""
    text = os.path.expanduser(text.strip("\"' "))  # noqa: PTH111 (never raises)
    places = [folder / name for folder in (source.parent, Path()) for name in (text, text.replace("\\", "/"))]
    existing = [place for place in places if os.path.exists(place)]  # noqa: PTH110 (never raises)
    found = [place for place in existing if not place.is_dir() or is_test_data_set(place)]
    if found and not found[0].samefile(found[-1]):
        warn(
            "ambiguous-paths",
            f"Paths in {source.name} exist both beside it and in the current folder. Those beside it were read.",
        )
    return found[0] if found else None
