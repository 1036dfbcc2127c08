"""Two traces in, a Report out: pair, measure, investigate, decide, report."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from numbers import Integral
from typing import NamedTuple

import numpy as np

from tracediff.base import thresholds
from tracediff.base.errors import (
    TracediffError,
    WarningRecord,
    collect_warnings,
    first_few,
    make_argument_error,
    merge_warnings,
)
from tracediff.base.levels import find_levels
from tracediff.base.metrics import snr_db
from tracediff.diagnosis.build_report import build_report
from tracediff.diagnosis.evidence import Evidence, investigate
from tracediff.diagnosis.result import Boxes, LayerSnapshot, Report
from tracediff.diagnosis.survey import Survey, survey_samples
from tracediff.diagnosis.verdict import Decision, decide
from tracediff.diagnosis.wrong_comparison import warn_of_differences
from tracediff.judging.detections import decode, list_confident
from tracediff.judging.kinds import Choice
from tracediff.judging.user_metric import UserMetric
from tracediff.measure.paired_traces import PairedTraces
from tracediff.measure.prepare import prepare
from tracediff.measure.setup import ComparisonSetup, Sides
from tracediff.measure.stats import ComparisonStats, measure_samples, read_judged
from tracediff.measure.stream import measure_stream


@dataclass(frozen=True)
class CompareOptions:
    fast: bool = False  # accumulated error only
    layers: Sequence[str] = ()  # tensors to keep the values of, besides the leading suspects
    judge: Sequence[Choice] = ()
    tries_remedies: bool = True  # or only ranks the layers and names their causes
    diagnose: int | None = None  # the most samples to trace
    keeps_values: bool = False  # of the leading layers, however large, for a page or a bundle
    metric: UserMetric | None = None
    state: Sequence[str] = ()  # OUT=IN, or "none"
    generate: int | None = None  # the most tokens after each prompt

    def __post_init__(self) -> None:
        if self.diagnose is not None and not (isinstance(self.diagnose, Integral) and self.diagnose > 0):
            raise make_argument_error("diagnose", "a number of samples, 1 or more", self.diagnose)


class ComparisonResult(NamedTuple):
    sides: Sides
    evidence: Evidence
    snapshots: dict[str, LayerSnapshot]
    warnings: Sequence[WarningRecord]
    survey: Survey | None

    @property
    def stats(self) -> ComparisonStats:
        """With the outputs of all samples."""
        return self.survey.complete(self.evidence.stats) if self.survey else self.evidence.stats

    def decide(self) -> Decision:
        decision, labels = decide(self.evidence), self.evidence.labels
        if self.survey and self.survey.failures and decision.verdict.status == "ok":
            decision = decide(replace(self.evidence, stats=self.stats))  # the traced samples missed the loss
        return (
            decision._replace(verdict=self.survey.restate(decision.verdict, labels))
            if self.survey
            else decision
        )


def compare_traces(sides: Sides, options: CompareOptions, earlier: Sequence[WarningRecord] = ()) -> Report:
    """`earlier` are the warnings from opening the sides."""
    found = examine(sides, options, earlier)
    return build_report(
        sides, replace(found.evidence, stats=found.stats), found.decide(), found.snapshots, found.warnings
    )


@np.errstate(all="ignore")  # NaN and infinity are findings here, not accidents
def examine(sides: Sides, options: CompareOptions, earlier: Sequence[WarningRecord]) -> ComparisonResult:
    with collect_warnings() as warnings:
        paired = prepare(sides, options.judge, metric=options.metric)
        _check_paired(options.layers, paired.setup)
        survey = None if sides.stream else survey_samples(paired, options.diagnose)
        stats = measure_samples(paired, survey.traced if survey else range(len(sides.reference.samples)))
        if survey and not survey.failures:
            stats = survey.complete(stats)
        _check_comparable(stats)
        if sides.stream:
            stats = stats.with_stream(measure_stream(paired, sides.stream))
        warn_of_differences(sides.reference, sides.candidate, same_inputs=not paired.setup.raw_inputs)
        known = merge_warnings(
            sides.reference.info.warnings, sides.candidate.info.warnings, earlier, warnings
        )
        evidence = investigate(paired, stats, options.fast, options.tries_remedies, known)
        snapshots = _take_snapshots(paired, evidence, options)
        if options.keeps_values:
            evidence = replace(evidence, boxes=_find_boxes(paired, evidence.ranking.samples[0]))
    return ComparisonResult(sides, evidence, snapshots, [*earlier, *warnings], survey)


def _check_paired(tensors: Sequence[str], setup: ComparisonSetup) -> None:
    for name in tensors:
        if name not in setup.pairs:
            nearest = first_few(get_close_matches(name, setup.pairs, 3) or setup.pairs)
            raise TracediffError(f"{name!r} is not a paired tensor. The nearest are {nearest}.")


def _check_comparable(stats: ComparisonStats) -> None:
    if not (stats.layers or stats.misshapen):
        raise TracediffError(
            "No paired tensor holds numbers, and text, sequences and maps are not measured. Read them with dump."
        )
    if not stats.layers:
        found = first_few(f"{name} is {shapes}" for name, shapes in stats.misshapen.items())
        raise TracediffError(
            f"No paired tensors hold numbers of the same shape ({found}). Give both sides the same inputs."
        )


def _find_boxes(paired: PairedTraces, sample: int) -> Boxes | None:
    for head in (head for head in paired.setup.judge.heads if not head.map_axes):
        chunk = paired.read_judged()(sample)
        judged = read_judged(paired, chunk, ({}, {}))
        if both := decode({name: judged[name] for name in head.outputs if name in judged}, head.is_final):
            return Boxes(
                head.outputs[0], [list_confident(side, head.is_final) for side in both], chunk.feed()
            )
    return None


def _take_snapshots(
    paired: PairedTraces, evidence: Evidence, options: CompareOptions
) -> dict[str, LayerSnapshot]:
    ranking, kept, snapshots = evidence.ranking, evidence.ranking.values, {}
    leading = (
        [] if options.fast else ranking.order[: thresholds.LEADING_LAYERS // (1 if ranking.diagnoses else 2)]
    )
    if options.keeps_values:  # a page plots every culprit
        leading += [name for name in ranking.order if name in ranking.proof.layers][
            : thresholds.PLOTTED_CULPRITS
        ]
    is_wanted = options.keeps_values or not paired.setup.chunks[1:]
    wanted = dict.fromkeys([*(name for name in leading if name in kept or is_wanted), *options.layers])
    focused, kept = paired.focus(wanted.keys() - kept.keys()), dict(kept)
    for name in paired.setup.in_graph_order(wanted.keys() - kept.keys()):
        if values := focused.read(name, ranking.samples[0]):
            kept[name] = values.spooled(paired.spool)
    for name in wanted:
        if (values := kept.get(name)) and name in evidence.stats.layers:
            sums = evidence.stats.layers[name].reported
            channels = np.array(list(map(snr_db, sums.channel_signal, sums.channel_error)))
            levels = find_levels(values.candidate, paired.declared_params(name))
            snapshots[name] = LayerSnapshot(
                values, levels, paired.setup.channel_axis(name, values.reference), channels
            )
    return snapshots
