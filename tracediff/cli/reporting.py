"""The flags that say how a report is shown and saved."""

import functools
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tracediff.cli.console import show, table_width, warn
from tracediff.cli.flags import choice
from tracediff.errors import TracediffError
from tracediff.report.text import SORTS

if TYPE_CHECKING:
    from tracediff.diff.report import Report

_table = functools.partial(Option, rich_help_panel="Terminal table")
_file = functools.partial(Option, metavar="FILE", rich_help_panel="Report files")


@dataclass(frozen=True)
class TableFlags:
    sort: Annotated[str, _table(metavar="KEY", help="blame, snr, cosine, mae or graph.")] = "blame"
    top: Annotated[int, _table(metavar="N", min=0, help="Rows to show; 0 shows all.")] = 10

    def __post_init__(self) -> None:
        choice("--sort", self.sort, SORTS)

    def print(self, report: "Report", layer: str | None = None) -> None:
        from tracediff.report.terminal import render

        warn(report.warnings)
        show(render(report, table_width(), self.sort.lower(), self.top))


@dataclass(frozen=True)
class FileFlags:
    csv: Annotated[Path | None, _file(help="Every layer, for a spreadsheet.")] = None
    json: Annotated[Path | None, _file(help="The whole report.")] = None

    def check(self, protected: list[Path | None]) -> None:
        for flag in fields(self):
            if path := getattr(self, flag.name):
                check_writable(path, protected)

    def write(self, report: "Report") -> None:
        from tracediff.report.files import to_csv, to_json, write_text

        if self.csv:
            write_text(self.csv, to_csv(report))
        if self.json:
            write_text(self.json, to_json(report.to_dict()))


def check_writable(path: Path, protected: list[Path | None]) -> None:
    """Fail before the long work, not after it."""
    if path.exists() and any(other and other.exists() and path.samefile(other) for other in protected):
        raise TracediffError(f"{path} is one of the command's own inputs. Choose another file to write.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        found = "it is a folder" if path.is_dir() else f"{folder} is not a writable folder"
        raise TracediffError(f"Cannot write {path}: {found}. Choose another file.")
