"""A report in the terminal: the verdict, the outputs, the ranked layers, then what was left out."""

from collections.abc import Iterable, Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from tracediff.diff.result import Report
from tracediff.errors import pluralize
from tracediff.render import summary
from tracediff.render.table import Table, indent
from tracediff.render.text import printable

_COLOURS = {"ok": "green", "localized": "red", "input": "red"}
_REASONS_SHOWN = _BODY_TENSORS_SHOWN = 5


def render(report: Report, width: int, sort: str = "blame", top: int = 10) -> RenderableType:
    status = report.verdict.status
    label = (f"{printable(status.upper())}: ", f"bold {_COLOURS.get(status, 'yellow')}")
    return paragraphs(
        [Text.assemble(label, printable(report.verdict.summary))],
        _outputs(report, width),
        _layers(report, width, sort, top),
        _iterations(report, width),
        _findings(report),
        _remedies(report),
        _left_out(report),
    )


def paragraphs(*sections: Iterable[RenderableType]) -> Group:
    """The sections that are not empty, with a blank line between them."""
    parts: list[RenderableType] = []
    for section in sections:
        if lines := list(section):
            parts += ["", *lines]
    return Group(*parts[1:])


def _outputs(report: Report, width: int) -> Iterator[RenderableType]:
    if report.outputs:
        yield Table(summary.output_columns(report), "output", width, optional=["MAE", "cosine"])
    if line := summary.changed_pixels(report):
        yield Text(printable(line))


def _layers(report: Report, width: int, sort: str, top: int) -> Iterator[RenderableType]:
    rows = summary.sorted_rows(report, sort)[: top or None]
    order = {"blame": summary.ranked_by(report), "snr": "SNR", "mae": "MAE", "graph": "graph order"}
    yield Text(f"{len(rows)} of {pluralize(len(report.rows), 'layer')}, by {order.get(sort, sort)}", "bold")
    columns = summary.layer_columns(rows)
    spare = ["MAE", "op", "cosine"] if "own" in columns else ["op", "MAE"]
    yield Table(columns, "tensor", width, optional=[header for header in spare if header.lower() != sort])
    yield Text(summary.legend(columns), "dim")


def _iterations(report: Report, width: int) -> Iterator[RenderableType]:
    if report.iterations:
        yield Text(summary.ITERATIONS_TITLE, "bold")
        yield Table(
            summary.iteration_columns(report, _BODY_TENSORS_SHOWN), "tensor", width, optional=["middle"]
        )


def _findings(report: Report) -> Iterator[RenderableType]:
    for rows in summary.findings(report):
        first = rows[0]
        place = printable(f" at {first.tensor}{summary.and_more(rows)}")
        yield Text.assemble((printable(first.cause or ""), "bold"), place)
        yield indent(first.evidence or "")
        if first.advice and first.advice not in report.verdict.summary:
            yield indent(first.advice)


def _remedies(report: Report) -> Iterator[RenderableType]:
    if report.remedies:
        yield Text("Remedies, the best first", "bold")
    for row in zip(*(columns := summary.remedy_columns(report)).values(), strict=True):
        cells = dict(zip(columns, row, strict=True))
        agreement = f", agreement {cells['agreement']}" if "agreement" in cells else ""
        yield indent(f"{cells['remedy']}: {cells.get('judged dB', '-')} dB{agreement}, {cells['figures']}")


def _left_out(report: Report) -> Iterator[RenderableType]:
    if report.unmatched:
        yield Text(f"Left out: {pluralize(len(report.unmatched), 'tensor')} (--json lists them all)", "bold")
        yield from map(indent, summary.left_out(report)[:_REASONS_SHOWN])
