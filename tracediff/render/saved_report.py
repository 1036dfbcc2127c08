"""Read a JSON report again. It may be a stranger's, or damaged, so every field is checked."""

import json
import sys
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from tracediff.diff.result import SCHEMA, Layer, Output, Report, Unmatched, Verdict
from tracediff.errors import TracediffError, WarningRecord, first_few
from tracediff.render.summary import SIDES

_SECTIONS = {
    "verdict": Verdict,
    "outputs": list[Output],
    "layers": list[Layer],
    "unmatched": list[Unmatched],
    "warnings": list[WarningRecord],
}
_RUN: dict[str, Any] = dict.fromkeys(SIDES, dict | None)
_RUN |= {"samples": int, "ranked_by": str, "command": str, "culprits": list[str], "graph_order": list[str]}
_WORDS = {str: "text", int: "a whole number", float: "a number", list: "a list", dict: "an object"}


def load_report(path: Path) -> Report:
    if not path.is_file():
        found = "is a folder" if path.is_dir() else "does not exist"
        raise TracediffError(
            f"Expected a report saved by `compare --json`, but {path} {found}. Check the path."
        )
    try:
        return _report(json.loads(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        is_syntax = isinstance(error, json.JSONDecodeError | UnicodeError | RecursionError)
        problem = f"it is not whole JSON ({error})" if is_syntax else error
        raise TracediffError(
            f"{path} is not a tracediff report: {problem}. Give a file saved by `tracediff compare --json`."
        ) from error


def _report(document: object) -> Report:
    top = _checked(document, dict, "its content")
    if top.get("schema", SCHEMA) != SCHEMA:
        raise TracediffError(
            f"The report has schema {_excerpt(top['schema'])}, and this tracediff reads schema {SCHEMA}. "
            "Show it with the version that saved it."
        )
    if missing := [key for key in ("schema", *_SECTIONS) if key not in top]:
        raise ValueError(f"it lacks {first_few(missing, 6)}, and holds {first_few(top)}")
    verdict, outputs, rows, unmatched, warnings = (_checked(top[k], kind, k) for k, kind in _SECTIONS.items())
    run = _checked(top.get("run", {}), dict, "run")
    for key in _RUN.keys() & run.keys():
        _checked(run[key], _RUN[key], f"run.{key}")
    return Report(verdict, outputs, rows, unmatched, warnings, run)


def _checked(value: Any, kind: Any, where: str) -> Any:
    """`value` as the annotation `kind` describes it."""
    if isinstance(kind, UnionType):
        (present,) = set(get_args(kind)) - {NoneType}
        return None if value is None else _checked(value, present, where)
    if get_origin(kind) is list:
        items = enumerate(_checked(value, list, where))
        return [_checked(item, get_args(kind)[0], f"{where}[{place}]") for place, item in items]
    if is_dataclass(kind):
        return _record(_checked(value, dict, where), kind, where)
    is_number = type(value) in (int, float) and abs(value) <= sys.float_info.max
    if not (is_number if kind is float else type(value) is kind):
        raise ValueError(f"{where} should be {_WORDS[kind]}, but is {_excerpt(value)}")
    return value


def _record(found: dict[str, Any], kind: Any, where: str) -> Any:
    """Fields that a later version added are ignored."""
    if missing := [
        field.name for field in fields(kind) if field.default is MISSING and field.name not in found
    ]:
        raise ValueError(f"{where} lacks {first_few(missing)}")
    hints = get_type_hints(kind)
    return kind(**{key: _checked(found[key], hints[key], f"{where}.{key}") for key in hints if key in found})


def _excerpt(value: object) -> str:
    return json.dumps(value)[:40]
