"""Culprits are proven by runs, and each remedy's figure holds when it is followed in the real quantizer."""

import json
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from graph_pairs import WITH_RELU, W, X, compare_graphs
from onnxruntime.quantization import quantize_dynamic
from quantizing import quantized
from support import leader, naive_snr, plain_outputs, write_model

import tracediff
from scripts.benchmarks.helpers.settings import follow_remedy
from tracediff.diagnosis.blame import culprits
from tracediff.diagnosis.blame.groups import SuspectGroup
from tracediff.diagnosis.causes.catalogue import OVERFLOW, ROUNDING, WRONG_WEIGHTS


def write_named(path, graph, opset=17, **weights):
    """Quantizers select nodes by name."""
    model = onnx.load(write_model(path, graph, opset, **weights))
    for node in model.graph.node:
        node.name = f"{node.output[0]}_node"
    onnx.save(model, path)
    return path


def write_attention(path, mask, blocks=3):
    random = np.random.default_rng(0)
    block = """q{0} = MatMul(h{0}, wq{0}) t{0} = Transpose(h{0}) s{0} = MatMul(q{0}, t{0}) m{0} = Add(s{0}, mask)
        p{0} = Softmax(m{0}) a{0} = MatMul(p{0}, h{0}) h{1} = Add(h{0}, a{0}) """
    body = "".join(block.format(n, n + 1) for n in range(blocks)).replace("h0", "x")
    weights = {f"wq{n}": np.float32(random.standard_normal((16, 16)) / 14) for n in range(blocks)}
    causal = np.where(np.tri(64), 0, mask).astype(np.float32)
    return write_named(
        path,
        f"g (float[64,16] x) => (float[64,16] y) {{ {body} y = Neg(h{blocks}) }}",
        mask=causal,
        **weights,
    )


def snr_of(reference, candidate, samples=X):
    return naive_snr(plain_outputs(reference, samples)[0], plain_outputs(candidate, samples)[0])


@pytest.mark.parametrize("mask", [-1e4, -3.4e38])
def test_a_mask_in_every_block_is_one_finding_whose_list_works_in_the_quantizer(cli, tmp_path, mask):
    reference = write_attention(tmp_path / "f.onnx", mask)
    candidate = quantized(reference, tmp_path / "q.onnx", X)
    (tmp_path / "in").mkdir()
    for number, feed in enumerate(X):
        np.savez(tmp_path / f"in/{number}.npz", **feed)
    files = ["--json", tmp_path / "r.json", "--export", f"onnxruntime={tmp_path}/ort.json"]
    result = cli("compare", reference, candidate, "-i", tmp_path / "in", *files)
    report, settings = (json.loads((tmp_path / name).read_text()) for name in ("r.json", "ort.json"))
    assert sorted(report["verdict"]["culprits"]) == ["m0", "m1", "m2"]
    assert [row["cause"] for row in report["layers"][:3]] == ["mask"] * 3
    (remedy,) = report["remedies"]
    assert (remedy["verified"], f"{remedy['snr_db']:.1f} dB instead of" in result.prose) == (True, True)
    assert (
        settings["nodes_to_exclude"] == remedy["nodes"] == [f"{op}{n}_node" for n in range(3) for op in "mp"]
    )
    again = quantized(reference, tmp_path / "again.onnx", X, nodes_to_exclude=remedy["nodes"])
    assert snr_of(reference, again) == pytest.approx(remedy["snr_db"], abs=0.5)
    assert cli("show", tmp_path / "r.json").out == result.out


def test_a_fault_does_not_hide_a_second_one_behind_it(tmp_path):
    report = compare_graphs(
        tmp_path,
        "a = MatMul(x, u) b = Mul(a, a) r = Sqrt(b) c = MatMul(r, v) y = MatMul(c, w)",
        "a = MatMul(x, u) b = Mul(a, x) r = Sqrt(b) c = MatMul(r, v) y = MatMul(c, bad)",
        bad=np.rint(W["w"] * 3) / 3,
    )
    assert ({"r", "y"} <= set(report.verdict.culprits), report.remedies[0].snr_db > 100) == (True, True)


def test_shares_follow_the_impact_and_not_the_own_error(tmp_path, random):
    """One layer of forty is a little off in the channel that the output magnifies. The others are far off elsewhere."""
    body = (
        " ".join(f"t{n + 1} = Add(t{n}, k{n})" for n in range(40)).replace("t0", "x") + " y = Mul(t40, gains)"
    )
    gains, exact = np.float32([300] + [1] * 15), {f"k{n}": np.zeros((64, 16), np.float32) for n in range(40)}
    errors = {name: np.float32(random.standard_normal((64, 16)) * (gains == 1) * 0.2) for name in exact}
    errors["k23"] = np.float32(random.standard_normal((64, 16)) * (gains > 1) * 0.1)
    graph = f"g (float[64,16] x) => (float[64,16] y) {{ {body} }}"
    models = [
        write_model(tmp_path / f"{n}.onnx", graph, gains=gains, **k) for n, k in enumerate((exact, errors))
    ]
    layers = tracediff.compare(*models, X).layers.set_index("tensor")
    energies = {f"t{n + 1}": np.sum((errors[f"k{n}"] * gains) ** 2) for n in range(40)}
    assert (layers.index[0], layers.own_snr_db.rank()["t24"] > 35) == ("t24", True)
    for name, energy in energies.items():
        assert layers.share[name] == pytest.approx(energy / sum(energies.values()), abs=0.02)


def test_each_remedy_for_spread_out_loss_reaches_its_figure_in_the_quantizer(tmp_path, random):
    body = " ".join(f"m{n} = MatMul(t{n}, w{n}) t{n + 1} = Add(m{n}, t{n})" for n in range(12)).replace(
        "t0", "x"
    )
    weights = {
        f"w{n}": np.float32(random.standard_normal((16, 16)) * random.uniform(0.1, 0.6, 16) ** 2)
        for n in range(12)
    }
    graph = f"g (float[64,16] x) => (float[64,16] y) {{ {body} y = Neg(t12) }}"
    reference, samples = write_named(tmp_path / "f.onnx", graph, **weights), X
    options, calibration = {"per_channel": False}, [{"x": feed["x"] * np.float32(2.5)} for feed in X]
    report = tracediff.compare(
        reference, quantized(reference, tmp_path / "q.onnx", calibration, **options), samples
    )
    assert (report.verdict.status, "by operator" in report.verdict.summary) == ("diffuse", True)
    assert len(report.remedies) >= 2
    assert [remedy.snr_db for remedy in report.remedies] == sorted(
        (r.snr_db for r in report.remedies), reverse=True
    )
    for remedy in report.to_dict()["remedies"]:
        settings = options | follow_remedy(remedy, samples)
        again = quantized(
            reference, tmp_path / "again.onnx", settings.pop("calibration", calibration), **settings
        )
        reached = tracediff.compare(reference, again, samples, fast=True).verdict.snr_db
        assert reached == pytest.approx(remedy["snr_db"], abs=3), remedy["action"]


def test_a_dynamic_quantizer_is_given_the_names_that_it_looks_for(tmp_path):
    graph = (
        "g (float[64,16] x) => (float[64,16] y) { a = Gemm(x, u, bias) b = Mul(a, k) y = Gemm(b, v, bias) }"
    )
    loud = np.float32([300] + [1] * 15)
    weights = {"u": W["u"], "k": loud, "v": W["v"] * np.float32(loud[:, None] == 1), "bias": W["w"][0]}
    reference = write_named(tmp_path / "f.onnx", graph, **weights)
    quantize_dynamic(onnx.load(reference), tmp_path / "q.onnx", reduce_range=True)
    report = tracediff.compare(reference, tmp_path / "q.onnx", X)
    (remedy,) = report.remedies
    assert (remedy.nodes, "Outlier channels (0) stretch" in report.rows[0].evidence) == (
        ["y_node_MatMul"],
        True,
    )
    quantize_dynamic(
        onnx.load(reference), tmp_path / "again.onnx", reduce_range=True, nodes_to_exclude=remedy.nodes
    )
    assert snr_of(reference, tmp_path / "again.onnx") == pytest.approx(remedy.snr_db, abs=0.5)


def test_for_a_dump_the_figure_is_called_a_prediction(tmp_path):
    reference = write_model(
        tmp_path / "f.onnx", f"g (float[64,16] x) => (float[64,16] y) {{ {WITH_RELU} }}", **W
    )
    a = X[0]["x"] @ W["u"]
    b = (a.clip(0) @ W["v"]).clip(-0.3, 0.3)
    late = W["w"] + np.float32(0.01)
    np.savez(tmp_path / "dump.npz", a=a, r=a.clip(0), b=b, y=b @ late)
    report = tracediff.compare(reference, tmp_path / "dump.npz", X[:1])
    assert leader(report) == ("localized", "b", "clipping")
    assert (report.remedies[0].verified, report.remedies[0].snr_db > report.verdict.snr_db + 10) == (
        False,
        True,
    )
    assert all(word in report.verdict.summary for word in ("prediction", "Untried"))


def test_weights_per_channel_are_not_quantized_again_by_the_runtime(tmp_path, random):
    graph = "g (float[1,8,9,9] x) => (float[1,8,7,7] y) { a = Mul(x, small) y = Conv<group = 8>(a, k) }"
    sizes = np.float32([1] * 7 + [60]).reshape(8, 1, 1, 1)
    weights = {
        "k": np.float32(random.standard_normal((8, 1, 3, 3))) * sizes,
        "small": np.float32(sizes == 1).reshape(8, 1, 1),
    }
    reference, samples = (
        write_named(tmp_path / "f.onnx", graph, **weights),
        [{"x": np.float32(random.standard_normal((1, 8, 9, 9)))}],
    )
    report = tracediff.compare(
        reference, quantized(reference, tmp_path / "q.onnx", samples, per_channel=False), samples
    )
    (remedy,) = (remedy for remedy in report.remedies if "per channel" in remedy.action)
    assert remedy.snr_db == pytest.approx(
        snr_of(reference, quantized(reference, tmp_path / "again.onnx", samples), samples), abs=3
    )


def test_a_dynamic_quantizer_has_no_calibration_to_blame(tmp_path):
    body = " ".join(f"g{n} = Gather(table, ids) t{n + 1} = Add(t{n}, g{n})" for n in range(5)).replace(
        "t0", "x"
    )
    table = np.vstack([W["u"], np.full((1, 16), 90, np.float32)])
    graph = f"g (float[64,16] x, int64[64] ids) => (float[64,16] y) {{ {body} y = Neg(t5) }}"
    quantize_dynamic(
        onnx.load(reference := write_named(tmp_path / "f.onnx", graph, table=table)), tmp_path / "q.onnx"
    )
    report = tracediff.compare(reference, tmp_path / "q.onnx", X[0] | {"ids": np.arange(64) % 16})
    assert (report.verdict.snr_db < 20, report.data.verdict_rule != "wrong_calibration") == (True, True)


@pytest.mark.parametrize(("width", "is_blamed"), [(1, False), (64, True)])
def test_rounding_is_not_blamed_on_the_strength_of_one_value(tmp_path, width, is_blamed):
    """The reference's z is 0.3 after a difference of large values, so that rounding them leaves about 20 dB."""
    graph = "g (float[{0}] x) => (float[{0}] z) {{ {1} z = Sub(y, c) }}"
    rounded = "r = Relu(x) q = QuantizeLinear(r, s) y = DequantizeLinear(q, s)"
    c, s = np.float32(9.73), np.float32(0.1)
    reference = write_model(tmp_path / "a.onnx", graph.format(width, "y = Relu(x)"), c=c)
    candidate = write_model(tmp_path / "b.onnx", graph.format(width, rounded), c=c, s=s)
    report = tracediff.compare(reference, candidate, {"x": np.full(width, 10.03, np.float32)})
    assert report.verdict.snr_db == pytest.approx(20, abs=0.1)
    assert bool(report.verdict.culprits) == is_blamed


def test_one_clipped_range_stands_alone_among_many_ordinary_losses(tmp_path, random):
    depth = 14
    body = " ".join(f"h{n + 1} = MatMul(h{n}, w{n})" for n in range(depth)).replace("h0,", "x,")
    turns = {f"w{n}": np.float32(np.linalg.qr(random.normal(size=(16, 16)))[0]) for n in range(depth)}
    source = write_named(
        tmp_path / "f.onnx", f"g (float[64,16] x) => (float[64,16] h{depth}) {{ {body} }}", **turns
    )
    reaches = {f"h{n}": 1.7 if n == 6 else 13 for n in range(1, depth + 1)}
    ranges = {
        name: [{"rmin": np.float32(-reach), "rmax": np.float32(reach)}] for name, reach in reaches.items()
    }
    candidate = quantized(source, tmp_path / "q.onnx", X, extra_options={"TensorQuantOverrides": ranges})
    report = tracediff.compare(source, candidate, X)
    assert (report.verdict.culprits, report.rows[0].cause) == (["h6"], "clipping")


def test_the_mild_mask_of_a_repair_is_no_culprit(tmp_path):
    source = write_attention(tmp_path / "f.onnx", -1e4)
    tracediff.fix(source, quantized(source, tmp_path / "q.onnx", X), X, tmp_path / "fixed.onnx", max_float=0)
    report = tracediff.compare(source, tmp_path / "fixed.onnx", X)
    assert all(row.cause != "mask" for row in report.rows if row.tensor in report.verdict.culprits)
    assert all(remedy.snr_db >= report.verdict.snr_db + 0.9 for remedy in report.remedies)


@pytest.mark.parametrize("cause", [WRONG_WEIGHTS, ROUNDING], ids=lambda cause: cause.code)
@pytest.mark.parametrize("mends_a_label", [False, True])
def test_a_fault_is_not_credited_to_the_ordinary_layer_that_it_reads(mends_a_label, cause):
    """Of the layers `first` and `second` in a row, only the second gains in float. The first may flip a label."""

    def describe(layers):
        snr = 24 + ("first" in layers) / 2 if "second" in layers else 1
        agrees = mends_a_label and "first" in layers
        return SimpleNamespace(snr_db=snr, agrees=agrees, is_finite=True, is_surely_sound=False)

    def make_outcome(after, before):
        gain, trial = after.snr_db - before.snr_db, SimpleNamespace(is_stopped=False)
        fields = {"gain_db": gain, "helps": gain > 1, "is_verified": True, "trial": trial}
        return SimpleNamespace(
            after=after, before=before, against=lambda o: make_outcome(after, o.after), **fields
        )

    trials = SimpleNamespace(
        setup=None,
        stats=None,
        layers=SimpleNamespace(add_readers=lambda layers: {*layers, "second"} if layers else set()),
        try_in_float=lambda layers, *_: make_outcome(describe(layers), describe(())),
    )
    groups = [
        SuspectGroup([name], own, True, [blame], blame)
        for name, own, blame in (("first", cause, 0.6), ("second", WRONG_WEIGHTS, 0.4))
    ]
    assert culprits._shrink(groups, trials.try_in_float({"first", "second"}), trials, 20).layers == ["second"]


def test_an_injected_error_takes_no_root_of_a_negative_number(tmp_path):
    """The candidate's squares are rounded from other values than the exact ones."""
    body = "a = MatMul(x, u) b = Mul(a, a) c = Sqrt(b) y = MatMul(c, v)"
    rounded = "r = Mul(a, a) q = QuantizeLinear(r, step) b = DequantizeLinear(q, step)"
    candidate = body.replace("b = Mul(a, a)", rounded).replace("(x, u)", "(x, near)")
    report = compare_graphs(tmp_path, body, candidate, step=np.float32(0.1), near=W["u"] + W["w"] / 50)
    impact = report.layers.set_index("tensor").impact_snr_db["b"]
    assert 0 < impact - report.verdict.snr_db < 3


def test_ordinary_loss_does_not_crowd_out_a_known_fault():
    """Once the fault is mended, many layers stand out. With them, no list would be short enough to blame."""
    fault = SuspectGroup(["nan"], OVERFLOW, True, [1.0], 1.0)
    few, many = (
        SuspectGroup([f"{count}_{n}" for n in range(count)], WRONG_WEIGHTS, True, [0.01] * count, 0.4)
        for count in (2, 30)
    )
    assert culprits._choose_groups([many, few], [fault], SimpleNamespace(is_sound=False), 50) == [few]
