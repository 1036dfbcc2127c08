"""Paths: take one from the user, check it, show it without naming its user, and write it whole or not at all."""

import os
import re
import shutil
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import psutil

from tracediff.base.errors import TracediffError, make_argument_error

IS_WINDOWS = os.name == "nt"
ANY_HOME = r"(?:/home|/Users|[A-Za-z]:[/\\]Users|/mnt/[a-z]/Users)[/\\][^/\\]+"

# A reserved character, a dot or a space at the end, or a device's name with any suffix.
_FORBIDDEN_ON_WINDOWS = re.compile(
    r'[\x00-\x1f<>:"/\\|?*]|[. ]$|^(CON|CONIN\$|CONOUT\$|PRN|AUX|NUL|(COM|LPT)[0-9¹²³]) *(\.|$)',
    re.IGNORECASE,
)

PathLike = str | os.PathLike[str]


def to_path(name: str, value: Any, wanted: str = "a path") -> Path:
    """Make a Path, with `~` expanded."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or "\0" in text:
        raise make_argument_error(name, wanted, value)
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path raises for an unknown user)


def resolve_inside(folder: Path, relative: str) -> Path:
    """Find a file that a manifest or a map names. Refuse it if it lies outside `folder`."""
    path = folder / relative
    try:
        is_inside = path.resolve().is_relative_to(folder.resolve())
    except (ValueError, OSError, RuntimeError):  # no possible file name, or a loop of symlinks
        is_inside = False
    if not is_inside:
        raise TracediffError(
            f"{relative!r} points outside {folder}. Only files inside that folder are read; "
            "move the file there, or ask for the folder again."
        )
    return path


def windows_allows(name: str) -> bool:
    return not _FORBIDDEN_ON_WINDOWS.search(name)


def find_home() -> Path | None:
    with suppress(RuntimeError):  # a container's user may have none
        return Path.home()
    return None


def hide_home(path: Path) -> Path:
    """Write "~" for the part of `path` that leads to a home folder, whose name is its user's."""
    whole = os.path.abspath(path)  # noqa: PTH100 (`absolute` keeps "..")
    own = re.escape(str(home)) if (home := find_home()) and home.name else ANY_HOME
    match = re.fullmatch(rf"(?:{own}|{ANY_HOME})(?:[/\\](.*))?", whole, re.IGNORECASE | re.DOTALL)
    if match and (match[1] or os.path.isdir(whole)):  # noqa: PTH112 (never raises)
        hidden = Path("~", match[1] or "")
        # A relative path that starts inside the folder does not name it.
        if len(hidden.parts) <= len(path.parts) - path.parts.count(".."):
            return hidden
    return path


def name_folder(folder: Path) -> str:
    """Name a folder for a report, also if it was given as "." or is a home folder."""
    return hide_home(folder.resolve()).name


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
