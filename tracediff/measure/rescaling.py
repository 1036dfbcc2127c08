"""Find gains per channel that a later layer undoes.

Equalization and BatchNorm folding rescale channels under unchanged names. The layer that applies a gain
and the one that undoes it each show a huge own error, and the two cancel.
"""

from dataclasses import dataclass

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array
from tracediff.base.metrics import by_channel, energies, remove_gain, snr_db
from tracediff.graph.ops import LINEAR_OPS
from tracediff.measure.paired_traces import PairedTraces
from tracediff.measure.sample_chunk import SampleChunk
from tracediff.measure.setup import ComparisonSetup

_ENOUGH_VALUES, _ENOUGH_IN_CHANNEL = 1 << 18, 256


@dataclass(frozen=True)
class _Trial:
    """The first sample, replayed with the gains of some tensors taken out."""

    own_db: dict[str, float]
    gained: frozenset[str]  # a gain explains their error
    untestable: list[str]  # one value a channel, which any gain fits


def find_rescaled(paired: PairedTraces) -> frozenset[str]:
    """Take out the gains that explain a layer's error, and keep those whose removal helps the layers after."""
    setup, tried = paired.setup, frozenset[str]()
    plain = trial = _look_at_all(paired, _Trial({}, frozenset(), []))
    if sum(snr < thresholds.RESCALED_BELOW_DB for snr in plain.own_db.values()) < 2:
        return frozenset()  # it takes two errors to cancel
    for _ in range(thresholds.LONGEST_RESCALED_CHAIN):
        if trial.gained == tried:
            break
        tried = trial.gained
        trial = _try_without_gains(paired, tried, plain)
    regions = _join_regions(setup, tried)
    undone = frozenset().union(*(r for r in regions if _helps(setup, r, plain, trial, thresholds.CLEAR_DB)))
    if not undone:
        return undone
    # The model was equalized, so milder gains are worth a trial of their own.
    mild: set[str] = set()
    for name in (
        name for name in setup.in_graph_order(trial.untestable) if trial.own_db[name] >= thresholds.POOR_DB
    ):
        is_weighted = any(node.op in LINEAR_OPS for node in setup.nodes(name))
        if is_weighted and not (undone | mild).intersection([name, *setup.sources[name]]):
            mild.add(name)
    last = _try_without_gains(paired, undone | mild, plain)
    return undone | {name for name in mild if _helps(setup, {name}, trial, last, thresholds.CLEAR_DB / 3)}


def look_for_gains(chunk: SampleChunk) -> _Trial:
    topology, own, gained, untestable = chunk.setup.topology, {}, set(), []
    for name in chunk.tensors:
        values = chunk.read_layer(name)
        if values is None or values.replayed is None or values.replayed.dtype.kind != "f":
            continue
        replayed, candidate = (
            _thin(v, topology.channel_axis(name)) for v in (values.replayed, values.candidate)
        )
        own[name] = snr_db(*energies(replayed, candidate))
        is_input_or_output = name in topology.inputs + topology.outputs
        if own[name] >= thresholds.RESCALED_BELOW_DB or is_input_or_output or not replayed.size:
            continue
        if replayed.size < 4 * replayed.shape[1]:
            untestable.append(name)
            if own[name] >= thresholds.POOR_DB:
                continue  # too mild an error to presume a gain
        if snr_db(*energies(replayed, remove_gain(replayed, candidate, 1))) > own[name] + thresholds.CLEAR_DB:
            gained.add(name)
    return _Trial(own, frozenset(gained), untestable)


def _thin(values: Array, axis: int) -> Array:
    """A few hundred values of each channel show its gain."""
    cube = by_channel(values, axis)
    step = min(values.size // _ENOUGH_VALUES, len(cube) * cube.shape[2] // _ENOUGH_IN_CHANNEL) | 1
    return np.ascontiguousarray(cube[::step] if len(cube) > cube.shape[2] else cube[..., ::step])


def _try_without_gains(paired: PairedTraces, rescaled: frozenset[str], plain: _Trial) -> _Trial:
    """Only the `rescaled` layers and their readers differ from the `plain` trial."""
    changed = rescaled.union(*(paired.setup.readers[name] for name in rescaled))
    return _look_at_all(paired.with_rescaled(rescaled).focus(changed), plain)


def _look_at_all(paired: PairedTraces, known: _Trial) -> _Trial:
    for chunk in paired.setup.chunks:
        found, seen = paired.apply(look_for_gains, chunk, 0), set(chunk)
        untestable = [name for name in known.untestable if name not in seen] + found.untestable
        known = _Trial(known.own_db | found.own_db, known.gained - seen | found.gained, untestable)
    return known


def _helps(setup: ComparisonSetup, region: set[str], before: _Trial, after: _Trial, margin_db: float) -> bool:
    exits = {name for name in before.own_db if region.intersection(setup.sources[name])} - region
    changes = {name: after.own_db[name] - before.own_db[name] for name in exits & after.own_db.keys()}
    # A fault in the layer that undoes the gain limits how much better that layer can get.
    is_proven = region.isdisjoint(before.untestable + after.untestable)
    faulty = {name for name in changes if is_proven and after.own_db[name] < thresholds.BROKEN_LAYER_DB}
    is_better = any(change > margin_db / (3 if name in faulty else 1) for name, change in changes.items())
    return is_better and min(changes.values()) > -margin_db


def _join_regions(setup: ComparisonSetup, rescaled: frozenset[str]) -> list[set[str]]:
    regions: list[set[str]] = []
    for name in setup.in_graph_order(rescaled):
        joined = [region for region in regions if region.intersection(setup.sources[name])]
        regions = [region for region in regions if region not in joined] + [{name}.union(*joined)]
    return regions
