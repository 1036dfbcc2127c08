"""Check the files that a command will write before the long work, not after it."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tracediff.errors import TracediffError

if TYPE_CHECKING:
    from tracediff.inputs.samples import Inputs


def check_outputs(
    outputs: Iterable[Path | None], sources: Iterable[Path | None], inputs: "Inputs | None" = None
) -> None:
    """Each output must be writable, named once, and none of the files that the command reads."""
    paths = list(filter(None, outputs))
    for place, path in enumerate(paths):
        _check_writable(path)
        if path.resolve() in [other.resolve() for other in paths[:place]]:
            raise TracediffError(f"{path} is named for two results. Give each its own file.")
    if replaced := [path for path in paths if path.exists()]:
        for file in filter(Path.exists, _files_read(sources, inputs)):
            if any(map(file.samefile, replaced)):
                raise TracediffError(
                    f"{file} is one of the command's own inputs. Choose another file to write."
                )


def _check_writable(path: Path) -> None:
    from tracediff.support.atomic_write import refuse_special_file

    refuse_special_file(path)
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        found = "it is a folder" if path.is_dir() else f"{folder} is not a writable folder"
        raise TracediffError(f"Cannot write {path}: {found}. Choose another file.")


def _files_read(sources: Iterable[Path | None], inputs: "Inputs | None") -> Iterator[Path]:
    """List the samples, and the sources with their weights or their manifests."""
    from tracediff.runners.table import list_model_files
    from tracediff.traces.manifest import MANIFEST

    yield from inputs.paths if inputs else ()
    for source in filter(None, sources):
        yield from (source / MANIFEST, *list_model_files(source))
