import json
import subprocess
import sys

import numpy as np
import pytest
from support import CLASSIFIER, VENDOR_SAMPLES, feeds, naive_snr, needs_vendor_samples, write_model

import tracediff
from tracediff import RunOptions, TracediffError
from tracediff.backends.openvino import import_openvino

try:
    ov = import_openvino()
except TracediffError:
    pytest.skip("the openvino extra is not installed", allow_module_level=True)

ops = ov.opset13
IN_F32 = RunOptions(provider_options={"INFERENCE_PRECISION_HINT": "f32"})
F32_FLAGS = ("--provider-option", "INFERENCE_PRECISION_HINT=f32")
FLOAT, IMAGES = CLASSIFIER / "float.onnx", CLASSIFIER / "images"
RELU = "/block3/depthwise/act/Clip_output_0"


def save_ir(model, path):
    ov.save_model(model, path, compress_to_fp16=False)
    return path


def with_quantizer(source, tensor, low, high, path):
    """The model as an IR, with an unnamed FakeQuantize after `tensor`, as NNCF places it."""
    model = ov.Core().read_model(source) if source.suffix == ".xml" else ov.convert_model(source)
    (port,) = [p for op in model.get_ops() for p in op.outputs() if tensor in p.get_names()]
    readers = port.get_target_inputs()
    quantizer = ops.fake_quantize(port, *[np.float32(bound) for bound in (low, high, low, high)], 256)
    for reader in readers:
        reader.replace_source_output(quantizer.output(0))
    return save_ir(model, path)


def test_an_ir_in_float_agrees_with_its_onnx_model(tmp_path):
    ir = save_ir(ov.convert_model(FLOAT), tmp_path / "model.xml")
    report = tracediff.compare(FLOAT, ir, feeds(CLASSIFIER, 2), options=IN_F32)
    assert report.verdict.status == "ok"
    assert len(report.layers) > 25
    assert report.layers.snr_db.min() > 80


def test_a_tensor_is_compared_after_its_quantizer_with_the_declared_range(tmp_path):
    ir = with_quantizer(FLOAT, RELU, 0, 0.9, tmp_path / "model.xml")
    samples = feeds(CLASSIFIER, 2)
    report = tracediff.compare(FLOAT, ir, samples, options=IN_F32)
    first = report.layers.iloc[0]
    assert (first.tensor, first.cause) == (RELU, "clipping")

    trace = tracediff.dump(ir, samples, tmp_path / "trace", options=IN_F32)
    assert trace.read(RELU).max() > 2
    assert trace.read(first.candidate_tensor).max() == pytest.approx(0.9)
    assert trace.info.quantizations[first.candidate_tensor].limits == pytest.approx((0, 0.9), abs=1e-6)
    assert tracediff.compare(FLOAT, trace).layers.iloc[0].tensor == RELU


def test_every_name_of_a_port_is_read_after_its_quantizer(tmp_path):
    graph = """g (float[1,64] x) => (float[1,64] y) {
        z = Exp(x)
        a = Identity(z)
        y = Sin(a) }"""
    model = write_model(tmp_path / "m.onnx", graph, opset=17)
    ir = with_quantizer(model, "z", 0, 1, tmp_path / "m.xml")
    sample = {"x": np.linspace(-2, 2, 64, dtype=np.float32)[None]}
    layers = tracediff.compare(model, ir, sample, options=IN_F32).layers.set_index("tensor")
    assert layers["rank"]["z"] == 1
    assert layers.own_snr_db["a"] == 200


@pytest.mark.parametrize("as_ir", [True, False])
def test_a_qdq_model_is_diagnosed_in_openvino(tmp_path, as_ir):
    broken, samples = CLASSIFIER / "int8_broken.onnx", feeds(CLASSIFIER, 2)
    model = save_ir(ov.convert_model(broken), tmp_path / "model.xml") if as_ir else broken
    options = RunOptions(runtime="openvino", provider_options=IN_F32.provider_options)
    report = tracediff.compare(FLOAT, tracediff.dump(model, samples, tmp_path / "trace", options=options))
    assert tuple(report.layers.iloc[0][["tensor", "cause"]]) == (RELU, "clipping")

    plain = ov.Core().compile_model(model, "CPU", dict(IN_F32.provider_options))
    exact = ov.Core().compile_model(FLOAT, "CPU", dict(IN_F32.provider_options))
    expected = naive_snr(*([run(feed)[0] for feed in samples] for run in (exact, plain)))
    assert report.outputs[0].snr_db == pytest.approx(expected, abs=0.1)


def test_tapping_an_integer_matmul_does_not_disturb_the_bias_before_its_quantizer(tmp_path):
    random = np.random.default_rng(0)
    graph = """g (float[N,M,32] x) => (float[N,M,32] y) {
        w = DequantizeLinear(codes, step) m = MatMul(x, w) b = Add(m, bias) y = MatMul(b, w) }"""
    weights = {
        "codes": random.integers(-8, 8, (32, 32), np.int8),
        "bias": np.float32(random.normal(0, 5, 32)),
    }
    model = ir = write_model(tmp_path / "m.onnx", graph, 17, step=np.float32(1 / 8), **weights)
    for tensor, step in {"x": 1 / 32, "b": 1 / 4}.items():
        ir = with_quantizer(ir, tensor, -128 * step, 127 * step, tmp_path / f"{tensor}.xml")
    sample = {"x": np.float32(random.normal(size=(1, 8, 32)))}
    report = tracediff.compare(model, ir, sample, fast=True, options=IN_F32)
    assert report.layers.set_index("tensor").snr_db["b"] > 30


def test_dump_records_the_device_its_precision_and_the_untouched_check(cli, tmp_path):
    flags = ("--runtime", "openvino", "--provider", "cpu", *F32_FLAGS)
    assert cli("dump", FLOAT, "--random", 1, "-o", tmp_path / "t", *flags).status == 0
    manifest = json.loads((tmp_path / "t/manifest.json").read_text())
    assert manifest["kind"] == "openvino"
    assert (manifest["runtime"]["provider"], manifest["runtime"]["precision"]) == ("CPU", "f32")
    assert manifest["observer_snr_db"] > 80


def test_shapes_may_vary_between_samples(tmp_path):
    model = write_model(
        tmp_path / "m.onnx", "g (float[1,N] x) => (float[1,N] y) { a = Neg(x) y = Exp(a) }", 17
    )
    samples = [{"x": np.ones((1, size), np.float32)} for size in (3, 5)]
    trace = tracediff.dump(save_ir(ov.convert_model(model), tmp_path / "m.xml"), samples, tmp_path / "t")
    np.testing.assert_allclose(trace.read("y", 1), np.exp(-samples[1]["x"]), rtol=1e-2)


def with_preprocessing(path, kind):
    model = ov.convert_model(FLOAT)
    steps = ov.preprocess.PrePostProcessor(model)
    steps.input().model().set_layout(ov.Layout("NCHW"))
    if kind == "uint8 NHWC":
        steps.input().tensor().set_element_type(ov.Type.u8).set_layout(ov.Layout("NHWC"))
        steps.input().preprocess().convert_element_type(ov.Type.f32)
    steps.input().preprocess().mean([123.675, 116.28, 103.53]).scale([58.395, 57.12, 57.375])
    return save_ir(steps.build(), path)


@pytest.mark.parametrize("kind", ["uint8 NHWC", "float NCHW"])
def test_an_ir_with_preprocessing_built_in_takes_raw_pixels(cli, tmp_path, kind):
    ir, image = with_preprocessing(tmp_path / "model.xml", kind), sorted(IMAGES.iterdir())[0]
    flags = ("--preprocess", "imagenet", "--candidate-preprocess", "raw", *F32_FLAGS)
    assert cli("compare", FLOAT, ir, "-i", image, *flags, "--json", tmp_path / "r.json").status == 0
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["verdict"]["status"] == "ok"
    assert min(layer["own_snr_db"] for layer in report["layers"]) > 60
    assert report["warnings"] == []


def test_bad_input_is_explained(cli, tmp_path):
    ir = save_ir(ov.convert_model(FLOAT), tmp_path / "model.xml")
    result = cli("compare", FLOAT, ir, "--random", 1, "--provider", "ABACUS")
    assert result.status == 2
    assert "OpenVINO has no device 'ABACUS'" in result.prose
    result = cli("dump", ir, "--random", 1, "-o", tmp_path / "t", "--provider-option", "COLOUR=red")
    assert (result.status, "COLOUR" in result.prose) == (2, True)
    for damage in (ir.with_suffix(".bin").unlink, lambda: ir.write_text("<?xml"), ir.unlink):
        damage()
        result = cli("dump", ir, "--random", 1, "-o", tmp_path / "t")
        assert (result.status, "model.xml" in result.prose) == (2, True)


def test_a_missing_extra_says_how_to_install_it(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    result = cli("dump", FLOAT, "--random", 1, "-o", tmp_path / "t", "--runtime", "openvino")
    assert result.status == 2
    assert "[openvino]" in result.prose


def test_importing_openvino_never_loads_its_telemetry(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('the telemetry was loaded')")
    code = "from tracediff.backends.openvino import import_openvino; import_openvino().convert_model"
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.slow
@needs_vendor_samples
def test_tensors_with_batchnorm_folded_in_are_not_blamed():
    folder = VENDOR_SAMPLES / "mobilenet"
    layers = tracediff.compare(
        folder / "float.onnx", folder / "openvino/model.xml", folder / "inputs/00.npy", options=IN_F32
    ).layers
    rescaled = layers[layers.tensor.str.fullmatch(r"depthwise_conv2d_\d+\.tmp_0")]
    assert list(rescaled.cause) == ["rescaled"] * 11
    assert rescaled.share.max() < 0.03
    assert rescaled.own_snr_db.min() > 30


@needs_vendor_samples
def test_a_saturating_kernel_is_told_from_bad_weights():
    folder = VENDOR_SAMPLES / "tiny/openvino"
    sides = (folder / "model.onnx", folder / "nncf_int8.xml")
    report = tracediff.compare(*sides, folder / "input.npy", options=IN_F32)
    if report.outputs[0].snr_db > 15:
        pytest.skip("this CPU does not saturate")
    assert tuple(report.layers.iloc[0][["tensor", "cause"]]) == ("logits", "kernel")


@needs_vendor_samples
def test_a_name_with_a_comma_is_paired():
    folder = VENDOR_SAMPLES / "tiny/openvino"
    report = tracediff.compare(
        folder / "model.onnx", folder / "fp16.xml", folder / "input.npy", options=IN_F32
    )
    assert report.verdict.status == "ok"
    assert {"a,b c", "ident"} <= set(report.layers.tensor)


def test_the_provider_and_its_options_are_the_candidates_alone(cli, tmp_path):
    model, image = CLASSIFIER / "float.onnx", CLASSIFIER / "images/00.png"
    flags = ["-i", image, "--preprocess", "imagenet", "--fast", "--json", tmp_path / "r.json"]
    flags += [
        "--runtime",
        "openvino",
        "--provider",
        "cpu",
        "--provider-option",
        "INFERENCE_PRECISION_HINT=bf16",
    ]
    for more, hint in (([], "f32"), (["--reference-provider", "CPU"], "bf16")):
        cli("compare", model, model, *flags, *more)
        report = json.loads((tmp_path / "r.json").read_text())
        sides = [report["run"][side]["runtime"] for side in ("reference", "candidate")]
        assert [side["provider_options"]["INFERENCE_PRECISION_HINT"] for side in sides] == [hint, "bf16"]
        assert (report["verdict"]["snr_db"] < 80) == (sides[0]["precision"] != sides[1]["precision"])


def test_culprits_are_proven_in_the_candidates_own_runtime():
    models = CLASSIFIER / "float.onnx", CLASSIFIER / "int8_broken.onnx"
    options = tracediff.RunOptions(runtime="openvino", provider_options=IN_F32.provider_options)
    report = tracediff.compare(*models, feeds(CLASSIFIER, 2), options=options)
    assert report.verdict.culprits == ["/block3/depthwise/act/Clip_output_0"]
    assert (report.remedies[0].verified, report.remedies[0].snr_db > 25) == (True, True)


@pytest.mark.parametrize("device", ["AUTO:CPU", "HETERO:CPU"])
def test_a_device_that_stands_for_others_has_their_precision(device, tmp_path):
    model = write_model(tmp_path / "m.onnx", "g (float[1,4] x) => (float[1,4] y) { y = Tanh(x) }")
    feed = [{"x": np.ones((1, 4), np.float32)}]
    for hint in ("bf16", "f32"):
        plain = ov.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": hint})
        expected = plain.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        options = RunOptions(
            runtime="openvino", provider=device, provider_options={"INFERENCE_PRECISION_HINT": hint}
        )
        info = tracediff.dump(model, feed, tmp_path / hint, options=options).info
        assert info.runtime["precision"] == expected
        assert any(warning.code == "reduced-precision" for warning in info.warnings) == (expected != "f32")


def test_state_inside_is_reset_and_that_is_said(tmp_path):
    x = ops.parameter([1, 4], np.float32, name="x")
    total = ops.add(ops.read_value(ops.constant(np.zeros((1, 4), "f")), "total"), x)
    total.output(0).set_names({"y"})
    ir = save_ir(ov.Model([ops.result(total)], [ops.assign(total, "total")], [x]), tmp_path / "m.xml")
    trace = tracediff.dump(ir, [{"x": np.ones((1, 4), "f")}] * 2, tmp_path / "t", options=IN_F32)
    assert (trace.read("y", 1).max(), [w.code for w in trace.info.warnings]) == (1, ["inner-state"])


@pytest.mark.parametrize(("reach", "cause"), [(0.5, "clipping"), (100, "coarse")])
def test_the_quantizer_behind_smoothquants_factors_has_its_cause(tmp_path, random, reach, cause):
    weights, gains = np.float32(random.normal(size=(16, 16))), np.float32(random.uniform(0.3, 2, 16))
    graph = "g (float[64,16] x) => (float[64,16] y) { a = Tanh(x) y = MatMul(a, w) }"
    model, x = write_model(tmp_path / "m.onnx", graph, 17, w=weights), ops.parameter([64, 16], np.float32)
    limits = np.float32([-reach, reach] * 2)
    rounded = ops.fake_quantize(ops.multiply(a := ops.tanh(x), gains), *limits, 256)
    y = ops.matmul(rounded, weights / gains[:, None], False, False)
    for name, op in {"x": x, "a": a, "y": y}.items():
        op.output(0).set_names({name})
    ir, sample = (
        save_ir(ov.Model([y], [x]), tmp_path / "m.xml"),
        {"x": np.float32(random.normal(size=(64, 16)))},
    )
    first = tracediff.compare(model, ir, sample, options=IN_F32).rows[0]
    assert (first.tensor, first.cause, "SmoothQuant" in first.evidence) == ("y", cause, True)
