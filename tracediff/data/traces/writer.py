"""Save a trace as a folder."""

import functools
import re
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tracediff.base.arrays import is_numeric
from tracediff.base.atomic_write import lock_output, write_atomically
from tracediff.base.errors import TracediffError, collect_warnings, first_few, merge_warnings, pluralize, warn
from tracediff.base.paths import IS_WINDOWS, windows_allows
from tracediff.base.resources import size_text
from tracediff.data.traces.folder import SEQUENCE, SavedTrace, checksum, type_name
from tracediff.data.traces.manifest import StoredFile, StoredSample, write_manifest
from tracediff.data.traces.target import check_target, move_into_place
from tracediff.data.traces.trace import Trace

FORMATS = ("npy", "bin", "tidl-inspector")
_NAME_LENGTH = 48
_LONGEST_FILE_NAME = 255


def save_trace(
    trace: Trace, names: list[str], folder: Path, file_format: str, max_memory: int | None, force: bool
) -> SavedTrace:
    """Save the tensors `names` in `folder`, whole or not at all. With `force`, an earlier trace is replaced."""
    if file_format not in FORMATS:
        raise TracediffError(f"Unknown format {file_format!r}. Choose from {', '.join(FORMATS)}.")
    if trace.info.path.resolve().is_relative_to(folder.resolve()):
        raise TracediffError(f"{folder} holds the model itself, so it is never replaced. Choose another -o.")
    with lock_output(folder):
        check_target(folder, force)
        with write_atomically(folder, functools.partial(move_into_place, force=force)) as partial:
            _write_trace(trace, names, partial, file_format, max_memory)
        return SavedTrace(folder.absolute())


def _write_trace(
    trace: Trace, names: list[str], folder: Path, file_format: str, max_memory: int | None
) -> None:
    folder.mkdir()
    with collect_warnings() as warnings:
        sizes, coded = trace.sizes(), trace.info.quantizations
        sample_bytes = sum(sizes.get(name, 0) * (1 if name in coded else 4) for name in names)
        _check_room(folder, sample_bytes * len(trace.samples))
        writer = _TensorWriter(folder, names, file_format, len(trace.samples))
        samples = _write_tensors(trace, names, writer, max_memory)
    untraced = dict.fromkeys(set(trace.names) - set(names), "left out by --include or --exclude")
    for name in (name for name in names if any(name not in sample.tensors for sample in samples)):
        untraced[name] = "a map or an empty optional, not a tensor"
        for sample in samples:
            if stored := sample.tensors.pop(name, None):
                (folder / stored.file).unlink()  # a file that the manifest lacks would count as the user's
    info = replace(
        trace.info,
        untraced=trace.info.untraced | untraced,
        warnings=merge_warnings(trace.info.warnings, warnings),
    )
    write_manifest(folder, [name for name in names if name not in untraced], samples, info)


def _write_tensors(
    trace: Trace, names: list[str], writer: "_TensorWriter", max_memory: int | None
) -> list[StoredSample]:
    samples, read_deployed = [StoredSample(label, {}, {}) for label in trace.samples], trace.deployed_reader()
    with ThreadPoolExecutor() as pool:
        for index, chunk, values in trace.stream(names, max_memory, "Dumping"):
            held = [name for name in chunk if _is_storable(values[name])]
            files = pool.map(writer.write, [index] * len(held), held, [values[name] for name in held])
            samples[index].tensors.update(zip(held, files, strict=True))
            for name, value in read_deployed(index, values).items() if chunk[-1] == names[-1] else ():
                if name in writer.stems and _is_storable(value):
                    samples[index].untouched_outputs[name] = writer.write(index, name, value, "untouched/")
    return samples


def _check_room(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise TracediffError(
            f"The trace needs about {size_text(needed)}, but {folder.parent} has {size_text(free)} free. "
            "Use fewer samples, --include or --exclude, or run compare on the two models, which writes nothing."
        )


def _is_storable(value: object) -> bool:
    return isinstance(value, np.ndarray) or (
        isinstance(value, list) and all(isinstance(item, np.ndarray) for item in value)
    )


class _TensorWriter:
    """Names each tensor's file, and writes it."""

    def __init__(self, folder: Path, names: list[str], file_format: str, sample_count: int) -> None:
        self._folder, self._format = folder, file_format
        self._is_flat = file_format == "tidl-inspector" and sample_count == 1
        self.stems = {name: f"{number:04d}_{_to_file_name(name)}" for number, name in enumerate(names)}
        if file_format == "tidl-inspector":
            self._use_inspector_names(names)

    def _use_inspector_names(self, names: list[str]) -> None:
        """Name the files as TI's inspector expects: after the tensor, with "/" as "_"."""
        plain = {name: name.replace("/", "_") for name in names}
        uses = Counter(stem.upper() for stem in [*plain.values(), *self.stems.values()])
        unfit = [name for name, stem in plain.items() if uses[stem.upper()] > 1 or not _can_name_file(stem)]
        self.stems |= {name: stem for name, stem in plain.items() if name not in unfit}
        if unfit:
            message = f"TI's inspector will not find {pluralize(len(unfit), 'tensor')}: {first_few(unfit)}."
            warn("file-names", f"{message} Their names clash or cannot be file names.")

    @np.errstate(all="ignore")  # the caller's setting does not reach this thread
    def write(self, sample: int, name: str, value: Any, subfolder: str = "") -> StoredFile:
        stem = ("" if self._is_flat else f"sample_{sample:04d}/") + subfolder + self.stems[name]
        (self._folder / stem).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(value, list):
            value = [_convert_strings(item) for item in value]
            np.savez(self._folder / f"{stem}.npz", *value)
            return StoredFile(f"{stem}.npz", SEQUENCE, (len(value),), checksum(value))
        value = _convert_strings(value)
        cast_from = None
        if self._format == "tidl-inspector" and _fits_float32(value):
            cast_from, value = value.dtype.name, value.astype(np.float32)
        is_raw = self._format != "npy" and is_numeric(value)
        file = stem + (".bin" if is_raw else ".npy")
        with (self._folder / file).open("wb") as stream:
            if not is_raw:
                np.lib.format.write_array_header_1_0(stream, np.lib.format.header_data_from_array_1_0(value))
            stream.write(value.ravel().view(np.uint8).data)
        return StoredFile(file, type_name(value), value.shape, checksum(value), cast_from)


def _fits_float32(value: Any) -> bool:
    """Whether this is another type of number that float32 can stand for. Large indices would be corrupted."""
    if not is_numeric(value) or value.dtype == np.float32:
        return False
    return value.dtype.kind == "f" or bool((np.abs(value.astype(np.float64)) <= 1 << 24).all())


def _convert_strings(value: Any) -> Any:
    """Make the runtime's strings a unicode array. As objects, only a pickle could store them."""
    return np.asarray(value.astype(str) if value.dtype.kind == "O" else value, order="C")


def _can_name_file(stem: str) -> bool:
    """Whether every system allows this name. A colon passes where it can: many exporters put one in every name."""
    name = f"{stem if IS_WINDOWS else stem.replace(':', '_')}.bin"
    return windows_allows(name) and len(name.encode()) <= _LONGEST_FILE_NAME


def _to_file_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9-]+", "_", name)[-_NAME_LENGTH:].strip("_")
