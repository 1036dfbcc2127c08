"""NVIDIA Polygraphy: the JSON of `--save-outputs` and `--save-inputs`, with arrays as encoded .npy files."""

from pathlib import Path

from tracediff.data.inputs.files import load_iterations
from tracediff.pairing.dumps.dump import DumpFolder
from tracediff.pairing.values.entries import Entry, TensorFile, add_usual_hints


def recognises(folder: DumpFolder) -> bool:
    return any(_holds(path, b'"lst"') for path in folder.files)


def read(folder: DumpFolder) -> list[Entry]:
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
