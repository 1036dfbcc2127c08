"""An inspection in the terminal. The long table comes first, so that the conclusions stay in view."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from tracediff.errors import pluralize
from tracediff.inspection.run import Inspection
from tracediff.render.check_result import render_groups
from tracediff.render.table import indent, table
from tracediff.render.text import number, printable
from tracediff.support.arrays import shape_text


def render_inspection(inspection: Inspection, width: int) -> RenderableType:
    rows = inspection.tensors
    columns: dict[str, Sequence[str]] = {
        "tensor": [row.tensor for row in rows],
        "shape": [shape_text(tuple(row.shape)) for row in rows],
        "min": [number(row.min, ".3g") for row in rows],
        "max": [number(row.max, ".3g") for row in rows],
        "step": [number(row.step, ".3g") for row in rows],
        "levels": ["many" if row.levels is None else str(row.levels) for row in rows],
        "zeros": [_share(row.zero_share) for row in rows],
        "NaN": [_share(row.nan_share) for row in rows],
    }
    if any(row.infinite_share for row in rows):
        columns["inf"] = [_share(row.infinite_share) for row in rows]
    parts: list[RenderableType] = [
        Text(f"{pluralize(len(rows), 'tensor')} over {pluralize(inspection.sample_count, 'sample')}", "bold"),
        table(columns, "tensor", width),
    ]
    for review in inspection.inputs:
        parts += ["", Text(f"Input {printable(review.tensor)}", "bold"), *map(indent, review.notes)]
    for group in render_groups(inspection.findings):
        parts += ["", *group]
    return Group(*parts)


def _share(share: float) -> str:
    """Never rounded to none or to all."""
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"
