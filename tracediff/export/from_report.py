"""Choose a quantizer's settings from a comparison's ranking."""

from tracediff.diff.result import Layer, Report
from tracediff.errors import TracediffError
from tracediff.export.toolchains import QuantizerSettings
from tracediff.graph.ops import ACTIVATIONS, CONVERSIONS
from tracediff.graph.topology import Node, Topology

_LISTED_SHARE = 0.1  # of the layers, where the loss is spread out


_ABOUT_THE_RESULT = {"clipping", "coarse", "rounding", None}


def settings_from_ranking(report: Report) -> QuantizerSettings:
    """The suspects both in 16 bits and in float, for the user to try one after the other."""
    data = report.data
    topology = data and (data.float_model.topology if data.float_model else data.reference.topology)
    if not (data and topology) or any(node.op in CONVERSIONS for node in topology.nodes):
        raise TracediffError(
            "--export needs the float model's names. Give that model as the reference or --model."
        )
    rows, ends = _suspects(report), {row.tensor for row in report.rows}
    nodes = set[Node]()
    for row in rows:
        nodes.update(filter(topology.operands, topology.upstream([row.tensor], ends)[0]))
        if row.cause in _ABOUT_THE_RESULT:  # a quantizer keeps a tensor in integers for any reader that is
            nodes.update(_reading_layers(topology, row.tensor))
    basis = "Unverified: these lists follow the ranking, and no model was run with them."
    if not rows:
        basis += f" They are empty, since the verdict ({report.verdict.status}) blames no layer."
    is_tidl = data.candidate.kind.startswith("tidl")
    return QuantizerSettings(
        topology,
        basis,
        sorted(nodes, key=topology.index),
        wide_tensors={row.tensor: "uint16" for row in rows},
        dump_names={row.tensor: row.candidate_tensor for row in rows if is_tidl},
    )


def _suspects(report: Report) -> list[Layer]:
    if report.verdict.status in ("ok", "input"):
        return []
    if report.verdict.status == "localized" and report.run["culprits"]:
        return [row for row in report.rows if row.tensor in report.run["culprits"]]
    return report.rows[: max(1, int(_LISTED_SHARE * len(report.rows)))]


def _reading_layers(topology: Topology, tensor: str) -> list[Node]:
    """With their activations, which would otherwise be quantized as layers of their own."""
    readers = topology.consumers(tensor)
    later = (node for reader in readers for node in topology.consumers(reader.outputs[0]))
    return [*readers, *(node for node in later if node.op in ACTIVATIONS)]
