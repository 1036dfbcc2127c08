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


def render(outcome: RepairResult, output: Path, width: int) -> RenderableType:
    return paragraphs(
        [_headline(outcome, output)],
        _steps(outcome, width) if outcome.steps else [],
        [Table(_before_and_after(outcome), "", width)],
        _moves(outcome),
    )


def shortfall(outcome: RepairResult) -> str:
    found = f"The best model found reads {outcome.after.snr_db:.1f} dB"
    return f"{found}, and --target-snr asks for {outcome.target_snr_db:g} dB. {_way_on(outcome)}"


def _way_on(outcome: RepairResult) -> str:
    moved = len(outcome.moved_to_16_bits) + len(outcome.moved_to_float)
    return (
        f"--max-float lets {outcome.movable_layer_count} of {pluralize(outcome.layer_count, 'layer')} leave int8, "
        f"and {moved} did. Allow more, or run compare on the new model to see what is left."
    )


def _headline(outcome: RepairResult, output: Path) -> Text:
    before, after, held_out = outcome.before.snr_db, outcome.after.snr_db, outcome.held_out_samples
    samples = pluralize(len(held_out), "held-out sample") if held_out else "the one sample that was searched"
    if outcome.steps:
        label = ("IMPROVED: ", "bold green") if held_out else ("UNPROVEN: ", "bold yellow")
        summary = f"From {before:.1f} to {after:.1f} dB on {samples}. Wrote {output}."
    else:
        is_met = outcome.target_snr_db is not None and not outcome.missed_target
        label = ("UNCHANGED: ", "bold")
        reason = "which meets the target" if is_met else "and no remedy gave a sure gain"
        summary = f"The model reads {before:.1f} dB on {samples}, {reason}. Wrote it as it is to {output}."
    if outcome.target_snr_db is None and after < GOOD_DB:
        summary += f" Below {GOOD_DB:g} dB, results may still differ from float. {_way_on(outcome)}"
    return Text.assemble(label, printable(summary))


def _steps(outcome: RepairResult, width: int) -> Iterator[RenderableType]:
    searched = [outcome.before.search_snr_db, *(step.search_snr_db for step in outcome.steps)]
    held_out = [
        outcome.before.snr_db,
        *(s.held_out_snr_db for s in outcome.steps if s.held_out_snr_db is not None),
    ]
    is_proven = bool(outcome.held_out_samples)
    gains = [f"{later - earlier:+.1f}" for earlier, later in pairwise(held_out if is_proven else searched)]
    columns: Columns = {
        "step": ["start", *(f"{number}. {_described(step)}" for number, step in enumerate(outcome.steps, 1))],
        "cause": ["", *(step.cause or "-" for step in outcome.steps)],
        "search": list(map(decibels, searched)),
        **({"held-out": list(map(decibels, held_out))} if is_proven else {}),
        "gain": ["", *gains],
    }
    yield Table(columns, "step", width)
    legend = f"SNR in dB. Steps were chosen on {pluralize(len(outcome.search_samples), 'search sample')}"
    yield Text(legend + ("; gains and the SNRs below are held-out." if is_proven else "."), "dim")


def _described(step: Step) -> str:
    place = ", ".join(step.tensors) if len(step.tensors) < 3 else pluralize(len(step.tensors), "tensor")
    return f"{step.remedy}: {place}"


def _before_and_after(outcome: RepairResult) -> Columns:
    rows = [f"SNR of {metric.description}" for metric in outcome.before.metrics]
    columns: Columns = {"": [*rows, f"layers outside int8, of {outcome.layer_count}", "file size", "latency"]}
    for header, figures in (("before", outcome.before), ("after", outcome.after)):
        columns[header] = [
            *(f"{metric.snr_db:.1f} dB" for metric in figures.metrics),
            str(figures.layer_count_outside_int8),
            size_text(figures.file_bytes),
            f"{figures.latency_ms:.2f} ms",
        ]
    return columns


def _moves(outcome: RepairResult) -> Iterator[RenderableType]:
    for where, tensors in (("16 bits", outcome.moved_to_16_bits), ("float", outcome.moved_to_float)):
        if tensors:
            yield Text(printable(f"Moved to {where}: {first_few(tensors)}."))
