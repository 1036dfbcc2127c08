"""Qualcomm QNN and SNPE: a `Result_<n>` folder of headerless files for each input."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from tracediff.dumps.entries import DumpFolder, Entry
from tracediff.dumps.files import ANY_TYPE
from tracediff.dumps.names import add_usual_hints
from tracediff.dumps.readers.generic import entries_of
from tracediff.errors import TracediffError
from tracediff.support.schema import load_json

_RESULT = re.compile(r"Result_\d+")
_NATIVE = "_native"


def recognises(folder: DumpFolder) -> bool:
    return bool(_list_results(folder))


def read(folder: DumpFolder) -> list[Entry]:
    descriptions = [path for path in folder.files if path.name.endswith("_net.json")]
    encodings = {name: found for path in descriptions for name, found in _read_encodings(path).items()}
    entries = []
    for entry in entries_of(folder, _list_results(folder)):
        name = entry.name.removesuffix(_NATIVE)
        entry = replace(entry, layout="NHWC", guesses=(re.sub(r"[._]n[chwf]{2,3}$", "", name),))
        if name != entry.name:
            entry = replace(entry, stems=(name,), stage=-1, dtypes=("uint8", *ANY_TYPE))
            entry = replace(entry, **encodings.get(name, {}))
        entries.append(add_usual_hints(entry))
    return entries


def _list_results(folder: DumpFolder) -> list[Path]:
    raw = [path for path in folder.files if path.suffix == ".raw"]
    return [path for path in raw if any(map(_RESULT.fullmatch, folder.names_above(path)))]


def _read_encodings(path: Path) -> dict[str, dict[str, Any]]:
    """Read each tensor's type, scale and zero point from the converter's description of the model."""
    encodings = {}
    try:
        for name, tensor in load_json(path)["graph"]["tensors"].items():
            given = tensor.get("quant_params", {}).get("scale_offset", {})
            if given.get("scale") and given.get("bitwidth") in (8, 16):
                dtype, scale = f"uint{given['bitwidth']:d}", float(given["scale"])
                encodings[name] = {"dtypes": (dtype,), "scale": scale, "zero_point": -float(given["offset"])}
        return encodings
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise TracediffError(
            f"{path} is not a whole model description from QNN's converter ({error!r:.100}). Copy it again."
        ) from error
