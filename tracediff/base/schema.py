"""Turn JSON values into typed records and back."""

import json
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from functools import cache, partial
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints, is_typeddict

import numpy as np

from tracediff.base.arrays import Array
from tracediff.base.errors import first_few
from tracediff.base.resources import DEEPEST_JSON
from tracediff.base.wrong_files import refuse_lfs_pointer

Parser = Callable[[Any], Any]

_WORDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
_WORDS |= {list: "a list", dict: "an object"}


class SchemaError(ValueError):
    """A value of the wrong type. `where` is its path in the document."""

    where = ""

    def __str__(self) -> str:
        return f"{self.where.removeprefix('.') or 'it'} {self.args[0]}"


def load_json(path: Path) -> Any:
    """Parse a JSON file. Raise ValueError if it is damaged, or nested so deeply that code would overflow the stack."""
    refuse_lfs_pointer(path)
    with suppress(RecursionError):
        level = [document := json.loads(path.read_bytes())]
        for _ in range(DEEPEST_JSON + 1):
            groups = [
                item.values() if isinstance(item, dict) else item
                for item in level
                if isinstance(item, dict | list)
            ]
            if not groups:
                return document
            level = [item for group in groups for item in group]
    raise ValueError(f"it is nested more than {DEEPEST_JSON} levels deep")


def pick_fields(record: object, *names: str) -> dict[str, object]:
    """Take these attributes for a JSON file. Naming them keeps a new attribute from changing its format."""
    return {name: getattr(record, name) for name in names}


def parse_as(kind: Any, value: object, where: object = "") -> Any:
    """Check `value` against the annotation `kind`, and build its dataclasses. Unknown fields are ignored."""
    try:
        return _make_parser(kind)(value)
    except SchemaError as error:
        error.where = (f"[{where}]" if isinstance(where, int) else f".{where}" if where else "") + error.where
        raise


@cache
def _make_parser(kind: Any) -> Parser:
    origin, arguments = get_origin(kind), get_args(kind)
    if isinstance(kind, UnionType):
        (present,) = set(arguments) - {NoneType}
        return lambda value: None if value is None else parse_as(present, value)
    if origin in (list, tuple):
        return lambda value: origin(parse_as(arguments[0], v, n) for n, v in enumerate(_check(list, value)))
    if origin is dict:
        return lambda value: {key: parse_as(arguments[1], v, key) for key, v in _check(dict, value).items()}
    if origin is np.ndarray or kind == Array:
        return partial(np.array, dtype=np.float32)
    if is_typeddict(kind):
        return partial(_parse_record, kind, get_type_hints(kind), kind.__required_keys__)
    if is_dataclass(kind):
        required = [item.name for item in fields(kind) if item.default is item.default_factory is MISSING]
        hints = {item.name: get_type_hints(kind)[item.name] for item in fields(kind)}
        return partial(_parse_record, kind, hints, required)
    return (lambda value: value) if kind is Any else partial(_check, kind)


def _parse_record(kind: Any, hints: dict[str, Any], required: Iterable[str], value: object) -> Any:
    given = _check(dict, value)
    if missing := [name for name in required if name not in given]:
        raise SchemaError(f"lacks {first_few(missing, 6)}, and holds {first_few(given)}")
    return kind(**{name: parse_as(hints[name], given[name], name) for name in hints if name in given})


def _check(kind: type, value: Any) -> Any:
    is_number = kind is float and type(value) in (int, float) and abs(value) <= sys.float_info.max
    if not (is_number if kind is float else type(value) is kind):
        raise SchemaError(f"should be {_WORDS[kind]}, but is {json.dumps(value)[:40]}")
    return value
