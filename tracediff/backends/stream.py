"""Pair the outputs of a model that runs in a loop with the inputs that they feed, and run it step by step."""

import re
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
from tracediff.graph.ops import MOVES

NO_STATE = "none"

# The words by which exports tell a state's input from its output.
_MARK = re.compile("past|prev|present|new|next|updated|this|in|out|input|output|[rion]")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_LETTER_STATE = re.compile(r"([hc])[n0]")


def pair_state(model: Model, stated: Sequence[str] = ()) -> dict[str, str]:
    """Give each state's input by its output. What the user `stated`, as OUT=IN or "none", takes the place of it all."""
    if stated:
        return {} if [text.lower() for text in stated] == [NO_STATE] else _check(model, stated)
    if len(model.inputs) < 2 or len(model.outputs) < 2:
        return {}
    data, *inputs = model.inputs
    pairs = dict[str, str]()
    for spec in [*inputs, data]:
        twins = [
            own.name for own in model.outputs if _fits(model, own, spec) and _has_name_of(own.name, spec.name)
        ]
        if len(twins) == 1 and twins[0] not in pairs and _is_read(model, spec.name, twins[0]):
            pairs[twins[0]] = spec.name
    # A result often has the shape of the data, so neither the first input nor the first output goes by shape alone.
    for spec in (spec for spec in inputs if spec.name not in pairs.values() and spec.shape != data.shape):
        free = (own for own in model.outputs[1:] if own.name not in pairs and _fits(model, own, spec))
        for output in (own.name for own in free if _has_size_of(own, spec)):
            if _is_read(model, spec.name, output) and output in model.topology.downstream([data.name]):
                pairs[output] = spec.name
                break
    return pairs if len(pairs) < min(len(model.inputs), len(model.outputs)) else {}


def _has_name_of(output: str, name: str) -> bool:
    ours, theirs = (split_name(text) for text in (output, name))
    return ours == theirs and any(not word.isdecimal() for word in ours)


def split_name(name: str) -> list[str]:
    words = [
        word.lower() for word in _WORD.findall(_LETTER_STATE.sub(r"\1", name) if len(name) == 2 else name)
    ]
    return [word for at, word in enumerate(words) if not _MARK.fullmatch(word) or _is_stem(words, at)]


def _is_stem(words: list[str], at: int) -> bool:
    """As the r of r1i."""
    return at == 0 and words[0] == "r" and len(words) > 1 and words[1].isdecimal()


def _fits(model: Model, output: InputSpec, spec: InputSpec) -> bool:
    """A cache that grows is no such state: --generate runs those."""
    if spec.dtype is None or output.dtype != spec.dtype or spec.shape is None:
        return False
    node = model.topology.producers.get(model.topology.origin(output.name, MOVES))
    if (
        None in spec.shape
        and node
        and (node.op.endswith("Attention") or (node.op == "Concat" and spec.name in node.inputs))
    ):
        return False
    if output.shape is None:
        return True
    sizes = zip(output.shape, spec.shape, strict=False)
    return len(output.shape) == len(spec.shape) and all(a == b or None in (a, b) for a, b in sizes)


def _has_size_of(output: InputSpec, spec: InputSpec) -> bool:
    """Whether shapes alone are evidence: both are known, but for a batch, and hold more than one real number."""
    shapes = output.shape or (), spec.shape or ()
    is_known = all(shape.count(None) < 2 and any((size or 1) > 1 for size in shape) for shape in shapes)
    return is_known and spec.dtype is not None and spec.dtype.kind == "f"


def _is_read(model: Model, name: str, output: str) -> bool:
    """Whether the input `name` reaches some other output, so that it carries something from step to step."""
    return not model.topology.downstream([name]).isdisjoint(set(model.topology.outputs) - {output})


def _check(model: Model, stated: Sequence[str]) -> dict[str, str]:
    inputs, outputs = ({spec.name: spec for spec in specs} for specs in (model.inputs, model.outputs))
    pairs = dict[str, str]()
    for text in stated:
        ends = ((text[:at].strip(), text[at + 1 :].strip()) for at, sign in enumerate(text) if sign == "=")
        output, name = next(((a, b) for a, b in ends if a in outputs and b in inputs), ("", ""))
        if not output:
            raise TracediffError(
                f"--state takes OUTPUT=INPUT, or {NO_STATE} alone, but found {text!r}. The outputs are "
                f"{first_few(outputs, 8)}, and the inputs {first_few(inputs, 8)}."
            )
        if output in pairs or name in pairs.values():
            raise TracediffError(f"--state names {output} or {name} twice. Give each output one input.")
        if not _fits(model, outputs[output], inputs[name]):
            raise TracediffError(
                f"--state cannot feed {outputs[output]} to {inputs[name]}, which needs the same type and shape at "
                "every step. For a cache that grows, use --generate."
            )
        pairs[output] = name
    return pairs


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
        recorded = trace.info.runtime["stream"]
        names = trace.info.topology.inputs if trace.info.topology else ()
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
        labels = [self.labels[step] for step in steps]
        samples = [{None: partial(feed, step)} for step in steps]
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
