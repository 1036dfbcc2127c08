"""Read a JSON report again. It may be a stranger's, or damaged, so every field is checked."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from tracediff.diff.result import SCHEMA, Layer, Output, Report, RunInfo, Unmatched, Verdict
from tracediff.errors import TracediffError, WarningRecord
from tracediff.support.schema import parse_as


def load_report(path: Path) -> Report:
    if not path.is_file():
        found = "is a folder" if path.is_dir() else "does not exist"
        raise TracediffError(
            f"Expected a report saved by `compare --json`, but {path} {found}. Check the path."
        )
    try:
        return _parse_report(json.loads(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        is_syntax = isinstance(error, json.JSONDecodeError | UnicodeError | RecursionError)
        problem = f"it is not whole JSON ({error})" if is_syntax else error
        raise TracediffError(
            f"{path} is not a tracediff report: {problem}. Give a file saved by `tracediff compare --json`."
        ) from error


@dataclass(frozen=True)
class _Document:
    schema: int
    verdict: Verdict
    outputs: list[Output]
    layers: list[Layer]
    unmatched: list[Unmatched]
    warnings: list[WarningRecord]
    run: RunInfo = field(default_factory=RunInfo)


def _parse_report(document: object) -> Report:
    if (schema := parse_as(dict, document).get("schema", SCHEMA)) != SCHEMA:
        raise TracediffError(
            f"The report has schema {json.dumps(schema)[:40]}, and this tracediff reads schema {SCHEMA}. "
            "Show it with the version that saved it."
        )
    saved: _Document = parse_as(_Document, document)
    return Report(saved.verdict, saved.outputs, saved.layers, saved.unmatched, saved.warnings, saved.run)
