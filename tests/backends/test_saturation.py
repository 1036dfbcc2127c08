"""Integer saturation. A CPU with VNNI does not saturate, so one test runs on valgrind's, which has none."""

import json
import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from graph_pairs import W
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic
from quantizing import quantized
from support import (
    VENDOR_SAMPLES,
    leading_case,
    naive_snr,
    needs_vendor_samples,
    plain_outputs,
    write_model,
)

import tracediff


def saturates(model, samples):
    from tracediff.backends.session import ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    unfused = [ort.InferenceSession(model, options).run(None, feed)[0].ravel() for feed in samples]
    return naive_snr(np.concatenate(unfused), plain_outputs(model, samples)[0]) < 15


def assert_saturation_is_claimed_only_where_it_happens(reference, candidate, samples):
    report = tracediff.compare(reference, candidate, samples)
    happens = saturates(candidate, samples)
    assert (report.rows[0].cause == "kernel") == happens
    assert (
        leading_case(report) == ("kernel", "saturation") and "reduce_range" in report.verdict.summary
    ) == happens
    unfused = tracediff.compare(reference, candidate, samples, options=tracediff.RunOptions(opt_level="none"))
    assert "kernel" not in set(unfused.layers.cause)


def saturation_prone(tmp_path, random):
    graph = "g (float[64,16] x) => (float[64,16] y) { a = MatMul(x, u) y = MatMul(a, v) }"
    reference = write_model(
        tmp_path / "f.onnx", graph, u=np.float32(random.uniform(0.9, 1, (16, 16))), v=W["v"]
    )
    samples = [{"x": np.float32(random.uniform(0.8, 1, (64, 16)))} for _ in range(2)]
    return reference, samples


@pytest.mark.parametrize("activations", [QuantType.QUInt8, QuantType.QInt8])
def test_integer_saturation_is_told_from_quantization_loss(tmp_path, activations, random):
    reference, samples = saturation_prone(tmp_path, random)
    candidate = quantized(
        reference, tmp_path / "q.onnx", samples, activation_type=activations, reduce_range=False
    )
    assert_saturation_is_claimed_only_where_it_happens(reference, candidate, samples)


@pytest.mark.parametrize("form", ["qoperator", "dynamic"])
def test_saturation_is_found_in_operators_that_are_integer_even_unfused(tmp_path, form, random):
    reference, samples = saturation_prone(tmp_path, random)
    candidate = tmp_path / "q.onnx"
    if form == "dynamic":
        quantize_dynamic(onnx.load(reference), candidate)
    else:
        options = {"activation_type": QuantType.QUInt8, "quant_format": QuantFormat.QOperator}
        quantized(reference, candidate, samples, reduce_range=False, **options)
    report = tracediff.compare(reference, candidate, samples)
    happens = naive_snr(*(plain_outputs(model, samples)[0] for model in (reference, candidate))) < 15
    assert (leading_case(report) == ("kernel", "saturation")) == happens


@pytest.mark.slow
@needs_vendor_samples
def test_saturation_in_a_real_mobilenet():
    folder = VENDOR_SAMPLES / "mobilenet"
    samples = [{"x": np.load(folder / f"inputs/0{number}.npy")} for number in range(4)]
    assert_saturation_is_claimed_only_where_it_happens(
        folder / "float.onnx", folder / "ort_u8s8.onnx", samples
    )


@pytest.mark.slow
@pytest.mark.skipif(
    not shutil.which("valgrind") or platform.machine() != "x86_64", reason="needs valgrind on x86"
)
def test_real_saturation_is_found_on_a_cpu_without_vnni(tmp_path, random):
    reference, samples = saturation_prone(tmp_path, random)
    candidate = quantized(
        reference, tmp_path / "q.onnx", samples, activation_type=QuantType.QUInt8, reduce_range=False
    )
    np.savez(tmp_path / "x.npz", **samples[0])
    flags = ["-i", tmp_path / "x.npz", "--json", tmp_path / "r.json"]
    program = ["valgrind", "--quiet", "--tool=none", sys.executable, "-m", "tracediff"]
    subprocess.run([*program, "compare", reference, candidate, *flags], check=True)
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["verdict"]["status"], report["layers"][0]["cause"]) == ("localized", "kernel")
    assert "reduce_range" in report["layers"][0]["advice"]
    subprocess.run(
        [*program, "compare", reference, candidate, *flags, "--target", "npu", "--fast"], check=True
    )
    assert json.loads((tmp_path / "r.json").read_text())["outputs"][0]["snr_db"] > 40


@pytest.mark.parametrize(
    ("provider", "features", "detail"),
    [
        ("CPU", ["AVX2"], "saturation"),
        ("CUDA", ["AVX2"], "device"),
        ("CPU", ["AVX2", "AVXVNNI"], ""),
        ("CPU", ["ASIMDDP"], ""),
    ],
)
def test_a_faulty_kernel_is_saturation_only_on_a_cpu_that_saturates(
    tmp_path, random, provider, features, detail
):
    reference, samples = saturation_prone(tmp_path, random)
    candidate = quantized(reference, tmp_path / "q.onnx", samples, activation_type=QuantType.QUInt8)
    tracediff.dump(candidate, samples, tmp_path / "t")
    manifest = json.loads((tmp_path / "t/manifest.json").read_text())
    manifest["runtime"] |= {"provider": f"{provider}ExecutionProvider", "cpu": {"features": features}}
    (tmp_path / "t/manifest.json").write_text(json.dumps(manifest))
    for sample in manifest["samples"]:
        file = tmp_path / "t" / sample["tensors"]["a_QuantizeLinear_Output"]["file"]
        np.save(file, np.load(file) - random.integers(0, 120, (64, 16), np.uint8))
    report = tracediff.compare(reference, tmp_path / "t")
    assert report.data.cause_details["a"] == detail
    assert report.layers.set_index("tensor").cause["a"] == "kernel"
