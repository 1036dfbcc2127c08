"""Paths: take one from the user, check its name and place, and show it without naming its user."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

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
