"""Recognise a dump by its content, and read it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from tracediff.base.errors import TracediffError, collect_warnings, first_few
from tracediff.base.wrong_files import refuse_other_format
from tracediff.data.traces.folder import MANIFEST
from tracediff.pairing.dumps.dump import Dump, DumpFolder, DumpOptions, group_into_samples
from tracediff.pairing.dumps.map_csv import apply_map, find_files, read_map
from tracediff.pairing.dumps.readers import (
    generic,
    kneron,
    mnn,
    polygraphy,
    qualcomm,
    rknn,
    tidl,
    tpu_mlir,
    xilinx,
)
from tracediff.pairing.values.entries import Entry


@dataclass(frozen=True)
class DumpReader:
    recognises: Callable[[DumpFolder], bool]
    read: Callable[[DumpFolder], list[Entry]]
    is_ordered: bool = False


# The first that recognises a folder reads it.
READERS = {
    "tidl": DumpReader(tidl.recognises, tidl.read, is_ordered=True),
    "kneron": DumpReader(kneron.recognises, kneron.read),
    "rknn": DumpReader(rknn.recognises, rknn.read, is_ordered=True),
    "dnndk": DumpReader(xilinx.is_dnndk, xilinx.read_dnndk),
    "vart": DumpReader(xilinx.is_vart, xilinx.read_vart),
    "vitis-pytorch": DumpReader(xilinx.is_vitis_pytorch, xilinx.read_vitis_pytorch),
    "vitis": DumpReader(xilinx.is_vitis, xilinx.read_vitis),
    "decent": DumpReader(xilinx.is_decent, xilinx.read_decent),
    "polygraphy": DumpReader(polygraphy.recognises, polygraphy.read, is_ordered=True),
    "qualcomm": DumpReader(qualcomm.recognises, qualcomm.read),
    "tpu-mlir": DumpReader(tpu_mlir.recognises, tpu_mlir.read, is_ordered=True),
    "mnn": DumpReader(mnn.recognises, mnn.read),
    "generic": DumpReader(generic.recognises, generic.read),
}
_SAVE_TENSORS = "If these files are tensors, save each with np.save(name, tensor.numpy())"
_TRACE_FILE = re.compile(r"(^|/)sample_\d{4,}/(untouched/)?\d{4,}_[^/]*$")


def is_dump_file(path: Path) -> bool:
    return path.suffix.lower() in (".json", ".npz", ".npy", ".txt", ".bin", ".raw")


def read_dump(path: Path, options: DumpOptions) -> Dump:
    """Read a folder, an .npz, or Polygraphy's JSON, where FILE#RUNNER chooses one of several runners."""
    file, mark, runner = str(path).partition(".json#")
    if mark and not path.exists():
        path, options = Path(f"{file}.json"), replace(options, runner=runner)
    if not path.exists():
        raise TracediffError(f"{path} does not exist. Give a model, a trace folder or a vendor's dump.")
    folder = DumpFolder(path, options)
    _refuse_unfinished_trace(folder)
    if not (options.kind or options.map):
        _refuse_model(folder)
    recognised = (name for name, reader in READERS.items() if reader.recognises(folder))
    kind = options.kind or next(recognised, "generic")
    if kind not in READERS:
        raise TracediffError(f"Unknown --source-kind {kind!r}. Choose from {', '.join(READERS)}.")
    with collect_warnings() as warnings:
        dump = group_into_samples(kind, folder, _read_entries(kind, folder), READERS[kind].is_ordered)
    return replace(dump, warnings=tuple(warnings))


def _read_entries(kind: str, folder: DumpFolder) -> list[Entry]:
    path, options, entries = folder.path, folder.options, READERS[kind].read(folder)
    if options.map:
        rows = read_map(options.map)
        if not options.is_borrowed or all(find_files(folder, row["file"]) for row in rows):
            entries = apply_map(folder, entries, rows)
    if not entries:
        for file in folder.files:
            may_be_tensor = len(folder.files) > 1 and file.suffix == ".pt"
            refuse_other_format(file, _SAVE_TENSORS if may_be_tensor else None)
        wanted = f"a {kind} dump" if options.kind else f"a trace (it has no {MANIFEST}) or a vendor's dump"
        raise TracediffError(
            f"{path} is not {wanted}: found no tensor files among {first_few(map(folder.relative, folder.files))}. "
            "Give the folder that the toolchain wrote, or describe its files with --map."
        )
    return entries


def _refuse_model(folder: DumpFolder) -> None:
    """Refuse a model that would pass for a dump: a folder, or one with its weights in a .bin file."""
    refuse_other_format(folder.path)
    binaries = [path for path in folder.files if path.suffix.lower() == ".bin"]
    if len(binaries) == 1 == len(generic.tensor_files(folder)):
        refuse_other_format(binaries[0])
        refuse_other_format(binaries[0].with_suffix(".param"))


def _refuse_unfinished_trace(folder: DumpFolder) -> None:
    is_staged = any(re.fullmatch(r"\..+\.partial-\d+", part) for part in folder.path.resolve().parts[-2:])
    names = [f"{folder.root.resolve().name}/{folder.relative(path)}" for path in folder.files]
    if is_staged or (names and all(map(_TRACE_FILE.search, names))):
        raise TracediffError(
            f"{folder.path} is an unfinished or incomplete tracediff trace: it has no whole {MANIFEST}. "
            "Dump or copy the trace again."
        )
