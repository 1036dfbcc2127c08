"""Give a module and its export the same samples, and make a dump of the module's hooked values.

Only one sample's values are held; any other's are computed again when read.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from tracediff.base.arrays import Array, Tensors
from tracediff.base.errors import TracediffError, collect_warnings, first_few, pluralize, warn
from tracediff.base.progress import track
from tracediff.base.resources import MOST_SAMPLES
from tracediff.data.inputs.finding import find_inputs
from tracediff.data.inputs.images import Preprocessing
from tracediff.data.inputs.samples import Inputs
from tracediff.graph.model import InputSpec, Model
from tracediff.pairing.dumps.dump import DumpFolder
from tracediff.pairing.eager.hooks import Call, Run, list_tensors, run_module, to_array
from tracediff.pairing.eager.recording import Readout, Recording
from tracediff.pairing.values.entries import Entry, TensorFile

_ARRAYS = (torch.Tensor, np.ndarray)


@dataclass(frozen=True)
class _HookedValue(TensorFile):
    run: Callable[[], Run] = field(default=Run, compare=False)

    @property
    def is_raw(self) -> bool:
        return False

    def read(self, dtypes: Sequence[str]) -> list[Array]:
        if self.member not in (values := self.run().values):
            raise TracediffError(
                f"{self.path} does not repeat itself: a second run on one sample never gave {self.member}. "
                "Reset its state at the start of forward, or hold that state in buffers."
            )
        return [values[self.member]]


def record_module(
    module: Any, export: Model, given: Any, preprocessing: Preprocessing | None
) -> tuple[Recording, Inputs]:
    """Run the module on the `given` samples, and return them as the export's inputs too."""
    module = getattr(module, "_orig_mod", module)  # what torch.compile wraps
    path = Path(type(module).__name__)

    def run_sample(sample: int, as_given: bool = False) -> Run:
        arguments = call(sample)
        try:
            return run_module(module, arguments, as_given)
        except Exception as error:
            raise TracediffError(
                f"The module {path} fails on sample {inputs.labels[sample]} ({type(error).__name__}: {error}). "
                "Give each sample as a tuple of its arguments, as torch.onnx.export took them, and with no label."
            ) from error

    with collect_warnings() as warnings:
        inputs, call = find_calls(module, export.inputs, given, preprocessing)
        run = lru_cache(1)(run_sample)
        if any(part.training for part in module.modules()):
            _warn_if_training_matters(path, run(0), partial(run_sample, 0, as_given=True))
        firsts, readouts = _survey(map(run, track(range(len(inputs)), "Running the module")))
        first = run(0)
        outputs = _name_outputs(export, first, firsts)
        _warn_of_untested(readouts, export)
    given_names = {firsts.get(name) for name in first.inputs} - set(outputs.values())
    names = [name for name in dict.fromkeys(firsts.values()) if name not in given_names]
    samples = {
        f"{sample}": {("", n): Entry(n, _HookedValue(path, n, run=partial(run, sample))) for n in names}
        for sample in range(len(inputs))
    }
    recording = Recording(
        "pytorch",
        DumpFolder(path),
        samples,
        {},
        is_ordered=True,
        warnings=tuple(warnings),
        version=str(torch.__version__),
        modules=[name for name, _ in module.named_modules()],
        owners={name: first.owners[name] for name in names},
        outputs=outputs,
        readouts=readouts,
    )
    return recording, inputs


def _survey(runs: Iterable[Run]) -> tuple[dict[str, str], dict[Readout, Sequence[str]]]:
    """For each name that every run has, find the first that always has the same values. Also gather the readouts."""
    histories: dict[str, tuple[int, ...]] | None = None
    readouts = defaultdict[Readout, dict[str, None]](dict)
    for run in runs:
        known = dict.fromkeys(run.values, ()) if histories is None else histories
        histories = {n: (*past, id(run.values[n])) for n, past in known.items() if n in run.values}
        for readout, value in run.readouts:
            readouts[readout][value] = None
    first_with: dict[tuple[int, ...], str] = {}
    firsts = {name: first_with.setdefault(history, name) for name, history in (histories or {}).items()}
    return firsts, {readout: list(values) for readout, values in readouts.items()}


def _name_outputs(export: Model, run: Run, firsts: dict[str, str]) -> dict[str, str]:
    """Find each output's result. Exporters keep their order; where the count differs, only a dict's keys are sure."""
    outputs, results = export.topology.outputs, run.outputs
    if not results:
        raise TracediffError("The module returns no tensor. Return tensors, or tuples or dicts of them.")
    named = {name: results[f":{name}"] for name in outputs if f":{name}" in results}
    if len(named) < len(outputs) == len(results):
        named = dict(zip(outputs, results.values(), strict=True))
    return {name: firsts[entry] for name, entry in named.items() if entry in firsts}


def _warn_if_training_matters(path: Path, in_eval: Run, run_as_given: Callable[[], Run]) -> None:
    try:
        values = run_as_given().values
    except TracediffError:  # as a BatchNorm fails on one value per channel
        values = {}
    if not all(
        name in values and np.array_equal(values[name], in_eval.values[name], equal_nan=True)
        for name in in_eval.outputs.values()
    ):
        warn(
            "training-mode",
            f"{path} is in training mode, which changes its results. It was run in eval mode, and left as it was. "
            "Call .eval() before you export it or compare results yourself.",
        )


def _warn_of_untested(readouts: dict[Readout, Sequence[str]], export: Model) -> None:
    """Warn of a readout that always gave one value: an export that froze it is right on such samples."""
    same = [readout for readout, values in readouts.items() if len(values) == 1 and not readout.is_library]
    if same and not any(node.metadata_props for node in export.proto.graph.node):  # torch.export freezes none
        places = first_few((f"{readout.module or 'the top module'} {readout}" for readout in same), 3)
        warn(
            "untested-value",
            f"Tracing freezes a value that forward reads from a tensor: {places}. Every sample gave the same value "
            "there, so add samples that give another.",
        )


def find_calls(
    module: Any, specs: Sequence[InputSpec], given: Any, preprocessing: Preprocessing | None
) -> tuple[Inputs, Callable[[int], Call]]:
    """Find the export's samples, and a function that gives the module's arguments for each.

    Besides all that `compare` takes, a sample may be the module's own arguments: a tensor, or a tuple.
    """
    items = [] if isinstance(given, Inputs) else _list_items(given)
    split = [_split(module, specs, item) for item in items]
    if split and all(split):
        feeds, calls = zip(*filter(None, split), strict=True)
    else:
        feeds, calls = tuple(both[0] if both else item for both, item in zip(split, items, strict=True)), ()
    inputs = (given if isinstance(given, Inputs) else find_inputs(feeds, preprocessing)).adapt(specs)

    def call(sample: int) -> Call:
        feed = inputs.feed(sample, specs)  # which also checks it
        chosen = calls[sample] if calls and calls[sample] else _call_with(module, feed)
        return Call(*tree_map_only(_ARRAYS, lambda values: _to_tensor(module, values), tuple(chosen)))

    return inputs, call


def _list_items(given: Any) -> list[Any]:
    is_one = isinstance(given, (*_ARRAYS, str, bytes, Mapping)) or _is_arguments(given)
    if is_one or not (isinstance(given, Iterable) or hasattr(given, "__getitem__")):
        return [given]
    # A generator may refill one tensor for each sample.
    items = [tree_map_only(_ARRAYS, _copy, item) for item in islice(given, MOST_SAMPLES + 1)]
    if len(items) > MOST_SAMPLES:
        raise TracediffError(
            f"The inputs still go on after {MOST_SAMPLES:,} samples. Take a few, as with itertools.islice(inputs, 32)."
        )
    return items


def _is_arguments(given: Any) -> bool:
    return isinstance(given, tuple) and any(isinstance(part, _ARRAYS) for part in given)


def _copy(values: Any) -> Any:
    return values.copy() if isinstance(values, np.ndarray) else values.detach().clone()


def _split(module: Any, specs: Sequence[InputSpec], item: Any) -> tuple[Tensors, Call | None] | None:
    """Make a sample's feed, and its call if the feed does not say all. None for a path."""
    names = [spec.name for spec in specs]
    if isinstance(item, Mapping):
        if set(item) <= set(names) or not set(item) <= set(_list_parameters(module)):
            return tree_map_only(torch.Tensor, to_array, dict(item)), None
        call, named = Call((), dict(item)), dict(item)
    elif isinstance(item, (*_ARRAYS, tuple, list)):
        call = Call((item,) if isinstance(item, _ARRAYS) else tuple(item), {})
        named = dict(zip(_list_parameters(module), call.args, strict=False))
    else:
        return None
    ordered = call.args or [named[name] for name in _list_parameters(module) if name in named]
    tensors = [tensor for _, tensor in list_tensors(tree_map_only(np.ndarray, torch.tensor, ordered))]
    if set(names) <= named.keys() and all(isinstance(named[n], (*_ARRAYS, int, float)) for n in names):
        if lost := [name for name in named if name not in names and isinstance(named[name], _ARRAYS)]:
            warn("lost-input", f"The export has no input {first_few(lost)}: it is unused there, or frozen.")
        return tree_map_only(torch.Tensor, to_array, {name: named[name] for name in names}), call
    if len(tensors) != len(names):
        raise TracediffError(
            f"The module is given {pluralize(len(tensors), 'tensor')}, but its export takes {first_few(specs, 8)}. "
            "An exporter drops an input that is unused, or that it froze. Give one sample as a tuple and several as "
            "a list, and export with input_names that are those of forward's parameters."
        )
    return dict(zip(names, map(to_array, tensors), strict=True)), call


def _list_parameters(module: Any) -> list[str]:
    if isinstance(module, torch.jit.ScriptModule):
        return [argument.name for argument in module.forward.schema.arguments[1:]]
    parameters = inspect.signature(module.forward).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def _call_with(module: Any, feed: Tensors) -> Call:
    """Pass a feed by name where the export's inputs are named after forward's parameters, or else in order."""
    return Call((), feed) if feed.keys() <= set(_list_parameters(module)) else Call(tuple(feed.values()), {})


def _to_tensor(module: Any, values: Any) -> Any:
    """Make a copy on the module's device, since it may work in place. NumPy's floats take the module's type."""
    weight = next((t for t in chain(module.parameters(), module.buffers()) if t.is_floating_point()), None)
    tensor = _copy(values) if isinstance(values, torch.Tensor) else torch.tensor(np.array(values, order="C"))
    if isinstance(values, np.ndarray) and tensor.is_floating_point():
        tensor = tensor.to(torch.float32 if weight is None else weight.dtype)
    return tensor if weight is None else tensor.to(weight.device)
