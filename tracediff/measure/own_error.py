"""Each layer's own error, as an injection adds it to an exact run."""

import numpy as np

from tracediff.base.arrays import Array, Kept
from tracediff.base.masks import find_new_non_finite, find_still_masked, may_hold_mask
from tracediff.base.metrics import energy
from tracediff.measure.sample_chunk import LayerValues, SampleChunk

_NEARLY_ALL = 0.999  # of a value, since another run of the reference may differ in the last digits


def keep_own_errors(chunk: SampleChunk) -> dict[str, Kept]:
    return {name: kept for name, kept in chunk.map(_keep_own_error).items() if kept}


def _keep_own_error(chunk: SampleChunk, tensor: str) -> Kept | None:
    values = chunk.read_layer(tensor)
    if values is None or values.replayed is None or values.reference.dtype.kind != "f":
        return None
    params = chunk.sides.declared_params(chunk.setup.pairs[tensor])
    error = _find_error_on_exact_inputs(
        values, values.replayed, (params and params.step) or 0, chunk.setup.can_mask
    )
    return chunk.spool.keep(error) if error.any() else None


def _find_error_on_exact_inputs(values: LayerValues, expected: Array, step: float, can_mask: bool) -> Array:
    """The own error that the layer would have made without the error that it inherited."""
    reference, actual = values.reference, values.unscaled.astype(values.reference.dtype, copy=False)
    error = np.asarray(actual - expected, order="C")
    low, high = actual.min(initial=np.inf), actual.max(initial=-np.inf)
    masked = find_still_masked(reference, actual) if can_mask and may_hold_mask(reference) else False
    if not np.isfinite([low, high]).all():
        error = np.where(find_new_non_finite(reference, actual), actual, np.nan_to_num(error))
    else:
        error[masked], is_positive = 0, low >= 0 and reference.min() >= 0
        if np.isnan(signal := energy(expected)):
            error[np.isnan(expected)] = 0
        low, high = _remove_clipping(error, expected, actual, (low, high), step)
        if 2 < (swelling := signal / (energy(reference) or np.inf)) < np.inf:
            error /= swelling**0.5
        # Otherwise it would be blamed for clipping wild inputs, or values that the next activation discards.
        if np.isfinite([low, high]).any():
            beyond = (reference < low) | (reference > high)
            error[beyond] += np.nan_to_num(reference[beyond].clip(low, high) - reference[beyond])
        if is_positive:  # or a Sqrt or a Log after it would give a NaN that the candidate cannot give
            np.maximum(error, -_NEARLY_ALL * reference, out=error)
    error[masked] = 0
    return error


def _remove_clipping(
    error: Array, expected: Array, actual: Array, ends: tuple[float, float], step: float
) -> tuple[float, float]:
    """Zero the error at those of the values' `ends` that clip. Return them, and infinity for one that does not."""
    (low, high), flat = ends, error.reshape(-1)
    floor, ceiling = np.flatnonzero(expected < low), np.flatnonzero(expected > high)
    floor, ceiling = floor[actual.flat[floor] == low], ceiling[actual.flat[ceiling] == high]
    limits, held = [-np.inf, np.inf], [flat[floor], flat[ceiling]]
    # Rounding also leaves values just beyond the extremes, as in a layer that reads clipped ones.
    suspects = [low < high and errors.size > 1 and _mean_square(errors) > 9 * step**2 / 12 for errors in held]
    if any(suspects):
        flat[floor] = flat[ceiling] = 0
        elsewhere = _mean_square(flat)
        for side, places in enumerate((floor, ceiling)):
            if suspects[side] and _mean_square(held[side]) > 9 * elsewhere:
                limits[side] = ends[side]
            else:
                flat[places] = held[side]
    return limits[0], limits[1]


def _mean_square(errors: Array) -> float:
    return energy(errors) / (int(np.count_nonzero(errors != 0)) or 1)
