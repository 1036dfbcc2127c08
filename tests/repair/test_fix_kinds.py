"""`fix` on candidates that are not QDQ, on several faults at once, and when it is stopped."""

from functools import partial

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic
from onnxruntime.transformers.float16 import convert_float_to_float16
from quantizing import quantized
from repairing import NETWORK, Case, network_weights
from support import naive_snr, plain_outputs, write_model

import tracediff
from scripts.benchmarks.helpers.jobs.converting import convert_to_float16, quantize_4bit
from scripts.benchmarks.helpers.jobs.running import run_model
from tracediff.data.inputs.finding import find_inputs
from tracediff.experiments.building import finish_model
from tracediff.experiments.candidates import OnnxCandidate, open_experiment
from tracediff.experiments.plan import Plan, Range
from tracediff.experiments.remedies.table import Change, Remedy
from tracediff.experiments.remedies.weights import narrow_weights
from tracediff.experiments.settings import QuantizerSettings
from tracediff.experiments.toolchains import TOOLCHAINS
from tracediff.export import load_settings
from tracediff.graph.model import load_model, sort_nodes
from tracediff.graph.qoperator import join_operators, split_operators
from tracediff.repair import run, search
from tracediff.repair.cost import Budget
from tracediff.repair.goal import RepairOptions
from tracediff.repair.moves import TO_FLOAT
from tracediff.repair.run import pair_models

PERCEPTRON = """
net (float[6,64] x) => (float[6,64] y) {
    [first] a = MatMul (x, w1)
    [relu] r = Relu (a)
    [second] b = MatMul (r, w2)
    [tanh] t = Tanh (b)
    [third] y = MatMul (t, w3)
}
"""


@pytest.fixture
def case(tmp_path, cli):
    return Case(tmp_path, cli)


def write_perceptron(case, reach=1, **factors):
    weights = zip(("w1", "w2", "w3"), np.random.default_rng(0).normal(0, 0.1, (3, 64, 64)), strict=True)
    write_model(case.float, PERCEPTRON, 17, **{n: np.float32(w * factors.get(n, 1)) for n, w in weights})
    case.draw_inputs((6, 64), reach)


def list_ops(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def list_remedies(result):
    return {name for step in result.report["steps"] for name in step["remedy"].split(" + ")}


def test_qoperator_nodes_survive_the_way_through_qdq(case):
    path = case.quantized(quant_format=QuantFormat.QOperator)
    split = split_operators(model := load_model(path))
    assert "QLinearConv" not in {node.op for node in split.topology.nodes}
    for name, form in (("split", split), ("joined", join_operators(split, model))):
        onnx.save(form.proto, copy := case.folder / f"{name}.onnx")
        assert np.array_equal(plain_outputs(copy, case.given), plain_outputs(path, case.given))
    assert list_ops(copy) == list_ops(path)


def test_codes_that_pass_a_pool_can_get_16_bits(case):
    report = tracediff.compare(
        case.float, case.quantized(ranges={"c": (0, 90)}, quant_format=QuantFormat.QOperator), case.given
    )
    assert [remedy.not_run for remedy in report.remedies if "16 bits" in remedy.action] == [None]


def test_a_qoperator_model_stays_one(case):
    healthy = case.snr(case.quantized(quant_format=QuantFormat.QOperator))
    model = case.quantized(ranges={"r": (0, 1)}, quant_format=QuantFormat.QOperator)
    case.fix(model, "--max-float", 0, "--target-snr", healthy - 2)
    assert case.snr(case.fixed) > healthy - 2
    assert list_ops(case.fixed) == list_ops(model)


def test_a_dynamic_model_gets_channel_scales_and_smoothing_in_integers(case):
    wide = np.where(np.arange(64) == 0, 40, 1)
    write_perceptron(case, wide, w1=1 / wide[:, None], w2=wide, w3=1 / wide[:, None])
    quantize_dynamic(onnx.load(case.float), model := case.folder / "dynamic.onnx", reduce_range=True)
    result = case.fix(model, "--max-float", 0)
    assert case.snr(case.fixed) > case.snr(model) + 10
    assert {"requantize weights", "smooth outliers"} <= list_remedies(result)
    assert list_ops(case.fixed).count("MatMulInteger") == 3


def test_the_worst_4_bit_layer_gets_8_bits(case):
    wide = np.where(np.arange(64) % 16 == 0, 20, 1)
    write_perceptron(case, 1 / wide, w1=wide[:, None])
    quantize_4bit(case.float, model := case.folder / "4bit.onnx")
    result = case.fix(model, "--max-float", 34)
    assert result.report["moved_to_8_bits"] == ["a"]
    assert case.snr(case.fixed) > case.snr(model) + 6
    assert list_ops(case.fixed).count("MatMulNBits") == 3


def test_a_norm_that_overflows_float16_gets_float32(case):
    norm = """
    net (float[6,64] x) => (float[6,64] y) {
        [project] a = MatMul (x, w)
        [square] p = Mul (a, a)
        [widen] s = Cast <to = 1> (p)
        [mean] m = ReduceMean <axes = [1]> (s)
        [root] r = Sqrt (m)
        [divide] n = Div (a, r)
        [last] y = MatMul (n, w)
    }
    """
    write_model(case.float, norm, 17, w=np.float32(np.random.default_rng(0).normal(size=(64, 64))))
    case.draw_inputs((6, 64), 100)
    half = convert_float_to_float16(onnx.load(case.float))
    sort_nodes(half.graph)
    onnx.save(half, model := case.folder / "half.onnx")
    result = case.fix(model, "--export", f"onnxruntime={case.folder}/fix-ort.json")
    expected, before, after = (run_model(path, case.unseen[:2]) for path in (case.float, model, case.fixed))
    assert naive_snr(expected, before) < 1 and naive_snr(expected, after) > 50
    assert not {"a", "y"} & {*result.report["moved_to_float"]}

    assert "OnnxModel(model).convert_float_to_float16" in result.prose
    case.cli(
        "compare",
        case.float,
        model,
        "-i",
        case.folder / "inputs",
        "--export",
        f"onnxruntime={case.folder}/ort.json",
    )
    for name in ("fix-ort.json", "ort.json"):
        convert_to_float16(
            case.float, again := case.folder / "again.onnx", **load_settings(case.folder / name)
        )
        assert naive_snr(expected, run_model(again, case.unseen[:2])) > 50


def test_a_changed_attribute_is_undone_between_the_quantizers(case):
    def write(path, alpha):
        return write_model(
            path, NETWORK.replace("Relu", f"LeakyRelu <alpha = {alpha}>"), 17, **network_weights()
        )

    healthy = case.quantized("healthy.onnx", write(case.float, 0.1))
    result = case.fix(case.quantized(source=write(case.folder / "other.onnx", 0.5)), "--max-float", 0)
    assert "restore operator" in list_remedies(result)
    assert case.snr(case.fixed) > case.snr(healthy) - 2
    assert list_ops(case.fixed).count("QuantizeLinear") == list_ops(healthy).count("QuantizeLinear")


def test_a_time_limit_that_has_run_out_keeps_the_model(case):
    model = case.quantized(ranges={"r": (0, 1)})
    result = case.fix(model, "--time-limit", 1e-9)
    assert (result.status, result.report["stopped_by"]) == (0, "time limit")
    assert onnx.load(case.fixed) == onnx.load(model)


def test_ctrl_c_keeps_the_best_model_and_a_log_shows_its_figure(case, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(search.Search, "_change_everywhere", interrupt)
    result = case.fix(case.quantized(ranges={"r": (0, 1)}))
    assert (result.status, result.report["stopped_by"]) == (130, "interrupt")
    assert f"Best so far: {result.report['after']['search_snr_db']:.1f} dB" in result.err
    assert case.snr(case.fixed) > 25
    assert result.report["after"]["snr_db"] > 25


def test_a_long_silence_is_broken_with_the_best_figure(case, monkeypatch):
    monkeypatch.setattr(run, "_LONGEST_SILENCE_S", 0)
    result = case.fix(case.quantized(ranges={"r": (0, 1)}), "--target-snr", 20)
    assert f"Trying refit range. Best so far: {result.report['before']['search_snr_db']:.1f} dB" in result.err


def test_little_memory_gives_the_same_repair(case):
    model, written = case.quantized(ranges={"r": (0, 1)}), []
    for flags in ([], ["--max-memory", "16KB"]):
        after = case.fix(model, "--target-snr", 20, *flags).report["after"]
        written.append((case.fixed.read_bytes(), after["snr_db"]))
    assert written[0] == written[1]


def pair_lookup(case):
    lookup = """
    net (int64[6] x) => (float[6,64] y) {
        [table] e = Gather (words, x)
        [first] a = MatMul (e, w1)
        [second] y = MatMul (a, w2)
    }
    """
    random = np.random.default_rng(0)
    words, w1, w2 = np.split(np.float32(random.uniform(-1, 1, (2128, 64))), [2000, 2064])
    write_model(case.float, lookup, 17, words=words, w1=w1 * w1 * w1, w2=w2 * w2 * w2)
    samples = [{"x": x} for x in random.integers(0, 2000, (16, 6))]
    models = load_model(case.float), load_model(quantized(case.float, case.folder / "int8.onnx", samples))
    return pair_models(*models, find_inputs(samples), RepairOptions())[0], samples


def test_a_table_is_not_dequantized_whole_once_its_quantizer_is_gone(case):
    layers, samples = pair_lookup(case)
    plan = Plan([Range("e")])
    onnx.save(finish_model(layers, plan).proto, case.fixed)
    assert load_model(case.fixed).topology.op("e") == "DequantizeLinear"
    assert np.array_equal(
        plain_outputs(case.folder / "int8.onnx", samples), plain_outputs(case.fixed, samples)
    )
    onnx.checker.check_model(case.fixed, full_check=True)


def test_a_slight_gain_is_not_bought_with_a_far_larger_file(case):
    layers, _ = pair_lookup(case)
    change = Change((TO_FLOAT,), ("e",), Plan.in_float(["e", "a"]))
    experiment = open_experiment(layers.paired, OnnxCandidate(layers), layers.samples)
    for target, is_kept in ((None, False), (90, True)):
        finder = search.Search(layers, experiment, RepairOptions(target, 100))
        assert bool(list(finder._choose([change]))) == is_kept


@pytest.mark.parametrize("convert", [partial(quantize_dynamic, reduce_range=True), quantize_4bit])
def test_a_moved_layers_work_counts_four_times_however_its_weights_are_packed(case, convert):
    write_perceptron(case)
    convert(case.float, model := case.folder / "packed.onnx")
    layers, _ = pair_models(
        load_model(case.float), load_model(model), find_inputs(case.given), RepairOptions()
    )
    before, after = map(Budget(layers, 100)._sum_work, (Plan(), Plan.in_float(["y"])))
    assert after - before == 3 * 6 * 64 * 64


def test_of_two_remedies_that_are_enough_the_cheaper_wins(case):
    layers, _ = pair_lookup(case)
    experiment = open_experiment(layers.paired, OnnxCandidate(layers), layers.samples)
    small, large = (Change((Remedy("move"),), (*names,), Plan.in_float(names)) for names in ("ay", "eay"))
    for options in ([small, large], [large, small]):
        (best,) = search.Search(layers, experiment, RepairOptions(max_float_percent=100))._choose(options)
        assert best.change is small
    assert experiment.measure(large.plan).snr_db > best.trial.snr_db + 10


def test_replaced_weights_do_not_ship_in_a_shared_file(case):
    write_perceptron(case)
    quantize_4bit(case.float, model := case.folder / "4bit.onnx")
    onnx.save(onnx.load(model), model, save_as_external_data=True, location="weights.data")
    report = case.fix(model, "--target-snr", 35, "--max-float", 100).report
    (case.folder / "weights.data").unlink()
    assert report["after"]["file_bytes"] == case.fixed.stat().st_size
    assert case.snr(case.fixed) > 35


def test_fused_chains_survive_the_quantizer_beside_the_users_own_options(case):
    chain = """
    net (float[6,64] x) => (float[6,64] y) {
        [first] a = MatMul (x, w1)
        [bias] b = Add (a, shift)
        [tanh] t = Tanh (b)
        [second] y = MatMul (t, w2)
    }
    """
    w1, w2 = np.float32(np.random.default_rng(0).normal(0, 0.1, (2, 64, 64)))
    shift = np.float32(np.where(np.arange(64) == 0, 30, 0))
    write_model(case.float, chain, 17, w1=w1 * (1 + shift), w2=w2, shift=shift)
    case.draw_inputs((6, 64))
    own = {"extra_options": {"ActivationSymmetric": True, "OpTypesToExcludeOutputQuantization": ["Conv"]}}
    model = case.quantized(**own)
    result = case.fix(model, "--export", f"onnxruntime={case.folder}/ort.json")
    merged = load_settings(case.folder / "ort.json", **own)
    assert "fuse chains" in list_remedies(result) and merged["extra_options"]["ActivationSymmetric"]
    assert merged["extra_options"]["OpTypesToExcludeOutputQuantization"] == ["Conv", "MatMul"]
    assert case.snr(case.quantized("again.onnx", **merged)) > case.snr(case.fixed) - 2 > case.snr(model) + 6


def test_too_few_pairs_are_the_first_thing_said(case):
    """The converter has multiplied six layers into one."""
    weights = {
        f"w{n}": np.float32(w) for n, w in enumerate(np.random.default_rng(0).normal(0, 0.3, (6, 8, 8)))
    }
    layers = " ".join(f"t{n + 1} = MatMul (t{n}, w{n})" for n in range(6))
    graph = "net (float[6,8] x) => (float[6,8] t6) {{ {} }}".format
    write_model(case.float, graph(layers.replace("t0", "x")), 17, **weights)
    product = np.round(np.linalg.multi_dot([*weights.values()]), 2)
    case.draw_inputs((6, 8))
    result = case.fix(write_model(case.folder / "one.onnx", graph("t6 = MatMul (x, w)"), 17, w=product))
    assert "Only 0 of 6 layers with weights could be paired" in result.err.splitlines()[0]
    assert result.out.partition(": ")[2].startswith("Only 0 of 6")


def test_tidl_gets_the_end_of_each_fused_group_and_a_warning_of_too_many_subgraphs(tmp_path):
    blocks = " ".join(
        f"c{n} = Conv (t{n}, w) b{n} = Add (c{n}, w) r{n} = Relu (b{n}) t{n + 1} = Tanh (r{n})"
        for n in range(17)
    )
    graph = f"net (float[1,1,2,2] t0) => (float[1,1,2,2] t17) {{ {blocks} }}"
    topology = load_model(
        write_model(tmp_path / "m.onnx", graph, 17, w=np.ones((1,) * 4, np.float32))
    ).topology
    curves = [node for node in topology.nodes if node.op == "Tanh"]
    for count, warned in ((15, 0), (16, 1)):
        settings = QuantizerSettings(
            topology, float_nodes=curves[:count], wide_tensors={"c0": "uint16", "t2": "uint16"}
        )
        assert (
            TOOLCHAINS["tidl"].write(settings)["advanced_options:output_feature_16bit_names_list"] == "r0,t2"
        )
        assert ["17 subgraphs" in gap for gap in TOOLCHAINS["tidl"].describe_gaps(settings)] == [
            True
        ] * warned


def test_a_large_model_that_the_cheap_changes_mend_is_never_diagnosed(case, monkeypatch):
    monkeypatch.setattr(search, "_LARGE_VALUES", 0)
    monkeypatch.setattr(search, "diagnose", None)
    unsigned = {"reduce_range": False, "weight_type": QuantType.QUInt8}  # which saturate on no CPU
    case.fix(case.quantized(ranges={"r": (0, 1)}, **unsigned))
    assert case.snr(case.fixed) > 30


@pytest.mark.parametrize(("features", "is_offered"), [(["AVX2"], True), (["AVX2", "AVX512VNNI"], False)])
def test_7_bit_weights_are_offered_only_where_the_cpu_saturates(case, features, is_offered):
    models = load_model(case.float), load_model(case.quantized(reduce_range=False))
    layers, _ = pair_models(*models, find_inputs(case.given), RepairOptions())
    layers.paired.sides.candidate.info.runtime["cpu"] = {"features": features}
    assert any(narrow_weights(layers, Plan(), own, 0) for own in layers.list_operators()) == is_offered
