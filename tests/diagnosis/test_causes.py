"""The causes that come from comparing two layers' operators and weights, and advice that fits the candidate."""

import numpy as np
import onnx
import pytest
from graph_pairs import W, X, compare_graphs
from onnxruntime.quantization import quantize_dynamic
from quantizing import quantized
from support import leader, leading_case, write_model

import tracediff

ROUNDED = "q = QuantizeLinear(t, s, z) b = DequantizeLinear(q, s, z)"


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (
            "b = LeakyRelu<alpha = 0.3>(a)",
            "b = LeakyRelu(a)",
            "alpha is 0.3 in the reference and 0.01 in the candidate",
        ),
        ("b = Softmax<axis = 0>(a)", "b = Softmax(a)", "axis is 0 in the reference and 1 in the candidate"),
        ("b = Tanh(a)", "b = Sigmoid(a)", "computes Sigmoid where the reference has Tanh"),
        (
            "b = Clip(a, low, one)",
            "b = Clip(a, low, half)",
            "constant is 1 in the reference and 0.5 in the candidate",
        ),
        ("h = Tanh(a) b = Mul(h, half)", "b = Tanh(a)", "computes Tanh where the reference has Tanh, Mul"),
    ],
)
def test_another_operator_attribute_or_constant_is_in_the_headline(tmp_path, before, after, words):
    numbers = {"low": np.float32(-1), "one": np.float32(1), "half": np.float32(0.5)}
    report = compare_graphs(
        tmp_path, *(f"a = MatMul(x, u) {step} y = MatMul(b, v)" for step in (before, after)), **numbers
    )
    assert (leader(report), words in report.verdict.summary) == (("localized", "b", "operator"), True)


def test_a_default_that_is_spelled_out_is_no_change(tmp_path):
    report = compare_graphs(
        tmp_path, "y = Gemm(x, u)", "y = Gemm<alpha = 1.0, transB = 1>(x, bad)", bad=np.rint(W["u"].T * 3) / 3
    )
    assert leader(report) == ("localized", "y", "weights")


def test_a_tensor_attribute_is_never_printed(tmp_path):
    body = "s = Shape(x) c = ConstantOfShape<value = float[1] {{{}}}>(s) y = Mul(x, c)"
    report = compare_graphs(tmp_path, body.format(1), body.format(2))
    assert report.verdict.status == "localized"
    assert "data_type" not in f"{report.verdict.summary} {report.rows[0].evidence}"


@pytest.mark.parametrize(
    ("weights", "detail", "words"),
    [
        (W["u"].T, "other weights", "transposed"),
        (W["v"], "other weights", "matches"),
        (np.rint(W["u"] * 3) / 3, "", "match"),
    ],
)
def test_other_weights_are_told_from_rounded_ones(tmp_path, weights, detail, words):
    report = compare_graphs(tmp_path, "y = MatMul(x, u)", "y = MatMul(x, other)", other=weights)
    assert (leading_case(report), words in report.rows[0].evidence) == (("weights", detail), True)
    assert "per channel" not in report.verdict.summary


@pytest.fixture
def lstm(tmp_path, random):
    graph = "g (float[64,1,16] x) => (float[64,1,1,8] y) { y = LSTM<hidden_size = 8>(x, gates, back) }"
    gates, back = (np.float32(random.standard_normal((1, 32, size)) / 3) for size in (16, 8))

    def write(name, change=lambda gates: gates):
        return write_model(tmp_path / name, graph, 17, gates=change(gates), back=back)

    return write, [{"x": feed["x"][:, None]} for feed in X]


def test_gates_in_another_order_are_other_weights(lstm):
    write, samples = lstm
    report = tracediff.compare(write("f.onnx"), write("q.onnx", lambda gates: np.roll(gates, 8, 1)), samples)
    assert leading_case(report) == ("weights", "other weights")


def test_rounded_recurrent_weights_get_a_tried_remedy(lstm, tmp_path):
    write, samples = lstm
    reference = write(
        "f.onnx", lambda gates: gates * np.float32(np.where(np.arange(32) == 5, 30, 1))[:, None]
    )
    quantize_dynamic(onnx.load(reference), tmp_path / "q.onnx", reduce_range=True)
    report = tracediff.compare(reference, tmp_path / "q.onnx", samples)
    assert (
        leading_case(report),
        "Quantize the weights of y per channel. Tried:" in report.verdict.summary,
    ) == (("weights", ""), True)


def test_weights_that_have_a_scale_per_channel_are_not_told_to_get_one(tmp_path):
    weights = W["u"] * np.float32([400] + [1] * 15)[:, None]
    reference = write_model(
        tmp_path / "f.onnx", "g (float[64,16] x) => (float[64,16] y) { y = MatMul(x, u) }", u=weights
    )
    samples = [{"x": feed["x"] * np.float32([0] + [1] * 15)} for feed in X]
    report = tracediff.compare(reference, quantized(reference, tmp_path / "q.onnx", samples), samples)
    assert (leading_case(report), "per channel" in report.verdict.summary) == (
        ("weights", "per channel"),
        False,
    )


def test_nan_from_a_lost_epsilon_is_blamed_where_it_starts(tmp_path):
    graph = """g ({0}[64,16] x) => ({0}[64,16] y) {{
        r = Relu(x) n = Add(r, epsilon) d = Div(r, n) t = Transpose(d) k = MatMul(v, t) y = Transpose(k) }}"""
    models = [
        write_model(tmp_path / f"{name}.onnx", graph.format(name), epsilon=dtype(1e-12), v=dtype(W["v"]))
        for name, dtype in (("float", np.float32), ("float16", np.float16))
    ]
    report = tracediff.compare(*models, X)
    assert (leader(report), report.verdict.culprits) == (("localized", "n", "operator"), ["n", "d"])
    assert (leading_case(report)[1] == "underflow", report.remedies[0].snr_db > 50) == (
        True,
        True,
    )


def test_a_mask_that_turns_into_nan(tmp_path):
    body = "m = Mul(hidden, {}) k = Add(x, m) p = Softmax(k) y = MatMul(p, v)"
    body = "c = Greater(x, one) hidden = Cast<to = 1>(c) " + body
    numbers = {"one": np.float32(1), "finite": np.float32(-1e9), "infinite": np.float32(-np.inf)}
    report = compare_graphs(tmp_path, body.format("finite"), body.format("infinite"), **numbers)
    assert (leader(report), leading_case(report)) == (("localized", "m", "mask"), ("mask", "infinite"))


@pytest.mark.parametrize(
    ("step", "reader", "scale", "zero_point", "words"),
    [
        ("Softmax(wide)", "MatMul(b, tall)", 1 / 255, 0, "of the probabilities round to zero"),
        ("Mul(x, loud)", "Div(b, loud)", 2.5, 128, "Outlier channels (3) stretch"),
        ("Sub(x, far)", "Sigmoid(b)", 0.9, 230, "The background stretches"),
    ],
)
def test_rounding_that_costs_most_is_coarse_and_says_what_stretched_it(
    tmp_path, random, step, reader, scale, zero_point, words
):
    numbers = {
        "spread": np.float32(random.standard_normal((16, 900)) / 8),
        "tall": np.float32(random.standard_normal((900, 16))),
        "loud": np.float32(np.where(np.arange(16) == 3, 100, 1)),
        "far": np.float32(200 * (random.random((64, 16)) < 0.8)),
    }
    report = compare_graphs(
        tmp_path,
        f"wide = MatMul(x, spread) b = {step} y = {reader}",
        f"wide = MatMul(x, spread) t = {step} {ROUNDED} y = {reader}",
        s=np.float32(scale),
        z=np.uint8(zero_point),
        **numbers,
    )
    assert (leader(report), words in report.rows[0].evidence) == (("localized", "b", "coarse"), True)
