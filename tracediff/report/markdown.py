"""A report as Markdown, short enough to paste into a ticket."""

import html
import re
from collections.abc import Iterator, Sequence

from tracediff.base.errors import pluralize
from tracediff.diagnosis.result import Layer, Report
from tracediff.report import findings, summary
from tracediff.report.text import WORDS, Columns, printable

_SHOWN = 5  # layers and reasons
_MOST_WARNINGS = 12
# An underscore inside a word is no markup, and is in nearly every name.
_MARKUP = r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|^[-+#]"
# A word that a tracker would make a mention, a ticket's number or a link. Only a code span stops that.
_IN_WORD = r"[\w./:@#!-]"
_REFERENCE = rf"(?<!{_IN_WORD})(?={_IN_WORD}*?(?:@\w|[#!]\d|\b[Gg][Hh]-\d|://\w|\bwww\.\w)){_IN_WORD}*\w"
_SPECIAL = re.compile(f"({_REFERENCE})|{_MARKUP}")
_NAMES = ("tensor", "output")


def to_markdown(report: Report) -> str:
    return "\n\n".join(filter(None, _blocks(report))) + "\n"


def code(name: str) -> str:
    """Set a name as code, or escape it if it holds a character that renderers treat differently there."""
    return prose(name) if re.search(r"[`|<\\]|^\s*$", printable(name)) else f"`{printable(name)}`"


def prose(text: str) -> str:
    escaped = _SPECIAL.sub(lambda match: f"`{match[1]}`" if match[1] else f"\\{match[0]}", printable(text))
    return html.escape(escaped, quote=False)


def _blocks(report: Report) -> Iterator[str]:
    yield f"## tracediff: {prose(report.verdict.status)}"
    yield prose(findings.get_headline(report))
    answers = findings.list_answers(report).items()
    yield "\n".join(f"- **{question}:** {prose(' '.join(lines))}" for question, lines in answers)
    if remedies := summary.remedy_columns(report):
        yield "### Other remedies"
        yield _table(remedies)
    yield prose(summary.describe_float_nodes(report))
    yield summary.SNR_MEANING
    if report.outputs:
        yield _table(summary.output_columns(report, summary.sort_outputs(report)[0]))
        yield prose(" ".join(summary.describe_outputs(report)))
    rows, count = summary.list_leading_rows(report, _SHOWN)
    columns = summary.layer_columns(report, rows)
    yield f"### The first {count} of {pluralize(len(report.rows), 'layer')}, by {summary.ranked_by(report)}"
    yield _table(columns)
    yield _write_legend(columns, rows, is_folded=count > len(rows))
    yield from map(prose, summary.describe_layers(report, rows))
    yield "\n".join(_list_suspects(report, rows[:3]))
    if report.iterations:
        yield f"### {summary.ITERATIONS_TITLE}"
        yield _table(summary.iteration_columns(report, _SHOWN))
    if report.warnings:
        yield "### Warnings"
        warnings = [f"{code(item.code)}: {prose(item.message)}" for item in report.warnings]
        yield _bullets(warnings, _MOST_WARNINGS)
    if entries := summary.list_left_out(report):
        yield f"### Left out: {pluralize(len(entries), 'tensor')}"
        yield _bullets(list(map(prose, summary.describe_left_out(report))), _SHOWN)
    yield "### How it was run"
    yield prose(summary.about(report)) + "."
    if (settings := summary.setting_columns(report))["setting"]:
        yield _table(settings, names=summary.SIDES)
    if command := report.run.get("command"):
        yield f"    {printable(command)}"  # no content can end an indented block, as it can a fenced one


def _write_legend(columns: Columns, rows: Sequence[Layer], is_folded: bool) -> str:
    notes = [f"{header}: {text}." for header, text in summary.COLUMN_MEANINGS.items() if header in columns]
    if any(row.role == "victim" for row in rows):
        notes.append("A victim inherits its error, and needs no mending.")
    if is_folded:
        notes.append("A cause with a count is one fault in that many layers, shown with their whole share.")
    return " ".join(["In dB, higher is better.", *notes])


def _list_suspects(report: Report, rows: Sequence[Layer]) -> Iterator[str]:
    """List the evidence against layers that are no culprits. Their advice is left out, as it would gain nothing."""
    culprits = report.run.get("culprits", ())
    for row in rows:
        if row.evidence and row.role in (None, "contributor") and row.tensor not in culprits:
            place = f"**{prose(row.cause or '-')}** at {code(row.tensor)}"
            yield f"- {place} (not named as a culprit): {prose(row.evidence)}"


def _bullets(lines: list[str], limit: int) -> str:
    more = [f"and {len(lines) - limit} more"] if len(lines) > limit else []
    return "\n".join(f"- {line}" for line in lines[:limit] + more)


def _table(columns: Columns, names: Sequence[str] = _NAMES) -> str:
    is_text = {*names, *WORDS}
    cells = [
        [header, "---" if header in is_text else "--:", *map(code if header in names else _cell, values)]
        for header, values in columns.items()
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*cells, strict=True))


def _cell(value: str) -> str:
    return value if re.fullmatch(r"-[\d.]*", value) else prose(value)
