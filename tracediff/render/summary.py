"""What the terminal, Markdown and HTML all say about a report, as plain text."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tracediff.diff.result import Layer, Report
from tracediff.errors import first_few, pluralize
from tracediff.render.text import LEGEND, RANKED_BY, decibels, number

SIDES = ("reference", "candidate", "baseline")
_SMALLEST_MASK = 8  # pixels a side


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
    outputs = report.outputs
    return {
        "output": [output.tensor for output in outputs],
        "cosine": [number(output.cosine, ".4f") for output in outputs],
        "MAE": [number(output.mae, ".3g") for output in outputs],
        "SNR dB": [decibels(output.snr_db) for output in outputs],
        "same argmax": [number(output.argmax_agreement, ".1%") for output in outputs],
    }


def changed_pixels(report: Report) -> str:
    """For the worst output shaped like a mask. A picture or a detector's head has that shape too."""
    masks = {row.tensor for row in report.rows if _is_like_a_mask(row)}
    changed = {
        output.tensor: 1 - output.argmax_agreement
        for output in report.outputs
        if output.tensor in masks and output.argmax_agreement is not None
    }
    if not changed:
        return ""
    name = max(changed, key=changed.__getitem__)
    share = "under 0.1%" if 0 < changed[name] < 0.001 else f"{changed[name]:.1%}"
    return f"If {name} is a mask, {share} of its pixels changed class."


def _is_like_a_mask(row: Layer) -> bool:
    """Labels have no axis for the classes."""
    least_axes = 3 if row.op in ("ArgMax", "Cast") else 4
    return len(row.shape) >= least_axes and sorted(row.shape)[-2] >= _SMALLEST_MASK


def layer_columns(rows: Sequence[Layer]) -> dict[str, Sequence[str]]:
    """Without the columns in which nothing was measured."""
    columns: dict[str, Sequence[str]] = {
        "#": [str(row.rank) for row in rows],
        "tensor": [row.tensor for row in rows],
        "op": [row.op or "-" for row in rows],
        "cosine": [number(row.cosine, ".4f") for row in rows],
        "MAE": [number(row.mae, ".3g") for row in rows],
        "SNR": [decibels(row.snr_db) for row in rows],
        "baseline": [decibels(row.baseline_snr_db) for row in rows],
        "own": [decibels(row.own_snr_db) for row in rows],
        "impact": [decibels(row.impact_snr_db) for row in rows],
        "cause": [row.cause or "-" for row in rows],
    }
    return {header: cells for header, cells in columns.items() if header == "tensor" or set(cells) != {"-"}}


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
        return " ".join(map(_words, value))
    return f"{value:g}" if isinstance(value, float) else str(value)
