"""Find the layers of an export that differ from the module, and run it with each one mended."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from statistics import median_high

import numpy as np

from tracediff.backends.float_model import FloatModel, Injector
from tracediff.base import thresholds
from tracediff.base.arrays import Tensors
from tracediff.base.errors import TracediffError
from tracediff.base.metrics import SNR_LIMIT_DB, noise
from tracediff.diagnosis.blame.examination import choose_samples, estimate_work
from tracediff.diagnosis.blame.shares import Impacts
from tracediff.diagnosis.causes.catalogue import Diagnosis, Severity
from tracediff.diagnosis.exported.causes import ExportedLayer, diagnose
from tracediff.diagnosis.ranking import Ranking
from tracediff.graph.float16 import uses_float16
from tracediff.judging.padding import find_padding
from tracediff.judging.score import Score, pool
from tracediff.measure.paired_traces import PairedTraces
from tracediff.measure.setup import ComparisonSetup
from tracediff.measure.stats import ComparisonStats
from tracediff.pairing.eager.trace import HookedTrace


@dataclass(frozen=True)
class ExportCheck:
    ranking: Ranking
    modules: dict[str, list[str]]  # by tensor, as a user would name them
    is_exact: bool  # the outputs agree as closely as the two sides' precision allows
    culprits: list[str]
    wrong: list[str]  # all layers that differ, whether that matters or not
    proof: tuple[Score, Score, int] | None  # as it is, and with the culprits mended; on so many samples
    holds_inputs: bool  # or else the hooks may have seen other inputs than those given


def check_export(
    paired: PairedTraces, trace: HookedTrace, model: FloatModel, stats: ComparisonStats
) -> ExportCheck:
    setup = paired.setup
    own = {name: layer.own_snr_db for name, layer in stats.layers.items()}
    order = sorted(own, key=lambda name: SNR_LIMIT_DB + 1 if own[name] is None else own[name] or 0.0)
    least = thresholds.OK_DB if uses_float16(model.model) else _choose_least_db(setup, own)
    wrong = [name for name in order if (snr := own[name]) is not None and snr < least]
    work = thresholds.INJECTED_WORK // estimate_work(model.model, stats)
    samples = choose_samples(stats, work, thresholds.EXAMINED_SAMPLES)
    modules = {name: trace.list_modules(name) for name in order}
    for name in stats.misshapen:
        resized = trace.find_resized(name)
        modules[name] = [trace.hooks.resized[resized].name] if resized else trace.list_modules(name)
    diagnoses: dict[str, Diagnosis] = {}
    examined = setup.in_graph_order(wrong[: thresholds.MOST_GROUPED_LAYERS])
    results: dict[str, dict[int, tuple[np.ndarray, np.ndarray]]] = {name: {} for name in examined}
    for sample in samples:
        for name in examined:
            if (values := paired.read(name, sample)) and values.replayed is not None:
                results[name][sample] = values.replayed.copy(), values.unscaled.copy()
    for name in filter(results.__getitem__, examined):
        layer = ExportedLayer(trace, model.model, name, setup.computing_nodes(name), results[name])
        diagnoses[name], modules[name] = diagnose(layer), layer.modules
    is_half = least < thresholds.NEGLIGIBLE_DB
    is_exact = stats.score.is_surely_sound if is_half else stats.score.snr_db >= thresholds.FLOAT_NOISE_DB
    faulty = [name for name, found in diagnoses.items() if found.cause.severity is not Severity.HEALTHY]
    impacts, culprits, proof = Impacts(), [], None
    if faulty and not is_exact:
        mender = _Mender(paired, model, results, samples)
        # A layer's impact is what is left when all the others are mended.
        snrs = {name: score.snr_db for name in mender.layers if (score := mender.run(mender.layers - {name}))}
        blames = {name: noise(snrs.get(name, stats.score.snr_db)) for name in faulty}
        floor = min(thresholds.NEGLIGIBLE_SHARE * max(blames.values()), noise(thresholds.NEGLIGIBLE_DB))
        culprits = sorted((name for name in blames if blames[name] >= floor), key=lambda name: -blames[name])
        before, after = mender.run(()), mender.run(culprits)
        proof = (before, after, len(samples)) if before and after and mender.layers >= set(culprits) else None
        left = noise(proof[1].snr_db) / noise(proof[0].snr_db) if proof else 0.0
        impacts = Impacts(snrs, blames, noise(stats.score.snr_db), max(0.0, 1 - left))
    order = list(dict.fromkeys([*culprits, *order]))
    return ExportCheck(
        Ranking("blame", order, samples, impacts=impacts, diagnoses=diagnoses, faulty=frozenset(culprits)),
        {name: list(map(trace.name_module, found)) for name, found in modules.items()},
        is_exact,
        culprits,
        wrong,
        proof,
        holds_inputs=bool(trace.recording) or set(setup.topology.inputs) <= trace.hooks.owners.keys(),
    )


def _choose_least_db(setup: ComparisonSetup, own: dict[str, float | None]) -> float:
    """The own SNR of a layer that is right. It is lower where the module ran in 16 bits, or in a GPU's TF32."""
    weighted = [
        snr
        for name, snr in own.items()
        if snr is not None and any(map(setup.topology.has_weights, setup.nodes(name)))
    ]
    usual = median_high(weighted or [SNR_LIMIT_DB])
    if usual < thresholds.HALF_PRECISION_DB:
        return thresholds.NEGLIGIBLE_DB
    return min(thresholds.NEGLIGIBLE_DB, usual - thresholds.WRONG_LAYER_DB)


class _Mender:
    """Runs the export with some layers' own errors taken off, and scores it against the module."""

    def __init__(
        self,
        paired: PairedTraces,
        model: FloatModel,
        results: dict[str, dict[int, tuple[np.ndarray, np.ndarray]]],
        samples: list[int],
    ) -> None:
        setup, self._judge = paired.setup, paired.setup.judge
        self._corrections: dict[int, Tensors] = {sample: {} for sample in samples}
        for name, by_sample in results.items():
            if all(got.dtype.kind == "f" and not np.isnan(got).any() for _, got in by_sample.values()):
                for sample, (wanted, got) in by_sample.items():
                    self._corrections[sample][name] = np.where(wanted == got, 0, wanted - got).astype(
                        got.dtype
                    )
        types = {name: values.dtype for held in self._corrections.values() for name, values in held.items()}
        self.layers = set(types)
        self._injector = Injector(model, [types], types, self._judge.tensors)
        judged = {name: setup.pairs[name].reference_tensor for name in setup.judged_tensors}
        read = paired.sides.reference.reader(list(judged.values()))
        self._samples = {}
        for sample in samples:
            feed, values = paired.feed(sample), read(sample)
            outputs = {name: values[own] for name, own in judged.items()}
            self._samples[sample] = self._injector.run_exact(feed), outputs, find_padding(feed)

    def run(self, layers: Collection[str]) -> Score | None:
        with suppress(TracediffError):  # the changed values drove an index or a shape out of range
            scores = []
            for sample, (plain, wanted, padding) in self._samples.items():
                changes = {
                    name: values.view for name, values in self._corrections[sample].items() if name in layers
                }
                got = self._injector.run_with_errors(plain, changes)
                alike = {
                    name: got[name]
                    for name in wanted
                    if name in got and got[name].shape == wanted[name].shape
                }
                scores.append(self._judge.score(wanted, alike, padding))
            return score if (score := pool(scores)).snrs else None
        return None
