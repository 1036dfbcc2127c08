"""Find gains per channel that a later layer undoes.

Equalization and BatchNorm folding rescale channels under unchanged names. The layer that applies a gain
and the one that undoes it each show a huge own error, and the two cancel.
"""

from dataclasses import dataclass

from tracediff.diff.bench import Bench
from tracediff.diff.replay import without_gain
from tracediff.graph.topology import LINEAR_OPS
from tracediff.metrics import by_channel, energies, snr_db

_SUSPICIOUS_DB = 30.0
_LARGE_DB = 20.0
_CLEAR_DB = 6.0
_LONGEST_CHAIN = 8


@dataclass(frozen=True)
class _Probe:
    """The first sample, replayed with `bench.rescaled` taken out."""

    own_db: dict[str, float]
    gained: frozenset[str]  # a gain explains their error
    untestable: list[
        str
    ]  # one value a channel, which any gain "explains", and too mild an error to presume it


def find_rescaled(bench: Bench) -> frozenset[str]:
    """Take out the gains that explain a layer's error; keep those whose removal helps the layers after."""
    plain = probe = _probe(bench)
    if sum(snr < _SUSPICIOUS_DB for snr in plain.own_db.values()) < 2:
        return frozenset()  # it takes two errors to cancel
    for _ in range(_LONGEST_CHAIN):
        if probe.gained == bench.rescaled:
            break
        bench.rescaled = probe.gained
        probe = _probe(bench)
    undone = frozenset().union(*(r for r in _regions(bench) if _helps(bench, r, plain, probe, _CLEAR_DB)))
    if not undone:
        return undone
    # The model was equalized, so milder gains are worth a trial of their own.
    mild: set[str] = set()
    for name in probe.untestable:
        is_weighted = any(node.op in LINEAR_OPS for node in bench.nodes(name))
        if is_weighted and not (undone | mild).intersection([name, *bench.sources[name]]):
            mild.add(name)
    bench.rescaled = undone | mild
    trial = _probe(bench)
    return undone | {name for name in mild if _helps(bench, {name}, probe, trial, _CLEAR_DB / 3)}


def _probe(bench: Bench) -> _Probe:
    own, gained, untestable = {}, set(), []
    for name in bench.pairs:
        view = bench.view(name, 0)
        if view is None or view.expected is None or view.expected.dtype.kind != "f":
            continue
        own[name] = snr_db(*energies(view.expected, view.candidate))
        is_end = name in bench.topology.outputs or name in bench.topology.inputs
        if own[name] >= _SUSPICIOUS_DB or is_end or not view.expected.size:
            continue
        axis = bench.topology.channel_axis(name)
        if view.expected.size < 4 * by_channel(view.expected, axis).shape[1] and own[name] >= _LARGE_DB:
            untestable.append(name)
        elif (
            snr_db(*energies(view.expected, without_gain(view.expected, view.candidate, axis)))
            > own[name] + _CLEAR_DB
        ):
            gained.add(name)
    return _Probe(own, frozenset(gained), untestable)


def _helps(bench: Bench, region: set[str], before: _Probe, after: _Probe, margin_db: float) -> bool:
    exits = {name for name in before.own_db if region.intersection(bench.sources[name])} - region
    changes = [after.own_db[name] - before.own_db[name] for name in exits & after.own_db.keys()]
    return bool(changes) and max(changes) > margin_db and min(changes) > -margin_db


def _regions(bench: Bench) -> list[set[str]]:
    regions: list[set[str]] = []
    for name in bench.in_graph_order(bench.rescaled):
        joined = [region for region in regions if region.intersection(bench.sources[name])]
        regions = [region for region in regions if region not in joined] + [{name}.union(*joined)]
    return regions
