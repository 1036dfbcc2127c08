"""Tracing a quantized model must run the kernels that its deployment runs."""

import json
from collections import Counter

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_static
from quantizing import quantized
from support import (
    CLASSIFIER,
    SEGMENTER,
    VENDOR_SAMPLES,
    feeds,
    needs_vendor_samples,
    plain_outputs,
    write_model,
)

import tracediff
from tracediff import RunOptions
from tracediff.backends.session import ort


class Feeds(CalibrationDataReader):
    def __init__(self, samples):
        self.samples = iter(samples)

    def get_next(self):
        return next(self.samples, None)


@pytest.fixture
def kernels(monkeypatch, tmp_path):
    """For each session that runs, how often it calls each operator's kernel, by the runtime's profile."""
    seen, plain = [], ort.InferenceSession

    class Profiled(plain):
        def __init__(self, model, settings=None, *arguments, **others):
            settings = settings or ort.SessionOptions()
            settings.enable_profiling, settings.profile_file_prefix = True, str(tmp_path / f"p{len(seen)}")
            super().__init__(model, settings, *arguments, **others)
            self.has_run = False

        def run(self, *arguments):
            results = super().run(*arguments)
            if not self.has_run:
                self.has_run, events = True, json.loads((tmp_path / self.end_profiling()).read_text())
                seen.append(
                    Counter(e["args"]["op_name"] for e in events if e["name"].endswith("_kernel_time"))
                )
            return results

    monkeypatch.setattr(ort, "InferenceSession", Profiled)
    return seen


def integer_kernels(counts):
    return {op: n for op, n in counts.items() if op.startswith(("QLinear", "QGemm", "MatMulInteger"))}


@pytest.mark.parametrize(
    ("folder", "form", "activations"),
    [
        (CLASSIFIER, QuantFormat.QDQ, QuantType.QUInt8),
        (CLASSIFIER, QuantFormat.QDQ, QuantType.QInt8),
        (SEGMENTER, QuantFormat.QDQ, QuantType.QInt8),
        (CLASSIFIER, QuantFormat.QOperator, QuantType.QUInt8),
    ],
    ids=lambda value: value.name,
)
def test_the_traced_run_has_the_deployed_kernels_and_bits(tmp_path, request, folder, form, activations):
    samples, model = feeds(folder, 2), tmp_path / "int8.onnx"
    quantize_static(folder / "float.onnx", model, Feeds(samples), form, activation_type=activations)
    kernels = request.getfixturevalue("kernels")
    (deployed,) = plain_outputs(model, samples)
    trace = tracediff.dump(model, samples, tmp_path / "t")
    assert integer_kernels(kernels[1]) == integer_kernels(kernels[0]) != {}
    np.testing.assert_array_equal(np.ravel([trace.read("logits", index) for index in range(2)]), deployed)
    assert (trace.info.observer_snr_db, trace.info.warnings) == (200, ())

    grid = trace.info.quantizations[codes := trace.names[1]]
    expected = np.clip(np.rint(samples[0]["image"] / grid.scale) + grid.zero_point, *grid.code_range)
    assert trace.read(codes).dtype == {QuantType.QInt8: np.int8, QuantType.QUInt8: np.uint8}[activations]
    np.testing.assert_array_equal(trace.read(codes), expected)


def test_what_fusion_removes_is_listed_and_traced_without_optimization(tmp_path):
    model, samples = CLASSIFIER / "int8.onnx", feeds(CLASSIFIER, 1)
    fused = tracediff.dump(model, samples, tmp_path / "fused")
    unfused = tracediff.dump(model, samples, tmp_path / "unfused", options=RunOptions(opt_level="none"))
    removed = {name for name, reason in fused.info.untraced.items() if "--opt-level none" in reason}
    assert removed and removed | set(fused.names) <= set(unfused.names)


@needs_vendor_samples
def test_a_saturating_model_saturates_when_traced(tmp_path):
    model, sample = (VENDOR_SAMPLES / "mobilenet" / name for name in ("ort_u8s8.onnx", "inputs/00.npy"))
    trace = tracediff.dump(model, sample, tmp_path / "t")
    (deployed,) = plain_outputs(model, [{"x": np.load(sample)}])
    np.testing.assert_array_equal(trace.read(trace.info.topology.outputs[0]).ravel(), deployed)


@pytest.mark.parametrize("name", ["float.onnx", "int8.onnx"])
def test_an_exposed_model_is_valid_and_gives_the_traces_values(cli, tmp_path, name):
    assert cli("expose", CLASSIFIER / name, "-o", tmp_path / "out.onnx").status == 0
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    (feed,) = feeds(CLASSIFIER, 1)
    session, trace = (
        ort.InferenceSession(tmp_path / "out.onnx"),
        tracediff.dump(CLASSIFIER / name, feed, tmp_path / "t"),
    )
    values = {
        output.name: value
        for output, value in zip(session.get_outputs(), session.run(None, feed), strict=True)
    }
    assert next(iter(values)) == "logits"
    assert len(values.keys() & trace.names) > 30
    for tensor in values.keys() & trace.names:
        np.testing.assert_array_equal(values[tensor], trace.read(tensor))


@pytest.mark.parametrize("sample", [CLASSIFIER, SEGMENTER], ids=lambda path: path.name)
def test_an_exposed_qoperator_model_is_valid_and_declares_what_it_gives(cli, tmp_path, sample):
    options = {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8}
    model = quantized(sample / "float.onnx", tmp_path / "q.onnx", feeds(sample, 1), **options)
    assert cli("expose", model, "-o", tmp_path / "out.onnx").err == ""
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    values = ort.InferenceSession(tmp_path / "out.onnx").run(None, feeds(sample, 1)[0])
    for output, value in zip(onnx.load(tmp_path / "out.onnx").graph.output, values, strict=True):
        kind = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        assert output.type == onnx.helper.make_tensor_type_proto(kind, value.shape)


def test_behind_a_computed_reshape_the_rank_is_declared(cli, tmp_path):
    graph = """g (float[N,3] x) => (float[N,3] y) {
        shape = Shape(x) r = Reshape(x, shape) total = ReduceSum<keepdims=0>(r) y = Mul(r, total) }"""
    assert cli("expose", write_model(tmp_path / "m.onnx", graph, 11), "-o", tmp_path / "out.onnx").err == ""
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    outputs = onnx.load(tmp_path / "out.onnx").graph.output
    ranks = {output.name: len(output.type.tensor_type.shape.dim) for output in outputs}
    assert ranks == {"y": 2, "shape": 1, "r": 2, "total": 0}


@pytest.mark.parametrize("is_stated", [True, False])
def test_behind_a_vendors_operator_the_stored_rank_is_declared_or_its_lack_is_named(cli, tmp_path, is_stated):
    stated = "<float[9,9] a>" if is_stated else ""
    graph = f"g (float[2,3] x) => (float[2,3] y) {stated} {{ a = vendor.Own(x) y = Neg(a) }}"
    model = onnx.load(write_model(tmp_path / "m.onnx", graph))
    model.opset_import.add(domain="vendor", version=1)
    onnx.save(model, tmp_path / "m.onnx")
    result = cli("expose", tmp_path / "m.onnx", "-o", tmp_path / "out.onnx")
    assert (result.status, "unknown-rank" in result.err) == (0, not is_stated)
    if is_stated:
        onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)


def test_expose_takes_globs_and_never_overwrites_the_model(cli, tmp_path):
    out = tmp_path / "out.onnx"
    assert (
        cli("expose", CLASSIFIER / "float.onnx", "-o", out, "--include", "/stem/*/C[ol][ni][vp]_*").status
        == 0
    )
    names = [output.name for output in onnx.load(out).graph.output]
    assert names == ["logits", "/stem/conv/Conv_output_0", "/stem/act/Clip_output_0"]
    result = cli("expose", out, "-o", out)
    assert (result.status, "never changed" in result.prose) == (2, True)


@pytest.mark.parametrize(("name", "kind"), [("模型", str), ("caf\udce9", bytes)], ids=["utf-8", "latin-1"])
def test_the_runtime_is_given_paths_as_text_unless_they_are_not_utf8(tmp_path, monkeypatch, name, kind):
    """On Windows it takes no bytes."""
    given = []

    class Recording(ort.SessionOptions):
        def __setattr__(self, key, value):
            given.extend([type(value)] if key == "optimized_model_filepath" else [])
            super().__setattr__(key, value)

    (tmp_path / name).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / name))
    monkeypatch.setattr(ort, "SessionOptions", Recording)
    model, samples = CLASSIFIER / "int8.onnx", feeds(CLASSIFIER, 1)
    trace = tracediff.dump(model, samples, tmp_path / "t")
    assert set(given) == {kind}
    np.testing.assert_array_equal(trace.read("logits").ravel(), plain_outputs(model, samples)[0])


def test_a_float16_body_keeps_its_tensors_and_its_integer_kernels(tmp_path, request, random):
    graph = """g (float[4,8] x) => (float16[4,8] y) {
        q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero) w = DequantizeLinear(codes, step, zero)
        m = MatMul(d, w) q2 = QuantizeLinear(m, step, zero) d2 = DequantizeLinear(q2, step, zero)
        half = Cast<to=10>(d2) a = Tanh(half) b = Exp(a) y = Mul(b, a) }"""
    codes, feed = random.integers(-9, 9, (8, 8), np.int8), {"x": random.standard_normal((4, 8), np.float32)}
    model = write_model(tmp_path / "m.onnx", graph, step=np.float32(0.05), zero=np.int8(0), codes=codes)
    kernels = request.getfixturevalue("kernels")
    plain_outputs(model, [feed])
    trace = tracediff.dump(model, feed, tmp_path / "t")
    assert integer_kernels(kernels[1]) == integer_kernels(kernels[0]) == {"QLinearMatMul": 1}
    a = np.float16(np.tanh(np.float32(np.float16(trace.read("q2") * np.float32(0.05)))))
    b = np.float16(np.exp(np.float32(a)))
    for name, expected in {"a": a, "b": b, "y": a * b}.items():
        np.testing.assert_array_equal(trace.read(name), expected, strict=True)


def test_scales_per_channel_are_traced_at_an_opset_that_has_no_axis(tmp_path, random):
    """The runtime moves the Transpose into the weights, and saves their DequantizeLinear with an axis."""
    graph = """g (float[4,4] x) => (float[4,4] y) { w = DequantizeLinear(codes, steps, zeros)
        t = Transpose<perm=[1,0]>(x) sum = Add(t, w) y = Transpose<perm=[1,0]>(sum) }"""
    codes, steps = random.integers(-99, 99, (4, 4), np.int8), np.float32([1, 2, 4, 8])
    model = write_model(tmp_path / "m.onnx", graph, 11, codes=codes, steps=steps, zeros=np.zeros(4, np.int8))
    x = random.standard_normal((4, 4), np.float32)
    np.testing.assert_allclose(
        tracediff.dump(model, {"x": x}, tmp_path / "t").read("y"), x + (codes * steps).T
    )


def test_a_shape_that_the_runtime_folds_is_left_out_of_a_float16_model(tmp_path):
    graph = """g (float[2,4] x) => (float[4,2] y) {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) h = Cast<to = 10>(d) r = Relu(h)
        size = Shape(x) turned = Gather(size, order) f = Cast<to = 1>(r) y = Reshape(f, turned) }"""
    model = write_model(tmp_path / "m.onnx", graph, s=np.float32(0.5), z=np.uint8(0), order=[1, 0])
    trace = tracediff.dump(model, {"x": np.ones((2, 4), np.float32)}, tmp_path / "trace")
    assert trace.read("y").tolist() == [[1, 1]] * 4
