"""Xilinx and AMD: the dumps of the Vitis AI, Quark and DECENT quantizers, and of VART and DNNDK on the board."""

import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from tracediff.base.arrays import Shape
from tracediff.graph.model import file_sha256
from tracediff.pairing.dumps.dump import DumpFolder
from tracediff.pairing.dumps.readers.generic import entries_of, tensor_files
from tracediff.pairing.values.entries import (
    ANY_TYPE,
    CODES,
    Entry,
    TensorFile,
    add_usual_hints,
    has_shape_line,
    is_parameter,
    read_text,
    simplify_name,
    strip_suffixes,
)

_REAL = "_float"
_FIX_NEURON = r"_int8|_aquant"
_CODES, _DEQUANTIZED = "_QuantizeLinear_Output", "_DequantizeLinear_Output"


def is_vitis(folder: DumpFolder) -> bool:
    paths = [path for path in folder.files if path.suffix in (".bin", ".txt")]
    has_folder = any(name.startswith("dump_results") for name in folder.names_above(*paths))
    return has_folder or any(path.stem.endswith((_REAL, "_aquant", "_aquant_int8")) for path in paths)


def read_vitis(folder: DumpFolder) -> list[Entry]:
    """Vitis AI for TensorFlow and ONNX, and AMD Quark: `<name>.bin` codes and `<name>_float.bin`."""
    paths = [path for path in tensor_files(folder) if "dump_results_weights" not in folder.names_above(path)]
    files: dict[tuple[str, str], Entry] = {}
    for entry in entries_of(folder, paths):
        files.setdefault((entry.sample, entry.name), entry)
    entries = []
    for (sample, stem), entry in files.items():
        name = stem.removesuffix(_REAL)
        if is_parameter(name) or (sample, stem + _REAL) in files:
            continue
        stems = strip_suffixes(name, _FIX_NEURON)
        # Keras layers get a prefix, and only TensorFlow's graphs are channels-last.
        guesses = (name.removeprefix("quant_"),)
        entry = replace(entry, name=name, stems=stems, guesses=guesses, layout="NHWC" if stems else None)
        if name == stem or name.endswith(_CODES):  # a "_float" file has its tensor's own type
            entry = replace(entry, dtypes=CODES, stage=len(stems))
        else:
            quantized = name.removesuffix(_DEQUANTIZED) + _CODES + _REAL
            codes = files.get((sample, name)) or files.get((sample, quantized))
            entry = replace(entry, dtypes=ANY_TYPE, codes=codes.file if codes else None, stage=len(stems))
        entries.append(add_usual_hints(entry))
    return entries


_SHAPES = "shape.txt"
_FIXED = "_fix"


def is_vitis_pytorch(folder: DumpFolder) -> bool:
    homes = {path.parent for path in folder.files if path.name == _SHAPES}
    has_folder = any(name.startswith("deploy_check_data") for name in folder.names_above(*folder.files))
    return has_folder or any(path.parent in homes and path.stem.endswith(_FIXED) for path in folder.files)


def read_vitis_pytorch(folder: DumpFolder) -> list[Entry]:
    """Vitis AI for PyTorch: `<node>.bin`, `<node>_fix.bin` and `shape.txt`, from `deploy_check`."""
    paths = [path for path in folder.files if path.suffix == ".bin" and "_pre_fix_i" not in path.stem]
    quantized = [path for path in paths if "deploy_check_data_float" not in folder.names_above(path)]
    layers: dict[tuple[Path, str], dict[bool, TensorFile]] = {}
    for path in quantized or paths:
        files = layers.setdefault((path.parent, path.stem.removesuffix(_FIXED)), {})
        files[path.stem.endswith(_FIXED)] = TensorFile(path)
    listed = {home: _read_shapes(home / _SHAPES) for home in {home for home, _ in layers}}
    entries = []
    for (home, stem), files in layers.items():
        name, shape = listed[home].get(simplify_name(stem), (stem, None))
        real, codes = files.get(False), files.get(True)
        if not is_parameter(stem):
            entry = Entry(name, real or files[True], folder.relative(home), shape=shape, layout="NHWC")
            entry = replace(entry, codes=codes) if real else replace(entry, dtypes=CODES)
            is_input = bool(re.search(r"(::|__)input_\d+$", name))
            entries.append(replace(entry, guesses=(name.rpartition("::")[2],), is_input=is_input))
    return entries


def _read_shapes(path: Path) -> dict[str, tuple[str, Shape]]:
    rows = [line.partition(":") for line in read_text(path).splitlines()] if path.is_file() else []
    shapes = [(name, tuple(map(int, re.findall(r"[0-9]{1,9}", sizes)))) for sizes, _, name in rows]
    return {simplify_name(name): (name.strip(), shape) for name, shape in shapes}


_DECENT_TABLES = ("quantize_info.txt", "fix_info.txt")


def is_decent(folder: DumpFolder) -> bool:
    has_table = any(path.name in _DECENT_TABLES for path in folder.files)
    texts = [path for path in folder.files if path.suffix == ".txt"]
    return has_table or "dump_gpu" in folder.names_above(*folder.files) or any(map(has_shape_line, texts))


def read_decent(folder: DumpFolder) -> list[Entry]:
    """DECENT and vai_q_caffe: `dump_gpu/<layer>.bin` codes, or text under a line that gives the shape."""
    tables = [path for path in folder.files if path.name in _DECENT_TABLES]
    scales = {name: scale for path in tables for name, scale in _read_decent_scales(path).items()}
    entries = []
    for entry in entries_of(folder, [path for path in tensor_files(folder) if path not in tables]):
        if is_parameter(entry.name):
            continue
        if entry.file.is_text and has_shape_line(entry.file.path):
            stems = strip_suffixes(entry.name, "_fixed")
            entry = replace(entry, dtypes=("float32",), stems=stems, stage=len(stems))
        else:
            scale = scales.get(simplify_name(entry.name))
            entry = replace(entry, dtypes=("int8",), layout="NHWC", scale=scale)
        entries.append(add_usual_hints(entry))
    return entries


def _read_decent_scales(path: Path) -> dict[str, float]:
    """Read each layer's output scale. A line is an index, a name, and pairs of bits and fix position."""
    scales = {}
    for line in read_text(path).splitlines():
        if match := re.fullmatch(r"\s*\d+\s+(\S+)((?:\s+\d+\s+-?\d{1,2})+)\s*", line, re.ASCII):
            positions = [int(word) for word in match[2].split()[1::2]]
            # A layer with weights lists its output second, and any other last. The file gives no types.
            if len(positions) != 3 or positions[1] == positions[2]:
                scales[simplify_name(match[1])] = 2.0 ** -positions[1 if len(positions) == 4 else -1]
    return scales


_VART_FILE = re.compile(r"([0-9]+)\.(.+)\.bin")
_VART_FOLDERS = ("input", "internal", "output")
_VART_SUFFIXES = r"_aquant|(_inserted)?_fix(_\d+)?|_(up|down)load_\d+"


def is_vart(folder: DumpFolder) -> bool:
    return bool(read_vart(folder))


def read_vart(folder: DumpFolder) -> list[Entry]:
    """VART on the board: `<subgraph>/{input,internal,output}/<batch index>.<tensor>.bin`."""
    entries = []
    for path in folder.files:
        if (match := _VART_FILE.fullmatch(path.name)) and folder.names_above(path)[-1] in _VART_FOLDERS:
            batch_index, name = match.groups()
            sample = (Path(folder.relative(path)).parent.parent.parent / batch_index).as_posix()
            entry = Entry(name, TensorFile(path), sample, dtypes=("int8",), layout="NHWC")
            stems = strip_suffixes(name, _VART_SUFFIXES)
            entries.append(replace(entry, stems=stems, is_input=path.parent.name == "input"))
    return entries


_DNNDK_FILE = re.compile(r"(?P<node>.+_.+)_(?P<side>in|out)(?P<port>[0-9]{0,3})\.bin")


def is_dnndk(folder: DumpFolder) -> bool:
    ports = [path for path in folder.files if _DNNDK_FILE.fullmatch(path.name)]
    is_in_run = any(re.fullmatch(r"dump_\d+", name) for name in folder.names_above(*ports))
    return is_in_run or any(path.name.endswith("_fixinfo.txt") for path in folder.files)


def read_dnndk(folder: DumpFolder) -> list[Entry]:
    """DNNDK on the board: `<kernel>_<node>_out<k>.bin`, with fix positions in `_fixinfo.txt`."""
    ports = {path: match for path in folder.files if (match := _DNNDK_FILE.fullmatch(path.name))}
    kernel = os.path.commonprefix([match["node"] for match in ports.values()])  # noqa: RUF071 (not paths)
    written = {(path.parent, file_sha256(path)) for path, match in ports.items() if match["side"] == "out"}
    input_counts = Counter((path.parent, f["node"]) for path, f in ports.items() if f["side"] == "in")
    entries = []
    for path, match in ports.items():
        node, port, sample = match["node"], int(match["port"] or 0), folder.relative(path.parent)
        entry = Entry(path.stem, TensorFile(path), sample, dtypes=("int8",), layout="NHWC")
        scales = _read_dnndk_scales(path.with_name(f"{node}_fixinfo.txt"))
        if match["side"] == "out":
            port += input_counts[path.parent, node] or 1
            # Nothing marks where the kernel's name ends and the node's begins.
            tails = {cut.end(): node[cut.end() :] for cut in re.finditer("_", node)}
            stems = tuple(tail for start, tail in tails.items() if start <= len(kernel) and len(ports) > 1)
            entry = replace(entry, stems=stems, guesses=tuple(tails.values()))
        elif (path.parent, file_sha256(path)) in written:
            continue
        entries.append(replace(entry, scale=scales.get(port), is_input=match["side"] == "in"))
    return entries


def _read_dnndk_scales(path: Path) -> dict[int, float]:
    """Read each port's scale, from pairs of bits and fix position: inputs, outputs, then parameters."""
    positions = re.findall(r"-?[0-9]+", read_text(path))[1::2] if path.is_file() else []
    return {port: 2.0 ** -int(text) for port, text in enumerate(positions) if len(text.lstrip("-")) < 3}
