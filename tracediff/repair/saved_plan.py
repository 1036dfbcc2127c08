"""Read one remedy from a saved report, to apply it as it is."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tracediff.base.errors import TracediffError
from tracediff.base.schema import load_json, parse_as
from tracediff.experiments.plan import Plan
from tracediff.experiments.remedies.table import Change, Remedy


@dataclass(frozen=True)
class _Remedy:
    action: str
    plan: list[dict[str, Any]] = field(default_factory=list)
    is_advised: bool = False


@dataclass(frozen=True)
class _Report:
    remedies: list[_Remedy]


def load_remedy(path: Path | None, number: int | None) -> Change | None:
    """Take the remedy of this `number`, from 1; by default the one that the report advises."""
    if path is None:
        if number is not None:
            raise TracediffError("--remedy chooses from a report. Name that with --plan.")
        return None
    try:
        remedies = parse_as(_Report, load_json(path)).remedies
        number = (
            next((n for n, own in enumerate(remedies, 1) if own.is_advised), 1) if number is None else number
        )
        if not 1 <= number <= len(remedies):
            held = "1 remedy" if len(remedies) == 1 else f"{len(remedies)} remedies"
            raise TracediffError(
                f"{path} holds {held}, so it has no number {number}. Choose one that it lists."
            )
        plan = Plan.from_list(remedies[number - 1].plan)
    except ValueError as error:
        raise TracediffError(
            f"Cannot read --plan {path}: {error}. Give a report saved with --json."
        ) from error
    if not plan:
        raise TracediffError(f"Remedy {number} of {path} has no plan. Run compare again, with --json.")
    return Change(
        (Remedy(remedies[number - 1].action),), tuple(dict.fromkeys(edit.tensor for edit in plan)), plan
    )
