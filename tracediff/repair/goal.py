"""What the user asks of a repair: its options, when it has met them, and any saved remedy to apply."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tracediff.backends.options import RunOptions
from tracediff.base import thresholds
from tracediff.base.errors import TracediffError
from tracediff.base.schema import load_json, parse_as
from tracediff.experiments.experiment import Trial
from tracediff.experiments.plan import Plan
from tracediff.experiments.remedies.table import (
    SPLIT_OUTPUT,
    Change,
    Remedy,
)
from tracediff.judging.kinds import Choice
from tracediff.judging.user_metric import UserMetric
from tracediff.repair.samples import find_snr_range

_MOVED_PERCENT = 10.0
_TARGET_MARGIN_DB = 1.0  # at most; the search samples flatter the model that was chosen on them


@dataclass(frozen=True)
class RepairOptions:
    target_snr_db: float | None = None
    max_float_percent: float | None = None  # by default 10, and any for a toolchain
    options: RunOptions = field(default_factory=RunOptions)
    judge: Sequence[Choice] = ()
    time_limit_s: float | None = None
    metric: UserMetric | None = None
    state: Sequence[str] = ()
    generate: int | None = None  # the most tokens after each prompt
    max_latency: float | None = None  # as multiples of the candidate's
    max_size: float | None = None
    remedy: Change | None = None  # to apply, with no search

    def __post_init__(self) -> None:
        if not 0 <= (percent := self.max_float_percent or 0) <= 100:
            raise TracediffError(f"--max-float takes a percentage from 0 to 100, but found {percent}.")
        if not math.isfinite(self.target_snr_db or 0):
            raise TracediffError(f"--target-snr takes decibels, such as 30, but found {self.target_snr_db}.")
        if self.time_limit_s is not None and not self.time_limit_s > 0:
            raise TracediffError(f"--time-limit takes seconds above 0, but found {self.time_limit_s:g}.")
        for flag, ratio in {"--max-latency": self.max_latency, "--max-size": self.max_size}.items():
            if ratio is not None and not ratio >= 1:
                raise TracediffError(
                    f"{flag} takes a multiple of the candidate's, 1 or more, but found {ratio:g}."
                )
        bounds = self.max_latency, self.max_size, self.max_float_percent, self.time_limit_s
        if self.remedy and any(bound is not None for bound in bounds):
            raise TracediffError(
                "--plan makes no search. Leave out --max-float, --max-latency, --max-size and --time-limit."
            )
        if (runtime := self.options.runtime) != "onnxruntime":
            raise TracediffError(f"fix runs models in onnxruntime only. Leave out --runtime {runtime}.")

    @property
    def moved_percent(self) -> float:
        return _MOVED_PERCENT if self.max_float_percent is None else self.max_float_percent

    @property
    def evaluated(self) -> str | None:
        """The candidate's status by the user's command, once that has run."""
        return self.metric.evaluated.status if self.metric and self.metric.evaluated else None

    def allows(self, remedy: Remedy) -> bool:
        """An output is split only for an NPU, and where no command of the user's expects it whole."""
        is_for_npu = self.options.target == "npu"
        if remedy is SPLIT_OUTPUT:
            return is_for_npu and self.evaluated is None
        return not remedy.needs_float or (self.moved_percent > 0 and not is_for_npu)

    def is_met(self, result: Trial) -> bool:
        target = self.target_snr_db
        if self.evaluated == "ok" and target is None:
            return True
        if task := result.score.task:
            # That no answer changed on a few samples is luck, unless the outputs are sound too.
            is_met = task.assess(result.score.is_sound).status == "ok" and (
                task.spread > 0 or result.score.is_sound
            )
            if not is_met or target is None:
                return is_met
        if target is None:
            return result.snr_db >= thresholds.FLOAT_NOISE_DB
        low, _ = find_snr_range(result) or (result.snr_db, None)
        return max(low, result.snr_db - _TARGET_MARGIN_DB) >= target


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
