"""Two traces in, a Report out: pair, measure, investigate, decide, report."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np

from tracediff import thresholds
from tracediff.diff.build_report import build_report
from tracediff.diff.evidence import Evidence, investigate
from tracediff.diff.measure import ComparisonStats, measure_samples
from tracediff.diff.paired_traces import PairedTraces
from tracediff.diff.prepare import prepare
from tracediff.diff.provenance import warn_of_differences
from tracediff.diff.result import LayerSnapshot, Report
from tracediff.diff.setup import ComparisonSetup, Sides
from tracediff.diff.verdict import decide
from tracediff.errors import TracediffError, WarningRecord, collect_warnings, first_few, merge_warnings
from tracediff.judging.kinds import Choice
from tracediff.numerics.levels import find_levels
from tracediff.numerics.metrics import snr_db


@dataclass(frozen=True)
class CompareOptions:
    fast: bool = False  # accumulated error only
    layers: Sequence[str] = ()  # tensors to keep the values of, besides the leading suspects
    judge: Sequence[Choice] = ()
    tries_remedies: bool = True  # or only ranks the layers and names their causes


class Examined(NamedTuple):
    sides: Sides
    evidence: Evidence
    snapshots: dict[str, LayerSnapshot]
    warnings: Sequence[WarningRecord]


def compare_traces(sides: Sides, options: CompareOptions, earlier: Sequence[WarningRecord] = ()) -> Report:
    """`earlier` are the warnings from opening the sides."""
    found = examine(sides, options, earlier)
    return build_report(sides, found.evidence, decide(found.evidence), found.snapshots, found.warnings)


@np.errstate(all="ignore")  # NaN and infinity are findings here, not accidents
def examine(sides: Sides, options: CompareOptions, earlier: Sequence[WarningRecord]) -> Examined:
    with collect_warnings() as warnings:
        paired = prepare(sides, options.judge)
        _check_paired(options.layers, paired.setup)
        stats = measure_samples(paired, range(len(sides.reference.samples)))
        _check_comparable(stats)
        warn_of_differences(sides.reference, sides.candidate, same_inputs=not paired.setup.raw_inputs)
        known = merge_warnings(
            sides.reference.info.warnings, sides.candidate.info.warnings, earlier, warnings
        )
        evidence = investigate(paired, stats, options.fast, options.tries_remedies, known)
        snapshots = _take_snapshots(paired, evidence, options)
    return Examined(sides, evidence, snapshots, [*earlier, *warnings])


def _check_paired(tensors: Sequence[str], setup: ComparisonSetup) -> None:
    for name in tensors:
        if name not in setup.pairs:
            nearest = first_few(get_close_matches(name, setup.pairs, 3) or setup.pairs)
            raise TracediffError(f"{name!r} is not a paired tensor. The nearest are {nearest}.")


def _check_comparable(stats: ComparisonStats) -> None:
    if not stats.layers:
        found = first_few(f"{name} is {shapes}" for name, shapes in stats.misshapen.items())
        raise TracediffError(
            f"No paired tensors hold numbers of the same shape ({found}). Give both sides the same inputs."
        )


def _take_snapshots(
    paired: PairedTraces, evidence: Evidence, options: CompareOptions
) -> dict[str, LayerSnapshot]:
    ranking, kept, snapshots = evidence.ranking, evidence.ranking.values, {}
    leading = [] if options.fast else ranking.order[: len(kept) or thresholds.LEADING_LAYERS // 2]
    for name in dict.fromkeys([*leading, *options.layers]):
        values = kept.get(name) or paired.read(name, ranking.samples[0])
        if values and name in evidence.stats.layers:
            sums = evidence.stats.layers[name].accumulated
            channels = np.array(list(map(snr_db, sums.channel_signal, sums.channel_error)))
            levels = find_levels(values.candidate, paired.declared_params(name))
            snapshots[name] = LayerSnapshot(
                values, levels, paired.setup.channel_axis(name, values.reference), channels
            )
    return snapshots
