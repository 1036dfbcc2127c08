"""Run a PyTorch module once, and keep what each submodule took and gave. The module is left as it was."""

import dataclasses
import sys
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tracediff.base.arrays import Array, Tensors
from tracediff.pairing.eager.recording import Readout

_READOUTS = {"item", "tolist", "numpy", "__array__", "__float__", "__int__", "__index__"}
_READOUTS |= {"__bool__", "equal", "allclose", "is_nonzero"}
_MOST_SHOWN = 4  # values of a tensor that is read out


class Call(NamedTuple):
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


@dataclass
class Run:
    """A result is named `conv`, a second call's `conv@2`, a part `lstm:0`, and an argument `conv:in0`."""

    values: Tensors = field(default_factory=dict)  # in the order of execution; equal ones share an array
    owners: dict[str, str] = field(default_factory=dict)  # the module that was running when each appeared
    inputs: list[str] = field(default_factory=list)
    outputs: dict[str, str] = field(default_factory=dict)  # by their place in the result, such as ":logits"
    readouts: list[tuple[Readout, str]] = field(default_factory=list)


def list_tensors(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the tensors in a nested value, in the order in which the exporters flatten it."""
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = {item.name: getattr(value, item.name, None) for item in dataclasses.fields(value)}
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from list_tensors(part, f"{path}:{key}")


def to_array(tensor: Any) -> Array:
    """Make a copy, since a later operator may work in place. NumPy has no bfloat16, and ONNX no complex type."""
    tensor = tensor.detach().cpu()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    elif tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64):
        tensor = tensor.float()
    return tensor.numpy(force=True).copy()


def run_module(module: Any, call: Call, as_given: bool = False) -> Run:
    """Run in eval mode, which is what an export means; or in the mode that each submodule is given in."""
    recorder, parts = _Recorder(), dict(module.named_modules())
    with ExitStack() as undo:
        undo.enter_context(torch.no_grad())
        undo.enter_context(torch.random.fork_rng(devices=[]))
        torch.default_generator.manual_seed(0)  # a sample is run more than once
        # The fused path of attention hides its submodules and zeroes the padding, and no exporter takes it.
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        for name, part in parts.items():
            undo.callback(setattr, part, "training", part.training)
            for key, buffer in list(part.named_buffers(recurse=False)):  # a run may update its state
                undo.callback(setattr, part, key, buffer)
                setattr(part, key, buffer.clone())
            if name and not isinstance(part, torch.jit.ScriptModule):
                before, after = partial(recorder.enter, name), partial(recorder.leave, name)
                undo.enter_context(part.register_forward_pre_hook(before, with_kwargs=True))
                undo.enter_context(part.register_forward_hook(after))
        for part in () if as_given else parts.values():
            part.training = False
        run = recorder.run
        run.inputs = list(recorder.keep(":in", tuple(call)).values())
        with recorder:
            result = module(*call.args, **call.kwargs)
        run.outputs = recorder.keep("", result)
    return run


class _Recorder(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.run = Run()
        self._running, self._calls = [""], Counter[str]()
        self._arrays: dict[tuple[Any, ...], Array] = {}
        self._is_keeping = False

    def enter(self, name: str, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._calls[name] += 1
        self.keep(self._name_call(name), {f"in{n}": arg for n, arg in enumerate(args)} | dict(kwargs))
        self._running.append(name)

    def leave(self, name: str, module: Any, args: Sequence[Any], result: Any) -> None:
        self.keep(self._name_call(name), result)
        self._running.pop()

    def keep(self, prefix: str, value: Any) -> dict[str, str]:
        """Keep the tensors in `value`, and give each one's name by its place."""
        names, self._is_keeping = {}, True
        for path, tensor in list_tensors(value):
            if tensor.layout == torch.strided and not tensor.is_nested:
                array, name = to_array(tensor), prefix + path
                name = names[path] = name if prefix else f"output{name}()"  # no submodule has this name
                key = array.shape, array.dtype, hash(array.tobytes())
                self.run.values[name] = self._arrays.setdefault(key, array)
                self.run.owners[name] = self._running[-1]
        self._is_keeping = False
        return names

    def _name_call(self, name: str) -> str:
        return name if self._calls[name] == 1 else f"{name}@{self._calls[name]}"

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result, method = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        if method in _READOUTS and args and not (self._is_keeping or isinstance(args[0], torch.nn.Parameter)):
            readout = Readout(self._running[-1], method, *_find_caller())
            shown = (f"{value:.6g}" for value in to_array(args[0]).flat[:_MOST_SHOWN].tolist())
            self.run.readouts.append((readout, str(result) if readout.is_branch else " ".join(shown)))
        return result


def _find_caller() -> tuple[str, bool]:
    """Find the line that called into torch, and whether it is in an installed package."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "numpy"):
        frame = frame.f_back
    path = Path(frame.f_code.co_filename)
    return f"{path.name}:{frame.f_lineno}", path.is_relative_to(sysconfig.get_path("purelib"))
