"""A report in the terminal: the verdict, the outputs, the ranked layers, then what was left out."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from tracediff.diff.report import Layer, Report
from tracediff.errors import counted, some
from tracediff.report.text import decibels, number, printable

_COLOURS = {"ok": "green", "localized": "red", "input": "red", "diffuse": "yellow", "inconclusive": "yellow"}
_RANKED_BY = {"blame": "blame", "drop": "drop in SNR", "snr": "SNR", "baseline": "regression"}
_LEAST_NAME_WIDTH = 20


def render(report: Report, width: int, sort: str = "blame", top: int = 10) -> RenderableType:
    status = report.verdict.status
    parts: list[RenderableType] = [
        Text.assemble((f"{status.upper()}: ", f"bold {_COLOURS[status]}"), printable(report.verdict.summary))
    ]
    for section in (
        _outputs(report, width),
        _layers(report, width, sort, top),
        _findings(report),
        _left_out(report),
    ):
        if lines := list(section):
            parts += ["", *lines]
    return Group(*parts)


def table(
    columns: dict[str, Sequence[str]], name_column: str, width: int, optional: Sequence[str] = ()
) -> Table:
    """Columns in `optional` give way to long names, first to last. A name is cut only after that."""
    columns = {header: [printable(cell) for cell in cells] for header, cells in columns.items()}
    widths = {header: max(map(cell_len, [header, *cells])) for header, cells in columns.items()}
    for header in optional:
        if header in widths and sum(widths.values()) + 2 * (len(widths) - 1) > width:
            del widths[header]
    room = max(_LEAST_NAME_WIDTH, width + widths[name_column] - sum(widths.values()) - 2 * (len(widths) - 1))
    columns[name_column] = [_shortened(name, room) for name in columns[name_column]]
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for header in widths:
        is_text = header in (name_column, "op", "cause", "shape")
        result.add_column(header, justify="left" if is_text else "right", no_wrap=True)
    for cells in zip(*(columns[header] for header in widths), strict=True):
        result.add_row(*map(Text, cells))
    return result


def indented(text: str) -> RenderableType:
    return Padding(Text(printable(text)), (0, 0, 0, 2), expand=False)


def _shortened(name: str, room: int) -> str:
    """Both ends of a name tell layers apart, so the middle goes."""
    if cell_len(name) <= room:
        return name
    keep = (room - 1) * len(name) // cell_len(name)
    return f"{name[: keep * 2 // 3]}…{name[-(keep - keep * 2 // 3) :]}"


def _outputs(report: Report, width: int) -> Iterator[RenderableType]:
    if outputs := report.outputs:
        columns: dict[str, Sequence[str]] = {
            "output": [output.tensor for output in outputs],
            "cosine": [number(output.cosine, ".4f") for output in outputs],
            "MAE": [number(output.mae, ".3g") for output in outputs],
            "SNR dB": [decibels(output.snr_db) for output in outputs],
            "same argmax": [number(output.argmax_agreement, ".1%") for output in outputs],
        }
        yield table(columns, "output", width, optional=["MAE"])


def sorted_rows(report: Report, sort: str) -> list[Layer]:
    places = {name: place for place, name in enumerate(report.run.get("graph_order", ()))}
    keys: dict[str, Callable[[Layer], float]] = {
        "blame": lambda row: row.rank,
        "snr": lambda row: row.snr_db,
        "cosine": lambda row: row.cosine,
        "mae": lambda row: -row.mae,
        "graph": lambda row: places.get(row.tensor, row.rank),
    }
    return sorted(report.rows, key=keys[sort])


def _layers(report: Report, width: int, sort: str, top: int) -> Iterator[RenderableType]:
    rows = sorted_rows(report, sort)[: top or None]
    order = _RANKED_BY.get(report.run.get("ranked_by", ""), "rank") if sort == "blame" else sort
    yield Text(f"{len(rows)} of {counted(len(report.rows), 'layer')}, by {order}", "bold")
    columns: dict[str, Sequence[str]] = {
        "#": [str(row.rank) for row in rows],
        "tensor": [row.tensor for row in rows],
        "op": [row.op or "-" for row in rows],
        "cosine": [number(row.cosine, ".4f") for row in rows],
        "MAE": [number(row.mae, ".3g") for row in rows],
        "SNR": [decibels(row.snr_db) for row in rows],
        "before": [decibels(row.baseline_snr_db) for row in rows],
        "own": [decibels(row.own_snr_db) for row in rows],
        "impact": [decibels(row.impact_snr_db) for row in rows],
        "cause": [row.cause or "-" for row in rows],
    }
    columns = {header: cells for header, cells in columns.items() if set(cells) != {"-"}}
    spare = ["MAE", "op", "cosine"] if "own" in columns else ["op", "MAE"]
    yield table(columns, "tensor", width, optional=[header for header in spare if header.lower() != sort])
    legend = {
        "SNR": "SNR: all the error so far",
        "before": "before: the baseline's",
        "own": "own: what the layer adds",
        "impact": "impact: what that alone leaves of the outputs",
    }
    meanings = "; ".join(text for header, text in legend.items() if header in columns)
    yield Text(f"In dB, lower is worse. {meanings}.", "dim")


def _findings(report: Report) -> Iterator[RenderableType]:
    """Layers that share a cause and a remedy are one finding."""
    groups = defaultdict(list)
    for row in report.rows:
        if row.tensor in report.run.get("culprits", ()) and row.cause:
            groups[row.cause, row.advice].append(row)
    for (cause, advice), rows in groups.items():
        others = f" and {counted(len(rows) - 1, 'more layer')}" if len(rows) > 1 else ""
        yield Text.assemble((cause, "bold"), f" at {printable(rows[0].tensor)}{others}")
        yield indented(rows[0].evidence or "")
        if advice and advice not in report.verdict.summary:
            yield indented(advice)


def _left_out(report: Report) -> Iterator[RenderableType]:
    groups = defaultdict(list)
    for entry in report.unmatched:
        groups[entry.side, entry.reason].append(entry.tensor)
    if groups:
        yield Text(f"Left out: {counted(len(report.unmatched), 'tensor')} (--json lists them all)", "bold")
    for (side, reason), names in sorted(groups.items(), key=lambda group: -len(group[1]))[:5]:
        yield indented(f"{len(names)} of the {side}'s, {reason} ({some(names, 2)})")
