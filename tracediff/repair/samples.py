"""Divide the samples between the search and the reported figures, and say how far so few can be trusted."""

import hashlib
import math
import statistics
from collections.abc import Callable, Sequence

import numpy as np

from tracediff.backends.stream import Stream
from tracediff.base.arrays import Tensors, is_numeric
from tracediff.base.errors import first_few, pluralize, warn
from tracediff.base.metrics import Z, find_student_t
from tracediff.data.inputs.samples import Inputs
from tracediff.experiments.experiment import Trial
from tracediff.experiments.stream import choose_tried_spans
from tracediff.graph.model import InputSpec
from tracediff.judging.agreement import find_wilson_range
from tracediff.judging.score import Score, pool
from tracediff.measure.paired_traces import PairedTraces

Interval = tuple[float, float]

ENOUGH_SAMPLES = 16
FEW_VALUES = 512  # in all samples' outputs; more give an SNR within half a decibel

_MOST_SEARCH_SAMPLES, _MOST_FOLDS = 32, 32
_WIDER = 4
_COUNTED = ("label", "token", "detection", "peak")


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


def find_features(paired: PairedTraces, sample_count: int) -> list[str]:
    """Find the last tensor before each output that is much wider than it, such as a classifier's pooled features."""
    setup = paired.setup

    def count_values(name: str) -> int:
        return paired.load(name, 0).read_stored(name)[0].size

    judged = [name for name in setup.judge.tensors if name in setup.types]
    if (count := sum(map(count_values, judged))) * sample_count >= FEW_VALUES:
        return []
    real = {name for name, types in setup.types.items() if types[1].kind == "f"} & setup.cuts
    found = []
    for name in judged:
        while len(sources := real.intersection(setup.sources[name])) == 1:
            (name,) = sources
            is_comparable = name not in {*setup.rescaled, *setup.reshaped, *setup.topology.inputs}
            if is_comparable and count_values(name) >= _WIDER * count:
                found.append(name)
                break
    return list(dict.fromkeys(found))


def find_snr_range(trial: Trial) -> Interval | None:
    return _find_range(trial, lambda score: score.snr_db)


def find_agreement_range(trial: Trial) -> Interval | None:
    agreement = trial.score.agreement
    if agreement is None or agreement.value is None:
        return None
    ends = list(_find_range(trial, lambda score: score.agreement_value or 0) or ())
    if agreement.unit in _COUNTED:  # that none of a few changed does not show that none will
        ends += find_wilson_range(agreement.value, agreement.count, Z)
    return (max(min(ends), min(agreement.value, 0)), min(max(ends), 1)) if ends else None


def _find_range(trial: Trial, read: Callable[[Score], float]) -> Interval | None:
    """Find where the figure for all such inputs lies, by leaving out one sample at a time."""
    scores = [record.score for record in trial.records.values()]
    if (count := min(len(scores), _MOST_FOLDS)) < 2:
        return None
    folds = [pool(scores[start::count]) for start in range(count)]
    figures = [read(pool(folds[:at] + folds[at + 1 :])) for at in range(count)]
    margin = find_student_t(count) * math.sqrt((count - 1) * statistics.pvariance(figures))
    return read(trial.score) - margin, read(trial.score) + margin
