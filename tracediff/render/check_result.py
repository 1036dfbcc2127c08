"""The findings of `check` in the terminal, errors first, with repeats grouped."""

from collections import defaultdict
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from tracediff.checks.result import ERROR, NOT_CHECKED, WARNING, CheckResult, Finding
from tracediff.errors import pluralize
from tracediff.render.table import indent
from tracediff.render.text import printable

_COLOURS = {ERROR: "red", WARNING: "yellow"}
_SHOWN = {ERROR: 20, WARNING: 5}  # layers in each group


def render_check_result(result: CheckResult) -> RenderableType:
    totals = ", ".join(pluralize(result.count(severity), severity) for severity in _COLOURS)
    headline = totals if result.findings else "Nothing found"
    parts = [part for group in render_groups(result.findings) for part in (*group, "")]
    return Group(*parts, Text.assemble((f"{headline}. ", "bold"), printable(result.scope)))


def render_groups(findings: list[Finding]) -> Iterator[list[RenderableType]]:
    groups: dict[tuple[str, str, str], list[Finding]] = defaultdict(list)
    for finding in sorted(findings, key=lambda finding: finding.severity != ERROR):
        groups[finding.severity, finding.code, finding.advice].append(finding)
    for (severity, code, advice), repeats in groups.items():
        count = f", {len(repeats)} times" if len(repeats) > 1 else ""
        heading = Text.assemble((severity, f"bold {_COLOURS[severity]}"), (f" {code}", "bold"), count)
        shown = repeats[: 2 if code == NOT_CHECKED else _SHOWN[severity]]
        lines = [line for finding in shown for line in _lines(finding)]
        if len(repeats) > len(shown):
            lines.append(indent(f"and {len(repeats) - len(shown)} more (--json lists them all)"))
        yield [heading, *lines, indent(advice)]


def _lines(finding: Finding) -> list[RenderableType]:
    name = finding.node or finding.tensor
    if name is None:
        return [indent(finding.evidence)]
    title = Padding(Text(printable(name), "bold", overflow="fold"), (0, 0, 0, 2), expand=False)
    return [title, Padding(indent(finding.evidence), (0, 0, 0, 2), expand=False)]
