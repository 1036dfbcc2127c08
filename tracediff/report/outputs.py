"""Check the files that a command will write before the long work, not after it."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tracediff.base.errors import TracediffError

if TYPE_CHECKING:
    from tracediff.data.inputs.samples import Inputs

_REPORT_SUFFIXES = (".csv", ".md", ".html", ".zip")  # no dump keeps tensors in these
_REPORT_START = re.compile(rb'\{\s*"schema": ')


def check_outputs(
    outputs: Iterable[Path | None], sources: Iterable[Path | None], inputs: "Inputs | None" = None
) -> None:
    """Refuse an output that is not writable, is named twice, or is a file that the command reads."""
    paths = list(filter(None, outputs))
    for place, path in enumerate(paths):
        _check_writable(path)
        if path.resolve() in [other.resolve() for other in paths[:place]]:
            raise TracediffError(f"{path} is named for two results. Give each its own file.")
    if replaced := [path for path in paths if path.exists()]:
        samples = inputs.paths if inputs else []
        for file in (*samples, *(file for source in sources if source for file in _list_files(source))):
            if os.path.exists(file) and any(map(file.samefile, replaced)):  # noqa: PTH110 (never raises)
                raise TracediffError(
                    f"{file} is one of the command's own inputs. Choose another file to write."
                )


def _check_writable(path: Path) -> None:
    from tracediff.base.atomic_write import check_replaceable

    check_replaceable(path)
    parents = path.absolute().parents  # on Windows, even the drive may be missing
    folder = next((parent for parent in parents if parent.exists()), Path(path.anchor))
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        problem = "it is a folder" if path.is_dir() else f"{folder} is not a writable folder"
        raise TracediffError(f"Cannot write {path}: {problem}. Choose another file.")


def _list_files(source: Path) -> Iterator[Path]:
    """List what opening `source` may read: a model with its weights, a trace with its model, or a dump."""
    from tracediff.backends.table import list_model_files
    from tracediff.data.traces.folder import SavedTrace, is_trace
    from tracediff.data.traces.writer import list_trace_files

    if is_trace(source):
        yield from (source / file for file in list_trace_files(source) or ())
        with suppress(TracediffError):  # the command will report the damage
            if model := SavedTrace(source).info.model_path:
                yield from list_model_files(model)
    elif source.is_dir():
        yield from (file for file in source.rglob("*") if file.is_file() and not _is_report(file))
        yield from source.resolve().parent.glob("map_name_to_file.txt")  # RKNN's, one folder up
    else:
        yield from list_model_files(source)
        yield source.parent / f"{source.stem}.encodings"  # AIMET's
        yield Path(re.sub(r"(?<=\.json)#.*", "", str(source)))  # Polygraphy's FILE#RUNNER
        if source.suffix.lower() == ".caffemodel":
            yield from source.parent.glob("*.prototxt")


def _is_report(file: Path) -> bool:
    """Whether a file in a dump's folder may be an earlier result, which the command is free to replace."""
    if file.suffix.lower() != ".json":
        return file.suffix.lower() in _REPORT_SUFFIXES
    with file.open("rb") as stream:
        return bool(_REPORT_START.match(stream.read(20)))
