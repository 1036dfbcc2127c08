"""Remove folders from the paths in a saved report, since reports are sent to others and folders name the user."""

import os
import re
import shlex
from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from tracediff.diff.result import Report
from tracediff.render.summary import SIDES

# A path that leaves the working folder, with the rest of its line, since a folder's name may hold spaces.
_PATH_ONWARD = re.compile(r"(?<![\w./\\-])(?:/|\.\.[/\\]|[A-Za-z]:[/\\]|\\\\).*")
_HOME = re.compile(r"(/home|/Users|[A-Za-z]:[/\\]Users)[/\\][^/\\]+[/\\](\S*[/\\])?")
# --flag=, -f or NAME=, and the rest.
_ARGUMENT = re.compile(r"((?:--[\w-]+=|-\w)?(?:[^=/\\]*=)?)(.*)", re.DOTALL)


def remove_folders(report: Report, arguments: Sequence[str] = ()) -> Report:
    """Remove the folders from every path in `report`, and record the command's `arguments` if they are given."""
    names = {name for row in report.rows for name in (row.tensor, row.node, row.candidate_tensor) if name}
    names |= {entry.tensor for entry in report.unmatched}
    run: Any = {k: _shorten_all(v) if k in (*SIDES, "worst_sample") else v for k, v in report.run.items()}
    if arguments:
        run["command"] = shlex.join(["tracediff", *(_shorten_argument(word, names) for word in arguments)])
    verdict = report.verdict
    answers = {
        key: [without_folders(line, names) for line in lines] for key, lines in verdict.answers.items()
    }
    return replace(
        report,
        verdict=replace(verdict, summary=without_folders(verdict.summary, names), answers=answers),
        unmatched=[replace(item, reason=without_folders(item.reason, names)) for item in report.unmatched],
        warnings=[replace(item, message=without_folders(item.message, names)) for item in report.warnings],
        run=run,
    )


def without_folders(prose: str, names: Container[str] = ()) -> str:
    """Remove home folders and folders that exist from `prose`. Tensors' `names` often look like paths, and stay."""
    kept = ""
    while match := _PATH_ONWARD.search(prose):
        onward = match.group()
        is_name = onward.split()[0].rstrip(".,:;')") in names
        folder = 0 if is_name else _folder_length(onward)
        kept += prose[: match.start()] + ("" if folder else onward[0])
        prose = prose[match.start() + max(folder, 1) :]
    return kept + prose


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
    """Cut a path down to its name, unless it stays below the working folder and outside the home folder."""
    path = PureWindowsPath(text)  # this flavour knows both separators
    passed = (Path.cwd().joinpath(*folder.parts) for folder in path.parents[:-1])
    return path.name if path.root or ".." in path.parts or Path.home() in passed else text
