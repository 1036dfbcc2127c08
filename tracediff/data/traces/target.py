"""The folder that a dump goes to: check it, and put the trace there without losing any other file."""

import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from tracediff.base.errors import TracediffError, first_few
from tracediff.data.traces.manifest import MANIFEST, is_trace, read_manifest


def check_target(folder: Path, force: bool, files_read: Iterable[Path] = ()) -> None:
    """Refuse a folder that a trace cannot be renamed into, or whose contents must not be replaced."""
    resolved = folder.resolve()
    if resolved == Path.cwd() or os.path.ismount(resolved):  # as a Docker volume is
        what = "the current folder" if resolved == Path.cwd() else "a mount point"
        raise TracediffError(
            f"-o {folder} is {what}, and a trace needs a folder of its own. Name one inside it, such as "
            f"-o {folder / 'trace'}."
        )
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    if not is_trace(folder):
        raise TracediffError(
            f"{folder} exists and is not a trace, so it is never replaced. Choose another -o."
        )
    _check_forced(folder, force)
    inside = {path.resolve(): path for path in files_read if path.resolve().is_relative_to(resolved)}
    for file in (list_trace_files(folder) or ()) if inside else ():
        if path := inside.get(resolved / file):
            raise TracediffError(
                f"{path} is one of the command's own inputs, and part of the trace in {folder}. Choose another -o."
            )


def list_trace_files(folder: Path) -> set[Path] | None:
    """The files that tracediff wrote in `folder`, relative to it. None if its manifest cannot be read."""
    if not is_trace(folder):
        return set()
    try:
        _, samples, _ = read_manifest(folder)
    except TracediffError:
        return None
    stored = (file for s in samples for file in (*s.tensors.values(), *s.untouched_outputs.values()))
    return {Path(MANIFEST), *(Path(file.file) for file in stored)}


def move_into_place(partial: Path, folder: Path, force: bool) -> None:
    """Replace the trace in `folder` with `partial`. Every other file there keeps its path."""
    if not folder.is_dir():
        partial.rename(folder)
        return
    _check_forced(folder, force)  # a trace may have arrived since the dump began
    own = list_trace_files(folder)
    if own is None:  # with no list to go by, only files of the new trace's names are replaced
        own = list_trace_files(partial) or set()
    own |= {parent for file in own for parent in file.parents}
    if clashes := [path for path in _find_others(folder, own) if os.path.lexists(partial / path)]:
        raise TracediffError(
            f"The new trace would replace {first_few(folder / path for path in clashes)}, which tracediff did "
            "not write. Move that away, or choose another -o."
        )
    # A folder cannot be replaced in one step. If the process dies on the way, all that was there is still
    # whole, under a name that the user can see.
    earlier = folder.with_name(f"{folder.name}.replaced-{os.getpid()}")
    shutil.copymode(folder, partial)
    try:
        folder.rename(earlier)
        partial.rename(folder)
    finally:
        if not folder.exists():
            earlier.rename(folder)
        elif not partial.exists():
            for path in list(_find_others(earlier, own)):
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (earlier / path).rename(folder / path)
    earlier.rename(partial)  # which is then removed


def _check_forced(folder: Path, force: bool) -> None:
    if is_trace(folder) and not force:
        raise TracediffError(
            f"{folder} already holds a trace. Add --force to replace it, or choose another -o."
        )


def _find_others(folder: Path, own: set[Path], below: Path = Path()) -> Iterator[Path]:
    """Yield the topmost entries of `folder` that are not among its `own` files and subfolders."""
    for entry in (folder / below).iterdir():
        path = below / entry.name
        if path not in own:
            yield path
        elif entry.is_dir() and not entry.is_symlink():
            yield from _find_others(folder, own, path)
