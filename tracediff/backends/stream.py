"""Run a model step by step on samples that follow one another, and feed its state back."""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tracediff.backends.session import Run
from tracediff.base.arrays import Array, Tensors
from tracediff.base.errors import TracediffError, collect_warnings, first_few
from tracediff.data.inputs.samples import Inputs, Seed
from tracediff.data.traces.trace import Trace
from tracediff.graph.model import InputSpec, Model


@dataclass(frozen=True, eq=False)
class Stream:
    """One or more streams, end to end. Names are the reference's."""

    pairs: Mapping[str, str]  # each state's input, by its output
    labels: Sequence[str]  # of the steps
    feed: Callable[[int], Tensors]  # as given: its states count where a stream starts
    starts: Collection[int]
    has_states: bool  # the samples hold real ones; otherwise they are zero
    spans: Sequence[range] = ()  # the steps that each traced sample stands for
    saved: tuple[Trace | None, Trace | None] = (None, None)  # the sides that were dumped with their own state

    @classmethod
    def of_trace(cls, trace: Trace) -> "Stream":
        recorded, names = (
            trace.info.runtime["stream"],
            trace.info.topology.inputs if trace.info.topology else (),
        )
        read = trace.reader(names)
        return cls(recorded["pairs"], trace.samples, read, recorded["starts"], has_states=True)

    def list_pairs(self) -> list[str]:
        return [f"{output}={name}" for output, name in self.pairs.items()]

    def describe(self) -> str:
        pairs = first_few((f"{output} to {name}" for output, name in self.pairs.items()), 4)
        start = "" if self.has_states else ", starting from zero"
        return f"State was fed back{start}: {pairs}. --state overrules that."

    def to_record(self) -> dict[str, object]:
        return {"pairs": dict(self.pairs), "starts": sorted(self.starts)}

    def to_inputs(self, like: Inputs | None, feed: Callable[[int], Tensors], steps: Sequence[int]) -> Inputs:
        """Make samples of some steps. They keep the warnings and the preprocessing of the ones that were given."""
        labels, samples = (
            [self.labels[step] for step in steps],
            [{None: partial(feed, step)} for step in steps],
        )
        return replace(
            like or Inputs([], []), labels=labels, samples=samples, other_files=like.paths if like else ()
        )


def read_stream(model: Model, pairs: Mapping[str, str], inputs: Inputs) -> Stream:
    """Read the samples as steps. A stack is a stream, and so is a run of single files."""
    states = [spec for spec in model.inputs if spec.name in pairs.values()]
    given = _read_with_states(model, inputs)
    specs = model.inputs if given else [_fix_batch(spec) for spec in model.inputs if spec not in states]
    steps = given or inputs.adapt(specs)
    zeros = {spec.name: _make_zeros(spec) for spec in states if spec not in specs}

    def feed(step: int) -> Tensors:
        return zeros | steps.feed(step, specs)

    starts = {0, *(step for step, label in enumerate(steps.labels) if label.endswith("#0"))}
    # An application resets its state to zero. If most are zero, they only stand in for real ones.
    resets = {
        step
        for step in range(len(steps) if given else 0)
        if not any(feed(step)[spec.name].any() for spec in states)
    }
    has_states = bool(given) and 2 * len(resets) <= len(steps)
    return Stream(pairs, steps.labels, feed, starts | resets if has_states else starts, has_states)


def _read_with_states(model: Model, inputs: Inputs) -> Inputs | None:
    """None if the samples leave the states out."""
    if any(isinstance(part, Seed) for part in inputs.samples[0].values()):
        return None
    try:
        with collect_warnings():
            (steps := inputs.adapt(model.inputs)).feed(0, model.inputs)
    except TracediffError:
        return None
    return steps


def _fix_batch(spec: InputSpec) -> InputSpec:
    """Rows are then steps, and no batch."""
    return (
        replace(spec, shape=(1, *spec.shape[1:]))
        if spec.shape and len(spec.shape) > 1 and spec.has_open_batch
        else spec
    )


def _make_zeros(spec: InputSpec) -> Array:
    return np.zeros([size or 1 for size in spec.shape or ()], spec.dtype)


class Feedback:
    """One model's way through a stream. It holds one state, so going back means starting that stream again."""

    def __init__(self, stream: Stream, run: Run) -> None:
        self._stream, self._run, self._lock = stream, run, threading.Lock()
        self._step, self._feed, self._results = -1, Tensors(), Tensors()

    def feed(self, step: int) -> Tensors:
        return self._go_to(step)[0]

    def run(self, step: int) -> Tensors:
        return self._go_to(step)[1]

    def _go_to(self, wanted: int) -> tuple[Tensors, Tensors]:
        stream = self._stream
        with self._lock:
            first = wanted + 1 if wanted == self._step else wanted
            while first <= wanted and first not in stream.starts and first != self._step + 1:
                first -= 1
            for step in range(first, wanted + 1):
                feed = stream.feed(step)
                if step not in stream.starts:
                    feed = feed | {name: self._results[output] for output, name in stream.pairs.items()}
                self._results = self._run(feed)
                self._step, self._feed = step, feed
            return self._feed, self._results
