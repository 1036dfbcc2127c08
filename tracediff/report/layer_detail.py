"""One layer in the terminal: its cause, step and range, both histograms, and the worst channels and elements."""

import math
from collections.abc import Iterator

import numpy as np
from rich.console import RenderableType
from rich.text import Text

from tracediff.base.arrays import Array, shape_text
from tracediff.diagnosis.result import Layer, LayerSnapshot, Report
from tracediff.report import findings, plots, summary
from tracediff.report.text import Columns, Table, decibels, indent, number, paragraphs, printable

_BINS = 16
_WORST = 5
_LONGEST_BAR = 24
_BESIDE_BARS = 36  # columns taken by the bins' edges and counts


def render_layer(report: Report, tensor: str, width: int) -> RenderableType:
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
