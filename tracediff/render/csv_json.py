"""A report as JSON or CSV."""

import csv
import io
import json
import re
from pathlib import Path

from tracediff.diff.result import COLUMNS, Report
from tracediff.support.arrays import shape_text
from tracediff.support.atomic_write import write_atomically

# Where a spreadsheet would start a formula: at a cell's start, and wherever another locale's separator or a
# careless import would start a new cell. Apostrophes already there count, so that the escape can be undone.
_FORMULA_START = re.compile(r"^(?=[\s']*[-=+@])|(?<=[;\t\r\n])(?=['\"]*[-=+@])")


def to_json(document: object) -> str:
    return json.dumps(document, indent=1, allow_nan=False, ensure_ascii=False) + "\n"


def to_csv(report: Report) -> str:
    text = io.StringIO()
    text.write("\ufeff")  # without this mark, Excel misreads non-Latin names
    csv.writer(text).writerow(COLUMNS)
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)  # quotes mark a name such as 1e5 as text
    writer.writerows([_cell(getattr(row, column)) for column in COLUMNS] for row in report.rows)
    return text.getvalue()


def encode_text(text: str) -> bytes:
    """A file name that is not UTF-8 reaches Python as lone surrogates; those are spelled out."""
    return text.encode("utf-8", "backslashreplace")


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as partial:
        partial.write_bytes(encode_text(text))


def _cell(value: object) -> object:
    if isinstance(value, list):
        return shape_text(tuple(value))
    return _FORMULA_START.sub("'", value).replace("\0", r"\x00") if isinstance(value, str) else value
