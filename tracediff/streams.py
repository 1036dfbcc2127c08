"""Open sources that run in a loop: find their stream, and choose the steps of it to trace."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from tracediff.backends.live import LiveTrace, measure_agreement
from tracediff.backends.options import RunOptions, plain_options
from tracediff.backends.session import Run, Session
from tracediff.backends.stream import Feedback, Stream, read_stream
from tracediff.backends.table import find_native_runner
from tracediff.base import thresholds
from tracediff.base.errors import TracediffError
from tracediff.base.wrong_files import refuse_unless_onnx_like
from tracediff.data.inputs.samples import Inputs
from tracediff.data.state import NO_STATE, pair_state
from tracediff.data.traces.folder import SavedTrace
from tracediff.data.traces.manifest import is_trace
from tracediff.data.traces.trace import Selection, Trace
from tracediff.graph.mapped_weights import load_mapped
from tracediff.graph.model import Model
from tracediff.sources import OpenOptions, Source, is_model, load_traced_model

_CHECKED_STEPS = 8  # to see whether recorded samples follow one another


def find_stream(model: Model | None, inputs: Inputs | None, stated: Sequence[str]) -> Stream | None:
    """None for a model without state."""
    if model is None or inputs is None:
        if stated and stated[0].lower() != NO_STATE:
            raise TracediffError(
                "--state needs an ONNX model to run, and its inputs. Give those, or leave it out."
            )
        return None
    pairs = pair_state(model, stated)
    return read_stream(model, pairs, inputs) if pairs else None


def load_if_onnx(source: Source) -> Model | None:
    if not (isinstance(source, Path) and is_model(source)) or find_native_runner(source):
        return None
    refuse_unless_onnx_like(source)
    return load_mapped(source)


def feed_own_state(stream: Stream, inputs: Inputs, open_trace: Callable[[Inputs], LiveTrace]) -> LiveTrace:
    """Trace every step of a stream, as the model itself runs it."""
    first = open_trace(stream.to_inputs(inputs, stream.feed, [0]))
    feedback = Feedback(stream, first.compile([]))
    trace = open_trace(stream.to_inputs(inputs, feedback.feed, range(len(stream.labels))))
    trace.info = replace(trace.info, runtime=trace.info.runtime | {"stream": stream.to_record()})
    return trace


def choose_steps(
    stream: Stream, model: Model, inputs: Inputs, options: RunOptions, count: int
) -> tuple[Stream, Inputs]:
    """Choose `count` steps from all over the stream, each with the state that the reference has there."""
    stream, run = _divide(stream, count), Session(model, plain_options(options, options.opt_level)).run
    feed = stream.feed if stream.has_states else Feedback(stream, run).feed
    feeds = {step: feed(step) for step in _list_traced(stream)}
    is_scattered = stream.has_states and _is_scattered(stream, run)
    return replace(stream, is_scattered=is_scattered), stream.to_inputs(
        inputs, feeds.__getitem__, list(feeds)
    )


def open_stream(
    sources: Sequence[Source], options: OpenOptions, stated: Sequence[str], count: int
) -> tuple[Sequence[Source], OpenOptions, Stream | None]:
    """Put some steps in place of the whole, with both sides in one state: a layer's error is then its own."""
    saved = {side: trace for side, source in enumerate(sources) if (trace := _open_saved(source))}
    dumped = [trace for trace in saved.values() if "stream" in trace.info.runtime]
    if len(dumped) + sum(map(is_model, sources)) < len(sources):
        return sources, options, find_stream(None, None, stated)
    model = load_traced_model(saved[0]) if 0 in saved else load_if_onnx(sources[0])
    if not dumped:
        if not (stream := find_stream(model, options.inputs, stated)):
            return sources, options, None
        assert model and options.inputs
        stream, inputs = choose_steps(stream, model, options.inputs, options.run, count)
        return sources, replace(options, inputs=inputs), stream
    recorded = Stream.of_trace(dumped[0])
    given = (
        read_stream(model, recorded.pairs, options.inputs)
        if model and options.inputs and 0 not in saved
        else recorded
    )
    if len({len(given.labels), *(len(trace.samples) for trace in dumped)}) > 1:
        return sources, options, None  # the comparison says how they differ
    stream = replace(_divide(given, count), saved=(saved.get(0), saved.get(1)))
    steps, last = _list_traced(stream), Stream.of_trace(saved.get(1, dumped[0]))
    chosen = [
        Selection(saved[side], steps, saved[side].info.topology) if side in saved else own
        for side, own in enumerate(sources)
    ]
    if model and 1 in saved:  # the reference runs again, from the candidate's states
        chosen[0] = model.path
    inputs = stream.to_inputs(
        options.inputs, lambda n: given.feed(n) | {s: last.feed(n)[s] for s in last.pairs.values()}, steps
    )
    return chosen, replace(options, inputs=inputs if any(map(is_model, chosen)) else options.inputs), stream


def _open_saved(source: Source) -> Trace | None:
    if isinstance(source, Path) and is_trace(source):
        return SavedTrace(source)
    return source if isinstance(source, SavedTrace) else None


def _divide(stream: Stream, count: int) -> Stream:
    total = len(stream.labels)
    edges = np.linspace(0, total, min(count, total) + 1).round().astype(int).tolist()
    return replace(stream, spans=[range(*ends) for ends in pairwise(edges)])


def _list_traced(stream: Stream) -> list[int]:
    return [span[len(span) // 2] for span in stream.spans]


def _is_scattered(stream: Stream, run: Run) -> bool:
    """Whether a step before it leaves most of each state's change unexplained."""
    gains = list[float]()
    for step in [step for step in _list_traced(stream) if step not in stream.starts][-_CHECKED_STEPS:]:
        before, after = stream.feed(step - 1), stream.feed(step)
        results = run(before)
        gains += [
            measure_agreement(after[name] - before[name], results[output] - before[name])
            for output, name in stream.pairs.items()
            if np.shape(results[output]) == before[name].shape == after[name].shape
            and before[name].dtype.kind == "f"
        ]
    return bool(gains) and float(np.median(gains)) < thresholds.CLEAR_DB
