"""Which names a file can have on Windows, and how to name a file without naming its user."""

import os
import re
from contextlib import suppress
from pathlib import Path, PurePath

IS_WINDOWS = os.name == "nt"
ANY_HOME = r"(?:/home|/Users|[A-Za-z]:[/\\]Users|/mnt/[a-z]/Users)[/\\][^/\\]+"

# A reserved character, a dot or a space at the end, or a device's name with any suffix.
_FORBIDDEN_ON_WINDOWS = re.compile(
    r'[\x00-\x1f<>:"/\\|?*]|[. ]$|^(CON|CONIN\$|CONOUT\$|PRN|AUX|NUL|(COM|LPT)[0-9¹²³]) *(\.|$)',
    re.IGNORECASE,
)


def windows_allows(name: str) -> bool:
    return not _FORBIDDEN_ON_WINDOWS.search(name)


def find_home() -> PurePath | None:
    with suppress(RuntimeError):  # a container's user may have none
        return Path.home()
    return None


def hide_home(path: Path) -> Path:
    """Write "~" for the part of `path` that leads to a home folder, whose name is its user's."""
    home = find_home()
    for folder in (path, *path.parents):
        whole = os.path.abspath(folder)  # noqa: PTH100 (`absolute` keeps "..")
        if folder.name and (Path(whole) == home or re.fullmatch(ANY_HOME, whole)):
            return "~" / path.relative_to(folder)
    return path


def name_folder(folder: Path) -> str:
    """Name a folder for a report, also if it was given as "." or is a home folder."""
    return hide_home(folder.resolve()).name
