"""Make a report fit to post in public. Folders name the user, and a sample's file may name a patient."""

import os
import re
import shlex
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from itertools import pairwise
from pathlib import Path, PureWindowsPath
from typing import Any, TypeVar

from tracediff.base.paths import ANY_HOME, find_home, hide_home
from tracediff.diagnosis.result import Report
from tracediff.report.summary import SIDES

T = TypeVar("T")

# The fields that hold sentences or samples' labels, in the report of any command. The others hold names.
_PROSE = {"summary", "answers", "judged_on", "evidence", "advice", "action", "reason", "message", "notes"}
_PROSE |= {"not_run", "sample", "worst_sample", "search_samples", "held_out_samples", "image", "texts"}
_PROSE |= {"untested"}
# A path that leaves the working folder, with the rest of its line, since a folder's name may hold spaces.
_PATH_ONWARD = re.compile(r"(?<![\w./\\~-])(?:/|\.\.[/\\]|[A-Za-z]:[/\\]|\\\\).*")
_HOME = re.compile(rf"{ANY_HOME}[/\\](\S*[/\\])?")
# A command may name a user, a machine or a password, as `ssh ann@board` does.
_COMMANDS = ("--toolchain", "--reference-toolchain", "--evaluate")
# --flag=, -f or NAME=, and the rest.
_ARGUMENT = re.compile(r"((?:--[\w-]+=|-\w)?(?:[^=/\\]*=)?)(.*)", re.DOTALL)


def remove_folders(report: Report, arguments: Sequence[str] = ()) -> Report:
    """Remove the folders from every path in `report`, and record the command's `arguments` if they are given."""
    run: Any = {key: _shorten_all(value) if key in SIDES else value for key, value in report.run.items()}
    if arguments:
        names = list_texts([report.rows, report.unmatched])
        words = hide_values(arguments, _COMMANDS, "COMMAND")
        run["command"] = shlex.join(["tracediff", *(_shorten_argument(word, names) for word in words)])
    return remove_folders_from_prose(replace(report, run=run))


def hide_values(words: Sequence[str], flags: Sequence[str], placeholder: str) -> Iterator[str]:
    """Put `placeholder` for the values of these flags in a command line, also in --flag=value and -fvalue."""
    joined = "|".join(f"{flag}=" if flag.startswith("--") else flag for flag in flags)
    for previous, word in pairwise(["", *words]):
        yield placeholder if previous in flags else re.sub(rf"(?s)^({joined}).+", rf"\1{placeholder}", word)


def remove_folders_from_prose(document: T) -> T:
    names = list_texts(document)
    return rewrite_prose(document, lambda text: without_folders(text, names))


def rewrite_prose(document: T, rewrite: Callable[[str], str]) -> T:
    """Rewrite the sentences and the samples' labels of a Report, or of any command's JSON."""
    return _map_texts(document, lambda text, is_prose: rewrite(text) if is_prose else text)


def list_texts(document: object, in_prose: bool = False) -> set[str]:
    """List the prose, or else all other texts: the names of tensors and nodes are among those."""
    texts = {False: set[str](), True: set[str]()}
    _map_texts(document, lambda text, is_prose: texts[is_prose].add(text))
    return texts[in_prose]


def _map_texts(value: Any, change: Callable[[str, bool], object], is_prose: bool = False) -> Any:
    if isinstance(value, str):
        return change(value, is_prose)
    if isinstance(value, list | tuple):
        return [_map_texts(item, change, is_prose) for item in value]
    if isinstance(value, dict):
        return {key: _map_texts(item, change, is_prose or key in _PROSE) for key, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        held = {field.name: getattr(value, field.name) for field in fields(value) if field.name != "data"}
        return replace(value, **_map_texts(held, change, is_prose))
    return value


def without_folders(prose: str, names: Container[str] = ()) -> str:
    """Remove home folders and folders that exist from `prose`. Tensors' `names` often look like paths, and stay."""

    def starts_with_name(text: str) -> bool:
        return text.split()[0].rstrip(".,:;')") in names

    kept = ""
    while match := _PATH_ONWARD.search(prose):
        onward = match.group()
        folder = 0 if starts_with_name(onward) else _folder_length(onward)
        kept += prose[: match.start()] + ("" if folder else onward[0])
        prose = prose[match.start() + max(folder, 1) :]
    kept += prose
    for end in _list_ends_of_home():
        pattern = rf"(?<![\w./\\-]){re.escape(end)}([/\\]\S+)"
        kept = re.sub(pattern, lambda path: path[0] if starts_with_name(path[0]) else f"~{path[1]}", kept)
    return kept


def _list_ends_of_home() -> Iterable[str]:
    """List how a relative path, or a label in a stored trace, can lead to the home folder: "ann", "home/ann"."""
    parts = home.parts if (home := find_home()) else ()
    return {mark.join(parts[start:]) for start in range(1, len(parts)) for mark in ("/", os.sep)}


def _folder_length(text: str) -> int:
    ends = [separator.end() for separator in re.finditer(r"(?<=[^/\\:])[/\\]", text)]
    existing = [end for end in ends if os.path.isdir(text[:end])]  # noqa: PTH112 (Path raises on long names)
    home = _HOME.match(text)
    return max([*existing, home.end() if home else 0])


def _shorten_all(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: item if key.endswith("_nodes") else _shorten_all(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_shorten_all(item) for item in value]
    return shorten_path(value) if isinstance(value, str) else value


def _shorten_argument(word: str, names: Container[str]) -> str:
    prefix, value = _ARGUMENT.findall(word)[0]
    return word if word in names or value in names else prefix + shorten_path(value)


def shorten_path(text: str) -> str:
    """Cut a path down to its name, unless it stays below the working folder and outside any home folder."""
    path = PureWindowsPath(os.path.expanduser(text))  # noqa: PTH111 (this flavour knows both separators)
    hidden = hide_home(local := Path(path.as_posix()))
    return hidden.name if path.root or ".." in path.parts or hidden != local else text
