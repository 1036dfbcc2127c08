"""Replay: run the float model with every layer reading the candidate's inputs.

What a layer then computes is what the candidate should have produced, so the difference is the
layer's own error. A layer is all the float nodes between paired tensors.
"""

from collections.abc import Collection, Sequence

import numpy as np

from tracediff.graph.model import Model
from tracediff.graph.rewrite import computed_name, cut_at
from tracediff.numerics.metrics import by_channel
from tracediff.runners.options import RunOptions
from tracediff.runners.session import Session
from tracediff.support.arrays import Array, Tensors


class Replay:
    """Replays `tensors`. Each one's `sources` are the paired tensors and inputs that its layer reads."""

    def __init__(
        self,
        model: Model,
        tensors: Sequence[str],
        sources: dict[str, list[str]],
        like: Tensors,
        options: RunOptions,
    ) -> None:
        self._topology, self._sources = model.topology, sources
        self._tensors = [name for name in tensors if name in model.topology.producers]
        read = {source for name in self._tensors for source in sources[name]}
        self._types = {name: like[name].dtype for name in read if name in model.topology.producers}
        self._types |= {name: like[name].dtype for name in self._tensors}
        self._session = Session(cut_at(model, self._types, self._tensors), options) if self._tensors else None

    def run(
        self, reference: Tensors, candidate: Tensors, rescaled: Collection[str]
    ) -> tuple[Tensors, Tensors]:
        """What each layer should have produced, and the candidate's values in the float model's units.

        A rescaled tensor is divided by its gain before the next layer reads it. That gain is known only once
        its own inputs are in the right units, so a chain of them takes one run for each link.
        """
        fed = reference | {name: _as(value, reference[name]) for name, value in candidate.items()}
        expected = {name: reference[name] for name in self._topology.inputs if name in reference}
        if self._session is None:
            return expected, fed
        depths: dict[str, int] = {}
        for name in filter(rescaled.__contains__, self._tensors):
            depths[name] = 1 + max((depths.get(source, 0) for source in self._sources[name]), default=0)
        for link in range(1, max(depths.values(), default=0) + 2):
            computed = self._session.run(fed)
            expected |= {name: computed[computed_name(name)] for name in self._tensors}
            for name, depth in depths.items():
                if depth == link and expected[name].shape == fed[name].shape:
                    fed[name] = remove_gain(expected[name], fed[name], self._topology.channel_axis(name))
        return expected, fed


def remove_gain(expected: Array, candidate: Array, axis: int) -> Array:
    """`candidate` divided by the factor per channel that fits it best to `expected`."""
    ours, theirs = (by_channel(values, axis).astype(np.float64) for values in (expected, candidate))
    with np.errstate(all="ignore"):
        gain = np.einsum("ijk,ijk->j", ours, theirs) / np.einsum("ijk,ijk->j", ours, ours)
        restored = theirs / gain[:, np.newaxis]
    is_known = (np.isfinite(gain) & (gain != 0))[:, np.newaxis]
    return np.where(is_known, restored, theirs).astype(expected.dtype).reshape(expected.shape)


def _as(value: Array, like: Array) -> Array:
    with np.errstate(all="ignore"):
        return value.astype(like.dtype, copy=False)
