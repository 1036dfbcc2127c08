"""Give every layer its share of the outputs' error: inject whole spans, and split those that matter."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tracediff.base import thresholds
from tracediff.base.metrics import SNR_LIMIT_DB, noise, snr_db
from tracediff.base.progress import announce, track
from tracediff.experiments.injection import Injection
from tracediff.judging.score import Score, pool
from tracediff.measure.setup import ComparisonSetup
from tracediff.measure.stats import ComparisonStats


@dataclass(frozen=True)
class Impacts:
    """Noise is error energy as a share of the outputs' signal."""

    # Of the outputs, for each layer that was injected alone.
    snrs: dict[str, float] = field(default_factory=dict)
    blames: dict[str, float] = field(default_factory=dict)  # every layer's noise, less what it inherited
    together: float = 0.0  # the noise of all layers at once
    explained: float = 0.0  # that, as a share of the candidate's real noise

    @cached_property
    def shares(self) -> dict[str, float]:
        return {name: self.explained * _cap(blame) / self._total for name, blame in self.blames.items()}

    @property
    def adds_up(self) -> bool:
        return _cap(self.together) / 2 <= self._total <= 2 * _cap(self.together)

    @cached_property
    def _total(self) -> float:
        return sum(map(_cap, self.blames.values())) or 1.0


def _cap(blame: float) -> float:
    """Beyond this an output is no more ruined, and one NaN would leave no share to any other fault."""
    return min(blame, noise(-thresholds.UNRELATED_DB))


def measure_impacts(
    injection: Injection,
    setup: ComparisonSetup,
    stats: ComparisonStats,
    most_runs: int,
    least_share: float,
    is_plenty: bool,
) -> Impacts:
    """A span with under `least_share` of the error is not split. `is_plenty` speaks of the judged values."""
    spans = _Spans(injection, setup, stats)
    adds_up = is_plenty and len(stats.score.energies) == 1  # of several figures, only the worst shows
    damage, together = min(1.0, spans.observed), spans.measure(injection.layers)
    suspects = _list_suspects(setup, stats, spans.own_noises)[: thresholds.LEADING_LAYERS]
    for name in track(suspects, "Measuring impact"):
        spans.add([name])
    floor, worst_alone = least_share * damage, max(spans.noises.values())
    if worst_alone > thresholds.CULPRITS_SHARE * min(1.0, together):  # only a second fault is worth a search
        second = min(thresholds.SECOND_FAULT_SHARE * worst_alone, noise(thresholds.WRECKING_IMPACT_DB))
        floor = max(floor, second)
    spans.add([name for name in injection.layers if name not in suspects])
    for step in range(thresholds.SPLITTING_RUNS[1] // 2):
        announce("Narrowing it down", step)
        # Beyond the ration, only a span that could hide a culprit is split.
        least = floor if step < most_runs // 2 else max(floor, thresholds.DOMINANT_SHARE * min(1.0, together))
        if not spans.split_worst(least, adds_up):
            break
    for _ in range(thresholds.LEADING_LAYERS):
        spans.single_out_leader()
    return Impacts(spans.snrs, spans.settle_blames(floor), together, min(1.0, together / damage))


class _Spans:
    """Runs of layers, each with the noise that its errors give together."""

    def __init__(self, injection: Injection, setup: ComparisonSetup, stats: ComparisonStats) -> None:
        observed = pool(stats.by_sample[sample] for sample in injection.samples)
        # A detection at the threshold flips on any error, so counts are used only where no SNR shows the loss.
        self._by_count = replace(observed, agreements={}).snr_db >= thresholds.OK_DB
        self._injection, self.observed = injection, noise(self._read(observed))
        self._parts = {name: find_own_part(setup, stats, name) for name in injection.layers}
        self.own_noises = _measure_own_noise(stats, injection.layers)
        self.noises: dict[tuple[str, ...], float] = {}
        self.snrs: dict[str, float] = {}  # of the layers that were injected alone

    def measure(self, layers: Sequence[str]) -> float:
        if not (scores := self._injection.score(layers)):
            return 1.0 if len(layers) > 1 else 0.0  # the run failed, so split until it is known where
        snr = self._read(pool(scores.values()))
        if len(layers) == 1:
            self.snrs[layers[0]] = snr
        return noise(snr)

    def add(self, layers: Sequence[str]) -> None:
        if layers:
            self.noises[tuple(layers)] = self.measure(layers)

    def split_worst(self, floor: float, adds_up: bool) -> bool:
        """Halve the span with most noise, unless that is under `floor`.

        Where slight noise `adds_up`, the later half, which runs faster, also tells of the earlier one.
        """
        long = (layers for layers in self.noises if len(layers) > 1)
        weights = {layers: self.noises[layers] * max(map(self._parts.__getitem__, layers)) for layers in long}
        if not weights or weights[worst := max(weights, key=weights.__getitem__)] < floor:
            return False
        whole, first, second = self.noises.pop(worst), worst[: len(worst) // 2], worst[len(worst) // 2 :]
        self.add(second)
        if adds_up and len(first) > 1 and self.noises[second] < whole < noise(thresholds.POOR_DB):
            self.noises[first] = whole - self.noises[second]
        else:
            self.add(first)
        return True

    def single_out_leader(self) -> None:
        """Measure alone the first of the leading layers whose figure is only a guess."""
        blames = self._guess_blames()
        leading = heapq.nlargest(thresholds.LEADING_LAYERS, blames, blames.__getitem__)
        if name := next((name for name in leading if (name,) not in self.noises), None):
            layers = next(layers for layers in self.noises if name in layers)
            whole, rest = self.noises.pop(layers), tuple(other for other in layers if other != name)
            self.add([name])
            self.noises[rest] = max(0.0, whole - self.noises[name,]) if len(rest) > 1 else self.measure(rest)

    def settle_blames(self, floor: float) -> dict[str, float]:
        """Errors that add in step could lift the guesses in a slight span above the layers that were measured."""
        blames = self._guess_blames()
        measured = heapq.nlargest(thresholds.LEADING_LAYERS, map(blames.__getitem__, self.snrs))
        ceiling = 0.99 * min(measured, default=0)
        slight = (
            name
            for layers, loss in self.noises.items()
            if len(layers) > 1 and loss < floor
            for name in layers
        )
        return blames | {name: min(blames[name], ceiling) for name in slight}

    def _guess_blames(self) -> dict[str, float]:
        """Within a span, own error is the best guess."""
        blames = {}
        for layers, loss in self.noises.items():
            total = sum(self.own_noises[name] for name in layers)
            for name in layers:
                blame, part = loss * self.own_noises[name] / total, self._parts[name]
                blames[name] = blame if part == 1 else min(blame, 1.0) * part
        return blames

    def _read(self, score: Score) -> float:
        return (score if self._by_count else replace(score, agreements={})).snr_db


def find_own_part(setup: ComparisonSetup, stats: ComparisonStats, tensor: str) -> float:
    """1, unless wild inputs drove the layer far beyond its usual values.

    Such a layer was never calibrated for them, so it answers only for its part of the error that it passes on.
    """
    layer = stats.layers[tensor]
    if layer.own is None or np.isinf(layer.own[1]) or not layer.counted[1]:
        return 1.0
    is_swollen = layer.own[0] > thresholds.STRETCH * layer.counted[0]
    is_victim = is_swollen and inherited_snr_db(setup, stats, tensor) < thresholds.WILD_INPUT_DB
    part = max(layer.own[1] / layer.counted[1], noise(snr_db(*layer.own_small)))
    return min(0.999, part) if is_victim else 1.0


def inherited_snr_db(setup: ComparisonSetup, stats: ComparisonStats, tensor: str) -> float:
    """The SNR of the layer's worst input."""
    return min(
        (
            inherited_snr_db(setup, stats, name) if name in setup.rescaled else stats.layers[name].snr_db
            for name in setup.sources[tensor]
            if name in stats.layers
        ),
        default=SNR_LIMIT_DB,
    )


def _measure_own_noise(stats: ComparisonStats, layers: list[str]) -> dict[str, float]:
    return {
        name: noise(min(snr_db(max(layer.own[0], layer.counted[0]), layer.own[1]), snr_db(*layer.own_small)))
        for name in layers
        if (layer := stats.layers[name]).own is not None
    }


def _list_suspects(setup: ComparisonSetup, stats: ComparisonStats, sizes: dict[str, float]) -> list[str]:
    """Layers by their own error, taking turns with layers by how much they add to what they inherit."""
    added = {n: size * min(1.0, size / noise(inherited_snr_db(setup, stats, n))) for n, size in sizes.items()}
    rankings = [sorted(scores, key=scores.__getitem__, reverse=True) for scores in (added, sizes)]
    return list(dict.fromkeys(name for turn in zip(*rankings, strict=True) for name in turn))
