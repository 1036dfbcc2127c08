"""Group the suspects: a fault that repeats in every block is one finding."""

import re
from dataclasses import dataclass, replace
from statistics import median

from tracediff.base import thresholds
from tracediff.base.metrics import SNR_LIMIT_DB, noise, snr_db
from tracediff.diagnosis.blame.diagnoses import Diagnoses
from tracediff.diagnosis.blame.shares import Impacts
from tracediff.diagnosis.causes.catalogue import Cause, Severity
from tracediff.measure.setup import ComparisonSetup
from tracediff.measure.stats import ComparisonStats


@dataclass(frozen=True, eq=False)
class SuspectGroup:
    """Layers that play one role in repeated blocks, or have the same fault. The worst comes first."""

    layers: list[str]
    cause: Cause
    stands_out: bool  # from its peers, so it is worth a run even where the loss is small
    blames: list[float]
    share: float
    look: int = 0  # how many comparisons came before the one that found it

    @property
    def blame(self) -> float:
        return sum(self.blames)

    @property
    def makes_nan(self) -> bool:
        return self.cause.code == "overflow" or self.cause.detail == "infinite"

    @property
    def carries_state(self) -> bool:
        return self.cause.detail == "state"

    def split(self) -> list["SuspectGroup"]:
        """Set the worst layer apart from the rest."""
        parts = [slice(1), slice(1, None)][: len(self.layers)]
        return [replace(self, layers=self.layers[part], blames=self.blames[part]) for part in parts]

    @property
    def follows_from_settings(self) -> bool:
        """Whether a quantizer's settings decide this error."""
        return self.cause.is_setting or self.cause.code == "rounding"


def find_groups(
    setup: ComparisonSetup, stats: ComparisonStats, impacts: Impacts, diagnoses: Diagnoses
) -> list[SuspectGroup]:
    """Group the leading layers, each with its like. The group with most blame comes first."""
    order = sorted(impacts.blames, key=lambda name: -impacts.blames[name])
    roles = {name: _find_role(setup, name) for name in order}
    own = {name: _own_snr_db(stats, name) for name in order}
    diagnoses.add(order[: thresholds.LEADING_LAYERS])
    harm, wreck = noise(thresholds.POOR_DB), noise(thresholds.WRECKING_IMPACT_DB)
    seeds = [
        n
        for rank, n in enumerate(order[: thresholds.MOST_SEEDS])
        if rank < thresholds.LEADING_LAYERS or impacts.blames[n] > harm
    ]

    def is_alike(name: str, seed: str) -> bool:
        is_fault = seed in diagnoses.found and diagnoses.found[seed].cause.severity is Severity.FAULT
        is_kin = roles[name] == roles[seed] or (is_fault and roles[name][0] == roles[seed][0])
        return is_kin and own[name] < max(own[seed], 0) + thresholds.ALIKE_DB * (2 if is_fault else 1)

    # Naming a cause takes runs, so only those are examined that could end up among the culprits.
    alike = dict[str, None]()
    for seed in seeds:
        members = [name for name in order if is_alike(name, seed)]
        share, blame = (sum(table[name] for name in members) for table in (impacts.shares, impacts.blames))
        is_fault = seed in diagnoses.found and _stands_out(
            setup, stats, impacts, seed, diagnoses.found[seed].cause
        )
        least = thresholds.NOTABLE_SHARE if is_fault else thresholds.DOMINANT_SHARE
        alike |= dict.fromkeys(members if share >= least or blame > (harm if is_fault else wreck) else ())
    diagnoses.add([*seeds, *list(alike)[: thresholds.MOST_GROUPED_LAYERS]])
    groups, left = [], [name for name in order if name in diagnoses.found]
    for seed in (name for name in seeds if name in left):
        cause = diagnoses.found[seed].cause
        layers = [
            n
            for n in left
            if n == seed or _has_same_cause(diagnoses.found[n].cause, cause, is_alike(n, seed))
        ]
        if cause.code == "overflow":  # the first one is where to start
            layers = setup.in_graph_order(layers)
        left[:] = [name for name in left if name not in layers]
        blames = [impacts.blames[name] for name in layers]
        share = sum(impacts.shares[name] for name in layers)
        groups.append(
            SuspectGroup(layers, cause, _stands_out(setup, stats, impacts, seed, cause), blames, share)
        )
    return sorted(_join_decoder(setup, impacts, diagnoses, groups), key=lambda group: -group.blame)


def _join_decoder(
    setup: ComparisonSetup, impacts: Impacts, diagnoses: Diagnoses, groups: list[SuspectGroup]
) -> list[SuspectGroup]:
    """Join the layers that decode boxes. Each rounds the same coordinates anew, so mending one alone gains little."""
    topology = setup.topology
    weighted = [node.outputs[0] for node in topology.nodes if topology.has_weights(node)]
    body = {*topology.inputs, *(name for node in topology.upstream(weighted, ())[0] for name in node.outputs)}
    boxes = [name for head in setup.judge.heads if not head.map_axes for name in head.outputs]
    decoder = {name for node in topology.upstream(boxes, body)[0] for name in node.outputs}
    layers = [name for name in decoder if impacts.shares.get(name, 0) >= thresholds.NEGLIGIBLE_SHARE]
    if len(layers) < 2 or sum(map(impacts.shares.__getitem__, layers)) < thresholds.DOMINANT_SHARE:
        return groups
    layers.sort(key=lambda name: (-impacts.blames[name], name))
    if any(group.stands_out and group.layers[0] == layers[0] for group in groups):
        return groups  # such as a Concat that rounds the scores away, which is a fault by itself
    diagnoses.add(layers)
    causes = [diagnoses.found[name].cause if name in diagnoses.found else None for name in layers]
    if not all(cause and cause.code in ("rounding", "coarse") for cause in causes):
        return groups
    blames, share = [impacts.blames[name] for name in layers], sum(impacts.shares[name] for name in layers)
    others = [group for group in groups if set(layers).isdisjoint(group.layers)]
    return [*others, SuspectGroup(layers, diagnoses.found[layers[0]].cause, True, blames, share)]


def _has_same_cause(cause: Cause, other: Cause, is_alike: bool) -> bool:
    if other.severity is Severity.FAULT:
        return (cause.code, cause.detail) == (other.code, other.detail)
    return is_alike and (cause.code == other.code or {cause.code, other.code} == {"coarse", "rounding"})


def _find_role(setup: ComparisonSetup, tensor: str) -> tuple[object, ...]:
    """A layer's operators, those before and after it, and its name without numbers."""
    topology = setup.topology
    ops = tuple(node.op for node in setup.computing_nodes(tensor))
    readers = {node.op for node in topology.consumers(tensor)} - {"Shape"}
    return ops, {topology.op(name) for name in setup.sources[tensor]}, readers, re.sub(r"_?\d+", "", tensor)


def _own_snr_db(stats: ComparisonStats, tensor: str) -> float:
    layer = stats.layers[tensor]
    return min(layer.own_snr_db or 0.0, snr_db(*layer.own_small))


def _stands_out(
    setup: ComparisonSetup, stats: ComparisonStats, impacts: Impacts, tensor: str, cause: Cause
) -> bool:
    """Every quantized layer has some error. A fault wrecks the outputs alone, or stands out from its peers."""
    if cause.severity is not Severity.BY_SIZE:
        return cause.severity is Severity.FAULT
    is_leading = impacts.shares[tensor] > thresholds.LEADING_SHARE * impacts.explained
    if is_leading and impacts.snrs.get(tensor, SNR_LIMIT_DB) < thresholds.WRECKING_IMPACT_DB:
        return True
    others = {n: s.own_snr_db for n, s in stats.layers.items() if n != tensor and s.own_snr_db is not None}
    peers = [snr for name, snr in others.items() if setup.topology.op(name) == setup.topology.op(tensor)]
    usual = median(peers if len(peers) >= thresholds.LEAST_PEERS else others.values() or [SNR_LIMIT_DB])
    own = _own_snr_db(stats, tensor)
    margin = thresholds.CLEAR_DB * (1 if own < thresholds.OK_DB else 2)
    return own < max(thresholds.BROKEN_LAYER_DB, usual - margin)
