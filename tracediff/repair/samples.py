"""Divide the samples into those that the search may use, and those that only give the reported figures."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np

from tracediff.backends.stream import Stream
from tracediff.base.arrays import Tensors, is_numeric
from tracediff.base.errors import first_few, pluralize, warn
from tracediff.data.inputs.samples import Inputs
from tracediff.experiments.stream import choose_tried_spans
from tracediff.graph.model import InputSpec

ENOUGH_SAMPLES = 16
_MOST_SEARCH_SAMPLES = 32


def drop_copies(inputs: Inputs, specs: Sequence[InputSpec]) -> Inputs:
    """A copy of a search sample would prove nothing."""
    firsts: dict[bytes, int] = {}
    for sample in range(len(inputs)):
        firsts.setdefault(_digest(inputs.feed(sample, specs)), sample)
    kept = set(firsts.values())
    if copies := [label for sample, label in enumerate(inputs.labels) if sample not in kept]:
        warn(
            "copied-samples",
            f"Left out {pluralize(len(copies), 'sample')} that only repeat another: {first_few(copies, 3)}.",
        )
    return inputs.select(sorted(kept))


def split_samples(count: int) -> tuple[list[int], list[int]]:
    _warn_if_few(count)
    searched = range(0, count, 2 * math.ceil(count / 2 / _MOST_SEARCH_SAMPLES))
    return list(searched), [sample for sample in range(count) if sample not in searched]


def split_stream(stream: Stream) -> tuple[list[int], list[int]]:
    """Search on the start of a stream, and hold out its last third at least."""
    count = len(stream.spans)
    _warn_if_few(count)
    searched = choose_tried_spans(stream)[: count - count // 3]
    return searched, list(range(len(searched), count))


def _warn_if_few(count: int) -> None:
    if count < ENOUGH_SAMPLES:
        unproven = "none can be held out, so nothing is proven"
        problem = unproven if count < 2 else "the figures may be off by several dB"
        warn("few-samples", f"Too few samples: with {count}, {problem}. Give {ENOUGH_SAMPLES} or more.")


def _digest(feed: Tensors) -> bytes:
    digest = hashlib.sha256()
    for values in feed.values():
        digest.update(
            str(np.shape(values) if is_numeric(values) else np.asarray(values, object).tolist()).encode()
        )
        digest.update(values.tobytes() if is_numeric(values) else b"")
    return digest.digest()
