"""LiteRT's interpreter, which is imported only when a .tflite file is given."""

import io
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tracediff.base.arrays import Array
from tracediff.base.errors import TracediffError, import_extra

# Each --provider, with the resolver that gives its kernels. The first is the plain interpreter's.
PROVIDERS = {"XNNPACK": "AUTO", "BUILTIN": "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "REFERENCE": "BUILTIN_REF"}


def _import_litert(module: str) -> Any:
    return import_extra(f"ai_edge_litert.{module}", "A TFLite model needs LiteRT", "tflite", "ai-edge-litert")


def import_schema() -> Any:
    return _import_litert("schema_py_generated")


def load_interpreter(content: bytes, provider: str) -> Any:
    """Load a flatbuffer. Raises ValueError if it is not sound."""
    litert = _import_litert("interpreter")
    resolver = litert.OpResolverType[PROVIDERS[provider]]
    return litert.Interpreter(model_content=content, experimental_op_resolver_type=resolver)


def run_flatbuffer(content: bytes, inputs: Sequence[Array], provider: str, path: Path) -> list[Array]:
    """Give the outputs, in order. The interpreter is a new one, so that a model with state starts afresh."""
    try:
        interpreter = load_interpreter(content, provider)
        fed = list(zip(interpreter.get_input_details(), inputs, strict=True))
        for details, values in fed:
            if tuple(details["shape"]) != values.shape:
                interpreter.resize_tensor_input(details["index"], values.shape)
        interpreter.allocate_tensors()
        for details, values in fed:
            interpreter.set_tensor(details["index"], values)
        interpreter.invoke()
        return [np.asarray(interpreter.get_tensor(d["index"])) for d in interpreter.get_output_details()]
    except (ValueError, RuntimeError) as error:
        is_delegate = "xnn" in str(error).lower()
        advice = " Try --provider BUILTIN, which leaves the delegate out." if is_delegate else ""
        reason = " ".join(str(error).split()).removesuffix(".")
        raise TracediffError(f"LiteRT could not run {path}: {reason}.{advice}") from error


def crashes(content: bytes, inputs: Sequence[Array], provider: str) -> bool:
    """Run the file in another process, since LiteRT's integer kernels abort on scales that they cannot take.

    An ordinary error is no crash: the caller's own run will report it.
    """
    np.savez(packed := io.BytesIO(), np.frombuffer(content, np.uint8), *inputs)
    finished = subprocess.run(
        [sys.executable, "-P", "-m", __name__, provider],
        input=packed.getvalue(),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        check=False,
    )
    return finished.returncode not in (0, 1)


if __name__ == "__main__":
    stored, *fed = np.load(io.BytesIO(sys.stdin.buffer.read())).values()
    run_flatbuffer(stored.tobytes(), fed, sys.argv[1], Path())
