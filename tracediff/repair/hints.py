"""Ask `compare` about the model so far: its faults, the culprits that a run proves, and each layer's blame."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import numpy as np

from tracediff.backends.ort import OrtTrace
from tracediff.base import thresholds
from tracediff.base.errors import collect_warnings
from tracediff.diagnosis.blame.examination import Examination, estimate_work
from tracediff.diagnosis.blame.groups import SuspectGroup
from tracediff.experiments.building import build_model
from tracediff.experiments.layers import Layers
from tracediff.experiments.onnx_layers import OnnxLayers
from tracediff.experiments.plan import Gain, Plan
from tracediff.measure.prepare import prepare
from tracediff.measure.stats import measure_samples

_LEAST_SAMPLES = 2
_EFFORT = 2.5  # a repair rests on the whole ranking, and a report on its head


@dataclass(frozen=True)
class RepairHints:
    """Layers are those of the first comparison. A repair changes what the runtime fuses, and so what is paired."""

    suspects: list[SuspectGroup]
    culprits: list[SuspectGroup]
    cure: set[str]  # the layers that bring the outputs back in float
    blames: dict[str, float]
    layers: Layers  # of the model so far
    known: Collection[str]  # the layers of both comparisons

    def without(self, layers: Collection[str]) -> "RepairHints":
        return replace(
            self, blames={name: blame for name, blame in self.blames.items() if name not in layers}
        )

    def add_readers(self, layers: Collection[str]) -> set[str]:
        readers = self.layers.add_readers([name for name in layers if name in self.known])
        return {*layers, *readers.intersection(self.known)}


def diagnose(given: OnnxLayers, plan: Plan, samples: list[int], is_thorough: bool) -> RepairHints:
    """The worst of the `samples` comes first. Faults show in a few runs; weighing every layer takes many."""
    paired, model = given.paired, build_model(given, plan)[0] if plan else None
    with collect_warnings():  # they would speak of a model that the user never gave
        if model:
            trace = OrtTrace(model, given.inputs, paired.sides.options)
            paired = prepare(
                replace(paired.sides, candidate=trace, candidate_model=model), given.setup.judge.choices
            )
            equalized = {gain.tensor for gain in plan.select(Gain) if gain.writer}
            paired = paired.with_rescaled(paired.setup.rescaled | (paired.setup.cuts & equalized))
        assert paired.float_model
        stats = measure_samples(paired, samples[:1])
        affordable = _EFFORT * thresholds.INJECTED_WORK // estimate_work(given.float_model, stats)
        count = np.clip(affordable, _LEAST_SAMPLES, thresholds.MOST_INJECTED_SAMPLES)
        if others := samples[:: math.ceil(len(samples) / count)][1:]:
            stats += measure_samples(paired, others)
        least_share = thresholds.NEGLIGIBLE_SHARE if is_thorough else thresholds.SECOND_FAULT_SHARE
        examined = Examination(paired, paired.float_model, stats, least_share, _EFFORT)
        proof = examined.prove(trials := examined.prepare_trials())
    paired.release()
    first = given.setup
    owners = {name: layer for layer in first.pairs for node in first.nodes(layer) for name in node.outputs}

    def translate(layers: Iterable[str]) -> list[str]:
        made = (n for name in layers for node in paired.setup.computing_nodes(name) for n in node.outputs)
        inputs = (name for name in layers if name in first.topology.inputs)
        return list(dict.fromkeys([*inputs, *filter(None, map(owners.get, made))]))

    blames = defaultdict[str, float](float)
    for name, blame in examined.impacts.blames.items():
        for layer in translate([name])[-1:]:
            blames[layer] += blame
    suspects, culprits = (
        [replace(g, layers=translate(g.layers)) for g in of] for of in (examined.groups, proof.groups)
    )
    helps = proof.is_proven or (proof.outcome is not None and proof.outcome.helps)
    return RepairHints(
        suspects,
        culprits if helps else [],
        set(translate(proof.outcome.tensors if proof.outcome else ())),
        dict(blames),
        trials.layers,
        first.pairs.keys() & paired.setup.pairs.keys(),
    )
