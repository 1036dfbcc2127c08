"""Write a folder or a file whole or not at all."""

import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil

from tracediff.base.errors import TracediffError
from tracediff.base.paths import IS_WINDOWS, windows_allows


@contextmanager
def write_atomically(target: Path, commit: Callable[[Path, Path], object] = Path.replace) -> Iterator[Path]:
    """Give a hidden path to write to. If the block succeeds, `commit` moves it to `target`.

    A file that is replaced hands on its permissions.
    """
    check_replaceable(target)
    target = target.resolve()
    partial = target.with_name(f".{target.name}.partial-{os.getpid()}")
    with _explain_failure(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(target)
        try:
            if target.is_file():
                partial.touch(0o600)
                with suppress(OSError):  # some file systems have no modes
                    shutil.copymode(target, partial)
            yield partial
            commit(partial, target)
        finally:
            _remove(partial)


@contextmanager
def lock_output(target: Path) -> Iterator[None]:
    """Keep other threads and processes from writing `target`. The system frees a killed process's lock."""
    check_replaceable(target)
    resolved = target.resolve()
    lock = resolved.with_name(f".{resolved.name}.lock")
    with _explain_failure(resolved):
        lock.parent.mkdir(parents=True, exist_ok=True)
        file = lock.open("ab")
    with file:
        if not _try_lock(file, lock):
            raise TracediffError(
                f"Another tracediff is writing {target} right now. Wait for it, or choose another -o."
            )
        try:
            yield
        finally:
            if sys.platform == "win32":  # which cannot delete an open file
                file.close()
            with suppress(OSError):
                lock.unlink()


def check_replaceable(target: Path) -> None:
    """Refuse a name that no file can have, and what renaming a file into its place would wrongly destroy."""
    names = (path.name for path in (target, *target.parents) if path.name not in ("", ".."))
    if IS_WINDOWS and (forbidden := [name for name in names if not windows_allows(name)]):
        problem = f"Windows does not allow the name {forbidden[0]!r}. Choose another"
    elif target.exists() and not (target.is_file() or target.is_dir()):
        problem = "it is a device, a pipe or a socket. Name a regular file"
    elif target.is_file() and not target.stat().st_mode & stat.S_IWUSR:
        problem = "it is read-only. Choose another file"
    else:
        return
    raise TracediffError(f"Cannot write {target}: {problem}.")


def _try_lock(file: IO[bytes], path: Path) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The last holder may have deleted the file since it was opened.
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except (BlockingIOError, PermissionError, FileNotFoundError):
        return False
    except OSError:  # some network file systems have no locks
        return True


@contextmanager
def _explain_failure(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TracediffError(
            f"Cannot write {target}: {error.strerror or error}. Choose a writable place with enough room."
        ) from error


def _remove_abandoned(target: Path) -> None:
    """Remove what a killed process left behind. In a container, it may have had this process's id."""
    for entry in target.parent.iterdir():
        owner = entry.name.removeprefix(f".{target.name}.partial-")
        is_partial = owner != entry.name and owner.isdigit()
        if is_partial and (int(owner) == os.getpid() or not psutil.pid_exists(int(owner))):
            _remove(entry)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()
