"""Find the layers of an export that differ from the module, and run it with each one mended."""

import math
from dataclasses import dataclass
from statistics import median_high

from tracediff.backends.float_model import FloatModel
from tracediff.base import thresholds
from tracediff.base.metrics import SNR_LIMIT_DB, noise
from tracediff.diagnosis.blame.examination import choose_samples, estimate_work
from tracediff.diagnosis.blame.shares import Impacts
from tracediff.diagnosis.blame.trials import Outcome
from tracediff.diagnosis.causes.catalogue import LayerCause, Severity
from tracediff.diagnosis.exported.causes import ExportedLayer, diagnose
from tracediff.diagnosis.ranking import Ranking
from tracediff.diagnosis.wrong_comparison import list_weighted_snrs
from tracediff.experiments.experiment import Experiment
from tracediff.experiments.exported import ExportCandidate, read_results
from tracediff.experiments.plan import Plan
from tracediff.experiments.settings import QuantizerSettings
from tracediff.graph.emulation import uses_float16
from tracediff.measure.paired_traces import PairedTraces
from tracediff.measure.setup import ComparisonSetup
from tracediff.measure.stats import ComparisonStats
from tracediff.pairing.eager.trace import HookedTrace


@dataclass(frozen=True)
class ExportCheck:
    ranking: Ranking
    modules: dict[str, list[str]]  # by tensor, as a user would name them
    is_exact: bool  # the outputs agree as closely as the two sides' precision allows
    wrong: list[str]  # all layers that differ, whether that matters or not
    proof: Outcome | None  # with the module's results at the culprits, if there are any
    sample_count: int
    holds_inputs: bool  # or else the hooks may have seen other inputs than those given


def check_export(
    paired: PairedTraces, trace: HookedTrace, model: FloatModel, stats: ComparisonStats
) -> ExportCheck:
    setup = paired.setup
    own = {name: layer.own_snr_db for name, layer in stats.layers.items() if layer.own_snr_db is not None}
    order = sorted(stats.layers, key=lambda name: own.get(name, math.inf))
    least = thresholds.OK_DB if uses_float16(model.model) else _choose_least_db(setup, stats)
    wrong = [name for name in order if own.get(name, math.inf) < least]
    work = thresholds.INJECTED_WORK // estimate_work(model.model, stats)
    samples = choose_samples(stats, work, thresholds.EXAMINED_SAMPLES)
    modules = {name: trace.list_modules(name) for name in order}
    for name in stats.misshapen:
        resized = trace.find_resized(name)
        modules[name] = [trace.hooks.resized[resized].name] if resized else trace.list_modules(name)
    results = read_results(paired, setup.in_graph_order(wrong[: thresholds.MOST_GROUPED_LAYERS]), samples)
    diagnoses: dict[str, LayerCause] = {}
    for name, by_sample in results.items():
        layer = ExportedLayer(trace, model.model, name, setup.computing_nodes(name), by_sample)
        diagnoses[name], modules[name] = diagnose(layer), layer.modules
    is_half = least < thresholds.NEGLIGIBLE_DB
    is_exact = stats.score.is_surely_sound if is_half else stats.score.snr_db >= thresholds.FLOAT_NOISE_DB
    faulty = [name for name in diagnoses if diagnoses[name].cause.severity is not Severity.HEALTHY]
    impacts, proof = Impacts(), None
    if faulty and not is_exact:
        impacts, proof = _run_trials(
            ExportCandidate(paired, model, results, samples), setup, stats, faulty, samples
        )
    culprits = proof.tensors if proof else []
    order = list(dict.fromkeys([*culprits, *order]))
    return ExportCheck(
        Ranking("blame", order, samples, impacts=impacts, diagnoses=diagnoses, faulty=frozenset(culprits)),
        {name: list(map(trace.name_module, inside)) for name, inside in modules.items()},
        is_exact,
        wrong,
        proof,
        sample_count=len(trace.samples),
        holds_inputs=bool(trace.recording) or set(setup.topology.inputs) <= trace.hooks.owners.keys(),
    )


def _run_trials(
    candidate: ExportCandidate,
    setup: ComparisonSetup,
    stats: ComparisonStats,
    faulty: list[str],
    samples: list[int],
) -> tuple[Impacts, Outcome]:
    """Measure each layer's impact as what is left with all the others mended; then mend the culprits."""
    experiment = Experiment(candidate, candidate.expect, setup.judge, samples)
    alone = {name: experiment.run(Plan.in_float(candidate.layers - {name})) for name in candidate.layers}
    snrs = {name: trial.snr_db for name, trial in alone.items() if trial.score.snrs}
    blames = {name: noise(snrs.get(name, stats.score.snr_db)) for name in faulty}
    floor = min(thresholds.NEGLIGIBLE_SHARE * max(blames.values()), noise(thresholds.NEGLIGIBLE_DB))
    culprits = sorted((name for name in blames if blames[name] >= floor), key=lambda name: -blames[name])
    before, after = experiment.run(Plan()), experiment.run(Plan.in_float(culprits))
    has_run = bool(before.score.snrs and after.score.snrs)
    reason = None if has_run else after.not_run or "No output has the module's shape."
    proof = Outcome("", culprits, QuantizerSettings(setup.topology), after, before, has_run, reason)
    explained = max(0.0, 1 - noise(after.snr_db) / noise(before.snr_db)) if has_run else 1.0
    return Impacts(snrs, blames, noise(stats.score.snr_db), explained), proof


def _choose_least_db(setup: ComparisonSetup, stats: ComparisonStats) -> float:
    """Choose the own SNR of a layer that is right. It is lower where the module ran in 16 bits, or in TF32."""
    usual = median_high(list(list_weighted_snrs(setup, stats).values()) or [SNR_LIMIT_DB])
    if usual < thresholds.HALF_PRECISION_DB:
        return thresholds.NEGLIGIBLE_DB
    return min(thresholds.NEGLIGIBLE_DB, usual - thresholds.WRONG_LAYER_DB)
