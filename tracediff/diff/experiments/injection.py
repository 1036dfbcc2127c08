"""Inject the own errors of any layers into an exact float run, and score the outputs."""

import tempfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from tracediff.diff.measure import ComparisonStats
from tracediff.diff.paired_traces import PairedTraces
from tracediff.diff.result import LayerValues
from tracediff.errors import TracediffError
from tracediff.judging.padding import find_padding
from tracediff.judging.score import Score
from tracediff.numerics.masks import find_new_non_finite, find_still_masked
from tracediff.numerics.metrics import energy
from tracediff.runners.float_model import FloatModel, Injector
from tracediff.support.arrays import Array
from tracediff.support.progress import track

_MOST_HELD_VALUES = 1 << 26  # of errors; more wait in temporary files


class Injection:
    """Holds every layer's own error on some `samples`."""

    def __init__(
        self, paired: PairedTraces, model: FloatModel, stats: ComparisonStats, samples: list[int]
    ) -> None:
        self._judge, self.samples = paired.setup.judge, samples
        types = {name: layer.dtype for name, layer in stats.layers.items()}
        self.layers = [
            n for n, s in stats.layers.items() if s.own is not None and s.own[1] and s.dtype.kind == "f"
        ]
        self._injector = Injector(
            model, {name: types[name] for name in self.layers}, self._judge.tensors, types
        )
        self._errors: dict[int, dict[str, Array | Path]] = {sample: {} for sample in samples}
        self._scratch, held = tempfile.TemporaryDirectory(), 0
        wanted = set(self.layers)
        for chunk in paired.setup.chunks:
            for sample in track(samples, "Collecting errors"):
                for name in filter(wanted.__contains__, chunk):
                    values = None if sample in stats.layers[name].inherits_nan else paired.read(name, sample)
                    if values and values.replayed is not None:
                        params = paired.declared_params(name)
                        error = _error_on_exact_inputs(values, values.replayed, (params and params.step) or 0)
                        held += error.size
                        is_held = held < _MOST_HELD_VALUES and len(paired.setup.chunks) == 1
                        self._errors[sample][name] = error if is_held else self._save(error, held)
        feeds = {sample: paired.feed(sample) for sample in samples}
        self._exact = {sample: self._injector.run_exact(feed) for sample, feed in feeds.items()}
        self._padding = {sample: find_padding(feed) for sample, feed in feeds.items()}

    def run(self, layers: Collection[str], weights: Mapping[str, float] | None = None) -> dict[int, Score]:
        """Score each sample with these layers' errors, whose energies may be scaled by `weights`."""
        scores = {}
        for sample, exact in self._exact.items():
            held = self._errors[sample]
            errors = {
                name: _load(held[name], (weights or {}).get(name, 1)) for name in layers if name in held
            }
            with suppress(TracediffError):  # the errors drove an index or a shape out of range
                damaged = self._injector.run_with_errors(exact, errors)
                scores[sample] = self._judge.score(exact, damaged, self._padding[sample])
        return scores

    def close(self) -> None:
        self._scratch.cleanup()

    def _save(self, error: Array, number: int) -> Path:
        np.save(path := Path(self._scratch.name, f"{number}-{error.size}.npy"), error)
        return path


def _load(held: Array | Path, weight: float) -> Array:
    error = np.load(held) if isinstance(held, Path) else held
    return error if weight == 1 else np.asarray(error * error.dtype.type(weight**0.5))


def _error_on_exact_inputs(values: LayerValues, expected: Array, step: float) -> Array:
    """The own error that the layer would have made without the error that it inherited.

    Where it clips, the reference is clipped in its place. Otherwise a layer would be blamed for clipping wild
    inputs, or for clipping values that the next activation discards anyway.
    """
    reference, actual = values.reference, values.unscaled.astype(values.reference.dtype, copy=False)
    error = np.where(actual == expected, 0, actual - expected)
    masked = find_still_masked(reference, actual)
    low, high = actual.min(initial=np.inf), actual.max(initial=-np.inf)
    if not np.isfinite([low, high]).all():
        error = np.where(find_new_non_finite(reference, actual), actual, np.nan_to_num(error))
    else:
        error[masked | np.isnan(expected)] = 0
        floor, ceiling = (expected < low) & (actual == low), (expected > high) & (actual == high)
        elsewhere = max(_mean_square(error[~(floor | ceiling)]), step**2 / 12)
        # Rounding also leaves values just beyond the extremes, as in a layer that reads clipped ones.
        clips_low, clips_high = (
            low < high and np.count_nonzero(end) > 1 and _mean_square(error[end]) > 9 * elsewhere
            for end in (floor, ceiling)
        )
        error[(floor & clips_low) | (ceiling & clips_high)] = 0
        swelling = energy(expected) / (energy(reference) or np.inf)
        if 2 < swelling < np.inf:
            error /= swelling**0.5
        clipped = reference.clip(low if clips_low else -np.inf, high if clips_high else np.inf)
        error += np.nan_to_num(clipped - reference)
    error[masked] = 0
    return error


def _mean_square(errors: Array) -> float:
    return energy(errors) / (int(np.count_nonzero(errors)) or 1)
