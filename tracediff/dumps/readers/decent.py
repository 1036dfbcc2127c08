"""Xilinx DECENT and vai_q_caffe: `dump_gpu/<layer>.bin` codes, or text under a line that gives the shape."""

import re
from dataclasses import replace
from pathlib import Path

from tracediff.dumps.entries import DumpFolder, Entry
from tracediff.dumps.files import has_shape_line, read_text
from tracediff.dumps.names import add_usual_hints, is_parameter, simplify_name, strip_suffixes
from tracediff.dumps.readers.generic import entries_of, tensor_files

_POSITIONS = ("quantize_info.txt", "fix_info.txt")


def recognises(folder: DumpFolder) -> bool:
    return any(
        path.name in _POSITIONS
        or "dump_gpu" in folder.names_above(path)
        or (path.suffix == ".txt" and has_shape_line(path))
        for path in folder.files
    )


def read(folder: DumpFolder) -> list[Entry]:
    tables = [path for path in folder.files if path.name in _POSITIONS]
    scales = {name: scale for path in tables for name, scale in _output_scales(path).items()}
    entries = []
    for entry in entries_of(folder, [path for path in tensor_files(folder) if path not in tables]):
        if is_parameter(entry.name):
            continue
        if entry.file.is_text and has_shape_line(entry.file.path):
            entry = replace(entry, dtypes=("float32",), stems=strip_suffixes(entry.name, "_fixed"))
            entry = replace(entry, stage=len(entry.stems))
        else:
            entry = replace(
                entry, dtypes=("int8",), layout="NHWC", scale=scales.get(simplify_name(entry.name))
            )
        entries.append(add_usual_hints(entry))
    return entries


def _output_scales(path: Path) -> dict[str, float]:
    """A line is an index, a name, and pairs of bits and fix position. It does not give the layer's type."""
    scales = {}
    for line in read_text(path).splitlines():
        if found := re.fullmatch(r"\s*\d+\s+(\S+)((?:\s+\d+\s+-?\d{1,2})+)\s*", line, re.ASCII):
            positions = [int(word) for word in found[2].split()[1::2]]
            # A layer with weights lists its output second, and any other lists it last.
            if len(positions) != 3 or positions[1] == positions[2]:
                scales[simplify_name(found[1])] = 2.0 ** -positions[1 if len(positions) == 4 else -1]
    return scales
