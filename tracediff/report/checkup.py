"""The findings of `check` in the terminal, errors first, with repeats grouped."""

from collections import defaultdict

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from tracediff.checks.findings import ERROR, NOT_CHECKED, WARNING, Checkup, Finding
from tracediff.errors import counted
from tracediff.report.terminal import indented
from tracediff.report.text import printable

_COLOURS = {ERROR: "red", WARNING: "yellow"}
_SHOWN = {ERROR: 20, WARNING: 5}  # layers in each group


def render_checkup(checkup: Checkup) -> RenderableType:
    groups: dict[tuple[str, str, str], list[Finding]] = defaultdict(list)
    for finding in sorted(checkup.findings, key=lambda finding: finding.severity != ERROR):
        groups[finding.severity, finding.code, finding.advice].append(finding)
    parts: list[RenderableType] = []
    for (severity, code, advice), findings in groups.items():
        repeats = f", {len(findings)} times" if len(findings) > 1 else ""
        parts.append(Text.assemble((severity, f"bold {_COLOURS[severity]}"), (f" {code}", "bold"), repeats))
        shown = findings[: 2 if code == NOT_CHECKED else _SHOWN[severity]]
        for finding in shown:
            if name := finding.node or finding.tensor:
                parts.append(
                    Padding(Text(printable(name), "bold", overflow="fold"), (0, 0, 0, 2), expand=False)
                )
            parts.append(
                Padding(Text(printable(finding.evidence)), (0, 0, 0, 4 if name else 2), expand=False)
            )
        if len(findings) > len(shown):
            parts.append(indented(f"and {len(findings) - len(shown)} more (--json lists them all)"))
        parts += [indented(advice), ""]
    totals = ", ".join(counted(checkup.count(severity), severity) for severity in _COLOURS)
    headline = totals if checkup.findings else "Nothing found"
    return Group(*parts, Text.assemble((f"{headline}. ", "bold"), printable(checkup.scope)))
