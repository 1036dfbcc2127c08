"""One layer's own error, laid out for the tests that name its cause."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tracediff.arrays import Array, Tensors
from tracediff.diff.bench import View
from tracediff.diff.causes.anatomy import Anatomy, Operand
from tracediff.diff.gauges import Part
from tracediff.diff.grid import Grid, grid_of
from tracediff.graph.model import Model
from tracediff.graph.quantization import Quantization
from tracediff.graph.topology import Node
from tracediff.metrics import channel_rows, energy

# The share of the error that a cause must explain.
MOST, NEARLY_ALL = 0.7, 0.9
POOR_DB = 20.0


@dataclass
class Specimen:
    """Arrays have one row per channel and hold all the samples in `views`."""

    tensor: str
    views: list[View]
    axis: int
    model: Model
    nodes: list[Node]  # the layer, in the float model
    declared: Quantization | None = None
    faint: Part | None = None
    anatomy: Anatomy | None = None
    # What the candidate's nodes specify for a tensor, on the inputs that its layer really had.
    unfused: Callable[[str, list[View]], list[Array] | None] | None = None
    can_saturate: bool = False  # the candidate ran on x86 without VNNI

    @property
    def ops(self) -> list[str]:
        return [node.op for node in self.nodes]

    def rows(self, arrays: list[Array]) -> Array:
        rows = [channel_rows(array, self.axis) for array in arrays]
        return np.concatenate([part for part in rows if len(part) == len(rows[0])], 1, dtype=np.float64)

    @cached_property
    def expected(self) -> Array:
        return self.rows([view.expected for view in self.views if view.expected is not None])

    @cached_property
    def actual(self) -> Array:
        return self.rows([view.actual for view in self.views])

    @cached_property
    def error(self) -> Array:
        with np.errstate(invalid="ignore"):
            return np.where(self.actual == self.expected, 0, self.actual - self.expected)

    def keep_finite(self) -> None:
        """Zero the places where float itself is NaN or infinite, as in a mask, so that sums can be taken."""
        usable = np.isfinite(self.expected)
        self.expected, self.actual = np.where(usable, self.expected, 0), np.where(usable, self.actual, 0)
        self.error = self.actual - self.expected

    @cached_property
    def grid(self) -> Grid:
        return grid_of(self.actual, self.declared)

    @cached_property
    def pinned(self) -> Array:
        """Where the candidate sits at an end of its range, and should lie beyond it."""
        grid, margin = self.grid, (self.grid.step or 0) / 2
        below = (self.actual <= grid.low + margin) & (self.expected < grid.low - margin)
        return below | ((self.actual >= grid.high - margin) & (self.expected > grid.high + margin))

    @cached_property
    def rounding(self) -> Array:
        """The error that the step alone would cause."""
        return self.grid.snap(self.expected) - self.expected.clip(self.grid.low, self.grid.high)

    @cached_property
    def energies(self) -> tuple[float, float, float]:
        """The error's energy in three parts: clipping, rounding, and the rest."""
        clipping, rounding = energy(self.error[self.pinned]), energy(self.rounding)
        return clipping, rounding, max(0.0, energy(self.error) - clipping - rounding)

    def explained_by(self, prediction: Array) -> float:
        """The share of the error beyond rounding that goes away if `prediction` is what was expected.

        Both are held to the range first, so that clipping earns the prediction nothing.
        """
        rounding = self.energies[1]
        before, after = (
            energy(self.actual - values.clip(self.grid.low, self.grid.high)) - rounding
            for values in (self.expected, prediction)
        )
        return min(1.0, 1 - after / before) if before > 0.1 * (energy(self.error) - rounding) > 0 else 0.0

    def in_float(self, feeds: list[Tensors] | None = None, swapped: Sequence[Operand] = ()) -> Array:
        """`expected`, had the layer been given other inputs or some of the candidate's stored values."""
        feeds = feeds or [view.inputs for view in self.views]
        return (
            self.rows(self.anatomy.run_float(self.tensor, feeds, swapped)) if self.anatomy else self.expected
        )

    @cached_property
    def dead(self) -> Array:
        """Channels that are constant in the candidate, though they should vary or lie elsewhere."""
        reach = 1.5 * (self.grid.step or 0)
        is_constant = np.ptp(self.actual, axis=1) == 0
        if self.actual.shape[1] < 8:
            is_constant &= self.actual[:, 0] == 0  # a few values are often equal by chance
            return is_constant & (np.abs(self.expected).max(axis=1) > reach)
        return is_constant & (np.ptp(self.expected, axis=1) > reach) & ~self.pinned.any(axis=1) | (
            is_constant & (np.ptp(self.actual) == 0)
        )

    @cached_property
    def free(self) -> Array:
        """Where neither side is held by a Relu or by the range, so that a fit is unbiased."""
        margin = (self.grid.step or 0) / 2
        inside = (self.actual > self.grid.low + margin) & (self.actual < self.grid.high - margin)
        return inside & (self.expected != 0) & ~self.dead[:, np.newaxis]

    @cached_property
    def weights(self) -> Operand | None:
        return self.anatomy.weights(self.tensor) if self.anatomy else None
