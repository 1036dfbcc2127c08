"""The CSV map, in which the user says what each file of a dump holds."""

import csv
import io
import math
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from itertools import zip_longest
from pathlib import Path
from typing import Any

from tracediff.base.arrays import Shape
from tracediff.base.atomic_write import write_atomically
from tracediff.base.errors import TracediffError, first_few, warn
from tracediff.base.paths import resolve_inside
from tracediff.pairing.dumps.dump import DumpFolder
from tracediff.pairing.values.entries import ANY_TYPE, Entry, TensorFile, read_text

MAP_COLUMNS = ("file", "tensor", "dtype", "shape", "layout", "scale", "zero_point", "guessed")
LEFT_OUT = "-"

Row = dict[str, Any]

_LISTED = ", ".join(MAP_COLUMNS)
_TYPES = (*ANY_TYPE, "uint32", "uint64", "bool")
_LAYOUTS = {"NCHW": "NCHW", "CHW": "NCHW", "NHWC": "NHWC", "HWC": "NHWC"}
_FORMULA = re.compile(r"'*[-=+@].")  # a spreadsheet would run such a cell, unless a quote comes first
_SPELLED = re.compile(r"<U\+((?:10|[0-9A-F])?[0-9A-F]{4})>")


def file_label(folder: DumpFolder, file: TensorFile) -> str:
    return folder.relative(file.path) + ("" if file.member is None else f":{file.member}")


def write_map(path: Path, rows: Iterable[Row]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, MAP_COLUMNS)
    writer.writeheader()
    for row in rows:
        escaped = {column: _escape(cell) for column, cell in row.items() if isinstance(cell, str)}
        writer.writerow(row | escaped)
    content = text.getvalue().encode()
    if path.is_file() and (earlier := path.read_bytes()) not in (content, b""):
        _keep_earlier(path, earlier)
    with write_atomically(path) as partial:
        partial.write_bytes(content)


def _keep_earlier(path: Path, content: bytes) -> None:
    """Copy a map that is about to be replaced, since it may hold the user's corrections."""
    kept = path.with_stem(f"{path.stem}.earlier-{zlib.crc32(content):08x}")
    with write_atomically(kept) as partial:
        partial.touch(path.stat().st_mode)
        partial.write_bytes(content)
    warn(
        "earlier-map",
        f"{path.name} held another map, which is kept as {kept.name}. To use a map, give --map.",
    )


def _escape(cell: str) -> str:
    """Make a name harmless to a spreadsheet and a terminal. Backslashes cannot serve, as they separate folders."""
    cell = "".join(c if c.isprintable() else f"<U+{ord(c):04X}>" for c in cell)
    return f"'{cell}" if _FORMULA.match(cell) else cell


def _unescape(cell: str) -> str:
    cell = cell.removeprefix("'") if _FORMULA.match(cell) else cell
    return _SPELLED.sub(lambda match: chr(int(match[1], 16)), cell)


def read_map(path: Path) -> list[Row]:
    """Read the map's rows, each with only the cells that are filled in."""
    if not path.is_file():
        raise TracediffError(f"--map {path} is not a file. Write a first one with --write-map.")
    text = read_text(path)
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=separator)
        try:
            lines = [[cell.strip() for cell in line] for line in reader]
        except csv.Error as error:
            raise TracediffError(f"{path} is not a CSV file: {error}. Save it as UTF-8 CSV.") from error
        for start, line in enumerate(lines):
            header = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in line]
            if "file" in header and len(header) > 1:
                _check_header(path, header)
                return _parse_rows(path, header, dict(enumerate(lines[start + 1 :], start + 2)), separator)
    raise TracediffError(
        f"{path} should have a header with the columns {_LISTED} (file, and any of the others), "
        f"but starts with {text[:60]!r}. Save it as UTF-8 CSV; --write-map writes one to start from."
    )


def _check_header(path: Path, header: list[str]) -> None:
    others = [name for name in header if name and name not in MAP_COLUMNS]
    wrong = [name for name in others if get_close_matches(name, MAP_COLUMNS)]
    if wrong := wrong + [name for name in MAP_COLUMNS if header.count(name) > 1]:
        raise TracediffError(f"{path} has misspelt or repeated columns: {first_few(wrong)}. Use {_LISTED}.")
    if others:
        warn("unused-columns", f"In {path.name}, only {_LISTED} are read: not {first_few(others)}.")


def _parse_rows(path: Path, header: list[str], lines: Mapping[int, list[str]], separator: str) -> list[Row]:
    rows: dict[str, Row] = {}
    for number, line in lines.items():
        cells = {key: cell for key, cell in zip_longest(header, line) if cell and key in (*MAP_COLUMNS, None)}
        try:
            if cells and not ("file" in cells and cells.keys() <= set(MAP_COLUMNS)):
                listed = first_few(line, 8)
                raise ValueError(f"its cells ({listed}) do not fit the header; write a shape as 1x3x8x8")
            row = {column: _parse_cell(column, cell, separator) for column, cell in cells.items()}
            if row and rows.setdefault(row["file"], row) != row:
                raise ValueError(f"{row['file']} has another row already")
        except ValueError as error:
            raise TracediffError(f"Cannot use line {number} of {path}: {error}.") from error
    return list(rows.values())


def _parse_cell(column: str, cell: str, separator: str) -> Any:
    cell = _unescape(cell)
    if column in ("scale", "zero_point") and separator != ",":
        cell = cell.replace(",", ".")
    parse, wanted = _PARSERS[column]
    try:
        return parse(cell)
    except (ValueError, KeyError) as error:
        raise ValueError(f"{column} should be {wanted}, but is {cell!r}") from error


def _parse_shape(cell: str) -> Shape:
    return tuple(int(size) for size in re.split(r"[xX*,;\s\N{MULTIPLICATION SIGN}]+", cell.strip("[]() ,")))


def _parse_layout(cell: str) -> str:
    return cell if sorted(cell) == list("0123456789"[: len(cell)]) else _LAYOUTS[cell.upper()]


def _parse_guessed(cell: str) -> frozenset[str]:
    if not (words := frozenset(re.findall(r"\w+", cell.lower()))) <= {"tensor", "scale"}:
        raise ValueError(cell)
    return words


def _parse_number(cell: str, lowest: float = -math.inf) -> float:
    if not lowest < float(cell) < math.inf:
        raise ValueError(cell)
    return float(cell)


_PARSERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "file": (lambda cell: cell.replace("\\", "/").removeprefix("./"), "a path"),
    "tensor": (str, "a name"),
    "dtype": (lambda cell: _TYPES[_TYPES.index(cell.lower())], f"one of {', '.join(_TYPES)}"),
    "shape": (_parse_shape, "sizes such as 1x3x8x8"),
    "layout": (_parse_layout, "NCHW, NHWC or an order of axes such as 0213"),
    "scale": (lambda cell: _parse_number(cell, lowest=0), "a positive number such as 0.0625"),
    "zero_point": (_parse_number, "a number"),
    "guessed": (_parse_guessed, "tensor, scale, both or nothing"),
}


def apply_map(folder: DumpFolder, entries: list[Entry], rows: list[Row]) -> list[Entry]:
    """Correct `entries` by the map's rows, and add the files that no reader knew. A row holds for every sample."""
    by_label = {file_label(folder, entry.file): entry for entry in entries}
    changes = {}
    for row in rows:
        label = row["file"]
        resolve_inside(folder.root, label)
        in_samples = [entry for known, entry in by_label.items() if known == f"{entry.sample}/{label}"]
        meant = [by_label[label]] if label in by_label else in_samples
        if not meant:
            meant = _make_entries(folder, label)
            entries = entries + meant
        changes[meant[0].key] = row
    uses = Counter(row["tensor"] for row in changes.values() if row.get("tensor", LEFT_OUT) != LEFT_OUT)
    if repeated := [tensor for tensor, count in uses.items() if count > 1]:
        raise TracediffError(
            f"The map gives several files for {first_few(repeated)}. Keep one; further samples go in subfolders."
        )
    return [_apply_row(entry, changes[entry.key]) if entry.key in changes else entry for entry in entries]


def find_files(folder: DumpFolder, label: str) -> list[Path]:
    return [path for path in folder.files if f"/{folder.relative(path)}".endswith(f"/{label}")]


def _make_entries(folder: DumpFolder, label: str) -> list[Entry]:
    paths = find_files(folder, label)
    if not paths:
        raise TracediffError(
            f"The map names the file {label!r}, which is not in {folder.path}. That holds "
            f"{first_few(map(folder.relative, folder.files))}. Correct the row, or delete it."
        )
    samples = {path: folder.relative(path).removesuffix(label).rstrip("/") or "." for path in paths}
    name = Path(label).with_suffix("").as_posix()
    return [Entry(name, TensorFile(path), sample, label, ANY_TYPE) for path, sample in samples.items()]


def _apply_row(entry: Entry, row: Row) -> Entry:
    if row.get("tensor") == LEFT_OUT:
        return replace(entry, refusal="left out by the map")
    given = {column: value for column, value in row.items() if column not in ("file", "dtype")}
    if "dtype" in row:
        given["dtypes"] = (row["dtype"],)
    if "tensor" in row:
        given["refusal"] = None
    return replace(entry, mapped=frozenset(row), **given)
