"""TI TIDL: `_float.bin` and `.y` traces, named by data id, with `layer_info.txt` to name the ids."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from tracediff.dumps.entries import DumpFolder, Entry
from tracediff.dumps.files import TensorFile
from tracediff.dumps.names import strip_suffixes
from tracediff.dumps.readers.tidl_layer_info import layer_names
from tracediff.errors import TracediffError, WarningRecord, first_few, pluralize, warn
from tracediff.support.arrays import Shape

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
    found = next(filter(None, (pattern.fullmatch(name) for pattern in _PATTERNS)), None)
    if found is None:
        return None
    sizes = [*found["outer"].split("_")[1:], found["height"], found["width"]]
    subgraph = found["prefix"].partition("tidl_trace")[2].removeprefix("_").removesuffix("_")
    return TraceName(
        subgraph or found["prefix"], int(found["id"]), tuple(map(int, sizes)), found["core"] or ""
    )


def recognises(folder: DumpFolder) -> bool:
    return any(parse_name(path.name) for path in folder.files)


def read(folder: DumpFolder) -> list[Entry]:
    layers: dict[tuple[str, str, int], dict[TraceName, list[Path]]] = defaultdict(lambda: defaultdict(list))
    stitched = {path.parent.parent for path in folder.files if path.parent.name == _STITCHED}
    for path in folder.files:
        if (trace := parse_name(path.name)) and path.parent not in stitched:
            layers[folder.relative(path.parent), trace.subgraph, trace.data_id][trace].append(path)
    names = layer_names(folder, sorted({subgraph for _, subgraph, _ in layers}))
    entries, leftovers = [], []
    places = {subgraph: place for place, subgraph in enumerate(names)}
    for sample, subgraph, data_id in sorted(
        layers, key=lambda key: (places.get(key[1], len(places)), key[1:])
    ):
        versions = layers[sample, subgraph, data_id]
        _refuse_slices(folder, versions)
        name = names.get(subgraph, {}).get(data_id)
        is_unlisted = subgraph in names and name is None
        newest_first = sorted(versions.items(), key=lambda item: -max(map(_written, item[1])))
        for number, (trace, paths) in enumerate(newest_first):
            entry = _entry(name or f"{subgraph.rstrip('_')}_{data_id:04d}", trace.shape, paths)
            entry = replace(entry, sample=sample, part=f"{subgraph} {data_id} {number}")
            if is_unlisted:
                entry = replace(entry, refusal="its id is not in layer_info.txt: left by an earlier run?")
            elif name:
                entry = _with_name_hints(entry, data_id, names[subgraph])
            else:
                entry = replace(entry, is_input=data_id == 0)
            if is_unlisted or number or (len(paths) > 1 and entry.codes is None and _is_stale(paths)):
                leftovers.append(paths[0].name)
            entries.append(entry)
    if leftovers:
        message = (
            f"{folder.path.name} mixes the traces of several runs, in {pluralize(len(leftovers), 'file')} such as "
            f"{leftovers[0]}. The newest that fit the model were used. Empty the folder, and trace one frame again."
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


def _written(path: Path) -> float:
    return path.stat().st_mtime


def _is_stale(paths: list[Path]) -> bool:
    """A run at debug_level 3 rewrites the `.y` file, and leaves an earlier run's `_float.bin` beside it."""
    written = {path.suffix: _written(path) for path in paths}
    return written[".y"] > written[".bin"] + _SAME_RUN_SECONDS


def _entry(name: str, shape: Shape, paths: list[Path]) -> Entry:
    by_suffix = {path.suffix: TensorFile(path) for path in paths}
    real, codes = by_suffix.get(".bin"), by_suffix.get(".y")
    width = codes.path.stat().st_size // max(1, math.prod(shape)) if codes else 0
    # Eight-byte integers are only in the `.y` file, and four-byte ones are copied into `_float.bin` as they are.
    if codes and (real is None or width == 8 or _is_stale(paths)):
        return Entry(name, codes, dtypes=_CODE_TYPES.get(width, _CODE_TYPES[1]), shape=shape)
    return Entry(name, by_suffix[".bin"], dtypes=("float32", "int32"), shape=shape, codes=codes)


def _with_name_hints(entry: Entry, data_id: int, names: dict[int, str]) -> Entry:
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
