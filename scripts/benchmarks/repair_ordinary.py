"""What `fix` gains on ordinary int8 loss, in real models with every operator quantized.

`fix` gets 16 samples. Every model is scored with plain onnxruntime on 16 others: logits less each row's mean, and
tokens without the padding. With --nncf, `nncf.quantize` is measured in the place of `fix`, on the same samples.
"""

import argparse
import logging
import os
import tempfile
import time
from pathlib import Path

import onnx

from scripts.benchmarks.helpers import real_models
from scripts.benchmarks.helpers.faults import snr_db
from scripts.benchmarks.helpers.real_models import Feed
from scripts.benchmarks.helpers.repairing import describe_repair, read_output, run_fix
from tracediff.data.inputs.finding import find_inputs
from tracediff.graph.model import load_model

GIVEN = 16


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


def quantize_with_nncf(reference: Path, feeds: list[Feed], target: Path) -> None:
    os.environ["NNCF_CI"] = "1"  # no telemetry
    import nncf

    model = onnx.load(reference)
    if next(entry.version for entry in model.opset_import if not entry.domain) < 13:
        model = onnx.version_converter.convert_version(model, 13)  # the first with per-channel scales
    is_transformer = sum(node.op_type == "Softmax" for node in model.graph.node) > 1
    kind = nncf.ModelType.TRANSFORMER if is_transformer else None
    onnx.save(nncf.quantize(model, nncf.Dataset(feeds), subset_size=len(feeds), model_type=kind), target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(real_models.MODELS), help="names, or folders")
    parser.add_argument("--max-float", default="10", metavar="PERCENT")
    parser.add_argument("--nncf", action="store_true")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)  # The quantizers warn of every tensor that they skip.
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            reference, quantized, feeds = prepare(name, scratch := Path(folder))
            given, fresh, result = feeds[:GIVEN], feeds[GIVEN:], scratch / "result.onnx"
            if arguments.nncf:
                start = time.process_time()
                quantize_with_nncf(reference, given, result)
                details = f"{time.process_time() - start:.0f} CPU-seconds"
            else:
                real_models.save_feeds(given, scratch / "given")
                flags = "--max-float", arguments.max_float
                details = describe_repair(run_fix(reference, quantized, scratch / "given", result, *flags))
            expected = read_output(reference, fresh)
            before, after = (snr_db(expected, read_output(path, fresh)) for path in (quantized, result))
            print(f"{name}: fresh {before:.1f} to {after:.1f} dB; {details}", flush=True)


if __name__ == "__main__":
    main()
