"""Ask `compare` which layers to blame. As the last resort, give the fewest of them more bits, or float."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from tracediff.backends.ort import OrtTrace
from tracediff.base import thresholds
from tracediff.base.errors import collect_warnings
from tracediff.diagnosis.blame.examination import Examination, estimate_work
from tracediff.diagnosis.blame.groups import SuspectGroup
from tracediff.experiments.building import build_model
from tracediff.experiments.layers import Layers
from tracediff.experiments.onnx_layers import OnnxLayers
from tracediff.experiments.plan import Gain, InFloat, Plan, Restore
from tracediff.experiments.remedies.table import MOVES, Change, Remedy, propose
from tracediff.graph.emulation import uses_float16
from tracediff.measure.prepare import prepare
from tracediff.measure.stats import measure_samples
from tracediff.repair.cost import Budget
from tracediff.repair.samples import FEW_VALUES

TO_FLOAT = Remedy("move to float", needs_float=True)
RESTORE = Remedy("restore operator")

_BATCH_SHARE = 0.5  # of the blame that the budget can remove
_LEAST_SHARE = 0.05  # of all blame; removing less gains too little to be measured
_RANKED_SHARE = 0.25  # of all blame, which the movable layers hold at least if they are worth moving
_SINGLES = 2
_MOST_RANKED = 200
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


def diagnose(given: OnnxLayers, plan: Plan, samples: list[int], movable: int = 0) -> RepairHints:
    """The worst of the `samples` comes first. Faults show in a few runs; ranking `movable` layers takes more."""
    paired, model = given.paired, build_model(given, plan)[0] if plan else None
    with collect_warnings():  # they would speak of a model that the user never gave
        if model:
            trace = OrtTrace(model, given.inputs, paired.sides.options)
            equalized = {gain.tensor for gain in plan.select(Gain) if gain.writer}
            sides = replace(paired.sides, candidate=trace, candidate_model=model)
            paired = prepare(sides, given.setup.judge.choices, None if equalized else given.setup)
            paired = paired.with_rescaled(paired.setup.rescaled | (paired.setup.cuts & equalized))
        assert paired.float_model
        stats = measure_samples(paired, samples[:1])
        affordable = _EFFORT * thresholds.INJECTED_WORK // estimate_work(given.float_model, stats)
        values = sum(paired.setup.sizes.get(name, 0) for name in paired.setup.judge.tensors)
        needed = math.ceil(FEW_VALUES / max(values, 1))
        count = np.clip(min(needed, affordable), _LEAST_SAMPLES, thresholds.MOST_INJECTED_SAMPLES)
        if others := samples[:: math.ceil(len(samples) / count)][1:]:
            stats += measure_samples(paired, others)
        least_share = np.clip(
            _RANKED_SHARE / (movable or 1), thresholds.NEGLIGIBLE_SHARE, thresholds.SECOND_FAULT_SHARE
        )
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


def propose_batches(
    layers: OnnxLayers, plan: Plan, hints: RepairHints, budget: Budget, is_sparing: bool
) -> Iterator[list[Change]]:
    """Propose moving the layers that remove most noise for their cost: a few and all that fit, then one by one.

    Where the loss is spread out, one layer's gain is too small to measure, so layers move in batches. The few
    come first if the search `is_sparing`.
    """
    blames, spent, chosen = hints.blames, set(budget.find_moved(plan)), list[str]()
    leaders = sorted(blames, key=blames.__getitem__, reverse=True)[:_MOST_RANKED]
    blamed = {name: _add_gained_inputs(layers, plan, name) for name in leaders}
    around = {name: hints.add_readers(own) for name, own in blamed.items()}
    plans = {name: moved for name in leaders if (moved := to_float(layers, plan, around[name]))}
    costs = {name: budget.find_moved(moved).keys() for name, moved in plans.items()}

    def find_worth(name: str) -> float:
        return blames[name] / (0.5 + sum(map(budget.weigh, costs[name] - spent)))

    while fitting := [
        name for name in plans if name not in chosen and len(spent | costs[name]) <= budget.movable
    ]:
        chosen.append(max(fitting, key=find_worth))
        spent |= costs[chosen[-1]]
    removed = list(accumulate(blames[name] for name in chosen))
    few = 1 + sum(share < _BATCH_SHARE * removed[-1] for share in removed)
    batches = [chosen[:few], chosen] if is_sparing else [chosen, chosen[:few]]
    for batch in (*batches, *([name] for name in chosen[:_SINGLES])):
        scope, wider = (set[str]().union(*map(own.__getitem__, batch)) for own in (blamed, around))
        if sum(blames.get(name, 0) for name in wider) >= _LEAST_SHARE * sum(blames.values()):
            yield propose_moves(layers, plan, scope, wider)


def propose_moves(
    layers: OnnxLayers, plan: Plan, scope: Collection[str], around: Collection[str]
) -> list[Change]:
    """Propose rival moves, the mildest first. The layers `around` would go to float for these to be exact."""
    names, wider = tuple(layers.list_layers(scope)), _add_scaled_copies(layers, scope)
    plans = {
        move: propose(layers, plan, move, wider if move.parts == "calibrated" else scope, 0).plan
        for move in MOVES
    }
    return [
        Change((move,), names, own)
        for move, own in (plans | {TO_FLOAT: to_float(layers, plan, around)}).items()
    ]


def to_float(layers: OnnxLayers, plan: Plan, scope: Collection[str]) -> Plan:
    return Plan.in_float(layers.add_inseparable(scope) - plan.tensors(InFloat))


def restore_operators(layers: OnnxLayers, plan: Plan, scope: Collection[str]) -> Change:
    """Take layers from the float model, and keep their quantizers. In float16, that would be a move to float32."""
    names = layers.list_layers(layers.add_inseparable(scope) - plan.tensors(InFloat) - plan.tensors(Restore))
    return Change(
        (RESTORE,), tuple(names), Plan() if uses_float16(layers.model) else Plan(map(Restore, names))
    )


def _add_scaled_copies(layers: OnnxLayers, scope: Collection[str]) -> set[str]:
    """Add the quantizers of a tensor's multiples, as in a HardSwish. They round alike, so all must move."""
    found = set(scope)
    for node in layers.list_around(q.name for scale in layers.list_scales(scope) for q in scale):
        factors = layers.operator(node).parameters.values()
        if node.op in ("Mul", "Div") and any(set(factor.shape) <= {1} for factor in factors):
            found.update(q.tensor for q in layers.quantizers.values() if node in layers.list_around([q.name]))
    return found


def _add_gained_inputs(layers: OnnxLayers, plan: Plan, layer: str) -> set[str]:
    """Add the tensors that are rounded only after a Mul, whose error is blamed on the layer that reads them."""
    gains = (plan.get(Gain, name) for name in layers.setup.sources[layer])
    return {layer, *(gain.tensor for gain in gains if gain and not gain.writer)}
