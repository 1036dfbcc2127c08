"""Find gains per channel that a later layer undoes.

Equalization and BatchNorm folding rescale channels under unchanged names. The layer that applies a gain
and the one that undoes it each show a huge own error, and the two cancel.
"""

from tracediff.diff.bench import Bench
from tracediff.diff.replay import without_gain
from tracediff.metrics import by_channel, energies, snr_db

_SUSPICIOUS_DB = 30.0
_CLEAR_GAIN_DB = 6.0
_LONGEST_CHAIN = 8


def find_rescaled(bench: Bench) -> frozenset[str]:
    """Take out the gains that explain a layer's error; keep those whose removal helps the layers after."""
    plain, suspects = _probe(bench)
    readers = [name for name in plain if suspects.intersection(bench.sources[name])]
    if not any(plain[name] < _SUSPICIOUS_DB for name in readers):
        return frozenset()
    for _ in range(_LONGEST_CHAIN):
        bench.rescaled = suspects
        restored, suspects = _probe(bench)
        if suspects == bench.rescaled:
            break
    undone: set[str] = set()
    for region in _regions(bench):
        exits = [name for name in plain if name not in region and region.intersection(bench.sources[name])]
        change = [restored.get(name, plain[name]) - plain[name] for name in exits]
        if change and max(change) > _CLEAR_GAIN_DB and min(change) > -_CLEAR_GAIN_DB:
            undone |= region
    return frozenset(undone)


def _probe(bench: Bench) -> tuple[dict[str, float], frozenset[str]]:
    """On the first sample: each layer's own SNR, and the layers whose error a gain explains."""
    own, gained = {}, set()
    for name in bench.pairs:
        view = bench.view(name, 0)
        if view is None or view.expected is None or view.expected.dtype.kind != "f":
            continue
        own[name] = snr_db(*energies(view.expected, view.candidate))
        is_end = name in bench.topology.outputs or name in bench.topology.inputs
        if own[name] >= _SUSPICIOUS_DB or is_end or not view.expected.size:
            continue
        axis = bench.topology.channel_axis(name)
        fitted = snr_db(*energies(view.expected, without_gain(view.expected, view.candidate, axis)))
        per_channel = view.expected.size / by_channel(view.expected, axis).shape[1]
        # Any one value per channel is "explained" by a gain, so there the error has to be large as well.
        if fitted > own[name] + _CLEAR_GAIN_DB and (per_channel >= 4 or own[name] < 20):
            gained.add(name)
    return own, frozenset(gained)


def _regions(bench: Bench) -> list[set[str]]:
    regions: list[set[str]] = []
    for name in bench.in_graph_order(bench.rescaled):
        joined = [region for region in regions if region.intersection(bench.sources[name])]
        regions = [region for region in regions if region not in joined] + [{name}.union(*joined)]
    return regions
