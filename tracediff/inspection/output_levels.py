"""Find outputs that quantization left with too few levels, as opposed to labels and masks."""

import numpy as np

from tracediff.checks.result import WARNING, Finding
from tracediff.graph.ops import MOVES, SELECTIONS
from tracediff.support.arrays import Array
from tracediff.traces.statistics import TensorStats
from tracediff.traces.trace import Trace

FEW_LEVELS = 64  # a quarter of what 8 bits offer
_LEAST_VALUES, _MORE_THAN_LOGITS = 128, 4096  # in one sample
_MAKE_LABELS = SELECTIONS | {"Equal", "Greater", "Less", "OneHot"}
_ADVICE = (
    "That is quantization: a smooth slope cannot come out finer than the step. Either the range was calibrated "
    "far wider than these values, or the input is not normalised as it was in calibration. Check the input "
    "first; then calibrate on data like this, clip outliers, or give the last layers 16 bits."
)


def find_few_levels(
    trace: Trace, name: str, found: TensorStats, step: float | None, is_output: bool
) -> Finding | None:
    """Report a tensor with few levels. Unless it is surely an output map, it must also change in single steps."""
    size, topology = np.prod(found.shape), trace.info.topology
    if not step or found.levels is None or not 2 <= found.levels.size <= FEW_LEVELS or size < _LEAST_VALUES:
        return None
    source = topology.op(topology.origin(name, MOVES | {"Cast"})) if topology else None
    if found.dtype in ("bool", "int64") or source in _MAKE_LABELS:
        return None
    is_mask = found.levels.size == 2 and found.low == 0
    if is_mask or found.zeros > 0.9 * found.count:  # the second are scores that are almost all zero
        return None
    is_map = sum(length >= 8 for length in found.shape) >= 2 or size > _MORE_THAN_LOGITS
    could_be_labels = found.holds_whole_numbers() and found.low >= 0 and name not in trace.info.quantizations
    if not (is_output and is_map) or could_be_labels:
        too_few = could_be_labels and found.levels.size < 4
        if too_few or not _looks_like_stairs(trace.real(name, trace.read(name)), step):
            return None
    evidence = (
        f"{name} takes only {found.levels.size} levels, a step of {step:.4g} apart, from {found.low:.4g} to "
        f"{found.high:.4g}, so it comes out as a staircase."
    )
    node = topology.producers.get(name) if topology else None
    return Finding("coarse", WARNING, (node.name or None) if node else None, name, evidence, _ADVICE)


def _looks_like_stairs(values: Array, step: float) -> bool:
    """Whether neighbours are mostly equal or one step apart. Labels and logits jump by any amount."""
    jumps = np.abs(np.diff(values.astype(np.float64).ravel())) / step
    changes = jumps[jumps > 0.5]
    # In a flat file, the jump at the end of each row cannot be told from any other.
    return bool(0 < changes.size <= jumps.size * 0.6 and np.mean(changes < 1.5) >= 0.7)
