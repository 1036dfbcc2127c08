"""The last resort: take the most sensitive layers to 16 bits or to float, as few as possible."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from tracediff.graph.quantized import StoredValue
from tracediff.judging.metrics import OutputMetric
from tracediff.numerics.levels import QuantParams
from tracediff.numerics.metrics import noise, snr_db
from tracediff.repair.analysis import LayerParts, QdqAnalysis, Quantizer
from tracediff.repair.calibration import round_to_params
from tracediff.repair.plan import Change, Plan, Remedy, join_plans
from tracediff.runners.float_model import FloatModel, Injector
from tracediff.support.progress import track

_ROOM_IN_16_BITS = 2.0  # one of the eight more bits guards against inputs that were not seen
_BATCH_SHARE = 0.5  # of the impact that the budget can remove
_SINGLES = 2
_FULL_SAMPLES = 4
_FINALISTS = 32  # only these are measured on the other samples


def propose_moves(
    analysis: QdqAnalysis, plan: Plan, parts: dict[str, LayerParts], impacts: dict[str, float], movable: int
) -> Iterator[list[Change]]:
    """Propose moving the layers that remove most noise for their cost: a few, all that fit, then one by one.

    Where the loss is spread out, one layer's gain is too small to measure, so layers move in batches.
    """
    parts = {name: _add_scaled_copies(analysis, parts[name]) for name in impacts}
    plans = {name: found for name in parts if (found := to_float(analysis, plan, parts[name]))}
    costs = {name: found.moved(analysis) for name, found in plans.items()}
    chosen, spent = list[str](), plan.moved(analysis)
    while fitting := [name for name in plans if name not in chosen and len(spent | costs[name]) <= movable]:
        chosen.append(max(fitting, key=lambda name: impacts[name] / (len(costs[name] - spent) + 0.5)))
        spent |= costs[chosen[-1]]
    removed = list(accumulate(impacts[name] for name in chosen))
    few = 1 + sum(share < _BATCH_SHARE * removed[-1] for share in removed)
    for batch in (chosen[:few], chosen, *([name] for name in chosen[:_SINGLES])):
        widened = join_plans(to_16_bits(analysis, plan, parts[name]) for name in batch)
        yield [
            Change((Remedy("move to 16 bits"),), tuple(batch), widened),
            Change((Remedy("move to float"),), tuple(batch), join_plans(plans[name] for name in batch)),
        ]


def to_16_bits(analysis: QdqAnalysis, plan: Plan, parts: LayerParts) -> Plan:
    """Give the layer's activations 16 bits. The weights keep theirs."""
    quantizations: dict[Quantizer, QuantParams] = {}
    for group in parts.groups:
        data, now = analysis.calibration.get(group), plan.params_of(group[0])
        if data and now and now.dtype.endswith("int8"):
            # More room would let through what a folded Clip holds back, and cost a node to restore it.
            room = _ROOM_IN_16_BITS if analysis.folded_bounds(group[0])[1] == np.inf else 1.0
            params = data.fit_wide(now.dtype.replace("8", "16"), analysis.rules.widened(), room)
            quantizations |= dict.fromkeys(group, params)
    return Plan(quantizations, in_16_bits=frozenset(analysis.around(quantizations)))


def to_float(analysis: QdqAnalysis, plan: Plan, parts: LayerParts) -> Plan:
    """Remove the results' quantizers. Their readers then run in float too, so all get their weights back."""
    quantizers = [q for group in parts.groups for q in group if plan.params_of(q)]
    nodes = ({*parts.nodes, *analysis.around(quantizers)} - plan.in_float) & analysis.with_codes
    operands = {
        (node, index): StoredValue(analysis.counterparts[node].exact.get(index, held.values))
        for node in sorted(nodes, key=analysis.topology.index)
        for index, held in analysis.counterparts[node].stored.items()
    }
    return Plan(dict.fromkeys(quantizers), operands, in_float=frozenset(analysis.around(quantizers) | nodes))


def _add_scaled_copies(analysis: QdqAnalysis, parts: LayerParts) -> LayerParts:
    """Add the quantizers of a tensor's multiples, as in a HardSwish. They round alike, so all must move."""
    groups = list(parts.groups)
    for node in analysis.around(q for group in parts.groups for q in group):
        factors = analysis.counterparts[node].stored.values()
        if node.op in ("Mul", "Div") and any(factor.values.size == 1 for factor in factors):
            groups += [g for g in analysis.groups if g not in groups and node in analysis.around(g)]
    return LayerParts(parts.nodes, groups)


def measure_rounding_noise(
    analysis: QdqAnalysis, plan: Plan, metrics: list[OutputMetric], samples: list[int]
) -> dict[str, float]:
    """Measure what each float tensor's rounding costs the outputs, as a share of their energy.

    With few outputs, such as two logits, the diagnosis's few samples give noisy figures. So this uses all of
    `samples`, which has the worst first.
    """
    reference = analysis.reference
    firsts = {analysis.label(group): group[0] for group in analysis.groups if group in analysis.calibration}
    quantizations = {n: p for n, q in firsts.items() if n in reference.names and (p := plan.params_of(q))}
    outputs = list(dict.fromkeys(metric.tensor for metric in metrics))
    read = reference.reader([*quantizations, *outputs])
    types = {name: values.dtype for name, values in read(0).items() if name in quantizations}
    injector = Injector(FloatModel(analysis.float_model, analysis.options), types, outputs, {})
    sums = defaultdict[str, np.ndarray](lambda: np.zeros((len(metrics), 2)))

    def total(name: str) -> float:
        return sum(noise(snr_db(*energies)) for energies in sums[name])

    names = list(quantizations)
    for done, sample in enumerate(track(samples, "Measuring rounding")):
        if done == _FULL_SAMPLES:
            names = sorted(names, key=total, reverse=True)[:_FINALISTS]
        exact = read(sample)
        start = injector.run_exact(reference.feed(sample))
        for name in names:
            gain = analysis.gain(firsts[name].source, exact[name])
            rounded = round_to_params(exact[name] * gain, quantizations[name]) / gain
            found = injector.run_with_errors(start, {name: rounded.astype(exact[name].dtype) - exact[name]})
            sums[name] += [metric.read(exact[metric.tensor], found[metric.tensor]) for metric in metrics]
    return {name: total(name) for name in names}
