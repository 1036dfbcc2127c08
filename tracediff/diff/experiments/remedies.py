"""Try on this candidate the changes that its user could make in a quantizer. A new one is a function and a row."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller

import numpy as np

from tracediff import thresholds
from tracediff.diff.causes.candidate_layer import StoredWeights
from tracediff.diff.experiments.ranges import PERCENTILE, Ranges, gather_ranges
from tracediff.diff.experiments.trials import Runs, Trial, Trials
from tracediff.diff.paired_traces import PairedTraces
from tracediff.errors import first_few, pluralize
from tracediff.graph.ops import ACTIVATIONS, LINEAR_OPS, TABLE_OPS
from tracediff.graph.requantize import params_for_range
from tracediff.judging.score import Score
from tracediff.numerics.levels import QuantParams
from tracediff.numerics.metrics import noise
from tracediff.support.progress import track

_TRIED_OPS = 3
_FULL_REACH = 127  # of 8-bit weights


@dataclass(frozen=True)
class Scope:
    """What a remedy is tried on: the culprits, or the whole model where the loss is spread out."""

    paired: PairedTraces
    trials: Trials
    runs: Runs
    shares: dict[str, float]
    culprits: list[str]

    @property
    def layers(self) -> list[str]:
        return self.culprits or list(self.paired.setup.pairs)

    def find_adjustable(self) -> dict[str, QuantParams]:
        return self.runs.quantization.find_adjustable(self.runs.quantization.add_copies(self.layers))

    def describe(self, tensors: Collection[str], everything: str) -> str:
        if not self.culprits:
            return everything
        if len(tensors) > 1 == len(self.culprits) and self.culprits[0] in tensors:
            return f"{self.culprits[0]} (and {len(tensors) - 1} with its scale)"
        return next(iter(tensors)) if len(tensors) == 1 else f"these {len(tensors)} layers"


def try_settings(scope: Scope, causes: Collection[str]) -> list[Trial]:
    """Try the remedies that suit the culprits' `causes`; or all of them, if there are no culprits."""
    suited = [remedy for remedy, helps in _REMEDIES if not scope.culprits or helps.intersection(causes)]
    return [trial for remedy in track(suited, "Trying remedies") for trial in remedy(scope) if trial]


def try_leaders_in_float(trials: Trials, leaders: list[str]) -> Trial:
    trial = trials.try_in_float(trials.add_readers(leaders))
    which = f"{len(leaders)} leading layers" if leaders[1:] else "leading layer"
    return replace(trial, action=f"{trial.action}, around the {which}")


def measure_activations_share(scope: Scope) -> float | None:
    """Measure the part of the error that is left when the weights are exact. None unless both are quantized."""
    quantization = scope.runs.quantization
    weighted = quantization.weighted
    if not (weighted and (scope.find_adjustable() or any(map(quantization.is_dynamic, weighted)))):
        return None
    trial = scope.trials.try_run("", (), methodcaller("run_with_weights", {}, weighted), is_rough=True)
    if trial is None or (gain := trial.after.snr_db - trial.before.snr_db) < -thresholds.TIED_DB:
        return None  # the weights held more than their rounding, such as a gain that smooths outliers
    return min(1.0, noise(gain))


def _leave_operators_in_float(scope: Scope) -> Iterator[Trial]:
    setup, quantization = scope.paired.setup, scope.runs.quantization
    by_op = defaultdict[str, set[str]](set)
    for name in filter(quantization.is_quantized, setup.pairs):
        for node in quantization.list_nodes([name]):
            by_op[node.op] |= {name} if node.op not in ACTIVATIONS else set()
    # Without the operator that holds most of the weights, the model would hardly be quantized.
    weighted = set(quantization.weighted)
    spare = [op for op, layers in by_op.items() if layers and len(layers & weighted) <= len(weighted) / 2]
    spare.sort(key=lambda op: -sum(scope.shares.get(name, 0) for name in by_op[op]))
    choices = {f"every {op}": by_op[op] for op in spare[:_TRIED_OPS]}
    linear = sorted(LINEAR_OPS & by_op.keys())
    others = set[str]().union(*by_op.values()).difference(*(by_op[op] for op in linear))
    if linear and others and others not in choices.values():
        choices[f"all but {first_few(linear)}"] = others
    for what, layers in choices.items():
        if scope.trials.is_promising(methodcaller("run_in_float", layers)):
            trial = scope.trials.try_in_float(layers)
            yield replace(trial, action=f"Leave {what} unquantized ({pluralize(len(trial.nodes), 'node')})")


def _widen_activations(scope: Scope) -> Iterator[Trial | None]:
    changed = {
        name: params_for_range(*params.limits, params.dtype.replace("8", "16"), is_symmetric=False)
        for name, params in scope.find_adjustable().items()
        if params.limits and params.dtype.endswith("int8")
    }
    if changed:
        action = f"Use 16 bits for {scope.describe(changed, 'all activations')}"
        yield scope.trials.try_setting(action, changed, methodcaller("run_with_params", changed))


def _calibrate_again(scope: Scope) -> Iterator[Trial | None]:
    setup = scope.paired.setup
    # A Softmax's range is 0 to 1, whatever the data.
    dtypes = {
        n: params.dtype for n, params in scope.find_adjustable().items() if setup.topology.op(n) != "Softmax"
    }
    if not dtypes:
        return
    is_symmetric = _are_symmetric(scope.runs.quantization.find_adjustable(setup.pairs).values())
    gathered: dict[int, tuple[Ranges, Ranges]] = {}  # by the number of samples

    def run(place: int, runs: Runs) -> Score:
        if len(runs.samples) not in gathered:
            gathered[len(runs.samples)] = gather_ranges(scope.paired, list(dtypes), runs.samples)
        ranges = gathered[len(runs.samples)][place]
        changed = {n: params_for_range(*ends, dtypes[n], is_symmetric) for n, ends in ranges.items()}
        return runs.run_with_params(changed)

    for place, method in enumerate(["min-max", f"the {PERCENTILE} percentile"]):
        if place and all(extremes == percentiles for extremes, percentiles in gathered.values()):
            return
        action = f"Calibrate {scope.describe(dtypes, 'the model')} on these inputs, with {method}"
        trial = scope.trials.try_setting(action, dtypes, partial(run, place))
        if trial and len(dtypes) == 1:
            ((low, high),) = gathered[trial.sample_count][place].values()
            trial = replace(trial, action=f"{action} ({low:.3g} to {high:.3g})")
        yield trial


def _are_symmetric(all_params: Iterable[QuantParams]) -> bool:
    signed = [params.limits for params in all_params if params.limits and params.limits[0] < 0]
    return bool(signed) and all(abs(low + high) < 0.02 * high for low, high in signed)


def _change_weights(scope: Scope) -> Iterator[Trial | None]:
    """Both remedies come from one reading, and hold only one layer's weights at a time."""
    finer, wider, reach = dict[str, QuantParams](), dict[str, QuantParams](), 0.0
    layers: tuple[set[str], set[str]] = set(), set()
    for name, held in _list_weights(scope):
        # onnxruntime's ConvInteger has one scale, whatever its quantizer is told.
        if held.has_one_scale and all(node.op != "ConvInteger" for node in scope.runs.read_layer(name).nodes):
            finer[held.name], reach = _find_steps(held, is_per_channel=True), max(reach, held.reach)
            layers[0].add(name)
        if held.params and held.params.dtype[-1] in "24":
            wider[held.name] = _find_steps(held, not held.has_one_scale)
            layers[1].add(name)
    gain = _FULL_REACH / min(_FULL_REACH, reach or 1)  # 7 bits stay 7 bits
    finer = {name: replace(params, scale=params.scale * gain) for name, params in finer.items()}
    yield _try_weights(scope, "Quantize {} per channel", finer, layers[0])
    yield _try_weights(scope, "Give {} 8 bits", wider, layers[1])


def _list_weights(scope: Scope) -> Iterator[tuple[str, StoredWeights]]:
    """List the quantized matrices and kernels, each with its layer. No quantizer has these settings for a table."""
    runs = scope.runs
    for name in set(runs.quantization.weighted).intersection(scope.layers):
        if scope.paired.setup.topology.op(name) not in TABLE_OPS:
            weights = runs.read_layer(name).weights
            yield from ((name, held) for held in weights if held.reach and held.original.ndim > 1)


def _try_weights(scope: Scope, action: str, steps: dict[str, QuantParams], layers: set[str]) -> Trial | None:
    if not steps:
        return None
    what = f"the weights of {scope.describe(layers, '')}" if scope.culprits else "the weights"
    run = methodcaller("run_with_weights", steps, layers)
    return scope.trials.try_setting(action.format(what), layers, run)


def _find_steps(held: StoredWeights, is_per_channel: bool) -> QuantParams:
    """Find the 8-bit steps at which the largest weight of each block, channel or tensor gets the last code."""
    sizes = np.abs(held.original)
    block_size = held.params.block_size if held.params and sizes.ndim == 2 else 0
    axis = 0 if block_size else held.axis % sizes.ndim
    if block_size:
        peaks = np.array(
            [sizes[start : start + block_size].max(0) for start in range(0, len(sizes), block_size)]
        )
    else:
        peaks = sizes.max(tuple(other for other in range(sizes.ndim) if not is_per_channel or other != axis))
    steps = np.asarray(np.where(peaks > 0, peaks / _FULL_REACH, 1), np.float32)
    return QuantParams(steps, np.zeros((), np.float32), "int8", axis, block_size)


# Each remedy, with the causes for which it is tried on culprits.
_REMEDIES: tuple[tuple[Callable[[Scope], Iterator[Trial | None]], set[str]], ...] = (
    (_leave_operators_in_float, set()),
    (_widen_activations, {"coarse", "rounding"}),
    (_calibrate_again, {"coarse", "rounding", "clipping"}),
    (_change_weights, {"weights"}),
)
