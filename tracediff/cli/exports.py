"""`--export`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tracediff.cli.console import warn
from tracediff.cli.flags import choice, key_value
from tracediff.errors import WarningRecord

if TYPE_CHECKING:
    from tracediff.diff.result import Report
    from tracediff.export.toolchains import QuantizerSettings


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
        from tracediff.export.toolchains import TOOLCHAINS

        given = (key_value("--export", text) for text in self.export)
        return [
            (choice("--export", name, tuple(TOOLCHAINS)), Path(file).expanduser()) for name, file in given
        ]

    def paths(self) -> list[Path]:
        return [path for _, path in self.targets()]

    def write(self, decision: "QuantizerSettings") -> None:
        from tracediff.export.toolchains import export
        from tracediff.render.csv_json import to_json, write_text

        for toolchain, path in self.targets():
            settings, notices = export(decision, toolchain)
            write_text(path, to_json(settings))
            warn(notices)

    def write_unverified(self, report: "Report") -> None:
        if self.export:
            from tracediff.repair.settings import settings_from_ranking

            decision = settings_from_ranking(report)
            self.write(decision)
            warn([WarningRecord("unverified-export", decision.basis)])
