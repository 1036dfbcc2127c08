"""Say what part each layer plays in the loss, so that one that does no harm does not look like a suspect."""

from dataclasses import replace

from tracediff.base import thresholds
from tracediff.base.metrics import noise
from tracediff.diagnosis.causes.catalogue import Severity, find_severity
from tracediff.diagnosis.result import (
    Layer,
    Report,
)


def assign_roles(report: Report) -> Report:
    """Say what part each layer plays in the loss, so that one that does no harm does not look like a suspect.

    Where the verdict does not trust the layers' shares, only culprits get a role.
    """
    verdict = report.verdict
    is_known = verdict.snr_db is not None and (verdict.status in ("ok", "diffuse") or verdict.culprits)
    measured = [row for row in report.rows if is_known and None not in (row.share, row.own_snr_db)]
    if report.run.get("ranked_by") == "baseline":  # a layer that got worse matters, however small its error
        measured = [row for row in measured if row.rank > 1]
    roles = _weigh(report, measured) | dict.fromkeys(verdict.culprits, "culprit")
    sources = _find_sources(report, {name for name in roles if roles[name] in ("culprit", "contributor")})
    inherited = {row.tensor: sources.get(row.tensor) for row in measured if _inherits_most(row)}
    roles |= {
        name: "victim" for name in roles if roles[name] in ("minor", "harmless") and inherited.get(name)
    }
    rows = [
        replace(row, role=roles.get(row.tensor), inherits_from=inherited.get(row.tensor))
        for row in report.rows
    ]
    report = replace(report, rows=list(map(_clear_cause, rows)))
    return _clear_blame(report) if verdict.status == "input" else report


def _clear_blame(report: Report) -> Report:
    """List the layers in graph order, with no blame: what they make of a wrong input says nothing of them."""
    places = {name: place for place, name in enumerate(report.run["graph_order"])}
    rows = sorted(report.rows, key=lambda row: (row.cause != "input", places.get(row.tensor, len(places))))
    for place, row in enumerate(rows):
        if row.cause != "input":
            row = replace(row, cause=None, evidence=None, advice=None, role=None, inherits_from=None)
        rows[place] = replace(row, rank=place + 1, share=None, impact_snr_db=None)
    return replace(report, rows=rows, run=report.run | {"ranked_by": "graph"})


def _weigh(report: Report, rows: list[Layer]) -> dict[str, str]:
    """A minor layer's error would leave the outputs good. So would that of all harmless layers together."""
    shares = {row.tensor: row.share or 0.0 for row in rows}
    roles = {name: "contributor" for name, share in shares.items() if share}
    rows = [row for row in rows if find_severity(row.cause) is not Severity.FAULT]
    if report.verdict.status == "ok":
        faulty = report.data.faulty if report.data else frozenset()
        leading = {name for name in faulty if shares.get(name, 0) >= thresholds.CULPRITS_SHARE}
        return roles | {row.tensor: "harmless" for row in rows if row.tensor not in leading}
    bearable = noise(thresholds.SURELY_OK_DB - max(report.verdict.snr_db or 0, -thresholds.UNRELATED_DB))
    total = 0.0
    for row in sorted(filter(_may_be_harmless, rows), key=lambda row: shares[row.tensor]):
        total += shares[row.tensor]
        if total <= min(bearable, thresholds.NOTABLE_SHARE):
            roles[row.tensor] = "harmless"
        elif shares[row.tensor] <= min(bearable, thresholds.NEGLIGIBLE_SHARE):
            roles[row.tensor] = "minor"
    return roles


def _may_be_harmless(row: Layer) -> bool:
    # The error of an integer result cannot be injected, so its share of nothing means nothing.
    is_measured = bool(row.share) or (row.own_snr_db or 0) >= thresholds.NEGLIGIBLE_DB
    return is_measured and (row.impact_snr_db is None or row.impact_snr_db >= thresholds.SURELY_OK_DB)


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


def _clear_cause(row: Layer) -> Layer:
    """The evidence stays, since it explains a low own SNR."""
    is_cleared = row.role in ("victim", "harmless") and find_severity(row.cause) is not Severity.HEALTHY
    return replace(row, cause=None, advice=None) if is_cleared else row
