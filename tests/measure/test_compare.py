"""`compare` on traces and models, as a command and as a function."""

import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from support import CLASSIFIER, SEGMENTER, feeds, naive_snr, plain_outputs, warning_codes

import tracediff
from tracediff.data.inputs.finding import find_inputs
from tracediff.measure.prepare import prepare
from tracediff.measure.setup import Sides
from tracediff.measure.stats import measure_samples
from tracediff.report.html import to_html
from tracediff.sources import OpenOptions, open_sides

FLOAT, HEALTHY, BROKEN = (CLASSIFIER / name for name in ("float.onnx", "int8.onnx", "int8_broken.onnx"))
CULPRIT = "/block3/depthwise/act/Clip_output_0"
SAMPLES = feeds(CLASSIFIER)
IMAGE = ("-i", CLASSIFIER / "images/00.png", "--preprocess", "imagenet")


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traces")
    tracediff.dump(FLOAT, SAMPLES, folder / "float")
    tracediff.dump(BROKEN, SAMPLES, folder / "broken", format="bin")
    return folder / "float", folder / "broken"


def test_traces_and_models_give_the_same_report_in_any_mix(traces):
    expected = tracediff.compare(FLOAT, BROKEN, SAMPLES)
    for sides in (traces, (traces[0], BROKEN), (FLOAT, traces[1])):
        report = tracediff.compare(*sides)
        assert (report.verdict.status, report.rows[0].tensor, warning_codes(report)) == (
            "localized",
            CULPRIT,
            set(),
        )
        pd.testing.assert_frame_equal(report.layers[:3], expected.layers[:3], rtol=1e-3)


def test_every_layers_figures_agree_with_numpy_on_the_stored_files(traces):
    unfused = tracediff.RunOptions(opt_level="none")
    reference = tracediff.open_trace(traces[0])
    candidate = tracediff.dump(BROKEN, SAMPLES, traces[0].parent / "unfused", options=unfused)
    report = tracediff.compare(reference, candidate, fast=True)
    assert list(report.layers.snr_db) == sorted(report.layers.snr_db)
    assert report.layers.own_snr_db.isna().all()
    for row in report.rows:
        read_next = row.tensor if row.tensor == "logits" else f"{row.tensor}_DequantizeLinear_Output"
        ours, theirs = (
            np.float64([trace.read(name, sample) for sample in range(4)])
            for trace, name in ((reference, row.tensor), (candidate, read_next))
        )
        assert row.snr_db == pytest.approx(naive_snr(ours, theirs), rel=1e-4)
        assert row.mae == pytest.approx(np.abs(ours - theirs).mean(), rel=1e-4)


def test_argmax_agreement_counts_mask_pixels():
    models, samples = [SEGMENTER / "float.onnx", SEGMENTER / "int8_broken.onnx"], feeds(SEGMENTER, 2)
    ours, theirs = (plain_outputs(model, samples)[0].reshape(2, 5, -1).argmax(axis=1) for model in models)
    assert tracediff.compare(*models, samples).outputs[0].argmax_agreement == np.mean(ours == theirs)


def test_two_models_write_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert tracediff.compare(FLOAT, HEALTHY, SAMPLES).verdict.status == "ok"
    assert not list(tmp_path.iterdir())


def test_traces_made_differently_get_warnings(cli, tmp_path):
    cli("dump", FLOAT, *IMAGE, "-o", tmp_path / "a")
    cli("dump", FLOAT, *IMAGE[:3], "yolo", "--opt-level", "none", "-o", tmp_path / "b")
    manifest = json.loads((tmp_path / "b/manifest.json").read_text())
    manifest["runtime"]["version"] = "0.1"
    (tmp_path / "b/manifest.json").write_text(json.dumps(manifest))
    assert warning_codes(tracediff.compare(tmp_path / "a", tmp_path / "b")) == {
        "different-inputs",
        "different-preprocessing",
        "different-opt-level",
        "different-runtime-version",
    }


def test_without_the_float_model_layers_rank_by_drop_and_the_report_says_so(traces, tmp_path):
    moved = shutil.copy(FLOAT, tmp_path / "float.onnx")
    tracediff.dump(moved, SAMPLES, tmp_path / "float")
    moved.unlink()
    report = tracediff.compare(tmp_path / "float", traces[1])
    assert (report.rows[0].tensor, report.rows[0].own_snr_db) == (CULPRIT, None)
    assert report.data.verdict_rule == "no_replay"
    assert "no-float-model" in warning_codes(report)
    assert tracediff.compare(tmp_path / "float", traces[1], model=FLOAT).rows[0].cause == "clipping"


def test_a_model_that_changed_since_its_trace_is_not_replayed(traces, tmp_path):
    model = shutil.copy(FLOAT, tmp_path / "float.onnx")
    tracediff.dump(model, SAMPLES, tmp_path / "float")
    shutil.copy(SEGMENTER / "float.onnx", model)
    assert {"model-changed", "no-float-model"} <= warning_codes(
        tracediff.compare(tmp_path / "float", traces[1])
    )


def test_fail_under_sets_the_exit_status_and_the_files_are_still_written(cli, tmp_path):
    assert cli("compare", FLOAT, HEALTHY, *IMAGE, "--fail-under", 20).status == 0
    result = cli(
        "compare", FLOAT, BROKEN, *IMAGE, "--fail-under", 20, "--top", 2, "--json", tmp_path / "r.json"
    )
    assert (result.status, "asks for 20 dB" in result.err) == (1, True)
    assert len(json.loads((tmp_path / "r.json").read_text())["layers"]) == 36


def test_files_are_written_although_the_reader_of_the_table_has_left(tmp_path):
    command = [
        sys.executable,
        "-m",
        "tracediff",
        "compare",
        FLOAT,
        BROKEN,
        *IMAGE,
        "--csv",
        tmp_path / "r.csv",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert (process.returncode, len(pd.read_csv(tmp_path / "r.csv"))) == (0, 36)


def test_random_inputs_are_said_to_prove_little(cli):
    assert "prove little" in cli("compare", FLOAT, HEALTHY, "--random", 2).err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((FLOAT, HEALTHY), "needs inputs"),
        ((FLOAT, "missing.onnx", *IMAGE), "missing.onnx does not exist"),
        ((FLOAT, HEALTHY, *IMAGE, "--layer", "logit"), "nearest are logits"),
        ((FLOAT, HEALTHY, *IMAGE, "--sort", "size"), "Choose from blame"),
        ((FLOAT, HEALTHY, *IMAGE, "--json", FLOAT), "own inputs"),
        ((FLOAT, HEALTHY, *IMAGE, "--csv", FLOAT / "r.csv"), "not a writable folder"),
    ],
)
def test_bad_usage_gets_a_message_and_status_two(cli, arguments, words):
    result = cli("compare", *arguments)
    assert (result.status, words in result.prose) == (2, True)


def test_different_numbers_of_samples_are_refused(traces):
    with pytest.raises(tracediff.TracediffError, match="1 sample and the candidate has 4"):
        tracediff.compare(FLOAT, traces[1], SAMPLES[:1])


def test_warnings_belong_to_one_call_and_not_to_the_traces(traces):
    sides = list(map(tracediff.open_trace, traces))
    assert warning_codes(tracediff.compare(*sides, SAMPLES, fast=True)) == {"unused-inputs"}
    assert warning_codes(tracediff.compare(*sides, fast=True)) == set()


def test_a_report_survives_being_sent_to_another_process():
    report = tracediff.compare(FLOAT, BROKEN, SAMPLES[:1])
    page = to_html(report)
    assert to_html(pickle.loads(pickle.dumps(report))) == page


def test_statistics_of_shards_add_up_to_those_of_all_samples():
    (reference, candidate), model = open_sides([FLOAT, BROKEN], OpenOptions(find_inputs(SAMPLES)))
    paired = prepare(Sides(reference, candidate, model))
    paired = paired.with_setup(pickle.loads(pickle.dumps(paired.setup)))
    whole, shards = (
        measure_samples(paired, range(4)),
        measure_samples(paired, [2, 3]) + measure_samples(paired, [0, 1]),
    )
    for name, layer in whole.layers.items():
        assert shards.layers[name].accumulated.snr_db == pytest.approx(layer.accumulated.snr_db)
        assert shards.layers[name].own_snr_db == pytest.approx(layer.own_snr_db)
    assert shards.score.snrs == pytest.approx(whole.score.snrs)
    assert shards.score.agreement_value == whole.score.agreement_value
