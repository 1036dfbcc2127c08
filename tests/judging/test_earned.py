"""`ok` has to be earned: nothing is set aside without evidence, and what was never tried is named."""

import json

import numpy as np
import pytest
from graph_pairs import W, X, compare_graphs, write_pair
from support import write_model

import tracediff
from tracediff.graph.topology import Node, Topology
from tracediff.judging.kinds import has_word
from tracediff.judging.padding import find_padding

ROUNDED = "q = QuantizeLinear({}, step, zero) {} = DequantizeLinear(q, step, zero)"


def test_names_match_by_whole_words():
    assert all(has_word(name, "logit") for name in ("flower_logits", "topLogits2", "/head/LOGITS:0"))
    assert not any(has_word(name, "flow|mel") for name in ("flower_logits", "melanoma", "workflow"))


@pytest.mark.parametrize(("count", "status"), [(8, "localized"), (64, "ok")])
def test_saturated_logits_are_harmless_once_enough_decisions_show_it(tmp_path, random, count, status):
    graph = "g (float[1,2] x) => (float[1,2] y) {{ a = Neg(x) {} y = Softmax(b) }}"
    grid = {"step": np.float32(1 / 32), "zero": np.uint8(128)}
    models = (
        write_model(tmp_path / "f.onnx", graph.format("b = Neg(a)")),
        write_model(tmp_path / "q.onnx", graph.format("c = Neg(a) " + ROUNDED.format("c", "b")), **grid),
    )
    logits = random.uniform(2, 7, count) * random.choice([-1, 1], count)
    verdict = tracediff.compare(*models, [{"x": np.float32([[v, -v]])} for v in logits]).verdict
    assert (verdict.status, verdict.snr_db >= 25) == (status, status == "ok")
    assert "Accuracy breaks" not in verdict.summary


def test_a_skip_connection_is_no_signal(tmp_path):
    body = "n = MatMul(x, {}) y = Sub(x, n)"
    report = compare_graphs(
        tmp_path, body.format("small"), body.format("dead"), small=W["u"] / 100, dead=0 * W["u"]
    )
    assert (report.outputs[0].snr_db > 35, report.verdict.culprits) == (True, ["n"])


def test_low_values_are_no_mask_where_nothing_could_ignore_them(tmp_path):
    offsets = np.float32(np.where(np.arange(64) == 0, -6000, 0))[:, None]
    body = "a = Add(x, offsets) y = Clip(a, {})"
    limits = {"far": np.float32(-1e4), "near": np.float32(-50)}
    report = compare_graphs(tmp_path, body.format("far"), body.format("near"), offsets=offsets, **limits)
    assert report.verdict.culprits == ["y"]


def test_infinity_on_both_sides_is_no_agreement(tmp_path):
    body = "a = Add(x, far) y = Exp(a)"
    verdict = compare_graphs(tmp_path, body, body, far=np.float32(500)).verdict
    assert (verdict.status, verdict.snr_db) == ("inconclusive", None)


def test_labels_of_text_are_compared(tmp_path):
    body = """a = MatMul(x, u) n = ArgMax<axis = 1, keepdims = 0>(a) y = Gather(names, n)"""
    names = np.array([f"class {n}" for n in range(16)], object)
    models = write_pair(
        tmp_path, "string[64] y", body, body.replace("names", "others"), names=names, others=names[::-1]
    )
    same, other = (tracediff.compare(models[0], model, X) for model in models)
    assert (same.verdict.status, same.outputs[0].agreement) == ("ok", 1)
    assert (other.verdict.agrees, other.outputs[0].agreement) == (False, 0)


def test_identical_means_equal(tmp_path):
    signature, body = "float[64,16] y, float[64,16] z", "y = Neg(x) z = MatMul(x, {})"
    models = write_pair(tmp_path, signature, body.format("u"), body.format("v"))
    summaries = [tracediff.compare(models[0], model, X, judge="y").verdict.summary for model in models]
    assert ["identical" in summary for summary in summaries] == [True, False]


@pytest.mark.parametrize("kind", ["detections", "heatmap"])
def test_a_kind_that_cannot_be_honoured_is_refused(tmp_path, kind):
    models = write_pair(tmp_path, "float[64,16] y", "y = Neg(x)", "y = Neg(x)")
    with pytest.raises(tracediff.TracediffError, match="64x16"):
        tracediff.compare(*models, X, judge={"y": kind})


@pytest.mark.parametrize(
    ("name", "mask", "tokens", "op", "real"),
    [
        ("attention_mask", [1, 1, 0, 0], [5, 6, 7, 8], "Softmax", [1, 1, 0, 0]),
        ("attention_mask", [0, 0, 1, 1], [2, 2, 7, 8], "Mul", [0, 0, 1, 1]),
        ("attention_mask", [1, 1, 0, 0], [5, 6, 7, 8], "Mul", None),
        ("mask", [1, 0, 0, 1], [5, 0, 0, 8], "Softmax", None),
        ("padding_mask", [1, 1, 0, 0], [5, 6, 0, 0], "Softmax", [1, 1, 0, 0]),
        ("key_padding_mask", [0, 0, 1, 1], [5, 6, 0, 0], "Softmax", [1, 1, 0, 0]),
        ("key_padding_mask", [1, 1, 0, 0], [0, 0, 5, 6], "Softmax", [0, 0, 1, 1]),
    ],
)
def test_padding_needs_evidence(name, mask, tokens, op, real):
    topology = Topology((Node("", op, (name,), ("y",)),), (name, "ids"), ("y",))
    padding = find_padding({name: np.array([mask]), "ids": np.array([tokens])}, topology)
    assert [own.astype(int).tolist() for own in padding.masks] == ([[real]] if real else [])


def test_padding_that_no_sample_has_is_named_in_every_format(tmp_path, cli):
    graph = (
        "g (float[1,4] x, float[1,4] mask) => (float[1,4] y) { m = Log(mask) a = Add(x, m) y = Softmax(a) }"
    )
    model, x = write_model(tmp_path / "m.onnx", graph), np.float32([[1, 2, 3, 4]])
    assert tracediff.compare(model, model, {"x": x, "mask": np.float32([[1, 1, 1, 0]])}).untested == []
    np.savez(tmp_path / "x.npz", x=x, mask=np.ones_like(x))
    files = {flag: tmp_path / f"report.{flag}" for flag in ("json", "markdown", "html")}
    flags = [f"--{flag}={path}" for flag, path in files.items()]
    printed = cli("compare", model, model, "-i", tmp_path / "x.npz", *flags).prose
    (line,) = json.loads(files["json"].read_text())["untested"]
    texts = [printed, cli("show", files["json"]).prose, *(path.read_text("utf-8") for path in files.values())]
    assert line.startswith("Padding") and all("hides nothing" in text for text in texts)


def test_a_branch_that_no_sample_takes_is_named(tmp_path):
    graph = """g (float[64,16] x, bool flag) => (float[64,16] y) { y = If(flag) <
        then_branch = t () => (float[64,16] a) { a = MatMul(x, u) },
        else_branch = e () => (float[64,16] b) { b = Tanh(x) }> }"""
    model = write_model(tmp_path / "m.onnx", graph, **W)
    samples = [X[0] | {"flag": np.array(flag)} for flag in (False, True)]
    (line,) = (report := tracediff.compare(model, model, samples[:1])).untested
    assert ("then branch" in line, line in report.verdict.summary) == (True, True)
    assert tracediff.compare(model, model, samples).untested == []


def test_a_dump_that_was_cut_off_is_not_ok(tmp_path, random):
    layers = np.float32(random.standard_normal((6, 1, 64)))
    for folder, count in (("whole", 6), ("cut", 4)):
        (tmp_path / folder).mkdir()
        for number in range(count):
            np.save(tmp_path / folder / f"layer{number}.npy", layers[number])
    report = tracediff.compare(tmp_path / "whole", tmp_path / "cut")
    assert (report.verdict.status, report.untested[0][:2]) == ("inconclusive", "2 ")


@pytest.mark.parametrize(
    "control",
    [
        "y = If(yes) <then_branch = t () => (T[64,16] c) { BODY }, else_branch = e () => (T[64,16] d) { d = Neg(x) }>",
        """y = Loop(once, yes, x) <body = b (int64 i, bool go, T[64,16] h) => (bool on, T[64,16] c) {
            on = Identity(go) BODY }>""",
    ],
)
def test_float16_overflows_inside_a_body(tmp_path, control):

    body = control.replace("BODY", "a = Mul(x, big) b = Mul(a, big) c = Div(b, big)")
    models = [
        write_model(
            tmp_path / f"{name}.onnx",
            f"g (T[64,16] x) => (T[64,16] y) {{ {body} }}".replace("T[", f"{name}["),
            big=dtype(300),
            yes=True,
            once=1,
        )
        for name, dtype in (("float", np.float32), ("float16", np.float16))
    ]
    verdict = tracediff.compare(*models, X).verdict
    assert (verdict.status, verdict.snr_db) == ("localized", -200)


def test_the_layers_that_decode_boxes_are_one_culprit(tmp_path, random):
    """Each rounds to a step of its own, and none has most of the error."""
    corners = np.float32(random.uniform(100, 500, (64, 2)))
    constants = {"box": W["v"][:, :4], "anchors": np.hstack([corners, corners + 12]), "zero": np.uint8(0)}
    constants |= {f"step{n}": np.float32(2.3 + n / 7) for n in range(4)}
    body = " ".join(f"h{n + 1} = MatMul(h{n}, {'eye' if n else 'u'})" for n in range(12)).replace("h0", "x")
    body += " s = MatMul(h12, w) scores = Sigmoid(s) d = MatMul(h12, box) t0 = Add(d, anchors) "
    step = "q{0} = QuantizeLinear(t{0}, step{0}, zero) r{0} = DequantizeLinear(q{0}, step{0}, zero) "
    exact = "t1 = Abs(t0) t2 = Relu(t1) t3 = Abs(t2) boxes = Relu(t3)"
    rounded = "".join(step.format(n) + f"t{n + 1} = {'Relu' if n % 2 else 'Abs'}(r{n}) " for n in range(4))
    models = write_pair(
        tmp_path,
        "float[64,4] boxes, float[64,16] scores",
        body + exact,
        body.replace("eye", "near") + rounded.replace("t4", "boxes"),
        eye=np.eye(16, dtype=np.float32),
        near=np.float32(np.eye(16) + random.standard_normal((16, 16)) / 2000),
        **constants,
    )
    report = tracediff.compare(*models, X)
    assert (report.outputs[0].snr_db > 40, report.verdict.status) == (True, "localized")
    assert len(report.verdict.culprits) > 2 and set(report.verdict.culprits) <= {"t0", "t1", "t2", "t3"}


@pytest.mark.parametrize(
    ("spread", "weights", "step", "status"),
    [
        (0.01, "k", 0.05, "inconclusive"),
        (1, "k", 0.05, "ok"),
        (0.01, "k", 1, "a loss"),
        (0.04, "dead", 0.03, "a loss"),
    ],
)
def test_nearly_equal_samples_prove_no_loss(tmp_path, random, spread, weights, step, status):
    graph = "g (float[1,64] x) => (float[1,16] y) {{ a = MatMul(x, {}) {} }}"
    stored = {"k": X[0]["x"] / 8, "dead": 0 * X[0]["x"], "step": np.float32(step), "zero": np.uint8(128)}
    frame = random.standard_normal((1, 64))
    stored["c"] = np.float32(frame @ stored["k"])
    last = ("b = Add(a, c) " if weights == "dead" else "b = Identity(a) ") + ROUNDED.format("b", "y")
    models = (
        write_model(tmp_path / "f.onnx", graph.format("k", "y = Identity(a)"), **stored),
        write_model(tmp_path / "q.onnx", graph.format(weights, last), **stored),
    )
    samples = [{"x": np.float32(frame + spread * random.standard_normal((1, 64)))} for _ in range(12)]
    verdict = tracediff.compare(*models, samples).verdict
    assert (verdict.status == "ok", "nearly equal" in verdict.summary) == (
        status == "ok",
        status == "inconclusive",
    )


def test_an_output_whose_length_always_differs_is_not_ok(tmp_path):
    body = "a = MatMul(x, u) m = ReduceMax<keepdims = 0>(a) n = Mul(m, {}) y = Range(zero, n, one)"
    numbers = {"zero": 0, "one": 1, "long": 400, "longer": 401}
    numbers = {name: np.float32(value) for name, value in numbers.items()}
    models = write_pair(tmp_path, "float[?] y", body.format("long"), body.format("longer"), **numbers)
    verdict = tracediff.compare(*models, X).verdict
    assert (verdict.status, verdict.agrees, verdict.snr_db) == ("inconclusive", False, None)
    assert tracediff.fix(*models, X, tmp_path / "fixed.onnx", target_snr=20).missed_target
