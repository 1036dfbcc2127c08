"""Read a trace that `dump` saved, and write its manifest.json. docs/traces.md describes format version 1."""

import json
import math
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np

from tracediff.base.arrays import Array, load_npy, load_npz, shape_text
from tracediff.base.errors import TracediffError, WarningRecord, warn
from tracediff.base.levels import QuantParams
from tracediff.base.paths import resolve_inside
from tracediff.base.resources import check_fits_memory
from tracediff.base.schema import load_json, parse_as
from tracediff.base.wrong_files import read_start, refuse_lfs_pointer
from tracediff.data.traces.trace import Branching, ReadDeployed, ReadSample, Trace, TraceInfo
from tracediff.graph.mapped_weights import hash_weights
from tracediff.graph.model import file_sha256
from tracediff.graph.topology import Topology
from tracediff.version import __version__

MANIFEST = "manifest.json"
FORMAT, FORMAT_VERSION = "tracediff", 1

SEQUENCE = "sequence"
_PLAIN_TYPES = {np.dtype(code).name for code in "?bBhHiIqQefdFD"}


@dataclass(frozen=True, slots=True)
class StoredFile:
    file: str  # relative to the trace folder
    dtype: str
    shape: tuple[int, ...]
    crc32: int
    cast_from: str | None = None  # the tensor's own type, where the file holds it as float32


@dataclass(frozen=True)
class StoredSample:
    label: str
    tensors: dict[str, StoredFile]
    untouched_outputs: dict[str, StoredFile]


class _ModelEntry(TypedDict):
    path: str
    relative_path: NotRequired[str | None]
    sha256: str
    weights_sha256: NotRequired[str | None]


@dataclass(frozen=True)
class _TensorEntry:
    name: str
    quantization: QuantParams | None


@dataclass(frozen=True)
class _Manifest:
    kind: str
    model: _ModelEntry
    runtime: dict[str, Any]
    preprocessing: dict[str, Any] | None
    observer_snr_db: float | None
    warnings: tuple[WarningRecord, ...]
    untraced: dict[str, str]
    tensors: list[_TensorEntry]
    holds_real_values: bool
    graph: Topology | None
    samples: list[StoredSample]
    branchings: tuple[Branching, ...] = ()


def is_trace(folder: Path) -> bool:
    """Whether tracediff wrote this folder. The marker comes first, so a damaged manifest still counts."""
    if not (start := read_start(folder / MANIFEST)[:200]):
        return False
    try:
        return f'"format": "{FORMAT}"'.encode() in start or load_json(folder / MANIFEST)["format"] == FORMAT
    except (ValueError, KeyError, TypeError):
        return False


def has_hashes(model: Path, sha256: str | None, weights_sha256: str | None) -> bool:
    """Whether this is the model that a trace recorded. Older traces have no hash of its external weights."""
    return file_sha256(model) == sha256 and (weights_sha256 is None or hash_weights(model) == weights_sha256)


def write_manifest(folder: Path, names: list[str], samples: list[StoredSample], info: TraceInfo) -> None:
    producers = info.topology.producers if info.topology else {}
    document = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "tracediff_version": __version__,
        "kind": info.kind,
        "model": {
            "path": str(info.model_path),
            "relative_path": _make_relative(info.model_path, folder),
            "sha256": info.model_sha256,
            "weights_sha256": hash_weights(info.model_path) if info.model_path else None,
        },
        "runtime": info.runtime,
        "preprocessing": info.preprocessing,
        "observer_snr_db": info.observer_snr_db,
        "warnings": list(info.warnings),
        "untraced": info.untraced,
        "tensors": [
            {
                "name": name,
                "node": producers[name].name if name in producers else None,
                "op": producers[name].op if name in producers else None,
                "quantization": info.quantizations.get(name),
            }
            for name in names
        ],
        "holds_real_values": info.holds_real_values,
        "graph": info.topology,
        "samples": samples,
        **({"branchings": list(info.branchings)} if info.branchings else {}),
    }
    lines = (f'"{key}": {_format_json(value)}' for key, value in document.items())
    (folder / MANIFEST).write_text("{" + ",\n".join(lines) + "}\n", encoding="utf-8")


def read_manifest(folder: Path) -> tuple[list[str], list[StoredSample], TraceInfo]:
    try:
        document = load_json(folder / MANIFEST)
        if document["format_version"] != FORMAT_VERSION:
            raise TracediffError(
                f"{folder} has trace format {document['format_version']!r}, and this tracediff reads format "
                f"{FORMAT_VERSION}. Upgrade tracediff."
            )
        manifest: _Manifest = parse_as(_Manifest, document)
        _check_consistent(manifest)
        info = TraceInfo(
            manifest.kind,
            folder,
            _find_model(folder, manifest.model),
            manifest.model["sha256"],
            manifest.runtime,
            manifest.preprocessing,
            manifest.graph,
            {tensor.name: tensor.quantization for tensor in manifest.tensors if tensor.quantization},
            manifest.holds_real_values,
            manifest.untraced,
            manifest.observer_snr_db,
            manifest.warnings,
            manifest.branchings,
            manifest.model.get("weights_sha256"),
        )
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        problem = f"the field {error} is missing" if isinstance(error, KeyError) else error
        raise TracediffError(
            f"{folder / MANIFEST} is damaged: {problem}. Dump or copy the trace again."
        ) from error
    return [tensor.name for tensor in manifest.tensors], manifest.samples, info


def _check_consistent(manifest: _Manifest) -> None:
    names = {tensor.name for tensor in manifest.tensors}
    if not manifest.samples or any(sample.tensors.keys() != names for sample in manifest.samples):
        raise ValueError("its samples and its list of tensors disagree")
    routed = sorted(sample for branching in manifest.branchings for sample in branching.samples)
    if manifest.branchings and routed != list(range(len(manifest.samples))):
        raise ValueError("its samples and its branchings disagree")
    for graph in filter(None, [manifest.graph, *(branching.graph for branching in manifest.branchings)]):
        for index, node in enumerate(graph.nodes):
            earlier = (graph.producers[name] for name in node.inputs if name in graph.producers)
            if not node.outputs or any(graph.index(producer) >= index for producer in earlier):
                raise ValueError(f"the node {node.name!r} is out of order")


def _format_json(value: object) -> str:
    """Write a list with one item a line, so that grep finds a tensor."""
    if isinstance(value, list) and value:
        return "[\n" + ",\n".join(f"  {json.dumps(item, default=_to_json_value)}" for item in value) + "\n]"
    return json.dumps(value, default=_to_json_value)


def _make_relative(model: Path | None, folder: Path) -> str | None:
    if model is None:
        return None
    try:
        return Path(os.path.relpath(model.parent.resolve() / model.name, folder.resolve())).as_posix()
    except ValueError:  # they are on different drives
        return None


def _find_model(folder: Path, model: _ModelEntry) -> Path:
    """Find the model where it was, or beside the trace if the two have moved together."""
    places = [Path(model["path"])]
    if relative := model.get("relative_path"):
        places.insert(0, Path(os.path.normpath(folder.resolve() / relative)))
    existing = [place for place in dict.fromkeys(places) if os.path.isfile(place)]  # noqa: PTH113 (never raises)
    if len(existing) > 1:
        existing.sort(key=lambda place: not has_hashes(place, model["sha256"], model.get("weights_sha256")))
    return existing[0] if existing else places[-1]


def _to_json_value(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    fields = {name: getattr(value, name) for name in value.__dataclass_fields__}
    return {name: held for name, held in fields.items() if held is not None or name != "cast_from"}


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
