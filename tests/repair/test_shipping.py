"""What `fix` hands over can ship: its cost is bounded, it suits the target, and its export gives the result."""

import json
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic
from quantizing import quantized
from repairing import Case
from support import naive_snr, plain_outputs, warning_codes, write_model

import tracediff
from tracediff.experiments.formats import Format
from tracediff.experiments.plan import Bias, Gain, Plan, Range, SplitOutput
from tracediff.experiments.remedies.table import Change, Remedy
from tracediff.export import load_settings
from tracediff.repair import cost
from tracediff.repair.search import Search, State

HEAD = """head (float[1,16,64] x) => (float[1,16,12] y) {
    [boxes] b = MatMul (x, wb)
    [pixels] far = Mul (b, size)
    [scores] s = MatMul (x, ws)
    [sigmoid] p = Sigmoid (s)
    [join] y = Concat <axis = 2> (far, p)
}"""
RANDOM = np.random.default_rng(0)
X = [{"x": x} for x in np.float32(RANDOM.normal(size=(16, 1, 16, 64)))]


def draw(*shape):
    return np.float32(RANDOM.normal(0, 1 / 8, shape))


@pytest.fixture
def head(tmp_path):
    source = write_model(tmp_path / "f.onnx", HEAD, 17, wb=draw(64, 4), ws=draw(64, 8), size=np.float32(100))
    return source, quantized(source, tmp_path / "q.onnx", X)


def measure_scores(source, model):
    expected = plain_outputs(source, X)[0].reshape(-1, 12)[:, 4:]
    return naive_snr(expected, plain_outputs(model, X)[-1].reshape(len(expected), -1)[:, -8:])


def test_for_an_npu_a_concat_of_mixed_ranges_becomes_outputs(cli, head, tmp_path):
    np.save(tmp_path / "x.npy", [feed["x"] for feed in X])
    fixed, settings = tmp_path / "fixed.onnx", tmp_path / "settings.json"
    flags = ["--target", "NPU", "--max-float", 0, "--export", f"onnxruntime={settings}"]
    result = cli("fix", *head, "-i", tmp_path / "x.npy", "-o", fixed, *flags)
    onnx.checker.check_model(fixed, full_check=True)
    assert [(o.name, o.shape) for o in ort.InferenceSession(fixed).get_outputs()] == [
        ("far", [1, 16, 4]),
        ("p", [1, 16, 8]),
    ]
    assert measure_scores(*head) < 10 < 30 < measure_scores(head[0], fixed)
    assert "np.concatenate(session.run(['far', 'p'], feed), axis=2)" in result.prose
    report = tracediff.compare(head[0], fixed, X)
    assert (report.verdict.status, "joined-outputs" in warning_codes(report)) == ("ok", True)
    again = quantized(
        tmp_path / "settings.prepared.onnx", tmp_path / "again.onnx", X, **load_settings(settings)
    )
    assert measure_scores(head[0], again) > measure_scores(head[0], fixed) - 2


def test_otherwise_the_decoder_goes_to_float_and_the_interface_stays(head, tmp_path):
    result = tracediff.fix(*head, X, tmp_path / "fixed.onnx", target_snr=28).to_dict()
    assert (result["steps"][0]["remedy"], result["split_outputs"]) == ("decode in float", {})
    assert measure_scores(head[0], tmp_path / "fixed.onnx") > 30


def test_for_an_npu_compare_lists_only_integer_remedies(head):
    on_cpu, on_npu = (tracediff.compare(*head, X, target=target).remedies for target in ("cpu", "npu"))
    assert any(remedy.nodes for remedy in on_cpu)
    kinds = {edit["edit"] for remedy in on_npu for edit in remedy.plan}
    assert "split_output" in kinds <= {"split_output", "range", "weights"}


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
@pytest.mark.parametrize("activations", [QuantType.QUInt8, QuantType.QInt8])
def test_exact_integer_arithmetic_changes_no_result_where_nothing_saturates(
    head, tmp_path, monkeypatch, form, activations
):
    monkeypatch.setattr("tracediff.backends.session.probe_saturation", lambda: True)
    model = quantized(head[0], tmp_path / "o.onnx", X, quant_format=form, activation_type=activations)
    on_cpu, on_npu = (tracediff.compare(head[0], model, X, target=own, fast=True) for own in ("cpu", "npu"))
    assert on_cpu.outputs[0].snr_db == pytest.approx(on_npu.outputs[0].snr_db, abs=0.01)


@pytest.mark.parametrize("is_static", [False, True])
def test_smoothing_reaches_the_quantizer_in_a_prepared_model(cli, tmp_path, is_static):
    gains = np.float32(np.where(np.arange(64) % 16, 1, 60))
    graph = "g (float[1,16,64] x) => (float[1,16,64] y) { [a] h = Mul(x, gains) [b] y = MatMul(h, w) }"
    source = write_model(tmp_path / "f.onnx", graph, 17, gains=gains, w=draw(64, 64) / gains[:, None])

    def quantize(model, name, **settings):
        if is_static:
            return quantized(model, tmp_path / name, X, **settings)
        quantize_dynamic(onnx.load(model), tmp_path / name, **{"reduce_range": True} | settings)
        return tmp_path / name

    np.save(tmp_path / "x.npy", [feed["x"] for feed in X])
    flags = [
        "-o",
        tmp_path / "fixed.onnx",
        "--export",
        f"onnxruntime={tmp_path / 's.json'}",
        "--target-snr",
        30,
    ]
    result = cli("fix", source, quantize(source, "q.onnx"), "-i", tmp_path / "x.npy", *flags)
    again = quantize(tmp_path / "s.prepared.onnx", "again.onnx", **load_settings(tmp_path / "s.json"))
    before, repaired, exported, prepared = (
        naive_snr(plain_outputs(source, X)[0], plain_outputs(tmp_path / name, X)[0])
        for name in ("q.onnx", "fixed.onnx", again.name, "s.prepared.onnx")
    )
    quantize(source, "unprepared.onnx", **load_settings(tmp_path / "s.json"))  # an older script still runs
    assert "smooth outliers" in result.prose
    assert before + 6 < repaired < exported + 2 < prepared


def test_a_printed_remedy_is_applied_as_it_is(cli, tmp_path):
    case, path = Case(tmp_path, cli), tmp_path / "report.json"
    model = case.quantized(ranges={"r": (0, 1)})
    cli("compare", case.float, model, "-i", tmp_path / "inputs", "--json", path)
    remedies = json.loads(path.read_text())["remedies"]
    for number, remedy in enumerate(remedies, 1):
        result = case.fix(model, "--plan", path, *([] if remedy["is_advised"] else ["--remedy", number]))
        assert [step["remedy"] for step in result.report["steps"]] == [remedy["action"]]
        figure = naive_snr(*(plain_outputs(own, case.given)[0] for own in (case.float, case.fixed)))
        assert figure == pytest.approx(remedy["snr_db"], abs=0.1)
    assert len(remedies) > 1
    assert "no number 9" in case.fix(model, "--plan", path, "--remedy", 9).prose
    path.write_text(json.dumps({"remedies": [{"action": "", "plan": [{"edit": "range", "tensor": 1}]}]}))
    assert case.fix(model, "--plan", path).status == 2


def test_a_plan_survives_json():
    edits = [
        Range("a", "int8", 0.5, 3),
        Gain("b", (1.0, 2.0), ("c",)),
        Bias("c", 2, Format(), (0.5,)),
        SplitOutput("y"),
    ]
    assert Plan.from_list(json.loads(json.dumps(Plan(edits).to_list()))) == Plan(edits)


def test_latency_and_size_bound_the_search(cli, tmp_path, monkeypatch):
    """Time is counted here in Conv nodes with float weights."""

    def count(_, models, turns=0):
        convs = [[(n, m) for n in m.topology.nodes if n.op == "Conv"] for m in models]
        return [1 + sum(m.constant(n.inputs[1]) is not None for n, m in own) for own in convs]

    monkeypatch.setattr(cost.Meter, "time_ms", count)
    case, flags = Case(tmp_path, cli), ["--target-snr", 90, "--max-float", 100]
    free, slow, small = (
        case.fix(case.quantized(), *flags, *bound).report
        for bound in ([], ["--max-latency", 2], ["--max-size", 1])
    )
    assert slow["after"]["latency_ms"] <= 2 < free["after"]["latency_ms"] == free["float"]["latency_ms"]
    assert small["after"]["file_bytes"] <= small["before"]["file_bytes"]
    figures = [(own["search_snr_db"], own["latency"] * own["size"]) for own in free["remedies"]]
    assert len(figures) > 1
    assert figures == sorted(figures, reverse=True)


def test_timings_choose_no_step_without_a_bound(cli, tmp_path, monkeypatch):
    case, written = Case(tmp_path, cli), []
    model = case.quantized(ranges={"r": (0, 1)})
    for factor in (1, 1e9):
        monkeypatch.setattr(cost.Meter, "time_ms", lambda _, models, turns=0, f=factor: [1, f])
        assert case.fix(model).report["steps"]
        written.append(case.fixed.read_bytes())
    assert written[0] == written[1]


def test_a_time_limit_puts_the_remedy_that_compare_advises_first(cli, tmp_path):
    case = Case(tmp_path, cli)
    model = case.quantized(ranges={"r": (0, 1)})
    report = tracediff.compare(case.float, model, case.given)
    (advised,) = (remedy for remedy in report.remedies if remedy.is_advised)
    first = case.fix(model, "--time-limit", 3600, "--target-snr", 20).report["steps"][0]
    assert (first["remedy"], first["cause"]) == ("refit range", "clipping")
    assert first["tensors"] == [edit["tensor"] for edit in advised.plan] == ["r"]


def test_a_last_step_that_only_fits_the_search_samples_is_dropped(cli, tmp_path, monkeypatch):
    case, run = Case(tmp_path, cli), Search.run

    def end_with_a_worse_range(search):
        yield from run(search)
        change = Change((Remedy("narrow"),), ("k",), Plan([Range("k", "uint8", 2.5 / 255, 0)]))
        yield State(replace(search.state.trial, plan=search.state.plan | change.plan), change)

    monkeypatch.setattr(Search, "run", end_with_a_worse_range)
    report = case.fix(case.quantized(ranges={"r": (0, 1)}), "--target-snr", 28).report
    assert [step["remedy"] for step in report["steps"]] == ["refit range"]
    assert case.snr(case.fixed) > 28


def test_the_kinder_half_does_not_give_the_headline(cli, tmp_path):
    case = Case(tmp_path, cli)
    model = case.quantized()
    samples = [{"x": feed["x"] * (1 if number % 2 else 0.02)} for number, feed in enumerate(case.given)]
    samples[0]["x"] = case.given[0]["x"] * 5
    after = tracediff.fix(case.float, model, samples, case.fixed, target_snr=1).to_dict()["after"]
    held_out = naive_snr(*(plain_outputs(own, samples[1::2])[0] for own in (case.float, model)))
    assert (after["is_on_all"], after["snr_db"] < held_out - 3) == (True, True)
