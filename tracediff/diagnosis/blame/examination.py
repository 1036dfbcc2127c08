"""Examine a candidate: each layer's share of the error, the causes of the leading layers, and their groups."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tracediff.backends.float_model import FloatModel
from tracediff.base import thresholds
from tracediff.base.errors import TracediffError, collect_warnings
from tracediff.base.metrics import noise
from tracediff.diagnosis.blame.culprits import Proof, prove_culprits
from tracediff.diagnosis.blame.diagnoses import Diagnoses
from tracediff.diagnosis.blame.groups import SuspectGroup, find_groups
from tracediff.diagnosis.blame.lists import prove_by_list
from tracediff.diagnosis.blame.shares import Impacts, inherited_snr_db, measure_impacts
from tracediff.diagnosis.blame.state import ROUNDED_STATE, explain_state, find_state_layers
from tracediff.diagnosis.blame.trials import Outcome, Trials
from tracediff.diagnosis.causes.catalogue import LayerCause
from tracediff.experiments.candidates import OnnxCandidate
from tracediff.experiments.injection import Injection
from tracediff.experiments.stream import choose_tried_spans
from tracediff.graph.model import Model
from tracediff.graph.ops import TABLE_OPS
from tracediff.measure.paired_traces import PairedTraces
from tracediff.measure.prepare import prepare
from tracediff.measure.stats import ComparisonStats, measure_samples


class SecondPass(NamedTuple):
    """What a later comparison found."""

    impacts: Impacts
    diagnoses: dict[str, LayerCause]


class Examination:
    def __init__(
        self,
        paired: PairedTraces,
        model: FloatModel,
        stats: ComparisonStats,
        least_share: float,
        effort: float = 1,
    ) -> None:
        """Spans with under `least_share` of the error are not split. `effort` multiplies the rations."""
        self._paired, self._model, self._stats = paired, model, stats
        self._work = work = int(estimate_work(model.model, stats) / effort) or 1
        judged = stats.layers.keys() & paired.setup.judge.tensors
        self._values = max((math.prod(stats.layers[name].shape) for name in judged), default=0)
        is_plenty = self._values >= thresholds.PLENTY_OF_VALUES
        most = thresholds.EXAMINED_SAMPLES if is_plenty and effort == 1 else thresholds.MOST_INJECTED_SAMPLES
        self.samples = choose_samples(stats, thresholds.INJECTED_WORK // work, most)
        self._injection, self.impacts = Injection(paired, model, stats, self.samples), Impacts()
        if self._injection.layers and stats.score.snrs:
            runs = np.clip(
                effort * thresholds.SPLITTING_WORK // work // len(self.samples), *thresholds.SPLITTING_RUNS
            )
            self.impacts = measure_impacts(
                self._injection, paired.setup, stats, int(runs), least_share, is_plenty
            )
        if len(paired.setup.chunks) > 1:
            self._injection.release()
        # Not just the worst ones, which may all be silence.
        examined = self.samples[:: math.ceil(len(self.samples) / thresholds.EXAMINED_SAMPLES)]
        self.diagnoses = Diagnoses(paired, model, stats, examined)
        self.groups = find_groups(paired.setup, stats, self.impacts, self.diagnoses)
        self._looks: list[SecondPass] = []

    def prepare_trials(self) -> Trials:
        count = max(thresholds.TRIED_WORK // self._work, thresholds.LEAST_TRIED_VALUES // (self._values or 1))
        samples = choose_samples(self._stats, count, thresholds.MOST_TRIED_SAMPLES)
        if stream := self._paired.sides.stream:
            samples = [
                sample for sample in choose_tried_spans(stream) if sample <= max(self._stats.by_sample)
            ]
        if len(self._paired.setup.chunks) > 1:
            self._paired.release()
        return Trials(self._paired, self._model, self._stats, self._injection, samples)

    def prove(self, trials: Trials) -> Proof:
        candidate, stats = self._paired.sides.candidate_model, self._stats
        is_float = candidate is not None and not candidate.topology.is_quantized
        lossy = len(self.impacts.blames if is_float else stats.lossy_layers)
        wreck = noise(thresholds.WRECKING_IMPACT_DB)
        self._add_state(trials)
        is_chance = self._values * len(stats.by_sample) < thresholds.LEAST_JUDGED_VALUES
        groups = [group for group in self.groups if group.stands_out or group.blame > wreck or not is_chance]
        proof = prove_by_list(groups, trials, lossy, self.impacts.blames)
        proof = proof or prove_culprits(groups, trials, lossy, partial(self._look_again, trials))
        self._admit(proof.groups)
        self._correct(proof.wins)
        return proof

    def _add_state(self, trials: Trials) -> None:
        """No single step shows what rounding the state does to a stream, so a run has to."""
        owners, known = find_state_layers(self._paired), self.diagnoses.found
        if not (owners and trials.can_run):
            return
        faulty = {name for name, own in known.items() if own.cause.code not in ("rounding", "coarse")}
        layers = [
            name
            for name in owners
            if name in self._stats.layers.keys() - faulty and trials.layers.is_quantized(name)
        ]
        outcome = trials.try_in_float(layers) if layers else None
        if not (
            outcome
            and outcome.is_verified
            and outcome.helps
            and outcome.gain_db >= thresholds.NOTABLE_LOSS_DB
        ):
            return
        causes = {
            pair: explain_state(self._paired, *pair, self.samples) for pair in {owners[n] for n in layers}
        }
        known |= {name: causes[owners[name]] for name in layers}
        won = min(1.0, noise(outcome.before.snr_db)) - noise(outcome.after.snr_db)
        blames = dict.fromkeys(layers, won / len(layers))
        self.impacts = replace(self.impacts, blames=self.impacts.blames | blames)
        state = SuspectGroup(
            layers,
            ROUNDED_STATE,
            True,
            list(blames.values()),
            sum(map(self.impacts.shares.__getitem__, layers)),
        )
        self.groups = [state, *(group for group in self.groups if blames.keys().isdisjoint(group.layers))]
        for name in layers:
            self.diagnoses.as_coarse.pop(name, None)

    def _look_again(self, trials: Trials, outcome: Outcome) -> list[SuspectGroup]:
        """Compare once more with the trial's layers in float, since wild values hide the faults that follow them."""
        if not (
            isinstance(trials.candidate, OnnxCandidate) and outcome.is_verified and self._has_wild_values()
        ):
            return []
        # A second look costs as much as the first. For a large model, it is spared where the known errors will do.
        known = sum(blame for name, blame in self.impacts.blames.items() if name not in outcome.tensors)
        is_explained = known >= thresholds.CULPRITS_SHARE * min(1.0, noise(outcome.after.snr_db))
        work = self._work + _count_weights(self._model.model) // 5  # every session packs them again
        if work > thresholds.SECOND_LOOK_WORK and is_explained and self._is_finite():
            left = min(1.0, noise(outcome.after.snr_db))
            return [replace(group, share=min(1.0, group.blame / left)) for group in self.groups]
        self._paired.release()
        try:
            with collect_warnings():  # they would speak of a model that the user never gave
                setup = self._paired.setup
                trace = trials.candidate.trace(outcome.trial.plan)
                sides = replace(self._paired.sides, candidate=trace, candidate_model=trace.onnx_model)
                paired = prepare(sides, setup.judge.choices, like=setup)
                stats = measure_samples(paired, self.samples)
                found = Examination(paired, self._model, stats, thresholds.SECOND_FAULT_SHARE)
        except TracediffError:
            return []
        self._looks.append(SecondPass(found.impacts, found.diagnoses.found | found.diagnoses.as_coarse))
        shared = (group for group in found.groups if self._stats.layers.keys() >= set(group.layers))
        return [replace(group, look=len(self._looks)) for group in shared]

    def _admit(self, groups: list[SuspectGroup]) -> None:
        """For groups that only a later look showed, take the figures and causes of that look."""
        snrs, blames = dict(self.impacts.snrs), dict(self.impacts.blames)
        for group in (group for group in groups if group.look):
            impacts, diagnoses = self._looks[group.look - 1]
            for name in group.layers:
                blames[name], self.diagnoses.found[name] = impacts.blames[name], diagnoses[name]
                snrs |= {name: impacts.snrs[name]} if name in impacts.snrs else {}
                self.diagnoses.as_coarse.pop(name, None)
        self.impacts = replace(self.impacts, snrs=snrs, blames=blames)

    def _correct(self, wins: dict[SuspectGroup, float]) -> None:
        """Where a run won back far less than the injections promised, believe the run."""
        blames = dict(self.impacts.blames)
        floor = thresholds.NEGLIGIBLE_SHARE * noise(self._stats.score.snr_db)
        for group, win in wins.items():
            if (promised := min(1.0, group.blame)) > 2 * (win := max(win, floor)) and not group.look:
                blames |= {name: min(1.0, blames[name]) * win / promised for name in group.layers}
        self.impacts = replace(self.impacts, blames=blames)

    def _has_wild_values(self) -> bool:
        setup, layers = self._paired.setup, self._stats.layers
        lowest = min(inherited_snr_db(setup, self._stats, name) for name in layers)
        return lowest < thresholds.WILD_INPUT_DB or not self._is_finite()

    def _is_finite(self) -> bool:
        return not any(layer.inherits_nan for layer in self._stats.layers.values())


def estimate_work(model: Model, stats: ComparisonStats) -> int:
    """The cost of one run, in values. Experiments are rationed by it and not by time, so that results repeat."""
    return max(1, sum(math.prod(layer.shape) for layer in stats.layers.values()) + _count_weights(model) // 8)


def _count_weights(model: Model) -> int:
    """A run reads only a few rows of a table."""
    read = {name for node in model.topology.nodes if node.op not in TABLE_OPS for name in node.inputs}
    return sum(math.prod(model.stored[name].dims) for name in read & model.stored.keys())


def choose_samples(stats: ComparisonStats, count: int = 1, most: int = 1) -> list[int]:
    """Choose the worst sample, then others spread evenly from worst to best."""
    ordered = sorted(
        stats.by_sample.keys() - stats.untraced, key=lambda n: (stats.by_sample[n].snr_db, n)
    ) or [0]
    indices = np.linspace(0, len(ordered), int(np.clip(count, 1, most)), endpoint=False).astype(int)
    return [ordered[index] for index in dict.fromkeys(indices)]
