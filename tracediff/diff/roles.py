"""Say what part each layer plays in the loss, so that one that does no harm does not look like a suspect."""

from dataclasses import replace
from itertools import accumulate

from tracediff import thresholds
from tracediff.diff.causes.catalogue import Severity, find_severity
from tracediff.diff.result import Layer, Report
from tracediff.numerics.metrics import noise


def assign_roles(report: Report) -> Report:
    """Where the verdict does not trust the layers' shares, only culprits get a role."""
    verdict = report.verdict
    is_known = verdict.snr_db is not None and (verdict.status in ("ok", "diffuse") or verdict.culprits)
    measured = [row for row in report.rows if is_known and None not in (row.share, row.own_snr_db)]
    if report.run.get("ranked_by") == "baseline":  # a layer that got worse matters, however small its error
        measured = [row for row in measured if row.rank > 1]
    harmless, roles = _find_harmless(report, measured), dict.fromkeys(verdict.culprits, "culprit")
    sources = _find_sources(report, {row.tensor for row in measured if row.share} - harmless | roles.keys())
    inherited = {row.tensor: sources.get(row.tensor) for row in measured if _inherits_most(row)}
    for row in measured:
        is_minor = (row.share or 0) < thresholds.NEGLIGIBLE_SHARE and not _is_alarming(row)
        if inherited.get(row.tensor) and (is_minor or row.tensor in harmless):
            roles.setdefault(row.tensor, "victim")
        elif row.tensor in harmless or row.share:
            roles.setdefault(row.tensor, "harmless" if row.tensor in harmless else "contributor")
    rows = [
        replace(row, role=roles.get(row.tensor), inherits_from=inherited.get(row.tensor))
        for row in report.rows
    ]
    return replace(report, rows=list(map(_clear_cause, rows)))


def _find_harmless(report: Report, rows: list[Layer]) -> set[str]:
    """Find the layers whose errors, all together, would leave the outputs good."""
    rows = [row for row in rows if find_severity(row.cause) is not Severity.FAULT]
    if report.verdict.status == "ok":
        faulty = report.data.faulty if report.data else ()
        return {
            r.tensor for r in rows if r.tensor not in faulty or (r.share or 0) < thresholds.CULPRITS_SHARE
        }
    # The error of an integer result cannot be injected, so its share of nothing means nothing.
    rows = [row for row in rows if row.share or (row.own_snr_db or 0) >= thresholds.NEGLIGIBLE_DB]
    rows = [row for row in rows if row.impact_snr_db is None or row.impact_snr_db >= thresholds.SURELY_OK_DB]
    rows.sort(key=lambda row: row.share or 0)
    most = noise(thresholds.SURELY_OK_DB - max(report.verdict.snr_db or 0, -thresholds.UNRELATED_DB))
    totals = accumulate(row.share or 0 for row in rows)
    return {
        row.tensor
        for row, total in zip(rows, totals, strict=True)
        if total <= min(most, thresholds.NOTABLE_SHARE)
    }


def _find_sources(report: Report, harmful: set[str]) -> dict[str, str]:
    """For each layer, the `harmful` one of the highest rank that it follows from."""
    topology = report.data and report.data.reference.topology
    if not topology or report.verdict.status == "ok":
        return {}
    ranks, sources = {row.tensor: row.rank for row in report.rows}, dict[str, str]()
    for node in topology.nodes:
        earlier = [name for name in node.inputs if name in harmful and name in ranks]
        earlier += [sources[name] for name in node.inputs if name in sources]
        sources |= dict.fromkeys(node.outputs, min(earlier, key=ranks.__getitem__)) if earlier else {}
    return sources


def _inherits_most(row: Layer) -> bool:
    return row.snr_db < min(thresholds.OK_DB, (row.own_snr_db or 0) - thresholds.CLEAR_DB)


def _is_alarming(row: Layer) -> bool:
    return find_severity(row.cause) is not Severity.HEALTHY


def _clear_cause(row: Layer) -> Layer:
    """The evidence stays, since it explains a low own SNR."""
    is_cleared = row.role in ("victim", "harmless") and _is_alarming(row)
    return replace(row, cause=None, advice=None) if is_cleared else row
