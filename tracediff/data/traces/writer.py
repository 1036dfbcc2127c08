"""Save a trace as a folder, without losing any other file there."""

import functools
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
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
from tracediff.data.traces.folder import (
    MANIFEST,
    SEQUENCE,
    SavedTrace,
    StoredFile,
    StoredSample,
    checksum,
    is_trace,
    read_manifest,
    type_name,
    write_manifest,
)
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


def check_target(folder: Path, force: bool, files_read: Iterable[Path] = ()) -> None:
    """Refuse a folder that a trace cannot be renamed into, or whose contents must not be replaced."""
    resolved = folder.resolve()
    if resolved == Path.cwd() or os.path.ismount(resolved):  # as a Docker volume is
        what = "the current folder" if resolved == Path.cwd() else "a mount point"
        raise TracediffError(
            f"-o {folder} is {what}, and a trace needs a folder of its own. Name one inside it, such as "
            f"-o {folder / 'trace'}."
        )
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not is_trace(folder):
        raise TracediffError(
            f"{folder} exists and is not a trace, so it is never replaced. Choose another -o."
        )
    _check_forced(folder, force)
    inside = {path.resolve(): path for path in files_read if path.resolve().is_relative_to(resolved)}
    for file in (list_trace_files(folder) or ()) if inside else ():
        if path := inside.get(resolved / file):
            raise TracediffError(
                f"{path} is one of the command's own inputs, and part of the trace in {folder}. Choose another -o."
            )


def list_trace_files(folder: Path) -> set[Path] | None:
    """The files that tracediff wrote in `folder`, relative to it. None if its manifest cannot be read."""
    if not is_trace(folder):
        return set()
    try:
        _, samples, _ = read_manifest(folder)
    except TracediffError:
        return None
    stored = (file for s in samples for file in (*s.tensors.values(), *s.untouched_outputs.values()))
    return {Path(MANIFEST), *(Path(file.file) for file in stored)}


def move_into_place(partial: Path, folder: Path, force: bool) -> None:
    """Replace the trace in `folder` with `partial`. Every other file there keeps its path."""
    if not folder.is_dir():
        partial.rename(folder)
        return
    _check_forced(folder, force)  # a trace may have arrived since the dump began
    own = list_trace_files(folder)
    if own is None:  # with no list to go by, only files of the new trace's names are replaced
        own = list_trace_files(partial) or set()
    own |= {parent for file in own for parent in file.parents}
    if clashes := [path for path in _find_others(folder, own) if os.path.lexists(partial / path)]:
        raise TracediffError(
            f"The new trace would replace {first_few(folder / path for path in clashes)}, which tracediff did "
            "not write. Move that away, or choose another -o."
        )
    # A folder cannot be replaced in one step. If the process dies on the way, all that was there is still
    # whole, under a name that the user can see.
    earlier = folder.with_name(f"{folder.name}.replaced-{os.getpid()}")
    shutil.copymode(folder, partial)
    try:
        folder.rename(earlier)
        partial.rename(folder)
    finally:
        if not folder.exists():
            earlier.rename(folder)
        elif not partial.exists():
            for path in list(_find_others(earlier, own)):
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (earlier / path).rename(folder / path)
    earlier.rename(partial)  # which is then removed


def _check_forced(folder: Path, force: bool) -> None:
    if is_trace(folder) and not force:
        raise TracediffError(
            f"{folder} already holds a trace. Add --force to replace it, or choose another -o."
        )


def _find_others(folder: Path, own: set[Path], below: Path = Path()) -> Iterator[Path]:
    """Yield the topmost entries of `folder` that are not among its `own` files and subfolders."""
    for entry in (folder / below).iterdir():
        path = below / entry.name
        if path not in own:
            yield path
        elif entry.is_dir() and not entry.is_symlink():
            yield from _find_others(folder, own, path)
