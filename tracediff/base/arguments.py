"""Check the arguments of the Python API, which no command-line parser has seen."""

import os
import reprlib
from collections.abc import Iterable
from pathlib import Path
from types import UnionType
from typing import Any

from tracediff.base.errors import TracediffError

PathLike = str | os.PathLike[str]


def make_argument_error(name: str, wanted: str, value: object) -> TracediffError:
    return TracediffError(f"{name} takes {wanted}, but found {reprlib.repr(value)} ({type(value).__name__}).")


def check_type(name: str, value: object, kind: type | UnionType, wanted: str) -> None:
    if not isinstance(value, kind):
        raise make_argument_error(name, wanted, value)


def to_path(name: str, value: Any, wanted: str = "a path") -> Path:
    """Make a Path, with `~` expanded."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or "\0" in text:
        raise make_argument_error(name, wanted, value)
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path raises for an unknown user)


def to_list(name: str, value: Any, kind: type | UnionType, wanted: str) -> list[Any]:
    """Make a list of one value of `kind`, several, or None."""
    if value is None or isinstance(value, kind):
        return [] if value is None else [value]
    check_type(name, value, Iterable, wanted)
    items = list(value)
    if not all(isinstance(item, kind) for item in items):
        raise make_argument_error(name, wanted, value)
    return items
