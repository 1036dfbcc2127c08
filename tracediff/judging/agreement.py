"""How much of what a user reads from an output is kept: labels, pixels, detections or directions."""

from dataclasses import dataclass, replace

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array
from tracediff.base.errors import pluralize
from tracediff.base.metrics import padded_sum

_MOST_CLASSES = 1 << 16


@dataclass(frozen=True, eq=False)
class Agreement:
    """`+` pools samples. The arrays have an entry for each class of a mask, and otherwise one."""

    unit: str  # label, token, pixel, detection or row
    kept: Array
    total: Array
    ties: int = 0  # rows that were set aside
    added: int = 0  # detections that the reference lacks

    def __add__(self, other: "Agreement") -> "Agreement":
        kept, total = padded_sum(self.kept, other.kept), padded_sum(self.total, other.total)
        return replace(
            self, kept=kept, total=total, ties=self.ties + other.ties, added=self.added + other.added
        )

    @property
    def value(self) -> float | None:
        return self._mean(self.total > 0)

    @property
    def count(self) -> int:
        return round(self.total.sum())

    @property
    def lost(self) -> int:
        return self.count - round(self.kept.sum())

    @property
    def is_sound(self) -> bool:
        value = self._mean(self.total > thresholds.STRAY_CLASS * self.total.sum())
        least = thresholds.LEAST_IOU if self.unit == "pixel" else thresholds.LEAST_AGREEMENT
        return (value is None or value >= least) and self.added <= max(1, (1 - least) * self.count)

    def describe(self) -> str:
        """Say what is lost, as in "11 of 32 labels change"."""
        if self.unit in ("pixel", "row"):
            return self.describe_value()
        lost, things = self.lost, pluralize(self.count, self.unit)
        verbs = ("is lost", "are lost") if self.unit == "detection" else ("changes", "change")
        text = f"{lost} of {things} {verbs[lost != 1]}" if lost else f"none of {things} {verbs[0]}"
        if self.count == 1:
            text = f"the one {self.unit} {verbs[0] if lost else 'is kept'}"
        text += f", and {self.added} new {'appears' if self.added == 1 else 'appear'}" if self.added else ""
        return text + (f" ({pluralize(self.ties, 'near tie')} aside)" if self.ties else "")

    def describe_value(self) -> str:
        """Say what is kept, as in "66% of labels are kept"."""
        wording = {"pixel": "the masks' overlap (mean IoU) is {}", "row": "the mean cosine is {}"}
        return wording.get(self.unit, f"{{}} of {self.unit}s are kept").format(self.figure)

    @property
    def figure(self) -> str:
        return self.format_value(self.value or 0)

    def format_value(self, value: float) -> str:
        return format(value, {"pixel": ".2f", "row": ".4f"}.get(self.unit, ".0%"))

    def _mean(self, counted: Array) -> float | None:
        return float(np.mean(self.kept[counted] / self.total[counted])) if counted.any() else None


def count_kept(unit: str, kept: float, total: int, ties: int = 0, added: int = 0) -> Agreement:
    return Agreement(unit, np.array([kept], float), np.array([total], float), ties, added)


def compare_labels(unit: str, reference: Array, candidate: Array) -> Agreement:
    """Pixels give each class's intersection and union; other labels are counted."""
    is_same = reference == candidate
    if unit != "pixel":
        return count_kept(unit, is_same.sum(), is_same.size)
    first, second = (
        np.clip(labels.astype(np.int64).ravel(), -1, _MOST_CLASSES) + 1 for labels in (reference, candidate)
    )
    both, second_only = np.bincount(first[is_same.ravel()]), np.bincount(second[~is_same.ravel()])
    union = padded_sum(np.bincount(first), second_only)
    return Agreement(unit, padded_sum(0 * union, both), union)


def compare_top_classes(unit: str, reference: Array, candidate: Array, are_probabilities: bool) -> Agreement:
    """Both have a row of scores for each label. A row with NaN has no class."""
    first, second = (np.where(np.isnan(rows).any(1), -1, rows.argmax(1)) for rows in (reference, candidate))
    if unit == "pixel":
        return compare_labels(unit, first, second)
    logits = np.log(np.maximum(reference, 1e-30, dtype=float)) if are_probabilities else reference
    runner_up, top = np.partition(logits, -2, axis=1)[:, -2:].T
    margin = np.full(len(top), thresholds.NEAR_TIE)
    if logits.shape[1] > 2:  # scores that are all small are not all ties
        margin = np.fmin(margin, (top - logits.min(axis=1)) / 50)
    is_clear = ~(top - runner_up < margin)
    return count_kept(
        unit, (is_clear & (first == second) & (first >= 0)).sum(), is_clear.sum(), int((~is_clear).sum())
    )


def compare_directions(reference: Array, candidate: Array) -> Agreement:
    """Sum the cosine of each row."""
    first, second = reference.astype(float), candidate.astype(float)
    cosines = np.vecdot(first, second) / np.sqrt(np.vecdot(first, first) * np.vecdot(second, second))
    cosines = np.where((first == second).all(axis=1), 1, np.nan_to_num(cosines))
    return count_kept("row", cosines.sum(), len(cosines))
