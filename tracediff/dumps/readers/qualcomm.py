"""Qualcomm QNN and SNPE: a `Result_<n>` folder of headerless files for each input."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from tracediff.dumps.entries import DumpFolder, Entry
from tracediff.dumps.files import ANY_TYPE
from tracediff.dumps.names import add_usual_hints
from tracediff.dumps.readers.generic import entries_of
from tracediff.errors import TracediffError

_RESULT = re.compile(r"Result_\d+")
_NATIVE = "_native"


def recognises(folder: DumpFolder) -> bool:
    return bool(_results(folder))


def read(folder: DumpFolder) -> list[Entry]:
    encodings = {
        name: encoding
        for path in folder.files
        if path.name.endswith("_net.json")
        for name, encoding in _encodings(path).items()
    }
    entries = []
    for entry in entries_of(folder, _results(folder)):
        name = entry.name.removesuffix(_NATIVE)
        entry = replace(entry, layout="NHWC", guesses=(re.sub(r"[._]n[chwf]{2,3}$", "", name),))
        if name != entry.name:
            entry = replace(entry, stems=(name,), stage=-1, dtypes=("uint8", *ANY_TYPE))
            entry = replace(entry, **encodings.get(name, {}))
        entries.append(add_usual_hints(entry))
    return entries


def _results(folder: DumpFolder) -> list[Path]:
    raw = [path for path in folder.files if path.suffix == ".raw"]
    return [path for path in raw if any(map(_RESULT.fullmatch, folder.names_above(path)))]


def _encodings(path: Path) -> dict[str, dict[str, Any]]:
    """From the converter's description of the model. Its offset is the negated zero point."""
    try:
        tensors = json.loads(path.read_bytes())["graph"]["tensors"]
        found = {
            name: tensor.get("quant_params", {}).get("scale_offset", {}) for name, tensor in tensors.items()
        }
        return {
            name: {
                "dtypes": (f"uint{e['bitwidth']:d}",),
                "scale": float(e["scale"]),
                "zero_point": -float(e["offset"]),
            }
            for name, e in found.items()
            if e.get("scale") and e.get("bitwidth") in (8, 16)
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise TracediffError(
            f"{path} is not a whole model description from QNN's converter ({error!r:.100}). Copy it again."
        ) from error
