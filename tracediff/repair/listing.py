"""Search a toolchain's builds for the shortest list of layers to keep that meets the target."""

import math
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tracediff.backends.ort import OrtTrace
from tracediff.backends.toolchain.builder import Builder, ToolchainOptions
from tracediff.backends.toolchain.jobs import list_kept
from tracediff.backends.toolchain.trace import BuiltTrace
from tracediff.base import thresholds
from tracediff.base.errors import TracediffError, WarningRecord, collect_warnings, merge_warnings, warn
from tracediff.base.schema import pick_fields
from tracediff.diagnosis.ranking import rank_by_blame
from tracediff.diagnosis.toolchain.opening import build_sides, open_float
from tracediff.diagnosis.toolchain.verdict import describe_builds, describe_list, list_limits
from tracediff.experiments.built import BuiltCandidate, BuiltLayers, grow_list, shorten_list
from tracediff.experiments.candidates import open_experiment
from tracediff.experiments.experiment import Trial
from tracediff.experiments.plan import Plan
from tracediff.experiments.settings import QuantizerSettings, settings_from_plan
from tracediff.judging.user_metric import MetricResult
from tracediff.measure.prepare import prepare
from tracediff.measure.stats import measure_samples
from tracediff.repair.goal import RepairOptions
from tracediff.repair.samples import drop_copies, split_samples
from tracediff.sources import OpenOptions


@dataclass(frozen=True)
class BuildFigures:
    """All but `search_snr_db` are on any held-out samples."""

    snr_db: float
    search_snr_db: float
    agreement: float | None
    metric: MetricResult | None

    @classmethod
    def of(cls, searched: Trial, held_out: Trial) -> "BuildFigures":
        return cls(
            held_out.snr_db, searched.snr_db, held_out.score.agreement_value, held_out.score.task_result
        )


@dataclass(frozen=True, kw_only=True)
class ListResult:
    target_snr_db: float | None
    search_samples: list[str]
    held_out_samples: list[str]
    keep: dict[str, list[str]]  # as in keep.json
    before: BuildFigures
    after: BuildFigures
    is_confirmed: bool  # the held-out samples show a gain beyond chance
    builds: int
    takes_lists: bool | None
    notes: list[str]
    warnings: list[WarningRecord]
    settings: QuantizerSettings = field(repr=False)

    @property
    def missed_target(self) -> bool:
        is_lost = self.after.metric is not None and self.after.metric.status != "ok"
        return is_lost or (self.target_snr_db is not None and self.after.snr_db < self.target_snr_db)

    @property
    def basis(self) -> str:
        """The note of an export."""
        how = (
            " It takes no list, so these nodes were cut out and run in float."
            if self.takes_lists is False
            else ""
        )
        return f"Verified by builds of your toolchain.{how}"

    def to_dict(self) -> dict[str, Any]:
        """What `--json` writes."""
        return {
            "schema": 1,
            **pick_fields(
                self, "target_snr_db", "missed_target", "search_samples", "held_out_samples", "keep"
            ),
            **pick_fields(self, "is_confirmed", "builds", "takes_lists"),
            "before": asdict(self.before),
            "after": asdict(self.after),
            "warnings": [asdict(record) for record in self.warnings],
        }


@np.errstate(all="ignore")  # NaN and infinity are findings here, not accidents
def search_list(
    path: Path, toolchain: ToolchainOptions, options: OpenOptions, wanted: RepairOptions
) -> ListResult:
    if wanted.remedy or wanted.max_latency or wanted.max_size:
        raise TracediffError(
            "--plan, --max-latency and --max-size need a model to repair. Leave them out with --toolchain."
        )
    deadline, builder = time.monotonic() + (wanted.time_limit_s or math.inf), Builder(toolchain)
    with collect_warnings() as warnings:
        trace = open_float(path, options, wanted.metric, wanted.state, wanted.generate)
        assert trace.onnx_model
        metric = wanted.metric and wanted.metric.bind(trace.samples, None, None)
        trace = OrtTrace(trace.onnx_model, drop_copies(trace.inputs, trace.given_specs), options.run)
        searched, held_out = split_samples(len(trace.samples))
        paired = prepare(build_sides(trace, builder, options, searched), wanted.judge, metric=metric)
        built, builder.deadline = paired.sides.candidate, deadline
        assert isinstance(built, BuiltTrace) and paired.float_model
        layers = BuiltLayers(paired, built.jobs.model, searched)
        experiment = open_experiment(paired, candidate := BuiltCandidate(layers, built), searched)
        target = (
            thresholds.SURELY_OK_DB if wanted.target_snr_db is None and not metric else wanted.target_snr_db
        )
        goal, best = RepairOptions(target), (start := experiment.measure(Plan()))
        if not goal.is_met(start):
            stats = measure_samples(paired, built.traced_samples)
            ranking = rank_by_blame(paired, paired.float_model, stats, tries_remedies=False)
            order, percent = list(filter(layers.is_quantized, ranking.order)), wanted.max_float_percent
            most = len(order) if percent is None else int(len(order) * percent / 100)
            best = grow_list(experiment, layers, order, start, goal.is_met, most)
            best = shorten_list(experiment, order, best, goal.is_met)
        # Every build ran the held-out samples too. They choose nothing, and can only reject the list.
        proof = open_experiment(paired, candidate, held_out or searched)
        before, after = proof.measure(Plan()), proof.measure(best.plan)
        if after.gain_db(before) < 0 or after.is_worse_than(before):
            warn("list-rejected", f"The best list was worse on the held-out samples: {after.snr_db:.1f} dB.")
            best, after = start, before
    settings = settings_from_plan(layers, best.plan)
    return ListResult(
        target_snr_db=wanted.target_snr_db,
        search_samples=[trace.samples[sample] for sample in searched],
        held_out_samples=[trace.samples[sample] for sample in held_out],
        keep=list_kept(settings.float_nodes),
        before=BuildFigures.of(start, before),
        after=BuildFigures.of(best, after),
        is_confirmed=bool(held_out and best.plan) and after.beats(before, 0),
        builds=builder.count,
        takes_lists=built.takes_lists,
        notes=[describe_list(built, settings.float_nodes), describe_builds(built)],
        warnings=list(
            merge_warnings(
                trace.info.warnings, built.info.warnings, warnings, list_limits(built, settings.float_nodes)
            )
        ),
        settings=settings,
    )
