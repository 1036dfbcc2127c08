"""The flags that say how to print a result, and which files to write of it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.text import Text
from typer import Option

from tracediff.base.errors import WarningRecord
from tracediff.base.paths import to_path
from tracediff.cli.console import print_result, print_warnings, say, table_width
from tracediff.cli.flags import choice, split_key_value
from tracediff.report.text import SORTS, indent, printable

if TYPE_CHECKING:
    from tracediff.diagnosis.result import Report
    from tracediff.report.bundle.archive import Bundle

_table = partial(Option, rich_help_panel="Terminal table")
_file = partial(Option, metavar="FILE", rich_help_panel="Report files")


@dataclass(frozen=True)
class TableFlags:
    sort: Annotated[str, _table(metavar="KEY", help="blame, snr, cosine, mae or graph.")] = "blame"
    top: Annotated[int, _table(metavar="N", min=0, help="Rows to show; 0 shows all.")] = 10

    def __post_init__(self) -> None:
        choice("--sort", self.sort, SORTS)

    def print(self, report: "Report", layer: str | None = None) -> None:
        from tracediff.report.terminal import render, render_layer

        # The warning of a wrong input is the verdict too.
        told = report.verdict.summary if report.verdict.status == "input" else ""
        print_warnings(warning for warning in report.warnings if warning.message not in told)
        print_result(render(report, table_width(), self.sort.lower(), self.top))
        if layer:
            say("")
            print_result(render_layer(report, layer, table_width()))


@dataclass(frozen=True)
class TextFileFlags:
    """The files that a saved report has enough for."""

    csv: Annotated[Path | None, _file(help="Every layer, for a spreadsheet.")] = None
    markdown: Annotated[Path | None, _file(help="A summary to paste into a ticket.")] = None

    def paths(self) -> list[Path | None]:
        return list(vars(self).values())

    def write(self, report: "Report") -> None:
        from tracediff.report.csv_json import to_csv, write_text
        from tracediff.report.markdown import to_markdown
        from tracediff.report.privacy import remove_folders

        report = remove_folders(report)
        if self.csv:
            write_text(self.csv, to_csv(report))
        if self.markdown:
            write_text(self.markdown, to_markdown(report))


@dataclass(frozen=True)
class FileFlags(TextFileFlags):
    json: Annotated[Path | None, _file(help="The whole report; `show` reads it again.")] = None
    html: Annotated[Path | None, _file(help="One page with plots, which works offline.")] = None
    bundle: Annotated[Path | None, _file(help="A zip of the reports and the culprit's layer.")] = None

    def write(self, report: "Report") -> None:
        from tracediff.report.csv_json import write_json, write_text
        from tracediff.report.privacy import remove_folders

        report = remove_folders(report, sys.argv[1:])
        super().write(report)
        if self.json:
            write_json(self.json, report.to_dict())
        if self.html:
            from tracediff.report.html import to_html

            write_text(self.html, to_html(report))
        if self.bundle:
            from tracediff.report.bundle.archive import write_bundle

            _list_bundle(self.bundle, write_bundle(self.bundle, report))

    @contextmanager
    def bundling_crash(self) -> Iterator[None]:
        """A toolchain's crash gives no report, but its bundle is what the vendor needs."""
        from tracediff.diagnosis.toolchain.cuts import ToolchainCrash

        try:
            yield
        except ToolchainCrash as crash:
            if self.bundle:
                from tracediff.report.bundle.archive import write_crash_bundle

                _list_bundle(self.bundle, write_crash_bundle(self.bundle, crash))
            raise


def _list_bundle(path: Path, bundle: "Bundle") -> None:
    """List what went in, since users may not be allowed to share their model."""
    from rich.filesize import decimal

    say("")
    say(f"{path} ({decimal(path.stat().st_size)}) holds:")
    for member in bundle.members:
        print_result(indent(f"{member.name}: {member.description}"))
    print_result(Text(printable(" ".join(bundle.notes))))


@dataclass(frozen=True)
class ExportFlags:
    export: Annotated[
        list[str] | None,
        _file(
            metavar="TOOLCHAIN=FILE",
            help="Settings for onnxruntime, nncf, tidl, vitis, quark or keep, as JSON. Repeats.",
        ),
    ] = None

    def targets(self) -> list[tuple[str, Path]]:
        if not self.export:
            return []
        from tracediff.experiments.toolchains import TOOLCHAINS

        given = (split_key_value("--export", text) for text in self.export)
        return [
            (choice("--export", name, tuple(TOOLCHAINS)), to_path("--export", file)) for name, file in given
        ]

    def paths(self) -> list[Path]:
        from tracediff.report.exports import find_prepared_copy

        return [own for _, path in self.targets() for own in (path, find_prepared_copy(path))]

    def write(self, write_one: Callable[[Path, str], list[WarningRecord]]) -> None:
        for toolchain, path in self.targets():
            print_warnings(write_one(path, toolchain))
