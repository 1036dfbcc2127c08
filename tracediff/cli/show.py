"""`show`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from tracediff.cli.outputs import check_outputs
from tracediff.cli.reporting import TableFlags, TextFileFlags


def show(
    report: Annotated[Path, Argument(metavar="REPORT.json", help="A report saved by `compare --json`.")],
    table: TableFlags,
    files: TextFileFlags,
) -> None:
    """Show a saved report again, as a table, CSV or Markdown, without running anything."""
    from tracediff.render.saved_report import load_report

    check_outputs(files.paths(), [report])
    saved = load_report(report)
    table.print(saved)
    files.write(saved)
