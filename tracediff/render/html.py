"""A report as one HTML file that needs no server and no network."""

import base64
import hashlib
from collections import defaultdict
from dataclasses import asdict
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from tracediff.diff.result import Layer, LayerSnapshot, Report
from tracediff.numerics.masks import find_signal
from tracediff.render import plots, summary
from tracediff.render.text import printable
from tracediff.support.arrays import Array, Shape, shape_text

# These keep the page small, however large the model.
_BINS = 64
_POINTS = 1500
_CHANNEL_BARS = 256
_PLOTTED_LAYERS = 12
_PICTURED_OUTPUTS = 4


def to_html(report: Report) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"printable": printable, "csp_hash": _hash}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    layers = summary.layer_columns(report.rows)
    return environment.from_string(_read_asset("page.html")).render(
        report=report,
        about=summary.about(report),
        ranked_by=summary.ranked_by(report),
        outputs=summary.output_columns(report),
        remedies=summary.remedy_columns(report),
        iterations=(summary.ITERATIONS_TITLE, summary.iteration_columns(report)),
        layers=layers,
        legend=summary.legend(layers),
        settings=summary.setting_columns(report),
        pictures=_output_pictures(report),
        data=_layers(report),
        style=_read_asset("page.css"),
        scripts=[_read_asset("vendor/chart.umd.min.js"), _read_asset("charts.js") + _read_asset("page.js")],
    )


def _read_asset(name: str) -> str:
    return files("tracediff.render").joinpath(f"assets/{name}").read_text(encoding="utf-8")


def _hash(source: str) -> str:
    """How a Content-Security-Policy names the only scripts and styles that may run."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _layers(report: Report) -> list[dict[str, Any]]:
    """What the page's script knows of each layer, in rank order. Neighbours are places in this list."""
    places = {row.tensor: place for place, row in enumerate(report.rows)}
    depths = {row.tensor: depth for depth, row in enumerate(summary.sorted_rows(report, "graph"))}
    culprits = set(report.run.get("culprits", ()))
    data = report.data.layers if report.data else {}
    plotted = [name for name in data if data[name].values.reference.size][:_PLOTTED_LAYERS]
    topology = report.data and report.data.reference.topology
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
            "culprit": row.tensor in culprits,
            "reads": [places[name] for name in sources[row.tensor] if name in places],
            "feeds": readers[row.tensor],
            "plots": _plots(data[row.tensor], image) if row.tensor in plotted else None,
        }
        for row in report.rows
    ]


def _fields(row: Layer) -> dict[str, Any]:
    def brief(value: object) -> object:
        if isinstance(value, float):
            return float(f"{value:.7g}")
        return printable(value) if isinstance(value, str) else value

    known = {key: brief(value) for key, value in vars(row).items() if value is not None}
    return known | {"shape": shape_text(tuple(row.shape))}


def _image_size(report: Report) -> Shape | None:
    """The height and width of the model's input, if it is an image."""
    shape = next((row.shape for row in report.rows if row.op == "Input" and len(row.shape) == 4), None)
    return None if shape is None else tuple(shape[2:] if shape[1] < shape[3] else shape[1:3])


def _plots(snapshot: LayerSnapshot, image: Shape | None) -> dict[str, Any]:
    found, grid = plots.histograms(snapshot, _BINS), snapshot.levels
    channels, run = plots.shrink_to_worst(snapshot.channel_snr_db, 0, _CHANNEL_BARS, np.minimum)
    has_range = grid.step is not None and find_signal(np.array([grid.low, grid.high])).all()
    return {
        "note": f"{plots.describe_levels(grid)} {found.undrawn}",
        "scatter": [_numbers(side) for side in plots.scatter(snapshot, _POINTS)],
        "edges": found.edges.tolist(),
        "counts": [found.reference.tolist(), found.candidate.tolist()],
        "range": [grid.low, grid.high] if has_range else None,
        "rangeLabel": "quantized range" if grid.is_declared else "range in use",
        "channels": _numbers(channels),
        "channelRun": run,
        "pictures": [asdict(picture) for picture in plots.error_pictures(snapshot, image)],
    }


def _numbers(values: Array) -> list[float]:
    return [float(f"{value:.5g}") for value in values.astype(np.float64)]


def _output_pictures(report: Report) -> dict[str, list[plots.Picture]]:
    """For the worst outputs that are like images."""
    if report.data is None:
        return {}
    topology, values = report.data.reference.topology, report.data.outputs
    # Tokens by features is also a matrix, so a matrix counts as an image only where the model reads one.
    reads_image = _image_size(report) is not None
    found: dict[str, list[plots.Picture]] = {}
    for output in sorted(report.outputs, key=lambda output: output.snr_db or 0):
        name = output.tensor
        if name in values and len(found) < _PICTURED_OUTPUTS and (reads_image or values[name][0].ndim == 4):
            axis = topology.channel_axis(name) if topology else 1
            if pictures := plots.output_pictures(*values[name], axis, output.kind == "mask"):
                found[name] = pictures
    return found
