"""Find gains per channel that a later layer undoes.

Equalization and BatchNorm folding rescale channels under unchanged names. The layer that applies a gain
and the one that undoes it each show a huge own error, and the two cancel.
"""

from dataclasses import dataclass

from tracediff.diff.paired_traces import PairedTraces
from tracediff.diff.replay import remove_gain
from tracediff.graph.topology import LINEAR_OPS
from tracediff.numerics.metrics import by_channel, energies, snr_db

_SUSPICIOUS_DB = 30.0
_LARGE_DB = 20.0
_CLEAR_DB = 6.0
_LONGEST_CHAIN = 8


@dataclass(frozen=True)
class _Probe:
    """The first sample, replayed with `paired.rescaled` taken out."""

    own_db: dict[str, float]
    gained: frozenset[str]  # a gain explains their error
    untestable: list[
        str
    ]  # one value a channel, which any gain "explains", and too mild an error to presume it


def find_rescaled(paired: PairedTraces) -> frozenset[str]:
    """Take out the gains that explain a layer's error; keep those whose removal helps the layers after."""
    plain = probe = _probe(paired)
    if sum(snr < _SUSPICIOUS_DB for snr in plain.own_db.values()) < 2:
        return frozenset()  # it takes two errors to cancel
    for _ in range(_LONGEST_CHAIN):
        if probe.gained == paired.rescaled:
            break
        paired.rescaled = probe.gained
        probe = _probe(paired)
    undone = frozenset().union(*(r for r in _regions(paired) if _helps(paired, r, plain, probe, _CLEAR_DB)))
    if not undone:
        return undone
    # The model was equalized, so milder gains are worth a trial of their own.
    mild: set[str] = set()
    for name in probe.untestable:
        is_weighted = any(node.op in LINEAR_OPS for node in paired.nodes(name))
        if is_weighted and not (undone | mild).intersection([name, *paired.sources[name]]):
            mild.add(name)
    paired.rescaled = undone | mild
    trial = _probe(paired)
    return undone | {name for name in mild if _helps(paired, {name}, probe, trial, _CLEAR_DB / 3)}


def _probe(paired: PairedTraces) -> _Probe:
    own, gained, untestable = {}, set(), []
    for name in paired.pairs:
        view = paired.view(name, 0)
        if view is None or view.replayed is None or view.replayed.dtype.kind != "f":
            continue
        own[name] = snr_db(*energies(view.replayed, view.candidate))
        is_end = name in paired.topology.outputs or name in paired.topology.inputs
        if own[name] >= _SUSPICIOUS_DB or is_end or not view.replayed.size:
            continue
        axis = paired.topology.channel_axis(name)
        if view.replayed.size < 4 * by_channel(view.replayed, axis).shape[1] and own[name] >= _LARGE_DB:
            untestable.append(name)
        elif (
            snr_db(*energies(view.replayed, remove_gain(view.replayed, view.candidate, axis)))
            > own[name] + _CLEAR_DB
        ):
            gained.add(name)
    return _Probe(own, frozenset(gained), untestable)


def _helps(paired: PairedTraces, region: set[str], before: _Probe, after: _Probe, margin_db: float) -> bool:
    exits = {name for name in before.own_db if region.intersection(paired.sources[name])} - region
    changes = [after.own_db[name] - before.own_db[name] for name in exits & after.own_db.keys()]
    return bool(changes) and max(changes) > margin_db and min(changes) > -margin_db


def _regions(paired: PairedTraces) -> list[set[str]]:
    regions: list[set[str]] = []
    for name in paired.in_graph_order(paired.rescaled):
        joined = [region for region in regions if region.intersection(paired.sources[name])]
        regions = [region for region in regions if region not in joined] + [{name}.union(*joined)]
    return regions
