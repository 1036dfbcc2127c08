"""Kneron's Dynasty simulator: `layer_output_<name>_fl.txt` holds real values and `_fx.txt` their integers."""

import re

from tracediff.base.errors import first_few, warn
from tracediff.base.paths import name_folder
from tracediff.pairing.dumps.dump import DumpFolder
from tracediff.pairing.values.entries import Entry, TensorFile

_FILE = re.compile(r"layer_(?:output|input)_(.+)_(fl|fx)\.txt")


def recognises(folder: DumpFolder) -> bool:
    return any(_FILE.fullmatch(path.name) for path in folder.files)


def read(folder: DumpFolder) -> list[Entry]:
    layers: dict[tuple[str, str], dict[str, TensorFile]] = {}
    for path in folder.files:
        if match := _FILE.fullmatch(path.name):
            layers.setdefault((folder.relative(path.parent), match[1]), {})[match[2]] = TensorFile(path)
    # Only a fixed-point run writes integers, so a copy of it with none is the float run, not another sample.
    fixed = {sample for (sample, _), files in layers.items() if "fx" in files}
    quantized = {name for sample, name in layers if sample in fixed}
    if floating := {sample for sample, name in layers if name in quantized} - fixed:
        skipped = first_few(sorted(floating))
        warn(
            "float-run",
            f"Only the fixed-point run in {name_folder(folder.path)} was read, and not {skipped}.",
        )
    return [
        Entry(name, files["fl"], sample, codes=files.get("fx"))
        if "fl" in files
        else Entry(name, files["fx"], sample, dtypes=("int32",))
        for (sample, name), files in layers.items()
        if sample not in floating
    ]
