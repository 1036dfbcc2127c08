"""Rank a candidate's layers by how much worse they are than in a baseline, such as an earlier SDK's dump."""

from dataclasses import replace

from tracediff.base import thresholds
from tracediff.base.errors import WarningRecord
from tracediff.diagnosis.result import Layer, Output, Report, Verdict


def against_baseline(report: Report, baseline: Report) -> Report:
    """Rank the report's layers anew. Both reports are against the same reference."""
    earlier = {row.tensor: row for row in baseline.rows}
    losses = _losses_db(report, earlier)
    # A layer that got slightly worse may only be feeling the one that got much worse.
    bar = max(thresholds.NOTABLE_LOSS_DB, min(thresholds.SURE_LOSS_DB, max(losses.values(), default=0.0) / 2))
    is_blamed = any(row.own_snr_db is not None for row in report.rows)

    def standing(row: Layer) -> tuple[int, float]:
        """Put the layers that got worse first, in order of blame, which weighs impact and inherited error."""
        loss = losses.get(row.tensor)
        return (2, row.rank) if loss is None else (0, row.rank) if loss >= bar and is_blamed else (1, -loss)

    rows = [
        replace(row, rank=rank, baseline_snr_db=earlier[row.tensor].snr_db if row.tensor in earlier else None)
        for rank, row in enumerate(sorted(report.rows, key=standing), 1)
    ]
    worst = rows[0] if losses.get(rows[0].tensor, 0.0) >= bar else None
    warnings = [
        WarningRecord(n.code, f"In the baseline: {n.message}")
        for n in baseline.warnings
        if n not in report.warnings
    ]
    verdict = _verdict(report, baseline, worst, earlier)
    return replace(
        report,
        verdict=verdict,
        rows=rows,
        warnings=[*report.warnings, *warnings],
        run=report.run
        | {"ranked_by": "baseline", "baseline": baseline.run["candidate"], "culprits": verdict.culprits},
    )


def _loss_db(before: float, after: float) -> float:
    return min(before, thresholds.FLOAT_NOISE_DB) - min(after, thresholds.FLOAT_NOISE_DB)


def _losses_db(report: Report, earlier: dict[str, Layer]) -> dict[str, float]:
    """Measure the loss in each layer's own SNR; without a replay, in its SNR beyond what was lost before it."""
    rows = {row.tensor: row for row in report.rows}
    losses, lost_before = {}, 0.0
    for name in filter(earlier.__contains__, report.run["graph_order"]):
        new, old = rows[name], earlier[name]
        lost = _loss_db(old.snr_db, new.snr_db)
        if new.own_snr_db is not None and old.own_snr_db is not None:
            losses[name] = _loss_db(old.own_snr_db, new.own_snr_db)
        elif report.run["ranked_by"] != "blame":
            losses[name] = lost - lost_before
        lost_before = max(lost_before, lost)
    return losses


def _describe_change(old: Output, new: Output) -> str:
    if (old.is_count or new.is_count) and None not in (old.agreement, new.agreement):
        return (
            f"the agreement of the output {new.tensor} went from {old.agreement:.3f} to {new.agreement:.3f}"
        )
    return f"the output {new.tensor} went from {old.judged_snr_db:.1f} to {new.judged_snr_db:.1f} dB"


def _verdict(report: Report, baseline: Report, worst: Layer | None, earlier: dict[str, Layer]) -> Verdict:
    before = {output.tensor: output for output in baseline.outputs}
    changes = [
        (_loss_db(old.judged_snr_db, new.judged_snr_db), _describe_change(old, new))
        for new in report.outputs
        if new.judged_snr_db is not None and (old := before.get(new.tensor)) and old.judged_snr_db is not None
    ]
    output_loss, change = max(changes, default=(0.0, "no output could be compared"))
    status, culprits = report.verdict.status, report.verdict.culprits
    if report.verdict.snr_db is None and status == "input":
        return report.verdict  # no figure means anything
    if worst is None:
        return report.verdict.open_with(f"No one layer is clearly worse than in the baseline, and {change}.")
    old_row = earlier[worst.tensor]
    if worst.own_snr_db is None or old_row.own_snr_db is None:
        figures = f"its SNR fell from {old_row.snr_db:.1f} to {worst.snr_db:.1f} dB"
    else:
        figures = f"its own SNR fell from {old_row.own_snr_db:.1f} to {worst.own_snr_db:.1f} dB"
    lead = f"Against the baseline, {worst.tensor} got worse most: {figures}, and {change}."
    if worst.tensor not in culprits and status != "ok":
        lead += " Apart from the baseline:"
    if output_loss >= thresholds.NOTABLE_LOSS_DB and status == "localized":
        culprits = list(dict.fromkeys([worst.tensor, *culprits]))
    return replace(report.verdict.open_with(lead), culprits=culprits)
