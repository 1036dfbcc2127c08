"""Pair the values of two graphs by their names, where those can be trusted."""

import re
from collections.abc import Container

from tracediff.base import thresholds
from tracediff.graph.ops import LINEAR_OPS, float_op
from tracediff.graph.topology import ValueGroups

QUANTIZER_SUFFIX = re.compile(r"(_quantized|_quant|_updated|_qdq)$")
# An exporter counts its tensors or nodes, so the same name may mean another value in the next export.
_NUMBERED = re.compile(r"^\d+$|[_.:]\d+_output_\d+$|(?<!_output)[_.:]\d+$")

Named = dict[str, tuple[str, str]]  # the candidate's group: the reference's, and how that was found


def match_names(reference: ValueGroups, candidate: ValueGroups) -> Named:
    named = {group: found for group in candidate.members if (found := _look_up(reference, candidate, group))}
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
        plain = QUANTIZER_SUFFIX.sub("", name)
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
