"""Variants of the onnxruntime adapter, which stand for toolchains."""

import contextlib
import runpy
import sys
from pathlib import Path

from scripts.benchmarks.helpers.toolchains import ADAPTERS

_FIRST_STEP = "calibration = Reader("


def write_adapter(name="adapter.py", step=""):
    """The `step` runs in the job's folder, with `model` and `keep` at hand."""
    loading = 'import onnx\nmodel = onnx.load("model.onnx")\n'
    text = (ADAPTERS / "onnxruntime_adapter.py").read_text()
    Path(name).write_text(
        text.replace(_FIRST_STEP, f'{loading}{step}\nonnx.save(model, "model.onnx")\n{_FIRST_STEP}')
    )
    return [sys.executable, str(name)]


def run_in_process(monkeypatch):
    """Spare each build the start of a Python, and give the list of the commands that are run."""
    commands = []

    def run(words, log, errors, timeout_s):
        commands.append(words)
        log = log.absolute()
        with monkeypatch.context() as patch, contextlib.chdir("."):
            patch.setattr(sys, "argv", words[1:])
            try:
                runpy.run_path(words[1])
            except SystemExit as stop:
                log.write_text(f"Failed in {Path.home()}/sdk/compiler.cpp\n")
                return stop.code
        return 0

    monkeypatch.setattr("tracediff.backends.toolchain.builder.run_command", run)
    return commands
