"""Prepare real jobs, and print each candidate's own score on the fresh samples."""

import argparse
import logging

from . import JOBS, prepare_job

TRUTHS = {True: "broken", False: "sound", None: "borderline"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(JOBS)} (default: all)")
    names = parser.parse_args().names or list(JOBS)
    if unknown := [name for name in names if name not in JOBS]:
        parser.error(f"unknown job {unknown[0]!r}; choose from {', '.join(JOBS)}")
    logging.disable(logging.WARNING)  # The quantizers warn of every tensor that they skip.
    for name in names:
        job = prepare_job(name)
        print(f"{name:20}{TRUTHS[job.is_broken]:12}{job.score(job.candidate).text}", flush=True)


if __name__ == "__main__":
    main()
