"""The Vitis AI quantizer for PyTorch: `<node>.bin`, `<node>_fix.bin` and `shape.txt`, from `deploy_check`."""

import re
from pathlib import Path

from tracediff.dumps.entries import DumpFolder, Entry
from tracediff.dumps.files import CODES, TensorFile, read_text
from tracediff.dumps.names import is_parameter, simplify_name
from tracediff.support.arrays import Shape

_SHAPES = "shape.txt"
_FIXED = "_fix"


def recognises(folder: DumpFolder) -> bool:
    homes = {path.parent for path in folder.files if path.name == _SHAPES}
    return any(
        (path.parent in homes and path.stem.endswith(_FIXED))
        or any(name.startswith("deploy_check_data") for name in folder.names_above(path))
        for path in folder.files
    )


def read(folder: DumpFolder) -> list[Entry]:
    paths = [path for path in folder.files if path.suffix == ".bin" and "_pre_fix_i" not in path.stem]
    quantized = [path for path in paths if "deploy_check_data_float" not in folder.names_above(path)]
    layers: dict[tuple[Path, str], dict[bool, TensorFile]] = {}
    for path in quantized or paths:
        layers.setdefault((path.parent, path.stem.removesuffix(_FIXED)), {})[path.stem.endswith(_FIXED)] = (
            TensorFile(path)
        )
    listed = {home: _shapes(home / _SHAPES) for home in {home for home, _ in layers}}
    entries = []
    for (home, stem), files in layers.items():
        name, shape = listed[home].get(simplify_name(stem), (stem, None))
        real, codes = files.get(False), files.get(True)
        if not is_parameter(stem):
            entry = Entry(
                name,
                real or files[True],
                folder.relative(home),
                dtypes=("float32",) if real else CODES,
                shape=shape,
                layout="NHWC",
                codes=codes if real else None,
                guesses=(name.rpartition("::")[2],),
                is_input=bool(re.search(r"(::|__)input_\d+$", name)),
            )
            entries.append(entry)
    return entries


def _shapes(path: Path) -> dict[str, tuple[str, Shape]]:
    rows = [line.partition(":") for line in read_text(path).splitlines()] if path.is_file() else []
    return {
        simplify_name(name): (name.strip(), tuple(map(int, re.findall(r"[0-9]{1,9}", shape))))
        for shape, _, name in rows
    }
