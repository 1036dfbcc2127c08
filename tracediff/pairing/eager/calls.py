"""Give a module and its export the same samples: the module's as arguments, and the export's as feeds."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from tracediff.base.arrays import Tensors
from tracediff.base.errors import TracediffError, first_few, pluralize, warn
from tracediff.base.resources import MOST_SAMPLES
from tracediff.data.inputs.finding import find_inputs
from tracediff.data.inputs.images import Preprocessing
from tracediff.data.inputs.samples import Inputs
from tracediff.graph.model import InputSpec
from tracediff.pairing.eager.hooks import Call, list_tensors, to_array

_ARRAYS = (torch.Tensor, np.ndarray)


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
