"""Which names a file can have on Windows, and how to name a file without naming its user."""

import os
import re
from contextlib import suppress
from pathlib import Path

IS_WINDOWS = os.name == "nt"
ANY_HOME = r"(?:/home|/Users|[A-Za-z]:[/\\]Users|/mnt/[a-z]/Users)[/\\][^/\\]+"

# A reserved character, a dot or a space at the end, or a device's name with any suffix.
_FORBIDDEN_ON_WINDOWS = re.compile(
    r'[\x00-\x1f<>:"/\\|?*]|[. ]$|^(CON|CONIN\$|CONOUT\$|PRN|AUX|NUL|(COM|LPT)[0-9¹²³]) *(\.|$)',
    re.IGNORECASE,
)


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
