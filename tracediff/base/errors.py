"""Tell a user what is wrong or doubtful: errors, checks of the Python API's arguments, and warnings."""

import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib import import_module
from types import UnionType
from typing import Any


class TracediffError(Exception):
    """Bad input. The message says what is wrong, what was found and what to do."""


@contextmanager
def explain_system_errors() -> Iterator[None]:
    """Raise TracediffError for a file that cannot be used, and for a lack of memory."""
    try:
        yield
    except OSError as error:
        raise TracediffError(
            f"Cannot use {error.filename or 'a file'}: {error.strerror or error}."
        ) from error
    except MemoryError as error:
        raise TracediffError(
            "Out of memory. Lower --max-memory, so that the work is done in pieces."
        ) from error


def make_argument_error(name: str, wanted: str, value: object) -> TracediffError:
    return TracediffError(f"{name} takes {wanted}, but found {reprlib.repr(value)} ({type(value).__name__}).")


def check_type(name: str, value: object, kind: type | UnionType, wanted: str) -> None:
    if not isinstance(value, kind):
        raise make_argument_error(name, wanted, value)


def to_list(name: str, value: Any, kind: type | UnionType, wanted: str) -> list[Any]:
    """Make a list of one value of `kind`, several, or None."""
    if value is None or isinstance(value, kind):
        return [] if value is None else [value]
    check_type(name, value, Iterable, wanted)
    items = list(value)
    if not all(isinstance(item, kind) for item in items):
        raise make_argument_error(name, wanted, value)
    return items


@dataclass(frozen=True)
class WarningRecord:
    """A warning: `code` is stable, `message` is prose."""

    code: str
    message: str


def import_extra(module: str, need: str, extra: str, package: str) -> Any:
    """Import an optional module, or say who has the `need` and how to install tracediff's `extra` or the `package`."""
    try:
        return import_module(module)
    except ImportError as error:
        how = f"Install the extra: pip install '.[{extra}]' in tracediff's folder, or" if extra else "Run"
        raise TracediffError(
            f"{need}, which could not be imported ({error}). {how} pip install {package}."
        ) from error


def first_few(names: Iterable[object], limit: int = 5) -> str:
    """List the first few of `names`, for a message."""
    listed = [str(name) for name in names]
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more if listed else "none"


def pluralize(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")


_collected: ContextVar[list[WarningRecord] | None] = ContextVar("warnings", default=None)


@contextmanager
def collect_warnings() -> Iterator[list[WarningRecord]]:
    """Gather what `warn` is told inside the block, each warning once. So warnings belong to one call."""
    warnings: list[WarningRecord] = []
    token = _collected.set(warnings)
    try:
        yield warnings
    finally:
        _collected.reset(token)


def warn(code: str, message: str) -> None:
    warnings, record = _collected.get(), WarningRecord(code, message)
    if warnings is not None and record not in warnings:
        warnings.append(record)


def merge_warnings(*groups: Iterable[WarningRecord]) -> tuple[WarningRecord, ...]:
    return tuple(dict.fromkeys(record for group in groups for record in group))
