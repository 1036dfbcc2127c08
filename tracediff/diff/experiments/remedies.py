"""Try on this candidate the changes that its user could make in a quantizer. A new one is a function and a row."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tracediff.diff.causes.candidate_layer import CandidateLayer, StoredWeights
from tracediff.diff.experiments.candidate_runs import CandidateRuns
from tracediff.diff.experiments.shares import Impacts
from tracediff.diff.experiments.trials import Trial, Trials
from tracediff.diff.paired_traces import PairedTraces
from tracediff.errors import first_few, pluralize
from tracediff.graph.ops import ACTIVATIONS, LINEAR_OPS, PASS_CODES, QUANTIZE
from tracediff.graph.requantize import params_for_range
from tracediff.numerics.levels import QuantParams
from tracediff.numerics.metrics import noise
from tracediff.support.arrays import Array, subsample
from tracediff.support.progress import track

_PERCENTILE = 99.99
_TRIED_OPS = 3


@dataclass(frozen=True)
class Context:
    paired: PairedTraces
    trials: Trials
    impacts: Impacts
    layers: list[str]  # to change: the culprits, or else all. The worst comes first.
    causes: set[str]  # of the culprits; none where the loss is spread out
    leaders: Sequence[str] = ()  # to try in float, where it is

    @property
    def is_local(self) -> bool:
        return bool(self.causes)

    def suggests(self, *causes: str) -> bool:
        return not self.is_local or not self.causes.isdisjoint(causes)


def try_remedies(context: Context) -> list[Trial]:
    """The best comes first."""
    tried = [trial for remedy in track(_REMEDIES, "Trying remedies") for trial in remedy(context) if trial]
    return sorted(tried, key=lambda trial: -trial.after.snr_db)


def measure_activations_share(context: Context) -> float | None:
    """The part of the error that is left when the weights are exact. None unless both are quantized."""
    runs = context.trials.runs
    if not (
        runs
        and runs.quantization.weighted
        and (_list_declared(context) or any(map(runs.quantization.is_dynamic, runs.quantization.weighted)))
    ):
        return None
    trial = context.trials.try_run("", (), lambda runs: runs.run_with_weights({}, runs.quantization.weighted))
    return min(1.0, noise(trial.after.snr_db - trial.before.snr_db)) if trial else None


def _keep_leaders_in_float(context: Context) -> Iterator[Trial]:
    if leaders := context.leaders:
        trial = context.trials.try_in_float(context.trials.add_readers(leaders))
        yield replace(
            trial,
            action=f"{trial.action}, around the {f'{len(leaders)} leading layers' if leaders[1:] else 'leading layer'}",
        )


def _leave_operators_in_float(context: Context) -> Iterator[Trial]:
    setup, runs = context.paired.setup, context.trials.runs
    if context.is_local or not runs:
        return
    quantized = list(filter(runs.quantization.is_quantized, setup.pairs))
    ops = {
        name: {node.op for node in setup.nodes(name) if setup.topology.operands(node)} - PASS_CODES
        or {"Gather"}
        for name in quantized
    }
    by_op = {op: [name for name in quantized if op in ops[name]] for op in sorted(set().union(*ops.values()))}
    weighted = set(runs.quantization.weighted)
    # Without the operator that holds most of the weights, the model would hardly be quantized.
    choices = {
        f"every {op}": layers
        for op, layers in by_op.items()
        if len(weighted.intersection(layers)) <= len(weighted) / 2
    }
    ranked = sorted(
        choices, key=lambda key: -sum(context.impacts.shares.get(name, 0) for name in choices[key])
    )
    choices = {key: choices[key] for key in ranked[:_TRIED_OPS]}
    others = [name for name in quantized if ops[name].isdisjoint(LINEAR_OPS)]
    if others and len(others) < len(quantized) and others not in choices.values():
        choices[f"all but {first_few(sorted(LINEAR_OPS & by_op.keys()))}"] = others
    for what, layers in choices.items():
        trial = context.trials.try_in_float(layers)
        yield replace(trial, action=f"Leave {what} unquantized ({pluralize(len(trial.nodes), 'node')})")


def _widen_activations(context: Context) -> Iterator[Trial | None]:
    declared = {
        name: params for name, params in _list_declared(context).items() if params.dtype.endswith("int8")
    }
    if declared and context.suggests("coarse", "rounding"):
        changed = {
            n: params_for_range(*p.limits, p.dtype.replace("8", "16"), False)
            for n, p in declared.items()
            if p.limits
        }
        action = f"Use 16 bits for {_name_scope(context, changed, 'all activations')}"
        yield context.trials.try_run(action, changed, lambda runs: runs.run_with_params(changed))


def _calibrate_again(context: Context) -> Iterator[Trial | None]:
    runs, declared = context.trials.runs, _list_declared(context)
    declared = {
        name: params
        for name, params in declared.items()
        if context.paired.setup.topology.op(name) != "Softmax"
    }
    if not (runs and declared and context.suggests("coarse", "rounding", "clipping")):
        return
    everywhere = _list_declared(replace(context, layers=list(context.paired.setup.pairs)))
    is_symmetric = all(float(params.zero_point.flat[0]) in (0, 128, 32768) for params in everywhere.values())
    is_symmetric &= any(params.limits and params.limits[0] < 0 for params in everywhere.values())
    extremes, percentiles = _gather_ranges(context.paired, list(declared), runs.samples)
    scope = _name_scope(context, declared, "the model")
    methods = {"min-max": extremes} | (
        {f"the {_PERCENTILE} percentile": percentiles} if percentiles != extremes else {}
    )
    for method, ranges in methods.items():
        changed = {
            name: params_for_range(*ends, declared[name].dtype, is_symmetric) for name, ends in ranges.items()
        }
        action = f"Calibrate {scope} on these inputs, with {method}"
        if context.is_local and len(ranges) == 1:
            action += " ({:.3g} to {:.3g})".format(*next(iter(ranges.values())))
        yield context.trials.try_run(action, changed, partial(CandidateRuns.run_with_params, changed=changed))


def _refine_weights(context: Context) -> Iterator[Trial | None]:
    runs, paired = context.trials.runs, context.paired
    if not (runs and context.suggests("weights")):
        return
    per_channel, wider, layers = dict[str, Array](), dict[str, Array](), defaultdict[str, list[str]](list)
    for name in filter(set(runs.quantization.weighted).__contains__, context.layers):
        own = CandidateLayer(paired, runs.float_model, runs.model, name)
        for held in (
            held for held in own.weights if held.params and held.params.code_range and held.original.ndim > 1
        ):
            assert held.params and held.params.code_range
            levels = held.params.code_range[1] - held.params.code_range[0]
            if levels < 255:
                wider[held.name] = _find_steps(held, 127, is_per_channel=not held.has_one_scale)
                layers["wider"].append(name)
            elif held.has_one_scale and paired.setup.topology.op(name) != "Gather":
                is_reduced = (
                    len(np.unique(subsample(held.stored, 100_000))) <= 129 and held.stored.size > 2000
                )
                per_channel[held.name] = _find_steps(
                    held, 64 if is_reduced and not context.is_local else 127, is_per_channel=True
                )
                layers["per channel"].append(name)
    for key, steps, action in (
        ("per channel", per_channel, "Quantize {} per channel"),
        ("wider", wider, "Give {} 8 bits"),
    ):
        if steps:
            scope = (
                f"the weights of {_name_scope(context, layers[key], '')}"
                if context.is_local
                else "the weights"
            )
            run = partial(CandidateRuns.run_with_weights, steps=steps, layers=layers[key])
            yield context.trials.try_run(action.format(scope), layers[key], run)


def _find_steps(held: StoredWeights, reach: int, is_per_channel: bool) -> Array:
    """The steps at which the largest weight of each block, channel or tensor gets the code `reach`."""
    sizes, params = np.abs(held.original), held.params
    if params and params.block_size and sizes.ndim == 2:
        peaks = np.maximum.reduceat(sizes, np.arange(0, len(sizes), params.block_size))
        peaks = peaks.repeat(params.block_size, axis=0)[: len(sizes)]
    else:
        axes = [axis for axis in range(sizes.ndim) if not is_per_channel or axis != held.axis % sizes.ndim]
        peaks = sizes.max(tuple(axes), keepdims=True)
    return np.where(peaks > 0, peaks / reach, 1).astype(held.original.dtype)


def _list_declared(context: Context) -> dict[str, QuantParams]:
    """The scales of those of the layers' results that pass through a QuantizeLinear, and of their moved copies."""
    runs, setup, found = context.trials.runs, context.paired.setup, dict[str, QuantParams]()
    for name in (pending := list(context.layers)) if runs else ():
        codes = runs.quantization.list_codes(name) if runs else []
        if runs and codes and all(runs.model.topology.op(held) == QUANTIZE for held in codes):
            params = runs.quantization.graph.activation_params[codes[-1]]
            found |= {name: params} if params.limits and np.isfinite(params.limits).all() else {}
            pending += [
                r
                for r in setup.readers[name]
                if setup.topology.op(r) in PASS_CODES - ACTIVATIONS and context.is_local and r not in pending
            ]
    return found


def _name_scope(context: Context, tensors: Collection[str], everything: str) -> str:
    if not context.is_local:
        return everything
    return next(iter(tensors)) if len(set(tensors)) == 1 else f"these {len(set(tensors))} layers"


Ranges = dict[str, tuple[float, float]]


def _gather_ranges(paired: PairedTraces, tensors: list[str], samples: list[int]) -> tuple[Ranges, Ranges]:
    """Find the reference's extremes; and the same, held within a percentile of the values' sizes."""
    reference, names = (
        paired.sides.reference,
        {paired.setup.pairs[name].reference_tensor: name for name in tensors},
    )
    extremes, largest, counts = (
        dict.fromkeys(tensors, (0.0, 0.0)),
        dict.fromkeys(tensors, np.zeros(0)),
        Counter[str](),
    )
    for _, chunk, values in reference.stream(
        list(names), paired.sides.options.max_memory, "Calibrating", samples
    ):
        for held in chunk:
            name, flat = names[held], values[held].ravel()
            flat = flat if np.isfinite(flat).all() else flat[np.isfinite(flat)]
            extremes[name] = (
                float(flat.min(initial=extremes[name][0])),
                float(flat.max(initial=extremes[name][1])),
            )
            counts[name] += flat.size
            sizes = np.concatenate([largest[name].astype(flat.dtype), np.abs(flat)])
            kept = min(sizes.size, math.ceil(2 * flat.size * len(samples) * (1 - _PERCENTILE / 100)) + 1)
            largest[name] = np.partition(sizes, -kept)[-kept:].copy() if kept else sizes
    percentiles = {}
    for name, (low, high) in extremes.items():
        limit = float(
            np.sort(largest[name])[::-1][: int(counts[name] * (1 - _PERCENTILE / 100)) + 1].min(
                initial=np.inf
            )
        )
        percentiles[name] = max(low, -limit), min(high, limit)
    return extremes, percentiles


_REMEDIES: tuple[Callable[[Context], Iterator[Trial | None]], ...] = (
    _keep_leaders_in_float,
    _leave_operators_in_float,
    _widen_activations,
    _calibrate_again,
    _refine_weights,
)
