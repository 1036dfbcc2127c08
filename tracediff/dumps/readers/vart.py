"""Xilinx VART on the board: `<subgraph>/{input,internal,output}/<batch index>.<tensor>.bin`."""

import re
from pathlib import Path

from tracediff.dumps.entries import DumpFolder, Entry
from tracediff.dumps.files import TensorFile
from tracediff.dumps.names import strip_suffixes

_FILE = re.compile(r"([0-9]+)\.(.+)\.bin")
_KINDS = ("input", "internal", "output")
_ADDED = r"_aquant|(_inserted)?_fix(_\d+)?|_(up|down)load_\d+"


def recognises(folder: DumpFolder) -> bool:
    return bool(_tensors(folder))


def read(folder: DumpFolder) -> list[Entry]:
    entries = []
    for path, found in _tensors(folder).items():
        run = Path(folder.relative(path)).parent.parent.parent
        entry = Entry(
            found[2],
            TensorFile(path),
            (run / found[1]).as_posix(),
            dtypes=("int8",),
            layout="NHWC",
            stems=strip_suffixes(found[2], _ADDED),
            is_input=path.parent.name == "input",
        )
        entries.append(entry)
    return entries


def _tensors(folder: DumpFolder) -> dict[Path, re.Match[str]]:
    return {
        path: found
        for path in folder.files
        if (found := _FILE.fullmatch(path.name)) and folder.names_above(path)[-1] in _KINDS
    }
