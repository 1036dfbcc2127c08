"""The one figure for a model's loss, which serves the verdict, impact, `--fail-under` and `fix`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array
from tracediff.base.metrics import SNR_LIMIT_DB, add_by_key, noise, snr_db
from tracediff.judging.agreement import Agreement
from tracediff.judging.metrics import COUNT, LABELS, OVERLAP, OutputMetric, name_output
from tracediff.judging.parts import Columns, Figure, Part, Variation, WorstSample
from tracediff.judging.user_metric import MetricResult, MetricSums


@dataclass(frozen=True, eq=False)
class Score:
    """`+` pools samples."""

    energies: dict[OutputMetric, Array] = field(default_factory=dict)  # of signal and error
    # By the outputs that give each. Those of a guessed kind may turn out not to apply.
    agreements: dict[tuple[str, ...], Agreement] = field(default_factory=dict)
    parts: dict[tuple[OutputMetric, type], Part] = field(default_factory=dict)
    task: MetricSums | None = None  # the user's metric

    @classmethod
    def of_metric(cls, metric: OutputMetric, sums: Array, parts: Sequence[Part] = ()) -> "Score":
        return cls({metric: sums}, parts={(metric, type(part)): part for part in parts})

    def __add__(self, other: "Score") -> "Score":
        return Score(
            add_by_key(self.energies, other.energies),
            add_by_key(self.agreements, other.agreements),
            add_by_key(self.parts, other.parts),
            self.task + other.task if self.task and other.task else self.task or other.task,
        )

    @cached_property
    def task_result(self) -> MetricResult | None:
        return self.task.assess(replace(self, task=None).is_sound) if self.task else None

    @property
    def fails_task(self) -> bool:
        return self.task_result is not None and self.task_result.status == "loss"

    @cached_property
    def figures(self) -> dict[OutputMetric, Figure]:
        """For each metric, the worst of the whole and its parts."""
        figures = {
            # One less the IoU is a length, and not an energy.
            metric: Figure(
                metric.label, snr_db(*sums ** (2 if metric.form == OVERLAP else 1)), metric.allowance_db
            )
            for metric, sums in self.energies.items()
        }
        for (metric, _), part in self.parts.items():
            if metric in figures and (own := part.read()) and own.counted_db < figures[metric].counted_db:
                figures[metric] = own._replace(label=own.label.replace("{}", metric.label))
        for outputs, found in self.known_agreements.items():
            if _is_unexplained(
                found, {m: own for m, own in figures.items() if outputs[0] in m.outputs}, outputs
            ):
                metric = OutputMetric(
                    outputs, outputs[0], f"the count of {found.unit}s in {outputs[0]}", form=COUNT
                )
                figures[metric] = Figure(metric.label, snr_db(max(found.count, 1), found.lost + found.added))
        return figures

    @cached_property
    def snrs(self) -> dict[OutputMetric, float]:
        return {metric: figure.counted_db for metric, figure in self.figures.items()}

    @property
    def worst(self) -> OutputMetric | None:
        return min(self.snrs, key=self.snrs.__getitem__, default=None)

    @property
    def snr_db(self) -> float:
        """The worst judged SNR."""
        return min(self.snrs.values(), default=SNR_LIMIT_DB)

    @property
    def is_count(self) -> bool:
        """Whether the worst figure only counts labels, detections or rows. Its decibels mean nothing to a reader."""
        return self.worst is not None and self.worst.form in (LABELS, COUNT)

    @property
    def only_lengths(self) -> list[str]:
        """The outputs that had another length in every sample, so that none of their values were compared."""
        seen = {metric.tensor for metric in self.energies if metric.form != COUNT}.union(*self.agreements)
        return [metric.tensor for metric in self.energies if metric.tensor not in seen]

    @cached_property
    def known_agreements(self) -> dict[tuple[str, ...], Agreement]:
        return {outputs: found for outputs, found in self.agreements.items() if found.applies}

    @property
    def agreement(self) -> Agreement | None:
        """The worst agreement."""
        known = (found for found in self.known_agreements.values() if found.value is not None or found.added)
        return min(known, key=lambda found: (found.is_sound, found.value or 0), default=None)

    @property
    def agreement_value(self) -> float | None:
        return self.agreement.value if self.agreement else None

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(sums).all() for sums in self.energies.values())

    @property
    def is_sound(self) -> bool:
        return self.agrees and (self.snr_db >= thresholds.OK_DB or self.as_read().snr_db >= thresholds.OK_DB)

    @property
    def is_surely_sound(self) -> bool:
        """So sound that even a fault does not matter."""
        return self.snr_db >= thresholds.SURELY_OK_DB and self.agrees

    @property
    def agrees(self) -> bool:
        return all(found.is_sound for found in self.known_agreements.values()) and not self.fails_task

    def as_read(self, most_changed: float = 1 - thresholds.LEAST_AGREEMENT) -> "Score":
        """Where decisions are shown to hold, put the top class's lead in place of logits that look worse.

        Logits move smoothly with any error, so they steer the search. But nobody reads how far they saturate.
        """
        energies = dict(self.energies)
        for outputs, found in self.known_agreements.items():
            own = self.of(outputs[0])
            if own.snr_db >= thresholds.SURELY_OK_DB or not found.holds(most_changed):
                continue
            parts = [part.read() for part in own.parts.values() if not isinstance(part, WorstSample)]
            lowest = min(
                [*(snr_db(*sums) for sums in own.energies.values()), *(p.snr_db for p in parts if p)]
            )
            label = f"the top class's lead in {name_output(outputs[0])}"
            lead = Score.of_metric(
                OutputMetric(outputs, outputs[0], label, thresholds.SLIGHT_DB), found.margins[1:]
            )
            if lowest >= thresholds.CLEAR_DB and lead.snr_db > own.snr_db:
                tensors = {metric.tensor for metric in own.energies}
                energies = {
                    m: sums for m, sums in energies.items() if m.tensor not in tensors
                } | lead.energies
        return replace(self, energies=energies)

    def without_variation(self) -> "Score":
        """Ask nothing of what differs between samples, and hold each column against its whole size."""
        parts = {
            key: replace(part, are_centred=True) if isinstance(part, Columns) else part
            for key, part in self.parts.items()
            if not isinstance(part, Variation)
        }
        return replace(self, parts=parts)

    def of(self, output: str) -> "Score":
        return Score(
            energies={metric: sums for metric, sums in self.energies.items() if output in metric.outputs},
            agreements={outputs: found for outputs, found in self.agreements.items() if output in outputs},
            parts={key: part for key, part in self.parts.items() if output in key[0].outputs},
        )


def pool(scores: Iterable[Score]) -> Score:
    return sum(scores, Score())


def _is_unexplained(found: Agreement, figures: dict[OutputMetric, Figure], outputs: tuple[str, ...]) -> bool:
    """Whether more is lost than the figures show, as after a wrong ArgMax or NMS. Then the count is a figure too."""
    earlier = [figure for metric, figure in figures.items() if metric.tensor not in outputs]
    lowest = min((figure.snr_db for figure in earlier or figures.values()), default=SNR_LIMIT_DB)
    is_unusual = (
        found.lost + found.added > 2 + thresholds.FLIPS_PER_ERROR * noise(lowest) ** 0.5 * found.count
    )
    if found.unit in ("detection", "peak"):
        is_hidden = all(figure.counted_db >= thresholds.OK_DB for figure in figures.values())
        return is_unusual or (is_hidden and not found.is_sound)
    is_in_figures = any(metric.tensor in outputs and metric.form != LABELS for metric in figures)
    return is_unusual and not found.is_sound and not is_in_figures
