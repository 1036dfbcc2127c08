"""What the terminal, Markdown and HTML all say about a report, as plain text."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, islice
from typing import Any

from tracediff.base import thresholds
from tracediff.base.errors import first_few, pluralize
from tracediff.base.metrics import SNR_LIMIT_DB
from tracediff.base.resources import size_text
from tracediff.diagnosis.result import Layer, Output, Report
from tracediff.pairing.unmatched import HELPER, Unmatched
from tracediff.report.findings import (
    explain_good_figures,
    find_where_harm_shows,
    fold_groups,
    group_culprits,
    label_cause,
)
from tracediff.report.text import Columns, decibels, number

SIDES = ("reference", "candidate", "baseline")
ITERATIONS_TITLE = "Inside loops: SNR in dB by iteration, counted from 0"
NOT_FINITE = "NaN/inf"
_RANKED_BY = {"drop": "drop in SNR", "snr": "SNR", "baseline": "regression", "graph": "graph order"}
COLUMN_MEANINGS = {
    "SNR": "the tensor against the reference's, with all the error so far",
    "baseline": "the SNR of the earlier candidate",
    "own": "the SNR with only the error that this layer adds",
    "impact": "the outputs' SNR if no other layer had any error",
    "share": "the layer's part of the outputs' error",
    "cosine": "how alike the two sides' values are, where 1 is identical",
    "MAE": "the mean absolute error",
}
SNR_MEANING = (
    "SNR (signal-to-noise ratio) says how close the candidate is to the reference: "
    f"{thresholds.SURELY_OK_DB:.0f} dB or more is good ({10 ** (-thresholds.SURELY_OK_DB / 20):.0%} error), "
    f"{thresholds.OK_DB:.0f} dB is borderline, at 0 dB the error is as large as the signal, "
    "and 200 dB means identical."
)
_LONGEST_LIST = 8
_LISTED_NODES = 6
_OUTPUTS_SHOWN = 3
_AGREEMENTS = {
    "classes": "{:.1%} same class",
    "mask": "{:.3f} overlap (IoU)",
    "embedding": "{:.4f} cosine",
    "detections": "{:.1%} found again",
    "values": "{:.1%} same answer",
    "heatmap": "{:.1%} of peaks kept",
}


def ranked_by(report: Report) -> str:
    method = report.run.get("ranked_by", "")
    if method == "blame":
        return "share of the error" if report.verdict.status == "ok" else "blame"
    return _RANKED_BY.get(method, "rank")


def _format_snr(snr: float | None, has_nan: bool) -> str:
    return NOT_FINITE if has_nan and snr == -SNR_LIMIT_DB else decibels(snr)


def _format_figure(value: float | None, spec: str, has_nan: bool) -> str:
    """The figure of only the finite values would look flawless."""
    return NOT_FINITE if has_nan else number(value, spec)


def sorted_rows(report: Report, sort: str) -> list[Layer]:
    places = {name: place for place, name in enumerate(report.run.get("graph_order", ()))}
    keys: dict[str, Callable[[Layer], float]] = {
        "blame": lambda row: row.rank,
        "snr": lambda row: row.snr_db,
        "cosine": lambda row: -math.inf if row.cosine is None else row.cosine,
        "mae": lambda row: -math.inf if row.mae is None else -row.mae,
        "graph": lambda row: places.get(row.tensor, row.rank),
    }
    return sorted(report.rows, key=keys[sort])


def list_leading_rows(report: Report, top: int, sort: str = "blame") -> tuple[list[Layer], int]:
    """List the first `top` rows, or all for 0, and count the layers that they stand for."""
    if not top or sort != "blame":
        rows = sorted_rows(report, sort)[: top or None]
        return rows, len(rows)
    folded = list(fold_groups(report))[:top]
    return [row for row, _ in folded], sum(count for _, count in folded)


def sort_outputs(report: Report) -> tuple[list[Output], list[Output]]:
    """Split the outputs into the few worst of the judged ones, and the rest."""

    def standing(output: Output) -> tuple[bool, float]:
        snr = _get_snr(output)
        return _is_unjudged(output), -math.inf if snr is None else snr

    outputs = sorted(report.outputs, key=standing)
    if len(outputs) <= _OUTPUTS_SHOWN + 1:
        return outputs, []
    judged = sum(not _is_unjudged(output) for output in outputs)
    count = min(_OUTPUTS_SHOWN, judged or _OUTPUTS_SHOWN)
    return outputs[:count], outputs[count:]


def _get_snr(output: Output) -> float | None:
    return output.snr_db if output.judged_snr_db is None else output.judged_snr_db


def _is_unjudged(output: Output) -> bool:
    """Whether the output is passed over, as a cache is. One with no figure at all may be the very fault."""
    return output.judged_snr_db is None and (output.snr_db is not None or output.kind == "state")


def output_columns(report: Report, outputs: Sequence[Output]) -> Columns:
    has_nan = any(row.non_finite for row in report.rows)
    broken = {o.tensor for o in outputs if has_nan and o.snr_db == -SNR_LIMIT_DB}
    columns: Columns = {
        "output": [output.tensor for output in outputs],
        "kind": [f"{o.kind}, not judged" if o.kind and _is_unjudged(o) else o.kind or "-" for o in outputs],
        "SNR dB": ["-" if o.is_count else _format_snr(_get_snr(o), has_nan) for o in outputs],
        # An earlier release's report has no kinds.
        "agreement": [
            _describe_agreement(o.agreement if o.kind else o.argmax_agreement, o.kind or "classes")
            for o in outputs
        ],
        "plain SNR": [
            "-" if o.is_count or o.holds_labels else _format_snr(o.snr_db, has_nan) for o in outputs
        ],
        "cosine": [_format_figure(o.cosine, ".4f", o.tensor in broken) for o in outputs],
        "MAE": [_format_figure(o.mae, ".3g", o.tensor in broken) for o in outputs],
    }
    if columns["plain SNR"] == columns["SNR dB"]:
        del columns["plain SNR"]
    return _drop_empty(columns, kept="output")


def _drop_empty(columns: Columns, kept: str) -> Columns:
    """Leave out the columns in which nothing was measured."""
    return {header: cells for header, cells in columns.items() if header == kept or set(cells) != {"-"}}


def _describe_agreement(value: float | None, kind: str | None) -> str:
    return "-" if value is None else _AGREEMENTS.get(kind or "", "{:.3f}").format(value)


def describe_outputs(report: Report) -> list[str]:
    """List the notes that go beside the table of outputs."""
    shown, rest = sort_outputs(report)
    reasons = dict.fromkeys(output.judged_on for output in shown if output.judged_on and not output.is_count)
    lines = [_describe_changed_pixels(report)]
    if reasons:
        plain = (
            " The plain SNR takes the output as it is."
            if "plain SNR" in output_columns(report, shown)
            else ""
        )
        lines.append(f"The verdict's SNR is taken on {'; or on '.join(reasons)}.{plain}")
    if rest:
        why = "not judged" if all(map(_is_unjudged, rest)) else "none judged worse"
        lines.append(
            f"And {pluralize(len(rest), 'more output')}, {why}: {first_few((o.tensor for o in rest), 2)}."
        )
    return list(filter(None, lines))


def _describe_changed_pixels(report: Report) -> str:
    """Say how many pixels of the worst mask changed class."""
    masks = (output for output in report.outputs if output.kind == "mask")
    changed = {o.tensor: 1 - o.argmax_agreement for o in masks if o.argmax_agreement is not None}
    if not changed:
        return ""
    name = max(changed, key=changed.__getitem__)
    share = "under 0.1%" if 0 < changed[name] < 0.001 else f"{changed[name]:.1%}"
    return f"{name} is a mask, and {share} of its pixels changed class."


def hide_misleading(report: Report, rows: Sequence[Layer]) -> list[Layer]:
    """Leave out an impact that is a count in decibels, and the own error that a wrong input gives a sound layer."""
    if report.is_count:
        rows = [replace(row, impact_snr_db=None) for row in rows]
    return [replace(row, own_snr_db=None) if report.verdict.status == "input" else row for row in rows]


def figure_columns(report: Report, rows: Sequence[Layer]) -> Columns:
    rows, has_nan = hide_misleading(report, rows), any(row.non_finite for row in report.rows)
    columns: Columns = {
        "cosine": [_format_figure(row.cosine, ".4f", row.non_finite > 0) for row in rows],
        "MAE": [_format_figure(row.mae, ".3g", row.non_finite > 0) for row in rows],
        "SNR": [_format_snr(row.snr_db, row.non_finite > 0) for row in rows],
        "baseline": [decibels(row.baseline_snr_db) for row in rows],
        "own": [_format_snr(row.own_snr_db, row.non_finite > 0) for row in rows],
        "impact": [_format_snr(row.impact_snr_db, has_nan) for row in rows],
        "share": [number(row.share, ".0%") for row in rows],
    }
    return _drop_empty(columns, kept="SNR")


def layer_columns(report: Report, rows: Sequence[Layer]) -> Columns:
    # A culprit with no row here goes by the first of its group.
    ranks = {row.tensor: row.rank for row in report.rows}
    ranks |= {row.tensor: group[0].rank for group in group_culprits(report) for row in group}
    ranks |= {row.tensor: row.rank for row in rows}
    elsewhere = {name: f"see #{later.rank}" for name, later in find_where_harm_shows(report).items()}
    columns: Columns = {
        "#": [str(row.rank) for row in rows],
        "tensor": [row.tensor for row in rows],
        "module": [row.module or "-" for row in rows],
        "op": [row.ops or row.op or "-" for row in rows],
    }
    for header, cells in figure_columns(report, rows).items():
        columns[header] = [elsewhere.get(row.tensor, cell) for row, cell in zip(rows, cells, strict=True)]
    columns["cause"] = [label_cause(row, ranks) for row in rows]
    return _drop_empty(columns, kept="tensor")


def describe_layers(report: Report, rows: Sequence[Layer]) -> list[str]:
    """List the notes that go under the table of layers."""
    reasons, by_reason = explain_good_figures(report), defaultdict(list)
    for row in rows:
        if row.tensor in reasons:
            by_reason[reasons[row.tensor]].append(f"#{row.rank}")
    return [f"{', '.join(ranks)}: {reason}" for reason, ranks in by_reason.items()]


def remedy_columns(report: Report) -> Columns:
    """Tabulate the remedies that the verdict does not already advise."""
    numbered = {
        number: remedy
        for number, remedy in enumerate(report.remedies, 1)
        if remedy.snr_db is not None and remedy.action not in report.verdict.summary
    }
    remedies = list(numbered.values())
    kinds = {output.kind for output in report.outputs if output.agreement is not None}
    kind = kinds.pop() if len(kinds) == 1 else None
    columns: Columns = {
        "remedy": [f"{number}. {remedy.action}" for number, remedy in numbered.items()],
        "metric": ["-" if remedy.metric is None else f"{remedy.metric:.4g}" for remedy in remedies],
        "SNR dB": [
            "-" if report.is_count and remedy.agreement is not None else decibels(remedy.snr_db)
            for remedy in remedies
        ],
        "agreement": [_describe_agreement(remedy.agreement, kind) for remedy in remedies],
        "size": [size_text(remedy.file_bytes) if remedy.file_bytes else "-" for remedy in remedies],
        "figures": ["tried" if remedy.verified else "predicted" for remedy in remedies],
    }
    return _drop_empty(columns, kept="remedy") if remedies else {}


def describe_float_nodes(report: Report) -> str:
    nodes = next((remedy.nodes for remedy in report.remedies if remedy.nodes), [])
    listed = first_few(nodes, _LISTED_NODES if len(nodes) <= _LISTED_NODES else 1)
    return f"Nodes to keep in float: {listed}." if len(nodes) > 1 else ""


def iteration_columns(report: Report, most: int | None = None) -> Columns:
    """Tabulate the `most` leading tensors of each loop's body."""
    loops = groupby(report.iterations, lambda entry: entry.loop)
    shown = [entry for _, entries in loops for entry in islice(entries, most) if entry.snr_db]
    return {
        "tensor": [entry.tensor for entry in shown],
        "iterations": [str(len(entry.snr_db)) for entry in shown],
        "first": [decibels(entry.snr_db[0]) for entry in shown],
        "middle": [decibels(entry.snr_db[len(entry.snr_db) // 2]) for entry in shown],
        "last": [decibels(entry.snr_db[-1]) for entry in shown],
        "poor from": ["never" if entry.start is None else str(entry.start) for entry in shown],
    }


def list_left_out(report: Report) -> list[Unmatched]:
    """List the unmatched tensors, apart from a quantizer's own scales and codes."""
    return [entry for entry in report.unmatched if entry.reason != HELPER]


def describe_left_out(report: Report) -> list[str]:
    """Give a line for each reason, the commonest first."""
    groups = defaultdict(list)
    for entry in list_left_out(report):
        groups[entry.side, entry.reason].append(entry.tensor)
    return [
        f"{first_few(names, 1)}, of the {side}: {reason}"
        for (side, reason), names in sorted(groups.items(), key=lambda group: -len(group[1]))
    ]


def setting_columns(report: Report) -> Columns:
    """Tabulate each side's name, hash, versions and settings."""
    described = {side: report.run.get(side) for side in SIDES}
    sides = {
        side: dict(_settings(info)) for side, info in described.items() if info and isinstance(info, dict)
    }
    keys = list(dict.fromkeys(key for settings in sides.values() for key in settings))
    return {"setting": keys} | {side: [own.get(key, "-") for key in keys] for side, own in sides.items()}


def about(report: Report) -> str:
    run = report.run
    parts = [f"tracediff {run.get('tracediff', 'report')}", pluralize(len(report.rows), "layer")]
    if "samples" in run:
        worst = f", the worst being {run['worst_sample']}" if "worst_sample" in run else ""
        traced = run.get("traced_samples", run["samples"])
        subset = "" if traced == run["samples"] else f" ({traced} traced)"
        parts.append(pluralize(run["samples"], "sample") + subset + worst)
    return ", ".join(parts)


def _settings(side: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in side.items():
        if key == "runtime" and isinstance(value, dict):
            yield from _settings(value)
        elif value not in (None, {}, []) and (key, value) != ("model", side.get("name")):
            yield key, _words(value)


def _words(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_words(item)}" for key, item in value.items() if item not in (None, []))
    if isinstance(value, list):
        return first_few(value) if len(value) > _LONGEST_LIST else " ".join(map(_words, value))
    return f"{value:g}" if isinstance(value, float) else str(value)
