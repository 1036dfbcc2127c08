"""Run `fix` as its user would, in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any


def run_fix(reference: Path, candidate: Path, inputs: Path, fixed: Path, *flags: str) -> dict[str, Any]:
    """Return what --json writes, with the process's `cpu_seconds` and `peak_gb`."""
    report = fixed.with_suffix(".json")
    arguments = ["fix", reference, candidate, "-i", inputs, "-o", fixed, "--json", report, *flags]
    process = subprocess.Popen([sys.executable, "-m", "tracediff", *arguments], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"fix failed on {candidate}")
    costs = {"cpu_seconds": usage.ru_utime + usage.ru_stime, "peak_gb": usage.ru_maxrss / 2**20}
    return json.loads(report.read_text()) | costs


def describe_repair(report: dict[str, Any]) -> str:
    before, after = report["before"], report["after"]
    spread = " ({:.1f} to {:.1f})".format(*after["snr_range_db"]) if after["snr_range_db"] else ""
    moved = sum(len(report[f"moved_to_{where}"]) for where in ("8_bits", "16_bits", "float"))
    return (
        f"printed {after['snr_db']:.1f} dB{spread}; {moved} of {report['layer_count']} layers moved; "
        f"{before['file_bytes'] / 1e6:.1f} to {after['file_bytes'] / 1e6:.1f} MB; "
        f"{before['latency_ms']:.1f} to {after['latency_ms']:.1f} ms; "
        f"{report['cpu_seconds']:.0f} CPU-seconds, {report['peak_gb']:.1f} GB"
    )
