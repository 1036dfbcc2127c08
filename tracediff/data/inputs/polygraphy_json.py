"""Read the JSON that Polygraphy saves inputs and outputs in. Its arrays are encoded .npy files."""

import base64
import io
import zipfile
import zlib
from pathlib import Path
from typing import Any

from tracediff.base.arrays import Array, Tensors, read_member, read_npy
from tracediff.base.errors import TracediffError, first_few
from tracediff.base.schema import load_json

_DAMAGE = (ValueError, KeyError, TypeError, IndexError, AttributeError, zipfile.BadZipFile, zlib.error)


def load_iterations(path: Path, runner: str | None = None) -> list[Tensors]:
    """Load the tensors of each iteration in a file of inputs or of outputs."""
    try:
        document = load_json(path)
        if isinstance(document, dict) and "lst" in document:
            document = [iteration["outputs"] for iteration in _choose_runner(path, document["lst"], runner)]
        return [
            {name: _decode_array(value, f"{name} in {path}") for name, value in iteration.items()}
            for iteration in (document if isinstance(document, list) else [document])
        ]
    except _DAMAGE as error:
        raise TracediffError(
            f"{path} is not a whole file of Polygraphy's --save-outputs or --save-inputs ({error!r:.100}). "
            "Save or copy it again."
        ) from error


def _choose_runner(path: Path, runs: list[tuple[str, list[Any]]], runner: str | None) -> list[Any]:
    chosen = [iterations for name, iterations in runs if name.startswith(runner or "")]
    if len(chosen) != 1:
        raise TracediffError(
            f"{path} holds the runners {first_few(name for name, _ in runs)}. Choose one by the start of its name, "
            f"as in '{path}#{runs[-1][0].partition('-runner')[0]}'."
        )
    return chosen[0]


def _decode_array(value: dict[str, Any], label: str) -> Array:
    value = value.get("values", value)
    if "tensor" in value:
        raise TracediffError(
            f"{label} was saved by torch.save, a pickle, which tracediff never loads. Save NumPy arrays instead."
        )
    text = value["array"]
    data = text.encode("latin-1") if text.startswith(("\x93NUMPY", "PK\x03")) else base64.b64decode(text)
    if data.startswith(b"PK"):  # older releases wrap the array in an .npz
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return read_member(archive, archive.infolist()[0], label)
    return read_npy(io.BytesIO(data), len(data), label)
