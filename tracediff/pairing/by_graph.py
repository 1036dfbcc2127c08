"""Pair the values of two graphs by what the graphs hold: names, weights and structure."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array, Shape
from tracediff.base.layout import arrange, list_axis_orders
from tracediff.data.traces.trace import Trace
from tracediff.graph.ops import LINEAR_OPS, float_op
from tracediff.graph.topology import Node, Topology, ValueGroups

_QUANTIZER_SUFFIX = re.compile(r"(_quantized|_quant|_updated|_qdq)$")
# An exporter counts its tensors or nodes, so the same name may mean another value in the next export.
_NUMBERED = re.compile(r"^\d+$|[_.:]\d+_output_\d+$|(?<!_output)[_.:]\d+$")

Named = dict[str, tuple[str, str]]  # the candidate's group: the reference's, and how that was found
_SIGNS = 1024  # compared for each pair
_LEAST_EXCESS = 5.0  # of equal signs, in standard deviations; chance reaches that once in three million
_LEAD = 2.0  # over any other weight; two layers may share theirs
_FOLDABLE = {"Relu", "Clip", "BatchNormalization", "Identity", "Dropout"}
# A converter may exchange one of these for another, and its result is still the same layer's.
_EXCHANGEABLE = {"Relu", "Clip", "LeakyRelu", "PRelu", "Elu", "Gelu", "HardSwish", "Mish", "Softplus"}
_COMMUTATIVE = {"Add", "Mul", "Min", "Max"}


class TracedGroups(ValueGroups):
    """One side of a pairing: its values, and the tensor that is read for each."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace.info.topology or Topology((), tuple(trace.names), ()))
        self.trace, names = trace, set(trace.names)
        chosen = {group: self.choose_traced(group, names, trace.info.quantizations) for group in self.members}
        self.traced = {group: name for group, name in chosen.items() if name}

    @cached_property
    def real(self) -> set[str]:
        """The traced groups that follow from the inputs' values, and not only from their shapes."""
        dependent = set(self.topology.inputs)
        for node in self.topology.nodes:
            if node.op not in ("Shape", "Size") and not dependent.isdisjoint(node.inputs):
                dependent.update(node.outputs)
        return dependent & self.traced.keys()

    def has_unpaired_inside(self, group: str, paired: Container[str]) -> bool:
        """Whether a value that could be paired lies between this one and the `paired` ones before it."""
        nodes = self.topology.upstream([group], paired)[0]
        return any(name in self.real and name not in paired for node in nodes for name in node.outputs)

    def follows(self, later: str, earlier: str) -> bool:
        return bool(self._ancestors[later] >> self.topology.activations[earlier] & 1)

    @cached_property
    def _ancestors(self) -> dict[str, int]:
        """For each tensor, a bit for each one that it follows from."""
        places, ancestors = self.topology.activations, dict.fromkeys(self.topology.activations, 0)
        for node in self.topology.nodes:
            bits = 0
            for name in self.topology.operands(node):
                bits |= ancestors[name] | 1 << places[name]
            ancestors |= dict.fromkeys(node.outputs, bits)
        return ancestors


def match_names(reference: ValueGroups, candidate: ValueGroups) -> Named:
    named = {group: match for group in candidate.members if (match := _look_up(reference, candidate, group))}
    ends = {*candidate.topology.inputs, *filter(candidate.is_output, named)}
    numbered = [group for group in named if _NUMBERED.search(named[group][0])]
    if not (numbered and reference.topology.nodes and candidate.topology.nodes):
        return named
    taken, miswired, belied = {partner for partner, _ in named.values()}, set(), 0
    for group in numbered:
        is_linear, sources = _read_layer(candidate, group, named)
        is_own_linear, own_sources = _read_layer(reference, named[group][0], taken)
        sources = {named[name][0] for name in sources if name in named}
        if (sources or own_sources & taken) and sources.isdisjoint(own_sources):
            miswired.add(group)
        belied += group in miswired or is_linear != is_own_linear
    distrusted = set(numbered) if belied > thresholds.BELIED_NAMES * len(numbered) else miswired

    def is_kept(group: str) -> bool:
        partner = named[group][0]
        is_end = group in ends and (partner in reference.topology.inputs or reference.is_output(partner))
        return group not in distrusted or is_end

    return {group: named[group] for group in filter(is_kept, named)}


def _look_up(reference: ValueGroups, candidate: ValueGroups, group: str) -> tuple[str, str] | None:
    members = candidate.members[group]
    for name in reversed(members):
        if name in reference.of and not _is_renumbered(reference, candidate, name):
            return reference.of[name], "name"
    for name in members if candidate.topology.is_quantized else ():
        plain = _QUANTIZER_SUFFIX.sub("", name)
        if plain in reference.of and plain not in candidate.of:
            return reference.of[plain], "mangled-name"
    return None


def _is_renumbered(reference: ValueGroups, candidate: ValueGroups, name: str) -> bool:
    """TFLite's converter numbers the operators that share a name, and a QUANTIZE among them moves the count."""
    sides = reference, candidate
    if not (name[-1].isdigit() and all(side.topology.is_channels_last for side in sides)):
        return False
    ops = {side.topology.op(side.of[name]) for side in sides}
    return len(ops) > 1 and not candidate.is_output(candidate.of[name])


def _read_layer(side: ValueGroups, group: str, cuts: Container[str]) -> tuple[bool, set[str]]:
    """Find whether it takes a Conv or a MatMul to compute `group` from the `cuts`, and which cuts."""
    nodes, sources = side.topology.upstream([group], cuts)
    return any(float_op(node.op) in LINEAR_OPS for node in nodes), set(sources)


def match_weights(reference: Trace, candidate: TracedGroups, named: Container[str]) -> dict[Node, Node]:
    """Find the reference's twin of each of the candidate's linear nodes that has no known name, by its weights.

    The signs of a weight survive rounding, a folded BatchNorm, equalization, and any fault in another layer.
    """
    linear = (node for node in candidate.topology.nodes if float_op(node.op) in LINEAR_OPS)
    chains = {node: _list_scaling(candidate, node) for node in linear}
    unnamed = [
        node for node in chains if all(candidate.of.get(n.outputs[0]) not in named for n in chains[node])
    ]
    originals: dict[Shape, dict[Node, Array]] = defaultdict(dict)
    if unnamed and reference.info.topology:
        for node, values in _read_weights(reference, reference.info.topology.nodes):
            originals[values.shape][node] = _take_signs(values)
    stacks = {shape: np.array(list(signs.values())) for shape, signs in originals.items()}
    twins: dict[Node, Node] = {}
    for node, values in _read_weights(candidate.trace, unnamed):
        scores: dict[Node, float] = defaultdict(float)
        for shape, stack in stacks.items():
            for order in list_axis_orders(shape, values.shape):
                signs = _take_signs(arrange(values, shape, order))
                excess = stack @ signs / np.sqrt(np.maximum(1, np.abs(stack) @ np.abs(signs)))
                for original, score in zip(originals[shape], excess, strict=True):
                    scores[original] = max(scores[original], score)
        best, second, *_ = [*sorted(scores.values(), reverse=True), 0.0, 0.0]
        if best >= max(_LEAST_EXCESS, _LEAD * second):
            twin, chain = max(scores, key=scores.__getitem__), chains[node]
            last = chain[-2] if chain[-1].op == "Add" and not twin.inputs[2:] else chain[-1]
            if not last.op.endswith("Integer"):
                twins[last] = twin
    return twins


def _list_scaling(side: TracedGroups, node: Node) -> list[Node]:
    """List the node and, if it gives raw accumulators, those that scale them and add the bias."""
    chain = [node]
    for op in ("Cast", "Mul", "Add") if node.op.endswith("Integer") else ():
        readers = side.topology.consumers(chain[-1].outputs[0])
        if [reader.op for reader in readers] != [op]:
            break
        chain += readers
    return chain


def _read_weights(trace: Trace, nodes: Iterable[Node]) -> Iterator[tuple[Node, Array]]:
    for node in nodes:
        if float_op(node.op) in LINEAR_OPS and (weights := trace.weights(node)):
            yield node, weights[0]


def _take_signs(values: Array) -> Array:
    spread = np.random.default_rng(0).choice(values.size, min(values.size, _SIGNS), replace=False)
    return np.sign(values.flat[spread].astype(np.float32))


@dataclass
class GraphMatch:
    # By the reference's group: the candidate's, then any before it that hold the same value; and how it was found.
    sure: dict[str, tuple[list[str], str]] = field(default_factory=dict)
    # By the candidate's group and the reference's: how it was found.
    hints: dict[tuple[str, str], str] = field(default_factory=dict)


class StructureMatcher:
    """Spreads pairs along two graphs, from those that names and weights give.

    Forwards, equal operators on paired values give paired results. Backwards, paired results of equal operators have
    paired operands. Where both ways agree a pair is sure; any other is a hint, for the values to confirm.
    """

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
        """Whether the same operators read both, so that nothing was fused into the value or inserted after it."""
        ours, theirs = self._candidate.consumers(group), self._reference.consumers(partner)
        return sorted(float_op(node.op) for node in ours) == sorted(float_op(node.op) for node in theirs)

    def _match_ends(self) -> dict[str, str]:
        """Pair the inputs that no name pairs by their position, and likewise a sole output."""
        sides, paired = (self._candidate, self._reference), dict[str, str]()
        if not all(side.topology.nodes for side in sides):
            return {}
        for ends, most in (("inputs", len(sides[0].topology.inputs)), ("outputs", 1)):
            ours, theirs = (
                [side.of[name] for name in getattr(side.topology, ends) if side.of[name] not in taken]
                for side, taken in zip(sides, (self._seeds, set(self._seeds.values())), strict=True)
            )
            if len(ours) == len(theirs) <= most:
                paired |= dict(zip(ours, theirs, strict=True))
        return paired

    def _spread_forward(self, fixed: Mapping[str, str]) -> dict[str, str]:
        partners = self._seeds | dict(fixed)
        for group in self._candidate.members:
            if group in partners or (node := self._candidate.topology.producers.get(group)) is None:
                continue
            operands = [partners.get(name, "") for name in self._candidate.operands(node)]
            twin, place = self._twins.get(node) or self._find_twin(node, operands), node.outputs.index(group)
            if twin and place < len(twin.outputs) and (result := self._reference.of.get(twin.outputs[place])):
                partners[group] = self._past_folded(result, group)
            elif node.op == "Cast" and any(operands):
                partners[group] = operands[0]  # a change of precision: what reads it, reads the same value
        return partners

    def _find_twin(self, node: Node, operands: list[str]) -> Node | None:
        """Find the reference's node that applies the same operator to the same, already paired, values."""
        if not operands or "" in operands or node.op.endswith("Integer"):  # which gives raw accumulators
            return None
        twins = _list_alike(self._reference, node.op, operands)
        plain = _QUANTIZER_SUFFIX.sub("", node.name)
        if same_name := [twin for twin in twins if twin.name and twin.name == plain]:
            return same_name[0]
        siblings = _list_alike(self._candidate, node.op, self._candidate.operands(node))
        return twins[siblings.index(node)] if len(siblings) == len(twins) and node in siblings else None

    def _spread_backward(self) -> dict[str, list[str]]:
        """Find, for each of the candidate's values, what its readers take it for."""
        reference, candidate = self._reference, self._candidate
        read_as: dict[str, list[str]] = defaultdict(list)
        for group in reversed(candidate.members):
            if (node := candidate.topology.producers.get(group)) is None:
                continue
            partners = [self._seeds[group]] if group in self._seeds else read_as.get(group, [])
            twin = self._twins.get(node)
            if twin is None and len(partners) == 1:
                twin = self._before_folded(partners[0], node)
            ours = candidate.operands(node)
            theirs = reference.operands(twin) if twin else partners if node.op == "Cast" else []
            for own, other in zip(ours, theirs, strict=True) if len(ours) == len(theirs) else ():
                if other not in read_as[own]:
                    read_as[own].append(other)
        return dict(read_as)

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
            if start != end and partners == [forward.get(start)] and end not in self._seeds:
                inserted[end] = [start]
        return inserted

    def _past_folded(self, named: str, group: str) -> str:
        """Step over the reference's activations and BatchNorms that the candidate folded into this value."""
        reference, candidate = self._reference, self._candidate
        if not candidate.topology.nodes:
            return named
        still_applied = {_find_kind(node.op) for node in candidate.consumers(group)}
        while not reference.is_output(named) and len(readers := reference.consumers(named)) == 1:
            op, result = readers[0].op, reference.of[readers[0].outputs[0]]
            is_folded = op in _FOLDABLE and _find_kind(op) not in still_applied and result not in self._taken
            if not is_folded or named in reference.topology.inputs:
                break
            named = result
        return named

    def _before_folded(self, result: str, node: Node) -> Node | None:
        """Find the reference's node of the same operator that gives `result`, once what follows it is folded."""
        while twin := self._reference.topology.producers.get(result):
            if _find_kind(twin.op) == _find_kind(node.op):
                return twin
            if twin.op not in _FOLDABLE:
                break
            result = self._reference.operands(twin)[0]
        return None


def _find_kind(op: str) -> str:
    return "an activation" if float_op(op) in _EXCHANGEABLE else float_op(op)


def _list_alike(side: ValueGroups, op: str, operands: list[str]) -> list[Node]:
    """List the nodes that apply this operator to these values."""
    arranged = sorted if float_op(op) in _COMMUTATIVE else list
    readers = (node for node in side.consumers(operands[0]) if _find_kind(node.op) == _find_kind(op))
    return [node for node in readers if arranged(side.operands(node)) == arranged(operands)]
