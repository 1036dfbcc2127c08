"""TI TIDL: `_float.bin` and `.y` traces, named by data id, with `layer_info.txt` to name the ids."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from os.path import getmtime
from pathlib import Path

from tracediff.base.arrays import Shape
from tracediff.base.errors import TracediffError, WarningRecord, first_few, pluralize, warn
from tracediff.base.paths import name_folder
from tracediff.data.inputs.finding import natural_order
from tracediff.pairing.dumps.dump import DumpFolder
from tracediff.pairing.values.entries import Entry, TensorFile, read_text, simplify_name, strip_suffixes

_TAIL = r"_(?P<width>\d{5,})x(?P<height>\d{5,})(?:_float\.bin|\.y)"
_PATTERNS = [
    re.compile(rf"(?:C7x_(?P<core>\d+)_)?(?P<prefix>.*?)(?P<id>\d{{4}})(?P<outer>{outer}){_TAIL}", re.ASCII)
    for outer in (r"(?:_\d{4,}){2}(?:_\d{5,}){2}", r"(?:_\d{5,}){2}", r"_\d{5,}")
]
_CODE_TYPES = {1: ("int8", "uint8"), 2: ("int16", "uint16"), 4: ("int32",), 8: ("int64",)}
_CONVERTED = "_netFormat"
_ADDED = r"_netFormat|_original|_cropLayer|_multicore_intermediate_layer|(_pad|_flatten)?_+\d+"
_INTERNAL = re.compile(r"(_TIDL_\d+|_det|^tidl_topKcustom_\d+)$")
_STITCHED = "stitch_traces"
_SAME_RUN_SECONDS = 60
_OTHER_MODEL = WarningRecord(
    "different-model",
    "TIDL compiled a model with TI's input_optimization built in (an input ending in Net_IN), and this model "
    "has no such input. Use the rewritten ONNX file as the reference, with --preprocess raw.",
)


@dataclass(frozen=True)
class TraceName:
    subgraph: str
    data_id: int
    shape: Shape
    core: str


def parse_name(name: str) -> TraceName | None:
    """Parse the name of a TIDL trace file; None for any other file."""
    match = next(filter(None, (pattern.fullmatch(name) for pattern in _PATTERNS)), None)
    if match is None:
        return None
    sizes = [*match["outer"].split("_")[1:], match["height"], match["width"]]
    subgraph = match["prefix"].partition("tidl_trace")[2].removeprefix("_").removesuffix("_")
    shape = tuple(map(int, sizes))
    return TraceName(subgraph or match["prefix"], int(match["id"]), shape, match["core"] or "")


def recognises(folder: DumpFolder) -> bool:
    return any(parse_name(path.name) for path in folder.files)


def read(folder: DumpFolder) -> list[Entry]:
    layers: dict[tuple[str, str, int], dict[TraceName, list[Path]]] = defaultdict(lambda: defaultdict(list))
    stitched = {path.parent.parent for path in folder.files if path.parent.name == _STITCHED}
    for path in folder.files:
        if (trace := parse_name(path.name)) and path.parent not in stitched:
            layers[folder.relative(path.parent), trace.subgraph, trace.data_id][trace].append(path)
    names = _read_layer_names(folder, sorted({subgraph for _, subgraph, _ in layers}))
    entries, leftovers = [], []
    order = {subgraph: index for index, subgraph in enumerate(names)}
    for sample, subgraph, data_id in sorted(layers, key=lambda key: (order.get(key[1], len(order)), key[1:])):
        versions = layers[sample, subgraph, data_id]
        _refuse_slices(folder, versions)
        name = names.get(subgraph, {}).get(data_id)
        is_unlisted = subgraph in names and name is None
        newest_first = sorted(versions.items(), key=lambda item: -max(map(getmtime, item[1])))
        for number, (trace, paths) in enumerate(newest_first):
            entry = _make_entry(name or f"{subgraph.rstrip('_')}_{data_id:04d}", trace.shape, paths)
            entry = replace(entry, sample=sample, part=f"{subgraph} {data_id} {number}")
            if is_unlisted:
                entry = replace(entry, refusal="its id is not in layer_info.txt: left by an earlier run?")
            elif name:
                entry = _add_name_hints(entry, data_id, names[subgraph])
            else:
                entry = replace(entry, is_input=data_id == 0)
            if is_unlisted or number or (len(paths) > 1 and entry.codes is None and _is_stale(paths)):
                leftovers.append(paths[0].name)
            entries.append(entry)
    if leftovers:
        message = (
            f"{name_folder(folder.path)} mixes the traces of several runs, in {pluralize(len(leftovers), 'file')} "
            f"such as {leftovers[0]}. The newest that fit the model were used. Empty the folder, and trace one frame "
            "again."
        )
        warn("leftover-files", message)
    return entries


def _refuse_slices(folder: DumpFolder, versions: dict[TraceName, list[Path]]) -> None:
    if len({trace.core for trace in versions} - {""}) > 1:
        raise TracediffError(
            f"{folder.path} holds a multi-core trace, in which each core wrote a slice of a layer: "
            f"{first_few((paths[0].name for paths in versions.values()), 2)}. Compile and trace with "
            "advanced_options:inference_mode 0, or join the slices with TI's stitch_multicore_traces.py."
        )


def _is_stale(paths: list[Path]) -> bool:
    """Whether `_float.bin` is left from an earlier run. A run at debug_level 3 rewrites only the `.y` file."""
    written = {path.suffix: path.stat().st_mtime for path in paths}
    return written[".y"] > written[".bin"] + _SAME_RUN_SECONDS


def _make_entry(name: str, shape: Shape, paths: list[Path]) -> Entry:
    by_suffix = {path.suffix: TensorFile(path) for path in paths}
    real, codes = by_suffix.get(".bin"), by_suffix.get(".y")
    width = codes.path.stat().st_size // max(1, math.prod(shape)) if codes else 0
    # Eight-byte integers are only in the `.y` file, and four-byte ones are copied into `_float.bin` as they are.
    if codes and (real is None or width == 8 or _is_stale(paths)):
        return Entry(name, codes, dtypes=_CODE_TYPES.get(width, _CODE_TYPES[1]), shape=shape)
    return Entry(name, by_suffix[".bin"], dtypes=("float32", "int32"), shape=shape, codes=codes)


def _add_name_hints(entry: Entry, data_id: int, names: dict[int, str]) -> Entry:
    name = entry.name
    if _INTERNAL.search(name):
        return replace(entry, refusal="a step that TIDL added, which the model does not have")
    stem = name.removesuffix(_CONVERTED)
    guesses = strip_suffixes(name, _ADDED) + strip_suffixes(stem, r"\d")[:3]
    entry = replace(entry, guesses=guesses, if_unpaired=_OTHER_MODEL if stem.endswith("Net_IN") else None)
    if stem == name:
        return entry
    # A subgraph's input is converted after its plain name, and an output before.
    is_read_next = any(other == stem and other_id < data_id for other_id, other in names.items())
    return replace(entry, stems=(stem,), stage=1 if is_read_next else -1)


LayerNames = dict[int, str]

_ROW = re.compile(r"\d{1,9}\s+(\d{1,9})\s+(\S.*)", re.ASCII)
_CORE_MODE = re.compile(r"\d+\s+", re.ASCII)
_NET = "_tidl_net.bin"


def parse_layer_info(path: Path) -> LayerNames:
    """Read a subgraph's `layer_info.txt`, which gives the name of each data id."""
    rows, source = [], "the layer_info.txt that TIDL's compiler wrote in tempDir"
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if match := _ROW.fullmatch(line.strip()):
            rows.append((int(match[1]), match[2]))
        elif line.strip():
            raise TracediffError(
                f"Line {number} of {path} should read 'index id name', but reads {line[:60]!r}. "
                f"Give {source}, unchanged."
            )
    if not rows:
        raise TracediffError(f"{path} is empty. Give {source}.")
    if all(_CORE_MODE.match(name) for _, name in rows):
        rows = [(data_id, name.split(maxsplit=1)[1]) for data_id, name in rows]
    return dict(reversed(rows))  # the closing rows repeat id 0, and the first name holds


def _read_layer_names(folder: DumpFolder, subgraphs: list[str]) -> dict[str, LayerNames]:
    """Read the names of each subgraph that has a `layer_info.txt`, with the subgraphs in execution order."""
    given = [file for path in folder.options.layer_info for file in _find_given_files(path)]
    below = _filter_layer_info(folder.files)
    files = below or given if folder.options.is_borrowed else given or below
    owners = {path: simplify_name(path.name.rpartition(_NET)[0]) for path in files}
    names = {}
    for subgraph in subgraphs:
        own = [path for path in files if owners[path] == simplify_name(subgraph)]
        is_nameless = subgraph == "tidl_trace" or ".txt" in subgraph or not all(owners.values())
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
    order = _read_execution_order(files)
    return dict(sorted(names.items(), key=lambda item: (order.get(item[0], 0), natural_order(Path(item[0])))))


def _find_given_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if files := _filter_layer_info(DumpFolder(path).files):
        return files
    problem = "holds no layer_info.txt" if path.exists() else "does not exist"
    raise TracediffError(f"--layer-info {path} {problem}. TIDL's compiler writes it in artifacts/tempDir.")


def _filter_layer_info(files: list[Path]) -> list[Path]:
    return [path for path in files if path.name.endswith("layer_info.txt") and "_calib." not in path.name]


def _read_execution_order(files: list[Path]) -> dict[str, int]:
    beside = {parent / "onnxrtMetaData.txt" for path in files for parent in path.absolute().parents[:2]}
    text = "\n".join(read_text(path) for path in sorted(beside) if path.is_file())
    return {name.strip(): int(index) for index, name in re.findall(r"(\d{1,9}):subGraphName=(.*)", text)}
