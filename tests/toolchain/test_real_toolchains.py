"""Each adapter on its vendor's package, which is installed on first use."""

import platform
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from support import CLASSIFIER, SEGMENTER, feeds, naive_snr, plain_outputs

import tracediff
from scripts.benchmarks.helpers.toolchains import (
    build_apart,
    find_command,
    install,
    install_dotnet,
    widen_channel,
)

pytestmark = [
    pytest.mark.downloads,
    pytest.mark.skipif(
        (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the wheels are for that"
    ),
]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # threads only slow such small models down


@pytest.mark.parametrize(
    ("name", "builds", "least_db"), [("rknn", 20, 35), ("esp-ppq", 5, 0), ("quark", 5, 0)]
)
def test_the_printed_figure_is_that_of_a_separate_build(name, builds, least_db):
    model, samples = widen_channel(CLASSIFIER / "float.onnx", Path("wide.onnx")), feeds(CLASSIFIER, 24)
    calibration, inputs, command = samples[:16], samples[16:], find_command(name)
    # As a user would edit it. With KL, each kept layer costs esp-ppq two seconds.
    Path("adapter.py").write_text(Path(command.pop()).read_text().replace('= "kl"', '= "minmax"'))
    command.append("adapter.py")
    report = tracediff.compare(
        model, inputs=inputs, toolchain=command, calibration=calibration, max_builds=builds
    )
    remedy = report.remedies[0]
    logits = plain_outputs(model, inputs)[0].reshape(len(inputs), 1, -1)
    built = build_apart(command, model, calibration, inputs, remedy.nodes)["logits"]
    snr = naive_snr(*(scores - np.mean(scores, axis=-1, keepdims=True) for scores in (logits, built)))
    assert (remedy.verified, report.run["candidate"]["runtime"]["takes_lists"]) == (True, True)
    assert remedy.snr_db == pytest.approx(snr, abs=0.01)
    assert snr > max(least_db, report.verdict.snr_db + 1)


def test_a_transformers_list_takes_effect_on_rknn():
    samples, command, model = feeds(SEGMENTER), find_command("rknn"), SEGMENTER / "float.onnx"
    nodes = [
        node.name
        for node in tracediff.dump(model, samples[:1], "t").info.topology.nodes
        if "stage" in node.name
    ]
    exact = plain_outputs(model, samples)[0]
    before, after = (
        naive_snr(exact, build_apart(command, model, samples, samples, kept)["logits"].ravel())
        for kept in ([], nodes)
    )
    assert after > before + 2


@pytest.mark.skipif(not shutil.which("micromamba"), reason="it installs .NET")
def test_nncases_abort_is_cut_down(monkeypatch):
    monkeypatch.setenv("DOTNET_ROOT", str(install_dotnet()))
    monkeypatch.setenv("DOTNET_SYSTEM_GLOBALIZATION_INVARIANT", "1")
    command = [install("nncase"), Path(__file__).with_name("nncase_adapter.py")]
    with pytest.raises(tracediff.TracediffError) as crash:
        tracediff.compare(SEGMENTER / "float.onnx", inputs=feeds(SEGMENTER, 2), toolchain=command)
    assert [node.op for node in crash.value.cut.nodes] == ["LayerNormalization", "Reshape"]
