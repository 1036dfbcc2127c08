"""Add to a report what only a toolchain's builds can say: the list to keep, the smallest cut, and their limits."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tracediff.backends.toolchain.builder import FOLDER, SPENT
from tracediff.backends.toolchain.jobs import list_kept
from tracediff.backends.toolchain.trace import BuiltTrace
from tracediff.base import thresholds
from tracediff.base.errors import WarningRecord, first_few, pluralize
from tracediff.diagnosis.result import Report
from tracediff.diagnosis.toolchain.cuts import find_differing_cut
from tracediff.graph.topology import Node

_MOST_LISTED, _LONGEST_SETTING = 24, 400


def add_builds(report: Report, trace: BuiltTrace, seeks_cut: bool) -> Report:
    assert report.data
    builder, verdict = trace.builder, report.verdict
    # Between two toolchains, or where the exposed build failed or lost the fault, only cuts can find the place.
    is_unplaced = builder.options.reference or not trace.is_exposed
    is_unplaced = is_unplaced or (verdict.status == "inconclusive" and not report.data.exports)
    if seeks_cut and is_unplaced and verdict.status != "ok" and verdict.snr_db is not None:
        report = _add_cut(report, trace)
    remedy, settings = report.data.exports[0] if report.data and report.data.exports else (None, None)
    nodes = settings.float_nodes if settings else ()
    answers = {"advice": describe_list(trace, nodes), "confidence": describe_builds(trace)}
    if nodes and remedy and remedy.verified and not trace.is_cut:
        answers["advice"] += " Here, float means the toolchain's higher precision."
    run, facts = report.run.copy(), {"builds": builder.count, "takes_lists": trace.takes_lists}
    run["candidate"] = {**(run["candidate"] or {}), "runtime": facts}
    warnings = [
        record
        for record in report.warnings
        if record.code != "no-float-model" and SPENT not in record.message
    ]
    return replace(
        report, verdict=report.verdict.add(answers), run=run, warnings=[*warnings, *list_limits(trace, nodes)]
    )


def describe_list(trace: BuiltTrace, nodes: Sequence[Node]) -> str:
    names = first_few(list_kept(nodes)["nodes"], _MOST_LISTED)
    if nodes and trace.is_cut:
        return f"Cut the model around these nodes, and run them outside the toolchain: {names}."
    text = f"The nodes to keep, which --export keep=FILE writes: {names}." if nodes else ""
    setting, record = trace.settings.get(frozenset(nodes), ("", None))
    if len(setting) > _LONGEST_SETTING:
        return f'{text} The toolchain has other names for them: take the "setting" in {record}.'
    return f"{text} In the toolchain's own names, that is {setting}." if setting else text


def describe_builds(trace: BuiltTrace) -> str:
    builder = trace.builder
    reused = f", {builder.reused_count} of them from an earlier run"
    return f"This took {pluralize(builder.count, 'build')}{reused if builder.reused_count else ''}, kept in {FOLDER}."


def list_limits(trace: BuiltTrace, nodes: Sequence[Node]) -> Iterator[WarningRecord]:
    """`nodes` is the list that is advised."""
    if trace.is_cut:
        problem = (
            "No list in keep.json helped" if trace.takes_lists else "The list in keep.json had no effect"
        )
        yield WarningRecord(
            "list-ignored",
            f"{problem}. So layers were tried by cutting them out of the model, and running them here in float.",
        )
    if ignored := list_kept([node for node in nodes if node in trace.ignored])["nodes"]:
        yield WarningRecord("list-ignored", f"By kept.json, the toolchain did not keep {first_few(ignored)}.")
    if trace.builder.is_spent:
        yield WarningRecord(
            "max-builds",
            f"The search was stopped after {pluralize(trace.builder.count, 'build')}. Run it again with a higher "
            "limit (--max-builds), and it goes on from there.",
        )


def _add_cut(report: Report, trace: BuiltTrace) -> Report:
    """Start from the layer across which the SNR falls most, if one stands out."""
    assert report.data and report.verdict.snr_db is not None
    verdict, rows = report.verdict, {row.tensor: row for row in report.rows}
    topology, reference = trace.jobs.topology, trace.builder.options.reference
    suspect = topology.upstream(verdict.culprits[:1], rows)[0]
    snr = rows[verdict.culprits[0]].snr_db if suspect else report.verdict.snr_db
    cut = find_differing_cut(trace, reference, max(snr, 0) + thresholds.CLEAR_DB, suspect)
    answers, culprits = {"confidence": "No smaller cut of the model was found to differ as much."}, []
    if cut:
        layers = [name for name in rows if set(cut.nodes).intersection(topology.upstream([name], rows)[0])]
        is_clear = verdict.culprits[:1] == layers[:1] or cut.snr_db < thresholds.POOR_DB
        is_short = sum(map(topology.has_weights, cut.nodes)) <= thresholds.LONGEST_LAYER
        culprits = layers if is_clear and is_short and trace.is_exposed else []
        doubt = "" if is_clear and is_short else " That may be no more than the rounding of these layers."
        answers = {
            "where": f"The smallest cut that still differs is {cut.describe()}.",
            "advice": "Rewrite that part of the model, or send it to the vendor: --bundle holds it as a job.",
            "confidence": f"Built alone, on the float model's values, it has an SNR of {cut.snr_db:z.1f} dB.{doubt}",
        }
    status = "localized" if culprits else "inconclusive"
    return replace(
        report,
        verdict=replace(verdict.rewrite({"advice": "", **answers}), status=status, culprits=culprits),
        data=replace(report.data, cut=cut.files if cut else {}),
        run=report.run | {"culprits": culprits},
    )
