"""How each side was made, and where that differs."""

from typing import Any

import numpy as np

from tracediff.errors import WarningRecord, first_few
from tracediff.traces.trace import Trace, TraceInfo


def describe(info: TraceInfo) -> dict[str, Any]:
    """Only file names: reports are sent to other people, and folders name the user."""
    return {
        "name": info.path.resolve().name if info.path.is_dir() else info.path.name,
        "kind": info.kind,
        "model": info.model_path and info.model_path.name,
        "sha256": info.model_sha256,
        "runtime": info.runtime,
        "preprocessing": info.preprocessing,
        "observer_snr_db": info.observer_snr_db,
    }


def setting_differences(reference: TraceInfo, candidate: TraceInfo) -> list[WarningRecord]:
    settings: dict[str, tuple[str, Any, Any]] = {}
    if reference.preprocessing and candidate.preprocessing:
        keys = [k for k in ("mean", "std", "bgr", "resize") if _differs(reference, candidate, k)]
        ours, theirs = (
            {k: side[k] for k in keys} for side in (reference.preprocessing, candidate.preprocessing)
        )
        settings["different-preprocessing"] = ("preprocessing", ours, theirs)
    if reference.kind == candidate.kind:
        for code, key, words in (
            ("different-opt-level", "opt_level", "optimization levels"),
            ("different-runtime-version", "version", "runtime versions"),
        ):
            settings[code] = (words, reference.runtime.get(key), candidate.runtime.get(key))
    return [
        WarningRecord(code, f"The traces were made with different {words}: {ours} against {theirs}.")
        for code, (words, ours, theirs) in settings.items()
        if ours != theirs
    ]


def _differs(reference: TraceInfo, candidate: TraceInfo, key: str) -> bool:
    return (reference.preprocessing or {}).get(key) != (candidate.preprocessing or {}).get(key)


def input_differences(reference: Trace, candidate: Trace) -> list[WarningRecord]:
    """For two traces that hold what they were fed, exactly."""
    ours, theirs = reference.info.topology, candidate.info.topology
    if not (ours and theirs and reference.info.runtime and candidate.info.runtime):
        return []
    differing = []
    for sample, label in enumerate(reference.samples):
        first, second = reference.feed(sample), candidate.feed(sample)
        if not all(_is_same(first[name], second[name]) for name in first.keys() & second.keys()):
            differing.append(label)
    if not differing:
        return []
    message = f"The two sides were given different inputs, in samples {first_few(differing, 3)}."
    return [WarningRecord("different-inputs", message)]


def _is_same(first: Any, second: Any) -> bool:
    if not isinstance(first, np.ndarray) or first.dtype.kind != "f" or first.shape != np.shape(second):
        return not isinstance(first, np.ndarray) or np.array_equal(first, second)
    with np.errstate(all="ignore"):  # a float16 model is fed rounded values
        return any(
            np.array_equal(a.astype(b.dtype), b, equal_nan=True)
            for a, b in ((first, second), (second, first))
        )
