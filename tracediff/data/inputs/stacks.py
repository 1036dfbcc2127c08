"""A .npy or .npz file that holds several samples along its first axis."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tracediff.base.arrays import Shape, Tensors
from tracediff.base.errors import TracediffError, first_few
from tracediff.base.limits import MOST_SAMPLES
from tracediff.data.inputs.fit import fits_input, is_stack
from tracediff.graph.model import InputSpec

# Small rows, as of a table, stay together in runs: each by itself would be slow, and tell little.
_VALUES_IN_A_RUN = 1024
_FEWEST_RUNS = 64


@dataclass(frozen=True)
class Row:
    """One sample of a stack; or, for a model of open batch size, a run of its rows."""

    path: Path
    index: int | slice
    count: int
    load_stack: Callable[[Path, tuple[InputSpec, ...]], Tensors]  # cached, and shared among the rows

    def load(self, specs: Sequence[InputSpec]) -> Tensors:
        """An array that is not stacked, such as a setting, serves every row."""
        values = dict(self.load_stack(self.path, tuple(specs)))
        for spec in specs:
            array = values[spec.name]
            is_stacked = array.shape[:1] == (self.count,) and is_stack(array.shape, spec)
            values[spec.name] = (array[self.index, ...] if is_stacked else array).copy()
        return values


def count_rows(shapes: Mapping[InputSpec, Shape], label: str, expected: int | None) -> int | None:
    """Count the samples in arrays of these shapes. None if the model takes them whole, as one sample.

    A model with an open batch size can take them either way. They are then split only if `expected` rows are there.
    """
    rows = {spec: shape[0] for spec, shape in shapes.items() if is_stack(shape, spec)}
    counts = {count for spec, count in rows.items() if not fits_input(shapes[spec], spec)}
    if len(counts) > 1:
        found = first_few(f"{count} for {spec.name}" for spec, count in rows.items())
        raise TracediffError(
            f"In {label}, the inputs have different numbers of samples: {found}. Give each as many."
        )
    count = counts.pop() if counts else expected if expected in rows.values() else None
    if count is not None and not 0 < count <= MOST_SAMPLES:
        raise TracediffError(
            f"{label} holds {count:,} samples. Give at least one, and at most {MOST_SAMPLES:,}."
        )
    return count


def divide_batch(shapes: Mapping[InputSpec, Shape]) -> tuple[int, list[slice]]:
    """Count the rows of a batch in arrays of these shapes, and divide them into samples. No batch gives none."""
    batched = [shape for spec, shape in shapes.items() if spec.has_open_batch and is_stack(shape, spec)]
    count = max((shape[0] for shape in batched), default=0)
    if count < 2:
        return count, []
    row_size = max(sum(math.prod(shape[1:]) for shape in batched), 1)
    step = max(min(count // _FEWEST_RUNS, _VALUES_IN_A_RUN // row_size), math.ceil(count / MOST_SAMPLES))
    return count, [slice(start, min(start + step, count)) for start in range(0, count, step)]
