"""Qualcomm QNN and SNPE: a `Result_<n>` folder of headerless files for each input."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from tracediff.base.errors import TracediffError
from tracediff.base.schema import load_json
from tracediff.pairing.dumps.dump import DumpFolder
from tracediff.pairing.dumps.readers.generic import entries_of
from tracediff.pairing.values.entries import ANY_TYPE, Entry, add_usual_hints

_RESULT = re.compile(r"Result_\d+")
_NATIVE = "_native"
# 3 and 4 are fixed point, and 5 is bool.
_KINDS = {0: "int", 1: "uint", 2: "float", 3: "int", 4: "uint", 5: "uint"}


def recognises(folder: DumpFolder) -> bool:
    return bool(_list_results(folder))


def read(folder: DumpFolder) -> list[Entry]:
    descriptions = [path for path in folder.files if path.name.endswith("_net.json")]
    encodings = {name: encoding for path in descriptions for name, encoding in _read_encodings(path).items()}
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
    name = f"{_KINDS.get(code >> 8)}{code & 0xFF:x}"
    return name if name in (*ANY_TYPE, "uint32", "uint64") else None
