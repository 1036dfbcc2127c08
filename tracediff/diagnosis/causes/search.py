"""Find the change to the float layer that reproduces the candidate's result.

The changes come from what the two graphs show, and where they show nothing, from the table in changes.py.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array, subsample
from tracediff.base.metrics import noise, snr_db
from tracediff.diagnosis.causes.catalogue import Cause, LayerCause, Severity
from tracediff.diagnosis.causes.changes import DRAWS, PLACING_DRAWS, draw_epsilons, draw_inputs, fit_numbers
from tracediff.diagnosis.causes.layer_error import LayerError
from tracediff.diagnosis.causes.operators import LayerGraphs
from tracediff.diagnosis.causes.patterns import find_shifted_range
from tracediff.diagnosis.causes.probe import TIE, Change, LayerProbe, open_probe
from tracediff.diagnosis.causes.rounding import find_dynamic_rounding
from tracediff.graph.ops import ACTIVATIONS
from tracediff.graph.topology import Node

_MOST_NODES = 40  # a longer layer is a span of the model, in which some change fits by chance
_ONLY_ROUNDING = 3  # times the step's own error; unseen weights are rounded too
_LIMITS = {"", "Relu", "ReLU6"}  # a quantizer's range can do their work


def find_change(layer: LayerError, trusts_graph: bool = True) -> LayerCause | None:
    """Unless it `trusts_graph`, as when a device does not run what the file says, try every change."""
    graphs = LayerGraphs(layer.stored if trusts_graph else None, layer.candidate_trace, layer.rank)
    listed, nodes = list(graphs.list_changes()), _list_open_nodes(layer, graphs)
    is_odd = layer.snr_db < _find_healthy_db(layer) and not layer.is_usual
    is_open = is_odd and bool(nodes or graphs.describe_operators(surely=False))
    if not (listed or is_open) or (probe := open_probe(layer)) is None:
        return None
    if probe.error < thresholds.CLEAR_RATIO * probe.rounding:
        return None
    is_open = is_open and len(probe.observed) >= thresholds.LEAST_FITTED_VALUES  # or a guess fits by chance
    nodes = [node for node in nodes if probe.read(node.outputs[0]).dtype.kind == "f"]  # and no sizes
    epsilons = {step.attributes["epsilon"] for step in graphs.theirs or () if "epsilon" in step.attributes}
    listed += (change for node in nodes for change in draw_epsilons(probe, node, sorted(epsilons)))
    most = probe.rounding + (1 - thresholds.MOST) * (probe.error - probe.rounding)
    fits = {change: left for change in listed if (left := probe.measure(probe.predict(change))) < most}
    if not fits and is_open and probe.error > noise(_find_healthy_db(layer)) * probe.signal:
        fits = _try_drawn_changes(layer, probe, graphs, nodes)
    found = _name_best(layer, probe, fits) if fits else None
    return None if found and found.cause.detail == "lost relu" and find_shifted_range(layer) else found


def _try_drawn_changes(
    layer: LayerError, probe: LayerProbe, graphs: LayerGraphs, nodes: list[Node]
) -> dict[Change, float]:
    """Give the changes that fit, with the error that each leaves. They are guesses, so they must leave little."""
    # Where the candidate's operators are known, name no other.
    known = _LIMITS | {step.op for step in graphs.theirs or ()}

    def measure(changes: Iterable[Change | None]) -> dict[Change, float]:
        possible = (change for change in changes if change and (graphs.theirs is None or change.op in known))
        return {change: probe.measure(probe.predict(change)) for change in possible}

    # Where a node reads and gives only a few values, their places are evidence, but no formula is.
    telling = [
        node
        for node in nodes
        if not all(
            _has_few_values(probe.read(n)) for n in [*layer.model.topology.operands(node), node.outputs[0]]
        )
    ]
    drawn = (draw(probe, node) for node in nodes for draw in (DRAWS if node in telling else PLACING_DRAWS))
    lefts = measure(chain(*drawn, draw_inputs(probe)))
    layer.changes_tried = sum(map(math.isfinite, lefts.values()))
    # A plain gain or offset has a cause of its own, so a fitted number must do better than those.
    rival = probe.measure_gain_or_offset()
    if min(lefts.values(), default=math.inf) > _ONLY_ROUNDING * probe.rounding / 2:
        fitted = measure(change for node in telling for change in fit_numbers(probe, node))
        lefts |= {change: left for change, left in fitted.items() if 2 * max(probe.rounding, left) < rival}
    share = thresholds.NEARLY_ALL if layer.levels.step or layer.is_rescaled else thresholds.ALL_BUT_NOISE
    most = min((1 - share) * probe.error, noise(thresholds.POOR_DB) * probe.signal)
    most = max(most, min(_ONLY_ROUNDING * probe.rounding, probe.error / thresholds.CLEAR_RATIO))
    fits = {
        change: left for change, left in lefts.items() if left <= min(most, TIE * max(rival, probe.rounding))
    }
    has_rivals = len({(change.cause.detail, change.op) for change in fits}) > 1
    return {} if has_rivals and _has_few_values(probe.observed) else fits


def _find_healthy_db(layer: LayerError) -> float:
    is_rounded = layer.levels.step or layer.is_rescaled or (layer.stored and layer.stored.is_dynamic)
    return thresholds.SURELY_OK_DB if is_rounded else thresholds.ROUNDED_WEIGHTS_DB


def _list_open_nodes(layer: LayerError, graphs: LayerGraphs) -> list[Node]:
    """List the nodes of which the candidate's graph does not say how they run."""
    nodes = list(filter(layer.model.topology.operands, layer.nodes))
    if layer.own_nodes and not graphs.describe_operators(surely=False):
        nodes = [node for node in nodes if node.op in ACTIVATIONS]  # the rest are only folded or respelled
    shown = {ours.node for ours, _ in graphs.twins} if layer.own_nodes else set()
    return [node for node in nodes if node not in shown] if len(nodes) <= _MOST_NODES else []


def _has_few_values(values: Array) -> bool:
    """Whether they repeat a few values, as a mask does. Many formulas agree on those."""
    return len(np.unique(subsample(values, 4096))) < min(thresholds.LEAST_FITTED_VALUES, values.size / 2)


def _name_best(layer: LayerError, probe: LayerProbe, lefts: dict[Change, float]) -> LayerCause:
    signal = probe.signal
    most = TIE * max(min(lefts.values()), noise(thresholds.FLOAT_NOISE_DB + thresholds.POOR_DB) * signal)
    best, *others = (change for change, left in lefts.items() if left <= most)
    snr = snr_db(signal, lefts[best])
    found = layer.name_match(best.cause, snr, "With that change, the float layer matches the candidate")
    # Another spelling of the same function is no rival.
    first = probe.predict(best)
    rival = next((c for c in others if not np.array_equal(probe.predict(c), first)), None)  # type: ignore[arg-type]
    if rival and snr < thresholds.FLOAT_NOISE_DB:
        return replace(found, evidence=f"{found.evidence} It matches as well if {rival.cause.meaning}.")
    return found


def find_other_operator(layer: LayerError) -> LayerCause | None:
    """Name the candidate's own operators, where no change to the float layer stands for them."""
    graphs = LayerGraphs(layer.stored, layer.candidate_trace, layer.rank)
    return _confirm(layer, graphs.describe_opset() or graphs.describe_operators(surely=True))


def find_possible_difference(layer: LayerError) -> LayerCause | None:
    """Converters also fold operators and respell padding without changing a thing, so this is tested last."""
    cause = LayerGraphs(layer.stored, layer.candidate_trace, layer.rank).describe_any()
    return _confirm(layer, cause and replace(cause, detail="possible", severity=Severity.BY_SIZE))


def _confirm(layer: LayerError, cause: Cause | None) -> LayerCause | None:
    """A difference counts unless the error is the weights', or rounding's at the layer's ends or inside it."""
    clipping, rounding, rest = layer.energies
    is_unexplained = rest > clipping + rounding if layer.levels.is_declared else rest + clipping > rounding
    if not (cause and is_unexplained) or layer.is_rounded_inside or find_dynamic_rounding(layer):
        return None
    by_weights = layer.explained_by(layer.replay_with(weights=layer.weights)) if layer.weights else 0
    return layer.name_match(cause) if by_weights < thresholds.PARTLY else None
