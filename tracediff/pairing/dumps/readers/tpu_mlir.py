"""Sophgo's tpu-mlir: an .npz of real values in graph order, keyed `<ONNX tensor>_<operator>`."""

import re
from dataclasses import replace
from pathlib import Path

import onnx

from tracediff.base.errors import TracediffError, first_few
from tracediff.pairing.dumps.dump import DumpFolder
from tracediff.pairing.dumps.readers.generic import entries_of
from tracediff.pairing.values.entries import Entry, npz_members

_SIMULATED = "_tpu_outputs.npz"
_CAST = re.compile(r"(.+)_([su]?i(?:4|8|16|32)|b?f16|f32)")


def recognises(folder: DumpFolder) -> bool:
    paths = _list_results(folder)
    if any(path.name.lower().endswith(_SIMULATED) for path in paths):
        return True
    names = npz_members(paths[0]) if len(paths) == 1 else []
    return 2 * sum(bool(_strip_operator(name)) for name in names) > len(names)


def read(folder: DumpFolder) -> list[Entry]:
    paths = _list_results(folder)
    if len({path.parent for path in paths}) < len(paths):
        raise TracediffError(
            f"{folder.path} holds several runs of tpu-mlir: {first_few(map(folder.relative, paths), 3)}. "
            "Give one of them. If they are samples of one build, put each in a subfolder, under one name."
        )
    entries = entries_of(folder, paths)
    names = {entry.name for entry in entries}
    return [_add_hints(entry, names) for entry in entries]


def _list_results(folder: DumpFolder) -> list[Path]:
    """List the simulated runs, or a sole archive. The working folder also holds weights, and the float run."""
    archives = [path for path in folder.files if path.suffix.lower() == ".npz"]
    simulated = [path for path in archives if path.name.lower().endswith(_SIMULATED)]
    return archives if len(folder.files) == 1 else simulated


def _add_hints(entry: Entry, names: set[str]) -> Entry:
    # A cast is named after its source, perhaps then after its reader, and last after its type.
    cast = _CAST.fullmatch(entry.name)
    if cast and (sources := [name for name in names if cast[1].startswith(name)]):
        source = max(sources, key=len)
        return replace(entry, stems=(source, *_strip_operator(source)), stage=1)
    return replace(entry, stems=_strip_operator(entry.name))


def _strip_operator(name: str) -> tuple[str, ...]:
    tensor, _, operator = name.rpartition("_")
    return (tensor,) if tensor and onnx.defs.has(operator) else ()
