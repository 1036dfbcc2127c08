"""One layer's own error, laid out for the tests that name its cause."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tracediff.diff.causes.candidate_layers import CandidateLayers, StoredWeights
from tracediff.diff.output_metrics import Slices
from tracediff.diff.paired_traces import LayerValues
from tracediff.graph.model import Model
from tracediff.graph.quantized import QuantParams
from tracediff.graph.topology import Node
from tracediff.numerics.levels import Levels, find_levels
from tracediff.numerics.metrics import channel_rows, energy
from tracediff.support.arrays import Array, Tensors

# The share of the error that a cause must explain.
MOST, NEARLY_ALL = 0.7, 0.9
POOR_DB = 20.0


@dataclass
class LayerError:
    """Arrays have one row per channel and hold all the samples in `views`."""

    tensor: str
    views: list[LayerValues]
    axis: int
    model: Model
    nodes: list[Node]  # the layer, in the float model
    declared: QuantParams | None = None
    faint: Slices | None = None
    candidate_layers: CandidateLayers | None = None
    # What the candidate's nodes specify for a tensor, on the inputs that its layer really had.
    unfused: Callable[[str, list[LayerValues]], list[Array] | None] | None = None
    can_saturate: bool = False  # the candidate ran on x86 without VNNI

    @property
    def ops(self) -> list[str]:
        return [node.op for node in self.nodes]

    def rows(self, arrays: list[Array]) -> Array:
        rows = [channel_rows(array, self.axis) for array in arrays]
        return np.concatenate([part for part in rows if len(part) == len(rows[0])], 1, dtype=np.float64)

    @cached_property
    def replayed(self) -> Array:
        return self.rows([view.replayed for view in self.views if view.replayed is not None])

    @cached_property
    def candidate(self) -> Array:
        return self.rows([view.unscaled for view in self.views])

    @cached_property
    def error(self) -> Array:
        with np.errstate(invalid="ignore"):
            return np.where(self.candidate == self.replayed, 0, self.candidate - self.replayed)

    def keep_finite(self) -> None:
        """Zero the places where float itself is NaN or infinite, as in a mask, so that sums can be taken."""
        usable = np.isfinite(self.replayed)
        self.replayed, self.candidate = (
            np.where(usable, self.replayed, 0),
            np.where(usable, self.candidate, 0),
        )
        self.error = self.candidate - self.replayed

    @cached_property
    def grid(self) -> Levels:
        return find_levels(self.candidate, self.declared)

    @cached_property
    def pinned(self) -> Array:
        """Where the candidate sits at an end of its range, and should lie beyond it."""
        grid, margin = self.grid, (self.grid.step or 0) / 2
        below = (self.candidate <= grid.low + margin) & (self.replayed < grid.low - margin)
        return below | ((self.candidate >= grid.high - margin) & (self.replayed > grid.high + margin))

    @cached_property
    def rounding(self) -> Array:
        """The error that the step alone would cause."""
        return self.grid.snap(self.replayed) - self.replayed.clip(self.grid.low, self.grid.high)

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
            energy(self.candidate - values.clip(self.grid.low, self.grid.high)) - rounding
            for values in (self.replayed, prediction)
        )
        return min(1.0, 1 - after / before) if before > 0.1 * (energy(self.error) - rounding) > 0 else 0.0

    def in_float(self, feeds: list[Tensors] | None = None, swapped: Sequence[StoredWeights] = ()) -> Array:
        """`expected`, had the layer been given other inputs or some of the candidate's stored values."""
        feeds = feeds or [view.inputs for view in self.views]
        return (
            self.rows(self.candidate_layers.run_float(self.tensor, feeds, swapped))
            if self.candidate_layers
            else self.replayed
        )

    @cached_property
    def dead(self) -> Array:
        """Channels that are constant in the candidate, though they should vary or lie elsewhere."""
        reach = 1.5 * (self.grid.step or 0)
        is_constant = np.ptp(self.candidate, axis=1) == 0
        if self.candidate.shape[1] < 8:
            is_constant &= self.candidate[:, 0] == 0  # a few values are often equal by chance
            return is_constant & (np.abs(self.replayed).max(axis=1) > reach)
        return is_constant & (np.ptp(self.replayed, axis=1) > reach) & ~self.pinned.any(axis=1) | (
            is_constant & (np.ptp(self.candidate) == 0)
        )

    @cached_property
    def free(self) -> Array:
        """Where neither side is held by a Relu or by the range, so that a fit is unbiased."""
        margin = (self.grid.step or 0) / 2
        inside = (self.candidate > self.grid.low + margin) & (self.candidate < self.grid.high - margin)
        return inside & (self.replayed != 0) & ~self.dead[:, np.newaxis]

    @cached_property
    def weights(self) -> StoredWeights | None:
        return self.candidate_layers.weights(self.tensor) if self.candidate_layers else None
