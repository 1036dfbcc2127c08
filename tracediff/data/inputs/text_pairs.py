"""Read sentence pairs from a table with two columns of text."""

import csv
import io
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from tracediff.base.errors import TracediffError, first_few, pluralize, warn
from tracediff.data.inputs.text import Line, Tokenizer, read_text

TABLE_SUFFIXES = {".csv", ".tsv"}

_TEXT_TITLE = re.compile(
    r"(first|second)?[ _]?(sent(ence)?|text|question|query|passage|context|answer|doc(ument)?|premise|hypothesis)"
    r"[ _]?[12ab]?",
    re.IGNORECASE,
)
_OTHER_TITLE = re.compile(r"(.*[ _])?(labels?|class|score|q?id\d?|idx|index)", re.IGNORECASE)
_FIRST_TITLE = re.compile(r"first.*|.*(1|[ _]a)|question|query|premise", re.IGNORECASE)
_FOR_SINGLE = "Single sentences? Save it as .txt, with a sample on each line."

Rows = dict[int, list[str]]  # by the line on which each starts


def read_pairs(path: Path, tokenizer: Tokenizer) -> list[Line]:
    """Read each row as a sample. Columns of numbers or labels are left out, and so are a header and lines above it."""
    rows = _split(read_text(path), path)
    first = next((number for number, row in rows.items() if sum(map(bool, row)) > 1), 0)
    titles = rows.get(first, [])
    has_header = _is_header(titles, [row for number, row in rows.items() if number > first])
    body = {number: row for number, row in rows.items() if number > first or not has_header}
    columns = [
        place
        for place, title in enumerate(titles)
        if any(re.search(r"[^\W\d_]", "".join(row[place : place + 1])) for row in body.values())
        and not (has_header and _OTHER_TITLE.fullmatch(title))
    ]
    titled = [place for place in columns if has_header and _TEXT_TITLE.fullmatch(titles[place])]
    titled.sort(key=lambda place: not _FIRST_TITLE.fullmatch(titles[place]))
    if len(columns := titled if len(titled) == 2 else columns) != 2:
        raise TracediffError(
            f"Expected two columns of text in {path}, but found {len(columns) or 1}. Title them sentence1 and "
            f"sentence2, in a header of one line. {_FOR_SINGLE}"
        )
    for number, row in body.items():
        if any(row[len(titles) :]) or len(row) <= max(columns) or not all(row[place] for place in columns):
            raise TracediffError(
                f"Line {number} of {path} is no pair of texts in {pluralize(len(titles), 'column')}: "
                f"{first_few(repr(cell[:30]) for cell in row)}. Complete it, or quote a text that has a comma."
            )
    unread = [number for number in rows if number not in body and (number != first or len(titled) != 2)]
    if unread:
        warn("unread-lines", f"Not read in {path.name}, as they are titles: lines {first_few(unread)}.")
    return [Line(row[columns[0]], path, number, tokenizer, row[columns[1]]) for number, row in body.items()]


def _split(text: str, path: Path) -> Rows:
    """Split at the separator that gives most rows the same number of cells, two or more."""
    readings = []
    # Data sets' TSV files hold quotes as they are, and a spreadsheet's are quoted as CSV is.
    for mark, quote in (("\t", '"'), ("\t", None), (";", '"'), (",", '"'), ("|", '"')):
        with suppress(csv.Error):
            quoting: Any = csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE
            reader = csv.reader(
                io.StringIO(text), delimiter=mark, quoting=quoting, skipinitialspace=True, strict=True
            )
            rows, start = Rows(), 1
            for row in reader:
                rows[start], start = [cell.strip() for cell in row], reader.line_num + 1
            readings.append({number: row for number, row in rows.items() if any(row)})

    def count_alike(rows: Rows) -> int:
        widths = [len(row) for row in rows.values() if len(row) > 1]
        return max(map(widths.count, set(widths)), default=0)

    if not any(map(count_alike, readings)):
        raise TracediffError(f"Found no columns in {path}. Check its quotes. {_FOR_SINGLE}")
    return max(readings, key=count_alike)


def _is_header(row: list[str], below: list[list[str]]) -> bool:
    """Titles are all known ones; or single words, with a known one among them or only sentences below."""
    known = [_TEXT_TITLE.fullmatch(cell) or _OTHER_TITLE.fullmatch(cell) for cell in row if cell]
    has_sentences = bool(below) and all(any(" " in cell for cell in other) for other in below)
    return all(known) or ((any(known) or has_sentences) and not any(" " in cell for cell in row))
