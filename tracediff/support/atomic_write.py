"""Write a folder or a file whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from tracediff.errors import TracediffError


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """A hidden path to write to, which takes the place of `target` only if the block succeeds."""
    refuse_special_file(target)
    target = target.resolve()
    partial = target.with_name(f".{target.name}.partial-{os.getpid()}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _clear_abandoned(target)
        yield partial
        _swap(partial, target)
    except OSError as error:
        raise TracediffError(
            f"Cannot write {target}: {error.strerror or error}. Choose a writable place with enough room."
        ) from error
    finally:
        _remove(partial)


def refuse_special_file(target: Path) -> None:
    """Renaming a file into its place would destroy it."""
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise TracediffError(
            f"Cannot write {target}: it is a device, a pipe or a socket. Name a regular file."
        )


def _swap(partial: Path, target: Path) -> None:
    if not (partial.is_dir() and target.is_dir()):
        partial.replace(target)
        return
    # A folder cannot be replaced in one step. If the process dies between these two, the earlier one is
    # still whole, under a name that the user can see.
    earlier = target.with_name(f"{target.name}.replaced-{os.getpid()}")
    try:
        target.rename(earlier)
        partial.rename(target)
    finally:
        if not target.exists():
            earlier.rename(target)
    _remove(earlier.rename(partial))


def _clear_abandoned(target: Path) -> None:
    """What a killed process left behind."""
    for entry in target.parent.iterdir():
        owner = entry.name.removeprefix(f".{target.name}.partial-")
        if owner != entry.name and owner.isdigit() and not psutil.pid_exists(int(owner)):
            _remove(entry)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()
