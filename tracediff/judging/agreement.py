"""How much of what a user reads from an output is kept: labels, pixels, detections, directions or generated text."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array
from tracediff.base.errors import pluralize
from tracediff.base.metrics import add_by_key

_ONE_SIDED_Z = 1.645  # each end of a range holds in 19 cases of 20
_LEAST_SEEN = 4  # times; a rarer class can be lost by chance
_LOST = 0.25  # of a class or a sample, with less kept


@dataclass(frozen=True, eq=False)
class Agreement:
    """`+` pools samples."""

    unit: str  # label, token, pixel, detection, peak or row
    # For each class: how many are kept, of how many, and how often it was seen. Pixels give intersection and union.
    classes: dict[Hashable, Array]
    ties: int = 0  # close calls that were set aside
    added: int = 0  # detections that the reference lacks
    slipped: int = 0  # detections that are lost, but only just missed the cut; `classes` has them as kept
    ruined: int = 0  # samples that lost nearly all, and sure labels that surely changed
    # From the scores' margins: the changes to expect; and the signal and error of the top class's lead.
    margins: Array = field(default_factory=lambda: np.zeros(3))
    evidence: float | None = None  # for a kind that is only guessed: confident rows, less the others

    def __add__(self, other: "Agreement") -> "Agreement":
        return Agreement(
            self.unit,
            add_by_key(self.classes, other.classes),
            self.ties + other.ties,
            self.added + other.added,
            self.slipped + other.slipped,
            self.ruined + other.ruined,
            self.margins + other.margins,
            None if self.evidence is None else self.evidence + (other.evidence or 0),
        )

    @property
    def applies(self) -> bool:
        """Whether the output really has classes. A regression's largest column is always the same, or unsure."""
        return self.evidence is None or (self.evidence > 0 and (len(self.classes) > 1 or self.count == 1))

    @property
    def count(self) -> int:
        return round(self._table[:, 1].sum())

    @property
    def lost(self) -> int:
        return self.count - round(self._kept)

    @property
    def value(self) -> float | None:
        if not self.count:
            return None
        return self._find_mean_iou(0) if self.unit == "pixel" else self._kept / self.count

    @property
    def changed_share(self) -> float:
        """Estimate the share that changes on such inputs. The margins take some of the luck out of a count."""
        if self.unit == "pixel":
            return 1 - self._find_mean_iou(thresholds.STRAY_CLASS)
        changed = (
            (self.lost + self.margins[0]) / 2 if self.margins[1] else self.count - self._table[:, 0].sum()
        )
        return float(changed / max(self.count, 1))

    @property
    def changed_range(self) -> tuple[float, float]:
        if self.unit == "pixel":
            return self.changed_share, self.changed_share
        return find_wilson_range(min(self.changed_share, 1), self.count, _ONE_SIDED_Z)

    @cached_property
    def lost_classes(self) -> list[Hashable]:
        """Those that are all but gone, however rare. Among thousands of tokens, some are by chance."""
        rows = self.classes.items() if self.unit not in ("token", "row") else ()
        return [name for name, (kept, total, seen) in rows if seen >= _LEAST_SEEN and kept < _LOST * total]

    @cached_property
    def is_sound(self) -> bool:
        most = 1 - (thresholds.LEAST_IOU if self.unit == "pixel" else thresholds.LEAST_AGREEMENT)
        is_whole = not self.lost_classes and (self.margins[1] > 0 or not self.ruined)
        return is_whole and self.changed_share <= most and self.added <= max(1, most * self.count)

    def holds(self, most: float) -> bool:
        """Whether there are enough decisions, with enough margin, to show that at most this share changes."""
        is_few = self.changed_share <= most / 2 and self.changed_range[1] <= most
        return bool(self.margins[1]) and self.is_sound and not self.ruined and is_few

    def describe(self) -> str:
        """Say what is lost, as in "11 of 32 labels change"."""
        text = self.describe_value() if self.unit in ("pixel", "row") else self._describe_count()
        if self.changed_share > 1 - thresholds.LEAST_IOU or self.is_sound:
            return text
        if self.lost_classes:
            return f"{text}, with class {self.lost_classes[0]} all but gone"
        return f"{text}, with nearly all lost in {pluralize(self.ruined, 'sample')}" if self.ruined else text

    def describe_value(self) -> str:
        """Say what is kept, as in "66% of labels are kept"."""
        wording = {"pixel": "the masks' overlap (mean IoU) is {}", "row": "the mean cosine is {}"}
        return wording.get(self.unit, f"{{}} of {self.unit}s are kept").format(self.figure)

    @property
    def figure(self) -> str:
        return self.format_value(self.value or 0)

    def format_value(self, value: float) -> str:
        percent = f"{min(value, 0.999):.1%}" if 0.99 < value < 1 else f"{value:.0%}"  # 100% must mean all
        return {"pixel": f"{value:.2f}", "row": f"{value:.4f}"}.get(self.unit, percent)

    def _describe_count(self) -> str:
        lost, things = self.lost, pluralize(self.count, self.unit)
        one, many = ("changes", "change") if self.unit in ("label", "token") else ("is lost", "are lost")
        text = f"{lost or 'none'} of {things} {many if lost > 1 else one}"
        if self.count == 1:
            text = f"the one {self.unit} {one if lost else 'is kept'}"
        text += f" and {self.added} new {'appears' if self.added == 1 else 'appear'}" if self.added else ""
        text += f" ({self.slipped} only just missed the cut)" if self.slipped else ""
        return text + (f" ({pluralize(self.ties, 'near tie')} aside)" if self.ties else "")

    @cached_property
    def _table(self) -> Array:
        return np.reshape(list(self.classes.values()), (-1, 3))

    @property
    def _kept(self) -> float:
        return float(self._table[:, 0].sum() - self.slipped)

    def _find_mean_iou(self, least_share: float) -> float:
        kept, total, _ = self._table[self._table[:, 1] > least_share * self.count].T
        return float(np.mean(kept / total)) if total.size else 1.0


def find_wilson_range(share: float, count: int, z: float) -> tuple[float, float]:
    middle, spread = share * count + z**2 / 2, z * math.sqrt(share * (1 - share) * count + z**2 / 4)
    return max(0.0, (middle - spread) / (count + z**2)), (middle + spread) / (count + z**2)


def count_kept(unit: str, classes: Array, is_kept: Array, added: int = 0, slipped: int = 0) -> Agreement:
    """Count one sample's labels or detections, each under its class in the reference."""
    names, places, totals = np.unique(classes, return_inverse=True, return_counts=True)
    table = np.column_stack([np.bincount(places.ravel(), is_kept.ravel(), len(names)), totals, totals])
    is_ruined = classes.size >= _LEAST_SEEN and is_kept.mean() < _LOST
    return Agreement(unit, dict(zip(names.tolist(), table, strict=True)), 0, added, slipped, int(is_ruined))


def compare_labels(unit: str, reference: Array, candidate: Array, is_firm: Array | None = None) -> Agreement:
    """A class of pixels is seen once in a sample, unless the reference `is_firm` about several of them."""
    if unit != "pixel":
        return count_kept(unit, reference, reference == candidate)
    first, second = (
        labels.astype(np.int64).ravel().clip(-1, 1 << 16) + 1 for labels in (reference, candidate)
    )
    size = max(first.max(initial=0), second.max(initial=0)) + 1
    ours, theirs, both = (np.bincount(own, minlength=size) for own in (first, second, first[first == second]))
    firm = np.bincount(first[is_firm], minlength=size) if is_firm is not None else 0
    table = np.column_stack([both, ours + theirs - both, np.maximum(ours > 0, firm)]).astype(float)
    things = np.arange(size) != ours.argmax()  # the commonest class is the background
    is_ruined = (
        table[things, 1].sum() > first.size / 20 and both[things].sum() < _LOST * table[things, 1].sum()
    )
    classes: dict[Hashable, Array] = {int(at) - 1: table[at] for at in np.flatnonzero(table[:, 1])}
    return Agreement(unit, classes, ruined=int(is_ruined))


def compare_top_classes(unit: str, reference: Array, candidate: Array, are_probabilities: bool) -> Agreement:
    """Both have a row of scores for each label. A row with NaN has no class."""
    first, second = (np.where(np.isnan(rows).any(1), -1, rows.argmax(1)) for rows in (reference, candidate))
    rows, others = np.arange(len(first)), reference.copy()
    others[rows, first] = -np.inf
    runners_up = others.argmax(1)
    rivals = np.where(first == second, runners_up, second)

    def find_margins(scores: Array, rivals: Array) -> Array:
        ends = np.array([scores[rows, first], scores[rows, rivals]], float)
        return np.subtract(*(np.log(ends.clip(1e-30)) if are_probabilities else ends))

    nearest, tie = find_margins(reference, runners_up), np.array(thresholds.NEAR_TIE)
    if reference.shape[1] > 2:  # scores that are all small are not all ties
        tie = np.fmin(tie, find_margins(reference, reference.argmin(1)) / 50)
    is_clear = np.full(len(first), True) if unit == "pixel" else ~(nearest < tie)
    margins = [find_margins(scores, rivals)[is_clear] for scores in (reference, candidate)]
    is_firm = nearest >= thresholds.FIRM_MARGIN
    labels = first[is_clear], np.where(first < 0, -2, second)[is_clear]
    found = _add_margins(compare_labels(unit, *labels, is_firm[is_clear]), *margins)
    is_scattered = unit == "pixel" and np.mean(first[1:] == first[:-1]) < 0.9  # a mask forms regions
    evidence = -len(first) if is_scattered else 2 * is_firm.sum() - len(first)
    return replace(found, ties=int((~is_clear).sum()), evidence=float(evidence))


def compare_answers(unit: str, reference: Array, candidate: Array, are_probabilities: bool) -> Agreement:
    """Each score says yes or no. Of several columns, each is a class, and a no on both sides does not count."""
    first, second = (rows.astype(float) for rows in (reference, candidate))
    if are_probabilities:
        first, second = (2 * np.arctanh((2 * rows - 1).clip(-0.9999, 0.9999)) for rows in (first, second))
    is_firm, numbers = np.abs(first) >= thresholds.FIRM_MARGIN, np.arange(first.shape[1])
    is_said = (first > 0) | (second > 0) | (len(numbers) == 1)
    is_tie = (np.abs(first) < 4 * thresholds.NEAR_TIE) & are_probabilities  # from 0.4 to 0.6
    counted = is_said & ~is_tie
    if len(numbers) == 1:
        found = compare_labels(unit, first[counted] > 0, second[counted] > 0, is_firm[counted])
    else:
        found = count_kept(
            unit, np.broadcast_to(numbers, first.shape)[counted], ((first > 0) == (second > 0))[counted]
        )
    found = _add_margins(found, np.abs(first[counted]), (second * np.sign(first))[counted])
    # A dark picture is mostly near 0 too, so nearly all must be firm.
    evidence = is_firm.sum() - 3 * (~is_firm).sum()
    return replace(
        found, ties=int((is_said & is_tie).sum()) if unit != "pixel" else 0, evidence=float(evidence)
    )


def compare_directions(reference: Array, candidate: Array) -> Agreement:
    """Sum the cosine of each row."""
    first, second = reference.astype(float), candidate.astype(float)
    cosines = np.vecdot(first, second) / np.sqrt(np.vecdot(first, first) * np.vecdot(second, second))
    cosines = np.where((first == second).all(axis=1), 1, np.nan_to_num(cosines))
    return Agreement("row", {0: np.array([cosines.sum(), len(cosines), 0])})


def _add_margins(found: Agreement, reference: Array, candidate: Array) -> Agreement:
    """Both hold the logit of the reference's class, less that of its rival."""
    leads, others = np.tanh(reference / 2), np.nan_to_num(np.tanh(candidate / 2), nan=-1)  # in probability
    leads = np.nan_to_num(leads, nan=1)
    errors = np.abs(others - leads)
    # Where leads are spread evenly, this is the share that such errors overturn, but it moves smoothly.
    expected = np.nan_to_num(np.exp(-leads / errors)).sum() / 2
    is_overturned = (reference >= thresholds.FIRM_MARGIN) & (candidate <= -thresholds.FIRM_MARGIN)
    ruined = found.ruined if found.unit == "pixel" else found.ruined + int(is_overturned.sum())
    return replace(found, ruined=ruined, margins=np.array([expected, leads @ leads, errors @ errors]))


@dataclass(frozen=True)
class Parting:
    """Both texts, around the first token at which they differ."""

    sample: str
    token: int  # in the answer, from 0
    reference: str
    candidate: str


@dataclass(frozen=True, kw_only=True)
class Generation:
    prompts: int
    tokens: int
    kept: float  # step by step, on the candidate's own cache
    kl: float  # in nats a token
    kept_at_once: float  # in one run over prompt and answer, as the layers are traced
    kl_at_once: float
    is_sound: bool
    has_template: bool
    texts: list[Parting]

    @property
    def depends_on_steps(self) -> bool:
        """Whether one run misleads, by over 2 points or by half of the KL."""
        low, high = sorted((self.kl, self.kl_at_once))
        return abs(self.kept - self.kept_at_once) > max(0.02, 1.5 / self.tokens) or high > 1.5 * low + 1e-4

    def describe(self) -> str:
        return (
            f"{self.kept:.1%} of {pluralize(self.tokens, 'generated token')} are kept, with a KL of {self.kl:.2g}, "
            f"and the texts part in {len(self.texts) or 'none'} of {pluralize(self.prompts, 'answer')}."
        )
