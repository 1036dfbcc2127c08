"""Outputs are judged as their user would judge them. Each figure is held against plain onnxruntime and numpy."""

import json

import numpy as np
import onnx
import pytest
from graph_pairs import W, X, compare_graphs, write_pair
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from support import CLASSIFIER, SEGMENTER, feeds, leader, naive_snr, plain_outputs, write_model

import tracediff
from tracediff.backends.session import ort
from tracediff.judging.agreement import compare_labels
from tracediff.judging.detections import Detections, decode, match_final, match_raw


def centred(rows):
    return rows - rows.mean(-1, keepdims=True)


def mean_iou(first, second):
    classes = np.union1d(first, second)
    return np.mean(
        [np.sum((first == c) & (second == c)) / np.sum((first == c) | (second == c)) for c in classes]
    )


def is_clear(rows):
    top = np.sort(rows, -1)
    return top[..., -1] - top[..., -2] >= np.minimum(0.1, np.ptp(rows, -1) / 50)


def test_a_classifier_is_judged_by_its_labels_and_centred_logits():
    models, samples = (CLASSIFIER / "float.onnx", CLASSIFIER / "int8_broken.onnx"), feeds(CLASSIFIER, 16)
    first, second = (plain_outputs(model, samples)[0].reshape(16, -1) for model in models)
    same = (first.argmax(1) == second.argmax(1))[is_clear(first)]
    report = tracediff.compare(*models, samples, fast=True)
    (output,) = report.outputs
    assert (output.kind, output.agreement) == ("classes", same.mean())
    assert output.snr_db == pytest.approx(naive_snr(first, second), abs=0.01)
    assert output.judged_snr_db == pytest.approx(naive_snr(centred(first), centred(second)), abs=0.01)
    assert report.verdict.snr_db == output.judged_snr_db
    assert report.verdict.summary.startswith(f"{np.sum(~same)} of {same.size} labels change")


def test_a_mask_is_judged_by_mean_iou():
    models, samples = (SEGMENTER / "float.onnx", SEGMENTER / "int8_broken.onnx"), feeds(SEGMENTER)
    first, second = (plain_outputs(model, samples)[0].reshape(4, 5, -1).argmax(1) for model in models)
    (output,) = tracediff.compare(*models, samples, fast=True).outputs
    assert (output.kind, output.agreement) == ("mask", pytest.approx(mean_iou(first, second)))


@given(st.integers(0, 2**32), st.integers(1, 9), st.integers(1, 60))
def test_ious_of_two_samples_add_up_to_those_of_both(seed, classes, size):
    first, second = np.random.default_rng(seed).integers(classes, size=(2, 2, size))
    pooled = compare_labels("pixel", first[0], second[0]) + compare_labels("pixel", first[1], second[1])
    assert pooled.value == pytest.approx(mean_iou(first, second))


@pytest.fixture
def language_model(tmp_path, random):
    """Its logits share a large offset, its cache is ruined, and so are the logits of its padding."""
    graph = """g (int64[1,T] input_ids, int64[1,T] attention_mask, float[1,P,16] past) =>
        (float[1,T,16] logits, float[1,Q,16] present) {
        e = Gather(table, input_ids) k = MatMul(e, keys) present = Concat<axis = 1>(past, k)
        m = MatMul(e, head) logits = Add(m, offset) }"""
    table, offset = np.float32(random.standard_normal((20, 16))), np.float32(-200)
    other = np.concatenate([9 * table[:1], table[1:]])
    head = W["u"] + np.float32(random.standard_normal((16, 16)) * 0.1)
    models = (
        write_model(tmp_path / "f.onnx", graph, table=table, keys=W["v"], head=W["u"], offset=offset),
        write_model(tmp_path / "q.onnx", graph, table=other, keys=W["w"], head=head, offset=offset),
    )
    masks = [np.int64(np.arange(12) < length)[None] for length in (5, 8, 12, 3)]
    samples = [
        {
            "input_ids": random.integers(1, 20, (1, 12)) * mask,
            "attention_mask": np.hstack([[[1, 1]], mask]),
            "past": np.ones((1, 2, 16), np.float32),
        }
        for mask in masks
    ]
    return models, samples, np.concatenate(masks).ravel() == 1


def test_tokens_are_judged_without_offset_or_padding_and_the_cache_by_itself(language_model):
    models, samples, real = language_model
    first, second = (plain_outputs(model, samples)[0].reshape(-1, 16)[real] for model in models)
    report = tracediff.compare(*models, samples)
    logits, cache = report.outputs
    assert logits.snr_db > 30 > logits.judged_snr_db
    assert logits.judged_snr_db == pytest.approx(naive_snr(centred(first), centred(second)), abs=0.01)
    assert logits.agreement == np.mean((first.argmax(1) == second.argmax(1))[is_clear(first)])
    assert (cache.kind, cache.judged_snr_db < 15, cache.argmax_agreement) == ("state", True, None)
    assert (set(report.verdict.culprits), " tokens change" in report.verdict.summary) == ({"k", "m"}, True)
    assert "present" in report.untested[0]
    assert tracediff.compare(*models, samples, judge="present=state").verdict.culprits == ["m"]
    assert report.layers.set_index("tensor").own_snr_db["e"] == 200


@pytest.mark.parametrize(
    ("judge", "kinds", "culprit"),
    [
        ("pres*", ["classes", "state"], "k"),
        ({"logits": "values"}, ["values", "state"], None),
        (["logits=STATE", "present=embedding"], ["state", "embedding"], "k"),
    ],
)
def test_the_user_chooses_what_is_judged(language_model, judge, kinds, culprit):
    report = tracediff.compare(*language_model[0], language_model[1], judge=judge)
    assert [output.kind for output in report.outputs] == kinds
    assert sum(output.judged_snr_db is not None for output in report.outputs) == 1
    assert next(iter(report.verdict.culprits), None) == culprit


@pytest.mark.parametrize(
    ("judge", "words"),
    [("nothing*", "logits, present"), ("logits=labels", "classes, mask"), (3, "takes text")],
)
def test_a_wrong_choice_is_refused(language_model, judge, words):
    with pytest.raises(tracediff.TracediffError, match=words):
        tracediff.compare(*language_model[0], language_model[1], judge=judge)


@pytest.mark.parametrize(
    ("signature", "body", "kind"),
    [
        ("float[1,3,16,16] y", "y = Conv(x, three)", "values"),
        ("float[1,6,16,16] y", "y = Conv(x, six)", "values"),
        ("float[1,6,16,16] depth_logits", "depth_logits = Conv(x, six)", "values"),
        ("float[1,6,16,16] y", "c = Conv(x, six) y = Softmax<axis = 1>(c)", "mask"),
        ("int64[1,1,16,16] y", "c = Conv(x, six) y = ArgMax<axis = 1>(c)", "mask"),
        ("float[1,6] y", "c = Conv(x, six) p = GlobalMaxPool(c) f = Flatten(p) y = Softmax(f)", "classes"),
        (
            "float[1,6] y",
            "c = Conv(x, six) p = GlobalMaxPool(c) f = Flatten(p) y = MatMul(f, head)",
            "classes",
        ),
        ("float[1,6] y", "c = Conv(x, six) p = GlobalMaxPool(c) f = Flatten(p) y = Sigmoid(f)", "values"),
        (
            "float[1,6] y",
            "c = Conv(x, six) p = GlobalMaxPool(c) f = Flatten(p) y = LpNormalization(f)",
            "embedding",
        ),
    ],
)
def test_only_what_has_classes_gets_an_argmax(tmp_path, random, signature, body, kind):
    shapes = {"three": (3, 3, 1, 1), "six": (6, 3, 1, 1), "head": (6, 6), "x": (1, 3, 16, 16)}
    values = {name: np.float32(random.standard_normal(shape)) for name, shape in shapes.items()}
    samples = [{"x": values.pop("x")}]
    model = write_model(
        tmp_path / "m.onnx", f"g (float[1,3,16,16] x) => ({signature}) {{ {body} }}", **values
    )
    (output,) = tracediff.compare(model, model, samples, fast=True).outputs
    assert (output.kind, output.argmax_agreement is not None) == (kind, kind in ("classes", "mask"))


def iou(first, second):
    shared = np.prod(np.clip(np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2]), 0, None))
    return shared / (np.prod(first[2:] - first[:2]) + np.prod(second[2:] - second[:2]) - shared)


DETECTOR = """g (float[64,16] x) => (float[?,?] boxes, float[?] scores, int64[?] labels) {
    shift = MatMul(x, box) placed = Add(shift, anchors) corners = Unsqueeze(placed, zero)
    logits = MatMul(x, kinds) p = Sigmoid(logits) t = Transpose(p) by_class = Unsqueeze(t, zero)
    picked = NonMaxSuppression(corners, by_class, most, half, least)
    rows = Gather<axis = 1>(picked, two) labels = Gather<axis = 1>(picked, one)
    boxes = Gather(placed, rows) at = Slice(picked, ones, threes, ones) scores = GatherND(t, at) }"""


def write_detector(path, kinds):
    origins = np.float32([(20 * (n // 8), 20 * (n % 8)) for n in range(64)])
    numbers = {"zero": [0], "most": [99], "one": 1, "two": 2, "ones": [1], "threes": [3]}
    limits = {
        "half": np.float32(0.5),
        "least": np.float32(0.85),
        "anchors": np.hstack([origins, origins + 18]),
    }
    return write_model(path, DETECTOR, box=W["v"][:, :4], kinds=kinds, **numbers, **limits)


def test_detections_after_nms_are_found_again_and_the_layers_before_are_diagnosed(tmp_path):
    models = (
        write_detector(tmp_path / "f.onnx", W["u"][:, :3]),
        write_detector(tmp_path / "q.onnx", np.rint(W["u"][:, :3] * 3) / 3),
    )
    found = []
    for feed in X:
        (boxes, _, labels), (others, _, other_labels) = (
            ort.InferenceSession(m).run(None, feed) for m in models
        )
        found += [
            any(iou(box, o) >= 0.5 for o in others[other_labels == label])
            for box, label in zip(boxes, labels, strict=True)
        ]
    report = tracediff.compare(*models, X)
    assert {(output.kind, output.agreement) for output in report.outputs} == {("detections", np.mean(found))}
    assert report.verdict.summary.startswith(f"{found.count(False)} of {len(found)} detections are lost")
    assert (leader(report), report.warnings) == (("localized", "logits", "weights"), [])
    assert tracediff.compare(models[0], models[0], X).verdict.status == "ok"


@given(st.integers(0, 2**32), st.integers(0, 12), st.sampled_from(["bbbbsc", "bbbbcs", "ibbbbcs"]))
def test_packed_detections_are_found_in_any_order_and_only_in_their_class(seed, count, layout):
    random = np.random.default_rng(seed)
    corners = 30.5 * np.arange(count)[:, None] + [0, 0, 20, 20]
    columns = {"i": np.zeros(count), "s": random.uniform(0.4, 0.9, count), "c": random.integers(2, 5, count)}
    boxes = iter(corners.T)
    is_changed = (random.random(count) < 0.3) & (np.arange(count) > 0)
    columns["s"][:1] = 0.3  # so that no other is close to the cut
    rows = np.column_stack([columns[role] if role in columns else next(boxes) for role in layout])
    others = rows + np.outer(is_changed, [role == "c" for role in layout])
    found = match_final(*decode({"y": (rows, random.permutation(others))}, is_final=True))[0]
    assert (found.count, found.lost, found.added) == (count, is_changed.sum(), is_changed.sum())


def test_a_detector_whose_scores_are_zero_fails(cli, tmp_path):
    body = """a = MatMul(x, box) s = Sigmoid(a) boxes = Mul(s, size) b = MatMul(x, u) p = Sigmoid(b)
        scores = Mul(p, {}) rows = Concat<axis = 1>(boxes, scores) y = Unsqueeze(rows, axes)"""
    numbers = {"size": np.float32(640), "one": np.float32(1), "zero": np.float32(0), "axes": [0]}
    models = write_pair(
        tmp_path, "float[1,64,20] y", body.format("one"), body.format("zero"), box=W["v"][:, :4], **numbers
    )
    np.savez(tmp_path / "x.npz", **X[0])
    result = cli(
        "compare", *models, "-i", tmp_path / "x.npz", "--fail-under", 30, "--json", tmp_path / "r.json"
    )
    (output,) = json.loads((tmp_path / "r.json").read_text())["outputs"]
    assert (result.status, output["snr_db"] > 30, output["kind"], output["agreement"]) == (
        1,
        True,
        "detections",
        0,
    )


def test_a_healthy_model_of_labels_passes(cli, tmp_path, random):
    body, near = (
        "a = MatMul(x, {}) y = ArgMax<axis = 1>(a)",
        W["u"] + np.float32(random.standard_normal((16, 16)) * 0.007),
    )
    models = write_pair(tmp_path, "int64[64,1] y", body.format("u"), body.format("near"), near=near)
    np.savez(tmp_path / "x.npz", **X[1])
    assert (
        cli("compare", *models, "-i", tmp_path / "x.npz", "--fail-under", 25, "--fail-unless-ok").status == 0
    )


def test_a_good_snr_does_not_excuse_changed_labels(cli, tmp_path):
    """One class that is far below the rest holds nearly all of the signal."""
    body, bias = "a = MatMul(x, {}) logits = Add(a, bias)", np.float32([-400] + [0] * 15)
    other = np.rint(W["u"] * 3) / 3
    models = write_pair(
        tmp_path, "float[64,16] logits", body.format("u"), body.format("other"), bias=bias, other=other
    )
    np.savez(tmp_path / "x.npz", **X[0])
    result = cli(
        "compare", *models, "-i", tmp_path / "x.npz", "--fail-under", 30, "--json", tmp_path / "r.json"
    )
    verdict = json.loads((tmp_path / "r.json").read_text())["verdict"]
    assert (result.status, verdict["snr_db"] > 30, verdict["agrees"]) == (1, True, False)
    result = cli("compare", *models, "-i", tmp_path / "x.npz", "--fail-unless-ok")
    assert (result.status, "labels change" in result.prose, "--fail-unless-ok asks" in result.prose) == (
        1,
        True,
        True,
    )


def test_few_samples_are_said_to_prove_little():
    few, many = (
        tracediff.compare(
            CLASSIFIER / "float.onnx", CLASSIFIER / "int8.onnx", feeds(CLASSIFIER, n), fast=True
        )
        for n in (2, 16)
    )
    assert ("up to 78%" in few.verdict.summary, "prove little" in many.verdict.summary) == (True, False)


def test_float16_is_judged_with_every_result_rounded(tmp_path):
    graph = "g ({0}[64,16] x) => ({0}[64,16] y) {{ a = MatMul(x, u) b = Add(a, k) c = Sub(b, k) y = MatMul(c, v) }}"
    models = [
        write_model(
            tmp_path / f"{name}.onnx", graph.format(name), k=dtype(1500), u=dtype(W["u"]), v=dtype(W["v"])
        )
        for name, dtype in (("float", np.float32), ("float16", np.float16))
    ]
    x = np.concatenate([feed["x"] for feed in X])
    rounded = np.float16(x) @ np.float16(W["u"]) + np.float16(1500) - np.float16(1500)
    expected = naive_snr(x @ W["u"] @ W["v"], rounded @ np.float16(W["v"]))
    for candidate in (models[1], tracediff.dump(models[1], X, tmp_path / "t")):
        report = tracediff.compare(models[0], candidate, X)
        assert report.verdict.snr_db == pytest.approx(expected, abs=0.1)
        assert (leader(report), report.warnings) == (("localized", "b", "coarse"), [])
        assert "float16 hardware" in report.verdict.summary


@pytest.mark.parametrize(
    "noise",
    [
        "n = RandomNormalLike(a)",
        "n = RandomUniform<shape = [64, 16], high = 3.0>()",
        "s = Sigmoid(a) n = Bernoulli(s)",
    ],
)
def test_random_operators_get_the_same_noise_and_faults_behind_them_are_found(tmp_path, noise):
    body = f"a = MatMul(x, u) {noise} b = Add(a, n) y = MatMul(b, {{}})"
    assert compare_graphs(tmp_path, body.format("v"), body.format("v")).verdict.snr_db == 200
    report = compare_graphs(tmp_path, body.format("v"), body.format("bad"), bad=np.rint(W["v"] * 4) / 4)
    assert (report.verdict.culprits, report.remedies[0].snr_db > 100) == (["y"], True)
    assert 0.3 < tracediff.dump(tmp_path / "reference.onnx", X, tmp_path / "t").read("n").std() < 1.1


def test_a_shift_counts_unless_the_user_says_that_the_scores_are_classes(tmp_path):
    for name in ("logits", "scores"):
        body, signature = f"a = MatMul(x, u) {name} = Add(a, {{}})", f"float[64,16] {name}"
        models = write_pair(
            tmp_path, signature, body.format("b"), body.format("c"), b=W["v"][0], c=W["v"][0] + 9
        )
        assert tracediff.compare(*models, X).verdict.status == "localized"
        assert tracediff.compare(*models, X, judge={name: "classes"}).verdict.status == "ok"


def test_only_a_state_is_called_one(tmp_path):
    graph = """g (float[64,16] x, float[64,16] h) =>
        (float[64,16] output, float[64,16] hn, float[64,16] representation) {
        hn = Add(x, h) output = Tanh(hn) representation = Neg(x) }"""
    model = write_model(tmp_path / "m.onnx", graph)
    report = tracediff.compare(model, model, X[0] | {"h": X[1]["x"]}, fast=True)
    assert [output.kind for output in report.outputs] == ["values", "state", "values"]


def test_labels_that_are_wrong_after_sound_logits_fail_and_their_layer_is_named(tmp_path):
    models = write_pair(
        tmp_path, "int64[64,1] y", *(f"a = MatMul(x, u) y = {op}<axis = 1>(a)" for op in ("ArgMax", "ArgMin"))
    )
    verdict = tracediff.compare(*models, X).verdict
    assert (verdict.snr_db, verdict.summary.startswith("128 of 128 labels change")) == (0, True)
    assert "at y: the candidate computes ArgMin" in verdict.summary


def test_renumbered_labels_are_judged_by_their_logits(tmp_path, random):
    body, near = (
        "a = MatMul(x, {}) n = ArgMax<axis = 1>(a) y = Add(n, one)",
        random.standard_normal((16, 16)) * 0.007,
    )
    models = write_pair(
        tmp_path,
        "int64[64,1] y",
        body.format("u"),
        body.format("near"),
        near=np.float32(W["u"] + near),
        one=1,
    )
    report = tracediff.compare(*models, X)
    assert (report.verdict.status, report.outputs[0].agreement < 1) == ("ok", True)


def test_what_else_a_detection_has_is_judged_too(tmp_path):
    models = [onnx.load(write_detector(tmp_path / name, W["u"][:, :3])) for name in ("f.onnx", "q.onnx")]
    for model, op in zip(models, ("Identity", "Neg"), strict=True):
        nodes = [
            helper.make_node("Gather", ["x", "rows"], ["chosen"]),
            helper.make_node(op, ["chosen"], ["masks"]),
        ]
        model.graph.node.extend(nodes)
        model.graph.output.append(helper.make_tensor_value_info("masks", onnx.TensorProto.FLOAT, None))
    assert tracediff.compare(*models, X).verdict.culprits == ["masks"]


def test_another_nms_threshold_is_named(tmp_path):
    models = [onnx.load(write_detector(tmp_path / name, W["u"][:, :3])) for name in ("f.onnx", "q.onnx")]
    least = next(tensor for tensor in models[1].graph.initializer if tensor.name == "least")
    least.CopyFrom(numpy_helper.from_array(np.float32(0.6), "least"))
    verdict = tracediff.compare(*models, X).verdict
    assert (verdict.snr_db < 10, "at picked: NonMaxSuppression's constant is 0.85" in verdict.summary) == (
        True,
        True,
    )


def test_a_length_that_depends_on_the_data_is_judged(tmp_path):
    body = "a = MatMul(x, u) m = ReduceMax<keepdims = 0>(a) n = Mul(m, {}) y = Range(zero, n, one)"
    numbers = {
        name: np.float32(value) for name, value in (("zero", 0), ("one", 1), ("long", 40), ("short", 10))
    }
    models = write_pair(tmp_path, "float[?] y", body.format("long"), body.format("short"), **numbers)
    report = tracediff.compare(*models, X)
    assert (leader(report), report.verdict.snr_db < 5) == (("localized", "n", "operator"), True)


def test_an_images_rows_are_no_padding(tmp_path, random):
    graph = """g (float[8,1,4,4] image, int64[1,8] attention_mask) => (float[8,16] y) {{
        f = Flatten(image) y = Mul(f, {}) }}"""
    signs = {
        "right": np.ones((8, 16), np.float32),
        "wrong": np.float32(np.where(np.arange(8) < 3, 1, -1)[:, None] * np.ones(16)),
    }
    models = [write_model(tmp_path / f"{name}.onnx", graph.format(name), **signs) for name in signs]
    feed = {
        "image": np.float32(random.standard_normal((8, 1, 4, 4))),
        "attention_mask": np.int64(np.arange(8) < 3)[None],
    }
    assert tracediff.compare(*models, feed).verdict.culprits == ["y"]


def test_a_mask_with_no_axis_for_classes(tmp_path, random):
    graph = "g (float[1,3,16,16] x) => (float[1,16,16] logits) { c = Conv(x, k) logits = Squeeze(c, one) }"
    kernels, feed = (
        np.float32(random.standard_normal((2, 1, 3, 1, 1))),
        {"x": np.float32(random.standard_normal((1, 3, 16, 16)))},
    )
    models = [
        write_model(tmp_path / f"{n}.onnx", graph, k=kernel, one=[1]) for n, kernel in enumerate(kernels)
    ]
    (output,) = tracediff.compare(*models, feed, fast=True).outputs
    assert (output.kind, output.agreement) == (
        "mask",
        pytest.approx(mean_iou(*(plain_outputs(m, [feed])[0] > 0 for m in models))),
    )


def test_two_random_operators_get_different_noise(tmp_path):
    body = "a = RandomNormalLike(x) b = RandomNormalLike(x) d = Sub(a, b) y = Div(x, d)"
    assert compare_graphs(tmp_path, body, body).verdict.status == "ok"


def test_a_detection_that_falls_under_the_threshold_is_lost_but_only_just():
    boxes = np.float64([[0, 0, 10, 10], [20, 20, 30, 30], [40, 40, 50, 50]])
    sides = (
        Detections(boxes, np.c_[scores], np.zeros(3), {}) for scores in ([0.9, 0.3, 0.3], [0.9, 0.2, 0.3])
    )
    found = match_raw("detection", *sides)
    assert (found.lost, found.slipped, found.is_sound) == (1, 1, True)
