"""Measure the parts of an output that count by themselves, since pooling hides their loss.

Each check takes both sides of one sample and gives a `Part`, which `+` pools over samples.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array
from tracediff.base.metrics import SNR_LIMIT_DB, by_channel, energies, snr_db

_LEAST_ROWS = 4  # for a spread
_NARROW, _WIDEST = 16, 2048  # columns
_MOST_ELEMENTS = 256  # of a sample, to see what varies between samples
_CONSTANT = 1e-10  # of a value's energy: a variance this small is float32's rounding
_SILENT = 1e-4  # of the error's energy: such a sample is empty, and not merely quiet


class Figure(NamedTuple):
    label: str  # in a part's, {} stands for the whole
    snr_db: float
    allowance_db: float = 0  # how much lower it may be than the thresholds ask

    @property
    def counted_db(self) -> float:
        return (
            self.snr_db
            if self.snr_db <= -SNR_LIMIT_DB
            else min(self.snr_db + self.allowance_db, SNR_LIMIT_DB)
        )


class Part(Protocol):
    def __add__(self, other: Self, /) -> Self: ...

    def read(self) -> Figure | None: ...


@dataclass(frozen=True, eq=False)
class WorstSample:
    """A sample of few values may be near zero by chance, so it counts as no quieter than usual."""

    signal: float
    error: float
    has_few_values: bool
    allowance_db: float
    totals: Array  # the signal of all samples, and their number

    @classmethod
    def measure(
        cls, reference: Array, candidate: Array, are_scores: bool = False, is_batch: bool = False
    ) -> "WorstSample":
        first, second = (_to_rows(v) if is_batch else v.reshape(1, -1) for v in (reference, candidate))
        if len(first) == 1:
            signals, errors = np.array([energies(first, second)]).T
        else:
            signals, errors = (np.square(rows, dtype=float).sum(axis=1) for rows in (first, second - first))
        signals = signals + (find_faint_energy(first.shape[1]) if are_scores else 0)
        has_few_values = first.shape[1] < thresholds.LEAST_JUDGED_VALUES
        errors = errors if has_few_values else np.where(signals > _SILENT * errors, errors, 0)
        at = np.argmax(errors if has_few_values else np.nan_to_num(errors / signals))
        allowance = thresholds.WORST_PART_DB if are_scores else thresholds.PART_DB
        return cls(
            signals[at], errors[at], has_few_values, allowance, np.array([signals.sum(), len(signals)])
        )

    def __add__(self, other: "WorstSample") -> "WorstSample":
        worst = max(
            self, other, key=lambda own: own.error if own.has_few_values else -snr_db(own.signal, own.error)
        )
        return replace(worst, totals=self.totals + other.totals)

    def read(self) -> Figure:
        signal = max(self.signal, self.totals[0] / self.totals[1]) if self.has_few_values else self.signal
        return Figure("the worst sample of {}", snr_db(signal, self.error), self.allowance_db)


@dataclass(frozen=True, eq=False)
class Columns:
    """Each column against its own spread, since a constant offset is no signal."""

    moments: Array
    are_centred: bool  # already, as logits are
    quantile: float  # a column far smaller than this one counts as only a little smaller

    @classmethod
    def measure(
        cls,
        reference: Array,
        candidate: Array,
        axis: int = -1,
        are_scores: bool = False,
        are_centred: bool = False,
        are_joined: bool = False,
    ) -> "Columns":
        """In a wide output the columns have one unit, unless they `are_joined` from several tensors."""
        first, second = (by_channel(values, axis) for values in (reference, candidate))
        if reference.ndim < 2 or first.shape[1] > _WIDEST:
            first, second = first.reshape(1, 1, -1), second.reshape(1, 1, -1)
        moments = _sum_moments(first, second)
        moments[2] += find_faint_energy(moments[0, 0]) if are_scores else 0
        return cls(moments, are_centred, 0 if first.shape[1] <= _NARROW else 0.1 if are_joined else 0.5)

    def __add__(self, other: "Columns") -> "Columns":
        return replace(self, moments=_add_moments(self.moments, other.moments))

    def read(self) -> Figure | None:
        has_rows = self.moments[0].max() >= _LEAST_ROWS
        moments = (
            self.moments[:, self.moments[0] >= _LEAST_ROWS]
            if has_rows
            else self.moments.sum(1, keepdims=True)
        )
        count, total, energy, error_total, errors = moments
        # Among samples that are alike, the slight bias of rounded weights is as large as all that varies.
        errors = errors if self.are_centred else errors - 0.75 * error_total**2 / count
        signals = energy if self.are_centred else energy - total**2 / count
        varies = signals > _CONSTANT * energy
        if not varies.any() or (not has_rows and count[0] < thresholds.LEAST_JUDGED_VALUES):
            return None
        signals = np.where(varies, signals, energy) + np.quantile(signals[varies], self.quantile) / 10
        at = np.argmax(errors / signals)
        # The more columns there are, the lower the worst is by chance.
        allowance = min(thresholds.PART_DB + round(4 * math.log10(len(signals))), thresholds.WORST_PART_DB)
        label = f"column {at} of {{}}" if len(signals) > 1 else "what varies in {}"
        return Figure(label, snr_db(signals[at], errors[at]), allowance)


class SmallColumns(Columns):
    """In what a Concat joined, the columns that are far smaller than the rest: an output of their own, in effect."""

    def read(self) -> Figure | None:
        count, _, energy, _, errors = self.moments
        is_small = energy < thresholds.SMALL_SLICE**2 * energy.max()
        if count.min() < _LEAST_ROWS or is_small.mean() < 0.1 or not energy[is_small].any():
            return None
        return Figure(
            "the part of {} with small values", snr_db(energy[is_small].sum(), errors[is_small].sum())
        )


@dataclass(frozen=True, eq=False)
class Variation:
    """What differs from sample to sample. A model that ignores its input has none of it."""

    moments: Array

    @classmethod
    def measure(cls, reference: Array, candidate: Array) -> "Variation":
        first, second = (_to_rows(values) for values in (reference, candidate))
        chosen = np.linspace(0, first.shape[1] - 1, min(first.shape[1], _MOST_ELEMENTS)).astype(int)
        return cls(_sum_moments(first[:, chosen, np.newaxis], second[:, chosen, np.newaxis]))

    def __add__(self, other: "Variation") -> "Variation":
        return Variation(_add_moments(self.moments, other.moments))

    def read(self) -> Figure | None:
        count, total, energy, error_total, errors = self.moments[:, self.moments[0] >= _LEAST_ROWS]
        signal, error = (energy - total**2 / count).sum(), (errors - error_total**2 / count).sum()
        if signal <= _CONSTANT * energy.sum():
            return None
        return Figure("what varies between samples in {}", snr_db(signal, max(error, 0)), thresholds.PART_DB)


@dataclass(frozen=True, eq=False)
class Spread:
    """Points against their own centre, since their distance from the picture's corner is no signal."""

    sums: Array
    allowance_db: float

    @classmethod
    def measure(cls, reference: Array, candidate: Array, allowance_db: float) -> "Spread":
        """Each row holds points of two or three values; or it is one point, and the axis before it lists them."""
        rows = reference.astype(float)
        rows = rows.reshape(*rows.shape[:-2], -1) if rows.shape[-1] <= 3 else rows
        signal, error = energies(reference, candidate)
        for width in (2, 3):
            if rows.shape[-1] % width == 0 and rows.shape[-1] >= 3 * width:
                points = rows.reshape(-1, rows.shape[-1] // width, width)
                signal = min(signal, points.var(axis=1).sum() * points.shape[1]) or signal
        return cls(np.array([signal, error]), allowance_db)

    def __add__(self, other: "Spread") -> "Spread":
        return replace(self, sums=self.sums + other.sums)

    def read(self) -> Figure:
        return Figure("the spread of the points in {}", snr_db(*self.sums), self.allowance_db)


def find_faint_energy(count: float) -> float:
    """The energy of `count` scores that nobody reads. Without it, an absent class would count as a lost one."""
    return min(0.5**2, 0.03**2 * count)


def _to_rows(values: Array) -> Array:
    return values.reshape(len(values) if values.ndim > 1 else 1, -1)


def _sum_moments(reference: Array, candidate: Array) -> Array:
    """For each index of the middle axis: the count, then the sum and the energy of the reference and of the error."""
    sums = [np.full(reference.shape[1], reference.size / reference.shape[1])]
    for values in (reference, candidate - reference):
        sums += [values.sum((0, 2), float), np.einsum("ijk,ijk->j", values, values, dtype=float)]
    return np.array(sums)


def _add_moments(first: Array, second: Array) -> Array:
    wider, narrower = (first, second) if first.shape[1] >= second.shape[1] else (second, first)
    total = wider.copy()
    total[:, : narrower.shape[1]] += narrower
    return total
