"""The faults that one trace shows by itself: NaN, and outputs that quantization left with too few levels."""

from collections.abc import Iterator, Mapping

import numpy as np

from tracediff.base.arrays import Array
from tracediff.base.errors import pluralize
from tracediff.data.traces.statistics import TensorStats
from tracediff.data.traces.trace import Trace
from tracediff.diagnosis.checks.result import WARNING, Finding
from tracediff.graph.ops import MOVES, SELECTIONS

FEW_LEVELS = 64  # a quarter of what 8 bits offer
_LEAST_VALUES, _MORE_THAN_LOGITS = 128, 4096  # in one sample
_MAKE_LABELS = SELECTIONS | {"Equal", "Greater", "Less", "OneHot"}
_NAN_ADVICE = "Look at what that layer reads: an infinity, a zero divisor, or a float16 overflow gives NaN."
_COARSE_ADVICE = (
    "That is quantization: a smooth slope cannot come out finer than the step. Either the range was calibrated "
    "far wider than these values, or the input is not normalised as it was in calibration. Check the input "
    "first; then calibrate on data like this, clip outliers, or give the last layers 16 bits."
)


def find_first_nan(trace: Trace, statistics: Mapping[str, TensorStats]) -> Iterator[Finding]:
    """Report the first tensor with NaN. Infinity is left to the table, since masks hold it on purpose."""
    if broken := [name for name, found in statistics.items() if found.nans]:
        first = "first" if trace.info.topology else "first listed"
        evidence = f"NaN is in {pluralize(len(broken), 'tensor')}, and {broken[0]} is the {first}."
        yield Finding("overflow", WARNING, _name_node(trace, broken[0]), broken[0], evidence, _NAN_ADVICE)


def find_coarse_outputs(
    trace: Trace, statistics: Mapping[str, TensorStats], steps: Mapping[str, float | None]
) -> Iterator[Finding]:
    """Report the outputs among `steps` that have few levels. With no graph, any tensor may be an output."""
    topology = trace.info.topology
    for name in (name for name in steps if not topology or name in topology.outputs):
        found, step = statistics[name], steps[name]
        is_output = bool(topology) or len(steps) == 1 or name.lower().startswith("out")
        if step and found.levels is not None and _is_coarse(trace, name, found, step, is_output):
            evidence = (
                f"{name} takes only {found.levels.size} levels, a step of {step:.4g} apart, from {found.low:.4g} to "
                f"{found.high:.4g}, so it comes out as a staircase."
            )
            yield Finding("coarse", WARNING, _name_node(trace, name), name, evidence, _COARSE_ADVICE)


def _name_node(trace: Trace, tensor: str) -> str | None:
    node = trace.info.topology.producers.get(tensor) if trace.info.topology else None
    return (node.name or None) if node else None


def _is_coarse(trace: Trace, name: str, found: TensorStats, step: float, is_output: bool) -> bool:
    """Whether a tensor has few levels and is no mask or label. If not surely an output map, it must be smooth."""
    size, topology = np.prod(found.shape), trace.info.topology
    if found.levels is None or not 2 <= found.levels.size <= FEW_LEVELS or size < _LEAST_VALUES:
        return False
    source = topology.op(topology.origin(name, MOVES | {"Cast"})) if topology else None
    if found.dtype in ("bool", "int64") or source in _MAKE_LABELS:
        return False
    is_mask = found.levels.size == 2 and found.low == 0
    if is_mask or found.zeros > 0.9 * found.count:  # the second are scores that are almost all zero
        return False
    is_map = sum(length >= 8 for length in found.shape) >= 2 or size > _MORE_THAN_LOGITS
    could_be_labels = found.holds_whole_numbers() and found.low >= 0 and name not in trace.info.quantizations
    if is_output and is_map and not could_be_labels:
        return True
    too_few = could_be_labels and found.levels.size < 4
    return not too_few and _is_smooth(trace.real(name, trace.read(name)), step)


def _is_smooth(values: Array, step: float) -> bool:
    """Whether neighbours are mostly equal or one step apart. Labels and logits jump by any amount."""
    jumps = np.abs(np.diff(values.astype(np.float64).ravel())) / step
    changes = jumps[jumps > 0.5]
    # In a flat file, the jump at the end of each row cannot be told from any other.
    return bool(0 < changes.size <= jumps.size * 0.6 and np.mean(changes < 1.5) >= 0.7)
