"""Blame, causes and verdicts."""

import numpy as np
import onnx
import pytest
from graph_pairs import WITH_RELU, W, X, compare_graphs, write_pair
from onnx import numpy_helper
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic
from quantizing import quantized
from support import (
    CLASSIFIER,
    SEGMENTER,
    feeds,
    leader,
    leading_case,
    naive_snr,
    warning_codes,
    write_model,
)

import tracediff
from scripts.benchmarks.helpers.faults import KINDS, planted_faults

FOLDERS = pytest.mark.parametrize("folder", [CLASSIFIER, SEGMENTER], ids=lambda folder: folder.name)


@FOLDERS
@pytest.mark.parametrize("kind", KINDS)
def test_a_planted_fault_is_first_with_its_cause(folder, kind, tmp_path):
    reference, samples = folder / "float.onnx", feeds(folder)
    fault = next(planted_faults(reference, folder / "int8.onnx", samples, seed=7, count=3, kinds=[kind]))
    onnx.save(fault.model, tmp_path / "faulty.onnx")
    assert leader(tracediff.compare(reference, tmp_path / "faulty.onnx", samples))[1:] == (
        fault.tensor,
        fault.cause,
    )


@FOLDERS
@pytest.mark.parametrize("kind", ["zeroed channels", "clipped range", "coarse scale"])
def test_causes_are_named_from_one_frame_without_the_candidates_model(folder, kind, tmp_path):
    reference, samples = folder / "float.onnx", feeds(folder, 1)
    fault = next(planted_faults(reference, folder / "int8.onnx", samples, seed=3, count=3, kinds=[kind]))
    onnx.save(fault.model, tmp_path / "faulty.onnx")
    trace = tracediff.dump(tmp_path / "faulty.onnx", samples, tmp_path / "t")
    (tmp_path / "faulty.onnx").unlink()
    assert leader(tracediff.compare(reference, trace))[1:] == (fault.tensor, fault.cause)


@FOLDERS
def test_healthy_models_are_ok(folder):
    for reference, candidate in (("float", "float"), ("int8", "int8"), ("float", "int8")):
        report = tracediff.compare(folder / f"{reference}.onnx", folder / f"{candidate}.onnx", feeds(folder))
        assert report.verdict.status == "ok"
        assert "preprocessing" in report.verdict.summary


def test_the_broken_samples_name_their_real_culprit_not_the_worst_victim():
    report = tracediff.compare(CLASSIFIER / "float.onnx", CLASSIFIER / "int8_broken.onnx", feeds(CLASSIFIER))
    assert leader(report) == ("localized", "/block3/depthwise/act/Clip_output_0", "clipping")
    assert report.layers.snr_db.idxmin() != 0
    assert "worst on sample #" in report.verdict.summary
    report = tracediff.compare(SEGMENTER / "float.onnx", SEGMENTER / "int8_broken.onnx", feeds(SEGMENTER))
    assert leader(report) == ("localized", "/stage1/Add_1_output_0", "coarse")


@pytest.mark.parametrize("weighted", ["block1/depthwise", "block2/expand"])
def test_wrong_weights_are_told_from_the_traces_alone(weighted, tmp_path):
    model = onnx.load(CLASSIFIER / "float.onnx")
    conv = next(node for node in model.graph.node if node.op_type == "Conv" and weighted in node.name)
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == conv.input[1])
    values = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(np.rint(values / values.std()) * values.std(), tensor.name))
    onnx.save(model, tmp_path / "faulty.onnx")
    trace = tracediff.dump(tmp_path / "faulty.onnx", feeds(CLASSIFIER, 1), tmp_path / "t")
    (tmp_path / "faulty.onnx").unlink()
    assert leader(tracediff.compare(CLASSIFIER / "float.onnx", trace))[1:] == (conv.output[0], "weights")


def test_own_error_and_impact_agree_with_numpy(tmp_path, random):
    spoiled = {name: np.float32(W[name] + random.standard_normal((16, 16)) * 0.03) for name in "uv"}
    report = compare_graphs(
        tmp_path,
        "a = MatMul(x, u) b = MatMul(a, v) y = MatMul(b, w)",
        "a = MatMul(x, bad_u) b = MatMul(a, bad_v) y = MatMul(b, w)",
        bad_u=spoiled["u"],
        bad_v=spoiled["v"],
    )
    x = np.float64(np.concatenate([feed["x"] for feed in X]))
    given, exact = x @ spoiled["u"], x @ W["u"] @ W["v"] @ W["w"]
    own = given @ spoiled["v"] - given @ W["v"]
    row = report.layers.set_index("tensor").loc["b"]
    assert row.own_snr_db == pytest.approx(naive_snr(given @ W["v"], given @ spoiled["v"]), abs=0.01)
    assert row.impact_snr_db == pytest.approx(naive_snr(exact, exact + own @ W["w"]), abs=0.01)
    assert row.cause == "weights"


def test_a_layer_that_clips_only_wild_inputs_does_not_outrank_their_source(tmp_path):
    report = compare_graphs(
        tmp_path,
        WITH_RELU,
        "a = MatMul(x, u) p = Relu(a) r = Mul(p, k) t = MatMul(r, v) b = Clip(t, low, high) y = MatMul(b, w)",
        k=np.float32(50),
        low=np.float32(-5),
        high=np.float32(5),
    )
    assert leader(report) == ("localized", "r", "gain")
    assert report.to_dict()["run"]["culprits"] == ["r"]


def test_a_layer_that_only_rounds_clipped_values_is_not_blamed_for_the_clipping(tmp_path):
    rounded = "t = Neg(a) q = QuantizeLinear(t, s, z) b = DequantizeLinear(q, s, z)"
    report = compare_graphs(
        tmp_path,
        "a = MatMul(x, u) b = Neg(a) y = MatMul(b, w)",
        f"m = MatMul(x, u) a = Clip(m, low, high) {rounded} y = MatMul(b, w)",
        low=np.float32(-0.507),
        high=np.float32(0.507),
        s=np.float32(0.02),
        z=np.uint8(128),
    )
    assert report.layers.set_index("tensor").impact_snr_db["b"] > 35


def test_clipping_before_a_saturating_activation_is_not_blamed(tmp_path):
    report = compare_graphs(
        tmp_path,
        "t = MatMul(x, u) a = Mul(t, k) h = HardSigmoid(a) y = MatMul(h, v)",
        "t = MatMul(x, u) m = Mul(t, k) a = Clip(m, low, high) h = HardSigmoid(a) y = MatMul(h, bad_v)",
        k=np.float32(10),
        low=np.float32(-2.5),
        high=np.float32(2.5),
        bad_v=np.rint(W["v"] * 4) / 4,
    )
    row = report.layers.set_index("tensor").loc["a"]
    assert (row.own_snr_db < 5, row.impact_snr_db > 100) == (True, True)
    assert leader(report) == ("localized", "y", "weights")


@pytest.mark.parametrize("is_undone", [True, False])
def test_a_gain_is_blamed_only_if_nothing_undoes_it(tmp_path, is_undone, random):
    gain = np.float32(random.uniform(0.2, 5, 16))
    report = compare_graphs(
        tmp_path,
        WITH_RELU,
        "a = MatMul(x, gained) r = Relu(a) b = MatMul(r, after) y = MatMul(b, w)",
        gained=W["u"] * gain,
        after=W["v"] / gain[:, None] if is_undone else W["v"],
    )
    causes = report.layers.set_index("tensor").cause
    expected = ("ok", "rescaled") if is_undone else ("localized", "gain")
    assert (report.verdict.status, causes["a"]) == expected


@pytest.mark.parametrize("seed", range(6))
def test_a_fault_between_rescaled_layers_is_still_found(tmp_path, seed):
    gain = np.float32(np.random.default_rng(seed).uniform(0.2, 5, 16))
    report = compare_graphs(
        tmp_path,
        WITH_RELU,
        "a = MatMul(x, gained) r = Relu(a) b = MatMul(r, after) y = MatMul(b, w)",
        gained=W["u"] * gain,
        after=np.rint(W["v"] * 3) / 3 / gain[:, None],
    )
    assert leader(report)[:2] == ("localized", "b")


def test_a_concat_that_rounds_every_score_to_zero_is_caught(tmp_path):
    head = "a = MatMul(x, u) boxes = Mul(a, k) b = MatMul(x, v) scores = Sigmoid(b)"
    report = compare_graphs(
        tmp_path,
        f"{head} y = Concat<axis = 1>(boxes, scores)",
        f"{head} c = Concat<axis = 1>(boxes, scores) q = QuantizeLinear(c, s, z) y = DequantizeLinear(q, s, z)",
        k=np.float32(150),
        s=np.float32(5),
        z=np.uint8(128),
    )
    assert report.outputs[0].cosine > 0.9999
    assert leader(report) == ("localized", "y", "coarse")
    assert leading_case(report) == ("coarse", "mixed ranges")
    assert "100%" in report.rows[0].evidence


@pytest.mark.parametrize("logits", ["b = Add(a, bias)", "other = Sum(a, bias)"])
def test_a_saturated_softmax_is_judged_by_what_comes_before_it(tmp_path, logits):
    bias = np.float32([12] + [0] * 15)
    report = compare_graphs(
        tmp_path,
        "a = MatMul(x, u) b = Add(a, bias) y = Softmax(b)",
        f"a = MatMul(x, bad_u) {logits} y = Softmax({logits.split()[0]})",
        bias=bias,
        bad_u=np.rint(W["u"] * 1.5) / np.float32(1.5),
    )
    assert report.outputs[0].snr_db > 50
    assert leader(report) == ("localized", "a", "weights")


@pytest.mark.parametrize(
    ("change", "cause", "words"),
    [
        ("t = Transpose(m) s = Shape(m) a = Reshape(t, s)", "layout", "order"),
        (
            "t = Div(m, k) s = Round(t) i = Cast<to = 6>(s) j = Cast<to = 3>(i) f = Cast<to = 1>(j) a = Mul(f, k)",
            "overflow",
            "wrap",
        ),
        ("a = Gather<axis = 1>(m, shuffled)", "layout", "channels in another order"),
        ("a = Sqrt(m)", "overflow", "NaN"),
        ("a = Sub(m, m)", "dead", "16 of 16"),
        ("a = Sin(m)", "operator", "computes MatMul, Sin where the reference has MatMul"),
    ],
)
def test_causes_are_told_from_the_values_alone(tmp_path, change, cause, words):
    tail = "b = MatMul(a, v) y = Relu(b)"
    report = compare_graphs(
        tmp_path,
        f"a = MatMul(x, u) {tail}",
        f"m = MatMul(x, u) {change} {tail}",
        k=np.float32(0.015),
        shuffled=np.roll(np.arange(16), 3),
    )
    assert leader(report) == ("localized", "a", cause)
    assert words in report.rows[0].evidence


def test_other_values_of_the_same_distribution_are_not_called_a_layout_fault(tmp_path, random):
    graph = "g (float[9000,16] x) => (float[9000,16] y) { a = MatMul(x, u) q = QuantizeLinear(a, s, z) %s }"
    graph %= "y = DequantizeLinear(q, s, z)"
    rotation = np.float32(np.linalg.qr(W["u"])[0])
    reference = write_model(
        tmp_path / "f.onnx", "g (float[9000,16] x) => (float[9000,16] y) { y = Identity(x) }"
    )
    candidate = write_model(tmp_path / "q.onnx", graph, u=rotation, s=np.float32(0.04), z=np.uint8(128))
    report = tracediff.compare(reference, candidate, [{"x": np.float32(random.standard_normal((9000, 16)))}])
    assert leader(report) == ("localized", "y", "operator")


def test_an_overflow_that_the_cpu_hides_is_reported(tmp_path):
    graph = "g ({0}[64,16] x) => ({0}[64,16] y) {{ a = MatMul(x, u) b = Mul(a, k) c = Div(b, k) y = MatMul(c, v) }}"
    reference, candidate = (
        write_model(
            tmp_path / f"{name}.onnx", graph.format(name), k=dtype(4e4), u=dtype(W["u"]), v=dtype(W["v"])
        )
        for name, dtype in (("float", np.float32), ("float16", np.float16))
    )
    assert leader(tracediff.compare(reference, candidate, X)) == ("localized", "b", "overflow")


@pytest.mark.parametrize(("factor", "words"), [(0.25, "layers clip"), (12, "sliver")])
def test_ranges_that_are_wrong_everywhere_point_to_the_calibration_data(tmp_path, factor, words):
    body = (
        " ".join(f"t{i + 1} = MatMul(t{i}, {'uvw'[i % 3]})" for i in range(8))
        .replace("t0", "x")
        .replace("t8", "y")
    )
    reference = write_model(tmp_path / "f.onnx", f"g (float[64,16] x) => (float[64,16] y) {{ {body} }}", **W)
    calibration = [{"x": feed["x"] * np.float32(factor)} for feed in X]
    candidate = quantized(reference, tmp_path / "q.onnx", calibration, activation_type=QuantType.QUInt8)
    trace = tracediff.dump(candidate, X, tmp_path / "t", options=tracediff.RunOptions(opt_level="none"))
    floats_only = tmp_path / "floats"
    floats_only.mkdir()
    for name in filter(lambda name: name.endswith("_DequantizeLinear_Output") or name == "y", trace.names):
        np.save(floats_only / f"{name.removesuffix('_DequantizeLinear_Output')}.npy", trace.read(name))
    for source in (candidate, floats_only):
        report = tracediff.compare(reference, source, X[:1])
        assert (report.verdict.status, report.data.verdict_rule) == ("diffuse", "wrong_calibration")
        assert words in report.verdict.summary


def test_one_bad_sample_among_good_ones_is_named(tmp_path):
    samples = [*X * 200, {"x": np.where(np.eye(64, 16) > 0, np.float32(9), X[0]["x"])}]
    limits = {"low": np.float32(-5), "high": np.float32(5)}
    report = compare_graphs(tmp_path, "y = Neg(x)", "t = Neg(x) y = Clip(t, low, high)", samples, **limits)
    assert report.verdict.summary.startswith("1 of 401 samples fails (#400)")
    whole = tracediff.compare(tmp_path / "reference.onnx", tmp_path / "candidate.onnx", samples, diagnose=401)
    assert (whole.verdict.status, whole.run["worst_sample"]) == ("localized", "#400")


def test_loss_that_is_spread_out_names_no_culprit(tmp_path):
    model = onnx.load(CLASSIFIER / "float.onnx")
    for tensor in model.graph.initializer:
        values = numpy_helper.to_array(tensor)
        if values.ndim == 4:
            noisy = values * (1 + 0.06 * np.random.default_rng(1).standard_normal(values.shape))
            tensor.CopyFrom(numpy_helper.from_array(np.float32(noisy), tensor.name))
    onnx.save(model, tmp_path / "noisy.onnx")
    report = tracediff.compare(CLASSIFIER / "float.onnx", tmp_path / "noisy.onnx", feeds(CLASSIFIER))
    assert (report.verdict.status, report.to_dict()["run"]["culprits"]) == ("diffuse", [])


def test_outputs_alone_are_too_little_evidence(tmp_path):
    trace = tracediff.dump(
        CLASSIFIER / "int8_broken.onnx", feeds(CLASSIFIER), tmp_path / "t", include=["logits"]
    )
    report = tracediff.compare(CLASSIFIER / "float.onnx", trace)
    assert (report.verdict.status, report.data.verdict_rule) == ("inconclusive", "too_few_pairs")


def test_an_outlier_before_dynamic_quantization_is_coarse(tmp_path):
    graph = "g (float[64,16] x) => (float[64,16] y) { a = Mul(x, k) y = MatMul(a, v) }"
    loud = np.float32([300] + [1] * 15)
    reference = write_model(tmp_path / "f.onnx", graph, k=loud, v=W["v"] * np.float32(loud[:, None] == 1))
    quantize_dynamic(onnx.load(reference), tmp_path / "q.onnx", reduce_range=True)
    report = tracediff.compare(reference, tmp_path / "q.onnx", X)
    assert leader(report) == ("localized", "y", "coarse")
    assert leading_case(report) == ("coarse", "dynamic")


def test_a_few_flipped_labels_do_not_condemn_a_healthy_model(tmp_path, random):
    body = "a = MatMul(x, {}) y = ArgMax<axis = 1>(a)"
    near = W["u"] + np.float32(random.standard_normal((16, 16)) * 0.007)
    samples = [{"x": np.float32(random.standard_normal((64, 16)))} for _ in range(8)]
    models = write_pair(tmp_path, "int64[64,1] y", body.format("u"), body.format("near"), near=near)
    report = tracediff.compare(*models, samples)
    assert (report.verdict.status, report.outputs[0].argmax_agreement < 1) == ("ok", True)


def test_an_output_whose_shape_differs_in_some_samples_gets_no_figures(tmp_path):
    body = "m = Greater(x, {}) f = Reshape(m, flat) y = Compress(x, f)"
    limits = {"two": np.float32(2), "more": np.float32(2.5), "flat": np.int64([-1])}
    models = write_pair(tmp_path, "float[?] y", body.format("two"), body.format("more"), **limits)
    report = tracediff.compare(*models, [{"x": np.full((64, 16), 3, np.float32)}, *X])
    assert (report.outputs[0].snr_db, report.verdict.status) == (None, "inconclusive")


def test_a_suspect_may_be_empty_in_some_samples(tmp_path):
    body = "m = Greater(x, two) f = Reshape(m, flat) c = Compress(x, f) a = Mul(c, {}) y = Neg(a)"
    models = write_pair(
        tmp_path,
        "float[?] y",
        body.format("two"),
        body.format("k"),
        two=np.float32(1),
        k=np.float32(3),
        flat=[-1],
    )
    assert leader(tracediff.compare(*models, [*X, {"x": X[0]["x"] * 0}])) == ("localized", "a", "operator")


def test_a_mask_made_finite_is_neither_an_overflow_nor_blamed(tmp_path):
    masked = np.arange(16) > 12
    report = compare_graphs(
        tmp_path,
        "a = Add(x, infinite) s = Softmax(a) y = MatMul(s, u)",
        "a = Add(x, finite) s = Softmax(a) y = MatMul(s, bad_u)",
        infinite=np.float32(np.where(masked, -np.inf, 0)),
        finite=np.float32(masked * -100),
        bad_u=np.rint(W["u"] * 4) / 4,
    )
    assert leader(report) == ("localized", "y", "weights")
    assert "overflow" not in set(report.layers.cause)


def test_a_tensor_of_nothing_but_nan_has_no_mae(tmp_path):
    report = compare_graphs(tmp_path, "y = Neg(x)", "y = Mul(x, k)", k=np.float32(np.nan))
    assert (report.rows[0].mae, report.rows[0].snr_db, report.rows[0].non_finite) == (None, -200, 2048)


@pytest.mark.parametrize(
    ("zero_point", "cause", "detail"), [(128, "operator", "lost relu"), (200, "offset", "shifted range")]
)
def test_a_folded_relu_that_no_longer_works_is_told(tmp_path, zero_point, cause, detail):
    folded = """r = MatMul(x, u) q = QuantizeLinear(r, s, z) d = DequantizeLinear(q, s, z)
        b = MatMul(d, v) y = MatMul(b, w)"""
    report = compare_graphs(tmp_path, WITH_RELU, folded, s=np.float32(0.035), z=np.uint8(zero_point))
    assert leader(report) == ("localized", "r", cause)
    assert leading_case(report) == (cause, detail)


def test_a_wrong_bias_in_an_integer_operator_is_an_offset(tmp_path):
    options = {"activation_type": QuantType.QUInt8, "quant_format": QuantFormat.QOperator}
    path = quantized(CLASSIFIER / "float.onnx", tmp_path / "q.onnx", feeds(CLASSIFIER), **options)
    model = onnx.load(path)
    gemm = next(node for node in model.graph.node if node.op_type == "QGemm")
    bias = next(tensor for tensor in model.graph.initializer if tensor.name == gemm.input[6])
    bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias) * 20, bias.name))
    onnx.save(model, path)
    report = tracediff.compare(CLASSIFIER / "float.onnx", path, feeds(CLASSIFIER, 1))
    assert leader(report) == ("localized", "logits", "offset")


@pytest.mark.parametrize("value", [-1e9, -1e12, -1e20, -1e30, -3.4e38, -np.inf])
def test_a_clamped_mask_is_innocent_whatever_its_size(tmp_path, value):
    masked = np.arange(16) > 12
    report = compare_graphs(
        tmp_path,
        "a = Add(x, mask) s = Softmax(a) y = MatMul(s, u)",
        "a = Add(x, clamped) s = Softmax(a) y = MatMul(s, bad_u)",
        mask=np.float32(np.where(masked, value, 0)),
        clamped=np.float32(masked * -10_000),
        bad_u=np.rint(W["u"] * 4) / 4,
    )
    assert report.run["culprits"] == ["y"]


@pytest.mark.parametrize(
    "padding", ["pads = [1, 1, 2, 2]", 'auto_pad = "SAME_UPPER"', 'auto_pad = "SAME_LOWER"']
)
def test_weights_are_fitted_however_a_convolution_is_padded(tmp_path, random, padding):
    graph = f"g (float[1,2,24,24] x) => (float[?,?,?,?] y) {{ a = Conv<{padding}>(x, k) y = Neg(a) }}"
    kernel = np.float32(random.standard_normal((3, 2, 4, 4)))
    samples = [{"x": np.float32(random.standard_normal((1, 2, 24, 24)))}]
    trace = tracediff.dump(
        write_model(tmp_path / "q.onnx", graph, k=np.rint(kernel)), samples, tmp_path / "t"
    )
    (tmp_path / "q.onnx").unlink()
    assert leader(tracediff.compare(write_model(tmp_path / "f.onnx", graph, k=kernel), trace))[1:] == (
        "a",
        "weights",
    )


def test_a_layer_that_cannot_be_replayed_does_not_stop_the_others(tmp_path):
    body = "a = MatMul(x, {}) i = ArgMax<axis = 1, keepdims = 0>({}) g = Gather({}, i) y = Add(a, g)"
    report = compare_graphs(
        tmp_path,
        "h = MatMul(x, narrow) " + body.format("u", "h", "short"),
        "wider = MatMul(x, v) " + body.format("bad_u", "wider", "long"),
        narrow=W["v"][:, :4],
        short=np.zeros((4, 16), np.float32),
        long=np.zeros((16, 16), np.float32),
        bad_u=np.rint(W["u"] * 4) / 4,
    )
    own = report.layers.set_index("tensor").own_snr_db
    assert (leader(report)[1:], np.isnan(own["g"])) == (("a", "weights"), True)
    assert ("no-replay" in warning_codes(report), "no-float-model" in warning_codes(report)) == (True, False)
