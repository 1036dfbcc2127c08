"""A report in the terminal: the verdict, the outputs, the ranked layers, then what was left out."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.table import Column
from rich.table import Table as Grid
from rich.text import Text

from tracediff.base import thresholds
from tracediff.base.errors import pluralize
from tracediff.diagnosis.result import QUESTIONS, Report
from tracediff.report import findings, summary
from tracediff.report.text import Table, indent, paragraphs, printable

_COLOURS = {"ok": "green", "localized": "red", "input": "red"}
_REASONS_SHOWN = _BODY_TENSORS_SHOWN = 5
_LEGEND = f"SNR: signal to noise, {thresholds.SURELY_OK_DB:.0f} dB is good"
_SHORT_MEANINGS = {"own": "this layer's", "impact": "on the outputs"}


def render(report: Report, width: int, sort: str = "blame", top: int = 10) -> RenderableType:
    return paragraphs(
        _verdict(report),
        _remedies(report),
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
    answers, evidence = findings.list_answers(report), QUESTIONS["evidence"]
    # The evidence is long, and would push what to do off the first screen.
    for question, lines in sorted(answers.items(), key=lambda answer: answer[0] == evidence):
        grid.add_row(question, Text("\n".join(map(printable, lines))))
    if grid.rows:
        yield Group(grid)  # prose, which unlike a table wraps in a pipe too


def _remedies(report: Report) -> Iterator[RenderableType]:
    if columns := summary.remedy_columns(report):
        yield Text("Other remedies, the best first", "bold")
    for row in zip(*columns.values(), strict=True):
        cells = dict(zip(columns, row, strict=True))
        forms = {"metric": "metric {}", "SNR dB": "{} dB", "agreement": "{}", "size": "{}"}
        figures = [form.format(cells[key]) for key, form in forms.items() if cells.get(key, "-") != "-"]
        yield indent(f"{cells['remedy']}. {cells['figures'].title()}: {', '.join(figures)}.")
    if line := summary.describe_float_nodes(report):
        yield Text(printable(f"{line} --json lists them, and --export writes the advice for your quantizer."))


def _outputs(report: Report, width: int) -> Iterator[RenderableType]:
    if report.outputs:
        columns = summary.output_columns(report, summary.sort_outputs(report)[0])
        yield Table(columns, "output", width, optional=["MAE", "cosine", "kind"])
    yield from (Text(printable(line), "dim") for line in summary.describe_outputs(report))


def _layers(report: Report, width: int, sort: str, top: int) -> Iterator[RenderableType]:
    rows, count = summary.list_leading_rows(report, top, sort)
    order = {"blame": summary.ranked_by(report), "snr": "SNR", "mae": "MAE", "graph": "graph order"}
    title = f"{count} of {pluralize(len(report.rows), 'layer')}, by {order.get(sort, sort)}"
    columns = summary.layer_columns(report, rows)
    if culprits := [row for row in rows if row.role == "culprit" and row.cause != "input"]:
        columns["#"] = [f"*{row.rank}" if row in culprits else str(row.rank) for row in rows]
        title += "; * marks a culprit"
    yield Text(title + ("; --top 0 lists each" if count > len(rows) else ""), "bold")
    spare = ["MAE", "op", "cosine"] if "own" in columns else ["op", "MAE"]
    yield Table(columns, "tensor", width, optional=[header for header in spare if header.lower() != sort])
    meanings = [f"{header}: {text}" for header, text in _SHORT_MEANINGS.items() if header in columns]
    yield Text("; ".join([_LEGEND, *meanings]) + ".", "dim")
    if notes := summary.describe_layers(report, rows):
        yield Text("\n".join(["", *map(printable, notes)]))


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
