"""Open sources that run in a loop: find their stream, and choose the steps of it to trace."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from tracediff.backends.live import LiveTrace, measure_agreement
from tracediff.backends.options import RunOptions, plain_options
from tracediff.backends.session import Run, Session
from tracediff.backends.stream import NO_STATE, Feedback, Stream, pair_state, read_stream
from tracediff.backends.table import Runnable, find_native_runner, load_runnable
from tracediff.base import thresholds
from tracediff.base.errors import TracediffError, collect_warnings, merge_warnings, warn
from tracediff.base.metrics import SNR_LIMIT_DB
from tracediff.data.inputs.samples import Inputs
from tracediff.data.traces.folder import SavedTrace, is_trace
from tracediff.data.traces.trace import Selection, Trace
from tracediff.graph.mapped_weights import load_mapped
from tracediff.graph.model import Model
from tracediff.sources import OpenOptions, Source, is_model, load_traced_model, open_model


def find_stream(
    model: Runnable | None, inputs: Inputs | None, stated: Sequence[str], options: RunOptions
) -> Stream | None:
    """Give None for a model without state, and for recorded steps that do not follow one another."""
    if not isinstance(model, Model) or inputs is None:
        if stated and stated[0].lower() != NO_STATE:
            raise TracediffError(
                "--state needs an ONNX model to run, and its inputs. Give those, or leave it out."
            )
        return None
    if not (pairs := pair_state(model, stated)):
        return None
    stream = read_stream(model, pairs, inputs)
    if stream.has_states and not stated:
        with suppress(TracediffError):  # a model for a device may not run on the CPU
            return _split_at_gaps(stream, _compile_on_cpu(model, options))
    return stream


def _split_at_gaps(stream: Stream, run: Run) -> Stream | None:
    """Start a stream at each recorded state that does not follow from the step before. None if most do not."""
    fits = {
        step: _measure_fit(stream, step, run)
        for step in range(len(stream.labels))
        if step not in stream.starts
    }
    gaps = {
        step
        for step, (state_db, change_db) in fits.items()
        if state_db < thresholds.NEGLIGIBLE_DB and change_db < thresholds.CLEAR_DB
    }
    if 2 * len(gaps) > len(fits):
        warn(
            "scattered-steps",
            "The samples' states show that they do not follow one another, so each was run by itself, from its own "
            "state. To see whether errors build up, give consecutive steps.",
        )
        return None
    # In a recording of another model, such as the quantized one, its error would pass for gaps.
    is_exact = 2 * sum(state_db >= thresholds.FLOAT_NOISE_DB for state_db, _ in fits.values()) >= len(fits)
    return replace(stream, starts={*stream.starts, *gaps}) if is_exact else stream


def _measure_fit(stream: Stream, step: int, run: Run) -> tuple[float, float]:
    """Measure in dB how well the step before explains this one's states, and their change, for the median state."""
    before, after = stream.feed(step - 1), stream.feed(step)
    results = run(before)
    fits = [
        (
            measure_agreement(after[name], results[output]),
            measure_agreement(after[name] - before[name], results[output] - before[name]),
        )
        for output, name in stream.pairs.items()
        if np.shape(results[output]) == before[name].shape == after[name].shape
        and before[name].dtype.kind == "f"
    ]
    state_db, change_db = np.median(fits or [(SNR_LIMIT_DB, SNR_LIMIT_DB)], axis=0)
    return state_db, change_db


def _compile_on_cpu(model: Model, options: RunOptions) -> Run:
    return Session(model, plain_options(options, options.opt_level)).run


def open_to_dump(
    path: Path, encodings: Path | None, inputs: Inputs, options: RunOptions, stated: Sequence[str]
) -> LiveTrace:
    """Open one model. With state, it traces every step of the stream as the model itself runs it."""
    model = load_runnable(path)
    open_on = partial(open_model, model, encodings, run=options)
    with collect_warnings() as warnings:
        stream = find_stream(model, inputs, stated, options)
    inputs = replace(inputs, warnings=merge_warnings(inputs.warnings, warnings))
    if stream is None:
        return open_on(inputs)
    feedback = Feedback(stream, open_on(stream.to_inputs(inputs, stream.feed, [0])).compile([]))
    trace = open_on(stream.to_inputs(inputs, feedback.feed, range(len(stream.labels))))
    trace.info = replace(trace.info, runtime=trace.info.runtime | {"stream": stream.to_record()})
    return trace


def choose_steps(
    stream: Stream, model: Model, inputs: Inputs, options: RunOptions, count: int
) -> tuple[Stream, Inputs]:
    """Choose `count` steps from all over the stream, each with the state that the reference has there."""
    stream = _divide(stream, count)
    feed = stream.feed if stream.has_states else Feedback(stream, _compile_on_cpu(model, options)).feed
    feeds = {step: feed(step) for step in _list_traced(stream)}
    return stream, stream.to_inputs(inputs, feeds.__getitem__, list(feeds))


def open_stream(
    sources: Sequence[Source], options: OpenOptions, stated: Sequence[str], count: int
) -> tuple[Sequence[Source], OpenOptions, Stream | None]:
    """Put some steps in place of the whole, with both sides in one state: a layer's error is then its own."""
    saved = {side: trace for side, source in enumerate(sources) if (trace := _open_saved(source))}
    dumped = [trace for trace in saved.values() if "stream" in trace.info.runtime]
    if len(dumped) + sum(map(is_model, sources)) < len(sources):
        return sources, options, find_stream(None, None, stated, options.run)
    model = load_traced_model(saved[0]) if 0 in saved else None
    if isinstance(path := sources[0], Path) and is_model(path) and not find_native_runner(path):
        sources = [model := load_mapped(path), *sources[1:]]
    if not dumped:
        if not (stream := find_stream(model, options.inputs, stated, options.run)):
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
        chosen[0] = model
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
