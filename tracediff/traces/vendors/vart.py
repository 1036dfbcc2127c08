"""Xilinx VART on the board: `<subgraph>/{input,internal,output}/<batch index>.<tensor>.bin`."""

import re
from pathlib import Path

from tracediff.traces.vendors.dump import Entry, Folder
from tracediff.traces.vendors.names import stripped
from tracediff.traces.vendors.stored import Stored

_FILE = re.compile(r"([0-9]+)\.(.+)\.bin")
_KINDS = ("input", "internal", "output")
_ADDED = r"_aquant|(_inserted)?_fix(_\d+)?|_(up|down)load_\d+"


def recognises(folder: Folder) -> bool:
    return bool(_tensors(folder))


def read(folder: Folder) -> list[Entry]:
    entries = []
    for path, found in _tensors(folder).items():
        run = Path(folder.relative(path)).parent.parent.parent
        entry = Entry(
            found[2],
            Stored(path),
            (run / found[1]).as_posix(),
            dtypes=("int8",),
            layout="NHWC",
            stems=stripped(found[2], _ADDED),
            is_input=path.parent.name == "input",
        )
        entries.append(entry)
    return entries


def _tensors(folder: Folder) -> dict[Path, re.Match[str]]:
    return {
        path: found
        for path in folder.files
        if (found := _FILE.fullmatch(path.name)) and folder.names_above(path)[-1] in _KINDS
    }
