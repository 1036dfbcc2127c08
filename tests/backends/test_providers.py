"""Providers other than the CPU, and the split of quantization's loss from a device's error."""

import json
import subprocess
import sys
import zipfile
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic
from quantizing import quantized
from support import (
    CLASSIFIER,
    SEGMENTER,
    feeds,
    leader,
    naive_snr,
    needs_saturating_cpu,
    ort,
    warning_codes,
    write_model,
)

import tracediff
from tracediff import RunOptions, TracediffError
from tracediff.backends.providers import provider_options
from tracediff.experiments.candidates import OnnxCandidate
from tracediff.measure import cpu_run
from tracediff.report.bundle.archive import write_bundle
from tracediff.report.csv_json import load_report

needs_qnn = pytest.mark.skipif(not find_spec("onnxruntime_qnn"), reason="the qnn extra is not installed")
QNN = RunOptions(provider="QNN")
GELUS = [f"/stage{n}/mlp/gelu/Mul_1_output_0" for n in (1, 2)]
FEEDS = [{"x": np.random.default_rng(seed).uniform(-3, 3, (1, 256)).astype(np.float32)} for seed in range(2)]


def write_chain(path, gain=0.5, steps=None):
    """a = gain x, b = Tanh(a), y = a + b. With `steps`, each is rounded to its own."""
    lines = ["a = Mul(x, gain)", "b = Tanh(a)", "y = Add(a, b)"]
    weights = {"gain": np.float32(gain)}
    if steps:
        lines = [
            f"{n}_f = {line[4:]} {n}_q = QuantizeLinear({n}_f, {n}_s, z) {n} = DequantizeLinear({n}_q, {n}_s, z)"
            for n, line in zip("aby", lines, strict=True)
        ]
        weights |= {"z": np.int8(0)} | {f"{n}_s": np.float32(s) for n, s in zip("aby", steps, strict=True)}
    return write_model(path, f"g (float[1,256] x) => (float[1,256] y) {{ {' '.join(lines)} }}", **weights)


def unfused_outputs(model, samples, provider=None):
    settings = ort.SessionOptions()
    settings.log_severity_level = 3
    if provider:
        devices = [device for device in ort.get_ep_devices() if device.ep_name == provider]
        settings.add_provider_for_devices(devices[:1], {"backend_type": "htp", "soc_model": "43"})
    else:
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(str(model), settings)
    return np.concatenate([session.run(None, feed)[0].ravel() for feed in samples])


def compare_dump(folder, gain=0.5, steps=(0.012, 0.008, 0.02)):
    """The dump of a device that multiplies by `gain` where the model says 0.5."""
    models = [write_chain(folder / "float.onnx"), write_chain(folder / "int8.onnx", steps=steps)]
    models.append(write_chain(folder / "device.onnx", gain, steps))
    trace = tracediff.dump(models[2], FEEDS[:1], folder / "trace", options=RunOptions(opt_level="none"))
    np.savez(folder / "dump.npz", **{name: trace.read(name) for name in ("x", "a_q", "b_q", "y_q")})
    report = tracediff.compare(models[0], folder / "dump.npz", FEEDS[:1], encodings=models[1])
    return report, [unfused_outputs(model, FEEDS[:1]) for model in models]


def test_a_dumps_error_is_split_when_its_model_is_named(tmp_path):
    report, (exact, on_cpu, on_device) = compare_dump(tmp_path, gain=0.25)
    assert leader(report) == ("localized", "a", "kernel")
    assert not report.warnings  # the model tells what a_q stands for
    assert report.split.quantization_snr_db == pytest.approx(naive_snr(exact, on_cpu), abs=0.01)
    assert report.split.device_snr_db == pytest.approx(naive_snr(on_cpu, on_device), abs=0.01)
    assert "The loss comes from the device, not from the model" in report.verdict.summary
    assert (report.remedies[0].verified, bool(report.remedies[0].not_run)) == (False, True)


def test_the_bundle_of_a_dump_holds_the_models_own_layer(tmp_path):
    report, _ = compare_dump(tmp_path, gain=0.25)
    write_bundle(tmp_path / "b.zip", report)
    zipfile.ZipFile(tmp_path / "b.zip").extractall(tmp_path)
    expected, observed = (
        onnx.numpy_helper.to_array(
            onnx.load_tensor(tmp_path / f"reproducer/test_data_set_0/{name}_0.pb")
        ).ravel()
        for name in ("output", "observed")
    )
    on_cpu = unfused_outputs(tmp_path / "reproducer/candidate.onnx", FEEDS[:1])
    assert naive_snr(expected, on_cpu) > 40 > 10 > naive_snr(expected, observed)
    assert "not tried by itself on the device" in (tmp_path / "README.md").read_text()


def test_a_faithful_device_is_not_blamed_for_a_coarse_model(tmp_path):
    report, _ = compare_dump(tmp_path, steps=(0.012, 0.008, 1.5))
    assert leader(report) == ("localized", "y", "coarse")
    assert "The CPU gives the same outputs" in report.verdict.summary
    assert report.remedies[0].verified


def test_a_cpu_run_proves_no_remedy_where_the_models_fault_hides_the_devices(tmp_path):
    report, _ = compare_dump(tmp_path, gain=0.44, steps=(0.012, 0.008, 2.5))
    assert abs(report.split.quantization_snr_db - report.verdict.snr_db) < 1
    assert report.remedies
    assert not any(remedy.verified for remedy in report.remedies)


def test_the_split_survives_saving_and_is_absent_on_the_cpu(tmp_path):
    report, _ = compare_dump(tmp_path, gain=0.25)
    (tmp_path / "r.json").write_text(json.dumps(report.to_dict()))
    assert load_report(tmp_path / "r.json").split == report.split
    assert (
        tracediff.compare(tmp_path / "float.onnx", tmp_path / "int8.onnx", FEEDS).to_dict()["split"] is None
    )


def refuse(*arguments, **keywords):
    raise TracediffError("It does not compile.")


def test_a_model_that_the_cpu_cannot_run_gets_no_split_and_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu_run, "Session", refuse)
    report, _ = compare_dump(tmp_path, gain=0.25)
    assert (report.split, warning_codes(report)) == (None, {"no-cpu-run"})


def test_the_verdict_says_why_a_splice_could_not_be_run(tmp_path, monkeypatch):
    monkeypatch.setattr(OnnxCandidate, "apply", refuse)
    report = tracediff.compare(
        write_chain(tmp_path / "a.onnx"), write_chain(tmp_path / "b.onnx", 0.25), FEEDS
    )
    assert (report.remedies[0].verified, report.remedies[0].not_run) == (False, "It does not compile.")


@pytest.mark.skipif("AzureExecutionProvider" not in ort.get_available_providers(), reason="not in this build")
def test_a_provider_that_takes_no_node_is_refused(cli, tmp_path):
    result = cli(
        "dump", write_chain(tmp_path / "m.onnx"), "--random", 1, "-o", tmp_path / "t", "--provider", "azure"
    )
    assert result.status == 2
    assert "took none of the nodes of m.onnx (1 Mul, 1 Tanh, 1 Add)" in result.prose
    assert not (tmp_path / "t").exists()


def test_a_missing_plugin_gets_the_install_command(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime_qnn", None)
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CPUExecutionProvider"])
    model = write_chain(tmp_path / "m.onnx")
    result = cli("compare", model, model, "--random", 1, "--provider", "QNNExecutionProvider")
    assert result.status == 2
    assert "pip install '.[qnn]'" in result.prose


def test_another_plugin_is_found_by_its_modules_name(tmp_path, monkeypatch):
    source = "get_ep_names = lambda: ['AbacusExecutionProvider']\nget_library_path = lambda: __file__\n"
    (tmp_path / "onnxruntime_ep_abacus2.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(TracediffError, match="could not load the plugin onnxruntime_ep_abacus2"):
        tracediff.dump(
            write_chain(tmp_path / "m.onnx"), FEEDS, tmp_path / "t", options=RunOptions(provider="Abacus2")
        )


def test_tensorrts_engine_cache_is_switched_off(monkeypatch):
    given = {"trt_engine_cache_enable": "True", "trt_fp16_enable": "True"}
    chosen = provider_options(RunOptions(provider="TensorRT", provider_options=given))
    assert chosen == given | {"trt_engine_cache_enable": "False"}
    assert provider_options(RunOptions(provider="TensorRT")) == {}
    monkeypatch.setenv("ORT_TENSORRT_ENGINE_CACHE_ENABLE", "1")
    assert provider_options(RunOptions(provider="TensorRT")) == {"trt_engine_cache_enable": "False"}


@needs_qnn
@pytest.mark.slow
def test_the_segmenters_gelus_are_qnns_fault_and_the_bundle_repeats_it(tmp_path):
    samples = feeds(SEGMENTER, 2)
    np.save(tmp_path / "x.npy", np.concatenate([feed["image"] for feed in samples]))
    models = SEGMENTER / "float.onnx", SEGMENTER / "int8.onnx"
    flags = ["-i", tmp_path / "x.npy", "--provider", "QNN", "--bundle", tmp_path / "b.zip"]
    printed = subprocess.check_output(
        [sys.executable, "-m", "tracediff", "compare", *models, *flags], text=True
    )
    assert printed.startswith("LOCALIZED")  # and not with the emulator's own greeting
    zipfile.ZipFile(tmp_path / "b.zip").extractall(tmp_path)
    report = json.loads((tmp_path / "report.json").read_bytes())
    assert report["verdict"]["culprits"] == GELUS
    assert [layer["cause"] for layer in report["layers"][:2]] == ["kernel", "kernel"]
    assert report["remedies"][0]["verified"]
    assert report["remedies"][0]["snr_db"] > 30 > 15 > report["verdict"]["snr_db"]
    assert "/stage1/mlp/gelu/Erf" in report["run"]["candidate"]["runtime"]["cpu_nodes"]
    assert "cpu-fallback" in {warning["code"] for warning in report["warnings"]}
    lines = subprocess.check_output(
        [sys.executable, tmp_path / "reproducer/reproduce.py"], text=True
    ).splitlines()
    on_cpu, on_qnn = (
        next(line for line in lines if word in line).split() for word in ("not fused", "on QNN")
    )
    assert float(on_cpu[3]) > 30 > 10 > float(on_qnn[3])
    assert on_qnn[-1] == "identical"


@needs_qnn
def test_qnn_is_not_blamed_for_the_classifier_and_its_figures_are_plain_onnxruntimes():
    samples, models = feeds(CLASSIFIER, 2), [CLASSIFIER / "float.onnx", CLASSIFIER / "int8.onnx"]
    report = tracediff.compare(*models, samples, options=QNN, judge="*=values")
    assert report.verdict.status == "ok"
    assert "kernel" not in {row.cause for row in report.rows}
    exact, on_cpu = (unfused_outputs(model, samples) for model in models)
    on_qnn = unfused_outputs(models[1], samples, "QNNExecutionProvider")
    figures = report.verdict.snr_db, report.split.quantization_snr_db, report.split.device_snr_db
    expected = naive_snr(exact, on_qnn), naive_snr(exact, on_cpu), naive_snr(on_cpu, on_qnn)
    assert figures == pytest.approx(expected, abs=0.01)
    runtime = report.run["candidate"]["runtime"]
    assert (runtime["cpu_nodes"], sum("Conv" in name for name in runtime["provider_nodes"])) == ([], 22)


@needs_qnn
@pytest.mark.slow
def test_a_fault_of_the_model_is_the_models_on_qnn_too_and_its_remedy_is_run_there():
    models = CLASSIFIER / "float.onnx", CLASSIFIER / "int8_broken.onnx"
    report = tracediff.compare(*models, feeds(CLASSIFIER, 2), options=QNN)
    assert leader(report) == ("localized", "/block3/depthwise/act/Clip_output_0", "clipping")
    assert "The model has this loss without QNN" in report.verdict.summary
    assert (report.remedies[0].verified, report.remedies[0].snr_db > 25) == (True, True)


@needs_qnn
@needs_saturating_cpu
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_qnn_is_not_blamed_for_saturation_in_the_nodes_that_it_left_to_the_cpu(is_dynamic, tmp_path, random):
    graph = """g (float[n,64] x, float[1,64] z) => (float[n,64] y) {
        [tanh] t = Tanh(z) [product] a = MatMul(x, w) [sum] y = Add(a, t) }"""  # QNN refuses the open size
    weights = np.float32(random.choice([-1, 1], (64, 64)) * random.uniform(0.7, 1, (64, 64)))
    reference, candidate = write_model(tmp_path / "f.onnx", graph, w=weights), tmp_path / "q.onnx"
    feed = {"x": random.random((8, 64), np.float32), "z": random.random((1, 64), np.float32)}
    if is_dynamic:
        quantize_dynamic(onnx.load(reference), candidate)
    else:
        quantized(reference, candidate, [feed], reduce_range=False, activation_type=QuantType.QUInt8)
    report = tracediff.compare(reference, candidate, feed, options=QNN)
    assert leader(report) == ("localized", "a", "kernel")
    assert "from nodes that QNN left to the CPU" in report.verdict.summary
    assert ("saturation" in report.verdict.summary, "vendor" in report.verdict.summary) == (True, False)
    assert any("need not be the device's" in warning.message for warning in report.warnings)


@needs_qnn
@pytest.mark.parametrize(
    ("given", "codes"),
    [
        ({"htp_performance_mode": "fast"}, ["unused-option"]),
        ({"performance_mode": "burst", "soc_mode": "43"}, ["unused-option"] * 2),
        ({"htp_performance_mode": "burst", "rpc_control_latency": "100", "vtcm_mb": "0"}, []),
    ],
)
def test_an_option_that_qnn_ignores_is_reported(given, codes, tmp_path):
    options = RunOptions(provider="QNN", provider_options=given)
    trace = tracediff.dump(write_chain(tmp_path / "m.onnx"), FEEDS, tmp_path / "t", options=options)
    assert [warning.code for warning in trace.info.warnings if warning.code != "observer-effect"] == codes


@needs_qnn
def test_a_second_chip_is_refused_since_qnn_would_run_the_first(tmp_path):
    model = write_chain(tmp_path / "m.onnx")
    first, second = (
        RunOptions(provider="QNN", provider_options={"soc_model": chip}) for chip in ("43", "57")
    )
    tracediff.dump(model, FEEDS, tmp_path / "a", options=first)
    with pytest.raises(TracediffError, match="keeps soc_model 43"):
        tracediff.dump(model, FEEDS, tmp_path / "b", options=second)


@needs_qnn
def test_qnn_says_why_it_took_no_node(tmp_path):
    model = write_chain(tmp_path / "m.onnx")
    lost = RunOptions(provider="qnn", provider_options={"backend_path": str(tmp_path / "lost.so")})
    with pytest.raises(TracediffError, match=r"took none.*lost\.so"):
        tracediff.compare(model, model, FEEDS, options=lost)
    proto = onnx.load(model)
    for value in (*proto.graph.input, *proto.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    with pytest.raises(TracediffError, match=r"took none.*open sizes"):
        tracediff.compare(model, proto, FEEDS, options=QNN)
