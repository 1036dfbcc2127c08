"""The short readers: Kneron, Rockchip, NVIDIA's Polygraphy, Qualcomm, Sophgo and MNN."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from tracediff.base.errors import TracediffError, first_few, warn
from tracediff.base.paths import name_folder
from tracediff.base.schema import load_json
from tracediff.data.inputs.files import load_iterations
from tracediff.pairing.dumps.dump import DumpFolder
from tracediff.pairing.dumps.readers import generic
from tracediff.pairing.values.entries import (
    ANY_TYPE,
    Entry,
    TensorFile,
    add_usual_hints,
    npz_members,
    read_text,
    strip_suffixes,
)

_KNERON_FILE = re.compile(r"layer_(?:output|input)_(.+)_(fl|fx)\.txt")
_RKNN_NAMES = "map_name_to_file.txt"
_RKNN_RUNS = ("simulator", "golden", "runtime")
_RKNN_CONVERTED = r"_+(int8|int16|float16)"
_RKNN_ADDED = _RKNN_CONVERTED + r"|[-_](rs|sw|mm|tp|pad)"
_QNN_RESULT = re.compile(r"Result_\d+")
_QNN_NATIVE = "_native"
# 3 and 4 are fixed point, and 5 is bool.
_QNN_KINDS = {0: "int", 1: "uint", 2: "float", 3: "int", 4: "uint", 5: "uint"}
_TPU_MLIR_SIMULATED = "_tpu_outputs.npz"
_TPU_MLIR_CAST = re.compile(r"(.+)_([su]?i(?:4|8|16|32)|b?f16|f32)")
_MNN_AS_CONV = "__matmul_converted"
_MNN_HELPER = rf"_raster_\d+|{_MNN_AS_CONV}"


def is_kneron(folder: DumpFolder) -> bool:
    return any(_KNERON_FILE.fullmatch(path.name) for path in folder.files)


def read_kneron(folder: DumpFolder) -> list[Entry]:
    """Kneron's Dynasty simulator: `layer_output_<name>_fl.txt` holds real values and `_fx.txt` their integers."""
    layers: dict[tuple[str, str], dict[str, TensorFile]] = {}
    for path in folder.files:
        if match := _KNERON_FILE.fullmatch(path.name):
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


def is_rknn(folder: DumpFolder) -> bool:
    snapshots = (run.parent for run in _find_runs(folder))
    return any((snapshot / _RKNN_NAMES).is_file() or (snapshot / "golden").is_dir() for snapshot in snapshots)


def read_rknn(folder: DumpFolder) -> list[Entry]:
    """Rockchip RKNN: the snapshot that `accuracy_analysis` writes."""
    entries: list[Entry] = []
    root = folder.root.resolve()
    for run, paths in _find_runs(folder).items():
        sample = run.parent.relative_to(root).as_posix() if run.parent.is_relative_to(root) else "."
        names = _read_names(run.parent / _RKNN_NAMES)
        # The text copies keep only six decimals, and no shape.
        files = {path.stem: path for suffix in (".txt", ".npy") for path in paths if path.suffix == suffix}
        for stem in [stem for stem in names | files if stem in files]:
            name = names.get(stem, stem)
            stems = strip_suffixes(name, _RKNN_CONVERTED)
            follows_plain = stems and any((e.name, e.sample) == (stems[0], sample) for e in entries)
            stage = 1 if follows_plain and name.endswith(("_int8", "_int16")) else -len(stems)
            entry = Entry(name, TensorFile(files[stem]), sample, stems=stems, stage=stage)
            entries.append(replace(entry, guesses=strip_suffixes(name, _RKNN_ADDED)))
    return entries


def _find_runs(folder: DumpFolder) -> dict[Path, list[Path]]:
    """Group the files by run: the simulator's in each snapshot, or the run that the user named."""
    runs: dict[Path, list[Path]] = {}
    root = folder.root.resolve()
    for path in folder.files:
        parent = root / folder.relative(path.parent)
        run = parent.parent if parent.name == "npy" else parent
        if run.name == _RKNN_RUNS[0] or (run.name in _RKNN_RUNS and root.is_relative_to(run)):
            runs.setdefault(run, []).append(path)
    return runs


def _read_names(path: Path) -> dict[str, str]:
    lines = read_text(path).splitlines() if path.is_file() else []
    rows = [line.strip().rsplit(maxsplit=1) for line in lines]
    return {Path(row[1]).stem: row[0] for row in rows if len(row) == 2}


def is_polygraphy(folder: DumpFolder) -> bool:
    return any(_holds(path, b'"lst"') for path in folder.files)


def read_polygraphy(folder: DumpFolder) -> list[Entry]:
    """NVIDIA Polygraphy: the JSON of `--save-outputs` and `--save-inputs`, with arrays as encoded .npy files."""
    outputs = [path for path in folder.files if _holds(path, b'"lst"')]
    inputs = [path for path in folder.files if path not in outputs and _holds(path, b'"array"')]
    entries = []
    for paths in (inputs, outputs):
        runs = [(path, values) for path in paths for values in load_iterations(path, folder.options.runner)]
        for sample, (path, values) in enumerate(runs):
            entries += [Entry(name, TensorFile(path, name, values[name]), f"#{sample}") for name in values]
    return list(map(add_usual_hints, entries))


def _holds(path: Path, key: bytes) -> bool:
    if path.suffix.lower() != ".json":
        return False
    with path.open("rb") as file:
        return key in file.read(1000)


def is_qualcomm(folder: DumpFolder) -> bool:
    return bool(_list_qualcomm_results(folder))


def read_qualcomm(folder: DumpFolder) -> list[Entry]:
    """Qualcomm QNN and SNPE: a `Result_<n>` folder of headerless files for each input."""
    descriptions = [path for path in folder.files if path.name.endswith("_net.json")]
    encodings = {name: encoding for path in descriptions for name, encoding in _read_encodings(path).items()}
    entries = []
    for entry in generic.entries_of(folder, _list_qualcomm_results(folder)):
        name = entry.name.removesuffix(_QNN_NATIVE)
        entry = replace(entry, layout="NHWC", guesses=(re.sub(r"[._]n[chwf]{2,3}$", "", name),))
        if name != entry.name:
            entry = replace(entry, stems=(name,), stage=-1, dtypes=("uint8", *ANY_TYPE))
            entry = replace(entry, **encodings.get(name, {}))
        entries.append(add_usual_hints(entry))
    return entries


def _list_qualcomm_results(folder: DumpFolder) -> list[Path]:
    raw = [path for path in folder.files if path.suffix == ".raw"]
    return [path for path in raw if any(map(_QNN_RESULT.fullmatch, folder.names_above(path)))]


def _read_encodings(path: Path) -> dict[str, dict[str, Any]]:
    """Read each tensor's type, scale and zero point from the converter's description of the model."""
    encodings: dict[str, dict[str, Any]] = {}
    try:
        for name, tensor in load_json(path)["graph"]["tensors"].items():
            given = tensor.get("quant_params", {}).get("scale_offset", {})
            unsigned = {8: "uint8", 16: "uint16"}.get(given.get("bitwidth"))
            if dtype := _name_type(tensor.get("data_type")) or unsigned:
                encodings[name] = {"dtypes": (dtype,)}
            if dtype and "int" in dtype and given.get("scale"):
                encodings[name] |= {"scale": float(given["scale"]), "zero_point": -float(given["offset"])}
        return encodings
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise TracediffError(
            f"{path} is not a whole model description from QNN's converter ({error!r:.100}). Copy it again."
        ) from error


def _name_type(code: object) -> str | None:
    """Name a Qnn_DataType_t. In hexadecimal it is a kind and then its bits, so 0x0316 is a signed 16-bit code."""
    if not isinstance(code, int):
        return None
    name = f"{_QNN_KINDS.get(code >> 8)}{code & 0xFF:x}"
    return name if name in (*ANY_TYPE, "uint32", "uint64") else None


def is_tpu_mlir(folder: DumpFolder) -> bool:
    paths = _list_tpu_mlir_results(folder)
    if any(path.name.lower().endswith(_TPU_MLIR_SIMULATED) for path in paths):
        return True
    names = npz_members(paths[0]) if len(paths) == 1 else []
    return 2 * sum(bool(_strip_operator(name)) for name in names) > len(names)


def read_tpu_mlir(folder: DumpFolder) -> list[Entry]:
    """Sophgo's tpu-mlir: an .npz of real values in graph order, keyed `<ONNX tensor>_<operator>`."""
    paths = _list_tpu_mlir_results(folder)
    if len({path.parent for path in paths}) < len(paths):
        raise TracediffError(
            f"{folder.path} holds several runs of tpu-mlir: {first_few(map(folder.relative, paths), 3)}. "
            "Give one of them. If they are samples of one build, put each in a subfolder, under one name."
        )
    entries = generic.entries_of(folder, paths)
    names = {entry.name for entry in entries}
    return [_add_tpu_mlir_hints(entry, names) for entry in entries]


def _list_tpu_mlir_results(folder: DumpFolder) -> list[Path]:
    """List the simulated runs, or a sole archive. The working folder also holds weights, and the float run."""
    archives = [path for path in folder.files if path.suffix.lower() == ".npz"]
    simulated = [path for path in archives if path.name.lower().endswith(_TPU_MLIR_SIMULATED)]
    return archives if len(folder.files) == 1 else simulated


def _add_tpu_mlir_hints(entry: Entry, names: set[str]) -> Entry:
    # A cast is named after its source, perhaps then after its reader, and last after its type.
    cast = _TPU_MLIR_CAST.fullmatch(entry.name)
    if cast and (sources := [name for name in names if cast[1].startswith(name)]):
        source = max(sources, key=len)
        return replace(entry, stems=(source, *_strip_operator(source)), stage=1)
    return replace(entry, stems=_strip_operator(entry.name))


def _strip_operator(name: str) -> tuple[str, ...]:
    tensor, _, operator = name.rpartition("_")
    return (tensor,) if tensor and onnx.defs.has(operator) else ()


def is_mnn(folder: DumpFolder) -> bool:
    entries = generic.entries_of(folder, generic.tensor_files(folder))
    return any(strip_suffixes(entry.name, _MNN_HELPER) for entry in entries)


def read_mnn(folder: DumpFolder) -> list[Entry]:
    """Alibaba's MNN: what a callback saves of each operator's result, under the operator's name."""
    entries = generic.read(folder)
    names = {entry.name for entry in entries}
    return [_add_mnn_hints(entry, names) for entry in entries]


def _add_mnn_hints(entry: Entry, names: set[str]) -> Entry:
    if entry.name.endswith(_MNN_AS_CONV):
        return replace(entry, stems=strip_suffixes(entry.name, _MNN_AS_CONV))
    # A raster step may hold its operator's input, a value in between, or the only copy of its result.
    operator = strip_suffixes(entry.name, _MNN_HELPER)[-1:]
    return replace(entry, guesses=operator if names.isdisjoint(operator) else ())
