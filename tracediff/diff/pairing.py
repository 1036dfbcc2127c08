"""Pair the tensors of two traces, by name and by graph structure.

Tensors that carry one value through Q/DQ form a group. Groups are paired, and each is read where the next layer
reads it.
"""

import re
from dataclasses import dataclass

from tracediff.diff.result import Unmatched
from tracediff.graph.ops import float_op
from tracediff.graph.topology import Topology
from tracediff.graph.value_groups import ValueGroups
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


def pair_tensors(reference: Trace, candidate: Trace) -> tuple[list[Pair], list[Unmatched]]:
    """Find the pairs, in the reference's graph order, and what is left on each side."""
    (groups, traced), (other_groups, other_traced) = _group_tensors(reference), _group_tensors(candidate)
    partners = _Matcher(groups, other_groups).run()
    pairs, unmatched = [], []
    for group, own in traced.items():
        tensor, (partner, how) = groups.label(group), partners.get(group, ("", ""))
        if own and (other := other_traced.get(partner)):
            alias = candidate.info.aliases.get(other) or reference.info.aliases.get(own)
            how = alias.matched_by if alias else "structure" if how == "name" and other != own else how
            pairs.append(Pair(tensor, own, other, how, other_groups.label(partner)))
        elif not own:
            unmatched.append(Unmatched(tensor, "reference", reference.info.untraced.get(group, "not traced")))
        elif partner:
            reason = candidate.info.untraced.get(partner, "not traced")
            unmatched.append(Unmatched(tensor, "reference", f"in the candidate: {reason}"))
        elif reference.info.topology and tensor in reference.info.topology.inputs:
            unmatched.append(Unmatched(tensor, "reference", "an input, which the candidate does not hold"))
        else:
            unmatched.append(Unmatched(tensor, "reference", "not in the candidate: fused, folded or renamed"))
    taken = {partner for partner, _ in partners.values()}
    extra = (name for group, name in other_traced.items() if name and group not in taken)
    unmatched += [Unmatched(name, "candidate", "no counterpart in the reference") for name in extra]
    for side, trace in (("reference", reference), ("candidate", candidate)):
        unmatched += [Unmatched(name, side, reason) for name, reason in trace.info.unpaired.items()]
    return pairs, unmatched


def _group_tensors(trace: Trace) -> tuple[ValueGroups, dict[str, str | None]]:
    """Group a trace's tensors by value, and choose the one to read from each group."""
    groups = ValueGroups(trace.info.topology or Topology((), tuple(trace.names), ()))
    traced, coded = set(trace.names), trace.info.quantizations
    return groups, {group: groups.choose_traced(group, traced, coded) for group in groups.members}


class _Matcher:
    def __init__(self, reference: ValueGroups, candidate: ValueGroups) -> None:
        self._reference, self._candidate = reference, candidate
        self._found: dict[str, str] = {}  # the candidate's group: the reference's

    def run(self) -> dict[str, tuple[str, str]]:
        """Find each reference group's partner in the candidate, and how it was found."""
        partners: dict[str, tuple[str, str]] = {}
        for group in self._candidate.members:
            named, how = self._by_name(group)
            placed = self._by_structure(group)
            if named is None or (placed and self._is_name_reused(group, named, placed)):
                named, how = placed, "structure"
            if named is None:
                continue
            folded = self._past_folded(named, group)
            if folded not in partners or how == "name":
                partners[folded] = (group, how if folded == named else "structure")
            self._found[group] = folded
        return partners

    def _by_name(self, group: str) -> tuple[str | None, str]:
        members = self._candidate.members[group]
        for name in reversed(members):
            if name in self._reference.of:
                return self._reference.of[name], "name"
        if self._candidate.topology.is_quantized:
            for name in members:
                plain = _QUANTIZER_SUFFIX.sub("", name)
                if plain in self._reference.of and plain not in self._candidate.of:
                    return self._reference.of[plain], "mangled-name"
        return None, ""

    def _by_structure(self, group: str) -> str | None:
        """Find the reference's node that applies the same operator to the same, already paired, values."""
        reference, candidate = self._reference, self._candidate
        node = candidate.topology.producers.get(group)
        if node is None:
            is_sole_input = candidate.topology.inputs == (group,) and len(reference.topology.inputs) == 1
            return reference.topology.inputs[0] if is_sole_input and candidate.topology.nodes else None
        operands = [self._found.get(name, "") for name in candidate.operands(node)]
        if not operands or "" in operands:
            return None
        if node.op == "Cast" and not any(n.op == "Cast" for n in reference.consumers(operands[0])):
            self._found[group] = operands[0]  # a change of precision: what reads it, reads the same value
            return None
        if node.op.endswith("Integer"):
            return None  # raw accumulators
        readers = [n for n in reference.consumers(operands[0]) if reference.operands(n) == operands]
        twins = [reader for reader in readers if float_op(reader.op) == float_op(node.op)]
        if not twins and node.op in _COMPOSED:
            return self._end_of_formula(operands[0])
        if len(twins) > 1:
            twins = [n for n in twins if n.name and n.name == _QUANTIZER_SUFFIX.sub("", node.name)]
        place = node.outputs.index(group)
        if len(twins) != 1 or place >= len(twins[0].outputs):
            return None
        return reference.of.get(twins[0].outputs[place])

    def _end_of_formula(self, start: str) -> str | None:
        """Find the end of the reference's elementwise formula in `start`, if the candidate kept none of its names."""
        reference, inside = self._reference, [start]
        for name in inside:
            for node in reference.consumers(name):
                is_new = node.outputs[0] not in inside and node.outputs[0] not in self._candidate.of
                if is_new and node.op in _FORMULA_OPS and set(reference.operands(node)) <= set(inside):
                    inside.append(node.outputs[0])
        readers = {name: reference.consumers(name) for name in inside[1:]}
        ends = [name for name in readers if any(node.outputs[0] not in inside for node in readers[name])]
        return ends[0] if len(ends) == 1 else None

    def _is_name_reused(self, group: str, named: str, placed: str) -> bool:
        """Whether one name stands for unrelated values in two exports, as exporters' numbered names can."""
        if not group.rpartition("_")[2].isdigit() or self._candidate.is_output(group):
            return False
        reached = [placed]
        for _ in range(3):  # as far as a fusion goes, such as Conv, BatchNorm, Add and Relu
            consumers = [node for name in reached for node in self._reference.consumers(name)]
            reached += [self._reference.of.get(node.outputs[0], "") for node in consumers if node.outputs[0]]
        return named not in reached and self._candidate.topology.op(group) in ("Conv", "Gemm", "Relu")

    def _past_folded(self, named: str, group: str) -> str:
        """Step over the reference's activations and BatchNorms that the candidate folded into this value."""
        reference, candidate = self._reference, self._candidate
        if not candidate.topology.nodes:
            return named
        still_applied = {float_op(node.op) for node in candidate.consumers(group)}
        while not reference.is_output(named) and len(readers := reference.consumers(named)) == 1:
            op, result = readers[0].op, readers[0].outputs[0]
            is_kept = op in still_applied or result in candidate.of or f"{result}_quantized" in candidate.of
            if op not in _FOLDABLE or is_kept or named in reference.topology.inputs:
                break
            named = reference.of[result]
        return named
