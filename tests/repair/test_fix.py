"""`fix` through the command line. Results are scored with plain onnxruntime, on samples that it never saw."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime.quantization import QuantType
from repairing import NETWORK, Case, activation_types, conversions, edited, network_weights
from support import (
    CLASSIFIER,
    VENDOR_SAMPLES,
    feeds,
    naive_snr,
    needs_vendor_samples,
    plain_outputs,
    write_model,
)

from scripts.benchmarks.helpers.faults import QUANTIZATION_KINDS, planted_faults
from tracediff.backends import session
from tracediff.data.inputs.finding import find_inputs
from tracediff.experiments.candidates import OnnxCandidate, open_experiment
from tracediff.experiments.plan import Plan
from tracediff.export import load_settings
from tracediff.graph.model import load_model
from tracediff.repair.goal import RepairOptions
from tracediff.repair.run import pair_models


@pytest.fixture
def case(tmp_path, cli):
    return Case(tmp_path, cli)


def test_the_broken_classifier_comes_back_and_the_report_is_held_out(cli, tmp_path):
    models = CLASSIFIER / "float.onnx", CLASSIFIER / "int8_broken.onnx"
    before = [path.read_bytes() for path in models]
    flags = ["--preprocess", "imagenet", "--target-snr", 33, "--json", tmp_path / "fix.json"]
    result = cli("fix", *models, "-i", CLASSIFIER / "images", "-o", tmp_path / "fixed.onnx", *flags)
    report = json.loads((tmp_path / "fix.json").read_text())
    held_out = feeds(CLASSIFIER, 32)[1::2]
    expected, found = (plain_outputs(path, held_out)[0] for path in (models[0], tmp_path / "fixed.onnx"))
    expected, found = (
        rows - rows.mean(1, keepdims=True) for rows in (expected.reshape(-1, 12), found.reshape(-1, 12))
    )
    assert result.status == 0
    assert report["after"]["snr_db"] == pytest.approx(naive_snr(expected, found), abs=0.1)
    assert not set(report["search_samples"]) & set(report["held_out_samples"])
    assert report["steps"][0]["tensors"] == ["/block3/depthwise/act/Clip_output_0"]
    assert all(word in result.prose for word in ("held-out", "clipping", "file size", "latency"))
    assert [path.read_bytes() for path in models] == before
    onnx.checker.check_model(tmp_path / "fixed.onnx", full_check=True)


@pytest.mark.parametrize("kind", QUANTIZATION_KINDS)
@pytest.mark.parametrize("activations", [QuantType.QUInt8, QuantType.QUInt16])
def test_planted_faults_are_undone_in_integers(case, kind, activations):
    healthy = case.quantized(activation_type=activations)
    (fault,) = planted_faults(case.float, healthy, case.given, 3, 1, [kind])
    onnx.save(fault.model, case.folder / "faulty.onnx")
    assert case.fix(case.folder / "faulty.onnx", "--max-float", 0).status == 0
    assert case.snr(case.fixed) > case.snr(healthy) - 2
    assert activation_types(case.fixed) == activation_types(healthy)


def test_two_faults_that_hide_each_other_are_both_undone(case):
    healthy = case.snr(case.quantized())
    case.fix(case.quantized(ranges={"x": (-3000, 3000), "r": (0, 9000)}))
    assert case.snr(case.fixed) > healthy - 2


def test_quantizers_around_a_pool_change_together_and_biases_follow(case):
    case.fix(case.quantized(ranges={"k": (0, 0.5)}))
    by_input = {found.node.input[0]: found for found in conversions(case.fixed)}
    by_output = {found.node.output[0]: found for found in conversions(case.fixed)}
    assert by_input["k"].scale == by_input["p"].scale == pytest.approx(6 / 255, rel=0.1)
    for node in onnx.load(case.fixed).graph.node:
        if node.op_type == "Conv":
            source, weights, bias = (by_output[name].scale for name in node.input)
            assert bias == pytest.approx(source * weights)


def test_symmetric_powers_of_two_stay_so(case):
    model = case.quantized(
        activation_type=QuantType.QInt8, per_channel=False, extra_options={"ActivationSymmetric": True}
    )
    scales = {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(model).graph.initializer}

    def power_of_two(name):
        if name[0] == "b":
            return power_of_two({"1": "x_scale", "2": "r_scale", "3": "k_scale"}[name[1]]) * power_of_two(
                f"w{name[1]}_scale"
            )
        return 2 ** np.ceil(np.log2(scales[name])) / (16 if name == "x_scale" else 1)

    edited(
        model,
        lambda name, values: (
            np.reshape(power_of_two(name), values.shape) if name.endswith("scale") else values
        ),
    )
    case.fix(model, "--max-float", 0)
    assert case.snr(case.fixed) > 20
    for found in conversions(case.fixed):
        assert (np.frexp(found.scale)[0] == 0.5).all() and found.scale.size == 1
        assert not found.zero_point.any()


def test_an_equalized_model_keeps_its_gains(case):
    weights, gain = network_weights(), np.float32([0.4, 2, 1, 0.5, 1.6, 2.2, 0.7, 1.3])
    weights |= {
        "w1": weights["w1"] * gain[:, None, None, None],
        "b1": weights["b1"] * gain,
        "w2": weights["w2"] / gain[None, :, None, None],
    }
    source = write_model(case.folder / "equalized.onnx", NETWORK, 17, **weights)
    healthy = case.snr(case.quantized(source=source))
    faulty = case.quantized(source=source, ranges={"r": (0, 1)})
    case.fix(edited(faulty, lambda name, values: 0 * values if name == "b1_quantized" else values))
    assert case.snr(case.fixed) > healthy - 2


def test_a_gain_that_nothing_undoes_is_a_fault(case):
    healthy = case.snr(case.quantized())
    case.fix(edited(case.quantized(), lambda name, values: 2 * values if name == "w1_scale" else values))
    assert case.snr(case.fixed) > healthy - 2


def test_layers_in_float_get_their_relu_and_clip_back(case):
    result = case.fix(case.quantized(), "--target-snr", 100, "--max-float", 100)
    assert result.status == 0
    assert case.snr(case.fixed) > 100
    assert sorted(
        node.op_type for node in onnx.load(case.fixed).graph.node if node.op_type in ("Relu", "Clip")
    ) == [
        "Clip",
        "Relu",
    ]
    onnx.checker.check_model(case.fixed, full_check=True)


def test_a_missed_target_still_writes_the_best_model_within_the_budget(case):
    model = case.quantized(ranges={"r": (0, 1)})
    result = case.fix(model, "--target-snr", 100, "--max-float", 50)
    assert result.status == 1
    assert "asks for 100 dB" in result.prose
    assert result.report["missed_target"]
    assert result.report["after"]["layer_count_outside_int8"] <= 2
    assert case.snr(case.fixed) > case.snr(model) + 10


def test_16_bits_are_chosen_where_they_do_as_well_as_float(case):
    """The first layer skips the large pixels, so no 8-bit range suits the input."""
    reach = np.ones((8, 8))
    reach[1::2, 1::2] = 60
    network = NETWORK.replace("pads = [1,1,1,1]", "strides = [2,2]").replace("8,8,8", "8,4,4")
    write_model(case.float, network, 17, **network_weights() | {"w1": network_weights()["w1"][..., :1, :1]})
    case.draw_inputs((1, 4, 8, 8), reach)
    result = case.fix(
        case.quantized(), "--target-snr", 28, "--max-float", 25, "--export", f"tidl={case.folder}/tidl.json"
    )
    assert (result.status, result.report["moved_to_float"]) == (0, [])
    assert activation_types(case.fixed).count("uint16") == 1
    assert case.snr(case.fixed) > 28
    assert (
        json.loads((case.folder / "tidl.json").read_text())[
            "advanced_options:output_feature_16bit_names_list"
        ]
        == "x"
    )


def test_a_model_that_meets_the_target_is_written_unchanged(case):
    model = case.quantized()
    result = case.fix(model, "--target-snr", 20)
    assert (result.status, result.report["steps"]) == (0, [])
    assert onnx.load(case.fixed) == onnx.load(model)


def test_a_model_that_the_held_out_samples_find_worse_is_not_left(case):
    model = case.quantized()
    for number in range(0, 16, 2):  # the search samples are faint, so a narrow range suits them alone
        np.save(case.folder / f"inputs/{number}.npy", case.given[number]["x"] / 50)
    result = case.fix(model, "--max-float", 0)
    assert (result.status, result.report["steps"], onnx.load(case.fixed)) == (1, [], onnx.load(model))
    assert result.report["rejected_snr_db"] < result.report["before"]["snr_db"] - 10
    assert result.out.startswith("UNCHANGED") and "Shuffle them" in result.prose


def test_the_held_out_samples_choose_no_step(case):
    model, written = case.quantized(ranges={"r": (0, 1)}), []
    for factor in (1, 30):
        for number in range(1, 16, 2):
            np.save(case.folder / f"inputs/{number}.npy", case.given[number]["x"] * factor)
        result = case.fix(model, "--target-snr", 28)
        written.append((result.status, case.fixed.read_bytes()))
    assert written == [(0, written[0][1]), (1, written[0][1])]


def test_copies_of_a_sample_are_not_held_out(case):
    for number in range(16):
        np.save(case.folder / f"inputs/{number}.npy", case.given[0]["x"])
    result = case.fix(case.quantized(ranges={"r": (0, 1)}), "--target-snr", 20)
    assert result.out.startswith("UNPROVEN") and "copied-samples" in result.err
    assert result.report["held_out_samples"] == []


@pytest.mark.parametrize(("count", "words"), [(1, "nothing is proven"), (4, "off by several dB")])
def test_too_few_samples_are_called_so(case, count, words):
    for number in range(count, 16):
        (case.folder / f"inputs/{number}.npy").unlink()
    result = case.fix(case.quantized(ranges={"r": (0, 1)}))
    assert result.status == 0
    assert words in result.prose
    assert len(result.report["held_out_samples"]) == count // 2


def test_external_weights_are_shared_and_metadata_is_kept(case):
    path = case.quantized(ranges={"y": (-1, 1)})
    model = onnx.load(path)
    model.metadata_props.add(key="names", value="cat, dog")
    for tensor in model.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
    onnx.save(model, path, save_as_external_data=True, location="weights.data", size_threshold=90)
    before = (case.folder / "weights.data").read_bytes()
    case.fix(path, "--target-snr", 25)
    assert case.snr(case.fixed) > 25
    assert [file.read_bytes() for file in case.folder.glob("*.data")] == [before]
    assert b"weights.data" in case.fixed.read_bytes()
    assert onnx.load(case.fixed).metadata_props == model.metadata_props


def test_a_saturated_softmax_does_not_hide_a_fault(case):
    weights = network_weights()
    weights["b3"][0] = 60
    write_model(
        case.float,
        NETWORK.replace("y = Conv (p, w3, b3)", "z = Conv (p, w3, b3)\ny = Softmax <axis = 1> (z)"),
        17,
        **weights,
    )
    model = case.quantized(ranges={"z": (0, 20)}, op_types_to_quantize=["Conv"])
    result = case.fix(model, "--target-snr", 30)
    assert case.snr(model) > 60
    assert result.report["before"]["snr_db"] < 10 and result.report["after"]["snr_db"] > 30


def test_a_float_model_that_is_not_this_models_is_refused(case):
    qdq, weights = case.quantized(), network_weights()
    retrained = {name: values[::-1] if values.ndim else values for name, values in weights.items()}
    for models, words in (
        ((qdq, case.float), "Give the float model first"),
        ((CLASSIFIER / "float.onnx", qdq), "error"),
        ((write_model(case.folder / "other.onnx", NETWORK, 17, **retrained), qdq), "another checkpoint"),
    ):
        result = case.cli("fix", *models, "--random", 2, "-o", case.fixed)
        assert (result.status, words in result.prose, case.fixed.exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--max-float", "101"], "from 0 to 100"),
        (["--target-snr", "nan"], "takes decibels"),
        (["--export", "tensorrt=x.json"], "onnxruntime, nncf, tidl, vitis"),
        (["--export", "nncf"], "NAME=VALUE"),
        (["--export", "nncf=fixed.onnx"], "two results"),
        (["-o", "int8.onnx"], "own inputs"),
        (["--json", "inputs/0.npy"], "own inputs"),
    ],
)
def test_bad_flags_are_refused_before_any_work(case, monkeypatch, flags, words):
    monkeypatch.chdir(case.folder)
    result = case.fix(case.quantized(), *flags)
    assert (result.status, words in result.prose, case.fixed.exists()) == (2, True, False)


@pytest.mark.parametrize("flags", [["--max-float", 0], ["--target-snr", 40, "--max-float", 75]])
def test_quantize_static_gains_from_the_exported_settings(case, flags):
    case.given = [{"x": feed["x"] / 4} for feed in case.given]  # calibration that clips real inputs
    model = case.quantized()
    case.fix(model, "--export", f"onnxruntime={case.folder}/ort.json", *flags)
    again = case.quantized("again.onnx", **load_settings(case.folder / "ort.json"))
    assert case.snr(again) > case.snr(model) + 10
    assert case.snr(again) > min(case.snr(case.fixed), 100) - 2


def export_advice(case, model, *toolchains):
    flags = [
        word for name in toolchains for word in ("--export", f"{name.upper()}={case.folder / name}.json")
    ]
    flags += ["--json", case.folder / "report.json"]
    result = case.cli("compare", case.float, model, "-i", case.folder / "inputs", *flags)
    names = (*toolchains, "report")
    return result, {name: json.loads((case.folder / f"{name}.json").read_text()) for name in names}


def test_compare_exports_its_advice_or_else_the_best_that_each_toolchain_takes(case):
    model = case.quantized(ranges={"r": (0, 1)})
    result, found = export_advice(case, model, "onnxruntime", "nncf", "tidl", "vitis", "quark")
    report, nodes = found.pop("report"), ["first", "relu", "second", "clip"]
    (advised,) = (own for own in report["remedies"] if own["action"] in report["verdict"]["summary"])
    assert not result.err and all(settings["note"].startswith("Verified") for settings in found.values())
    assert [(edit["edit"], edit["tensor"]) for edit in advised["plan"]] == [("range", "r")]
    own = {"extra_options": {"TensorQuantOverrides": {"r": [{"rmin": np.float32(0), "rmax": np.float32(1)}]}}}
    again = case.quantized("again.onnx", **load_settings(case.folder / "onnxruntime.json", **own))
    case.unseen = case.given
    assert (case.snr(again), found["onnxruntime"]["nodes_to_exclude"]) == (
        pytest.approx(advised["snr_db"], abs=0.3),
        [],
    )
    assert found["nncf"]["ignored_scope"]["names"] == found["vitis"]["nodes_to_exclude"] == nodes
    assert found["quark"]["exclude"] == nodes
    assert "not the advice" in found["nncf"]["note"]
    assert found["tidl"]["deny_list:layer_name"] == ",".join(nodes)
    assert found["tidl"]["advanced_options:output_feature_16bit_names_list"] == "r"


def test_unnamed_nodes_are_exported_as_each_toolchain_knows_them(case):
    unnamed = onnx.load(case.float)
    for node in unnamed.graph.node:
        node.name = ""
    onnx.save(unnamed, case.float)
    result, found = export_advice(case, case.quantized(ranges={"r": (0, 1)}), "nncf", "tidl", "vitis")
    assert found["nncf"]["ignored_scope"]["names"][0] == "Conv_nncf_0"
    assert found["tidl"]["deny_list:layer_name"] == "a,r,c,k"
    assert found["vitis"]["note"].startswith("Quantize vitis.prepared.onnx") and "export-names" in result.err
    listed, source = found["vitis"]["nodes_to_exclude"], case.folder / "vitis.prepared.onnx"
    assert case.snr(case.quantized("again.onnx", source, {"r": (0, 1)}, nodes_to_exclude=listed)) > 30


@needs_vendor_samples
@pytest.mark.parametrize("name", ["ort_u8s8.onnx", "nncf_qdq.onnx", "quark/model.onnx"])
def test_real_quantizers_models_go_back_to_float_whole(name):
    """Folded BatchNorms, activations and equalization all have to be undone rightly for this."""
    folder = VENDOR_SAMPLES / "mobilenet"
    models = load_model(folder / "float.onnx"), load_model(folder / name)
    layers, _ = pair_models(*models, find_inputs(folder / "inputs/00.npy"), RepairOptions())
    experiment = open_experiment(layers.paired, OnnxCandidate(layers), [0])
    assert experiment.measure(Plan.in_float(layers.setup.pairs)).snr_db > 60


def test_a_detectors_scores_are_not_left_to_drown_among_its_boxes(case):
    detector = """
    net (float[1,4,8,8] x) => (float[1,16,8,8] y) {
        a = Conv (x, w)
        boxes = Mul (a, size)
        c = Conv (x, v)
        scores = Sigmoid (c)
        y = Concat <axis = 1> (boxes, scores)
    }
    """
    w, v = np.float32(np.random.default_rng(2).normal(size=(2, 8, 4, 1, 1)))
    write_model(case.float, detector, 17, w=w, v=v, size=np.float32(300))
    result = case.fix(case.quantized(), "--max-float", 20)
    expected, found = (plain_outputs(m, case.unseen)[0].reshape(16, 16, 64) for m in (case.float, case.fixed))
    assert result.report["before"]["snr_db"] < 3
    assert naive_snr(expected[:, 8:], found[:, 8:]) > 25


def test_the_json_has_these_fields(case):
    report = case.fix(case.quantized(ranges={"r": (0, 0.5)}), "--target-snr", 20).report
    parts = report, report["after"], report["after"]["gauges"][0], report["steps"][0]
    assert [" ".join(part) for part in parts] == [
        "schema target_snr_db missed_target search_samples held_out_samples layer_count movable_layer_count "
        "moved_to_16_bits moved_to_float metric stream float split_outputs remedies before after generation steps "
        "warnings moved_to_8_bits is_confirmed rejected_snr_db stopped_by beyond_budget",
        "snr_db search_snr_db layer_count_outside_int8 file_bytes latency_ms stream_snr_db gauges metric agreement "
        "agreement_range snr_range_db is_on_all fused_quantizer_count",
        "tensor description snr_db",
        "remedy tensors cause search_snr_db held_out_snr_db needs_float",
    ]


def test_the_encodings_beside_a_model_are_repaired_as_its_quantizers(case):
    narrow = {"bitwidth": 8, "dtype": "int", "is_symmetric": "False", "offset": 0, "scale": 1 / 255}
    document = {"version": "0.6.1", "activation_encodings": {"r": [narrow]}, "param_encodings": {}}
    (case.folder / "aimet.encodings").write_text(json.dumps(document))
    (model := case.folder / "aimet.onnx").write_bytes(case.float.read_bytes())
    result = case.fix(model, "--max-float", 0)
    assert result.report["before"]["snr_db"] < 10 < 35 < case.snr(case.fixed) < 60
    assert case.fix(model, "--encodings", "none").report["steps"] == []


def test_every_session_gets_the_custom_operators(case, monkeypatch):
    model, libraries, create = case.quantized(), [], session.create_session

    def recording(model, options, *more, **named):
        libraries.append(list(options.custom_ops))
        return create(model, replace(options, custom_ops=()), *more, **named)

    monkeypatch.setattr(session, "create_session", recording)
    case.fix(model, "--custom-ops", "mine.so", "--target-snr", 90, "--max-float", 40)
    assert {tuple(names) for names in libraries} == {("mine.so",)}
