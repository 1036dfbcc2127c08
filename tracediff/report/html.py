"""A report as one HTML file that needs no server and no network."""

import base64
import hashlib
import heapq
import re
from collections import defaultdict
from dataclasses import asdict
from functools import partial
from importlib.resources import files
from typing import Any
from urllib.parse import quote

import jinja2
import numpy as np
from markupsafe import Markup

from tracediff.base import thresholds
from tracediff.base.arrays import Array, Shape, shape_text
from tracediff.base.masks import find_signal
from tracediff.base.metrics import noise, snr_db
from tracediff.diagnosis.blocks import share_by_block
from tracediff.diagnosis.result import Layer, LayerSnapshot, Report
from tracediff.pairing.unmatched import Unmatched
from tracediff.report import findings, pictures, plots, summary
from tracediff.report.text import WORDS, printable

# These keep the page small, however large the model.
_BINS = 64
_POINTS = 1500
_CHANNEL_BARS = 256
_PLOTTED_LAYERS = 12
_PICTURED_OUTPUTS = 4
_BLOCKS = (5, 10)  # at least, and at most

_SCRIPTS = ("charts.js", "layer.js", "table.js", "page.js")


def to_html(report: Report) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"printable": printable, "csp_hash": _hash, "linked": partial(_link_names, report)}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    layers, (shown, rest) = summary.layer_columns(report, report.rows), summary.sort_outputs(report)
    return environment.from_string(_read_asset("page.html")).render(
        report=report,
        words=WORDS,
        about=summary.about(report),
        headline=findings.get_headline(report),
        answers=findings.list_answers(report),
        snr_meaning=summary.SNR_MEANING,
        remedies=summary.remedy_columns(report),
        outputs=(summary.output_columns(shown), summary.describe_outputs(report)),
        other_outputs=summary.output_columns(rest) if rest else None,
        blocks=_blocks(report),
        iterations=(summary.ITERATIONS_TITLE, summary.iteration_columns(report)),
        ranked_by=summary.ranked_by(report),
        layers=layers,
        legend=summary.legend(layers, report.rows),
        left_out=_left_out(report),
        settings=summary.setting_columns(report),
        pictures=_output_pictures(report),
        data={
            "layers": _layers(report),
            "isHealthy": report.verdict.status == "ok",
            "good": [thresholds.OK_DB, thresholds.SURELY_OK_DB],
        },
        style=_read_asset("page.css"),
        scripts=[_read_asset("vendor/chart.umd.min.js"), "".join(map(_read_asset, _SCRIPTS))],
    )


def _read_asset(name: str) -> str:
    return files("tracediff.report").joinpath(f"assets/{name}").read_text(encoding="utf-8")


def _hash(source: str) -> str:
    """Name a script or a style for the Content-Security-Policy, which lets no other run."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _link_names(report: Report, text: str) -> Markup:
    """Link the layers that `text` names. A name such as "a" or "32" is taken for one only after "at" or "from"."""
    names = [row.tensor for row in report.rows if row.tensor and row.tensor in text]
    patterns = [
        ("(?:(?<= at )|(?<= from ))" if name.isalpha() or name.isdigit() else r"(?<![\w/.])")
        + re.escape(name)
        for name in sorted(names, key=len, reverse=True)
    ]
    parts = map(printable, re.split(rf"({'|'.join(patterns)})(?![\w/]|\.\w)", text) if names else [text])
    link = Markup('<a href="#layer={}">{}</a>')
    return Markup().join(link.format(quote(part), part) if n % 2 else part for n, part in enumerate(parts))


def _blocks(report: Report) -> dict[str, float]:
    """Find the blocks with most error, in graph order."""
    rows = [row for row in summary.sorted_rows(report, "graph") if row.share is not None]
    shares = share_by_block([row.tensor for row in rows], {row.tensor: row.share or 0 for row in rows})
    if report.verdict.status not in ("localized", "diffuse") or not any(shares.values()):
        return {}
    notable = sum(share >= thresholds.NEGLIGIBLE_SHARE for share in shares.values())
    largest = heapq.nlargest(int(np.clip(notable, *_BLOCKS)), shares, shares.__getitem__)
    return {block: share for block, share in shares.items() if block in largest}


def _left_out(report: Report) -> list[tuple[Unmatched, str | None]]:
    """List each unmatched tensor with the layer in which its error is counted, if there is one."""
    topology = report.data.reference.topology if report.data else None
    names = {row.tensor for row in report.rows}
    owners = {
        tensor: name
        for name in (row.tensor for row in reversed(summary.sorted_rows(report, "graph")))
        for node in (topology.upstream([name], names)[0] if topology else ())
        for tensor in node.outputs
        if tensor not in names
    }
    entries = summary.list_left_out(report)
    return [(entry, owners.get(entry.tensor) if entry.side == "reference" else None) for entry in entries]


def _layers(report: Report) -> list[dict[str, Any]]:
    """List what the page's script knows of each layer, in rank order. Other layers are given as places in it."""
    places = {row.tensor: place for place, row in enumerate(report.rows)}
    ordered = summary.sorted_rows(report, "graph")
    depths = {row.tensor: depth for depth, row in enumerate(ordered)}
    effects = _estimate_effects(report, ordered)
    groups = {row.tensor: group for group in findings.group_culprits(report) for row in group}
    data = report.data.layers if report.data else {}
    plotted = [name for name in data if data[name].values.reference.size][:_PLOTTED_LAYERS]
    topology = report.data.reference.topology if report.data else None
    sources = {name: topology.upstream([name], places)[1] if topology else [] for name in places}
    image = _image_size(report)
    readers = defaultdict(list)
    for name in depths:
        for source in sources[name]:
            readers[source].append(places[name])
    return [
        _fields(row)
        | {
            "depth": depths[row.tensor],
            "effect": effects.get(row.tensor),
            "group": [places[member.tensor] for member in groups.get(row.tensor, ())],
            "reads": [places[name] for name in sources[row.tensor] if name in places],
            "feeds": readers[row.tensor],
            "plots": _plots(row, data[row.tensor], image) if row.tensor in plotted else None,
        }
        for row in report.rows
    ]


def _estimate_effects(report: Report, ordered: list[Layer]) -> dict[str, float]:
    """Estimate the outputs' SNR with the error of the layers so far, from the verdict's figure and their shares."""
    totals, snr = np.cumsum([0, *(row.share or 0 for row in ordered)])[1:], report.verdict.snr_db
    if snr is None or not any(row.role for row in ordered) or totals[-1] < thresholds.CULPRITS_SHARE:
        return {}
    whole = noise(max(snr, -thresholds.UNRELATED_DB)) / totals[-1]
    return {
        row.tensor: round(snr_db(1, whole * total), 2) for row, total in zip(ordered, totals, strict=True)
    }


def _fields(row: Layer) -> dict[str, Any]:
    def brief(value: object) -> object:
        if isinstance(value, float):
            return float(f"{value:.7g}")
        return printable(value) if isinstance(value, str) else value

    words = {
        "shape": shape_text(tuple(row.shape)),
        "finding": findings.describe_role(row),
        "advice": findings.describe_advice(row),
        "pairing": findings.describe_pairing(row),
    }
    return {key: brief(value) for key, value in (vars(row) | words).items() if value is not None}


def _image_size(report: Report) -> Shape | None:
    """Find the height and width of the model's input, if it is an image."""
    shape = next((row.shape for row in report.rows if row.op == "Input" and len(row.shape) == 4), None)
    return None if shape is None else tuple(shape[2:] if shape[1] < shape[3] else shape[1:3])


def _plots(row: Layer, snapshot: LayerSnapshot, image: Shape | None) -> dict[str, Any]:
    counts, grid = plots.histograms(snapshot, _BINS), snapshot.levels
    channels, run = plots.shrink_to_worst(snapshot.channel_snr_db, 0, _CHANNEL_BARS, np.minimum)
    has_range = grid.step is not None and find_signal(np.array([grid.low, grid.high])).all()
    return {
        "note": f"{plots.describe_levels(grid)} {counts.undrawn}",
        "scatter": [_numbers(side) for side in plots.scatter(snapshot, _POINTS)],
        "edges": counts.edges.tolist(),
        "counts": [counts.reference.tolist(), counts.candidate.tolist()],
        "range": [grid.low, grid.high] if has_range else None,
        "rangeLabel": "quantized range" if grid.is_declared else "range in use",
        "channels": _numbers(channels),
        "channelRun": run,
        "pictures": list(map(asdict, pictures.error_pictures(snapshot, image, row.role == "culprit"))),
    }


def _numbers(values: Array) -> list[float]:
    return [float(f"{value:.5g}") for value in values.astype(np.float64)]


def _output_pictures(report: Report) -> dict[str, list[pictures.Picture]]:
    """Draw the worst outputs that are like images."""
    if report.data is None:
        return {}
    topology, values = report.data.reference.topology, report.data.outputs
    # Tokens by features is also a matrix, so a matrix counts as an image only where the model reads one.
    reads_image = _image_size(report) is not None
    by_output: dict[str, list[pictures.Picture]] = {}
    for output in sorted(report.outputs, key=lambda output: output.snr_db or 0):
        name = output.tensor
        if (
            name in values
            and len(by_output) < _PICTURED_OUTPUTS
            and (reads_image or values[name][0].ndim == 4)
        ):
            axis = topology.channel_axis(name) if topology else 1
            reference, candidate, feed = values[name]
            if drawn := pictures.output_pictures(reference, candidate, axis, output.kind == "mask"):
                by_output[name] = pictures.input_pictures(feed) + drawn
    return by_output
