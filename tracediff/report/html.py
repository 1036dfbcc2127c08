"""A report as one HTML file that needs no server and no network."""

import base64
import hashlib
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
from tracediff.base.metrics import SNR_LIMIT_DB, noise, snr_db
from tracediff.diagnosis.result import Layer, LayerSnapshot, Report
from tracediff.pairing.unmatched import Unmatched
from tracediff.report import findings, pictures, plots, summary
from tracediff.report.text import WORDS, printable

# These keep the page small, however large the model.
_BINS = 64
_POINTS = 1500
_CHANNEL_BARS = 256
_PLOTTED_LAYERS = 12  # culprits after these get fewer points, and no pictures
_FEW_POINTS = 300
_PICTURED_OUTPUTS = 4

_LIBRARIES = ("vendor/chart.umd.min.js", "vendor/dagre.min.js")
_SCRIPTS = ("charts.js", "layer.js", "table.js", "graph.js", "terms.js", "page.js")
_CULPRIT_COLUMNS = ("tensor", "op", "SNR", "own", "share", "cause")


def to_html(report: Report) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"printable": printable, "csp_hash": _hash, "linked": partial(_link_names, report)}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    layers, (shown, rest) = summary.layer_columns(report, report.rows), summary.sort_outputs(report)
    culprits = summary.layer_columns(report, [row for row in report.rows if row.role == "culprit"])
    return environment.from_string(_read_asset("page.html")).render(
        report=report,
        words=WORDS,
        about=summary.about(report),
        headline=findings.get_headline(report),
        answers=findings.list_answers(report),
        culprits={header: culprits[header] for header in _CULPRIT_COLUMNS if header in culprits},
        remedies=summary.remedy_columns(report),
        outputs=(summary.output_columns(report, shown), summary.describe_outputs(report)),
        other_outputs=summary.output_columns(report, rest) if rest else None,
        iterations=(summary.ITERATIONS_TITLE, summary.iteration_columns(report)),
        ranked_by=summary.ranked_by(report),
        layers=layers,
        left_out=_left_out(report),
        settings=summary.setting_columns(report),
        pictures=_output_pictures(report),
        data={
            "layers": _layers(report),
            "verdict": report.verdict.status,
            "isCount": report.is_count,
            "stream": asdict(report.stream) if report.stream else None,
            "meanings": summary.COLUMN_MEANINGS,
            "snrMeaning": summary.SNR_MEANING,
            "causes": report.data.cause_meanings if report.data else {},
            "good": [thresholds.OK_DB, thresholds.SURELY_OK_DB],
        },
        style=_read_asset("page.css"),
        scripts=[*map(_read_asset, _LIBRARIES), "".join(map(_read_asset, _SCRIPTS))],
    )


def _read_asset(name: str) -> str:
    return files("tracediff.report").joinpath(f"assets/{name}").read_text(encoding="utf-8")


def _hash(source: str) -> str:
    """Name a script or a style for the Content-Security-Policy, which lets no other run."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _link_names(report: Report, text: str) -> Markup:
    """Link the layers that `text` names. A name such as "a" or "32" is taken for one only where a name must stand."""
    names = [row.tensor for row in report.rows if row.tensor and row.tensor in text]
    patterns = [
        (
            "(?:(?<= at )|(?<= from )|(?<=[)] and )|(?<=[)], ))"
            if name.isalpha() or name.isdigit()
            else r"(?<![\w/.])"
        )
        + re.escape(name)
        for name in sorted(names, key=len, reverse=True)
    ]
    parts = map(printable, re.split(rf"({'|'.join(patterns)})(?![\w/]|\.\w)", text) if names else [text])
    link = Markup('<a href="#layer={}">{}</a>')
    return Markup().join(link.format(quote(part), part) if n % 2 else part for n, part in enumerate(parts))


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
    effects, harmed = _estimate_effects(report, ordered), findings.find_where_harm_shows(report)
    good_figures = findings.explain_good_figures(report)
    groups = {row.tensor: group for group in findings.group_culprits(report) for row in group}
    data = report.data.layers if report.data else {}
    plotted = [name for name in data if data[name].values.reference.size]
    pictured = set(plotted[:_PLOTTED_LAYERS]) - {o.tensor for o in report.outputs if o.kind == "detections"}
    topology = report.data.reference.topology if report.data else None
    sources = {name: topology.upstream([name], places)[1] if topology else [] for name in places}
    image = _image_size(report)
    readers = defaultdict(list)
    for name in depths:
        for source in sources[name]:
            readers[source].append(places[name])
    return [
        _fields(row, good_figures)
        | {
            "depth": depths[row.tensor],
            "showsAt": places[harmed[row.tensor].tensor] if row.tensor in harmed else None,
            # Its row in the table only points there.
            "figures": summary.figure_columns(report, [row]) if row.tensor in harmed else {},
            "effect": effects.get(row.tensor),
            "group": [places[member.tensor] for member in groups.get(row.tensor, ())],
            "reads": [places[name] for name in sources[row.tensor] if name in places],
            "feeds": readers[row.tensor],
            "plots": _plots(row, data[row.tensor], image, row.tensor in pictured)
            if row.tensor in plotted
            else None,
        }
        for row in summary.hide_misleading(report, report.rows)
    ]


def _estimate_effects(report: Report, ordered: list[Layer]) -> dict[str, float]:
    """Estimate the outputs' SNR with the error of the layers so far, from the verdict's figure and their shares.

    A count has no SNR to show, so it gets the percentage of the loss so far.
    """
    totals, snr = np.cumsum([0, *(row.share or 0 for row in ordered)])[1:], report.verdict.snr_db
    if (
        snr in (None, -SNR_LIMIT_DB)
        or not any(row.role for row in ordered)
        or totals[-1] < thresholds.CULPRITS_SHARE
    ):
        return {}
    parts, whole = totals / totals[-1], noise(max(snr or 0, -thresholds.UNRELATED_DB))
    effects = [100 * part if report.is_count else snr_db(1, whole * part) for part in parts]
    return {row.tensor: round(effect, 2) for row, effect in zip(ordered, effects, strict=True)}


def _fields(row: Layer, good_figures: dict[str, str]) -> dict[str, Any]:
    def brief(value: object) -> object:
        if isinstance(value, float):
            return float(f"{value:.7g}")
        return printable(value) if isinstance(value, str) else value

    words = {
        "shape": shape_text(tuple(row.shape)),
        "finding": findings.describe_role(row, good_figures),
        "advice": findings.describe_advice(row),
        "role": None if row.cause == "input" else row.role,
        "pairing": findings.describe_pairing(row),
    }
    return {key: brief(value) for key, value in (vars(row) | words).items() if value is not None}


def _image_size(report: Report) -> Shape | None:
    """Find the height and width of the model's input, if it is an image."""
    shape = next((row.shape for row in report.rows if row.op == "Input" and len(row.shape) == 4), None)
    return None if shape is None else tuple(shape[2:] if shape[1] < shape[3] else shape[1:3])


def _plots(row: Layer, snapshot: LayerSnapshot, image: Shape | None, is_pictured: bool) -> dict[str, Any]:
    counts, grid = plots.histograms(snapshot, _BINS), snapshot.levels
    channels, run = plots.shrink_to_worst(snapshot.channel_snr_db, 0, _CHANNEL_BARS, np.minimum)
    broken, broken_shares = plots.find_broken(snapshot, _FEW_POINTS)
    drawn = pictures.error_pictures(snapshot, image, row.role == "culprit") if is_pictured else []
    has_range = grid.step is not None and find_signal(np.array([grid.low, grid.high])).all()
    return {
        "note": f"{plots.describe_levels(grid)} {counts.undrawn}",
        "scatter": [
            _numbers(side) for side in plots.scatter(snapshot, _POINTS if is_pictured else _FEW_POINTS)
        ],
        "broken": _numbers(broken),
        "brokenShares": _numbers(plots.shrink_to_worst(broken_shares, 0, _CHANNEL_BARS, np.maximum)[0])
        if broken.size
        else None,
        "edges": counts.edges.tolist(),
        "counts": [counts.reference.tolist(), counts.candidate.tolist()],
        "range": [grid.low, grid.high] if has_range else None,
        "rangeLabel": "quantized range" if grid.is_declared else "range in use",
        "channels": _numbers(channels),
        "channelRun": run,
        "pictures": list(map(asdict, drawn)),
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
    if (boxes := report.data.boxes) and (drawn := pictures.box_pictures(boxes, _image_size(report))):
        by_output[boxes.output] = drawn
    for output in sorted(report.outputs, key=lambda output: output.snr_db or 0):
        name = output.tensor
        if (
            name in values
            and output.kind != "detections"
            and len(by_output) < _PICTURED_OUTPUTS
            and (reads_image or values[name][0].ndim == 4)
        ):
            axis = topology.channel_axis(name) if topology else 1
            reference, candidate, feed = values[name]
            if drawn := pictures.output_pictures(reference, candidate, axis, output.kind == "mask"):
                by_output[name] = pictures.input_pictures(feed) + drawn
    return by_output
