"""`fix` beside NNCF's quantize_with_accuracy_control, on real models with ordinary int8 loss.

Both start from the model that nncf.quantize makes, use the same 16 samples, and aim for 3 dB more than that
model has on them. Both results are scored with plain onnxruntime on 16 samples that neither was given. NNCF's
accuracy control cannot start from a quantized model, so `fix`'s time includes nncf.quantize too.
"""

import argparse
import logging
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from scripts.benchmarks.helpers import real_models
from scripts.benchmarks.helpers.faults import Feed, first_output, snr_db
from tracediff.graph.model import load_model
from tracediff.inputs.samples import find_inputs
from tracediff.repair.run import RepairOptions, repair

os.environ["NNCF_CI"] = "1"  # no telemetry

import nncf

GIVEN = 16
MOST_FLOAT_PERCENT = 50
LINEAR_OPS = ("Conv", "Gemm", "MatMul")
EIGHT_BITS = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)


def subject(name: str) -> tuple[onnx.ModelProto, list[Feed]]:
    """A model from real_models.py, or a folder with float.onnx and inputs/. A final Softmax is cut off."""
    folder = Path(name) if Path(name).is_dir() else real_models.prepare(name)
    loaded, inputs = load_model(folder / "float.onnx"), find_inputs(folder / "inputs")
    model = loaded.proto
    if softmax := next((node for node in model.graph.node[-4:] if node.op_type == "Softmax"), None):
        extractor = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(model))
        model = extractor.extract_model(list(loaded.topology.inputs), softmax.input[:1])
    if max(entry.version for entry in model.opset_import if not entry.domain) < 13:
        model = onnx.version_converter.convert_version(model, 13)  # the first with per-channel scales
    return model, [inputs.feed(sample, loaded.inputs) for sample in range(len(inputs))]


def outside_int8(model: onnx.ModelProto) -> int:
    """The Conv, Gemm and MatMul nodes with a factor that does not come from 8-bit integers."""
    producers = {name: node for node in model.graph.node for name in node.output}
    types = {tensor.name: tensor.data_type for tensor in model.graph.initializer}

    def is_int8(name: str) -> bool:
        node = producers.get(name)
        if node and node.op_type in ("Reshape", "Transpose", "Flatten", "MaxPool"):
            return is_int8(node.input[0])
        is_dequantized = node is not None and node.op_type == "DequantizeLinear"
        return is_dequantized and types[node.input[2]] in EIGHT_BITS

    return sum(
        node.op_type in LINEAR_OPS and not all(map(is_int8, node.input[:2])) for node in model.graph.node
    )


def narrow_activations(model: onnx.ModelProto) -> int:
    """The QuantizeLinear nodes that take a computed tensor to 8 bits."""
    types = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    stored = {*types, *(node.output[0] for node in model.graph.node if node.op_type == "Constant")}
    quantizers = (node for node in model.graph.node if node.op_type == "QuantizeLinear")
    return sum(node.input[0] not in stored and types[node.input[2]] in EIGHT_BITS for node in quantizers)


def by_nncf(model: onnx.ModelProto, feeds: list[Feed], target_db: float) -> onnx.ModelProto:
    """Its metric is one minus the noise, which, unlike decibels, adds up over samples as its ranking assumes."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    items = [(feed, session.run(None, feed)[0]) for feed in feeds]
    signal = np.mean([np.sum(np.square(expected, dtype=float)) for _, expected in items])

    def validate(
        candidate: onnx.ModelProto, part: list[tuple[Feed, np.ndarray]]
    ) -> tuple[float, list[float]]:
        run = onnxruntime.InferenceSession(candidate.SerializeToString()).run
        scores = [1 - float(np.sum((run(None, feed)[0] - expected) ** 2) / signal) for feed, expected in part]
        return float(np.mean(scores)), scores

    dataset = nncf.Dataset(items, lambda item: item[0])
    return nncf.quantize_with_accuracy_control(
        model, dataset, dataset, validate, max_drop=10 ** (-target_db / 10), subset_size=len(feeds)
    )


def by_fix(
    model: onnx.ModelProto, quantized: onnx.ModelProto, feeds: list[Feed], target_db: float
) -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as scratch:
        paths = Path(scratch) / "float.onnx", Path(scratch) / "int8.onnx"
        for proto, path in zip((model, quantized), paths, strict=True):
            onnx.save(proto, path)
        return repair(
            *map(load_model, paths), find_inputs(feeds), RepairOptions(target_db, MOST_FLOAT_PERCENT)
        ).model.proto


def measure(name: str, gain_db: float) -> None:
    model, feeds = subject(name)
    given, unseen = feeds[:GIVEN], feeds[GIVEN:]
    reference, layers = first_output(model, unseen), outside_int8(model)

    def row(method: str, result: onnx.ModelProto, seconds: float) -> None:
        snr = snr_db(reference, first_output(result, unseen))
        cells = (
            Path(name).name,
            method,
            f"{snr:.1f} dB",
            f"{outside_int8(result)} of {layers}",
            str(narrow_activations(result)),
            f"{seconds:.0f} s",
        )
        print(f"| {' | '.join(cells)} |", flush=True)

    start = time.perf_counter()
    quantized = nncf.quantize(model, nncf.Dataset(given), subset_size=GIVEN)
    quantizing = time.perf_counter() - start
    row("nncf.quantize", quantized, quantizing)
    target_db = snr_db(first_output(model, given), first_output(quantized, given)) + gain_db
    print(f"| {Path(name).name} | target, on the given samples | {target_db:.1f} dB | | | |")
    start = time.perf_counter()
    row("then `fix`", by_fix(model, quantized, given, target_db), quantizing + time.perf_counter() - start)
    start = time.perf_counter()
    row("accuracy control", by_nncf(model, given, target_db), time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="+", help="names from real_models.py, or folders with float.onnx and inputs/"
    )
    parser.add_argument(
        "--gain", type=float, default=3.0, metavar="DB", help="how far above plain int8 to aim"
    )
    arguments = parser.parse_args()
    nncf.set_log_level(logging.ERROR)
    onnxruntime.set_default_logger_severity(3)
    print(
        "| Model | Method | SNR | Linear layers outside int8 | 8-bit activations | Time |\n|---|---|---|---|---|---|"
    )
    for name in arguments.models:
        measure(name, arguments.gain)


if __name__ == "__main__":
    main()
