"""manifest.json, format version 1. docs/traces.md describes its fields."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tracediff.errors import TracediffError, WarningRecord
from tracediff.graph.model import file_sha256
from tracediff.graph.quantized import QuantParams
from tracediff.graph.topology import Node, Topology
from tracediff.traces.trace import TraceInfo
from tracediff.version import __version__

MANIFEST = "manifest.json"
FORMAT, FORMAT_VERSION = "tracediff", 1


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


def is_trace(folder: Path) -> bool:
    """Whether tracediff wrote this folder. The marker comes first, so a damaged manifest still counts."""
    if not (folder / MANIFEST).is_file():
        return False
    with (folder / MANIFEST).open("rb") as file:
        start = file.read(200)
    try:
        return f'"format": "{FORMAT}"'.encode() in start or _parse(folder)["format"] == FORMAT
    except (ValueError, KeyError, TypeError, RecursionError):
        return False


def write_manifest(folder: Path, names: list[str], samples: list[StoredSample], info: TraceInfo) -> None:
    producers = info.topology.producers if info.topology else {}
    document = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "tracediff_version": __version__,
        "kind": info.kind,
        "model": {
            "path": str(info.model_path),
            "relative_path": _relative(info.model_path, folder),
            "sha256": info.model_sha256,
        },
        "runtime": info.runtime,
        "preprocessing": info.preprocessing,
        "observer_snr_db": info.observer_snr_db,
        "warnings": info.warnings,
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
    }
    lines = (f'"{key}": {_json(value)}' for key, value in document.items())
    (folder / MANIFEST).write_text("{" + ",\n".join(lines) + "}\n", encoding="utf-8")


def read_manifest(folder: Path) -> tuple[list[str], list[StoredSample], TraceInfo]:
    try:
        document = _parse(folder)
        if document["format_version"] != FORMAT_VERSION:
            raise TracediffError(
                f"{folder} has trace format {document['format_version']!r}, and this tracediff reads format "
                f"{FORMAT_VERSION}. Upgrade tracediff."
            )
        samples = [
            StoredSample(
                _text(sample["label"]), _files(sample["tensors"]), _files(sample["untouched_outputs"])
            )
            for sample in document["samples"]
        ]
        names = [_text(tensor["name"]) for tensor in document["tensors"]]
        if not samples or any(sample.tensors.keys() != set(names) for sample in samples):
            raise ValueError("its samples and its list of tensors disagree")
        return names, samples, _info(folder, document)
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        problem = f"the field {error} is missing" if isinstance(error, KeyError) else error
        raise TracediffError(
            f"{folder / MANIFEST} is damaged: {problem}. Dump or copy the trace again."
        ) from error


def _parse(folder: Path) -> Any:
    return json.loads((folder / MANIFEST).read_bytes())


def _json(value: object) -> str:
    """A list has one item a line, so that grep finds a tensor."""
    if isinstance(value, list) and value:
        return "[\n" + ",\n".join(f"  {json.dumps(item, default=_plain)}" for item in value) + "\n]"
    return json.dumps(value, default=_plain)


def _relative(model: Path | None, folder: Path) -> str | None:
    if model is None or model.drive != folder.drive:
        return None
    return Path(os.path.relpath(model.parent.resolve() / model.name, folder.resolve())).as_posix()


def _model_path(folder: Path, model: dict[str, Any]) -> Path:
    """Where the model was, or where it is if the trace and the model have moved together."""
    places = [Path(model["path"])]
    if model.get("relative_path"):
        places.insert(0, Path(os.path.normpath(folder.resolve() / model["relative_path"])))
    found = [place for place in dict.fromkeys(places) if os.path.isfile(place)]  # noqa: PTH113 (never raises)
    if len(found) > 1:
        found.sort(key=lambda place: file_sha256(place) != model["sha256"])
    return found[0] if found else places[-1]


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    fields = {name: getattr(value, name) for name in value.__dataclass_fields__}
    return {name: held for name, held in fields.items() if held is not None or name != "cast_from"}


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"expected text but found {value!r}")
    return value


def _texts(values: list[object]) -> tuple[str, ...]:
    return tuple(map(_text, values))


def _files(entries: dict[str, Any]) -> dict[str, StoredFile]:
    return {
        name: StoredFile(
            _text(e["file"]),
            _text(e["dtype"]),
            tuple(map(int, e["shape"])),
            int(e["crc32"]),
            e.get("cast_from") and _text(e["cast_from"]),
        )
        for name, e in entries.items()
    }


def _quantization(entry: dict[str, Any]) -> QuantParams:
    scale, zero_point = (np.array(entry[key], np.float32) for key in ("scale", "zero_point"))
    return QuantParams(scale, zero_point, _text(entry["dtype"]), int(entry["axis"]), int(entry["block_size"]))


def _topology(graph: dict[str, Any]) -> Topology:
    nodes = tuple(
        Node(
            _text(node["name"]),
            _text(node["op"]),
            _texts(node["inputs"]),
            _texts(node["outputs"]),
            None if node["axis"] is None else int(node["axis"]),
        )
        for node in graph["nodes"]
    )
    topology = Topology(nodes, _texts(graph["inputs"]), _texts(graph["outputs"]))
    for place, node in enumerate(nodes):
        earlier = (topology.producers[name] for name in node.inputs if name in topology.producers)
        if not node.outputs or any(topology.place(producer) >= place for producer in earlier):
            raise ValueError(f"the node {node.name!r} is out of order")
    return topology


def _info(folder: Path, document: dict[str, Any]) -> TraceInfo:
    observer_snr_db = document["observer_snr_db"]
    return TraceInfo(
        kind=_text(document["kind"]),
        path=folder,
        model_path=_model_path(folder, document["model"]),
        model_sha256=_text(document["model"]["sha256"]),
        runtime=dict(document["runtime"]),
        preprocessing=document["preprocessing"] and dict(document["preprocessing"]),
        topology=_topology(document["graph"]) if document["graph"] else None,
        quantizations={
            tensor["name"]: _quantization(tensor["quantization"])
            for tensor in document["tensors"]
            if tensor["quantization"]
        },
        holds_real_values=bool(document["holds_real_values"]),
        untraced={name: _text(reason) for name, reason in document["untraced"].items()},
        observer_snr_db=None if observer_snr_db is None else float(observer_snr_db),
        warnings=[
            WarningRecord(_text(entry["code"]), _text(entry["message"])) for entry in document["warnings"]
        ],
    )
