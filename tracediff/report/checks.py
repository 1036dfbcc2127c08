"""The results of `check` and `inspect` in the terminal."""

from collections import defaultdict
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from tracediff.base.arrays import shape_text
from tracediff.base.errors import pluralize
from tracediff.diagnosis.checks.result import ERROR, NOT_CHECKED, WARNING, CheckResult, Finding
from tracediff.diagnosis.inspection import Inspection
from tracediff.report.text import Columns, Table, indent, number, printable

_COLOURS = {ERROR: "red", WARNING: "yellow"}
_SHOWN = {ERROR: 20, WARNING: 5}  # layers in each group


def render_check_result(result: CheckResult) -> RenderableType:
    totals = ", ".join(pluralize(result.count(severity), severity) for severity in _COLOURS)
    headline = totals if result.findings else "Nothing found"
    parts = [part for group in _render_groups(result.findings) for part in (*group, "")]
    return Group(*parts, Text.assemble((f"{headline}. ", "bold"), printable(result.scope)))


def _render_groups(findings: list[Finding]) -> Iterator[list[RenderableType]]:
    groups: dict[tuple[str, str, str], list[Finding]] = defaultdict(list)
    for finding in sorted(findings, key=lambda finding: finding.severity != ERROR):
        groups[finding.severity, finding.code, finding.advice].append(finding)
    for (severity, code, advice), repeats in groups.items():
        count = f", {len(repeats)} times" if len(repeats) > 1 else ""
        heading = Text.assemble((severity, f"bold {_COLOURS[severity]}"), (f" {code}", "bold"), count)
        shown = repeats[: 2 if code == NOT_CHECKED else _SHOWN[severity]]
        lines = [line for finding in shown for line in _render_finding(finding)]
        if len(repeats) > len(shown):
            lines.append(indent(f"and {len(repeats) - len(shown)} more (--json lists them all)"))
        yield [heading, *lines, indent(advice)]


def _render_finding(finding: Finding) -> list[RenderableType]:
    name = finding.node or finding.tensor
    if name is None:
        return [indent(finding.evidence)]
    title = Padding(Text(printable(name), "bold", overflow="fold"), (0, 0, 0, 2), expand=False)
    return [title, Padding(indent(finding.evidence), (0, 0, 0, 2), expand=False)]


def render_inspection(inspection: Inspection, width: int) -> RenderableType:
    rows = inspection.tensors
    columns: Columns = {
        "tensor": [row.tensor for row in rows],
        "shape": [shape_text(tuple(row.shape)) for row in rows],
        **{key: [number(getattr(row, key), ".3g") for row in rows] for key in ("min", "max", "step")},
        "levels": ["many" if row.levels is None else str(row.levels) for row in rows],
        "zeros": [_format_share(row.zero_share) for row in rows],
        "NaN": [_format_share(row.nan_share) for row in rows],
    }
    if any(row.infinite_share for row in rows):
        columns["inf"] = [_format_share(row.infinite_share) for row in rows]
    title = f"{pluralize(len(rows), 'tensor')} over {pluralize(inspection.sample_count, 'sample')}"
    parts: list[RenderableType] = [Text(title, "bold"), Table(columns, "tensor", width)]
    for review in inspection.inputs:
        parts += ["", Text(f"Input {printable(review.tensor)}", "bold"), *map(indent, review.notes)]
    for group in _render_groups(inspection.findings):
        parts += ["", *group]
    return Group(*parts)


def _format_share(share: float) -> str:
    """Format a percentage, without rounding a few to 0% or nearly all to 100%."""
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"
