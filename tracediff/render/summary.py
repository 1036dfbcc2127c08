"""What the terminal, Markdown and HTML all say about a report, as plain text."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any

from tracediff.diff.result import Layer, Output, Report
from tracediff.errors import first_few, pluralize
from tracediff.render.text import LEGEND, RANKED_BY, decibels, number

SIDES = ("reference", "candidate", "baseline")
ITERATIONS_TITLE = "Inside loops: SNR in dB by iteration, counted from 0"
_LONGEST_LIST = 8


def ranked_by(report: Report) -> str:
    return RANKED_BY.get(report.run.get("ranked_by", ""), "rank")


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


def output_columns(report: Report) -> dict[str, Sequence[str]]:
    """The judged outputs come first. Columns in which nothing was measured are left out."""
    outputs = sorted(report.outputs, key=lambda output: output.judged_snr_db is None)
    columns: dict[str, Sequence[str]] = {
        "output": [output.tensor for output in outputs],
        "kind": [output.kind or "-" for output in outputs],
        "cosine": [number(output.cosine, ".4f") for output in outputs],
        "MAE": [number(output.mae, ".3g") for output in outputs],
        "SNR dB": [decibels(output.snr_db) for output in outputs],
        "judged dB": [decibels(output.judged_snr_db) for output in outputs],
        "agreement": list(map(_format_agreement, outputs)),
    }
    return {header: cells for header, cells in columns.items() if set(cells) != {"-"} or header == "SNR dB"}


def _format_agreement(output: Output) -> str:
    if output.kind is None:  # an earlier release's report
        return number(output.argmax_agreement, ".1%")
    return number(output.agreement, {"mask": ".3f", "embedding": ".4f"}.get(output.kind, ".1%"))


def changed_pixels(report: Report) -> str:
    """For the worst mask."""
    masks = [
        output for output in report.outputs if output.kind == "mask" and output.argmax_agreement is not None
    ]
    changed = {output.tensor: 1 - (output.argmax_agreement or 0) for output in masks}
    if not changed:
        return ""
    name = max(changed, key=changed.__getitem__)
    share = "under 0.1%" if 0 < changed[name] < 0.001 else f"{changed[name]:.1%}"
    return f"{name} is a mask, and {share} of its pixels changed class."


def layer_columns(rows: Sequence[Layer]) -> dict[str, Sequence[str]]:
    """Without the columns in which nothing was measured."""
    columns: dict[str, Sequence[str]] = {
        "#": [str(row.rank) for row in rows],
        "tensor": [row.tensor for row in rows],
        "module": [row.module or "-" for row in rows],
        "op": [row.op or "-" for row in rows],
        "cosine": [number(row.cosine, ".4f") for row in rows],
        "MAE": [number(row.mae, ".3g") for row in rows],
        "SNR": [decibels(row.snr_db) for row in rows],
        "baseline": [decibels(row.baseline_snr_db) for row in rows],
        "own": [decibels(row.own_snr_db) for row in rows],
        "impact": [decibels(row.impact_snr_db) for row in rows],
        "share": [number(row.share, ".0%") for row in rows],
        "cause": [row.cause or "-" for row in rows],
    }
    return {header: cells for header, cells in columns.items() if header == "tensor" or set(cells) != {"-"}}


def remedy_columns(report: Report) -> dict[str, Sequence[str]]:
    remedies = report.remedies
    kinds = {output.kind for output in report.outputs if output.agreement is not None}
    form = ".3f" if kinds & {"mask", "embedding"} else ".0%"
    columns: dict[str, Sequence[str]] = {
        "remedy": [remedy.action for remedy in remedies],
        "judged dB": [decibels(remedy.snr_db) for remedy in remedies],
        "agreement": [number(remedy.agreement, form) for remedy in remedies],
        "figures": ["measured" if remedy.verified else "predicted" for remedy in remedies],
    }
    return {header: cells for header, cells in columns.items() if set(cells) != {"-"}}


def iteration_columns(report: Report, most: int | None = None) -> dict[str, Sequence[str]]:
    """For the `most` leading tensors of each loop's body."""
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


def legend(columns: dict[str, Sequence[str]]) -> str:
    meanings = "; ".join(f"{header}: {text}" for header, text in LEGEND.items() if header in columns)
    return f"In dB, lower is worse. {meanings}."


def findings(report: Report) -> list[list[Layer]]:
    """The culprits. Layers that share a cause and a remedy are one finding."""
    culprits, groups = set(report.run.get("culprits", ())), defaultdict(list)
    for row in report.rows:
        if row.tensor in culprits and row.cause:
            groups[row.cause, row.advice].append(row)
    return list(groups.values())


def and_more(finding: list[Layer]) -> str:
    return f" and {pluralize(len(finding) - 1, 'more layer')}" if len(finding) > 1 else ""


def left_out(report: Report) -> list[str]:
    """A line for each reason, the commonest first."""
    groups = defaultdict(list)
    for entry in report.unmatched:
        groups[entry.side, entry.reason].append(entry.tensor)
    return [
        f"{len(names)} of the {side}'s, {reason} ({first_few(names, 2)})"
        for (side, reason), names in sorted(groups.items(), key=lambda group: -len(group[1]))
    ]


def setting_columns(report: Report) -> dict[str, Sequence[str]]:
    """Each side's name, hash, versions and settings."""
    sides = {
        side: dict(_settings(found))
        for side in SIDES
        if isinstance(found := report.run.get(side), dict) and found
    }
    keys = list(dict.fromkeys(key for settings in sides.values() for key in settings))
    return {"setting": keys} | {side: [found.get(key, "-") for key in keys] for side, found in sides.items()}


def about(report: Report) -> str:
    run = report.run
    parts = [f"tracediff {run.get('tracediff', 'report')}", pluralize(len(report.rows), "layer")]
    if "samples" in run:
        worst = f", the worst being {run['worst_sample']}" if "worst_sample" in run else ""
        parts.append(pluralize(run["samples"], "sample") + worst)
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
