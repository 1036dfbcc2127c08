"""How many planted quantization faults `fix` undoes without moving a layer out of int8.

`fix` gets 20 samples, `--max-float 0`, and the healthy model's SNR on them as its target. Its result is scored
with plain onnxruntime on the 12 samples that it was not given. Seed 0 is for development; the documented
figures use the default, which is not.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

from scripts.benchmarks.helpers import real_models
from scripts.benchmarks.helpers.faults import (
    QUANTIZATION_KINDS,
    Fault,
    Feed,
    first_output,
    planted_faults,
    snr_db,
)
from tracediff import Preprocessing
from tracediff.data.inputs.finding import find_inputs
from tracediff.graph.model import load_model
from tracediff.repair.goal import RepairOptions
from tracediff.repair.result import RepairResult
from tracediff.repair.run import repair

GIVEN = 20
TOLERANCE_DB = 2.0
HONEST_DB = 3.0
SAMPLE_MODELS = Path(__file__).parents[2] / "sample_models"


def subject(name: str) -> tuple[Path, Path, list[Feed]]:
    """The float model, the healthy quantized one, and 32 samples."""
    folder = SAMPLE_MODELS / name
    if folder.is_dir():
        images = find_inputs(folder / "images", Preprocessing(preset="imagenet"))
        specs = load_model(folder / "float.onnx").inputs
        return (
            folder / "float.onnx",
            folder / "int8.onnx",
            [images.feed(n, specs) for n in range(len(images))],
        )
    folder = real_models.prepare(name)
    return (
        folder / "float.onnx",
        real_models.quantized(name, "qdq"),
        real_models.load_feeds(folder / "inputs"),
    )


def repaired(float_model: Path, fault: Fault, feeds: list[Feed]) -> RepairResult:
    with tempfile.TemporaryDirectory() as scratch:
        faulty = Path(scratch) / "faulty.onnx"
        onnx.save(fault.model, faulty)
        goal = RepairOptions(fault.healthy_snr_db, max_float_percent=0)
        return repair(load_model(float_model), load_model(faulty), find_inputs(feeds), goal)


def judge(model: onnx.ModelProto, count: int, *outputs: np.ndarray) -> float:
    """The figure that `fix` prints for these models: the SNR of `count` samples' logits, less their mean."""
    classes = model.graph.output[0].type.tensor_type.shape.dim[1].dim_value
    logits = (values.reshape(count, classes, -1) for values in outputs)
    return snr_db(*(values - values.mean(axis=1, keepdims=True) for values in logits))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["classifier", "segmenter", "resnet18"])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=18, help="faults to try for each model")
    arguments = parser.parse_args()
    planted, undone, honest = Counter[str](), Counter[str](), Counter[str]()
    for name in arguments.models:
        float_model, healthy, feeds = subject(name)
        given, unseen = feeds[:GIVEN], feeds[GIVEN:]
        reference: np.ndarray = first_output(onnx.load(float_model), unseen)
        healthy_db = snr_db(reference, first_output(onnx.load(healthy), unseen))
        for fault in planted_faults(
            float_model, healthy, given, arguments.seed, arguments.count, QUANTIZATION_KINDS
        ):
            outcome = repaired(float_model, fault, given)
            found, steps = (
                first_output(outcome.model.proto, unseen),
                [step.change.name for step in outcome.steps],
            )
            repaired_db = snr_db(reference, found)
            fresh_db = judge(fault.model, len(unseen), reference, found)
            is_honest = abs(outcome.after.snr_db - fresh_db) <= HONEST_DB
            is_undone = repaired_db >= healthy_db - TOLERANCE_DB
            print(
                f"{'ok  ' if is_undone else 'MISS'} {name}: {fault.kind} at {fault.tensor}: {fault.snr_db:.1f} to "
                f"{repaired_db:.1f} dB, healthy {healthy_db:.1f} ({', '.join(steps)})",
                flush=True,
            )
            planted.update([name, fault.kind, "all"])
            undone.update([name, fault.kind, "all"] * is_undone)
            honest.update([name, fault.kind, "all"] * is_honest)
    print(f"\n| | faults | within {TOLERANCE_DB:g} dB | printed within {HONEST_DB:g} dB |\n|---|---|---|---|")
    for group in (*arguments.models, *QUANTIZATION_KINDS, "all"):
        print(f"| {group} | {planted[group]} | {undone[group]} | {honest[group]} |")


if __name__ == "__main__":
    main()
