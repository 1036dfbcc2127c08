"""`fix` on real jobs, with its default flags. Each result gets the job's own score, on fresh samples.

The export for onnxruntime, with any prepared float model, then goes through the tool that made the candidate,
and is scored in the same way. Other flags, such as --max-memory=2GB, go to `fix`.
"""

import argparse
import json
import logging
import tempfile
from dataclasses import replace
from pathlib import Path

from scripts.benchmarks.helpers.faults import snr_db
from scripts.benchmarks.helpers.jobs import JOBS, PreparedJob, prepare_job
from scripts.benchmarks.helpers.real_models import load_feeds
from scripts.benchmarks.helpers.repairing import describe_repair, read_output, run_fix
from tracediff.export import load_settings
from tracediff.report.exports import find_prepared_copy

DEFAULT_JOBS = [
    "distilbert-static",
    "distilbert-dynamic",
    "gpt2-dynamic",
    "gpt2-4bit",
    "t5-fp16",
    "whisper-static",
]


def describe_fresh(job: PreparedJob, model: Path) -> str:
    feeds = load_feeds(job.fresh)
    fresh_db = snr_db(read_output(job.reference, feeds), read_output(model, feeds))
    return f"fresh: {job.score(model).text}, {fresh_db:.1f} dB; {model.stat().st_size / 1e6:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=DEFAULT_JOBS, metavar="NAME", help=", ".join(JOBS))
    parser.add_argument("--no-export", action="store_true", help="do not quantize again")
    arguments, flags = parser.parse_known_args()
    logging.disable(logging.WARNING)  # The quantizers warn of every tensor that they skip.
    for name in arguments.names:
        job = prepare_job(name)
        with tempfile.TemporaryDirectory() as scratch:
            fixed, again, settings = (
                Path(scratch, file) for file in ("fixed.onnx", "again.onnx", "ort.json")
            )
            report = run_fix(
                job.reference, job.candidate, job.inputs, fixed, "--export", f"onnxruntime={settings}", *flags
            )
            print(
                f"{name}: {describe_repair(report)}\n    repaired, {describe_fresh(job, fixed)}", flush=True
            )
            if not arguments.no_export:
                prepared = find_prepared_copy(settings)
                source = replace(job, reference=prepared) if prepared.exists() else job
                source.quantize(again, **load_settings(settings))
                print(f"    exported, {describe_fresh(job, again)}")
                print(f"    {json.loads(settings.read_text())['note']}", flush=True)


if __name__ == "__main__":
    main()
