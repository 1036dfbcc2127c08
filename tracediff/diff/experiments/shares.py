"""Give every layer its share of the outputs' error: inject whole stretches, and split those that matter."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tracediff import thresholds
from tracediff.diff.experiments.injection import Injection
from tracediff.diff.measure import ComparisonStats
from tracediff.diff.setup import ComparisonSetup
from tracediff.judging.score import Score, pool
from tracediff.numerics.metrics import SNR_LIMIT_DB, noise, snr_db
from tracediff.support.progress import track


@dataclass(frozen=True)
class Impacts:
    """Noise is error energy as a share of the outputs' signal."""

    snrs: dict[str, float] = field(
        default_factory=dict
    )  # of the outputs, for each layer that was injected alone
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
    injection: Injection, setup: ComparisonSetup, stats: ComparisonStats, most_runs: int, least_share: float
) -> Impacts:
    """A stretch with under `least_share` of the error is not split."""
    observed = pool(stats.by_sample[sample] for sample in injection.samples)
    # A detection at the threshold flips on any error, so counts are used only where no SNR shows the loss.
    by_count = Score(observed.energies).snr_db >= thresholds.OK_DB
    sizes, snrs = _measure_own_noise(stats, injection.layers), dict[str, float]()
    parts = {name: find_own_part(setup, stats, name) for name in injection.layers}
    stretches: dict[tuple[str, ...], float] = {}  # each with its noise

    def read(score: Score) -> float:
        return (score if by_count else Score(score.energies)).snr_db

    def measure(layers: Sequence[str]) -> float:
        if not (scores := injection.run(layers)):
            return 1.0 if layers[1:] else 0.0  # the run failed, so split until it is known where
        snr = read(pool(scores.values()))
        snrs.update({} if layers[1:] else {layers[0]: snr})
        return noise(snr)

    def blame() -> dict[str, float]:
        """Within a stretch, own error is the best guess."""
        totals = {layers: sum(map(sizes.__getitem__, layers)) for layers in stretches}
        noises = {
            name: loss * sizes[name] / totals[layers] for layers, loss in stretches.items() for name in layers
        }
        return {
            name: loss if parts[name] == 1 else min(loss, 1.0) * parts[name] for name, loss in noises.items()
        }

    damage, together = min(1.0, noise(read(observed))), measure(injection.layers)
    suspects = _list_suspects(setup, stats, sizes)[: thresholds.LEADING_LAYERS]
    first = [
        *((name,) for name in suspects),
        tuple(name for name in injection.layers if name not in suspects),
    ]
    stretches |= {layers: measure(layers) for layers in track(first, "Measuring impact") if layers}
    floor, worst_alone = least_share * damage, max(stretches[name,] for name in suspects)
    if worst_alone > thresholds.CULPRITS_SHARE * min(
        1.0, together
    ):  # then only a second fault is worth a search
        floor = max(
            floor, min(thresholds.NOTABLE_SHARE / 2 * worst_alone, noise(thresholds.WRECKING_IMPACT_DB))
        )
    for _ in track(range(most_runs // 2), "Splitting stretches"):
        weights = {
            layers: loss * max(map(parts.__getitem__, layers))
            for layers, loss in stretches.items()
            if layers[1:]
        }
        if max(weights.values(), default=0) < floor:
            break
        del stretches[worst := max(weights, key=weights.__getitem__)]
        stretches |= {half: measure(half) for half in (worst[: len(worst) // 2], worst[len(worst) // 2 :])}
    for _ in range(thresholds.LEADING_LAYERS):  # so that the leading figures are measured, and not guessed
        blames = blame()
        leading = sorted(blames, key=lambda name: -blames[name])[: thresholds.LEADING_LAYERS]
        if not (name := next((name for name in leading if (name,) not in stretches), None)):
            break
        layers = next(layers for layers in stretches if name in layers)
        whole, stretches[name,], rest = (
            stretches.pop(layers),
            measure([name]),
            tuple(n for n in layers if n != name),
        )
        stretches[rest] = max(0.0, whole - stretches[name,]) if rest[1:] else measure(rest)
    # In a stretch too slight to split, errors that add in step would otherwise lift guesses above measured layers.
    blames = blame()
    least = min(heapq.nlargest(thresholds.LEADING_LAYERS, map(blames.__getitem__, snrs)), default=0) * 0.99
    slight = (name for layers, loss in stretches.items() if layers[1:] and loss < floor for name in layers)
    return Impacts(
        snrs,
        blames | {name: min(blames[name], least) for name in slight},
        together,
        min(1.0, together / damage),
    )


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
