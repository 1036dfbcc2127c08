"""Pair the tensors of two traces, by name and by graph structure.

Quantizers surround a value with conversions, and hand its name to any of them. So tensors are first
grouped into signals: all the tensors that carry one value. Signals are then paired, and each is read
where the next layer reads it.
"""

import re
from collections import defaultdict
from dataclasses import dataclass

from tracediff.diff.result import Unmatched
from tracediff.graph.quantized import DEQUANTIZE, QUANTIZE, float_op, is_quantized
from tracediff.graph.topology import Node, Topology
from tracediff.traces.trace import Trace

_FOLDABLE = {"Relu", "Clip", "BatchNormalization", "Identity", "Dropout"}
# Activations that an exporter spells out as a formula, and a toolchain fuses again under a new name.
_COMPOSED = {"HardSwish", "HardSigmoid", "Swish", "Gelu", "Mish"}
_FORMULA_OPS = {"Add", "Mul", "Div", "Pow", "Clip", "Erf", "Tanh", "Sigmoid", "HardSigmoid", "Softplus"}
_QUANTIZER_SUFFIX = re.compile(r"(_quantized|_quant|_updated|_qdq)$")


@dataclass(frozen=True)
class Pair:
    tensor: str  # the reference model's own name
    reference_tensor: str  # what is read on each side
    candidate_tensor: str
    matched_by: str
    candidate_label: str  # for an output, the name under which the untouched candidate returns it


class ValueGroups:
    """A trace's tensors, grouped by the value that they carry. A signal goes by its first tensor's name."""

    def __init__(self, trace: Trace) -> None:
        self._info, self._traced = trace.info, set(trace.names)
        self.topology = trace.info.topology or Topology((), tuple(trace.names), ())
        self.of: dict[str, str] = {}
        self.members: dict[str, list[str]] = defaultdict(list)
        for name in self.topology.activations:
            node = self.topology.producers.get(name)
            is_carried = node is not None and node.op in (QUANTIZE, DEQUANTIZE) and node.inputs[0] in self.of
            self.of[name] = self.of[node.inputs[0]] if node and is_carried else name
            self.members[self.of[name]].append(name)

    def tap(self, signal: str) -> str | None:
        """The traced tensor that holds what the next layer reads: the last one that is quantized."""
        members = self.members[signal]
        converted = [name for name in members if self.topology.op(name) in (QUANTIZE, DEQUANTIZE)]
        traced = [name for name in members if name in self._traced]
        coded = [name for name in traced if name in self._info.quantizations]
        real = [name for name in traced if self.topology.op(name) != QUANTIZE]
        if coded:
            # Of two quantizers side by side take the first; of two in a row, the second.
            return next(name for name in coded if not any(self._feeds(name, other) for other in coded))
        return next(iter([name for name in real if name in converted] or real), None)

    def _feeds(self, earlier: str, later: str) -> bool:
        while self.of[later] != later:
            later = self.topology.producers[later].inputs[0]
            if later == earlier:
                return True
        return False

    def label(self, signal: str) -> str:
        outputs = [name for name in self.members[signal] if name in self.topology.outputs]
        return signal if signal in self.topology.inputs or not outputs else outputs[-1]

    def readers(self, signal: str) -> list[Node]:
        nodes = (node for name in self.members[signal] for node in self.topology.consumers(name))
        return list({id(n): n for n in nodes if n.op not in (QUANTIZE, DEQUANTIZE)}.values())

    def operands(self, node: Node) -> list[str]:
        return [self.of[name] for name in self.topology.operands(node)]

    def is_output(self, signal: str) -> bool:
        return any(name in self.topology.outputs for name in self.members[signal])


def pair_tensors(reference: Trace, candidate: Trace) -> tuple[list[Pair], list[Unmatched]]:
    """The pairs, in the reference's graph order, and what is left on each side."""
    ours, theirs = ValueGroups(reference), ValueGroups(candidate)
    partners = _Matcher(ours, theirs).run()
    pairs, unmatched = [], []
    for signal in ours.members:
        tensor, (partner, how) = ours.label(signal), partners.get(signal, ("", ""))
        own_tap, other_tap = ours.tap(signal), partner and theirs.tap(partner)
        if own_tap and other_tap:
            how = "structure" if how == "name" and other_tap != own_tap else how
            aliases = [
                side.info.aliases.get(tap) for side, tap in ((candidate, other_tap), (reference, own_tap))
            ]
            how = next((alias.matched_by for alias in aliases if alias), how)
            pairs.append(Pair(tensor, own_tap, other_tap, how, theirs.label(partner)))
        elif not own_tap:
            unmatched.append(
                Unmatched(tensor, "reference", reference.info.untraced.get(signal, "not traced"))
            )
        elif partner:
            reason = candidate.info.untraced.get(partner, "not traced")
            unmatched.append(Unmatched(tensor, "reference", f"in the candidate: {reason}"))
        else:
            unmatched.append(Unmatched(tensor, "reference", "not in the candidate: fused, folded or renamed"))
    taken = {partner for partner, _ in partners.values()}
    for signal in theirs.members:
        if signal not in taken and (tap := theirs.tap(signal)):
            unmatched.append(Unmatched(tap, "candidate", "no counterpart in the reference"))
    for side, trace in (("reference", reference), ("candidate", candidate)):
        unmatched += [Unmatched(name, side, reason) for name, reason in trace.info.unplaced.items()]
    return pairs, unmatched


class _Matcher:
    def __init__(self, ours: ValueGroups, theirs: ValueGroups) -> None:
        self._ours, self._theirs = ours, theirs
        self._found: dict[str, str] = {}  # their signal: ours
        self._partners: dict[str, tuple[str, str]] = {}  # our signal: theirs, and how it was found

    def run(self) -> dict[str, tuple[str, str]]:
        for signal in self._theirs.members:
            named, how = self._by_name(signal)
            placed = self._by_structure(signal)
            if named is None or (placed and self._name_lies(signal, named, placed)):
                named, how = placed, "structure"
            if named is None:
                continue
            folded = self._past_folded(named, signal)
            earlier = self._partners.get(folded)
            if earlier is None or how == "name":
                self._partners[folded] = (signal, how if folded == named else "structure")
            self._found[signal] = folded
        return self._partners

    def _by_name(self, signal: str) -> tuple[str | None, str]:
        members = self._theirs.members[signal]
        for name in reversed(members):
            if name in self._ours.of:
                return self._ours.of[name], "name"
        if is_quantized(self._theirs.topology):
            for name in members:
                plain = _QUANTIZER_SUFFIX.sub("", name)
                if plain in self._ours.of and plain not in self._theirs.of:
                    return self._ours.of[plain], "mangled-name"
        return None, ""

    def _by_structure(self, signal: str) -> str | None:
        """Our node that applies the same operator to the same, already paired, values."""
        ours, theirs = self._ours, self._theirs
        node = theirs.topology.producers.get(signal)
        if node is None:
            is_sole_input = theirs.topology.inputs == (signal,) and len(ours.topology.inputs) == 1
            return ours.topology.inputs[0] if is_sole_input and theirs.topology.nodes else None
        operands = [self._found.get(name, "") for name in theirs.operands(node)]
        if not operands or "" in operands:
            return None
        if node.op == "Cast" and not any(n.op == "Cast" for n in ours.readers(operands[0])):
            self._found[signal] = operands[0]  # a change of precision: what reads it, reads the same value
            return None
        if node.op.endswith("Integer"):
            return None  # raw accumulators
        twins = [
            twin
            for twin in ours.readers(operands[0])
            if float_op(twin.op) == float_op(node.op) and ours.operands(twin) == operands
        ]
        if not twins and node.op in _COMPOSED:
            return self._end_of_formula(operands[0])
        if len(twins) > 1:
            twins = [
                twin for twin in twins if twin.name and twin.name == _QUANTIZER_SUFFIX.sub("", node.name)
            ]
        place = node.outputs.index(signal)
        if len(twins) != 1 or place >= len(twins[0].outputs):
            return None
        return ours.of.get(twins[0].outputs[place])

    def _end_of_formula(self, start: str) -> str | None:
        """Where our elementwise nodes that read only `start` end, if the candidate kept none of their names."""
        ours, inside = self._ours, [start]
        for name in inside:
            for node in ours.readers(name):
                is_new = node.outputs[0] not in inside and node.outputs[0] not in self._theirs.of
                if is_new and node.op in _FORMULA_OPS and set(ours.operands(node)) <= set(inside):
                    inside.append(node.outputs[0])
        ends = [name for name in inside[1:] if any(n.outputs[0] not in inside for n in ours.readers(name))]
        return ends[0] if len(ends) == 1 else None

    def _name_lies(self, signal: str, named: str, placed: str) -> bool:
        """Exporters number tensors, so two exports can use one name for unrelated values."""
        if not signal.rpartition("_")[2].isdigit() or self._theirs.is_output(signal):
            return False
        reached = [placed]
        for _ in range(3):  # as far as a fusion goes, such as Conv, BatchNorm, Add and Relu
            readers = [node for name in reached for node in self._ours.readers(name)]
            reached += [self._ours.of.get(node.outputs[0], "") for node in readers if node.outputs[0]]
        return named not in reached and self._theirs.topology.op(signal) in ("Conv", "Gemm", "Relu")

    def _past_folded(self, named: str, signal: str) -> str:
        """Step over our activations and BatchNorms that the candidate folded into this value."""
        ours, theirs = self._ours, self._theirs
        still_applied = {float_op(node.op) for node in theirs.readers(signal)}
        while theirs.topology.nodes and not ours.is_output(named) and len(ours.readers(named)) == 1:
            (node,) = ours.readers(named)
            result = node.outputs[0]
            is_kept = node.op in still_applied or result in theirs.of or f"{result}_quantized" in theirs.of
            if node.op not in _FOLDABLE or is_kept or named in ours.topology.inputs:
                break
            named = ours.of[result]
        return named
