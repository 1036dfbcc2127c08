"""Gather the evidence for a verdict: the ranking with its causes, and what is wrong with inputs or calibration."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tracediff.base import thresholds
from tracediff.base.errors import TracediffError, WarningRecord, pluralize, warn
from tracediff.diagnosis.causes.layouts import find_swapped_shapes
from tracediff.diagnosis.causes.operators import LayerGraphs
from tracediff.diagnosis.exported.ranking import ExportCheck, check_export
from tracediff.diagnosis.input_mismatch import InputMismatch, find_input_mismatch
from tracediff.diagnosis.loops import LoopEvidence, examine_loops
from tracediff.diagnosis.ranking import Ranking, rank_by_blame, rank_by_drop, rank_by_snr
from tracediff.diagnosis.result import Boxes
from tracediff.diagnosis.wrong_comparison import WrongComparison, find_wrong_comparison, list_remarks
from tracediff.graph.topology import Branch
from tracediff.measure.candidate_layer import CandidateLayer
from tracediff.measure.cpu_run import SplitScore
from tracediff.measure.paired_traces import PairedTraces
from tracediff.measure.setup import ComparisonSetup
from tracediff.measure.stats import ComparisonStats


@dataclass(frozen=True)
class Evidence:
    """Plain data. Nothing that follows it reads a tensor or runs a model."""

    setup: ComparisonSetup
    stats: ComparisonStats
    ranking: Ranking
    labels: list[str]  # of the samples

    has_float_model: bool
    is_dump: bool  # the candidate
    input_mismatch: InputMismatch | None
    mistake: WrongComparison | None  # in the comparison itself
    difference: tuple[str, str] | None  # a layer that cannot be injected, and how its nodes differ
    loops: tuple[LoopEvidence, ...]
    remarks: tuple[str, ...]  # sentences on how the sides were run, for any verdict
    device: str | None  # which ran the candidate
    has_fallback: bool  # the device left some nodes to the CPU
    export: ExportCheck | None  # where the candidate is held against the module that it was made from
    boxes: Boxes | None = field(default=None, kw_only=True)  # for a page
    untaken: tuple[Branch, ...] = field(default=(), kw_only=True)  # by any sample

    @property
    def split(self) -> SplitScore | None:
        """After a mistake in the comparison, the CPU may have been fed something else than the device."""
        split = None if self.input_mismatch or self.mistake else self.stats.split
        return split if split and split.on_cpu.snrs else None


def investigate(
    paired: PairedTraces,
    stats: ComparisonStats,
    fast: bool,
    tries_remedies: bool,
    warnings: Sequence[WarningRecord],
) -> Evidence:
    sides = paired.sides
    hooked, model = sides.hooked, paired.float_model
    export = check_export(paired, hooked, model, stats) if hooked and model else None
    ranking = (
        export.ranking if export else rank_by_snr(stats) if fast else _rank(paired, stats, tries_remedies)
    )
    loops = tuple(examine_loops(paired, stats))
    inside = {name: found for loop in loops if (found := loop.diagnosis) for name in loop.layers}
    ranking = replace(
        ranking, diagnoses=ranking.diagnoses | {n: inside[n] for n in inside.keys() & ranking.diagnoses}
    )
    mismatch = find_input_mismatch(paired, stats, ranking.samples[0])
    if not mismatch and (found := ranking.diagnoses.get(ranking.order[0])) and found.cause.code == "input":
        mismatch = InputMismatch(ranking.order[0], found.cause.meaning, found)
    if mismatch and ranking.is_minor(mismatch.tensor):
        mismatch = None
    misshapen = stats.misshapen.keys() & paired.setup.topology.outputs
    return Evidence(
        paired.setup,
        stats,
        ranking.with_first(mismatch.tensor, mismatch.diagnosis) if mismatch else ranking,
        labels=sides.reference.samples,
        has_float_model=sides.float_model is not None,
        is_dump=bool(sides.candidate.info.aliases),
        input_mismatch=mismatch,
        mistake=find_wrong_comparison(paired, stats, ranking, warnings),
        difference=find_swapped_shapes(paired, misshapen, ranking.samples[0])
        or _find_difference(paired, stats),
        loops=loops,
        remarks=tuple(list_remarks(sides, paired.setup, stats, warnings)),
        device=sides.candidate.info.device,
        has_fallback=bool(sides.candidate.info.runtime.get("cpu_nodes")),
        export=export,
    )


def _find_difference(paired: PairedTraces, stats: ComparisonStats) -> tuple[str, str] | None:
    """An integer or misshapen result has no error to inject, so its layer is read instead."""
    sides = paired.sides
    if not (sides.float_model and sides.candidate_model):
        return None
    integers = {n for n, s in stats.layers.items() if s.dtype.kind != "f" and s.own is not None and s.own[1]}
    for name in paired.setup.in_graph_order({*integers, *stats.misshapen})[: thresholds.LEADING_LAYERS]:
        own = CandidateLayer(paired, sides.float_model, sides.candidate_model, name)
        if cause := LayerGraphs(own, sides.candidate, 0).describe_any():
            return name, cause.meaning
    return None


def _rank(paired: PairedTraces, stats: ComparisonStats, tries_remedies: bool) -> Ranking:
    if stats.not_replayed:
        first = paired.setup.in_graph_order(stats.not_replayed)[0]
        warn(
            "no-replay",
            f"{pluralize(len(stats.not_replayed), 'layer')} could not be run in float on the candidate's values in "
            f"some sample, first {first}. Their own error is unknown there. {stats.not_replayed[first]}",
        )
    if paired.float_model is None:
        warn(
            "no-float-model",
            "With no float model to replay, layers are ranked by the drop in SNR across each. That is weaker, "
            "and gives no causes. Name the float model with --model.",
        )
        return rank_by_drop(paired.setup, stats)
    try:
        return rank_by_blame(paired, paired.float_model, stats, tries_remedies)
    except TracediffError as error:
        warn(
            "no-replay",
            f"The float model does not run here, so layers are ranked by the drop in SNR. {error}",
        )
        return rank_by_drop(paired.setup, stats)
