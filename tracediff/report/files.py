"""A report as JSON or CSV."""

import csv
import io
import json
from pathlib import Path

from tracediff.arrays import shape_text
from tracediff.diff.report import COLUMNS, Report
from tracediff.staging import staged

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def to_json(document: object) -> str:
    return json.dumps(document, indent=1, allow_nan=False, ensure_ascii=False) + "\n"


def to_csv(report: Report) -> str:
    text = io.StringIO()
    text.write("\ufeff")  # without this mark, Excel misreads non-Latin names
    writer = csv.writer(text)
    writer.writerow(COLUMNS)
    writer.writerows([_cell(getattr(row, column)) for column in COLUMNS] for row in report.rows)
    return text.getvalue()


def write_text(path: Path, text: str) -> None:
    with staged(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def _cell(value: object) -> object:
    if isinstance(value, list):
        return shape_text(tuple(value))
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value
