"""Set each verdict, with default flags or --metric, beside the task's own metric from plain onnxruntime or LiteRT.

The metric is measured first, on the same samples and on any fresh ones. A job between its two limits is borderline.
"""

import argparse
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

import tracediff
from scripts.benchmarks.helpers.jobs import metrics, prepare_job, vision
from scripts.benchmarks.helpers.jobs.running import run_for_outputs
from scripts.benchmarks.helpers.real_models import load_feeds


@dataclass(frozen=True)
class Task:
    metric: Callable[[metrics.Outputs, metrics.Outputs], float]
    broken_below: float
    sound_from: float


@dataclass(frozen=True)
class Case:
    prepare: Callable[[], vision.Files]
    task: Task
    is_fast: bool = False  # Enough for a large model that is far from the bar.


LABELS = Task(metrics.top_class_kept, 0.9, 0.98)
WORDS = Task(metrics.words_kept, 0.9, 0.98)
STATES = Task(metrics.sentence_cosine, 0.95, 0.995)
VOICE = Task(metrics.spectrogram_likeness, 0.75, 0.95)
RECONSTRUCTION = Task(metrics.reconstruction_kept, 0.75, 0.9)
OVERLAPS = {
    "yolov8n": Task(metrics.yolo_overlap, 0.875, 0.925),
    "centerface": Task(metrics.centerface_overlap, 0.875, 0.925),
    "ultraface": Task(metrics.ultraface_overlap, 0.875, 0.925),
}
JOB_TASKS = {
    "distilbert-static": LABELS,
    "distilbert-dynamic": LABELS,
    "gpt2-4bit": LABELS,
    "gpt2-dynamic-step": LABELS,
    "t5-fp16": STATES,
    "minilm-published": STATES,
    "resnet18-fp16": LABELS,
    "whisper-static": WORDS,
    "piper-fp16": VOICE,
    "piper-dynamic": VOICE,
}

CLOSE_CALLS = {"distilbert-dynamic", "resnet18-fp16"}  # A culprit raises the bar, and a fast run seeks none.


def prepare_files(name: str) -> vision.Files:
    job = prepare_job(name)
    return vision.Files(job.reference, job.candidate, job.inputs)


CASES = {
    **{
        f"{model}-{conversion}": Case(partial(vision.prepare_detector, model, conversion), task)
        for model, task in OVERLAPS.items()
        for conversion in vision.CONVERSIONS
    },
    "tiny-vww": Case(partial(vision.prepare_tiny, "vww"), LABELS),
    "tiny-resnet": Case(partial(vision.prepare_tiny, "resnet"), LABELS),
    "tiny-anomaly": Case(partial(vision.prepare_tiny, "anomaly"), RECONSTRUCTION),
    **{
        name: Case(partial(prepare_files, name), task, is_fast=name not in CLOSE_CALLS)
        for name, task in JOB_TASKS.items()
    },
}


def measure_truth(files: vision.Files, task: Task, with_fresh: bool) -> tuple[float, str]:
    """Return the mean of the task's metric, and what it says of the candidate."""
    feeds = load_feeds(files.inputs) + (load_feeds(files.inputs.with_name("fresh")) if with_fresh else [])
    # Plain onnxruntime draws other noise for each side, so a voice's two noise scales are set to zero.
    feeds = [feed | {"scales": feed["scales"] * [0, 1, 0]} if "scales" in feed else feed for feed in feeds]
    expected, outputs = (run_for_outputs(model, feeds) for model in (files.reference, files.candidate))
    value = float(np.nanmean(list(map(task.metric, outputs, expected))))
    return (
        value,
        "sound" if value >= task.sound_from else "broken" if value < task.broken_below else "borderline",
    )


def grade(truth: str, status: str) -> str:
    if truth == "borderline":
        return truth
    if truth == "sound":
        return {"ok": "right", "inconclusive": "undecided"}.get(status, "false alarm")
    return "false ok" if status == "ok" else "right"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(CASES)} (default: all)")
    parser.add_argument(
        "--metric", action="store_true", help="give the metric, with a drop midway between its limits"
    )
    arguments = parser.parse_args()
    names = arguments.names or list(CASES)
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"unknown job {unknown[0]!r}; choose from {', '.join(CASES)}")
    logging.disable(logging.WARNING)  # The quantizers warn of every tensor that they skip.
    grades = Counter[str]()
    for name in names:
        case = CASES[name]
        files = case.prepare()
        value, truth = measure_truth(files, case.task, with_fresh=not arguments.metric)
        if arguments.metric:
            drop = 1 - (case.task.broken_below + case.task.sound_from) / 2
            report = tracediff.compare(*files, fast=True, metric=case.task.metric, max_drop=drop)
            print(
                f"{name}: the report's metric differs from plain numpy's by {report.metric.candidate - value:.1e}"
            )
        else:
            report = tracediff.compare(*files, fast=case.is_fast)
        verdict = report.verdict
        grades[mark := grade(truth, verdict.status)] += 1
        snr = "no SNR" if verdict.snr_db is None else f"{verdict.snr_db:.1f} dB"
        print(f"{name}: {case.task.metric.__name__} {value:.3f}, {truth}; {verdict.status}, {snr}; {mark}")
        print(f"    {verdict.answers['loss'][0]} {' '.join(verdict.culprits[:8])}", flush=True)
    print(
        ", ".join(
            f"{mark}: {grades[mark]}"
            for mark in ("right", "false ok", "false alarm", "undecided", "borderline")
        )
    )


if __name__ == "__main__":
    main()
