"""Write a report as JSON or CSV, and read the JSON again."""

import csv
import io
import json
import re
from dataclasses import dataclass
from pathlib import Path

from tracediff.base.arrays import shape_text
from tracediff.base.atomic_write import write_atomically
from tracediff.base.errors import TracediffError
from tracediff.base.schema import SchemaError, load_json, parse_as
from tracediff.base.wrong_files import refuse_other_format
from tracediff.diagnosis.result import COLUMNS, SCHEMA, Layer, Report, SharedFields
from tracediff.report.privacy import remove_folders_from_prose
from tracediff.report.text import printable

# Where a spreadsheet would start a formula: at a cell's start, and wherever another locale's separator or a
# careless import would start a new cell. Apostrophes already there count, so that the escape can be undone.
_FORMULA_START = re.compile(r"^(?=[\s']*[-=+@])|(?<=[;\t\n])(?=['\"]*[-=+@])")


def to_json(document: object) -> str:
    """Write the report of any command, with no folder in its prose."""
    public = remove_folders_from_prose(document)
    return json.dumps(public, indent=1, allow_nan=False, ensure_ascii=False) + "\n"


def to_csv(report: Report) -> str:
    text = io.StringIO()
    text.write("\ufeff")  # without this mark, Excel misreads non-Latin names
    csv.writer(text).writerow(COLUMNS)
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)  # quotes mark a name such as 1e5 as text
    writer.writerows([_escape_cell(getattr(row, column)) for column in COLUMNS] for row in report.rows)
    return text.getvalue()


def encode_text(text: str) -> bytes:
    """Encode as UTF-8, spelling out the lone surrogates that come from file names in other encodings."""
    return text.encode("utf-8", "backslashreplace")


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as partial:
        partial.write_bytes(encode_text(text))


def write_json(path: Path, document: object) -> None:
    write_text(path, to_json(document))


def _escape_cell(value: object) -> object:
    if isinstance(value, list):
        return shape_text(tuple(value))
    return _FORMULA_START.sub("'", printable(value, kept="\t\n")) if isinstance(value, str) else value


def load_report(path: Path) -> Report:
    """Read a JSON report again. It may be a stranger's, or damaged, so every field is checked."""
    if not path.is_file():
        state = "is a folder" if path.is_dir() else "does not exist"
        raise TracediffError(
            f"Expected a report saved by `compare --json`, but {path} {state}. Check the path."
        )
    try:
        return _parse_report(load_json(path))
    except ValueError as error:
        refuse_other_format(path)
        problem = error if isinstance(error, SchemaError) else f"it is not whole JSON ({error})"
        raise TracediffError(
            f"{path} is not a tracediff report: {problem}. Give a file saved by `tracediff compare --json`."
        ) from error


@dataclass(frozen=True, kw_only=True)
class _Document(SharedFields):
    schema: int
    layers: list[Layer]


def _parse_report(document: object) -> Report:
    if (schema := parse_as(dict, document).get("schema", SCHEMA)) != SCHEMA:
        raise TracediffError(
            f"The report has schema {json.dumps(schema)[:40]}, and this tracediff reads schema {SCHEMA}. "
            "Show it with the version that saved it."
        )
    saved = dict(vars(parse_as(_Document, document)))
    del saved["schema"]
    return Report(rows=saved.pop("layers"), **saved)
