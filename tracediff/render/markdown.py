"""A report as Markdown, short enough to paste into a ticket."""

import html
import re
from collections.abc import Iterator, Sequence

from tracediff.diff.result import Report
from tracediff.errors import pluralize
from tracediff.render import summary
from tracediff.render.text import printable

_SHOWN = 5  # suspects, findings and reasons
_MOST_LINES = 12  # outputs and warnings
# An underscore inside a word is no markup, and is in nearly every name.
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|^[-+#]")
_NAMES = ("tensor", "output")


def to_markdown(report: Report) -> str:
    return "\n\n".join(filter(None, _blocks(report))) + "\n"


def code(name: str) -> str:
    """Renderers disagree about some characters inside a code span, so a name with those is escaped instead."""
    return prose(name) if re.search(r"[`|<\\]|^\s*$", printable(name)) else f"`{printable(name)}`"


def prose(text: str) -> str:
    return html.escape(_MARKUP.sub(r"\\\g<0>", printable(text)), quote=False)


def _blocks(report: Report) -> Iterator[str]:
    yield f"## tracediff: {prose(report.verdict.status)}"
    yield prose(report.verdict.summary)
    if outputs := report.outputs:
        yield _table({key: cells[:_MOST_LINES] for key, cells in summary.output_columns(report).items()})
        yield f"And {pluralize(len(outputs) - _MOST_LINES, 'more output')}." if outputs[_MOST_LINES:] else ""
    rows = report.rows[:_SHOWN]
    columns = summary.layer_columns(rows)
    yield f"### The first {len(rows)} of {pluralize(len(report.rows), 'layer')}, by {summary.ranked_by(report)}"
    yield _table(columns)
    yield summary.legend(columns)
    yield "\n".join(_evidence(report))
    if report.iterations:
        yield f"### {summary.ITERATIONS_TITLE}"
        yield _table(summary.iteration_columns(report, _SHOWN))
    if report.remedies:
        yield "### Remedies"
        yield _table(summary.remedy_columns(report))
    if report.warnings:
        yield "### Warnings"
        yield _bullets([f"{code(item.code)}: {prose(item.message)}" for item in report.warnings], _MOST_LINES)
    if report.unmatched:
        yield f"### Left out: {pluralize(len(report.unmatched), 'tensor')}"
        yield _bullets(list(map(prose, summary.left_out(report))), _SHOWN)
    yield "### How it was run"
    yield prose(summary.about(report)) + "."
    if (settings := summary.setting_columns(report))["setting"]:
        yield _table(settings, names=summary.SIDES)
    if command := report.run.get("command"):
        yield f"    {printable(command)}"  # no content can end an indented block, as it can a fenced one


def _evidence(report: Report) -> Iterator[str]:
    """Advice goes only with culprits: following it elsewhere would gain nothing."""
    findings = summary.findings(report)[:_SHOWN]
    blamed = set(report.run.get("culprits", ()))
    others = [[row] for row in report.rows[:3] if row.evidence and row.tensor not in blamed]
    for rows in findings + others:
        first = rows[0]
        remark = summary.and_more(rows) if first.tensor in blamed else " (not named as a culprit)"
        is_new = first.tensor in blamed and first.advice and first.advice not in report.verdict.summary
        text = f"{first.evidence or ''} {first.advice if is_new else ''}".strip()
        yield f"- **{prose(first.cause or '-')}** at {code(first.tensor)}{remark}: {prose(text)}"


def _bullets(lines: list[str], limit: int) -> str:
    more = [f"and {len(lines) - limit} more"] if lines[limit:] else []
    return "\n".join(f"- {line}" for line in lines[:limit] + more)


def _table(columns: dict[str, Sequence[str]], names: Sequence[str] = _NAMES) -> str:
    is_text = {*names, "setting", "module", "op", "cause", "kind", "remedy"}
    cells = [
        [header, "---" if header in is_text else "--:", *map(code if header in names else _cell, values)]
        for header, values in columns.items()
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*cells, strict=True))


def _cell(value: str) -> str:
    return value if re.fullmatch(r"-[\d.]*", value) else prose(value)
