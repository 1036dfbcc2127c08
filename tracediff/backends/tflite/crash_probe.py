"""Run a quantized file once in another process, since LiteRT's integer kernels abort on scales they cannot take."""

import io
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tracediff.backends.tflite.interpreter import run_flatbuffer
from tracediff.base.arrays import Array


def crashes(content: bytes, inputs: Sequence[Array], provider: str) -> bool:
    """An ordinary error is no crash: the caller's own run will report it."""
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
