"""Run both sides through a whole stream, each with its own state, and judge what comes out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tracediff.backends.live import LiveTrace
from tracediff.backends.session import Run
from tracediff.backends.stream import Feedback, Stream
from tracediff.base.arrays import Array, Tensors, is_numeric
from tracediff.base.layout import align_to_shape
from tracediff.base.metrics import ErrorSums, measure
from tracediff.base.progress import track
from tracediff.data.traces.trace import Trace
from tracediff.judging.judge import Judge
from tracediff.judging.padding import Padding
from tracediff.judging.score import Score, pool
from tracediff.measure.paired_traces import PairedTraces
from tracediff.measure.setup import ComparisonSetup

ReadStep = Callable[[int], Tensors]

_JOINED_STEPS = 32  # judged at once, for speed; and one silent frame is no sample of its own


@dataclass(frozen=True)
class StreamStats:
    stream: Stream
    # By runs of steps, which are short at the start, where most streams part.
    scores: dict[range, Score]
    single_scores: dict[range, Score]  # with both sides in the same state; none if neither can be run
    outputs: dict[str, ErrorSums]


def measure_stream(paired: PairedTraces, stream: Stream) -> StreamStats:
    setup, stats = paired.setup, StreamStats(stream, {}, {}, {})
    runs = [_compile(paired, side) for side in (0, 1)]
    sides = [open_side(paired, stream, side, runs[side]) for side in (0, 1)]
    follower = 0 if stream.saved[1] else 1  # which is also run from the other's states
    early = (2**power for power in range(len(stream.spans[0]).bit_length()))
    edges = sorted({*early, *(span.start for span in stream.spans), len(stream.labels)})
    for span in track([range(*ends) for ends in pairwise(edges)], "Running the stream"):
        for steps in _split(span):
            walks = [[(side.feed(step), side.run(step)) for step in steps] for side in sides]
            both = [[results for _, results in walk] for walk in walks]
            stats.scores[span] = stats.scores.get(span, Score()) + _score(setup.judge, stream, steps, *both)
            first, second = map(_join, both)
            outputs = first.keys() & second.keys() & set(setup.topology.outputs)
            for name in (name for name in outputs if first[name].shape == second[name].shape):
                sums = measure(first[name], second[name], setup.channel_axis(name, first[name]))
                stats.outputs[name] = stats.outputs[name] + sums if name in stats.outputs else sums
            if run := runs[follower]:
                both[follower] = [run(feed) for feed, _ in walks[1 - follower]]
                single = _score(replace(setup.judge, user_metric=None), stream, steps, *both)
                stats.single_scores[span] = stats.single_scores.get(span, Score()) + single
    return stats


def score_span(judge: Judge, stream: Stream, span: range, reference: ReadStep, candidate: ReadStep) -> Score:
    runs = ((steps, list(map(reference, steps)), list(map(candidate, steps))) for steps in _split(span))
    return pool(_score(judge, stream, *run) for run in runs)


class Side(NamedTuple):
    """One side's way through the stream, under the reference's names."""

    feed: ReadStep
    run: ReadStep  # gives the judged tensors and the states


def open_side(paired: PairedTraces, stream: Stream, side: int, run: Run | None = None) -> Side:
    if saved := stream.saved[side]:
        read = saved.reader([own for own in _list_names(paired.setup, side).values() if own in saved.names])
        return Side(Stream.of_trace(saved).feed, lambda step: _rename(paired.setup, side, saved, read(step)))
    run = run or _compile(paired, side)
    assert run
    feedback = Feedback(stream, run)
    return Side(feedback.feed, feedback.run)


def _compile(paired: PairedTraces, side: int) -> Run | None:
    trace = paired.sides.candidate if side else paired.sides.reference
    if not isinstance(trace, LiveTrace):
        return None
    run = trace.compile([own for own in _list_names(paired.setup, side).values() if own in trace.names])
    return lambda feed: _rename(paired.setup, side, trace, run(trace.convert(feed)))


def _list_names(setup: ComparisonSetup, side: int) -> dict[str, str]:
    pairs = (setup.pairs[name] for name in setup.judged_tensors if name in setup.types)
    return {pair.tensor: pair.candidate_label if side else pair.reference_tensor for pair in pairs}


def _rename(setup: ComparisonSetup, side: int, trace: Trace, results: Tensors) -> Tensors:
    real = {
        name: trace.real(own, results[own])
        for name, own in _list_names(setup, side).items()
        if own in results
    }
    for name in setup.reshaped.intersection(real) if side else ():
        aligned = align_to_shape(real[name], setup.shapes[name], setup.orders.get(name))
        real[name] = real[name] if aligned is None else aligned
    return real


def _split(span: range) -> list[range]:
    return [span[at : at + _JOINED_STEPS] for at in range(0, len(span), _JOINED_STEPS)]


def _score(judge: Judge, stream: Stream, steps: range, ours: list[Tensors], theirs: list[Tensors]) -> Score:
    """A state is judged by what it does to later steps, and an output as it is read, since the steps are many."""
    judged = {metric.tensor for metric in judge.metrics if metric.tensor in metric.outputs}
    earlier = {metric.tensor for metric in judge.metrics if judged.issuperset(metric.outputs)} - judged
    skipped = earlier.union(stream.pairs).difference(judge.judged)
    sides = [[{n: v for n, v in own.items() if n not in skipped} for own in side] for side in (ours, theirs)]
    joined = [_join(side) for side in sides]
    if judge.detections or any(own.keys() != side[0].keys() for own, side in zip(joined, sides, strict=True)):
        score = pool(judge.score(first, second, Padding()) for first, second in zip(*sides, strict=True))
    else:
        score = judge.score(joined[0], joined[1], Padding())
    labels = (stream.labels[step] for step in steps)
    return score + pool(judge.score_task(*own) for own in zip(ours, theirs, labels, strict=True))


def _join(steps: Sequence[Tensors]) -> Tensors:
    """Make a batch of the steps. Tensors whose shape varies are left out."""
    columns = {
        name: [step[name] for step in steps] for name, values in steps[0].items() if is_numeric(values)
    }
    return {
        name: np.concatenate(list(map(np.atleast_1d, own))) for name, own in columns.items() if _is_even(own)
    }


def _is_even(arrays: Sequence[Array]) -> bool:
    return len({values.shape for values in arrays}) == 1
