"""The flags that say how a report is shown and saved."""

import functools
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.text import Text
from typer import Option

from tracediff.base.paths import to_path
from tracediff.cli.console import print_result, print_warnings, say, table_width
from tracediff.cli.flags import choice, key_value
from tracediff.report.text import SORTS, printable

if TYPE_CHECKING:
    from tracediff.diagnosis.result import Report
    from tracediff.experiments.settings import QuantizerSettings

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

        print_warnings(report.warnings)
        print_result(render(report, table_width(), self.sort.lower(), self.top))
        if layer:
            from tracediff.report.layer_detail import render_layer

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
        from tracediff.report.csv_json import to_json, write_text
        from tracediff.report.privacy import remove_folders

        report = remove_folders(report, sys.argv[1:])
        super().write(report)
        if self.json:
            write_text(self.json, to_json(report.to_dict()))
        if self.html:
            from tracediff.report.html import to_html

            write_text(self.html, to_html(report))
        if self.bundle:
            _write_bundle(self.bundle, report)


def _write_bundle(path: Path, report: "Report") -> None:
    """Users may not be allowed to share their model, so they are told exactly what went in."""
    from rich.filesize import decimal

    from tracediff.report.bundle.archive import write_bundle
    from tracediff.report.table import indent

    bundle = write_bundle(path, report)
    say("")
    say(f"{path} ({decimal(path.stat().st_size)}) holds:")
    for member in bundle.members:
        print_result(indent(f"{member.name}: {member.description}"))
    print_result(Text(printable(" ".join(bundle.notes))))


@dataclass(frozen=True)
class ExportFlags:
    export: Annotated[
        list[str] | None,
        Option(
            metavar="TOOLCHAIN=FILE",
            help="Settings for onnxruntime, nncf, tidl or vitis, as JSON. Repeats.",
            rich_help_panel="Report files",
        ),
    ] = None

    def targets(self) -> list[tuple[str, Path]]:
        if not self.export:
            return []
        from tracediff.experiments.toolchains import TOOLCHAINS

        given = (key_value("--export", text) for text in self.export)
        return [
            (choice("--export", name, tuple(TOOLCHAINS)), to_path("--export", file)) for name, file in given
        ]

    def paths(self) -> list[Path]:
        from tracediff.report.exports import find_named_copy

        return [own for _, path in self.targets() for own in (path, find_named_copy(path))]

    def write_repair(self, settings: "QuantizerSettings", float_model: Path) -> None:
        from tracediff.report.exports import MEASURED_IN_REPAIR, write_settings

        for toolchain, path in self.targets():
            print_warnings(write_settings(path, toolchain, settings, MEASURED_IN_REPAIR, float_model))

    def write_advice(self, report: "Report") -> None:
        from tracediff.report.exports import write_advice

        for toolchain, path in self.targets():
            print_warnings(write_advice(path, toolchain, report))
