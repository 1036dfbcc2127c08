"""AIMET's exports, and dumps whose quantized model is named."""

import json
import shutil

import numpy as np
import onnx
import pytest
from support import (
    CLASSIFIER,
    ROOT,
    SEGMENTER,
    VENDOR_SAMPLES,
    feeds,
    leader,
    naive_snr,
    needs_saturating_cpu,
    needs_vendor_samples,
    plain_outputs,
    warning_codes,
    write_model,
)

import tracediff
from tracediff.backends.session import ort

TOOLCHAINS = VENDOR_SAMPLES / "toolchains"
FIRST, *LINES = map(json.loads, (ROOT / "tests/aimet/exports.jsonl").read_text().splitlines())
FEEDS, EXPORTS = [{"x": np.float32(x)} for x in FIRST["inputs"]], {line["name"]: line for line in LINES}
UNFUSED = tracediff.RunOptions(opt_level="none")
CULPRIT = "/block3/depthwise/act/Clip_output_0"


def export(folder, encodings):
    """The tiny model, with these encodings beside it."""
    (folder / "tiny.encodings").write_text(encodings if isinstance(encodings, str) else json.dumps(encodings))
    return shutil.copy(ROOT / "tests/aimet/tiny.onnx", folder)


def outputs_of(model, folder, **options):
    trace = tracediff.dump(model, FEEDS, folder / "trace", options=UNFUSED, force=True, **options)
    return np.ravel([trace.read("y", sample) for sample in range(len(FEEDS))])


def copy_of(name):
    return json.loads(json.dumps(EXPORTS[name]["encodings"]))


@pytest.mark.parametrize("name", EXPORTS)
def test_each_version_and_setting_gives_what_aimets_simulator_gave(name, tmp_path):
    found = outputs_of(export(tmp_path, EXPORTS[name]["encodings"]), tmp_path)
    np.testing.assert_allclose(found, EXPORTS[name]["outputs"], rtol=1e-4, atol=1e-4)


def as_version_0_4(offset_sign):
    encodings = copy_of("w8a8-0.6.1")
    del encodings["version"]
    for section in ("activation_encodings", "param_encodings"):
        for channel in (channel for channels in encodings[section].values() for channel in channels):
            channel["offset"] *= offset_sign
            del channel["dtype"]
    return encodings


def as_ranges_only():
    encodings = copy_of("w8a8-0.6.1")
    for (channel,) in encodings["activation_encodings"].values():
        del channel["scale"], channel["offset"]
    return encodings


def as_version_2_1(has_zero_points=False):
    encodings = copy_of("lpbq-2.0.0") | {"version": "2.1.0"}
    for entry in (entry for entry in encodings["encodings"] if "per_block_int_scale" in entry):
        channels = np.array(entry.pop("per_channel_float_scale"))
        axis = int(np.argmax(channels.shape))
        entry["y_scale"] = {
            "x": entry.pop("per_block_int_scale"),
            "x_scale": channels.ravel().tolist(),
            "axis": axis,
        }
        if has_zero_points:
            zeros = np.arange(channels.size).reshape(channels.shape)
            entry["y_scale"] |= {
                "x": (entry["y_scale"]["x"] + zeros).tolist(),
                "x_zero_point": zeros.ravel().tolist(),
            }
    return encodings


@pytest.mark.parametrize(
    ("encodings", "twin"),
    [
        (as_version_0_4(1), "w8a8-0.6.1"),
        (as_version_0_4(-1), "w8a8-0.6.1"),
        (as_ranges_only(), "w8a8-0.6.1"),
        (as_version_2_1(), "lpbq-2.0.0"),
        (as_version_2_1(has_zero_points=True), "lpbq-2.0.0"),
    ],
)
def test_versions_that_aimet_onnx_does_not_write_read_like_their_twins(encodings, twin, tmp_path):
    found = outputs_of(export(tmp_path, encodings), tmp_path)
    np.testing.assert_allclose(found, EXPORTS[twin]["outputs"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(encoding, tmp_path):
    model = export(tmp_path, "")
    (tmp_path / "tiny.encodings").unlink()
    text = json.dumps(copy_of("w8a8-1.0.0"), indent=1).replace("\n", "\r\n")
    (tmp_path / "tiny.ENCODINGS").write_bytes(text.encode(encoding))
    np.testing.assert_allclose(outputs_of(model, tmp_path), EXPORTS["w8a8-1.0.0"]["outputs"], atol=1e-4)


def narrowed():
    encodings = copy_of("w8a8-1.0.0")
    next(entry for entry in encodings["activation_encodings"] if entry["name"] == "r")["scale"][0] /= 8
    return encodings


def test_the_export_is_float_as_the_reference_and_quantized_as_the_candidate(tmp_path):
    model = export(tmp_path, narrowed())
    report = tracediff.compare(model, model, FEEDS)
    assert leader(report) == ("localized", "r", "clipping")
    assert "encodings" in warning_codes(report)
    assert report.run["candidate"]["runtime"]["encodings"]["name"] == "tiny.encodings"
    assert tracediff.compare(model, model, FEEDS, encodings="none").verdict.snr_db == 200


@needs_saturating_cpu
def test_saturation_is_laid_on_the_cpu_and_not_on_the_export(tmp_path):
    model = export(tmp_path, copy_of("w8a8-1.0.0"))
    summary = tracediff.compare(model, model, FEEDS).verdict.summary
    assert ("--opt-level none" in summary, "reduce_range" in summary) == (True, False)
    assert tracediff.compare(model, model, FEEDS, options=UNFUSED).verdict.status == "ok"


def test_the_flag_names_a_file_elsewhere_for_every_command(cli, tmp_path):
    model = export(tmp_path, narrowed())
    given = ["--encodings", (tmp_path / "tiny.encodings").rename(tmp_path / "overrides.json")]
    np.save(tmp_path / "x.npy", FEEDS[0]["x"])
    inputs = ["-i", tmp_path / "x.npy"]
    cli("compare", model, model, *inputs, *given, "--json", tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["verdict"]["culprits"] == ["r"]
    assert "float model" in cli("check", model).prose
    assert "float model" not in cli("check", model, *given).prose
    assert cli("dump", model, *inputs, "-o", tmp_path / "trace", *given).status == 0
    assert tracediff.open_trace(tmp_path / "trace").read("r_QuantizeLinear_Output").dtype == np.uint8
    assert "own inputs" in cli("compare", model, model, *inputs, *given, "--json", given[1]).prose


def test_a_saved_trace_leads_back_to_the_quantized_model_until_its_encodings_change(tmp_path):
    model = export(tmp_path, narrowed())
    tracediff.dump(model, FEEDS, tmp_path / "trace")
    report = tracediff.compare(model, tmp_path / "trace")
    assert leader(report) == ("localized", "r", "clipping")
    assert report.remedies[0].verified
    export(tmp_path, copy_of("w8a8-1.0.0"))
    report = tracediff.compare(model, tmp_path / "trace")
    assert "missing-encodings" in warning_codes(report)
    assert not report.remedies[0].verified


def test_encodings_of_tensors_that_the_model_lacks_are_reported(tmp_path):
    encodings = copy_of("w8a8-1.0.0")
    encodings["activation_encodings"][0]["name"] = "renamed"
    model = export(tmp_path, encodings)
    assert "unused-encodings" in warning_codes(tracediff.compare(model, model, FEEDS, fast=True))


def changed(**fields):
    encodings = copy_of("w8a8-1.0.0")
    encodings["param_encodings"][0] |= fields
    return encodings


@pytest.mark.parametrize(
    ("encodings", "words"),
    [
        ('{"version": "1.0.0", "activ', "not whole JSON"),
        ("[]", "holds none of"),
        ({"version": "3.0.0", "encodings": []}, "version 3.0.0"),
        ({"activation_encodings": {"other": [{"bitwidth": 8, "min": 0, "max": 1}]}}, "--encodings none"),
        ({"activation_encodings": {"conv": {"input": {"0": {}}}}}, "NAME_torch.encodings"),
        ({"activation_encodings": [{"name": "r", "bw": 8, "dtype": "INT"}]}, "lacks 'scale'"),
        (changed(scale=[0.0], offset=[0]), "positive numbers"),
        (changed(scale=[1, 2, 3], offset=[0, 0, 0]), "3 scales, and the tensor is 4x4x1x1"),
        (changed(offset=[0, 0]), "4 scales and 2 offsets"),
        (changed(bw=77), "int77"),
    ],
)
def test_a_wrong_file_is_refused_with_the_reason(encodings, words, cli, tmp_path):
    result = cli("check", export(tmp_path, encodings))
    assert result.status == 2
    assert words in result.prose


def test_encodings_are_refused_where_they_cannot_apply(tmp_path):
    model, encodings, samples = (
        export(tmp_path, narrowed()),
        tmp_path / "tiny.encodings",
        feeds(CLASSIFIER, 1),
    )
    with pytest.raises(tracediff.TracediffError, match="quantized already"):
        tracediff.compare(CLASSIFIER / "float.onnx", CLASSIFIER / "int8.onnx", samples, encodings=encodings)
    with pytest.raises(tracediff.TracediffError, match="QDQ model for a vendor's dump"):
        tracediff.compare(model, model, FEEDS, encodings=CLASSIFIER / "int8.onnx")
    with pytest.raises(tracediff.TracediffError, match="a trace has its scales"):
        tracediff.compare(model, tracediff.dump(model, FEEDS, tmp_path / "trace"), encodings=encodings)


@needs_vendor_samples
def test_a_real_export_gives_the_culprit_and_figures_of_its_qdq_twin():
    reference, samples = TOOLCHAINS / "models/clf.onnx", feeds(CLASSIFIER, 2)
    pair, twin = (
        tracediff.compare(reference, TOOLCHAINS / f"aimet/broken{end}.onnx", samples, options=UNFUSED)
        for end in ("", "_qdq")
    )
    assert leader(pair) == leader(twin) == ("localized", CULPRIT, "clipping")
    assert pair.verdict.snr_db == pytest.approx(twin.verdict.snr_db, abs=0.01)
    assert pair.rows[0].own_snr_db == pytest.approx(twin.rows[0].own_snr_db, abs=0.01)


def dump_codes(model, sample, folder, save):
    """What a board would write for the exposed model: its codes, with no scales."""
    exposed = onnx.load(model)
    codes = [node.output[0] for node in exposed.graph.node if node.op_type == "QuantizeLinear"]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in codes)
    folder.mkdir()
    for name, values in zip(
        codes, ort.InferenceSession(exposed.SerializeToString()).run(codes, sample), strict=True
    ):
        save(folder / name.replace("/", "_"), values)
    return folder


def flip_sign(values):
    return (values ^ np.uint8(128)).view(np.int8)


@pytest.mark.parametrize(
    "save",
    [
        lambda path, values: np.save(f"{path}.npy", values),
        lambda path, values: np.save(f"{path}.npy", flip_sign(values)),
        lambda path, values: values.tofile(f"{path}.bin"),
    ],
    ids=["npy", "other sign", "raw"],
)
def test_a_dump_of_bare_codes_gets_its_scales_and_tried_remedies_from_the_model(save, tmp_path):
    model, samples = CLASSIFIER / "int8_broken.onnx", feeds(CLASSIFIER, 1)
    dump = dump_codes(model, samples[0], tmp_path / "dump", save)
    report = tracediff.compare(CLASSIFIER / "float.onnx", dump, samples, encodings=model)
    assert leader(report) == ("localized", CULPRIT, "clipping")
    assert not report.warnings
    assert report.remedies[0].verified
    expected = naive_snr(*(plain_outputs(path, samples)[0] for path in (CLASSIFIER / "float.onnx", model)))
    assert report.outputs[0].snr_db == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("suffix", [".npy", ".raw"])
def test_real_values_under_the_names_of_codes_are_not_scaled_again(suffix, tmp_path):
    model = export(tmp_path, narrowed())
    trace = tracediff.dump(model, FEEDS[:1], tmp_path / "trace", options=UNFUSED)
    (tmp_path / "dump").mkdir()
    for name in ("x", "r", "u", "g"):
        values, path = (
            trace.read(f"{name}_DequantizeLinear_Output"),
            tmp_path / f"dump/{name}_QuantizeLinear_Output{suffix}",
        )
        values.tofile(path) if suffix == ".raw" else np.save(path, values)
    np.save(tmp_path / "dump/y.npy", trace.read("y"))
    report = tracediff.compare(model, tmp_path / "dump", FEEDS[:1], encodings=tmp_path / "tiny.encodings")
    assert leader(report) == ("localized", "r", "clipping")
    assert not report.warnings


def test_a_dump_from_another_model_than_the_one_named_is_noticed(tmp_path):
    model = export(tmp_path, narrowed())
    trace = tracediff.dump(model, FEEDS[:1], tmp_path / "trace", encodings="none")
    np.savez(tmp_path / "dump.npz", **{name: trace.read(name) for name in trace.names})
    assert "other-scales" in warning_codes(
        tracediff.compare(model, tmp_path / "dump.npz", FEEDS[:1], encodings=model)
    )
    plain = write_model(tmp_path / "plain.onnx", "g (float[1] x) => (float[1] y) { y = Relu(x) }")
    with pytest.raises(tracediff.TracediffError, match="is a float model"):
        tracediff.compare(model, tmp_path / "dump.npz", FEEDS[:1], encodings=plain)


@needs_vendor_samples
def test_qualcomms_dump_of_codes_is_blamed_on_both_gelus():
    report = tracediff.compare(
        TOOLCHAINS / "models/seg.onnx",
        TOOLCHAINS / "qnn/seg_codes.npz",
        TOOLCHAINS / "models/seg.npy",
        encodings=SEGMENTER / "int8.onnx",
    )
    assert report.verdict.culprits == [f"/stage{n}/mlp/gelu/Mul_1_output_0" for n in (1, 2)]
    assert [row.cause for row in report.rows[:2]] == ["kernel", "kernel"]
    assert report.rows[0].own_snr_db == pytest.approx(5.1, abs=0.1)
    files = [row.tensor.replace("/", "_") for row in report.rows]
    assert [row.candidate_tensor.removesuffix("_QuantizeLinear_Output") for row in report.rows] == files
    assert (len(files), report.warnings) == (86, [])  # of 87 files; the output is there as codes too


@pytest.mark.parametrize("activation", ["Relu(a)", "Clip(a, low)"])
def test_an_activation_before_float8_is_kept(activation, tmp_path, random):
    steps = f"a = MatMul(x, w) low = Constant<value = float {{0}}>() b = {activation} y = MatMul(b, w)"
    graph = f"g (float[8,16] x) => (float[8,16] y) {{ {steps} }}"
    model = write_model(tmp_path / "m.onnx", graph, w=np.float32(random.normal(size=(16, 16))))
    encodings = [{"name": "b", "output_dtype": "float8e4m3fn", "y_scale": 0.05}]
    (tmp_path / "m.encodings").write_text(json.dumps({"version": "2.0.0", "encodings": encodings}))
    report = tracediff.compare(model, model, {"x": np.float32(random.normal(size=(8, 16)))})
    assert report.verdict.status == "ok"
    assert 25 < report.verdict.snr_db < 40
    assert (report.rows[0].tensor, warning_codes(report)) == ("b", {"encodings"})
