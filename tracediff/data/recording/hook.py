"""Save each feed of onnxruntime. A copy of this file is the `sitecustomize` of the user's program.

It must run on Python 3.6 without tracediff, print nothing, and let no error of its own reach the program.
It takes no lock, which a fork could leave held: threads and processes meet only in files that they append to.
"""

import functools
import importlib
import json
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

SETTINGS, LOG, USED, MODEL = "settings.json", "log", "used", "model"
BLOCK = 4096  # bytes of feeds, for each byte of a model's file USED

_HERE = Path(__file__).parent
_DTYPES = {"float": "float32", "double": "float64", "string": "str"}


@functools.lru_cache(None)
def _log(key: str, source: str, problem: str = "") -> None:
    with suppress(OSError), (_HERE / LOG).open("ab", 0) as file:
        file.write(json.dumps([key, source, problem]).encode() + b"\n")


class _Recorder:
    """Saves the feeds of one session."""

    def __init__(self, model: Any) -> None:
        import hashlib

        settings = json.loads((_HERE / SETTINGS).read_text())
        self.content = model if isinstance(model, bytes) else None
        self.source = "" if self.content else os.path.abspath(model)  # noqa: PTH100 (a link keeps its name)
        stamp = self.content or ascii([Path(model).resolve(), Path(model).stat().st_mtime_ns]).encode()
        self.key = hashlib.sha256(stamp).hexdigest()[:16]
        self.folder, self.blocks = Path(settings["folder"], self.key), settings["limit"] // BLOCK

    def save(self, session: Any, feed: Any) -> Any:
        """Write a file, under a name that does not count yet. Give None once the limit is reached."""
        import zipfile

        import numpy as np

        _log(self.key, self.source)
        self.folder.mkdir(exist_ok=True)
        if self.content:
            (self.folder / MODEL).write_bytes(self.content)
            self.content = None
        with (self.folder / USED).open("ab", 0) as used:
            if used.tell() > self.blocks:
                return None
            types = {own.name: own.type for own in session.get_inputs()}
            arrays = {name: _to_array(name, feed[name], types[name]) for name in feed if name in types}
            used.write(bytes(1 + sum(array.nbytes + 512 for array in arrays.values()) // BLOCK))
            place = used.tell()  # which also orders the steps of all threads and processes
        if place > self.blocks:
            return None
        path = self.folder / f"{place:015}-{os.getpid()}-{threading.get_ident()}.partial"
        with zipfile.ZipFile(str(path), "w") as archive:  # numpy's savez refuses an input named "file"
            for name, array in arrays.items():
                with archive.open(name + ".npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
        return path


def _to_array(name: str, value: Any, kind: str) -> Any:
    import ctypes

    import numpy as np

    if not kind.startswith("tensor("):
        raise ValueError(f"the input {name} is a {kind}, which a .npz cannot hold")
    dtype = np.dtype(_DTYPES.get(kind[7:-1], kind[7:-1]))
    if not isinstance(value, dict):
        return np.asarray(value.numpy() if hasattr(value, "numpy") else value, dtype)
    if value["device_type"] != "cpu":
        raise ValueError(f"the input {name} is bound to an address on {value['device_type']}; run on the CPU")
    size = int(np.prod(value["shape"])) * dtype.itemsize
    return np.frombuffer(ctypes.string_at(value["buffer_ptr"], size), dtype).reshape(value["shape"])


def _wrap(owner: Any, method: str, before: Any) -> None:
    """Call `before` with the method's arguments. What it returns, if anything, is called if the method succeeds."""
    original = getattr(owner, method, None)
    if original is None:  # an older onnxruntime
        return

    def attempt(action: Any, target: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            return action and action(target, *arguments, **keywords)
        except Exception as error:
            recorder = getattr(target, "_tracediff", None)
            _log(getattr(recorder, "key", ""), getattr(recorder, "source", ""), str(error))
            return None

    @functools.wraps(original)
    def wrapper(self: Any, *arguments: Any, **keywords: Any) -> Any:
        after = attempt(before, self, *arguments, **keywords)
        result = original(self, *arguments, **keywords)
        attempt(after, self)
        return result

    setattr(owner, method, wrapper)


def _open(_: Any, path_or_bytes: Any, *rest: Any, **keywords: Any) -> Any:
    return lambda session: setattr(session, "_tracediff", _Recorder(path_or_bytes))


def _run(session: Any, output_names: Any, input_feed: Any = None, *rest: Any, **keywords: Any) -> Any:
    """Save first, since a run may write into its inputs. Keep the file only if the runtime accepts the feed."""
    path = session._tracediff.save(session, keywords.get("input_dict_ort_values", input_feed))
    return path and (lambda _: path.rename(path.with_suffix(".npz")))


def _list_bound(binding: Any) -> Any:
    return vars(binding).setdefault("_tracediff_inputs", {})


def _bind(binding: Any, name: str, *value: Any, **named: Any) -> None:
    _list_bound(binding)[name] = [*value, *named.values()][0]


def _bind_address(binding: Any, name: str, *rest: Any, **named: Any) -> None:
    fields = ("device_type", "device_id", "element_type", "shape", "buffer_ptr")
    _list_bound(binding)[name] = dict(zip(fields, rest), **named)  # noqa: B905 (not in Python 3.6)


def _patch(runtime: Any) -> None:
    session, binding = getattr(runtime, "InferenceSession", None), getattr(runtime, "IOBinding", None)
    _wrap(session, "__init__", _open)
    for method in ("run", "run_async", "run_with_ort_values"):
        _wrap(session, method, _run)
    _wrap(
        session, "run_with_iobinding", lambda own, iobinding, *_, **__: _run(own, (), _list_bound(iobinding))
    )
    _wrap(binding, "bind_cpu_input", _bind)
    _wrap(binding, "bind_ortvalue_input", _bind)
    _wrap(binding, "bind_input", _bind_address)
    _wrap(binding, "clear_binding_inputs", lambda own: _list_bound(own).clear())


class _Finder:
    """Patches onnxruntime once the program imports it. Importing it here would come before the program's settings."""

    def find_spec(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        if name != "onnxruntime":
            return None
        later: Any = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (own.find_spec(name, *arguments, **keywords) for own in later if hasattr(own, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                if hasattr(module, "InferenceSession") and module.__name__ == name:
                    _patch(module)

            spec.loader.exec_module = execute_and_patch
        return spec


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    # Give way to the user's own sitecustomize. Python ignores the ImportError where there is none.
    sys.path[:] = [entry for entry in sys.path if Path(entry) != _HERE]
    del sys.modules[__name__]
    importlib.import_module(__name__)
