"""Try on the candidate the changes that its user could make in a quantizer, and put each into words."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np

from tracediff.base import thresholds
from tracediff.base.errors import first_few, pluralize
from tracediff.base.metrics import noise
from tracediff.base.progress import track
from tracediff.diagnosis.blame.trials import Outcome, Trials
from tracediff.experiments.layers import Layers
from tracediff.experiments.plan import FloatInput, Plan, Range, SplitOutput, Weights
from tracediff.experiments.remedies.table import (
    ADVISED,
    DECODE_IN_FLOAT,
    USE_16_BITS,
    WORTH_A_RUN_DB,
    Remedy,
    propose,
)
from tracediff.experiments.settings import list_weight_settings
from tracediff.graph.ops import ACTIVATIONS, LINEAR_OPS

_TRIED_OPS = 3


def try_on_culprits(
    trials: Trials, proof: Outcome, culprits: Collection[str], causes: set[str]
) -> list[Outcome]:
    """Try the remedies that suit these causes."""
    suited = [remedy for remedy in ADVISED if causes.intersection(remedy.causes)]
    tried = (
        try_remedy(trials, remedy, culprits, _find_least_db(proof))
        for remedy in track(suited, "Trying remedies")
    )
    return [proof, *_drop_repeats(tried)]


def try_everywhere(trials: Trials, shares: Mapping[str, float], causes: set[str]) -> list[Outcome]:
    """For loss that is spread out, try the leading layers in float, whole operators, and every remedy.

    `causes` are those of the leading layers.
    """
    count = max(1, round(thresholds.LISTED_LAYERS * len(trials.stats.lossy_layers)))
    leaders = trials.try_in_float(
        trials.layers.add_readers(heapq.nlargest(count, shares, shares.__getitem__))
    )
    which = f"{count} leading layers" if count > 1 else "leading layer"
    outcomes = [replace(leaders, action=f"{leaders.action}, around the {which}")]
    if not trials.can_run:
        return outcomes
    least_db = _find_least_db(leaders)
    for what, layers in _list_operator_sets(trials.layers, shares).items():
        if sum(shares.get(name, 0) for name in layers) < thresholds.NOTABLE_SHARE * sum(shares.values()):
            continue
        outcome = trials.try_plan(Plan.in_float(layers), "", trials.unchanged, least_db)
        count = len(outcome.settings.float_nodes)
        outcomes.append(replace(outcome, action=f"Leave {what} unquantized ({pluralize(count, 'node')})"))
    # New ranges cost a pass to calibrate. They cannot help where 16 bits do not, unless something is clipped.
    wider = try_remedy(trials, USE_16_BITS, None, least_db)
    is_in_vain = (
        wider and wider.is_verified and wider.gain_db < thresholds.LEAST_GAIN_DB and "clipping" not in causes
    )
    remedies = [remedy for remedy in ADVISED if not (is_in_vain and remedy.parts == "calibrated")]
    return [
        *outcomes,
        *_drop_repeats(try_remedy(trials, r, None, least_db) for r in track(remedies, "Trying remedies")),
    ]


def try_remedy(
    trials: Trials, remedy: Remedy, scope: Collection[str] | None, least_db: float
) -> Outcome | None:
    """None if the remedy has nothing to change in `scope`, which is some layers or else the whole model."""
    if not (plan := _propose_settings(trials.layers, remedy, scope)):
        return None
    return trials.try_plan(plan, _describe(trials.layers, remedy, plan, scope), trials.unchanged, least_db)


def measure_activations_share(trials: Trials) -> float | None:
    """Measure the part of the error that goes with the activations' rounding. None unless weights are quantized too."""
    layers = trials.layers
    dynamic = Plan(FloatInput(name) for name in layers.weighted if layers.is_dynamic(name))
    if not (layers.weighted and (plan := _propose_settings(layers, USE_16_BITS, None) | dynamic)):
        return None
    outcome = trials.try_plan(plan, "", trials.unchanged, float("inf"))  # a few samples will do
    gain = outcome.after.snr_db - outcome.before.snr_db
    is_known = outcome.is_verified and gain > -thresholds.LEAST_GAIN_DB and outcome.after.snr_db > 0
    return max(0.0, 1 - noise(gain)) if is_known else None


def _find_least_db(best: Outcome) -> float:
    """A remedy that lags far behind another is not worth all samples."""
    return float(np.clip(best.gain_db / 3, thresholds.LEAST_GAIN_DB, thresholds.NOTABLE_LOSS_DB))


def _propose_settings(layers: Layers, remedy: Remedy, scope: Collection[str] | None) -> Plan:
    return Plan(filter(layers.has_setting, propose(layers, Plan(), remedy, scope, WORTH_A_RUN_DB).plan))


def _drop_repeats(outcomes: Iterator[Outcome | None]) -> list[Outcome]:
    firsts: dict[Plan, Outcome] = {}
    for outcome in filter(None, outcomes):
        firsts.setdefault(outcome.trial.plan, outcome)
    return list(firsts.values())


def _list_operator_sets(layers: Layers, shares: Mapping[str, float]) -> dict[str, set[str]]:
    """List the layers of the operators with most error, and those of all but the linear ones."""
    by_op = defaultdict[str, set[str]](set)
    for name in filter(layers.is_quantized, layers.setup.pairs):
        for node in layers.list_nodes([name]):
            by_op[node.op] |= {name} if node.op not in ACTIVATIONS else set()
    # Without the operator that holds most of the weights, the model would hardly be quantized.
    weighted = set(layers.weighted)
    spare = [op for op, own in by_op.items() if own and len(own & weighted) <= len(weighted) / 2]
    spare.sort(key=lambda op: -sum(shares.get(name, 0) for name in by_op[op]))
    choices = {f"every {op}": by_op[op] for op in spare[:_TRIED_OPS]}
    linear = sorted(LINEAR_OPS & by_op.keys())
    others = set[str]().union(*by_op.values()).difference(*(by_op[op] for op in linear))
    if linear and others and others not in choices.values():
        choices[f"all but {first_few(linear)}"] = others
    return choices


def _describe(layers: Layers, remedy: Remedy, plan: Plan, scope: Collection[str] | None) -> str:
    """Write the remedy's advice for what this plan changes."""
    changed, ranges, weights = layers.list_changed(plan), plan.select(Range), plan.select(Weights)
    levels = {edit.params.limits for edit in ranges if edit.params}
    place = changed[0] if len(changed) == 1 else f"these {len(changed)} layers"
    if len(changed) > 1 == len(levels) and scope and len(scope) == 1 and {*scope} <= {*changed}:
        place = f"{min(scope)} (and {len(changed) - 1} with its scale)"
    is_most = scope is None and 2 * len(changed) > len(layers.weighted if weights else layers.quantizers)
    if remedy is DECODE_IN_FLOAT:
        return remedy.advice.format(pluralize(len(layers.list_nodes(changed)), "node"))
    if weights:
        action = remedy.advice.format("the weights" if is_most else f"the weights of {place}")
        return (
            action.replace(" again", " per channel")
            if "per_channel" in list_weight_settings(layers, plan)
            else action
        )
    whole = "all activations" if remedy is USE_16_BITS else "the model"
    action = remedy.advice.format(whole if is_most and not plan.select(SplitOutput) else place)
    if remedy is USE_16_BITS or len(levels) != 1 or not (ends := levels.pop()):
        return action
    scale = ", in steps of a power of two" if layers.conventions.powers_of_two else ""
    return f"{action} ({ends[0]:z.3g} to {ends[1]:.3g}{scale})"
