"""Run a changed model in pieces, so that a trial starts at the first piece that its change touches.

A piece is known by its content. Its session serves every model that has that piece, and its results every model
that also has the pieces before it.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TypeVar

import numpy as np

from tracediff.backends.options import RunOptions
from tracediff.backends.session import Session
from tracediff.base.arrays import Tensors, is_numeric
from tracediff.graph.model import Model
from tracediff.graph.rewrite import declare_inputs, extract_part
from tracediff.measure.setup import ComparisonSetup

T = TypeVar("T")

_PIECES = 6
_KEPT = 2  # versions of each piece: the best model's and a trial's


def choose_cuts(setup: ComparisonSetup) -> list[str]:
    """Choose the candidate's tensors at which to cut: evenly spread, and where fewest others are still needed."""
    names = list(setup.pairs)
    last_read = {source: place for place, name in enumerate(names) for source in setup.sources[name]}
    ended = [0] * len(names)
    for place in last_read.values():
        ended[place] += 1
    live = list(accumulate((name in last_read) - count for name, count in zip(names, ended, strict=True)))
    weights = list(accumulate(sum(map(setup.topology.has_weights, setup.nodes(name))) for name in names))
    cuts = []
    for piece in range(1, _PIECES):
        near = [
            at for at in range(len(names)) if abs(weights[at] / (weights[-1] or 1) * _PIECES - piece) < 0.5
        ]
        # A runtime fuses nothing across a tensor that has several readers.
        best = min(near, key=lambda at: (live[at], -len(setup.readers[names[at]])), default=None)
        cuts += [] if best is None else [setup.pairs[names[best]].candidate_tensor]
    return cuts


class PiecewiseRuns:
    def __init__(self, cuts: Sequence[str], options: RunOptions, room: int) -> None:
        """The results that are kept may take `room` bytes."""
        self._cuts, self._options, self._room = cuts, options, room // (_KEPT * _PIECES)
        self._sessions = [OrderedDict[bytes, list[Session]]() for _ in range(len(cuts) + 1)]
        self._results = [OrderedDict[bytes, dict[int, Tensors]]() for _ in range(len(cuts) + 1)]

    def compile(self, model: Model) -> Callable[[int, Tensors], Tensors]:
        """Make a function from a sample and its feed to the model's outputs."""
        topology, steps, chain, known = model.topology, [], hashlib.sha256(), dict[str, np.dtype]()
        for place, ends in enumerate([*([cut] for cut in self._cuts), list(topology.outputs)]):
            nodes = topology.upstream([name for name in ends if name not in known], known)[0]
            inside = set(nodes)
            made = [name for node in nodes for name in node.outputs if name in topology.activations]
            if handed_on := [
                n for n in made if n in topology.outputs or not inside.issuperset(topology.consumers(n))
            ]:
                piece = extract_part(model, handed_on, known)
                chain.update(digest := hashlib.sha256(piece.proto.graph.SerializeToString()).digest())
                sessions = _look_up(self._sessions[place], digest, list)
                steps.append((piece, sessions, _look_up(self._results[place], chain.digest(), dict)))
                known |= dict.fromkeys(handed_on, np.dtype(np.float32))  # until their values tell

        def run(sample: int, feed: Tensors) -> Tensors:
            values: Tensors = {}
            for piece, sessions, results in steps:
                if sample not in results:
                    sessions[:] = sessions or [Session(declare_inputs(piece, values), self._options)]
                values |= (computed := results.get(sample) or sessions[0].run(feed | values))
                if (
                    sum(own.nbytes for own in computed.values() if is_numeric(own)) * len(results)
                    < self._room
                ):
                    results[sample] = computed
            return feed | values

        return run


def _look_up(recent: OrderedDict[bytes, T], key: bytes, make: Callable[[], T]) -> T:
    recent[key] = recent.pop(key) if key in recent else make()
    if len(recent) > _KEPT:
        recent.popitem(last=False)
    return recent[key]
