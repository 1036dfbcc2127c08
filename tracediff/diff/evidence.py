"""Gather the evidence for a verdict: the ranking with its causes, and what is wrong with inputs or calibration."""

from collections.abc import Sequence
from dataclasses import dataclass

from tracediff import thresholds
from tracediff.diff.calibration import find_calibration_mismatch
from tracediff.diff.input_mismatch import InputMismatch, find_input_mismatch
from tracediff.diff.measure import ComparisonStats
from tracediff.diff.paired_traces import PairedTraces
from tracediff.diff.ranking import Ranking, rank_by_blame, rank_by_drop, rank_by_snr
from tracediff.diff.setup import ComparisonSetup
from tracediff.diff.wrong_comparison import WrongComparison, find_wrong_comparison, list_remarks
from tracediff.errors import TracediffError, WarningRecord, pluralize, warn


@dataclass(frozen=True)
class Evidence:
    """Plain data. Nothing that follows it reads a tensor or runs a model."""

    setup: ComparisonSetup
    stats: ComparisonStats
    ranking: Ranking
    labels: list[str]  # of the samples
    guesses: tuple[str, ...]  # what had to be guessed about the candidate's dump
    has_float_model: bool
    input_mismatch: InputMismatch | None
    calibration_mismatch: str | None
    mistake: WrongComparison | None  # in the comparison itself
    remarks: tuple[str, ...]  # sentences on how the sides were run, for any verdict


def investigate(
    paired: PairedTraces, stats: ComparisonStats, fast: bool, warnings: Sequence[WarningRecord]
) -> Evidence:
    sides, ranking = paired.sides, rank_by_snr(stats) if fast else _rank(paired, stats)
    mismatch = find_input_mismatch(paired, stats, ranking.samples[0])
    if mismatch and ranking.is_minor(mismatch.tensor):
        mismatch = None
    if mismatch:
        ranking = ranking.with_first(mismatch.tensor, mismatch.diagnosis)
    has_loss = stats.score.snr_db < thresholds.SURELY_OK_DB or not stats.score.agrees
    calibration = (
        find_calibration_mismatch(paired, ranking.samples[-1])
        if has_loss and ranking.method == "blame"
        else None
    )
    guesses, has_model = sides.candidate.info.guesses, sides.float_model is not None
    return Evidence(
        paired.setup,
        stats,
        ranking,
        sides.reference.samples,
        guesses,
        has_model,
        mismatch,
        calibration,
        find_wrong_comparison(paired, stats, ranking, warnings),
        tuple(list_remarks(sides, stats, warnings)),
    )


def _rank(paired: PairedTraces, stats: ComparisonStats) -> Ranking:
    if stats.not_replayed:
        first = paired.setup.in_graph_order(stats.not_replayed)[0]
        warn(
            "no-replay",
            f"{pluralize(len(stats.not_replayed), 'layer')} could not be replayed on the candidate's values in some "
            f"sample, first {first}. {stats.not_replayed[first]}",
        )
    if paired.float_model is None:
        warn(
            "no-float-model",
            "With no float model to replay, layers are ranked by the drop in SNR across each. That is weaker, "
            "and gives no causes. Name the float model with --model.",
        )
        return rank_by_drop(paired.setup, stats)
    try:
        return rank_by_blame(paired, paired.float_model, stats)
    except TracediffError as error:
        warn(
            "no-replay",
            f"The float model does not run here, so layers are ranked by the drop in SNR. {error}",
        )
        return rank_by_drop(paired.setup, stats)
