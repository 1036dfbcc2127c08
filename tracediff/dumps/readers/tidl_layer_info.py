"""TIDL's `layer_info.txt`: one file for each subgraph, which names its data ids."""

import re
from pathlib import Path

from tracediff.dumps.entries import DumpFolder
from tracediff.dumps.files import read_text
from tracediff.dumps.names import simplify_name
from tracediff.errors import TracediffError, first_few, warn
from tracediff.inputs.samples import natural_order

LayerNames = dict[int, str]

_ROW = re.compile(r"\d{1,9}\s+(\d{1,9})\s+(\S.*)", re.ASCII)
_CORE_MODE = re.compile(r"\d+\s+", re.ASCII)
_NET = "_tidl_net.bin"


def parse_layer_info(path: Path) -> LayerNames:
    rows = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if found := _ROW.fullmatch(line.strip()):
            rows.append((int(found[1]), found[2]))
        elif line.strip():
            raise TracediffError(
                f"Line {number} of {path} should read 'index id name', but reads {line[:60]!r}. "
                "Give the layer_info.txt that TIDL's compiler wrote in tempDir, unchanged."
            )
    if not rows:
        raise TracediffError(
            f"{path} is empty. Give the layer_info.txt that TIDL's compiler wrote in tempDir."
        )
    if all(_CORE_MODE.match(name) for _, name in rows):
        rows = [(data_id, name.split(maxsplit=1)[1]) for data_id, name in rows]
    names: LayerNames = {}
    for data_id, name in rows:
        names.setdefault(data_id, name)  # the closing rows repeat id 0
    return names


def layer_names(folder: DumpFolder, subgraphs: list[str]) -> dict[str, LayerNames]:
    """The names in each subgraph that has a file, with the subgraphs in the order of execution."""
    given = [file for path in folder.options.layer_info for file in _given(path)]
    below = _among(folder.files)
    files = below or given if folder.options.is_borrowed else given or below
    names = {}
    for subgraph in subgraphs:
        own = [path for path in files if _subgraph(path) == simplify_name(subgraph)]
        is_nameless = subgraph == "tidl_trace" or ".txt" in subgraph or not all(map(_subgraph, files))
        if not own and len(subgraphs) == len(files) == 1 and (given or is_nameless):
            own = files
        versions = [parse_layer_info(path) for path in own]
        if any(version != versions[0] for version in versions):
            raise TracediffError(
                f"Found different layer_info.txt files for {subgraph}: {first_few(own)}. Name one with --layer-info."
            )
        if versions:
            names[subgraph] = versions[0]
    if unnamed := [subgraph for subgraph in subgraphs if subgraph not in names]:
        message = (
            f"Found no layer_info.txt for {first_few(unnamed)}, so its traces have no names and are paired by value "
            "alone. Name the compiled model's artifacts folder with --layer-info."
        )
        warn("no-layer-info", message)
    order = _execution_order(files)
    return dict(sorted(names.items(), key=lambda item: (order.get(item[0], 0), natural_order(Path(item[0])))))


def _given(path: Path) -> list[Path]:
    found = [path] if path.is_file() else _among(DumpFolder(path).files) if path.is_dir() else []
    if not found:
        problem = "holds no layer_info.txt" if path.exists() else "does not exist"
        raise TracediffError(
            f"--layer-info {path} {problem}. TIDL's compiler writes it in artifacts/tempDir."
        )
    return found


def _among(files: list[Path]) -> list[Path]:
    return [path for path in files if path.name.endswith("layer_info.txt") and "_calib." not in path.name]


def _subgraph(path: Path) -> str:
    return simplify_name(path.name.rpartition(_NET)[0])


def _execution_order(files: list[Path]) -> dict[str, int]:
    beside = {parent / "onnxrtMetaData.txt" for path in files for parent in path.absolute().parents[:2]}
    text = "\n".join(read_text(path) for path in sorted(beside) if path.is_file())
    return {name.strip(): int(place) for place, name in re.findall(r"(\d{1,9}):subGraphName=(.*)", text)}
