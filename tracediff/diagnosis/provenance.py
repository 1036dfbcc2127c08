"""How each side was made, and where that differs."""

from typing import Any

import numpy as np

from tracediff.base.arrays import Array, is_numeric
from tracediff.base.errors import first_few, warn
from tracediff.base.paths import name_folder
from tracediff.data.preprocessing.same_input import is_same_feed
from tracediff.data.traces.trace import Trace, TraceInfo


def describe(info: TraceInfo) -> dict[str, Any]:
    """Only file names: reports are sent to other people, and folders name the user."""
    return {
        "name": name_folder(info.path) if info.path.is_dir() else info.path.name,
        "kind": info.kind,
        "model": info.model_path and info.model_path.name,
        "sha256": info.model_sha256,
        "runtime": info.runtime,
        "preprocessing": info.preprocessing,
        "observer_snr_db": info.observer_snr_db,
    }


def warn_of_differences(reference: Trace, candidate: Trace, same_inputs: bool) -> None:
    """`same_inputs` is whether the two sides are meant to be fed alike."""
    first, second = reference.info, candidate.info
    if same_inputs and first.topology and second.topology and first.runtime and second.runtime:
        _warn_of_inputs(reference, candidate)
    if same_inputs and (one := first.preprocessing) and (other := second.preprocessing):
        keys = [key for key in ("mean", "std", "bgr", "resize") if one.get(key) != other.get(key)]
        settings = ({key: side.get(key) for key in keys} for side in (one, other))
        _warn_of_setting("different-preprocessing", "preprocessing", *settings)
    if first.kind == second.kind:
        levels, versions = ((first.runtime.get(k), second.runtime.get(k)) for k in ("opt_level", "version"))
        _warn_of_setting("different-opt-level", "optimization levels", *levels)
        _warn_of_setting("different-runtime-version", "runtime versions", *versions)


def _warn_of_setting(code: str, words: str, reference: object, candidate: object) -> None:
    if reference != candidate:
        warn(code, f"The traces were made with different {words}: {reference} against {candidate}.")


def _warn_of_inputs(reference: Trace, candidate: Trace) -> None:
    differing = []
    for sample, label in enumerate(reference.samples):
        first, second = reference.feed(sample), candidate.feed(sample)
        if not all(_is_same_input(first[name], second[name]) for name in first.keys() & second.keys()):
            differing.append(label)
    if differing:
        samples = first_few(differing, 3)
        warn("different-inputs", f"The two sides were given different inputs, in samples {samples}.")


def _is_same_input(first: Array, second: Array) -> bool:
    """A converted model may take its channels last."""
    return is_same_feed(first, second) or (
        is_numeric(first) and first.ndim > 2 and is_same_feed(np.moveaxis(first, 1, -1), second)
    )
