"""Xilinx DNNDK on the board: `<kernel>_<node>_out<k>.bin`, with fix positions in `_fixinfo.txt`."""

import os
import re
from dataclasses import replace
from pathlib import Path

from tracediff.dumps.entries import DumpFolder, Entry
from tracediff.dumps.files import TensorFile, read_text
from tracediff.graph.model import file_sha256

_FILE = re.compile(r"(?P<node>.+_.+)_(?P<side>in|out)(?P<port>[0-9]{0,3})\.bin")


def recognises(folder: DumpFolder) -> bool:
    return any(
        path.name.endswith("_fixinfo.txt")
        or (
            _FILE.fullmatch(path.name) and any(re.fullmatch(r"dump_\d+", n) for n in folder.names_above(path))
        )
        for path in folder.files
    )


def read(folder: DumpFolder) -> list[Entry]:
    ports = {path: found for path in folder.files if (found := _FILE.fullmatch(path.name))}
    kernel = os.path.commonprefix([found["node"] for found in ports.values()])  # noqa: RUF071 (not paths)
    written = {(path.parent, file_sha256(path)) for path, found in ports.items() if found["side"] == "out"}
    entries = []
    for path, found in ports.items():
        node, port = found["node"], int(found["port"] or 0)
        entry = Entry(
            path.stem, TensorFile(path), folder.relative(path.parent), dtypes=("int8",), layout="NHWC"
        )
        scales = _scales(path.with_name(f"{node}_fixinfo.txt"))
        if found["side"] == "out":
            inputs = [
                o for p, o in ports.items() if (o["node"], o["side"], p.parent) == (node, "in", path.parent)
            ]
            port += len(inputs) or 1
            # Nothing marks where the kernel's name ends and the node's begins.
            tails = {cut.end(): node[cut.end() :] for cut in re.finditer("_", node)}
            stems = tuple(tail for start, tail in tails.items() if start <= len(kernel) and len(ports) > 1)
            entry = replace(entry, stems=stems, guesses=tuple(tails.values()))
        elif (path.parent, file_sha256(path)) in written:
            continue
        entries.append(replace(entry, scale=scales.get(port), is_input=found["side"] == "in"))
    return entries


def _scales(path: Path) -> dict[int, float]:
    """The file holds pairs of bits and fix position: for the inputs, the outputs, then the parameters."""
    positions = re.findall(r"-?[0-9]+", read_text(path))[1::2] if path.is_file() else []
    return {
        place: 2.0 ** -int(position)
        for place, position in enumerate(positions)
        if len(position.lstrip("-")) < 3
    }
