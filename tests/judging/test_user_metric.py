"""The user's metric decides. Its figures are checked against plain onnxruntime and numpy."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from repairing import Case
from support import CLASSIFIER, feeds, plain_outputs

import tracediff
from tracediff.judging.user_metric import MetricSums, make_metric

FLOAT, BROKEN = CLASSIFIER / "float.onnx", CLASSIFIER / "int8_broken.onnx"
CLIPPED = {"r": (0, 1)}
SCRIPT = """
import sys, numpy as np, onnxruntime as ort
def run(path):
    return ort.InferenceSession(path).run(None, {"x": np.float32(np.sin(np.arange(256))).reshape(1, 4, 8, 8) * 2})[0]
print("Loaded 1 sample.")
print(f"error: {1 + np.abs(run(sys.argv[1]) - run(sys.argv[2])).mean():.5f}")
"""


@pytest.fixture
def case(tmp_path, cli):
    return Case(tmp_path, cli)


def closeness(outputs, expected):
    return 1 - np.abs(outputs["y"] - expected["y"]).mean() / np.abs(expected["y"]).mean()


def measure_closeness(case, model, samples):
    ours, theirs = (plain_outputs(path, samples)[0].reshape(len(samples), -1) for path in (model, case.float))
    return 1 - np.abs(np.float64(ours) - theirs).mean(1) / np.abs(theirs).mean(1)


def test_accuracy_from_class_folders(cli, tmp_path):
    ours, theirs = (
        plain_outputs(path, feeds(CLASSIFIER, 32))[0].reshape(32, -1).argmax(1) for path in (FLOAT, BROKEN)
    )
    truth = np.where(np.arange(32) < 4, (ours + 1) % 12, ours)
    for name in "abcdefghijkl":
        (tmp_path / "val" / name).mkdir(parents=True)
    for image, label in zip(sorted((CLASSIFIER / "images").iterdir()), truth, strict=False):
        shutil.copy(image, tmp_path / "val" / "abcdefghijkl"[label])
    flags = ["--labels", tmp_path / "val", "--preprocess", "imagenet", "--json", tmp_path / "r.json"]
    result = cli("compare", FLOAT, BROKEN, "-i", tmp_path / "val", *flags, "--fail-unless-ok")
    report = json.loads((tmp_path / "r.json").read_text())
    metric = report["metric"]
    assert (metric["reference"], metric["candidate"]) == (np.mean(ours == truth), np.mean(theirs == truth))
    assert (
        metric["drop_range"][0] < metric["drop"] == pytest.approx(metric["reference"] - metric["candidate"])
    )
    assert (result.status, report["verdict"]["status"]) == (1, "localized")
    assert report["verdict"]["summary"].startswith("The metric top-1 accuracy goes from 0.875")
    assert report["remedies"][0]["metric"] > metric["candidate"]
    assert "top-1 accuracy" in cli("show", tmp_path / "r.json").out


@pytest.mark.parametrize(
    ("ranges", "max_drop", "is_ok"), [(CLIPPED, "90%", True), (None, 0.0001, False), (None, 0.1, True)]
)
def test_a_function_overrules_the_snr(case, ranges, max_drop, is_ok):
    model = case.quantized(ranges=ranges)
    report = tracediff.compare(case.float, model, case.given, metric=closeness, max_drop=max_drop)
    values = measure_closeness(case, model, case.given)
    margin = 2.131 * values.std(ddof=1) / 4
    assert report.metric.candidate == pytest.approx(values.mean(), abs=1e-6)
    assert report.metric.drop_range == pytest.approx(
        [1 - values.mean() - margin, 1 - values.mean() + margin], rel=1e-3
    )
    assert (report.verdict.status == "ok", bool(report.remedies)) == (is_ok, not is_ok)
    assert not (is_ok and report.verdict.culprits)


def test_too_few_samples_are_inconclusive(case):
    model = case.quantized()
    drop = 1 - measure_closeness(case, model, case.given).mean()
    report = tracediff.compare(case.float, model, case.given, metric=closeness, max_drop=drop)
    assert report.verdict.status == "inconclusive"
    assert f"{report.metric.samples_needed:,} would do" in report.verdict.summary


@pytest.mark.parametrize(("true_drop", "wrong"), [(0.012, "ok"), (0.008, "loss")])
def test_a_wrong_status_is_rare(random, true_drop, wrong):
    metric, statuses = make_metric(closeness, max_drop=0.01), []
    for drops in random.normal(true_drop, 0.02, (400, 24)):
        statuses.append(MetricSums(metric, 24, 24, 24 - drops.sum(), np.sum(drops**2)).assess(True).status)
    assert statuses.count(wrong) < 10


def test_nan_leaves_a_sample_out_unless_only_the_candidate_gives_it(case):
    def run(function):
        return tracediff.compare(
            case.float, case.quantized(), case.given, metric=function, labels=[0, 1] * 8, fast=True
        )

    assert run(lambda _, label: 1 if label else np.nan).metric.samples == 8
    first = plain_outputs(case.float, case.given[:1])[0]
    near = run(lambda outputs, _: np.nan if 1e-4 < np.abs(outputs["y"].ravel() - first).max() < 1 else 1)
    assert near.verdict.status == "inconclusive"


def test_a_command_scores_both_models_and_the_cure(case, tmp_path):
    (script := tmp_path / "my eval.py").write_text(SCRIPT)
    wanted = {
        "evaluate": [sys.executable, script, "{model}", case.float],
        "lower_is_better": True,
        "max_drop": 0.15,
    }
    model = case.quantized(ranges=CLIPPED)
    report = tracediff.compare(case.float, model, case.given, **wanted)
    assert (report.metric.reference, report.metric.status, report.verdict.status) == (1, "loss", "localized")
    assert [remedy.metric < 1.15 for remedy in report.remedies if remedy.metric] == [True]
    result = tracediff.fix(case.float, model, case.given, case.fixed, **wanted)
    assert not result.missed_target
    assert result.to_dict()["metric"]["candidate"] < 1.15 < report.metric.candidate


@pytest.mark.parametrize(("max_drop", "status"), [("5%", 0), ("0", 1)])
def test_the_metric_is_the_target_of_fix(case, tmp_path, max_drop, status):
    (tmp_path / "m.py").write_text(
        "def close(a, b):\n    return 1 - abs(a['y'] - b['y']).mean() / abs(b['y']).mean()"
    )
    result = case.fix(
        case.quantized(ranges=CLIPPED), "--metric", tmp_path / "m.py:close", "--max-drop", max_drop
    )
    assert (result.status, result.report["missed_target"]) == (status, bool(status))
    held_out = measure_closeness(case, case.fixed, case.given[1::2]).mean()
    assert result.report["metric"]["candidate"] == pytest.approx(held_out, abs=1e-6)
    assert held_out > 0.95


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--metric", "m.py:bad"], ["line 2 of m.py", "KeyError: 'boxes'"]),
        (["--metric", "m.py:text"], ["Return one number"]),
        (["--metric", "m.py:other"], ["no function other", "bad"]),
        (["--metric", "m.py"], ["FILE.py:NAME"]),
        (["--metric", "m.py:text", "--csv", "m.py"], ["own inputs"]),
        (["--evaluate", f"'{sys.executable}' -c 'exit(\"no data\")' {{model}}"], ["status 1", "no data"]),
        (["--evaluate", "python eval.py"], ["needs {model}"]),
        (["--max-drop", "1%"], ["need a metric"]),
        (["--labels", "m.py", "--max-drop", "-1"], ["--max-drop takes"]),
    ],
)
def test_a_mistake_gets_its_own_message(case, cli, tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.py").write_text(
        "def bad(a, b):\n    return a['boxes']\ndef text(a, b):\n    return 'high'"
    )
    result = cli("compare", case.float, case.float, "-i", "inputs", *flags)
    assert result.status == 2
    assert all(word in result.prose for word in words)


@pytest.mark.parametrize(
    ("reference", "worse", "agrees", "status"),
    [
        ([1] * 40 + [0] * 1960, [0] * 1996 + [1] * 4, False, "ok"),  # an error rate goes from 2% to 2.2%
        ([1] * 40 + [0] * 1960, [0] * 1940 + [1] * 60, True, "loss"),
        ([0.0004] * 20, [0.0004] * 20, True, "loss"),  # a distance doubles
        ([0] * 20, [0.001] * 20, True, "ok"),
        ([0] * 20, [0.001] * 20, False, "loss"),
    ],
)
def test_the_default_drop_suits_an_error_near_zero(reference, worse, agrees, status):
    metric = make_metric(lambda outputs, _: outputs["y"], lower_is_better=True)
    sides = np.array([reference, np.add(reference, worse)]).T[..., None]
    first, *others = (metric.score({"y": a}, {"y": b}, str(n)) for n, (a, b) in enumerate(sides))
    assert sum(others, first).assess(agrees).status == status


@pytest.mark.parametrize(("figure", "status"), [(0.0201, "ok"), (0.022, "inconclusive"), (0.04, "loss")])
def test_a_commands_error_near_zero_is_no_loss_unless_it_is_one_for_a_rate(figure, status):
    metric = make_metric(
        evaluate=[sys.executable, "-Sc", "import sys; print(sys.argv[1])", "{model}"], lower_is_better=True
    )
    assert metric.bind([], Path("0.02"), Path(str(figure))).evaluated.status == status
