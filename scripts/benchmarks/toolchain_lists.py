"""Find a list on real toolchains, and hold its printed figure against a separate build, beside the predicted list."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import tracediff
from scripts.benchmarks.helpers.real_models import load_feeds
from scripts.benchmarks.helpers.toolchains import build_apart, find_command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds float.onnx, calibration/ and inputs/")
    parser.add_argument("toolchains", nargs="+", help="NAME, or NAME=ADAPTER.py for an edited adapter")
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--max-builds", type=int, default=12)
    given = parser.parse_args()
    model = given.folder / "float.onnx"
    calibration, inputs = (
        load_feeds(given.folder / part)[: given.samples] for part in ("calibration", "inputs")
    )

    def judge_apart(command: list[str], nodes: list[str]) -> float | None:
        outputs = build_apart(command, model, calibration, inputs, nodes)
        with tempfile.TemporaryDirectory() as dump:
            for sample in range(len(inputs)):
                Path(dump, f"sample_{sample:03}").mkdir()
                for name, stack in outputs.items():
                    np.save(Path(dump, f"sample_{sample:03}", name), stack[sample])
            return tracediff.compare(model, dump, inputs, fast=True).verdict.snr_db

    for name in given.toolchains:
        vendor, _, edited = name.partition("=")
        python, adapter = find_command(vendor)
        command = [python, edited or adapter]
        # Two builds leave none for a trial, so the list is then predicted, as for a dump.
        for builds in (given.max_builds, 2):
            report = tracediff.compare(
                model, inputs=inputs, toolchain=command, calibration=calibration, max_builds=builds
            )
            verdict, facts = report.verdict, report.run["candidate"]["runtime"]
            line = f"{name}: {verdict.status}, {verdict.snr_db:.2f} dB, {facts}"
            for remedy in (remedy for remedy in report.remedies[:1] if remedy.snr_db is not None):
                kind = "printed" if remedy.verified else "predicted"
                built = judge_apart(command, remedy.nodes)
                line += f"; {len(remedy.nodes)} nodes: {kind} {remedy.snr_db:.2f}, built apart {built:.2f}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
