"""Build a job's files in the cache."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scripts.benchmarks.helpers import real_models

from .scoring import Score
from .table import CONVERSIONS, EXPORTS, JOBS, SAMPLES, Job


@dataclass(frozen=True)
class PreparedJob:
    job: Job
    reference: Path
    candidate: Path
    inputs: Path  # The samples to compare on.
    fresh: Path  # Other samples, for nothing but scoring.
    calibration: Path | None

    @property
    def is_broken(self) -> bool | None:
        """Whether the candidate's user would call it broken; None where it is borderline."""
        return self.job.is_broken

    def score(self, model_path: Path, folder: Path | None = None) -> Score:
        """Score a model against the float one, on the fresh samples or on those in `folder`."""
        feeds = real_models.load_feeds(folder or self.fresh)
        if not feeds:
            raise ValueError(f"{folder or self.fresh} holds no .npz samples")
        return self.job.score(self.reference, model_path, feeds)

    def quantize(self, target_path: Path, **overrides: Any) -> None:
        """Run the tool that made the candidate again, with further keyword arguments."""
        if self.calibration:
            overrides.setdefault("calibration", self.calibration)
        CONVERSIONS[self.job.conversion](self.reference, target_path, **overrides)


def prepare_job(name: str) -> PreparedJob:
    """Build whichever of a job's files are not in the cache yet."""
    if name not in JOBS:
        raise ValueError(f"unknown job {name!r}; choose from {', '.join(JOBS)}")
    job = JOBS[name]
    folder = real_models.find_cache() / "jobs" / job.model
    if job.model in EXPORTS:
        reference = build_once(folder / "float.onnx", EXPORTS[job.model])
    else:
        reference = real_models.prepare(job.model) / "float.onnx"
    samples = build_once(folder / job.samples, lambda draft: _write_samples(job, reference, draft))
    prepared = PreparedJob(
        job,
        reference,
        candidate=folder / f"{job.conversion}.onnx",
        inputs=samples / "inputs",
        fresh=samples / "fresh",
        calibration=samples / "calibration" if job.conversion == "static" else None,
    )
    build_once(prepared.candidate, prepared.quantize)
    return prepared


def build_once(path: Path, write: Callable[[Path], None]) -> Path:
    if not path.exists():
        with real_models.build_atomically(path) as draft:
            write(draft)
    return path


def _write_samples(job: Job, reference: Path, folder: Path) -> None:
    for name, feeds in SAMPLES[job.samples](reference).items():
        real_models.save_feeds(feeds, folder / name)
