"""A repair in the terminal: the result, each step with its gain, then the cost."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from rich.console import RenderableType
from rich.text import Text

from tracediff.base.errors import first_few, pluralize
from tracediff.base.resources import size_text
from tracediff.base.thresholds import CLEAR_DB, SURELY_OK_DB
from tracediff.diagnosis.metric import describe_metric
from tracediff.repair.cost import SAME_LATENCY
from tracediff.repair.listing import ListResult
from tracediff.repair.result import Figures, RepairResult, Step
from tracediff.report.text import Columns, Table, decibels, paragraphs, printable

_STOPS = {"time limit": "--time-limit", "interrupt": "Ctrl-C"}
_STYLES = {"IMPROVED": "bold green", "UNCHANGED": "bold"}
_UNCONFIRMED = "They do not confirm the search's gain. Keep the old model, or give more samples."


def render(result: RepairResult | ListResult, output: Path, width: int) -> RenderableType:
    if isinstance(result, ListResult):
        return _render_list(result, output)
    return paragraphs(
        [_render_headline(result, output)],
        _render_steps(result, width) if result.steps else [],
        [Table(_tabulate_figures(result), "", width)],
        _render_costs(result),
        _render_alternatives(result, width) if len(result.alternatives) > 1 else [],
    )


def _render_list(result: ListResult, output: Path) -> RenderableType:
    before, after, samples = result.before, result.after, _describe_held_out(result)
    label, text = "UNCHANGED", f"The SNR is {before.snr_db:.1f} dB on {samples}, and the list is empty."
    if count := len(result.keep["nodes"]):
        label = "IMPROVED" if result.is_confirmed else "UNCONFIRMED"
        change = f"goes from {before.snr_db:.1f} to {after.snr_db:.1f} dB"
        text = f"With {pluralize(count, 'node')} kept, the SNR {change} on {samples}."
    lines = filter(
        None, [describe_metric(after.metric) if after.metric else "", *result.notes, f"Wrote {output}."]
    )
    return paragraphs([_label(label, text)], (Text(printable(line)) for line in lines))


def _label(label: str, text: str) -> Text:
    return Text.assemble((f"{label}: ", _STYLES.get(label, "bold yellow")), printable(text))


def _describe_held_out(result: RepairResult | ListResult) -> str:
    count = len(result.held_out_samples)
    return pluralize(count, "held-out sample") if count else "the one sample that was searched"


def describe_failure(result: RepairResult | ListResult) -> str | None:
    """Say why the exit status is 1, if it is."""
    if isinstance(result, ListResult):
        return "The best list that was found does not meet the target." if result.missed_target else None
    if not result.missed_target:
        return f"The repair was rejected. {_suggest_next_step(result)}" if result.has_backfired else None
    if result.after.task and not result.missed_snr:
        advice = "" if result.after.task.status == "inconclusive" else f" {_suggest_next_step(result)}"
        return f"The target is not met. {describe_metric(result.after.task)}{advice}"
    if unjudged := result.after.unjudged:
        return f"The output {unjudged[0]} has another length in every sample, so its SNR is unknown. Use --metric."
    found = f"The best model found has an SNR of {result.after.snr_db:.1f} dB"
    return f"{found}, and --target-snr asks for {result.target_snr_db:g} dB. {_suggest_next_step(result)}"


def _suggest_next_step(result: RepairResult) -> str:
    if result.has_backfired:
        return "The search samples, every second one, are unlike the others. Shuffle them, or give more."
    if result.stopped_by:
        return "More time may find more."
    if option := result.beyond_budget:
        return (
            f"With --max-float {option.max_float_percent}, a model that was tried reached "
            f"{option.search_snr_db:.1f} dB on the search samples."
        )
    moved = len({*result.moved_to_8_bits, *result.moved_to_16_bits, *result.moved_to_float})
    return (
        f"--max-float lets {result.movable_layer_count} of {pluralize(result.layer_count, 'layer')} get more bits, "
        f"and {moved} did. Allow more, or run compare on the new model to see what is left."
    )


def _render_headline(result: RepairResult, output: Path) -> Text:
    before, after, held_out = result.before, result.after, result.held_out_samples
    samples = _describe_held_out(result)
    if after.is_on_all:
        samples = (
            f"all {len(held_out) + len(result.search_samples)} samples, since the held-out ones are kinder"
        )
    sentences = [record.message for record in result.warnings if record.code == "few-pairs"]
    if before.task and after.task:
        sentences.append(describe_metric(after.task))
        if result.steps and before.task.candidate is not None:
            sentences.append(f"Before the repair it was {before.task.candidate:.4g}.")
    if result.generations:
        *earlier, last = result.generations
        sentences.append(f"Step by step, {last.describe()}")
        sentences += [
            f"Before the repair it was {own.kept:.1%}, with a KL of {own.kl:.2g}." for own in earlier
        ]
    if result.stopped_by:
        sentences.append(f"The search was stopped by {_STOPS[result.stopped_by]}.")
    if result.steps:
        label = "IMPROVED" if result.is_confirmed else "UNCONFIRMED" if held_out else "UNPROVEN"
        sentences.append(f"The SNR went from {before.snr_db:.1f} to {_describe_snr(after)} on {samples}.")
        if after.latency_ms > SAME_LATENCY * result.float_latency_ms:
            sentences.append("On this machine the result is slower than float.")
        if before.agreement and after.agreement:
            sentences.append(f"Now {_describe_agreement(after)}; before, {before.agreement.figure}.")
        if label == "UNCONFIRMED":
            sentences.append(_UNCONFIRMED)
        sentences.append(f"Wrote {output}.")
    else:
        label, reason = "UNCHANGED", "and no remedy gave a sure gain"
        if (result.target_snr_db is not None or after.task) and not result.missed_target:
            reason = "which meets the target"
        elif result.rejected_snr_db is not None:
            reason = f"and the search's best model was worse on them ({result.rejected_snr_db:.1f} dB)"
        elif result.stopped_by:
            reason = "and no remedy was found by then"
        sentences.append(
            f"Its SNR is {_describe_snr(before)} on {samples}, {reason}. Wrote it as it is to {output}."
        )
    if result.target_snr_db is None and not after.task and after.snr_db < SURELY_OK_DB:
        harm = (
            "the outputs are still ruined"
            if after.snr_db < CLEAR_DB
            else "results may still differ from float"
        )
        sentences.append(f"Below {CLEAR_DB if after.snr_db < CLEAR_DB else SURELY_OK_DB:g} dB, {harm}.")
        sentences.append(_suggest_next_step(result))
    return _label(label, " ".join(sentences))


def _describe_snr(figures: Figures) -> str:
    ends = figures.snr_range_db
    return f"{figures.snr_db:.1f} dB" + (f" (likely {ends[0]:.1f} to {ends[1]:.1f})" if ends else "")


def _describe_agreement(figures: Figures) -> str:
    assert figures.agreement
    ends = " to ".join(map(figures.agreement.format_value, figures.agreement_range or ()))
    return figures.agreement.describe_value() + (f" (likely {ends})" if ends else "")


def _render_steps(result: RepairResult, width: int) -> Iterator[RenderableType]:
    searched = [result.before.search_snr_db, *(step.search_snr_db for step in result.steps)]
    held_out = [result.before.snr_db]
    held_out += [step.held_out_snr_db for step in result.steps if step.held_out_snr_db is not None]
    is_proven = len(held_out) == len(searched)  # a search that was stopped measures only its result
    gains = [f"{later - earlier:+.1f}" for earlier, later in pairwise(held_out if is_proven else searched)]
    columns: Columns = {
        "step": ["start", *(f"{n}. {_describe_step(step)}" for n, step in enumerate(result.steps, 1))],
        "cause": ["", *(step.change.cause or "-" for step in result.steps)],
        "search": list(map(decibels, searched)),
        **({"held-out": list(map(decibels, held_out))} if is_proven else {}),
        "gain": ["", *gains],
    }
    yield Table(columns, "step", width)
    legend = f"SNR in dB. Steps were chosen on {pluralize(len(result.search_samples), 'search sample')}"
    held = (
        f"; {'gains and ' if is_proven else ''}the SNRs below are held-out" if result.held_out_samples else ""
    )
    yield Text(f"{legend}{held}.", "dim")


def _describe_step(step: Step) -> str:
    where = (
        ", ".join(step.change.tensors)
        if len(step.change.tensors) < 3
        else pluralize(len(step.change.tensors), "tensor")
    )
    return f"{step.change.name}: {where}"


def _tabulate_figures(result: RepairResult) -> Columns:
    both = result.before, result.after
    snrs = [{metric.description: f"{metric.snr_db:.1f} dB" for metric in figures.metrics} for figures in both]
    rows = {f"SNR of {name}": [side.get(name, "-") for side in snrs] for name in snrs[0] | snrs[1]}
    if result.before.layer_count_outside_int8 < result.layer_count:
        rows[f"layers outside int8, of {result.layer_count}"] = [
            str(f.layer_count_outside_int8) for f in both
        ]
    if result.after.fused_quantizer_count:
        rows["quantizers taken out of chains"] = [str(figures.fused_quantizer_count) for figures in both]
    if result.stream:
        rows["SNR over the whole stream"] = [f"{figures.stream_snr_db:.1f} dB" for figures in both]
    rows["file size"] = [size_text(figures.file_bytes) for figures in both]
    rows["latency"] = [f"{figures.latency_ms:.2f} ms" for figures in both]
    in_float = {
        "file size": size_text(result.float_file_bytes),
        "latency": f"{result.float_latency_ms:.2f} ms",
    }
    return {
        "": list(rows),
        "float": [in_float.get(name, "") for name in rows],
        "before": [row[0] for row in rows.values()],
        "after": [row[1] for row in rows.values()],
    }


def _render_alternatives(result: RepairResult, width: int) -> Iterator[RenderableType]:
    models = result.alternatives
    yield Text("Models that no other beats on both loss and cost", "bold")
    columns: Columns = {
        "step": [f"{number}. {own.action}" for number, own in enumerate(models, 1)],
        "search": [decibels(own.search_snr_db) for own in models],
        "latency": [f"{own.latency:.2f}x" for own in models],
        "size": [f"{own.size:.2f}x" for own in models],
    }
    yield Table(columns, "step", width)
    yield Text("To build one, save this report with --json, and run fix with --plan and --remedy.", "dim")


def _render_costs(result: RepairResult) -> Iterator[RenderableType]:
    moves = {
        "8 bits": result.moved_to_8_bits,
        "16 bits": result.moved_to_16_bits,
        "float": result.moved_to_float,
    }
    lines = [f"Moved to {where}: {first_few(tensors)}." for where, tensors in moves.items() if tensors]
    lines += [
        f"The output {name} is now {len(split.parts)} outputs. To join them in your program: "
        f"np.concatenate(session.run({split.parts!r}, feed), axis={split.axis})."
        for name, split in result.split_outputs.items()
    ]
    remedies = [remedy for step in result.steps for remedy in step.change.remedies]
    in_float = dict.fromkeys(repr(remedy.name) for remedy in remedies if remedy.needs_float)
    if in_float and result.settings.tool == "quantize_static":
        lines.append(
            f"An integer-only NPU cannot use {first_few(in_float)}. For one, run fix with --target npu."
        )
    lines += dict.fromkeys(f"After {remedy.name!r}: {remedy.caveat}." for remedy in remedies if remedy.caveat)
    lines += [result.stream.describe()] if result.stream else []
    return (Text(printable(line)) for line in lines)
