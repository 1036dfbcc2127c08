"""What tracediff tells a user when something is wrong or doubtful."""

from collections.abc import Iterable
from dataclasses import dataclass


class TracediffError(Exception):
    """Bad input. The message says what is wrong, what was found and what to do."""


@dataclass(frozen=True)
class WarningRecord:
    """A warning: `code` is stable, `message` is prose."""

    code: str
    message: str


def first_few(names: Iterable[object], limit: int = 5) -> str:
    """The first few of `names`, for a message."""
    listed = [str(name) for name in names]
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more if listed else "none"


def pluralize(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")
