"""The one figure for a model's loss, which serves the verdict, impact, `--fail-under` and `fix`."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array
from tracediff.base.metrics import SNR_LIMIT_DB, add_by_key, noise, snr_db
from tracediff.judging.agreement import Agreement
from tracediff.judging.metrics import OutputMetric
from tracediff.judging.user_metric import MetricResult, MetricSums


@dataclass(frozen=True, eq=False)
class Score:
    """`+` pools samples."""

    energies: dict[OutputMetric, Array] = field(default_factory=dict)  # of signal and error
    # By the outputs that give each.
    agreements: dict[tuple[str, ...], Agreement] = field(default_factory=dict)
    task: MetricSums | None = None  # the user's metric

    def __add__(self, other: "Score") -> "Score":
        task = self.task + other.task if self.task and other.task else self.task or other.task
        return Score(
            add_by_key(self.energies, other.energies), add_by_key(self.agreements, other.agreements), task
        )

    @cached_property
    def task_result(self) -> MetricResult | None:
        return self.task.assess(replace(self, task=None).is_sound) if self.task else None

    @property
    def fails_task(self) -> bool:
        return self.task_result is not None and self.task_result.status == "loss"

    @cached_property
    def snrs(self) -> dict[OutputMetric, float]:
        """Detections and bare labels are in no tensor's SNR. So their count has one, unless rounding explains it."""
        snrs = {metric: snr_db(*sums) for metric, sums in self.energies.items()}
        snrs = {m: snr for m, snr in snrs.items() if not m.counts_if_poor or snr < thresholds.POOR_DB}
        for outputs, found in self.agreements.items():
            own = {metric: snr for metric, snr in snrs.items() if outputs[0] in metric.outputs}
            usual = (
                2
                + thresholds.FLIPS_PER_ERROR
                * noise(min(own.values(), default=SNR_LIMIT_DB)) ** 0.5
                * found.count
            )
            is_unusual = found.lost + found.added > usual
            if found.unit == "detection":
                counts = is_unusual or not found.is_sound
            else:
                counts = (
                    is_unusual and not found.is_sound and all(metric.tensor not in outputs for metric in own)
                )
            if counts:
                metric = OutputMetric(outputs, outputs[0], f"the count of {found.unit}s in {outputs[0]}")
                snrs[metric] = snr_db(max(found.count, 1), found.lost + found.added)
        return snrs

    @property
    def worst(self) -> OutputMetric | None:
        return min(self.snrs, key=self.snrs.__getitem__, default=None)

    @property
    def snr_db(self) -> float:
        """The worst judged SNR."""
        return min(self.snrs.values(), default=SNR_LIMIT_DB)

    @property
    def agreement(self) -> Agreement | None:
        """The worst agreement."""
        known = (found for found in self.agreements.values() if found.value is not None or found.added)
        return min(known, key=lambda found: (found.is_sound, found.value or 0), default=None)

    @property
    def agreement_value(self) -> float | None:
        return self.agreement.value if self.agreement else None

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(sums).all() for sums in self.energies.values())

    @property
    def is_sound(self) -> bool:
        return self.snr_db >= thresholds.OK_DB and self.agrees

    @property
    def is_surely_sound(self) -> bool:
        """So sound that even a fault does not matter."""
        return self.snr_db >= thresholds.SURELY_OK_DB and self.agrees

    @property
    def agrees(self) -> bool:
        return all(found.is_sound for found in self.agreements.values()) and not self.fails_task

    def of(self, output: str) -> "Score":
        return Score(
            {metric: sums for metric, sums in self.energies.items() if output in metric.outputs},
            {outputs: found for outputs, found in self.agreements.items() if output in outputs},
        )


def pool(scores: Iterable[Score]) -> Score:
    return sum(scores, Score())
