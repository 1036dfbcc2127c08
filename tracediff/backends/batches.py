"""Split a batch into samples where it is too large for memory, or where more samples are needed."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tracediff.backends.live import LiveTrace, measure_agreement
from tracediff.base import thresholds
from tracediff.base.arrays import Tensors
from tracediff.base.errors import TracediffError, first_few, warn
from tracediff.base.memory import find_budget
from tracediff.data.inputs.samples import Inputs
from tracediff.graph.model import InputSpec

_BYTES_OF_A_VALUE = 32  # on both sides, in their runtimes and in the copies that are measured


def split_batches(
    inputs: Inputs,
    sides: Sequence[Sequence[InputSpec]],
    open_first: Callable[[Inputs], LiveTrace],
    max_memory: int | None,
    fewest: int = 1,
) -> Inputs:
    """Split batches if there are under `fewest` samples, or if one tensor of a batch would exceed the memory.

    `sides` are each model's inputs. The result is `inputs` itself if nothing is split.
    """
    if not all(any(spec.has_open_batch for spec in specs) for specs in sides):
        return inputs
    split = inputs.split_batches(sides[0])
    if len(split) == len(inputs):
        return inputs
    if inputs.expected:  # the other side is a trace, which may have been split like this
        return split if len(split) == inputs.expected else inputs
    trace, batches = open_first(split), first_few(inputs.labels, 3)
    try:
        size = max(trace.sizes().values(), default=0) * _BYTES_OF_A_VALUE * len(split) / len(inputs)
        if len(inputs) >= fewest and size <= find_budget(max_memory):
            return inputs
        can_split = _keeps_rows_apart(trace, inputs.feed(0, sides[0]))
    except TracediffError:  # it runs only on the whole
        return inputs
    reason = "to hold some out" if len(inputs) < fewest else "to keep within memory"
    if can_split:
        warn("split-batch", f"The rows of {batches} were taken as {len(split):,} samples, {reason}.")
        return split
    warn(
        "whole-batch",
        f"The rows of {batches} could not be split {reason}, since in this model they affect each other. "
        "Give several smaller batches, in files of their own or stacked along a new first axis.",
    )
    return inputs


def _keeps_rows_apart(trace: LiveTrace, whole: Tensors) -> bool:
    """Test that two samples give the same outputs together as apart. An open first axis may also be time."""
    run, feeds = trace.compile(None), [trace.feed(0), trace.feed(1)]
    stacked = [name for name, values in whole.items() if np.shape(values) != np.shape(feeds[0][name])]
    try:
        together = run(feeds[0] | _join(feeds, stacked))
        apart = _join(list(map(run, feeds)), together)
    except ValueError:  # an output has no rows
        return False
    return all(measure_agreement(together[name], apart[name]) >= thresholds.FLOAT_NOISE_DB for name in apart)


def _join(runs: Sequence[Tensors], names: Iterable[str]) -> Tensors:
    return {name: np.concatenate([run[name] for run in runs]) for name in names}
