"""Run tracediff on real jobs, with nothing planted, and hold what it says against each job's own score.

Each printed remedy is then followed in the real quantizer. The result is scored on the same samples, and on fresh ones.
"""

import argparse
import logging
import tempfile
import time
from pathlib import Path

import tracediff
from scripts.benchmarks.helpers.jobs import JOBS, PreparedJob, prepare_job
from scripts.benchmarks.helpers.settings import follow_remedy

TRUTHS = {True: "broken", False: "sound", None: "borderline"}
QUANTIZERS = ("static", "dynamic", "4bit")


def follow_remedies(job: PreparedJob, remedies: list[dict]) -> None:
    for remedy in remedies if job.job.conversion in QUANTIZERS else ():
        if (settings := follow_remedy(remedy, job.inputs)) is None:
            continue
        with tempfile.TemporaryDirectory() as scratch:
            job.quantize(model := Path(scratch) / "again.onnx", **settings)
            report = tracediff.compare(job.reference, model, job.inputs, fast=True)
            verdict, plain = report.verdict, report.outputs[0].snr_db
            reached = f'"{verdict.summary}"' if verdict.snr_db is None else f"{verdict.snr_db:.1f} dB"
            # Once its labels hold, a classifier is judged on another figure.
            reached += "" if plain is None else f" (plain: {plain:.1f} dB)"
            figures = f"printed {remedy['snr_db']:.1f} dB, reached {reached}"
            print(f"    {remedy['action']}: {figures}; fresh: {job.score(model).text}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(JOBS)} (default: all)")
    parser.add_argument("--no-remedies", action="store_true", help="do not follow the remedies")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)  # The quantizers warn of every tensor that they skip.
    for name in arguments.names or JOBS:
        job, start = prepare_job(name), time.process_time()
        report = tracediff.compare(job.reference, job.candidate, job.inputs).to_dict()
        seconds, verdict, first = time.process_time() - start, report["verdict"], report["layers"][0]
        print(
            f"{name} ({TRUTHS[job.is_broken]}; fresh: {job.score(job.candidate).text}; {seconds:.0f} CPU-seconds)"
        )
        print(f"    {verdict['status']}, {verdict['snr_db']} dB, {first['cause']} at {first['tensor']}")
        print(f"    {verdict['summary']}", flush=True)
        if not arguments.no_remedies:
            follow_remedies(job, report["remedies"])


if __name__ == "__main__":
    main()
