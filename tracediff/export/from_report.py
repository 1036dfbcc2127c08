"""Choose a quantizer's settings from what a comparison tried."""

from tracediff.diff.result import Report
from tracediff.errors import TracediffError
from tracediff.export.toolchains import QuantizerSettings, guess_tool
from tracediff.graph.ops import CONVERSIONS


def settings_from_report(report: Report, toolchain: str) -> QuantizerSettings:
    """List the nodes of the best remedy that keeps some in float."""
    data = report.data
    topology = data and (data.float_model.topology if data.float_model else data.reference.topology)
    if not (data and topology) or any(node.op in CONVERSIONS for node in topology.nodes):
        raise TracediffError(
            "--export needs the float model's names. Give that model as the reference or --model."
        )
    tool = guess_tool(data.candidate_model) if data.candidate_model else QuantizerSettings.tool
    if data.float_list is None:
        basis = (
            f"These lists are empty: the verdict is {report.verdict.status}, and no list was found to help."
        )
        return QuantizerSettings(topology, basis, tool=tool)
    remedy, nodes = data.float_list
    figure = f"with these nodes in float, the outputs' SNR is {remedy.snr_db:.1f} dB"
    basis = f"Verified by a run: {figure}." if remedy.verified else f"Unverified, only predicted: {figure}."
    # TIDL has a list for 16 bits too, since a layer that it leaves in float runs on a slow core.
    blamed = report.verdict.culprits or remedy.tensors
    rows = [row for row in report.rows if row.tensor in blamed and toolchain == "tidl"]
    return QuantizerSettings(
        topology,
        basis + " The list for 16 bits is untried." * bool(rows),
        nodes,
        wide_tensors={row.tensor: "uint16" for row in rows},
        dump_names={
            row.tensor: row.candidate_tensor for row in rows if data.candidate.kind.startswith("tidl")
        },
        tool=tool,
    )
