"""Set the figure for a stream beside that of a plain onnxruntime loop, before and after `fix`.

The models are DTLN's first stage and silero-vad, from their wheels. The speech is espeak-ng's, with noise.
"""

import argparse
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort
from onnxruntime.quantization import QuantType

import tracediff
from scripts.benchmarks.helpers.faults import snr_db
from scripts.benchmarks.helpers.jobs import converting, samples, vision
from scripts.benchmarks.helpers.real_models import Feed, save_feeds

SENTENCES = [
    "The ferry leaves at seven, unless the fog comes back.",
    "Please put the blue folder on the second shelf.",
    "Nobody had wound the clock since the summer before.",
    "A small dog barked twice, and then went back to sleep.",
]


def cut_spectra(sound: np.ndarray) -> list[Feed]:
    frames = np.lib.stride_tricks.sliding_window_view(sound, 512)[::128]
    return [{"input_2": np.float32(np.abs(np.fft.rfft(frame)))[None, None]} for frame in frames]


def cut_frames(sound: np.ndarray) -> list[Feed]:
    frames = np.lib.stride_tricks.sliding_window_view(sound, 576)[::512]
    return [{"input": frame[None].copy(), "sr": np.array(16_000)} for frame in frames]


class Job(NamedTuple):
    source: str
    file: str
    cut: Callable[[np.ndarray], list[Feed]]
    state: tuple[str, tuple[int, ...]]
    settings: dict[str, Any]


_SILERO = "silero", "silero_vad/data/silero_vad_16k_op15.onnx", cut_frames, ("state", (2, 1, 128))
JOBS = {
    "dtln": Job(
        "dtln", "livekit/plugins/dtln/models/model_1.onnx", cut_spectra, ("input_3", (1, 2, 128, 2)), {}
    ),
    "silero-matmul": Job(*_SILERO, {"op_types_to_quantize": ["MatMul", "Gemm"]}),
    "silero-16bit": Job(
        *_SILERO, {"activation_type": QuantType.QInt16, "extra_options": {"UseQDQContribOps": True}}
    ),
}


def make_sound(sentences: list[str]) -> np.ndarray:
    sound = np.concatenate([np.pad(samples.speak(text), 8_000) for text in sentences])
    return np.float32(sound + np.random.default_rng(0).normal(0, 0.01, sound.size))


def run_loop(model: Path, job: Job, steps: list[Feed]) -> tuple[np.ndarray, list[Feed]]:
    """Give the first output at every step, and the feeds with their states."""
    session, (name, shape), results, feeds = ort.InferenceSession(model), job.state, [], []
    state = np.zeros(shape, np.float32)
    for step in steps:
        feeds.append(step | {name: state})
        result, state = session.run(None, feeds[-1])
        results.append(result)
    return np.array(results), feeds


def measure(job: Job, folder: Path) -> dict[str, Any]:
    reference, candidate, fixed = (
        vision.fetch(job.source) / job.file,
        folder / "int8.onnx",
        folder / "fixed.onnx",
    )
    calibration, steps = (job.cut(make_sound(part)) for part in (SENTENCES[:2], SENTENCES[2:]))
    save_feeds(run_loop(reference, job, calibration)[1][::4], folder / "calibration")
    converting.quantize_static(reference, candidate, folder / "calibration", **job.settings)
    report, repair = (
        tracediff.compare(reference, candidate, steps),
        tracediff.fix(reference, candidate, steps, fixed),
    )
    expected = run_loop(reference, job, steps)[0]
    return {
        "verdict": report.verdict,
        "step": report.stream.step_snr_db,
        "printed": (report.stream.snr_db, repair.after.stream_snr_db),
        "plain": tuple(snr_db(expected, run_loop(model, job, steps)[0]) for model in (candidate, fixed)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(JOBS), metavar="NAME", help=", ".join(JOBS))
    logging.disable(logging.WARNING)  # The quantizers warn of every tensor that they skip.
    for name in parser.parse_args().names:
        with tempfile.TemporaryDirectory() as folder:
            figures = measure(JOBS[name], Path(folder))
        print(f"{name}: {figures['verdict'].status}; single steps {figures['step']:.1f} dB")
        for when, printed, plain in zip(
            ("before", "after"), figures["printed"], figures["plain"], strict=True
        ):
            print(f"    {when} fix: printed {printed:.1f} dB, plain loop {plain:.1f} dB", flush=True)


if __name__ == "__main__":
    main()
