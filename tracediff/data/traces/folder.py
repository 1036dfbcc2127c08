"""Read a trace that `dump` saved."""

import math
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tracediff.base.arrays import Array, load_npy, load_npz, shape_text
from tracediff.base.errors import TracediffError, warn
from tracediff.base.paths import resolve_inside
from tracediff.base.resources import check_fits_memory
from tracediff.base.wrong_files import refuse_lfs_pointer
from tracediff.data.traces.manifest import StoredFile, read_manifest
from tracediff.data.traces.trace import ReadDeployed, ReadSample, Trace

SEQUENCE = "sequence"
_PLAIN_TYPES = {np.dtype(code).name for code in "?bBhHiIqQefdFD"}


def type_name(value: Array) -> str:
    return "string" if value.dtype.kind == "U" else value.dtype.name


def checksum(value: Array | list[Array]) -> int:
    total = 0
    for array in value if isinstance(value, list) else [value]:
        total = zlib.crc32(np.ascontiguousarray(array).ravel().view(np.uint8).data, total)
    return total


class SavedTrace(Trace):
    def __init__(self, folder: Path) -> None:
        names, self._stored, info = read_manifest(folder)
        super().__init__(names, [sample.label for sample in self._stored], info)

    def reader(self, names: Sequence[str], among: Sequence[str] = ()) -> ReadSample:
        return lambda sample: {name: self._load(name, self._stored[sample].tensors[name]) for name in names}

    def sizes(self) -> dict[str, int]:
        return {name: max(math.prod(s.tensors[name].shape) for s in self._stored) for name in self.names}

    def deployed_reader(self) -> ReadDeployed:
        return lambda sample, _: {
            n: self._load(n, file) for n, file in self._stored[sample].untouched_outputs.items()
        }

    def _load(self, name: str, stored: StoredFile) -> Any:
        path = resolve_inside(self.info.path, stored.file)
        if not os.path.isfile(path):  # noqa: PTH113 (never raises)
            raise TracediffError(f"{path} is missing from the trace. Dump or copy the trace again.")
        refuse_lfs_pointer(path)
        value = list(load_npz(path).values()) if stored.dtype == SEQUENCE else _load_array(path, stored)
        if name in self.info.quantizations and 0 not in stored.shape:
            self._check_scales(name, stored)
        if checksum(value) != stored.crc32:
            warn("edited-trace", f"{path} was changed after the dump: its checksum differs.")
        if stored.cast_from in _PLAIN_TYPES and stored.dtype == "float32":
            with np.errstate(all="ignore"):
                return np.asarray(value).astype(stored.cast_from)
        return value

    def _check_scales(self, name: str, stored: StoredFile) -> None:
        quantization = self.info.quantizations[name]
        try:
            for parameter in (quantization.scale, quantization.zero_point):
                np.broadcast_to(quantization.spread(parameter, stored.shape), stored.shape)
        except (ValueError, IndexError, ZeroDivisionError) as error:
            raise TracediffError(
                f"In {self.info.path}, the scales of {name!r} do not fit its shape. Dump the trace again."
            ) from error


def _load_array(path: Path, stored: StoredFile) -> Array:
    if path.suffix == ".npy":
        value = load_npy(path)
        if (type_name(value), value.shape) == (stored.dtype, stored.shape):
            return value
        held = f"{value.dtype}, {shape_text(value.shape)}"
    else:
        dtype = np.dtype(stored.dtype).newbyteorder("<") if stored.dtype in _PLAIN_TYPES else None
        size = path.stat().st_size
        if dtype and min(stored.shape, default=0) >= 0 and size == math.prod(stored.shape) * dtype.itemsize:
            check_fits_memory(size, path)
            return np.fromfile(path, dtype).reshape(stored.shape)
        held = f"{size:,} bytes"
    raise TracediffError(
        f"{path} should hold {stored.dtype}, {shape_text(stored.shape)}, but holds {held}. "
        "It was truncated or edited: dump or copy the trace again."
    )
