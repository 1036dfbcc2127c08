"""A converter renamed the tensors, and may have fused, reordered or transposed the layers too."""

import csv
import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from graph_pairs import W, X, compare_graphs
from hypothesis import given
from hypothesis import strategies as st
from onnxruntime.quantization import QuantType, quantize_dynamic
from support import (
    CLASSIFIER,
    VENDOR_SAMPLES,
    feeds,
    leader,
    naive_snr,
    needs_vendor_samples,
    warning_codes,
    write_model,
)

import tracediff
from scripts.benchmarks.helpers.faults import numbered
from scripts.vendor_dumps import Layer, layers_of, write_anonymous
from tracediff.base.layout import find_transpose
from tracediff.pairing.values.sample import ValueSample

FLOAT, FEED = CLASSIFIER / "float.onnx", feeds(CLASSIFIER, 1)
CLIPPED = "/block3/depthwise/act/Clip_output_0"
REAL = VENDOR_SAMPLES / "toolchains"


def pairs_of(report):
    return {row.tensor: row.candidate_tensor for row in report.rows}


def test_a_fault_is_found_when_every_name_is_a_number(tmp_path, random):
    onnx.save(numbered(onnx.load(CLASSIFIER / "int8_broken.onnx"), random), tmp_path / "q.onnx")
    report = tracediff.compare(FLOAT, tmp_path / "q.onnx", feeds(CLASSIFIER))
    assert leader(report) == ("localized", CLIPPED, "clipping")


def test_a_broken_layer_is_known_by_its_weights_before_a_split_operator(tmp_path):
    dead = W["u"] * (np.arange(16) % 2 > 0)
    report = compare_graphs(
        tmp_path,
        "a = MatMul(x, u) b = Add(a, bias) c = Softmax(b) y = MatMul(c, v)",
        "k = MatMul(x, dead) l = Add(k, other) e = Exp(l) s = ReduceSum(e, last) m = Div(e, s) y = MatMul(m, v)",
        dead=dead,
        bias=W["w"][0],
        other=W["w"][1] * 10,  # so that the next layer confirms nothing
        last=np.array([1]),
    )
    assert pairs_of(report)["a"] == "k"


def test_siblings_in_another_order_are_told_apart_by_their_weights(tmp_path):
    report = compare_graphs(
        tmp_path,
        "q = MatMul(x, u) k = MatMul(x, v) m = MatMul(x, w) p = Mul(q, k) y = Sub(p, m)",
        "a = MatMul(x, w) b = MatMul(x, u) c = MatMul(x, v) d = Mul(c, b) y = Sub(d, a)",
    )
    assert pairs_of(report) == {"x": "x", "q": "b", "k": "c", "m": "a", "p": "d", "y": "y"}
    assert report.layers.set_index("tensor").matched_by["q"] == "weights"


def test_an_exporters_running_numbers_are_not_trusted_against_the_wiring(tmp_path):
    report = compare_graphs(
        tmp_path,
        "val_1 = MatMul(x, u) val_2 = Tanh(val_1) val_3 = MatMul(val_2, v) y = Neg(val_3)",
        "val_2 = MatMul(x, u) val_3 = Tanh(val_2) val_4 = MatMul(val_3, v) y = Neg(val_4)",
    )
    assert [pairs_of(report)[f"val_{n}"] for n in (1, 2, 3)] == ["val_2", "val_3", "val_4"]


def test_a_renamed_model_pairs_after_dynamic_quantization(tmp_path, random):
    quantize_dynamic(onnx.load(FLOAT), tmp_path / "q.onnx", weight_type=QuantType.QUInt8)
    onnx.save(numbered(onnx.load(tmp_path / "q.onnx"), random), tmp_path / "n.onnx")
    named, renamed = (
        tracediff.compare(FLOAT, tmp_path / name, FEED, fast=True).layers.set_index("tensor").snr_db
        for name in ("q.onnx", "n.onnx")
    )
    assert len(renamed) > 0.9 * len(named)
    np.testing.assert_allclose(renamed, named[renamed.index], atol=0.1)


def test_a_fused_norm_pairs_with_the_end_of_the_nodes_that_it_replaces(tmp_path):
    report = compare_graphs(
        tmp_path,
        """a = MatMul(x, u) mean = ReduceMean(a, last) d = Sub(a, mean) s = Mul(d, d) var = ReduceMean(s, last)
        std = Sqrt(var) norm = Div(d, std) t = Tanh(norm) y = MatMul(t, v)""",
        "n1 = MatMul(x, u) n2 = LayerNormalization(n1, ones) n3 = Tanh(n2) n4 = Add(n3, ones) y = MatMul(n4, v)",
        last=np.int64([-1]),
        ones=np.ones(16, np.float32),
    )
    assert pairs_of(report).items() >= {"a": "n1", "norm": "n2"}.items()


def test_masked_scores_are_alike_whatever_their_mask_and_unlike_unmasked_ones():
    scores = X[0]["x"] + 5
    infinite, huge = (ValueSample(np.where(np.arange(16) > 9, mask, scores)) for mask in (-np.inf, -3e38))
    assert infinite.agreement_db(huge, is_scaled=True) > 50
    assert infinite.agreement_db(ValueSample(scores), is_scaled=True) < 6


def test_a_channels_last_candidate_is_fed_paired_and_blamed(tmp_path, random):
    weights = {name: np.float32(random.normal(0, 0.4, (6, 6))) for name in "uvw"}
    kernels = {name: values.T[..., None, None] for name, values in weights.items()}
    reference = write_model(
        tmp_path / "f.onnx",
        """g (float[1,6,9,7] x) => (float[1,6,9,7] y) {
        a = Conv(x, u) b = Tanh(a) c = Conv(b, v) d = Tanh(c) y = Conv(d, w) }""",
        **kernels,
    )
    weights["v"][:, 0] = 0
    candidate = write_model(
        tmp_path / "c.onnx",
        """g (float[1,9,7,6] n0) => (float[1,9,7,6] n5) {
        n1 = MatMul(n0, u) n2 = Tanh(n1) n3 = MatMul(n2, v) n4 = Tanh(n3) n5 = MatMul(n4, w) }""",
        **weights,
    )
    report = tracediff.compare(reference, candidate, [{"x": np.float32(random.normal(size=(1, 6, 9, 7)))}])
    assert pairs_of(report) == dict(zip("xabcdy", (f"n{n}" for n in range(6)), strict=True))
    assert report.verdict.culprits == ["c"]


def test_several_renamed_inputs_are_fed_in_order_with_a_warning(tmp_path):
    models = [
        write_model(
            tmp_path / f"{a}.onnx",
            f"g (float[64,16] {a}, float[64,16] {b}) => (float[64,16] y) {{ y = Sub({a}, {b}) }}",
        )
        for a, b in ("ab", "qp")
    ]
    report = tracediff.compare(*models, [{"a": X[0]["x"], "b": X[1]["x"]}])
    assert (report.verdict.status, "inputs-by-position" in warning_codes(report)) == ("ok", True)


def test_too_few_pairs_are_the_first_thing_that_the_verdict_says(tmp_path):
    graph = """g (float[64,16] x) => (float[64,16] y) {
        a = MatMul(x, u) b = MatMul(a, v) c = MatMul(b, w) d = MatMul(c, u) y = MatMul(d, v) }"""
    np.savez(tmp_path / "dump.npz", y=X[0]["x"])
    report = tracediff.compare(write_model(tmp_path / "f.onnx", graph, **W), tmp_path / "dump.npz", X[:1])
    assert report.verdict.summary.startswith("Only 0 of 5 layers")


@pytest.fixture(scope="module")
def healthy():
    return layers_of(FLOAT, onnx.load(CLASSIFIER / "int8.onnx"), FEED[0])


def test_a_guess_stays_one_in_a_written_map(healthy, tmp_path, cli):
    *sound, last = healthy
    spoiled = [*sound, replace(last, real=np.roll(last.real, 1), codes=np.roll(last.codes, 1))]
    np.savez(tmp_path / "in.npz", **FEED[0])
    command = "compare", FLOAT, write_anonymous(tmp_path / "dump", spoiled), "-i", tmp_path / "in.npz"
    for flag in ("--write-map", "--map"):
        cli(*command, flag, tmp_path / "map.csv", "--json", saved := tmp_path / f"report{flag}.json")
        assert json.loads(saved.read_bytes())["verdict"]["status"] == "inconclusive"
    rows = list(csv.DictReader((tmp_path / "map.csv").read_text().splitlines()))
    assert all("scale" in row["guessed"] for row in rows)


def test_a_copied_blob_does_not_keep_its_original_from_pairing(healthy, tmp_path):
    blobs = [layer for layer in healthy[:6] for _ in range(2)]
    np.savez(tmp_path / "dump.npz", **{f"blob{n}": layer.real for n, layer in enumerate(blobs)})
    report = tracediff.compare(FLOAT, tmp_path / "dump.npz", FEED, fast=True)
    assert set(pairs_of(report)) == {layer.name for layer in healthy[:6]}


def test_a_layer_is_not_blamed_for_a_coarse_input_that_was_left_unpaired(tmp_path):
    graph = """g (float[64,16] x) => (float[64,16] y) {
        a = MatMul(x, u) twice = Tanh(a) h = Mul(twice, half) b = MatMul(h, v) y = MatMul(b, w) }"""
    model = write_model(tmp_path / "f.onnx", graph, half=np.float32(0.5), **W)
    x = X[0]["x"]
    twice = np.tanh(a := x @ W["u"])
    b = (h := np.rint(twice * 2) / 4) @ W["v"]
    layers = [
        Layer("", v, np.int8(np.rint(127 * v / np.abs(v).max()))) for v in (x, a, twice, h, b, b @ W["w"])
    ]
    report = tracediff.compare(model, write_anonymous(tmp_path / "dump", layers), X[:1])
    assert report.verdict.culprits in ([], ["h"])


def test_a_broken_addend_is_not_taken_for_the_sum(tmp_path):
    graph = """g (float[64,16] x) => (float[64,16] y) {
        a = MatMul(x, u) b = MatMul(a, large) sum = Add(a, b) r = Relu(sum) y = MatMul(r, w) }"""
    model = write_model(tmp_path / "f.onnx", graph, large=8 * W["v"], **W)
    b = (a := (x := X[0]["x"]) @ W["u"]) @ (8 * W["v"]) * (np.arange(16) > 7)
    r = np.maximum(a + b, 0)
    layers = [Layer("", values) for values in (x, a, b, r, r @ W["w"])]
    report = tracediff.compare(model, write_anonymous(tmp_path / "dump", layers), X[:1])
    assert leader(report)[1:] == ("b", "dead")


@needs_vendor_samples
@pytest.mark.parametrize(
    ("model", "dump", "feed", "tensor", "cause"),
    [
        ("models/cls.onnx", "tflite/cls_lost_bias.npz", "cls", "relu_6.tmp_0", "offset"),
        ("ncnn/num.onnx", "ncnn/num_clip.npz", "clf", "4", "clipping"),
    ],
    ids=["tflite", "ncnn"],
)
def test_real_dumps_with_useless_names(model, dump, feed, tensor, cause):
    report = tracediff.compare(REAL / model, REAL / dump, REAL / f"models/{feed}.npy")
    assert leader(report) == ("localized", tensor, cause)
    assert report.verdict.culprits == [tensor]


@pytest.mark.slow
@needs_vendor_samples
def test_mnns_fused_layers_are_not_taken_for_their_first_nodes():
    report = tracediff.compare(REAL / "models/cls.onnx", REAL / "mnn/cls_q.npz", REAL / "models/cls.npy")
    assert report.rows[0].tensor == "pool2d_9.tmp_0"
    assert "relu_1.tmp_0" in pairs_of(report)


def test_a_mask_of_booleans_among_renamed_tensors_is_paired(tmp_path):
    report = compare_graphs(
        tmp_path,
        "n = Neg(x) mask = Less(x, n) a = Where(mask, n, x) b = Tanh(a) y = MatMul(b, w)",
        "n = Neg(x) mask = Less(x, n) p = Where(mask, n, x) q = Sinh(p) r = Cosh(p) s = Div(q, r) y = MatMul(s, w)",
    )
    assert report.verdict.status == "ok" and pairs_of(report)["b"] == "s"


def test_only_the_culprit_is_in_float_in_the_proof_of_a_transposed_model(tmp_path):
    chain = "a = MatMul(x, u) b = Tanh(a) c = MatMul(b, v) d = Tanh(c) y = MatMul(d, w)"
    turned = """t = Transpose(x) a = MatMul(crushed, t) b = Tanh(a) c = MatMul(rounded, b) d = Tanh(c)
        back = Transpose(d) y = MatMul(back, w)"""
    crushed, rounded = np.rint(W["u"].T * 2) / 2, np.rint(W["v"].T * 256) / 256
    report = compare_graphs(tmp_path, chain, turned, crushed=crushed, rounded=rounded)
    x, (u, v, w) = np.concatenate([feed["x"] for feed in X]), W.values()
    expected, mended = (np.tanh(np.tanh(x @ u) @ middle) @ w for middle in (v, rounded.T))
    (remedy,) = report.remedies
    assert (report.verdict.culprits, remedy.verified) == (["a"], True)
    assert remedy.snr_db == pytest.approx(naive_snr(expected, mended), abs=0.1)


def test_a_run_that_would_have_every_layer_in_float_is_no_proof(tmp_path):
    middle = " ".join(f"t{n + 1} = MatMul(t{n}, v)" for n in range(6))
    plain = f"t0 = MatMul(x, u) {middle} y = Neg(t6)"
    wrapped = f"e = Unsqueeze(x, first) t0 = MatMul(e, crushed) {middle} s = Squeeze(t6, first) y = Neg(s)"
    report = compare_graphs(tmp_path, plain, wrapped, crushed=np.rint(W["u"] * 2) / 2, first=np.array([0]))
    assert (report.verdict.culprits, report.remedies[0].verified) == (["t0"], False)
    assert "in other shapes" in report.verdict.summary


@given(
    st.lists(st.integers(1, 3), min_size=1, max_size=5).flatmap(
        lambda s: st.tuples(st.just(s), st.permutations(range(len(s))))
    )
)
def test_the_transpose_that_is_found_gives_the_stored_values(drawn):
    shape, order = map(tuple, drawn)
    values = np.arange(np.prod(shape)).reshape(shape)
    stored = values.transpose(order)
    np.testing.assert_array_equal(values.transpose(find_transpose(shape, stored.shape, order)), stored)
