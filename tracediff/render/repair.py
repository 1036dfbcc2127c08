"""A repair in the terminal: the result, each step with its gain, then the cost."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from rich.console import RenderableType
from rich.text import Text

from tracediff.errors import first_few, pluralize
from tracediff.render.table import Columns, Table
from tracediff.render.terminal import paragraphs
from tracediff.render.text import decibels, printable
from tracediff.repair.result import GOOD_DB, RepairResult, Step
from tracediff.support.memory import size_text


def render(result: RepairResult, output: Path, width: int) -> RenderableType:
    return paragraphs(
        [_render_headline(result, output)],
        _render_steps(result, width) if result.steps else [],
        [Table(_tabulate_figures(result), "", width)],
        _render_moves(result),
    )


def shortfall(result: RepairResult) -> str:
    found = f"The best model found reads {result.after.snr_db:.1f} dB"
    return f"{found}, and --target-snr asks for {result.target_snr_db:g} dB. {_suggest_next_step(result)}"


def _suggest_next_step(result: RepairResult) -> str:
    moved = len(result.moved_to_16_bits) + len(result.moved_to_float)
    return (
        f"--max-float lets {result.movable_layer_count} of {pluralize(result.layer_count, 'layer')} leave int8, "
        f"and {moved} did. Allow more, or run compare on the new model to see what is left."
    )


def _render_headline(result: RepairResult, output: Path) -> Text:
    before, after, held_out = result.before.snr_db, result.after.snr_db, result.held_out_samples
    samples = pluralize(len(held_out), "held-out sample") if held_out else "the one sample that was searched"
    if result.steps:
        label = ("IMPROVED: ", "bold green") if held_out else ("UNPROVEN: ", "bold yellow")
        summary = f"From {before:.1f} to {after:.1f} dB on {samples}. Wrote {output}."
    else:
        is_met = result.target_snr_db is not None and not result.missed_target
        label = ("UNCHANGED: ", "bold")
        reason = "which meets the target" if is_met else "and no remedy gave a sure gain"
        summary = f"The model reads {before:.1f} dB on {samples}, {reason}. Wrote it as it is to {output}."
    if result.target_snr_db is None and after < GOOD_DB:
        summary += f" Below {GOOD_DB:g} dB, results may still differ from float. {_suggest_next_step(result)}"
    return Text.assemble(label, printable(summary))


def _render_steps(result: RepairResult, width: int) -> Iterator[RenderableType]:
    searched = [result.before.search_snr_db, *(step.search_snr_db for step in result.steps)]
    held_out = [result.before.snr_db]
    held_out += [step.held_out_snr_db for step in result.steps if step.held_out_snr_db is not None]
    is_proven = bool(result.held_out_samples)
    gains = [f"{later - earlier:+.1f}" for earlier, later in pairwise(held_out if is_proven else searched)]
    columns: Columns = {
        "step": ["start", *(f"{n}. {_describe_step(step)}" for n, step in enumerate(result.steps, 1))],
        "cause": ["", *(step.cause or "-" for step in result.steps)],
        "search": list(map(decibels, searched)),
        **({"held-out": list(map(decibels, held_out))} if is_proven else {}),
        "gain": ["", *gains],
    }
    yield Table(columns, "step", width)
    legend = f"SNR in dB. Steps were chosen on {pluralize(len(result.search_samples), 'search sample')}"
    yield Text(legend + ("; gains and the SNRs below are held-out." if is_proven else "."), "dim")


def _describe_step(step: Step) -> str:
    where = ", ".join(step.tensors) if len(step.tensors) < 3 else pluralize(len(step.tensors), "tensor")
    return f"{step.remedy}: {where}"


def _tabulate_figures(result: RepairResult) -> Columns:
    rows = [f"SNR of {metric.description}" for metric in result.before.metrics]
    columns: Columns = {"": [*rows, f"layers outside int8, of {result.layer_count}", "file size", "latency"]}
    for header, figures in (("before", result.before), ("after", result.after)):
        columns[header] = [
            *(f"{metric.snr_db:.1f} dB" for metric in figures.metrics),
            str(figures.layer_count_outside_int8),
            size_text(figures.file_bytes),
            f"{figures.latency_ms:.2f} ms",
        ]
    return columns


def _render_moves(result: RepairResult) -> Iterator[RenderableType]:
    for where, tensors in (("16 bits", result.moved_to_16_bits), ("float", result.moved_to_float)):
        if tensors:
            yield Text(printable(f"Moved to {where}: {first_few(tensors)}."))
