"""What `fix` gains on ordinary int8 loss, in real models with every operator quantized.

`fix` gets 16 samples. Every model is scored with plain onnxruntime on 16 others: logits less each row's mean, and
tokens without the padding. Its latency is measured there too, as a multiple of the quantized model's.

--max-latency adds a run of `fix` with that bound, and --nncf one of `nncf.quantize` on the same samples. The time
of `fix` is that of its whole process. NNCF's leaves out its imports.
"""

import argparse
import logging
import os
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import onnx

from scripts.benchmarks.helpers import real_models
from scripts.benchmarks.helpers.faults import snr_db
from scripts.benchmarks.helpers.jobs.running import open_session
from scripts.benchmarks.helpers.real_models import Feed
from scripts.benchmarks.helpers.repairing import describe_repair, read_output, run_fix
from tracediff.data.inputs.finding import find_inputs
from tracediff.graph.model import load_model

GIVEN = 16
TIMED_TURNS = 48


def prepare(name: str, scratch: Path) -> tuple[Path, Path, list[Feed]]:
    """Take a model from real_models.py, or a folder with float.onnx and inputs/."""
    if name in real_models.MODELS:
        folder = real_models.prepare(name)
        quantized = real_models.quantized(name, "qdq-all")
        return folder / "float.onnx", quantized, real_models.load_feeds(folder / "inputs")
    loaded, inputs = load_model(Path(name, "float.onnx")), find_inputs(Path(name, "inputs"))
    feeds = [inputs.feed(sample, loaded.inputs) for sample in range(len(inputs))]
    onnx.save(loaded.proto, scratch / "float.onnx")
    real_models.save_feeds(feeds[:GIVEN], scratch / "calibration")
    real_models.quantize(scratch, "qdq", scratch / "int8.onnx")
    return scratch / "float.onnx", scratch / "int8.onnx", feeds


def quantize_with_nncf(reference: Path, feeds: list[Feed], target: Path) -> tuple[float, float]:
    """Give the seconds that it took, by the clock and on the CPU."""
    os.environ["NNCF_CI"] = "1"  # no telemetry
    import nncf

    start, cpu_start = time.perf_counter(), time.process_time()
    model = onnx.load(reference)
    if next(entry.version for entry in model.opset_import if not entry.domain) < 13:
        model = onnx.version_converter.convert_version(model, 13)  # the first with per-channel scales
    is_transformer = sum(node.op_type == "Softmax" for node in model.graph.node) > 1
    kind = nncf.ModelType.TRANSFORMER if is_transformer else None
    onnx.save(nncf.quantize(model, nncf.Dataset(feeds), subset_size=len(feeds), model_type=kind), target)
    return time.perf_counter() - start, time.process_time() - cpu_start


def compare_latency(model: Path, other: Path, feeds: list[Feed]) -> float:
    """Run both in turns, on one thread, and give the median ratio."""
    sessions, ratios = [open_session(onnx.load(path)) for path in (model, other)], []
    for turn in range(TIMED_TURNS):
        seconds = []
        for session in sessions:
            start = time.perf_counter()
            session.run(None, feeds[turn % len(feeds)])
            seconds.append(time.perf_counter() - start)
        ratios.append(seconds[0] / seconds[1])
    return statistics.median(ratios)


def measure(name: str, scratch: Path, runs: dict[str, list[str]], with_nncf: bool) -> dict[str, float]:
    """Print a line for NNCF and for each run of `fix`, and give their gains."""
    reference, quantized, feeds = prepare(name, scratch)
    given, fresh, result = feeds[:GIVEN], feeds[GIVEN:], scratch / "result.onnx"
    real_models.save_feeds(given, scratch / "given")
    expected, gains = read_output(reference, fresh), {}
    before = snr_db(expected, read_output(quantized, fresh))

    def score(run: str, details: str) -> None:
        after, latency = (
            snr_db(expected, read_output(result, fresh)),
            compare_latency(result, quantized, fresh),
        )
        print(
            f"{name}, {run}: fresh {before:.1f} to {after:.1f} dB, latency {latency:.2f}x; {details}",
            flush=True,
        )
        gains[run] = after - before

    if with_nncf:
        seconds, cpu_seconds = quantize_with_nncf(reference, given, result)
        score("NNCF", f"{seconds:.1f} s, {cpu_seconds:.1f} CPU-seconds")
    for run, flags in runs.items():
        report = run_fix(reference, quantized, scratch / "given", result, *flags)
        details = describe_repair(report)
        if with_nncf:
            details += f"; {report['seconds'] / seconds:.1f}x NNCF's time"
            details += f", {report['cpu_seconds'] / cpu_seconds:.1f}x its CPU time"
        score(run, details)
    return gains


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(real_models.MODELS), help="names, or folders")
    parser.add_argument("--max-float", default="10", metavar="PERCENT")
    parser.add_argument("--max-latency", metavar="R")
    parser.add_argument("--nncf", action="store_true")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)  # The quantizers warn of every tensor that they skip.
    runs, gains = {"fix": ["--max-float", arguments.max_float]}, defaultdict(list)
    if bound := arguments.max_latency:
        runs[f"fix --max-latency {bound}"] = [*runs["fix"], "--max-latency", bound]
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            for run, gain in measure(name, Path(scratch), runs, arguments.nncf).items():
                gains[run].append(gain)
    for run, own in gains.items():
        print(f"Mean gain, {run}: {statistics.mean(own):.1f} dB")


if __name__ == "__main__":
    main()
