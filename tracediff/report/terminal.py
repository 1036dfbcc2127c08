"""A report in the terminal: the verdict, the outputs, the ranked layers, then what was left out."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.table import Column
from rich.table import Table as Grid
from rich.text import Text

from tracediff.base.errors import pluralize
from tracediff.diagnosis.result import Report
from tracediff.report import findings, summary
from tracediff.report.text import Table, indent, paragraphs, printable

_COLOURS = {"ok": "green", "localized": "red", "input": "red"}
_REASONS_SHOWN = _BODY_TENSORS_SHOWN = 5


def render(report: Report, width: int, sort: str = "blame", top: int = 10) -> RenderableType:
    return paragraphs(
        _verdict(report),
        _remedies(report),
        [Text(summary.SNR_MEANING, "dim")],
        _outputs(report, width),
        _layers(report, width, sort, top),
        _iterations(report, width),
        _left_out(report),
    )


def _verdict(report: Report) -> Iterator[RenderableType]:
    status = report.verdict.status
    label = (f"{printable(status.upper())}: ", f"bold {_COLOURS.get(status, 'yellow')}")
    yield Text.assemble(label, (printable(findings.get_headline(report)), "bold"))
    grid = Grid.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for question, lines in findings.list_answers(report).items():
        grid.add_row(question, Text("\n".join(map(printable, lines))))
    if grid.rows:
        yield Group(grid)  # prose, which unlike a table wraps in a pipe too


def _remedies(report: Report) -> Iterator[RenderableType]:
    if columns := summary.remedy_columns(report):
        yield Text("Other remedies, the best first", "bold")
    for row in zip(*columns.values(), strict=True):
        cells = dict(zip(columns, row, strict=True))
        agreement = f", {cells['agreement']}" if "agreement" in cells else ""
        metric = f"metric {cells['metric']}, " if cells.get("metric", "-") != "-" else ""
        yield indent(
            f"{cells['remedy']}. {cells['figures'].title()}: {metric}{cells.get('SNR dB', '-')} dB{agreement}."
        )
    if line := summary.describe_float_nodes(report):
        yield Text(printable(f"{line} --json lists them, and --export writes the advice for your quantizer."))


def _outputs(report: Report, width: int) -> Iterator[RenderableType]:
    if report.outputs:
        columns = summary.output_columns(summary.sort_outputs(report)[0])
        yield Table(columns, "output", width, optional=["MAE", "cosine", "kind"])
    yield from (Text(printable(line), "dim") for line in summary.describe_outputs(report))


def _layers(report: Report, width: int, sort: str, top: int) -> Iterator[RenderableType]:
    rows, count = summary.list_leading_rows(report, top, sort)
    order = {"blame": summary.ranked_by(report), "snr": "SNR", "mae": "MAE", "graph": "graph order"}
    yield Text(f"{count} of {pluralize(len(report.rows), 'layer')}, by {order.get(sort, sort)}", "bold")
    columns = summary.layer_columns(report, rows)
    spare = ["MAE", "op", "cosine"] if "own" in columns else ["op", "MAE"]
    table = Table(columns, "tensor", width, optional=[header for header in spare if header.lower() != sort])
    yield table
    folded = f" {summary.FOLDED_MEANING} --top 0 lists each." if count > len(rows) else ""
    yield Text(summary.legend(table.list_shown(), rows) + folded, "dim")


def _iterations(report: Report, width: int) -> Iterator[RenderableType]:
    if report.iterations:
        yield Text(summary.ITERATIONS_TITLE, "bold")
        yield Table(
            summary.iteration_columns(report, _BODY_TENSORS_SHOWN), "tensor", width, optional=["middle"]
        )


def _left_out(report: Report) -> Iterator[RenderableType]:
    if entries := summary.list_left_out(report):
        yield Text(f"Left out: {pluralize(len(entries), 'tensor')} (--json lists them all)", "bold")
        yield from map(indent, summary.describe_left_out(report)[:_REASONS_SHOWN])
