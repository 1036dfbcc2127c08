"""The insides of If, Loop, Scan and local functions are traced, replayed and blamed."""

import json

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic
from support import leader, naive_snr, plain_outputs, warning_codes, write_model

import tracediff

_NORMAL = np.float32(np.random.default_rng(0).standard_normal((160, 16)))
U, V, W = np.split(_NORMAL[:48] / 4, 3)
ROWS = np.split(_NORMAL[48:], 4)

# As in a merged decoder, both branches use the same names.
MERGED = """g (float[28,16] x, bool cached) => (float[28,16] y) {
    y = If(cached) <
        then_branch = t () => (float[28,16] out) { a = MatMul(x, u) b = Tanh(a) out = MatMul(b, w) },
        else_branch = e () => (float[28,16] out) { a = MatMul(x, v) b = Tanh(a) out = MatMul(b, w) }>
}"""
FLAGGED = [{"x": x, "cached": np.array(place == 2)} for place, x in enumerate(ROWS)]


@pytest.fixture
def merged(tmp_path):
    """Only the branch that one sample takes is broken."""
    crushed = np.rint(U * 2) / 2
    return [
        write_model(tmp_path / name, MERGED, u=u, v=V, w=W)
        for name, u in (("f.onnx", U), ("q.onnx", crushed))
    ]


@pytest.mark.parametrize("dumped", [(), (0,), (1,), (0, 1)])
def test_the_branch_that_each_sample_takes_is_blamed(merged, dumped, tmp_path):
    sides = [
        tracediff.dump(m, FLAGGED, tmp_path / f"t{n}") if n in dumped else m for n, m in enumerate(merged)
    ]
    report = tracediff.compare(*sides, None if dumped else FLAGGED)
    assert (*leader(report), report.verdict.culprits) == ("localized", "then/a", "weights", ["then/a"])
    assert report.verdict.summary.startswith("In the then branch of y (1 of 4 samples)")
    oracle = naive_snr(*(plain_outputs(model, FLAGGED)[0] for model in merged))
    assert [report.outputs[0].snr_db, report.verdict.snr_db] == pytest.approx([oracle] * 2, abs=0.01)
    assert report.layers.set_index("tensor").snr_db["else/a"] == 200


def test_a_dump_holds_a_branchs_tensors_in_the_samples_that_take_it(merged, tmp_path, cli):
    trace = tracediff.dump(merged[0], FLAGGED, tmp_path / "t", format="bin")
    np.testing.assert_allclose(trace.read("then/b", 2), np.tanh(ROWS[2] @ U), atol=1e-5)
    np.testing.assert_allclose(trace.read("else/b", 3), np.tanh(ROWS[3] @ V), atol=1e-5)
    assert trace.read("then/b", 3).size == 0
    assert "then/b" in cli("inspect", tmp_path / "t").out


def test_every_report_of_a_branching_model_can_be_made(merged, tmp_path, cli):
    (tmp_path / "in").mkdir()
    for place, feed in enumerate(FLAGGED):
        np.savez(tmp_path / f"in/{place}.npz", **feed)
    files = [(f"--{kind}", tmp_path / f"r.{kind}") for kind in ("json", "csv", "html")]
    flags = [*(word for pair in files for word in pair), "--bundle", tmp_path / "b.zip", "--layer", "else/b"]
    assert cli("compare", *merged, "-i", tmp_path / "in", *flags).status == 0
    assert "then/a" in cli("show", tmp_path / "r.json").out


def test_the_advised_remedy_of_a_branch_is_given_once(merged):
    printed = " ".join(str(tracediff.compare(*merged, FLAGGED)).split())
    assert printed.count("(for 1 of 4 samples)") == 1 and "Other remedies" not in printed


def test_an_if_inside_an_if_is_followed(tmp_path):
    graph = """g (float[28,16] x, bool cached) => (float[28,16] y) {
        y = If(cached) <else_branch = e () => (float[28,16] n) { n = Neg(x) }, then_branch = t () => (float[28,16] o) {
            flipped = Not(cached)
            o = If(flipped) <then_branch = p () => (float[28,16] s) { s = Sin(x) },
                else_branch = q () => (float[28,16] c) { deep = MatMul(x, u) c = Cos(deep) }> }>
    }"""
    models = [write_model(tmp_path / f"{gain}.onnx", graph, u=U * gain) for gain in (1, 2)]
    assert tracediff.compare(*models, FLAGGED).verdict.culprits == ["deep"]


def test_a_candidate_that_takes_the_other_branch_is_said_to(tmp_path):
    graph = """g (float[28,16] x) => (float[28,16] y) {
        top = ReduceMax<keepdims=0>(x) is_loud = Greater(top, limit)
        y = If(is_loud) <then_branch = t () => (float[28,16] s) { s = Sin(x) },
            else_branch = e () => (float[28,16] c) { c = Cos(x) }>
    }"""
    tops = sorted(x.max() for x in ROWS)
    models = [write_model(tmp_path / f"{n}.onnx", graph, limit=tops[n]) for n in (0, 1)]
    verdict = tracediff.compare(*models, [{"x": x} for x in ROWS]).verdict
    assert (verdict.status, verdict.culprits) == ("inconclusive", [])
    assert verdict.summary.startswith("In 1 of 4 samples, the candidate takes the other branch")


def test_a_candidate_whose_converter_removed_the_if_pairs_with_the_branch(merged, tmp_path):
    graph = """g (float[28,16] x, bool cached) => (float[28,16] y) {
        t1 = MatMul(x, v) t2 = Sigmoid(t1) y = MatMul(t2, w) }"""
    report = tracediff.compare(merged[0], write_model(tmp_path / "flat.onnx", graph, v=V, w=W), FLAGGED[:2])
    assert leader(report) == ("localized", "else/b", "operator")


# A sum that grows by about one in each iteration, under a ceiling that is too low in the candidate.
RECURRENT = {
    "Loop": """g (float[28,16] x) => (float[28,16] y) { n = Constant<value_int=28>() e = MatMul(x, v)
        last, all = Loop(n, , start) <body = b (int64 i, bool go, float[16] h) =>
            (bool again, float[16] next, float[16] out) {
            again = Identity(go) row = Gather(e, i) BODY }>
        y = Neg(all) }""",
    "Scan": """g (float[28,16] x) => (float[28,16] y) { e = MatMul(x, v) turned = Transpose(e)
        last, all = Scan(start, turned) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
            body = b (float[16] h, float[16] row) => (float[16] next, float[16] out) { BODY }>
        y = Neg(all) }""",
}
BODY = "size = Abs(row) total = Add(h, size) next = Min(total, ceiling) out = MatMul(next, u)"


def write_recurrent(path, op, ceiling):
    weights = {"u": U, "v": V, "start": np.zeros(16, np.float32), "ceiling": np.float32(ceiling)}
    return write_model(path, RECURRENT[op].replace("BODY", BODY), **weights)


def naive_states(x, op, ceiling):
    rows = np.abs(np.float64(x) @ V)[:: -1 if op == "Scan" else 1]
    return np.minimum(np.cumsum(rows, axis=0), ceiling)


@pytest.mark.parametrize("op", RECURRENT)
def test_a_bodys_error_is_given_for_each_iteration(op, tmp_path, cli):
    models = [write_recurrent(tmp_path / f"{ceiling}.onnx", op, ceiling) for ceiling in (99, 8)]
    np.save(tmp_path / "x.npy", ROWS[0])
    result = cli(
        "compare",
        *models,
        "-i",
        tmp_path / "x.npy",
        "--json",
        tmp_path / "r.json",
        "--html",
        tmp_path / "r.html",
    )
    report = json.loads((tmp_path / "r.json").read_text())
    both = zip(naive_states(ROWS[0], op, 99), naive_states(ROWS[0], op, 8), strict=True)
    oracle = [200 if np.array_equal(a, b) else naive_snr(a, b) for a, b in both]
    start = next(step for step, snr in enumerate(oracle) if snr < 20)
    assert report["iterations"][0] == {
        "tensor": "next",
        "loop": "last",
        "snr_db": pytest.approx(oracle, abs=0.01),
        "start": start,
    }
    assert (report["verdict"]["status"], report["verdict"]["culprits"][0]) == ("localized", "all")
    assert f"Inside the {op}, next adds 100%" in result.prose
    assert f"in iteration {start}." in result.prose
    assert {row["tensor"]: row["own_snr_db"] for row in report["layers"]}["out"] > 100


@pytest.mark.parametrize("op", RECURRENT)
def test_a_dump_stacks_a_bodys_iterations(op, tmp_path):
    trace = tracediff.dump(write_recurrent(tmp_path / "m.onnx", op, 8), {"x": ROWS[0]}, tmp_path / "t")
    np.testing.assert_allclose(trace.read("next"), naive_states(ROWS[0], op, 8), rtol=1e-4)
    assert tracediff.compare(trace, tmp_path / "m.onnx").verdict.status == "ok"


def test_a_loop_whose_state_grows_and_that_stops_early_in_the_candidate(tmp_path):
    graph = """g (float[28,16] x) => (float y) { yes = Constant<value=bool{1}>()
        grown = Loop("", yes, x) <body = b (int64 i, bool go, float[?,16] h) => (bool again, float[?,16] longer) {
            longer = Concat<axis=0>(h, x) size = Abs(longer) sum = ReduceSum<keepdims=0>(size)
            again = Less(sum, most) }>
        y = ReduceSum<keepdims=0>(grown) }"""
    most = np.abs(ROWS[0]).sum()
    models = [write_model(tmp_path / f"{n}.onnx", graph, most=np.float32(most * n)) for n in (5.5, 3.5)]
    report = tracediff.compare(*models, {"x": ROWS[0]})
    assert any("runs 3 times in the candidate, and 5 in" in record.message for record in report.warnings)
    assert [len(x) for x in tracediff.dump(models[1], {"x": ROWS[0]}, tmp_path / "t").read("longer")] == [
        56,
        84,
        112,
    ]


def test_a_loop_that_the_real_quantizer_changed_pairs_inside(tmp_path):
    model = write_recurrent(tmp_path / "f.onnx", "Loop", 99)
    options = {"weight_type": QuantType.QUInt8, "extra_options": {"EnableSubgraph": True}}
    quantize_dynamic(onnx.load(model), tmp_path / "q.onnx", **options)
    report = tracediff.compare(model, tmp_path / "q.onnx", [{"x": x} for x in ROWS])
    own = report.layers.set_index("tensor").own_snr_db
    assert (30 < own["out"] < 60, own["total"] > 100, warning_codes(report)) == (True, True, set())


def test_a_functions_tensors_are_named_after_each_call(tmp_path):
    graph = """g (float[28,16] x) => (float[28,16] y) {
        h = local.Block<slope=0.1>(x, u) y = local.Block<slope=SLOPE>(h, v) }
        <domain: "local", opset_import: ["" : 21]> Block <slope> (p, q) => (r) {
            m = MatMul(p, q) bent = LeakyRelu<alpha: float = @slope>(m) r = Add(bent, p) }"""
    for slope in ("0.1", "0.9"):
        model = onnx.load(write_model(tmp_path / f"{slope}.onnx", graph.replace("SLOPE", slope), u=U, v=V))
        model.opset_import.add(domain="local", version=1)
        onnx.save(model, tmp_path / f"{slope}.onnx")
    models, feeds = [tmp_path / "0.1.onnx", tmp_path / "0.9.onnx"], [{"x": x} for x in ROWS]
    report = tracediff.compare(*models, feeds)
    assert leader(report) == ("localized", "y/bent", "operator")
    oracle = naive_snr(*(plain_outputs(model, feeds)[0] for model in models))
    assert report.outputs[0].snr_db == pytest.approx(oracle, abs=0.01)


def test_an_if_stays_closed_where_the_runtime_refuses_the_model_without_it(tmp_path):
    """At opset 13, no Identity can hand on a branch's sequence."""
    graph = """g (float[2] x, bool c) => (float[2] y) {
        rows = If(c) <then_branch = t () => (seq(float[2]) one) { a = Neg(x) one = SequenceConstruct(a) },
                      else_branch = e () => (seq(float[2]) other) { other = SequenceConstruct(x) }>
        y = ConcatFromSequence<axis=0>(rows) }"""
    model, feed = write_model(tmp_path / "m.onnx", graph, 13), {"x": np.float32([1, 2]), "c": np.array(True)}
    trace = tracediff.dump(model, feed, tmp_path / "t")
    assert trace.read("y").tolist() == [-1, -2]
    assert (
        warning_codes(trace.info) == warning_codes(tracediff.compare(model, model, feed)) == {"untraced-body"}
    )
