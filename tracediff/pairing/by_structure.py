"""Spread pairs along two graphs, from those that names and weights give.

Forwards, equal operators on paired values give paired results. Backwards, paired results of equal operators have
paired operands. Where both ways agree a pair is sure; any other is a hint, for the values to confirm.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from tracediff.graph.ops import LINEAR_OPS, float_op
from tracediff.graph.topology import Node, ValueGroups
from tracediff.pairing.by_name import QUANTIZER_SUFFIX, Named

_FOLDABLE = {"Relu", "Clip", "BatchNormalization", "Identity", "Dropout"}
_COMMUTATIVE = {"Add", "Mul", "Min", "Max"}


@dataclass
class GraphMatch:
    # By the reference's group: the candidate's, then any before it that hold the same value; and how it was found.
    sure: dict[str, tuple[list[str], str]] = field(default_factory=dict)
    # By the candidate's group and the reference's: how it was found.
    hints: dict[tuple[str, str], str] = field(default_factory=dict)


class StructureMatcher:
    def __init__(
        self, reference: ValueGroups, candidate: ValueGroups, named: Named, twins: Mapping[Node, Node]
    ) -> None:
        """`twins` are the nodes that have the same weights."""
        self._reference, self._candidate, self._twins = reference, candidate, twins
        self._taken = {partner for partner, _ in named.values()}
        self._named = named
        self._seeds = {group: self._past_folded(partner, group) for group, (partner, _) in named.items()}
        self._seeds |= self._match_ends()

    def run(self) -> GraphMatch:
        backward = self._spread_backward()
        inserted = self._find_inserted(self._spread_forward({}), backward)
        forward = self._spread_forward({group: backward[group][0] for group in inserted})
        match = GraphMatch()
        for group in self._candidate.members:
            partner, read_as = forward.get(group), backward.get(group, [])
            how = "weights" if self._candidate.topology.producers.get(group) in self._twins else "structure"
            if partner and how == "weights" and not read_as and self._is_read_alike(group, partner):
                read_as = [partner]  # a split operator further on stopped the way back
            if partner and group in self._named:
                named, how = self._named[group]
                if partner not in match.sure or how == "name" or match.sure[partner][0][0] not in self._named:
                    match.sure[partner] = ([group], how if named == partner else "structure")
            elif partner and (group in self._seeds or read_as == [partner]):
                is_held = partner in match.sure and group not in self._seeds
                if not is_held or (group in inserted and match.sure[partner][0][0] not in self._seeds):
                    match.sure[partner] = ([group, *inserted.get(group, ())], how)
            else:
                match.hints |= {(group, other): how for other in (*read_as, partner) if other}
        held = {group for groups, _ in match.sure.values() for group in groups}
        match.hints = {
            key: how for key, how in match.hints.items() if key[0] not in held and key[1] not in match.sure
        }
        return match

    def _is_read_alike(self, group: str, partner: str) -> bool:
        """Then nothing was fused into the value, or inserted after it."""
        ours, theirs = self._candidate.consumers(group), self._reference.consumers(partner)
        return sorted(float_op(node.op) for node in ours) == sorted(float_op(node.op) for node in theirs)

    def _match_ends(self) -> dict[str, str]:
        """Pair the inputs that no name pairs by their position, and likewise a sole output."""
        sides, found = (self._candidate, self._reference), dict[str, str]()
        if not all(side.topology.nodes for side in sides):
            return {}
        for ends, most in (("inputs", len(sides[0].topology.inputs)), ("outputs", 1)):
            ours, theirs = (
                [side.of[name] for name in getattr(side.topology, ends) if side.of[name] not in taken]
                for side, taken in zip(sides, (self._seeds, set(self._seeds.values())), strict=True)
            )
            if len(ours) == len(theirs) <= most:
                found |= dict(zip(ours, theirs, strict=True))
        return found

    def _spread_forward(self, fixed: Mapping[str, str]) -> dict[str, str]:
        found = self._seeds | dict(fixed)
        for group in self._candidate.members:
            if group in found or (node := self._candidate.topology.producers.get(group)) is None:
                continue
            operands = [found.get(name, "") for name in self._candidate.operands(node)]
            twin, place = self._twins.get(node) or self._find_twin(node, operands), node.outputs.index(group)
            if twin and place < len(twin.outputs) and (result := self._reference.of.get(twin.outputs[place])):
                found[group] = self._past_folded(result, group)
            elif node.op == "Cast" and any(operands):
                found[group] = operands[0]  # a change of precision: what reads it, reads the same value
        return found

    def _find_twin(self, node: Node, operands: list[str]) -> Node | None:
        """Find the reference's node that applies the same operator to the same, already paired, values."""
        if not operands or "" in operands or node.op.endswith("Integer"):  # which gives raw accumulators
            return None
        twins = _list_alike(self._reference, node.op, operands)
        if same_name := [
            twin for twin in twins if twin.name and twin.name == QUANTIZER_SUFFIX.sub("", node.name)
        ]:
            return same_name[0]
        siblings = _list_alike(self._candidate, node.op, self._candidate.operands(node))
        return twins[siblings.index(node)] if len(siblings) == len(twins) and node in siblings else None

    def _spread_backward(self) -> dict[str, list[str]]:
        """Find, for each of the candidate's values, what its readers take it for."""
        reference, candidate = self._reference, self._candidate
        found: dict[str, list[str]] = defaultdict(list)
        for group in reversed(candidate.members):
            if (node := candidate.topology.producers.get(group)) is None:
                continue
            partners = [self._seeds[group]] if group in self._seeds else found.get(group, [])
            twin = self._twins.get(node) or (
                self._before_folded(partners[0], node) if len(partners) == 1 else None
            )
            ours = candidate.operands(node)
            theirs = reference.operands(twin) if twin else partners if node.op == "Cast" else []
            for own, other in zip(ours, theirs, strict=True) if len(ours) == len(theirs) else ():
                if other not in found[own]:
                    found[own].append(other)
        return dict(found)

    def _find_inserted(
        self, forward: Mapping[str, str], backward: Mapping[str, list[str]]
    ) -> dict[str, list[str]]:
        """Find the ends of chains that the reference lacks, such as a Pad or a Transpose, each with its start."""
        candidate, inserted = self._candidate, {}
        for end, partners in backward.items():
            start = end
            while forward.get(start) != partners[0] and (node := candidate.topology.producers.get(start)):
                if len(operands := candidate.operands(node)) != 1 or float_op(node.op) in LINEAR_OPS:
                    break
                start = operands[0]
            if (
                start != end
                and len(partners) == 1
                and forward.get(start) == partners[0]
                and end not in self._seeds
            ):
                inserted[end] = [start]
        return inserted

    def _past_folded(self, named: str, group: str) -> str:
        """Step over the reference's activations and BatchNorms that the candidate folded into this value."""
        reference, candidate = self._reference, self._candidate
        if not candidate.topology.nodes:
            return named
        still_applied = {float_op(node.op) for node in candidate.consumers(group)}
        while not reference.is_output(named) and len(readers := reference.consumers(named)) == 1:
            op, result = readers[0].op, reference.of[readers[0].outputs[0]]
            if (
                op not in _FOLDABLE
                or op in still_applied
                or result in self._taken
                or named in reference.topology.inputs
            ):
                break
            named = result
        return named

    def _before_folded(self, result: str, node: Node) -> Node | None:
        """Find the reference's node of the same operator that gives `result`, once what follows it is folded."""
        while twin := self._reference.topology.producers.get(result):
            if float_op(twin.op) == float_op(node.op):
                return twin
            if twin.op not in _FOLDABLE:
                break
            result = self._reference.operands(twin)[0]
        return None


def _list_alike(side: ValueGroups, op: str, operands: list[str]) -> list[Node]:
    """List the nodes that apply this operator to these values."""
    arranged = sorted if float_op(op) in _COMMUTATIVE else list
    readers = (node for node in side.consumers(operands[0]) if float_op(node.op) == float_op(op))
    return [node for node in readers if arranged(side.operands(node)) == arranged(operands)]
