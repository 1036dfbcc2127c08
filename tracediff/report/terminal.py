"""Results in the terminal: a report, one of its layers in detail, and what `check` and `inspect` find."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Column
from rich.table import Table as Grid
from rich.text import Text

from tracediff.base import thresholds
from tracediff.base.arrays import Array, shape_text
from tracediff.base.errors import pluralize
from tracediff.diagnosis.checks.result import ERROR, NOT_CHECKED, WARNING, CheckResult, Finding
from tracediff.diagnosis.result import QUESTIONS, Layer, LayerSnapshot, Report
from tracediff.report import findings, plots, summary
from tracediff.report.text import Columns, Table, decibels, indent, number, paragraphs, printable

if TYPE_CHECKING:  # `show` starts without it
    from tracediff.diagnosis.inspection import Inspection

_COLOURS = {"ok": "green", "localized": "red", "input": "red"}
_REASONS_SHOWN = _BODY_TENSORS_SHOWN = 5
_LEGEND = f"SNR: signal to noise, {thresholds.SURELY_OK_DB:.0f} dB is good"
_SHORT_MEANINGS = {"own": "this layer's", "impact": "on the outputs"}
_BINS = 16
_WORST = 5
_LONGEST_BAR = 24
_BESIDE_BARS = 36  # columns taken by the bins' edges and counts
_SEVERITY_COLOURS = {ERROR: "red", WARNING: "yellow"}
_FINDINGS_SHOWN = {ERROR: 20, WARNING: 5}  # layers in each group


def render(report: Report, width: int, sort: str = "blame", top: int = 10) -> RenderableType:
    """Render the verdict, the outputs, the ranked layers, then what was left out."""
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


def render_layer(report: Report, tensor: str, width: int) -> RenderableType:
    """Render a layer's cause, step and range, both histograms, and the worst channels and elements."""
    row = next((row for row in report.rows if row.tensor == tensor), None)
    if row is None:
        reason = next((entry.reason for entry in report.unmatched if entry.tensor == tensor), "not paired")
        return Text(printable(f"{tensor} could not be compared: {reason}."))
    heading = list(_render_heading(report, row))
    snapshot = report.data.layers.get(tensor) if report.data else None
    if snapshot is None or not snapshot.values.reference.size:
        return paragraphs(heading, [Text("It has no values to compare on the worst sample.")])
    sample = printable(f"sample {report.run.get('worst_sample', 0)}")
    return paragraphs(
        [*heading, indent(plots.describe_levels(snapshot.levels))],
        _render_histograms(snapshot, sample, width),
        _render_channels(snapshot),
        _render_elements(snapshot, sample, width),
    )


def _render_heading(report: Report, row: Layer) -> Iterator[RenderableType]:
    yield Text(printable(f"Layer {row.tensor}"), "bold")
    yield indent(
        f"Rank {row.rank} of {len(report.rows)}, {row.ops or row.op or 'tensor'}, "
        f"shape {shape_text(tuple(row.shape))}. {findings.describe_pairing(row)}"
    )
    figures = [f"{header} {cells[0]}" for header, cells in summary.figure_columns(report, [row]).items()]
    yield indent(f"{', '.join(figures)}, largest finite error {number(row.max_abs_error, '.3g')}.")
    finding = (
        f"{findings.describe_role(row, findings.explain_good_figures(report))} {row.evidence or ''}".strip()
    )
    yield from map(indent, filter(None, [finding, findings.describe_advice(row)]))


def _render_histograms(snapshot: LayerSnapshot, sample: str, width: int) -> Iterator[RenderableType]:
    binned = plots.histograms(snapshot, _BINS)
    peak = max(binned.reference.max(), binned.candidate.max(), 1)
    length = max(4, min(_LONGEST_BAR, (width - _BESIDE_BARS) // 2))
    # Enough digits to tell the edges apart, where the values vary little around a large mean.
    digits = 2 + math.ceil(math.log10(np.abs(binned.edges).max() / np.ptp(binned.edges) * _BINS))
    yield Text(f"Histograms, on {sample} (bars are logarithmic)", "bold")
    columns: Columns = {"from": [f"{edge:.{digits}g}" for edge in binned.edges[:-1]]}
    for side, counts in (("reference", binned.reference), ("candidate", binned.candidate)):
        columns[side] = _draw_bars(counts, peak, length)
    yield Table(columns, "from", width)
    if binned.undrawn:
        yield Text(binned.undrawn)


def _draw_bars(counts: Array, peak: int, length: int) -> list[str]:
    sizes = np.ceil(length * (np.log1p(counts) / np.log1p(peak))).astype(int)
    digits = len(str(peak))
    return [f"{'#' * size:>{length}} {count:>{digits}}" for size, count in zip(sizes, counts, strict=True)]


def _render_channels(snapshot: LayerSnapshot) -> Iterator[RenderableType]:
    snr = snapshot.channel_snr_db
    if len(snr) > 1:
        axis = snapshot.channel_axis % max(1, snapshot.values.reference.ndim)
        yield Text(f"Worst channels, of {len(snr)} on axis {axis}, over all samples", "bold")
        channels = np.argsort(snr, stable=True)[:_WORST]
        worst = ", ".join(f"{channel} ({decibels(snr[channel])} dB)" for channel in channels)
        yield indent(f"{worst}. The median channel's SNR is {decibels(np.median(snr))} dB.")


def _render_elements(snapshot: LayerSnapshot, sample: str, width: int) -> Iterator[RenderableType]:
    view, worst = snapshot.values, plots.worst_elements(snapshot, _WORST)
    if not worst.size:
        yield Text(f"Every element is identical on {sample}.")
        return
    yield Text(f"Worst elements, on {sample}", "bold")
    indices = (np.unravel_index(flat, view.reference.shape) for flat in worst)
    columns: Columns = {"index": [str(list(map(int, index))) for index in indices]}
    sides = {"reference": view.reference, "replayed": view.replayed, "candidate": view.candidate}
    for header, values in sides.items():
        if values is not None:
            columns[header] = [f"{float(value):.6g}" for value in values.ravel()[worst]]
    yield Table(columns, "index", width)
    if view.replayed is not None:
        yield Text("replayed: the float layer's result on the candidate's inputs.", "dim")


def render_check_result(result: CheckResult) -> RenderableType:
    totals = ", ".join(pluralize(result.count(severity), severity) for severity in _SEVERITY_COLOURS)
    headline = totals if result.findings else "Nothing found"
    parts = [part for group in _render_groups(result.findings) for part in (*group, "")]
    return Group(*parts, Text.assemble((f"{headline}. ", "bold"), printable(result.scope)))


def _render_groups(found: list[Finding]) -> Iterator[list[RenderableType]]:
    groups: dict[tuple[str, str, str], list[Finding]] = defaultdict(list)
    for finding in sorted(found, key=lambda finding: finding.severity != ERROR):
        groups[finding.severity, finding.code, finding.advice].append(finding)
    for (severity, code, advice), repeats in groups.items():
        count = f", {len(repeats)} times" if len(repeats) > 1 else ""
        heading = Text.assemble(
            (severity, f"bold {_SEVERITY_COLOURS[severity]}"), (f" {code}", "bold"), count
        )
        shown = repeats[: 2 if code == NOT_CHECKED else _FINDINGS_SHOWN[severity]]
        lines = [line for finding in shown for line in _render_finding(finding)]
        if len(repeats) > len(shown):
            lines.append(indent(f"and {len(repeats) - len(shown)} more (--json lists them all)"))
        yield [heading, *lines, indent(advice)]


def _render_finding(finding: Finding) -> list[RenderableType]:
    name = finding.node or finding.tensor
    if name is None:
        return [indent(finding.evidence)]
    title = Padding(Text(printable(name), "bold", overflow="fold"), (0, 0, 0, 2), expand=False)
    return [title, Padding(indent(finding.evidence), (0, 0, 0, 2), expand=False)]


def render_inspection(inspection: "Inspection", width: int) -> RenderableType:
    rows = inspection.tensors
    columns: Columns = {
        "tensor": [row.tensor for row in rows],
        "shape": [shape_text(tuple(row.shape)) for row in rows],
        **{key: [number(getattr(row, key), ".3g") for row in rows] for key in ("min", "max", "step")},
        "levels": ["many" if row.levels is None else str(row.levels) for row in rows],
        "zeros": [_format_share(row.zero_share) for row in rows],
        "NaN": [_format_share(row.nan_share) for row in rows],
    }
    if any(row.infinite_share for row in rows):
        columns["inf"] = [_format_share(row.infinite_share) for row in rows]
    title = f"{pluralize(len(rows), 'tensor')} over {pluralize(inspection.sample_count, 'sample')}"
    parts: list[RenderableType] = [Text(title, "bold"), Table(columns, "tensor", width)]
    for review in inspection.inputs:
        parts += ["", Text(f"Input {printable(review.tensor)}", "bold"), *map(indent, review.notes)]
    for group in _render_groups(inspection.findings):
        parts += ["", *group]
    return Group(*parts)


def _format_share(share: float) -> str:
    """Format a percentage, without rounding a few to 0% or nearly all to 100%."""
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"
