"""Fit a value to the model's input: check it, convert its shape and type, or split a stack into samples."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tracediff.base.arrays import Array, Shape, Tensors, shape_text
from tracediff.base.errors import TracediffError, first_few, warn
from tracediff.base.resources import MOST_SAMPLES
from tracediff.graph.model import InputSpec

# Small rows, as of a table, stay together in runs: each by itself would be slow, and tell little.
_VALUES_IN_A_RUN = 1024
_FEWEST_RUNS = 64


def fit_to_input(value: Any, spec: InputSpec, label: str) -> Any:
    """Convert `value` for the input. Only a batch axis is added, and a type changes only within its kind."""
    if spec.dtype is None:
        return value
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:  # ragged lists, or a torch tensor on a GPU
        raise TracediffError(
            f"Sample {label} has no array for {spec} ({error}). Give a NumPy array."
        ) from error
    check_shape(array.shape, spec, label)
    with np.errstate(all="ignore"):
        if not _can_convert(array, spec.dtype):
            raise TracediffError(
                f"Wrong dtype: the model's input is {spec}, but sample {label} is {array.dtype}, "
                f"{shape_text(array.shape)}. Save it as {spec.dtype}, preprocessed as the model expects."
            )
        converted = array.astype(spec.dtype, order="C", copy=False)
    if array.dtype == np.float64 and spec.dtype != np.float64 and hasattr(value, "dtype"):
        warn("input-cast", f"The float64 values for {spec} were rounded to its type.")
    if array.dtype.kind == "f" and converted is not array and (np.isinf(converted) > np.isinf(array)).any():
        warn("input-overflow", f"Some values for {spec} are too large for its type, and became infinite.")
    return converted.reshape(_add_batch_axis(array.shape, spec))


def fit_layout(value: Any, spec: InputSpec) -> Any:
    """Move another model's input from NHWC to NCHW, if it fits only so."""
    if not isinstance(value, np.ndarray) or value.ndim < 3 or fits_input(value.shape, spec):
        return value
    moved = np.moveaxis(value, -1, 1)
    return moved if fits_input(moved.shape, spec) else value


def fits_input(shape: Shape, spec: InputSpec) -> bool:
    """Whether an array of this shape is one sample for the input, with or without its batch axis."""
    if spec.shape is None:
        return True
    shape = _add_batch_axis(shape, spec)
    return len(shape) == len(spec.shape) and all(
        b in (a, None) for a, b in zip(shape, spec.shape, strict=True)
    )


def is_stack(shape: Shape, spec: InputSpec) -> bool:
    """Whether each row of such an array is a sample for the input."""
    # For an input of open length, Nx1 is more likely one sample transposed.
    is_column = len(shape) > 1 and math.prod(shape[1:]) == 1 and None in (spec.shape or ())[1:]
    return bool(shape) and fits_input(shape[1:], spec) and not is_column


def check_shape(shape: Shape, spec: InputSpec, label: str) -> None:
    if fits_input(shape, spec):
        return
    transposed = (*shape[:-3], *shape[-1:], *shape[-3:-1])
    if len(shape) >= 3 and (fits_input(transposed, spec) or is_stack(transposed, spec)):
        hint = "It looks like NHWC: transpose it to NCHW."
    elif is_stack(shape, spec):
        hint = "If it is a stack of samples, give them one by one."
    else:
        hint = "Save it in the model's shape."
    raise TracediffError(
        f"Wrong shape: the model's input is {spec}, but sample {label} is {shape_text(shape)}. {hint}"
    )


def _add_batch_axis(shape: Shape, spec: InputSpec) -> Shape:
    lacks_batch = spec.shape and len(shape) == len(spec.shape) - 1 and spec.shape[0] in (1, None)
    return (1, *shape) if lacks_batch else shape


def _can_convert(array: Array, dtype: np.dtype) -> bool:
    if array.dtype == dtype:
        return True
    if dtype.kind == "O":
        return array.dtype.kind in "US"
    if array.dtype.kind in "iub":
        is_integer = dtype.kind in "iub" or "int" in dtype.name
        return is_integer and np.array_equal(array.astype(dtype).astype(array.dtype), array)
    return "float" in array.dtype.name and "float" in dtype.name


@dataclass(frozen=True)
class Row:
    """One sample of a stack; or, for a model of open batch size, a run of its rows."""

    path: Path
    index: int | slice
    count: int
    load_stack: Callable[[Path, tuple[InputSpec, ...]], Tensors]  # cached, and shared among the rows

    def load(self, specs: Sequence[InputSpec]) -> Tensors:
        """Load this row. An array that is not stacked, such as a setting, serves every row."""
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
        listed = first_few(f"{count} for {spec.name}" for spec, count in rows.items())
        raise TracediffError(
            f"In {label}, the inputs have different numbers of samples: {listed}. Give each as many."
        )
    count = next(iter(counts), expected if expected in rows.values() else None)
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
