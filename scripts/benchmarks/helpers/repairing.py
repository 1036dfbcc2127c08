"""Run `fix` as its user would, in a process of its own."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from scripts.benchmarks.helpers.jobs.running import run_model
from scripts.benchmarks.helpers.real_models import Feed


def run_fix(reference: Path, candidate: Path, inputs: Path, fixed: Path, *flags: str) -> dict[str, Any]:
    """Return what --json writes, with the process's `seconds`, `cpu_seconds` and `peak_gb`."""
    report, start = fixed.with_suffix(".json"), time.perf_counter()
    arguments = ["fix", reference, candidate, "-i", inputs, "-o", fixed, "--json", report, *flags]
    process = subprocess.Popen([sys.executable, "-m", "tracediff", *arguments], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"fix failed on {candidate}")
    costs = {"cpu_seconds": usage.ru_utime + usage.ru_stime, "peak_gb": usage.ru_maxrss / 2**20}
    return json.loads(report.read_text()) | costs | {"seconds": time.perf_counter() - start}


def read_output(model: Path, feeds: list[Feed]) -> np.ndarray:
    """Run plain onnxruntime. Logits come less each row's mean, and tokens without the padding."""
    outputs = run_model(model, feeds)
    if outputs[0].ndim == 3 and "attention_mask" in feeds[0]:
        outputs = [tokens[feed["attention_mask"] == 1] for tokens, feed in zip(outputs, feeds, strict=True)]
    values = np.concatenate(outputs, dtype=float)
    is_logits = onnx.load(model).graph.output[0].name == "logits"
    return values - values.mean(axis=-1, keepdims=True) if is_logits else values


def describe_repair(report: dict[str, Any]) -> str:
    before, after = report["before"], report["after"]
    spread = " ({:.1f} to {:.1f})".format(*after["snr_range_db"]) if after["snr_range_db"] else ""
    moved = sum(len(report[f"moved_to_{where}"]) for where in ("8_bits", "16_bits", "float"))
    return (
        f"printed {after['snr_db']:.1f} dB{spread}; {moved} moved; "
        f"{before['file_bytes'] / 1e6:.1f} to {after['file_bytes'] / 1e6:.1f} MB; "
        f"{before['latency_ms']:.1f} to {after['latency_ms']:.1f} ms; "
        f"{report['seconds']:.1f} s, {report['cpu_seconds']:.1f} CPU-seconds, {report['peak_gb']:.1f} GB"
    )
